"""Checks a source's rows once and keeps them on disk, so that memory holds only 32 bytes for each."""

import hashlib
import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import NodeError, TransientError
from ..column_mapping import ColumnMapping
from ..columns import BadRow
from ..repeats import SourceHashes
from ..task import MAX_DEPTH, MAX_ROW, ROW_TOO_LONG, Rows, Task

_TOO_DEEP = f"nested too deeply. A row may nest {MAX_DEPTH} levels."
_ROW_ERRORS = (BadRow, ValueError, TypeError, AttributeError, RecursionError, pickle.PickleError)


class RowStore:
    """A source's parsed rows in a temporary file, read back as tasks by index.

    The file has no name, so nobody else can write what we unpickle, and it is deleted when we exit.
    """

    def __init__(self, name: str, rows: Rows, mapping: ColumnMapping) -> None:
        self.name = name
        self.columns: dict[str, None] = {}
        """Every column that any row has, as an ordered set."""
        self._offsets = array("Q", [0])
        """Row i is the bytes of the file from offset i to offset i + 1."""
        hashes = array("Q")
        digest = hashlib.sha256()
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)  # Not the buffer: its flush may fail again.
            for number, row in rows:
                try:
                    prompt, columns, inputs, row_hashes = mapping.read(row)
                    digest.update(_canonical_bytes(columns))
                    hashes.extend(row_hashes)
                    record = pickle.dumps((number, prompt, columns, inputs), pickle.HIGHEST_PROTOCOL)
                except _ROW_ERRORS as error:
                    raise NodeError(f"{name}, row {number}: {_explain(error)}") from None
                self._file.write(record)
                self._offsets.append(self._offsets[-1] + len(record))
                if not columns.keys() <= self.columns.keys():
                    self.columns |= dict.fromkeys(columns)
            self._file.flush()
        except OSError as error:
            raise TransientError(
                f"The tasks of {name} cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or name another folder in TMPDIR."
            ) from None
        if not hashes:
            raise NodeError(f"{name} holds no tasks.")
        self.hashes = SourceHashes(hashes)
        self.digest = digest.digest()

    def __getitem__(self, index: int) -> Task:
        start = self._offsets[index]
        end = self._offsets[index + 1]
        number, prompt, columns, inputs = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        identity = self.hashes.identity(self.hashes.rows[index])
        origin = f"{self.name}, row {number}"
        return Task(origin, prompt, columns, template_inputs=inputs, identity=identity, row=number)

    def __iter__(self) -> Iterator[Task]:
        return map(self.__getitem__, range(len(self.hashes.rows)))

    def distinct_rows(self) -> np.ndarray:
        """Return the index of each prompt's first row. The order is by hash, so new rows hardly change it."""
        return np.unique(self.hashes.hold_out_keys, return_index=True)[1]


def _canonical_bytes(columns: dict[str, Any]) -> bytes:
    """Encode a row for the digest, the same whatever its key order, and with empty cells null or absent."""
    text = _canonical_json({key: value for key, value in columns.items() if value is not None})
    if len(text) > MAX_ROW:
        raise BadRow(ROW_TOO_LONG)
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_deeper(columns, MAX_DEPTH):
        raise BadRow(_TOO_DEEP)
    return text.encode()


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _json_substitute(value: Any) -> Any:
    """Return a stable substitute for a value that JSON lacks, such as a date, bytes or a fraction."""
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical_json, value))
    if hasattr(value, "tolist"):  # An array's repr leaves out its middle.
        return value.tolist()
    text = repr(value)
    if " at 0x" in text and not isinstance(value, bytes):  # An address differs in each process.
        raise BadRow(
            f"it holds a {type(value).__name__}, which trainers cannot compare. "
            "Use text, numbers, lists and dictionaries."
        )
    return text


_canonical_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, sort_keys=True, separators=(",", ":"), default=_json_substitute
).encode


def _explain(error: Exception) -> str:
    """Return the cause and the remedy for an error in one row."""
    if isinstance(error, UnicodeEncodeError):
        return "a \\u escape is half of a character. Fix or remove it."
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, BadRow):
        return str(error)
    return f"it cannot be stored ({error}). Use text, numbers, lists, and dictionaries with text for keys."
