"""The built-in losses. Each maps one rollout to a loss for each of its tokens; `objective` averages them.

There are two ways to add a loss.

**A custom function** needs no change to rollswarm. It names the fields of `LossInputs` that it wants as its
parameters, and returns a tensor of shape [tokens]:

    def reinforce(logprobs, advantage):  # In losses.py, beside the run file.
        return -advantage * logprobs

    [loss]
    use = "losses.py:reinforce"
    name = "dapo"  # With `use`, this says only how the tokens are averaged.

**A built-in loss** is added in these places:

1. Here: a function with the signature of `clipped_loss`.
2. node/recipe.py: its name in `Loss.name`, and its default clipping in `DEFAULT_RATIO_LIMITS`. If it ignores
   one of the limits, make `Loss` refuse that setting, as it does for cispo.
3. node/optim/objective.py: its function in `_TOKEN_LOSSES`. It is averaged over the batch's tokens, unless
   you add it to `_AVERAGED_BY_ROLLOUT` or give it a case in `Objective.rollout_normalizer`.
4. node/optim/loss_metrics.py: a case in `LossMeter._count_clipped`, unless it clips as PPO does.
5. tests/node/optim/test_gradient.py, which compares each gradient with an independent one, and the docs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..recipe import RatioLimits


@dataclass(frozen=True)
class LossInputs:
    """What a loss may use of one rollout's sampled tokens. All probabilities are at the sampling temperature.

    A custom loss gets these fields as arguments, by name.
    """

    logprobs: Tensor
    """[tokens], under the policy that is trained, with a gradient."""
    behaviour_logprobs: Tensor
    """[tokens], under the version that sampled them. Other libraries call these the old log-probabilities."""
    advantage: Tensor
    """A scalar for the whole rollout, or [tokens] with per-turn advantages."""
    reference_logprobs: Tensor | None
    """[tokens], under version 0. None unless the loss needs them."""
    entropy: Tensor | None
    """[tokens], of the policy's whole distribution. None unless the loss needs it."""

    @property
    def log_ratio(self) -> Tensor:
        """The logarithm of each token's importance ratio."""
        return self.logprobs - self.behaviour_logprobs


def clipped_loss(inputs: LossInputs, limits: RatioLimits) -> Tensor:
    """Compute PPO's clipped loss with a ratio for each token, as GRPO, DAPO and Dr. GRPO do."""
    return _clipped_surrogate(inputs.log_ratio.exp(), inputs.advantage, limits)


def gspo_loss(inputs: LossInputs, limits: RatioLimits) -> Tensor:
    """Compute the clipped loss with one ratio for the whole rollout: the geometric mean of its tokens'."""
    sequence_ratio = inputs.log_ratio.mean().exp()
    if inputs.advantage.ndim:  # GSPO-token: each token has the ratio's value, and its own gradient.
        sequence_ratio = sequence_ratio.detach() * (inputs.logprobs - inputs.logprobs.detach()).exp()
    return _clipped_surrogate(sequence_ratio, inputs.advantage, limits).expand_as(inputs.logprobs)


def cispo_loss(inputs: LossInputs, limits: RatioLimits) -> Tensor:
    """Compute REINFORCE's loss weighted by the capped ratio, so that no clip removes a token's gradient."""
    weight = inputs.log_ratio.exp().clamp(max=limits.max_ratio).detach()
    return -weight * inputs.advantage * inputs.logprobs


def kl_penalty(inputs: LossInputs) -> Tensor:
    """Compute the k3 estimate of KL(policy ‖ reference) for each token.

    It is weighted by the importance ratio, without which its gradient would not be that of the KL.
    """
    assert inputs.reference_logprobs is not None
    gap = inputs.reference_logprobs - inputs.logprobs
    return (gap.exp() - gap - 1) * inputs.log_ratio.exp()


def is_clipped(ratio: Tensor, advantage: Tensor, limits: RatioLimits) -> Tensor:
    """Return where PPO's clip removes the gradient: the ratio is past its limit, on the advantage's side."""
    is_too_low = (ratio < 1 - limits.clip_low) & (advantage < 0)
    is_too_high = (ratio > 1 + limits.clip_high) & (advantage > 0)
    return is_too_low | is_too_high


def is_capped(ratio: Tensor, advantage: Tensor, limits: RatioLimits) -> Tensor:
    """Return where CISPO caps the weight of a token that it reinforces."""
    return (ratio > limits.max_ratio) & (advantage > 0)


def _clipped_surrogate(ratio: Tensor, advantage: Tensor, limits: RatioLimits) -> Tensor:
    """Compute PPO's surrogate loss, with a cap on the side that its clip leaves open (dual-clip PPO)."""
    capped_ratio = ratio.clamp(max=limits.max_ratio)
    clipped_ratio = ratio.clamp(1 - limits.clip_low, 1 + limits.clip_high)
    return -torch.minimum(capped_ratio * advantage, clipped_ratio * advantage)
