"""The forward and backward passes that give a batch's gradient, as an unnormalised sum and its count."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..config.user_code import LoadedCode
from ..errors import NodeError
from ..inference.engine import ProgressCallback
from ..inference.pack import LogitsHook, PackOutput, TokenSequence
from ..inference.packing import Packer
from ..policy.compute import deterministic_backward, has_bfloat16
from ..recipe import Loss, Recipe
from ..records import Group, Rollout
from .custom_loss import CustomLoss
from .losses import LossInputs
from .objective import Objective

OpenReference = Callable[[], AbstractContextManager[Packer]]
"""Opens a block that gives a packer of the reference policy."""

_OVERFLOW_SCALE = 2.0**-84
"""Brings the largest float32 so low that 2**40 squares of it have a finite sum."""


@dataclass(frozen=True)
class Gradient:
    """A gradient that is not normalised, so that those of any split of a batch add up to the batch's."""

    sums: Mapping[str, Tensor]
    """By tensor name. Empty if no rollout could contribute, as when all advantages are zero."""
    count: int
    """What to divide the sums by: a number of tokens or of rollouts, depending on the loss."""
    sum_norm: float | None = None
    """The norm of the whole sum, where `sums` is one shard of it or is held by the ranks."""

    @cached_property
    def norm(self) -> float | None:
        """The norm of the normalised gradient, or None if it is empty."""
        if not self.sums:
            return None
        sum_norm = total_norm(list(self.sums.values())) if self.sum_norm is None else self.sum_norm
        return sum_norm / self.count


def total_norm(tensors: Sequence[Tensor]) -> float:
    """Compute the norm of all the tensors' values. It is finite if they are, however large."""
    norm = float(torch.nn.utils.get_total_norm(tensors))
    if norm != math.inf:
        return norm
    # Squares overflow float32 from 2e19 on, and not every device has float64.
    return math.hypot(*(float((tensor * _OVERFLOW_SCALE).norm()) for tensor in tensors)) / _OVERFLOW_SCALE


@dataclass(frozen=True)
class MicroBatchConfig:
    """The settings by which a training pass trades memory against speed."""

    max_tokens: int | None = None
    """The size of a pack, which is one micro-batch. None means the device's default."""
    recompute: bool = False
    """Whether to use gradient checkpointing."""
    autocast: bool = False
    """Whether the forward pass runs in bfloat16."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, device: torch.device) -> Self:
        """Read the settings from a recipe, and resolve the precision "auto" for this device."""
        training = recipe.training
        has_fast_bf16 = device.type == "cuda" and has_bfloat16(device)
        if training.precision == "auto":
            autocast = has_fast_bf16 and recipe.verification.numerics == "bf16"
        else:
            autocast = training.precision == "bfloat16"
        return cls(training.micro_batch_tokens, training.gradient_checkpointing, autocast)


@dataclass(frozen=True)
class _Example:
    """One rollout, as a training pass needs it."""

    sequence: TokenSequence
    behaviour_logprobs: bytes | None
    """None if the policy is the version that sampled it. The ratio is then 1, whichever pass verified it."""
    advantage: float
    temperature: float

    @classmethod
    def from_rollout(cls, group: Group, rollout: Rollout, advantage: float) -> Self:
        """Prepare one of a group's rollouts."""
        behaviour_logprobs = None
        if group.slot.lag:
            behaviour_logprobs = b"".join(segment.behaviour_logprobs or b"" for segment in rollout.segments)
        sequence = TokenSequence.of_rollout(rollout)
        return cls(sequence, behaviour_logprobs, advantage * group.advantage_scale, group.temperature)


