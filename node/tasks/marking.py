"""Between rollouts and their scores: stop strings on the way in, figures and failures on the way out."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ...swarm.wire import Message
from ..records import Group, Rollout
from .scorer import Replies, Scores

MAX_FIGURES, _MAX_NAME = 192, 64
"""What a commit has room for."""
_MAX_FAILURES = 3


def cut_at_stop(
    rollout: Rollout, decode: Callable[[Sequence[int]], str], stops: Sequence[str]
) -> tuple[Rollout, str]:
    """The rollout and its text. The tokens keep the stop string, so that it is learned; the text doesn't."""
    ids = rollout.sampled_ids
    text = decode(ids)
    if not any(stop in text for stop in stops):
        return rollout, text
    count = bisect.bisect_left(
        range(len(ids)), True, key=lambda count: any(stop in decode(ids[:count]) for stop in stops)
    )
    text = decode(ids[:count])
    end = min(text.index(stop) for stop in stops if stop in text)
    return rollout.model_copy(update={"cut": count}), text[:end]


@dataclass(frozen=True)
class Marked:
    """One task's rollouts, as the rewards saw them, and what they said."""

    rollouts: tuple[Rollout, ...]
    replies: Replies
    scores: Scores

    def applied_to(self, group: Group) -> Group:
        parts = {label: tuple(values) for label, values in self.scores.parts.items()}
        return group.model_copy(update={"rollouts": self.rollouts, "scores": parts}).scored(
            self.scores.rewards
        )


class Remarks(Message):
    """What scoring gave besides the rewards. Those of a batch's parts add up to the batch's."""

    failures: tuple[str, ...] = ()
    """The first few that differ."""
    failure_count: int = 0
    sums: dict[str, tuple[float, int]] = {}
    """Each figure's total, and how many values went into it."""

    @classmethod
    def of(cls, marks: Iterable[Marked]) -> Self:
        total = cls()
        for scores in (each.scores for each in marks):
            named = {f"rewards/{name}": each for name, each in scores.parts.items()}
            named |= {f"logged/{name}": each for name, each in scores.metrics.items()}
            valid = {
                name[:_MAX_NAME]: [value for value in values if value is not None and abs(value) < 1e30]
                for name, values in named.items()
            }
            sums = {name: (sum(values), len(values)) for name, values in valid.items() if values}
            total += cls(failures=tuple(scores.failures), failure_count=len(scores.failures), sums=sums)
        return total

    def __add__(self, other: Self) -> Self:
        sums = dict(self.sums)
        for name, (value, count) in other.sums.items():
            before = sums.get(name, (0.0, 0))
            sums[name] = (before[0] + value, before[1] + count)
        return type(self)(
            failures=tuple(dict.fromkeys([*self.failures, *other.failures]))[:_MAX_FAILURES],
            failure_count=self.failure_count + other.failure_count,
            sums=dict(list(sums.items())[:MAX_FIGURES]),
        )

    @property
    def figures(self) -> dict[str, float]:
        means = {name: total / count for name, (total, count) in self.sums.items()}
        return means | ({"reward_failures": self.failure_count} if self.failure_count else {})
