"""Teacher-forced passes over packed sequences, which compute each shared prefix once.

Sequences are merged into a prefix tree. The tree's nodes go through the model as one row, a *pack*, with
explicit positions and an attention in which each node sees only its ancestors. So a group pays for its prompt
once, and identical completions cost as much as one. How sequences are packed depends on their tokens alone,
which keeps every result the same, bit for bit, whoever generated them and in whatever order they arrived.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from functools import cached_property, partial
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import NodeError, describe_error
from ..policy.compute import shareable_device
from ..policy.memory import is_out_of_memory, release_cached_memory
from ..policy.model import Policy
from .custom_attention import has_only_attention_layers, linear_memory_attention
from .engine import Engine, TransformersEngine
from .head import LMHead
from .pack import Pack, PackedPass, TokenSequence
from .probing import logits_agree, probe_sequences
from .tree_attention import ROOT, TreeAttention

NO_GRAD_PACK_TOKENS = 2048
"""The least default budget of a pack without gradients, which keeps no activations and so can be larger."""

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Support(Enum):
    """What a model can run with `TreeAttention`."""

    TREES = "packed sequences"
    SEQUENCES = "one sequence with our attention"
    NONE = "only its own attention"


class _PrefixTree:
    """A trie of the input tokens of the sequences in one pack."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}
        """(parent, token) → node, in the order of creation, so that parents come first."""
        self.members: list[TokenSequence] = []
        self.paths: list[list[int]] = []
        """For each member, the node of each of its input tokens."""
        self.depth = 0
        """The length of the longest path."""

    @classmethod
    def of(cls, members: Iterable[TokenSequence]) -> Self:
        """Build the tree of these sequences."""
        tree = cls()
        for member in members:
            tree.add(member)
        return tree

    def size_with(self, tokens: Sequence[int]) -> int:
        """Return how many nodes the tree would have if `tokens` were added."""
        node: int | None = ROOT
        for shared, token in enumerate(tokens):
            node = self.nodes.get((node, token))
            if node is None:
                return len(self.nodes) + len(tokens) - shared
        return len(self.nodes)

    def add(self, member: TokenSequence) -> None:
        """Add a sequence, with new nodes only for the tokens after its longest shared prefix."""
        node = ROOT
        path = []
        for token in member.inputs:
            node = self.nodes.setdefault((node, token), len(self.nodes))
            path.append(node)
        self.members.append(member)
        self.paths.append(path)
        self.depth = max(self.depth, len(path))


class Packer:
    """The runner of a policy's teacher-forced passes on one device. Each pack is one micro-batch."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.default_budget = policy.plan.passes.pack_tokens
        self._lm_head = LMHead(policy)
        self._oom_count = 0
        """How often memory has run out. `retry_on_oom` says what follows from it."""

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Return `work()`, retrying it whenever memory runs out.

        The first retry turns on gradient checkpointing, and each further one halves the packs. Later calls
        keep those settings.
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
            if max(self.default_budget, NO_GRAD_PACK_TOKENS) >> self._halvings <= 1:
                raise NodeError(
                    f"Even one rollout at a time takes more memory than {self.policy.device} has. Lower "
                    "sampling.max_tokens, or train a smaller model."
                )
            self._oom_count += 1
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

    def pack(self, members: Sequence[TokenSequence], *, recompute: bool) -> Pack:
        """Run `members` as a single pack, which another packer has planned."""
        return self._run(_PrefixTree.of(members), self._support, recompute)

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
        with self.policy.computing_in(dtype):
            yield TransformersEngine(self.policy)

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
        together = _PrefixTree.of(TokenSequence.of_turn(prompt, completion) for completion in completions)
        alone = _PrefixTree.of(together.members[-1:])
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

    @property
    def _halvings(self) -> int:
        """How often packs have been halved for lack of memory."""
        return max(self._oom_count - 1, 0)

    def _plan(
        self, sequences: Sequence[TokenSequence], budget: int | None, recompute: bool
    ) -> Iterator[tuple[_PrefixTree, bool]]:
        """Yield each pack's tree, and whether it is to run with gradient checkpointing."""
        if not budget:
            budget = self.default_budget
            if not torch.is_grad_enabled():
                budget = max(budget, NO_GRAD_PACK_TOKENS)
        for tree in self._build_trees(sequences, budget):
            is_far_over_budget = len(tree.nodes) > 2 * budget
            has_room = self.policy.plan.keeps_activations(self.policy.shape, len(tree.nodes))
            lacks_memory = self._oom_count > 0 or not has_room
            yield tree, recompute or is_far_over_budget or lacks_memory

    def _build_trees(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[_PrefixTree]:
        """Add the sequences to a tree in order, and start a new tree whenever the next would not fit."""
        max_tokens = self.policy.max_sequence_length if self.can_pack else 0
        tree = _PrefixTree()
        for sequence in sequences:
            depth = max(tree.depth, len(sequence.inputs))
            prompt_length = sequence.sampled[0]
            limit = min(max(budget, depth + prompt_length) >> self._halvings, max_tokens)
            # A tree of `depth` nodes is a plain sequence, which is allowed whatever the limit.
            if tree.size_with(sequence.inputs) > max(limit, depth):
                yield tree
                tree = _PrefixTree()
            tree.add(sequence)
        if tree.members:
            yield tree

    def _run(self, tree: _PrefixTree, support: _Support, recompute: bool = False) -> Pack:
        """Run a tree through the model, up to the LM head."""
        policy = self.policy
        # A token is predicted at the node of the token before it.
        nodes_by_member = [
            [path[index - 1] for index in member.sampled]
            for member, path in zip(tree.members, tree.paths, strict=True)
        ]
        kept_nodes = sorted(set().union(*nodes_by_member))
        keep = torch.tensor(kept_nodes, device=policy.device)
        inputs = {"input_ids": torch.tensor([[token for _, token in tree.nodes]], device=policy.device)}
        attention = None
        if support is not _Support.NONE:
            attention = TreeAttention([parent for parent, _ in tree.nodes], policy.device)
            if len(tree.nodes) > tree.depth:
                inputs["position_ids"] = attention.positions[None]
        attending = (
            partial(attention.installed, policy)
            if attention
            else partial(linear_memory_attention, policy.device)
        )
        should_checkpoint = recompute and torch.is_grad_enabled()
        with (
            attending(),
            _gradient_checkpointing(policy.model, attending) if should_checkpoint else nullcontext(),
        ):
            hidden_states = self._lm_head.hidden_states(keep, **inputs, use_cache=False)
        if attention:
            attention.require_all_windows(policy)
        row_of_node = {node: row for row, node in enumerate(kept_nodes)}
        rows = [[row_of_node[node] for node in nodes] for nodes in nodes_by_member]
        chunk_size = max(policy.plan.passes.chunk_logits // policy.vocab_size, 1)
        return Pack(tree.members, rows, hidden_states, self._lm_head.logits, chunk_size)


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