def compute_gradient(
    packer: Packer,
    groups: Sequence[Group],
    objective: Objective = Objective(),  # noqa: B008
    reference: OpenReference | None = None,
    progress: ProgressCallback = lambda done, total: None,
    micro_batching: MicroBatchConfig = MicroBatchConfig(),
    logits_hook: LogitsHook | None = None,
) -> Gradient:
    """Compute the gradient of the groups' loss, summed in their order.

    A rollout that can add nothing is counted, but never run. `logits_hook` sees each pack before its backward
    pass, and may raise to have the gradient thrown away.
    """
    assert not (logits_hook and micro_batching.autocast), "proofs are checked in float32"
    unmasked = [
        (group, rollout, advantage)
        for group in groups
        for rollout, advantage in objective.unmasked_rollouts(group.rollouts)
    ]
    examples = [
        _Example.from_rollout(group, rollout, advantage)
        for group, rollout, advantage in unmasked
        if advantage or objective.needs_every_rollout
    ]
    reference_logprobs: Sequence[Tensor | None] = [None] * len(examples)
    if examples and objective.needs_reference:
        assert reference is not None, "this loss needs version 0"
        with reference() as reference_packer:
            reference_logprobs = reference_packer.retry_on_oom(
                lambda: _compute_logprobs(reference_packer, examples, micro_batching, progress)
            )

    def accumulate() -> Mapping[str, Tensor]:
        try:
            for output, span in _forward_packs(
                packer, examples, micro_batching, objective.needs_entropy, logits_hook
            ):
                _backward(output, examples[span], reference_logprobs[span], objective)
                progress(span.stop, len(examples))
            return packer.gradient()
        finally:
            packer.zero_gradient()

    count = sum(objective.rollout_normalizer(rollout) for _, rollout, _ in unmasked)
    return Gradient(packer.retry_on_oom(accumulate), count)


def dry_run_loss(
    packer: Packer, groups: Sequence[Group], loss: Loss, max_tokens: int, function: LoadedCode | None = None
) -> float | None:
    """Try a loss on a policy at version 0, which is its own reference, and return any gradient's norm."""
    objective = Objective(loss, max_tokens, CustomLoss(function) if function else None)
    norm = compute_gradient(packer, groups, objective, lambda: nullcontext(packer)).norm
    if norm is not None and not math.isfinite(norm):
        raise NodeError(
            f"The gradient of the loss {function.name if function else loss.name} is not finite, so nothing "
            "would be learned. Look for a division by zero, a logarithm of it, or a huge reward."
        )
    return norm


def _forward_packs(
    packer: Packer,
    examples: Sequence[_Example],
    micro_batching: MicroBatchConfig,
    entropy: bool = False,
    logits_hook: LogitsHook | None = None,
) -> Iterator[tuple[PackOutput, slice]]:
    """Run the examples a pack at a time, and yield each pack's output with the examples that it covers."""
    device_type = packer.policy.device.type
    start = 0
    for temperature, same_temperature in itertools.groupby(examples, lambda example: example.temperature):
        sequences = [example.sequence for example in same_temperature]
        packs = packer.forward(sequences, micro_batching.max_tokens, recompute=micro_batching.recompute)
        while True:
            # `next` runs the model, so it is under autocast. The caller's backward pass must not be.
            with torch.autocast(device_type, torch.bfloat16) if micro_batching.autocast else nullcontext():
                if (pack := next(packs, None)) is None:
                    break
                output = pack.compute_logprobs(temperature, entropy=entropy, logits_hook=logits_hook)
            stop = start + len(pack.members)
            yield output, slice(start, stop)
            start = stop


@torch.no_grad()
def _compute_logprobs(
    packer: Packer, examples: Sequence[_Example], micro_batching: MicroBatchConfig, progress: ProgressCallback
) -> list[Tensor]:
    logprobs: list[Tensor] = []
    for output, _ in _forward_packs(packer, examples, micro_batching):
        logprobs += output.logprobs
        progress(0, len(examples))  # It may raise, to cancel the pass.
    return logprobs


def _backward(
    output: PackOutput,
    examples: Sequence[_Example],
    reference_logprobs: Sequence[Tensor | None],
    objective: Objective,
) -> None:
    """Add the gradient of one pack's summed losses to the model's."""
    behaviour_logprobs = (
        _behaviour_logprobs(example, logprobs)
        for example, logprobs in zip(examples, output.logprobs, strict=True)
    )
    advantages = output.logprobs[0].new_tensor([example.advantage for example in examples])
    entropies = output.entropies or itertools.repeat(None)
    rollouts = map(LossInputs, output.logprobs, behaviour_logprobs, advantages, reference_logprobs, entropies)
    loss = torch.stack([objective.rollout_loss(inputs) for inputs in rollouts]).sum()
    try:
        if loss.requires_grad:
            deterministic_backward(loss)
    except RuntimeError as error:  # For instance, a custom loss has changed a tensor in place.
        raise objective.custom.wrap_error(error) if objective.custom else error from None


def _behaviour_logprobs(example: _Example, logprobs: Tensor) -> Tensor:
    """Return the log-probabilities under the version that sampled the example, given the policy's."""
    if example.behaviour_logprobs is None:
        return logprobs.detach().clone()
    return logprobs.new_tensor(np.frombuffer(example.behaviour_logprobs, "<f4"))
