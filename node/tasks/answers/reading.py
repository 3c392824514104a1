"""Choosing the number that a reply gives as its answer, and the number that an answer cell holds."""

import enum
import itertools
import re
from decimal import Decimal
from typing import Any

from .marks import MarkKind, extract_marked_answer, find_last_mark
from .notation import normalize_notation
from .numerals import MAX_NUMERALS, Numeral, find_numerals, has_decimal_comma
from .quantity import Quantity, are_equal
from .units import Unit


class Unreadable(enum.Enum):
    """The reason why a text does not give one number."""

    NO_NUMBER = enum.auto()
    FORMULA = enum.auto()
    """An expression that would have to be worked out, such as √3, 2x or 1 + 3."""
    COMPOUND = enum.auto()
    """A time, date, ratio, range, pair or list, or a choice between numbers."""
    DECIMAL_COMMA = enum.auto()
    """An answer cell such as 3,5, which may be a decimal or a list."""
    PARENTHESES = enum.auto()
    """An answer cell such as (5), which in accounts is negative."""
    ACCOUNTING_SIGN = enum.auto()
    """An answer cell such as 5-, 5 CR or △5, whose mark may make it negative."""
    LOST_DIGITS = enum.auto()
    """An answer cell such as 1.23457E+11: a long integer that a spreadsheet or a float has rounded."""


Reading = tuple[Quantity, ...] | Unreadable
"""A text's number in each form that the text gives ("2/3 ≈ 0.67" has two), or why it gives none."""

ANSWER_PHRASE = re.compile(r"\banswer(?: is\b:?|:)|答案[是为:]:?", re.IGNORECASE)

_PLAIN_NUMBER = re.compile(
    r"""
    -? (?: \$? (?: \d{1,100}+ | [1-9]\d{0,2} (?:,\d{3}){1,9} ) (?: \.\d{1,100} )? %?    # $1,200.50
         | \d (?: \.\d{1,9} )? e [-+]? \d{1,3}                                          # 2.5e-6
         | \d{1,9} / [1-9]\d{0,8} )                                                     # 2/3
    """,
    re.VERBOSE | re.ASCII,
)
_OR = r"\b(?:or|oder|ou|или|أو)\b|或者?|または"
_HEDGE = re.compile(rf"{_OR}|\b(?:maybe|perhaps|possibly)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(rf"[;\n]|, |,(?=[a-zA-Z])|\band\b|{_OR}")
_EQUALS = re.compile(r"(?<![<>!])=")
_TRAILING_PARENTHESES = re.compile(r" \([^()]*+\)\.?\Z")  # 18 (9 + 9)
_EMPHASIS = re.compile(r"\A[*_<]++([^*_<>]++)[*_>]++")  # *18* or <18>
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\d\x00-\u052f]")
_WORD_FOLLOWS = re.compile(r" ?([^\W\d_]++)")
_PROSE_WORD = re.compile(
    r"""
    [^\W\d\x00-\u052f]{2}                                   # 盒子, in a script that may have no spaces
    | (?<![\\\w]) (?!and\b) [^\W\d_]{2,}+ (?![({])          # boxes, but not \pi or sqrt(2)
    """,
    re.VERBOSE,
)
_NOT_A_VALUE_BEFORE = re.compile(
    r"""
    \\                                      # \overline{3}
    | [-+×*/^|<>≤≥≠] =? \ ? \(? \Z          # x > 3
    | [a-zA-Z] \( \Z                        # f(3)
    | \b (?:not|than|least|most) \ \Z       # at least 3
    """,
    re.VERBOSE,
)
_NOT_A_VALUE_AFTER = re.compile(
    r"""
    [|(]                                    # 3(x + 1)
    | [^\\]*+ \\                            # 3 \tau
    | \ ? [-+*] \ (?![a-z]{2})              # 3 - x, but not "3 - the total"
    | \ ? (?: [+≤≥>] | <(?![/|]) )          # 3 < x, but not 3<|im_end|>
    | \ ? -[a-zA-Z]\b                       # 3-x
    | \ ? [\u03b1-\u03bb\u03bd-\u03c9]      # 3θ, but not 3μs
    | (?!p) \ ? (?![ACFHJKMT]) [a-zA-Z] \b (?! [ .]?[a-z] )     # 3 x, but not the units of 3p and 3 K
    """,
    re.VERBOSE,
)
_PART_OF_LIST = re.compile(r"[(\[]?(?:[a-zA-Z]|more|less|fewer|above|below)[)\]]?")  # (3, y); 3 or more
_SENTENCE_PART = re.compile(r"\n|[.,;] ")
_ACCOUNTING = re.compile(r"([$€£]?) ?\(([$€£]?) ?(\d[\d,]*+(?:\.\d++)?)\)")  # ($5) or $(5)
_SIGN_BEFORE = re.compile(r"(?:[△▲\u2014]|(?:CR|DR|Cr|Dr)\.?) ?[$€£¥]?")  # △5, CR 5
_SIGN_AFTER = re.compile(
    r"""
    (?: \ ? (?: [$€£¥%)] | [A-Z]{3} ) )? \ ?
    (?: [-\u2014]++ \ ? [$€£¥%]?                            # 5- or 5 EUR-, but 5.- and 5/- are 5
      | \(? (?: CR | DR | DB | [Cc]r | [Dd]r ) \.? \)?      # 5 CR, but not 5 dB
    ) \.?
    """,
    re.VERBOSE,
)
_ANGLE_BRACKETS = re.compile(r"<[$€£¥]?[\d,.]++>")  # <5>
_PARENTHESIS_BEFORE = re.compile(r"(?:[$€£¥₹]|[A-Z]{3})? ?\( ?(?:[$€£¥₹]|[A-Z]{3})? ?")  # USD (5)
_PARENTHESIS_AFTER = re.compile(r"[^()]{0,12}\) ?[^\s()]{0,8}")  # (5%), (5) USD
_ROUNDED_INTEGER = re.compile(
    r"""
    -? \d \. (?: \d{5} E\+ (?:1[1-9]|[2-9]\d)               # 1.23457E+11, from a spreadsheet
               | \d{14,16} [eE]\+ (?:1[5-9]|[2-9]\d) )      # 1.2345678901234568e+18, from a float
    """,
    re.VERBOSE,
)
_BEFORE_A_CHANGE = re.compile(r"\b(?:from|round(?:s|ed|ing)?(?: up| down| off)?) \Z", re.IGNORECASE)
_CHANGE_LOOKBACK_CHARS = 20

