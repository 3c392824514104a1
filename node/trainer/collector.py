"""Filling this trainer's slots: leasing them to workers, verifying the answers, and banning cheats."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ...swarm.identity import Identity, short_id
from ...swarm.timing import Notifier
from ..optim.one_pass import OnePassGradient
from ..optim.updater import Updater
from ..peer.ledger_sync import LedgerChange
from ..peer.node import Node
from ..policy.compute import Compute
from ..records import Ban, Commit, CommitKind, Contribution, DiscardReason, Job, Order, Slot
from ..report.activity import Phase
from ..rollouts.calibration import honest_drift
from ..rollouts.drift import drift_jobs
from ..rollouts.lease_table import LeaseTable, PendingAnswer
from ..rollouts.plan import job_for, open_steps, plan
from ..rollouts.reputation import Reputations
from ..run.state import RunState
from .amendments import CurrentContext
from .consensus import Consensus
from .episodes import EpisodeDriver
from .lease_server import LeaseServer
from .membership import Membership
from .rounds import Round
from .verifier import Verifier

FIRST_STARVATION_SECONDS = 300.0
"""How long we go without a worker, in the first step, before we give our slots to other trainers."""
LEAST_STARVATION_SECONDS = 10.0
"""The least of that in later steps, where it is twice the last step's duration."""
_COMMITS_SHOWN = 16


