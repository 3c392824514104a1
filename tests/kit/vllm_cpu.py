"""A vLLM plugin that lets the official wheel, which is built for CUDA, run a dense decoder on the CPU.

It stands in for the compiled kernels alone: paged attention and the matrix product. The scheduler, the
prefix cache, the models, the loaders, LoRA, model runner V2 and its sampler are vLLM's own.
"""

import os
from pathlib import Path

import torch

PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
DENSE_FAMILIES = ("qwen3", "llama3_2", "gemma3_text", "gemma3", "smollm3")


def environment(folder):
    """For a process in which vLLM finds this plugin. What keeps vLLM off the network is the product's."""
    package = folder / "plugins/vllm_cpu-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: vllm-cpu-kernels\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[vllm.general_plugins]\ncpu = {__name__}:install\n")
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).parents[1], package.parent))),
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(PYTHON.parents[1] / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
    }


def install():
    from vllm.model_executor.layers import utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import ops

    configure = CpuPlatform.check_and_update_config

    def configure_without_kernels(config):
        configure(config)
        config.compilation_config.custom_ops = ["none"]

    def plain_product(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    CpuPlatform.check_and_update_config = staticmethod(configure_without_kernels)
    utils.dispatch_cpu_unquantized_gemm = plain_product
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, places in a block, width]."""
    blocks, places = slots // key_cache.shape[2], slots % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, places] = new[: len(slots)]


def attend(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    **_,
):
    """Plain causal attention, one request at a time. A window counts the token itself, and -1 means none."""
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if sliding_window > 0:
            visible = visible.triu(length - (end - start) - sliding_window + 1)
            seen = visible.any(0)  # Blocks that have left the window are freed, and may hold anything.
            keys, values, visible = keys[:, seen], values[:, seen], visible[:, seen]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
