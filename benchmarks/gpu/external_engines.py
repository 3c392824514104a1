"""vLLM and MLX, where they are installed: their speed, and whether the device accepts their proofs."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import CPU
from benchmarks.gpu.bench import Weights, jobs_of
from benchmarks.gpu.generation import VERIFIED_GROUPS, describe_speed, timed_generation
from benchmarks.gpu.outcome import Skipped
from benchmarks.gpu.peak import release_memory
from benchmarks.gpu.tolerances import long_workload, require_accepted, tolerance_for
from rollswarm.node.inference.mlx.config import installed_mlx_version, should_use_mlx
from rollswarm.node.inference.mlx.engine import MlxEngine
from rollswarm.node.inference.packing import Packer
from rollswarm.node.inference.vllm.config import VllmConfig, installed_vllm_version, should_use_vllm
from rollswarm.node.inference.vllm.engine import VllmEngine
from rollswarm.node.run.resources import GIB

_LONG_DECODE_TOKENS = 16
_LEAST_VLLM_BYTES = 7 * GIB


def mlx(bench, weights):
    if installed_mlx_version() is None:
        raise Skipped("not installed")
    if bench.device.type not in ("mps", "cpu"):
        raise Skipped("it is for Apple's GPU")
    should_use_mlx("mlx", bench.device)  # It refuses a version that is too old.
    return _measure(bench, weights, MlxEngine)


def vllm(bench, weights):
    if installed_vllm_version() is None:
        raise Skipped("not installed")
    if bench.device.type != "cuda":
        raise Skipped("it needs CUDA")
    should_use_vllm("vllm", bench.device, gpus=1)  # It refuses a version that we do not support.
    with tempfile.TemporaryDirectory() as folder:
        # On all but small cards, the rest holds the verifier even if closing vLLM frees nothing.
        memory = max(bench.machine.capacity // 2, _LEAST_VLLM_BYTES)
        config = VllmConfig(bench.device, Path(folder), memory=memory)
        return _measure(bench, weights, lambda policy: VllmEngine(policy, config))


def _measure(bench, weights, new_engine):
    """Generate from a policy on the CPU, as a worker with such an engine does, and verify on the device."""
    model, workload = bench.sizes.model, bench.sizes.generating
    tolerance = tolerance_for(
        bench.worker_policy(model, weights, workload), model, workload.completion_tokens
    )
    release_memory(bench.device)
    policy = model.policy(CPU, bench.worker_plan(model, Weights.COMPACT, workload), weights.dtype)
    # bfloat16's tolerances were calibrated on short rollouts alone, which is quicker.
    is_exact = weights.dtype == torch.float32
    long_jobs = jobs_of(model, long_workload(bench.sizes, _LONG_DECODE_TOKENS), seed=1) if is_exact else []
    with closing(new_engine(policy)) as engine:
        _, start_seconds = bench.timed(partial(engine.refresh, tolerance))
        jobs, answers, seconds = timed_generation(bench, engine)
        long_answers = engine.generate(long_jobs)
    del engine, policy
    release_memory(bench.device)
    measured = require_accepted(
        Packer(bench.worker_policy(model, Weights.COMPACT, workload)),
        jobs[:VERIFIED_GROUPS] + long_jobs,
        answers[:VERIFIED_GROUPS] + long_answers,
        tolerance,
    )
    return f"{describe_speed(bench.sizes, seconds)}, after {start_seconds:.0f} s to start; {measured}"
