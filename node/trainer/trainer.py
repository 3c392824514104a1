"""The trainer's main loop: keep up with the ledger, ask `next_action` what to do, and do it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from ...swarm.identity import Identity
from ..errors import AccessDenied, NodeError
from ..lifecycle import race, supervise
from ..optim.updater import Updater
from ..owner.orders import PendingOrder
from ..peer.follower import LedgerFollower
from ..peer.ledger_sync import DRAIN_SECONDS
from ..peer.node import Node
from ..peer.options import Options
from ..policy.compute import Compute, device_name
from ..records import Commit, CommitKind
from ..report.activity import Phase
from ..run.protocol import Profile
from ..run.releases import require_known_settings
from ..run.state import RunState
from ..run.stop_record import StopCause, StopRecord
from ..training.commits import build_base_commit
from ..training.context import TrainingContext
from .actions import Action, TrainerState, next_action, why_waiting
from .amendments import CurrentContext
from .collector import RolloutCollector
from .consensus import Consensus
from .eval_queue import EvalQueue
from .evaluator import Evaluator
from .fork_check import ForkCheck
from .local_step import StepResources
from .membership import Membership
from .name_keeper import keep_names
from .order_handler import OrderHandler
from .paxos_state import PaxosState
from .pipeline import StepPipeline
from .reporter import Reporter
from .rounds import Round, plan_id_of
from .state_sync import StateSync
from .step import StepRunner
from .turn_verifier import TurnVerifier

_PARALLEL_LEDGER_REQUESTS = 8


class Trainer:
    """Trains a run's policy, alone or with other trainers. It builds the parts, and runs the main loop."""

    def __init__(
        self,
        node: Node,
        identity: Identity,
        context: TrainingContext,
        compute: Compute,
        options: Options,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._node = node
        self._run = node.run
        self._activity = node.activity
        self._compute = compute
        self._options = options
        self._clock = clock
        self._profile = Profile.own(options.name, device_name(context.policy.device))
        self._workers_to_await = 0
        self._tried_rounds: dict[bytes, int] = {}
        """The step of each round that we have taken part in, by its id."""

        self._context = current = CurrentContext(context)
        self._updater = updater = Updater(
            node.run, context.backend, lambda: current.value.suite.loss_function, node.activity.warn
        )
        paxos_state = PaxosState(node.run, identity)
        self._membership = membership = Membership(node, paxos_state, clock)
        self._consensus = consensus = Consensus(node, identity, paxos_state, membership, clock)
        self._collector = RolloutCollector(node, identity, membership, current, updater, compute, clock)
        optimizer_thread = compute.other_thread("optimizer") if updater.has_separate_optimizer else compute
        self._state_sync = StateSync(
            node, membership, consensus, current, updater, compute, optimizer_thread, options.caps.disk
        )
        resources = StepResources(
            node, self._collector, updater, compute, compute.other_thread("rewards"), clock
        )
        self._pipeline = StepPipeline(resources, current)
        self._turn_verifier = TurnVerifier(self._collector, updater, lambda: self._pipeline.one_pass, clock)
        if updater.has_separate_optimizer:
            updater.between_packs = compute.run_urgent_calls
        self._evaluator = Evaluator(node, self.eval_queue, current, updater, compute, clock)
        self._steps = StepRunner(
            node,
            membership,
            consensus,
            self._collector,
            self._pipeline,
            self._state_sync,
            self._evaluator,
            current,
            updater,
            compute,
            optimizer_thread,
            clock,
        )
        self._orders = OrderHandler(node, membership, consensus, updater.versions, compute, current.preloaded)

    @property
    def eval_queue(self) -> EvalQueue:
        """Where to register the local workers, so that they take evaluation off this trainer."""
        return self._collector.lease_server.eval_queue

    async def train(
        self, pending_orders: Sequence[PendingOrder] = (), await_workers: int = 0, linger: float = 0
    ) -> None:
        """Commit the owner's `pending_orders`, and then take part in every step that is left.

        No lease goes out until `await_workers` workers have asked for one.
        If the run has ended already, wait `linger` seconds for an amendment to reopen it.
        """
        node = self._node
        self._workers_to_await = await_workers
        node.ledger_sync.set_end_tentative(self._run.state.ended and bool(pending_orders or linger))
        self._membership.set_amending(bool(pending_orders))
        for service in (node, self._membership, self._consensus, self._steps, self._state_sync, self._orders):
            await service.serve()
        fork_check = ForkCheck(node)
        await self._collector.lease_server.serve(node.network, fork_check.require_one_history)
        reporter = Reporter(node, self._membership, self._collector, self._profile, self._clock)
        await reporter.serve()
        stop_cause = StopCause.ENDED
        worker_activity = self._collector.lease_server.worker_activity
        try:
            await supervise(
                self._main(pending_orders, linger),
                LedgerFollower(node).run(_PARALLEL_LEDGER_REQUESTS),
                self._membership.run(),
                self._consensus.run(),
                self._state_sync.regain_optimizer(),
                self._state_sync.become_voter(),
                self._collector.publish_bans(self._consensus),
                self._collector.lease_server.offer_evaluations(),
                self._verify_turns(),
                self._evaluator.run(),
                self._stop_if_revoked(),
                self._orders.run(),
                fork_check.run(),
                reporter.post_notices(),
                reporter.post_worker_speeds(),
                reporter.time_phases(),
                keep_names(node, self._profile, worker_activity, self._membership),
            )
        except BaseException as error:
            stop_cause = StopRecord.of(self._options.root_cause(error)).cause
            raise
        finally:
            self._pipeline.stop()
            self._context.close()
            await reporter.announce_stop(stop_cause)

    async def _main(self, pending_orders: Sequence[PendingOrder], linger: float) -> None:
        node = self._node
        await self._commit_orders(pending_orders)
        await self._wait_for_reopening(linger)
        while not self._run.state.ended:
            await node.ledger_sync.until_rewound(race(self._loop(), self._until_peers_have_left()))
            self._pipeline.stop()
            await self._compute(self._updater.forget)
        await asyncio.gather(
            node.ledger_sync.drain(), node.ledger_sync.acknowledge_end(*node.connected_trainers())
        )

    async def _verify_turns(self) -> None:
        """Verify episodes' turns until cancelled. One whose version a recovery abandons gets no verdict."""
        while True:
            await self._node.ledger_sync.until_rewound(self._turn_verifier.run())

    async def _loop(self) -> None:
        """Act until the run has ended."""
        while True:
            self._open_slots_early()
            await self._state_sync.catch_up(self._start_step_early)
            state = self._state()
            match next_action(state):
                case Action.FINISH:
                    return
                case Action.ADOPT_RECIPE:
                    await self._adopt_recipe(state.run)
                case Action.ROLL_BACK:
                    await self._orders.roll_back()
                case Action.COMMIT_BASE_MODEL:
                    await race(self._commit_base_model(), self._until_amended_or_paused())
                    await self._compute(lambda: None)  # Wait for any call that is still on the model thread.
                case Action.END_RUN:
                    await self._end_run()
                case Action.REPLAY:
                    self._pipeline.stop()
                    await self._state_sync.replay()
                case Action.WAIT_FOR_WORKERS:
                    self._activity.doing(
                        f"waiting for {self._workers_to_await} workers", Phase.WAITING_FOR_WORKERS
                    )
                    await self._collector.lease_server.worker_called.wait(0.25)
                case Action.ANNOUNCE_READY:
                    self._workers_to_await = 0
                    self._membership.set_ready(True)
                case Action.TRAIN_STEP:
                    assert state.round is not None
                    await self._take_part(state.round)
                case Action.WAIT:
                    await self._wait(state)

    def _state(self) -> TrainerState:
        membership = self._membership
        round_ = membership.round
        workers = len(self._collector.lease_table.active_workers(self._clock()))
        return TrainerState(
            me=self._node.id,
            run=self._run.state,
            local=membership.local,
            others=dict(membership.others),
            round=round_,
            has_tried_round=round_ is not None and round_.id in self._tried_rounds,
            owes_rollback=self._orders.owes_rollback,
            lacks_workers=workers < self._workers_to_await - len(self._run.state.banned),
            outdated=membership.outdated,
        )

    def _open_slots_early(self) -> Round | None:
        """Open a new round's slots before catching up, so that workers do not wait. Returns that round."""
        state = self._state()
        if state.round is None or not state.has_new_round:
            return None
        if not state.local.plan_id == state.round.terms == plan_id_of(state.run):
            return None
        self._open_slots(state.round)
        return state.round

    def _start_step_early(self) -> None:
        """Begin on a new round's passes, so that they do not wait for a checkpoint."""
        round_ = self._open_slots_early()
        if round_ is not None and self._node.id in round_.members and round_.step - 1 == self._updater.step:
            self._pipeline.start(round_, round_.step)

    def _open_slots(self, round_: Round) -> None:
        self._pipeline.open_slots(round_)
        self._evaluator.on_slots_opened(round_)

    async def _take_part(self, round_: Round) -> None:
        self._tried_rounds = {id_: step for id_, step in self._tried_rounds.items() if step >= round_.step}
        self._tried_rounds[round_.id] = round_.step
        self._open_slots(round_)
        if self._node.id in round_.members:
            await self._steps.take_part(round_)

    async def _wait(self, state: TrainerState) -> None:
        if state.round is not None and state.me in state.round.members:
            self._membership.abandon_round(state.round)  # So that its leader forms another.
        if state.run.paused:
            self._steps.reset_timer()
        self._activity.doing(*why_waiting(self._state()))
        await self._membership.changed.wait(1.0)

    async def _adopt_recipe(self, state: RunState) -> None:
        """Drop all work on the last plan, and load the tasks and rewards that `state` names."""
        self._pipeline.stop()
        self._collector.reset(state)
        unknown_settings = self._unknown_settings()
        mismatch = unknown_settings
        if not unknown_settings:
            suite = (await self._context.adopt(state.recipe)).suite
            mismatch = suite.config_mismatch(state.recipe)
        self._membership.set_plan(
            plan_id_of(state), can_train=not mismatch, lacks_settings=bool(unknown_settings)
        )

        is_voter = self._node.id in state.voters
        if unknown_settings and (not is_voter or len(state.trainers) == 1):
            raise NodeError(unknown_settings)
        if mismatch and not is_voter:
            raise NodeError(f"{mismatch} Get the owner's files, and start again.")
        if mismatch:
            remedy = "it is upgraded" if unknown_settings else "it is started with the owner's files"
            self._activity.warn(f"{mismatch} It only votes, until {remedy}.")
        if not await self._compute(lambda: self._updater.packer.can_pack):
            self._activity.note(
                "This model cannot be packed, so each rollout gets a pass of its own: slower."
            )

    def _unknown_settings(self) -> str:
        """Say which of the run's settings this release lacks. Empty if it knows them all."""
        try:
            require_known_settings(self._run)
        except NodeError as error:
            return str(error)
        return ""

    async def _commit_base_model(self) -> None:
        metrics = await self._evaluator.score_base_model()
        metrics |= self._context.value.policy.timers.take_metrics()

        def build(state: RunState) -> Commit | None:
            return build_base_commit(state, metrics) if state.step < 0 and not state.paused else None

        await self._consensus.commit_with_status("step 0: committing", Phase.COMMITTING, build)

    async def _until_amended_or_paused(self) -> None:
        """Wait until the run is paused or its plan changes, either of which cancels step 0's evaluation."""
        run = self._run
        plan_id = self._membership.local.plan_id
        await self._node.ledger_sync.committed.until(
            lambda: run.state.paused or plan_id != plan_id_of(run.state)
        )

    async def _end_run(self) -> None:
        credit = self._collector.close()

        def build(state: RunState) -> Commit | None:
            is_due = not (state.ended or state.paused) and state.step >= state.recipe.training.steps
            return state.build_commit(CommitKind.END, contributions=credit) if is_due else None

        await self._consensus.commit_with_status("ending the run", Phase.WORKING, build)

    async def _commit_orders(self, pending_orders: Sequence[PendingOrder]) -> None:
        for sign in pending_orders:
            build = partial(_build_order_commit, sign)
            await self._consensus.commit_with_status(
                "committing the owner's orders", Phase.HANDLING_ORDER, build
            )
        self._membership.set_amending(False)

    async def _wait_for_reopening(self, seconds: float) -> None:
        """If the run has ended, give its owner `seconds` to amend it, and longer while one is under way."""
        membership = self._membership
        run = self._run

        def is_being_reopened() -> bool:
            return run.state.ended and any(heartbeat.amending for heartbeat in membership.others.values())

        if run.state.ended and seconds:
            self._activity.doing(
                "the run has ended; waiting a little for its owner to amend it", Phase.SHUTTING_DOWN
            )
            await membership.changed.until(lambda: not run.state.ended, seconds)
            await membership.changed.until(lambda: not is_being_reopened())
        self._node.ledger_sync.set_end_tentative(False)

    async def _until_peers_have_left(self) -> None:
        """Wait until long after the run's end, when no peer is left to give us the patches that we lack."""
        await self._node.ledger_sync.committed.until(lambda: self._run.state.ended)
        await asyncio.sleep(3 * DRAIN_SECONDS)

    async def _stop_if_revoked(self) -> None:
        membership = self._membership
        await membership.changed.until(lambda: self._node.id not in self._run.state.trainers)
        # Ours may be the only copy of that commit. The others stop answering once they have it.
        await membership.changed.until(lambda: not membership.others, DRAIN_SECONDS)
        raise AccessDenied("The run's owner has revoked this trainer's admission.")


def _build_order_commit(sign: PendingOrder, state: RunState) -> Commit | None:
    order = sign(state)
    return None if order is None else state.build_order_commit(order)
