"""The trainer's side of the child processes that run one source's agent."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ....errors import TransientError
from ...user_process import UserCodeProcess
from .child import AgentHandler
from .protocol import AgentInfo, AgentSpec, Cancel, Heartbeat, Outcome, Play, Stop, Waiting

GRACE_SECONDS = 3.0
"""How long a cancelled agent has to end, and a stopped process to exit."""
_STALL_SECONDS = 2.0
"""An event loop that sends no heartbeat for this long, or for half of the time limit, counts as blocked."""
_BEATS_PER_STALL = 4
_EPISODES_BEFORE_NEXT_PROCESS = 8
"""Another shared process starts only once each one runs this many agents."""


@dataclass
class _Episode:
    """An agent that a process is running."""

    outcome: asyncio.Future[Outcome]
    active_at: float
    """When it started, or last said that it waits for a server."""


class AgentProcess:
    """One child process of agents, with a thread that listens to it. Use it on the episodes' event loop."""

    def __init__(self, spec: AgentSpec, timeout: float) -> None:
        self._spec = spec
        self._timeout = timeout
        self._stall_seconds = min(_STALL_SECONDS, timeout / 2)
        code = (spec, self._stall_seconds / _BEATS_PER_STALL)
        self._process = UserCodeProcess(AgentHandler, "An agent", spec.code.use, code, spec.python)
        self._listener: threading.Thread | None = None
        self._is_settled = asyncio.Event()
        """Set once it has loaded the agent, or has ended."""
        self._has_ended = asyncio.Event()
        self._error: Exception | None = None
        self._episode_ids = itertools.count()
        self._episodes: dict[int, _Episode] = {}
        """Those that have not ended in the child, even if nobody waits for them any more."""
        self._is_stopping = False
        self._last_beat = 0.0
        self._last_stall_end = 0.0
        self.holders = 0
        """How many episodes have been given this process, and are not done with it."""
        self.is_retired = False
        """Whether it takes no more episodes. It ends when its last holder is done."""

    @property
    def has_ended(self) -> bool:
        """Whether the child is gone."""
        return self._has_ended.is_set()

    @property
    def is_winding_down(self) -> bool:
        """Whether an agent that was cancelled is still running in it."""
        return any(episode.outcome.cancelled() for episode in self._episodes.values())

    def start(self) -> AgentInfo:
        """Start the child now rather than on first use. This blocks, and raises NodeError on failure."""
        return self._process.start()

    async def run(
        self, arguments: dict[str, Any], idle_since: Callable[[], float | None], *, is_alone: bool
    ) -> Outcome:
        """Run the agent once. It has failed if it is idle for too long, which is with no open request.

        Raises ProcessLost if the child dies, and NodeError if it cannot be started.
        """
        await self._ensure_listening()
        episode_id = next(self._episode_ids)
        if episode_id + 1 == self._spec.episodes_per_process:
            self.is_retired = True
        episode = _Episode(asyncio.get_running_loop().create_future(), time.monotonic())
        self._last_beat = self._last_beat or episode.active_at
        self._episodes[episode_id] = episode
        self._process.post(Play(episode_id, arguments, is_alone))
        try:
            while not episode.outcome.done():
                now = time.monotonic()
                seconds_left = max(idle_since() or now, episode.active_at) + self._timeout - now
                if seconds_left <= 0:
                    failure = f"neither made a request nor ended for {self._timeout:g} s (episodes.timeout)"
                    return Outcome(episode_id, failure=failure)
                await asyncio.wait([episode.outcome], timeout=seconds_left)
            return episode.outcome.result()
        finally:
            if episode.outcome.cancel():
                self._cancel(episode_id)
            elif not episode.outcome.cancelled():
                episode.outcome.exception()  # Or asyncio would log one that a cancelled episode never read.

    def was_blocked_since(self, moment: float) -> bool:
        """Return whether the event loop of a shared process has been blocked at any time since then."""
        return self._last_stall_end > moment or time.monotonic() - self._last_beat > self._stall_seconds

    def stop_if_done(self) -> None:
        """Let a retired process exit if nobody holds it, and kill it if it takes too long."""
        if self.is_retired and not self.holders and not self._is_stopping:
            self._is_stopping = True
            self._start_listener()
            if self._is_settled.is_set():
                self._process.post(Stop())
                asyncio.get_running_loop().call_later(GRACE_SECONDS, self._process.interrupt)
            else:  # It has run no agent, so it has nothing to clean up.
                self._process.interrupt()

    async def close(self) -> None:
        """Cancel its agents, and wait until the child has ended."""
        for episode_id in self._episodes:
            self._process.post(Cancel(episode_id))
        self.is_retired = True
        self.holders = 0
        self.stop_if_done()
        await self._has_ended.wait()

    def close_unused(self) -> None:
        """End a child that has only been started. This needs no event loop."""
        self._process.close()

    def _cancel(self, episode_id: int) -> None:
        """Cancel an agent, and retire the process if the agent does not end."""

        def retire_if_stuck() -> None:
            if episode_id in self._episodes:
                self.is_retired = True
                if not self.holders:
                    self._process.interrupt()

        self._process.post(Cancel(episode_id))
        asyncio.get_running_loop().call_later(GRACE_SECONDS, retire_if_stuck)

    async def _ensure_listening(self) -> None:
        self._start_listener()
        await self._is_settled.wait()
        if self._error is not None:
            raise self._error

    def _start_listener(self) -> None:
        if self._listener is None:
            loop = asyncio.get_running_loop()
            self._listener = threading.Thread(target=self._listen, args=(loop,), name="agents", daemon=True)
            self._listener.start()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """Start the child if need be, and pass its messages to the event loop until it ends."""
        try:
            self._process.ensure_running()
            loop.call_soon_threadsafe(self._is_settled.set)
            for message in self._process.listen():
                loop.call_soon_threadsafe(self._on_message, message, time.monotonic())
        except Exception as error:
            self._process.close()
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self._on_ended, error)

    def _on_message(self, message: Heartbeat | Waiting | Outcome, received_at: float) -> None:
        match message:
            case Heartbeat():
                if received_at - self._last_beat > self._stall_seconds:
                    self._last_stall_end = received_at
                self._last_beat = received_at
            case Waiting():
                self._episodes[message.episode_id].active_at = received_at
            case Outcome():
                outcome = self._episodes.pop(message.episode_id).outcome
                if not outcome.done():
                    outcome.set_result(message)

    def _on_ended(self, error: Exception) -> None:
        self._error = error
        self.is_retired = True
        self._is_settled.set()
        self._has_ended.set()
        for episode in self._episodes.values():
            if not episode.outcome.done():
                episode.outcome.set_exception(error)
        self._episodes.clear()