# A "gap" is the text between two numbers. It shows how they are related.
_GAP_OF_ARITHMETIC = re.compile(r" ?(?:[-+×*÷x]|\\div) ?")
_GAP_OF_COMPOUND = re.compile(
    rf"""
    [:/.,~到至] | \ :\                                                # 9:45, 3/5/2024, 3 : 4
    | \ ? \(? (?:,\ )? (?:{_OR}) (?:\ maybe)? (?:\ [a-z]\ ?=)? \ ?      # 3 or 4; x = 3 or x = 4
    """,
    re.VERBOSE,
)
_GAP_OF_CHOICE = re.compile(
    rf"""
    (?: {_HEDGE.pattern} )                                              # 3 apples, or 4; 3 (maybe 4)
    (?: [\s,$]++ | [a-z]\ ?= | (?:it|is|could|might|may|be|else|even|about)\b )*+ \Z    # 3, or it is 4
    """,
    re.VERBOSE | re.IGNORECASE,
)
_GAP_OF_LIST = re.compile(r"(?:,|;|,? and|和)(?: [a-z] ?=)? ?")  # 3, 4; x = 3 and y = 4
_GAP_OF_ITEMS = re.compile(
    r"""
    \band\b                                 # 3 cats and 4 dogs
    | \A \ to\ \Z                           # 3 to 4
    | [,;\n] \ ? \Z                         # 3 cats, 4 dogs
    | \A [和到至] \Z                        # 3到4
    """,
    re.VERBOSE,
)
_GAP_OF_ROUNDING = re.compile(
    r"""
    \ ? [=≈] \ ?                                                        # 2/3 ≈ 0.67
    | ,? \ \(? (?: ≈ | (?:or\ )? (?:about|approximately) ) \ ?          # 2/3, or about 0.67
    """,
    re.VERBOSE,
)


def read_reply(text: str) -> Reading:
    """Read the number that a reply marks as its answer, or else its last number."""
    mark = find_last_mark(text)
    if mark is None:
        return read_last_number(text)
    if mark.kind is MarkKind.TAG and contains_sentences(mark.content):
        return Unreadable.COMPOUND if ends_with_choice(mark.content) else read_last_number(mark.content)
    return read_marked_number(mark.content)


