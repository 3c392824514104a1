"""Turning a scored group into the sequences that a training pass runs, each with its advantage."""

from dataclasses import dataclass

from ..inference.pack import TokenSequence
from ..records import BYTES_PER_ID, Group, Rollout, split_sequences
from .objective import Objective


@dataclass(frozen=True)
class Example:
    """One sequence of a rollout, as a training pass needs it. Only an agent's rollout may have several."""

    sequence: TokenSequence
    behaviour_logprobs: bytes | None
    """None if the policy is the version that sampled it. The ratio is then 1, whichever pass verified it."""
    advantage: float | tuple[float, ...]
    """With per-turn advantages, one for each sampled token."""
    temperature: float
    sample: int
    """Its rollout's index in the group."""
    turns: tuple[int, ...]
    """The turns of that rollout that it holds."""
    share: float
    """Its share of that rollout's sampled tokens."""


def examples_of(group: Group, objective: Objective, *, is_off_policy: bool = False) -> list[Example]:
    """List the sequences of a group that have a gradient. With `is_off_policy`, they get ratios."""
    if group.replaced:
        return []
    rollouts = [rollout.up_to_stop for rollout in group.rollouts]
    return [
        example
        for sample, advantages in objective.advantages(rollouts).items()
        if any(advantages) or objective.needs_every_rollout
        for example in _examples_of_rollout(group, sample, rollouts[sample], advantages, is_off_policy)
    ]


def normalizer_of(group: Group, objective: Objective) -> int:
    """Return what a group adds to the number by which the batch's summed loss is divided."""
    return sum(map(objective.rollout_normalizer, counted_rollouts(group, objective)))


def counted_rollouts(group: Group, objective: Objective) -> list[Rollout]:
    """List the rollouts that the loss is averaged over, with or without a gradient, cut at their stops."""
    rollouts = [] if group.replaced else [rollout.up_to_stop for rollout in group.rollouts]
    return list(filter(objective.is_unmasked, rollouts))


def _examples_of_rollout(
    group: Group, sample: int, rollout: Rollout, advantages: list[float], is_off_policy: bool
) -> list[Example]:
    """`advantages` has one for the whole rollout, or one for each of its turns."""
    scaled = [advantage * group.advantage_scale for advantage in advantages]
    rollout_tokens = len(rollout.sampled_ids)
    examples = []
    for segments, turns in split_sequences(rollout):
        sequence = TokenSequence.of_rollout(rollout.model_copy(update={"segments": segments}))
        advantage: float | tuple[float, ...] = scaled[0]
        if len(scaled) > 1:
            lengths = (len(reply.tokens) // BYTES_PER_ID for reply in segments[1::2])
            advantage = tuple(
                scaled[turn] for turn, length in zip(turns, lengths, strict=True) for _ in range(length)
            )
        logprobs = (
            b"".join(segment.behaviour_logprobs or b"" for segment in segments) if is_off_policy else None
        )
        share = len(sequence.sampled) / rollout_tokens
        examples.append(Example(sequence, logprobs, advantage, group.temperature, sample, turns, share))
    return examples
