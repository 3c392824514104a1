"""What a task is, and what any source of them offers."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..recipe import LONE

Chat = list[dict[str, Any]]

Schema = dict[str, Any]
"""A tool, as chat templates take it."""

Rows = Iterable[tuple[int, Any]]
"""What a reader yields: the number by which its owner would look a row up, and the row, unchecked."""

HELD_OUT = 128
"""How many tasks are held out unless the run says otherwise."""

MAX_ROW = 16_000_000
"""In characters."""
MAX_PROMPT = 1_000_000
"""In characters: 15 for each token of the longest context. A tokenizer takes some 200 bytes for each."""
MAX_DEPTH = 100

ROW_TOO_LONG = f"over the {MAX_ROW:,} characters that a row may have."
PROMPT_TOO_LONG = f"over the {MAX_PROMPT:,} characters that a prompt may have. Shorten it."

SYSTEM_ROLES = ("system", "developer")


class TemplateInputs(NamedTuple):
    """What a row gives the chat template besides its prompt."""

    system: str | None
    tools: list[Schema]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Task:
    origin: str
    """Where it comes from, for messages: "tasks.jsonl, row 41"."""
    prompt: str | Chat
    columns: Mapping[str, Any]
    """Its row, for the rewards, with `answer` where one was found. All of a source's have the same keys."""
    source: str = LONE
    template_inputs: TemplateInputs | None = None
    identity: int = 0
    """A 64-bit hash that repeats of the task share. The ledger records it when the task is trained on."""


class Source(Protocol):
    digest: bytes
    """Changes whenever the tasks do."""
    held_out: list[Task]
    """For evaluation. No prompt among them is ever in the stream."""
    listed: Iterable[Task]
    """What to check before launch: every task of a file, a sample of a gym's. Each walk reads them anew."""
    size: int | None
    """How many tasks there are to train on; None if they are endless."""

    def at(self, place: int, difficulty: int | None = None) -> Task:
        """The task at this place in an endless stream that depends on the seed and the level alone."""
        ...


def as_chat(prompt: str | Chat) -> Chat:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(chat: Chat, system: str | None) -> Chat:
    """Put a system message before a chat that has none."""
    if not system or chat[0]["role"] in SYSTEM_ROLES:
        return chat
    return [{"role": "system", "content": system}, *chat]


def rank(prompt: str | Chat) -> int:
    """A 64-bit hash of the words alone, so that a question is the same as text and as a user's message."""
    words = prompt.strip() if isinstance(prompt, str) else "\0".join(m["content"].strip() for m in prompt)
    return int.from_bytes(hashlib.sha256(unicodedata.normalize("NFKC", words).encode()).digest()[:8])
