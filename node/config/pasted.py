"""Finding the fields of TRL's `GRPOConfig` that were pasted into a run file, wherever and however they were.

`trl_fields` decides what each one means.
"""

import ast
import re
import tomllib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .errors import Location, format_location
from .trl_fields import COUNTERPARTS, FIELDS, NONE_BY_DEFAULT, Values, explain_field, is_honoured

_MAX_LINE_CHARS = 4000
_MAX_PASTED_LINES = 2000

_MEANINGFUL_IF_EMPTY = ("lora", "share")
"""Any other section that held only pasted fields, such as [grpo], goes with them."""

_OPENING = re.compile(r"^.*?\bGRPOConfig\s*[(:]?")
_NAME_AND_COLON = re.compile(r"""^["']?(\w+)["']?\s*:""")
_WORDS = {"true": True, "false": False, "null": None}
"""The values of YAML and JSON that Python takes for names."""


class PastedField(NamedTuple):
    """A field of `GRPOConfig` that is no setting where it stands."""

    location: Location
    value: Any

    @property
    def name(self) -> str:
        """TRL's name for it."""
        return str(self.location[-1])


def split_pasted(tables: Mapping[str, Any]) -> tuple[dict[str, Any], list[PastedField]]:
    """Take the pasted fields out of a run file's tables, from the top level and from any section.

    Subtables such as `options` are left alone, since their keys are the user's own.
    """
    found: list[PastedField] = []

    def without_pasted(table: Any, location: Location) -> Any:
        if isinstance(table, list | tuple):
            return [without_pasted(item, (*location, index)) for index, item in enumerate(table)]
        if not isinstance(table, Mapping):
            return table
        kept = {}
        for key, value in table.items():
            if _is_pasted(location, table, key):
                found.append(PastedField((*location, key), value))
            elif not location or (*location, key) == ("tasks", "mix"):
                section = without_pasted(value, (*location, str(key)))
                is_emptied = isinstance(section, dict) and bool(value) and not section
                if not is_emptied or key in _MEANINGFUL_IF_EMPTY:
                    kept[key] = section
            else:
                kept[key] = value
        return kept

    return without_pasted(tables, ()), found


def _is_pasted(section: Location, table: Mapping[str, Any], key: str) -> bool:
    """Return whether `key` of `table` is TRL's, and not a setting of that section with the same name."""
    if key not in FIELDS or (*section, key) == ("curriculum", "temperature"):
        return False
    if section[:1] == ("rewards",) and FIELDS.intersection(table) <= {"temperature", "seed"}:
        return False  # More likely, it was meant for the reward's `options`.
    is_ours = bool(section) and COUNTERPARTS.get(key) == f"{section[0]}.{key}"
    return not is_ours or (table[key] is None and key in NONE_BY_DEFAULT)


def explain_pasted(fields: Sequence[PastedField], ours: Values) -> list[str]:
    """Explain each field that a run with the settings `ours` does not honour."""
    values = {field.name: field.value for field in fields}
    return [
        f"{format_location(field.location)} {explain_field(field.name, ours)}"
        for field in fields
        if not is_honoured(field.name, values | {field.name: field.value}, ours)
    ]


class ForeignLines(NamedTuple):
    """The lines of a run file that set TRL's fields in Python, YAML or JSON."""

    numbers: list[int]
    fields: list[PastedField]
    rest: str
    """The file's text without them."""

    @property
    def advice(self) -> str:
        """Where the lines are, and how to write them."""
        first, last = self.numbers[0], self.numbers[-1]
        where = f"line {first}" if first == last else f"lines {first} to {last}"
        return (
            f"TRL's fields in {where} are not valid TOML. Write NAME = VALUE with no comma, text in quotes, "
            "and true and false in lower case, and leave out what is None. Those of them that are not named "
            "below can simply go."
        )


def find_foreign_lines(text: str) -> ForeignLines:
    """Read the pasted lines of a file that is not valid TOML, so that one error can explain them all."""
    numbers: list[int] = []
    fields: list[PastedField] = []
    lines = text.split("\n")
    for index, line in enumerate(lines[:_MAX_PASTED_LINES]):
        arguments, is_opening = _OPENING.subn("", line[:_MAX_LINE_CHARS].strip())
        values = _parse_arguments(arguments)
        names = [name for name in values if name in FIELDS]
        is_closing = bool(numbers) and arguments in (")", "),", "}")
        if (names or is_opening or is_closing) and not _is_toml(line):
            numbers.append(index + 1)
            fields += [PastedField((name,), values[name]) for name in names]
            lines[index] = ""
    return ForeignLines(numbers, fields, "\n".join(lines))


def _is_toml(line: str) -> bool:
    try:
        tomllib.loads(line.rstrip("\r"))
    except (ValueError, RecursionError):
        return False
    return True


def _parse_arguments(text: str) -> dict[str, Any]:
    """Parse keyword arguments without running them. A value that is no literal becomes `...`."""
    arguments = _NAME_AND_COLON.sub(r"\1=", text.strip())
    for call in (f"f({arguments}\n)", f"f({arguments}"):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = ast.parse(call, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, ast.Call):
            is_yaml = arguments != text.strip()
            return {item.arg: _literal(item.value, is_yaml) for item in parsed.keywords if item.arg}
    name = re.match(r"(\w+)\s*=", arguments)
    return {name[1]: ...} if name else {}


def _literal(node: ast.expr, is_yaml: bool) -> Any:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id, node.id if is_yaml else ...)
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return ...