def contains_sentences(answer: str) -> bool:
    """Return whether an answer is a sentence or lines of working, and not a value with a unit or note."""
    text = _TRAILING_PARENTHESES.sub("", _strip_markup(answer))
    first_line, _, other_lines = text.partition("\n")
    if _PLAIN_NUMBER.fullmatch(first_line.strip()):
        return False
    words = _PROSE_WORD.findall(text)
    starts_sentence = bool(words) and words[0].istitle()
    return len(words) > 1 or starts_sentence or "=" in other_lines


def ends_with_choice(text: str) -> bool:
    """Return whether a text offers its last number as an alternative to the one before it."""
    text = normalize_notation(text)
    numerals = find_numerals(text)
    if len(numerals) < 2:
        return False
    previous, last = numerals[-2:]
    if not _GAP_OF_CHOICE.search(text, previous.end, last.start):
        return False
    gap = text[previous.end : last.start]
    if previous.quantity and last.quantity and _is_rounding(gap, previous.quantity, last.quantity):
        return False
    return not _is_restated(text, previous, last)


def read_last_number(text: str) -> Reading:
    """Read the last number of a text, unless it is only a part of something, as 45 is of 9:45."""
    text = normalize_notation(text)
    if accounting := _read_accounting_number(text.strip()):
        return accounting
    return _choose_last_number(text, find_numerals(text))


def read_marked_number(marked: str) -> Reading:
    """Read the number in the content of a mark.

    Of several numbers, that is the first if words that explain it follow ("40 coins in 5 weeks"), or the last
    if they are in a sentence. A choice between numbers gives none.
    """
    text = _strip_markup(marked)
    reading = _read_only_number(text)
    if reading is not Unreadable.COMPOUND or _HEDGE.search(text):
        return reading
    if note := _TRAILING_PARENTHESES.search(text):
        text = text[: note.start()]
        reading = _read_only_number(text)
        if reading is not Unreadable.COMPOUND:
            return reading
    numerals = find_numerals(text)
    if len(numerals) < 2 or "\\" in text:
        return reading
    first, second = numerals[:2]
    starts_with_working = "=" in _SENTENCE_PART.split(text, 1)[0]
    if first.start > 0 or starts_with_working:
        is_prose = len(_WORD.findall(re.sub(r"\band\b|_\w+", "", text))) > 2
        return _choose_last_number(text, numerals) if is_prose else reading
    gap = text[first.end : second.start]
    is_explained = _WORD.search(gap) and not _GAP_OF_ITEMS.search(gap)
    return (first.quantity,) if first.quantity and is_explained else reading


def read_cell(cell: Any) -> Reading:
    """Read the number in an answer cell. Unlike a reply, a cell must leave no doubt about which it is."""
    text = cell_to_text(cell)
    marked = extract_marked_answer(text)
    if marked is None:
        text = ANSWER_PHRASE.split(text)[-1]
    written = text if marked is None else marked
    if _ANGLE_BRACKETS.fullmatch(written.strip()):  # In a reply these are only emphasis.
        return Unreadable.ACCOUNTING_SIGN
    text = _strip_markup(written)
    if _ROUNDED_INTEGER.fullmatch(text):
        return Unreadable.LOST_DIGITS
    if _ACCOUNTING.fullmatch(text) and not _read_accounting_number(text):
        return Unreadable.PARENTHESES
    reading = _read_only_number(text)
    if isinstance(reading, Unreadable):
        return reading
    if doubt := _doubt_about_sign(text):
        return doubt
    return Unreadable.DECIMAL_COMMA if has_decimal_comma(text) else reading


def cell_to_text(cell: Any) -> str:
    """Convert an answer cell to text. A list of one answer counts as that answer."""
    while isinstance(cell, list | tuple) and len(cell) == 1:
        cell = cell[0]
    return f"{Decimal(cell):f}" if type(cell) is int else str(cell)  # str() refuses thousands of digits.


def holds_plain_number(text: str) -> bool:
    """Return whether a cell is a number in a common form, bare or after `####`.

    This is a fast path for checking many rows: `read_cell` can read every such cell.
    """
    return _PLAIN_NUMBER.fullmatch(text.rpartition("#### ")[2]) is not None


def readings_agree(given: Reading, expected: Reading) -> bool:
    """Return whether both readings are numbers, and are equal in any of their forms."""
    if isinstance(given, Unreadable) or isinstance(expected, Unreadable):
        return False
    return any(are_equal(first, second) for first in given for second in expected)


