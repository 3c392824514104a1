"""builtin:number: full marks for a finished completion whose final number is the answer."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)\]-]) [-−\u2013] (?:\\?[$€£])? )?  # After a term, a dash subtracts.
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    (?: / (?P<divisor> \d+) )?
    """,
    re.VERBOSE,
)
_DIGIT = re.compile(r"\d")
_HEADING = re.compile(r"(?<![^\n])#{4,6} (?=[ *]*(?:[^\W\d]|\d+[.)] +\S).*\n\s*\S)")
_LATEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_FRACTION_SIGN = re.compile(r"[ \xa0]?([¼-¾⅐-⅞])")
_MIXED = re.compile(
    r"""
    (?<!\w) (?<!\d[.,/]) (\d{1,3} (?:,\d{3}){1,4} | \d{1,15})
    [ \xa0] (\d{1,9}) / (\d{1,9}) (?! \d | [./]\d )
    """,
    re.VERBOSE,
)
_BEFORE_A_PART = ("\\sqrt", "\\sqrt{", "^", "^{", "}{")
_AFTER_A_PART = ("\\sqrt", "\\pi")


def after_marker(text: str) -> tuple[str, str]:
    """The last `####` and what follows it, or else nothing and all the text. A Markdown heading is none."""
    _, marker, tail = text.rpartition("####")
    if marker and "\n" in tail:
        _, marker, tail = _HEADING.sub("", text).rpartition("####")
    return marker, tail


def final_number(value: object) -> Fraction | None:
    """The first number after the last `####`, or else the last number of all."""
    marker, tail = after_marker(str(value))
    if "\\" in tail or "{" in tail:
        tail = _LATEX_FRACTION.sub(r"\1\2/\3\4", tail)
        tail = _LATEX_THOUSANDS.sub(",", tail)
    if not tail.isascii():
        tail = _FRACTION_SIGN.sub(_spelled_out, tail)
    if "/" in tail:
        tail = _MIXED.sub(_as_one_fraction, tail)
    matches = list(_NUMBER.finditer(tail))
    if not matches:
        return None
    match = matches[0 if marker else -1]
    if tail.endswith(_BEFORE_A_PART, 0, match.start()) or tail.startswith(_AFTER_A_PART, match.end()):
        return None  # The root of 3 is not 3.
    try:
        size = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")) / int(
            match["divisor"] or 1
        )
    except (ValueError, ZeroDivisionError):  # Thousands of digits, or a division by zero.
        return None
    return -size if match["minus"] else size


def _spelled_out(sign: re.Match[str]) -> str:
    """The space parts it from a whole number before it, but must not part it from a minus."""
    space = " " if sign[0] != sign[1] or sign.string[sign.start() - 1 : sign.start()].isdigit() else ""
    return space + unicodedata.normalize("NFKC", sign[1]).replace("\u2044", "/")


def _as_one_fraction(mixed: re.Match[str]) -> str:
    """2 1/2 is 5/2. Before an improper fraction, as in 2 7/2, a number stands by itself."""
    whole, over, under = (int(each.replace(",", "")) for each in mixed.groups())
    return f"{whole * under + over}/{under}" if over < under else mixed[0]


def has_number(value: object) -> bool:
    """Whether `final_number` finds one, at a fraction of its cost."""
    tail = after_marker(str(value))[1]
    if "/" in tail or "\\" in tail or "^" in tail or "}" in tail or len(tail) > 1000 or not tail.isascii():
        return final_number(value) is not None
    return _DIGIT.search(tail) is not None


def number(completions: list[Any], answer: list[Any], completion_stopped: list[bool]) -> list[float]:
    """A completion cut off at the limit gets nothing: its "10" may have been on the way to "100"."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [
        float(stopped and (found := final_number(text)) is not None and found == final_number(expected))
        for text, expected, stopped in zip(texts, answer, completion_stopped, strict=True)
    ]
