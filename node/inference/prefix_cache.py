"""The keys and values of earlier sequences, kept so that an episode's next turn computes only what is new.

The cache is a radix tree. A node holds a run of tokens, so a shared prefix is stored once, and a turn adds
only its own tokens. Each sequence has an *owner*, which stands for the weights that computed it. Owners share
nothing but the memory.

Episodes take their turns in a cycle. If they do not all fit, evicting the least recently used would always
evict the next to return. So a new sequence displaces only those that are overdue, and is otherwise not kept.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int64]

_REMEMBERED_PROMPTS = 1 << 14
_REMEMBERED_RETURNS = 256
_REWRITTEN_TOKENS = 8
"""How many of a prompt's last tokens the next turn may lack, such as a template's `<think>`."""
_RECOVERY_RATE = 1 / 64
"""After memory has run out, the cache's ceiling rises again by this share of all that it has to refuse."""


@dataclass(eq=False)
class _Node:
    """A run of tokens that follows its parent's. An owner's root has none."""

    owner: Hashable
    parent: "_Node | None"
    tokens: Tokens
    layers: list[Tensor]
    """For each layer, [kv_heads, tokens, width]: the keys concatenated with the values."""
    children: dict[int, "_Node"] = field(default_factory=dict)
    """By their first token."""

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(layer.nbytes for layer in self.layers)


@dataclass(frozen=True)
class Prefix:
    """The cached start of a sequence. It keeps its tensors alive, so hold it for one pass only."""

    length: int = 0
    runs: Sequence[tuple[int, Sequence[Tensor]]] = ()
    """The position at which each run of tokens ends, and its tensor for each layer."""

    def parts(self, layer: int, start: int = 0) -> list[Tensor]:
        """Return consecutive tensors [kv_heads, tokens, width] that cover the positions from `start` on."""
        parts = []
        for end, layers in self.runs:
            part = layers[layer]
            first = end - part.shape[1]
            if start <= first and end <= self.length:
                parts.append(part)
            elif start < min(end, self.length):
                parts.append(part[:, max(start - first, 0) : self.length - first])
        return parts


class PrefixCache:
    """Keys and values by owner and by prefix, within the budget that each call names. For one thread."""

    def __init__(self) -> None:
        self.size = 0
        """The memory that its tensors take, in bytes. Any thread may read it."""
        self._roots: dict[Hashable, _Node] = {}
        self._last_used: OrderedDict[_Node, int] = OrderedDict()
        """Oldest first. A node always comes before its parent, so the first is a leaf."""
        self._turns = _TurnClock()
        self._ceiling = math.inf

    def begin_turns(self, owner: Hashable, prompts: Sequence[Tokens]) -> None:
        """Record that these prompts are about to be run. That tells how soon episodes return."""
        for prompt in prompts:
            self._turns.record(owner, prompt)
        for prompt in prompts:
            self._match(owner, prompt)

    def find(self, owner: Hashable, tokens: Tokens) -> Prefix:
        """Return the longest prefix of `tokens` that is cached for `owner`."""
        path, length = self._match(owner, tokens)
        nodes = path[1:]
        ends = itertools.accumulate(len(node.tokens) for node in nodes)
        return Prefix(length, [(end, node.layers) for end, node in zip(ends, nodes, strict=True)])

    def add(
        self,
        owner: Hashable,
        tokens: Tokens,
        copy_from: Callable[[int], list[Tensor]],
        token_bytes: int,
        budget: float,
    ) -> None:
        """Keep a sequence, if there is room for the part of it that is new.

        `copy_from(position)` returns a new tensor for each layer, with the tokens from there to the end.
        """
        path, length = self._match(owner, tokens)
        if length == len(tokens):
            return
        unmatched = sum(len(node.tokens) for node in path) - length
        copied_by_split = path[-1].size if unmatched else 0
        if not self.make_room(max((len(tokens) - length) * token_bytes, copied_by_split), budget):
            return
        if unmatched:
            path[-1] = self._split(path[-1], len(path[-1].tokens) - unmatched)
            self._touch(path)
        layers = copy_from(length)
        if not path:
            path = [self._roots.setdefault(owner, _Node(owner, None, np.zeros(0, np.int64), []))]
        leaf = _Node(owner, path[-1], tokens[length:].copy(), layers)
        path[-1].children[int(leaf.tokens[0])] = leaf
        self.size += leaf.size
        self._touch([*path, leaf])

    def make_room(self, size: int, budget: float) -> bool:
        """Evict overdue sequences until `size` more bytes fit in `budget`, and return whether they do."""
        target = min(budget, self._ceiling) - size
        if self.size > target >= 0:
            self._evict(target, used_before=self._turns.overdue_before())
        if self.size <= target:
            return True
        self._ceiling += _RECOVERY_RATE * size
        return False

    def shrink_to(self, budget: float) -> None:
        """Evict sequences, overdue or not, until the cache fits in `budget`."""
        self._evict(max(budget, 0), used_before=math.inf)

    def drop(self, is_unwanted: Callable[[Hashable], bool] = lambda owner: True) -> None:
        """Free the sequences of some owners, or of all."""
        if owners := set(filter(is_unwanted, self._roots)):
            for node in [node for node in self._last_used if node.owner in owners]:
                self._remove(node)

    def back_off(self) -> None:
        """Free everything, since memory has run out, and keep to half of the present size for a while."""
        if self.size:
            self._ceiling = self.size / 2
        self.drop()

    def _match(self, owner: Hashable, tokens: Tokens) -> tuple[list[_Node], int]:
        """Return the nodes that match `tokens`, the last perhaps in part, and how many tokens they match."""
        path = []
        length = 0
        node = self._roots.get(owner)
        while node is not None:
            path.append(node)
            shared = common_prefix_length(node.tokens, tokens[length:])
            length += shared
            if shared < len(node.tokens) or length == len(tokens):
                break
            node = node.children.get(int(tokens[length]))
        self._touch(path)
        return path, length

    def _touch(self, path: Sequence[_Node]) -> None:
        for node in reversed(path):
            self._last_used[node] = self._turns.now
            self._last_used.move_to_end(node)

    def _split(self, node: _Node, length: int) -> _Node:
        """Move a node's first tokens to a new parent. Both get copies, so that each can be freed alone."""
        assert node.parent is not None, "a root has no tokens"
        head = _Node(node.owner, node.parent, node.tokens[:length], _copies(node.layers, slice(length)))
        node.layers = _copies(node.layers, slice(length, None))
        node.parent.children[int(head.tokens[0])] = head
        node.parent = head
        node.tokens = node.tokens[length:]
        head.children[int(node.tokens[0])] = node
        return head

    def _evict(self, target: float, used_before: float) -> None:
        while self.size > target:
            node, last_used = next(iter(self._last_used.items()))
            if last_used >= used_before:
                return
            self._remove(node)

    def _remove(self, leaf: _Node) -> None:
        del self._last_used[leaf]
        self.size -= leaf.size
        if leaf.parent is None:
            del self._roots[leaf.owner]
        else:
            del leaf.parent.children[int(leaf.tokens[0])]


