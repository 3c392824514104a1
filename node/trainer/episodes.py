"""Playing the episodes of a trainer's slots: their jobs go into the lease table, and their groups too."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from ..records import Rollout
from ..rollouts.lease_table import LeaseTable
from ..rollouts.slots import SlotState
from ..tasks.episodes.sampler import JobRequest
from ..training.context import TrainingContext
from .lease_server import LeaseServer


class EpisodeDriver:
    """Keeps a group of episodes running for each slot that needs one."""

    def __init__(
        self, lease_table: LeaseTable, lease_server: LeaseServer, warn: Callable[[str], None]
    ) -> None:
        self._lease_table = lease_table
        self._lease_server = lease_server
        self._warn = warn
        self._groups: dict[SlotState, Future[Sequence[Rollout]]] = {}

    @property
    def is_busy(self) -> bool:
        """Whether episodes are going on, and none of them waits for a worker."""
        jobs = (job_state for state in self._groups for job_state in state.jobs.values())
        return bool(self._groups) and not any(job_state.is_open for job_state in jobs)

    def sync(self, context: TrainingContext, *, is_suspended: bool = False) -> None:
        """Finish the slots whose episodes have ended, and start and cancel groups to match the lease table.

        While `is_suspended`, no group runs. Each starts over afterwards, and gets the same replies.
        Raises what has gone wrong in a group.
        """
        wanted = dict.fromkeys(self._lease_table.unfinished_episodes())
        for state, group in list(self._groups.items()):
            if state not in wanted:
                self._groups.pop(state).cancel()
            elif group.done():
                self._lease_table.finish_episodes(state, self._groups.pop(state).result())
                del wanted[state]
                self._lease_server.worker_called.notify()
            elif is_suspended:
                self._groups.pop(state).cancel()
                self._lease_table.restart_episodes(state)
        for state in wanted:
            if state not in self._groups and not is_suspended:
                self._start(context, state)
        warnings = context.suite.episode_runner.warnings
        while warnings:
            self._warn(warnings.popleft())

    def _start(self, context: TrainingContext, state: SlotState) -> None:
        loop = asyncio.get_running_loop()

        def submit(request: JobRequest) -> None:
            loop.call_soon_threadsafe(self._add_job, state, request)

        task = context.suite.source.for_slot(state.slot)
        group = context.suite.episode_runner.play(task, context.prompts, state.first_job, submit)
        group.add_done_callback(partial(self._on_ended, loop))
        self._groups[state] = group

    def _add_job(self, state: SlotState, request: JobRequest) -> None:
        if state in self._groups:
            self._lease_table.add_job(state, request.job, request.answer, is_in_step=request.is_in_step)
            self._lease_server.wake_workers()

    def _on_ended(self, loop: asyncio.AbstractEventLoop, group: Future[Sequence[Rollout]]) -> None:
        if not group.cancelled():
            loop.call_soon_threadsafe(self._lease_server.worker_called.notify)
