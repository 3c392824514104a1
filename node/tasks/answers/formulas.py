"""How `builtin:math` reads: numbers are compared here, and formulas are rewritten for math-verify."""

import re
from decimal import Decimal, getcontext
from typing import Any, NamedTuple

from .marks import Mark, MarkKind, is_only_value, last_mark, marked_answer
from .notation import bracket_periods, plain_characters, plain_notation
from .numerals import find_numerals, has_decimal_comma, period_of, repeating_decimal
from .quantity import Quantity
from .reading import (
    ANSWER_PHRASE,
    Reading,
    Unreadable,
    agree,
    cell_text,
    ends_with_choice,
    holds_sentences,
    read_cell,
    read_last,
    read_marked,
)
from .units import UNITS

_MAX_FORMULA = 2000
"""Characters. A longer reply with no mark is searched for its answer, even if it has no words."""

_SPAN = re.compile(
    r"\$\$([^$]++)\$\$|(?<![\\\d])\$([^$\n]++)\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]])*+)\\[)\]]"
)
_WORD = re.compile(r"(?<![\\a-zA-Z{])(?!sqrt|arc|sin|cos|tan|log|exp|and\b)[a-zA-Z]{3,}+(?![(.]\w)")
_TEXT = re.compile(r"\\(?:text\w*+|mathrm|mbox) ?\{[^{}]*+\}")
_NAME = re.compile(r"\\?[a-zA-Z]++(?:_\{?\w++\}?)? ?=(?!.*=)")
_PLAIN_TAIL = re.compile(r"[ $.°)]*+(?:[a-z]{4,}+[ .]*+|[^\x00-\u052f]++[ .]*+)*+")
_VARIABLE_AT_END = re.compile(r"(?:\d|\} ?|/\d{1,9} )(?:mg|[a-zA-Z])(?:\^\{?\d\}?)?\$?\Z")
_NOT_IN_FORMULA = re.compile(r"[\n$]|\\[(\[]|\\boxed|\b(?:[Ii][stn]|[Ss]o|[Ww]e|of|to)\b")
_SENTENCE_END = re.compile(r"\. |\n")
_NUMBERED_LIST = re.compile(r"[\s*]*+1[.)].*?\n[ *]*+2[.)]", re.DOTALL)
_TIME = re.compile(r"(?<![\d:.])(\d\d?)(:[0-5]\d(?::[0-5]\d)?)(?![\d:]|\.\d)(?: ?([ap])\.?m\b\.?)?", re.I)

_UNIT_NAMES = "|".join(re.escape(name) for name in UNITS if len(name) > 1 and name != "mg")  # A weight, m g.
_UNIT_AT_END = re.compile(
    rf"""
    (?: \\(?:text\w*+|mathrm|mbox) \ ? \{{ (?! \ *+ (?: [eijd] \ *+ \}} | or\b ) )
        (?:[^{{}}\d]|\^\d|\^\{{-?\d\}})*+ \}}
      | (?<=[ /]) (?: {_UNIT_NAMES} | (?!sqrt|infty|infinity|theta|alpha|beta|gamma|omega)[a-z]{{5,}} ) )
    (?: \^ \{{? -?\d \}}? )? \Z
    """,
    re.VERBOSE,
)
_SPACE_AT_END = re.compile(r"(?:\\[,;: !]|\\quad|\\cdot|[ ~/]){1,9}\Z")
_E_NOTATION = re.compile(r"(?<![\w.^])(\d++(?:\.\d*+)?|\.\d++)[eE]([-+]?\d{1,3})(?!\d|\.\d)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z]|[-+]?\d)|(?<![\w.\\])e(?![a-zA-Z])")
_REPEATING = re.compile(
    r"(?<![\d.])(\d++\.\d*+)"
    r"(?:((?:\\(?:overline|bar|dot) ?\{?\d++\}?\d*+){1,2})|(?<=\d)(?:\.\.\.|\\[lc]?dots))"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\$ ++\$", " "),
        (r"\\mathrm\{([ei])\}", r" \1"),
        # The parser drops E_1 with all that follows it, and the subscript of I_1.
        (r"(?<![\\a-zA-Z])[Ee](?=_)", r"\\mathcal{E}"),
        (r"(?<![\\a-zA-Z])I(?=_)", r"\\mathcal{I}"),
        (r"\A([(\[]-?\d++),(?=\d++[)\]]\Z)", r"\1, "),  # [1,100] has no thousands.
        (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
        (r"(?<![\\a-zA-Z])a(?=(?:sin|cos|tan)\()", "arc"),
        (r"(?<![\\a-zA-Z])((?:arc)?(?:sin|cos|tan)h?|ln|log|exp)(?=\()", r"\\\1"),
        (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])|π", r"\\pi "),
        (r"(?<=[\w)])\*\*(-?\d++(?:\.\d++)?|[a-z])", r"^{\1}"),
        (r"(?<=[\w)])\*\*(?=\()", "^"),
        (r"(?<=\d)\.(?=[/*)])", ""),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))", ""),
        (r"\^(-\d++|\d{2,}+)", r"^{\1}"),
        (r"√ ?(?:\(([^()]*+)\)|(\d++(?:\.\d++)?|[a-zA-Z]))", r"\\sqrt{\1\2}"),
        ("×", r"\\times "),
        ("÷", r"\\div "),
        ("∞", r"\\infty "),
        ("±", r"\\pm "),
        ("≤", r"\\le "),
        ("≥", r"\\ge "),
        ("°", r"^{\\circ}"),
    )
]


