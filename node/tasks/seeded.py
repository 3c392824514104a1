"""Tasks that the owner's code makes one at a time, from a seed: a function's, or an environment's."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from ...swarm.wire import derive
from ..errors import NodeError, describe
from ..run.code import Code, line_of
from .dice import seeded
from .endless import Maker
from .episodes.environment import call_by_name, close, is_environment
from .task import Task

HELD_OUT_SEEDS = 1 << 20
"""Held-out tasks have the seeds below this, and training tasks those from here to 2³¹."""


def takes_a_seed(code: Code, options: dict[str, Any]) -> bool:
    """Otherwise it gives all of its rows at once."""
    if is_environment(code.value):
        return True
    try:
        seed = inspect.signature(code.value).parameters.get("seed")
    except (TypeError, ValueError):  # Not written in Python.
        return False
    return seed is not None and seed.default is seed.empty and "seed" not in options


@dataclass
class Seeded(Maker):
    name: str
    code: Code
    options: dict[str, Any]
    level: int | None = None

    def __post_init__(self) -> None:
        self.digest = self.code.digest
        self._is_environment = is_environment(self.code.value)

    def for_training(self, seed: int, place: int) -> Iterator[dict[str, Any]]:
        dice = (int.from_bytes(derive("task", seed, place, attempt)) for attempt in itertools.count())
        return (self._row(HELD_OUT_SEEDS + each % ((1 << 31) - HELD_OUT_SEEDS)) for each in dice)

    def for_evaluation(self) -> Iterator[dict[str, Any]]:
        return map(self._row, itertools.count())

    def at_level(self, level: int) -> Self:
        making: Any = self.code.value
        if "difficulty" not in inspect.signature(making.reset if self._is_environment else making).parameters:
            taker = f"{self.name}.reset" if self._is_environment else self.name
            raise NodeError(f'{taker} takes no "difficulty". Add that argument, or remove the setting.')
        return replace(self, level=level)

    def identity(self, task: Task) -> int:
        """All of a game's episodes may open with the same words."""
        if not self._is_environment:
            return super().identity(task)
        return int.from_bytes(derive(self.name, task.columns["seed"], self.level or 0)[:8])

    def _row(self, seed: int) -> dict[str, Any]:
        given = {"seed": seed} | ({} if self.level is None else {"difficulty": self.level})
        try:
            with seeded(seed):
                if self._is_environment:
                    made = call_by_name((environment := self.code.value(**self.options)).reset, given)
                    close(environment)
                else:
                    made = self.code.value(**self.options, **given)
        except (Exception, SystemExit) as error:
            unset = "'difficulty'" in str(error) and self.level is None
            remedy = " Give its levels as tasks.difficulty = [LOWEST, HIGHEST]." if unset else ""
            where = f"{line_of(error, self.code.name)}, with the seed {seed}"
            raise NodeError(f"{self.name} raised {describe(error)}{where}.{remedy}") from None
        if not isinstance(made, str | list | dict):
            raise NodeError(
                f"{self.name} gave {repr(made)[:60]} for a seed. Return one task: its prompt, or a "
                'dictionary with "prompt" and any other columns.'
            )
        return (made if isinstance(made, dict) else {"prompt": made}) | given
