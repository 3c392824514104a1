"""A finite list of tasks as a source: some are held out, and the rest are shuffled anew for each pass."""

import hashlib
from functools import lru_cache

import numpy as np

from ....swarm.wire import derive
from ...errors import NodeError
from ..task import Source, Task
from .held_out import HeldOutSplit, TaskTable
from .row_store import RowStore


class FiniteSource(Source):
    """A source whose stream passes again and again over the rows that repeat no held-out task."""

    def __init__(self, store: RowStore, split: HeldOutSplit, seed: int) -> None:
        self._training_rows = np.flatnonzero(~store.hashes.are_held_out(store.hashes.rows, split.hashes))
        if not len(self._training_rows):
            if split.is_separate:
                raise NodeError(
                    f"Every prompt of {store.name} is also in tasks.held_out, which leaves none to train on. "
                    "Name other tasks there, or remove it. A system message makes no difference to a prompt."
                )
            raise NodeError(
                f"Every question of {store.name} is held out, under one system message or another, "
                "which leaves none to train on. Lower eval.tasks."
            )
        self._store = store
        self._seed = seed
        self._table = TaskTable(store, store.columns, split)
        self.listed = self._table
        self.held_out = self._table.held_out
        self.held_out_from = split.rows
        self.digest = derive(store.digest, split.digest)
        self.size = len(self._training_rows)
        self.holds_out_own_rows = bool(split.tasks) and not split.is_separate
        """Whether the held-out tasks come from its own rows, so that editing the rows may change them."""

    def count_present(self, identities: set[int]) -> int:
        """Count how many of these task identities belong to one of the source's rows."""
        hashes = self._store.hashes
        return int(np.isin(np.fromiter(identities, np.uint64), hashes.identities(hashes.rows)).sum())

    def at(self, position: int, difficulty: int | None = None) -> Task:
        count = len(self._training_rows)
        pass_number, index = divmod(position, count)
        row = self._training_rows[_permutation(count, self._seed, pass_number)[index]]
        return self._table.fill_columns(self._store[int(row)])


@lru_cache(maxsize=4)
def _permutation(count: int, seed: int, pass_number: int) -> np.ndarray:
    """Shuffle `range(count)` by a hash's output, since numpy's generators may change between its versions."""
    keys = hashlib.shake_128(derive("order", seed, pass_number)).digest(8 * count)
    return np.frombuffer(keys, "<u8").argsort(kind="stable")
