"""Three ways to get the next token's logits, from the fastest to the one that suits every model.

A decoder works on *branches*, which are distinct sequences. Rows of a batch that have the same prompt and
have sampled the same tokens so far share one branch. It forks when they sample different tokens.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..errors import Float16Overflow, describe_error
from ..policy.memory import is_out_of_memory
from ..policy.model import Policy
from .attention import MIN_CACHE_TOKENS, AttentionPass, Decode, Indices, KVCache, Prefill
from .custom_attention import has_only_attention_layers, linear_memory_attention
from .kept_rows import KeptRows
from .prefix_cache import common_prefix_length
from .probing import logits_agree, probe_sequences

Prompt = Sequence[int]

NO_INDICES = np.zeros(0, np.int64)
"""The `parents` and `tokens` of a step that only prefills."""
_NO_SLOT = -1
"""The branch-cache slot of a branch that is only a prompt so far."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheCapacity:
    """The size that a decoder's KV cache must be able to reach. It never shrinks during a batch."""

    prompts: int = 0
    """The most prompts at once."""
    prompt_tokens: int = 0
    """The length of the longest prompt."""
    rows: int = 0
    """The most rows at once."""
    row_tokens: int = 0
    """The highest limit on one row's sampled tokens."""

    def tokens(self, shares_prompts: bool) -> int:
        """Return how many tokens a cache of this size has room for."""
        copies = self.prompts if shares_prompts else self.rows
        return copies * self.prompt_tokens + self.rows * self.row_tokens


class Decoder(ABC):
    """The forward passes and KV cache of one batch. It must be dropped when the policy's weights change."""

    shares_prompts: ClassVar[bool] = False
    """Whether it caches a prompt once for all of its branches."""
    supports_continuous_batching: ClassVar[bool] = True
    """Whether it takes new prompts after its first step."""
    can_keep_rows: ClassVar[bool] = False
    """Whether it starts prompts from `kept`, and implements `copy_branch`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.kept: KeptRows | None = None
        """The rows of earlier turns, which an engine sets before the first step."""

    @abstractmethod
    def step(
        self, parents: Indices, tokens: Indices, prompts: Sequence[Prompt], capacity: CacheCapacity
    ) -> Tensor:
        """Replace the branches with new ones, and return their next-token logits [branches, vocabulary].

        New branch `i` is old branch `parents[i]` extended by `tokens[i]`. After those comes a new branch for
        each of `prompts`. An old branch that is not among `parents` ends.
        """

    def copy_branch(self, branch: int, start: int) -> list[Tensor]:
        """Copy a branch's keys and values from position `start` on, as a `PrefixCache` holds them."""
        raise NotImplementedError

    def _tensor(self, values: Indices | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device=self._policy.device)