class Comparison(NamedTuple):
    """What math-verify must compare. Each text is one box, or prose in which it is to find the answer."""

    reply: str
    answer: str


def compare(reply: str, cell: Any) -> bool | Comparison:
    """Whether a reply is right, or else the comparison that only math-verify can make."""
    answer = answer_text(cell)
    mark = last_mark(reply)
    marked = mark.content if mark else None
    if marked is None and _is_bare_formula(reply):
        marked = _unwrapped(reply)
    if (same_time := _is_same_time(reply if marked is None else marked, answer)) is not None:
        return same_time

    expected = _number_in_answer(answer)
    are_both_equations = "=" in answer and "=" in (marked or "") and not is_prose(answer)
    if isinstance(expected, Unreadable) or are_both_equations:
        target = _for_parser(answer, answer, is_marked=True)
    else:
        if mark:
            given = _number_in_mark(mark)
        else:
            given = _number_in_prose(reply) if marked is None else _number_in_formula(marked)
        if given is not Unreadable.FORMULA:
            return agree(given, expected)
        target = _as_box(expected[0])
    return Comparison(_for_parser(marked or reply, answer, is_marked=marked is not None), target)


def answer_text(cell: Any) -> str:
    """The answer in a cell: what it marks, or else all of it."""
    text = cell_text(cell)
    return _unwrapped(marked_answer(text) or text)


def is_prose(text: str) -> bool:
    """Whether a text has words outside its formulas."""
    outside = _TEXT.sub("", _SPAN.sub("", text))
    return _WORD.search(outside) is not None or re.search(r"[^\W\x00-\u052f]", outside) is not None


def is_unmarked_solution(answer: str) -> bool:
    """Whether an answer is sentences with several numbers, and nothing says which of them it gives."""
    if "\\" in answer or len(_WORD.findall(answer)) < 3 or _SPAN.search(answer):
        return False
    return read_cell(answer) is Unreadable.COMPOUND


def _is_bare_formula(reply: str) -> bool:
    text = _unwrapped(reply)
    return 0 < len(text) <= _MAX_FORMULA and not _NOT_IN_FORMULA.search(text) and not is_prose(text)


def _unwrapped(text: str) -> str:
    """A text without a final full stop, and without the delimiters of a formula around all of it."""
    text = text.strip()
    if text.endswith(".") and not text.endswith(("..", "\\right.")):
        text = text[:-1]
    span = _SPAN.fullmatch(text)
    return (span[1] or span[2] or span[3]).strip() if span else text


def _is_same_time(reply: str, answer: str) -> bool | None:
    """None unless both give a time of day. math-verify divides, and so takes 4:30 for 2:15."""
    if ":" not in answer or not (expected := _TIME.fullmatch(plain_notation(answer).strip())):
        return None
    if not (times := _TIME.findall(plain_notation(reply))):
        return None
    if len(set(times)) > 1 and not is_prose(reply):
        return False
    hour, rest, half = times[-1]
    if half and expected[3] and half.lower() != expected[3].lower():
        return False
    return (int(hour), rest) == (int(expected[1]), expected[2])


def _number_in_answer(answer: str) -> Reading:
    """The answer as a number, if it is no more than that. The m of `\\frac{37}{4} m` is a variable."""
    reading = read_cell(answer)
    if isinstance(reading, Unreadable) or _VARIABLE_AT_END.search(answer):
        return Unreadable.FORMULA
    if len(_WORD.findall(_TEXT.sub("", answer))) > 1:
        return reading
    if name := _NAME.match(answer):
        answer = answer[name.end() :]
    text = plain_notation(answer).strip()
    numerals = find_numerals(text)
    if len(numerals) != 1 or re.search("[a-zA-Z=]", text[: numerals[0].start]):
        return Unreadable.FORMULA
    has_only_unit = _TEXT.search(answer) or _PLAIN_TAIL.fullmatch(text, numerals[0].end)
    return reading if has_only_unit else Unreadable.FORMULA


