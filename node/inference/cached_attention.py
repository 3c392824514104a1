"""A pack whose sequences start from cached keys and values, and its attention. It has no backward pass.

Only the tokens after each sequence's cached prefix go through the model, all in one row, and those that
sequences share do so once. Each sequence then attends to its own keys alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .custom_attention import AttentionParams, CustomAttention
from .prefix_cache import Prefix, Tokens
from .tree_attention import LARGE_BLOCK, SMALL_BLOCK, fused_attention, has_fused_kernel, masked_attention


@dataclass(frozen=True)
class Continuation:
    """One sequence of a pack."""

    tokens: Tokens
    prefix: Prefix
    path: list[int]
    """The pack's node for each token after the prefix."""
    own_nodes: range
    """The end of `path` that no earlier sequence of the pack has."""


class CachedTree:
    """The tokens that a pack's sequences have after their cached prefixes, as a trie under each prefix."""

    def __init__(self) -> None:
        self.continuations: list[Continuation] = []
        self.tokens: list[int] = []
        """Each node's token."""
        self.positions: list[int] = []
        """Each node's position in its sequence."""
        self._nodes: dict[tuple[int | bytes, int], int] = {}
        """(parent, token) → node. The parent of a sequence's first node is its prefix's tokens."""

    def size_with(self, tokens: Tokens, prefix: Prefix) -> int:
        """Return how many nodes the tree would have if this sequence were added."""
        return len(self.tokens) + len(tokens) - prefix.length - len(self._shared_path(tokens, prefix))

    def add(self, tokens: Tokens, prefix: Prefix) -> None:
        """Add a sequence, of which `prefix` is cached."""
        path = self._shared_path(tokens, prefix)
        start = prefix.length + len(path)
        own_tokens = tokens[start:].tolist()
        own_nodes = range(len(self.tokens), len(self.tokens) + len(own_tokens))
        parent = path[-1] if path else tokens[:start].tobytes()
        for node, token in zip(own_nodes, own_tokens, strict=True):
            self._nodes[parent, token] = node
            parent = node
        self.tokens += own_tokens
        self.positions += range(start, len(tokens))
        self.continuations.append(Continuation(tokens, prefix, [*path, *own_nodes], own_nodes))

    def _shared_path(self, tokens: Tokens, prefix: Prefix) -> list[int]:
        path = []
        parent = tokens[: prefix.length].tobytes()
        for token in tokens[prefix.length :].tolist():
            if (parent := self._nodes.get((parent, token))) is None:
                break
            path.append(parent)
        return path


class CachedAttention(CustomAttention):
    """The attention of one pack over cached prefixes. It tells layers apart by the order of their calls."""

    def __init__(self, tree: CachedTree, device: torch.device, *, records: bool) -> None:
        """With `records`, it holds on to the pack's keys and values, for `copy_from`."""
        super().__init__()
        self._continuations = tree.continuations
        paths = [continuation.path for continuation in tree.continuations]
        # Joined, so that they reach the device in one copy.
        self._paths = torch.from_numpy(np.concatenate(paths)).to(device).split([len(path) for path in paths])
        longest = max(len(continuation.tokens) for continuation in tree.continuations)
        self._positions = torch.arange(longest, device=device)
        self._records = records
        self._layers: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = len(self.layer_windows)
        new_kv = torch.cat([key, value], -1)
        if self._records:
            self._layers.append(new_kv)
        output = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for continuation, path in zip(self._continuations, self._paths, strict=True):
            if not continuation.own_nodes:
                continue
            nodes = slice(continuation.own_nodes.start, continuation.own_nodes.stop)
            first_key = _first_visible(len(continuation.tokens) - len(continuation.own_nodes), params)
            after_prefix = new_kv.index_select(1, path[max(first_key - continuation.prefix.length, 0) :])
            kv = torch.cat([*continuation.prefix.parts(layer, first_key), after_prefix], 1)
            self._attend_causally(query[:, nodes], kv, params, output[nodes].transpose(0, 1))
        return output

    def copy_from(self, index: int, position: int) -> list[Tensor]:
        """Copy each layer's keys and values of one sequence, from a position after its prefix to its end."""
        start = position - self._continuations[index].prefix.length
        assert start >= 0, "the prefix must still be cached"
        nodes = self._paths[index][start:]
        return [layer.index_select(1, nodes) for layer in self._layers]

    def _attend_causally(self, query: Tensor, kv: Tensor, params: AttentionParams, output: Tensor) -> None:
        """Fill `output` [heads, queries, head_dim], for queries that are the last of `kv`'s tokens."""
        _, queries, head_dim = query.shape
        key = kv[..., :head_dim]
        value = kv[..., head_dim:]
        earlier = kv.shape[1] - queries
        is_fused = has_fused_kernel(params, query.device)
        if is_fused and not earlier and queries <= (params.sliding_window or queries):
            output.copy_(fused_attention(query, key, value, params, is_causal=True))
            return
        size = LARGE_BLOCK if is_fused else SMALL_BLOCK
        for start in range(0, queries, size):
            block = slice(start, min(start + size, queries))
            keys = slice(_first_visible(earlier + start, params), earlier + block.stop)
            query_positions = self._positions[earlier + start : keys.stop, None]
            is_visible = self._positions[keys] <= query_positions
            if params.sliding_window:
                is_visible &= self._positions[keys] > query_positions - params.sliding_window
            output[:, block] = masked_attention(
                query[:, block], key[:, keys], value[:, keys], params, is_visible
            )


def _first_visible(position: int, params: AttentionParams) -> int:
    """Return the position of the first key that a query at `position` sees."""
    return max(position - params.sliding_window + 1, 0) if params.sliding_window else 0
