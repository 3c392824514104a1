"""The MLX engine on the real library, against plain transformers passes."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import torch

from kit.families import family_model
from kit.models import job, plain_logits, tiny_model, update_policy
from rollswarm.node import NodeError
from rollswarm.node.errors import Float16Overflow
from rollswarm.node.inference.decoders import NO_INDICES, CacheCapacity
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.mlx import config, decoder, model
from rollswarm.node.inference.mlx.decoder import MlxDecoder
from rollswarm.node.inference.mlx.engine import MlxEngine
from rollswarm.node.inference.mlx.memory import SharedWeights
from rollswarm.node.inference.selfcheck import EngineFault
from rollswarm.node.policy import adapter
from rollswarm.node.policy.compact import CompactWeight, stored
from rollswarm.node.policy.memory_plan import MemoryPlan
from rollswarm.node.policy.model import Policy
from rollswarm.node.policy.placement import replace_parameters, rope_frequencies, set_rope_frequencies
from rollswarm.node.recipe import Lora
from rollswarm.node.records import unpack_ids
from rollswarm.verify import Evidence, Tolerance, dice, examine, judge

EXACT = Tolerance()
QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama3_2": lambda: family_model("llama3_2"),
    "qwen2": lambda: with_random_biases(tiny_model("qwen2", **QWEN2_WINDOW)),
    "qwen3": lambda: family_model("qwen3"),
    "qwen3 with yarn": lambda: family_model("qwen3", rope_parameters=YARN),
    "smollm3": lambda: family_model("smollm3"),
    "gemma3_text": lambda: family_model("gemma3_text"),
    "gemma3": lambda: family_model("gemma3"),
}
# Prompts and completions both pass the sliding windows, which hold 8 tokens.
JOBS = [
    job(range(30, 50), name=1, rows=3, limit=12),
    job([5, 6, 7], name=2, rows=2, limit=12),
    job([9], name=3, rows=2, limit=10, temperature=0.7, stop_ids=()),
]


@torch.no_grad()
def with_random_biases(reference):
    for name, bias in reference.named_parameters():
        if name.endswith("bias"):
            bias.copy_(torch.randn_like(bias).bfloat16())
    return reference


def compact_policy(reference, dtype=torch.float32, **plan):
    """A copy of a model, as a worker holds it for MLX."""
    held = copy.deepcopy(reference)
    adapter_weights = set(adapter.lora_weights(held).values())

    def compact(weight):
        is_compact = weight.ndim > 1 and weight not in adapter_weights
        return CompactWeight(weight.detach().bfloat16()) if is_compact else weight

    replace_parameters(held, compact)
    policy = Policy(held, MemoryPlan(compact=True, **plan))
    policy.cast(dtype)
    return policy


@torch.no_grad()
def evidence_of(answers, reference, jobs=JOBS):
    evidence = []
    for asked, completions in zip(jobs, answers, strict=True):
        for row, completion in zip(asked.rows, completions, strict=True):
            ids = unpack_ids(completion.tokens)
            logits = plain_logits(reference, unpack_ids(row.prompt), ids)
            [key] = dice(asked.nonce, [row.sample])
            evidence.append(examine(logits, ids, completion.proof, key, asked.temperature))
    return evidence


def accepted(answers, reference, jobs=JOBS):
    return {judge(evidence, EXACT).accepted for evidence in evidence_of(answers, reference, jobs)}


def tokens(answers):
    return [[completion.tokens for completion in answer] for answer in answers]


def train(trainer):
    """Move every trained weight, and return the patch."""
    masters = [tensor.detach() + 0.05 * torch.randn_like(tensor) for tensor in trainer.tensors.values()]
    patch, _ = update_policy(trainer, masters)
    return lambda: patch


@pytest.mark.parametrize("family", MODELS)
def test_proofs_pass_exact_tolerances_and_tokens_are_the_transformers_engines(family):
    reference = MODELS[family]()
    engine = MlxEngine(compact_policy(reference))
    engine.refresh(EXACT)
    answers = engine.generate(JOBS)
    assert accepted(answers, reference) == {True}
    assert tokens(answers) == tokens(TransformersEngine(Policy(reference)).generate(JOBS))


def test_an_episodes_next_turn_starts_from_its_kept_row_until_the_weights_change(monkeypatch):
    trainer = Policy(family_model("gemma3_text"))
    policy = compact_policy(trainer.model)
    engine = MlxEngine(policy)
    prefilled = []
    hidden_states = model.MlxModel.hidden_states

    def counting(self, ids, attention):
        prefilled.append(ids.size)
        return hidden_states(self, ids, attention)

    monkeypatch.setattr(model.MlxModel, "hidden_states", counting)
    prompt = list(range(30, 50))
    for expected in (20, 1 + 3, 1 + 3, 20 + 3 * (5 + 3)):
        if expected > 20:
            policy.apply_patch(train(trainer))
        turn = job(prompt, rows=1, limit=5, stop_ids=()).model_copy(update={"may_continue": True})
        prefilled.clear()
        [[completion]] = answers = engine.generate([turn])
        assert prefilled[0] == expected
        assert accepted(answers, trainer.model, [turn]) == {True}
        prompt += [*unpack_ids(completion.tokens), 7, 8, 9]


@torch.inference_mode()
def test_branches_fork_end_and_join_while_the_cache_grows(monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 5)
    monkeypatch.setattr(decoder, "_SPARE_TOKENS", 1)
    monkeypatch.setattr(model, "CONVERTED_VALUES", 2000)
    reference = family_model("gemma3_text")
    under_test = MlxDecoder(compact_policy(reference), SharedWeights())
    choose = np.random.default_rng(0)
    branches = [[0, 30, 31], [7]]
    under_test.step(NO_INDICES, NO_INDICES, branches, CacheCapacity(2, 3, 2, 12))
    for step, count in enumerate((5, 5, 3, 4, 5, 2, 5, 1, 3, 5)):
        parents = choose.integers(len(branches), size=count)
        sampled = choose.integers(300, size=count)
        prompts = [list(range(40, 40 + 3 * step))] if step in (2, 7) else []
        branches = [[*branches[parent], token] for parent, token in zip(parents, sampled, strict=True)]
        branches += prompts
        logits = under_test.step(parents, sampled, prompts, CacheCapacity(2, 21, 5, 12))
        expected = torch.cat([plain_logits(reference, branch, [0]) for branch in branches])
        assert (logits - expected).abs().max() < 5e-5


def test_rope_frequencies_are_the_policys_own():
    reference = family_model("gemma3_text")
    halved = {
        name: (np.frombuffer(values, "<f4") / 2).tobytes()
        for name, values in rope_frequencies(reference).items()
    }
    set_rope_frequencies(reference, halved)
    answers = MlxEngine(compact_policy(reference)).generate(JOBS)
    assert accepted(answers, reference) == {True}
    assert accepted(answers, family_model("gemma3_text")) == {False}


@pytest.mark.parametrize("lora", [None, Lora(rank=4, alpha=12)], ids=["whole model", "lora"])
def test_it_follows_patches(lora):
    reference = family_model("qwen3")
    if lora:
        adapter.attach(reference, lora)
        adapter.initialize(reference, seed=0)
    trainer = Policy(reference)
    policy = compact_policy(reference)
    engine = MlxEngine(policy)
    engine.refresh(EXACT)
    before = engine.generate(JOBS)

    policy.apply_patch(train(trainer))
    engine.refresh(EXACT)
    assert accepted(engine.generate(JOBS), reference) == {True}
    assert accepted(before, reference) == {False}
    assert list(policy.serialize()) == list(trainer.serialize())


def test_in_bfloat16_it_follows_patches_and_can_change_to_float32():
    reference = family_model("gemma3_text")
    policy = compact_policy(reference, torch.bfloat16)
    engine = MlxEngine(policy)
    engine.generate(JOBS[2:])
    policy.apply_patch(train(Policy(reference)))
    assert 1e-3 < Evidence.pool(evidence_of(engine.generate(JOBS), reference)).logit_error < 0.05
    with policy.computing_in(torch.float32):
        assert accepted(engine.generate(JOBS), reference) == {True}


def test_in_float16_it_follows_patches_in_the_same_memory_and_reports_an_overflow():
    reference = family_model("qwen3")
    trainer = Policy(reference)
    policy = compact_policy(reference)
    engine = MlxEngine(policy)
    engine.refresh(EXACT)
    policy.cast(torch.float16)
    engine.generate(JOBS[2:])
    policy.apply_patch(train(trainer))
    assert 1e-4 < Evidence.pool(evidence_of(engine.generate(JOBS), reference)).logit_error < 5e-3
    assert policy.hash() == trainer.hash()
    with policy.computing_in(torch.float32):
        assert accepted(engine.generate(JOBS[2:]), reference, JOBS[2:]) == {True}

    policy.model.model.norm.weight.data.fill_(60_000)
    with pytest.raises(Float16Overflow):
        engine.generate(JOBS[2:])


def test_mlx_and_torch_hold_each_matrix_once_in_two_bytes():
    reference = family_model("qwen3", hidden_size=256, vocab_size=4096)
    policy = compact_policy(reference)
    matrices = [tensor for tensor in policy.tensors.values() if tensor.ndim > 1]
    weights = SharedWeights()
    before = mx.get_active_memory()
    MlxDecoder(policy, weights)
    MlxDecoder(policy, weights)
    assert mx.get_active_memory() - before <= 2.1 * sum(matrix.numel() for matrix in matrices)
    for matrix in matrices:
        array = weights.share(matrix)
        assert array.dtype == mx.bfloat16
        assert np.frombuffer(array, np.uint16).ctypes.data == stored(matrix).data_ptr()


def test_the_policy_keeps_its_weights_after_the_engine_has_closed():
    policy = compact_policy(family_model("qwen3"))
    expected = policy.hash()
    engine = MlxEngine(policy)
    engine.refresh(EXACT)
    engine.close()
    MlxEngine(compact_policy(family_model("qwen3", seed=1))).refresh(EXACT)  # It would reuse freed memory.
    assert policy.hash() == expected


def test_a_decode_step_copies_no_layer_of_the_cache():
    policy = compact_policy(family_model("qwen3", head_dim=64))
    under_test = MlxDecoder(policy, SharedWeights())
    capacity = CacheCapacity(prompts=1, prompt_tokens=128, rows=32, row_tokens=8)
    under_test.step(NO_INDICES, NO_INDICES, [range(128)], capacity)
    keys_of_one_layer = 4 * 32 * 136 * policy.shape.key_width
    for parents in ([0] * 32, range(32), range(1, 32)):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        under_test.step(np.array(parents), np.array(parents), [], capacity)
        assert mx.get_peak_memory() - before < keys_of_one_layer / 2


def test_a_group_is_prefilled_once_and_the_cache_keeps_to_its_budget(monkeypatch):
    reference = family_model("qwen3")
    budget = 4 * 32 * 4 * Policy(reference).shape.cache_per_token  # Four rows of 32 tokens.
    prefilled = []
    cache_sizes = []
    step = MlxDecoder.step

    def watched_step(self, parents, sampled, prompts, capacity):
        logits = step(self, parents, sampled, prompts, capacity)
        prefilled.extend(prompts)
        cache_sizes.append(sum(array.nbytes for array in (*self._cache.keys, *self._cache.values)))
        return logits

    monkeypatch.setattr(MlxDecoder, "step", watched_step)
    jobs = [job(range(30, 50), name=name, rows=4, limit=12, stop_ids=()) for name in range(2)]
    answers = MlxEngine(compact_policy(reference, cache_bytes=budget)).generate(jobs)
    assert accepted(answers, reference, jobs) == {True}
    assert len(prefilled) == 2 and max(cache_sizes) == budget


def test_it_runs_on_a_thread_other_than_the_one_that_built_it():
    reference = family_model("llama3_2")
    engine = MlxEngine(compact_policy(reference))
    with ThreadPoolExecutor(1) as model_thread:
        answers = model_thread.submit(engine.generate, JOBS).result()
    assert accepted(answers, reference) == {True}


def test_float32_is_never_rounded_as_tf32(monkeypatch):
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    MlxEngine(compact_policy(family_model("qwen3"))).refresh(EXACT)
    assert mx.config.get("MLX_ENABLE_TF32", 1) == 0


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3_moe", {}, "this is qwen3_moe"),
        ("qwen3_5", {}, "this is qwen3_5"),
        ("qwen3", {"hidden_act": "relu"}, "activation relu"),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
    ],
)
def test_an_unsupported_model_is_an_engine_fault(family, changes, reason):
    engine = MlxEngine(compact_policy(family_model(family, **changes)))
    with pytest.raises(EngineFault, match=f"MLX cannot run this model.*{reason}"):
        engine.refresh(EXACT)
    engine.close()


def test_a_forward_pass_that_disagrees_with_the_policys_is_an_engine_fault(monkeypatch):
    monkeypatch.setattr(model, "_rotate", lambda heads, rotation: heads)
    with pytest.raises(EngineFault, match="disagrees with the weights"):
        MlxEngine(compact_policy(family_model("qwen3"))).refresh(EXACT)


def fail_attention(monkeypatch, message, above_rows):
    attend = mx.fast.scaled_dot_product_attention

    def failing(queries, *arguments, **options):
        if len(queries) > above_rows:
            raise RuntimeError(message)
        return attend(queries, *arguments, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", failing)


OUT_OF_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory"


def test_running_out_of_memory_shrinks_the_batch(monkeypatch):
    fail_attention(monkeypatch, OUT_OF_MEMORY, above_rows=2)
    reference = family_model("qwen3")
    assert accepted(MlxEngine(compact_policy(reference)).generate(JOBS), reference) == {True}


@pytest.mark.parametrize("message", [OUT_OF_MEMORY, "[metal::Device] Unable to load kernel"])
def test_a_failure_that_no_smaller_batch_avoids_is_an_engine_fault(monkeypatch, message):
    fail_attention(monkeypatch, message, above_rows=0)
    with pytest.raises(EngineFault, match="MLX fails to generate"):
        MlxEngine(compact_policy(family_model("qwen3"))).generate(JOBS)


def test_an_mlx_that_does_not_import_is_an_engine_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    monkeypatch.delitem(sys.modules, SharedWeights.__module__)
    engine = MlxEngine(compact_policy(family_model("qwen3")))
    with pytest.raises(EngineFault, match=r"mlx\.core"):
        engine.refresh(EXACT)
    engine.close()


@pytest.mark.slow
def test_the_engine_and_its_config_import_without_mlx():
    package = "rollswarm.node.inference.mlx"
    program = f"import sys; sys.modules['mlx'] = None; import {package}.config, {package}.engine"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("engine", "device", "version", "expected"),
    [
        ("auto", "mps", "0.32.5", True),
        ("auto", "mps", "1.0.0.dev1", True),
        ("auto", "mps", "0.31.2", False),
        ("auto", "mps", None, False),
        ("auto", "cpu", "0.32.5", False),
        ("transformers", "mps", "0.32.5", False),
        ("mlx", "cpu", "0.32.5", True),
    ],
)
def test_a_mac_chooses_mlx_by_itself_and_the_flag_forces_it(monkeypatch, engine, device, version, expected):
    monkeypatch.setattr(config, "installed_mlx_version", lambda: version)
    assert config.should_use_mlx(engine, torch.device(device)) is expected


@pytest.mark.parametrize("version", [None, "0.31.2"])
def test_the_flag_says_how_to_install_a_missing_mlx(monkeypatch, version):
    monkeypatch.setattr(config, "installed_mlx_version", lambda: version)
    with pytest.raises(NodeError, match=rf"{version or 'none'} is installed.*pip install.*\[mlx\]"):
        config.should_use_mlx("mlx", torch.device("mps"))
