"""What a trainer stores, and what it says of that."""

import os
import random
import re

import msgpack
import pytest
import zstandard

from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.commands.audit_rollouts import recheck_step
from rollswarm.node.optim import checkpoint, updater
from rollswarm.node.owner.orders import requested_recipe
from rollswarm.node.recipe import Training
from rollswarm.node.records import Batch
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.resources import parse_amount
from rollswarm.swarm.errors import BadMessage


def has_the_same_optimizer(machine, other):
    ours, theirs = machine.updater._optimizer.state, other.updater._optimizer.state
    return all(ours[name].equal(theirs[name]) for name in ours)


def test_a_batch_stores_a_long_prompt_once_and_still_passes_an_audit_and_a_replay(tmp_path, model_folder):
    run_file = write_run(tmp_path, model_folder, sampling={"group_size": 8}, training={"groups_per_step": 2})
    prompts = ("".join(random.Random(seed).choices("abcdefgh", k=500)) for seed in range(20))
    (tmp_path / "tasks.jsonl").write_text("\n".join(f'{{"prompt": "{prompt}"}}' for prompt in prompts))
    machine = ReferenceTrainer(run_file, tmp_path / "home")
    before = machine.run.state
    machine.train(until=1)
    commit, batch = machine.run.ledger.commit_of(1), machine.batch(1)

    prompt_bytes = sum(len(group.rollouts[0].segments[0].tokens) for group in batch.groups)
    assert prompt_bytes > 4000 and commit.batch.size < 3 * prompt_bytes  # It is 16 times that in full.

    def packer_at(version):
        machine.versions.checkout(version)
        return machine.packer

    recheck_step(before, commit, batch, machine.run.manifest.model.stop_ids, packer_at)
    again = ReferenceTrainer(run_file, tmp_path / "home")
    assert again.warnings == [] and has_the_same_optimizer(again, machine)


def test_a_small_batch_stays_in_the_first_format():
    assert Batch(groups=()).encode_compactly() == Batch(groups=()).encode()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"zstd": zstandard.compress(bytes(2001))}, "does not expand to 2,000 bytes"),
        ({"zstd": zstandard.ZstdCompressor(write_content_size=False).compress(b"x")}, "does not expand"),
        ({"zstd": zstandard.compress(os.urandom(100))[:-9]}, "malformed"),
        ({"zstd": b"no frame"}, "malformed"),
        ({"zstd": zstandard.compress(msgpack.packb({"format": 2, "zstd": b""}))}, "format 2"),
        ({"format": 3}, "Upgrade rollswarm"),
    ],
    ids=["too large", "of no stated size", "cut short", "no frame", "nested", "newer"],
)
def test_a_compressed_batch_is_bounded_and_checked(fields, complaint):
    with pytest.raises(BadMessage, match=complaint):
        Batch.decode(msgpack.packb({"format": 2, **fields}), limit=2000)


@pytest.mark.parametrize(
    ("training", "save_seconds", "replay_seconds", "expected"),
    [
        ({}, 0.5, 0.001, [*range(10, 411, 10), 415]),
        ({}, 90, 30, [*range(60, 361, 60), 415]),
        ({}, 90, 0.001, [200, 400, 415]),
        ({"checkpoint_every": 7}, 90, 0.001, [*range(7, 414, 7), 415]),
    ],
    ids=["cheap", "dear", "far dearer than a replay", "as the owner set"],
)
def test_checkpoints_are_spaced_by_their_cost(training, save_seconds, replay_seconds, expected):
    from rollswarm.node.optim.checkpoint import is_checkpoint_due

    saved = [0]
    for step in range(1, 416):
        if is_checkpoint_due(
            Training(steps=415, **training), step, saved[-1], save_seconds, lambda _: replay_seconds
        ):
            saved.append(step)
    assert saved[1:] == expected


def test_a_slow_save_defers_the_next_and_what_its_replay_needs_is_kept(tmp_path, model_folder, monkeypatch):
    training = {"steps": 100, "groups_per_step": 1, "checkpoint_every": 10, "keep_rollouts": 1}
    run_file = write_run(tmp_path, model_folder, training=training, sampling={"max_tokens": 2})
    machine, save, now = ReferenceTrainer(run_file, tmp_path / "home"), checkpoint.Checkpoints.save, [0.0]

    def save_slowly(*arguments):
        now[0] += 60
        save(*arguments)

    monkeypatch.setattr(checkpoint.Checkpoints, "save", save_slowly)
    monkeypatch.setattr(updater, "monotonic", lambda: now[0])
    for step in range(1, 22):
        machine.train(until=step)
        if machine.updater.is_checkpoint_due(step):
            machine.updater.save_checkpoint()
    again = ReferenceTrainer(run_file, tmp_path / "home")
    assert (again.resumed_from, again.warnings) == (10, [])
    assert has_the_same_optimizer(again, machine)


def test_the_stated_figure_is_corrected_once_a_step_is_larger_than_it_allowed_for(tmp_path, model_folder):
    from rollswarm.node.training.storage import StorageForecast

    run_file = write_run(tmp_path, model_folder, training={"steps": 1000, "groups_per_step": 1})
    machine, notes = ReferenceTrainer(run_file, tmp_path / "home"), []
    forecast = StorageForecast(machine.folder, machine.run, machine.updater, Activity(notes.append), None)
    forecast.review()
    machine.train(until=1)
    assert not forecast.is_due()

    machine.train(until=2, batch=machine.run.shards.write([os.urandom(1_000_000)]))
    assert forecast.is_due()
    forecast.review()
    first, second = (parse_amount(re.search(r"store up to (\S+ \S+)", note.text)[1]) for note in notes)
    assert first < 200e6 and 1e9 < second < 2e9
    assert notes[1].text.startswith("Corrected at step 2")


def test_a_new_run_keeps_every_rollout_and_one_of_the_first_release_its_last_thousand(tmp_path, model_folder):
    new = ReferenceTrainer(write_run(tmp_path, model_folder, training={"steps": 10**9}), tmp_path / "new")
    assert new.run.state.recipe.training.keep_rollouts == new.run.state.recipe.training.steps
    old = ReferenceTrainer(
        write_run(tmp_path, model_folder, training={"keep_rollouts": 1000}), tmp_path / "old"
    )
    assert requested_recipe(old.run, new.context.suite).training.keep_rollouts == 1000
