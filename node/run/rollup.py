"""The metrics of a chain, summed over aligned spans of 4, 8, 16… steps, so that a chart reads few rows.

A span is written with the commit that completes it, and again if a late score comes for one of its steps. It
is dropped if any of its steps is abandoned.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from ..recipe import MAX_SOURCES
from ..records import MAX_SCORE_DELAY, CommitKind

MIN_SPAN = 4
"""The shortest span that is stored, in steps. Shorter ones are read from the commits."""
MAX_NAMES = 128
"""The most metrics that a span keeps, besides those of the sources."""
MAX_SOURCE_NAMES = 5 * MAX_SOURCES
"""A separate limit for sources' metrics, so that a large mix and many rewards do not crowd each other out."""
_MAX_MAGNITUDE = 1e100
"""Larger values are left out, so that no sum overflows."""
_SUMMED_FIELDS = ("patch", "metrics", "awaited_score", "late_score")

SCHEMA = """
CREATE TABLE IF NOT EXISTS rollup (
    chain BLOB, size INTEGER, start INTEGER, sums BLOB, PRIMARY KEY (chain, size, start)
);
"""

MetricSums = dict[str, tuple[int, float, int]]
"""By metric name: the number of values, their sum, and the sum of their step numbers."""


class Span(NamedTuple):
    """An aligned range of steps."""

    start: int
    size: int
    """A power of two, which divides `start`."""

    @property
    def halves(self) -> "tuple[Span, Span]":
        """The earlier half and the later half."""
        half = self.size // 2
        return Span(self.start, half), Span(self.start + half, half)


def covering_spans(start: int, stop: int) -> Iterator[Span]:
    """Yield the fewest spans that cover the steps from `start` up to `stop`, largest first.

    `start` must be a multiple of the first span's size.
    """
    while start < stop:
        size = 1 << ((stop - start).bit_length() - 1)  # The largest power of two that fits.
        yield Span(start, size)
        start += size


def merge_sums(parts: Iterable[MetricSums]) -> MetricSums:
    """Add up the sums of several spans."""
    merged: MetricSums = {}
    for part in parts:
        for name, (count, total, steps) in part.items():
            before = merged.get(name, (0, 0.0, 0))
            merged[name] = (before[0] + count, before[1] + total, before[2] + steps)
    return _limit_names(merged)


@dataclass(frozen=True)
class Rollup:
    """The table of one chain's metric sums, in the ledger's file."""

    chain: bytes
    execute: Callable[..., list[Any]]
    """A function that runs a statement on the ledger's file and returns its rows."""

    def read(self, first: Span, count: int = 1) -> list[MetricSums]:
        """Return the sums of `count` consecutive spans from `first` on, or of as many as the ledger has."""
        start, size = first
        stop = start + count * size
        if size >= MIN_SPAN:
            query = (
                "SELECT sums FROM rollup WHERE chain = ? AND size = ? AND start >= ? AND start < ? "
                "ORDER BY start"
            )
            rows = self.execute(query, self.chain, size, start, stop)
            return [msgpack.unpackb(data, use_list=False) for (data,) in rows]
        steps = [self._sums_of_step(step, fields) for step, fields in self._read_steps(start, stop)]
        if size == 1:
            return steps
        return [merge_sums(steps[offset : offset + size]) for offset in range(0, len(steps), size)]

    def read_span(self, span: Span) -> MetricSums:
        """Return the sums of one span, which are empty if the ledger does not have it."""
        return next(iter(self.read(span)), {})

    def add(self, step: int) -> None:
        """Store the spans that `step` completes. Call it once that step's commit is in the file."""
        size = MIN_SPAN
        while (step + 1) % size == 0:
            self._store(Span(step + 1 - size, size))
            size *= 2

    def update(self, step: int) -> None:
        """Sum the stored spans that include `step` again, since its late score has come or been abandoned."""
        size = MIN_SPAN
        while self.read(span := Span(step - step % size, size)):
            self._store(span)
            size *= 2

    def forget_after(self, step: int) -> None:
        """Delete the spans that include any step after `step`."""
        self.execute("DELETE FROM rollup WHERE chain = ? AND start + size - 1 > ?", self.chain, step)

    def _store(self, span: Span) -> None:
        sums = msgpack.packb(merge_sums(self.read(span.halves[0], 2)))
        self.execute(
            "INSERT OR REPLACE INTO rollup VALUES (?, ?, ?, ?)", self.chain, span.size, span.start, sums
        )

    def _read_steps(self, start: int, stop: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each step from `start` up to `stop`, with the `_SUMMED_FIELDS` of the commit that made it."""
        query = (
            "SELECT step, certificate FROM commits INDEXED BY commits_by_step "
            "WHERE chain = ? AND step >= ? AND step < ? AND kind IN (?, ?) ORDER BY step"
        )
        rows = self.execute(query, self.chain, start, stop, CommitKind.TRAIN.value, CommitKind.ROLLBACK.value)
        return ((step, _read_summed_fields(certificate)) for step, certificate in rows)

    def _sums_of_step(self, step: int, fields: dict[str, Any]) -> MetricSums:
        metrics = fields.get("metrics", {})
        if fields.get("awaited_score") == step:
            metrics |= self._late_metrics(step)
        if patch := fields.get("patch"):
            metrics["patch_bytes"] = patch["size"]
        values = ((name, float(value)) for name, value in metrics.items() if isinstance(name, str))
        return _limit_names({name: (1, value, step) for name, value in values if abs(value) < _MAX_MAGNITUDE})

    def _late_metrics(self, step: int) -> dict[str, float]:
        """Return the held-out metrics that a later commit brings for `step`, if one does."""
        for _, fields in self._read_steps(step + 1, step + 1 + MAX_SCORE_DELAY):
            late_score = fields.get("late_score")
            if late_score and late_score["step"] == step:
                return late_score["metrics"]
            if fields.get("awaited_score") != step:
                break
        return {}


def _read_summed_fields(certificate: bytes) -> dict[str, Any]:
    """Read one commit's `_SUMMED_FIELDS` without decoding the rest.

    The commit was validated when it was appended, and its contributions may be many.
    """
    body = msgpack.unpackb(certificate)["body"]
    fields = {}
    reader = msgpack.Unpacker(max_buffer_size=len(body))
    reader.feed(body)
    for _ in range(reader.read_map_header()):
        key = reader.unpack()
        if key in _SUMMED_FIELDS:
            fields[key] = reader.unpack()
        else:
            reader.skip()
    return fields


def _limit_names(sums: MetricSums) -> MetricSums:
    """Drop the metrics beyond the limits.

    Every span ranks names in the same order, so a name that the whole run keeps is kept in each part of it.
    """
    if len(sums) <= MAX_NAMES:
        return sums
    names = sorted(sums, key=lambda name: (name.startswith("logged/"), "/" in name, name))
    of_sources = [name for name in names if name.startswith("sources/")]
    others = [name for name in names if not name.startswith("sources/")]
    return {name: sums[name] for name in (*others[:MAX_NAMES], *of_sources[:MAX_SOURCE_NAMES])}