class RolloutCollector:
    """Gets verified groups from workers. It owns the lease table and the workers' reputations."""

    def __init__(
        self,
        node: Node,
        identity: Identity,
        membership: Membership,
        context: CurrentContext,
        updater: Updater,
        compute: Compute,
        clock: Callable[[], float],
    ) -> None:
        run = node.run
        reputations = Reputations(run.ledger.credit())
        self.lease_table = LeaseTable(
            run.id, identity, reputations, lambda version: run.ledger.commit_of(version).policy_hash
        )
        self.lease_server = LeaseServer(run, self.lease_table, clock)
        self._run = run
        self._me = identity.id
        self._activity = node.activity
        self._membership = membership
        self._context = context
        self._packer = updater.packer
        self._compute = compute
        self._clock = clock
        self._verifier = Verifier(
            run,
            identity,
            self.lease_table,
            updater.versions,
            updater.packer,
            compute,
            clock,
            node.activity.warn,
        )
        self._episodes = EpisodeDriver(self.lease_table, self.lease_server, node.activity.warn)
        self._verifying = asyncio.Lock()
        self._cached_slots: set[Slot] = set()
        """The slots whose earlier turns the packer may have cached."""
        self._served_at: float | None = None
        """When a worker was last at work for us, while a round waits for our groups."""
        self._filled = 0
        self._pending_ban_reasons: dict[str, str] = {}
        self._bans = asyncio.Queue[tuple[Ban, RunState]]()
        """Those to commit, each with the state under whose tolerances it was proven."""
        self._final_step: int | None = None
        """The step whose groups we have handed to a round that is still on."""
        self._round_ended = Notifier()
        node.ledger_sync.subscribe(self._on_ledger_change)
        node.prioritize(reputations.has_accepted_work)

    @property
    def pending_bans(self) -> Mapping[str, str]:
        """The proven cheats whose bans are not in the ledger yet, with the reasons."""
        return self._pending_ban_reasons

    @property
    def are_tools_busy(self) -> bool:
        """Whether episodes are going on, and all of them wait for their tools, environments or agents."""
        return self._episodes.is_busy

    @property
    def is_verifying(self) -> bool:
        """Whether an answer is being verified."""
        return self._verifying.locked()

    def own_slots(self, round_: Round, step: int) -> list[Slot]:
        """List the slots of an open step that a round gives to us."""
        owned = zip(plan(self._run.state, step), round_.owners_of(step), strict=True)
        return [slot for slot, owner in owned if owner == self._me]

    def open_slots(self, round_: Round, except_step: int | None = None) -> None:
        """Offer workers our slots of the next step, and of the later ones that `max_lag` allows."""
        state = self._run.state
        self.lease_table.retire(state.step)
        for step in open_steps(state):
            if step != except_step:
                self.open(step, self.own_slots(round_, step))

    def open(self, step: int, slots: list[Slot]) -> None:
        """Make these our slots of `step`, and offer them to workers."""
        episodic = self._context.value.suite.episode_runner.sources
        self.lease_table.open_step(step, slots, self._job_for, episodic)
        self.sync_episodes()
        self.lease_server.wake_workers()

    async def verify(self, answer: PendingAnswer, gradient: OnePassGradient | None, reserve: float) -> None:
        """Give an answer its verdict, as `Verifier.verify` does, and expel a proven cheat."""
        was_trusted = answer.record.is_trusted
        async with self._verifying:
            if answer.record.lease.job.may_continue:
                self._cached_slots.add(answer.record.lease.slot)
            self.lease_server.worker_called.notify()
            self._enforce(await self._verifier.verify(answer, gradient, reserve))
        self.lease_server.worker_called.notify()
        if not (was_trusted and answer.record.is_trusted):  # A trusted worker's good answer frees no slot.
            self.lease_server.wake_workers()

    def sync_episodes(self) -> None:
        """Start, finish and cancel groups of episodes to match the slots, and free unused caches."""
        self._episodes.sync(self._context.value, is_suspended=self._episodes_may_block_commit())
        past = self._cached_slots - {state.slot for state in self.lease_table.unfinished_episodes()}
        if past and not self.is_verifying:
            self._cached_slots -= past
            self._compute.submit(self._packer.drop_cached, past.__contains__)

    def _episodes_may_block_commit(self) -> bool:
        """Return whether a commit waits for an evaluation, and no worker is there to finish our episodes.

        Those may hold every place that the evaluation's episodes need.
        """
        eval_queue = self.lease_server.eval_queue
        if not eval_queue.is_urgent or eval_queue.has_worker:
            return False
        return not self.lease_table.has_live_worker(self._clock())

    def report_worker_supply(self, step: int, wanted: int) -> None:
        """Tell the other trainers whether workers are coming to fill our `wanted` slots of `step`."""
        table = self.lease_table
        now = self._clock()
        filled = table.filled_count(step)
        has_progressed = filled == wanted or filled > self._filled
        is_served = has_progressed or table.has_busy_worker(now) or self.are_tools_busy
        if is_served or self._served_at is None:
            self._served_at = now
        self._filled = filled
        self._membership.set_worker_supply(
            is_starved=now - self._served_at > self._starvation_timeout(step),
            is_idle=filled < wanted and not table.active_workers(now),
        )

    def stop_reporting_worker_supply(self) -> None:
        """Tell the other trainers that we are not waiting for workers."""
        self._served_at = None
        self._membership.set_worker_supply(is_starved=False, is_idle=False)

    def what_we_wait_for(self) -> tuple[str, Phase]:
        """Say why no answer is waiting for its verdict."""
        if self.is_verifying:
            return "collecting and verifying groups", Phase.COLLECTING
        if self.are_tools_busy:
            return "running tools, environments or agents", Phase.WAITING_FOR_EPISODES
        now = self._clock()
        workers = self.lease_table.active_workers(now)
        if not workers:
            return "waiting for a worker to join", Phase.WAITING_FOR_WORKERS
        if all(self.lease_table.reputations[worker].backoff_until > now for worker in workers):
            return "waiting for a worker whose proofs pass", Phase.WAITING_FOR_WORKERS
        return "collecting and verifying groups", Phase.COLLECTING

    @contextmanager
    def holding_bans(self, step: int) -> Iterator[None]:
        """Let no ban that we prove within the block touch `step`, whose gradient is in use already.

        The ban follows that step's commit. Otherwise any trusted key could waste an optimizer's step, and so
        force a replay.
        """
        self._final_step = step
        try:
            yield
        finally:
            self._final_step = None
            self._round_ended.notify()

    def reset(self, state: RunState) -> None:
        """Drop every slot and lease, since `state` has another plan."""
        self.lease_table.clear(state.epoch, state.recipe.training.groups_per_step)
        self.sync_episodes()
        # After a recovery, an equal slot may mean other weights.
        self._compute.submit(self._packer.drop_cached, lambda _: True)

    def close(self) -> tuple[Contribution, ...]:
        """Take no more work, and return the credit that the run's last commit should hold."""
        self.lease_table.close()
        return self.take_discard_counts()

    def take_discard_counts(self) -> tuple[Contribution, ...]:
        """Remove and return, for a commit, each worker's count of groups that were not accepted."""
        return self.lease_table.pending_credit.take()

    def restore_discard_counts(self, credit: tuple[Contribution, ...]) -> None:
        """Put back what `take_discard_counts` gave, since its commit did not come about."""
        self.lease_table.pending_credit.restore(credit)

    def expel_if_shut_out(self, workers: Iterable[str]) -> bool:
        """Drop the groups of the `workers` that are banned or revoked. Returns whether there are any."""
        state = self._run.state
        shut_out = [
            worker
            for worker in workers
            if worker in self._pending_ban_reasons or not state.may_contribute(worker)
        ]
        for worker in shut_out:
            self.lease_table.expel(worker, state.step)
        return bool(shut_out)

    def take_drift_request(self) -> bool:
        """Return whether workers' errors have called for a measurement of the drift since the last call."""
        return self._verifier.take_drift_request()

    def measure_drift(self, state: RunState) -> float:
        """Measure by what factor our own rollouts need the tolerances widened. Runs on the model thread."""
        with self._packer.policy.timers.measure("verifying"):
            return honest_drift(self._packer, drift_jobs(state, self._job_for), state.recipe.verification)

    async def publish_bans(self, consensus: Consensus) -> None:
        """Commit a ban for each proven cheat, until cancelled."""
        while True:
            ban, proven_in = await self._bans.get()
            await self._round_ended.until(lambda: self._final_step is None)
            credit = self.take_discard_counts()
            if not await consensus.commit(partial(_build_ban_commit, ban, proven_in, credit)):
                self.restore_discard_counts(credit)
            self._pending_ban_reasons.pop(ban.peer, None)

    def _enforce(self, ban: Ban | None) -> None:
        """Drop a proven cheat's work at once, and queue its ban for the ledger."""
        if ban is not None:
            self.lease_table.expel(ban.peer, max(self._run.state.step, self._final_step or 0))
            self._pending_ban_reasons[ban.peer] = ban.reason
            self._bans.put_nowait((ban, self._run.state))

    def _job_for(self, slot: Slot) -> Job:
        context = self._context.value
        prompt = context.prompts.encode(context.suite.source.for_slot(slot))
        return job_for(slot, prompt, self._run.state.recipe.sampling, self._run.manifest.model.stop_ids)

    def _starvation_timeout(self, step: int) -> float:
        last_step_seconds = self._run.ledger.commit_of(step - 1).seconds
        if last_step_seconds is None:
            return FIRST_STARVATION_SECONDS
        return max(2 * last_step_seconds, LEAST_STARVATION_SECONDS)

    def _on_ledger_change(self, change: LedgerChange) -> None:
        """Apply pauses, bans and revocations here too, whichever trainer committed them."""
        if change.rewind is not None:  # The leases name versions that may now be other weights.
            self.reset(self._run.state)
        self.lease_table.set_paused(self._run.state.paused)
        self.lease_server.follow_numerics()
        for commit in change.commits:
            named = [Order.decode(signed.body).peer for signed in commit.orders]
            self.expel_if_shut_out([*filter(None, named), *(ban.peer for ban in commit.bans)])
        for commit in change.commits[-_COMMITS_SHOWN:]:
            for ban in commit.bans:
                reason = DiscardReason.label_of(ban.reason)
                self._activity.warn(f"Banned {short_id(ban.peer)} for {reason}, with the evidence.")
        self.lease_server.wake_workers()


def _build_ban_commit(
    ban: Ban, proven_in: RunState, credit: tuple[Contribution, ...], state: RunState
) -> Commit | None:
    """Build a ban's commit. None if it is moot, or if other tolerances may have voided its evidence."""
    is_void = state.drift > proven_in.drift or state.recipe.verification != proven_in.recipe.verification
    if is_void or ban.peer in state.banned or ban.peer in state.trainers:
        return None
    return state.build_commit(CommitKind.ORDER, bans=(ban,), contributions=credit)
