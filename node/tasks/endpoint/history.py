"""Remembers a rollout's sampled tokens, so that a request which extends them gets those very tokens.

Where two replies read the same and differ in their tokens, the one that was added first is kept.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .messages import REASONING
from .query import Conversation


class Prefix(NamedTuple):
    """The start of a request that was sampled before."""

    length: int
    """How many of the request's messages or characters it covers."""
    tokens: bytes


class History:
    """The conversations and texts whose replies were delivered, with their packed tokens.

    One thread may add to it while others look things up.
    """

    def __init__(self) -> None:
        self._conversations: dict[bytes, bytes] = {}
        self._texts: dict[str, bytes] = {}

    def add(self, key: bytes | str, tokens: bytes) -> None:
        """Remember the tokens of a text, or of the conversation that has this `conversation_key`."""
        if isinstance(key, str):
            self._texts.setdefault(key, tokens)
        else:
            self._conversations.setdefault(key, tokens)

    def find_conversation(self, conversation: Conversation) -> Prefix | None:
        """Find the longest known start of a conversation. It ends with a reply."""
        keys = list(_prefix_keys(conversation))
        if conversation.continues_reply:
            keys.pop()
        for length in range(len(keys), 0, -1):
            if tokens := self._conversations.get(keys[length - 1]):
                return Prefix(length, tokens)
        return None

    def find_text(self, text: str) -> Prefix | None:
        """Find the longest known start of a text."""
        start = max(filter(text.startswith, list(self._texts)), key=len, default=None)
        return None if start is None else Prefix(len(start), self._texts[start])


def conversation_key(conversation: Conversation) -> bytes:
    """Hash a conversation, with its tools and template variables."""
    return list(_prefix_keys(conversation))[-1]


def _prefix_keys(conversation: Conversation) -> Iterator[bytes]:
    """Yield the key of the conversation up to each of its messages."""
    settings = [conversation.tools, conversation.template_kwargs, conversation.instruction]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for message in conversation.messages:
        digest.update(json.dumps(_essentials(message), sort_keys=True).encode())
        yield digest.digest()


def _essentials(message: dict[str, Any]) -> Any:
    """Return what is left of a message however a client echoes it."""
    if message["role"] != "assistant":
        return message
    functions = [call["function"] for call in message.get("tool_calls", ())]
    functions = json.loads(json.dumps(functions), parse_float=_as_javascript_would)
    return [message["content"].strip(), message.get(REASONING, "").strip(), functions]


def _as_javascript_would(number: str) -> float | int:
    """Read 1.0 as 1, which is how many languages write it back."""
    value = float(number)
    return int(value) if value.is_integer() else value
