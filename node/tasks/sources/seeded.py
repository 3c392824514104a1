"""Generates tasks with the owner's function or environment, which makes one task from each seed."""

import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

from ....swarm.wire import derive
from ...config.user_code import LoadedCode
from ...errors import NodeError
from ..code_ref import CodeRef
from ..column_mapping import ColumnMapping
from ..columns import BadRow
from ..episodes.specs import can_be_source
from ..episodes.trl_environments import is_trl_source
from .generated import BadSeed, TaskGenerator
from .generator_process import TaskGenerationError, TaskGeneratorProcess

HELD_OUT_SEEDS = 1 << 20
"""Held-out tasks have the seeds below this, and training tasks those from here to 2³¹."""
_TRAINING_SEEDS = (1 << 31) - HELD_OUT_SEEDS
MAX_FAILURES = 8
"""This many bad seeds at one position are an error. Fewer are skipped, or one would stop every trainer."""
_REPEATABILITY_CHECKS = 4
"""How many of the first tasks are generated twice, to check that their seeds decide them."""

log = logging.getLogger(__name__)


def takes_a_seed(code: LoadedCode, options: dict[str, Any]) -> bool:
    """Return whether the owner's code makes one task for each seed. If not, it gives all its rows at once."""
    if can_be_source(code.value):
        return True
    return _requires(code.value, "seed") and "seed" not in options


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Not written in Python.
        return {}


def _requires(function: Callable[..., Any], name: str) -> bool:
    """Return whether a function has a parameter of this name with no default."""
    parameter = _parameters(function).get(name)
    return parameter is not None and parameter.default is parameter.empty


@dataclass
class SeededGenerator(TaskGenerator):
    """A generator that calls the owner's function, or an environment's `reset`, in a child process."""

    name: str
    code: LoadedCode
    code_ref: CodeRef
    process: TaskGeneratorProcess
    mapping: ColumnMapping
    level: int | None = None
    failures: dict[tuple[int, int | None], str] = field(default_factory=dict)
    """Error messages by seed and level. A failed seed must keep failing, or the stream would change."""
    checked_seeds: set[tuple[int, int | None]] = field(default_factory=set)
    """The seeds and levels whose tasks were generated twice and compared."""

    def __post_init__(self) -> None:
        self.digest = self.code.digest
        self.is_environment = can_be_source(self.code.value)

    def for_training(self, seed: int, position: int) -> Iterator[dict[str, Any]]:
        failures = 0
        for attempt in itertools.count():
            random_number = int.from_bytes(derive("task", seed, position, attempt))
            try:
                yield self._make_row(HELD_OUT_SEEDS + random_number % _TRAINING_SEEDS)
            except BadSeed as error:
                failures += 1
                if failures == MAX_FAILURES:
                    raise
                log.warning("%s That seed is passed over.", error)

    def for_evaluation(self) -> Iterator[dict[str, Any]]:
        return map(self._make_row, itertools.count())

    def at_level(self, level: int) -> Self:
        if "difficulty" not in _parameters(self._task_function):
            taker = f"{self.name}.reset" if self.is_environment else self.name
            raise NodeError(f'{taker} takes no "difficulty". Add that argument, or remove the setting.')
        return replace(self, level=level)

    @property
    def _task_function(self) -> Callable[..., Any]:
        """The function that gets the seed and the difficulty."""
        value: Any = self.code.value
        return value.reset if self.is_environment else value

    def _lacks_difficulty(self) -> bool:
        """Return whether the code requires a difficulty that the run does not give it."""
        # An environment's options go to its constructor, and never to `reset`.
        is_an_option = not self.is_environment and "difficulty" in self.code_ref.options
        return self.level is None and not is_an_option and _requires(self._task_function, "difficulty")

    def _make_row(self, seed: int) -> dict[str, Any]:
        """Make the row for a seed. The first few are made twice, and must agree."""
        row = self._call_code(seed)
        if len(self.checked_seeds) < _REPEATABILITY_CHECKS:
            self.checked_seeds.add((seed, self.level))
            if self._comparable(row) != self._comparable(self._call_code(seed)):
                self._report_unrepeatable(seed)
        return row

    def _report_unrepeatable(self, seed: int) -> None:
        """Raise NodeError. TRL's environments only get a warning, since each episode has its own prompt."""
        problem = f"{self.name} gave two different tasks for the seed {seed}"
        if not is_trl_source(self.code.value):
            raise NodeError(
                f"{problem}, so each start would have different tasks. Give the seed to any generator that "
                "it creates, as in numpy.random.default_rng(seed), and keep no state between calls."
            )
        log.warning("%s. So a group's episodes get different tasks, and no task is held out.", problem)

    def _comparable(self, row: dict[str, Any]) -> object:
        """Return a row's prompt and any plain answer. Other values may not be equal to their copies."""
        try:
            parsed = self.mapping.read(row)
        except BadRow:  # It is reported when the row becomes a task.
            return None
        answer = parsed.columns.get("answer")
        return parsed.prompt, repr(answer) if isinstance(answer, str | Real) else None

    def _call_code(self, seed: int) -> dict[str, Any]:
        """Run the owner's code for a seed. The row gets the seed and any difficulty as columns."""
        arguments = {"seed": seed}
        if self.level is not None:
            arguments["difficulty"] = self.level
        if (seed, self.level) in self.failures:
            raise BadSeed(self.failures[seed, self.level])
        try:
            result = self.process.make(self.code_ref, arguments)
        except TaskGenerationError as error:
            remedy = ""
            if self._lacks_difficulty():
                remedy = " Give its levels as tasks.difficulty = [LOWEST, HIGHEST]."
            self.failures[seed, self.level] = f"{self.name} {error}, with the seed {seed}.{remedy}"
            raise BadSeed(self.failures[seed, self.level]) from None
        if not isinstance(result, str | list | dict):
            raise NodeError(
                f"{self.name} gave {repr(result)[:60]} for a seed. Return one task: its prompt, or a "
                'dictionary with "prompt" and any other columns.'
            )
        row = result if isinstance(result, dict) else {"prompt": result}
        return row | arguments
