"""A run's life, as its owner and a volunteer see it."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import torch

from kit.models import tiny_model
from kit.nodes import hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import REWARDS, write_run
from kit.sinks import keep_wandb_offline, tensorboard_series, wandb_records, wandb_rows

pytestmark = pytest.mark.slow

PLAIN_TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "Hi"}]
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
torch.save((ids, model(ids).logits.detach()), sys.argv[2])
"""


def test_a_run_goes_on_under_the_same_invite_after_edits_and_can_be_exported(nodes, tmp_path, model_folder):
    home, volunteer = tmp_path / "trainer", tmp_path / "volunteer"
    run_file = write_run(tmp_path / "run", model_folder, training={"steps": 2}, eval={"tasks": 8})
    trainer = nodes.train(run_file, home)
    invite = trainer.invite(home)
    worker = nodes.join(invite, volunteer)
    assert f"rollswarm join {invite}\n" in trainer.ends()
    assert "The run has ended" in worker.ends()
    before = metrics(home)
    shards = {path: path.stat().st_mtime_ns for path in volunteer.glob("runs/*/shards/*")}
    assert ["eval_reward" in line for line in before] == [True, False, True]
    assert not [path for path in volunteer.rglob("*") if path.is_file() and b"Say some" in path.read_bytes()]

    write_run(tmp_path / "run", model_folder, training={"steps": 2, "seed": 1}, eval={"tasks": 8})
    assert "error: training.seed: 0 → 1, but a run cannot change that" in nodes.train(run_file, home).ends(78)

    edits = {"training": {"steps": 4, "learning_rate": 0.002}, "eval": {"tasks": 8}}
    write_run(tmp_path / "run", model_folder, reward="rewards.py:high", **edits)
    worker, trainer = nodes.join(invite, volunteer), nodes.train(run_file, home)
    output = trainer.ends()
    worker.ends()
    for difference in (
        "training.steps: 2 → 4",
        "training.learning_rate: 0.001 → 0.002",
        "rewards: rewards.py:low",
    ):
        assert f"Amending {difference}" in output
    assert "from the checkpoint of step 2 and 0 replayed" in output
    assert (home / "invite").read_text().strip() == invite
    assert metrics(home)[:3] == before and len(set(hashes(home))) == 5
    assert (
        shards.items()
        <= {path: path.stat().st_mtime_ns for path in volunteer.glob("runs/*/shards/*")}.items()
    )

    status = nodes.status(home)
    assert status == nodes.status(volunteer)
    assert (status["step"], status["finished"], status["policy_hash"]) == (4, True, hashes(home)[-1])
    assert [(peer["id"], peer["role"], peer["accepted"]) for peer in status["peers"]] == [
        (nodes.id(home), "trainer", 0),
        (nodes.id(volunteer), "worker", 24),
    ]
    assert metrics(home)[-1]["trainers"] == [nodes.id(home)]

    assert "Wrote step 4" in nodes.run("export", volunteer, "out")
    subprocess.run([sys.executable, "-c", PLAIN_TRANSFORMERS, "out", "logits.pt"], cwd=tmp_path, check=True)
    ids, logits = torch.load(tmp_path / "logits.pt")
    torch.testing.assert_close(
        logits, ReferenceTrainer(run_file, home).versions.policy.model(ids).logits, atol=1e-5, rtol=0
    )
    assert (logits - tiny_model()(ids).logits).abs().max() > 0.01


def test_steps_whose_groups_are_all_flat_commit_and_say_so(nodes, tmp_path, model_folder):
    training = {"steps": 20, "groups_per_step": 2}
    run_file = write_run(tmp_path, model_folder, reward="rewards.py:by_task", training=training)
    output = nodes.train(run_file, tmp_path / "home", workers=1).ends()
    steps = metrics(tmp_path / "home")[1:]
    assert output.count("all groups zero-variance") == len(steps) == 20
    assert len(set(hashes(tmp_path / "home"))) == 1 < len({step["reward"] for step in steps})
    assert {step["flat_share"] for step in steps} == {1}


def test_a_reward_that_never_works_stops_the_run_with_its_cause_and_costs_no_step(
    nodes, tmp_path, model_folder
):
    code = REWARDS + "def broken(**kwargs): raise ValueError('\\x1b[2J[bold]oops')"
    run_file = write_run(tmp_path, model_folder, reward="rewards.py:broken", rewards=code)
    trainer = nodes.train(run_file, tmp_path / "home", workers=1)
    assert r"could be scored: rewards.py:broken raised ValueError: \x1b[2J[bold]oops" in trainer.ends(75)
    assert [line["step"] for line in metrics(tmp_path / "home")] == [0]


