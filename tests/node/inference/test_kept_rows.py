"""An engine's turns of episodes, which start from kept rows, against plain transformers passes."""

import random

import pytest
import torch

from kit.families import FAMILIES, family_model
from kit.models import plain_logits, tiny_policy, update_policy
from rollswarm.node.inference import attention
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.policy import adapter
from rollswarm.node.policy.compact import stored
from rollswarm.node.policy.memory_plan import MemoryPlan, PassSizes
from rollswarm.node.policy.model import Policy
from rollswarm.node.recipe import Lora
from rollswarm.node.records import Job, Row, pack_ids, unpack_ids
from rollswarm.verify import Tolerance, dice, examine, judge

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, their width, float32.
PROMPT = list(range(30, 50))


class Worker:
    """An engine whose proofs are checked against plain passes, and which counts the tokens that it runs."""

    def __init__(self, policy):
        self.policy = policy
        self.engine = TransformersEngine(policy)
        self.passes = []

    @torch.no_grad()
    def turn(self, prompts, limit=4, may_continue=True, stop_ids=()):
        """Generate a reply to each prompt, and return the prompts with their replies."""
        rows = (Row(prompt=pack_ids(ids), sample=sample, limit=limit) for sample, ids in enumerate(prompts))
        job = Job(nonce=bytes(32), temperature=1, stop_ids=stop_ids, rows=(*rows,), may_continue=may_continue)
        assert self.engine.decoder  # Its probes run now.
        self.passes = []
        embeddings = self.policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, ids, __: self.passes.append(ids[0].numel())):
            [completions] = self.engine.generate([job])
        histories = []
        for prompt, completion, seed in zip(prompts, completions, dice(job.nonce, range(256)), strict=False):
            reply = unpack_ids(completion.tokens)
            if self.policy.model.dtype == torch.float32:
                logits = plain_logits(self.policy.model, prompt, reply)
                assert judge(examine(logits, reply, completion.proof, seed, 1.0), Tolerance()).accepted
            histories.append([*prompt, *reply])
        return histories

    def prefills(self, prompt, **options):
        """Return how many of a prompt's tokens a turn runs."""
        self.turn([prompt], limit=1, **options)
        return sum(self.passes)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2", "qwen3_moe", "gemma3_text"])
def test_a_turn_prefills_only_the_tokens_that_are_new(architecture):
    worker = Worker(
        Policy(family_model(architecture)) if architecture in FAMILIES else tiny_policy(architecture)
    )
    histories = worker.turn([PROMPT] * 3)
    assert len(set(map(tuple, histories))) == 3
    for _ in range(2):
        histories = worker.turn([[*history, 7, 8] for history in histories])
        assert worker.passes == [3 * (1 + 2), 3, 3, 3]
    assert worker.prefills([*histories[0][:-6], 9, 9]) == 2
    assert worker.prefills(histories[1][:10]) == 1


def test_a_job_that_cannot_continue_keeps_nothing_and_reads_no_weights(monkeypatch):
    monkeypatch.setattr("rollswarm.node.inference.kept_rows.weights_checksum", None)
    worker = Worker(tiny_policy())
    assert [worker.prefills(PROMPT, may_continue=False) for _ in range(2)] == [20, 20]


def test_rows_are_found_only_under_the_weights_and_the_dtype_that_computed_them():
    worker = Worker(policy := tiny_policy())
    assert [worker.prefills(PROMPT) for _ in range(2)] == [20, 1]
    patch, _ = update_policy(policy, [tensor.detach() * 1.1 for tensor in policy.tensors.values()])
    assert [worker.prefills(PROMPT) for _ in range(2)] == [20, 1]
    policy.apply_patch(lambda: patch, undo=True)
    assert worker.prefills(PROMPT) == 1, "two versions may alternate"
    for dtype in (torch.bfloat16, torch.float16):
        with policy.computing_in(dtype):
            assert [worker.prefills(PROMPT) for _ in range(2)] == [20, 1]
    for tensor in policy.tensors.values():
        stored(tensor).view(torch.int32).view(-1)[-1] += 1 << 16  # The least change, and nobody is told.
        assert worker.prefills(PROMPT) == 20
    worker.engine.close()
    assert worker.prefills(PROMPT) == 20


def test_a_new_adapter_and_a_new_base_are_new_weights():
    model = tiny_policy().model
    adapter.attach(model, Lora(rank=2))
    adapter.initialize(model, seed=0)
    worker = Worker(policy := Policy(model))
    for tensors in (policy.tensors, policy.base):
        worker.prefills(PROMPT)
        stored(next(iter(tensors.values()))).mul_(2)
        assert worker.prefills(PROMPT) == 20


def test_kept_tokens_do_not_count_against_a_steps_prefill():
    worker = Worker(tiny_policy(plan=MemoryPlan(passes=PassSizes(prefill_tokens=30))))
    histories = worker.turn([[first, *PROMPT] for first in range(4)])
    assert max(worker.passes) <= 30
    worker.turn(histories)
    assert worker.passes == [4] * 4


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("budget", [150, 400])
def test_any_prompts_are_proved_and_the_batch_and_kept_rows_share_the_budget(
    architecture, budget, monkeypatch
):
    worker = Worker(tiny_policy(architecture, plan=MemoryPlan(cache_bytes=budget * TOKEN_BYTES)))
    attend = attention.AttentionPass.attend
    sizes = []

    def measuring(self, *arguments):
        output = attend(self, *arguments)
        layers = [*self._prompt_cache._layers.values(), *self._branch_cache._layers.values()]
        sizes.append((sum(layer.nbytes for layer in layers), worker.engine._kept_rows.size))
        return output

    monkeypatch.setattr(attention.AttentionPass, "attend", measuring)
    choose = random.Random(0)
    seen = [[]]
    for _ in range(14):
        prompts = [
            earlier[: choose.choice([50, choose.randint(0, 50)])]
            + choose.choices((30, 31), k=choose.randint(1, 15))
            for earlier in choose.choices(seen[-8:], k=choose.randint(1, 4))
        ]
        seen += worker.turn(prompts * 2, may_continue=choose.random() < 0.8, stop_ids=tuple(range(60)))
    assert max(map(sum, sizes)) <= budget * TOKEN_BYTES
    assert max(kept for _, kept in sizes) > budget * TOKEN_BYTES / 4


def test_running_out_of_memory_frees_the_kept_rows():
    worker = Worker(tiny_policy())
    worker.prefills(PROMPT)
    failures = [torch.OutOfMemoryError()]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    with worker.policy.model.model.norm.register_forward_hook(fail_once):
        assert worker.prefills(PROMPT) == 1 + 20


def test_a_decoder_that_cannot_keep_rows_prefills_whole_prompts():
    worker = Worker(tiny_policy("bloom"))
    assert [worker.prefills(PROMPT) for _ in range(2)] == [20, 20]
