"""Teacher-forced passes without gradients, which start from the keys and values of earlier passes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..policy.model import Policy
from .cached_attention import CachedAttention, CachedTree
from .head import LMHead
from .pack import Pack, TokenSequence
from .prefix_cache import Prefix, PrefixCache, Tokens


class CachedPasses:
    """The passes of one owner of a `PrefixCache`. The policy must have that owner's weights."""

    def __init__(
        self, policy: Policy, lm_head: LMHead, cache: PrefixCache, owner: Hashable, room: Callable[[], float]
    ) -> None:
        """`room` returns how much memory the cache may take."""
        self._policy = policy
        self._lm_head = lm_head
        self._cache = cache
        self._owner = owner
        self._room = room

    @torch.no_grad()
    def forward(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[Pack]:
        """Run sequences in order, and yield them in packs of about `budget` tokens that were not cached."""
        inputs = [np.array(sequence.inputs) for sequence in sequences]
        # A prompt's last token is always run, since its logits are needed.
        prompts = [tokens[: member.sampled[0] - 1] for member, tokens in zip(sequences, inputs, strict=True)]
        self._cache.shrink_to(self._room())
        self._cache.begin_turns(self._owner, [prompt for prompt in prompts if len(prompt)])
        tree = CachedTree()
        members: list[TokenSequence] = []
        for sequence, tokens, prompt in zip(sequences, inputs, prompts, strict=True):
            prefix = self._cache.find(self._owner, prompt)
            # A long prompt that could not be cached may exceed the budget, so that it is still shared.
            limit = max(budget, len(tokens) + len(prompt) - 2 * prefix.length)
            if members and tree.size_with(tokens, prefix) > limit:
                yield self._run_pack(tree, members)
                tree = CachedTree()
                members = []
            if not members:
                prefix = self._cache_in_parts(prompt, len(tokens), budget)
            tree.add(tokens, prefix)
            members.append(sequence)
        if members:
            yield self._run_pack(tree, members)

    def _cache_in_parts(self, prompt: Tokens, length: int, budget: int) -> Prefix:
        """Cache a prompt in passes of `budget` tokens, until the rest of a sequence of `length` fits in one.

        Return what is cached of it. If the cache has no room, the rest is longer.
        """
        prefix = self._cache.find(self._owner, prompt)
        while length - prefix.length > budget and prefix.length < len(prompt):
            part = prompt[: prefix.length + budget]
            size = (len(part) - prefix.length) * self._policy.cache_token_bytes
            if not self._cache.make_room(2 * size, self._room()):  # It is recorded, and then copied.
                break
            tree = CachedTree()
            tree.add(part, prefix)
            self._run(tree, [0])
            prefix = self._cache.find(self._owner, prompt)
            if prefix.length < len(part):
                break
        return prefix

    def _run_pack(self, tree: CachedTree, members: list[TokenSequence]) -> Pack:
        nodes_by_member = [
            [continuation.path[index - 1 - continuation.prefix.length] for index in member.sampled]
            for member, continuation in zip(members, tree.continuations, strict=True)
        ]
        return Pack.run(members, nodes_by_member, partial(self._run, tree), self._lm_head)

    def _run(self, tree: CachedTree, kept_nodes: list[int]) -> Tensor:
        """Return the hidden states of a tree's `kept_nodes`, and cache its sequences as far as they fit."""
        policy = self._policy
        recorded_bytes = len(tree.tokens) * policy.cache_token_bytes
        records = self._cache.make_room(recorded_bytes, self._room())
        attention = CachedAttention(tree, policy.device, records=records)
        inputs = torch.tensor([tree.tokens, tree.positions], device=policy.device)
        keep = torch.tensor(kept_nodes, device=policy.device)
        with attention.installed(policy):
            hidden_states = self._lm_head.hidden_states(
                keep, input_ids=inputs[:1], position_ids=inputs[1:], use_cache=False
            )
        attention.require_all_windows(policy)
        if records:
            room = self._room() - recorded_bytes
            for index, continuation in enumerate(tree.continuations):
                copy_from = partial(attention.copy_from, index)
                self._cache.add(self._owner, continuation.tokens, copy_from, policy.cache_token_bytes, room)
        return hidden_states
