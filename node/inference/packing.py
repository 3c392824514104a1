"""Teacher-forced passes over packed sequences, which compute each shared prefix once.

Sequences are merged into a prefix tree. The tree's nodes go through the model as one row, a *pack*, with
explicit positions and an attention in which each node sees only its ancestors. So a group pays for its prompt
once, and identical completions cost as much as one. How sequences are packed depends on their tokens alone,
which keeps every result the same, bit for bit, whoever generated them and in whatever order they arrived.

The exception is `Packer.forward_cached`, which verifies an episode's turn from the keys and values of its
earlier ones. Its rounding depends on what is cached, so it may decide verdicts but no gradient.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from enum import Enum
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import NodeError, describe_error
from ..policy.compute import shareable_device
from ..policy.memory import is_out_of_memory, release_cached_memory
from ..policy.model import Policy
from .cached_passes import CachedPasses
from .custom_attention import has_only_attention_layers, linear_memory_attention
from .engine import Engine, TransformersEngine
from .head import LMHead
from .pack import Pack, PackedPass, TokenSequence
from .prefix_cache import PrefixCache
from .prefix_tree import PrefixTree
from .probing import logits_agree, probe_sequences
from .tree_attention import KeysAndValues, TreeAttention

NO_GRAD_PACK_TOKENS = 2048
"""The least default budget of a pack without gradients, which keeps no activations and so can be larger."""
CONTINUED_PACKS = 4
"""How many packs' worth of tokens a group's turns may have, to run as packs that continue each other."""

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Support(Enum):
    """What a model can run with `TreeAttention`."""

    TREES = "packed sequences"
    SEQUENCES = "one sequence with our attention"
    NONE = "only its own attention"


class Packer:
    """The runner of a policy's teacher-forced passes on one device. Each pack is one micro-batch."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.default_budget = policy.plan.passes.pack_tokens
        self.free_memory: Callable[[], None] = lambda: None
        """Called to free any graphs that wait for a backward pass: if memory runs out, and before a cast."""
        self.graph_bytes: Callable[[], int] = lambda: 0
        """Called for the memory that such graphs take. Cached keys and values get what they leave."""
        self._cache = PrefixCache()
        self._lm_head = LMHead(policy)
        self._oom_count = 0
        """How often memory has run out. `retry_on_oom` says what follows from it."""

    @property
    def graph_epoch(self) -> object:
        """A value that changes whenever kept graphs become unusable without a call of `free_memory`."""
        return None

    @property
    def spare_activation_bytes(self) -> float:
        """How much memory the activations that wait for a backward pass may take together."""
        spare = self.policy.plan.activation_bytes
        if self._oom_count:
            return 0
        return math.inf if spare is None else spare

    @property
    def cached_bytes(self) -> int:
        """How much of `spare_activation_bytes` the keys and values of `forward_cached` take at present."""
        return self._cache.size

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Return `work()`, retrying it whenever memory runs out.

        The first retry turns on gradient checkpointing, and each further one halves the packs. Later calls
        keep those settings. Before any of that, cached keys and values are freed, which changes no gradient.
        """
        oom_count_before = self._oom_count
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    # Pack sizes set the order of floating-point sums, so failed work must not change them.
                    self._oom_count = oom_count_before
                    raise
            if self._cache.size:
                self._cache.back_off()
                log.warning("out of memory; retrying without cached keys and values")
                continue
            if max(self.default_budget, NO_GRAD_PACK_TOKENS) >> self._halvings <= 1:
                raise NodeError(
                    f"Even one rollout at a time takes more memory than {self.policy.device} has. Lower "
                    "sampling.max_tokens, or train a smaller model."
                )
            self._oom_count += 1
            self.free_memory()
            remedy = "smaller packs" if self._halvings else "gradient checkpointing"
            log.warning("out of memory; retrying with %s", remedy)

    def forward(
        self, sequences: Sequence[TokenSequence], budget: int | None = None, *, recompute: bool = False
    ) -> Iterator[PackedPass]:
        """Run sequences through the model, in order, and yield them in packs of about `budget` tokens.

        A pack with a long sequence may exceed the budget, so that others can still share its prompt.
        Gradient checkpointing is used with `recompute`, for a pack that is far over budget, and for one
        whose activations would not fit.
        """
        for tree, should_recompute in self._plan(sequences, budget, recompute):
            yield self._run(tree, self._support, should_recompute)

    def forward_cached(self, owner: Hashable, sequences: Sequence[TokenSequence]) -> Iterator[PackedPass]:
        """Do as `forward` does, but run only what no earlier call with `owner` has. Use it without gradients.

        All calls with one `owner` must be under the same weights. The new keys and values are kept as far as
        memory allows, until `drop_cached`.
        """
        if not self._can_cache:
            return self.forward(sequences)
        budget = max(self.default_budget, NO_GRAD_PACK_TOKENS)
        passes = CachedPasses(self.policy, self._lm_head, self._cache, owner, self._cache_room)
        return passes.forward(sequences, budget)

    def drop_cached(self, is_unwanted: Callable[[Any], bool]) -> None:
        """Free the keys and values that `forward_cached` keeps for some owners. Runs on the model thread."""
        self._cache.drop(is_unwanted)

    def pack(self, members: Sequence[TokenSequence], *, recompute: bool) -> Pack:
        """Run `members` as a single pack, which another packer has planned."""
        return self._run(PrefixTree.of(members), self._support, recompute)

    def group_budget(self, sequences: Sequence[TokenSequence], budget: int) -> int:
        """Return the budget for one group's sequences, when they are run without any others."""
        return budget

    def split(self, sequences: Sequence[TokenSequence], budget: int) -> list[list[PrefixTree]]:
        """List the passes that `forward` would yield, each as the trees that it runs at once."""
        return [[tree] for tree in self._build_trees(sequences, budget)]

    def needs_recompute(self, tokens: int, budget: int) -> bool:
        """Return whether a pack of this size uses gradient checkpointing even if that is not asked for."""
        return self._oom_count > 0 or self.policy.plan.needs_recompute(self.policy.shape, tokens, budget)

    def continued_size(self, budget: int) -> int:
        """Return how many tokens a pack and those that continue it may have together, or 0 if none may."""
        if not self._can_continue:
            return 0
        return (CONTINUED_PACKS * budget) >> self._halvings

    def continue_pack(self, tree: PrefixTree, keys_and_values: KeysAndValues, *, recompute: bool) -> Pack:
        """Run a tree's own nodes, after those of `keys_and_values.earlier`, and record theirs in it."""
        return self._run(tree, _Support.TREES, recompute, keys_and_values)

    def gradient(self) -> Mapping[str, Tensor]:
        """Take each tensor's accumulated gradient, by name, to where any thread may use it."""
        device = shareable_device(self.policy.device)
        sums = {}
        for name, tensor in self.policy.tensors.items():
            if tensor.grad is not None:
                sums[name] = tensor.grad.to(device)
                tensor.grad = None
        release_cached_memory(self.policy.device)
        return sums

    def zero_gradient(self) -> None:
        """Start accumulating a new gradient."""
        self.policy.model.zero_grad()

    @contextmanager
    def engine(self, dtype: torch.dtype = torch.float32) -> Iterator[Engine]:
        """Yield an engine that generates in `dtype` on this packer's devices. Run no pack in the block."""
        self._cache.drop()  # The engine's KV cache takes its room.
        if dtype != self.policy.model.dtype:
            self.free_memory()
        engine = TransformersEngine(self.policy, self.free_memory)
        with self.policy.computing_in(dtype), closing(engine):
            yield engine

    @cached_property
    def can_pack(self) -> bool:
        """Whether the model can run a tree that forks. ALiBi, recurrent and hybrid models cannot."""
        return self._support is _Support.TREES

    @cached_property
    @torch.no_grad()
    def _support(self) -> "_Support":
        """Find what the model can run with our attention, by comparing that with its own plain pass."""
        policy = self.policy
        prompt, *completions = probe_sequences(policy, (3, 4, 5, 4))
        together = PrefixTree.of(TokenSequence.of_turn(prompt, completion) for completion in completions)
        alone = PrefixTree.of(together.members[-1:])
        trials = {_Support.TREES: together} if has_only_attention_layers(policy) else {}
        with torch.autocast(policy.device.type, enabled=False):
            [expected] = self._run(alone, _Support.NONE).sequence_logits()
            for support, tree in (trials | {_Support.SEQUENCES: alone}).items():
                try:
                    *_, logits = self._run(tree, support).sequence_logits()
                    if logits_agree(logits, expected, policy.model.dtype):
                        return support
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    log.info("this model cannot run %s: %s", support.value, describe_error(error))
        return _Support.NONE

    @cached_property
    @torch.no_grad()
    def _can_continue(self) -> bool:
        """Whether a pack that continues another gives the right logits. It does not if a layer runs twice."""
        if not self.can_pack:
            return False
        prompt, reply, observation, next_reply = probe_sequences(self.policy, (3, 4, 2, 4))
        first = PrefixTree.of([TokenSequence.of_turn(prompt, reply)])
        whole = [TokenSequence.of_turn(prompt + reply + observation, next_reply)]
        earlier = KeysAndValues()
        later = KeysAndValues(earlier)
        try:
            self.continue_pack(first, earlier, recompute=False)
            [logits] = self.continue_pack(
                PrefixTree.of(whole, first), later, recompute=False
            ).sequence_logits()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.info("this model cannot continue a pack: %s", describe_error(error))
            return False
        [expected] = self.pack(whole, recompute=False).sequence_logits()
        return logits_agree(logits, expected, self.policy.model.dtype)

    @property
    def _can_cache(self) -> bool:
        """Whether `forward_cached` can use the cache. Once packs have run out of memory, none is spare."""
        return self.policy.model.dtype == torch.float32 and not self._oom_count and self._can_continue

    def _cache_room(self) -> float:
        """Return how much memory cached keys and values may take at present."""
        spare = self.spare_activation_bytes
        return self.policy.plan.cache_bytes if math.isinf(spare) else spare - self.graph_bytes()

    @property
    def _halvings(self) -> int:
        """How often packs have been halved for lack of memory."""
        return max(self._oom_count - 1, 0)

    def _plan(
        self, sequences: Sequence[TokenSequence], budget: int | None, recompute: bool
    ) -> Iterator[tuple[PrefixTree, bool]]:
        """Yield each pack's tree, and whether it is to run with gradient checkpointing."""
        if not budget:
            budget = self.default_budget
            if not torch.is_grad_enabled():
                budget = max(budget, NO_GRAD_PACK_TOKENS)
        for tree in self._build_trees(sequences, budget):
            yield tree, recompute or self.needs_recompute(len(tree.nodes), budget)

    def _build_trees(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[PrefixTree]:
        """Add the sequences to a tree in order, and start a new tree whenever the next would not fit."""
        max_tokens = self.policy.max_sequence_length if self.can_pack else 0
        tree = PrefixTree()
        for sequence in sequences:
            depth = max(tree.depth, len(sequence.inputs))
            prompt_length = sequence.sampled[0]
            limit = min(max(budget, depth + prompt_length) >> self._halvings, max_tokens)
            # A tree of `depth` nodes is a plain sequence, which is allowed whatever the limit.
            if tree.size_with(sequence.inputs) > max(limit, depth):
                yield tree
                tree = PrefixTree()
            tree.add(sequence)
        if tree.members:
            yield tree

    def _run(
        self,
        tree: PrefixTree,
        support: _Support,
        recompute: bool = False,
        keys_and_values: KeysAndValues | None = None,
    ) -> Pack:
        """Run a tree through the model, up to the LM head."""
        policy = self.policy
        if self._cache.size and torch.is_grad_enabled() and policy.plan.activation_bytes is not None:
            graph = policy.plan.graph_bytes(policy.shape, len(tree.nodes), recompute=recompute)
            self._cache.shrink_to(self._cache_room() - graph)
        # A token is predicted at the node of the token before it.
        nodes_by_member = [
            [path[index - 1] - tree.start for index in member.sampled]
            for member, path in zip(tree.members, tree.paths, strict=True)
        ]
        inputs = {"input_ids": torch.tensor([[token for _, token in tree.nodes]], device=policy.device)}
        attention = None
        if support is not _Support.NONE:
            attention = TreeAttention(tree.parents, policy.device, tree.start, keys_and_values)
            if tree.start or len(tree.nodes) > tree.depth:
                inputs["position_ids"] = attention.positions[None]
        attending = (
            partial(attention.installed, policy)
            if attention
            else partial(linear_memory_attention, policy.device)
        )
        should_checkpoint = recompute and torch.is_grad_enabled()

        def run_model(kept_nodes: list[int]) -> Tensor:
            keep = torch.tensor(kept_nodes, device=policy.device)
            with (
                attending(),
                _gradient_checkpointing(policy.model, attending) if should_checkpoint else nullcontext(),
            ):
                hidden_states = self._lm_head.hidden_states(keep, **inputs, use_cache=False)
            if attention:
                attention.require_all_windows(policy)
            return hidden_states

        return Pack.run(tree.members, nodes_by_member, run_model, self._lm_head)


@contextmanager
def _gradient_checkpointing(
    model: nn.Module, attending: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Checkpoint every layer within the block. The backward pass repeats each one within `attending()`.

    transformers' own switch acts only in training mode, which would turn on dropout too.
    """

    def run(forward: Callable[..., T], *args: object, **kwargs: object) -> T:
        with attending():
            return forward(*args, **kwargs)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, run, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
