"""The child process's side of agents: async ones share an event loop, and plain ones get a thread each.

The main thread loads the code and runs the loop, since libraries expect that. Another reads the requests.
"""

import asyncio
import inspect
import os
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from ....config.import_ref import ImportRef, forget_files, format_error_line
from ....errors import NodeError, describe_error
from ...code_ref import accepted_arguments
from ...seeding import seed_globals
from ...user_process import RequestHandler
from ..protocol import MAX_REWARD
from .protocol import (
    GIVEN_ARGUMENTS,
    AgentError,
    AgentInfo,
    AgentSpec,
    BuiltinAgent,
    Cancel,
    Heartbeat,
    Outcome,
    Play,
    Reward,
    Stop,
    Waiting,
)
from .variables import confine_defaults, default_keys, endpoint_variables

_MAX_THREADS = 1 << 16
"""No limit in practice: threads start on demand, and the trainer bounds the episodes."""
_MODEL_ERRORS = {
    ("agents", "MaxTurnsExceeded"),
    ("agents", "ModelBehaviorError"),
    ("openai", "LengthFinishReasonError"),
}
"""By package and name: the model took too many turns, called a tool that is not there, or was cut off."""
_LEAKED_KEY = (
    "makes its key a default of its process, where other episodes would use it. Give the key only to its own "
    "client, or drop the arguments base_url and api_key, and it gets a process with those defaults to itself"
)

_main_thread_jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
"""None ends the process."""


class AgentHandler(RequestHandler):
    """Runs one source's agent. Whatever goes wrong in it becomes a failed `Outcome`."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__(send)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS, "agent"))
        self._is_shared = False
        self._has_leaked_key = False
        self._episodes: dict[asyncio.Task[Any], str] = {}
        """The key of each episode that shares the process."""
        self._cancellable: dict[int, asyncio.Task[Any] | None] = {}
        """The episodes that are not inside a plain function, by id."""

    @classmethod
    def serve(cls, reader: int, writer: int) -> None:
        """Run the main thread's jobs, while another thread reads the requests."""
        threading.Thread(target=super().serve, args=(reader, writer), daemon=True).start()
        for job in iter(_main_thread_jobs.get, None):
            job()

    def load(self, code: tuple[AgentSpec, float]) -> AgentInfo:
        """Load an agent. It comes with the seconds between heartbeats."""
        self._spec, self._heartbeat_seconds = code
        info = Future[AgentInfo]()

        def load_on_main_thread() -> None:
            try:
                info.set_result(self._load())
            except NodeError as error:
                info.set_exception(error)

        _main_thread_jobs.put(load_on_main_thread)
        return info.result()

    def handle(self, request: Play | Cancel | Stop) -> None:
        """Start on a request, without waiting for it."""
        match request:
            case Play(is_alone=True):
                _main_thread_jobs.put(partial(self._play_alone, request))
            case Play():
                if not self._is_shared:
                    self._is_shared = True
                    self._loop.call_soon_threadsafe(self._beat)
                    _main_thread_jobs.put(self._loop.run_forever)
                asyncio.run_coroutine_threadsafe(self._play(request), self._loop)
            case Cancel():
                asyncio.run_coroutine_threadsafe(self._cancel(request.episode_id), self._loop)
            case Stop():
                if self._is_shared:
                    self._loop.call_soon_threadsafe(self._loop.stop)
                _main_thread_jobs.put(lambda: self._loop.run_until_complete(self._clean_up()))
                _main_thread_jobs.put(None)

    def _load(self) -> AgentInfo:
        confine_defaults()
        seed_globals(0)  # The owner's modules may draw random numbers as they are imported.
        self._modules_before = set(sys.modules)
        code = self._spec.code
        self._agent: Any = code.load()
        if self._spec.is_builtin:
            self._agent = self._agent(**code.options)
            return AgentInfo(digest=self._agent.digest)
        return _inspect(code.use, self._agent)

    def _beat(self) -> None:
        self._send(Heartbeat())
        self._loop.call_later(self._heartbeat_seconds, self._beat)

    async def _cancel(self, episode_id: int) -> None:
        if task := self._cancellable.get(episode_id):
            task.cancel()

    async def _clean_up(self) -> None:
        """Wait for the episodes, which the trainer has cancelled, and close the agent."""
        if self._episodes:
            await asyncio.wait(self._episodes)
        if isinstance(self._agent, BuiltinAgent):
            await self._agent.close()

    async def _play(self, request: Play) -> None:
        """Run an agent beside others."""
        task = asyncio.current_task()
        assert task is not None
        self._episodes[task] = request.arguments["api_key"]
        if self._spec.is_builtin or inspect.iscoroutinefunction(self._agent):
            result = self._call(request)
        else:
            result = await asyncio.to_thread(self._call, request)
        outcome = result if isinstance(result, Outcome) else await self._finish(request, result)
        self._has_leaked_key |= not default_keys().isdisjoint(self._episodes.values())
        if self._has_leaked_key:
            outcome = Outcome(request.episode_id, failure=_LEAKED_KEY)
        del self._episodes[task]
        self._send(outcome)

    def _play_alone(self, request: Play) -> None:
        """Run an agent on the main thread, with its endpoint and key in the environment variables."""
        arguments = request.arguments
        if not self._spec.is_builtin:
            os.environ.update(
                endpoint_variables(arguments["base_url"], arguments["api_key"], arguments["model"])
            )
            try:
                self._reload()
            except NodeError as error:
                self._send(Outcome(request.episode_id, failure=f"could not be loaded again: {error}"))
                return
        result = self._call(request)
        if not isinstance(result, Outcome):
            result = self._loop.run_until_complete(self._finish(request, result))
        self._send(result)

    def _reload(self) -> None:
        """Run the agent's own modules again, since they may create a client, with a key, as they are run."""
        code = self._spec.code.code
        if isinstance(code, ImportRef):
            own_modules = [helper.name for helper in code.helpers] + ([] if code.file else [code.location])
        else:
            own_modules = [self._agent.__module__]
        own_packages = {name.partition(".")[0] for name in own_modules}
        for name in sys.modules.keys() - self._modules_before:
            if name.partition(".")[0] in own_packages:
                del sys.modules[name]
        forget_files()
        seed_globals(0)
        self._agent = code.load() if isinstance(code, ImportRef) else self._spec.code.load()

    def _call(self, request: Play) -> Outcome | Awaitable[Any]:
        """Call the agent, and return its outcome, or what remains to be awaited."""
        try:
            if isinstance(self._agent, BuiltinAgent):
                return self._agent.play(request.arguments, lambda: self._send(Waiting(request.episode_id)))
            result = self._agent(**accepted_arguments(self._agent, request.arguments))
            return result if inspect.isawaitable(result) else _outcome_of(request, result)
        except BaseException as error:
            return self._failure(request, error)

    async def _finish(self, request: Play, result: Awaitable[Any]) -> Outcome:
        self._cancellable[request.episode_id] = asyncio.current_task()
        try:
            return _outcome_of(request, await result)
        except BaseException as error:
            return self._failure(request, error)
        finally:
            del self._cancellable[request.episode_id]

    def _failure(self, request: Play, error: BaseException) -> Outcome:
        failure = f"raised {describe_error(error)}{format_error_line(error, self._spec.code.use)}"
        if isinstance(error, AgentError):
            failure = str(error)
        elif not isinstance(error, asyncio.CancelledError):
            print("".join(traceback.format_exception(error)), end="")
        kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
        blames_model = not kinds.isdisjoint(_MODEL_ERRORS)
        return Outcome(request.episode_id, failure=failure, has_raised=True, blames_model=blames_model)


