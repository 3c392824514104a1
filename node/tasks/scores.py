"""The results of scoring: each group's rewards, and the reward metrics and failures of a batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pydantic import field_serializer

from ...swarm.privacy import without_paths
from ...swarm.wire import Message
from ..records import IDENTITY_BYTES, Group, Rollout
from .rewards.scorer import Replies, Scores

# What a commit has room for.
MAX_REWARD_METRICS = 192
_MAX_METRIC_NAME = 64
_MAX_FAILURES = 3

_MAX_MAGNITUDE = 1e30
"""A metric leaves out values this large, and so infinities and NaN."""


@dataclass(frozen=True)
class ScoredGroup:
    """One task's rollouts, their text as the rewards saw it, and their scores."""

    rollouts: tuple[Rollout, ...]
    """Cut at their stop strings."""
    replies: Replies
    scores: Scores

    def applied_to(self, group: Group) -> Group:
        """Return a copy of `group` that has these rollouts, scores, extra columns and rewards."""
        scores_by_label = {label: tuple(values) for label, values in self.scores.parts.items()}
        fields = {"rollouts": self.rollouts, "scores": scores_by_label, "extra_columns": self.scores.extras}
        return group.model_copy(update=fields).with_rewards(self.scores.rewards)


class RewardDiagnostics(Message):
    """The metrics and failures that scoring gave besides the rewards. Add those of a batch's parts with +."""

    failures: tuple[str, ...] = ()
    """The first few distinct error messages of the reward functions."""
    failure_count: int = 0
    sums: dict[str, tuple[float, int]] = {}
    """Each metric's total, and how many values went into it."""
    task_identities: bytes = b""
    """The identities of the tasks that were scored, packed as in `Commit.task_identities`."""

    @field_serializer("failures")
    def _without_paths(self, failures: tuple[str, ...]) -> tuple[str, ...]:
        """Hide this machine's paths, which a reward's name or exception may hold, from other trainers."""
        return tuple(map(without_paths, failures))

    @classmethod
    def of(cls, groups: Iterable[ScoredGroup]) -> Self:
        """Collect the diagnostics of some scored groups."""
        total = cls()
        for group in groups:
            scores = group.scores
            metrics = {f"rewards/{name}": values for name, values in scores.parts.items()}
            metrics |= {f"logged/{name}": values for name, values in scores.metrics.items()}
            valid = {name[:_MAX_METRIC_NAME]: _valid_values(values) for name, values in metrics.items()}
            sums = {name: (sum(values), len(values)) for name, values in valid.items() if values}
            total += cls(
                failures=tuple(scores.failures),
                failure_count=len(scores.failures),
                sums=sums,
                task_identities=group.replies.task.identity.to_bytes(IDENTITY_BYTES),
            )
        return total

    def __add__(self, other: Self) -> Self:
        sums = dict(self.sums)
        for name, (other_total, other_count) in other.sums.items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = (total + other_total, count + other_count)
        return type(self)(
            failures=tuple(dict.fromkeys([*self.failures, *other.failures]))[:_MAX_FAILURES],
            failure_count=self.failure_count + other.failure_count,
            sums=dict(list(sums.items())[:MAX_REWARD_METRICS]),
            task_identities=self.task_identities + other.task_identities,
        )

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric, and the number of reward failures if there were any."""
        metrics = {name: total / count for name, (total, count) in self.sums.items()}
        if self.failure_count:
            metrics["reward_failures"] = self.failure_count
        return metrics


def _valid_values(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and abs(value) < _MAX_MAGNITUDE]
