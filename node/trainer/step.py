"""One training step, from rollouts to a commit. `StepRunner.train_step` is the place to start reading."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from ...swarm.allreduce.collective import Collective
from ...swarm.errors import Refused, SwarmError
from ...swarm.identity import short_id
from ...swarm.rpc import Rpc
from ...swarm.timing import Notifier
from ...swarm.wire import MIB, Hash, Message
from ..lifecycle import race
from ..optim.exchange import GradientExchange
from ..optim.gradient import Gradient
from ..optim.loss_metrics import LossMetrics
from ..optim.updater import UncommittedUpdate, Updater
from ..peer.ledger_sync import LedgerChange
from ..peer.node import Node
from ..policy.compute import Compute, TaskThread
from ..records import Batch, Commit, CommitKind, Contribution, Group
from ..report.activity import Phase
from ..rollouts.credit import PendingCredit
from ..run.episode_errors import EpisodeErrorStore
from ..run.state import RunState
from ..tasks.scores import RewardDiagnostics
from ..training.commits import report_reward_failures, train_commit_builder
from ..training.episode_errors import collect_episode_errors
from .amendments import CurrentContext
from .collector import RolloutCollector
from .consensus import Consensus
from .drift_tracker import DriftTracker
from .evaluator import Evaluator
from .local_step import LocalGradient
from .membership import Membership
from .pipeline import StepPipeline
from .rounds import Round, is_for_next_step
from .state_sync import StateSync

_SPEED_SMOOTHING = 0.3


class ContributionRequest(Message):
    """The leader's request for a member's `StepContribution`."""

    round: Hash


class StepContribution(Message):
    """What one member of a round adds to its commit. It is given only once the all-reduce has finished."""

    groups: tuple[Group, ...]
    refusals: tuple[Contribution, ...]
    """Each worker's groups that this member has not accepted since the last commit."""
    remarks: RewardDiagnostics
    """The metrics and failures of the rewards on those groups."""
    is_left_out: bool
    """Whether its gradient was not finite, and so is not in the sum."""
    requests_drift: bool = False
    """Whether its workers' errors call for a measurement of the drift."""
    loss_metrics: LossMetrics | None = None
    """Those of its gradient. None from a trainer that does not measure them."""


CONTRIBUTION = Rpc("part", ContributionRequest, StepContribution, max_reply=1024 * MIB, wait=5.0)


@dataclass(frozen=True)
class _GlobalBatch:
    """All the members' contributions, merged by the leader."""

    batch: Batch
    diagnostics: RewardDiagnostics
    loss_metrics: LossMetrics
    credit: tuple[Contribution, ...]
    """Each worker's counts of accepted and discarded groups, for the ledger."""
    requests_drift: bool


class _RoundAbandoned(Exception):
    """The round can no longer be committed."""


