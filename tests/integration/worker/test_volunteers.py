"""What a volunteer meets: the doctor, the costs, the caps, and a run that is far along."""

import json
import re
import shutil
import signal

import pytest

from kit.nodes import disk_used, hashes, metrics
from kit.runs import write_run
from rollswarm.node.commands.amend import amend
from rollswarm.node.config.settings import read_settings
from rollswarm.node.owner.client import give_order
from rollswarm.node.policy.model_card import model_card
from rollswarm.node.records import OrderKind
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder

pytestmark = pytest.mark.slow


def findings(report):
    return {finding["subject"]: (finding["verdict"], finding["text"]) for finding in report["findings"]}


def test_the_doctor_and_join_tell_whether_a_run_fits_before_any_download(nodes, tmp_path, model_folder):
    run_file, home = write_run(tmp_path / "run", model_folder), tmp_path / "trainer"
    trainer = nodes.train(run_file, home, "--listen", "localhost:0")
    invite = trainer.invite(home)
    found = findings(json.loads(nodes.run("doctor", invite, "--json", "--home", "home")))
    assert {subject: verdict for subject, (verdict, _) in found.items()} == dict.fromkeys(
        ["device", "engine", "memory", "disk", "swarm", "run", "reach", "clock"], "ok"
    )
    assert all(words in found["run"][1] for words in ("memory", "of disk", "Each day it", "IP address"))

    run_file.write_text(f'name = "Sums"\ndescription = "[red]Join\\u001b[2J us"\n{run_file.read_text()}')
    changes = amend(Folder(home), None, read_settings(run_file), run_file.parent, Activity())
    assert changes[0] == 'name: unset → "Sums"'
    give_order(Folder(home), None, Activity(), OrderKind.PAUSE)
    cramped = nodes.join(invite, tmp_path / "cramped", "--max-memory", "0.8GB")
    doctor = nodes.run("doctor", invite, "--home", "home")
    assert re.search(r"! swarm +paused by the owner", doctor)
    joining = cramped.ends(78)
    assert "--max-memory allows 800 MB" in joining and joining.count("The owner has paused the run") == 1
    with Folder(home).current_run() as run:
        card = model_card(run, 0, adapter=False)
    assert "- Run name: `Sums`" in card and "Join" not in card
    for output in (doctor, joining):
        assert "in these words:\n  | Sums\n  |\n  | [red]Join\\x1b[2J us\n" in output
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
