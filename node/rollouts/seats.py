"""Which senders a learner spends its few connections and its room on. Time is the learner's own steps."""

from collections.abc import Iterable

IDLE_STEPS = 16
"""A sender of which nothing was taken for so many steps gives way to one that waits, for as many."""


class Seats:
    def __init__(self) -> None:
        self.turn = 0
        self._useful: dict[str, int] = {}
        """The turn at which each was seated or last of use."""
        self._evicted: dict[str, int] = {}

    def seat(self, peer: str) -> None:
        self._useful[peer] = self.turn

    def leave(self, peer: str) -> None:
        self._useful.pop(peer, None)

    def next_turn(self, taken_from: Iterable[str]) -> None:
        self.turn += 1
        self._useful |= {peer: self.turn for peer in taken_from if peer in self._useful}
        self._evicted = {peer: at for peer, at in self._evicted.items() if self.turn - at < IDLE_STEPS}

    def is_evicted(self, peer: str) -> bool:
        return peer in self._evicted

    def evict(self, among: Iterable[str]) -> str | None:
        """The idlest, if it has been idle for long enough."""
        idlest = min(self._useful.keys() & among, key=self._useful.__getitem__, default=None)
        if idlest is None or self.turn - self._useful[idlest] < IDLE_STEPS:
            return None
        self.leave(idlest)
        self._evicted[idlest] = self.turn
        return idlest
