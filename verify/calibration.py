"""Tolerances from what honest arithmetic was seen to do."""

import math
from collections.abc import Sequence
from dataclasses import astuple

from .verdict import Evidence, Tolerance, slack

HEADROOM = 1.4
"""How much worse than the calibrating machine an honest peer may be on average."""
MIN_TOKENS = 64


def calibrate(honest: Sequence[Evidence]) -> Tolerance:
    """From the evidence of honest completions; a few thousand tokens give steady values.

    A small sample misses the tails, so each bound is the larger of a multiple of the worst that was
    seen and a multiple of the mean. None is tighter than the float32 default.
    """
    pooled = Evidence.pool(honest)
    if len(pooled) < MIN_TOKENS:
        raise ValueError(f"calibrating takes at least {MIN_TOKENS} tokens, and got {len(pooled)}")
    mean = pooled.logit_error
    # Every prefix is a completion that might have been: this is how short ones get their due.
    prefixes = (each.first(1 << power) for each in honest for power in range(len(each).bit_length() + 1))
    worst = max(each.logit_error / slack(len(each)) for each in prefixes)
    measured = Tolerance(
        logit_error=max(1.5 * mean, HEADROOM * worst),
        margin=max(7 * mean, -2 * pooled.least_lead),
        pooled_error=HEADROOM * mean,
        pooled_loss=max(mean**2 / 4, 3 * pooled.draw_loss),
    )
    pairs = zip(astuple(measured), astuple(Tolerance()), strict=True)
    return Tolerance(*(float(f"{max(pair):.3g}") for pair in pairs))


def drift(honest: Sequence[Evidence], tolerance: Tolerance) -> float:
    """The factor, at least 1, by which `tolerance` must be scaled to accept this honest work.

    Its mean error keeps its headroom too. A NaN says nothing of how large errors are, and is passed over.
    """
    pooled = Evidence.pool(honest)
    worst = max(completion.logit_error / slack(len(completion)) for completion in honest)
    factors = (
        HEADROOM * pooled.logit_error / tolerance.usual_error,
        worst / tolerance.logit_error,
        -pooled.least_lead / tolerance.margin,
    )
    return max([1.0, *filter(math.isfinite, factors)])
