"""The trainer's side of one child process that runs tools and environments."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ...errors import NodeError
from ...recipe import Episodes
from ..user_process import ProcessKilled, ProcessLost, ProcessTimeout, UserCodeProcess
from .child import EnvHandler
from .mcp_servers import longest_call
from .protocol import (
    CloseRequest,
    DescribeRequest,
    EnvAction,
    EnvKind,
    EnvRequest,
    EnvSpec,
    MethodRequest,
    ResetRequest,
    Result,
    SourceInfo,
    ToolRequest,
)

T = TypeVar("T")

_CLOSE_TIMEOUT = 3.0
"""Seconds for the current call to end and the environments to close, before their process is killed."""
_DESCRIBE_TIMEOUT = 600.0
_STOPPED = Result("the trainer has stopped", has_failed=True, is_lost=True)


class KilledFromOutside(Exception):
    """The child was killed during a call, as when memory runs out. The call deserves another try."""

    def __init__(self, failure: Result) -> None:
        self.failure = failure


class EnvProcess:
    """One child process of tools and environments. An error, hang or crash there becomes a failed `Result`.

    It makes one call at a time, in the order of the requests. Use it on the episodes' event loop, except for
    `describe` and `close`, which block.
    """

    def __init__(self, specs: dict[str, EnvSpec], limits: Episodes) -> None:
        self._executor = ThreadPoolExecutor(1, "episodes")
        self._specs = specs
        self._limits = limits
        self._process = UserCodeProcess(
            EnvHandler,
            log_name="A tool or an environment",
            code_name="the tools and environments",
            code=(specs, limits.max_observation),
        )
        self._open: dict[int, str] = {}
        """The name of each environment that is open in the child, by its id."""
        self._is_closed = False
        self._pending_calls = 0
        self.idle_instances = Counter[str]()
        """By source, about how many of TRL's environments the child keeps that no episode has claimed."""

    @property
    def load(self) -> tuple[int, int]:
        """How busy it is: its calls that have not ended, and then its open environments."""
        return self._pending_calls, len(self._open)

    def describe(self) -> dict[str, SourceInfo]:
        """Start the child, and return what it finds out about each source. Raises NodeError."""
        self._process.start()
        try:
            answer = self._process.call(DescribeRequest(), _DESCRIBE_TIMEOUT)
        except ProcessLost as error:
            answer = NodeError(f"Creating an environment, or listing a server's tools, {error}.")
        if isinstance(answer, NodeError):
            self._process.close()
            raise answer
        self.idle_instances.update(source for source, info in answer.items() if info.kind is EnvKind.TRL)
        return answer

    def close(self) -> None:
        """Close the environments and end the child for good. A child that is too slow is killed."""
        self._is_closed = True
        kill_timer = threading.Timer(_CLOSE_TIMEOUT, self._process.interrupt)
        kill_timer.start()
        self._executor.shutdown()
        for env_id in list(self._open):
            self._close_environment(env_id)
        kill_timer.cancel()
        self._process.close()

    async def call_tool(self, request: ToolRequest) -> Result:
        """Call a function, or a tool of an MCP server."""
        timeout = longest_call(request.server) if request.server else self._limits.timeout
        return await self._submit(self._call_until_killed_twice, request, "the tool", timeout) or _STOPPED

    async def open_environment(self, env_id: int, request: ResetRequest) -> Result:
        """Get and reset an environment, which later calls name by `env_id`."""
        return await self._submit(self._open_environment, env_id, request) or _STOPPED

    async def call_environment(self, env_id: int, action: EnvAction) -> Result | None:
        """Call an environment, or return None if it is not open, as after the loss of the child.

        Raises KilledFromOutside.
        """
        return await self._submit(self._call_environment, env_id, action)

    async def close_environment(self, env_id: int) -> bool:
        """Close an environment, and return whether it was open."""
        return bool(await self._submit(self._close_environment, env_id))

    async def _submit(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Run a function on the thread that talks to the child. Return None after `close`."""
        if self._is_closed:
            return None

        def run_unless_closed() -> T | None:
            return None if self._is_closed else function(*arguments)

        self._pending_calls += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(run_unless_closed))
        finally:
            self._pending_calls -= 1

    def _open_environment(self, env_id: int, request: ResetRequest) -> Result:
        code_ref = self._specs[request.source].environment
        assert code_ref is not None
        result = self._call_until_killed_twice(
            EnvRequest(env_id, request), code_ref.use, self._limits.timeout
        )
        if not result.has_failed:
            self._open[env_id] = code_ref.use
        return result

    def _call_environment(self, env_id: int, action: EnvAction) -> Result | None:
        self._ensure_running()
        if env_id not in self._open:
            return None
        name = "the tool" if isinstance(action, MethodRequest) else self._open[env_id]
        return self._call(EnvRequest(env_id, action), name, self._limits.timeout)

    def _close_environment(self, env_id: int) -> bool:
        if self._open.pop(env_id, None) is None:
            return False
        try:
            return not self._call(EnvRequest(env_id, CloseRequest()), "close", self._limits.timeout).is_lost
        except KilledFromOutside:
            return False

    def _call_until_killed_twice(
        self, request: ToolRequest | EnvRequest, name: str, timeout: float
    ) -> Result:
        """Send a request that needs no state, and repeat it once if the child is killed during it."""
        failure = _STOPPED
        for _ in range(2):
            try:
                self._ensure_running()
                return self._call(request, name, timeout)
            except KilledFromOutside as kill:
                failure = kill.failure
        return failure

    def _call(self, request: ToolRequest | EnvRequest, name: str, timeout: float) -> Result:
        """Send a request. If the child is lost, the failure blames the code called `name`."""
        try:
            return self._process.call(request, timeout)
        except ProcessLost as error:
            self._open.clear()
            is_timeout = isinstance(error, ProcessTimeout)
            failure = Result(f"{name} {error}", has_failed=True, is_timeout=is_timeout, is_lost=True)
            if isinstance(error, ProcessKilled):
                raise KilledFromOutside(failure) from None
            return failure

    def _ensure_running(self) -> None:
        """Start a child if none is alive. Raises NodeError if that fails, since every episode would."""
        try:
            if not self._is_closed and self._process.ensure_running():
                self._open.clear()
        except NodeError:
            if not self._is_closed:
                raise
