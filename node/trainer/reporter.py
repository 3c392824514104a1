"""A trainer's report on itself and its workers, which any dashboard may ask for."""

import asyncio
import math
import shutil
from collections.abc import Callable
from contextlib import suppress

from cachetools import TTLCache

from ...swarm.errors import RefusalCode, Refused, Unreachable
from ...swarm.rate_limits import RateLimiter
from ...swarm.wire import MIB
from ..peer.ledger_sync import LedgerChange
from ..peer.node import Node
from ..records import DiscardReason
from ..report.live import MAX_REPORTED_WORKERS, REPORT, Disk, TrainerReport, WorkerStatus
from ..report.notices import NoticeFile, notices_of
from ..report.peer_names import PeerNames
from ..report.worker_speeds import WorkerSpeedFile
from ..rollouts.reputation import Reputation
from ..rollouts.throughput import TIMEOUT_FACTOR, UNTIMED_TIMEOUT, Throughput
from ..run.protocol import ManifestRequest, Profile, require_run
from ..run.stop_record import StopCause
from .collector import RolloutCollector
from .lease_server import WorkerRecord
from .membership import Membership
from .step_wait import StepWait

CACHE_SECONDS = 1.0
"""How long one report is given to all who ask."""
REPORTS_PER_SECOND = 2
"""The rate limit for each caller."""
BURST = 10
"""How many reports a caller may ask for at once."""
BYTES_PER_SECOND = 2 * MIB
"""The limit for all callers together but the owner and the trainers, since anyone can make new keys."""
BURST_SECONDS = 4.0
"""How many seconds' worth of those bytes may be sent at once."""
MIN_OVERDUE_SECONDS = 10.0
"""No worker is reported as overdue sooner than this."""
POLLER_SILENCE_SECONDS = 30.0
"""After this long, a connected peer no longer counts as polling. A busy machine delays a poll by seconds."""
STOP_NOTICE_SECONDS = 5.0
"""The longest that a stopping trainer stays for dashboards to hear why."""
_RECHECK_SECONDS = 0.1
_MAX_POLLERS = 256
_NEEDED_DISK_IN_VERSIONS = 7
"""A checkpoint takes six times a version's bytes, and a snapshot one."""


class _EncodedReport(TrainerReport):
    """A stand-in for a report that was encoded once for all its callers."""

    body: bytes

    def encode(self) -> bytes:
        """Return the bytes of the report that this stands for."""
        return self.body


