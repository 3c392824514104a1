"""Choosing which slots a trusted worker gets.

Each slot goes to the worker that would finish it first. So the most urgent slots go to the fastest workers,
slow workers get later ones, and near the end of a step a slow worker gets none.

The *head* step is the one that the trainer waits for. Only its slots get *backup* leases, which repeat the
job of a worker that is slow or late.

An episode's next job is kept for a moment for the worker that has its earlier turns in its KV cache.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cached_property

from .leases import IssuedLeases, LeaseRecord
from .reputation import RecentWorkers, Reputation, Reputations
from .slots import JobState, SlotTable
from .throughput import MIN_TIMEOUT, TIMEOUT_FACTOR, Throughput, Workload

MAX_HELD = 256
"""The most unanswered leases that a worker may have from one trainer."""
RETIME_AFTER = 8
"""A worker that is too slow for any slot is timed again after this many times its own time for a lease."""
_ENOUGH_HOLDERS = 2
"""A contested slot that has more trusted holders than this is given only to idle workers."""
CACHE_HOLDER_SECONDS = 1.0
"""For how long a job is kept for the worker that has its cache."""
_CACHE_WORTH = 2
"""It is kept only if that worker would take at most this many times as long as the quickest."""
_SCHEDULE_SECONDS = 0.25
"""For how long a schedule is reused if no slot changes. Its estimates of the workers age meanwhile."""


class Scheduler:
    """The source of the current `Schedule`. It caches one, since every waiting worker asks for it."""

    def __init__(self, reputations: Reputations, leases: IssuedLeases, workers: RecentWorkers) -> None:
        self._reputations = reputations
        self._leases = leases
        self._workers = workers
        self._cached: Schedule | None = None
        self._head_step = 0
        self._head_since = math.inf
        self._step_seconds = 0.0
        """For how long the step before `_head_step` was the head."""

    def invalidate(self) -> None:
        """Drop the cached schedule. `SlotTable` calls this at each change."""
        self._cached = None

    def schedule(self, slots: SlotTable, now: float) -> "Schedule":
        """Return a schedule of the slots as they are."""
        head_step = slots.head_step
        if head_step != self._head_step:
            self._step_seconds = max(now - self._head_since, 0)
            self._head_step = head_step
            self._head_since = now
        if self._cached is None or abs(now - self._cached.made_at) > _SCHEDULE_SECONDS:
            owed = dict.fromkeys(self._workers.asking(now), 0) | self._leases.outstanding_counts()
            self._cached = Schedule(
                slots.by_urgency(), head_step, self._step_seconds, self._reputations, owed, now
            )
        return self._cached


class Schedule:
    """A snapshot of the slots and of the workers' loads, from which each worker's next slots are chosen.

    Many workers may be waiting for work, so finding that there is none for one of them must be quick.
    """

    def __init__(
        self,
        states: Iterable[JobState],
        head_step: int,
        step_seconds: float,
        reputations: Reputations,
        owed: Mapping[str, int],
        now: float,
    ) -> None:
        """`states` has the most urgent first. `owed` counts the leases of each worker at work or asking."""
        self.made_at = now
        self.wanted: list[JobState] = []
        """The open slots that nobody is counted on to fill, the most urgent first."""
        self._in_flight: list[tuple[JobState, list[LeaseRecord]]] = []
        """The slots of the head step that wait for an answer, each with its awaited leases."""
        self._kept_for = defaultdict[str | None, list[JobState]](list)
        """The open jobs that wait for the worker that has their cache, by that worker."""
        self._head_step = head_step
        self._step_seconds = step_seconds
        self._reputations = reputations
        self._owed = owed
        for state in states:
            if not state.is_open:
                continue
            records = state.awaited
            if not records and self._keep_for_cache_holder(state):
                self._kept_for[state.cache_holder].append(state)
            elif not records:
                self.wanted.append(state)
            elif state.slot.step == head_step and not any(record.is_answered for record in records):
                self._in_flight.append((state, records))

    def workload(self, worker: str, owed: int, now: float) -> Workload:
        """Estimate the load of a worker that has `owed` leases to answer."""
        own = self._reputations[worker].throughput
        return Workload.estimate(own, own if own.is_timed else self._median_throughput, owed, now)

    def choose(
        self, worker: str, workload: Workload, limit: int, own_jobs: Container[object], now: float
    ) -> list[JobState]:
        """Choose up to `limit` slots of one version for a worker, leaving out the jobs that it is running."""
        if limit <= 0:
            return []
        is_idle = not workload.owed
        wanted = [
            state
            for state in self.wanted
            if state.job.key not in own_jobs
            and (is_idle or not state.is_contested or state.trusted_holders <= _ENOUGH_HOLDERS)
        ]
        chosen: list[JobState] = []
        is_head_fully_issued = not wanted or wanted[0].slot.step > self._head_step
        if is_head_fully_issued:
            chosen = self._backups(workload, limit, own_jobs, now)
        if not chosen:
            chosen = self._fair_share(worker, workload, wanted, limit, now)
        if kept := [state for state in self._kept_for.get(worker, ()) if state.job.key not in own_jobs]:
            chosen = sorted([*kept, *chosen], key=lambda state: state.slot.step)[:limit]
        if not chosen and is_idle:
            if not wanted:
                chosen = self._outranked_by(self._reputations[worker])[:limit]
            elif self._is_in_time(workload, wanted[-1], now):
                chosen = [wanted[-1]]
        return [state for state in chosen if state.slot.version == chosen[0].slot.version]

    def choose_for_retiming(self, workload: Workload, now: float) -> list[JobState]:
        """Choose a slot that another will fill anyway, for a long idle worker that may have got faster."""
        if workload.owed:
            return []
        is_due = now - workload.busy_since > RETIME_AFTER * max(
            workload.throughput.seconds_for(1), MIN_TIMEOUT
        )
        return self.wanted[-1:] if is_due else []

    def _keep_for_cache_holder(self, state: JobState) -> bool:
        """Decide whether an unleased job waits for its cache holder. It does once, and only briefly."""
        if state.cache_holder is None or state.is_contested:
            return False
        now = self.made_at
        state.kept_until = min(state.kept_until, now + CACHE_HOLDER_SECONDS)
        holder = self._workloads.get(state.cache_holder)
        if holder is None or now >= state.kept_until:
            return False
        return holder.finish_time(1, now) - now <= _CACHE_WORTH * self._quickest_seconds

    def _backups(
        self, workload: Workload, limit: int, own_jobs: Container[object], now: float
    ) -> list[JobState]:
        """Choose slots whose holders will take, or are late by, 1.5 times as long as this worker needs.

        So a slot waits for three of this worker's leases at most, whatever speed its holder has shown.
        """

        def tolerated_delay(more: int) -> float:
            return max(TIMEOUT_FACTOR * (workload.finish_time(more, now) - now), MIN_TIMEOUT) / 2

        last_expected, first_due = self._forecast_bounds
        if max(last_expected - now, now - first_due) <= tolerated_delay(1):
            return []
        chosen: list[JobState] = []
        for state, records in self._in_flight:
            if len(chosen) >= limit:
                break
            delay = min(max(record.forecast.soonest - now, lateness(record, now)) for record in records)
            if state.job.key not in own_jobs and delay > tolerated_delay(len(chosen) + 1):
                chosen.append(state)
        return chosen

    def _fair_share(
        self, worker: str, workload: Workload, wanted: list[JobState], limit: int, now: float
    ) -> list[JobState]:
        """Choose the wanted slots that this worker would finish as soon as any other.

        The slots that an idle worker skips are reserved for the faster ones, but only for a while: those may
        ask for work and take little.
        """
        is_idle = not workload.owed
        if is_idle:
            for state in wanted:
                if now > state.reserved_until:
                    return [state]
        chosen: list[JobState] = []
        while len(chosen) < min(limit, len(wanted)):
            finish_time = workload.finish_time(len(chosen) + 1, now)
            index = len(chosen) + self._answered_by_others(
                worker, finish_time, len(wanted) - len(chosen), now
            )
            if is_idle and not chosen:
                deadline = now + max(TIMEOUT_FACTOR * (finish_time - now), MIN_TIMEOUT)
                for skipped in wanted[:index]:
                    skipped.reserved_until = min(skipped.reserved_until, deadline)
            if index >= len(wanted):
                break
            chosen.append(wanted[index])
        return chosen

    def _answered_by_others(self, worker: str, deadline: float, enough: int, now: float) -> int:
        """Count the slots that the other workers would answer before a deadline, stopping at `enough`."""
        count = 0
        for other, workload in self._workloads.items():
            if other != worker:
                count += workload.answers_before(deadline, now)
                if count >= enough:
                    break
        return count

    def _is_in_time(self, workload: Workload, state: JobState, now: float) -> bool:
        """Return whether the worker would answer before the trainer comes to the slot's step."""
        return workload.finish_time(1, now) - now < (state.slot.step - self._head_step) * self._step_seconds

    def _outranked_by(self, reputation: Reputation) -> list[JobState]:
        """Return the slots in flight all of whose holders this worker outranks."""
        holders = self._best_holders
        if not holders or not reputation.outranks(holders[0][0]):
            return []
        return [state for holder, state in holders if reputation.outranks(holder)]

    @cached_property
    def _workloads(self) -> dict[str, Workload]:
        """The load of each trusted worker that is at work or asking."""
        workloads = {}
        for worker, owed in self._owed.items():
            reputation = self._reputations[worker]
            if reputation.is_trusted:
                workloads[worker] = self.workload(worker, owed + reputation.extra_leases, self.made_at)
        return workloads

    @cached_property
    def _quickest_seconds(self) -> float:
        """How soon any worker would answer one more lease."""
        now = self.made_at
        return min(workload.finish_time(1, now) - now for workload in self._workloads.values())

    @cached_property
    def _median_throughput(self) -> Throughput:
        reputations = (self._reputations[worker] for worker in self._owed)
        trusted = (reputation.throughput for reputation in reputations if reputation.is_trusted)
        timed = [throughput for throughput in trusted if throughput.is_timed]
        timed.sort(key=lambda throughput: throughput.seconds_per_answer)
        return timed[len(timed) // 2] if timed else Throughput()

    @cached_property
    def _forecast_bounds(self) -> tuple[float, float]:
        """Among the head step's awaited leases, the last `soonest` time and the first `latest` one."""
        forecasts = [record.forecast for _, records in self._in_flight for record in records]
        last_expected = max((forecast.soonest for forecast in forecasts), default=-math.inf)
        first_due = min((forecast.latest for forecast in forecasts), default=math.inf)
        return last_expected, first_due

    @cached_property
    def _best_holders(self) -> list[tuple[Reputation, JobState]]:
        """Each slot in flight, after its holder with the highest quota. The lowest of those comes first."""
        pairs = []
        for state, records in self._in_flight:
            holders = (self._reputations[record.lease.worker] for record in records)
            pairs.append((max(holders, key=lambda holder: holder.quota), state))
        return sorted(pairs, key=lambda pair: pair[0].quota)


def lateness(record: LeaseRecord, now: float) -> float:
    """Return by how many seconds an answer is later than forecast. A very recent lease is never late."""
    return now - record.forecast.latest if now > record.issued_at + MIN_TIMEOUT else -math.inf
