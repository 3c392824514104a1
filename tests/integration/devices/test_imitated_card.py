"""Nodes on an imitated GPU, which refuses misplaced tensors and a second thread, and runs out of memory."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kit.nodes import hashes
from kit.programs.on_imitated_card import on_imitated_card
from kit.runs import write_run
from rollswarm.node.report.activity import Phase
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("card_cases.py")
TRAINING = {"steps": 4, "groups_per_step": 2, "checkpoint_every": 2, "snapshot_every": 2}


def report_of(path):
    report = json.loads(path.read_text())
    assert report["peak"] and not report["violations"] and not report["unreached"]
    return report


@pytest.mark.parametrize("sections", [{"loss": {"kl": 0.1}}, {"lora": {"rank": 2}}], ids=["whole", "lora"])
def test_two_trainers_and_a_worker_keep_to_their_cards_and_to_one_thread(
    nodes, tmp_path, model_folder, sections
):
    training = TRAINING | {"steps": 1000, "gradients": "int8"}
    run_file = write_run(tmp_path / "run", model_folder, training=training, **sections)
    reports = {name: tmp_path / f"{name}.json" for name in ("owner", "second", "worker")}
    on_card = {name: {"program": on_imitated_card(report=path)} for name, path in reports.items()}
    owner = nodes.train(run_file, home := tmp_path / "owner", **on_card["owner"])
    worker = nodes.join(invite := owner.invite(home), tmp_path / "worker", **on_card["worker"])
    owner.until(lambda: len(hashes(home)) > 2, "two steps")  # So that the optimizer is handed over.
    nodes.run("admit", home, nodes.id(tmp_path / "second"))
    second = nodes.join(
        invite, tmp_path / "second", "--role", "trainer", "--run", run_file, **on_card["second"]
    )

    def shared_steps():
        with Folder(home).current_run() as run:
            return sum(len(commit.members) == 2 for commit in run.ledger.commits())

    second.until(lambda: shared_steps() >= 3, "steps of both trainers")
    for node in (worker, second, owner):
        node.signal(signal.SIGTERM)
        node.process.wait()
    assert all(map(report_of, reports.values()))
    assert "Rejected" not in owner.output


@pytest.mark.parametrize(
    ("trainer_fails_at", "worker_fails_at"),
    [
        ([Phase.EVALUATING, Phase.COLLECTING], [Phase.GENERATING]),
        ([Phase.LEARNING, Phase.MAKING_PATCH, Phase.SAVING_SNAPSHOT], ["loading version 1"]),
    ],
    ids=["generating and verifying", "learning and patching"],
)
def test_a_swarm_whose_cards_run_out_of_memory_ends_on_the_same_hashes(
    nodes, tmp_path, model_folder, trainer_fails_at, worker_fails_at
):
    run_file = write_run(tmp_path / "run", model_folder, training=TRAINING)

    def run(name, trainer_fails_at=(), worker_fails_at=()):
        reports = tmp_path / f"{name}-trainer.json", tmp_path / f"{name}-worker.json"
        program = on_imitated_card(report=reports[0], fail_at=trainer_fails_at)
        trainer = nodes.train(run_file, home := tmp_path / name, program=program)
        program = on_imitated_card(report=reports[1], fail_at=worker_fails_at)
        nodes.join(trainer.invite(home), tmp_path / f"{name}-worker", program=program).ends()
        trainer.ends()
        return hashes(home), [report_of(path)["out_of_memory_errors"] for path in reports]

    expected, _ = run("roomy")
    assert run("short", trainer_fails_at, worker_fails_at) == (expected, [len(trainer_fails_at), 1])


@pytest.mark.timeout(900)
def test_the_cases_that_need_the_card_in_their_own_process():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", CASES],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