class Reporter:
    """Builds this trainer's `TrainerReport`, and serves it within rate limits."""

    def __init__(
        self,
        node: Node,
        membership: Membership,
        collector: RolloutCollector,
        profile: Profile,
        clock: Callable[[], float],
    ) -> None:
        self._node = node
        self._run = node.run
        self._membership = membership
        self._collector = collector
        self._worker_activity = collector.lease_server.worker_activity
        self._profile = profile
        self._names = PeerNames(node.run)
        self._clock = clock
        self._request_limiter = RateLimiter(REPORTS_PER_SECOND, BURST, clock)
        self._bytes_limiter = RateLimiter(BYTES_PER_SECOND, int(BYTES_PER_SECOND * BURST_SECONDS), clock)
        self._building = asyncio.Lock()
        self._built_at = -math.inf
        self._report = TrainerReport()
        self._encoded = _EncodedReport(body=b"")
        self._last_step_at: float | None = None
        """When the last step was committed, if we saw that happen."""
        self._wait = StepWait(clock())
        self._stopping: StopCause | None = None
        self._unaware_callers = TTLCache[str, bool](_MAX_POLLERS, POLLER_SILENCE_SECONDS, clock)
        """The peers that have lately got a report without `stopping`, and whether each seems to poll."""
        node.ledger_sync.subscribe(self._on_ledger_change)
        node.ledger_sync.subscribe_to_followers(lambda peer: self._worker_activity.on_contact(peer, clock()))

    async def serve(self) -> None:
        """Answer requests for our report."""
        await self._node.handle(REPORT, self._send_report, self._admit)

    async def announce_stop(self, cause: StopCause) -> None:
        """Put `cause` into our report, and give the dashboards that poll us a moment to fetch it."""
        async with self._building:
            self._stopping = cause
            self._built_at = -math.inf
        # Ctrl-C ends the libp2p daemon too, and then nobody can ask.
        with suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(STOP_NOTICE_SECONDS):
                while any(map(self._unaware_callers.get, await self._node.network.connected())):
                    await asyncio.sleep(_RECHECK_SECONDS)

    async def time_phases(self) -> None:
        """Keep track of how long each phase lasts, whether or not anyone asks. Runs until cancelled."""
        while True:
            self._wait.observe(self._node.activity.now.phase, self._clock())
            await asyncio.sleep(CACHE_SECONDS / 2)

    async def post_notices(self) -> None:
        """Keep a file of what holds this trainer up, for `rollswarm status`. Runs until cancelled."""
        file = NoticeFile(self._run.path)
        posted = None
        try:
            while True:
                notices = notices_of(self._node.activity.now, self._membership.outdated)
                if notices != posted:
                    file.write(notices)
                    posted = notices
                await asyncio.sleep(CACHE_SECONDS / 2)
        finally:
            file.write([])

    async def post_worker_speeds(self) -> None:
        """Keep a file of our workers' speeds, for `rollswarm status`. Runs until cancelled."""
        file = WorkerSpeedFile(self._run.path)
        posted_step = None
        while True:
            if posted_step != self._run.state.step:
                posted_step = self._run.state.step
                await asyncio.to_thread(file.write, self._worker_speeds())
            await asyncio.sleep(CACHE_SECONDS)

    async def report(self) -> TrainerReport:
        """Return the current report. It is built at most once a second, however many ask."""
        async with self._building:
            if self._clock() - self._built_at >= CACHE_SECONDS:
                connected = set[str]()
                with suppress(Unreachable):  # Our daemon is being replaced, so every connection is gone.
                    connected = await self._node.network.connected()
                self._built_at = self._clock()
                self._report = self._build_report(connected, self._built_at)
                self._encoded = _EncodedReport(body=self._report.encode())
            return self._report

    def _admit(self, peer: str) -> None:
        self._run.require_access(peer)
        if not self._request_limiter.take(peer):
            raise Refused(RefusalCode.RATE_LIMITED)

    async def _send_report(self, peer: str, request: ManifestRequest) -> TrainerReport:
        require_run(request.run, self._run.id)
        report = await self.report()
        if peer == self._node.id:
            return report
        state = self._run.state
        is_limited = peer != state.owner and peer not in state.trainers
        if is_limited and not self._bytes_limiter.take("everyone", len(self._encoded.body)):
            raise Refused(RefusalCode.OVERLOADED)
        if report.stopping is None:
            # A trainer's single call is for our name. Only further calls suggest a dashboard.
            self._unaware_callers[peer] = peer not in state.trainers or peer in self._unaware_callers
        else:
            self._unaware_callers.pop(peer, None)
        return self._encoded

    def _on_ledger_change(self, change: LedgerChange) -> None:
        before = change.before
        if self._run.state.step != before.step:
            # Steps that we read while catching up were made at some earlier time.
            self._last_step_at = self._clock() if self._run.state.step == before.step + 1 else None
        if self._run.state.step != before.step or before.paused or before.ended:
            self._wait.restart(self._clock())

    def _build_report(self, connected: set[str], now: float) -> TrainerReport:
        membership = self._membership
        self._worker_activity.update_connections(connected, now)
        records = self._worker_activity.records
        workers = self._ranked_workers(records, connected)
        phase = self._node.activity.now.phase
        self._wait.observe(phase, now)
        is_paused = self._run.state.paused
        return TrainerReport(
            profile=self._profile,
            step=self._run.state.step,
            doing=phase,
            is_ready=membership.local.is_ready,
            leads=membership.heartbeat.leads is not None,
            has_quorum=membership.has_quorum,
            hears=membership.heartbeat.hears,
            outdated=tuple(membership.outdated),
            since_step=None if self._last_step_at is None else now - self._last_step_at,
            waited=0.0 if is_paused else self._wait.seconds(now),
            since_phase=0.0 if is_paused else self._wait.seconds_in_phase(now),
            stopping=self._stopping,
            disk=self._disk_usage(),
            workers=tuple(
                self._worker_status(worker, records.get(worker), now)
                for worker in workers[:MAX_REPORTED_WORKERS]
            ),
            left_out=len(connected.intersection(workers[MAX_REPORTED_WORKERS:])),
            names=self._remembered_names(records, room=max(MAX_REPORTED_WORKERS - len(workers), 0)),
        )

    def _remembered_names(self, records: dict[str, WorkerRecord], room: int) -> dict[str, str]:
        """Return the names of the ledger's peers that have not asked us for work, the most accepted first."""
        status = self._node.activity.status
        names = self._names.read()
        absent = [peer.id for peer in (status.peers if status else ()) if peer.id not in records]
        named = [peer for peer in absent if names.get(peer)]
        return {peer: names[peer] for peer in named[:room]}

    def _worker_speeds(self) -> dict[str, float]:
        reputations = self._collector.lease_table.reputations
        throughputs = {worker: reputations[worker].throughput for worker in self._worker_activity.records}
        return {worker: speed.seconds_per_answer for worker, speed in throughputs.items() if speed.is_timed}

    def _ranked_workers(self, records: dict[str, WorkerRecord], connected: set[str]) -> list[str]:
        """List the known workers: the connected first, then by accepted work, then the last heard."""
        status = self._node.activity.status
        # A worker that we expect, and that is connected but has not asked yet, is loading the model.
        expected = [peer.id for peer in (status.peers if status else ())]
        loading = connected.intersection([*expected, *self._collector.lease_server.eval_queue.local_workers])
        known = (records.keys() | loading) - set(self._run.state.trainers)
        reputations = self._collector.lease_table.reputations

        def rank(worker: str) -> tuple[bool, bool, float]:
            is_connected = worker in connected
            recency = 0 if is_connected else -records[worker].heard_at
            return not is_connected, not reputations.has_accepted_work(worker), recency

        return sorted(sorted(known), key=rank)

    def _worker_status(self, worker: str, record: WorkerRecord | None, now: float) -> WorkerStatus:
        if record is None:
            return WorkerStatus(id=worker, is_connected=True)
        reputation = self._collector.lease_table.reputations[worker]
        throughput = reputation.throughput
        failing = self._collector.pending_bans.get(worker)
        if failing is None:
            failing = _why_failing(reputation)
        return WorkerStatus(
            id=worker,
            profile=record.profile,
            is_connected=record.is_connected,
            is_ready=record.has_asked and self._run.state.may_work(worker),
            behind=record.versions_behind,
            owes=record.open_leases,
            is_overdue=_is_overdue(throughput, record.open_leases, now),
            failing=None if failing is None else str(failing),
            seconds_a_group=throughput.seconds_per_answer if throughput.longest_wait else None,
            since_heard=now - record.heard_at,
            since_answer=None if record.answered_at is None else now - record.answered_at,
        )

    def _disk_usage(self) -> Disk | None:
        with suppress(OSError):
            usage = shutil.disk_usage(self._run.path)
            needed = _NEEDED_DISK_IN_VERSIONS * self._run.manifest.model.start.size
            return Disk(free=usage.free, total=usage.total, needed=needed)
        return None


def _is_overdue(throughput: Throughput, open_leases: int, now: float) -> bool:
    """Return whether a worker's open leases are taking much longer than is usual for it."""
    if not open_leases:
        return False
    timeout = UNTIMED_TIMEOUT
    if throughput.longest_wait:
        usual = max(throughput.seconds_for(open_leases), throughput.longest_wait)
        timeout = max(TIMEOUT_FACTOR * usual, MIN_OVERDUE_SECONDS)
    return now - throughput.busy_since > timeout


def _why_failing(reputation: Reputation) -> DiscardReason | None:
    """Return the reason for a suspect worker's latest failed proof, or None if it is not suspect."""
    suspicion = reputation.suspicion
    answers = reputation.suspicious_answers
    if not (suspicion.rejections or (answers and suspicion.proven)):
        return None
    reasons = (verdict.discard_reason for _, verdict in reversed(answers) if verdict.rejected)
    return next(reasons, DiscardReason.INCONCLUSIVE)
