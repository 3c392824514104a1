"""Waiting for a full server: the line of environments that could not be opened while others were.

An environment often holds one of a server's few *sessions*. Nothing says so: its constructor or `reset`
just raises. So such an error counts only once closing other environments has not helped.
"""

import asyncio
import logging
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from ..task import Task
from .protocol import Result

MAX_WAITS = 5
"""How often the first in line waits for another environment to close, before it fails."""
_PAUSES = (0.0, 0.05, 0.25)
"""Seconds before each try that follows a close. A server may take a moment to notice that it has room."""

Attempt = Callable[[], Awaitable[Result]]

log = logging.getLogger(__name__)


class Suspendable(Protocol):
    """An open environment that can be closed for a while, and is replayed when its episode needs it."""

    name: str

    @property
    def replay_length(self) -> int:
        """How many calls would have to be replayed."""
        ...

    async def close(self) -> None:
        """Close it."""
        ...


@dataclass
class _Line:
    """The environments of one source."""

    held: int = 0
    """How many are open or being opened."""
    closes: int = 0
    waiting: int = 0
    is_server_full: bool = False
    """Whether waiting has helped since the line formed. If not, the errors may be those of a few tasks."""
    failed_tasks: set[str] = field(default_factory=set)
    """The tasks that waiting has not helped since then. Their other episodes do not wait again."""
    first_place: asyncio.Lock = field(default_factory=asyncio.Lock)
    retrying: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the first in line tries for a session that was freed, so that no newcomer takes it."""


class Sessions:
    """Opens environments, and lets those that are refused try again in turn. Use it on one event loop."""

    def __init__(self) -> None:
        self.suspendable: set[Suspendable] = set()
        self._lines = defaultdict[str, _Line](_Line)
        self._changed = asyncio.Event()
        self._pause_count = 0
        self._suspensions: set[asyncio.Task[None]] = set()

    async def open(self, task: Task, attempt: Attempt) -> Result:
        """Repeat an attempt to open an environment for as long as a full server would explain its refusal.

        Unless the result is a failure, call `on_closed` once the environment has been closed.
        """
        _LOOPS[self] = asyncio.get_running_loop()
        line = self._lines[task.source]
        async with line.retrying:
            pass
        if not line.is_server_full and not (result := await self._try(line, attempt)).is_refused:
            return result
        line.waiting += 1
        try:
            async with line.first_place:
                result = await self._retry(line, task, attempt)
        finally:
            line.waiting -= 1
            if not line.waiting:
                line.is_server_full = False
                line.failed_tasks.clear()
        if result.is_refused:
            log.info("An environment could not be opened:\n%s", result.traceback)
        return result

    def on_closed(self, source: str) -> None:
        """Note that one of a source's environments has been closed or lost."""
        self._lines[source].held -= 1
        self._lines[source].closes += 1
        self._notify()

    def pause(self, change: int) -> None:
        """Add 1 or -1 to the number of those who want no environment to be opened."""
        self._pause_count += change
        self._notify()

    def suspend_one(self, name: str) -> None:
        """Start to close the environment of this class that is quickest to replay, if one is open."""
        if candidates := [environment for environment in self.suspendable if environment.name == name]:
            cheapest = min(candidates, key=lambda environment: environment.replay_length)
            suspension = asyncio.create_task(cheapest.close())
            self._suspensions.add(suspension)
            suspension.add_done_callback(self._suspensions.discard)

    async def _retry(self, line: _Line, task: Task, attempt: Attempt) -> Result:
        """As the first in line, try at once, and then whenever an environment has closed."""
        closes_seen = self._close_counts(line)
        result = await self._try(line, attempt)
        if not result.is_refused or task.origin in line.failed_tasks:
            return result
        for _ in range(MAX_WAITS):
            has_closed = await self._wait_for_close(line, closes_seen)
            closes_seen = self._close_counts(line)
            if has_closed or line.closes:  # With none open, the server may not have noticed the last close.
                result = await self._try_after_close(line, attempt)
            if not result.is_refused:
                line.is_server_full = True
                return result
            if not has_closed:
                break
        line.failed_tasks.add(task.origin)
        return result

    async def _try_after_close(self, line: _Line, attempt: Attempt) -> Result:
        result = Result()
        async with line.retrying:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                if not (result := await self._try(line, attempt)).is_refused:
                    break
        return result

    async def _try(self, line: _Line, attempt: Attempt) -> Result:
        while self._pause_count:
            await self._changed.wait()
        line.held += 1
        is_open = False
        try:
            result = await attempt()
            is_open = not result.has_failed
            return result
        finally:
            if not is_open:
                line.held -= 1
                self._notify()

    async def _wait_for_close(self, line: _Line, closes_seen: tuple[int, int]) -> bool:
        """Wait until an environment has closed since `closes_seen`. Return False if none is open.

        Those of other sources count only while this one has none open, since they may use other servers.
        """
        own_seen, all_seen = closes_seen
        while True:
            own_closes, all_closes = self._close_counts(line)
            if own_closes > own_seen or (not line.held and all_closes > all_seen):
                return True
            if not any(other.held for other in self._lines.values()):
                return False
            await self._changed.wait()

    def _close_counts(self, line: _Line) -> tuple[int, int]:
        """Return how many environments have closed, of one source and of all."""
        return line.closes, sum(other.closes for other in self._lines.values())

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


_LOOPS = weakref.WeakKeyDictionary[Sessions, asyncio.AbstractEventLoop]()
"""Every `Sessions` in use, with its loop. During an amendment, the old tasks and the new share a server."""


@contextmanager
def openings_paused(name: str) -> Iterator[Callable[[], None]]:
    """Keep this process's episodes from opening environments, so that a task generator can get a session.

    Yields a function that has one open environment of the class `name` closed. Merely waiting would not do:
    the trainer gives no episode its next turn while it waits for a task. Any thread may use this.
    """
    loops = _LOOPS.copy()

    def call_everywhere(method: Callable[..., None], argument: object) -> None:
        for sessions, loop in loops.items():
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(method, sessions, argument)

    call_everywhere(Sessions.pause, 1)
    try:
        yield lambda: call_everywhere(Sessions.suspend_one, name)
    finally:
        call_everywhere(Sessions.pause, -1)
