"""The forward and backward passes that give a batch's gradient, as an unnormalised sum and its count."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..config.user_code import LoadedCode
from ..errors import NodeError
from ..inference.engine import ProgressCallback
from ..inference.pack import PackOutput
from ..inference.packing import Packer
from ..policy.compute import deterministic_backward
from ..policy.precision import bfloat16_backward, has_fast_bfloat16
from ..recipe import Loss, Recipe
from ..records import Group
from .custom_loss import CustomLoss
from .examples import Example, examples_of, normalizer_of
from .loss_metrics import LossMeter, LossMetrics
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
    metrics: LossMetrics = field(default_factory=LossMetrics)
    """Of the loss that this trainer computed. A sum of several trainers' gradients has none."""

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
    """Whether the forward pass runs in bfloat16, and so verifies nothing."""
    bfloat16_backward: bool = False
    """Whether the backward pass of a float32 forward pass runs in bfloat16."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, device: torch.device) -> Self:
        """Read the settings from a recipe, and resolve the precision "auto" for this device."""
        training = recipe.training
        wants_autocast = wants_bfloat16 = training.precision == "bfloat16"
        if training.precision == "auto" and has_fast_bfloat16(device):
            wants_autocast = device.type == "cuda" and recipe.verification.numerics != "exact"
            is_older_run = training.off_policy is None  # It keeps the precision that it began with.
            wants_bfloat16 = wants_autocast or not is_older_run
        autocast = wants_autocast and not recipe.trains_in_one_pass
        in_backward = wants_bfloat16 and not autocast
        return cls(training.micro_batch_tokens, training.gradient_checkpointing, autocast, in_backward)


def compute_gradient(
    packer: Packer,
    groups: Sequence[Group],
    objective: Objective = Objective(),  # noqa: B008
    reference: OpenReference | None = None,
    progress: ProgressCallback = lambda done, total: None,
    micro_batching: MicroBatchConfig = MicroBatchConfig(),
    between_packs: Callable[[], None] = lambda: None,
) -> Gradient:
    """Compute the gradient of the groups' loss, summed in their order, with importance ratios where they lag.

    A pack may hold several groups. A rollout that can add nothing is counted, but never run.
    `between_packs` may use the model for passes without a gradient, and must leave its weights as they were.
    """
    examples = [
        example
        for group in groups
        for example in examples_of(group, objective, is_off_policy=group.slot.lag > 0)
    ]
    reference_logprobs = compute_reference_logprobs(examples, objective, reference, micro_batching, progress)
    count = sum(normalizer_of(group, objective) for group in groups)

    def accumulate() -> Gradient:
        meter = LossMeter(objective)
        try:
            with bfloat16_backward(micro_batching.bfloat16_backward):
                for output, span in _forward_packs(packer, examples, micro_batching, objective.needs_entropy):
                    backward(output, examples[span], reference_logprobs[span], objective, meter)
                    progress(span.stop, len(examples))
                    between_packs()
            return Gradient(packer.gradient(), count, metrics=meter.read(groups))
        finally:
            packer.zero_gradient()

    return packer.retry_on_oom(accumulate)


def compute_reference_logprobs(
    examples: Sequence[Example],
    objective: Objective,
    reference: OpenReference | None,
    micro_batching: MicroBatchConfig,
    progress: ProgressCallback,
) -> Sequence[Tensor | None]:
    """Compute each example's log-probabilities under version 0, or None if the loss does not use them."""
    if not (examples and objective.needs_reference):
        return [None] * len(examples)
    assert reference is not None, "this loss needs version 0"
    with reference() as packer:
        return packer.retry_on_oom(lambda: _compute_logprobs(packer, examples, micro_batching, progress))


def with_repeatable_logprobs(packer: Packer, group: Group, objective: Objective) -> Group:
    """Compute again the behaviour log-probabilities of the episodes that are trained on.

    The last bits of those from verification depend on which turns shared a pass, and so on timing. Importance
    ratios would carry that into the gradient. The packer's policy must be the version that sampled.
    """
    examples = examples_of(group, objective)
    all_logprobs = packer.retry_on_oom(
        lambda: _compute_logprobs(packer, examples, MicroBatchConfig(), lambda done, total: None)
    )
    segments = [list(rollout.segments) for rollout in group.rollouts]
    for example, logprobs in zip(examples, all_logprobs, strict=True):
        packed = io.BytesIO(logprobs.cpu().numpy().astype("<f4").tobytes())
        own = segments[example.sample]
        for index in (2 * turn + 1 for turn in example.turns):
            # Ids and log-probabilities both take four bytes a token.
            own[index] = own[index].model_copy(
                update={"behaviour_logprobs": packed.read(len(own[index].tokens))}
            )
    pairs = zip(group.rollouts, segments, strict=True)
    rollouts = tuple(rollout.model_copy(update={"segments": tuple(own)}) for rollout, own in pairs)
    return group.model_copy(update={"rollouts": rollouts})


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
    packer: Packer, examples: Sequence[Example], micro_batching: MicroBatchConfig, entropy: bool = False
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
                output = pack.compute_logprobs(temperature, entropy=entropy)
            stop = start + len(pack.members)
            yield output, slice(start, stop)
            start = stop


@torch.no_grad()
def _compute_logprobs(
    packer: Packer, examples: Sequence[Example], micro_batching: MicroBatchConfig, progress: ProgressCallback
) -> list[Tensor]:
    logprobs: list[Tensor] = []
    for output, _ in _forward_packs(packer, examples, micro_batching):
        logprobs += output.logprobs
        progress(0, len(examples))  # It may raise, to cancel the pass.
    return logprobs


def backward(
    output: PackOutput,
    examples: Sequence[Example],
    reference_logprobs: Sequence[Tensor | None],
    objective: Objective,
    meter: LossMeter,
) -> None:
    """Add the gradient of the examples' summed losses to the model's, and their metrics to `meter`."""
    behaviour_logprobs = (
        _behaviour_logprobs(example, logprobs)
        for example, logprobs in zip(examples, output.logprobs, strict=True)
    )
    advantages = _advantages(examples, output.logprobs[0])
    entropies = output.entropies or itertools.repeat(None)
    fields = output.logprobs, behaviour_logprobs, advantages, reference_logprobs, entropies
    inputs = list(map(LossInputs, *fields))
    meter.add_inputs(examples, inputs)
    shares = (example.share for example in examples)
    loss = torch.stack(list(map(objective.rollout_loss, inputs, shares))).sum()
    meter.add_loss(loss)
    try:
        if loss.requires_grad:
            deterministic_backward(loss)
    except RuntimeError as error:  # For instance, a custom loss has changed a tensor in place.
        raise objective.custom.wrap_error(error) if objective.custom else error from None


def _advantages(examples: Sequence[Example], like: Tensor) -> Iterable[Tensor]:
    """Make each example's advantage a tensor. Scalars reach the device in one copy."""
    advantages = [example.advantage for example in examples]
    if any(isinstance(advantage, tuple) for advantage in advantages):
        return map(like.new_tensor, advantages)
    return like.new_tensor(advantages)


def _behaviour_logprobs(example: Example, logprobs: Tensor) -> Tensor:
    """Return the log-probabilities under the version that sampled the example, given the policy's."""
    if example.behaviour_logprobs is None:
        return logprobs.detach().clone()
    return logprobs.new_tensor(np.frombuffer(example.behaviour_logprobs, "<f4"))