def _number_in_mark(mark: Mark) -> Reading:
    if mark.kind is MarkKind.TAG and holds_sentences(mark.content):
        return Unreadable.COMPOUND if ends_with_choice(mark.content) else _number_in_prose(mark.content)
    if mark.kind is MarkKind.BOX and _is_latex_list(mark.content):
        return Unreadable.COMPOUND
    return _number_in_formula(mark.content)


def _number_in_formula(formula: str) -> Reading:
    """The number that a formula is. Any other formula is for math-verify to read."""
    reading = read_marked(formula)
    has_variable = re.search(r"\d[kp]\b", formula)  # Here 2k is not 2,000, nor 2p two pence.
    return Unreadable.FORMULA if isinstance(reading, Unreadable) or has_variable else reading


def _is_latex_list(formula: str) -> bool:
    """Whether a formula has a comma as in 3,5. LaTeX writes a decimal comma as 3{,}5."""
    return has_decimal_comma(plain_notation(formula.replace("{,}", ".")))


def _stated_number(reply: str) -> Reading:
    """The value after "the answer is" or "answer:". A solution may start with those words too."""
    *before, after = ANSWER_PHRASE.split(reply)
    if not before or _NUMBERED_LIST.match(after):
        return Unreadable.NO_NUMBER
    sentence, *rest = _SENTENCE_END.split(after.lstrip("* \t\r\n"), maxsplit=1)
    if rest and re.search(r"\d", rest[0]):
        is_answer = is_only_value(sentence) and len(find_numerals(plain_notation(sentence))) == 1
    else:
        is_answer = not holds_sentences(sentence)
    return read_marked(sentence) if is_answer else Unreadable.NO_NUMBER


def _number_in_prose(reply: str) -> Reading:
    """The value after "the answer is", or in a formula at the end, or else the last number."""
    if not isinstance(stated := _stated_number(reply), Unreadable):
        return stated
    reading = read_last(reply)
    if reading is Unreadable.COMPOUND:
        return reading
    spans = list(_SPAN.finditer(reply))
    if not spans or re.search(r"\d", reply[spans[-1].end() :]):
        return reading
    formula = _unwrapped(spans[-1][0])
    is_value = re.search(r"[\d\\]", formula)
    return Unreadable.FORMULA if is_value and isinstance(read_marked(formula), Unreadable) else reading


def _as_box(quantity: Quantity) -> str:
    """Write a number as a box of LaTeX. A decimal stays one: its digits say how far it was rounded."""
    over, under = (Decimal(part) for part in quantity.value.as_integer_ratio())
    if 0 < quantity.digits <= getcontext().prec:
        value = f"{over / under:f}"
    else:
        value = f"{over:f}" if under == 1 else rf"\frac{{{over:f}}}{{{under:f}}}"
    percent = r"\%" if quantity.is_percent else ""
    return rf"\boxed{{{value}{percent}}}"


def _for_parser(text: str, answer: str, is_marked: bool) -> str:
    """Rewrite what math-verify would misread: Unicode, Python, e-notation, repeating decimals and units."""
    text = plain_characters(text)
    if not _EULER.search(_TEXT.sub("", answer)) or is_prose(answer):  # Beside Euler's number, 2e-1 is 2e - 1.
        text = _E_NOTATION.sub(lambda number: f"{Decimal(number[0]):f}", text)
    text = _REPEATING.sub(_as_fraction, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if not is_marked:
        return text
    formula = _without_unit(_unwrapped(text), answer)
    return text if _SPAN.search(formula) else rf"\boxed{{{formula}}}"


def _as_fraction(decimal: re.Match[str]) -> str:
    period = bracket_periods(f".{decimal[2]}").strip(".()") if decimal[2] else period_of(decimal[1])
    if not period or not period.isdecimal() or len(decimal[0]) > _MAX_FORMULA:
        return decimal[0]
    over, under = repeating_decimal(decimal[1], period).as_integer_ratio()
    return rf"\frac{{{over}}}{{{under}}}"


def _without_unit(formula: str, answer: str) -> str:
    """A formula without the unit at its end. A bare letter is one only if the answer lacks that letter."""
    value = formula
    for _ in range(4):
        unit = _UNIT_AT_END.search(value, max(len(value) - 80, 0))
        if not unit and (letter := re.search(r"(?<=[ /])[mgs](?:\^\{?\d\}?)?\Z", value)):
            unit = None if re.search(rf"(?<![a-z\\]){letter[0][0]}(?![a-z])", answer) else letter
        if not unit:
            break
        value = _SPACE_AT_END.sub("", value[: unit.start()])
    is_value = re.search(r"[\d\\]", _TEXT.sub("", value)) and not value.endswith(tuple("_^=+-,("))
    return value if is_value else formula
