"""Computing a step's metrics, and writing metrics.jsonl, which repeats them from the ledger."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from ...swarm.files import write_durably
from ..recipe import SINGLE_SOURCE
from ..records import Ending, Group, Rollout, unpack_floats
from .status import Step


def measure_step(groups: Sequence[Group], **others: float | None) -> dict[str, int | float]:
    """Compute a step's metrics from its groups, and add `others`. None and non-finite values are dropped."""
    rollouts = [rollout.up_to_stop for group in groups for rollout in group.rollouts]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    lengths = [len(rollout.sampled_ids) for rollout in rollouts]
    segments = (segment for rollout in rollouts for segment in rollout.segments)
    logprobs = unpack_floats(b"".join(segment.behaviour_logprobs or b"" for segment in segments))
    metrics = {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": stdev(rewards) if len(rewards) > 1 else None,
        "groups": len(groups),
        "refills": sum(group.replaced for group in groups) or None,
        "tokens": sum(lengths),
        # An episode that failed before its first turn has no completion.
        "completion_length": _mean(length for length in lengths if length),
        # Each token was drawn from the policy, so the mean surprisal estimates the entropy without bias.
        "entropy": -sum(logprobs) / len(logprobs) if logprobs else None,
        "flat_share": fmean(group.is_flat for group in groups),
        "truncated_share": fmean(not rollout.stopped for rollout in rollouts),
        "invalid_rewards": len(rollouts) - len(rewards),
        "lag": max(group.slot.lag for group in groups),
        "logit_error": max((turn.logit_error for group in groups for turn in group.turns), default=None),
        "least_lead": min((turn.least_lead for group in groups for turn in group.turns), default=None),
        **episode_metrics(rollouts),
        **_source_metrics(groups),
        **others,
    }
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Compute the `episodes/` metrics, if there are episodes. `turns` is a mean, and the rest are counts."""
    episodes = [rollout.episode for rollout in rollouts if rollout.episode]
    if not episodes:
        return {}
    counts = {
        "count": len(episodes),
        "turns": fmean(len(rollout.segments) // 2 for rollout in rollouts if rollout.episode),
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "tool_failures": sum(episode.tool_failures for episode in episodes),
        "tool_timeouts": sum(episode.tool_timeouts for episode in episodes),
        **{ending.value: sum(episode.ending is ending for episode in episodes) for ending in Ending},
    }
    return {f"episodes/{name}": value for name, value in counts.items()}


def _source_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Compute the `sources/` metrics, for the sources of a mix or a single source that has levels."""
    metrics: dict[str, float | None] = {}
    slots = [group.slot for group in groups]
    sources = [slot.source for slot in slots if slot.source != SINGLE_SOURCE or slot.difficulty is not None]
    for source in dict.fromkeys(sources):
        source_groups = [group for group in groups if group.slot.source == source]
        values = {
            "groups": len(source_groups),
            "reward": _mean(rollout.reward for group in source_groups for rollout in group.rollouts),
            "flat_share": fmean(group.is_flat for group in source_groups),
            "difficulty": _mean(group.slot.difficulty for group in source_groups),
        }
        metrics |= {f"sources/{source}/{name}": value for name, value in values.items()}
    return metrics


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def with_commit_time(metrics: dict[str, int | float]) -> dict[str, int | float]:
    """Add the current time to the metrics of a commit that makes a version, just as it is proposed."""
    return metrics | {"committed_at": round(time.time(), 3)}


def rewrite_metrics(path: Path, steps: Iterable[Step]) -> None:
    """Write metrics.jsonl afresh from the ledger's steps, restoring any line that a crash lost or tore."""
    write_durably(path, "".join(map(_line, steps)).encode())


def append_metrics(path: Path, steps: Iterable[Step]) -> None:
    """Append a line to metrics.jsonl for each step."""
    with path.open("a") as file:
        file.writelines(map(_line, steps))


def _line(step: Step) -> str:
    return json.dumps(step.to_json()) + "\n"
