"""The figures of a step, and metrics.jsonl, which repeats them from the ledger."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from ...swarm.files import write_durably
from ..recipe import LONE
from ..records import Ending, Group, Rollout, unpack_floats
from .status import Step


def measure(groups: Sequence[Group], **others: float | None) -> dict[str, int | float]:
    """Figures that do not exist, or are not finite, are left out."""
    rollouts = [rollout.kept for group in groups for rollout in group.rollouts]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    segments = (segment for rollout in rollouts for segment in rollout.segments)
    logprobs = unpack_floats(b"".join(segment.behaviour_logprobs or b"" for segment in segments))
    figures = {
        "reward": fmean(rewards) if rewards else None,
        "groups": len(groups),
        "refills": sum(group.replaced for group in groups) or None,
        "tokens": sum(len(rollout.sampled_ids) for rollout in rollouts),
        # Each token was drawn from the policy, so its mean surprise estimates the entropy without bias.
        "entropy": -sum(logprobs) / len(logprobs) if logprobs else None,
        "flat_share": fmean(group.is_flat for group in groups),
        "truncated_share": fmean(not rollout.stopped for rollout in rollouts),
        "invalid_rewards": len(rollouts) - len(rewards),
        "lag": max(group.slot.lag for group in groups),
        "logit_error": max(turn.logit_error for group in groups for turn in group.turns),
        "least_lead": min(turn.least_lead for group in groups for turn in group.turns),
        **episode_figures(rollouts),
        **_source_figures(groups),
        **others,
    }
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def episode_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The mean number of turns; all else is a count."""
    if not (episodes := [each.episode for each in rollouts if each.episode]):
        return {}
    counts = {
        "count": len(episodes),
        "turns": fmean(len(each.segments) // 2 for each in rollouts if each.episode),
        "tool_calls": sum(each.tool_calls for each in episodes),
        "tool_failures": sum(each.tool_failures for each in episodes),
        "tool_timeouts": sum(each.tool_timeouts for each in episodes),
        **{ending.value: sum(each.ending is ending for each in episodes) for ending in Ending},
    }
    return {f"episodes/{name}": value for name, value in counts.items()}


def _source_figures(groups: Sequence[Group]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    named = (each.slot for each in groups if each.slot.source != LONE or each.slot.difficulty is not None)
    for source in dict.fromkeys(slot.source for slot in named):
        own = [group for group in groups if group.slot.source == source]
        values = {
            "groups": len(own),
            "reward": _mean(each.reward for group in own for each in group.rollouts),
            "flat_share": fmean(group.is_flat for group in own),
            "difficulty": _mean(group.slot.difficulty for group in own),
        }
        figures |= {f"sources/{source}/{name}": value for name, value in values.items()}
    return figures


def _mean(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return fmean(known) if known else None


def stamped(metrics: dict[str, int | float]) -> dict[str, int | float]:
    """For a commit that makes a version, as it is proposed."""
    return metrics | {"committed_at": round(time.time(), 3)}


def rewrite_metrics(path: Path, steps: Iterable[Step]) -> None:
    """The ledger is the truth, so a line that a crash lost or tore comes back."""
    write_durably(path, "".join(map(_line, steps)).encode())


def append_metrics(path: Path, steps: Iterable[Step]) -> None:
    with path.open("a") as file:
        file.writelines(map(_line, steps))


def _line(step: Step) -> str:
    return json.dumps(step.to_json()) + "\n"
