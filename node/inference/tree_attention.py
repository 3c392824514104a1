"""Attention over a prefix tree, where each node attends to itself and its ancestors, in linear memory.

Queries attend a block at a time. Nodes that are near each other in a pack have mostly the same ancestors, so
a block reads only the keys that one of its queries may see. The backward pass repeats each block, so that no
block's keys, mask or scores are kept.

A pack may continue the tree of earlier packs, as an episode's turn does. It then attends to their keys and
values too, and its backward pass goes on through theirs.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .custom_attention import AttentionParams, CustomAttention, linear_memory_attention

ROOT = -1
"""The parent of a sequence's first token."""

# How many queries a block has. Smaller blocks read fewer keys that are masked, and larger ones run faster.
SMALL_BLOCK = 128
LARGE_BLOCK = 512
_SHALLOW_TREE = 1024
"""On a CPU, a tree that is no deeper than this has small blocks."""
# What a block costs a CPU beside its scores, counted in scores: to gather each key, and to run at all.
_KEY_COST = 48
_BLOCK_COST = 2048


@dataclass(frozen=True)
class _Block:
    """Consecutive queries, counted from the pack's first node, and the keys that any of them may see."""

    queries: slice
    keys: slice | Tensor

    @property
    def cost(self) -> int:
        """An estimate of its time on a CPU, in units of one query's score for one key."""
        keys = self.keys.stop - self.keys.start if isinstance(self.keys, slice) else len(self.keys)
        return keys * (self.queries.stop - self.queries.start + _KEY_COST) + _BLOCK_COST


@dataclass(eq=False)
class KeysAndValues:
    """The keys and values of a pack that later packs may continue, with their graph."""

    earlier: "KeysAndValues | None" = None
    """Those of the pack that this one continues."""
    by_layer: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: object, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Record a layer's [kv_heads, nodes, head_dim], and return them after those of all earlier packs."""
        self.by_layer.setdefault(layer, (key, value))  # Gradient checkpointing calls each layer again.
        parts = [(key, value)]
        pack = self
        while pack := pack.earlier:
            parts.append(pack.by_layer[layer])
        if len(parts) == 1:
            return key, value
        keys, values = zip(*reversed(parts), strict=True)
        return torch.cat(keys, 1), torch.cat(values, 1)


