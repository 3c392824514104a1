"""Finding and hashing the agent that a source's settings name."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from .....swarm.wire import derive
from ....config.paths import locate
from ....config.settings import SourceSettings
from ....config.user_code import CodeLoader
from ....errors import NodeError
from ....recipe import Episodes
from ...user_process import search_path
from ..specs import find_code, find_env_spec
from . import openenv_server, verifiers_options
from .protocol import AgentSpec, builtin_code

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")
_MAX_NAME = 80
"""How much of a command names it in messages."""


def find_agent_spec(source: SourceSettings, limits: Episodes, loader: CodeLoader) -> tuple[AgentSpec, bytes]:
    """Return the agent of a source that has one, and a digest of its code."""
    if source.tools or source.environment or find_env_spec(source, limits, loader):
        raise NodeError(
            f"{source.source} has both an agent and tools or an environment. An agent brings its own tools, "
            "so remove one of them. In a mix, set each on its own source."
        )
    is_openenv = source.source.startswith(openenv_server.PREFIX)
    if is_openenv or source.source.startswith(verifiers_options.PREFIX):
        if source.agent is not None or source.held_out not in (None, source.source):
            raise NodeError(
                f"{source.source} brings its own agent and tasks. Remove tasks.agent, and any "
                "tasks.held_out that names another source."
            )
        find_spec = openenv_server.find_spec if is_openenv else verifiers_options.find_spec
        return find_spec(source, limits, loader.folder.absolute())
    agent = source.agent
    assert agent is not None
    if isinstance(agent, str) and (agent in loader.given or _FUNCTION.fullmatch(agent)):
        code, digest = find_code(agent, {}, loader)
        return AgentSpec(code), digest
    return _find_command(_split(agent) if isinstance(agent, str) else agent, loader.folder.absolute())


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text) or [""]
    except ValueError as error:
        raise NodeError(f'tasks.agent: "{text}" cannot be split into words ({error}). Use a list.') from None


def _find_command(command: Sequence[str], folder: Path) -> tuple[AgentSpec, bytes]:
    program, *arguments = command
    path = shutil.which(locate(program, folder) if os.sep in program else program, path=search_path())
    if path is None:
        raise NodeError(
            f'tasks.agent: "{program}" is neither a function, as "FILE.py:NAME", nor a program that can be '
            'run. Write a script with its interpreter, as ["python", "agent.py"].'
        )
    if any("\0" in argument for argument in arguments):
        raise NodeError("tasks.agent: an argument holds a null character. Remove it.")
    # An installed program may be another build, in another place, on each trainer.
    is_own = os.sep in program and Path(path).resolve().is_relative_to(folder.resolve())
    hashed_program = _hash_argument(str(path), folder) if is_own else Path(program).name
    digest = derive(hashed_program, *(_hash_argument(argument, folder) for argument in arguments))
    name = shlex.join([Path(program).name, *arguments])[:_MAX_NAME]
    options = {"command": [str(Path(path).absolute()), *arguments], "folder": folder}
    code = builtin_code(name, "command", "CommandAgent", folder, options)
    return AgentSpec(code, is_builtin=True, starts_program=True), digest


def _hash_argument(argument: str, folder: Path) -> bytes:
    """Hash an argument. For a file, also in `--option=FILE`, its name and contents stand for its path."""
    option, _, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
    file = folder / value
    if not os.path.isfile(file):  # noqa: PTH113 (pathlib raises for a long text)
        return derive(argument)
    try:
        with file.open("rb") as stream:
            return derive(option, file.name, hashlib.file_digest(stream, "sha256").digest())
    except OSError as error:
        raise NodeError(f"tasks.agent: {file} cannot be read: {error.strerror}.") from None
