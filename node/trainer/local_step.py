"""One trainer's share of a step: its groups are verified, scored and learned from as they arrive.

`LocalStep.run` is the place to start reading. Verifying and learning take turns on the model thread, and the
rewards run beside them. Groups are learned from in slot order, so the gradient's bits never depend on timing.
The turns of episodes are verified by `TurnVerifier`, so their groups come here whole.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..lifecycle import supervise
from ..optim.gradient import Gradient
from ..optim.one_pass import OnePassGradient
from ..optim.updater import Updater
from ..peer.node import Node
from ..policy.compute import Compute, TaskThread
from ..records import BYTES_PER_ID, Batch, Group, Slot
from ..report.activity import Phase
from ..rollouts.curriculum import scales_advantages, with_advantage_scale
from ..rollouts.leases import PendingAnswer
from ..rollouts.plan import resample_slot
from ..tasks.scores import RewardDiagnostics, ScoredGroup
from ..training.context import TrainingContext
from ..training.reward_retries import rescore
from .collector import RolloutCollector

_RECHECK_SECONDS = 0.25
_URGENT_SHARE = 0.5
"""The share of the memory for graphs that a group leaves for an earlier one which is not verified yet."""
_QUICK_REWARD_SHARE = 0.05
"""Scores that take less than this share of a forward pass are waited for, which spares a group's memory."""
_PASSES_TO_WAIT = {Phase.SCORING: 1, Phase.COLLECTING: 4}
"""With no room for another graph, how long to idle before verifying without keeping one, in forward passes.

Verifying early lets a slow reward work on many groups at once. While a group is merely late, it only finds
junk sooner.
"""


@dataclass(frozen=True)
class LocalGradient:
    """This trainer's share of a step, before the all-reduce."""

    groups: list[Group]
    """In slot order."""
    diagnostics: RewardDiagnostics
    gradient: Gradient | None
    """None if it is not finite."""
    busy_seconds: float
    """How long it took, less the time in which there was nothing to do."""


@dataclass(frozen=True)
class StepResources:
    """What every `LocalStep` of a trainer works with."""

    node: Node
    collector: RolloutCollector
    updater: Updater
    model_thread: Compute
    reward_thread: TaskThread
    clock: Callable[[], float]


@dataclass(frozen=True, eq=False)
class _Scored:
    """A slot's group, with its rewards."""

    verified: Group
    """As the lease table holds it. It is gone from there if its worker has been expelled."""
    group: Group
    diagnostics: RewardDiagnostics
    extra_slot: Slot | None
    """The slot that replaces it, if it has zero variance."""


class _Cancelled(Exception):
    """Cuts a backward pass on the model thread short."""


