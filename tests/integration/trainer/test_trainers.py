"""Several trainers learn as one."""

import json
import signal
from statistics import fmean, stdev

import pytest
import torch

from kit.nodes import hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import FLOAT32, REWARDS, write_run
from kit.trainer_cluster import TrainerCluster
from rollswarm.node.optim.checkpoint import Checkpoints
from rollswarm.node.records import Batch
from rollswarm.node.run.extra_columns import read_extra_columns
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow

LOGGING_REWARD = """
def logging(completion_ids, log_extra, log_metric, **kwargs):
    log_extra("gold", [f"SECRET {ids[0]}" for ids in completion_ids])
    log_metric("first_id", completion_ids[0][0])
    return low(completion_ids)
"""


def checkpoint(home, step):
    with Folder(home).current_run() as run:
        return Checkpoints(run.path / "checkpoints").load(step, torch.device("cpu"))


def test_three_trainers_give_one_trainers_gradient_and_each_others_hashes(nodes, tmp_path, model_folder):
    training = {"steps": 3, "checkpoint_every": 1, "groups_per_step": 7, "learning_rate": 1e-3}
    team = TrainerCluster(nodes, model_folder, **training, **FLOAT32)
    rewards = {"reward": "rewards.py:logging", "rewards": REWARDS + LOGGING_REWARD}
    write_run(tmp_path / "run", model_folder, training=team.training, loss={"kl": 0.1}, **rewards)
    team.threads = [1, 2, 1]
    worker = team.start_all().add_worker()
    for node in (*team.trainers.values(), worker):
        node.ends()
    steps = team.assert_one_history()
    with Folder(team.homes[0]).current_run() as run:
        groups = Batch.decode(run.shards.read(steps[0].batch)).groups
    assert {group.turns[0].lease.signer for group in groups} == set(steps[0].members) == set(team.ids)
    assert (
        hashes(team.homes[0]) == hashes(team.homes[1]) == hashes(team.homes[2]) == hashes(tmp_path / "worker")
    )

    alone = ReferenceTrainer(team.run_file, tmp_path / "alone")
    alone.train(until=2)
    alone.updater.save_checkpoint()
    expected = checkpoint(tmp_path / "alone", 2)
    for home in team.homes:
        for name, found in checkpoint(home, 2).items():
            if name.startswith("mean/"):  # Adam's mean of two clipped gradients, both at version 0.
                assert (
                    expected[name].norm() > 0
                    and (found - expected[name]).norm() < 1e-5 * expected[name].norm()
                )
    statuses = [nodes.status(home) for home in team.homes]
    assert statuses[0] == statuses[1] == statuses[2]
    found = json.loads(nodes.run("audit", team.homes[2], "--json", "--threads", 1))
    assert (found["rollouts"], found["altered"]) == ([1, 2, 3], [])
    assert_metrics_are_of_the_whole_batch(team, step=3)
    assert_extra_columns_stay_with_their_trainer(team, tmp_path / "worker", step=3)


def assert_metrics_are_of_the_whole_batch(team, step):
    """Compare a step's metrics with those of one machine that is given all of its groups."""
    one = ReferenceTrainer(team.run_file, team.homes[0])
    batch = one.batch(step)
    rollouts = [rollout for group in batch.groups for rollout in group.rollouts]
    expected = one.updater.compute_gradient(step, batch, lambda *_: None).metrics.means | {
        "reward_std": stdev(rollout.reward for rollout in rollouts),
        "completion_length": fmean(len(rollout.sampled_ids) for rollout in rollouts),
        "learning_rate": 1e-3,
        "logged/first_id": fmean(group.rollouts[0].sampled_ids[0] for group in batch.groups),
    }
    line = metrics(team.homes[0])[step]
    print(f"three trainers: {line}\none machine: {expected}")
    assert len(line["trainers"]) == 3 and line["kl"] > 1e-4
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)


def assert_extra_columns_stay_with_their_trainer(team, worker_home, step):
    for home, trainer in zip(team.homes, team.ids, strict=True):
        with Folder(home).current_run() as run:
            groups = Batch.decode(run.shards.read(run.ledger.commit_of(step).batch)).groups
            assert read_extra_columns(run, step, groups) == [
                {"gold": [f"SECRET {rollout.sampled_ids[0]}" for rollout in group.rollouts]}
                if group.turns[0].lease.signer == trainer
                else {}
                for group in groups
            ]
    files = (path for home in (*team.homes, worker_home) for path in home.rglob("*") if path.is_file())
    assert {path.parent.name for path in files if b"SECRET" in path.read_bytes()} == {"extra_columns"}


