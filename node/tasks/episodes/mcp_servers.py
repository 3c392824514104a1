"""The tools of an MCP server, over streamable HTTP or stdio. A child process holds the connection."""

import importlib.util
import json
import logging
import os
import re
import shlex
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ...errors import NodeError, TransientError
from ...extras import how_to_install
from ..user_process import search_path
from .protocol import McpServer, ToolError
from .redaction import redact_and_shorten

PREFIX = "mcp:"
MAX_TOOLS = 1024
"""The most tools that one server may list."""

_START_TIMEOUT = 60.0
"""Seconds for a command to start its server."""
_CONNECT_TIMEOUT = 10.0
_STOP_SECONDS = 10.0
"""More than the client takes to end a server that is stuck."""
_TRIES = 2
"""A call is repeated once on a new connection, since the old one may have died at any time before it."""
_MIN_SECRET_LENGTH = 8
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SERVER_SCRIPT = (
    '(while kill -0 "$PPID" && kill -0 $$; do sleep 1; done; kill -s KILL -- "-$$") '
    '</dev/null >/dev/null 2>&1 & exec "$@"'
)
"""Runs a server, and kills its process group once our process has died. The client starts it in a session of
its own, where the end of our process group would not reach it."""


def parse_server(use: str, folder: Path, timeout: float) -> McpServer:
    """Read "mcp:URL" or "mcp:COMMAND ARGS". Raises NodeError, without quoting `use`, if it is neither."""
    if importlib.util.find_spec("mcp") is None:
        raise NodeError(f"An MCP server in tasks.tools needs mcp. {how_to_install('mcp')}")
    text = use.removeprefix(PREFIX).strip()
    with suppress(ValueError):
        if re.match(r"\S*://", text):
            url = _expand_variables(text)
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname:
                port = f":{parts.port}" if parts.port else ""
                name = f"{PREFIX}{parts.scheme}://{parts.hostname}{port}"
                return McpServer(name, url, folder, timeout, _CONNECT_TIMEOUT)
        elif words := shlex.split(text):
            return _parse_command(words, folder, timeout)
    raise NodeError(
        'tasks.tools: write an MCP server as "mcp:http://HOST:PORT/PATH", or as "mcp:COMMAND ARGS" with any '
        "quotes closed."
    )


def _parse_command(words: list[str], folder: Path, timeout: float) -> McpServer:
    if "=" in words[0]:
        raise NodeError('tasks.tools: to set a variable for a server, write "mcp:env NAME=VALUE COMMAND".')
    name = f"{PREFIX}{Path(words[0]).name}"
    command = tuple(map(_expand_variables, words))
    program = folder / command[0] if "/" in command[0] else command[0]
    if shutil.which(program, path=search_path()) is None:
        raise NodeError(f"{name}: there is no such program. Install it, or fix tasks.tools.")
    return McpServer(name, command, folder, timeout, _START_TIMEOUT)


def longest_call(server: McpServer) -> float:
    """Return the seconds after which `McpConnection.call` has surely timed out by itself."""
    return _TRIES * (_START_TIMEOUT + server.timeout + _STOP_SECONDS)


