"""The swarm equals one machine on episodes and on a curriculum, too."""

import signal

import pytest

from kit.nodes import hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.tasks.episodes import finish_with_a_victim_and_a_forger, write_game
from rollswarm.node.records import Batch
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow

GATE = """
import pathlib, time

def gate(completions, trainer_state):
    here = pathlib.Path(__file__).parent
    while trainer_state.global_step == 3 and (here / "shut").exists():
        (here / "reached").touch()
        time.sleep(0.02)
    return [len(text) % 2 for text in completions]
"""


def history(home):
    with Folder(home).current_run() as run:
        commits = [run.ledger.commit_of(step) for step in range(1, run.state.step + 1)]
        groups = [group for commit in commits for group in Batch.decode(run.shards.read(commit.batch)).groups]
    for step in metrics(home)[1:]:
        assert step["least_lead"] > 10 * step["logit_error"], "the seed must have no near-tie"
    return [commit.source for commit in commits], groups


def test_a_game_with_a_worker_killed_in_mid_episode_and_a_forger_gives_one_machines_policy(
    nodes, tmp_path, model_folder
):
    run_file, home = write_game(tmp_path, model_folder), tmp_path / "trainer"
    trainer = nodes.train(run_file, home)
    expected = ReferenceTrainer(run_file, tmp_path / "machine").train(until=3)
    assert len(set(expected)) == 4

    finish_with_a_victim_and_a_forger(nodes, trainer, home, tmp_path)

    assert hashes(home) == hashes(tmp_path / "honest") == expected
    died, forged, worked = (Folder(tmp_path / name).identity().id for name in ("victim", "forger", "honest"))
    chains = [group.workers for group in history(home)[1]]
    assert any(chain[0] == died and worked in chain for chain in chains)
    # The trainer does a job itself if its only worker fails it, after passing another.
    assert {worker for chain in chains for worker in chain[1:]} - {Folder(home).identity().id} == {worked}
    peers = {peer["id"]: peer for peer in nodes.status(home)["peers"]}
    assert peers[forged]["rejected"]["wrong_dice"] > 0
    assert sum(peer["accepted"] for peer in peers.values()) == sum(map(len, chains))
    assert "Nothing that was checked was altered" in nodes.run("audit", home)


def test_a_curriculum_goes_on_after_a_kill_as_on_one_machine(nodes, tmp_path, model_folder):
    mix = [
        {"name": "walk", "source": "game.py:Walk", "difficulty": [1, 9]},
        {"name": "say", "source": "tasks.jsonl"},
    ]
    tables = {
        "tasks": {"mix": mix},
        "rewards": [{"use": "gate.py:gate"}],
        "curriculum": {"sources": "advantage", "patience": 1, "raise_at": 0.2},
        "training": {"steps": 6, "refills": 1, "checkpoint_every": 2},
    }
    run_file, home = write_game(tmp_path, model_folder, **tables), tmp_path / "trainer"
    (tmp_path / "gate.py").write_text(GATE)
    machine = ReferenceTrainer(run_file, tmp_path / "machine")
    expected = machine.train(until=6)

    (tmp_path / "shut").touch()
    first = nodes.train(run_file, home)
    worker = nodes.join(first.invite(home), tmp_path / "worker")
    first.until((tmp_path / "reached").exists, "step 4")
    first.signal(signal.SIGKILL)
    (tmp_path / "shut").unlink()
    assert "Resumed after step 3" in nodes.train(run_file, home).ends()
    worker.ends()

    states, groups = history(home)
    assert hashes(home) == expected and states == history(tmp_path / "machine")[0]
    assert max(group.slot.difficulty or 0 for group in groups) > 1
    assert len({state.strands["walk"].aims[-1].favour for state in states}) > 2