class LocalStep:
    """The work on this trainer's slots of one step. It may begin before the step before it is committed."""

    def __init__(
        self,
        resources: StepResources,
        context: TrainingContext,
        step: int,
        slots: list[Slot],
        one_pass: OnePassGradient | None,
    ) -> None:
        """`one_pass` is that of the last step, if any, which may hold graphs of this step's episodes."""
        self.step = step
        self.planned_slots = slots
        self.one_pass = one_pass
        self.is_awaited = False
        """Whether a round waits for it. Until then it shows nothing, and its waiting costs nothing."""
        self._run = resources.node.run
        self._state = self._run.state
        self._activity = resources.node.activity
        self._collector = resources.collector
        self._table = resources.collector.lease_table
        self._changed = resources.collector.lease_server.worker_called
        self._updater = resources.updater
        self._model_thread = resources.model_thread
        self._reward_thread = resources.reward_thread
        self._clock = resources.clock
        self._context = context
        self._timers = context.policy.timers
        self._slots = slots
        """With those that replace zero-variance groups, by ascending index."""
        self._scored: dict[int, _Scored] = {}
        self._failed: dict[int, tuple[Group, ScoredGroup]] = {}
        """The verified groups whose scores an outage of a reward has left open."""
        self._learned: list[tuple[_Scored, Group]] = []
        """The first slots' groups, each as it went into the gradient."""
        self._is_retrying_rewards = False
        self._is_cancelled = False
        self._forward_seconds = 0.0
        """How long the last answer took to verify."""
        self._verified_at = 0.0
        self._scoring_seconds = 0.0
        """How long the rewards took over the last groups."""
        self._idle_seconds = 0.0
        """How long we have waited since a group was last learned from."""
        self._busy_seconds = 0.0
        self._timers.add("waiting_for_workers", 0.0)  # A step that never waits says so.
        self._collector.open(step, slots)

    @property
    def is_intact(self) -> bool:
        """Whether the lease table still holds every group that has been learned from."""
        verified = self._table.verified_groups(self.step)
        return all(verified.get(group.slot.index) is scored.verified for scored, group in self._learned)

    async def run(self) -> LocalGradient:
        """Return our groups and their gradient."""
        try:
            await self._model_thread(self._prepare)
            await supervise(self._verify_and_learn(), self._score())
            self._table.finish_step(self.step)
            groups = [group for _, group in self._learned]
            gradient = await self._finish_gradient(groups)
        finally:
            self._is_cancelled = True
        diagnostics = sum((scored.diagnostics for scored, _ in self._learned), RewardDiagnostics())
        return LocalGradient(groups, diagnostics, gradient, self._busy_seconds)

    async def _verify_and_learn(self) -> None:
        while True:
            await self._update_slots()
            if len(self._learned) == len(self._slots):
                return
            next_slot = self._slots[len(self._learned)]
            scored = self._scored.get(next_slot.index)
            answer = self._next_answer(next_slot)
            if scored is not None and self._may_learn():
                await self._learn(scored)
            elif answer is not None:
                await self._verify(answer, next_slot)
            else:
                await self._wait()

    def _prepare(self) -> None:
        if self.one_pass is not None:
            own = set(self._slots)
            self.one_pass.drop(lambda slot: slot.step <= self.step and slot not in own)
        elif self._state.recipe.trains_in_one_pass:
            self.one_pass = self._updater.new_one_pass_gradient(self.step)
        if self._slots:
            self._updater.versions.checkout(self._slots[0].version)

    async def _update_slots(self) -> None:
        """Forget the groups of expelled workers, and open the slots that replace zero-variance groups."""
        verified = self._table.verified_groups(self.step)
        slots = list(self.planned_slots)
        scored_by_index = {}
        for slot in slots:
            scored = self._scored.get(slot.index)
            if scored is not None and scored.verified is verified.get(slot.index):
                scored_by_index[slot.index] = scored
                slots += filter(None, [scored.extra_slot])
        self._scored = scored_by_index
        self._failed = {index: pair for index, pair in self._failed.items() if pair[0] is verified.get(index)}
        if slots != self._slots:
            self._slots = slots
            self._collector.open(self.step, slots)
        if any(scored_by_index.get(group.slot.index) is not scored for scored, group in self._learned):
            self._learned = []
            if self.one_pass is not None:
                await self._model_thread(self.one_pass.restart)

    # Verifying

    def _next_answer(self, next_slot: Slot) -> PendingAnswer | None:
        """Choose the answer to verify now, if any. One waits if its forward pass could be kept later on."""
        one_pass = self.one_pass

        def is_due(answer: PendingAnswer) -> bool:
            return one_pass is None or _slot_of(answer).step == self.step

        answer = self._table.next_answer(self._clock(), self._updater.step or 0, is_due)
        if one_pass is None or answer is None:
            return answer
        if not answer.record.is_trusted or _slot_of(answer) == next_slot:
            return answer
        is_next_verified = self._is_verified(next_slot)
        if is_next_verified and next_slot.index not in self._scored and self._are_scores_near():
            return None
        passes = _PASSES_TO_WAIT[Phase.SCORING if is_next_verified else Phase.COLLECTING]
        has_waited = self._idle_seconds > passes * max(self._forward_seconds, _RECHECK_SECONDS)
        has_room = one_pass.has_room(_token_count(answer), self._reserve_for(answer, next_slot))
        return answer if has_room or has_waited else None

    def _are_scores_near(self) -> bool:
        seconds = max(self._scoring_seconds, self._clock() - self._verified_at)
        return seconds < _QUICK_REWARD_SHARE * self._forward_seconds

    async def _verify(self, answer: PendingAnswer, next_slot: Slot) -> None:
        self._show("collecting and verifying groups", Phase.COLLECTING)
        one_pass = self.one_pass if _slot_of(answer).step == self.step else None
        started = self._clock()
        await self._collector.verify(answer, one_pass, self._reserve_for(answer, next_slot))
        self._verified_at = self._clock()
        self._forward_seconds = self._verified_at - started
        self._busy_seconds += self._forward_seconds
        self._report_supply()

    def _reserve_for(self, answer: PendingAnswer, next_slot: Slot) -> float:
        slot = _slot_of(answer)
        is_urgent = slot == next_slot or self._is_verified(next_slot)
        return 0.0 if slot.step == self.step and is_urgent else _URGENT_SHARE

    def _is_verified(self, slot: Slot) -> bool:
        return slot.index in self._table.verified_groups(self.step)

    # Scoring

    async def _score(self) -> None:
        """Score the groups as they are verified, until cancelled. Those that have piled up go together.

        A reward that seems to be down is tried again only once every group has had its turn, since the
        others show whether it is down or merely fails on some.
        """
        while True:
            await self._changed.until(lambda: self._unscored() or self._only_failed_are_left())
            if groups := self._unscored():
                started = self._clock()
                all_scores = await self._reward_thread(self._run_rewards, groups)
                self._scoring_seconds = self._clock() - started
                for verified, scores in zip(groups, all_scores, strict=True):
                    if scores.scores.outages:
                        self._failed[verified.slot.index] = verified, scores
                    else:
                        self._accept_scores(verified, scores)
            else:
                await self._rescore_failed()
            self._changed.notify()
            self._free_untrained(groups)

    async def _rescore_failed(self) -> None:
        groups, first_scores = zip(*self._failed.values(), strict=True)
        self._is_retrying_rewards = True
        all_scores = await rescore(
            self._context, first_scores, self.step - 1, self._activity, self._reward_thread
        )
        self._is_retrying_rewards = False
        self._failed = {}
        for verified, scores in zip(groups, all_scores, strict=True):
            self._accept_scores(verified, scores)

    def _accept_scores(self, verified: Group, scores: ScoredGroup) -> None:
        group = scores.applied_to(verified)
        extra_slot = resample_slot(self._state, group.slot) if group.is_flat else None
        group = group.model_copy(update={"replaced": extra_slot is not None})
        self._failed.pop(group.slot.index, None)
        self._scored[group.slot.index] = _Scored(verified, group, RewardDiagnostics.of([scores]), extra_slot)

    def _only_failed_are_left(self) -> bool:
        indices = (slot.index for slot in self._slots)
        return bool(self._failed) and all(index in self._scored or index in self._failed for index in indices)

    def _free_untrained(self, verified: list[Group]) -> None:
        """Free the graphs of groups that need no backward pass, which may be long before their turn."""
        if (one_pass := self.one_pass) is not None:
            scored = filter(None, (self._scored.get(group.slot.index) for group in verified))
            untrained = [entry.group.slot for entry in scored if not one_pass.is_trained_on(entry.group)]
            if untrained:
                self._model_thread.submit(one_pass.drop, lambda slot: slot in untrained)

    def _unscored(self) -> list[Group]:
        verified = self._table.verified_groups(self.step)
        tried = {index: scored.verified for index, scored in self._scored.items()}
        tried |= {index: group for index, (group, _) in self._failed.items()}
        return [group for index, group in verified.items() if tried.get(index) is not group]

    def _run_rewards(self, groups: list[Group]) -> list[ScoredGroup]:
        suite = self._context.suite
        work = [(suite.source.for_slot(group.slot), group.rollouts) for group in groups]
        with self._timers.measure("scoring"):
            return suite.score(work, self._context.prompts, self.step - 1)

    # Learning

    def _may_learn(self) -> bool:
        """Return whether a backward pass may run, which it may not while it would need the step before."""
        if self._updater.step == self.step - 1:
            return True
        has_room = self.one_pass is not None and self._context.policy.plan.second_gradient
        return has_room and not scales_advantages(self._state.recipe)

    async def _learn(self, scored: _Scored) -> None:
        group = with_advantage_scale(self._run.state, scored.group)
        if self.one_pass is not None:
            self._show("learning", Phase.LEARNING)
            started = self._clock()
            await self._model_thread(self.one_pass.add, group, self._stop_if_cancelled)
            self._busy_seconds += self._clock() - started
        elif group.has_episodes:
            group = await self._model_thread(self._updater.with_repeatable_logprobs, group)
        self._learned.append((scored, group))
        self._idle_seconds = 0.0

    async def _finish_gradient(self, groups: list[Group]) -> Gradient | None:
        """Return the groups' gradient, or None if it is not finite. Without `one_pass`, this computes it."""
        while not self._may_learn():
            await self._changed.wait(_RECHECK_SECONDS)
        self._show("learning", Phase.LEARNING)

        def progress(done: int, total: int) -> None:
            self._stop_if_cancelled()
            if self.is_awaited:
                self._activity.doing(f"step {self.step}: learning", Phase.LEARNING, unit="%")(done, total)

        def finish() -> Gradient | None:
            if self.one_pass is None:
                gradient = self._updater.compute_gradient(self.step, Batch(groups=tuple(groups)), progress)
            else:
                gradient = self._updater.take_gradient(self.one_pass)
            return gradient if math.isfinite(gradient.norm or 0) else None

        started = self._clock()
        gradient = await self._model_thread(finish)
        self._busy_seconds += self._clock() - started
        return gradient

    def _stop_if_cancelled(self, *_progress: int) -> None:
        if self._is_cancelled:
            raise _Cancelled

    # Waiting

    async def _wait(self) -> None:
        """Wait for an answer or a score, and count the time against what kept us idle."""
        text, phase = self._collector.what_we_wait_for()
        is_scoring = bool(self._unscored()) or self._is_retrying_rewards
        is_for_rewards = is_scoring or self._collector.are_tools_busy
        if is_scoring:
            text, phase = "scoring", Phase.SCORING
        self._show(text, phase)
        was_awaited = self.is_awaited
        is_verifying_turn = self._collector.is_verifying
        started = self._clock()
        await self._changed.wait(_RECHECK_SECONDS)
        seconds = self._clock() - started
        if is_verifying_turn:
            self._busy_seconds += seconds
        elif was_awaited:
            self._timers.add("waiting_for_rewards" if is_for_rewards else "waiting_for_workers", seconds)
            self._idle_seconds += seconds
            self._busy_seconds += seconds if is_for_rewards else 0.0
        self._report_supply()

    def _report_supply(self) -> None:
        if self.is_awaited:
            self._collector.report_worker_supply(self.step, len(self._slots))

    def _show(self, text: str, phase: Phase) -> None:
        if self.is_awaited and not self._is_retrying_rewards:
            is_learning = phase is Phase.LEARNING
            progress = self._activity.doing(
                f"step {self.step}: {text}", phase, unit="%" if is_learning else ""
            )
            progress(
                len(self._learned) if is_learning else self._table.filled_count(self.step), len(self._slots)
            )


def _slot_of(answer: PendingAnswer) -> Slot:
    return answer.record.lease.slot


def _token_count(answer: PendingAnswer) -> int:
    """Count the tokens of a single-turn answer, with its prompt once."""
    prompt = answer.record.lease.job.rows[0].prompt
    packed_bytes = len(prompt) + sum(len(completion.tokens) for completion in answer.completions)
    return packed_bytes // BYTES_PER_ID
