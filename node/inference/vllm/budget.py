"""Dividing a GPU's allowance between vLLM's weights, its working memory and its KV cache.

Left to itself, vLLM sizes its cache by how far the GPU's free memory falls while it starts. So it would count
the growth of a trainer on the same GPU as its own. We size the cache from the model's shape instead.
"""

from dataclasses import dataclass
from typing import Self

import torch

from ....swarm.wire import MIB
from ...policy.shape import ModelShape
from ...run.resources import GIB

STEP_TOKENS = 2048
"""The most tokens that vLLM computes in one step."""
LEAST_CACHE_TOKENS = 8192
"""With a smaller cache, vLLM would run few rows at once, and have no room for a long one."""

_USABLE_FRACTION = 0.95
"""The rest of the allowance is left for fragmentation, and for small buffers such as the rotary tables."""
_RUNTIME_BYTES = 512 * MIB
"""CUDA's context, and the workspaces of its libraries."""
_GRAPH_BYTES_PER_LAYER = 24 * MIB
_LOGIT_COPIES = 5
"""How many float32 copies of a step's logits exist at once, between vLLM's sampler and ours."""
_RELOAD_FACTOR = 1.5
"""A reload builds one module at a time beside the old one. That of a mixture's experts has two tensors."""


@dataclass(frozen=True)
class MemoryBudget:
    """How vLLM spends its allowance on each of its GPUs, in bytes."""

    allowance: int
    weights: int
    working: int
    """CUDA itself, the CUDA graphs, and either a step's activations and logits or a reload's buffers."""
    cache_per_token: int

    @classmethod
    def of(cls, shape: ModelShape, dtype: torch.dtype, rows: int, gpus: int, allowance: int) -> Self:
        """Divide `allowance` for a model that generates `rows` completions at once, split over `gpus`."""
        activations = shape.layer_activation_bytes(STEP_TOKENS) * dtype.itemsize // torch.float32.itemsize
        logits = _LOGIT_COPIES * rows * shape.vocabulary * torch.float32.itemsize
        reload = int(_RELOAD_FACTOR * shape.largest_tensor * dtype.itemsize / gpus)
        graphs = _GRAPH_BYTES_PER_LAYER * shape.layers
        # A key head is never split, so GPUs beyond their number hold copies.
        key_heads = max(shape.heads * shape.key_width // shape.query_width, 1)
        return cls(
            allowance=allowance,
            weights=(shape.weights + shape.adapter) * dtype.itemsize // gpus,
            working=_RUNTIME_BYTES + graphs + max(activations + logits, reload),
            cache_per_token=shape.cache_per_token * dtype.itemsize // min(gpus, key_heads),
        )

    @property
    def cache(self) -> int:
        """What is left for the KV cache. It is negative if the rest does not fit."""
        return int(_USABLE_FRACTION * self.allowance) - self.weights - self.working

    def require_cache_for(self, tokens: int) -> None:
        """Raise ValueError, with the figures, unless the cache can hold so many tokens."""
        least_cache = tokens * self.cache_per_token
        if self.cache < least_cache:
            needed = (self.weights + self.working + least_cache) / _USABLE_FRACTION
            raise ValueError(
                f"it needs {needed / GIB:.1f} GiB of GPU memory and may take {self.allowance / GIB:.1f}: "
                f"{self.weights / GIB:.1f} for weights, {self.working / GIB:.1f} to compute in, and "
                f"{least_cache / GIB:.1f} to cache {tokens:,} tokens"
            )
