"""Rank 0's side of passes over a sharded policy. It plans packs as one device does, and gives each rank one.

The ranks send back log-probabilities. Rank 0 alone computes the loss from them, and sends each rank the
loss's gradient with respect to its own, from which the backward pass goes on. That is a few bytes a token,
and it means that no other rank needs the recipe or a custom loss.
"""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import Float16Overflow
from ..inference.engine import Engine, FinishedJob, ProgressCallback, pop_job
from ..inference.pack import LogitsHook, PackedPass, PackOutput, TokenSequence
from ..inference.packing import Packer
from ..inference.prefix_tree import PrefixTree
from ..policy.memory_plan import CPU_MAX_ROWS, GPU_MAX_ROWS
from ..policy.precision import is_backward_in_bfloat16
from ..records import Job
from ..rollouts.verification import ProofChecker
from . import requests
from .coordinator import RankCoordinator
from .policy import ShardedPolicy

_FILLER = TokenSequence.of_turn([0], [0])
"""What a rank runs when it has no pack, since each pass needs all ranks' shards. Its gradient is zero."""

_gradient_ids = itertools.count()


class ShardedGradientSums(Mapping[str, Tensor]):
    """A gradient that the ranks hold in shards, for as long as this lives. Looking up a tensor gathers it."""

    def __init__(self, policy: ShardedPolicy) -> None:
        self.id = next(_gradient_ids)
        self.names: tuple[str, ...] = ()
        self.norm = 0.0
        self._policy = policy
        weakref.finalize(self, policy.coordinator.released_gradients.append, self.id)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        shape = self._policy.tensors[name].shape
        return self._policy.coordinator.read(self.id, name, 0, shape.numel()).view(shape)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class ShardedPacker(Packer):
    """A packer whose passes run on the ranks: over the policy, or with `use_reference` over version 0."""

    def __init__(self, policy: ShardedPolicy, *, use_reference: bool = False) -> None:
        super().__init__(policy)
        self._sharded_policy = policy
        self._coordinator = policy.coordinator
        self._use_reference = use_reference

    @property
    def graph_epoch(self) -> object:
        """A rank keeps the graph of its last pass, and only until the next request."""
        return self._coordinator.request_count

    @property
    def spare_activation_bytes(self) -> float:
        return 0

    def group_budget(self, sequences: Sequence[TokenSequence], budget: int) -> int:
        """Lower the budget so far that even a small group gives each rank a pack."""
        tree = PrefixTree.of(sequences)
        return min(budget, tree.depth + (len(tree.nodes) - tree.depth) // self._coordinator.size + 1)

    def split(self, sequences: Sequence[TokenSequence], budget: int) -> list[list[PrefixTree]]:
        trees = list(self._build_trees(sequences, budget))
        ranks = self._coordinator.size
        return [trees[start : start + ranks] for start in range(0, len(trees), ranks)]

    def continued_size(self, budget: int) -> int:
        return 0

    @property
    def _can_cache(self) -> bool:
        return False

    @cached_property
    def can_pack(self) -> bool:
        replies = self._coordinator.ask(requests.TryPacking(), requests.PackingSupport)
        return all(reply.is_supported for reply in replies)

    def forward(
        self, sequences: Sequence[TokenSequence], budget: int | None = None, *, recompute: bool = False
    ) -> Iterator[PackedPass]:
        planned = self._plan(sequences, budget, recompute)
        packs = ((tree.members, is_recomputed) for tree, is_recomputed in planned)
        while parallel := list(itertools.islice(packs, self._coordinator.size)):
            yield _ParallelPacks(self._coordinator, parallel, self._use_reference)

    def gradient(self) -> ShardedGradientSums:
        sums = ShardedGradientSums(self._sharded_policy)
        shards = self._coordinator.ask(requests.StoreGradient(gradient_id=sums.id), requests.StoredGradient)
        sums.names = shards[0].names
        sums.norm = math.hypot(*(shard.norm.tensor.item() for shard in shards))
        return sums

    def zero_gradient(self) -> None:
        self._coordinator.tell(requests.ZeroGradient())

    @contextmanager
    def engine(self, dtype: torch.dtype = torch.float32) -> Iterator[Engine]:
        yield _ShardedEngine(self._coordinator, dtype)


@dataclass(frozen=True)
class _ParallelPacks(PackedPass):
    """Up to one pack for each rank, which act as a single pack. They run when they are read."""

    coordinator: RankCoordinator
    packs: list[tuple[list[TokenSequence], bool]]
    """From rank 0 on: a pack's sequences, and whether its backward pass recomputes the layers."""
    use_reference: bool

    @property
    def members(self) -> list[TokenSequence]:
        """The sequences of all the packs, in order."""
        return [member for members, _ in self.packs for member in members]

    def compute_logprobs(
        self, temperature: float, *, entropy: bool = False, logits_hook: LogitsHook | None = None
    ) -> PackOutput:
        """Run the packs, and return each member's log-probabilities, and its entropies if asked."""
        assert logits_hook is None or isinstance(logits_hook, ProofChecker), (
            "only proofs can be sent to where logits are"
        )
        outputs = self._forward(temperature, entropy, logits_hook or ProofChecker(()))
        logprobs: list[Tensor] = []
        entropies: list[Tensor] = []
        for (members, _), values in zip(self.packs, self._attach_backward(outputs), strict=False):
            lengths = [len(member.sampled) for member in members]
            sizes = lengths + lengths if entropy else lengths
            parts = [part.clone() for part in values.split(sizes)]  # A custom loss may change them in place.
            logprobs += parts[: len(members)]
            entropies += parts[len(members) :]
        return PackOutput(logprobs, entropies if entropy else None)

    def _forward(
        self, temperature: float, entropy: bool, checker: ProofChecker
    ) -> list[requests.ForwardOutput]:
        """Run a pack on every rank, which also checks that pack's proofs, and give `checker` the results."""
        idle_ranks = self.coordinator.size - len(self.packs)
        packs = self.packs + [([_FILLER], False)] * idle_ranks
        checks_by_rank = [checker.pending_checks(members) for members, _ in self.packs]
        checks_by_rank += [[] for _ in range(idle_ranks)]
        forwards = [
            requests.Forward(
                members=tuple(map(requests.PackMember.of, members)),
                proofs=tuple(map(requests.ProofToCheck.of, checks)),
                temperature=temperature,
                entropy=entropy,
                use_reference=self.use_reference,
                needs_gradient=torch.is_grad_enabled(),
                recompute=is_recomputed,
                autocast=torch.is_autocast_enabled(self.coordinator.group.device.type),
                bfloat16_backward=is_backward_in_bfloat16(),
            )
            for (members, is_recomputed), checks in zip(packs, checks_by_rank, strict=True)
        ]
        outputs = self.coordinator.ask(forwards, requests.ForwardOutput)
        for checks, output in zip(checks_by_rank, outputs, strict=True):
            for check, result in zip(checks, output.proof_results, strict=True):
                check.evidence = result.evidence
                check.logprobs = result.logprobs
        return outputs

    def _attach_backward(self, outputs: Sequence[requests.ForwardOutput]) -> Sequence[Tensor]:
        """Return each rank's values, such that a backward pass which reaches them goes on in the ranks."""
        values = [output.values.tensor for output in outputs]
        sizes = list(map(len, values))
        joined = torch.cat(values).requires_grad_(torch.is_grad_enabled())

        def backward_on_ranks(gradient: Tensor) -> None:
            parts = map(requests.FlatTensor.of, gradient.split(sizes))
            self.coordinator.tell([requests.Backward(gradient=part) for part in parts])

        if joined.requires_grad:
            joined.register_hook(backward_on_ranks)
        return joined.split(sizes)


class _ShardedEngine(Engine):
    """An engine that deals the waiting jobs out among the ranks. It reports the progress of rank 0's."""

    def __init__(self, coordinator: RankCoordinator, dtype: torch.dtype) -> None:
        self.max_rows = coordinator.size * (
            CPU_MAX_ROWS if coordinator.group.device.type == "cpu" else GPU_MAX_ROWS
        )
        self._coordinator = coordinator
        self._precision: requests.Precision = requests.precision_of(dtype)

    def stream(self, waiting: deque[Job], progress: ProgressCallback) -> Iterator[FinishedJob]:
        coordinator = self._coordinator
        while jobs := tuple(iter(lambda: pop_job(waiting), None)):
            jobs_by_rank = [jobs[rank :: coordinator.size] for rank in range(coordinator.size)]
            coordinator.rank_state.progress = progress
            asked = [requests.Generate(jobs=own, precision=self._precision) for own in jobs_by_rank]
            for own, reply in zip(jobs_by_rank, coordinator.ask(asked, requests.Generated), strict=True):
                if reply.answers is None:
                    raise Float16Overflow
                yield from zip(own, reply.answers, strict=True)
