"""`POST /v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from .errors import ApiError, unsupported
from .messages import MAX_MESSAGES, MAX_TOOLS, Function, Message, read_messages
from .query import Choice, Conversation, Draft, Query
from .route import (
    END_OF_STREAM,
    CompletionBody,
    Json,
    Route,
    TokenLimit,
    arguments_json,
    event,
    format_instruction,
    identified_calls,
    max_calls,
    prompt_ids,
    unenforced_notices,
    usage,
)


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class _Body(CompletionBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = {}
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    functions: list[Json] = []


class ChatRoute(Route):
    """A request for a chat completion."""

    def __init__(self, fields: Json) -> None:
        body = self._body = _Body.model_validate(fields)
        super().__init__(body)
        if body.top_logprobs:
            raise unsupported("top_logprobs", "Only the sampled tokens' log-probabilities are known.")
        if body.functions:
            raise unsupported("functions", "Give them as 'tools'.")
        if body.continue_final_message and body.messages[-1].role != "assistant":
            message = "Only an assistant's message can be continued."
            raise ApiError(message, code="invalid_value", param="continue_final_message")
        conversation = Conversation(
            read_messages(body.messages),
            [tool.function.for_template() for tool in body.tools],
            body.chat_template_kwargs,
            format_instruction(body.response_format),
            body.continue_final_message,
        )
        self.query = Query(
            [conversation],
            n=body.n,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop_strings,
            max_calls=max_calls(body.tool_choice, body.parallel_tool_calls),
            temperature=body.temperature,
            seed=body.seed,
            wants_logprobs=body.logprobs,
            notices=(*body.sampling_notices(), *unenforced_notices(body.tool_choice, body.response_format)),
        )

    def response(self, choices: Sequence[Choice]) -> Json:
        entries = [
            {"index": index, "message": _message(choice), **self._outcome(choice)}
            for index, choice in enumerate(choices)
        ]
        totals = {"usage": usage(choices, self._body.n), **self._prompt_ids(choices)}
        return self._envelope("chat.completion", choices, entries) | totals

    def draft_events(self, draft: Draft) -> Iterator[str]:
        return self._text_events(draft, ())

    def last_events(self, choices: Sequence[Choice]) -> Iterator[str]:
        for index, choice in enumerate(choices):
            yield from self._text_events(Draft(index, choice.content, choice.reasoning), choices)
            for number, call in enumerate(_calls(choice)):
                yield self._chunk(choices, index, {"tool_calls": [{"index": number, **call}]})
            entry = {"index": index, "delta": {}, **self._outcome(choice)}
            ids = self._prompt_ids(choices) if index == 0 else {}
            yield event(self._envelope("chat.completion.chunk", choices, [entry]) | ids)
        if self._body.stream_options.include_usage:
            totals = {"usage": usage(choices, self._body.n)}
            yield event(self._envelope("chat.completion.chunk", choices, []) | totals)
        yield END_OF_STREAM

    def _text_events(self, draft: Draft, choices: Sequence[Choice]) -> Iterator[str]:
        if draft.choice not in self._sent:
            yield self._chunk(choices, draft.choice, {"role": "assistant", "content": ""})
        new = self._unsent(draft)
        if new.reasoning:
            yield self._chunk(choices, draft.choice, {"reasoning_content": new.reasoning})
        if new.content:
            yield self._chunk(choices, draft.choice, {"content": new.content})

    def _chunk(self, choices: Sequence[Choice], index: int, delta: Json) -> str:
        entry = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return event(self._envelope("chat.completion.chunk", choices, [entry]))

    def _envelope(self, kind: str, choices: Sequence[Choice], entries: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self._id_for(choices)}",
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": entries,
        }

    def _outcome(self, choice: Choice) -> Json:
        """Return the fields of a finished choice, other than its message."""
        outcome: Json = {"logprobs": None, "finish_reason": choice.finish_reason}
        if choice.logprobs is not None:
            tokens = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
                for text, logprob in choice.logprobs
            ]
            outcome["logprobs"] = {"content": tokens}
        if self._body.return_token_ids:
            outcome["token_ids"] = choice.turn.sampled_ids
        return outcome

    def _prompt_ids(self, choices: Sequence[Choice]) -> Json:
        return {"prompt_token_ids": prompt_ids(choices[0])} if self._body.return_token_ids else {}


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.content, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message |= {"content": choice.content or None, "tool_calls": _calls(choice)}
    return message


def _calls(choice: Choice) -> list[Json]:
    return [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_json(call)},
        }
        for call_id, call in identified_calls(choice)
    ]
