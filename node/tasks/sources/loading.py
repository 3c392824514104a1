"""Opens the sources that a run file's [tasks] names, and joins them into one `Mix`."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....swarm.wire import derive
from ...config.paths import locate
from ...config.settings import Settings, SourceSettings
from ...config.user_code import CodeLoader
from ...errors import NodeError
from ...recipe import SINGLE_SOURCE
from ...records import Slot
from ..column_mapping import ColumnMapping
from ..episodes import text_arena
from ..episodes.agents import openenv_server, verifiers_options
from ..episodes.specs import find_code, find_game
from ..formats.files import read_file
from ..formats.hub import read_hub
from ..formats.objects import read_generator, read_given
from ..task import Source, Task
from . import arithmetic
from .benchmark import Benchmark
from .finite import FiniteSource
from .generated import GeneratedSource, TaskGenerator, generate_held_out
from .generator_process import TaskGeneratorProcess
from .gym import Gym
from .held_out import HeldOutSplit, Quota
from .openenv import OpenEnvSeeds
from .row_store import RowStore
from .seeded import SeededGenerator, takes_a_seed
from .verifiers import read_taskset

_SOURCES_WITH_AGENTS = (openenv_server.PREFIX, verifiers_options.PREFIX)


class Mix(Source):
    """All of a run's sources as one. Most runs have only one, which is wrapped in a `Mix` all the same."""

    def __init__(self, parts: dict[str, Source], close: Callable[[], None]) -> None:
        self.parts = parts
        """The sources, by name."""
        self.close = close
        """Ends the process, if any, in which the owner's code makes tasks."""
        digests = [part.digest for part in parts.values()]
        self.digest = derive(*parts, *digests) if len(parts) > 1 else digests[0]
        sizes = [part.size for part in parts.values()]
        self.size = None if None in sizes else sum(filter(None, sizes))
        self.held_out = [_with_source(name, task) for name, part in parts.items() for task in part.held_out]
        row_counts = [part.held_out_from for part in parts.values()]
        self.held_out_from = None if None in row_counts else sum(filter(None, row_counts))
        self.listed = self

    def __iter__(self) -> Iterator[Task]:
        return (_with_source(name, task) for name, part in self.parts.items() for task in part.listed)

    def at(self, position: int, difficulty: int | None = None) -> Task:
        """Return a task from each source in turn. For the tasks of a training step, use `for_slot`."""
        position_in_source, source_index = divmod(position, len(self.parts))
        name = next(itertools.islice(self.parts, source_index, None))
        return _with_source(name, self.parts[name].at(position_in_source, difficulty))

    def for_slot(self, slot: Slot) -> Task:
        """Return the task that a slot names by its source, position and difficulty."""
        return _with_source(slot.source, self.parts[slot.source].at(slot.task, slot.difficulty))


def _with_source(source: str, task: Task) -> Task:
    return (
        task if source == SINGLE_SOURCE else replace(task, source=source, origin=f"{source}: {task.origin}")
    )


def open_source(settings: Settings, loader: CodeLoader) -> Mix:
    """Open a run's sources, and check every row. A prompt that any source holds out is trained on by none."""
    with ExitStack() as stack:
        process = stack.enter_context(closing(TaskGeneratorProcess(settings.episodes.timeout)))
        mix = Mix(_open_sources(settings, loader, process), process.close)
        stack.pop_all()
    return mix


def open_benchmark(settings: Settings, loader: CodeLoader, limit: int | None) -> Mix:
    """Open the only source of `settings` for evaluation alone: every row, or the first `limit` tasks."""
    [part] = settings.tasks.sources_by_name.values()
    mapping = ColumnMapping(part)
    with ExitStack() as stack:
        process = stack.enter_context(closing(TaskGeneratorProcess(settings.episodes.timeout)))
        data = _open_data(part.source, part.source_options, mapping, loader, process, "--tasks")
        if isinstance(data, RowStore):
            benchmark = Benchmark.of_rows(data, limit)
        else:
            quota = Quota.of(limit or settings.eval.tasks or None)
            split = generate_held_out(data, mapping, quota, part.difficulty, is_separate=True)
            benchmark = Benchmark.of_generated(split)
        stack.pop_all()
    return Mix({part.name: benchmark}, process.close)


