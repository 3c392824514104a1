"""Polling peers for the live state that a dashboard shows.

`TrainerPoller` asks a joint run's trainers for their reports, and `LearnerPoller` asks a share run's learners
for their statuses. Any member of a run may poll, even a read-only one. Both publish an immutable
`LiveReports`, and both slow down by `_backoff_seconds`.
"""

import asyncio
import itertools
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...swarm.errors import RefusalCode, Refused, SwarmError
from ..report.live import (
    LEARNER_STATUS,
    MAX_LEARNERS,
    REPORT,
    LearnerStatus,
    LiveReports,
    PolledLearner,
    TrainerReport,
)
from ..run.protocol import ManifestRequest
from ..run.stop_record import StopCause

if TYPE_CHECKING:
    from ..peer.node import Node

POLL_SECONDS = 1.0
"""The time between two calls to a peer that answers."""
SILENCE_TIMEOUT = 6.0
"""How long a peer may hang or refuse before it counts as silent. A lost connection counts at once."""
MAX_REPORT_AGE_SECONDS = 30.0
"""How long a trainer's last report is still shown, while it says that it is too busy to give another."""

MAX_BUSY_BACKOFF_SECONDS = 8.0
"""The longest delay for a trainer that says that it is busy."""
MAX_NEIGHBOUR_BACKOFF_SECONDS = 4.0
"""The longest delay for a failing learner that is our neighbour, since it may only be loading its model."""
MAX_BACKOFF_SECONDS = 60.0
"""The longest delay for any other failing learner."""
_MAX_DOUBLINGS = 8
"""More than any delay needs to reach its limit. It keeps the power of two from overflowing."""

ROUND_SECONDS = 0.5
"""Learners are polled in rounds of this length, each of which starts at most `CALLS_PER_ROUND` calls."""
CALLS_PER_ROUND = 8

log = logging.getLogger(__name__)