@pytest.mark.parametrize(
    ("number", "group"), [(signal.SIGINT, True), (signal.SIGTERM, False)], ids=["ctrl-c", "sigterm"]
)
def test_a_signal_leaves_no_process_behind(nodes, tmp_path, model_folder, number, group):
    home = tmp_path / "home"
    trainer = nodes.train(write_run(tmp_path, model_folder, training={"steps": 10_000}), home, workers=1)
    volunteer = nodes.join(trainer.invite(home), tmp_path / "volunteer")
    volunteer.until(
        lambda: len(metrics(tmp_path / "volunteer")) > 2 < len(metrics(home / "workers" / "1")), "steps"
    )
    # Each node has a daemon. The trainer also has its worker, and the rewards' process with its guard.
    assert (len(trainer.survivors()), len(volunteer.survivors())) == (6, 2)
    for node in (volunteer, trainer):
        node.signal(number, group=group)
        assert "Stopped." in node.ends(128 + number)
        assert node.survivors() == []


def test_a_waiting_trainer_says_so_keeps_its_folder_and_gives_its_status_by_invite(
    nodes, tmp_path, model_folder
):
    home = tmp_path / "home"
    trainer = nodes.train(run_file := write_run(tmp_path, model_folder), home)
    trainer.says("step 1: waiting for a worker to join")
    second = nodes.train(run_file, home)
    assert nodes.status(trainer.invite(home)) == nodes.status(home) | {"connection": None}
    assert f"error: Another node is running in {home}" in second.ends(75)

    before = set(trainer.survivors())
    [daemon] = (process for process in before if process.name() == "p2pd")
    daemon.kill()
    trainer.until(lambda: set(trainer.survivors()) - before, "another")
    assert nodes.status(trainer.invite(home))["step"] == 0


def test_a_worker_that_starts_before_its_trainer_joins_later_and_logs_and_sinks_get_each_step_once(
    nodes, tmp_path, model_folder, monkeypatch
):
    keep_wandb_offline(monkeypatch, tmp_path)
    home = tmp_path / "home"
    run_file = write_run(tmp_path, model_folder, training={"steps": 1}, loss={"kl": 0.1})
    flags = ("--log-format", "json", "--tensorboard", "board", "--wandb", "project")
    first = nodes.train(run_file, home, *flags)
    invite = first.invite(home)
    first.until(lambda: metrics(home), "step 0")
    first.signal(signal.SIGTERM)
    first.ends(143)

    worker = nodes.join(invite, tmp_path / "volunteer", "--tensorboard", "board")
    worker.says("waiting for a peer of this run to answer (/ip4/127.0.0.1/tcp/")
    assert "connection refused" in worker.output and not (tmp_path / "volunteer" / "runs").exists()
    output = first.output + nodes.train(run_file, home, *flags).ends()
    worker.ends()

    lines, steps = list(map(json.loads, output.splitlines())), metrics(home)
    logged = [line for line in lines if line["event"] == "step"]
    assert len(steps) == 2 and all(a.items() > b.items() for a, b in zip(logged, steps, strict=True))
    assert [line["status"] for line in lines if line["event"] == "exit"] == [143, 0]
    assert f"rollswarm join {invite}" in [line["message"] for line in lines if line["event"] == "command"]
    assert invite not in (home / "node.log").read_text()

    expected = [(0, None), (1, pytest.approx(steps[1]["reward"]))]
    series, sent = tensorboard_series(tmp_path / "board").values(), wandb_records(home)
    assert [[(step, row.get("reward")) for step, row in rows] for rows in series] == [expected] * 2
    assert [(row["_step"], row.get("reward")) for row in wandb_rows(sent)] == expected
    names = ("kl", "loss", "clip_fraction", "reward_std", "completion_length", "learning_rate")
    for row in (*(rows[1][1] for rows in series), wandb_rows(sent)[1]):
        assert [row[name] for name in names] == pytest.approx([steps[1][name] for name in names])
    kinds = {record.WhichOneof("record_type") for record in sent}
    assert kinds == {"header", "run", "config", "history", "summary", "exit"}
    for private in (tmp_path.parent, invite, "--dir", f'"{socket.gethostname()}"', sys.platform):
        assert str(private) not in str(sent)
