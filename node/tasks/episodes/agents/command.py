"""The built-in agent that runs the owner's program, in any language, once for each episode."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...user_process import search_path, spawn_watchdog
from .protocol import AgentError, BuiltinAgent
from .variables import endpoint_variables

REWARD_VARIABLE = "ROLLSWARM_REWARD_FILE"

_MAX_REWARD_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_QUOTED_CHARACTERS = 300
_TERMINATE_SECONDS = 1.0
"""How long a cancelled program has between SIGTERM and SIGKILL."""


class CommandAgent(BuiltinAgent):
    """Gives a program its task on standard input, and reads its reward from a file.

    Its output is only logged, since it may quote the model, which must not choose its own reward.
    """

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._command = command
        self._folder = folder

    async def play(self, arguments: dict[str, Any], report_waiting: Callable[[], None]) -> Any:
        task = dict(arguments)
        variables = endpoint_variables(task.pop("base_url"), task.pop("api_key"), task.pop("model"))
        with (
            tempfile.TemporaryDirectory(prefix="rollswarm-agent-") as scratch,
            tempfile.TemporaryFile() as task_file,
        ):
            task_file.write(json.dumps(task, default=_to_json).encode() + b"\n")
            task_file.seek(0)
            reward_file = Path(scratch, "reward.json")
            await self._run(task_file.fileno(), variables | {REWARD_VARIABLE: str(reward_file)})
            return _read_reward(reward_file)

    async def _run(self, stdin: int, variables: dict[str, str]) -> None:
        """Run the program to its end, and end whatever it started. Raises AgentError if it fails."""
        program = subprocess.Popen(
            self._command,
            cwd=self._folder,
            env=dict(os.environ) | variables | {"PATH": search_path()},
            stdin=stdin,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert program.stderr is not None
        with program.stderr, spawn_watchdog(program.pid) as watchdog:
            errors = _ErrorOutput(program.stderr.fileno())
            exited = asyncio.ensure_future(asyncio.to_thread(program.wait))
            try:
                status = await asyncio.shield(exited)
            except asyncio.CancelledError:
                _signal_group(program.pid, signal.SIGTERM)
                await asyncio.wait([exited], timeout=_TERMINATE_SECONDS)
                raise
            finally:
                _signal_group(program.pid, signal.SIGKILL)
                watchdog.kill()
                errors.close()
        if status:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise AgentError(f"ended with {cause}{errors.last_line and ': '}{errors.last_line}")


class _ErrorOutput:
    """Passes a program's standard error on to the log, and keeps the end of it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._tail = b""
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    @property
    def last_line(self) -> str:
        """The last line that is not blank, which usually names the cause of a failure."""
        return self._tail.decode(errors="replace").strip().rpartition("\n")[2][:_QUOTED_CHARACTERS]

    def close(self) -> None:
        """Read what is left, and stop."""
        self._read()
        asyncio.get_running_loop().remove_reader(self._descriptor)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._descriptor, _READ_BYTES)
            if not data:
                asyncio.get_running_loop().remove_reader(self._descriptor)
            sys.stderr.buffer.write(data)
            self._tail = (self._tail + data)[-_READ_BYTES:]


def _signal_group(process_group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, number)


def _to_json(value: Any) -> Any:
    """Return a substitute for a cell that JSON lacks, such as an array or a date."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _read_reward(file: Path) -> Any:
    """Return the JSON value in the reward file, or None if the program wrote nothing."""
    if not file.is_file():
        return None
    with file.open(errors="replace") as stream:
        text = stream.read(_MAX_REWARD_BYTES).strip()
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        return text  # It is refused as any other text would be.
