"""What `exact`, `number` and `math` refuse in a row's answer, before launch.

Each check returns the cause and the remedy, to follow the reward's name, or "" if the answer will do.
"""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any

from ..answers.formulas import answer_text, is_unmarked_solution
from ..answers.reading import Unreadable, cell_text, holds_plain_number, read_cell

NO_ANSWER = 'needs an "answer", and the row has none. Name the column that holds it with tasks.answer'

_MARK_IT = r"In a worked solution, mark the answer with #### or \boxed{}"
_REFUSALS = {
    Unreadable.NO_NUMBER: ("finds no number", "Write it in digits. For text, use builtin:exact"),
    Unreadable.FORMULA: ("finds a formula or a bound, not a number,", "For LaTeX, use builtin:math"),
    Unreadable.COMPOUND: (
        "finds several numbers",
        "For a time, a date or a range, use builtin:exact; for a ratio, a pair, a list or a formula, use "
        f"builtin:math. {_MARK_IT}",
    ),
    Unreadable.DECIMAL_COMMA: (
        "cannot tell a decimal comma from a list",
        'Write a decimal point; in a CSV file, tasks.options = { decimal = "," } does it for you',
    ),
    Unreadable.PARENTHESES: (
        "cannot tell whether parentheses make the number negative",
        "Write it with a minus, or without the parentheses",
    ),
    Unreadable.LOST_DIGITS: (
        "finds a large number that has lost its last digits, as in a spreadsheet or a float,",
        "Store all its digits as text. If it is meant to be rounded, write it as in 6.02214e23",
    ),
}
_MAY_BE_MISREAD = re.compile(r"^\(\d++(?:\.\d++)?\)$|^-?\d\.\d++[eE]\+\d\d$")
_DATE_OR_RANGE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T][\d:.]++)?|\d++(?:\.\d++)?[-\u2013~]\d++(?:\.\d++)?"
)


def check_exact_answer(columns: Mapping[str, Any]) -> str:
    """Refuse a list that may be one answer, where `exact` would accept any of its items."""
    answer = columns.get("answer")
    if not isinstance(answer, list | tuple) or all(isinstance(item, str) for item in answer):
        return _check_present(answer)
    return (
        f'finds a list that is not all text in "answer" ({_shown(answer)}), which is ambiguous: it may be '
        'one answer, or several that are each right. Write one answer as text, as in "[2, 5, 9]", and '
        'several as a list of texts, as in ["2", "5", "9"]'
    )


def check_number_answer(columns: Mapping[str, Any]) -> str:
    """Refuse an answer that is not one number, beyond doubt."""
    answer = columns.get("answer")
    if problem := _check_single(answer):
        return problem
    if holds_plain_number(cell_text(answer)):
        return ""
    reading = read_cell(answer)
    return _refusal(reading, answer) if isinstance(reading, Unreadable) else ""


def check_math_answer(columns: Mapping[str, Any]) -> str:
    """Refuse an answer that math-verify would misread, as far as that shows without parsing it."""
    answer = columns.get("answer")
    if problem := _check_single(answer):
        return problem
    if holds_plain_number(cell_text(answer)):
        return ""
    text = answer_text(answer)
    if isinstance(answer, datetime.date | datetime.timedelta) or _DATE_OR_RANGE.fullmatch(text):
        return (
            f'finds a date or a range in "answer" ({_shown(answer)}), and would work it out as arithmetic. '
            "Use builtin:exact, or write an interval as in [3, 5]"
        )
    if _MAY_BE_MISREAD.match(text) and isinstance(reading := read_cell(text), Unreadable):
        return _refusal(reading, answer)
    if text.count("{") - text.count("\\{") != text.count("}") - text.count("\\}"):
        return f'finds braces that do not match in "answer" ({_shown(answer)}). Fix its LaTeX'
    if " " in text and is_unmarked_solution(text):
        return f'cannot tell which number is the answer in "answer" ({_shown(answer)}). {_MARK_IT}'
    return ""


def _check_present(answer: Any) -> str:
    if isinstance(answer, str):
        return "" if answer.strip() else NO_ANSWER
    if isinstance(answer, dict):
        inner = f"answer.{next(iter(answer), 'NAME')}"
        return f'needs text in "answer", not {_shown(answer)}. Name a part, as tasks.answer = "{inner}"'
    if isinstance(answer, list | tuple):
        if any(isinstance(item, str) and not item.strip() for item in answer):
            return f'finds an empty text in "answer" ({_shown(answer)}). Remove it from the list'
        return "" if answer else NO_ANSWER
    return NO_ANSWER if answer is None or (isinstance(answer, float) and math.isnan(answer)) else ""


def _check_single(answer: Any) -> str:
    if not isinstance(answer, list | tuple) or not answer:
        return _check_present(answer)
    if len(answer) == 1:
        return _check_single(answer[0])
    return f'needs one answer, not {_shown(answer)}. Name one, as tasks.answer = "answer.0"'


def _refusal(reason: Unreadable, answer: Any) -> str:
    cause, remedy = _REFUSALS[reason]
    return f'{cause} in "answer" ({_shown(answer)}). {remedy}'


def _shown(answer: Any) -> str:
    return repr(answer)[:60]
