"""A TextArena game, a class for TRL and an MCP server, each unedited, train a model and pass the audit."""

from pathlib import Path

import pytest
import tomlkit

import kit.programs
from kit.reference_trainer import ReferenceTrainer
from kit.tasks.calling_model import save_calling_model
from kit.tasks.episodes import call
from rollswarm.node.commands.audit import audit
from rollswarm.node.policy.compute import Compute
from rollswarm.node.report.activity import Activity

SERVER = Path(kit.programs.__file__).with_name("mcp_server.py")
CODE = '''
class Counter:
    def reset(self, **kwargs):
        self.count = 0
        return f" Reach {kwargs['target']}."

    def increment(self, n: int) -> int:
        """Add."""
        self.count += n
        return self.count

def count(environments, **kwargs):
    return [environment.count / 10 for environment in environments]

def sums(completions, **kwargs):
    results = ([turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions)
    return [sum(int(result) for result in own if result.isdigit()) / 10 for own in results]
'''


@pytest.mark.slow
async def test_each_adapter_gives_a_gradient_in_one_run_that_passes_its_audit(tmp_path):
    moves = [f"[{number}]" for number in range(1, 15)]
    calls = [made for n in range(1, 15) for made in (call("increment", n=n), call("add-up", a=n))]
    model = save_calling_model(tmp_path / "model", moves + calls)
    (tmp_path / "own.py").write_text(CODE)
    (tmp_path / "rows.jsonl").write_text('{"prompt": [{"role": "user", "content": "Add."}], "target": 5}')
    run = {
        "model": {"name": str(model)},
        "tasks": {
            "mix": [
                {"name": "game", "source": "textarena:GuessTheNumber-v0"},
                {"name": "trl", "source": "rows.jsonl", "environment": "own.py:Counter"},
                {"name": "mcp", "source": "rows.jsonl", "tools": [f"mcp:env ONLY_ADD=1 python '{SERVER}'"]},
            ]
        },
        "rewards": [{"use": "own.py:count", "sources": ["trl"]}, {"use": "own.py:sums", "sources": ["mcp"]}],
        "sampling": {"group_size": 6, "max_tokens": 12},
        "episodes": {"max_turns": 3, "processes": 1},
        "training": {"steps": 2, "groups_per_step": 3, "learning_rate": 1e-3},
        "eval": {"tasks": 0},
    }
    (tmp_path / "run.toml").write_text(tomlkit.dumps(run))
    machine = ReferenceTrainer(tmp_path / "run.toml", tmp_path / "home")
    hashes = machine.train(until=2)

    for source in ("game", "trl", "mcp"):
        groups = [group for step in (1, 2) for group in machine.batch(step).groups]
        own = tuple(group for group in groups if group.slot.source == source)
        episodes = [rollout.episode for group in own for rollout in group.rollouts]
        assert any(not group.is_flat for group in own), f"{source} gave no advantage"
        assert all(rollout.reward is not None for group in own for rollout in group.rollouts)
        assert source == "game" or any(episode.tool_calls > episode.tool_failures for episode in episodes)
    assert len(set(hashes)) == 3
    machine.context.suite.close()
    found = await audit(machine.folder, None, None, Compute("cpu", 1), Activity())
    assert (found.versions, found.rollouts, found.altered, found.unchecked) == ([0, 1, 2], [1, 2], [], {})
