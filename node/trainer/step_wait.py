"""Timing a trainer's wait for its next step, by which dashboards tell a stall."""

from ..report.activity import Phase
from ..report.live import SLOW_PHASES

_EXCUSED_PHASES = SLOW_PHASES | {
    Phase.WAITING_FOR_WORKERS,
    Phase.WAITING_FOR_REWARD,
    Phase.WAITING_FOR_QUORUM,
}


class StepWait:
    """How long a trainer has waited for its next step, and how long it has been in its phase.

    An evaluation or an outage counts only while it lasts. Otherwise the healthy rest of that step would look
    like a stall.
    """

    def __init__(self, now: float) -> None:
        self._phase = Phase.CATCHING_UP
        self._phase_since = now
        self._waiting_since = now

    def restart(self, now: float) -> None:
        """Begin the wait for another step."""
        self._phase_since = now
        self._waiting_since = now

    def observe(self, phase: Phase, now: float) -> None:
        """Note the trainer's phase. Call this about once a second, or more often."""
        if phase is self._phase:
            return
        if self._phase in _EXCUSED_PHASES:
            self._waiting_since += now - self._phase_since
        self._phase = phase
        self._phase_since = now

    def seconds(self, now: float) -> float:
        """Return the length of the wait."""
        return max(now - self._waiting_since, 0.0)

    def seconds_in_phase(self, now: float) -> float:
        """Return how much of the wait has been in the current phase."""
        return now - self._phase_since
