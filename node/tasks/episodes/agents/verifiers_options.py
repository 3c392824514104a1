"""Checking the settings of a "verifiers:ID" source."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from .....swarm.wire import derive
from ....config.paths import locate
from ....config.settings import SourceSettings
from ....errors import NodeError
from ....recipe import Episodes
from .options import parse_options
from .protocol import AgentSpec, builtin_code

PREFIX = "verifiers:"

_EPISODES_PER_PROCESS = 512
"""verifiers keeps an HTTP client for every key that it has seen, and each episode has a key of its own."""


class VerifiersOptions(BaseModel):
    """The keys of tasks.options. Any others are those of verifiers' [env] table."""

    model_config = ConfigDict(extra="allow")

    python: str | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    taskset: dict[str, Any] = {}

    def find_python(self, folder: Path) -> Path:
        """Return the interpreter that has verifiers. Raises NodeError if there is no such program."""
        python = locate(self.python, folder).absolute() if self.python else Path(sys.executable)
        if not (python.is_file() and os.access(python, os.X_OK)):
            raise NodeError(
                f"tasks.options.python: {python} is not a program. Name the Python of an environment that "
                'has verifiers, such as ".venv-verifiers/bin/python".'
            )
        return python

    def env_table(self, source: str) -> dict[str, Any]:
        """Return verifiers' [env] table for the task set that `source` names."""
        taskset_id = source.removeprefix(PREFIX)
        if not taskset_id or "id" in self.taskset:
            raise NodeError(f'Name the task set only in tasks.source, as "{PREFIX}ID".')
        return {**(self.model_extra or {}), "taskset": self.taskset | {"id": taskset_id}}


def find_spec(source: SourceSettings, limits: Episodes, folder: Path) -> tuple[AgentSpec, bytes]:
    """Return the agent for a source's environment, and a digest of its name. The child hashes its code."""
    options = parse_options(VerifiersOptions, source.source_options, source.source)
    agent_options = {"table": options.env_table(source.source), "max_turns": limits.max_turns}
    spec = AgentSpec(
        builtin_code(source.source, "verifiers_agent", "VerifiersAgent", folder, agent_options),
        is_builtin=True,
        python=options.find_python(folder),
        starts_program=True,
        episodes_per_process=_EPISODES_PER_PROCESS,
    )
    return spec, derive(source.source)
