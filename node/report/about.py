"""Showing a run's name and description, which are its owner's words, so that they cannot pass for ours."""

import textwrap
from unicodedata import east_asian_width

from ..recipe import Recipe
from .activity import Activity
from .format import printable

_HEADING = "The run's owner describes it in these words:"
_QUOTE_MARK = "  | "
_WIDTH = 74
"""With the mark, a line fits a terminal of 80 columns, which would otherwise start one without it."""
_MAX_LINES = 80
_SECOND_COLUMN = "\0"
"""What follows a wide character while a line is wrapped. No printable text has it."""


def about_lines(name: str | None, description: str | None) -> list[str]:
    """Return a heading and the quoted texts, with control characters escaped. Empty if there are no texts."""
    text = "\n\n".join(filter(None, (name, description)))
    if not text:
        return []
    lines = []
    for line in text.replace("\r\n", "\n").expandtabs(4).split("\n"):
        lines += _wrap_by_columns(printable(line)) or [""]
    quoted = [f"{_QUOTE_MARK}{line}".rstrip() for line in lines[:_MAX_LINES]]
    if len(lines) > _MAX_LINES:
        quoted.append(f"{len(lines) - _MAX_LINES} more line(s) are in `rollswarm status INVITE --json`.")
    return [_HEADING, *quoted]


def _wrap_by_columns(line: str) -> list[str]:
    """Wrap a printable line, in which a wide character, such as a Chinese one, takes two columns."""
    padded = "".join(char + _SECOND_COLUMN if east_asian_width(char) in ("W", "F") else char for char in line)
    wrapped = textwrap.wrap(padded, _WIDTH, break_on_hyphens=False)
    return [part.replace(_SECOND_COLUMN, "") for part in wrapped]


def show_about(recipe: Recipe, activity: Activity) -> None:
    """Tell a joining node's user what the owner says of the run."""
    for line in about_lines(recipe.name, recipe.description):
        activity.note(line)
