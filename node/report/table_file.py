"""Writing rows to a JSONL or Parquet file, in bounded memory."""

import json
import math
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...swarm.files import atomic_write
from ...swarm.wire import MIB
from ..errors import NodeError

if TYPE_CHECKING:
    import pyarrow as pa

SUFFIXES = (".jsonl", ".parquet")

ROW_GROUP_BYTES = 16 * MIB
"""About how much of a Parquet file is in memory at a time."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")
"""The characters at which `str.splitlines` breaks, and that JSON does not escape by itself."""

Row = dict[str, Any]


def is_table_path(path: Path) -> bool:
    """Return whether `path` is named as a file that `write_rows` can write."""
    return path.suffix.lower() in SUFFIXES


def check_table_path(path: Path) -> None:
    """Raise NodeError unless `write_rows` can create `path`. Call it before the rows are computed."""
    if not is_table_path(path):
        raise NodeError(f"{path} must end in .jsonl or .parquet, which decides the file's format.")
    if os.path.lexists(path):
        raise NodeError(f"{path} exists. Name a new file, or remove that one.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise NodeError(f"{path} cannot be written: {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise NodeError(f"{path} cannot be written: you may not write in {folder}.")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> int:
    """Write `rows` to the new file `path`, in the format of its suffix, and return how many there were.

    The file appears whole or not at all. Rows may differ in their keys. NaN and infinities become null, and
    a value that JSON has no type for becomes text. Raises NodeError as `check_table_path` does.
    """
    check_table_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write = _write_jsonl if path.suffix.lower() == ".jsonl" else _write_parquet
    with atomic_write(path) as draft:
        return write(draft, map(_to_plain_value, rows))


def _to_plain_value(value: Any) -> Any:
    """Convert a value to what both formats can hold."""
    match value:
        case None | int():
            return value
        case float():
            return float(value) if math.isfinite(value) else None
        case Mapping():
            return {_to_plain_value(str(key)): _to_plain_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_to_plain_value(item) for item in value]
    return _SURROGATE.sub("\ufffd", str(value))


def _write_jsonl(path: Path, rows: Iterable[Row]) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            line = json.dumps(row, ensure_ascii=False)
            file.write(_LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")
            count += 1
    return count


def _write_parquet(path: Path, rows: Iterable[Row]) -> int:
    """Write the rows by way of a temporary file, since the schema comes first and any row may add to it.

    A column whose values have no type in common is written as JSON text.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    types: dict[str, pa.DataType | None] = {}
    chunk_sizes: list[int] = []
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for chunk in _split_into_chunks(rows):
            for name in dict.fromkeys(name for row in chunk for name in row):
                types[name] = _widen_type(types.get(name, pa.null()), [row.get(name) for row in chunk])
            pickle.dump(chunk, spool)
            chunk_sizes.append(len(chunk))

        def read_chunks() -> Iterator[list[Row]]:
            spool.seek(0)
            return (pickle.load(spool) for _ in chunk_sizes)

        text_columns = {name for name, kind in types.items() if kind is None or _has_empty_struct(kind)}
        for chunk in read_chunks():
            for name in types.keys() - text_columns:
                if not _can_hold(types[name], [row.get(name) for row in chunk]):
                    text_columns.add(name)
        schema = pa.schema(
            [(name, pa.string() if name in text_columns else kind) for name, kind in types.items()]
        )
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for chunk in read_chunks():
                converted = [_with_json_text(row, text_columns) for row in chunk]
                writer.write_table(pa.Table.from_pylist(converted, schema))
    return sum(chunk_sizes)


def _split_into_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Split rows into lists of about `ROW_GROUP_BYTES`."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(pickle.dumps(row))
        if size >= ROW_GROUP_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _widen_type(known: "pa.DataType | None", values: list[Any]) -> "pa.DataType | None":
    """Return the type that holds both `values` and those of type `known`. None means that there is none."""
    import pyarrow as pa

    if known is None:
        return None
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (known, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field("column").type
    except (pa.ArrowException, OverflowError):
        return None


def _can_hold(kind: "pa.DataType | None", values: list[Any]) -> bool:
    """Return whether a type holds these values. A float holds no large integer, and makes True into 1.0."""
    import pyarrow as pa

    try:
        array = pa.array(values, kind)
    except pa.ArrowException:
        return False
    booleans = _count_booleans(values)
    return not booleans or _count_booleans(array.to_pylist()) == booleans


def _count_booleans(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_count_booleans, value)) if isinstance(value, list) else isinstance(value, bool)


def _has_empty_struct(kind: "pa.DataType") -> bool:
    """Return whether a type has a struct without fields in it, which Parquet cannot store."""
    import pyarrow as pa

    if pa.types.is_struct(kind) and kind.num_fields == 0:
        return True
    return any(_has_empty_struct(kind.field(index).type) for index in range(kind.num_fields))


def _with_json_text(row: Row, columns: set[str]) -> Row:
    """Return `row` with JSON text in `columns`. What is text already, or null, stays as it is."""
    return {
        name: json.dumps(value, ensure_ascii=False)
        if name in columns and not isinstance(value, str | None)
        else value
        for name, value in row.items()
    }
