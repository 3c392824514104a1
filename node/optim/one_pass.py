"""Verifying a group and training on it with a single forward pass, under the version that sampled it.

    forward ─▶ verdict ─▶ rewards ─▶ advantages ─▶ backward
        └──────────── the graph is kept ────────────┘

A graph is kept only where memory allows, and is otherwise computed again. That never changes the gradient's
bits: a group's packs follow from its tokens and rewards alone, and groups are added in slot order.

An episode's turn must be verified before its tools read it. So turn n of all of a group's episodes is a pack
that continues the one before, and one backward pass goes through them all. Those graphs are kept only while
the episodes advance in step. Episodes that are too long, or have several sequences, are packed whole instead.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..inference.engine import ProgressCallback
from ..inference.pack import LogitsHook, PackedPass, PackOutput, TokenSequence
from ..inference.packing import Packer
from ..inference.prefix_tree import PrefixTree
from ..inference.tree_attention import KeysAndValues
from ..policy.precision import bfloat16_backward
from ..policy.timers import Stopwatch, TimerName, Timers
from ..records import BYTES_PER_ID, Answer, Group, Rollout, Slot, split_turns, unpack_ids
from .examples import Example, examples_of, normalizer_of
from .gradient import Gradient, MicroBatchConfig, OpenReference, backward, compute_reference_logprobs
from .loss_metrics import LossMeter
from .objective import Objective

Sequences = tuple[TokenSequence, ...]

_MIN_TRAINED_SHARE = 2 / 3
"""If less of a group is trained on, a new pass over that part is cheaper than a backward one over all."""
MAX_CONTINUED_TURNS = 8
"""Each turn copies the keys of those before it, so with many more turns a second pass is just as quick."""

T = TypeVar("T")


@dataclass(eq=False)
class _Graph:
    """A forward pass that can still get its backward pass."""

    members: Sequences
    output: PackOutput
    size: int
    """In bytes."""
    epoch: object
    """The packer's `graph_epoch` just after the pass."""
    seconds: float
    timers: Timers
    timer: TimerName = "verifying"
    """What its time counts as, which is known only once it is used or dropped."""
    keys_and_values: KeysAndValues | None = None
    tree: PrefixTree | None = None
    """This and `keys_and_values` are what an episode's next turn continues."""

    def __del__(self) -> None:
        self.timers.add(self.timer, self.seconds)


