"""A source whose tasks are generated on demand, and the choice of its held-out tasks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from ....swarm.wire import derive
from ...errors import NodeError
from ..column_mapping import ColumnMapping
from ..columns import BadRow
from ..repeats import RowHashes, SourceHashes, may_have_system_message
from ..task import Source, Task
from . import games
from .held_out import HeldOutSplit, Quota, TaskTable

_CHECKED_TASKS = 16
"""How many training tasks are checked before launch."""
_MAX_HELD_OUT_LEVELS = 16
_HASHED_TASKS = 64
"""How many tasks are sampled to see whether a generator varies its questions or its system messages."""
_MAX_TRAINING_CANDIDATES = 256
"""How many candidates are tried for one position of the stream, to find a task that is not held out."""
_CANDIDATES_PER_HELD_OUT_TASK = 16
_HELD_OUT_ONE_IN = 4
"""Of a generator that has few problems, one in this many is held out."""

Levels = tuple[int, int] | None
"""The lowest and the highest difficulty, or None for a source without levels."""


class BadSeed(NodeError):
    """No task could be generated from one seed. Another seed may work."""


class TaskGenerator(Protocol):
    """A deterministic maker of rows, which `GeneratedSource` turns into tasks."""

    name: str
    digest: bytes
    is_environment: bool = False
    """Whether its tasks are games, of which two with the same prompt may still differ."""

    def for_training(self, seed: int, position: int) -> Iterator[dict[str, Any]]:
        """Yield endless candidates for one position of the stream, which depend only on the arguments."""
        ...

    def for_evaluation(self) -> Iterator[dict[str, Any]]:
        """Yield endless candidates for the held-out split, which are the same for every seed."""
        ...

    def at_level(self, level: int) -> "TaskGenerator":
        """Return the generator for one level of difficulty. Raises NodeError if it has no such level."""
        ...


class GeneratedSource(Source):
    """An endless source. Each position has the generator's first candidate that is not held out."""

    def __init__(
        self,
        generator: TaskGenerator,
        mapping: ColumnMapping,
        split: HeldOutSplit,
        seed: int,
        levels: Levels = None,
    ) -> None:
        self._generator = generator
        self._mapping = mapping
        self._seed = seed
        self._lowest_level = levels[0] if levels else None
        self._held_out_hashes = split.hashes
        self._at_level = lru_cache(maxsize=64)(generator.at_level)
        self._sample_hashes = _hash_first_tasks(self._generator_for(self._lowest_level), mapping, seed)
        # A slot's task is asked for more than once, and some gyms take a second to make one.
        self._make = lru_cache(maxsize=1024)(self._first_training_task)
        sample_levels = itertools.cycle(_evenly_spaced(levels, _CHECKED_TASKS))
        sample = [self._make(position, next(sample_levels)) for position in range(_CHECKED_TASKS)]
        self._table = TaskTable(sample, sample[0].columns, split)
        self.listed = self._table
        self.held_out = self._table.held_out
        self.held_out_from = split.rows
        self.digest = derive(generator.digest, split.digest)
        self.size = None

    def at(self, position: int, difficulty: int | None = None) -> Task:
        level = self._lowest_level if difficulty is None else difficulty
        return self._table.fill_columns(self._make(position, level))

    def _generator_for(self, level: int | None) -> TaskGenerator:
        return self._generator if level is None else self._at_level(level)

    def _first_training_task(self, position: int, level: int | None) -> Task:
        """Return the first candidate for a position that is not held out."""
        generator = self._generator_for(level)
        title = _title(generator, level)
        for row in itertools.islice(generator.for_training(self._seed, position), _MAX_TRAINING_CANDIDATES):
            task, hashes = _build_task(f"{title}, task {position + 1}", row, self._mapping)
            if not self._sample_hashes.are_held_out(np.array([hashes], np.uint64), self._held_out_hashes)[0]:
                return replace(task, identity=self._sample_hashes.identity(hashes))
        raise NodeError(
            f"{title} makes hardly any task that is not held out. Lower eval.tasks, or widen tasks.options."
        )


def generate_held_out(
    generator: TaskGenerator, mapping: ColumnMapping, quota: Quota, levels: Levels, *, is_separate: bool
) -> HeldOutSplit:
    """Hold out a generator's first distinct evaluation tasks, divided evenly among its levels.

    `is_separate` says that the generator is `tasks.held_out`, and that training has another.
    """
    chosen_levels = _evenly_spaced(levels, min(quota.count, _MAX_HELD_OUT_LEVELS))
    shares = quota.split(len(chosen_levels))
    counts = {level: share.count for level, share in zip(chosen_levels, shares, strict=True)}
    if generator.is_environment:
        split = _hold_out_games(generator, mapping, counts)
    else:
        leave_most = not is_separate and (levels is not None or not quota.is_exact)
        split = _hold_out_tasks(generator, mapping, counts, leave_most)
    return replace(split, digest=generator.digest) if is_separate else split