class TreeAttention(CustomAttention):
    """The attention of one pack."""

    def __init__(
        self,
        parents: Sequence[int],
        device: torch.device,
        start: int = 0,
        keys_and_values: KeysAndValues | None = None,
    ) -> None:
        """`parents` has each node's parent, which comes before it, or `ROOT`.

        The nodes before `start` belong to earlier packs. The caller must hold on to `keys_and_values`.
        """
        super().__init__()
        self._start = start
        # The graph refers to us. A cycle through it would never be collected.
        self._keys_and_values = keys_and_values and weakref.proxy(keys_and_values)
        self._nodes = _describe_nodes(parents)
        self._device_nodes = torch.from_numpy(self._nodes).to(device)
        self._depth = int(self._nodes[0].max()) + 1
        self._row_starts = np.flatnonzero(np.array(parents[start:]) < start).tolist() if start else []
        """The queries whose parent is in an earlier pack. Each begins a turn with a history of its own."""
        self._blocks: dict[AttentionParams, list[_Block]] = {}

    @property
    def positions(self) -> Tensor:
        """The position in its sequence of each of the pack's own nodes, [nodes]."""
        return self._device_nodes[0, self._start :]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if self._keys_and_values is not None:
            key, value = self._keys_and_values.extend(self.layer, key, value)
        device_type = query.device.type
        if torch.is_autocast_enabled(device_type):
            # Cast here, so that the backward pass, which is not under autocast, repeats the same products.
            dtype = torch.get_autocast_dtype(device_type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        is_plain_sequence = (
            self._depth == len(query[0]) == len(key[0]) <= (params.sliding_window or self._depth)
        )
        if is_plain_sequence and has_fused_kernel(params, query.device):
            return fused_attention(query, key, value, params, is_causal=True).transpose(0, 1)
        blocks = self.blocks(params)
        if len(blocks) == 1:
            parts = _parts_of(blocks[0], query, key, value) if self._start else (query, key, value)
            return self.attend_block(blocks[0], *parts, params).transpose(0, 1)
        output: Any = _BlockwiseAttention.apply(query, key, value, self, params)
        return output

    def blocks(self, params: AttentionParams) -> list[_Block]:
        """Split the nodes into blocks, for the layers that have these settings."""
        if params not in self._blocks:
            device = self._device_nodes.device
            is_shallow_on_cpu = device.type == "cpu" and self._depth <= _SHALLOW_TREE
            size = LARGE_BLOCK if has_fused_kernel(params, device) and not is_shallow_on_cpu else SMALL_BLOCK
            count = self._nodes.shape[1] - self._start
            spans = (slice(start, min(start + size, count)) for start in range(0, count, size))
            self._blocks[params] = [block for span in spans for block in self._cheapest_blocks(span, params)]
        return self._blocks[params]

    def attend_block(
        self, block: _Block, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """Return a block's output [heads, queries, head_dim], given only its queries, keys and values."""
        query_positions, query_ranks, _ = self._device_nodes[:, self._start :][:, block.queries, None]
        key_positions, key_ranks, key_ends = self._device_nodes[:, block.keys]
        is_visible = (key_ranks <= query_ranks) & (query_ranks < key_ends)  # [queries, keys]
        if params.sliding_window:
            is_visible &= key_positions > query_positions - params.sliding_window
        return masked_attention(query, key, value, params, is_visible)

    def _cheapest_blocks(self, queries: slice, params: AttentionParams) -> list[_Block]:
        """Return one block for these queries, or one for each row if the rows share few of their keys.

        A GPU gains more from large blocks than it loses to masked keys.
        """
        whole = self._block(queries, params)
        cuts = [start for start in self._row_starts if queries.start < start < queries.stop]
        if not cuts or not self._device_nodes.is_cpu:
            return [whole]
        spans = itertools.pairwise([queries.start, *cuts, queries.stop])
        by_row = [self._block(slice(start, stop), params) for start, stop in spans]
        return by_row if sum(block.cost for block in by_row) < whole.cost else [whole]

    def _block(self, queries: slice, params: AttentionParams) -> _Block:
        query_nodes = slice(self._start + queries.start, self._start + queries.stop)
        positions, ranks, ends = self._nodes[:, : query_nodes.stop]
        query_ranks = np.sort(ranks[query_nodes])
        is_needed = query_ranks.searchsorted(ranks) < query_ranks.searchsorted(ends)
        if params.sliding_window:
            is_needed &= positions > positions[query_nodes].min() - params.sliding_window
        keys = np.flatnonzero(is_needed)
        first, last = int(keys[0]), int(keys[-1])
        if last - first + 1 == len(keys):
            return _Block(queries, slice(first, last + 1))
        return _Block(queries, torch.from_numpy(keys).to(self._device_nodes.device))


class _BlockwiseAttention(torch.autograd.Function):
    """A tree's attention, a block at a time. It keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeAttention, params: AttentionParams
    ) -> Tensor:
        """Return the output [nodes, heads, head_dim]."""
        ctx.save_for_backward(query, key, value)
        ctx.tree = tree
        ctx.params = params
        output = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for block in tree.blocks(params):
            parts = _parts_of(block, query, key, value)
            output[block.queries] = tree.attend_block(block, *parts, params).transpose(0, 1)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Repeat each block with a graph, and add up the gradients of its queries, keys and values."""
        inputs = ctx.saved_tensors
        [grad_output] = grad_outputs
        grad_query, grad_key, grad_value = (
            torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs
        )
        for block in ctx.tree.blocks(ctx.params):
            parts = [part.detach().requires_grad_() for part in _parts_of(block, *inputs)]
            with torch.enable_grad():
                output = ctx.tree.attend_block(block, *parts, ctx.params)
            grads = torch.autograd.grad(output, parts, grad_output[block.queries].transpose(0, 1))
            grad_query[:, block.queries] = grads[0]
            grad_key[:, block.keys] += grads[1]
            grad_value[:, block.keys] += grads[2]
        return grad_query, grad_key, grad_value, None, None


def _parts_of(block: _Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query[:, block.queries], key[:, block.keys], value[:, block.keys]


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, is_visible: Tensor
) -> Tensor:
    """Return the output [heads, queries, head_dim] of attention under a mask [queries, keys]."""
    if not params.softcap:
        return fused_attention(query, key, value, params, attn_mask=is_visible)
    scores = query.unflatten(0, (len(key), -1)) @ key[:, None].mT  # [kv_heads, group, queries, keys]
    weights = params.weights(scores.float(), torch.where(is_visible, 0.0, -torch.inf))
    return (weights.to(value.dtype) @ value[:, None]).flatten(0, 1)


def has_fused_kernel(params: AttentionParams, device: torch.device) -> bool:
    """Return whether torch attends without holding every score in memory. On MPS it does not, in training."""
    return not params.softcap and device.type != "mps"


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, **mask: Any
) -> Tensor:
    """Call torch's attention on tensors [heads or kv_heads, tokens, head_dim]."""
    is_grouped = len(key) != len(query)
    with linear_memory_attention(query.device):
        return scaled_dot_product_attention(
            query[None], key[None], value[None], scale=params.scale, enable_gqa=is_grouped, **mask
        )[0]


def _describe_nodes(parents: Sequence[int]) -> NDArray[np.int64]:
    """Return [3, nodes]: each node's position, its rank in depth-first order, and the end of its subtree.

    A node's descendants are those whose ranks lie between its own rank and that end.
    """
    count = len(parents)
    # Each list has one more item, for `ROOT`.
    sizes = [1] * (count + 1)
    for node in reversed(range(count)):
        sizes[parents[node]] += sizes[node]
    positions = [-1] * (count + 1)
    next_child_ranks = [0] * (count + 1)
    ranks = []
    for node, parent in enumerate(parents):
        positions[node] = positions[parent] + 1
        ranks.append(next_child_ranks[parent])
        next_child_ranks[parent] += sizes[node]
        next_child_ranks[node] = ranks[node] + 1
    return np.array([positions[:count], ranks, np.add(ranks, sizes[:count])], np.int64)
