"""Rows of a Parquet file, a few at a time, once it is known how large they are.

A few bytes can stand for gigabytes: pages are compressed, runs are counted, and a column's dictionary holds
a long value once for all the rows that have it. The footer gives the first two. The last is measured.
"""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ....swarm.wire import MIB
from ...errors import NodeError, describe
from ..task import MAX_ROW, ROW_TOO_LONG, Rows
from .expansion import Expansion

MAX_EXPANSION = 5000
FREE_EXPANSION = 64 * MIB
"""A file may expand to this many bytes, or to MAX_EXPANSION times its size if that is more."""

_VALUE_BYTES = 32
"""About what the smallest value takes in Python."""
_BATCH_ROWS = 256
_MEASURED_BYTES = 8 * MIB
"""Of the start of a column's row group, which is where a writer uses its dictionary."""


def read_parquet(path: Path) -> Rows:
    import pyarrow

    try:
        with _open(path) as file:
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise NodeError(f'{path.name}: two columns are called "{twice[0]}". Rename one of them.')
            index = [name for name in names if name.startswith("__index_level_")]  # Left by pandas.
            size = min(_BATCH_ROWS, MAX_ROW // max(_longest_row(path, file.metadata), 1))
            batches = file.iter_batches(batch_size=size, use_threads=False)
            yield from enumerate(
                (row for batch in batches for row in batch.drop_columns(index).to_pylist()), 1
            )
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise NodeError(
            f"{path.name} cannot be read as Parquet ({describe(error)}). It may be cut short: fetch it again."
        ) from None


def check_parquet(path: Path) -> None:
    """Raise NodeError if a file that another library will read is over our limits. Damage is left to that."""
    import pyarrow

    with suppress(pyarrow.ArrowException, OSError, ValueError), _open(path) as file:
        _longest_row(path, file.metadata)


def _open(path: Path, **options: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    # Without a buffer's size it would read a whole row group, which may be the whole file.
    return ParquetFile(path, buffer_size=MIB, pre_buffer=False, **options)


def _longest_row(path: Path, footer: Any) -> int:
    """Count the most characters that a row takes from dictionaries. Raises NodeError if over a limit."""
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    widths = [footer.schema.column(place).length for place in range(footer.num_columns)]
    stored = sum(
        _stored_bytes(group.column(place), width) for group in groups for place, width in enumerate(widths)
    )
    _require_in_proportion(path, stored)
    # A page is unpacked whole, and one value may fill it.
    Expansion(path, "save it as JSONL").add(sum(group.total_byte_size for group in groups))
    longest, first_row, expanded = 0, 1, stored
    for number, group in enumerate(groups):
        lengths = np.zeros(group.num_rows, np.int64)
        for measured in _dictionary_lengths(path, footer, number):
            lengths[: len(measured)] += measured
        longest = max(longest, int(lengths.max(initial=0)))
        if longest > MAX_ROW:
            raise NodeError(f"{path.name}, row {first_row + int(lengths.argmax())}: {ROW_TOO_LONG}")
        expanded += int(lengths.sum())
        _require_in_proportion(path, expanded)
        first_row += group.num_rows
    return longest


def _stored_bytes(chunk: Any, width: int = 0) -> int:
    """`width` is that of a column whose values have a fixed length."""
    return max(chunk.total_uncompressed_size, max(width, _VALUE_BYTES) * chunk.num_values)


def _require_in_proportion(path: Path, expanded: int) -> None:
    if expanded > max(FREE_EXPANSION, MAX_EXPANSION * path.stat().st_size):
        raise NodeError(
            f"{path.name} expands to {expanded // MIB:,} MiB, over the {MAX_EXPANSION:,} times its size, or "
            f"{FREE_EXPANSION // MIB} MiB, that a Parquet file may. If it should, save it as JSONL."
        )


def _dictionary_lengths(path: Path, footer: Any, number: int) -> Iterator[np.ndarray]:
    """Measure the first rows of each column of a row group that has a dictionary of texts or bytes."""
    group = footer.row_group(number)
    for place in range(group.num_columns if group.num_rows else 0):
        chunk = group.column(place)
        if chunk.physical_type != "BYTE_ARRAY" or not _is_read_as_dictionary(chunk.encodings):
            continue
        rows = min(group.num_rows * _MEASURED_BYTES // _stored_bytes(chunk) + 1, group.num_rows)
        with _open(path, metadata=footer, read_dictionary=[place]) as file:
            batches = file.reader.iter_batches(rows, [number], column_indices=[place], use_threads=False)
            yield _lengths(next(batches).column(0))


def _is_read_as_dictionary(encodings: tuple[str, ...]) -> bool:
    """pyarrow cannot add delta-encoded pages to a dictionary."""
    has_dictionary = any(encoding.endswith("DICTIONARY") for encoding in encodings)
    return has_dictionary and not any(encoding.startswith("DELTA") for encoding in encodings)


def _lengths(array: Any) -> np.ndarray:
    """Count the characters in each element of an Arrow array, without expanding its dictionaries."""
    import pyarrow
    from pyarrow import types

    compute: Any = importlib.import_module("pyarrow.compute")
    if types.is_dictionary(array.type):
        is_text = types.is_string(array.type.value_type) or types.is_large_string(array.type.value_type)
        entries = (compute.utf8_length if is_text else compute.binary_length)(array.dictionary)
        lengths = np.zeros(len(array), np.int64)
        is_valid = np.from_dlpack(array.is_valid().cast("uint8")) > 0  # to_numpy would import pandas.
        lengths[is_valid] = np.from_dlpack(entries.take(array.indices).drop_null())
        return lengths
    if types.is_struct(array.type):
        return sum(map(_lengths, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
        ends = np.concatenate([[0], np.cumsum(_lengths(array.values))])
        return np.diff(ends[np.from_dlpack(array.offsets).astype(np.intp)])
    return np.zeros(len(array), np.int64)
