"""Measuring `loss`, `kl` and `clip_fraction` on the tensors that a training pass has anyway.

Each is kept as a sum and a count, so that those of any split of a batch add up to the batch's.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from ...swarm.wire import Count, Message
from ..records import Group, Name
from .examples import Example, counted_rollouts, normalizer_of
from .losses import LossInputs, is_capped, is_clipped, kl_penalty
from .objective import Objective

_NAMES = ("loss", "kl", "clip_fraction")
_MAX_METRICS = 64
"""How many a peer may send. Those of a later release are skipped."""


class LossMetrics(Message):
    """The loss's metrics on part of a batch. Add those of the parts with +."""

    sums: Annotated[dict[Name, tuple[float | None, Count]], Field(max_length=_MAX_METRICS)] = {}
    """Each metric's total, or None if that is not finite, and what to divide it by."""

    def __add__(self, other: Self) -> Self:
        sums = dict(self.sums)
        for name in _NAMES:
            if name not in other.sums:
                continue
            total, count = sums.get(name, (0.0, 0))
            other_total, other_count = other.sums[name]
            total = None if total is None or other_total is None else _finite(total + other_total)
            sums[name] = (total, count + other_count)
        return type(self)(sums=sums)

    @property
    def means(self) -> dict[str, float]:
        """Each metric that is finite and has something to be a mean of."""
        return {
            name: total / count for name, (total, count) in self.sums.items() if total is not None and count
        }


class LossMeter:
    """Sums the metrics of one gradient's micro-batches on their device. Only `read` waits for the device."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._totals: dict[str, Tensor] = {}

    def add_loss(self, loss: Tensor) -> None:
        """Add a micro-batch's summed loss."""
        self._add("loss", loss.detach())

    @torch.no_grad()
    def add_inputs(self, examples: Sequence[Example], inputs: Sequence[LossInputs]) -> None:
        """Add a micro-batch's KL and clipping. Call it before a custom loss, which may change its inputs."""
        objective = self._objective
        if objective.needs_reference:
            self._add("kl", kl_penalty(_concatenate(inputs)).sum())
        stale = [
            (example, sequence)
            for example, sequence in zip(examples, inputs, strict=True)
            if example.behaviour_logprobs is not None
        ]
        if stale and objective.custom is None:
            self._add("clip_fraction", self._count_clipped(stale))

    def read(self, groups: Sequence[Group]) -> LossMetrics:
        """Return the metrics of these groups, all of whose micro-batches have been added.

        A rollout that was never run, as in a zero-variance group, has no loss and no clipped token, and
        counts in the means all the same.
        """
        objective = self._objective
        rollouts = [rollout for group in groups for rollout in counted_rollouts(group, objective)]
        tokens = sum(len(rollout.sampled_ids) for rollout in rollouts)
        counts = {"loss": sum(normalizer_of(group, objective) for group in groups)}
        if objective.needs_reference:
            counts["kl"] = tokens
        if objective.custom is None:  # Only a custom loss itself knows what it clips.
            counts["clip_fraction"] = len(rollouts) if objective.loss.name == "gspo" else tokens
        values = torch.stack(list(self._totals.values())).tolist() if self._totals else []
        totals = dict(zip(self._totals, values, strict=True))
        return LossMetrics(
            sums={name: (_finite(totals.get(name, 0.0)), count) for name, count in counts.items()}
        )

    def _add(self, name: str, value: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0.0) + value.float()

    def _count_clipped(self, stale: Sequence[tuple[Example, LossInputs]]) -> Tensor:
        """Count the tokens that the loss clips, or for GSPO the rollouts."""
        loss = self._objective.loss
        if loss.name == "gspo":
            shares = [
                example.share
                * is_clipped(inputs.log_ratio.mean().exp(), inputs.advantage, loss.limits).float().mean()
                for example, inputs in stale
            ]
            return torch.stack(shares).sum()
        tokens = _concatenate([inputs for _, inputs in stale])
        is_limited = is_capped if loss.name == "cispo" else is_clipped
        return is_limited(tokens.log_ratio.exp(), tokens.advantage, loss.limits).sum()


def _concatenate(sequences: Sequence[LossInputs]) -> LossInputs:
    """Join sequences into one with an advantage for each token, so that a formula runs once for them all."""
    references = [inputs.reference_logprobs for inputs in sequences if inputs.reference_logprobs is not None]
    return LossInputs(
        logprobs=torch.cat([inputs.logprobs for inputs in sequences]),
        behaviour_logprobs=torch.cat([inputs.behaviour_logprobs for inputs in sequences]),
        advantage=torch.cat([inputs.advantage.expand_as(inputs.logprobs) for inputs in sequences]),
        reference_logprobs=torch.cat(references) if references else None,
        entropy=None,
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
