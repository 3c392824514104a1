"""`rollswarm check` advises on `sampling.max_tokens` and on thinking, from the replies that it sampled."""

import pytest

from kit.models import EOS
from kit.tasks.episodes import staged
from kit.tasks.templates import tokenizer_of
from rollswarm.node import RunConfig, check
from rollswarm.node.commands.check_lengths import (
    ReplyLength,
    advise_on_lengths,
    advise_on_thinking,
    reply_lengths,
)
from rollswarm.node.records import Rollout, Segment, pack_ids

SUM = {"question": "3 + 4?", "answer": 7}


def advice_for(lengths, max_tokens, group_size=8, context=100_000, rows=(SUM,)):
    sampling = {"max_tokens": max_tokens, "group_size": group_size}
    with staged(None, context, tasks=list(rows), rewards="builtin:number", sampling=sampling) as stage:
        measured = [ReplyLength(tokens, tokens == max_tokens) for tokens in lengths]
        return advise_on_lengths(measured, stage.suite.settings, stage.prompts, stage.suite.source.listed)


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "suggestion", "is_warning"),
    [
        ([256] * 2 + [100] * 14, 256, 512, True),
        ([384] * 12 + [100] * 4, 384, 2048, True),
        ([256] + [10] * 15, 256, None, False),
        ([600, 20], 2048, None, False),
        ([200, 20], 2048, 512, False),
        ([3, 2], 2048, 64, False),
        ([3, 2], 16, None, False),
    ],
)
def test_the_suggested_limit_follows_the_lengths(lengths, max_tokens, suggestion, is_warning):
    advice = advice_for(lengths, max_tokens)
    assert (advice.max_tokens, bool(advice.warnings)) == (suggestion, is_warning)
    said = advice.warnings + advice.notes
    assert f"sampling.max_tokens = {suggestion}" in said[0] if suggestion else not said


def test_no_limit_is_suggested_that_the_run_would_refuse():
    rows = [SUM, SUM | {"question": "x" * 594}]  # The template adds 6 tokens.
    assert advice_for([256], 256, context=1024, rows=rows).max_tokens == 424
    full = advice_for([424], 424, context=1024, rows=rows)
    assert full.max_tokens is None and "context has no room" in full.warnings[0]
    assert advice_for([2048], 2048, group_size=128).max_tokens == 4096
    full = advice_for([2048], 2048, group_size=256)
    assert full.max_tokens is None and "smaller sampling.group_size" in full.warnings[0]


def test_each_reply_of_an_episode_is_measured_and_one_that_ends_at_the_limit_is_not_truncated():
    def rollout(*replies, **fields):
        said = [Segment(tokens=pack_ids(ids), behaviour_logprobs=bytes(4 * len(ids))) for ids in replies]
        given = Segment(tokens=pack_ids([9] * 20))
        return Rollout(segments=tuple(part for reply in said for part in (given, reply)), **fields)

    rollouts = [
        rollout([5, 5, 5], [5, 5, EOS], [EOS], stopped=False),
        rollout([5, 5, 5], stopped=False, cut=3),
    ]
    measured = [(length.tokens, length.is_truncated) for length in reply_lengths(rollouts, 3, [EOS])]
    assert measured == [(3, True), (3, False), (1, False), (3, False)]


@pytest.mark.parametrize(
    ("template", "kwargs", "reply", "is_advised"),
    [
        ("qwen3", {}, "<think>Let me add these up.</think>7", True),
        ("qwen3", {}, "<think>Let me add", True),
        ("qwen3", {}, "<think>Hm</think>The sum of these two is 7", False),
        ("qwen3", {"enable_thinking": True}, "<think>Let me add", False),
        ("qwen2_5", {}, "<think>Let me add", False),
    ],
)
def test_thinking_is_named_only_where_turning_it_off_would_help(template, kwargs, reply, is_advised):
    tasks = {"source": [SUM], "chat_template_kwargs": kwargs}
    with staged(tokenizer_of(template), tasks=tasks, rewards="builtin:number") as stage:
        note = advise_on_thinking([stage.score([reply])], stage.prompts)
    assert "enable_thinking = false" in note if is_advised else note is None


def test_the_report_shows_the_lengths_and_the_suggestion(model_folder):
    sampling = {"group_size": 2, "max_tokens": 4}
    run = RunConfig(model=model_folder, tasks=[SUM], rewards="builtin:number", sampling=sampling)
    trial = check(run, groups=1)
    assert (trial.reply_tokens, trial.max_tokens, trial.suggested_max_tokens) == ([4, 4], 4, 64)
    assert "4 to 4 tokens, median 4" in str(trial) and "try sampling.max_tokens = 64" in str(trial)
