"""What a step minimises: group-relative advantages, a loss for each token, and how those are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from torch import Tensor

from ..recipe import Loss, Sampling
from ..records import Rollout
from .custom_loss import CustomLoss
from .losses import LossInputs, cispo_loss, clipped_loss, gspo_loss, kl_penalty

_TOKEN_LOSSES = {
    "grpo": clipped_loss,
    "dapo": clipped_loss,
    "dr_grpo": clipped_loss,
    "cispo": cispo_loss,
    "gspo": gspo_loss,
}
_AVERAGED_BY_ROLLOUT = ("grpo", "gspo")
"""These take the mean over each rollout's tokens, and then the mean over rollouts."""
_STDEV_EPSILON = 1e-4
_REWARD_DIGITS = 12


def compute_advantages(rewards: Sequence[float | None], *, scaled: bool = False) -> list[float]:
    """Return each of a group's rewards less the mean of the valid ones.

    With `scaled`, they are divided by their standard deviation. An invalid reward (None) gets zero, and so
    does every reward of a zero-variance group.
    """
    valid = [reward for reward in rewards if reward is not None]
    if len(set(valid)) < 2:  # The mean of equal floats is not always their value.
        return [0.0] * len(rewards)
    baseline = fmean(valid)
    scale = stdev(valid) + _STDEV_EPSILON if scaled else 1.0
    return [0.0 if reward is None else (reward - baseline) / scale for reward in rewards]


def _reward_to_go(rollout: Rollout, turn: int) -> float | None:
    """Return a rollout's reward, less what it was given for the turns before `turn`."""
    if rollout.reward is None or rollout.episode is None or not turn:
        return rollout.reward
    # Rounded, since subtracting would otherwise leave differences between equal remainders.
    return round(rollout.reward - sum(rollout.episode.turn_scores[:turn]), _REWARD_DIGITS)


@dataclass(frozen=True)
class Objective:
    """A run's loss. That of a batch is the sum of `rollout_loss` over the sum of `rollout_normalizer`."""

    loss: Loss = field(default_factory=Loss)
    max_tokens: int = Sampling().max_tokens
    """The limit on a completion's length, by which Dr. GRPO normalises."""
    custom: CustomLoss | None = None
    """If given, it replaces the per-token formula of `loss.name`."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss uses the reference policy's log-probabilities."""
        return self.loss.kl > 0 or (self.custom is not None and "reference_logprobs" in self.custom.arguments)

    @property
    def needs_entropy(self) -> bool:
        """Whether the loss uses the policy's entropy."""
        return self.loss.entropy != 0 or (self.custom is not None and "entropy" in self.custom.arguments)

    @property
    def needs_every_rollout(self) -> bool:
        """Whether a rollout with no advantage may still have a gradient."""
        return bool(self.loss.kl or self.loss.entropy or self.custom)

    def is_unmasked(self, rollout: Rollout) -> bool:
        """Return whether a rollout counts in the loss."""
        return rollout.reward is not None and (rollout.stopped or not self.loss.mask_truncated)

    def advantages(self, rollouts: Sequence[Rollout]) -> dict[int, list[float]]:
        """Return, by index in the group, each unmasked rollout's one advantage, or one for each of its turns.

        The reward of a rollout that is masked for being truncated is still part of the baseline.
        """
        has_turn_scores = any(rollout.episode and rollout.episode.turn_scores for rollout in rollouts)
        is_per_turn = self.loss.advantages == "turn" and has_turn_scores
        counts = [len(rollout.segments) // 2 if is_per_turn else 1 for rollout in rollouts]
        is_scaled = self.loss.scale_rewards == "group"
        by_turn = [
            compute_advantages([_reward_to_go(rollout, turn) for rollout in rollouts], scaled=is_scaled)
            for turn in range(max(counts, default=0))
        ]
        return {
            index: [by_turn[turn][index] for turn in range(counts[index])]
            for index, rollout in enumerate(rollouts)
            if self.is_unmasked(rollout)
        }

    def rollout_loss(self, inputs: LossInputs, share: float = 1.0) -> Tensor:
        """Compute the scalar loss of a sequence that has `share` of a rollout's sampled tokens."""
        loss = self.loss
        token_losses = self.custom(inputs) if self.custom else _TOKEN_LOSSES[loss.name](inputs, loss.limits)
        if loss.kl:
            token_losses = token_losses + loss.kl * kl_penalty(inputs)
        if loss.entropy:
            assert inputs.entropy is not None
            token_losses = token_losses - loss.entropy * inputs.entropy
        return share * token_losses.mean() if loss.name in _AVERAGED_BY_ROLLOUT else token_losses.sum()

    def rollout_normalizer(self, rollout: Rollout) -> int:
        """Return what a rollout adds to the number by which the batch's summed loss is divided."""
        if self.loss.name in _AVERAGED_BY_ROLLOUT:
            return 1
        return self.max_tokens if self.loss.name == "dr_grpo" else len(rollout.sampled_ids)