def _inspect(use: str, function: Callable[..., Any]) -> AgentInfo:
    """Read what an agent needs from its signature."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise NodeError(f"tasks.agent: {use} is not a Python function. Wrap it in one.") from None
    if inspect.isclass(function):
        raise NodeError(
            f"tasks.agent: {use} is a class. Name a function that plays one task, or give a class with "
            "reset and step as tasks.environment."
        )
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    required = [one for one in named if one.default is one.empty]
    if positional := [one.name for one in required if one.kind is one.POSITIONAL_ONLY]:
        raise NodeError(f'tasks.agent: {use} takes "{positional[0]}" only by position. Remove the "/".')
    return AgentInfo(
        required_columns=tuple(one.name for one in required if one.name not in GIVEN_ARGUMENTS),
        needs_own_process=not {"base_url", "api_key"} <= {one.name for one in named},
    )


def _outcome_of(request: Play, returned: Any) -> Outcome:
    try:
        return Outcome(request.episode_id, _read_reward(returned))
    except (TypeError, ValueError, OverflowError):
        failure = f"gave {repr(returned)[:60]} as its reward. Give a finite number, a list of them, or None"
        return Outcome(request.episode_id, failure=failure)


def _read_reward(returned: Any) -> Reward:
    if hasattr(returned, "tolist"):  # A value of numpy or torch.
        returned = returned.tolist()
    if isinstance(returned, list | tuple):
        return tuple(map(_read_number, returned))
    return None if returned is None else _read_number(returned)


def _read_number(value: Any) -> float:
    if isinstance(value, str | bytes) or not abs(float(value)) < MAX_REWARD:
        raise ValueError(value)
    return float(value)