class TrainerPoller:
    """A poller of every trainer of a joint run, with one task for each, so that none can delay another."""

    def __init__(self, node: "Node", clock: Callable[[], float] = time.monotonic) -> None:
        self._node = node
        self._me = node.id
        self._clock = clock
        self._reports: dict[str, tuple[TrainerReport, float]] = {}
        """Each trainer's last report, and the time at which it arrived."""
        self._answered_at: dict[str, float] = {}
        self._stops: dict[str, StopCause] = {}
        self._busy: set[str] = set()
        self._deadlines: dict[str, float] = {}
        """When each trainer will count as silent, unless it answers first."""
        self._addresses: dict[str, str] = {}
        self._latest = LiveReports(me=self._me)

    def live_reports(self) -> LiveReports:
        """Return the latest reports. Any thread may call this."""
        return self._latest

    async def run(self) -> None:
        """Poll the run's trainers, including any that join later, until cancelled."""
        polls: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                for trainer in self._node.run.state.trainers:
                    if trainer not in polls or polls[trainer].done():
                        self._deadlines[trainer] = self._clock() + SILENCE_TIMEOUT
                        polls[trainer] = tasks.create_task(self._poll(trainer))
                self._addresses = _known_addresses(self._node)
                self._publish()
                await asyncio.sleep(POLL_SECONDS)

    async def _poll(self, trainer: str) -> None:
        """Poll one trainer for as long as it is a trainer, backing off while it says that it is busy."""
        node = self._node
        has_answered = False
        busy_replies = 0
        while trainer in node.run.state.trainers:
            is_busy = False
            try:
                if (report := await self._request_report(trainer)) is not None:
                    self._record(trainer, report)
                    has_answered = True
            except Refused as refusal:
                log.debug("no report from %s: %r", trainer, str(refusal))
                is_busy = refusal.code in (RefusalCode.RATE_LIMITED, RefusalCode.OVERLOADED)
            except SwarmError as error:
                log.debug("no report from %s: %r", trainer, str(error))
                if has_answered:  # Otherwise we may only not have found its address yet.
                    self._deadlines[trainer] = self._clock()
                if not node.run.state.ended:
                    node.discovery.refresh_soon()
            except Exception:  # A dashboard must never stop the node that it watches.
                log.exception("no report from %s", trainer)

            busy_replies = busy_replies + 1 if is_busy else 0
            delay = _backoff_seconds(POLL_SECONDS, busy_replies, MAX_BUSY_BACKOFF_SECONDS)
            if is_busy:  # It is alive, so our own delay must not make it look silent.
                self._deadlines[trainer] = self._clock() + delay + SILENCE_TIMEOUT
                has_answered = True
                self._busy.add(trainer)
            else:
                self._busy.discard(trainer)
            self._publish()
            # The jitter keeps many dashboards from returning to a busy trainer together.
            await asyncio.sleep(random.uniform((POLL_SECONDS + delay) / 2, delay))

    def _record(self, trainer: str, report: TrainerReport) -> None:
        self._reports[trainer] = (report, self._clock())
        self._answered_at[trainer] = time.time()
        self._deadlines[trainer] = self._clock() + SILENCE_TIMEOUT
        if report.stopping is None:
            self._stops.pop(trainer, None)
        else:
            self._stops[trainer] = StopCause.parse(report.stopping)

    async def _request_report(self, trainer: str) -> TrainerReport | None:
        """Ask a trainer for its report. Returns None if it is this node, and does not serve reports yet."""
        node = self._node
        if trainer == self._me and not node.handles(REPORT):
            return None
        return await node.call(trainer, REPORT, ManifestRequest(run=node.run.id))

    def _current_stops(self) -> dict[str, StopCause]:
        """Return why trainers stopped, without any end that the run has since been taken beyond."""
        state = self._node.run.state
        steps = {trainer: report.step for trainer, (report, _) in self._reports.items()}
        last_step = max([state.step, *steps.values()])
        return {
            trainer: cause
            for trainer, cause in self._stops.items()
            if trainer in state.trainers and (cause is not StopCause.ENDED or steps[trainer] == last_step)
        }

    def _publish(self) -> None:
        node = self._node
        now = self._clock()
        trainers = node.run.state.by_seniority
        stops = self._current_stops()
        silent = frozenset(stops).union(
            trainer
            for trainer in trainers
            if trainer != self._me and self._deadlines.get(trainer, math.inf) <= now
        )
        fresh = {
            trainer: report
            for trainer, (report, arrived_at) in self._reports.items()
            if now - arrived_at < MAX_REPORT_AGE_SECONDS and trainer not in silent
        }
        self._latest = LiveReports(
            reports={trainer: fresh[trainer] for trainer in trainers if trainer in fresh},
            busy=frozenset(self._busy.intersection(trainers) - silent),
            silent=silent,
            addresses=self._addresses,
            me=self._me,
            doing=node.activity.now.text,
            profile=node.profile,
            stops=stops,
            answered_at=dict(self._answered_at),
            is_shut_out=_is_shut_out(node),
        )


@dataclass
class _PollState:
    """How our calls to one learner have gone."""

    status: LearnerStatus | None = None
    answered_at: float = 0.0
    waiting_since: float = 0.0
    """When we began to wait for its next step."""
    has_stepped: bool = False
    """Whether it has made a step since it began to answer."""
    failures: int = 0
    """The number of calls in a row that have failed."""
    last_call_ended_at: float = -math.inf
    calling_since: float | None = None
    """When the call in progress began, or None if there is none."""

    def is_silent(self, now: float) -> bool:
        """Return whether the last call failed, or the current one hangs."""
        is_hanging = self.calling_since is not None and now - self.calling_since >= SILENCE_TIMEOUT
        return is_hanging or self.failures > 0

    def record(self, status: LearnerStatus, now: float) -> None:
        """Record an answer. The wait for a step restarts if the learner is new, is back, or has made one."""
        if self.status is None or self.failures:
            self.waiting_since = now
            self.has_stepped = False
        elif status.step != self.status.step:
            self.waiting_since = now
            self.has_stepped = True
        self.status = status
        self.answered_at = now
        self.failures = 0


