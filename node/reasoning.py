"""Where a reply's reasoning ends and its final answer begins."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self


class Tags(NamedTuple):
    """What a model writes around its reasoning."""

    open: str
    close: str


THINK = Tags("<think>", "</think>")
KNOWN_TAGS = (
    THINK,
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("◁think▷", "◁/think▷"),  # Kimi
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    Tags("<|begin_of_thought|>", "<|end_of_thought|>"),
    Tags("<thought>", "</thought>"),
    Tags("<thinking>", "</thinking>"),
    Tags("<reasoning>", "</reasoning>"),
)

_TAG = re.compile(r"(?i)think|thought|reason|answer|channel")
_CHANNEL_TOKENS = {"<|start|>", "<|message|>", "<|end|>", "<|constrain|>"}
_FINAL_CHANNEL = re.compile(
    r"(<\|start\|>assistant)?(<\|channel\|>final[^{}\n]{0,40}?| to=user)<\|message\|>"
)
_BLANK_START = re.compile(r"\A(\s*\n| +)")


def tag_tokens(special_tokens: Collection[str]) -> set[str]:
    """Choose the special tokens that mark the parts of a reply, and so must stay in its text."""
    tags = {token for token in special_tokens if _TAG.search(token)}
    if "<|message|>" in special_tokens:
        tags |= _CHANNEL_TOKENS.intersection(special_tokens)
    return tags


def names_a_tag(text: str) -> bool:
    """Whether a pattern or a stop string is about the reasoning's tags themselves."""
    plain = text.replace("\\", "").replace("/?", "")
    return any(tag in plain for tags in KNOWN_TAGS for tag in tags)


class Parts(NamedTuple):
    """A reply, divided."""

    reasoning: str | None
    """None if the reply has no block of reasoning."""
    answer: str | None
    """None if the block never ends."""


@dataclass(frozen=True)
class Reasoning:
    """How one model marks its reasoning.

    Its own tags count anywhere in a reply. Other known tags count where a reply starts with one, as a prompt
    may ask: further on they may be part of the answer, as in XML. For any model, </think> ends a block.
    """

    own_tags: tuple[Tags, ...] = (THINK,)

    @classmethod
    def of(cls, template: str, added_tokens: Iterable[str]) -> Self:
        """Take the tags that a chat template writes, or that a tokenizer has as tokens."""
        tokens = set(added_tokens)
        return cls(tuple(tags for tags in KNOWN_TAGS if tags.open in template or tags.open in tokens))

    def opened_in(self, prompt: str, turn_start: int | None = None) -> str:
        """Return the end of a prompt from the tag of a block that it leaves open, or nothing.

        A question may mention a tag. So one counts only at the very end, or from `turn_start` on,
        which is where the model's own turn begins.
        """
        for tags in (*self.own_tags, *KNOWN_TAGS):
            start = prompt.rfind(tags.open)
            if start < 0 or tags.close in prompt[start:]:
                continue
            is_in_turn = turn_start is not None and start >= turn_start
            if is_in_turn or prompt[start:].rstrip() == tags.open:
                return prompt[start:]
        return ""

    def split(self, reply: str, call_marker: str = "") -> Parts:
        """Divide a reply that starts with whatever the prompt opened. The answer follows the last block.

        Once a tool call has begun outside a block, any tag is part of its arguments.
        """
        tags = self._tags_of(reply)
        if tags is None:
            return Parts(None, _without_header(reply))
        blocks, start, end = list[str](), None, 0
        for mark in re.finditer("|".join(map(re.escape, filter(None, (*tags, call_marker)))), reply):
            if mark[0] == tags.close:
                blocks.append(reply[end if start is None else start : mark.start()].strip())
                start, end = None, mark.end()
            elif start is None and mark[0] == tags.open:
                start = mark.end()
            elif start is None:
                break
        if start is not None:
            return Parts(reply[start:].strip(), None)
        answer = _without_header(reply[end:])
        # Blank lines go, but code that continues the prompt needs its first line's indentation.
        return Parts(blocks[0], _BLANK_START.sub("", answer)) if blocks else Parts(None, answer)

    def find_stop(self, reply: str, stop: str, start: int = 0) -> int:
        """Find a stop string outside the reasoning, from `start` on. Returns -1 if there is none."""
        tags = self._tags_of(reply)
        found = reply.find(stop, start)
        if tags is None or tags.open in stop or tags.close in stop:
            return found
        # The blank lines after a block belong to it.
        block = rf"(?s){re.escape(tags.open)}.*?({re.escape(tags.close)}\s*|\Z)"
        for match in re.finditer(block, reply):
            if match.start() <= found < match.end():
                found = reply.find(stop, match.end())
        return found

    def _tags_of(self, reply: str) -> Tags | None:
        start = reply.lstrip()
        opening = (tags for tags in (*self.own_tags, *KNOWN_TAGS) if start.startswith(tags.open))
        within = (tags for tags in self.own_tags if tags.open in reply or tags.close in reply)
        return next(opening, None) or next(within, None) or (THINK if THINK.close in reply else None)


def _without_header(answer: str) -> str:
    """In gpt-oss's format, a header names the channel of each part."""
    header = _FINAL_CHANNEL.match(answer)
    return answer[header.end() :] if header else answer
