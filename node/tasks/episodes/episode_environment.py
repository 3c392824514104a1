"""The environment of one episode, which is rebuilt by replaying the episode whenever its instance is lost."""

import asyncio
import itertools
from collections.abc import Sequence

from ....swarm.wire import derive
from ..task import Task, task_seed
from .env_process import EnvProcess, KilledFromOutside
from .protocol import EnvAction, EnvKind, FinishRequest, MethodRequest, ResetRequest, Result, StepRequest
from .sessions import Sessions

_MAX_REBUILDS = 256
"""For one call. Each is caused by the failure of another episode in the same process, or by a suspension."""
_ENV_IDS = itertools.count()


class EnvironmentFailed(Exception):
    """The episode cannot go on. The message names the environment and the cause."""


class EpisodeEnvironment:
    """One episode's environment. It is opened on first use, and stays in one process for as long as it lives.

    Its methods raise EnvironmentFailed.
    """

    def __init__(
        self, name: str, kind: EnvKind, task: Task, processes: Sequence[EnvProcess], sessions: Sessions
    ) -> None:
        self.name = name
        self._kind = kind
        self._task = task
        # TRL's rows often share one prompt, and leave it to `reset` to draw the problem.
        self._seed = task_seed(task, by_origin=kind is EnvKind.TRL)
        self._processes = processes
        self._sessions = sessions
        self._instance: tuple[EnvProcess, int] | None = None
        """The process and the id of the instance, while one is open."""
        self._observation: str | None = None
        """What the first `reset` added to the prompt."""
        self._history: list[tuple[EnvAction, Result]] = []

    @property
    def replay_length(self) -> int:
        """How many calls it has had."""
        return len(self._history)

    async def reset(self) -> str:
        """Open it now rather than on first use, and return the text that it adds to the prompt."""
        await self._open()
        return self._observation or ""

    async def step(self, reply: str) -> Result:
        """Pass it a reply, and return its observation and reward."""
        seed = derive("move", self._seed, len(self._history))
        return _unless_failed(await self._call(StepRequest(reply, seed)))

    async def call_method(self, request: MethodRequest) -> Result:
        """Call one of its tools. A failure of the tool is a result like any other."""
        return await self._call(request)

    async def finish(self, wants_copy: bool) -> Result:
        """Return the reward of one of TRL's environments, and a copy of it if that is wanted."""
        return _unless_failed(await self._call(FinishRequest(derive("reward", self._seed), wants_copy)))

    async def close(self) -> None:
        """Close the instance, if one is open, even if the caller is cancelled. A later call opens another."""
        if (instance := self._instance) is not None:
            self._instance = None
            self._sessions.suspendable.discard(self)
            closing = asyncio.create_task(self._close_instance(*instance))
            closing.add_done_callback(lambda _: self._sessions.on_closed(self._task.source))
            await asyncio.shield(closing)

    async def _call(self, action: EnvAction) -> Result:
        """Make a call, after rebuilding the instance if it is gone. One kill must not change the episode."""
        was_killed = False
        for _ in range(_MAX_REBUILDS):
            try:
                result = None
                if self._instance is not None or await self._rebuild():
                    result = await self._send(action)
            except KilledFromOutside as kill:
                result = kill.failure if was_killed else None
                was_killed = True
            if result is None or result.is_lost:
                await self.close()
            else:  # A call that never ended is not replayed, so it has had no effect.
                self._history.append((action, result))
            if result is not None:
                return result
        raise EnvironmentFailed(f"{self.name} lost its process {_MAX_REBUILDS} times")

    async def _rebuild(self) -> bool:
        """Open an instance and replay the history. Return False if it is gone again before the end."""
        await self._open()
        for action, original in self._history:
            if (result := await self._send(action)) is None:
                return False
            if result.has_failed and (result.is_lost or not original.has_failed):
                raise EnvironmentFailed(f"{self.name} failed when it was replayed: {result.text}")
            if (result.text, result.is_done) != (original.text, original.is_done):
                raise self._not_repeatable()
        return True

    async def _send(self, action: EnvAction) -> Result | None:
        if self._instance is None:
            return None
        process, env_id = self._instance
        return await process.call_environment(env_id, action)

    async def _open(self) -> None:
        observation = _unless_failed(await self._sessions.open(self._task, self._try_to_open)).text
        if self._observation not in (None, observation):
            raise self._not_repeatable()
        self._observation = observation

    async def _try_to_open(self) -> Result:
        """Open an instance in the least busy process. An idle one comes first, as it may hold a session."""
        source = self._task.source
        process = min(self._processes, key=lambda process: (not process.idle_instances[source], process.load))
        process.idle_instances[source] = max(process.idle_instances[source] - 1, 0)
        env_id = next(_ENV_IDS)
        row = {"prompt": self._task.prompt, **self._task.columns}
        try:
            result = await process.open_environment(env_id, ResetRequest(source, row, self._seed))
        except asyncio.CancelledError:
            await asyncio.shield(self._close_instance(process, env_id))  # The call may have begun.
            raise
        if not result.has_failed:
            self._instance = (process, env_id)
            if self._kind is EnvKind.STEPS:
                self._sessions.suspendable.add(self)
        return result

    async def _close_instance(self, process: EnvProcess, env_id: int) -> None:
        if await process.close_environment(env_id) and self._kind is EnvKind.TRL:
            process.idle_instances[self._task.source] += 1

    def _not_repeatable(self) -> EnvironmentFailed:
        return EnvironmentFailed(
            f"{self.name} responds differently when it is replayed. "
            "Let its seed and replies decide every step"
        )


def _unless_failed(result: Result) -> Result:
    if result.has_failed:
        raise EnvironmentFailed(result.text)
    return result