class _TurnClock:
    """A count of turns, with an estimate of how many pass before an episode takes its next one.

    It knows an episode by a checksum of its last prompt, so it also sees those that the cache does not hold.
    A collision only changes the estimate.
    """

    def __init__(self) -> None:
        self.now = 0
        self._checksums = np.zeros(_REMEMBERED_PROMPTS, np.int64)
        """A ring, in which turn `t` is at `t % _REMEMBERED_PROMPTS`."""
        self._lengths = np.zeros(_REMEMBERED_PROMPTS, np.int64)
        """How many tokens each checksum covers, or 0 where there is none."""
        self._factors = np.zeros(0, np.int64)
        self._waits: deque[int] = deque(maxlen=_REMEMBERED_RETURNS)

    def record(self, owner: Hashable, prompt: Tokens) -> None:
        """Count a turn. If its prompt extends an earlier one, note how many turns ago that was."""
        length = max(len(prompt) - _REWRITTEN_TOKENS, 1)
        if len(self._factors) < length:
            self._factors = np.random.default_rng(0).integers(1 << 62, size=2 * length)
        checksums = np.cumsum((prompt[:length] + 1) * self._factors[:length]) ^ hash(owner)  # Of each prefix.
        shorter = np.flatnonzero((self._lengths > 0) & (self._lengths < length))
        extended = shorter[checksums[self._lengths[shorter] - 1] == self._checksums[shorter]]
        if len(extended):
            longest = extended[self._lengths[extended] == self._lengths[extended].max()]
            self._waits.append(int(((self.now - longest) % _REMEMBERED_PROMPTS).min()))
        index = self.now % _REMEMBERED_PROMPTS
        self._checksums[index] = checksums[-1]
        self._lengths[index] = length
        self.now += 1

    def overdue_before(self) -> float:
        """Return the time before which a last use is overdue: twice the wait of nine returns in ten."""
        waits = sorted(self._waits) or [0]
        return self.now - 2 * waits[len(waits) * 9 // 10]


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    """Return how many tokens two sequences share at their start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _copies(layers: Iterable[Tensor], tokens: slice) -> list[Tensor]:
    return [layer[:, tokens].clone(memory_format=torch.contiguous_format) for layer in layers]
