"""The `Task` record, the `Source` protocol that supplies tasks, and the limits on a task's size."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...swarm.wire import derive
from ..recipe import SINGLE_SOURCE

Chat = list[dict[str, Any]]
"""A conversation: messages that each have a "role" and a "content"."""

Schema = dict[str, Any]
"""A tool's JSON schema, as chat templates take it."""

Rows = Iterable[tuple[int, Any]]
"""What a reader yields: each unchecked row, after the number by which a user would look it up."""

DEFAULT_HELD_OUT = 128
"""How many tasks are held out unless the run says otherwise."""

MAX_ROW = 16_000_000
"""The most characters that a row may have."""
MAX_PROMPT = 1_000_000
"""The most characters that a prompt may have: 15 for each token of the longest context.

A tokenizer needs about 200 bytes of memory for each character.
"""
MAX_DEPTH = 100
"""How many levels of lists and objects a row may nest."""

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
    """One prompt to sample replies for, with the data that rewards need to score them."""

    origin: str
    """Where it comes from, for messages: "tasks.jsonl, row 41"."""
    prompt: str | Chat
    columns: Mapping[str, Any]
    """Its row, for the rewards, with `answer` where one was found. All of a source's have the same keys."""
    source: str = SINGLE_SOURCE
    """The name of its source in `tasks.mix`."""
    template_inputs: TemplateInputs | None = None
    identity: int = 0
    """A 64-bit hash that repeats of the task share. The ledger records it when the task is trained on."""
    row: int | None = None
    """The number of its row, as in `origin`. None for a task that was generated."""


class Source(Protocol):
    """A deterministic, endless stream of training tasks, and the tasks held out from it."""

    digest: bytes
    """A hash that changes whenever the tasks do."""
    held_out: list[Task]
    """The tasks for evaluation. No prompt among them is ever in the stream."""
    held_out_from: int | None
    """From how many rows `held_out` was chosen; None if its tasks were generated."""
    listed: Iterable[Task]
    """The tasks to check before launch: all of a file's, or a sample of a generator's.

    Each iteration reads them anew.
    """
    size: int | None
    """How many tasks there are to train on; None if they are endless."""

    def at(self, position: int, difficulty: int | None = None) -> Task:
        """Return the task at a position of the stream, which depends only on the seed and the difficulty."""
        ...


def as_chat(prompt: str | Chat) -> Chat:
    """Return a prompt as a chat. Plain text becomes one message from the user."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(chat: Chat, system: str | None) -> Chat:
    """Put a system message before a chat that has none."""
    if not system or chat[0]["role"] in SYSTEM_ROLES:
        return chat
    return [{"role": "system", "content": system}, *chat]


def task_seed(task: Task, *, by_origin: bool = False) -> int:
    """Return the task's `seed` column if it is a whole number of up to 63 bits, or else 31 bits of a hash.

    The hash is of its prompt, or with `by_origin`, of its place in its source.
    """
    seed = task.columns.get("seed")
    if isinstance(seed, str) and re.fullmatch(r"[0-9]{1,19}", seed):  # A CSV file has only text.
        seed = int(seed)
    if isinstance(seed, int) and 0 <= seed < 1 << 63:
        return seed
    task_hash = int.from_bytes(derive(task.origin)[:8]) if by_origin else hash_prompt(task.prompt)
    return task_hash >> 33


def hash_prompt(prompt: str | Chat) -> int:
    """Hash a prompt to 64 bits. Roles are ignored, so plain text and a user's message hash the same."""
    if isinstance(prompt, str):
        text = prompt.strip()
    else:
        text = "\0".join(message["content"].strip() for message in prompt)
    return int.from_bytes(hashlib.sha256(unicodedata.normalize("NFKC", text).encode()).digest()[:8])