def _hold_out_tasks(
    generator: TaskGenerator, mapping: ColumnMapping, counts: dict[int | None, int], leave_most: bool
) -> HeldOutSplit:
    """Hold out `counts[level]` distinct tasks of each level."""
    tasks: dict[RowHashes, Task] = {}
    for level, count in counts.items():
        tasks |= _first_distinct_tasks(generator, level, mapping, count, leave_most)
    all_hashes = SourceHashes(list(tasks))
    chosen = [replace(task, identity=all_hashes.identity(hashes)) for hashes, task in tasks.items()]
    return HeldOutSplit(chosen, all_hashes.rows, listed=chosen)


def _hold_out_games(
    generator: TaskGenerator, mapping: ColumnMapping, counts: dict[int | None, int]
) -> HeldOutSplit:
    """Hold out `counts[level]` games of each level. Training avoids the openings that have an identity."""
    chosen: list[Task] = []
    for level, count in counts.items():
        if count:
            chosen += games.hold_out(_candidate_games(generator, level, mapping, count), count)
    openings = [RowHashes(task.identity, task.identity, task.identity) for task in chosen if task.identity]
    return HeldOutSplit(chosen, SourceHashes(openings).rows, listed=chosen)


def _candidate_games(
    generator: TaskGenerator, level: int | None, mapping: ColumnMapping, count: int
) -> Iterator[tuple[Task, RowHashes]]:
    """Yield the candidates for `count` held-out games. Past the first `count` seeds, a bad one is skipped."""
    rows = (generator if level is None else generator.at_level(level)).for_evaluation()
    for number in range(1, _CANDIDATES_PER_HELD_OUT_TASK * max(count, games.SAMPLE_SIZE) + 1):
        try:
            yield _build_task(f"{_title(generator, level)}, held-out task {number}", next(rows), mapping)
        except BadSeed:
            if number <= count:
                raise


def _first_distinct_tasks(
    generator: TaskGenerator, level: int | None, mapping: ColumnMapping, count: int, leave_most: bool
) -> dict[RowHashes, Task]:
    """Return the first `count` distinct evaluation tasks of one level, or fewer if it has few.

    With `leave_most`, most problems of a small generator are left for training. If it has levels or repeats
    itself, four times `count` distinct tasks are sought, and a quarter of those that are found is held out.
    """
    if level is not None:
        generator = generator.at_level(level)
    rows = generator.for_evaluation()
    target = count * _HELD_OUT_ONE_IN if leave_most and level is not None else count
    tasks: dict[RowHashes, Task] = {}
    drawn = 0
    while len(tasks) < target and drawn < _CANDIDATES_PER_HELD_OUT_TASK * count:
        drawn += 1
        task, hashes = _build_task(f"{_title(generator, level)}, held-out task {drawn}", next(rows), mapping)
        tasks.setdefault(hashes, task)
        has_repeated = len(tasks) < drawn
        if has_repeated and leave_most:
            target = count * _HELD_OUT_ONE_IN
    kept = len(tasks) // _HELD_OUT_ONE_IN if target > count else count
    return dict(itertools.islice(tasks.items(), kept))


def _evenly_spaced(levels: Levels, max_count: int) -> Sequence[int | None]:
    """Choose up to `max_count` levels at even distances, with both ends, and always at least the lowest."""
    if levels is None:
        return [None]
    lowest, highest = levels
    gaps = min(highest - lowest, max_count - 1)
    if gaps <= 0:
        return [lowest]
    return [lowest + (highest - lowest) * index // gaps for index in range(gaps + 1)]


def _title(generator: TaskGenerator, level: int | None) -> str:
    return generator.name if level is None else f"{generator.name}, level {level}"


def _hash_first_tasks(generator: TaskGenerator, mapping: ColumnMapping, seed: int) -> SourceHashes:
    """Hash the first training tasks, stopping at one that has no system message of its own."""
    sample = []
    for position in range(_HASHED_TASKS):
        row = next(generator.for_training(seed, position))
        task, hashes = _build_task(f"{generator.name}, task {position + 1}", row, mapping)
        if not (may_have_system_message(task.prompt) or task.template_inputs):
            break
        sample.append(hashes)
    return SourceHashes(sample)


def _build_task(origin: str, row: dict[str, Any], mapping: ColumnMapping) -> tuple[Task, RowHashes]:
    try:
        parsed = mapping.read(row)
    except BadRow as error:
        raise NodeError(f"{origin}: {error}") from None
    task = Task(origin, parsed.prompt, parsed.columns, template_inputs=parsed.template_inputs)
    return task, parsed.hashes
