"""`POST /v1/responses`, without state: its items are translated to a chat's messages, and back."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator, model_validator

from .errors import unsupported
from .messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Call,
    CalledFunction,
    Content,
    Function,
    Message,
    read_messages,
    text_of,
)
from .query import Choice, Conversation, Draft, Query
from .route import (
    Json,
    RequestBody,
    Route,
    TokenLimit,
    added,
    arguments_json,
    event,
    format_instruction,
    identified_calls,
    max_calls,
    unenforced_notices,
    usage,
)

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")


class _FunctionCall(CalledFunction):
    call_id: str


class _FunctionOutput(BaseModel):
    call_id: str
    output: Content


class _Reasoning(BaseModel):
    content: Content = None
    summary: Content = None


# A tag has a space, so that `invalid_field` does not take it for the name of a field.
_Item = Annotated[
    Annotated[Message, Tag("message item")]
    | Annotated[_FunctionCall, Tag("function_call item")]
    | Annotated[_FunctionOutput, Tag("function_call_output item")]
    | Annotated[_Reasoning, Tag("reasoning item")],
    Discriminator(
        lambda item: f"{item.get('type') or 'message'} item" if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="An item must be a message, reasoning, function_call or function_call_output",
    ),
]


class _Tool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_function(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise ValueError("Only function tools are supported, since the server runs no tools itself")
        return tool


class _TextOptions(BaseModel):
    format: Json | None = None


class _Body(RequestBody):
    input: Annotated[list[_Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    max_output_tokens: TokenLimit | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items


class ResponsesRoute(Route):
    """A request for a response."""

    def __init__(self, fields: Json) -> None:
        for name in _STATEFUL_FIELDS:
            if fields.get(name):
                raise unsupported(name, "Nothing is stored, so send the whole conversation as 'input'.")
        body = self._body = _Body.model_validate(fields)
        super().__init__(body)
        system = [Message(role="system", content=body.instructions)] if body.instructions else []
        output_format = body.text.format or {}
        conversation = Conversation(
            read_messages([*system, *_as_messages(body.input)]),
            [tool.for_template() for tool in body.tools],
            body.chat_template_kwargs,
            format_instruction(output_format),
        )
        self.query = Query(
            [conversation],
            max_tokens=body.max_output_tokens,
            max_calls=max_calls(body.tool_choice, body.parallel_tool_calls),
            temperature=body.temperature,
            seed=body.seed,
            notices=(*body.sampling_notices(), *unenforced_notices(body.tool_choice, output_format)),
        )
        self._event_numbers = itertools.count()
        self._streamed: list[Json] = []
        """The output items that the stream has begun. Only the last is not done."""

    def response(self, choices: Sequence[Choice]) -> Json:
        [choice] = choices
        counts = usage(choices, 1)
        answer_tokens = choice.reply.answer_tokens or 0
        reasoning_tokens = max(counts["completion_tokens"] - answer_tokens, 0) if choice.reasoning else 0
        is_cut = choice.finish_reason == "length"
        return self._envelope(choices) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output(choices),
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": counts["total_tokens"],
            },
        }

    def draft_events(self, draft: Draft) -> Iterator[str]:
        return self._item_events((), self._text_items((), draft.reasoning, draft.content))

    def last_events(self, choices: Sequence[Choice]) -> Iterator[str]:
        response = self.response(choices)
        yield from self._item_events(choices, response["output"])
        yield from self._end_item()
        yield self._event(response["status"], response=response)

    def error_event(self, error: Json) -> str:
        return self._event("failed", response=self._envelope(()) | {"status": "failed"} | error)

    def _envelope(self, choices: Sequence[Choice]) -> Json:
        body = self._body
        return {
            "id": f"resp_{self._id_for(choices)}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "output": [],
            "instructions": body.instructions,
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }

    def _output(self, choices: Sequence[Choice]) -> list[Json]:
        [choice] = choices
        items = self._text_items(choices, choice.reasoning, choice.content, has_message=not choice.calls)
        for call_id, call in identified_calls(choice):
            item = {"type": "function_call", "id": f"fc_{call_id}", "status": "completed", "call_id": call_id}
            items.append(item | {"name": call.name, "arguments": arguments_json(call)})
        return items

    def _text_items(
        self, choices: Sequence[Choice], reasoning: str, content: str, has_message: bool = False
    ) -> list[Json]:
        """Build the items for a reply's texts. With `has_message`, there is a message even if it is empty."""
        stem = self._id_for(choices)
        items: list[Json] = []
        if reasoning:
            part = {"type": "reasoning_text", "text": reasoning}
            items.append({"type": "reasoning", "id": f"rs_{stem}", "summary": [], "content": [part]})
        if content or has_message:
            part = {"type": "output_text", "text": content, "annotations": []}
            items.append({"type": "message", "id": f"msg_{stem}", "role": "assistant", "content": [part]})
        return [item | {"status": "completed"} for item in items]

    def _item_events(self, choices: Sequence[Choice], items: list[Json]) -> Iterator[str]:
        """Yield the events that take the stream from the items that it has sent to these."""
        if items and not self._streamed:
            yield self._event("created", response=self._envelope(choices))
            yield self._event("in_progress", response=self._envelope(choices))
        for item in items:
            if all(item["id"] != begun["id"] for begun in self._streamed):
                yield from self._end_item()
                yield from self._begin_item(item)
            if item["id"] == self._streamed[-1]["id"]:
                kind, text = _streamed_text(item)
                delta = added(_streamed_text(self._streamed[-1])[1], text)
                self._streamed[-1] = item
                if delta:
                    yield self._item_event(f"{kind}.delta", delta=delta, logprobs=[])

    def _begin_item(self, item: Json) -> Iterator[str]:
        if item["type"] == "function_call":
            self._streamed.append(item | {"arguments": "", "status": "in_progress"})
            yield self._item_event("output_item.added", item=self._streamed[-1])
        else:
            part = item["content"][0] | {"text": ""}
            self._streamed.append(item | {"content": [part]})
            yield self._item_event("output_item.added", item=item | {"content": [], "status": "in_progress"})
            yield self._item_event("content_part.added", part=part)

    def _end_item(self) -> Iterator[str]:
        if not self._streamed:
            return
        item = self._streamed[-1]
        kind, text = _streamed_text(item)
        if item["type"] == "function_call":
            yield self._item_event(f"{kind}.done", name=item["name"], arguments=text)
        else:
            yield self._item_event(f"{kind}.done", text=text, logprobs=[])
            yield self._item_event("content_part.done", part=item["content"][0])
        yield self._item_event("output_item.done", item=item)

    def _item_event(self, kind: str, **fields: Any) -> str:
        position = {"item_id": self._streamed[-1]["id"], "output_index": len(self._streamed) - 1}
        return self._event(kind, **position, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._event_numbers), **fields}, name)


def _streamed_text(item: Json) -> tuple[str, str]:
    """Return the name of the events that carry an output item's text, and that text."""
    if item["type"] == "function_call":
        return "function_call_arguments", item["arguments"]
    [part] = item["content"]
    return part["type"], part["text"]


def _as_messages(items: Sequence[Message | _FunctionCall | _FunctionOutput | _Reasoning]) -> list[Message]:
    """Translate input items. A reply's reasoning, its message and its calls, in that order, become one."""
    messages: list[Message] = []
    for item in items:
        reply = messages[-1] if messages and messages[-1].role == "assistant" else None
        if isinstance(item, _Reasoning):
            messages.append(Message(role="assistant", reasoning=text_of(item.content or item.summary)))
        elif isinstance(item, _FunctionOutput):
            messages.append(Message(role="tool", tool_call_id=item.call_id, content=item.output))
        elif isinstance(item, _FunctionCall):
            if reply is None:
                reply = Message(role="assistant")
                messages.append(reply)
            reply.tool_calls = [*(reply.tool_calls or ()), Call(id=item.call_id, function=item)]
        elif item.role == "assistant" and reply is not None and reply.content is None:
            reply.content = item.content
        else:
            messages.append(item)
    return messages