def _open_sources(settings: Settings, loader: CodeLoader, process: TaskGeneratorProcess) -> dict[str, Source]:
    parts = settings.tasks.sources_by_name
    seed = settings.training.seed
    quotas = Quota.of(settings.eval.tasks).split(len(parts))
    opened = {
        name: _open_with_split(part, quota, loader, process)
        for (name, part), quota in zip(parts.items(), quotas, strict=True)
    }
    held_out_hashes = np.unique(np.concatenate([split.hashes for _, split in opened.values()]))
    sources: dict[str, Source] = {}
    for name, (training, own_split) in opened.items():
        split = replace(own_split, hashes=held_out_hashes)
        if isinstance(training, RowStore):
            sources[name] = FiniteSource(training, split, seed)
        else:
            part = parts[name]
            sources[name] = GeneratedSource(training, ColumnMapping(part), split, seed, part.difficulty)
    return sources


def _open_with_split(
    part: SourceSettings, quota: Quota, loader: CodeLoader, process: TaskGeneratorProcess
) -> tuple[RowStore | TaskGenerator, HeldOutSplit]:
    """Open one source's training data, and choose its held-out tasks."""
    mapping = ColumnMapping(part)
    options = part.source_options
    held_out_options = part.options.get("held_out", {})
    if not isinstance(held_out_options, dict) or (held_out_options and not part.held_out):
        raise NodeError(
            "tasks.options.held_out must be a table of options for the source that tasks.held_out names. "
            "Fix it, or remove it."
        )
    if part.held_out != part.source and (part.held_out or "").startswith(_SOURCES_WITH_AGENTS):
        raise NodeError(f"tasks.held_out can be {part.held_out} only if tasks.source is too.")
    training = _open_data(part.source, options, mapping, loader, process, "tasks.source")
    if isinstance(training, RowStore) and part.difficulty:
        raise NodeError(
            f"{training.name} is a fixed list of tasks, and difficulty is for a source that makes them: "
            f'"gym:NAME", "{arithmetic.NAME}", or code that takes a seed and a difficulty.'
        )
    if not part.held_out:
        if isinstance(training, RowStore):
            return training, HeldOutSplit.from_training_rows(training, quota)
        return training, generate_held_out(training, mapping, quota, part.difficulty, is_separate=False)

    levels = None
    if part.held_out == part.source:  # It inherits the levels, and every option but the split.
        levels = part.difficulty
        held_out_options = {key: value for key, value in options.items() if key != "split"} | held_out_options
    held_out = _open_data(part.held_out, held_out_options, mapping, loader, process, "tasks.held_out")
    if isinstance(held_out, RowStore):
        return training, HeldOutSplit.from_separate_rows(held_out, quota)
    return training, generate_held_out(held_out, mapping, quota, levels, is_separate=True)


def _open_data(
    name: str,
    options: dict[str, Any],
    mapping: ColumnMapping,
    loader: CodeLoader,
    process: TaskGeneratorProcess,
    setting: str,
) -> RowStore | TaskGenerator:
    """Open the rows or the generator that `name` stands for. `setting` is where the user named it."""
    splits = ("train",) if setting == "tasks.source" else ("test", "validation")
    is_given = name in loader.given
    is_code = callable(loader.given[name]) if is_given else name.rpartition(":")[0].endswith(".py")
    if is_code:
        code = loader.load(name)
        if takes_a_seed(code, options):
            code_ref, _ = find_code(name, options, loader)
            return SeededGenerator(Path(name).name, code, code_ref, process, mapping)
    if is_given:
        return RowStore(name, read_given(name, loader, options, splits), mapping)
    if name.startswith("hf:"):
        return RowStore(name, read_hub(name, loader.folder, options, splits), mapping)
    if name.startswith("gym:"):
        return Gym(name, options)
    if name.startswith(text_arena.PREFIX):
        code_ref, code = find_game(name, options, loader)
        return SeededGenerator(name, code, code_ref, process, mapping)
    if name.startswith(openenv_server.PREFIX):
        return OpenEnvSeeds()
    if name.startswith(verifiers_options.PREFIX):
        return RowStore(name, read_taskset(name, loader.folder, options), mapping)
    if name == arithmetic.NAME:
        if options:
            raise NodeError(f"{name} has no options. Remove tasks.options.")
        return arithmetic.Arithmetic()
    if is_code:
        return RowStore(Path(name).name, read_generator(loader.load(name), options, splits), mapping)
    path = locate(name, loader.folder)
    if (":" in name and not path.exists()) or path.suffix == ".py":
        raise NodeError(
            f'{setting}: "{name}" is not a file of tasks, nor "hf:NAME", "gym:NAME", '
            f'"textarena:ID", "openenv:URL", "verifiers:ID", "FILE.py:FUNCTION" or "{arithmetic.NAME}".'
        )
    return RowStore(path.name, read_file(path, options, mapping), mapping)
