"""How a node spends its device's memory. `node.planning` chooses a plan that fits."""

from dataclasses import dataclass

from ..run.resources import GIB

CPU_MAX_ROWS = 64
GPU_MAX_ROWS = 256
"""The most completions that an engine generates at once."""
DEFAULT_CACHE_BYTES = 3 * GIB


@dataclass(frozen=True)
class MemoryPlan:
    """The choices that trade a policy's memory against its speed. None of them changes what is learned."""

    compact: bool = False
    """Whether the weights are stored in bfloat16 even while they compute in float32."""
    host_optimizer: bool = False
    """Whether the optimizer stays in host memory, though the policy is on a GPU."""
    large_passes: bool = False
    """Whether passes take as many tokens and logits at once as a GPU needs to be busy."""
    cache_bytes: int = DEFAULT_CACHE_BYTES
    """The budget of an engine's KV cache."""
    activation_bytes: int | None = None
    """A training pass whose activations would take more than this uses gradient checkpointing."""
