"""Loading a function by its name, from the exact text that was hashed.

This module imports little, so that the child processes that run the owner's code start quickly.
"""

import difflib
import functools
import importlib
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import NodeError, describe_error
from .helper_modules import HelperModule, join_for_hashing, use_helpers

_MAX_NAMES_SUGGESTED = 20


@dataclass(frozen=True)
class ImportRef:
    """A reference to a function whose code has been read but not yet run.

    It carries the text of the owner's files, so it loads the same in any process, even after they are edited.
    """

    location: str
    """The file or module that holds the function, as the owner wrote it."""
    name: str
    folder: Path
    """The folder whose modules the function can import."""
    file: Path | None = None
    """The owner's file, or None if the function is imported from a module."""
    text: str = ""
    """The text of `file`, if there is one."""
    helpers: tuple[HelperModule, ...] = ()

    @property
    def hashed_text(self) -> str:
        """The text that the function's digest covers: its file's, and then its helpers'."""
        return self.text + join_for_hashing(self.helpers)

    def load(self) -> Callable[..., Any]:
        """Run the file or import the module, and return the function. Raises NodeError if that fails."""
        with use_helpers(self.helpers, self.folder):
            module = _run_file(self.file, self.text, self.helpers) if self.file else _import(self.location)
        function = getattr(module, self.name, None)
        if callable(function):
            return function
        closest = difflib.get_close_matches(self.name, _own_names(module), n=_MAX_NAMES_SUGGESTED, cutoff=0)
        available = ", ".join(closest) or "none"
        raise NodeError(f'{self.location} has no function "{self.name}" (it has: {available}).')


def forget_files() -> None:
    """Have each of the owner's files run again when it is next loaded."""
    _run_file.cache_clear()


def format_error_line(error: BaseException, use: str) -> str:
    """Return ", at line N" if an error passed through the file that `use` names, or an empty text."""
    file = Path(use.rpartition(":")[0] or use).name
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).name in (file, f"{file}.py")
    ]
    return f", at line {frames[-1].lineno}" if frames else ""


def _own_names(module: types.ModuleType) -> list[str]:
    """List the names that a module exports, or else those that it defines itself."""
    if exported := getattr(module, "__all__", None):
        return exported
    members = vars(module).items()
    return [name for name, value in members if getattr(value, "__module__", None) == module.__name__]


@functools.lru_cache(maxsize=64)
def _run_file(path: Path, text: str, _helpers: tuple[HelperModule, ...]) -> types.ModuleType:
    """Run `text` as a module. `_helpers` is a part of the cache's key, so an edited helper runs it again."""
    module = types.ModuleType(f"rollswarm_owner_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise NodeError(
            f"{path} cannot be run: {describe_error(error)}{format_error_line(error, path.name)}."
        ) from None
    return module


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise NodeError(f"The module {name} cannot be imported ({describe_error(error)}).") from None