class AgentProcesses:
    """All the processes of one agent. The first starts at once, to check the code, and the rest on demand."""

    def __init__(self, spec: AgentSpec, timeout: float, max_shared: int) -> None:
        """Raises NodeError if the agent cannot be loaded."""
        self.spec = spec
        self._timeout = timeout
        self._max_shared = max_shared
        self._is_closed = False
        self._processes = [AgentProcess(spec, timeout)]
        self.info = self._processes[0].start()

    @contextlib.contextmanager
    def hold(self, *, is_fresh: bool = False) -> Iterator[AgentProcess]:
        """Choose the process for an episode. A fresh one has run no other agent, and never will."""
        if self._is_closed:
            raise TransientError("The trainer has stopped.")
        self._processes = [process for process in self._processes if not process.has_ended]
        process = None if is_fresh else self._choose()
        if process is None:
            process = AgentProcess(self.spec, self._timeout)
            process.is_retired = is_fresh
            self._processes.append(process)
        process.holders += 1
        try:
            yield process
        finally:
            process.holders -= 1
            process.stop_if_done()

    async def close(self) -> None:
        """End all the processes, for good."""
        self._is_closed = True
        await asyncio.gather(*(process.close() for process in self._processes))

    def close_unused(self) -> None:
        """End the first process, if no episode has been played. This needs no event loop."""
        self._processes[0].close_unused()

    def _choose(self) -> AgentProcess | None:
        """Return a process that can take another episode, or None if a new one should."""
        usable = [process for process in self._processes if not process.is_retired]
        if self.info.needs_own_process:
            return next((one for one in usable if not one.holders and not one.is_winding_down), None)
        least_busy = min(usable, key=lambda process: process.holders, default=None)
        is_busy = least_busy is not None and least_busy.holders >= _EPISODES_BEFORE_NEXT_PROCESS
        return None if is_busy and len(usable) < self._max_shared else least_busy
