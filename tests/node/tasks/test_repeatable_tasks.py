"""The seed decides a generated task, whichever library's global generator the owner's code draws from."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch

from kit.tasks.episodes import observations, staged
from kit.tasks.sources import opened
from rollswarm.node import NodeError

MAKER = """
import numpy as np

OFFSET = np.random.randint(10**9)

def make(seed):
    import torch

    return f"{OFFSET} {np.random.randint(10**9)} {int(torch.randint(10**9, ()))}"
"""


def test_a_function_of_a_seed_may_draw_from_numpy_and_torch_wherever_it_imports_them(tmp_path):
    (tmp_path / "maker.py").write_text(MAKER)
    with closing(opened(tmp_path, "maker.py:make", count=4)) as source:
        tasks = [*source.held_out, source.at(50)]
    offset = np.random.RandomState(0).randint(10**9)
    for task in tasks:
        seed = task.columns["seed"]
        from_torch = int(torch.randint(10**9, (), generator=torch.Generator().manual_seed(seed)))
        assert task.prompt == f"{offset} {np.random.RandomState(seed).randint(10**9)} {from_torch}"


GAME = """
import numpy as np

class Secret:
    def reset(self, seed):
        self.secret = np.random.randint(10**9)
        return "Guess."

    def step(self, reply):
        return f"{self.secret} {np.random.randint(10**9)}", 0.0, False
"""


def test_the_episodes_of_a_group_get_the_same_draws_from_numpy(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    with staged(tasks=f"{tmp_path}/game.py:Secret") as stage:
        first, second = map(observations, stage.start("a", "a").result())
        seed = stage.suite.source.at(0).columns["seed"]
    assert first == second and first[0].startswith(f"{np.random.RandomState(seed).randint(10**9)} ")


@pytest.mark.parametrize("column", ["prompt", "answer"])
def test_a_function_whose_seed_does_not_decide_the_task_is_refused(tmp_path, column):
    def make(seed):
        return {"prompt": f"Task {seed}", column: str(random.Random().random())}

    with pytest.raises(NodeError, match="two different tasks for the seed 0"):
        opened(tmp_path, "make", {"make": make}, count=4).close()
