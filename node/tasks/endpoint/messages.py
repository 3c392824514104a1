"""Normalizes a request's messages and tools, so that how a client echoes them makes no difference."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from ..task import Chat, Schema
from ..template import call_id
from ..tool_calls import ToolCall
from .errors import ApiError
from .guard import is_too_deep

MAX_MESSAGES = 4096
MAX_TOOLS = 512

REASONING = "reasoning_content"
"""The key of a normalized message's reasoning."""


class TextPart(BaseModel):
    """One item of a message's content. The policy reads no images, audio or files."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""


Content = str | list[TextPart] | None


class CalledFunction(BaseModel):
    """The function of a tool call, with its arguments as JSON text or as an object."""

    name: str
    arguments: str | dict[str, Any] | None = None


class Call(BaseModel):
    """A tool call in an assistant's message."""

    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    """A message as clients send it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """What vLLM and OpenRouter call `reasoning_content`."""
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Function(BaseModel):
    """The definition of a tool."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @field_validator("parameters")
    @classmethod
    def _has_named_properties(cls, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
        if parameters and not isinstance(parameters.get("properties", {}), dict):
            raise ValueError('"properties" must be an object')
        return parameters

    def for_template(self) -> Schema:
        """Return the tool as chat templates take it. Many fail without a description or parameters."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def read_messages(messages: Iterable[Message]) -> Chat:
    """Normalize a request's messages.

    Tool calls get ids by their position, since clients make up random ones and some templates show them.
    """
    chat: Chat = []
    calls_by_id: dict[str | None, dict[str, Any]] = {}
    call_count = 0
    for message in messages:
        content = text_of(message.content)
        if message.role == "assistant":
            calls = message.tool_calls or []
            reasoning = message.reasoning_content or message.reasoning or ""
            reply = assistant_message(content, reasoning, [_read_call(call) for call in calls])
            for call, normalized in zip(calls, reply.get("tool_calls", ()), strict=True):
                normalized["id"] = call_id(call_count)
                calls_by_id[call.id] = normalized
                call_count += 1
            chat.append(reply)
        elif message.role == "tool":
            answered = calls_by_id.get(message.tool_call_id)
            name = answered["function"]["name"] if answered else message.name or "unknown"
            answered_id = answered["id"] if answered else call_id(call_count)
            chat.append({"role": "tool", "name": name, "tool_call_id": answered_id, "content": content})
        else:
            chat.append({"role": "user" if message.role == "user" else "system", "content": content})
    return chat


def assistant_message(content: str, reasoning: str, calls: Iterable[ToolCall]) -> dict[str, Any]:
    """Build a normalized reply, which has only the keys that hold something, besides its content."""
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning.strip():
        message[REASONING] = reasoning
    if tool_calls := [call.for_chat for call in calls]:
        message["tool_calls"] = tool_calls
    return message


def text_of(content: Content) -> str:
    """Return a message's content as one text, with a line break between its parts, as vLLM does."""
    if isinstance(content, list):
        return "\n".join(part.text for part in content)
    return content or ""


def _read_call(call: Call) -> ToolCall:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = None if is_too_deep(arguments) else json.loads(arguments)
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(
            f"The arguments of a call of {call.function.name[:64]!r} are not a JSON object.",
            code="invalid_value",
            param="messages",
        )
    return ToolCall(call.function.name, arguments)
