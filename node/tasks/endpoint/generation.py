"""Runs a policy's engine for requests that come and go, and stops it for a change of weights."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from ....swarm.timing import Notifier
from ...errors import NodeError
from ...inference.batch import Request
from ...inference.engine import TransformersEngine
from ...policy.compute import Compute
from ...policy.versions import Versions
from ...records import Completion, Job, pack_ids


class Generation:
    """One job on its way through the engine."""

    def __init__(self, job: Job, is_watched: bool) -> None:
        self.job = job
        self.is_watched = is_watched
        """Whether `so_far` is kept up to date."""
        self.version: int | None = None
        """The version that generates it, once it has been given to the engine."""
        self.so_far: dict[int, bytes] = {}
        """The packed tokens of each row that has begun. The model thread writes it."""
        self.unwanted_rows: set[int] = set()
        """The rows that the engine ends at their next token."""
        self.completions: asyncio.Future[Sequence[Completion]] = asyncio.get_running_loop().create_future()


class Generator:
    """The engine of a served policy. Requests that are open at the same time share its batches."""

    def __init__(self, versions: Versions, compute: Compute) -> None:
        self._versions = versions
        self._compute = compute
        self._engine = TransformersEngine(versions.policy)
        self._engine.should_end_row = self._watch_row
        self._changed = Notifier()
        self._using_weights = asyncio.Lock()
        self._is_pause_wanted = False
        self._deferred: list[Generation] = []
        """Those that wait for the engine to start, as after a change of weights."""
        self._queue: deque[Job] | None = None
        """The engine's queue, while it runs."""
        self._running: dict[int, Generation] = {}
        """Those that the engine was given, by `id(job)`, since two requests may have equal jobs."""

    def submit(self, generation: Generation) -> None:
        """Queue a job. It joins the running batch, unless the weights are about to change."""
        self._deferred.append(generation)
        if not self._is_pause_wanted:
            self._feed_engine()
        self._changed.notify()

    def withdraw(self, generation: Generation) -> None:
        """Spend no more time on a job, if it is unfinished."""
        generation.completions.cancel()
        generation.unwanted_rows.update(range(len(generation.job.rows)))
        with suppress(ValueError):
            self._deferred.remove(generation)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Let the block change the weights, once the running jobs have ended. New jobs wait for it."""
        self._is_pause_wanted = True
        try:
            async with self._using_weights:
                yield
        finally:
            self._is_pause_wanted = False
            self._changed.notify()

    async def run(self) -> None:
        """Generate until cancelled."""
        while True:
            await self._changed.until(lambda: self._deferred and self._versions.held is not None)
            async with self._using_weights:
                if self._versions.held is not None:
                    await self._generate_deferred()

    async def _generate_deferred(self) -> None:
        queue = self._queue = deque[Job]()
        self._feed_engine()
        try:
            while queue:  # A job may be added just as the engine stops.
                await self._compute(self._run_engine, queue, asyncio.get_running_loop())
        except NodeError as error:  # Such as a request for more memory than there is. Others may succeed.
            for generation in self._running.values():
                if not generation.completions.done():
                    generation.completions.set_exception(error)
        finally:
            self._queue = None
            self._running = {}

    def _feed_engine(self) -> None:
        if self._queue is None:
            return
        generations, self._deferred = self._deferred, []
        for generation in generations:
            generation.version = self._versions.held
            self._running[id(generation.job)] = generation
        self._queue.extend([generation.job for generation in generations])

    def _run_engine(self, queue: deque[Job], loop: asyncio.AbstractEventLoop) -> None:
        """Generate until `queue` is empty. Runs on the model thread."""
        for job, completions in self._engine.stream(queue, lambda done, total: None):
            loop.call_soon_threadsafe(self._deliver, job, completions)

    def _deliver(self, job: Job, completions: Sequence[Completion]) -> None:
        generation = self._running.pop(id(job), None)
        if generation is not None and not generation.completions.done():
            generation.completions.set_result(completions)

    def _watch_row(self, request: Request, tokens: Sequence[int]) -> bool:
        """Publish a row's tokens, and return whether it should end. Runs on the model thread."""
        generation = self._running.get(id(request.job))
        if generation is None:
            return True
        if generation.is_watched:
            generation.so_far[request.index] = pack_ids(tokens)
        return request.index in generation.unwanted_rows
