"""Turns a query's prompts into token ids, and sampled ids into the choices that a client gets."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import NodeError
from ...records import BYTES_PER_ID, Rollout, pack_ids, unpack_floats, unpack_ids
from ..prompts import Prompts
from ..replies import Reply
from ..task import MAX_PROMPT, Task
from ..tokenizing import tokenize
from ..tool_calls import ParsedCalls
from .conversations import ConversationRenderer
from .errors import ApiError, context_overflow
from .history import History, conversation_key
from .messages import assistant_message
from .query import Choice, Conversation, Draft, FinishReason, Prompt, Query, TokenLogprob

_HEADER_START = "<|"
"""How the headers begin that some families write between the parts of a reply."""
_CONTEXT_TOKENS = 4
"""How many of a prompt's last tokens are decoded with a completion, which may begin with a space."""


class EncodedPrompt(NamedTuple):
    """A prompt in packed ids, and the most tokens that a reply to it may have."""

    tokens: bytes
    limit: int


class Codec:
    """The encoder of prompts and the reader of replies for one task. Call it off the event loop."""

    def __init__(
        self, task: Task, prompts: Prompts, max_tokens: int, stops: Sequence[str], *, is_capped: bool = True
    ) -> None:
        """`stops` hold besides a query's own. If `is_capped`, no query gets more than `max_tokens`."""
        self._task = task
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._template = prompts.renderer(task)
        self._reader = prompts.reader(task)
        self._renderer = ConversationRenderer(task, prompts)
        self._max_tokens = max_tokens
        self._is_capped = is_capped
        self._stops = tuple(stops)

    def encode(self, query: Query, prompt: Prompt, history: History) -> EncodedPrompt:
        """Encode a prompt, with the very tokens of any earlier reply that it extends. Raises ApiError."""
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if isinstance(prompt, Conversation):
            tokens = self._encode_conversation(prompt, history)
        elif isinstance(prompt, str):
            tokens = self._encode_text(prompt, history)
        else:
            tokens = self._pack(prompt)
        if not tokens:
            raise ApiError("The prompt has no tokens.", code="invalid_value", param=param)
        context = self._prompts.context_length
        length = len(tokens) // BYTES_PER_ID
        limit = query.max_tokens or min(max(context - length, 1), self._max_tokens)
        if self._is_capped:
            limit = min(limit, self._max_tokens)
        if length + limit > context:
            raise context_overflow(context, length, limit, param)
        return EncodedPrompt(tokens, limit)

    def read(self, query: Query, prompt: Prompt, rollout: Rollout) -> Choice:
        """Cut a rollout of one turn at its stop string, and parse it."""
        opened = self._prompts.reasoning_opened_by(self._task, rollout.segments[0].tokens)
        rollout, reply = self._reader.read(rollout, opened, (*self._stops, *query.stop))
        turn = rollout.up_to_stop
        finish_reason: FinishReason = "stop" if turn.stopped else "length"
        logprobs = self._logprobs(turn) if query.wants_logprobs else None
        if not isinstance(prompt, Conversation):
            text = self._leading_space(turn) + reply.text.removeprefix(opened)
            return Choice(turn, reply, text, "", [], finish_reason, logprobs)

        answer = reply.answer or ""
        parsed = ParsedCalls([], answer)
        if prompt.tools and query.max_calls != 0:
            parsed = self._reader.calls_in(reply, prompt.tools)
        content = parsed.content if parsed.calls else answer
        reasoning = reply.reasoning or ""
        if reply.reasoning is not None and not self._has_own_reasoning(reply):
            # The agent's prompt asked for these tags, so the agent will look for them.
            content = reply.text.removeprefix(opened).removesuffix(answer) + content
            reasoning = ""
        if parsed.calls and turn.stopped:
            finish_reason = "tool_calls"
        return Choice(
            turn, reply, content, reasoning, parsed.calls[: query.max_calls], finish_reason, logprobs
        )

    def draft(self, query: Query, index: int, rollout: Rollout) -> Draft:
        """Return as much of the query's unfinished choice as no later token will take back."""
        markers = [*self._stops, *query.stop]
        prompt = query.prompts[index // query.n]
        unfinished = self.read(dataclasses.replace(query, max_calls=0), prompt, rollout)
        content = unfinished.content
        if isinstance(prompt, Conversation):
            markers += [tag for tags in self._template.reasoning.own_tags for tag in tags]
            held_from = [_HEADER_START]
            if prompt.tools and query.max_calls != 0:
                held_from += self._reader.call_format.openings
            markers += held_from
            content = content[
                : min((content.find(text) for text in held_from if text in content), default=None)
            ]
        reasoning = _settled(unfinished.reasoning, markers)
        return Draft(index, _settled(content, markers), reasoning, has_stopped=unfinished.turn.stopped)

    def as_message(self, prompt: Prompt, choice: Choice) -> dict[str, Any]:
        """Return a reply as TRL's rewards read it: parsed if the request had tools, and else as its text."""
        if isinstance(prompt, Conversation) and prompt.tools:
            return self._reader.as_message(choice.reply, self._reader.calls_in(choice.reply, prompt.tools))
        return {"role": "assistant", "content": choice.reply.text}

    def history_entries(self, prompt: Prompt, choice: Choice) -> list[tuple[bytes | str, bytes]]:
        """List the keys under which a later request would find this reply, each with its packed tokens."""
        given, sampled = (segment.tokens for segment in choice.turn.segments)
        if isinstance(prompt, Conversation):
            earlier = prompt.messages
            reply = assistant_message(choice.content, choice.reasoning, choice.calls)
            if prompt.continues_reply:
                *earlier, start = earlier
                reply = start | reply | {"content": start["content"] + choice.content}
            return [
                (conversation_key(dataclasses.replace(prompt, messages=[*earlier, reply])), given + sampled)
            ]
        if not isinstance(prompt, str):
            return []
        # The next prompt may or may not repeat the stop string. A stop token is never part of the text.
        ids = unpack_ids(sampled)[: -1 if choice.reply.stop_token else None]
        space = self._leading_space(choice.turn)

        def text_of(count: int) -> str:
            return space + self._reader.decode(ids[:count]) if count else ""

        def is_past_content(count: int) -> bool:
            return len(text_of(count)) > len(choice.content)

        shown = bisect.bisect_left(range(len(ids) + 1), True, key=is_past_content) - 1
        counts = dict.fromkeys((len(ids), shown))
        return [(prompt + text_of(count), given + sampled[: BYTES_PER_ID * count]) for count in counts]

    def _encode_conversation(self, conversation: Conversation, history: History) -> bytes:
        if prefix := history.find_conversation(conversation):
            text = self._renderer.render_after(conversation, prefix.length - 1)
            if text is not None:
                [last_token] = unpack_ids(prefix.tokens[-BYTES_PER_ID:])
                return prefix.tokens + self._pack(self._template.encode_after(last_token, text))
        try:
            text = self._renderer.render(conversation)
        except NodeError as error:
            raise ApiError(f"Invalid conversation: {error}", code="invalid_value", param="messages") from None
        self._refuse_huge(text, "messages")
        return self._pack(self._template.encode_rendered(text))

    def _encode_text(self, text: str, history: History) -> bytes:
        self._refuse_huge(text, "prompt")
        prefix = history.find_text(text)
        if prefix is None:
            has_bos = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
            return self._pack(tokenize(self._tokenizer, text, add_special_tokens=not has_bos))
        # SentencePiece puts a space before a text. After a line break, it does not.
        rest = text[prefix.length :]
        line_break = tokenize(self._tokenizer, "\n")
        ids = tokenize(self._tokenizer, f"\n{rest}")
        if ids[: len(line_break)] == line_break:
            return prefix.tokens + self._pack(ids[len(line_break) :])
        return prefix.tokens + self._pack(tokenize(self._tokenizer, rest))

    def _pack(self, ids: Sequence[int]) -> bytes:
        """Pack ids, or refuse them if the model lacks one: no worker would take the job that held it."""
        if max(ids, default=0) >= self._prompts.id_limit:
            message = (
                f"The model's token ids are less than {self._prompts.id_limit}, and the prompt has others."
            )
            raise ApiError(message, code="invalid_value")
        return pack_ids(ids)

    def _refuse_huge(self, text: str, param: str) -> None:
        """Refuse a text that overflows every context, by an estimate: tokenizing it takes too much memory."""
        if len(text) > MAX_PROMPT:
            raise context_overflow(self._prompts.context_length, len(text) // 4, 1, param)

    def _has_own_reasoning(self, reply: Reply) -> bool:
        """Return whether a reply reasons between the model's own tags."""
        return any(tag in reply.text for tags in self._template.reasoning.own_tags for tag in tags)

    def _leading_space(self, turn: Rollout) -> str:
        """Return the space at a reply's start that SentencePiece drops if the reply is decoded alone."""
        context = unpack_ids(turn.segments[0].tokens[-BYTES_PER_ID * _CONTEXT_TOKENS :])
        first = unpack_ids(turn.segments[1].tokens[:BYTES_PER_ID])
        decode = self._reader.decode
        return " " if decode(context + first) == f"{decode(context)} {decode(first)}" else ""

    def _logprobs(self, turn: Rollout) -> list[TokenLogprob]:
        values = unpack_floats(turn.segments[1].behaviour_logprobs or b"")
        pairs = zip(turn.sampled_ids, values, strict=True)
        return [TokenLogprob(self._tokenizer.decode([token]), value) for token, value in pairs]


def _settled(text: str, markers: Sequence[str]) -> str:
    """Cut from a text's end what may be the start of a marker or of a character, and any white space."""
    text = text.rstrip("\ufffd")
    begun = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return text[: len(text) - max(begun, default=0)].rstrip()
