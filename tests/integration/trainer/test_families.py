"""Today's model families, with their real chat templates, each in a swarm of real processes."""

import pytest

from kit.families import FAMILIES, save_family_model
from kit.nodes import hashes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_in_a_swarm_as_on_one_machine_and_no_work_is_refused(nodes, tmp_path, family):
    run_file = write_run(
        tmp_path / "run",
        save_family_model(tmp_path / "model", family),
        sampling={"max_tokens": 24},  # Beyond Gemma's sliding window.
        training={"steps": 3, "groups_per_step": 3},
        **({"lora": {"rank": 2}} if family == "gemma3" else {}),
    )
    trainer = nodes.train(run_file, home := tmp_path / "trainer")
    worker = nodes.join(trainer.invite(home), tmp_path / "worker")
    expected = ReferenceTrainer(run_file, tmp_path / "alone").train(until=3)
    said_by_worker, said_by_trainer = worker.ends(), trainer.ends()

    assert hashes(home) == expected and len(set(expected)) == 4
    with Folder(home).current_run() as run:
        credit = [part for commit in run.ledger.commits() for part in commit.contributions]
    assert {part.peer for part in credit} == {Folder(tmp_path / "worker").identity().id}
    assert "Rejected" not in said_by_trainer
    is_slow = family == "qwen3_5"
    assert ("This architecture" in said_by_worker, "This architecture" in said_by_trainer) == (
        is_slow,
        is_slow,
    )
