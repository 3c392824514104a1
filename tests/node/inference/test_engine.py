import random
from collections import deque

import pytest
import torch

from kit import models
from kit.models import ARCHITECTURES, plain_logits, tiny_policy
from rollswarm.node import NodeError
from rollswarm.node.inference import attention, decoders
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.policy.memory_plan import MemoryPlan, PassSizes
from rollswarm.node.records import Row, pack_ids, unpack_ids
from rollswarm.verify import Tolerance, dice, examine, judge
from rollswarm.verify.proof import flaw

JOBS = [
    models.job([0, 30, 31], name=1),
    models.job([0, *range(40, 55)], name=2),
    models.job([0], name=3, limit=5, temperature=0.7),
]


def verdicts(model, jobs, answers):
    with torch.no_grad():
        for job, completions in zip(jobs, answers, strict=True):
            for row, completion in zip(job.rows, completions, strict=True):
                ids = unpack_ids(completion.tokens)
                assert not flaw(ids, completion.proof, limit=row.limit, stop_ids=job.stop_ids, vocabulary=300)
                logits = plain_logits(model, unpack_ids(row.prompt), ids)
                key = dice(job.nonce, [row.sample])[0]
                yield judge(
                    examine(logits, ids, completion.proof, key, job.temperature), Tolerance()
                ).accepted


def counting(policy):
    """An engine, and how many tokens each of its passes takes."""
    engine, passes = TransformersEngine(policy), []
    assert engine.decoder.shares_prompts
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passes.append(ids[0].numel())
    )
    return engine, passes


def tokens(answers):
    return [[completion.tokens for completion in completions] for completions in answers]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_batch_passes_verification_row_by_row_and_another_model_fails(architecture):
    policy = tiny_policy(architecture)
    answers = TransformersEngine(policy).generate(JOBS)
    assert len({len(ids) for group in tokens(answers) for ids in group}) > 2
    assert all(verdicts(policy.model, JOBS, answers))
    assert not any(verdicts(tiny_policy(architecture, seed=1).model, JOBS, answers))


def test_tokens_do_not_depend_on_what_shares_the_batch():
    engine = TransformersEngine(tiny_policy())
    together = tokens(engine.generate(JOBS))
    assert together == [tokens(engine.generate([job]))[0] for job in JOBS]
    engine.max_rows = 3
    assert together == tokens(engine.generate(JOBS[::-1]))[::-1]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gemma2"])
def test_each_distinct_prefix_is_computed_once_and_nothing_else_is(architecture):
    policy, progress = tiny_policy(architecture), []
    jobs = [models.job([0, 30, *range(40, 40 + name)], name=name, rows=8, temperature=0.1) for name in (1, 9)]
    jobs.append(models.job([0, 30, 31], name=3, temperature=0.1))
    engine, passes = counting(policy)
    answers = engine.generate(jobs, lambda *told: progress.append(told))
    rows = [
        (unpack_ids(job.rows[0].prompt), unpack_ids(ids))
        for job, group in zip(jobs, tokens(answers), strict=True)
        for ids in group
    ]
    given = {prompt[:end] for prompt, _ in rows for end in range(1, len(prompt) + 1)}
    sampled = [(prompt, ids[:end]) for prompt, ids in rows for end in range(1, len(ids))]
    assert sum(passes) == len(given) + len(set(sampled)) < len(given) + len(sampled)
    assert progress == sorted(progress) and progress[-1] == (240, 240)
    assert all(verdicts(policy.model, jobs, answers))


def test_a_job_joins_a_running_batch_and_leaves_as_soon_as_it_is_done():
    policy, system = tiny_policy(), range(100, 120)
    long, short, late = (
        models.job([*system, 30 + name], name=name, limit=limit, stop_ids=())
        for name, limit in enumerate((20, 2, 3))
    )
    engine, passes = counting(policy)
    engine.max_rows, withdrawn = 8, models.job([5])
    waiting = deque([long, short, withdrawn])
    stream = engine.stream(waiting, lambda *_: None)
    answered = [next(stream)]
    assert len(passes) == 2
    waiting.remove(withdrawn)
    waiting.append(late)
    answered += stream
    assert [job for job, _ in answered] == [short, late, long]
    assert len(passes) == 20 and max(passes[1:]) <= 8, "the system prompt is not run again"
    assert all(verdicts(policy.model, *zip(*answered, strict=True)))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_rows_of_every_shape_come_and_go_and_pass_verification(architecture, monkeypatch):
    monkeypatch.setattr(attention, "PREFILL_CHUNK", 7)
    monkeypatch.setattr(decoders, "MIN_CACHE_TOKENS", 2)
    policy = tiny_policy(architecture, plan=MemoryPlan(passes=PassSizes(prefill_tokens=30)))
    choose = random.Random(0)

    def rows():
        prompts = [pack_ids(choose.choices((30, 31), k=choose.randint(1, 20))) for _ in range(2)]
        for sample in range(choose.randint(1, 14)):
            yield Row(prompt=choose.choice(prompts), sample=sample, limit=choose.randint(1, 14))

    jobs = [
        models.job([0], name=name, temperature=0.3).model_copy(update={"rows": (*rows(),)})
        for name in range(12)
    ]
    engine = TransformersEngine(policy)
    engine.max_rows = 9
    assert all(verdicts(policy.model, jobs, engine.generate(jobs)))


def test_long_rows_and_long_prompts_make_a_smaller_batch():
    token_bytes = 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, their width, float32.
    engine, passes = counting(tiny_policy(plan=MemoryPlan(cache_bytes=36 * token_bytes)))
    assert engine.rows_at_once(8) == 4
    engine.generate([models.job([0], rows=8, limit=8, stop_ids=())])
    assert max(passes) == 4
    passes.clear()
    engine.generate([models.job([first] * 8, rows=1, limit=2) for first in range(6)])
    assert max(passes) == 24
    passes.clear()
    engine.generate([models.job([0] * 40, limit=1)])
    assert passes == [40]


def test_the_model_is_as_it_was_found_at_each_yield_and_after_a_failure():
    policy, ids = tiny_policy(), torch.tensor([[0, 40, 41]])
    expected, engine = policy.model(ids).logits, TransformersEngine(policy)
    for _ in engine.stream(deque(JOBS), lambda *_: None):
        logits = policy.model(ids).logits
        assert logits.requires_grad and torch.equal(logits, expected)
    with (
        policy.model.lm_head.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(NodeError, match="fails"),
    ):
        engine.generate(JOBS)
    assert torch.equal(policy.model(ids).logits, expected)


def test_logits_that_are_not_finite_are_never_proven():
    engine, _ = counting(policy := tiny_policy())
    policy.model.lm_head.register_forward_hook(lambda _head, _inputs, logits: logits * torch.nan)
    with pytest.raises(NodeError, match="not finite"):
        engine.generate(JOBS)


def test_nothing_of_the_old_weights_outlives_an_update():
    policy, updated = tiny_policy(), tiny_policy(seed=1)
    engine = TransformersEngine(policy)
    before = engine.generate(JOBS)
    policy.load(updated.serialize())
    assert engine.generate(JOBS) == TransformersEngine(updated).generate(JOBS) != before