def _strip_markup(answer: str) -> str:
    """Normalize an answer's notation, and strip any emphasis or LaTeX dollar signs around it."""
    text = normalize_notation(answer).strip()
    if len(text) > 2 and text.startswith("$") and text.rstrip(".").endswith("$"):
        text = text.rstrip(".").strip("$ ")
    return _attach_sign(_EMPHASIS.sub(r"\1", text))


def _attach_sign(answer: str) -> str:
    """Rewrite a leading "- " as a minus sign, and drop a leading plus."""
    return f"-{answer[2:]}" if answer.startswith("- ") else answer.removeprefix("+")


def _read_accounting_number(text: str) -> tuple[Quantity] | None:
    """Read ($5) or (1,200.00) as a negative amount. (5) and (1,200) are ambiguous, and give None."""
    match = _ACCOUNTING.fullmatch(text)
    if not match:
        return None
    currency = match[1] or match[2]
    amount = match[3]
    has_cents = re.search(r"\.\d\d$", amount)
    if not currency and not has_cents:
        return None
    numerals = find_numerals(f"-{currency}{amount}")
    return (numerals[0].quantity,) if len(numerals) == 1 and numerals[0].quantity else None


def _doubt_about_sign(text: str) -> Unreadable | None:
    """Find a mark around a cell's last number that accounts use for a minus, and that its reading ignores."""
    if _read_accounting_number(text) or not (numerals := find_numerals(text)):
        return None
    numeral = numerals[-1]
    before = text[: numeral.start].rpartition("=")[2].lstrip()
    after = text[numeral.end :]
    if _SIGN_BEFORE.fullmatch(before) or _SIGN_AFTER.fullmatch(after):
        return Unreadable.ACCOUNTING_SIGN
    is_unsigned_decimal = not re.search(r"[-/]", text[numeral.start : numeral.end])
    if is_unsigned_decimal and _PARENTHESIS_BEFORE.fullmatch(before) and _PARENTHESIS_AFTER.fullmatch(after):
        return Unreadable.PARENTHESES
    return None


def _read_only_number(text: str) -> Reading:
    """Read the one number on which all the clauses of a text agree."""
    if accounting := _read_accounting_number(text):
        return accounting
    found: Reading = Unreadable.NO_NUMBER
    for clause in _split_clauses(text):
        reading = _read_clause(clause)
        if reading is Unreadable.NO_NUMBER:
            continue
        if isinstance(reading, Unreadable):
            return reading
        if found is Unreadable.NO_NUMBER:
            found = reading
        elif not readings_agree(reading, found):
            return Unreadable.COMPOUND
    return found


def _split_clauses(text: str) -> list[str]:
    """Split a text at its commas and conjunctions, except inside a number such as "2 and 1/2"."""
    numerals = find_numerals(text)
    clauses = []
    start = 0
    for separator in itertools.islice(_CLAUSE_END.finditer(text), MAX_NUMERALS):
        if not any(numeral.start < separator.start() < numeral.end for numeral in numerals):
            clauses.append(text[start : separator.start()])
            start = separator.end()
    return [*clauses, text[start:]]


def _read_clause(clause: str) -> Reading:
    """Read the number that one clause gives. What stands before its last equals sign is working."""
    *working, result = _EQUALS.split(clause)
    result = _attach_sign(result.strip())
    numerals = find_numerals(result)
    if not numerals:
        is_formula = "\\" in result or _PART_OF_LIST.fullmatch(result)
        return Unreadable.FORMULA if is_formula else Unreadable.NO_NUMBER
    first = numerals[0]
    last = numerals[-1]
    if _is_pair(result, last):
        return Unreadable.COMPOUND
    if _NOT_A_VALUE_BEFORE.search(result, 0, first.start) or _NOT_A_VALUE_AFTER.match(result, last.end):
        return Unreadable.FORMULA
    is_factorial = first.start == 0 and result.startswith("!", first.end)
    if first.quantity is None or last.quantity is None or is_factorial:
        return Unreadable.FORMULA
    if len(numerals) == 1:
        exact = _read_clause(working[-1]) if working else Unreadable.NO_NUMBER
        if not isinstance(exact, Unreadable) and _is_rounding("=", exact[0], last.quantity):
            return (exact[0], last.quantity)
        return (last.quantity,)
    gap = result[first.end : last.start]
    is_restated = gap == " (" and are_equal(first.quantity, last.quantity)
    if is_restated or _is_rounding(gap, first.quantity, last.quantity):
        return (first.quantity, last.quantity)
    return Unreadable.COMPOUND


