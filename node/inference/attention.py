"""Attention over a KV cache with prefix sharing: each prompt is stored once, however many samples it has.

A *branch* is a distinct sequence that is being generated: a prompt, and the tokens sampled after it. There
are two caches, one with a slot for each prompt, and one with a slot for each branch's sampled tokens.

A forward pass is a single row of tokens without padding: one decode token for each branch, and then the
prefill tokens of each new prompt. A branch attends to its prompt and to its own tokens in two matrix products
under one softmax. The first takes all of a prompt's branches together, so that the prompt's keys are read
once and never copied.

In the shapes below, `group` is the number of query heads that share one KV head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..policy.compute import has_bfloat16
from .custom_attention import AttentionParams, CustomAttention
from .prefix_cache import Prefix

Indices = NDArray[np.int64]

MIN_CACHE_TOKENS = 64
"""The least length of a cache on a GPU, and the length at which the branch cache starts."""
_PADDING_BITS = 4
"""A padded length has at most this many significant bits, so it is at most an eighth longer."""
PREFILL_CHUNK = 128
"""How many of a prompt's queries attend at once, so that memory does not grow with its length squared."""


class KVCache:
    """For each layer, a tensor [slots, kv_heads, tokens, 2 × head_dim] of keys concatenated with values.

    To make room, raise `num_slots` or `num_tokens`. Neither may be lowered.
    """

    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self.num_slots = 0
        self.num_tokens = 0

    def layer(self, index: int, like: Tensor) -> Tensor:
        """Return a layer's cache, grown if need be. `like` is [kv_heads, any, 2 × head_dim].

        Each layer is reallocated only when the pass reaches it, so the whole cache never exists twice.
        """
        shape = (self.num_slots, len(like), self.num_tokens, like.shape[-1])
        old = self._layers.get(index)
        if old is None or old.shape != shape:
            # Not `empty`: a masked value is still multiplied by its weight of 0, and 0 × NaN is NaN.
            self._layers[index] = like.new_zeros(shape)
            if old is not None:
                self._layers[index][: len(old), :, : old.shape[2]] = old
        return self._layers[index]

    def read(self, slot: int, tokens: slice) -> list[Tensor]:
        """Return a view [kv_heads, tokens, 2 × head_dim] of one slot, for each layer."""
        return [layer[slot, :, tokens] for layer in self._layers.values()]


@dataclass(frozen=True)
class Prefill:
    """The prefill of one prompt into a slot of the prompt cache."""

    slot: int
    prefix_slot: int
    """The slot of a cached prompt that begins with the same `prefix_length` tokens."""
    prefix_length: int
    """How many tokens have their keys and values copied from there, rather than computed."""
    length: int
    kept: Prefix | None = None
    """If set, those are copied from this row of an earlier turn instead, and `prefix_slot` is `slot`."""

    def attend(
        self, queries: Tensor, new_kv: Tensor, prompt_cache: Tensor, params: AttentionParams
    ) -> Iterator[Tensor]:
        """Cache the prompt's keys and values, and yield the attention output of its new tokens in chunks.

        `queries` and each chunk are [tokens, kv_heads, group, head_dim], and `new_kv` is
        [kv_heads, tokens, 2 × head_dim].
        """
        kv = prompt_cache[self.slot]
        head_dim = queries.shape[-1]
        if self.prefix_slot != self.slot:
            kv[:, : self.prefix_length] = prompt_cache[self.prefix_slot, :, : self.prefix_length]
        kv[:, self.prefix_length : self.length] = new_kv
        positions = torch.arange(kv.shape[1], device=kv.device)
        start = self.prefix_length
        for chunk in queries.split(PREFILL_CHUNK):
            end = start + len(chunk)
            keys = _padded(end, len(positions), kv.device)
            mask = params.mask(positions[start:end, None, None] - positions[:keys])  # [chunk, 1, keys]
            scores = _scores(chunk.transpose(0, 1).flatten(1, 2), kv[:, :keys, :head_dim])
            weights = params.weights(scores.unflatten(1, (len(chunk), -1)), mask)
            output = weights.flatten(1, 2).to(kv.dtype) @ kv[:, :keys, head_dim:]
            yield output.unflatten(1, (len(chunk), -1)).transpose(0, 1)
            start = end


