"""The decoder on MLX."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from torch import Tensor

from ...policy.model import Policy
from ..attention import Indices
from ..decoders import CacheCapacity, Decoder, Prompt, assign_slots
from .cache import CachedAttention, KVCache
from .memory import SharedWeights, as_tensor, raising_memory_error
from .model import MlxModel

PREFILL_CHUNK = 512
"""How many of a prompt's tokens run at once, so that memory does not grow with its length squared."""
_SPARE_TOKENS = 64
"""The least room that a growing cache leaves after the longest branch."""


class MlxDecoder(Decoder):
    """A decoder that prefills each prompt once, and copies its keys and values when a branch forks.

    Its n branches always have the first n slots of the cache, so that attention needs only a slice of it.
    """

    can_keep_rows = True

    def __init__(self, policy: Policy, weights: SharedWeights) -> None:
        super().__init__(policy)
        with raising_memory_error():
            self._model = model = MlxModel(policy, weights)
        self._cache = KVCache(
            len(model.layers), policy.config.num_key_value_heads, model.head_dim, model.dtype
        )
        self._slots = np.zeros(0, np.int64)
        """Each branch's slot."""
        self._lengths = np.zeros(0, np.int64)
        """How many tokens each branch has in the cache."""

    @raising_memory_error()
    def step(
        self, parents: Indices, tokens: Indices, prompts: Sequence[Prompt], capacity: CacheCapacity
    ) -> Tensor:
        source_slots = self._slots[parents]
        cached_lengths = self._lengths[parents]
        slots = assign_slots(source_slots)
        prompt_slots = np.arange(len(parents), len(parents) + len(prompts))
        self._slots = np.concatenate([slots, prompt_slots])
        self._lengths = np.array([*(cached_lengths + 1), *map(len, prompts)], np.int64)

        self._grow_cache(capacity)
        moves = slots != source_slots
        self._cache.copy_slots(source_slots[moves], slots[moves], cached_lengths[moves])
        starts = list(map(self._restore, prompts, prompt_slots.tolist()))
        hidden_states = [self._decode(tokens, slots, cached_lengths)] if len(parents) else []
        hidden_states += map(self._prefill, prompts, prompt_slots.tolist(), starts)
        return as_tensor(self._model.logits(mx.concatenate(hidden_states)))

    @raising_memory_error()
    def copy_branch(self, branch: int, start: int) -> list[Tensor]:
        return self._cache.read(int(self._slots[branch]), slice(start, int(self._lengths[branch])))

    def _restore(self, prompt: Prompt, slot: int) -> int:
        """Copy what earlier turns have computed of a prompt into a slot, and return its length."""
        if self.kept is None:
            return 0
        prefix = self.kept.find(prompt)
        if prefix.length:
            self._cache.write(slot, prefix)
        return prefix.length

    def _decode(self, tokens: Indices, slots: Indices, positions: Indices) -> mx.array:
        """Run one token for each branch, and return the hidden states [branches, hidden]."""
        by_slot = slots.argsort()
        attention = CachedAttention(self._cache, 0, positions[by_slot, None])
        return self._model.hidden_states(tokens[by_slot, None], attention)[mx.array(slots)]

    def _prefill(self, prompt: Prompt, slot: int, first: int) -> mx.array:
        """Run a prompt into a slot from position `first` on, and return its last hidden state [1, hidden]."""
        ids = np.array([prompt])
        positions = np.arange(len(prompt))[None]
        chunks = [slice(start, start + PREFILL_CHUNK) for start in range(first, len(prompt), PREFILL_CHUNK)]
        hidden_states = [
            self._model.hidden_states(ids[:, chunk], CachedAttention(self._cache, slot, positions[:, chunk]))
            for chunk in chunks
        ]
        return hidden_states[-1]

    def _grow_cache(self, capacity: CacheCapacity) -> None:
        """Make room for the branches. Its length grows by half, since most rows end short of their limit."""
        num_tokens = self._cache.num_tokens
        longest = int(self._lengths.max())
        if longest > num_tokens:
            spare = max(longest // 2, _SPARE_TOKENS)
            num_tokens = min(longest + spare, capacity.prompt_tokens + capacity.row_tokens)
        if self.kept:
            self.kept.leave_room(capacity.rows * num_tokens)
        self._cache.grow(capacity.rows, num_tokens)