class PrefixSharingDecoder(Decoder):
    """The fastest decoder, which uses the attention and KV cache of `attention`.

    It prefills new prompts in the same forward pass that decodes the other branches, and skips any prefix
    that a cached prompt or a kept row has too.
    """

    shares_prompts = True
    can_keep_rows = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        if not has_only_attention_layers(policy):
            raise NotImplementedError("it has layers that keep a state of their own")
        self._prompt_cache = KVCache()
        self._branch_cache = KVCache()
        self._cached_prompts: dict[int, Indices] = {}
        """The prompt in each slot. One that has no branch left stays until its slot is needed."""
        self._branches = np.zeros((4, 0), np.int64)
        """[4, branches]: the prompt's slot and length, the number of sampled tokens, and their slot."""

    def step(
        self, parents: Indices, tokens: Indices, prompts: Sequence[Prompt], capacity: CacheCapacity
    ) -> Tensor:
        prompt_slots, prompt_lengths, sampled_lengths, source_slots = self._branches[:, parents]
        slots = assign_slots(source_slots)
        by_slot = slots.argsort()
        free_slots = np.setdiff1d(np.arange(capacity.prompts), prompt_slots).tolist()
        self._grow_caches(capacity, sampled_lengths)
        prefills = [
            self._plan_prefill(np.array(prompt), free_slots[index]) for index, prompt in enumerate(prompts)
        ]
        decode = None
        if len(parents):
            decode = Decode(
                prompt_slots[by_slot],
                prompt_lengths[by_slot],
                sampled_lengths[by_slot],
                source_slots[by_slot],
                (self._prompt_cache.num_tokens, self._branch_cache.num_tokens),
                self._policy.device,
            )
        attention = AttentionPass(self._prompt_cache, self._branch_cache, decode, prefills)

        # The pass is one row: the decode tokens in the order of their slots, then each prefill's tokens.
        ids = [tokens[by_slot]]
        positions = [(prompt_lengths + sampled_lengths)[by_slot]]
        for prefill in prefills:
            ids.append(self._cached_prompts[prefill.slot][prefill.prefix_length :])
            positions.append(np.arange(prefill.prefix_length, prefill.length))
        prefill_ends = np.cumsum([len(part) for part in ids])[1:]
        keep = np.concatenate([slots, prefill_ends - 1])
        inputs = self._tensor(np.stack([np.concatenate(ids), np.concatenate(positions)]))
        with attention.installed(self._policy):
            logits = self._policy.logits(
                self._tensor(keep), input_ids=inputs[:1], position_ids=inputs[1:], use_cache=False
            )
        attention.require_all_windows(self._policy)

        extended = np.stack([prompt_slots, prompt_lengths, sampled_lengths + 1, slots])
        started = np.array([(prefill.slot, prefill.length, 0, _NO_SLOT) for prefill in prefills], np.int64)
        self._branches = np.hstack([extended, started.reshape(-1, 4).T])
        return logits[0]

    def copy_branch(self, branch: int, start: int) -> list[Tensor]:
        prompt_slot, prompt_length, sampled_length, slot = self._branches[:, branch].tolist()
        parts = [self._prompt_cache.read(prompt_slot, slice(start, prompt_length))]
        if sampled_length:
            parts.append(self._branch_cache.read(slot, slice(max(start - prompt_length, 0), sampled_length)))
        return [torch.cat(layer_parts, 1) for layer_parts in zip(*parts, strict=True)]

    def _plan_prefill(self, prompt: Indices, slot: int) -> Prefill:
        """Give a prompt its slot, and find its longest prefix among the cached prompts and kept rows."""
        # The last token is always run, since its logits are needed.
        matches = (
            (common_prefix_length(prompt[:-1], cached), cached_slot)
            for cached_slot, cached in self._cached_prompts.items()
        )
        prefix_length, prefix_slot = max(matches, default=(0, slot))
        self._cached_prompts[slot] = prompt
        if self.kept and (kept := self.kept.find(prompt)).length > prefix_length:
            return Prefill(slot, slot, kept.length, len(prompt), kept)
        return Prefill(slot, prefix_slot, prefix_length, len(prompt))

    def _grow_caches(self, capacity: CacheCapacity, sampled_lengths: Indices) -> None:
        """Make room for the next step. The branch cache grows by doubling, since most rows end early."""
        least = 0 if self._policy.device.type == "cpu" else MIN_CACHE_TOKENS
        self._prompt_cache.num_slots = capacity.prompts
        self._prompt_cache.num_tokens = max(capacity.prompt_tokens, least)
        self._branch_cache.num_slots = capacity.rows
        if sampled_lengths.max(initial=0) >= self._branch_cache.num_tokens:
            doubled = max(2 * self._branch_cache.num_tokens, MIN_CACHE_TOKENS)
            self._branch_cache.num_tokens = min(doubled, max(capacity.row_tokens, least))
        if self.kept:
            caches = (self._prompt_cache, self._branch_cache)
            self.kept.leave_room(sum(cache.num_slots * cache.num_tokens for cache in caches))


