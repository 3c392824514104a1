"""The metrics of a chain, summed over aligned spans of 4, 8, 16… steps, so that a chart reads few rows.

A span is written once, with the commit that completes it, and is dropped if any of its steps is abandoned.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from ..recipe import MAX_SOURCES
from ..records import CommitKind

FINEST = 4
"""Shorter spans are read from the commits."""
MAX_NAMES = 112
MAX_SOURCE_NAMES = 5 * MAX_SOURCES
"""Sources have room of their own, so that a large mix and many rewards do not crowd each other out."""
_LARGEST = 1e100
"""So that no sum overflows."""

SCHEMA = """
CREATE TABLE IF NOT EXISTS rollup (
    chain BLOB, size INTEGER, start INTEGER, sums BLOB, PRIMARY KEY (chain, size, start)
);
"""

Sums = dict[str, tuple[int, float, int]]
"""By name: how many values a figure has, their total, and the total of their steps."""


class Span(NamedTuple):
    start: int
    size: int
    """A power of two, which divides `start`."""

    @property
    def halves(self) -> "tuple[Span, Span]":
        half = self.size // 2
        return Span(self.start, half), Span(self.start + half, half)


def cover(start: int, stop: int) -> Iterator[Span]:
    """The fewest spans that make up those steps. `start` must be where the first can begin."""
    while start < stop:
        yield (span := Span(start, 1 << (stop - start).bit_length() - 1))
        start += span.size


def merge(parts: Iterable[Sums]) -> Sums:
    merged: Sums = {}
    for part in parts:
        for name, (count, total, steps) in part.items():
            before = merged.get(name, (0, 0.0, 0))
            merged[name] = (before[0] + count, before[1] + total, before[2] + steps)
    return _bounded(merged)


@dataclass(frozen=True)
class Rollup:
    chain: bytes
    execute: Callable[..., list[Any]]
    """Runs a statement on the ledger's file, and gives its rows."""

    def read(self, first: Span, count: int = 1) -> list[Sums]:
        """Of so many spans in a row, or of as many as the ledger has."""
        (start, size), stop = first, first.start + count * first.size
        if size >= FINEST:
            query = (
                "SELECT sums FROM rollup WHERE chain = ? AND size = ? AND start >= ? AND start < ? "
                "ORDER BY start"
            )
            rows = self.execute(query, self.chain, size, start, stop)
            return [msgpack.unpackb(data, use_list=False) for (data,) in rows]
        query = (
            "SELECT step, certificate FROM commits INDEXED BY commits_by_step "
            "WHERE chain = ? AND step >= ? AND step < ? AND kind IN (?, ?) ORDER BY step"
        )
        rows = self.execute(query, self.chain, start, stop, CommitKind.TRAIN.value, CommitKind.ROLLBACK.value)
        steps = [_sums_of(*row) for row in rows]
        return steps if size == 1 else [merge(steps[at : at + size]) for at in range(0, len(steps), size)]

    def over(self, span: Span) -> Sums:
        return next(iter(self.read(span)), {})

    def add(self, step: int) -> None:
        """Once the commit that makes version `step` is in the file."""
        size = FINEST
        while (step + 1) % size == 0:
            span = Span(step + 1 - size, size)
            sums = msgpack.packb(merge(self.read(span.halves[0], 2)))
            self.execute("INSERT INTO rollup VALUES (?, ?, ?, ?)", self.chain, size, span.start, sums)
            size *= 2

    def forget_after(self, step: int) -> None:
        self.execute("DELETE FROM rollup WHERE chain = ? AND start + size - 1 > ?", self.chain, step)


def _sums_of(step: int, certificate: bytes) -> Sums:
    """The commit was checked on its way in, and its contributions may be many, so this passes over them."""
    body = msgpack.unpackb(certificate)["body"]
    reader, fields = msgpack.Unpacker(max_buffer_size=len(body)), {}
    reader.feed(body)
    for _ in range(reader.read_map_header()):
        if (key := reader.unpack()) in ("patch", "metrics"):
            fields[key] = reader.unpack()
        else:
            reader.skip()
    patch = fields.get("patch")
    figures = fields.get("metrics", {}) | ({"patch_bytes": patch["size"]} if patch else {})
    values = ((name, float(value)) for name, value in figures.items() if isinstance(name, str))
    return _bounded({name: (1, value, step) for name, value in values if abs(value) < _LARGEST})


def _bounded(sums: Sums) -> Sums:
    """The order is the same for every span, so a name that the whole run keeps is kept in each part of it."""
    if len(sums) <= MAX_NAMES:
        return sums
    names = sorted(sums, key=lambda name: (name.startswith("logged/"), "/" in name, name))
    of_sources = [name for name in names if name.startswith("sources/")]
    others = [name for name in names if not name.startswith("sources/")]
    return {name: sums[name] for name in (*others[:MAX_NAMES], *of_sources[:MAX_SOURCE_NAMES])}