def _choose_last_number(text: str, numerals: list[Numeral]) -> Reading:
    """Read the last of a text's `numerals`, taking into account how it relates to the one before it."""
    if not numerals:
        return Unreadable.NO_NUMBER
    last = numerals[-1]
    if last.quantity is None:
        return Unreadable.FORMULA
    if _is_pair(text, last):
        return Unreadable.COMPOUND
    if len(numerals) == 1:
        return (last.quantity,)
    previous = numerals[-2]
    gap = text[previous.end : last.start].replace("$", "")
    if previous.quantity and _is_rounding(gap, previous.quantity, last.quantity):
        return (previous.quantity, last.quantity)
    if previous.quantity and _HEDGE.search(gap) and _is_restated(text, previous, last):
        is_equal = _GAP_OF_CHOICE.search(gap) and are_equal(previous.quantity, last.quantity)
        return (previous.quantity, last.quantity) if is_equal else (last.quantity,)
    if _is_compound(text, previous, gap, last):
        return Unreadable.COMPOUND
    is_label = gap == " - " and _WORD_FOLLOWS.match(text, last.end)  # As in "Day 3 - 15 apples".
    if _GAP_OF_ARITHMETIC.fullmatch(gap) and not is_label:
        return (last.quantity,) if _is_result(previous.quantity, gap, last.quantity) else Unreadable.FORMULA
    return (last.quantity,)


def _is_restated(text: str, previous: Numeral, last: Numeral) -> bool:
    """Return whether two numbers around an "or" are one amount: equal, or in two different units."""
    if not previous.quantity or not last.quantity:
        return False
    if are_equal(previous.quantity, last.quantity):
        return True
    first = _counted_thing(text, previous)
    second = _counted_thing(text, last)
    return bool(first and second) and first != second


def _counted_thing(text: str, numeral: Numeral) -> Unit | str | None:
    """Return what a number counts: its unit, or else the word after it without a plural ending."""
    if numeral.quantity and numeral.quantity.unit:
        return numeral.quantity.unit
    word = _WORD_FOLLOWS.match(text, numeral.end)
    return word[1].rstrip("es") if word and not _HEDGE.search(word[1]) else None


def _is_pair(text: str, numeral: Numeral) -> bool:
    """Return whether what looks like one number is two between brackets, as in (3,5) or [1,100]."""
    brackets = text[numeral.start - 1 : numeral.start] + text[numeral.end : numeral.end + 1]
    if brackets in ("[]", "[)", "(]"):
        return "," in text[numeral.start : numeral.end]
    return numeral.has_decimal_comma and brackets in ("()", "{\\")


def _is_compound(text: str, previous: Numeral, gap: str, last: Numeral) -> bool:
    """Return whether two numbers are parts of one time, date, ratio, range, list or choice."""
    if not gap or _GAP_OF_COMPOUND.fullmatch(gap):
        return True
    if gap == " to ":
        # "3 to 4" is a range, but "from 3 to 4" is a change whose result is 4.
        lookback_start = max(previous.start - _CHANGE_LOOKBACK_CHARS, 0)
        return not _BEFORE_A_CHANGE.search(text, lookback_start, previous.start)
    if gap == " and " and text.endswith("between ", 0, previous.start):
        return True
    ends_phrase = last.quantity and not last.quantity.unit and not _WORD_FOLLOWS.match(text, last.end)
    return bool(ends_phrase and _GAP_OF_LIST.fullmatch(gap))  # "In 2020, 15 came" is not a list.


def _is_rounding(gap: str, exact: Quantity, rounded: Quantity) -> bool:
    """Return whether a text gives a number and then rounds it to a decimal, as in "2/3 ≈ 0.67"."""
    return bool(_GAP_OF_ROUNDING.fullmatch(gap)) and abs(exact.value - rounded.value) <= rounded.rounding


def _is_result(left: Quantity | None, operator: str, right: Quantity) -> bool:
    """Return whether a sum or a difference equals its own last number, as 0 + 5 does."""
    if left is None or operator.strip() not in ("+", "-"):
        return False
    result = left.value + right.value if "+" in operator else left.value - right.value
    return result == right.value