class OnePassGradient:
    """A step's gradient, to which groups are added one at a time, and the graphs of those that are to come.

    Its methods run on the model thread, except for `has_room` and `is_trained_on`. No other backward pass
    may run on the policy between the first `add` and `take`.
    """

    def __init__(
        self,
        packer: Packer,
        checkout: Callable[[int], object],
        objective: Objective,
        reference: OpenReference | None = None,
        config: MicroBatchConfig = MicroBatchConfig(),  # noqa: B008
        between_packs: Callable[[], None] = lambda: None,
    ) -> None:
        """`checkout` moves the packer's policy to a version. `between_packs` may call `forward`."""
        self._between_packs = between_packs
        self._packer = packer
        self._checkout = checkout
        self._objective = objective
        self._reference = reference
        self._config = config
        self._policy = packer.policy
        self._budget = config.max_tokens or packer.policy.plan.passes.group_pack_tokens
        self._graphs: dict[Slot, list[_Graph]] = {}
        self._groups: list[Group] = []
        self._summed = 0
        """How many of `_groups` are in the policy's gradient."""
        self._meter = LossMeter(objective)
        """The metrics of those groups."""
        packer.free_memory = self._graphs.clear
        packer.graph_bytes = partial(_total_size, self._graphs)

    # The forward pass

    def has_room(self, tokens: int, reserve: float = 0.0) -> bool:
        """Return whether a group of so many tokens could keep all its graphs, as in `forward`."""
        size = self._graph_bytes(tokens, self._recomputes(min(tokens, self._budget)))
        return size <= self._room(reserve) or not (reserve or self._graphs)

    def forward(
        self,
        slot: Slot,
        sequences: Sequences,
        temperature: float,
        logits_hook: LogitsHook,
        turn: int | None = None,
        reserve: float = 0.0,
    ) -> None:
        """Run an answer's sequences past `logits_hook`, and keep their graphs for `add`.

        It may leave out sequences whose graphs it has no room for, so the caller must run those itself.
        For episodes that are in step, `turn` counts the turns before. `reserve` is the share of the memory
        for graphs that is left to more urgent groups.
        """
        self._checkout(slot.version)

        def attempt() -> None:
            graphs = self._take_graphs(slot)[: turn or 0]
            if turn is None:
                graphs = self._forward_packs(sequences, temperature, logits_hook, reserve)
            elif turn == len(graphs):
                graphs = self._forward_turn(sequences, graphs, temperature, logits_hook, reserve)
            if graphs:
                self._graphs[slot] = graphs

        with self._policy.timers.measure("verifying"):
            self._packer.retry_on_oom(attempt)

    def drop(self, is_unwanted: Callable[[Slot], bool]) -> None:
        """Free the graphs of the slots that will not be added."""
        for slot in list(filter(is_unwanted, self._graphs)):
            del self._graphs[slot]

    def drop_from_turn(self, slot: Slot, turn: int) -> None:
        """Free the graphs of a slot's rejected answer, and keep those of the `turn` turns before it."""
        if graphs := self._take_graphs(slot)[:turn]:
            self._graphs[slot] = graphs

    # The backward pass

    def is_trained_on(self, group: Group) -> bool:
        """Return whether a scored group needs a backward pass."""
        return bool(examples_of(group, self._objective))

    def add(self, group: Group, progress: ProgressCallback = lambda done, total: None) -> None:
        """Add a scored group's gradient. `progress` is called between passes, and may raise to cancel."""
        self._groups.append(group)
        self._after_summing(lambda: None, progress)

    def take(self) -> Gradient:
        """Return the gradient of the groups that were added, and start on the next."""
        count = sum(normalizer_of(group, self._objective) for group in self._groups)

        def read() -> Gradient:
            metrics = self._meter.read(self._groups)
            return Gradient(self._packer.gradient(), count, metrics=metrics)

        gradient = self._after_summing(read, lambda done, total: None)
        self.restart()
        return gradient

    def restart(self) -> None:
        """Forget the groups that were added."""
        self._groups = []
        self._clear_sums()

    def _clear_sums(self) -> None:
        self._summed = 0
        self._meter = LossMeter(self._objective)
        self._packer.zero_gradient()

    def _after_summing(self, result: Callable[[], T], progress: ProgressCallback) -> T:
        """Bring the policy's gradient up to date with `_groups`, and return `result()`."""

        def attempt() -> T:
            try:
                for group in self._groups[self._summed :]:
                    self._backward(group, progress)
                    self._summed += 1
                return result()
            except BaseException:  # Part of a pass may be in the sum, so a retry starts from the first group.
                self._clear_sums()
                raise

        with self._policy.timers.measure("learning"):
            return self._packer.retry_on_oom(attempt)

    def _backward(self, group: Group, progress: ProgressCallback) -> None:
        listed = examples_of(group, self._objective)
        has_one_each = all(example.share == 1 for example in listed)
        examples = (
            {example.sample: example for example in listed} if has_one_each else dict(enumerate(listed))
        )
        if not examples:
            self._graphs.pop(group.slot, None)
            return
        self._checkout(group.slot.version)
        logprobs = compute_reference_logprobs(
            listed, self._objective, self._reference, self._config, progress
        )
        references = dict(zip(examples, logprobs, strict=True))

        def backward_from(parts: Mapping[int, PackOutput]) -> None:
            """`parts` has, for some of the examples, the spans that make up their trained tokens."""
            output = PackOutput(
                [torch.cat(list(part.logprobs)) for part in parts.values()],
                [torch.cat(list(part.entropies)) for part in parts.values() if part.entropies] or None,
            )
            trained = [examples[sample] for sample in parts]
            own_references = [references[sample] for sample in parts]
            with bfloat16_backward(self._config.bfloat16_backward):
                backward(output, trained, own_references, self._objective, self._meter)
            progress(0, 1)
            self._between_packs()

        if group.has_episodes and (graphs := self._graphs_of_turns(group)):
            for graph in graphs:
                graph.timer = "learning"
            backward_from({sample: _join_turns(group, sample, graphs) for sample in examples})
        else:
            self._backward_packs(group, examples, backward_from)

    def _backward_packs(
        self,
        group: Group,
        examples: Mapping[int, Example],
        backward_from: Callable[[Mapping[int, PackOutput]], None],
    ) -> None:
        """Run the backward pass of each pack. The last goes first, since it is the likeliest to be kept."""
        sequences = {sample: example.sequence for sample, example in examples.items()}
        if not group.has_episodes:
            as_verified = dict(enumerate(map(TokenSequence.of_rollout, group.rollouts)))
            if _size(sequences) >= _MIN_TRAINED_SHARE * _size(as_verified):
                sequences = as_verified
        budget, passes = self._split(tuple(sequences.values()))
        kept = self._take_graphs(group.slot)
        samples = iter(sequences)
        samples_by_pass = [list(itertools.islice(samples, len(_members(trees)))) for trees in passes]
        for trees, own_samples in zip(reversed(passes), reversed(samples_by_pass), strict=True):
            graph = kept.pop() if kept else None
            if graph is not None and graph.members != _members(trees):
                graph = None
                kept.clear()
            if not any(sample in examples for sample in own_samples):
                continue
            if graph is None:
                is_crowded = bool(self._graphs) and self._pass_bytes(trees) > self._room(0.0)
                graph = self._run(trees, budget, group.temperature, recompute=is_crowded)
            graph.timer = "learning"
            backward_from(
                {
                    sample: _spans([(graph.output, member, len(examples[sample].sequence.sampled))])
                    for member, sample in enumerate(own_samples)
                    if sample in examples
                }
            )

    # Passes

    def _forward_packs(
        self, sequences: Sequences, temperature: float, logits_hook: LogitsHook, reserve: float
    ) -> list[_Graph]:
        """Keep the graphs of as many of the last packs as fit. The plan has room for one, if it is alone."""
        budget, passes = self._split(sequences)
        room = self._room(reserve)
        sizes = itertools.accumulate(map(self._pass_bytes, reversed(passes)))
        count = max(sum(size <= room for size in sizes), 0 if reserve or self._graphs else 1)
        if not count:
            return []
        with torch.no_grad():  # These go first, since a later pass would end the graph that ranks keep.
            for pack in self._packer.forward(_members(list(itertools.chain(*passes[:-count])))):
                pack.compute_logprobs(temperature, logits_hook=logits_hook)
        return [self._run(trees, budget, temperature, logits_hook) for trees in passes[-count:]]

    def _run(
        self,
        trees: Sequence[PrefixTree],
        budget: int,
        temperature: float,
        logits_hook: LogitsHook | None = None,
        *,
        recompute: bool = False,
    ) -> _Graph:
        """Run one pass of a single turn's packs."""
        members = _members(trees)

        def run_model() -> PackedPass:
            [pack] = self._packer.forward(members, budget, recompute=recompute or self._config.recompute)
            return pack

        return self._record(run_model, self._pass_bytes(trees), temperature, logits_hook)

    def _forward_turn(
        self,
        sequences: Sequences,
        earlier: list[_Graph],
        temperature: float,
        logits_hook: LogitsHook,
        reserve: float,
    ) -> list[_Graph]:
        """Return the graphs of the `earlier` turns and, if there is room to keep it, that of one more.

        Once the episodes have outgrown packs that continue each other, no graph is of any use.
        """
        last = earlier[-1] if earlier else None
        tree = PrefixTree.of(sequences, last.tree if last else None)
        if not self._may_continue(tree, len(earlier)):
            return []
        held = sum(graph.size for graph in earlier)
        if held + self._turn_bytes(tree, True) > self._room(reserve) and (reserve or self._graphs):
            return earlier
        # Half of the room is left to checkpointed graphs and cached keys, which serve ten times the tokens.
        is_crowded = held + self._turn_bytes(tree, False) > self._room((1 + reserve) / 2)
        recompute = is_crowded or self._recomputes(len(tree.nodes))
        return [*earlier, self._run_turn(tree, last, temperature, logits_hook, recompute)]

    def _graphs_of_turns(self, group: Group) -> list[_Graph]:
        """Return a graph for each turn of a group's episodes, or none if they must be packed whole."""
        kept = self._take_graphs(group.slot)
        if any(segment.after for rollout in group.rollouts for segment in rollout.segments):
            return []
        graphs: list[_Graph] = []
        new_trees: list[PrefixTree] = []
        tree = None
        for turn, sequences in enumerate(_sequences_by_turn(group)):
            if not new_trees and turn < len(kept) and kept[turn].members == sequences:
                graphs.append(kept[turn])
                tree = kept[turn].tree
            else:
                tree = PrefixTree.of(sequences, tree)
                new_trees.append(tree)
            if tree is None or not self._may_continue(tree, turn):
                return []
        del kept
        room = self._room(0.0) - sum(graph.size for graph in graphs)
        is_crowded = (
            sum(self._turn_bytes(tree, self._recomputes(len(tree.nodes))) for tree in new_trees) > room
        )
        for tree in new_trees:
            recompute = is_crowded or self._recomputes(len(tree.nodes))
            graphs.append(
                self._run_turn(tree, graphs[-1] if graphs else None, group.temperature, None, recompute)
            )
        return graphs

    def _run_turn(
        self,
        tree: PrefixTree,
        earlier: _Graph | None,
        temperature: float,
        logits_hook: LogitsHook | None,
        recompute: bool,
    ) -> _Graph:
        """Run one turn of a group's episodes, which continues the `earlier` turns."""
        keys_and_values = KeysAndValues(earlier.keys_and_values if earlier else None)
        run_model = partial(self._packer.continue_pack, tree, keys_and_values, recompute=recompute)
        graph = self._record(run_model, self._turn_bytes(tree, recompute), temperature, logits_hook)
        graph.keys_and_values = keys_and_values
        graph.tree = tree
        return graph

    def _record(
        self,
        run_model: Callable[[], PackedPass],
        size: int,
        temperature: float,
        logits_hook: LogitsHook | None,
    ) -> _Graph:
        """Run the model and its head, and return their graph, which takes `size` bytes."""
        timers = self._policy.timers
        stopwatch = Stopwatch()
        with timers.running(stopwatch), bfloat16_backward(self._config.bfloat16_backward):
            pack = run_model()
            entropy = self._objective.needs_entropy
            output = pack.compute_logprobs(temperature, entropy=entropy, logits_hook=logits_hook)
        return _Graph(tuple(pack.members), output, size, self._packer.graph_epoch, stopwatch.seconds, timers)

    def _split(self, sequences: Sequences) -> tuple[int, list[list[PrefixTree]]]:
        """Return a group's budget for each pack, and the trees of each of its passes."""
        budget = self._packer.group_budget(sequences, self._budget)
        return budget, self._packer.split(sequences, budget)

    def _may_continue(self, tree: PrefixTree, turn: int) -> bool:
        """Return whether the trees up to a turn's are few and small enough to continue each other."""
        size = tree.start + len(tree.nodes)
        return turn < MAX_CONTINUED_TURNS and size <= self._packer.continued_size(self._budget)

    # Memory

    def _take_graphs(self, slot: Slot) -> list[_Graph]:
        """Remove and return a slot's graphs, after freeing all that can no longer be used."""
        epoch = self._packer.graph_epoch
        self.drop(lambda other: any(graph.epoch != epoch for graph in self._graphs[other]))
        return self._graphs.pop(slot, [])

    def _room(self, reserve: float) -> float:
        held = _total_size(self._graphs) + self._packer.cached_bytes
        return (1 - reserve) * self._packer.spare_activation_bytes - held

    def _recomputes(self, tokens: int) -> bool:
        return self._config.recompute or self._packer.needs_recompute(tokens, self._budget)

    def _graph_bytes(self, tokens: int, recompute: bool) -> int:
        return self._policy.plan.graph_bytes(self._policy.shape, tokens, recompute=recompute)

    def _pass_bytes(self, trees: Sequence[PrefixTree]) -> int:
        return max(self._graph_bytes(len(tree.nodes), self._recomputes(len(tree.nodes))) for tree in trees)

    def _turn_bytes(self, tree: PrefixTree, recompute: bool) -> int:
        """Without checkpointing, a turn also keeps a copy of the earlier turns' keys and values."""
        with_keys = len(tree.nodes) if recompute else tree.start
        keys_and_values = torch.float32.itemsize * with_keys * self._policy.shape.cache_per_token
        return self._graph_bytes(len(tree.nodes), recompute) + keys_and_values


