"""Running each step's passes as early as they can begin, so that they overlap the end of the step before.

A step's rollouts come from a version that is `max_lag` steps old. So its passes need not wait for the last
step's all-reduce, optimizer step, patch, hash, commit or checkpoint.
"""

import asyncio
from dataclasses import dataclass

from ..optim.one_pass import OnePassGradient
from ..peer.ledger_sync import LedgerChange
from ..rollouts.plan import open_steps
from .amendments import CurrentContext
from .local_step import LocalGradient, LocalStep, StepResources
from .rounds import Round, is_for_next_step, plan_id_of


@dataclass(frozen=True)
class _Running:
    work: LocalStep
    task: asyncio.Task[LocalGradient]
    plan_id: bytes


class StepPipeline:
    """The owner of the one `LocalStep` that is running. It outlives a round that keeps its slots."""

    def __init__(self, resources: StepResources, context: CurrentContext) -> None:
        self._resources = resources
        self._run = resources.node.run
        self._collector = resources.collector
        self._context = context
        self._running: _Running | None = None
        self._one_pass: OnePassGradient | None = None
        """That of the last step that was finished, for the next to go on with."""
        resources.node.ledger_sync.subscribe(self._on_ledger_change)

    @property
    def one_pass(self) -> OnePassGradient | None:
        """What holds the graphs of the groups that are to be learned from, if anything does."""
        return self._running.work.one_pass if self._running else self._one_pass

    def open_slots(self, round_: Round) -> None:
        """Offer workers our slots in a round, and stop any work that is not for them."""
        if self._running is not None and not self._is_for(self._running, round_):
            self.stop()
        self._collector.open_slots(round_, except_step=round_.step if self._running else None)

    def start(self, round_: Round, step: int) -> None:
        """Begin on our slots of `step` in a round whose slots are open, unless we are at work already."""
        if self._running is None:
            slots = self._collector.own_slots(round_, step)
            work = LocalStep(self._resources, self._context.value, step, slots, self._one_pass)
            self._one_pass = None
            self._running = _Running(work, asyncio.create_task(work.run()), round_.terms)
        self._collector.lease_server.worker_called.notify()  # It may be waiting for the last step.

    def start_next(self, round_: Round) -> None:
        """Begin on the step after a round's, if its version exists and the round's end needs no model."""
        step = round_.step + 1
        if self._resources.updater.has_separate_optimizer and step in open_steps(self._run.state):
            self.start(round_, step)

    async def result(self, round_: Round) -> LocalGradient | None:
        """Return our share of a round's step, or None if it is void. The work survives a cancellation."""
        while is_for_next_step(round_, self._run.state):
            self.start(round_, round_.step)
            running = self._running
            assert running is not None and running.work.step == round_.step
            running.work.is_awaited = True
            try:
                await asyncio.wait([running.task])
            finally:
                running.work.is_awaited = False
                self._collector.stop_reporting_worker_supply()
            if running is not self._running:
                continue
            self._running = None
            local = running.task.result()
            self._one_pass = running.work.one_pass
            workers = {worker for group in local.groups for worker in group.workers}
            if not self._collector.expel_if_shut_out(workers) and running.work.is_intact:
                return local
            del local, running  # Two gradients may not fit in memory.
        return None

    def stop(self) -> None:
        """Cancel the work in progress. The next gradient that is begun frees its memory."""
        if self._running is not None:
            task = self._running.task
            if not task.cancel() and not task.cancelled():
                task.exception()  # Nobody needs its result any more, so a failure is of no interest.
        self._running = None
        self._one_pass = None

    def _is_for(self, running: _Running, round_: Round) -> bool:
        work = running.work
        is_same_step = (running.plan_id, work.step) == (round_.terms, round_.step)
        return is_same_step and work.planned_slots == self._collector.own_slots(round_, work.step)

    def _on_ledger_change(self, _change: LedgerChange) -> None:
        state = self._run.state
        running = self._running
        if running is None:
            return
        if state.paused or running.plan_id != plan_id_of(state) or running.work.step <= state.step:
            self.stop()
