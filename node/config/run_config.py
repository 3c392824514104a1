"""The Python form of a run file, which takes functions and data where the file has their names."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .paths import locate
from .settings import GIVEN_PREFIX, parse_settings, read_tables

_SHORTHANDS = {"model": "name", "tasks": "source"}
"""The setting that a bare value stands for in each section: `model="gpt2"` is `model={"name": "gpt2"}`."""

_SOURCE_NAMES = {"source": f"{GIVEN_PREFIX}tasks", "held_out": f"{GIVEN_PREFIX}held-out tasks"}
"""The names for sources that are passed as objects, since a list or a data set has no name of its own."""

_FUNCTION_SETTINGS = ("use", "environment", "agent")


class RunConfig:
    """A run's settings, given in Python.

    Each keyword is a table of the run file, and adds to that of `file` if there is one. `model` and `tasks`
    may be just the name and the source, a reward just its function, and `loss` just a name or a function.
    Paths are relative to `file`, or else to the working folder.

    Raises NodeError for a setting that is unknown or wrong.
    """

    def __init__(self, file: str | os.PathLike[str] | None = None, /, **tables: Any) -> None:
        path = None if file is None else locate(os.fspath(file))
        merged = {} if path is None else read_tables(path)
        self.folder = Path.cwd() if path is None else path.parent.absolute()
        """The folder that paths in the settings are relative to."""
        self.saved_ns = 0 if path is None else path.stat().st_mtime_ns
        """When the file was last written, in nanoseconds since the Unix epoch. 0 without a file."""
        self.given: dict[str, Any] = {}
        """The functions and data that were passed, by the name that stands for each in `settings`."""
        for section, value in tables.items():
            table = self._expand_section(section, value)
            from_file = merged.get(section)
            if isinstance(from_file, dict) and isinstance(table, dict):
                table = from_file | table
            merged[section] = table
        self.settings = parse_settings(merged, "RunConfig" if path is None else str(path))

    def _expand_section(self, section: str, value: Any) -> Any:
        """Rewrite a keyword's value as a run file would have it, with no shorthands and no objects."""
        if section == "rewards":
            rewards = value if isinstance(value, list | tuple) else [value]
            tables = [reward if isinstance(reward, Mapping) else {"use": reward} for reward in rewards]
            return [self._replace_objects(table) for table in tables]
        if section == "loss" and not isinstance(value, Mapping):
            value = {"use": value} if callable(value) else {"name": value}
        elif section in _SHORTHANDS and not isinstance(value, Mapping):
            value = {_SHORTHANDS[section]: value}
        return self._replace_objects(value) if isinstance(value, Mapping) else value

    def _replace_objects(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `table` with a name in place of each function, class and set of tasks."""
        replaced = dict(table)
        for key, value in table.items():
            if key in _FUNCTION_SETTINGS:
                replaced[key] = self._replace_function(value)
            elif key in _SOURCE_NAMES and not _is_name_or_unset(value):
                replaced[key] = self._register(value, _SOURCE_NAMES[key])
        if isinstance(tools := table.get("tools"), list | tuple):
            replaced["tools"] = [self._replace_function(tool) for tool in tools]
        if isinstance(mix := table.get("mix"), list | tuple):
            replaced["mix"] = [
                self._replace_objects(source) if isinstance(source, Mapping) else source for source in mix
            ]
        return replaced

    def _replace_function(self, value: Any) -> Any:
        """Return the name that stands for a callable. Anything else is left for validation to check."""
        if _is_name_or_unset(value) or not callable(value):
            return value
        return self._register(value, _function_name(value))

    def _register(self, value: Any, stem: str) -> str:
        """Store `value` in `given` under `stem`, numbered if that is taken, and return the name."""
        name = stem
        count = 1
        while name in self.given:
            count += 1
            name = f"{stem}_{count}"
        self.given[name] = value
        return name


def _is_name_or_unset(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | None)


def _function_name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _function_name(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")  # As in "<lambda>".
