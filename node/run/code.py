"""The owner's own Python: rewards, tasks, tools and losses. None of it ever leaves a trainer."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...swarm.wire import derive
from ..errors import NodeError
from .reference import Reference, line_of
from .text import locate, open_text

__all__ = ["Code", "Workbench", "line_of", "outline"]


@dataclass(frozen=True)
class Code:
    name: str
    value: Callable[..., Any]
    digest: bytes
    """Of its name and the text of its file, where that is the owner's; not of what the file imports."""


@dataclass(frozen=True)
class Workbench:
    """What the names in a run's settings refer to."""

    folder: Path
    """Paths are relative to this."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """Functions and data that a program passed directly, by the name that stands for each in the settings."""

    def code(self, use: str) -> Code:
        """A function that was given, or that is named as "FILE.py:NAME" or "MODULE:NAME"."""
        if use in self.given:
            return Code(use, self.given[use], derive(use, outline(self.given[use])))
        found = self.find(use)
        return Code(use, found.load(), derive(found.name, found.text) if found.file else derive(use))

    def find(self, use: str) -> Reference:
        """Read what "FILE.py:NAME" or "MODULE:NAME" refers to, and run none of it."""
        place, _, name = use.rpartition(":")
        is_file = place.endswith(".py")
        if not is_file and not all(part.isidentifier() for part in place.split(".")):
            raise NodeError(f'"{use}" names no function. Write it as "FILE.py:NAME" or "MODULE:NAME".')
        path = locate(place if is_file else f"{place}.py", self.folder).absolute()
        if not is_file and not path.is_file():  # A module beside the run file is the owner's, and is hashed.
            return Reference(place, name, path.parent)
        with open_text(path) as file:
            return Reference(place, name, path.parent, path, file.read())


def outline(value: Any) -> str:
    """What tells one function from another in any process: its text, and the plain values that it holds."""
    if isinstance(value, functools.partial):
        return outline([value.func, value.args, value.keywords])
    if isinstance(value, list | tuple | dict):
        return f"[{', '.join(map(outline, value.items() if isinstance(value, dict) else value))}]"
    if isinstance(value, str | int | float | None):
        return repr(value)
    if not callable(value):
        return type(value).__qualname__
    defined = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    if inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        held = {**seen.globals, **seen.nonlocals}
    else:
        held = getattr(value, "__dict__", {})
    # Lists and dictionaries that a function holds are often its own tallies, which change as it runs.
    plain = {name: each for name, each in held.items() if isinstance(each, str | int | float)}
    try:
        text = inspect.getsource(defined)
    except (OSError, TypeError):  # Typed at a prompt, or not written in Python.
        text = _bytecode(code) if (code := getattr(defined, "__code__", None)) else defined.__qualname__
    return text + outline(plain)


def _bytecode(code: types.CodeType) -> str:
    constants = [_bytecode(each) if inspect.iscode(each) else outline(each) for each in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
