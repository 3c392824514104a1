"""What a route asks of the model and what it gets back, in the same form for every route."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ...records import Rollout
from ..replies import Reply
from ..task import Chat, Schema
from ..tool_calls import ToolCall

MODEL_NAME = "rollswarm"
"""What agents get as `model`. A request may name any model."""

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Conversation:
    """A chat, as `messages.read_messages` normalizes it, with all else that the template gets."""

    messages: Chat
    tools: list[Schema] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    instruction: str = ""
    """Text for the end of the system message, which asks for a format."""
    continues_reply: bool = False
    """Whether the model continues the last message, which is an assistant's."""


Prompt = Conversation | str | list[int]


@dataclass(frozen=True)
class Query:
    """One request for `n` replies to each of its prompts."""

    prompts: list[Prompt]
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    max_calls: int | None = None
    """The most tool calls that are taken from a reply. With 0, a call stays part of the text."""
    temperature: float | None = None
    seed: int | None = None
    wants_logprobs: bool = False
    notices: tuple[str, ...] = ()
    """For the owner: a sentence on each field that cannot be honoured."""


class TokenLogprob(NamedTuple):
    """A sampled token's text and log-probability."""

    text: str
    logprob: float


@dataclass(frozen=True)
class Choice:
    """One reply, as the client gets it."""

    turn: Rollout
    """The prompt and the reply, cut at its stop string."""
    reply: Reply
    content: str
    reasoning: str
    calls: list[ToolCall]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None


class Draft(NamedTuple):
    """The start of a reply that is still being generated. Later drafts and the choice extend its texts."""

    choice: int
    content: str
    reasoning: str
    has_stopped: bool = False
    """Whether it has reached a stop string, so that further tokens are of no use."""


class Listener(Protocol):
    """What a backend tells about a query before its choices are ready."""

    warn: Callable[[str], None]
    """Tells the owner, unless the owner has been told the same before."""
    wants_drafts: bool

    def on_model(self, name: str) -> None:
        """Name the model that answers, if it is not `MODEL_NAME`. Call it before any draft."""
        ...

    def on_draft(self, draft: Draft) -> None:
        """Stream the start of a reply. After that, an error can no longer have its HTTP status."""
        ...


class Backend(Protocol):
    """The model behind one API key."""

    async def complete(self, query: Query, listener: Listener) -> list[Choice]:
        """Return `n` choices for each prompt in turn, or raise ApiError. A client that leaves cancels it."""
        ...

    def describe(self) -> dict[str, Any]:
        """Return the fields of the model's entry in `/v1/models`, besides the standard ones."""
        ...