class StepRunner:
    """Runs this trainer's part in each round. A round is one attempt at a step, by some of the trainers."""

    def __init__(
        self,
        node: Node,
        membership: Membership,
        consensus: Consensus,
        collector: RolloutCollector,
        pipeline: StepPipeline,
        state_sync: StateSync,
        evaluator: Evaluator,
        context: CurrentContext,
        updater: Updater,
        compute: Compute,
        optimizer_thread: TaskThread,
        clock: Callable[[], float],
    ) -> None:
        self._node = node
        self._run = node.run
        self._activity = node.activity
        self._membership = membership
        self._consensus = consensus
        self._collector = collector
        self._pipeline = pipeline
        self._state_sync = state_sync
        self._evaluator = evaluator
        self._context = context
        self._updater = updater
        self._optimizer_thread = optimizer_thread
        self._clock = clock
        self._collective = Collective(node.network)
        self._exchange = GradientExchange(self._collective, context.value.policy, optimizer_thread)
        self._drift = DriftTracker(node.activity, compute)
        self._contributions: dict[bytes, tuple[int, StepContribution]] = {}
        """Ours to each round whose step is not committed yet, with that step."""
        self._contributed = Notifier()
        self._until_round_ends = ExitStack()
        self._started_at: dict[int, float] = {}
        """When the current step began: at the last one's commit if we took part in that, or else at our first
        round of it. Its duration counts its failed rounds too.
        """
        self._workers: dict[bytes, set[str]] = {}
        """For our last round: the workers whose groups we know to be in it."""
        node.ledger_sync.subscribe(self._on_ledger_change)

    async def train_step(self, round_: Round) -> None:
        """Turn one step's rollouts into a committed policy version.

        Every member collects groups, computes their gradient and joins the all-reduce. The leader then
        applies the sum and commits. The others apply it once they see that commit: see `StateSync`.
        """
        state = self._run.state
        local = await self._compute_gradient(round_)
        self._until_round_ends.enter_context(self._collector.holding_bans(round_.step))
        self._pipeline.start_next(round_)  # The model thread goes on, while other threads end this step.
        await self._save_extra_columns(round_, local.groups)
        await self._save_episode_errors(round_, local.groups)
        total = await self._all_reduce(round_, state, local)
        del local  # Or each FSDP2 rank would hold our gradient as well as the sum.
        if round_.leader != self._node.id:
            return
        contributions = await self._gather_contributions(round_)
        # We have every member's part, so we finish this round even if one of them dies now.
        with self._membership.pinned(round_):
            merged = self._merge(round_, contributions)
            update = await self._apply(round_, state, merged.batch, total)
            await self._commit(round_, state, merged, update)

    async def take_part(self, round_: Round) -> None:
        """Run `train_step`, and return once the round is over or another member has failed us."""

        async def train_and_wait() -> None:
            with suppress(_RoundAbandoned):
                await self.train_step(round_)
                if round_.leader != self._node.id:
                    text = f"step {round_.step}: waiting for {short_id(round_.leader)} to propose it"
                    self._activity.doing(text, Phase.WAITING_FOR_TRAINERS)
                await asyncio.Event().wait()  # Until `race` cancels it, when the round is over.

        self._started_at = {round_.step: self._started_at.get(round_.step, self._clock())}
        with self._until_round_ends:
            await race(train_and_wait(), self._membership.changed.until(lambda: self._is_over(round_)))
        await self._optimizer_thread(lambda: None)  # Wait for any update that it is still making.

    async def serve(self) -> None:
        """Answer the other trainers' all-reduces, and a leader's requests for our contribution."""

        async def send(_peer: str, request: ContributionRequest) -> StepContribution:
            await self._contributed.until(lambda: request.round in self._contributions, CONTRIBUTION.wait)
            if request.round not in self._contributions:
                raise Refused("it has not finished that round")
            return self._contributions[request.round][1]

        await self._collective.serve(self._run.require_trainer)
        await self._node.network.serve(CONTRIBUTION, send, self._run.require_trainer)

    def reset_timer(self) -> None:
        """Forget when the current step began, so that a pause does not count as its duration."""
        self._started_at = {}

    async def _compute_gradient(self, round_: Round) -> LocalGradient:
        """Get our groups and their gradient, on which `StepPipeline` may have begun during the last round."""
        self._require_current(round_)  # An amendment may have planned slots that our files cannot fill.
        self._state_sync.drop_gradient()
        local = await self._pipeline.result(round_)
        if local is None:
            raise _RoundAbandoned
        self._workers = {round_.id: _workers_of(local.groups)}
        self._require_current(round_)
        self._update_speed(len(local.groups), local.busy_seconds)
        return local

    async def _save_extra_columns(self, round_: Round, groups: list[Group]) -> None:
        """Store what our rewards gave to `log_extra`, which the leader is not sent."""
        if any(group.extra_columns for group in groups):
            await asyncio.to_thread(self._updater.extra_columns.save, round_.step, groups)

    async def _save_episode_errors(self, round_: Round, groups: list[Group]) -> None:
        """Store why our episodes failed, which the leader is not sent."""
        if errors := collect_episode_errors(groups):
            await self._optimizer_thread(EpisodeErrorStore(self._run.path).save, round_.step, errors)

    async def _all_reduce(self, round_: Round, state: RunState, local: LocalGradient) -> Gradient:
        """Sum the members' gradients, and offer our contribution to the leader."""
        if len(round_.members) > 1:
            text = f"step {round_.step}: summing gradients among {len(round_.members)} trainers"
            self._activity.doing(text, Phase.ALL_REDUCING)
        int8 = state.recipe.training.gradients == "int8"
        own = local.gradient or Gradient({}, 0)
        started = self._clock()
        try:
            total = await self._exchange.sum(round_.id, round_.members, own, int8=int8)
        except SwarmError as error:
            self._activity.warn(f"Step {round_.step} is tried again: {error}.")
            raise _RoundAbandoned from None
        if len(round_.members) > 1:
            self._context.value.policy.timers.add("all_reduce", self._clock() - started)
        contribution = StepContribution(
            groups=tuple(local.groups),
            refusals=self._collector.take_discard_counts(),
            remarks=local.diagnostics,
            is_left_out=local.gradient is None,
            requests_drift=self._collector.take_drift_request(),
            loss_metrics=own.metrics,
        )
        self._state_sync.keep_gradient(round_.id, total)
        self._contributions[round_.id] = round_.step, contribution
        self._contributed.notify()
        return total

    async def _gather_contributions(self, round_: Round) -> dict[str, StepContribution]:
        async def contribution_of(trainer: str) -> StepContribution:
            if trainer == self._node.id:
                return self._contributions[round_.id][1]
            while True:  # If the member is gone, the round will be over in a moment.
                try:
                    return await self._node.network.call(
                        trainer, CONTRIBUTION, ContributionRequest(round=round_.id)
                    )
                except SwarmError:
                    await self._membership.changed.wait(0.25)

        contributions = await asyncio.gather(*map(contribution_of, round_.members))
        return dict(zip(round_.members, contributions, strict=True))

    def _merge(self, round_: Round, contributions: Mapping[str, StepContribution]) -> _GlobalBatch:
        """Join the members' groups into the step's batch, in slot order."""
        groups: list[Group] = []
        left_out: list[int] = []
        diagnostics = RewardDiagnostics()
        credit = PendingCredit()
        for trainer, contribution in contributions.items():
            groups += contribution.groups
            diagnostics += contribution.remarks
            credit.restore(contribution.refusals)
            if contribution.is_left_out:
                left_out += (group.slot.index for group in contribution.groups)
                self._activity.warn(
                    f"Step {round_.step}: the gradient of {short_id(trainer)} is not finite, "
                    "and was left out."
                )
        groups.sort(key=lambda group: group.slot.index)
        self._workers = {round_.id: _workers_of(groups)}
        self._require_current(round_)
        report_reward_failures(round_.step, groups, diagnostics, self._activity)
        return _GlobalBatch(
            batch=Batch(groups=tuple(groups), left_out=tuple(sorted(left_out))),
            diagnostics=diagnostics,
            loss_metrics=_sum_loss_metrics(contributions.values()),
            credit=credit.take(groups),
            requests_drift=any(contribution.requests_drift for contribution in contributions.values()),
        )

    async def _apply(
        self, round_: Round, state: RunState, batch: Batch, total: Gradient
    ) -> UncommittedUpdate:
        """Take the optimizer's step, and store the patch and the batch."""
        self._activity.doing(f"step {round_.step}: making the patch", Phase.MAKING_PATCH)
        update = await self._optimizer_thread(self._updater.apply_gradient, state, round_.id, batch, total)
        if update.gradient_norm is not None and not math.isfinite(update.gradient_norm):
            self._activity.warn(f"Step {round_.step}: the gradient is not finite, and was left out.")
        return update

    async def _commit(
        self, round_: Round, state: RunState, merged: _GlobalBatch, update: UncommittedUpdate
    ) -> None:
        """Have the trainers agree on the step's commit, with any held-out scores that it should bring."""
        context = self._context.value

        def measure_drift() -> float:
            with self._updater.versions.at_proposed(update.step, update.patch):
                return self._collector.measure_drift(state)

        drift = await self._drift.after_step(state, measure_drift, is_requested=merged.requests_drift)
        seconds = self._clock() - self._started_at[round_.step]
        scores = await self._evaluator.before_commit(update)
        build_commit = train_commit_builder(
            state,
            update,
            merged.batch,
            merged.diagnostics,
            merged.loss_metrics,
            credit=merged.credit,
            seconds=seconds,
            metrics=scores.metrics | context.policy.timers.take_metrics(),
            members=round_.members,
            drift=drift,
        )

        def build(latest: RunState) -> Commit | None:
            return scores.add_to(build_commit(latest), latest) if self._may_commit(round_, latest) else None

        await self._consensus.commit_with_status(f"step {round_.step}: committing", Phase.COMMITTING, build)

    def _update_speed(self, groups: int, seconds: float) -> None:
        """Tell the other trainers how fast we are, so that the next round splits its slots by speed."""
        if not groups:
            return
        speed = 1 / max(seconds / groups, 1e-6)
        before = self._membership.local.speed or speed
        self._membership.set_speed(before + _SPEED_SMOOTHING * (speed - before))

    def _require_current(self, round_: Round) -> None:
        if self._is_over(round_):
            raise _RoundAbandoned

    def _is_over(self, round_: Round) -> bool:
        is_led = round_ in (self._membership.local.pinned_round, self._membership.round)
        return not (is_led and self._may_commit(round_, self._run.state))

    def _may_commit(self, round_: Round, state: RunState) -> bool:
        """Return whether the round is for the next step, and holds no work of a peer that is shut out."""
        return (
            is_for_next_step(round_, state)
            and all(member in state.trainers for member in round_.members)
            and all(map(state.may_contribute, self._workers.get(round_.id, ())))
        )

    def _on_ledger_change(self, change: LedgerChange) -> None:
        """Settle the error feedback, and take back the credit that we put into rounds that lost."""
        if any(commit.kind is CommitKind.ROLLBACK for commit in change.commits):
            self._exchange.clear_error_feedback()
        for commit in change.commits:
            if commit.round is None:
                continue
            if commit.round in self._contributions:
                self._started_at[commit.step + 1] = self._clock()
            self._exchange.on_commit(commit.round if commit.has_gradient else None)
            for round_id, (step, contribution) in list(self._contributions.items()):
                if step <= commit.step:
                    del self._contributions[round_id]
                    if round_id != commit.round:
                        self._collector.restore_discard_counts(contribution.refusals)


def _sum_loss_metrics(contributions: Iterable[StepContribution]) -> LossMetrics:
    """Add up the members' metrics of the loss. If one gave none, the rest would not describe the batch."""
    total = LossMetrics()
    for contribution in contributions:
        if contribution.loss_metrics is None:
            return LossMetrics()
        total += contribution.loss_metrics
    return total


def _workers_of(groups: Iterable[Group]) -> set[str]:
    return {worker for group in groups for worker in group.workers}
