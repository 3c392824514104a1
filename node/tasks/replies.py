"""Decodes what a model sampled into its text, its reasoning, its final answer and its tool calls."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..reasoning import Reasoning, tag_tokens
from ..records import Rollout
from .task import Schema
from .tokenizing import tokenize
from .tool_calls import CallFormat, ParsedCalls


@dataclass(frozen=True)
class Reply:
    """One decoded reply, up to its stop string."""

    text: str
    """The whole reply, starting with any block of reasoning that the prompt left open."""
    reasoning: str | None
    answer: str | None
    """The text after the reasoning. None if the reasoning never ends."""
    answer_tokens: int | None
    """How many tokens the answer takes, with the stop token. None if the reply has no reasoning."""
    stop_token: str
    """The special token that ended it, or "". It is not part of `text`."""


class ReplyReader:
    """The decoder of one model's replies, for rewards and screens. Verification and training use the ids."""

    def __init__(self, tokenizer: Any, reasoning: Reasoning, call_format: CallFormat) -> None:
        self._tokenizer = tokenizer
        self._reasoning = reasoning
        self.call_format = call_format
        added_tokens = tokenizer.added_tokens_decoder
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        special = {token.content for token in added_tokens.values() if token.special}
        special.update(tokenizer.all_special_tokens)
        own_tags = "".join(tag for tags in reasoning.own_tags for tag in tags)
        markers = {token for token in special if token in own_tags or call_format.is_marker(token)}
        always_hidden = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        visible = (tag_tokens(special) | markers) - always_hidden
        self._special_ids = set(tokenizer.convert_tokens_to_ids(list(special)))
        self._tag_ids = {token: added_ids[token] for token in visible if token in added_ids}
        self._hidden_ids = self._special_ids - set(self._tag_ids.values())

    def decode(self, ids: Sequence[int]) -> str:
        """Decode without special tokens, except those that mark reasoning, an answer or a tool call."""
        return self._tokenizer.decode([token for token in ids if token not in self._hidden_ids])

    def encode(self, text: str) -> list[int]:
        """Encode another model's text. Special tokens that `decode` would hide are encoded as plain text."""
        ids = []
        for piece in self._tag_pattern.split(text):
            if piece in self._tag_ids:
                ids.append(self._tag_ids[piece])
            elif piece:
                ids += tokenize(self._tokenizer, piece, split_special_tokens=True)
        return ids

    def escape_hidden_tokens(self, text: str) -> str:
        """Break up the special tokens that `decode` hides, which a reply can hold only by spelling them."""
        return self._hidden_token_start.sub(lambda match: f"{match[0]}\u200b", text)

    def read(self, rollout: Rollout, open_reasoning: str, stops: Sequence[str]) -> tuple[Rollout, Reply]:
        """Decode a rollout of one turn, and cut it at its first stop string outside the reasoning.

        `open_reasoning` is the start of a block of reasoning that the prompt left open.
        The tokens keep the stop string, so that it is learned; the text does not.
        """
        ids = rollout.sampled_ids
        stop_token = ""
        if rollout.stopped and ids[-1] in self._special_ids:
            stop_token = self._tokenizer.decode(ids[-1:])
            ids = ids[:-1]

        def find_stop(token_count: int) -> int | None:
            """Return where the first stop string starts in the text of this many tokens, or None."""
            text = open_reasoning + self.decode(ids[:token_count])
            offsets = (self._reasoning.find_stop(text, stop, len(open_reasoning)) for stop in stops)
            return min((offset for offset in offsets if offset >= 0), default=None)

        kept = len(ids)
        text_end = None
        if stops and find_stop(kept) is not None:
            # Keep the fewest tokens whose text holds a stop string.
            kept = bisect.bisect_left(range(kept), True, key=lambda count: find_stop(count) is not None)
            rollout = rollout.model_copy(update={"cut": kept})
            text_end = find_stop(kept)
            stop_token = ""
        text = (open_reasoning + self.decode(ids[:kept]))[:text_end]
        reasoning, answer = self._reasoning.split(text, self.call_format.marker)
        answer_tokens = None
        if reasoning is not None:
            answer_tokens = len(self.encode(answer or ""))
            if stop_token:
                answer_tokens += 1
        return rollout, Reply(text, reasoning, answer, answer_tokens, stop_token)

    def calls_in(self, reply: Reply, tools: Sequence[Schema]) -> ParsedCalls:
        """Find the tool calls in a reply's final answer. A call inside the reasoning does not count."""
        return self.call_format.find(reply.answer or "", tools, reply.stop_token)

    def as_message(self, reply: Reply, found: ParsedCalls) -> dict[str, Any]:
        """Return a reply as the message that TRL gives to rewards in an episode with tools."""
        if found.is_malformed:
            return {"role": "assistant", "content": reply.text}
        message: dict[str, Any] = {"role": "assistant", "content": found.content}
        if reply.reasoning:
            message[self.call_format.reasoning_key] = reply.reasoning
        if found.calls:
            message["tool_calls"] = [call.for_chat for call in found.calls]
        return message

    @cached_property
    def _hidden_token_start(self) -> re.Pattern[str]:
        """A pattern that matches the first character of any special token that `decode` hides."""
        tokens = filter(None, self._tokenizer.convert_ids_to_tokens(sorted(self._hidden_ids - {None})))
        return re.compile(f"(?s)(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).")

    @cached_property
    def _tag_pattern(self) -> re.Pattern[str]:
        """A pattern that captures any special token that stays in the text. With none, it never matches."""
        longest_first = sorted(self._tag_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
