"""The trainer's side of leasing: it serves the lease table to workers, and notes what it hears from each."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass

from cachetools import FIFOCache

from ...swarm.errors import Refused
from ...swarm.rpc import Network
from ...swarm.timing import Notifier
from ...swarm.wire import Signed
from ..records import Answer, Lease
from ..rollouts.lease_table import LeaseTable
from ..rollouts.protocol import (
    ANSWER,
    EVAL_ANSWER,
    LEASE,
    SEQUENCES,
    EvalAnswer,
    LeaseReply,
    LeaseRequest,
    Receipt,
    SequenceReply,
    SequenceRequest,
)
from ..run.folder import Run
from ..run.protocol import Profile, require_run
from .eval_queue import EvalQueue

MAX_WORKER_RECORDS = 8192
"""The most records that are kept of workers with accepted work, and again of the others."""
_RECHECK_SECONDS = 0.25
"""How often a waiting request looks for leases again, since nothing notifies us when a lease times out."""


class LeaseServer:
    """Answers workers' requests for leases, and queues their answers for verification.

    Local workers also get the pieces of `eval_queue` here.
    """

    def __init__(self, run: Run, lease_table: LeaseTable, clock: Callable[[], float]) -> None:
        self.worker_called = Notifier()
        """Notified when a worker asks for leases or sends an answer."""
        self.worker_activity = WorkerActivity(lease_table.reputations.has_accepted_work)
        self.eval_queue = EvalQueue(clock)
        self._run = run
        self._lease_table = lease_table
        self._clock = clock
        self._waiting: dict[str, Notifier] = {}
        """The workers whose requests for leases are being held until there is work."""
        self._numerics = run.state.recipe.verification.numerics

    async def serve(
        self, network: Network, check_worker: Callable[[str], Awaitable[None]] | None = None
    ) -> None:
        """Start serving workers. `check_worker` sees each that asks for leases, and may raise Refused."""

        async def send_leases(worker: str, request: LeaseRequest) -> LeaseReply:
            require_run(request.run, self._run.id)
            if check_worker is not None:
                await check_worker(worker)
            return await self._issue_leases(worker, request)

        await network.serve(LEASE, send_leases, self._require_allowed)
        await network.serve(SEQUENCES, self._send_sequences, self._require_allowed)
        await network.serve(ANSWER, self._receive_answer, self._max_answer_bytes)
        await network.serve(EVAL_ANSWER, self._receive_eval_answer, self.eval_queue.require_local)

    def wake_workers(self) -> None:
        """Have each waiting request look for leases again. Call it when there may be new work."""
        for notifier in self._waiting.values():
            notifier.notify()

    def follow_numerics(self) -> None:
        """Drop all leases, answers and cheat scores if the numerics have changed. Call it after each commit.

        Work that was honest under the old numerics could prove cheating under the new tolerances.
        """
        state = self._run.state
        if state.recipe.verification.numerics != self._numerics:
            self._numerics = state.recipe.verification.numerics
            self._lease_table.clear(state.epoch, state.recipe.training.groups_per_step)
            self._lease_table.reputations.forget_errors()

    def _leases_for(self, worker: str, request: LeaseRequest) -> list[Signed]:
        """Issue leases, unless the worker has yet to switch to the run's numerics."""
        if request.numerics is None and self._numerics != self._run.manifest.recipe.verification.numerics:
            raise Refused(f"the run's numerics were amended to {self._numerics}. Upgrade rollswarm here")
        if request.numerics not in (None, self._numerics):
            return []
        may_shorten = request.lease_format >= Lease.NEWEST_FORMAT
        return self._lease_table.issue(
            worker, request.rows, self._clock(), request.holding, may_shorten=may_shorten
        )

    async def offer_evaluations(self) -> None:
        """Have waiting requests look again whenever the evaluation has news, until cancelled."""
        while True:
            await self.eval_queue.changed.wait()
            for worker in self.eval_queue.workers:
                if worker in self._waiting:
                    self._waiting[worker].notify()

    def _require_allowed(self, worker: str) -> None:
        self._run.state.require_access(worker)
        self._run.state.require_unbanned(worker)

    def _max_answer_bytes(self, worker: str) -> int:
        """Return how large an answer the worker's leases allow. Raises Refused if it has had none."""
        self._require_allowed(worker)
        limit = self._lease_table.reputations[worker].largest_answer
        if not limit:
            raise Refused("it has given this peer no lease since it started")
        return limit

    async def _issue_leases(self, worker: str, request: LeaseRequest) -> LeaseReply:
        """Reply as soon as there is work for the worker, or with none after `request.hold` seconds."""
        self.worker_activity.on_request(worker, request.profile, len(request.holding), self._clock())
        self.eval_queue.on_lease_request(worker, request.holding)
        deadline = self._clock() + request.hold
        # A worker's newer request ends its older, which would take leases that nobody receives.
        notifier = Notifier()
        self._waiting[worker] = notifier
        self.worker_called.notify()
        try:
            while self._waiting.get(worker) is notifier:
                self._require_allowed(worker)
                leases = self._leases_for(worker, request)
                if leases:
                    self.worker_activity.on_leases(worker, len(leases), self._run.state.step)
                piece = self.eval_queue.piece_for(
                    worker, request.rows, request.holding, got_leases=bool(leases)
                )
                if leases or piece:
                    return LeaseReply(leases=tuple(leases), evaluation=piece)
                seconds_left = deadline - self._clock()
                if seconds_left <= 0:
                    break
                await notifier.wait(min(seconds_left, _RECHECK_SECONDS))
            backoff_until = self._lease_table.reputations[worker].backoff_until
            return LeaseReply(leases=(), rest=max(backoff_until - self._clock(), 0))
        finally:
            if self._waiting.get(worker) is notifier:
                del self._waiting[worker]

    async def _send_sequences(self, worker: str, request: SequenceRequest) -> SequenceReply:
        return SequenceReply(sequences=self._lease_table.take_sequences(worker, request.lease))

    async def _receive_answer(self, worker: str, signed: Signed) -> Receipt:
        if signed.signer != worker:
            raise Refused("an answer must come from the peer that signed it")
        self._require_allowed(worker)
        answer = signed.open(Answer)
        self.worker_activity.on_answer(worker, self._clock())
        self.eval_queue.on_lease_answer(worker, answer.lease)
        discard_reason = self._lease_table.receive(
            worker, answer.lease, signed, answer.completions, self._clock()
        )
        self.worker_called.notify()
        if worker in self._waiting:  # It has room for more now.
            self._waiting[worker].notify()
        return Receipt(refusal=discard_reason)

    async def _receive_eval_answer(self, worker: str, answer: EvalAnswer) -> Receipt:
        self._require_allowed(worker)
        self.worker_activity.on_contact(worker, self._clock())
        self.eval_queue.receive(worker, answer)
        return Receipt(refusal=None)


