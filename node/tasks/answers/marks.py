"""What a text marks as its answer, with `\\boxed{}`, `<answer>` or `####`."""

import re
from typing import NamedTuple

_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox)\s*+\{)|\\boxed ++([^\s${}]++)|\\[\\{}]|[{}]")
_OPENING_TAG = re.compile(r"<answer>", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</answer>", re.IGNORECASE)
_HEADING = re.compile(r"(?<![^\n])#{4,6} (?=[ *]*+(?:[^\W\d]|\d++[.)] ++\S).*+\n\s*+\S)")
_STARTS_WITH_WORD = re.compile(r"[\s*]*+[^\W\d]{2}")
_LAYOUT = re.compile(r"\\(?:text|q?quad|[()\[\],; ])|[\s${}()*]|\b[a-zA-Z](?:_\w)? ?=")
_CONJUNCTION = re.compile(r"[,;/、，]?(?:and|or|或者?|和|или|oder|ou|o)?(?:maybe|perhaps|possibly)?")  # noqa: RUF001
_MAX_CONJUNCTION = 60


class _Mark(NamedTuple):
    start: int
    end: int
    content: str


def marked_answer(text: str) -> str | None:
    """The content of the last mark, or None if the text has none. An empty mark is no mark.

    Boxes with only "or", "and" or a comma between them are one answer, and are returned as a list.
    """
    boxed = _last_boxes(text)
    tagged = _last_tag(text)
    hashed = _last_hashes(text)
    if hashed and (boxed or tagged) and _STARTS_WITH_WORD.match(hashed.content):
        hashed = None  # A heading on the last line.
    marks = [mark for mark in (boxed, tagged, hashed) if mark]
    return max(marks).content if marks else None


def close_answer_tag(text: str) -> str:
    """Close a last `<answer>` that is open, as it is where `</answer>` is a stop string."""
    return f"{text}</answer>" if text.rfind("<answer>") > text.rfind("</answer>") else text


def _last_boxes(text: str) -> _Mark | None:
    if "\\boxed" not in text and "\\fbox" not in text:
        return None
    boxes = [box for box in _innermost_boxes(text) if box.content]
    if not boxes:
        return None
    joined = [boxes.pop()]
    while boxes and _is_conjunction(text[boxes[-1].end : joined[-1].start]):
        joined.append(boxes.pop())
    contents = dict.fromkeys(box.content for box in reversed(joined))
    return _Mark(joined[0].start, joined[0].end, ", ".join(contents))


def _innermost_boxes(text: str) -> list[_Mark]:
    """The boxes that hold no other box. One that is never closed ends with its line."""
    boxes = []
    opening = None
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1]:
            opening = token
            depth = 1
        elif token[2]:
            boxes.append(_Mark(token.start(), token.end(), token[2].rstrip(".,")))
            opening = None
        elif token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if opening and depth == 0:
                boxes.append(_Mark(opening.start(), token.end(), text[opening.end() : token.start()].strip()))
                opening = None
    if opening:
        boxes.append(_Mark(opening.start(), len(text), _first_line(text[opening.end() :])))
    return boxes


def _is_conjunction(gap: str) -> bool:
    return len(gap) <= _MAX_CONJUNCTION and _CONJUNCTION.fullmatch(_LAYOUT.sub("", gap)) is not None


def _last_tag(text: str) -> _Mark | None:
    end = len(text)
    for opening in reversed(list(_OPENING_TAG.finditer(text))):
        if closing := _CLOSING_TAG.search(text, opening.end(), end):
            end = closing.start()
        if content := text[opening.end() : end].strip():
            return _Mark(opening.start(), end, content)
        end = opening.start()
    return None


def _last_hashes(text: str) -> _Mark | None:
    """The line after the last `####` that is not a Markdown heading."""
    end = len(text)
    while (start := text.rfind("####", 0, end)) >= 0:
        after = start + len("####")
        while start and text[start - 1] == "#":
            start -= 1
        if not _HEADING.match(text, start) and (content := _first_line(text[after:end])):
            return _Mark(start, end, content)
        end = start
    return None


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0].strip()
