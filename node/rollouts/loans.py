"""The board's records: a slot's place, the leases that are out on it, and their answers."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from ...swarm.wire import Signed
from ..records import Completion, Exhibit, Group, Job, Lease, Slot
from .pace import Forecast


@dataclass(eq=False)
class Loan:
    lease: Lease
    signed: Signed
    issued: float
    forecast: Forecast
    held: int
    """How many leases its worker had in hand, once it had this offer."""
    trusted: bool
    """Whether its worker is proven, or was when it took it and has failed no proof since."""
    awaited: bool = False
    """Whether the run counts on it to fill its slot."""
    answered: bool = False

    @cached_property
    def id(self) -> bytes:
        return self.signed.id


@dataclass(frozen=True, eq=False)
class Delivery:
    """An answer that waits for its verdict."""

    loan: Loan
    answer: Signed
    completions: tuple[Completion, ...]
    is_late: bool
    """Whether it came after its step's groups may have been published, and so may be a copy."""

    @property
    def worker(self) -> str:
        return self.loan.lease.worker

    @property
    def exhibit(self) -> Exhibit:
        return Exhibit(lease=self.loan.signed, answer=self.answer)


@dataclass(eq=False)
class Place:
    slot: Slot
    job: Job
    """That of the turn that is to be sampled."""
    has_episodes: bool = False
    policy_hash: bytes | None = None
    """Of the slot's version."""
    past: Group | None = None
    """The episodes before this turn."""
    loans: dict[str, Loan] = field(default_factory=dict)
    group: Group | None = None
    """This turn's verified answer. Once `is_done`, the whole of the slot's rollouts."""
    is_done: bool = False
    contested: bool = False
    """A worker that was counted on has failed it, so nobody holds it alone again."""
    doubts: int = 0
    """How many of its answers failed that may be honest."""
    kept_until: float = math.inf
    """For how long it may be kept for workers that would finish it sooner."""

    def __post_init__(self) -> None:
        self.first_job = self.job

    def reopen(self, job: Job, past: Group | None) -> None:
        self.job, self.past, self.group, self.is_done = job, past, None, False
        self.loans, self.contested, self.doubts, self.kept_until = {}, False, 0, math.inf

    @property
    def turn(self) -> int:
        return len(self.past.turns) if self.past else 0

    @property
    def awaited(self) -> list[Loan]:
        return [loan for loan in self.loans.values() if loan.awaited]

    @property
    def trusted_holders(self) -> int:
        return sum(loan.trusted for loan in self.loans.values())
