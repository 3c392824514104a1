"""What a trainer has learned of each worker, and how much work that earns it."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from cachetools import FIFOCache

from ...verify import Evidence, Suspicion, Tolerance
from ..records import MAX_EVIDENCE_ANSWERS, Contribution, SignedAnswer
from .throughput import Throughput
from .verification import GroupVerdict

FIRST_BACKOFF_SECONDS = 5.0
"""After a rejected proof, a worker gets no work for this long. The delay doubles with each rejection."""
MAX_BACKOFF_SECONDS = 600.0
_MAX_DOUBLINGS = 16
SENIOR_QUOTA = 32
"""A quota above this raises a worker's rank no further."""
_OUTRANK_FACTOR = 4
MAX_NEW_WORKERS = 2048
MAX_ESTABLISHED_WORKERS = 65536
_RECENT_TOKENS = 512
_RECENT_GROUPS = 8
"""`recent_error` reaches back about this many groups or `_RECENT_TOKENS` tokens, whichever is less."""

ACTIVE_SECONDS = 15.0
"""For how long after its last request a worker counts as active."""
ASKING_SECONDS = 1.0
"""For how long after its last request a worker counts as ready to take work."""
_MAX_RECENT_WORKERS = 1 << 14


@dataclass
class Reputation:
    """What one trainer knows of one worker."""

    quota: int = 1
    """How many leases it may hold unanswered. Each accepted group adds one."""
    is_trusted: bool = False
    """Whether the run counts on it: its last work was good, and it has not timed out since."""
    suspicion: Suspicion = Suspicion()  # noqa: RUF009 (frozen)
    """Its cheat score."""
    suspicious_answers: deque[tuple[SignedAnswer, GroupVerdict]] = field(
        default_factory=lambda: deque(maxlen=MAX_EVIDENCE_ANSWERS)
    )
    """The answers that raised the suspicion since it was last zero. They are the evidence for a ban."""
    recent_error: float = 0.0
    """A running mean of its logit errors, leaving out the groups that were rejected."""
    backoff_until: float = 0.0
    """It gets no lease before this time."""
    largest_answer: int = 0
    """The most bytes that an answer to any of its leases can have."""
    throughput: Throughput = field(default_factory=Throughput)
    takes_prefixes: bool = True
    """Whether its release understands a lease whose prompts are shortened."""
    extra_leases: int = 0
    """How many leases it was at work on, when it last asked, beyond those that the run waits for."""

    def outranks(self, other: "Reputation") -> bool:
        """Return whether, when idle, it may repeat the other's work, so that new keys delay no slot."""
        return min(self.quota, SENIOR_QUOTA) >= _OUTRANK_FACTOR * other.quota

    def halve_quota(self) -> None:
        """Penalise it for a late lease that another worker had to repeat."""
        self.quota = max(self.quota // 2, 1)

    def revoke_trust(self) -> None:
        """Put it back on probation, because it lost a lease, timed out or gave an inconclusive proof."""
        self.halve_quota()
        self.is_trusted = False

    def record_verdict(
        self, answer: SignedAnswer, verdict: GroupVerdict, tolerance: Tolerance, now: float
    ) -> None:
        """Update the cheat score, the quota and the trust for the verdict on one answer."""
        before = self.suspicion
        self.suspicion = before.after(verdict.evidence, tolerance)
        if self.suspicion.exceeds(before):
            self.suspicious_answers.append(
                (answer, GroupVerdict(verdict.discard_reason, evidence=verdict.evidence))
            )
        elif self.suspicion == Suspicion():
            self.suspicious_answers.clear()

        if not verdict.rejected:
            pooled = Evidence.pool(verdict.evidence)
            weight = min(max(len(pooled) / _RECENT_TOKENS, 1 / _RECENT_GROUPS), 1.0)
            self.recent_error += weight * (pooled.logit_error - self.recent_error)

        if verdict.discard_reason is None:
            self.quota += 1
            self.is_trusted = not self.suspicion.rejections
        elif verdict.rejected:
            self.quota = 1
            self.is_trusted = False
            backoff = FIRST_BACKOFF_SECONDS * 2 ** min(before.rejections, _MAX_DOUBLINGS)
            self.backoff_until = now + min(backoff, MAX_BACKOFF_SECONDS)
        else:
            self.revoke_trust()

    def reassess(self, tolerance: Tolerance) -> None:
        """Compute the cheat score again from the kept answers, under another tolerance."""
        self.suspicion = Suspicion()
        for _, verdict in self.suspicious_answers:
            self.suspicion = self.suspicion.after(verdict.evidence, tolerance)
        # A ban cannot hold more answers than this, so these can never prove one.
        if not self.suspicion.proven and len(self.suspicious_answers) == MAX_EVIDENCE_ANSWERS:
            self.clear_suspicion()

    def clear_suspicion(self) -> None:
        """Set the cheat score to zero, and drop its evidence."""
        self.suspicion = Suspicion()
        self.suspicious_answers.clear()


class Reputations:
    """The reputations of all workers, starting from the ledger's credit.

    An *established* worker is one that has had work accepted. These are kept apart from new ones, so that no
    number of new keys can push one of them out.
    """

    def __init__(self, credit: Iterable[Contribution] = ()) -> None:
        self._new = FIFOCache[str, Reputation](MAX_NEW_WORKERS)
        self._established = FIFOCache[str, Reputation](MAX_ESTABLISHED_WORKERS)
        for contribution in credit:
            if contribution.accepted:
                reputation = Reputation(quota=1 + contribution.accepted, is_trusted=True)
                self._established[contribution.peer] = reputation

    def __getitem__(self, worker: str) -> Reputation:
        """Return a worker's reputation. An unknown one's is blank, and is kept only by `store`."""
        try:
            return self._established[worker]  # The scheduler does this very often, and `get` is slower.
        except KeyError:
            return self._new.get(worker) or Reputation()

    def has_accepted_work(self, worker: str) -> bool:
        """Return whether the worker has had work accepted, even if it is not trusted at present."""
        return worker in self._established

    def has_other_established_worker(self, worker: str) -> bool:
        """Return whether any worker but this one has had work accepted."""
        if worker in self._established:
            return len(self._established) > 1
        return len(self._established) > 0

    def store(self, worker: str, reputation: Reputation) -> None:
        """Keep a worker's reputation. If there are too many, the one that was stored longest ago goes."""
        is_established = reputation.is_trusted or worker in self._established
        self.forget(worker)
        cache = self._established if is_established else self._new
        cache[worker] = reputation

    def forget(self, worker: str) -> None:
        """Drop a worker's reputation."""
        self._new.pop(worker, None)
        self._established.pop(worker, None)

    def forget_errors(self) -> None:
        """Drop all that was measured of workers' arithmetic, since the run's numerics have changed."""
        for reputation in itertools.chain(self._new.values(), self._established.values()):
            reputation.clear_suspicion()
            reputation.recent_error = 0.0


class RecentWorkers:
    """The workers that have lately asked for work."""

    def __init__(self) -> None:
        self._last_request: OrderedDict[str, float] = OrderedDict()
        """By worker, the oldest first."""

    def note_request(self, worker: str, now: float) -> None:
        """Record that a worker has asked for work."""
        self._last_request[worker] = now
        self._last_request.move_to_end(worker)

    def active(self, now: float) -> Collection[str]:
        """Return the workers that asked within `ACTIVE_SECONDS`, and forget the others."""
        times = self._last_request
        while times and (
            now - next(iter(times.values())) > ACTIVE_SECONDS or len(times) > _MAX_RECENT_WORKERS
        ):
            times.popitem(last=False)
        return times.keys()

    def asking(self, now: float) -> Iterator[str]:
        """Yield the workers that asked within `ASKING_SECONDS`, the latest first."""
        times = self._last_request
        return itertools.takewhile(lambda worker: now - times[worker] <= ASKING_SECONDS, reversed(times))

    def forget(self, worker: str) -> None:
        """Forget a worker's last request."""
        self._last_request.pop(worker, None)