def _total_size(graphs_by_slot: Mapping[Slot, list[_Graph]]) -> int:
    return sum(graph.size for graphs in list(graphs_by_slot.values()) for graph in graphs)


def _members(trees: Sequence[PrefixTree]) -> Sequences:
    return tuple(member for tree in trees for member in tree.members)


def _size(sequences: Mapping[int, TokenSequence]) -> int:
    return len(PrefixTree.of(sequences.values()).nodes)


def _sequences_by_turn(group: Group) -> Iterator[Sequences]:
    """Yield each turn of the episodes that got so far, as it was verified, before a stop string cut it."""
    completions = [Answer.decode(turn.answer.body).completions for turn in group.turns]

    def sequences_of(rollout: Rollout, origins: list[tuple[int, int]]) -> Iterator[TokenSequence]:
        for (prompt, _), (turn, row) in zip(split_turns(rollout), origins, strict=True):
            yield TokenSequence.of_turn(unpack_ids(prompt), unpack_ids(completions[turn][row].tokens))

    for sequences in itertools.zip_longest(*map(sequences_of, group.rollouts, group.origins())):
        yield tuple(filter(None, sequences))


def _join_turns(group: Group, sample: int, graphs: Sequence[_Graph]) -> PackOutput:
    """Collect an episode's replies. A turn has a row for each episode that got that far, in their order."""
    turns_before = [len(rollout.segments) // 2 for rollout in group.rollouts[:sample]]
    return _spans(
        [
            (
                graphs[turn].output,
                sum(count > turn for count in turns_before),
                len(reply.tokens) // BYTES_PER_ID,
            )
            for turn, reply in enumerate(group.rollouts[sample].segments[1::2])
        ]
    )


def _spans(spans: Sequence[tuple[PackOutput, int, int]]) -> PackOutput:
    """Cut out, for each (output, member, length), the values of that member's first `length` tokens."""
    logprobs: list[Tensor] = [output.logprobs[member][:length] for output, member, length in spans]
    entropies = [output.entropies[member][:length] for output, member, length in spans if output.entropies]
    return PackOutput(logprobs, entropies or None)