class Decode:
    """The decode of one token for each branch. It builds once the indices and masks that layers share."""

    def __init__(
        self,
        prompt_slots: Indices,
        prompt_lengths: Indices,
        sampled_lengths: Indices,
        source_slots: Indices,
        cache_lengths: tuple[int, int],
        device: torch.device,
    ) -> None:
        """Each array has an entry for each branch, and branch `i` takes slot `i` of the branch cache.

        `sampled_lengths` counts the branch's sampled tokens that are already cached, and `source_slots` says
        where they are: after a fork, in its parent's slot. `cache_lengths` are those of the prompt cache and
        of the branch cache.
        """
        self.num_branches = len(prompt_slots)
        self._max_prompt_length = _padded(int(prompt_lengths.max()), cache_lengths[0], device)
        with_new_token = int(sampled_lengths.max()) + 1
        self._max_sampled_length = _padded(with_new_token, cache_lengths[1], device)
        slots = np.arange(self.num_branches)
        # The grid groups branches by prompt: `grid[p, c]` is the c-th branch of the prompt in slot p.
        # Unused cells point at branch 0, and their results are never read.
        columns = np.tril(prompt_slots[:, None] == prompt_slots, -1).sum(1)
        grid = np.zeros((prompt_slots.max() + 1, columns.max() + 1), np.int64)
        grid[prompt_slots, columns] = slots
        moved = np.flatnonzero((source_slots != slots) & (sampled_lengths > 0))
        # Stacked, so that they reach the device in one copy.
        per_branch = torch.tensor(np.stack([slots, prompt_slots, columns, prompt_lengths, sampled_lengths]))
        self._slots, self._prompt_slots, self._columns, self._prompt_lengths, self._sampled_lengths = (
            per_branch.to(device)
        )
        self._move_to, self._move_from = torch.tensor(np.stack([moved, source_slots[moved]])).to(device)
        self._grid = torch.tensor(grid).to(device)
        self._masks: dict[AttentionParams, Tensor] = {}
        self._grid_indices_by_heads: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(
        self,
        queries: Tensor,
        new_kv: Tensor,
        prompt_cache: Tensor,
        branch_cache: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        """Cache each branch's new key and value, and return its attention output.

        `queries` and the output are [branches, kv_heads, group, head_dim], and `new_kv` is
        [kv_heads, branches, 2 × head_dim].
        """
        branches, kv_heads, group, head_dim = queries.shape
        branch_cache = branch_cache[:, :, : self._max_sampled_length]
        if len(self._move_to):
            branch_cache.index_copy_(0, self._move_to, branch_cache.index_select(0, self._move_from))
        branch_cache[self._slots, :, self._sampled_lengths] = new_kv.transpose(0, 1)
        # [branches × kv_heads, tokens, 2 × head_dim] and [prompts × kv_heads, tokens, 2 × head_dim]
        branch_kv = branch_cache[:branches].flatten(0, 1)
        prompt_kv = prompt_cache[: len(self._grid), :, : self._max_prompt_length].flatten(0, 1)
        to_grid, from_grid = self._grid_indices(kv_heads)

        def by_prompt(tensor: Tensor) -> Tensor:
            """Regroup [branches × kv_heads, group, n] as [prompts × kv_heads, columns × group, n]."""
            return tensor.index_select(0, to_grid).view(len(prompt_kv), -1, tensor.shape[-1])

        def by_branch(tensor: Tensor) -> Tensor:
            """Undo `by_prompt`."""
            return tensor.view(-1, group, tensor.shape[-1]).index_select(0, from_grid)

        queries = queries.flatten(0, 1)
        prompt_scores = by_branch(_scores(by_prompt(queries), prompt_kv[..., :head_dim]))
        scores = torch.cat([prompt_scores, _scores(queries, branch_kv[..., :head_dim])], -1)
        weights = params.weights(scores.view(branches, kv_heads * group, -1), self._mask(params))
        weights = weights.view_as(scores).to(branch_kv.dtype)
        prompt_weights, branch_weights = weights.split(
            [self._max_prompt_length, self._max_sampled_length], -1
        )
        prompt_output = by_branch(by_prompt(prompt_weights) @ prompt_kv[..., head_dim:])
        output = prompt_output + branch_weights @ branch_kv[..., head_dim:]
        return output.unflatten(0, (branches, kv_heads))

    def _grid_indices(self, kv_heads: int) -> tuple[Tensor, Tensor]:
        """Return the indices that take [branches × kv_heads] to [prompts × kv_heads × columns], and back."""
        if kv_heads not in self._grid_indices_by_heads:
            head = torch.arange(kv_heads, device=self._grid.device)
            num_columns = self._grid.shape[1]
            to_grid = self._grid[:, None] * kv_heads + head[:, None]
            from_grid = (self._prompt_slots[:, None] * kv_heads + head) * num_columns + self._columns[:, None]
            self._grid_indices_by_heads[kv_heads] = to_grid.flatten(), from_grid.flatten()
        return self._grid_indices_by_heads[kv_heads]

    def _mask(self, params: AttentionParams) -> Tensor:
        """Return the additive mask [branches, 1, keys], over the prompt's keys and then the branch's own."""
        if params not in self._masks:
            prompt_lengths = self._prompt_lengths[:, None]
            sampled_lengths = self._sampled_lengths[:, None]
            prompt_positions = torch.arange(self._max_prompt_length, device=prompt_lengths.device)
            sampled_positions = torch.arange(self._max_sampled_length, device=prompt_lengths.device)
            # The padding after a shorter prompt gets a negative distance, which masks it.
            prompt_distances = torch.where(
                prompt_positions < prompt_lengths, prompt_lengths + sampled_lengths - prompt_positions, -1
            )
            distances = torch.cat([prompt_distances, sampled_lengths - sampled_positions], -1)
            self._masks[params] = params.mask(distances)[:, None]
        return self._masks[params]


class AttentionPass(CustomAttention):
    """The attention of one forward pass: an optional decode, and then any prefills.

    It tells layers apart by the order in which they call it.
    """

    def __init__(
        self, prompt_cache: KVCache, branch_cache: KVCache, decode: Decode | None, prefills: Sequence[Prefill]
    ) -> None:
        super().__init__()
        self._prompt_cache = prompt_cache
        self._branch_cache = branch_cache
        self._decode = decode
        self._prefills = prefills

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = len(self.layer_windows)
        new_kv = torch.cat([key, value], -1)
        queries = query.transpose(0, 1).unflatten(1, (len(key), -1))  # [tokens, kv_heads, group, head_dim]
        prompt_cache = self._prompt_cache.layer(layer, new_kv)
        outputs = []
        start = 0
        if self._decode is not None:
            branch_cache = self._branch_cache.layer(layer, new_kv)
            end = self._decode.num_branches
            outputs.append(
                self._decode.attend(queries[:end], new_kv[:, :end], prompt_cache, branch_cache, params)
            )
            start = end
        for prefill in self._prefills:
            if prefill.kept is not None:
                prompt_cache[prefill.slot, :, : prefill.kept.length] = torch.cat(prefill.kept.parts(layer), 1)
            end = start + prefill.length - prefill.prefix_length
            outputs += prefill.attend(queries[start:end], new_kv[:, start:end], prompt_cache, params)
            start = end
        return torch.cat(outputs).flatten(1, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Return `queries @ keys.mT` in float32, as fused kernels do. bfloat16 could be off by a whole unit."""
    if queries.is_cuda and queries.dtype != torch.float32 and has_bfloat16(queries.device):
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float().mT)


def _padded(length: int, limit: int, device: torch.device) -> int:
    """Round a number of keys up, on a GPU, so that decoding meets few shapes. MPS keeps a graph for each."""
    if device.type == "cpu":
        return length
    step = max(MIN_CACHE_TOKENS, 1 << max(length.bit_length() - _PADDING_BITS, 0))
    return min(length + -length % step, limit)
