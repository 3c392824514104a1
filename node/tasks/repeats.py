"""Recognising one task in different rows, so that a held-out task is never trained on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .task import SYSTEM_ROLES, Chat, rank

_MOST_PERSONAS = 8
"""So many system messages for each question never make the system message the task."""


class Hashes(NamedTuple):
    """Three 64-bit hashes of one row."""

    prompt: int
    """Of the prompt as the row gives it. Those with the lowest are held out."""
    question: int
    """Of what it asks, whatever its system message, its spacing and the wording of `tasks.prompt`."""
    with_system: int
    """Of the prompt and the system message that the model gets, wherever that is set."""

    @classmethod
    def of(cls, prompt: str | Chat, system: str | None, cells: Sequence[str] | None) -> Self:
        """`cells` are the values that `tasks.prompt` put into its template, if it is one."""
        as_given = rank(prompt)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if cells is None:
            cells = [message["content"] for message in chat if message["role"] not in SYSTEM_ROLES]
        else:
            cells = sorted(cells)
        asked = " ".join(" ".join(cells).split())
        question = as_given if asked == prompt else rank(asked)
        if system and chat[0]["role"] not in SYSTEM_ROLES:
            return cls(as_given, question, rank([{"content": system}, *chat]))
        return cls(as_given, question, as_given)


class HashTable:
    """The hashes of a source's rows, or of a sample of them."""

    def __init__(self, hashes: Sequence[int] | Sequence[Hashes]) -> None:
        self.rows = np.asarray(hashes, np.uint64).reshape(-1, len(Hashes._fields))
        prompts, questions, with_system = self.rows.T
        self.system_is_task = _is_mostly_system(questions, with_system)
        """Whether the system messages tell its tasks apart, as documents do before a fixed "Summarise it"."""
        self.order = with_system if self.system_is_task else prompts
        """Rows are held out from the lowest of these upward."""

    def identity(self, hashes: Hashes) -> int:
        return hashes.with_system if self.system_is_task else hashes.question

    def are_among(self, rows: np.ndarray, barred: np.ndarray) -> np.ndarray:
        """For each of some rows of hashes, whether it repeats a task that has a hash in `barred`, sorted."""
        telling = rows[:, -1:] if self.system_is_task else rows
        is_barred = np.zeros(len(rows), bool)
        for column in telling.T if len(barred) else ():
            is_barred |= barred.take(barred.searchsorted(column), mode="clip") == column
        return is_barred


def _is_mostly_system(questions: np.ndarray, with_system: np.ndarray) -> bool:
    """Whether a question has more system messages, on average, than there are questions."""
    count = len(np.unique(questions))
    least = count * max(count, _MOST_PERSONAS)
    return len(with_system) > least and len(np.unique(with_system)) > least
