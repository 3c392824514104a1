"""The tasks of "openenv:URL", which are seeds. Only an episode asks the server what a seed stands for."""

import itertools
from collections.abc import Iterator
from typing import Any

from ....swarm.wire import derive
from ...errors import NodeError
from .generated import TaskGenerator
from .seeded import HELD_OUT_SEEDS

_TRAINING_SEEDS = (1 << 31) - HELD_OUT_SEEDS


class OpenEnvSeeds(TaskGenerator):
    """A generator of seeds, split between training and evaluation as those of any environment are."""

    name = "openenv"
    digest = derive(name, 1)

    def for_training(self, seed: int, position: int) -> Iterator[dict[str, Any]]:
        for attempt in itertools.count():
            yield _row(
                HELD_OUT_SEEDS + int.from_bytes(derive("task", seed, position, attempt)) % _TRAINING_SEEDS
            )

    def for_evaluation(self) -> Iterator[dict[str, Any]]:
        return map(_row, itertools.count())

    def at_level(self, level: int) -> TaskGenerator:
        raise NodeError(
            '"openenv:URL" has no levels. Remove tasks.difficulty, and pass any in tasks.options.reset.'
        )


def _row(seed: int) -> dict[str, Any]:
    """Return a seed's row. Its prompt only names the task: the model reads the server's observations."""
    return {"prompt": f"OpenEnv episode with the seed {seed}.", "seed": seed}
