"""builtin:number: full marks for a finished completion whose final number is the answer."""

from typing import Any

from .answers.reading import agree, read_cell, read_reply
from .rewards.plain import text_of


def number(completions: list[Any], answer: list[Any], completion_stopped: list[bool]) -> list[float]:
    """Score 1 where the marked number, or else the last, equals the answer.

    A completion cut off at the limit gets nothing: its "10" may have been on the way to "100".
    """
    return [
        float(stopped and agree(read_reply(text_of(completion)), read_cell(expected)))
        for completion, expected, stopped in zip(completions, answer, completion_stopped, strict=True)
    ]
