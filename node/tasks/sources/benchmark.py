"""A source that is only evaluated on: all its tasks are held out, in the order in which they come."""

import itertools
from typing import Self

from ...errors import NodeError
from ..task import Source, Task
from .held_out import HeldOutSplit, TaskTable
from .row_store import RowStore

MAX_BENCHMARK_TASKS = 100_000
"""An evaluation keeps all its tasks and completions in memory."""


class Benchmark(Source):
    """The tasks that `rollswarm eval --tasks` scores."""

    def __init__(self, tasks: list[Task], rows: int | None, digest: bytes) -> None:
        self.held_out = tasks
        self.held_out_from = rows
        self.listed = tasks
        self.size = len(tasks)
        self.digest = digest

    @classmethod
    def of_rows(cls, store: RowStore, limit: int | None) -> Self:
        """Take every row, or the first `limit`. A row that repeats another is a task of its own."""
        rows = len(store.hashes.rows)
        count = min(rows, limit or rows)
        if count > MAX_BENCHMARK_TASKS:
            raise NodeError(
                f"{store.name} has {rows:,} rows, and an evaluation takes at most {MAX_BENCHMARK_TASKS:,}. "
                "Score the first ones with --limit, or split the file."
            )
        split = HeldOutSplit(list(itertools.islice(store, count)), store.hashes.rows)
        return cls(TaskTable((), store.columns, split).held_out, rows, store.digest)

    @classmethod
    def of_generated(cls, split: HeldOutSplit) -> Self:
        """Take the tasks that a generator made for evaluation."""
        return cls(TaskTable((), (), split).held_out, None, split.digest)

    def at(self, position: int, difficulty: int | None = None) -> Task:
        return self.held_out[position % len(self.held_out)]
