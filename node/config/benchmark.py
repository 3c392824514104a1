"""The settings for scoring a whole benchmark: a run file's, with the benchmark as its only source."""

import os
from pathlib import Path
from typing import Any

from ..errors import NodeError
from .paths import locate
from .run_config import RunConfig
from .settings import (
    GIVEN_PREFIX,
    CommonTaskSettings,
    Settings,
    SourceSettings,
    TaskSettings,
    read_tables,
    with_agent_limits,
)

_GIVEN_BENCHMARK = f"{GIVEN_PREFIX}benchmark"


class BenchmarkConfig(RunConfig):
    """Settings whose only source is a benchmark, all of whose tasks are scored."""

    def __init__(self, config: RunConfig, settings: Settings, tasks: Any) -> None:
        """Take `config` with other `settings`. `tasks` is the benchmark, in case it was passed as data."""
        self.folder = config.folder
        self.saved_ns = config.saved_ns
        self.settings = settings
        is_given = settings.tasks.source == _GIVEN_BENCHMARK
        self.given = config.given | ({_GIVEN_BENCHMARK: tasks} if is_given else {})
        sources = config.settings.tasks.sources_by_name.values()
        self.ignores_options = not settings.tasks.options and any(source.options for source in sources)
        """Whether the run file has `tasks.options`, and they are for another source."""


def evaluation_config(run: RunConfig | str | os.PathLike[str], tasks: Any) -> RunConfig:
    """Return the settings of an evaluation: a `BenchmarkConfig`, unless it is of the held-out tasks.

    `tasks` is a source's name, a path from the working folder, data, or None for the held-out tasks. A run
    file needs no source then. If it has none, its `tasks.held_out` is the default benchmark.
    """
    if isinstance(run, RunConfig):
        config = run
    else:
        table = read_tables(locate(os.fspath(run))).get("tasks", {})
        if isinstance(table, dict) and not table.keys() & {"source", "mix"}:
            return _without_training_source(run, table, tasks)
        config = RunConfig(run)
    if tasks is None:
        return config
    name = _source_name(tasks)
    source, options = _find_source(config, name)
    return _with_only_source(config, source, name, options, tasks)


def _without_training_source(file: str | os.PathLike[str], table: dict[str, Any], tasks: Any) -> RunConfig:
    """Read a run file that is for evaluation alone, so that all its options are the benchmark's."""
    name = table.get("held_out", _GIVEN_BENCHMARK) if tasks is None else _source_name(tasks)
    config = RunConfig(file, tasks={"held_out": name, "source": name})
    if tasks is None and "held_out" not in table:  # Checked last, so that a misspelt setting is named.
        raise NodeError(f"{file} names no tasks. Name a benchmark with --tasks, or in tasks.held_out.")
    [source] = config.settings.tasks.sources_by_name.values()
    return _with_only_source(config, source, name, source.source_options | _held_out_options(source), tasks)


def _source_name(tasks: Any) -> str:
    """Name `tasks` as a run file would, with an absolute path for a file."""
    if not isinstance(tasks, str | os.PathLike):
        return _GIVEN_BENCHMARK
    if not (name := os.fspath(tasks)):
        raise NodeError("--tasks is empty. Name a file of tasks, or leave it out for the held-out tasks.")
    return _anchored(name, Path.cwd())


def _anchored(name: str, folder: Path) -> str:
    """Make a file's path or "FILE.py:NAME" absolute. Any other source, such as "hf:NAME", stays as it is."""
    path = locate(name, folder)
    is_path = ":" not in name or ".py:" in name or os.path.exists(path)  # noqa: PTH110 (it never raises)
    return os.path.abspath(path) if is_path else name  # noqa: PTH100 (a link keeps its name and suffix)


def _find_source(config: RunConfig, name: str) -> tuple[SourceSettings, dict[str, Any]]:
    """Return the source whose settings apply to the benchmark `name`, and the options to read it with."""
    settings = config.settings
    sources = list(settings.tasks.sources_by_name.values())
    for source in sources:
        is_held_out = source.held_out is not None and _anchored(source.held_out, config.folder) == name
        if _anchored(source.source, config.folder) == name:
            options = {key: value for key, value in source.source_options.items() if key != "split"}
            return source, options | (_held_out_options(source) if is_held_out else {})
        if is_held_out:  # As in training, it does not get the levels of another source.
            return source.model_copy(update={"difficulty": None}), _held_out_options(source)
    if not settings.tasks.mix:
        return sources[0].model_copy(update={"difficulty": None}), {}
    if any(reward.sources for reward in settings.rewards):
        raise NodeError(
            f"The run file's rewards differ by source, and {name} is none of its sources. "
            "Write a run file for this benchmark, with [model] and the [[rewards]] that score it."
        )
    common = {field: getattr(settings.tasks, field) for field in CommonTaskSettings.model_fields}
    return sources[0].model_copy(update=common), {}


def _held_out_options(source: SourceSettings) -> dict[str, Any]:
    options = source.options.get("held_out", {})
    if not isinstance(options, dict):
        raise NodeError("tasks.options.held_out must be a table of options. Fix it, or remove it.")
    return options


def _with_only_source(
    config: RunConfig, source: SourceSettings, name: str, options: dict[str, Any], tasks: Any
) -> RunConfig:
    """Return a copy of `config` that reads `name`, and prompts and rewards its tasks as those of `source`."""
    if source.environment and "environment" in source.options:
        options = options | {"environment": source.options["environment"]}
    common = {field: getattr(source, field) for field in CommonTaskSettings.model_fields}
    task_settings = TaskSettings(**common).model_copy(
        update={"source": name, "held_out": None, "options": options}
    )
    rewards = tuple(
        reward.model_copy(update={"sources": ()})
        for reward in config.settings.rewards
        if reward.applies_to(source.name)
    )
    settings = config.settings.model_copy(update={"tasks": task_settings, "rewards": rewards})
    return BenchmarkConfig(config, with_agent_limits(settings), tasks)