@dataclass
class WorkerRecord:
    """What a trainer has lately heard from one worker."""

    heard_at: float
    """When it last gave a sign of life."""
    profile: Profile = Profile()  # noqa: RUF009 (frozen)
    versions_behind: int = 0
    """By how many versions it trailed the ledger when it took work, until it shows that it has caught up."""
    has_asked: bool = False
    """Whether it has asked for work since it connected."""
    is_connected: bool = True
    open_leases: int = 0
    """The number of leases that it holds and has not answered."""
    answered_at: float | None = None


class WorkerActivity:
    """The records of recent workers. They are only for reports, and decide nothing."""

    def __init__(self, is_established: Callable[[str], bool]) -> None:
        """Workers for which `is_established` holds are kept apart, so that no new keys push them out."""
        self._is_established = is_established
        self._established = FIFOCache[str, WorkerRecord](MAX_WORKER_RECORDS)
        self._new = FIFOCache[str, WorkerRecord](MAX_WORKER_RECORDS)

    @property
    def records(self) -> dict[str, WorkerRecord]:
        """Every record, by the worker's id."""
        return {**self._new, **self._established}

    def on_request(self, worker: str, profile: Profile, open_leases: int, now: float) -> None:
        """Record that a worker has asked for leases."""
        record = self._established.pop(worker, None) or self._new.pop(worker, None) or WorkerRecord(now)
        if profile.version != record.profile.version:
            record.versions_behind = 0
        record.heard_at = now
        record.profile = profile
        record.open_leases = open_leases
        record.has_asked = True
        record.is_connected = True
        records = self._established if self._is_established(worker) else self._new
        records[worker] = record

    def on_leases(self, worker: str, count: int, step: int) -> None:
        """Record that a worker got `count` leases while the ledger was at `step`."""
        if record := self._find(worker):
            if not record.open_leases and record.profile.version is not None:
                record.versions_behind = max(step - record.profile.version, 0)
            record.open_leases += count

    def on_answer(self, worker: str, now: float) -> None:
        """Record that a worker has answered a lease."""
        if record := self._find(worker):
            record.heard_at = now
            record.answered_at = now
            record.open_leases = max(record.open_leases - 1, 0)
            record.versions_behind = 0

    def on_contact(self, worker: str, now: float) -> None:
        """Record any other sign of life, such as a request for the ledger."""
        if record := self._find(worker):
            record.heard_at = now

    def update_connections(self, connected: Container[str], now: float) -> None:
        """Record who is connected. A worker that comes back may have restarted, and be loading the model."""
        for worker, record in self.records.items():
            if worker not in connected:
                record.is_connected = False
                record.has_asked = False
                record.open_leases = 0
            elif not record.is_connected:
                record.is_connected = True
                record.heard_at = now

    def _find(self, worker: str) -> WorkerRecord | None:
        return self._established.get(worker) or self._new.get(worker)
