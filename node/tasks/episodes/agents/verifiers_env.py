"""Loading a verifiers environment with defaults that stay on this machine. It runs under verifiers' Python.

Left alone, verifiers rents a sandbox from Prime Intellect for each rollout, sends a judge's requests there,
and downloads uv and the packages of its chat harness.
"""

import copy
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....errors import NodeError, describe_error
from ...user_process import RequestHandler
from .variables import CLOSED_URL, confine_defaults

TASK_COLUMN = "task"
"""The column of a row that holds all of its task's data."""
DEFAULT_LIMIT = 10_000
"""How many tasks are taken from a task set that has no end."""


def import_verifiers(module: str = "") -> Any:
    """Import verifiers.v1, or one of its modules. Raises NodeError if this interpreter has none."""
    try:
        return importlib.import_module(f"verifiers.v1.{module}".rstrip("."))
    except Exception as error:
        raise NodeError(
            f"{sys.executable} cannot import verifiers 0.4 ({describe_error(error)}). Install it in an "
            "environment of its own, and name that environment's Python in tasks.options.python."
        ) from None


def load_environment(table: dict[str, Any], max_turns: int | None = None) -> Any:
    """Create the environment of an [env] table. Raises NodeError if it is wrong, or unsafe by default."""
    os.environ.setdefault("PRIME_INFERENCE_URL", CLOSED_URL)
    loaders = import_verifiers("utils.loaders")
    taskset_id = table["taskset"]["id"]
    try:
        module = loaders.import_taskset(taskset_id)
        _share_with_tool_servers(module)
        declared = loaders.resolve_env_config(copy.deepcopy(table))
        table = copy.deepcopy(table)
        for role, agent in import_verifiers("configs.agent").agent_config_fields(declared).items():
            table[role] = _defaults_for(role, agent, table, max_turns) | table.get(role, {})
        return loaders.load_environment(loaders.resolve_env_config(table))
    except NodeError:
        raise
    except Exception as error:
        raise NodeError(f"verifiers:{taskset_id} cannot be loaded: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    """Describe an error in one line. For a wrong setting, that names the setting."""
    errors: Callable[[], list[Any]] | None = getattr(error, "errors", None)
    if not callable(errors):
        return describe_error(error)
    problem = errors()[0]
    return f"tasks.options.{'.'.join(map(str, problem['loc']))}: {problem['msg']}."


def _share_with_tool_servers(module: Any) -> None:
    """Let the processes of a task set's tools import it, if it lies beside the run file."""
    file = Path(module.__file__)
    folder = file.parents[1] if file.name == "__init__.py" else file.parent
    if "." not in module.__name__ and folder.name != "site-packages":
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))


def _defaults_for(role: str, agent: Any, table: dict[str, Any], max_turns: int | None) -> dict[str, Any]:
    """Return our defaults for one of an environment's agents. The owner's options override them."""
    loaders = import_verifiers("utils.loaders")
    defaults: dict[str, Any] = {}
    if agent.max_turns is None:  # So that verifiers ends the episode at the limit, and still scores it.
        defaults["max_turns"] = max_turns
    harness_id = agent.harness.id if agent.harness else loaders.default_harness_id(table["taskset"]["id"])
    if agent.harness is None and harness_id == "bash":
        harness_id = "null"
        defaults["harness"] = {"id": harness_id}
    if "runtime" in table.get(role, {}):
        return defaults
    runtime = agent.runtime
    if "runtime" not in agent.model_fields_set:
        runtime = import_verifiers().SubprocessConfig()
        defaults["runtime"] = {"type": runtime.type}
    setting = f"tasks.options.{role}.runtime.type"
    if not import_verifiers("runtimes").runtime_is_local(runtime):
        raise NodeError(
            f'The environment runs its "{role}" at "{runtime.type}", which is an outside service. Set '
            f'{setting} to that to allow it, or to "docker" or "subprocess".'
        )
    if runtime.type == "subprocess" and loaders.harness_class(harness_id).EXECUTES_CODE:
        raise NodeError(
            f'The harness "{harness_id}" runs commands that the model writes. Set {setting} to "docker", or '
            'to "subprocess" to run them on this machine with no sandbox.'
        )
    return defaults


def avoid_downloads() -> None:
    """Run verifiers' chat harness with this interpreter, which has its packages, and never install uv."""
    runtime_class = import_verifiers("runtimes.subprocess").SubprocessRuntime
    chat_program = import_verifiers("harnesses.utils.launch").CHAT_PROGRAM_SOURCE
    prepare_with_uv = runtime_class.prepare_uv_script
    os.environ["PATH"] = os.pathsep.join(
        (os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent))
    )

    async def prepare_script(runtime: Any, script: str | bytes, *args: Any, **kwargs: Any) -> list[str]:
        if script == chat_program:
            return [sys.executable, "-P", "-c", chat_program]
        if shutil.which("uv") is None:
            raise RuntimeError("The environment runs a script with uv. Install uv beside verifiers.")
        return await prepare_with_uv(runtime, script, *args, **kwargs)

    runtime_class.prepare_uv_script = prepare_script


class TasksetHandler(RequestHandler):
    """A child process that lists the tasks of a task set. It takes no requests."""

    def load(self, code: tuple[dict[str, Any], int | None, Path]) -> list[dict[str, Any]]:
        """Return the data of each task. `code` is the [env] table, a limit and the run file's folder."""
        table, limit, folder = code
        confine_defaults()
        sys.path.append(str(folder))
        taskset = load_environment(table).taskset
        if limit is not None or not taskset.bounded:
            taskset = taskset.take(limit or DEFAULT_LIMIT)
        try:
            return [task.data.model_dump(mode="json") for task in taskset]
        except Exception as error:
            name = table["taskset"]["id"]
            raise NodeError(f"verifiers:{name} cannot list its tasks: {describe_error(error)}") from None

    def handle(self, request: Any) -> None:
        raise TypeError(request)
