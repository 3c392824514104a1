"""Checks, before launch, that `builtin:exact`, `builtin:number` and `builtin:math` can read a row's answer.

Each check returns the cause and the remedy, written to follow the reward's name, or "" if the answer is fine.
"""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any

from ..answers.formulas import extract_cell_answer, is_unmarked_solution
from ..answers.reading import Unreadable, cell_to_text, holds_plain_number, read_cell

NO_ANSWER = 'needs an "answer", and the row has none. Name the column that holds it with tasks.answer'

_MARK_ANSWER_HINT = r"In a worked solution, mark the answer with #### or \boxed{}"
_CAUSES_AND_REMEDIES = {
    Unreadable.NO_NUMBER: ("finds no number", "Write it in digits. For text, use builtin:exact"),
    Unreadable.FORMULA: ("finds a formula or a bound, not a number,", "For LaTeX, use builtin:math"),
    Unreadable.COMPOUND: (
        "finds several numbers",
        "For a time, a date or a range, use builtin:exact; for a ratio, a pair, a list or a formula, use "
        f"builtin:math. {_MARK_ANSWER_HINT}",
    ),
    Unreadable.DECIMAL_COMMA: (
        "cannot tell a decimal comma from a list",
        'Write a decimal point; in a CSV file, tasks.options = { decimal = "," } does it for you',
    ),
    Unreadable.PARENTHESES: (
        "cannot tell whether parentheses make the number negative",
        "Write it with a minus, or without the parentheses",
    ),
    Unreadable.ACCOUNTING_SIGN: (
        "cannot tell whether an accountant's mark, as in 5- or 5 CR, makes the number negative",
        "Write it with a minus in front, or without the mark",
    ),
    Unreadable.LOST_DIGITS: (
        "finds a large number that has lost its last digits, as in a spreadsheet or a float,",
        "Store all its digits as text. If it is meant to be rounded, write it as in 6.02214e23",
    ),
}
_MAX_AMOUNT_CHARS = 60
"""A longer answer is no amount from a spreadsheet, and is not worth the time that reading it takes."""
_DATE_OR_RANGE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T][\d:.]++)?|\d++(?:\.\d++)?[-\u2013~]\d++(?:\.\d++)?"
)


def check_exact_answer(columns: Mapping[str, Any]) -> str:
    """Report a missing answer, or a list that may be one answer, where `exact` would accept any item."""
    answer = columns.get("answer")
    if not isinstance(answer, list | tuple) or all(isinstance(item, str) for item in answer):
        return _check_present(answer)
    return (
        f'finds a list that is not all text in "answer" ({_preview(answer)}), which is ambiguous: it may be '
        'one answer, or several that are each right. Write one answer as text, as in "[2, 5, 9]", and '
        'several as a list of texts, as in ["2", "5", "9"]'
    )


def check_number_answer(columns: Mapping[str, Any]) -> str:
    """Report an answer that is not clearly one number."""
    answer = columns.get("answer")
    if problem := _check_single(answer):
        return problem
    if holds_plain_number(cell_to_text(answer)):
        return ""
    reading = read_cell(answer)
    return _explain_unreadable(reading, answer) if isinstance(reading, Unreadable) else ""


def check_math_answer(columns: Mapping[str, Any]) -> str:
    """Report an answer that math-verify would misread, as far as that shows without parsing it."""
    answer = columns.get("answer")
    if problem := _check_single(answer):
        return problem
    if holds_plain_number(cell_to_text(answer)):
        return ""
    text = extract_cell_answer(answer)
    if isinstance(answer, datetime.date | datetime.timedelta) or _DATE_OR_RANGE.fullmatch(text):
        return (
            f'finds a date or a range in "answer" ({_preview(answer)}), and would work it out as arithmetic. '
            "Use builtin:exact, or write an interval as in [3, 5]"
        )
    if doubt := _doubt_about_amount(text):
        return _explain_unreadable(doubt, answer)
    if text.count("{") - text.count("\\{") != text.count("}") - text.count("\\}"):
        return f'finds braces that do not match in "answer" ({_preview(answer)}). Fix its LaTeX'
    if " " in text and is_unmarked_solution(text):
        return f'cannot tell which number is the answer in "answer" ({_preview(answer)}). {_MARK_ANSWER_HINT}'
    return ""


def _doubt_about_amount(text: str) -> Unreadable | None:
    """Return why a number, as accounts or spreadsheets write it, would be misread by `builtin:math` too."""
    if len(text) > _MAX_AMOUNT_CHARS:
        return None
    reading = read_cell(text)
    if reading is Unreadable.PARENTHESES:  # (1,200) is a pair, and LaTeX's parentheses only group.
        return None if "," in text or "\\" in text else reading
    if reading is Unreadable.ACCOUNTING_SIGN or reading is Unreadable.LOST_DIGITS:
        return reading
    return None


def _check_present(answer: Any) -> str:
    """Report an answer that is missing, empty or a dict."""
    if isinstance(answer, str):
        return "" if answer.strip() else NO_ANSWER
    if isinstance(answer, dict):
        inner = f"answer.{next(iter(answer), 'NAME')}"
        return f'needs text in "answer", not {_preview(answer)}. Name a part, as tasks.answer = "{inner}"'
    if isinstance(answer, list | tuple):
        if any(isinstance(item, str) and not item.strip() for item in answer):
            return f'finds an empty text in "answer" ({_preview(answer)}). Remove it from the list'
        return "" if answer else NO_ANSWER
    return NO_ANSWER if answer is None or (isinstance(answer, float) and math.isnan(answer)) else ""


def _check_single(answer: Any) -> str:
    """Report an answer that is missing, or that is a list of several."""
    if not isinstance(answer, list | tuple) or not answer:
        return _check_present(answer)
    if len(answer) == 1:
        return _check_single(answer[0])
    return f'needs one answer, not {_preview(answer)}. Name one, as tasks.answer = "answer.0"'


def _explain_unreadable(reason: Unreadable, answer: Any) -> str:
    cause, remedy = _CAUSES_AND_REMEDIES[reason]
    return f'{cause} in "answer" ({_preview(answer)}). {remedy}'


def _preview(answer: Any) -> str:
    return repr(answer)[:60]
