"""How a node spends its device's memory. `node.planning` chooses a plan that fits."""

from dataclasses import dataclass

import torch

from ..run.resources import GIB
from .shape import ModelShape

CPU_MAX_ROWS = 64
GPU_MAX_ROWS = 256
"""The most completions that an engine generates at once."""
DEFAULT_CACHE_BYTES = 3 * GIB
MIN_GROUP_PACK_TOKENS = 1024
"""The least default size of a pack of one group, whose activations all wait for its rewards anyway."""
KEPT_CHUNKS = 2
"""How many chunks of logits keep their activations for the backward pass. It recomputes the others."""
_FLOAT32 = 4


@dataclass(frozen=True)
class PassSizes:
    """How much a pass takes on at once. A GPU needs large passes to be busy."""

    pack_tokens: int = 384
    """The default size of a pack that is trained on."""
    prefill_tokens: int = 1024
    """The most prompt tokens that an engine prefills in one step, unless one prompt is longer."""
    chunk_logits: int = 1 << 24
    """How many logits (positions × vocabulary) are computed at once."""

    @property
    def group_pack_tokens(self) -> int:
        """The default size of a pack that both verifies and trains."""
        return max(self.pack_tokens, MIN_GROUP_PACK_TOKENS)


CPU_PASSES = PassSizes()
SMALL_GPU_PASSES = PassSizes(pack_tokens=1024)
LARGE_GPU_PASSES = PassSizes(pack_tokens=4096, prefill_tokens=4096, chunk_logits=1 << 26)


@dataclass(frozen=True)
class MemoryPlan:
    """The choices that trade a policy's memory against its speed. They change results only by rounding."""

    compact: bool = False
    """Whether the weights are stored in bfloat16 even while they compute in float32."""
    host_optimizer: bool = False
    """Whether the optimizer stays in host memory, though the policy is on a GPU."""
    passes: PassSizes = CPU_PASSES
    cache_bytes: int = DEFAULT_CACHE_BYTES
    """The budget of an engine's KV cache."""
    activation_bytes: int | None = None
    """The budget of the activations that wait for a backward pass. A pass that would exceed it uses gradient
    checkpointing. The keys and values of verified turns are cached in what they leave.
    """
    second_gradient: bool = False
    """Whether there is room to start on a step's gradient while the one before is still being applied."""

    def needs_recompute(self, shape: ModelShape, tokens: int, budget: int) -> bool:
        """Return whether a pack needs gradient checkpointing: it is far over `budget`, or would not fit."""
        all_layers = shape.activation_bytes(tokens, recompute=False)
        has_room = self.activation_bytes is None or all_layers <= self.activation_bytes
        return tokens > 2 * budget or not has_room

    def graph_bytes(self, shape: ModelShape, tokens: int, *, recompute: bool) -> int:
        """Return what a forward pass over so many tokens keeps for its backward pass."""
        logits = min(KEPT_CHUNKS * self.passes.chunk_logits, tokens * shape.vocabulary)
        return _FLOAT32 * logits + shape.activation_bytes(tokens, recompute=recompute)

    @property
    def choices(self) -> list[str]:
        """What it does to save memory, in the words that a user is told."""
        choices = {
            "the weights in 2 bytes each": self.compact,
            "the optimizer in host memory": self.host_optimizer,
        }
        return [text for text, is_chosen in choices.items() if is_chosen]


def default_plan(device: torch.device) -> MemoryPlan:
    """Return the plan for a policy that nobody has fitted to its machine, such as a rank's shards."""
    return MemoryPlan(passes=CPU_PASSES if device.type == "cpu" else LARGE_GPU_PASSES)
