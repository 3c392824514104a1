"""The built-in agent for an OpenEnv server: it shows the model each observation, and sends back its actions.

It speaks the server's WebSocket protocol itself, since OpenEnv's package cannot be installed beside mcp 2.
"""

import asyncio
import contextlib
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake

from ....errors import describe_error
from ..tools import truncate
from .protocol import AgentError, BuiltinAgent

Message = dict[str, Any]

_LIMIT_CODES = ("turn_limit_exceeded", "context_length_exceeded")
"""The endpoint's errors after which an episode ends with the rewards that it has."""
_MAX_MESSAGE_BYTES = 16 << 20
_FIRST_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 1.0
"""The delay between tries for a session doubles up to this."""
_MAX_QUOTED_CHARACTERS = 300


class _ServerFull(Exception):
    """All of the server's sessions are taken."""


class _InvalidAction(Exception):
    """A reply is no action. The model is told why, and tries again."""


class _Step(NamedTuple):
    """The server's answer to a reset or an action."""

    observation: dict[str, Any]
    reward: float
    is_done: bool


class _Response(NamedTuple):
    """What follows from one reply."""

    messages: list[Message]
    reward: float = 0.0
    is_done: bool = False


@dataclass
class OpenEnvAgent(BuiltinAgent):
    """Plays each episode in a session of its own, and returns the reward of each reply."""

    url: str
    headers: dict[str, str]
    action_schema: dict[str, Any]
    action_field: str | None
    """The field of an action that takes the whole reply. If None, the reply must hold the action as JSON."""
    observation_template: str | None
    reset_arguments: dict[str, Any]
    max_observation: int
    timeout: float

    async def play(self, arguments: dict[str, Any], report_waiting: Callable[[], None]) -> list[float]:
        connection, first = await self._open_session(arguments["seed"], report_waiting)
        async with connection:
            if first.is_done:
                raise AgentError("was done before the first action")
            tools = await _list_tools(connection) if self._has_tools else []
            messages = [{"role": "user", "content": self._show(first) + self._instruction}]
            rewards = []
            while (reply := await asyncio.to_thread(_ask_model, arguments, messages, tools)) is not None:
                response = await (self._call_tools if self._has_tools else self._act)(connection, reply)
                rewards.append(response.reward)
                if response.is_done:
                    break
                messages += [reply, *response.messages]
            return rewards

    @property
    def _has_tools(self) -> bool:
        """Whether the actions are calls of MCP tools, which the server lists."""
        return self.action_schema["properties"].keys() <= {"type", "tool_name", "arguments"} and (
            self.action_field is None
        )

    @property
    def _instruction(self) -> str:
        """What follows the first observation, to say how an action is written. Plain text needs nothing."""
        if self._has_tools:
            return ""
        if self.action_field is None:
            return f"\n\nReply with a JSON object that has this schema: {json.dumps(self.action_schema)}"
        field = self.action_schema["properties"][self.action_field]
        if field.get("type") == "string" and "enum" not in field:
            return ""
        schema = field | {key: value for key, value in self.action_schema.items() if key == "$defs"}
        return f"\n\nReply with only a value that has this schema: {json.dumps(schema)}"

    async def _open_session(
        self, seed: int, report_waiting: Callable[[], None]
    ) -> tuple[ClientConnection, _Step]:
        """Connect and reset. Wait for as long as the server is full, and for the time limit if it is down."""
        delay = _FIRST_DELAY_SECONDS
        answered_at = time.monotonic()
        while True:
            try:
                async with contextlib.AsyncExitStack() as on_failure:
                    connection = await connect(
                        self.url,
                        additional_headers=self.headers,
                        max_size=_MAX_MESSAGE_BYTES,
                        ping_timeout=None,
                    )
                    on_failure.push_async_callback(connection.close)
                    first = await _request(connection, "reset", self.reset_arguments | {"seed": seed})
                    on_failure.pop_all()
                    report_waiting()
                    return connection, first
            except _ServerFull:
                answered_at = time.monotonic()
            except (OSError, InvalidHandshake, ConnectionClosed) as error:
                if time.monotonic() - answered_at > self.timeout:
                    raise AgentError(f"cannot be reached ({describe_error(error)})") from None
            report_waiting()
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _MAX_DELAY_SECONDS, self.timeout / 4)

    async def _act(self, connection: ClientConnection, reply: Message) -> _Response:
        """Take the action in a reply."""
        try:
            step = await _request(connection, "step", self._read_action(reply["content"] or ""))
        except _InvalidAction as error:
            return _Response(
                [{"role": "user", "content": self._shorten(f"That is no valid action: {error}")}]
            )
        return _Response([{"role": "user", "content": self._show(step)}], step.reward, step.is_done)

    def _read_action(self, text: str) -> dict[str, Any]:
        if self.action_field is not None:
            return {self.action_field: text.strip()}  # The server converts it to a number, if it needs one.
        try:
            return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
        except (ValueError, RecursionError):
            raise _InvalidAction("it holds no JSON object.") from None

    async def _call_tools(self, connection: ClientConnection, reply: Message) -> _Response:
        """Make a reply's tool calls. A reply that has none ends the episode."""
        results = []
        reward = 0.0
        for call in reply.get("tool_calls") or []:
            function = call["function"]
            action = {"tool_name": function["name"], "arguments": json.loads(function["arguments"])}
            step = await _request(connection, "step", {"type": "call_tool", **action})
            reward += step.reward
            if step.is_done:
                return _Response([], reward, is_done=True)
            text = self._shorten(_tool_result(step.observation))
            results.append({"role": "tool", "tool_call_id": call["id"], "content": text})
        return _Response(results, reward, is_done=not results)

    def _show(self, step: _Step) -> str:
        """Return an observation as the model reads it. Its metadata may give the answer away."""
        if self.observation_template is not None:
            try:
                return self._shorten(self.observation_template.format_map(step.observation))
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                raise AgentError(
                    f"has observations that tasks.options.observation does not fit "
                    f"({describe_error(error)}). Their fields are: {', '.join(step.observation)}"
                ) from None
        fields = {name: value for name, value in step.observation.items() if name != "metadata"}
        match list(fields.values()):
            case [str(text)]:
                return self._shorten(text)
        return self._shorten(json.dumps(fields, ensure_ascii=False))

    def _shorten(self, text: str) -> str:
        return truncate(text, self.max_observation)


