"""Storing the columns that reward functions give to `log_extra`, beside the rollouts that they describe.

They often hold the expected answer, so they are in no batch, commit or message. They stay in the folder of
the trainer or learner that scored the group, for as long as it keeps that step's batch.
"""

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ...swarm.broadcast.store import size_on_disk
from ...swarm.files import remove_drafts, write_durably
from ...swarm.wire import MIB, derive
from ..records import Group
from .folder import Run

MAX_COLUMNS = 64
MAX_NAME_CHARS = 128
MAX_VALUE_CHARS = 1 << 15
"""A longer text is cut to this, and so is the JSON text of a larger list or dict."""
MAX_STEP_BYTES = 64 * MIB
_MAX_DEPTH = 32
"""Lists and dicts that nest deeper are left out."""
_MAX_INTEGER_BITS = 63

ExtraColumns = dict[str, list[Any]]
"""One group's columns by name, each with a JSON value for every rollout."""


class _StepFile(BaseModel):
    """The columns of one step's groups, by `_key_of`."""

    format: Literal[1]
    groups: dict[str, ExtraColumns]


def read_extra_columns(run: Run, step: int, groups: Sequence[Group]) -> list[ExtraColumns]:
    """Return the columns of each of these groups of a step's batch. Show them to the node's user only.

    A group has none if another trainer scored it, or if the step's file is deleted or damaged.
    """
    stored = ExtraColumnStore(run).load(step)
    return [stored.get(_key_of(group), {}) if stored else {} for group in groups]


class ExtraColumnStore:
    """The extra columns in a run's folder, with a file for each step that has any."""

    def __init__(self, run: Run, warn: Callable[[str], None] = lambda text: None) -> None:
        """`warn` is told once of each reason for which values are left out."""
        self._folder = run.path / "extra_columns"
        self._warn = warn
        self._warned: set[str] = set()
        self._has_saved = False
        self._saving = threading.Lock()

    def save(self, step: int, groups: Sequence[Group]) -> None:
        """Write the columns of the groups that we scored for `step`. Call it before the step is committed.

        Those of an earlier attempt at the step are kept, since that attempt may still be committed.
        """
        new = {_key_of(group): columns for group in groups if (columns := self._within_limits(group))}
        if new:
            with self._saving:  # The save of a round that was given up may still be running.
                self._write(step, new)

    def load(self, step: int) -> dict[str, ExtraColumns]:
        """Read a step's columns, by the keys of their groups."""
        try:
            return _StepFile.model_validate_json(self._path(step).read_bytes()).groups
        except (OSError, ValidationError):
            return {}

    def size(self, step: int) -> int:
        """Return the bytes of disk that a step's columns take."""
        try:
            return size_on_disk(self._path(step).stat().st_size)
        except FileNotFoundError:
            return 0

    def discard(self, step: int) -> int:
        """Delete a step's columns, and return the bytes of disk that this frees."""
        size = self.size(step)
        self._path(step).unlink(missing_ok=True)
        return size

    def _write(self, step: int, new: dict[str, ExtraColumns]) -> None:
        earlier = {key: columns for key, columns in self.load(step).items() if key not in new}
        kept: dict[str, ExtraColumns] = {}
        size = 0
        for key, columns in (new | earlier).items():
            size += len(_encode({key: columns}))
            if size <= MAX_STEP_BYTES:
                kept[key] = columns
        if new.keys() - kept.keys():
            self._warn_once(
                f"A step's log_extra values take over {MAX_STEP_BYTES // MIB} MiB, so those of its last "
                "groups are not stored."
            )
        if not self._has_saved:
            self._folder.mkdir(exist_ok=True)
            remove_drafts(self._folder)
            self._has_saved = True
        write_durably(self._path(step), _encode({"format": 1, "groups": kept}), mode=0o600)

    def _path(self, step: int) -> Path:
        return self._folder / f"{step}.json"

    def _within_limits(self, group: Group) -> ExtraColumns:
        columns: ExtraColumns = {}
        for name, values in group.extra_columns.items():
            if len(values) != len(group.rollouts):
                self._warn_once(
                    "A column that a reward gave to log_extra is not stored, because it does not have "
                    "exactly one value for each completion.",
                    f" It is {name[:MAX_NAME_CHARS]!r}, with {len(values)} for {len(group.rollouts)}.",
                )
            elif len(columns) < MAX_COLUMNS:
                columns.setdefault(name[:MAX_NAME_CHARS], list(map(_bounded, values)))
            else:
                self._warn_once(f"Only the first {MAX_COLUMNS} columns of log_extra are stored.")
        return columns

    def _warn_once(self, problem: str, example: str = "") -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(problem + example)


def _key_of(group: Group) -> str:
    """Identify a group by its slot and tokens, since a lost round or a recovery may reuse the slot."""
    tokens = (segment.tokens for rollout in group.rollouts for segment in rollout.up_to_stop.segments)
    return derive(group.slot.index, group.slot.nonce, *tokens).hex()


def _bounded(value: Any) -> Any:
    """Return a JSON value as it is, or as text that ends in "…" if it is too large."""
    portable = _portable(value, _MAX_DEPTH)
    text = portable if isinstance(portable, str) else json.dumps(portable, ensure_ascii=False)
    return portable if len(text) <= MAX_VALUE_CHARS else text[: MAX_VALUE_CHARS - 1] + "…"


def _portable(value: Any, depth: int) -> Any:
    """Replace with text what common JSON readers refuse: very large integers, and very deep nesting."""
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        try:
            return str(value)
        except ValueError:  # Python refuses to write thousands of digits.
            return hex(value)
    if isinstance(value, list):
        return [_portable(item, depth - 1) for item in value] if depth else "…"
    if isinstance(value, dict):
        return {key: _portable(item, depth - 1) for key, item in value.items()} if depth else "…"
    return value


def _encode(value: object) -> bytes:
    """Encode JSON as UTF-8, with a question mark for each lone surrogate."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
