"""What a trainer has lately heard from each worker. It decides nothing. Pure: time is an argument."""

from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass

from ..run.profile import Profile

MAX_CALLERS = 8192


@dataclass
class Caller:
    heard: float
    """When it last gave a sign of life."""
    profile: Profile = Profile()  # noqa: RUF009 (frozen)
    behind: int = 0
    """By how many versions it trailed the ledger when it took work, until it shows that it has caught up."""
    has_asked: bool = False
    """For work, since it connected."""
    is_connected: bool = True
    owes: int = 0
    answered: float | None = None


class Register:
    def __init__(self, is_dear: Callable[[str], bool]) -> None:
        """No crowd of new keys pushes out a worker that `is_dear`."""
        self._is_dear = is_dear
        self._dear: OrderedDict[str, Caller] = OrderedDict()
        self._others: OrderedDict[str, Caller] = OrderedDict()

    @property
    def callers(self) -> dict[str, Caller]:
        return {**self._others, **self._dear}

    def asked(self, worker: str, profile: Profile, holding: int, now: float) -> None:
        caller = self._dear.pop(worker, None) or self._others.pop(worker, None) or Caller(now)
        if profile.version != caller.profile.version:
            caller.behind = 0
        caller.heard, caller.profile, caller.owes = now, profile, holding
        caller.has_asked = caller.is_connected = True
        kept = self._dear if self._is_dear(worker) else self._others
        kept[worker] = caller
        if len(kept) > MAX_CALLERS:
            kept.popitem(last=False)

    def lent(self, worker: str, leases: int, step: int) -> None:
        if caller := self._find(worker):
            if not caller.owes and caller.profile.version is not None:
                caller.behind = max(step - caller.profile.version, 0)
            caller.owes += leases

    def answered(self, worker: str, now: float) -> None:
        if caller := self._find(worker):
            caller.heard = caller.answered = now
            caller.owes, caller.behind = max(caller.owes - 1, 0), 0

    def heard(self, worker: str, now: float) -> None:
        if caller := self._find(worker):
            caller.heard = now

    def look(self, connected: Container[str], now: float) -> None:
        """A worker that comes back may have started afresh, and be loading the model."""
        for worker, caller in self.callers.items():
            if worker not in connected:
                caller.is_connected, caller.has_asked, caller.owes = False, False, 0
            elif not caller.is_connected:
                caller.is_connected, caller.heard = True, now

    def _find(self, worker: str) -> Caller | None:
        return self._dear.get(worker) or self._others.get(worker)
