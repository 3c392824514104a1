"""What a volunteer meets: the doctor, the costs, the caps, and a run that is far along."""

import json
import shutil
import signal

import pytest

from kit.nodes import disk_used, hashes, metrics
from kit.runs import write_run
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow


def findings(nodes, *arguments, status=0):
    output = nodes.run("doctor", *arguments, "--json", "--home", "home", status=status)
    return {
        finding["subject"]: (finding["verdict"], finding["text"])
        for finding in json.loads(output)["findings"]
    }


def test_the_doctor_and_join_tell_whether_a_run_fits_before_any_download(nodes, tmp_path, model_folder):
    trainer = nodes.train(write_run(tmp_path / "run", model_folder), home := tmp_path / "trainer")
    cramped = nodes.join(invite := trainer.invite(home), tmp_path / "cramped", "--max-memory", "0.8GB")
    found = findings(nodes, invite)
    assert {subject: verdict for subject, (verdict, _) in found.items()} == dict.fromkeys(
        ["device", "engine", "memory", "disk", "swarm", "run", "reach", "clock"], "ok"
    )
    assert all(words in found["run"][1] for words in ("memory", "of disk", "Each day it", "IP address"))
    assert "--max-memory allows 800.0 MB" in cramped.ends(78)
    assert not list(tmp_path.glob("cramped/runs/*/shards/*")) and not (tmp_path / "home").exists()


def test_a_late_joiner_catches_a_run_whose_old_patches_are_pruned(nodes, tmp_path, model_folder):
    training = {"steps": 10_000, "groups_per_step": 2, "snapshot_every": 10, "learning_rate": 1e-4}
    home, early, late = (tmp_path / name for name in ("trainer", "early", "late"))
    trainer = nodes.train(write_run(tmp_path, model_folder, training=training), home, "--max-disk", "12.8MB")
    first = nodes.join(invite := trainer.invite(home), early)
    first.says("The model is loaded.")

    def is_pruned():
        with Folder(home).current_run() as run:
            return run.state.step > 2 and run.shards.missing(run.ledger.commit_of(2).patch)

    trainer.until(lambda: len(metrics(home)) % 10 == 0 and is_pruned(), "a pruned patch")
    second = nodes.join(invite, late, "--max-disk", "13MB")
    second.says("Joined run")
    first.signal(signal.SIGTERM)
    first.ends(143)
    step = len(metrics(home))
    second.until(lambda: len(metrics(late)) > step + 12, "steps by the late joiner alone")
    for node in (second, trainer):
        node.signal(signal.SIGTERM)
        node.ends(143)
    assert hashes(late) == hashes(home)[: len(hashes(late))]
    assert disk_used(home) < 12.8e6 and disk_used(late) < 13e6
    assert "IP address" in second.output and "Each day it downloads" in second.output


def test_a_node_with_a_copied_key_is_refused_and_the_first_works_on(nodes, tmp_path, model_folder):
    home, original, copy = (tmp_path / name for name in ("trainer", "original", "copy"))
    trainer = nodes.train(write_run(tmp_path, model_folder, training={"steps": 10_000}), home)
    first = nodes.join(invite := trainer.invite(home), original)
    first.says("Joined run")
    copy.mkdir()
    shutil.copy(original / "node.key", copy)
    assert "error: Another node is running with this node's key" in nodes.join(invite, copy).ends(75)
    first.says("A second node has started with this node's key")
    step = len(metrics(home))
    first.until(lambda: len(metrics(original)) > step + 2, "more steps")
