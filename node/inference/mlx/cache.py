"""The KV cache, and attention over it.

Each branch has a slot that holds all of its tokens, its prompt's too. So one call of MLX's fused attention
serves every branch: it reads the cache in place, and keeps its scores in float32 whatever the dtype.
"""

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from ..attention import Indices
from ..prefix_cache import Prefix
from .memory import as_tensor


class KVCache:
    """For each layer, keys and values that are each [slots, kv_heads, tokens, head_dim]."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.keys = [mx.zeros((0, kv_heads, 0, head_dim), dtype) for _ in range(layers)]
        self.values = [mx.zeros((0, kv_heads, 0, head_dim), dtype) for _ in range(layers)]
        self.num_slots = 0
        self.num_tokens = 0

    def grow(self, num_slots: int, num_tokens: int) -> None:
        """Make room, a layer at a time, so that the whole cache never exists twice."""
        if (num_slots, num_tokens) == (self.num_slots, self.num_tokens):
            return
        for arrays in (self.keys, self.values):
            for layer, old in enumerate(arrays):
                _, kv_heads, _, head_dim = old.shape
                new = mx.zeros((num_slots, kv_heads, num_tokens, head_dim), old.dtype)
                if old.size:
                    new[: self.num_slots, :, : self.num_tokens] = old
                mx.eval(new)
                arrays[layer] = new
        self.num_slots = num_slots
        self.num_tokens = num_tokens

    def copy_slots(self, sources: Indices, targets: Indices, lengths: Indices) -> None:
        """Copy the first `lengths` tokens of some slots to others. No pass may be running.

        The CPU does it, since MLX copies a whole array to write to it while it is also being read.
        """
        if not len(sources):
            return
        moves = list(zip(sources.tolist(), targets.tolist(), lengths.tolist(), strict=True))
        for array in (*self.keys, *self.values):
            slots = as_tensor(array)
            for source, target, length in moves:
                slots[target, :, :length] = slots[source, :, :length]

    def read(self, slot: int, tokens: slice) -> list[Tensor]:
        """Copy some of a slot's tokens as a `PrefixCache` holds them. No pass may be running."""
        return [
            torch.cat([as_tensor(array)[slot, :, tokens] for array in arrays], -1)
            for arrays in zip(self.keys, self.values, strict=True)
        ]

    def write(self, slot: int, prefix: Prefix) -> None:
        """Copy a prefix to the start of a slot. No pass may be running."""
        for layer, arrays in enumerate(zip(self.keys, self.values, strict=True)):
            for array, half in zip(arrays, torch.cat(prefix.parts(layer), 1).chunk(2, -1), strict=True):
                as_tensor(array)[slot, :, : prefix.length] = half


class CachedAttention:
    """The attention of one forward pass, whose sequences are in consecutive slots of a cache."""

    def __init__(self, cache: KVCache, first_slot: int, positions: Indices) -> None:
        """`positions` [sequences, tokens] are those of the new tokens. All earlier ones must be cached."""
        self.positions = positions
        self._cache = cache
        self._slots = slice(first_slot, first_slot + len(positions))
        self._slot_indices = mx.arange(self._slots.start, self._slots.stop)[:, None]
        self._position_indices = mx.array(positions.astype(np.int32))
        self._visible_by_window: dict[int | None, tuple[slice, mx.array]] = {}

    def attend(
        self,
        layer: int,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        scale: float,
        window: int | None,
    ) -> mx.array:
        """Cache the new keys and values, and return the attention's output.

        All are [sequences, heads or kv_heads, tokens, head_dim].
        """
        cached_keys = self._cache.keys[layer]
        cached_values = self._cache.values[layer]
        # MLX writes in place only because nothing else refers to these arrays, not even a slice of one.
        cached_keys[self._slot_indices, :, self._position_indices] = keys.swapaxes(1, 2)
        cached_values[self._slot_indices, :, self._position_indices] = values.swapaxes(1, 2)
        span, mask = self._visible(window)
        return mx.fast.scaled_dot_product_attention(
            queries.astype(cached_keys.dtype),
            cached_keys[self._slots, :, span],
            cached_values[self._slots, :, span],
            scale=scale,
            mask=mask,
        )

    def _visible(self, window: int | None) -> tuple[slice, mx.array]:
        """Return the span of keys that any query sees, and a mask [sequences, 1, tokens, span] over it."""
        if window not in self._visible_by_window:
            start = max(int(self.positions.min()) - window + 1, 0) if window else 0
            end = int(self.positions.max()) + 1
            distances = self._position_indices[:, None, :, None] - mx.arange(start, end)
            mask = (distances >= 0) & (distances < window) if window else distances >= 0
            self._visible_by_window[window] = slice(start, end), mask
        return self._visible_by_window[window]
