"""Verifying episodes' turns as they arrive, whatever else the trainer is doing.

An episode stands still until its reply has a verdict. So this runs beside the steps: between the packs of a
backward pass, during a commit, and while an evaluation waits for environments that training holds.
"""

import math
from collections.abc import Callable

from ..optim.one_pass import OnePassGradient
from ..optim.updater import Updater
from ..rollouts.leases import PendingAnswer
from .collector import RolloutCollector

_RECHECK_SECONDS = 0.25
_MOVES_BETWEEN_VISITS = 10
"""After a visit to a later step's version, the next waits for as long as this many moves of the weights."""
_LATER_STEP_RESERVE = 0.5
"""The share of the memory for graphs that a later step's episodes leave to the step that is learned."""


class TurnVerifier:
    """The loop that keeps episodes going: it starts and finishes their groups, and verifies their turns."""

    def __init__(
        self,
        collector: RolloutCollector,
        updater: Updater,
        current_gradient: Callable[[], OnePassGradient | None],
        clock: Callable[[], float],
    ) -> None:
        """`current_gradient` returns what may keep a turn's forward pass for training."""
        self._collector = collector
        self._table = collector.lease_table
        self._updater = updater
        self._current_gradient = current_gradient
        self._clock = clock
        self._next_visit = -math.inf

    async def run(self) -> None:
        """Work until cancelled."""
        changed = self._collector.lease_server.worker_called
        while True:
            self._collector.sync_episodes()
            step = self._updater.step
            answer = None
            if step is not None:
                answer = self._table.next_answer(self._clock(), step, self._is_due, of_episodes=True)
            if answer is None:
                await changed.wait(_RECHECK_SECONDS)
            else:
                await self._verify(answer)

    def _is_due(self, answer: PendingAnswer) -> bool:
        """Return whether a turn may be verified now. Moving the weights for a later step's is rationed."""
        slot = answer.record.lease.slot
        is_at_hand = slot.step == self._table.head_step or slot.version == self._updater.versions.held
        return is_at_hand or self._clock() >= self._next_visit

    async def _verify(self, answer: PendingAnswer) -> None:
        is_later = answer.record.lease.slot.step > self._table.head_step
        await self._collector.verify(
            answer, self._current_gradient(), _LATER_STEP_RESERVE if is_later else 0.0
        )
        if is_later:
            self._next_visit = self._clock() + _MOVES_BETWEEN_VISITS * self._updater.versions.move_seconds