class PaddedDecoder(Decoder):
    """A decoder on the model's own attention and cache. Each branch has a left-padded copy of its prompt."""

    supports_continuous_batching = False

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._cache = DynamicCache(config=policy.model.config)
        self._attention_mask = torch.empty(0)
        """[branches, tokens so far], with 0 for padding."""

    def step(
        self, parents: Indices, tokens: Indices, prompts: Sequence[Prompt], capacity: CacheCapacity
    ) -> Tensor:
        if prompts:
            width = max(map(len, prompts))
            self._attention_mask = self._tensor([_pad_left([1] * len(prompt), width) for prompt in prompts])
            with linear_memory_attention(self._policy.device):
                return self._forward(self._tensor([_pad_left(prompt, width) for prompt in prompts]))
        parent_indices = self._tensor(parents)
        if not np.array_equal(parents, np.arange(len(self._attention_mask))):
            self._cache.reorder_cache(parent_indices)  # pyright: ignore[reportArgumentType]
        self._attention_mask = torch.nn.functional.pad(self._attention_mask[parent_indices], (0, 1), value=1)
        return self._forward(self._tensor(tokens)[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        """Run the new tokens [branches, width], and return the last one's logits [branches, vocabulary]."""
        policy = self._policy
        mask = self._attention_mask
        width = ids.shape[1]
        cache_argument = "cache" if policy.accepts_argument("cache") else "past_key_values"
        inputs = {cache_argument: self._cache}
        if policy.accepts_argument("position_ids"):
            inputs |= {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)[:, -width:]}
        last = self._tensor([width - 1])
        return policy.logits(last, input_ids=ids, attention_mask=mask, use_cache=True, **inputs)[:, 0]


class UncachedDecoder(Decoder):
    """A slow decoder that suits any causal model: for every token, it reruns each branch from its start."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._branches: list[Prompt] = []

    def step(
        self, parents: Indices, tokens: Indices, prompts: Sequence[Prompt], capacity: CacheCapacity
    ) -> Tensor:
        pairs = zip(parents.tolist(), tokens.tolist(), strict=True)
        extended = [(*self._branches[parent], token) for parent, token in pairs]
        self._branches = [*extended, *prompts]
        return torch.stack([self.forward(branch) for branch in self._branches])

    def forward(self, ids: Prompt) -> Tensor:
        """Return the logits [vocabulary] of the token after `ids`."""
        last = self._tensor([len(ids) - 1])
        with linear_memory_attention(self._policy.device):
            return self._policy.logits(last, input_ids=self._tensor([ids]), use_cache=False)[0, 0]


@torch.inference_mode()
def choose_decoder(policy: Policy) -> type[Decoder]:
    """Return the fastest decoder whose logits agree with plain forward passes of this model.

    The probe has two prompts that share a prefix, a branch that forks and a branch that ends.
    """
    short_prompt, suffix, tokens = probe_sequences(policy, (3, 5, 5))
    long_prompt = short_prompt[:2] + suffix
    capacity = CacheCapacity(prompts=2, prompt_tokens=7, rows=3, row_tokens=2)
    final_branches = [[*short_prompt, tokens[1], tokens[3]], [*long_prompt, tokens[2], tokens[4]]]
    expected = torch.stack([UncachedDecoder(policy).forward(branch) for branch in final_branches])
    if policy.model.dtype == torch.float16 and not expected.isfinite().all():
        raise Float16Overflow
    for decoder_type in (PrefixSharingDecoder, PaddedDecoder):
        try:
            decoder = decoder_type(policy)
            decoder.step(NO_INDICES, NO_INDICES, [short_prompt, long_prompt], capacity)
            decoder.step(np.array([1, 0, 1]), np.array(tokens[:3]), (), capacity)
            logits = decoder.step(np.array([1, 2]), np.array(tokens[3:]), (), capacity)
            if logits_agree(logits, expected, policy.model.dtype):
                return decoder_type
        except Exception as error:
            if is_out_of_memory(error):
                raise
            is_fault = not isinstance(error, NotImplementedError)
            log.warning(
                "this model cannot use the %s: %s",
                decoder_type.__name__,
                describe_error(error),
                exc_info=is_fault,
            )
    return UncachedDecoder


def assign_slots(source_slots: Indices) -> Indices:
    """Give each of n branches one of the slots 0 to n - 1, so that as few as possible have to be copied.

    `source_slots` says where each one's parent is cached. A parent's first child keeps that slot if it can.
    """
    count = len(source_slots)
    occupied, first_children = np.unique(source_slots, return_index=True)
    stays = (occupied != _NO_SLOT) & (occupied < count)
    slots = np.full(count, _NO_SLOT)
    slots[first_children[stays]] = occupied[stays]
    slots[slots == _NO_SLOT] = np.setdiff1d(np.arange(count), occupied)
    return slots


def _pad_left(values: Sequence[int], width: int) -> list[int]:
    return [0] * (width - len(values)) + list(values)