class LearnerPoller:
    """A poller of up to `MAX_LEARNERS` learners of a share run, at a bounded rate.

    No ledger lists all learners, so it also discovers them from each other's statuses.
    """

    def __init__(self, node: "Node", clock: Callable[[], float] = time.monotonic) -> None:
        self._node = node
        self._me = node.id
        self._watched = node.run.manifest.trainer
        """The learner whose ledger the dashboard reads."""
        self._clock = clock
        self._states: dict[str, _PollState] = {}
        self._latest = LiveReports(me=self._me)

    def live_reports(self) -> LiveReports:
        """Return the latest statuses. Any thread may call this."""
        return self._latest

    async def run(self) -> None:
        """Poll learners in rounds, until cancelled."""
        calls: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._states = {peer: self._states.get(peer) or _PollState() for peer in self._choose_peers()}
                for peer in calls.keys() - self._states.keys():
                    calls.pop(peer).cancel()
                for peer in self._due_peers()[:CALLS_PER_ROUND]:
                    self._states[peer].calling_since = self._clock()
                    calls[peer] = tasks.create_task(self._request_status(peer, self._states[peer]))
                await asyncio.sleep(ROUND_SECONDS)
                self._publish()

    def _choose_peers(self) -> list[str]:
        """Choose the learners to poll.

        Anyone can make up keys, so peers that a status merely names come after those we know directly.
        """
        run_status = self._node.activity.status
        statuses = {peer: state.status for peer, state in self._states.items() if state.status is not None}
        answering = (peer for peer in statuses if not self._states[peer].failures)
        in_ledger = [peer.id for peer in run_status.peers] if run_status else []
        # Every learner's first sender, then every learner's second, so that no one list fills the places.
        sender_ranks = itertools.zip_longest(*(status.senders for status in statuses.values()))
        candidates = itertools.chain(
            [self._watched],
            answering,
            in_ledger[: MAX_LEARNERS // 2],
            sorted(self._node.discovery.holders),
            statuses,
            (sender.peer for rank in sender_ranks for sender in rank if sender is not None),
        )
        chosen: dict[str, None] = {}
        for peer in candidates:
            if len(chosen) == MAX_LEARNERS:
                break
            chosen[peer] = None
        return list(chosen)

    def _due_peers(self) -> list[str]:
        """List the learners that are due for a call: the watched one, then those that have waited longest."""
        now = self._clock()
        neighbours = self._node.discovery.holders

        def longest_delay(peer: str) -> float:
            if peer == self._watched:
                return POLL_SECONDS
            return MAX_NEIGHBOUR_BACKOFF_SECONDS if peer in neighbours else MAX_BACKOFF_SECONDS

        def is_due(peer: str, state: _PollState) -> bool:
            delay = _backoff_seconds(POLL_SECONDS, state.failures, longest_delay(peer))
            return state.calling_since is None and now - state.last_call_ended_at >= delay

        due = (peer for peer, state in self._states.items() if is_due(peer, state))
        return sorted(due, key=lambda peer: (peer != self._watched, self._states[peer].last_call_ended_at))

    async def _request_status(self, peer: str, state: _PollState) -> None:
        node = self._node
        try:
            request = ManifestRequest(run=node.run.swarm)
            if peer != self._me:
                status = await node.network.call(peer, LEARNER_STATUS, request)
                state.record(status, self._clock())
            elif node.handles(LEARNER_STATUS):
                status = await node.call(peer, LEARNER_STATUS, request)
                state.record(status, self._clock())
        except SwarmError as error:
            log.debug("no status from %s: %r", peer, str(error))
            state.failures += 1
        except Exception:  # A dashboard must never stop the node that it watches.
            log.exception("no status from %s", peer)
            state.failures += 1
        state.calling_since = None
        state.last_call_ended_at = self._clock()

    def _publish(self) -> None:
        now = self._clock()
        self._latest = LiveReports(
            learners={
                peer: PolledLearner(
                    state.status,
                    age=now - state.answered_at,
                    waited=now - state.waiting_since,
                    has_stepped=state.has_stepped,
                )
                for peer, state in self._states.items()
                if state.status is not None
            },
            silent=frozenset(peer for peer, state in self._states.items() if state.is_silent(now)),
            addresses=_known_addresses(self._node),
            me=self._me,
        )


def _backoff_seconds(interval: float, failures: int, longest: float) -> float:
    """Return the delay between polls: `interval`, doubled for each failure in a row, up to `longest`."""
    return min(interval * 2 ** min(failures, _MAX_DOUBLINGS), longest)


def _is_shut_out(node: "Node") -> bool:
    try:
        node.run.require_access(node.id)
    except Refused:
        return True
    return False


def _known_addresses(node: "Node") -> dict[str, str]:
    """Map each peer to the first address that this node knows for it."""
    addresses = [*node.discovery.addresses, *node.discovery.neighbour_addresses]
    return {address.peer: str(address.without_peer) for address in reversed(addresses)}