async def _request(connection: ClientConnection, kind: str, data: dict[str, Any]) -> _Step:
    """Send a reset or a step, and return the server's answer."""
    with contextlib.suppress(ConnectionClosed):  # A full server says so and closes, without being asked.
        await connection.send(json.dumps({"type": kind, "data": data}))
    answer = json.loads(await connection.recv())
    content = answer["data"]
    if answer["type"] != "error":
        return _Step(content["observation"], float(content.get("reward") or 0), bool(content.get("done")))
    if content.get("code") == "CAPACITY_REACHED":
        raise _ServerFull
    if content.get("code") == "VALIDATION_ERROR" and kind == "step":
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}." for one in content.get("errors", ()))
        raise _InvalidAction(" ".join(problems))
    raise AgentError(f"failed in {kind}: {str(content.get('message'))[:_MAX_QUOTED_CHARACTERS]}")


async def _list_tools(connection: ClientConnection) -> list[dict[str, Any]]:
    """Return the session's MCP tools, as the endpoint takes them."""
    step = await _request(connection, "step", {"type": "list_tools"})
    functions = (
        {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
        for tool in step.observation["tools"]
    )
    return [{"type": "function", "function": function} for function in functions]


def _tool_result(observation: dict[str, Any]) -> str:
    """Return the result of an MCP tool as text."""
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    match observation.get("result"):
        case {"content": list(parts)} if all(isinstance(part, dict) and "text" in part for part in parts):
            return "\n".join(part["text"] for part in parts)
        case str(text):
            return text
        case result:
            return json.dumps(result, ensure_ascii=False)


def _ask_model(arguments: dict[str, Any], messages: list[Message], tools: list[Any]) -> Message | None:
    """Return the model's next message, or None if the episode has reached a limit. This blocks."""
    body = {"model": arguments["model"], "messages": messages} | ({"tools": tools} if tools else {})
    headers = {"Authorization": f"Bearer {arguments['api_key']}", "Content-Type": "application/json"}
    url = f"{arguments['base_url']}/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]
    except urllib.error.HTTPError as refusal:
        error = json.load(refusal)["error"]
        if error["code"] in _LIMIT_CODES:
            return None
        raise AgentError(f"made a request that was refused: {error['message']}") from None
