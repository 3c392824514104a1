"""Finding the tools and the environment that a source's settings name."""

import inspect
from typing import Any

from ....swarm.wire import derive
from ...config.import_ref import ImportRef
from ...config.settings import SourceSettings
from ...config.user_code import CodeLoader, LoadedCode
from ...errors import NodeError
from ...recipe import Episodes
from ..code_ref import CodeRef, pickle_function
from . import mcp_servers, text_arena
from .environment import is_environment
from .protocol import EnvSpec, McpServer
from .trl_environments import is_trl_source

_BUILTIN_TOOLS = {
    "builtin:calculator": "calculator",
    "builtin:python": "make_python_tool",
}
"""The name of each one in `builtin_tools`."""
_TIMEOUT_PER_CPU_SECOND = 4
"""The sandbox allows three times its CPU seconds by the clock, and must answer before the tool times out."""


def find_env_spec(
    settings: SourceSettings, limits: Episodes, loader: CodeLoader
) -> tuple[EnvSpec, bytes] | None:
    """Return a source's tools and environment with a digest of their code, or None if it is single-turn."""
    found_tools = [_find_tool(use, limits, loader) for use in settings.tools]
    tools = tuple(code_ref for code_ref, _ in found_tools)
    digests = [digest for _, digest in found_tools]
    makes_tasks = _names_an_environment(settings.source, loader)
    has_own_held_out = settings.held_out not in (None, settings.source) or settings.options.get("held_out")
    if makes_tasks and (settings.environment or has_own_held_out):
        raise NodeError(
            f"{settings.source} is an environment with tasks of its own. Remove environment and held_out."
        )
    environment = None
    if makes_tasks:
        environment, digest = _find_source(settings.source, settings.source_options, loader)
        digests.append(digest)
    elif settings.environment:
        options = settings.options.get("environment", {})
        if not isinstance(options, dict):
            raise NodeError("tasks.options.environment must be a table of options for tasks.environment.")
        environment, digest = find_code(settings.environment, options, loader)
        digests.append(digest)
    if not digests:
        return None
    spec = EnvSpec(tools, environment, makes_tasks, has_levels=settings.difficulty is not None)
    return spec, derive(*digests)


def find_code(use: str, options: dict[str, Any], loader: CodeLoader) -> tuple[CodeRef, bytes]:
    """Return a reference by which a child process can load the code named `use`, and the code's digest."""
    if use in loader.given:
        return CodeRef(use, pickle_function(use, loader.given[use]), options), derive(loader.hashed_text(use))
    import_ref = loader.find(use)
    digest = derive(import_ref.name if import_ref.file else use, import_ref.hashed_text)
    return CodeRef(use, import_ref, options), digest


def find_game(source: str, options: dict[str, Any], loader: CodeLoader) -> tuple[CodeRef, LoadedCode]:
    """Return the environment of the source "textarena:ID", for a child process and for this one."""
    game_class = text_arena.TextArenaGame
    import_ref = ImportRef(game_class.__module__, game_class.__name__, loader.folder.absolute())
    arguments = {"game": source.removeprefix(text_arena.PREFIX), "options": options}
    digest = derive(source, text_arena.installed_version())
    return CodeRef(source, import_ref, arguments), LoadedCode(source, game_class, digest)


def can_be_source(value: Any) -> bool:
    """Return whether `value` is an environment's class, of either kind, whose `reset` can make tasks."""
    return is_environment(value) or is_trl_source(value)


def _names_an_environment(source: str, loader: CodeLoader) -> bool:
    if source.startswith(text_arena.PREFIX):
        return True
    is_code = source.rpartition(":")[0].endswith(".py") or inspect.isclass(loader.given.get(source))
    return is_code and can_be_source(loader.load(source).value)


def _find_source(source: str, options: dict[str, Any], loader: CodeLoader) -> tuple[CodeRef, bytes]:
    if not source.startswith(text_arena.PREFIX):
        return find_code(source, options, loader)
    code_ref, code = find_game(source, options, loader)
    return code_ref, code.digest


def _find_tool(use: str, limits: Episodes, loader: CodeLoader) -> tuple[CodeRef | McpServer, bytes]:
    if use.startswith(mcp_servers.PREFIX):
        # Its address may differ between trainers, and hold a secret. Its tools are hashed once listed.
        return mcp_servers.parse_server(use, loader.folder.absolute(), limits.timeout), derive("mcp")
    if use.startswith(("http://", "https://")):
        raise NodeError('tasks.tools has a URL. If it is that of an MCP server, write it as "mcp:URL".')
    if use in _BUILTIN_TOOLS:
        import_ref = ImportRef(f"{__package__}.builtin_tools", _BUILTIN_TOOLS[use], loader.folder.absolute())
        options = {}
        if use == "builtin:python":
            options["seconds"] = max(int(limits.timeout / _TIMEOUT_PER_CPU_SECOND), 1)
        return CodeRef(use, import_ref, options), derive(use)
    if use not in loader.given and (use.startswith("builtin:") or ":" not in use):
        raise NodeError(
            f'tasks.tools: "{use}" is neither a function, as "tools.py:search", nor one of: '
            f"{', '.join(_BUILTIN_TOOLS)}, mcp:URL, mcp:COMMAND."
        )
    return find_code(use, {}, loader)