def test_trainers_join_a_moving_run_outlive_its_founder_and_lose_nothing_when_all_die(nodes, model_folder):
    team = TrainerCluster(nodes, model_folder, gradients="int8")
    team.invite = team.start(0).invite(team.homes[0])
    team.add_worker()
    joiners = [team.start(number) for number in (1, 2)]
    for number, joiner in enumerate(joiners, 1):
        joiner.says(f"rollswarm admit DIR {team.ids[number]}")
        team.order("admit", team.ids[number])
    for joiner in joiners:
        joiner.says("Got the optimizer")
        joiner.says("This trainer now votes")
    team.trains(0, 1, 2, steps=4)
    team.trainers[0].signal(signal.SIGKILL)
    team.trains(1, 2)

    team.inject_fault(2, "learning", "nan")
    team.trainers[1].says("is not finite, and was left out")
    team.trains(1, 2)
    [partial] = [line for line in metrics(team.homes[1]) if 0 < line.get("groups_left_out", 0) < 6]
    assert "loss" in partial

    team.trainers[2].signal(signal.SIGKILL)
    team.trainers[1].says("No quorum: 2 of the 3 voting trainers cannot be reached")
    team.stop()
    committed = max(map(hashes, team.homes), key=len)
    for number in range(3):
        team.start(number)
    team.trains(0, 1, 2)
    team.stop()
    team.assert_one_history()
    assert hashes(team.homes[0])[: len(committed)] == committed


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (("rewards.py", "/ 300", "/ 301"), "This trainer's rewards (their code, order or weights) differ"),
        (
            ("tasks.jsonl", "Say", "Tell"),
            "This trainer's tasks (their rows, their code, or the [tasks] settings) differ",
        ),
    ],
    ids=["rewards", "tasks"],
)
def test_a_joiner_with_other_files_is_told_which_before_it_downloads_the_model(
    nodes, tmp_path, model_folder, edit, named
):
    team = TrainerCluster(nodes, model_folder, size=2)
    team.invite = team.start(0).invite(team.homes[0])
    team.run_file = write_run(tmp_path / "own", "no/model-is-needed")
    (path := tmp_path / "own" / edit[0]).write_text(path.read_text().replace(*edit[1:]))
    output = team.start(1).ends(78)
    assert named in output and output.count("This trainer's") == 1
    assert not list(team.homes[1].glob("runs/*/shards/*"))


def test_the_owner_recovers_from_a_lost_quorum_and_amends_and_revokes(nodes, tmp_path, model_folder):
    team = TrainerCluster(nodes, model_folder, size=2).start_all()
    worker = team.add_worker()
    team.trains(0, 1)
    team.inject_fault(1, "committing", "full")
    assert "No space left on device" in team.trainers[1].ends(75)
    team.trains(0, steps=4)
    team.trainers[0].destroy()

    # Trainer 0 got further, but the owner takes it for lost.
    lost, said = (
        hashes(team.homes[0]),
        nodes.run("recover", team.homes[1], "--key", team.homes[0] / "owner.key"),
    )
    parent = team.step(1)
    assert f"from step {parent}." in said
    team.start(1)
    worker.says(f"The owner has recovered the run from step {parent}")
    team.trainers[1].until(lambda: team.step(1) > parent + 1, "steps in the new epoch")
    returned = team.start(0)
    returned.says("That abandons")
    returned.says("This trainer now votes")
    assert nodes.status(team.homes[0])["abandoned_steps"][0] == parent + 1
    team.trains(0, 1)

    returned.destroy()
    write_run(tmp_path / "run", model_folder, training=team.training | {"learning_rate": 0.002})
    team.start(0).says("Amending training.learning_rate")
    team.heals(0)
    team.order("revoke", team.ids[1])
    assert "revoked this trainer's admission" in team.trainers[1].ends(77)
    team.trains(0)
    team.stop()
    team.assert_one_history()
    assert hashes(team.homes[0])[: parent + 1] == lost[: parent + 1]
    assert set(nodes.status(team.homes[0])["peers"][-1]["rejected"]) <= {"stale"}
    with Folder(team.homes[0]).current_run() as run:
        assert run.state.recipe.training.learning_rate == 0.002


def test_a_trainer_that_lacks_a_new_source_only_votes(nodes, model_folder):
    team = TrainerCluster(nodes, model_folder, size=2).start_all()
    team.trainers[0].destroy()
    team.run_file = write_run(nodes.folder / "new", model_folder, training=team.training)
    team.run_file.write_text(team.run_file.read_text().replace("[tasks]\n", '[[tasks.mix]]\nname = "new"\n'))
    team.start(0)
    team.trainers[1].says("It only votes")
    team.add_worker()
    team.trains(0)
    team.trainers[1].until(lambda: team.step(1) >= 2, "the steps that it voted for")
    team.stop()
