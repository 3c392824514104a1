"""95% confidence intervals for a mean, a pass rate, and a change that is paired by task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance
from typing import Self

_Z = NormalDist().inv_cdf(0.975)
_BISECTIONS = 50


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> Self:
        """Estimate a mean from two or more values, with Student's t interval."""
        mean = fmean(values)
        half_width = _t_quantile(len(values) - 1) * math.sqrt(variance(values) / len(values))
        return cls(mean, mean - half_width, mean + half_width)

    @classmethod
    def of_rate(cls, shares: Sequence[float], samples: int = 1) -> Self:
        """Estimate a pass rate from the share of each task's `samples` that passed, with Wilson's interval.

        The interval uses the effective number of independent trials, from one for each task to one for each
        sample.
        """
        rate = fmean(shares)
        tasks = len(shares)
        variance_of_mean = variance(shares) / tasks
        trials = tasks
        if variance_of_mean:
            trials = min(max(rate * (1 - rate) / variance_of_mean, tasks), tasks * samples)
        shrinkage = _Z**2 / trials
        centre = (rate + shrinkage / 2) / (1 + shrinkage)
        half_width = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
        return cls(rate, max(centre - half_width, 0.0), min(centre + half_width, 1.0))

    @classmethod
    def of_rate_change(cls, changes: Sequence[float]) -> Self:
        """Estimate the change in a rate from each task's change, which is from -1 to 1."""
        change = cls._of_discrete_change(changes, 1.0)
        return cls(change.value, max(change.low, -1.0), min(change.high, 1.0))

    @classmethod
    def of_mean_change(cls, changes: Sequence[float], reward_range: float) -> Self:
        """Estimate the change in a mean reward from each task's change.

        `reward_range` is by how much a task could change, which matters only if none did.
        """
        if all(changes) and len(set(changes)) > 1:
            return cls.of_mean(changes)
        return cls._of_discrete_change(changes, reward_range)

    @classmethod
    def _of_discrete_change(cls, changes: Sequence[float], default_size: float) -> Self:
        """Estimate a mean change where few tasks may have changed, so that Student's interval is too narrow.

        If every task changes by 0 or by one size, up or down, this is Tango's interval. Otherwise it spans
        Student's, and Tango's for changes of the one size that gives the same mean and variance.
        """
        sizes = [abs(change) for change in changes if change]
        max_size = max(sizes, default=0.0)
        size = fmean(sizes, weights=[size / max_size for size in sizes]) if sizes else default_size
        gains = sum(change for change in changes if change > 0) / size
        losses = sum(-change for change in changes if change < 0) / size
        low = -size * _tango_upper_limit(losses, gains, len(changes))
        high = size * _tango_upper_limit(gains, losses, len(changes))
        if len(set(sizes)) <= 1:
            return cls(fmean(changes), low, high)
        student = cls.of_mean(changes)
        return cls(student.value, min(low, student.low), max(high, student.high))

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}.3f} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"


def _t_quantile(freedom: int) -> float:
    """Return the 97.5% quantile of Student's t. From 6 degrees of freedom, the series is within 1% of it."""
    if freedom < 6:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def _tango_upper_limit(gains: float, losses: float, tasks: int) -> float:
    """Return the largest difference of two paired rates that Tango's score test does not reject.

    `gains` tasks went from failing to passing, and `losses` the other way.
    """

    def is_rejected(difference: float) -> bool:
        # The likeliest rate of losses, given this difference, is the root of a quadratic.
        linear = (2 * tasks - gains + losses) * difference - gains - losses
        constant = -losses * difference * (1 - difference)
        loss_rate = (math.sqrt(max(linear**2 - 8 * tasks * constant, 0.0)) - linear) / (4 * tasks)
        task_variance = 2 * loss_rate + difference * (1 - difference)
        return (gains - losses - tasks * difference) ** 2 > _Z**2 * tasks * task_variance

    accepted = (gains - losses) / tasks
    rejected = 1.0
    for _ in range(_BISECTIONS):
        middle = (accepted + rejected) / 2
        if is_rejected(middle):
            rejected = middle
        else:
            accepted = middle
    return rejected
