"""What the routes share: the fields that every request may have, ids, and the `Route` interface."""

import hashlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator, model_validator

from ...config.settings import check_template_kwargs
from ...records import BYTES_PER_ID, unpack_ids
from ..tool_calls import ToolCall
from .query import MODEL_NAME, Choice, Draft, Query

MAX_CHOICES = 128
MAX_STOPS = 16

TokenLimit = Annotated[int, Field(ge=1)]
Json = dict[str, Any]

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
}
"""The sampling fields that are ignored, with the values at which they would change nothing."""


class RequestBody(BaseModel, extra="allow"):
    """The fields of every route. Null is the same as absent, and unknown fields are ignored."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    seed: int | None = None
    stream: bool = False
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, kwargs: Json) -> Json:
        return check_template_kwargs(kwargs)

    def sampling_notices(self) -> list[str]:
        """Say which of the request's sampling fields are ignored."""
        others = self.model_extra or {}
        return [
            f"A request sets {name}, which is ignored: the policy samples with a temperature alone."
            for name, neutral in _NEUTRAL_VALUES.items()
            if name in others and others[name] not in neutral
        ]


class StreamOptions(BaseModel):
    """The options of a streamed completion."""

    include_usage: bool | None = False


class CompletionBody(RequestBody):
    """The fields that chat completions and text completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: TokenLimit | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=MAX_STOPS)] = []
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The stop strings that are not empty."""
        return tuple(filter(None, self.stop))


class Route(ABC):
    """One request in one of the API's formats. Its constructor validates the fields and sets `query`."""

    query: Query

    def __init__(self, body: RequestBody) -> None:
        self.is_streamed = body.stream
        self.model = MODEL_NAME
        self._created = int(time.time())
        self._id = ""
        self._sent: dict[int, Draft] = {}

    @abstractmethod
    def response(self, choices: Sequence[Choice]) -> Json:
        """Build the whole response."""

    @abstractmethod
    def draft_events(self, draft: Draft) -> Iterator[str]:
        """Yield the server-sent events for what a draft adds."""

    @abstractmethod
    def last_events(self, choices: Sequence[Choice]) -> Iterator[str]:
        """Yield the server-sent events for all that the drafts left out, and end the stream."""

    def error_event(self, error: Json) -> str:
        """Return the event that ends a stream which has failed."""
        return event(error)

    def _id_for(self, choices: Sequence[Choice]) -> str:
        """Return the response's id. It derives from the tokens, unless a stream began without them."""
        if not self._id:
            self._id = _hash_tokens(choices) if choices else secrets.token_hex(12)
        return self._id

    def _unsent(self, draft: Draft) -> Draft:
        """Return what a draft adds to those before it, and count that as sent."""
        sent = self._sent.get(draft.choice, Draft(draft.choice, "", ""))
        self._sent[draft.choice] = draft
        return Draft(draft.choice, added(sent.content, draft.content), added(sent.reasoning, draft.reasoning))


def added(sent: str, text: str) -> str:
    """Return what a text adds to the one that was streamed before it.

    Once a reply has a tool call, its text is stripped. A late </think> replaces the text altogether.
    """
    return text.removeprefix(sent if text.startswith(sent) else sent.lstrip())


def event(data: Json, name: str = "") -> str:
    """Write one server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


END_OF_STREAM = "data: [DONE]\n\n"


def identified_calls(choice: Choice) -> list[tuple[str, ToolCall]]:
    """Give each of a choice's tool calls an id, which derives from the choice's tokens."""
    stem = _hash_tokens([choice]) if choice.calls else ""
    return [(f"call_{stem}{number}", call) for number, call in enumerate(choice.calls)]


def arguments_json(call: ToolCall) -> str:
    """Write a call's arguments as JSON text."""
    return json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()


def prompt_ids(choice: Choice) -> tuple[int, ...]:
    """Return the token ids of a choice's prompt."""
    return unpack_ids(choice.turn.segments[0].tokens)


def usage(choices: Sequence[Choice], n: int) -> Json:
    """Count the tokens of a completion that has `n` choices for each prompt."""
    prompt_tokens = sum(len(choice.turn.segments[0].tokens) for choice in choices[::n]) // BYTES_PER_ID
    completion_tokens = sum(len(choice.turn.sampled_ids) for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def unenforced_notices(tool_choice: str | Json, output_format: Json) -> list[str]:
    """Say which of a request's constraints on the reply are not enforced."""
    notices = []
    if tool_choice not in ("auto", "none"):
        notices.append(
            'A request requires a tool call. Decoding cannot be constrained, so that is taken as "auto".'
        )
    if format_instruction(output_format):
        notices.append(
            "A request requires JSON. Decoding cannot be constrained, so the prompt asks for it instead."
        )
    return notices


def format_instruction(output_format: Json) -> str:
    """Return the text that asks the model for a `response_format`, or "" for plain text."""
    if output_format.get("type") not in ("json_object", "json_schema"):
        return ""
    definition = output_format.get("json_schema", output_format)
    if isinstance(definition, dict) and (schema := definition.get("schema")):
        return f"Answer with JSON alone, which follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    return "Answer with a JSON object alone."


def max_calls(tool_choice: str | Json, parallel_tool_calls: bool) -> int | None:
    """Return the most tool calls that a request takes from one reply."""
    if tool_choice == "none":
        return 0
    return None if parallel_tool_calls else 1


def _hash_tokens(choices: Sequence[Choice]) -> str:
    digest = hashlib.sha256()
    for choice in choices:
        for segment in choice.turn.segments:
            digest.update(segment.tokens)
    return digest.hexdigest()[:24]
