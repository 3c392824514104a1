"""One rollout's requests: each is turned into tokens, sampled by the swarm, and recorded once delivered."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ...recipe import Sampling
from ...records import Ending, Rollout
from ..prompts import Prompts
from ..replies import Reply
from ..task import Chat, Task, as_chat
from .codec import Codec, EncodedPrompt
from .errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from .history import History
from .query import Choice, Conversation, Listener, Prompt, Query

_Rows = tuple[EncodedPrompt, ...]
"""A request's prompt for each of its choices."""


@dataclass(frozen=True)
class Exchange:
    """A request, and one reply to it that the agent got."""

    turn: Rollout
    """The prompt and the reply, cut at its stop string."""
    reply: Reply
    messages: Chat
    """The request's messages, normalized. A text to complete is one message from the user."""
    message: dict[str, Any]
    """The reply as TRL's rewards read it."""
    tool_calls: int


@dataclass(frozen=True)
class _Answer:
    """A choice, with what is recorded if the agent gets it."""

    choice: Choice
    exchange: Exchange
    history_entries: list[tuple[bytes | str, bytes]]


class Session:
    """The `Backend` of one rollout. Use it on the endpoint's event loop."""

    def __init__(
        self,
        task: Task,
        prompts: Prompts,
        sample: Callable[[bytes, int], Awaitable[Rollout]],
        sampling: Sampling,
        max_turns: int,
    ) -> None:
        """`sample` takes a packed prompt and a token limit, and returns a verified rollout of one turn."""
        self._prompts = prompts
        self._codec = Codec(task, prompts, sampling.max_tokens, sampling.stop)
        self._sample = sample
        self._temperature = sampling.temperature
        self._max_turns = max_turns
        self._history = History()
        self._request_numbers = itertools.count()
        self._exchange_numbers: list[int] = []
        self._open_turns = 0
        self._unfinished: dict[_Rows, list[asyncio.Event]] = {}
        """For identical requests in order of asking, an event that is set when each one ends."""
        self._abandoned: dict[_Rows, list[list[Rollout | None]]] = {}
        """What had been sampled for requests whose clients left. Their retries get it."""
        self.exchanges: list[Exchange] = []
        """The replies that were handed to the client, in order of request."""
        self.limit_reached: Ending | None = None
        """The limit for which a request was last refused."""
        self.has_recovered = False
        """Whether a reply has followed the last overflow of the context, as after a summary."""
        self.idle_since: float | None = time.monotonic()
        """Since when no request has been open, or None while one is."""

    def describe(self) -> dict[str, Any]:
        return {"max_model_len": self._prompts.context_length}

    async def complete(self, query: Query, listener: Listener) -> list[Choice]:
        if query.temperature not in (None, self._temperature):
            listener.warn(
                "An agent asks for a temperature, which is ignored: rollouts are sampled at "
                f"sampling.temperature = {self._temperature:g}."
            )
        turns = len(query.prompts) * query.n
        if len(self.exchanges) + self._open_turns + turns > self._max_turns:
            self._on_limit(Ending.TURN_LIMIT)
            raise ApiError(
                f"This episode may have at most {self._max_turns} replies (episodes.max_turns).",
                code="turn_limit_exceeded",
            )
        self._open_turns += turns
        self.idle_since = None
        try:
            return await self._complete(query, next(self._request_numbers))
        except ApiError as error:
            if error.code == CONTEXT_LENGTH_EXCEEDED:
                self._on_limit(Ending.CONTEXT_LIMIT)
            raise
        finally:
            self._open_turns -= turns
            if not self._open_turns:
                self.idle_since = time.monotonic()

    def _on_limit(self, limit: Ending) -> None:
        self.limit_reached = limit
        self.has_recovered = False

    async def _complete(self, query: Query, number: int) -> list[Choice]:
        rows = await asyncio.to_thread(self._encode, query)
        retried = self._abandoned.get(rows)
        rollouts: list[Rollout | None] = retried.pop(0) if retried else [None] * len(rows)
        identical = self._unfinished.setdefault(rows, [])
        asked_before = list(identical)
        ended = asyncio.Event()
        identical.append(ended)
        try:
            await self._sample_missing(rows, rollouts)
            answers = await asyncio.to_thread(self._read, query, rollouts)
            # Their replies may read the same in other tokens. The history keeps the first, so fix the order.
            for earlier in asked_before:
                await earlier.wait()
        except asyncio.CancelledError:
            if any(rollouts):
                self._abandoned.setdefault(rows, []).append(rollouts)
            raise
        finally:
            ended.set()
            identical.remove(ended)
            if not identical:
                del self._unfinished[rows]
        for answer in answers:
            self._record(answer, number)
        self.has_recovered = self.limit_reached is Ending.CONTEXT_LIMIT
        return [answer.choice for answer in answers]

    def _encode(self, query: Query) -> _Rows:
        encoded = [self._codec.encode(query, prompt, self._history) for prompt in query.prompts]
        return tuple(row for row in encoded for _ in range(query.n))

    async def _sample_missing(self, rows: _Rows, rollouts: list[Rollout | None]) -> None:
        """Fill the gaps in `rollouts`, all at once."""

        async def fill(index: int) -> None:
            rollouts[index] = await self._sample(*rows[index])

        tasks = [asyncio.create_task(fill(index)) for index, done in enumerate(rollouts) if done is None]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _read(self, query: Query, rollouts: list[Rollout | None]) -> list[_Answer]:
        answers = []
        for index, rollout in enumerate(rollouts):
            assert rollout is not None
            prompt = query.prompts[index // query.n]
            choice = self._codec.read(query, prompt, rollout)
            message = self._codec.as_message(prompt, choice)
            exchange = Exchange(choice.turn, choice.reply, self._as_chat(prompt), message, len(choice.calls))
            answers.append(_Answer(choice, exchange, self._codec.history_entries(prompt, choice)))
        return answers

    def _as_chat(self, prompt: Prompt) -> Chat:
        if isinstance(prompt, Conversation):
            return prompt.messages
        return as_chat(prompt if isinstance(prompt, str) else self._prompts.tokenizer.decode(prompt))

    def _record(self, answer: _Answer, request_number: int) -> None:
        position = bisect.bisect_right(self._exchange_numbers, request_number)
        self._exchange_numbers.insert(position, request_number)
        self.exchanges.insert(position, answer.exchange)
        for key, tokens in answer.history_entries:
            self._history.add(key, tokens)
