"""Recognising one task in different rows, so that a held-out task is never trained on."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .task import SYSTEM_ROLES, Chat, as_chat, rank, with_system

_FEW_SYSTEMS, _MANY_SYSTEMS = 8, 64
"""For one question: so few system messages are always variants of one task, and more than many never are."""

_USER_TURN = re.compile(
    r"(?s)(?:<\|im_start\|>user(?:<\|im_sep\|>)?|user<\|(?:end_header_id|message)\|>|<\|user\|>|<\|turn>user"
    r"|<start_of_turn>user|\[INST\]|<\uff5cUser\uff5c>)(.*?)(?=<[|\uff5c]|<turn\|>|<end_of_turn>|\[/INST\]|\Z)"
)
"""What the user says in a prompt that a usual chat template has rendered."""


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
        if cells is not None:
            texts = sorted(cells)
        elif isinstance(prompt, str):
            texts = _user_turns(prompt) or [prompt]
        else:
            texts = [message["content"] for message in prompt if message["role"] not in SYSTEM_ROLES]
        asked = " ".join(" ".join(texts).split())
        question = as_given if asked == prompt else rank(asked)
        return cls(as_given, question, rank(with_system(as_chat(prompt), system)) if system else as_given)


class HashTable:
    """The hashes of a source's rows, or of a sample of them.

    A row's identity is its question. But a fixed question such as "Summarise it" may follow a different
    document in each system message. The identity of such a row includes its system message.
    """

    def __init__(self, hashes: Sequence[int] | Sequence[Hashes]) -> None:
        self.rows = np.asarray(hashes, np.uint64).reshape(-1, len(Hashes._fields))
        prompts, questions, whole = self.rows.T
        self._fixed_questions = _fixed_questions(questions, whole)
        is_fixed = _is_in(questions, self._fixed_questions)
        self.order = np.where(is_fixed, whole, prompts) if is_fixed.any() else prompts
        """Rows are held out from the lowest of these upward."""

    def identities(self, rows: np.ndarray) -> np.ndarray:
        """Give the identity of each of some rows of hashes."""
        _, questions, whole = rows.T
        return np.where(_is_in(questions, self._fixed_questions), whole, questions)

    def identity(self, hashes: Hashes | np.ndarray) -> int:
        if not len(self._fixed_questions):  # As in most sources, whose every row is read before launch.
            return int(Hashes(*hashes).question)
        return int(self.identities(np.array([hashes], np.uint64))[0])

    def are_among(self, rows: np.ndarray, barred: np.ndarray) -> np.ndarray:
        """For each of some rows of hashes, whether it repeats a task that has a hash in `barred`, sorted."""
        prompts, questions, whole = rows.T
        is_asked = _is_in(prompts, barred) | _is_in(questions, barred)
        return _is_in(whole, barred) | (is_asked & ~_is_in(questions, self._fixed_questions))


def may_hold_a_system_message(prompt: str | Chat) -> bool:
    """Whether a prompt is a chat that starts with one, or is rendered already."""
    return bool(_user_turns(prompt)) if isinstance(prompt, str) else prompt[0]["role"] in SYSTEM_ROLES


def _user_turns(prompt: str) -> list[str]:
    """List what the user says in a rendered prompt. Any other text gives nothing."""
    return _USER_TURN.findall(prompt) if prompt.startswith(("<", "[")) else []


def _fixed_questions(questions: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Find the questions that have more system messages than there are questions, or very many."""
    distinct, repeats = np.unique(questions, return_counts=True)
    most = min(max(len(distinct), _FEW_SYSTEMS), _MANY_SYSTEMS)
    is_frequent = _is_in(questions, distinct[repeats > most])
    _, first_rows = np.unique(whole[is_frequent], return_index=True)
    frequent, systems = np.unique(questions[is_frequent][first_rows], return_counts=True)
    return frequent[systems > most]


def _is_in(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """np.isin, without its copies of a million values."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(ascending.searchsorted(values), mode="clip") == values
