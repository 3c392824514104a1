"""A trainer over several ranks is one peer to the swarm, and one command to its user."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from kit.nodes import hashes, metrics, wait_for
from kit.ranks import start_ranks
from kit.reference_trainer import CPU, ReferenceTrainer
from kit.runs import FLOAT32, write_run
from kit.trainer_cluster import TrainerCluster
from rollswarm.node.optim.checkpoint import Checkpoints
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow

ENDLESS = {"steps": 100_000, "groups_per_step": 2, "learning_rate": 1e-4, "checkpoint_every": 2}


def torchrun(folder, size=2):
    """Its usual store listens on every interface. With these flags it has none, and rank 0 serves one."""
    return (
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m", "torch.distributed.run"),
        *("--nproc-per-node", str(size), "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"),
        *("--rdzv-conf", "store_type=file", "--rdzv-endpoint", str(folder / "rendezvous")),
        *("-m", "--", "rollswarm.cli"),
    )


def checkpoint(home, step):
    with Folder(home).current_run() as run:
        return Checkpoints(run.path / "checkpoints").load(step, CPU)


def assert_learned_as_one_machine(home, run_file, tmp_path):
    """After one step, Adam's mean is a tenth of the clipped gradient."""
    alone = ReferenceTrainer(run_file, tmp_path / "alone")
    alone.train(until=1)
    alone.updater.save_checkpoint()
    found = checkpoint(home, 1)
    for name, expected in checkpoint(tmp_path / "alone", 1).items():
        if name.startswith("mean/"):
            assert (found[name] - expected).norm() < 1e-5 * expected.norm()


def test_torchrun_trains_with_a_local_worker_and_listens_on_loopback_alone(nodes, tmp_path, model_folder):
    training = FLOAT32 | {"steps": 2, "max_lag": 0, "checkpoint_every": 1, "micro_batch_tokens": 100}
    run_file, home = write_run(tmp_path / "run", model_folder, training=training), tmp_path / "home"
    trainer = nodes.train(run_file, home, workers=1, program=torchrun(tmp_path))
    trainer.invite(home)
    listening, workers = set(), []
    for process in trainer.survivors():
        with suppress(psutil.NoSuchProcess):
            listening |= {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == "LISTEN"
            }
            if "rollswarm.node.commands.local_worker_main" in process.cmdline():
                workers.append(process.environ())
    assert listening == {"127.0.0.1"}
    assert [{"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"} & set(environment) for environment in workers] == [
        set()
    ]

    assert trainer.ends().count("rollswarm join") == 1
    wait_for(lambda: not trainer.survivors(), "every process to end")
    lines = metrics(home)
    assert len(set(hashes(home))) == 3 and {len(line["trainers"]) for line in lines} == {1}
    assert "eval_reward" in lines[0] and "eval_reward" in lines[2]
    assert_learned_as_one_machine(home, run_file, tmp_path)


def test_a_signal_or_a_death_on_any_rank_ends_all_and_a_restart_goes_on(nodes, tmp_path, model_folder):
    run_file, home = write_run(tmp_path / "run", model_folder, training=ENDLESS), tmp_path / "home"
    lost = "of this trainer has died or cannot be reached"

    def train(size=2):
        done = len(metrics(home))
        ranks = start_ranks(nodes, "train", run_file, "--dir", home, "--workers", 0, size=size)
        if not done:
            nodes.join(ranks[0].invite(home), tmp_path / "worker")
        ranks[0].until(lambda: len(metrics(home)) > done + 2, "more steps")
        assert not done or "Resumed after step" in ranks[0].output
        return ranks

    node, other = train()
    other.signal(signal.SIGTERM)
    assert "Stopped." in node.ends(128 + signal.SIGTERM) and other.ends() == ""
    before = hashes(home)

    node, second, third = train(size=3)
    third.signal(signal.SIGKILL)
    assert f"Rank 2 {lost}" in node.ends(os.EX_TEMPFAIL, patience=30) and second.ends() == ""
    assert f"Rank 2 {lost}" in nodes.status(home)["stopped"]

    node, other = train()
    node.signal(signal.SIGKILL)
    assert f"Rank 0 {lost}" in other.ends(os.EX_TEMPFAIL, patience=30)
    assert hashes(home)[: len(before)] == before and len(set(hashes(home))) == len(hashes(home))


def test_a_rank_that_fails_within_a_collective_says_why_and_ends_all(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, eval={"tasks": 0})
    node, other = start_ranks(nodes, "train", run_file, "--dir", tmp_path / "home", starved=1)
    assert "exchanged tensors with the others (RuntimeError: can't allocate" in other.ends(os.EX_TEMPFAIL)
    assert "of this trainer has died" in node.ends(os.EX_TEMPFAIL, patience=30)


def test_ranks_join_another_trainer_as_one_peer_and_hold_its_optimizer(nodes, tmp_path, model_folder):
    team = TrainerCluster(nodes, model_folder, size=2, steps=2, checkpoint_every=1, **FLOAT32)
    team.invite = team.start(0).invite(team.homes[0])
    team.trainers[1] = joiner = nodes.join(
        team.invite, team.homes[1], "--role", "trainer", "--run", team.run_file, program=torchrun(tmp_path)
    )
    team.order("admit", team.ids[1])
    joiner.says("This trainer now votes")
    for node in (team.add_worker(), *team.trainers.values()):
        node.ends()
    assert all(set(commit.members) == set(team.ids) for commit in team.assert_one_history())
    torch.testing.assert_close(*(checkpoint(home, 2) for home in team.homes))
    assert_learned_as_one_machine(team.homes[1], team.run_file, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("demo",), 1, "`rollswarm demo` runs in one process"),
        (("join", "rollswarm1-x"), os.EX_CONFIG, "A worker runs in one process"),
        (("train", "run.toml", "--dir", "home", "--device", "cuda:0"), os.EX_CONFIG, "on one device"),
    ],
)
def test_what_cannot_be_spread_is_refused_by_every_rank(nodes, arguments, status, words):
    assert all(words in rank.ends(status) for rank in start_ranks(nodes, *arguments))


def test_when_rank_0_refuses_a_share_run_the_others_leave_in_silence(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, share={})
    node, other = start_ranks(nodes, "train", run_file, "--dir", tmp_path / "home")
    assert "A share run's learner runs in one process" in node.ends(os.EX_CONFIG) and other.ends() == ""
