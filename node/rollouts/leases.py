"""A trainer's records of the leases that it has issued, and of the answers that came back."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from cachetools import FIFOCache

from ...swarm.wire import MIB, Signed
from ..records import Completion, Lease, SignedAnswer
from .throughput import Forecast

MAX_RECORDS = 1 << 14
MAX_RECORD_BYTES = 128 * MIB
MAX_ANSWER_AGE = 64
"""For how many steps a lease may still be answered. Verifying an answer means going back to its version."""


@dataclass(eq=False)
class LeaseRecord:
    """One issued lease, and what has become of it."""

    lease: Lease
    """With its whole prompts, even if those of `signed` are shortened."""
    signed: Signed
    issued_at: float
    forecast: Forecast
    worker_load: int
    """How many unanswered leases its worker had, counting this one and those issued with it."""
    is_trusted: bool
    """Whether its worker is trusted, or was when it took the lease and has failed no proof since."""
    sequences: tuple[bytes, ...] = ()
    """Those that the shortened prompts continue."""
    is_awaited: bool = False
    """Whether the run counts on it to fill its slot. Only `SlotTable` sets this."""
    is_answered: bool = False
    has_sent_sequences: bool = False

    @cached_property
    def id(self) -> bytes:
        """The hash by which workers name the lease."""
        return self.signed.id


@dataclass(frozen=True, eq=False)
class PendingAnswer:
    """An answer that waits for its verdict."""

    record: LeaseRecord
    answer: Signed
    completions: tuple[Completion, ...]
    is_late: bool
    """Whether it came after its step's groups may have been published, and so may be a copy."""

    @property
    def worker(self) -> str:
        """The id of the worker that sent it."""
        return self.record.lease.worker

    @property
    def signed_answer(self) -> SignedAnswer:
        """The signed lease and the signed answer, from which anyone can verify the work again."""
        return SignedAnswer(lease=self.record.signed, answer=self.answer, sequences=self.record.sequences)


class IssuedLeases:
    """The leases that may still be answered, and among them the *outstanding* ones.

    A lease is outstanding if it was scheduled for a trusted worker, which has neither answered it nor timed
    out. Leases on probation never are.
    """

    def __init__(self) -> None:
        self._recent = FIFOCache[bytes, LeaseRecord](MAX_RECORD_BYTES, _size_of)
        """By lease id."""
        self._outstanding: dict[str, list[LeaseRecord]] = {}
        """By worker. No list is empty."""
        self._first_overdue = math.inf
        """No outstanding lease is overdue before this time, which spares most calls a search."""

    def add(self, record: LeaseRecord) -> None:
        """Remember a new lease, and forget the oldest if there are too many."""
        self._recent[record.id] = record
        if len(self._recent) > MAX_RECORDS:  # The cache itself limits only the bytes.
            self._recent.popitem()

    def find(self, worker: str, lease_id: bytes) -> LeaseRecord | None:
        """Return the record of a lease, if we remember it and it is this worker's."""
        record = self._recent.get(lease_id)
        if record is None:  # An outstanding lease counts even if newer ones have pushed it out.
            return next((record for record in self.outstanding(worker) if record.id == lease_id), None)
        return record if record.lease.worker == worker else None

    def retire(self, committed: int) -> None:
        """Forget the leases up to step `committed`, unless they are unanswered and recent enough."""
        for record in list(self._recent.values()):
            kept_steps = 0 if record.is_answered else MAX_ANSWER_AGE
            if record.lease.slot.step + kept_steps <= committed:
                del self._recent[record.id]

    def clear(self) -> None:
        """Forget every lease."""
        self._recent.clear()
        self._outstanding.clear()

    def add_outstanding(self, worker: str, records: Sequence[LeaseRecord]) -> None:
        """Start waiting for leases that were issued together, and so become overdue together."""
        self._outstanding.setdefault(worker, []).extend(records)
        self._first_overdue = min(self._first_overdue, records[0].forecast.overdue)

    def outstanding(self, worker: str) -> Sequence[LeaseRecord]:
        """Return the worker's outstanding leases."""
        return self._outstanding.get(worker, ())

    def outstanding_counts(self) -> dict[str, int]:
        """Count the outstanding leases of each worker that has any."""
        return {worker: len(records) for worker, records in self._outstanding.items()}

    def pop_outstanding(self, worker: str) -> Sequence[LeaseRecord]:
        """Stop waiting for a worker, and return the leases that were outstanding."""
        return self._outstanding.pop(worker, ())

    def mark_answered(self, record: LeaseRecord) -> None:
        """Record that a lease was answered, so that it is not outstanding."""
        record.is_answered = True
        worker = record.lease.worker
        if remaining := [other for other in self.pop_outstanding(worker) if other is not record]:
            self._outstanding[worker] = remaining

    def busy_workers(self) -> Collection[str]:
        """Return the workers that have outstanding leases."""
        return self._outstanding.keys()

    def overdue_workers(self, now: float) -> list[str]:
        """Return the workers that have an outstanding lease past its timeout."""
        if now <= self._first_overdue:
            return []
        deadlines = {
            worker: min(record.forecast.overdue for record in records)
            for worker, records in self._outstanding.items()
        }
        self._first_overdue = min(deadlines.values(), default=math.inf)
        return [worker for worker, deadline in deadlines.items() if now > deadline]


def _size_of(record: LeaseRecord) -> int:
    """Estimate the bytes that a record keeps alive."""
    return min(len(record.signed.body) + sum(map(len, record.sequences)), MAX_RECORD_BYTES)
