"""Finding the prompt and the answer in a row."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeGuard

from ..run.settings import Handling
from .columns import MISSING, BadRow, Formula, fold, found_in, is_among, look_up
from .task import Chat

PROMPTS = ("prompt", "question", "problem", "messages", "instruction", "query", "input")
ANSWERS = (
    *("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer"),
    *("solution", "target", "output", "completion", "response"),
)
"""In order of preference."""

_WHOLE = ("prompt", "messages")
_BEFORE, _AFTER = ("body", "context", "passage"), ("input", "choices", "options")
"""Columns that a question may make no sense without."""

_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class _Layout:
    """Where to look, in rows that have certain keys."""

    prompt: Formula | None
    answers: list[str]
    companions: list[str]


class Wording:
    def __init__(self, settings: Handling) -> None:
        self._prompt = Formula(settings.prompt, "tasks.prompt") if settings.prompt else None
        self._answer = Formula(settings.answer, "tasks.answer") if settings.answer else None
        self._layout = lru_cache(maxsize=256)(self._lay_out)

    def prompt_columns(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that the prompt would be made of. Readers know a header by it."""
        keys = tuple(keys)
        prompt = self._layout(keys).prompt
        return _named(prompt.names if prompt else [], keys)

    def answer_columns(self, keys: Iterable[str]) -> list[str]:
        keys = tuple(keys)
        return _named(self._answer.names if self._answer else self._layout(keys).answers[:1], keys)

    def read(self, row: Any) -> tuple[str | Chat, dict[str, Any]]:
        """The prompt, and the columns for the rewards. A bare text or chat is a row with only a prompt."""
        if isinstance(row, str) or _is_chat(row):
            row = {"prompt": row}
        if not isinstance(row, dict):
            raise BadRow(f"not an object with named columns, but {repr(row)[:60]}.")
        layout = self._layout(tuple(row))
        if layout.prompt is None:
            raise BadRow(
                f'no "prompt" or "question" (found: {found_in(row)}). Name the column with tasks.prompt.'
            )
        name = layout.prompt.names[0]
        prompt = _checked(layout.prompt(row), name)
        for other in layout.companions:
            if row[other]:
                both = f"{{{other}}} {{{name}}}" if fold(other) in _BEFORE else f"{{{name}}} {{{other}}}"
                raise BadRow(
                    f'the prompt may need "{other}" as well as "{name}". '
                    f'Say which: tasks.prompt = "{both}", or tasks.prompt = "{name}".'
                )
        answer = self._answer(row) if self._answer else _first(row, layout.answers)
        if fold(name) == "messages" and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            # By convention this column is a finished conversation: to continue it would give the answer away.
            *prompt, reply = prompt
            prompt, answer = _checked(prompt, name), reply["content"] if answer is MISSING else answer
        return prompt, row if answer is MISSING or row.get("answer", MISSING) is answer else row | {
            "answer": answer
        }

    def _lay_out(self, keys: tuple[str, ...]) -> _Layout:
        if others := [key for key in keys if not isinstance(key, str)]:
            raise BadRow(f"a column is called {others[0]!r}, and names must be text. Rename it.")
        spelt = {fold(key): key for key in keys}
        answers = [name for name in ANSWERS if is_among(name, spelt)]
        name = next((name for name in PROMPTS if name in spelt), None)
        if self._prompt or name is None:
            return _Layout(self._prompt, answers, [])
        companions = [spelt[each] for each in _BEFORE + _AFTER if each in spelt and each != name]
        is_one = sum(fold(key) == name for key in keys) == 1
        prompt = Formula(spelt[name] if is_one else name, "tasks.prompt")
        return _Layout(prompt, answers, [] if name in _WHOLE else companions)


def _named(names: list[str], keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if any(is_among(name, [fold(key)]) for name in names)]


def _first(row: dict[str, Any], names: list[str]) -> Any:
    """By what the row has, not by what is filled in: a gap among the answers must stay a gap."""
    for name in names:
        if (value := look_up(row, name)) is not MISSING:
            return value
    return MISSING


def _checked(prompt: Any, name: str) -> str | Chat:
    if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
        prompt = _parse_chat(prompt, name)
    if isinstance(prompt, str) and prompt and not prompt.isspace():
        return prompt
    if _is_chat(prompt):
        # Parquet gives each message every key that any has, and templates ask only whether a key is there.
        return [{key: value for key, value in each.items() if value is not None} for each in prompt]
    shown = "empty" if prompt in (None, "", []) else repr(prompt)[:60]
    raise BadRow(
        f'"{name}" is {shown}. It must be some text, or a list of messages '
        'that each have text under "role" and "content".'
    )


def _parse_chat(text: str, name: str) -> Any:
    """A chat in a spreadsheet's cell, as JSON or as pandas writes it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BadRow(f'"{name}" starts like a list of messages, and is not valid JSON. Mend it.')


def _is_chat(value: object) -> TypeGuard[Chat]:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("role"), str)
        and isinstance(value.get("content"), str)
    )
