"""The held-out split: the tasks that are set aside for evaluation and never trained on."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...errors import NodeError
from ..task import DEFAULT_HELD_OUT, Task
from .row_store import RowStore

_HELD_OUT_ONE_IN = 10
"""Unless the run asks for more, holding out costs a list of rows about one row in this many, at most."""


@dataclass(frozen=True)
class Quota:
    """How many tasks to hold out."""

    count: int
    is_exact: bool
    """Whether the user set the count. If not, a small source holds out fewer."""

    @classmethod
    def of(cls, count: int | None) -> Self:
        """Build the quota for the setting `eval.tasks`, which is None if unset."""
        return cls(DEFAULT_HELD_OUT if count is None else count, is_exact=count is not None)

    def split(self, ways: int) -> list[Self]:
        """Divide the quota as evenly as possible, with the larger shares first."""
        return [replace(self, count=(self.count + ways - 1 - index) // ways) for index in range(ways)]


@dataclass(frozen=True)
class HeldOutSplit:
    """One source's evaluation tasks, and the hashes by which training leaves them out."""

    tasks: list[Task]
    hashes: np.ndarray
    """The hashes of the rows never to train on: those of `tasks`, or of all of `tasks.held_out`."""
    digest: bytes = b""
    """The digest of the source in `tasks.held_out`. Empty if the tasks come out of the training source."""
    listed: Iterable[Task] = ()
    """The tasks to check before launch, besides those of the training source."""
    rows: int | None = None
    """From how many rows `tasks` were chosen; None if they were generated."""

    @classmethod
    def from_training_rows(cls, store: RowStore, quota: Quota) -> Self:
        """Hold out some of the training rows, chosen by hash so that a prompt's repeats go with it."""
        distinct = store.distinct_rows()
        count = quota.count if quota.is_exact else min(quota.count, len(distinct) // _HELD_OUT_ONE_IN)
        if count >= len(distinct):
            raise NodeError(
                f"eval.tasks holds out {count} tasks, and {store.name} has only {len(distinct)} different "
                "prompts, which leaves none to train on. Lower eval.tasks."
            )
        identities = store.hashes.identities(store.hashes.rows)[distinct]
        chosen = _choose_rows(distinct, identities, count)
        return cls([store[index] for index in chosen], store.hashes.rows[chosen], rows=len(store.hashes.rows))

    @classmethod
    def from_separate_rows(cls, store: RowStore, quota: Quota) -> Self:
        """Evaluate on the quota's worth of the rows in `tasks.held_out`, and train on none of them."""
        chosen = store.distinct_rows()[: quota.count]
        hashes = store.hashes.rows
        return cls([store[index] for index in chosen], hashes, store.digest, listed=store, rows=len(hashes))

    @property
    def is_separate(self) -> bool:
        """Whether the tasks come from a source of their own, `tasks.held_out`."""
        return bool(self.digest)


def _choose_rows(rows: np.ndarray, identities: np.ndarray, count: int) -> np.ndarray:
    """Take the first `count` rows, from only as many questions as cost training about a tenth of its rows.

    A question that is held out takes with it the rows that ask it under other system messages.
    """
    questions = list(dict.fromkeys(identities[:count].tolist()))
    asks_one = np.isin(identities, np.array(questions, np.uint64))
    row_counts = Counter(identities[asks_one].tolist())
    rows_lost = list(itertools.accumulate(row_counts[question] for question in questions))
    budget = max(count, len(rows) // _HELD_OUT_ONE_IN)
    held_out = questions[: bisect.bisect_left(rows_lost, budget) + 1]
    return rows[np.isin(identities, np.array(held_out, np.uint64))][:count]


class TaskTable:
    """A source's training and held-out tasks as one table, with None for each column that a row lacks."""

    def __init__(self, tasks: Iterable[Task], columns: Iterable[str], split: HeldOutSplit) -> None:
        self._parts = (tasks, split.listed)
        separate_columns = split.listed.columns if isinstance(split.listed, RowStore) else ()
        held_out_columns = (task.columns for task in split.tasks)
        self._empty_row = dict.fromkeys(itertools.chain(columns, separate_columns, *held_out_columns))
        self.held_out = list(map(self.fill_columns, split.tasks))

    def __iter__(self) -> Iterator[Task]:
        return map(self.fill_columns, itertools.chain(*self._parts))

    def fill_columns(self, task: Task) -> Task:
        """Return the task with every column of the table."""
        is_full = len(task.columns) == len(self._empty_row)
        return task if is_full else replace(task, columns={**self._empty_row, **task.columns})