class McpConnection:
    """A connection to one server, which is made on first use and again after it is lost."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._resources = ExitStack()
        self._client: Any = None
        self._portal: Any = None
        for library in ("mcp", "httpx2"):  # What they log may quote the URL.
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)

    def list_schemas(self) -> list[dict[str, Any]]:
        """Return the schemas of the server's tools, by name. Raises NodeError if there are none to be had."""
        name = self._server.name
        try:
            tools = self._list_tools()
        except Exception as error:
            if isinstance(self._server.address, str):
                raise TransientError(
                    f"{name} does not list its tools ({self._describe(error)}). Start it, or fix its URL."
                ) from None
            raise NodeError(
                f"{name} does not list its tools ({self._describe(error)}). Try its command in a shell."
            ) from None
        if not tools:
            raise NodeError(f"{name} has no tools. Remove it from tasks.tools.")
        if len(tools) > MAX_TOOLS:
            raise NodeError(f"{name} lists over {MAX_TOOLS} tools. Use a server with fewer.")
        return [_schema_of(tool) for tool in sorted(tools, key=lambda tool: tool.name)]

    def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """Call a tool, and return its result as text. Raises ToolError or TimeoutError."""
        from mcp import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

        timeout = self._server.timeout
        for _ in range(_TRIES):
            try:
                self._connect()
            except Exception as error:
                print(f"{self._server.name} cannot be reached ({self._describe(error)})")
                break
            try:
                result = self._portal.call(self._client.call_tool, tool, arguments, timeout)
            except RequestTimeoutError:
                self._disconnect()
                raise TimeoutError(f"the tool took over {timeout:g} s") from None
            except (ConnectionClosedError, SessionNotFoundError):
                self._disconnect()
                continue
            except MCPError as error:
                raise ToolError(self._redact(str(error), str(arguments))) from None
            except Exception as error:
                self._disconnect()
                raise ToolError(self._describe(error)) from None
            if result.is_error:
                raise ToolError(self._redact(_text_of(result), str(arguments)))
            return _text_of(result)
        raise ToolError("the tool's server does not answer")

    def _list_tools(self) -> list[Any]:
        self._connect()
        tools: list[Any] = []
        cursor = None
        for _ in range(MAX_TOOLS + 1):  # Or empty pages could go on for ever.
            page = self._portal.call(partial(self._client.list_tools, cursor=cursor))
            tools += page.tools
            cursor = page.next_cursor
            if cursor is None or len(tools) > MAX_TOOLS:
                break
        return tools

    def _connect(self) -> None:
        """Connect unless that is done. The client's event loop gets a thread, to run between calls too."""
        if self._client is not None:
            return
        from anyio.from_thread import start_blocking_portal
        from mcp import Client

        address = self._server.address
        client = Client(
            address if isinstance(address, str) else self._stdio_parameters(address),
            read_timeout_seconds=self._server.connect_timeout,
            keep_open_on_network_error=isinstance(address, str),
            cache=None,
        )
        with ExitStack() as resources:
            self._portal = resources.enter_context(start_blocking_portal())
            self._client = resources.enter_context(self._portal.wrap_async_context_manager(client))
            self._resources = resources.pop_all()

    def _disconnect(self) -> None:
        self._client = None
        with suppress(Exception):  # The error that broke the connection comes up once more.
            self._resources.close()

    def _stdio_parameters(self, command: tuple[str, ...]) -> Any:
        from mcp import StdioServerParameters

        return StdioServerParameters(
            command="/bin/sh",
            args=["-c", _SERVER_SCRIPT, "sh", *command],
            env=dict(os.environ) | {"PATH": search_path()},
            cwd=self._server.folder,
        )

    def _describe(self, error: BaseException) -> str:
        """Summarize the first of the errors that the client's tasks raised."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return f"{type(error).__name__}: {self._redact(str(error), '')}"

    def _redact(self, message: str, known: str) -> str:
        """Redact an error as any tool's is, and remove the longer parts of the server's address too."""
        address = self._server.address
        text = address if isinstance(address, str) else " ".join(address[1:])
        parts = {part for form in (text, unquote(text)) for part in re.split(r"[\s/:@?&=#]", form)}
        for part in sorted(parts, key=len, reverse=True):
            if len(part) >= _MIN_SECRET_LENGTH:
                message = message.replace(part, "<secret>")
        return redact_and_shorten(" ".join(message.split()), known)


def _expand_variables(text: str) -> str:
    """Put the value of an environment variable in place of each ${NAME}."""
    for name in _VARIABLE.findall(text):
        if name not in os.environ:
            raise NodeError(f"An MCP server in tasks.tools uses the environment variable {name}. Set it.")
    return _VARIABLE.sub(lambda match: os.environ[match[1]], text)


def _schema_of(tool: Any) -> dict[str, Any]:
    """Return a tool as chat templates take it. Some of them fail without a description or properties."""
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    definition = {
        "name": tool.name,
        "description": (tool.description or "").strip(),
        "parameters": parameters,
    }
    return {"type": "function", "function": definition}


def _text_of(result: Any) -> str:
    """Return a result's parts, each on a line, or else its structured content as JSON."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_text_of_part, result.content))


def _text_of_part(part: Any) -> str:
    """Return the text of a part or of the resource in it. Anything else is only named, as [image/png]."""
    if part.type == "resource_link":
        return f"[link: {part.name}]"
    content = part.resource if part.type == "resource" else part
    if isinstance(text := getattr(content, "text", None), str):
        return text
    return f"[{getattr(content, 'mime_type', None) or part.type}]"
