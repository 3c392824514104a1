"""`POST /v1/completions`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, field_validator

from .errors import ApiError, unsupported
from .query import Choice, Draft, Query
from .route import END_OF_STREAM, MAX_CHOICES, CompletionBody, Json, Route, event, prompt_ids, usage

_TokenIds = Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(fail_fast=True)]


class _Body(CompletionBody):
    prompt: Annotated[list[str | _TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if is_batch else [prompt]


class TextRoute(Route):
    """A request to continue texts or token ids, without the chat template."""

    def __init__(self, fields: Json) -> None:
        body = self._body = _Body.model_validate(fields)
        super().__init__(body)
        if body.echo or body.suffix:
            raise unsupported("echo" if body.echo else "suffix", "The policy only continues a prompt.")
        if (body.logprobs or 0) > 1:
            raise unsupported("logprobs", "Only the sampled tokens' are known, so it may be at most 1.")
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(
                f"A request may have at most {MAX_CHOICES} choices.", code="invalid_value", param="n"
            )
        self.query = Query(
            [*body.prompt],
            n=body.n,
            max_tokens=body.max_tokens,
            stop=body.stop_strings,
            temperature=body.temperature,
            seed=body.seed,
            wants_logprobs=body.logprobs is not None,
            notices=tuple(body.sampling_notices()),
        )

    def response(self, choices: Sequence[Choice]) -> Json:
        entries = [self._finished(index, choice.content, choice) for index, choice in enumerate(choices)]
        return self._envelope(choices, entries) | {"usage": usage(choices, self._body.n)}

    def draft_events(self, draft: Draft) -> Iterator[str]:
        if text := self._unsent(draft).content:
            entry = {"index": draft.choice, "text": text, "logprobs": None, "finish_reason": None}
            yield event(self._envelope((), [entry]))

    def last_events(self, choices: Sequence[Choice]) -> Iterator[str]:
        for index, choice in enumerate(choices):
            text = self._unsent(Draft(index, choice.content, "")).content
            yield event(self._envelope(choices, [self._finished(index, text, choice)]))
        if self._body.stream_options.include_usage:
            yield event(self._envelope(choices, []) | {"usage": usage(choices, self._body.n)})
        yield END_OF_STREAM

    def _envelope(self, choices: Sequence[Choice], entries: list[Json]) -> Json:
        return {
            "id": f"cmpl-{self._id_for(choices)}",
            "object": "text_completion",
            "created": self._created,
            "model": self.model,
            "choices": entries,
        }

    def _finished(self, index: int, text: str, choice: Choice) -> Json:
        entry: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": choice.finish_reason}
        if choice.logprobs is not None:
            tokens = [token.text for token in choice.logprobs]
            entry["logprobs"] = {
                "tokens": tokens,
                "token_logprobs": [token.logprob for token in choice.logprobs],
                "text_offset": list(itertools.accumulate(map(len, tokens[:-1]), initial=0)),
                "top_logprobs": None,
            }
        if self._body.return_token_ids:
            entry |= {"prompt_token_ids": prompt_ids(choice), "token_ids": choice.turn.sampled_ids}
        return entry
