"""What rewards give to `log_extra`: how it is stored, bounded, read and deleted."""

import pytest

from kit.reference_trainer import ReferenceTrainer
from kit.runs import manifest, write_run
from rollswarm.node import NodeError
from rollswarm.node.records import Batch, Group, Rollout, Segment, Slot, pack_ids
from rollswarm.node.run import extra_columns
from rollswarm.node.run.extra_columns import (
    MAX_COLUMNS,
    MAX_VALUE_CHARS,
    ExtraColumnStore,
    read_extra_columns,
)
from rollswarm.node.run.folder import Folder
from rollswarm.node.training import pruning


@pytest.fixture
def run(tmp_path):
    with Folder(tmp_path).add_run(manifest()) as run:
        yield run


def group(index, columns, token=5):
    reply = Segment(tokens=pack_ids([token]), behaviour_logprobs=bytes(4))
    rollout = Rollout(segments=(Segment(tokens=pack_ids([1])), reply), stopped=True)
    slot = Slot(step=1, index=index, task=index, nonce=bytes(32), version=0)
    return Group(slot=slot, temperature=1.0, rollouts=(rollout, rollout), extra_columns=columns)


def as_stored(*groups):
    return Batch.decode(Batch(groups=groups).encode_compactly()).groups


def test_columns_are_read_back_for_their_own_groups_and_are_in_no_batch(run):
    columns = {"gold": ["SECRET", None], "parsed": [{"a": [1, 2.5]}, True]}
    ours, theirs = group(0, columns), group(1, {})
    ExtraColumnStore(run).save(1, [ours])
    assert b"SECRET" not in Batch(groups=(ours,)).encode()
    assert read_extra_columns(run, 1, as_stored(ours, theirs)) == [columns, {}]
    assert read_extra_columns(run, 2, [ours]) == [{}]

    [path] = run.path.glob("extra_columns/*")
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes()[:-9])
    assert read_extra_columns(run, 1, [ours]) == [{}]


def test_whichever_attempt_at_a_step_is_committed_gets_its_own_columns(run):
    attempts = [group(0, {"seen": [token, token]}, token) for token in (5, 6, 7)]
    for attempt in attempts[:2]:
        ExtraColumnStore(run).save(1, [attempt])
    assert read_extra_columns(run, 1, as_stored(*attempts)) == [{"seen": [5, 5]}, {"seen": [6, 6]}, {}]


def test_values_that_are_too_large_or_not_portable_become_text(run):
    nested = []
    for _ in range(300):
        nested = [nested]
    columns = {
        "long": ["x" * 10**6, list(range(10**5))],
        "numbers": [2**70, 10**5000],
        "odd": ["a\ud800", nested],
    }
    ExtraColumnStore(run).save(1, [group(0, columns)])
    [stored] = read_extra_columns(run, 1, [group(0, {})])
    assert [(len(text), text[:5], text[-1]) for text in stored["long"]] == [
        (MAX_VALUE_CHARS, "xxxxx", "…"),
        (MAX_VALUE_CHARS, "[0, 1", "…"),
    ]
    assert [int(text, 0) for text in stored["numbers"]] == columns["numbers"]
    assert stored["odd"][0] == "a?"


def test_each_reason_to_leave_columns_out_is_told_once(run, monkeypatch):
    monkeypatch.setattr(extra_columns, "MAX_STEP_BYTES", 1000)
    warnings = []
    store = ExtraColumnStore(run, warnings.append)
    columns = {"short": [1]} | {str(number): [1, 2] for number in range(MAX_COLUMNS + 1)}
    groups = [group(0, columns), group(1, columns)]
    for step in (1, 2):
        store.save(step, groups)
    first, second = read_extra_columns(run, 2, groups)
    assert list(first) == [str(number) for number in range(MAX_COLUMNS)] and not second
    expected = ["'short', with 1 for 2", "first 64 columns", "last groups are not stored"]
    assert all(text in warning for text, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize("limit", ["keep_rollouts", "max_disk"])
def test_a_steps_columns_are_deleted_with_its_batch(limit, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MAX_ANSWER_AGE", 0)
    training = {"steps": 4, "groups_per_step": 1, "max_lag": 0}
    training |= {"keep_rollouts": 1} if limit == "keep_rollouts" else {}
    machine = ReferenceTrainer(write_run(tmp_path, model_folder, training=training), tmp_path / "home")
    run, steps, logged = machine.run, range(1, 5), group(0, {"gold": [1, 2]})
    for step in steps:
        machine.updater.extra_columns.save(step, [logged])
        machine.train(until=step)
        machine.updater.save_checkpoint()
    if limit == "max_disk":
        machine.versions.save_snapshot(machine.context.probe())
        with pytest.raises(NodeError, match="more disk than --max-disk"):
            pruning.Pruner(machine.folder, run, machine.updater.checkpoints, cap=1).make_room(set())
    has_batch = [not run.shards.missing(run.ledger.commit_of(step).batch) for step in steps]
    assert set(has_batch) == {False, True}
    assert [read_extra_columns(run, step, [logged]) != [{}] for step in steps] == has_batch
