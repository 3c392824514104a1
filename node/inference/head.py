"""Running the LM head separately from the rest of the model, to compute logits a few positions at a time."""

import logging
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import describe_error
from ..policy.memory import is_out_of_memory
from ..policy.model import Policy

log = logging.getLogger(__name__)


class LMHead:
    """A policy's forward pass, split at the LM head: `logits(hidden_states(…))` is `Policy.logits(…)[0]`.

    If the model cannot be split there, `hidden_states` returns the logits, and `logits` passes them through.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._layer: Any = policy.model.get_output_embeddings()

    def hidden_states(self, keep: Tensor, **inputs: Any) -> Tensor:
        """Run a batch of one row, and return the head's input at the positions in `keep`: [keep, hidden]."""
        if self.is_separable:
            return self._run_up_to_head(keep, **inputs)
        return self._policy.logits(keep, **inputs)[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Map hidden states [positions, hidden] to float32 logits [positions, vocabulary]."""
        return self._run_head(hidden_states) if self.is_separable else hidden_states

    @property
    def chunk_size(self) -> int:
        """How many positions have their logits computed at once."""
        return max(self._policy.plan.passes.chunk_logits // self._policy.vocab_size, 1)

    @cached_property
    @torch.no_grad()
    def is_separable(self) -> bool:
        """Whether the split pass gives the model's own logits, as found by trying it on two tokens."""
        keep = torch.tensor([0, 1], device=self._policy.device)
        inputs = {"input_ids": keep[None] + 2, "use_cache": False}
        try:
            with torch.autocast(keep.device.type, enabled=False):
                split_logits = self._run_head(self._run_up_to_head(keep, **inputs))
                expected = self._policy.logits(keep, **inputs)
            return torch.allclose(split_logits, expected[0], rtol=1e-6, atol=1e-6)
        except (AttributeError, IndexError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            log.info("this model's LM head cannot run separately: %s", describe_error(error))
            return False

    def _run_up_to_head(self, keep: Tensor, **inputs: Any) -> Tensor:
        """Start a forward pass, and abort it from a hook when it calls the head."""
        with self._layer.register_forward_pre_hook(_stop_at_head):
            try:
                self._policy.logits(keep, **inputs)
            except _ReachedHead as reached:
                [head_input] = reached.args
                if self._policy.accepts_argument("logits_to_keep"):
                    return head_input[0]
                return head_input[0, keep]
        raise RuntimeError("the model never calls its head")

    def _run_head(self, hidden_states: Tensor) -> Tensor:
        """Apply the head, and then the soft-capping or scaling that some architectures add."""
        config = self._policy.config
        logits = self._layer(hidden_states)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        return logits.float()


class _ReachedHead(Exception):
    """The signal that ends a forward pass at the LM head. Its argument is the head's input."""


def _stop_at_head(_layer: object, inputs: tuple[Tensor, ...]) -> None:
    raise _ReachedHead(inputs[0])
