"""The built-in agent that runs an episode of a verifiers environment. It runs under verifiers' Python."""

import asyncio
import hashlib
import itertools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....errors import NodeError
from .protocol import AgentError, BuiltinAgent
from .verifiers_env import TASK_COLUMN, avoid_downloads, import_verifiers, load_environment

_MAX_QUOTED_CHARACTERS = 300


class VerifiersAgent(BuiltinAgent):
    """Rebuilds a task from its row, has the environment play it, and reads its reward."""

    def __init__(self, table: dict[str, Any], max_turns: int) -> None:
        self._env = load_environment(table, max_turns)
        avoid_downloads()
        self._task_class = type(self._env.taskset).task_type()
        fields = self._task_class.data_type().model_fields
        if excluded := [name for name, field in fields.items() if field.exclude]:
            raise NodeError(
                f'The tasks of verifiers:{table["taskset"]["id"]} leave "{excluded[0]}" out of their data, '
                "so they cannot be passed between processes. verifiers' own server refuses them too."
            )
        self.digest = _hash_module(import_verifiers("utils.loaders").import_taskset(table["taskset"]["id"]))
        self._key_numbers = itertools.count()
        self._serving: asyncio.Task[None] | None = None
        self._is_serving = asyncio.Event()
        self._is_closing = asyncio.Event()

    async def play(self, arguments: dict[str, Any], report_waiting: Callable[[], None]) -> float:
        await self._ensure_serving()
        data = self._task_class.data_type().model_validate(arguments[TASK_COLUMN])
        task = self._task_class(data, self._env.config.taskset.task)
        # verifiers takes a key only from a variable, and hides those with this in their name from programs.
        key_variable = f"ROLLSWARM_API_KEY_{next(self._key_numbers)}"
        client = import_verifiers("configs.client").EvalClientConfig(
            base_url=arguments["base_url"], api_key_var=key_variable, headers={"Connection": "close"}
        )
        context = import_verifiers("clients").ModelContext(arguments["model"], client)
        os.environ[key_variable] = arguments["api_key"]
        try:
            return _read_reward(await self._env.run_episode(task, context), key_variable)
        finally:
            del os.environ[key_variable]

    async def close(self) -> None:
        self._is_closing.set()
        if self._serving is not None:
            await asyncio.wait([self._serving])

    async def _ensure_serving(self) -> None:
        """Start what the episodes share, such as tool servers. A failure is tried again."""
        if self._serving is None or self._serving.done():
            self._is_serving.clear()
            self._serving = asyncio.create_task(self._serve())
        serving = self._serving
        await self._is_serving.wait()
        if serving.done():
            serving.result()

    async def _serve(self) -> None:
        try:
            async with self._env.serving():
                self._is_serving.set()
                await self._is_closing.wait()
        finally:
            self._is_serving.set()


def _read_reward(episode: Any, key_variable: str) -> float:
    """Return the mean reward of the traces that the policy played. Raises AgentError on failure."""
    if not episode.ok:
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        if not errors:
            raise AgentError("failed, and verifiers gives no reason")
        last_line = errors[-1].message.strip().rpartition("\n")[2]  # It may hold a whole traceback.
        raise AgentError(f"failed with {errors[-1].type}: {last_line[:_MAX_QUOTED_CHARACTERS]}")
    traces = [trace for trace in episode.traces if trace.agent.config.client.api_key_var == key_variable]
    if untrainable := [trace.agent.name for trace in traces if not trace.agent.trainable]:
        raise AgentError(
            f'lets the policy play "{untrainable[0]}", which must not be trained on. Give that role a model '
            f"of its own, in tasks.options.{untrainable[0]}.client and .model"
        )
    return statistics.fmean(trace.reward for trace in traces) if traces else 0.0


def _hash_module(module: Any) -> bytes:
    """Hash the Python files of a task set's module or package."""
    file = Path(module.__file__)
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return hashlib.sha256(b"\0".join(one.read_bytes().replace(b"\r\n", b"\n") for one in files)).digest()
