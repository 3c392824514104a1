"""`rollswarm rollouts`: files read back by datasets and pyarrow, against what rewards saw and the metrics."""

import asyncio
import json
import shutil
import tarfile
from itertools import groupby
from operator import itemgetter
from statistics import fmean, stdev

import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from kit import ROOT
from kit.nodes import metrics
from kit.reference_trainer import WORKER, ReferenceTrainer
from kit.runs import commit, write_run
from rollswarm.node import NodeError, export_rollouts
from rollswarm.node.commands import export_rollouts as exporting
from rollswarm.node.commands.rollout_rows import StepRows
from rollswarm.node.optim.objective import Objective
from rollswarm.node.recipe import Loss, Training
from rollswarm.node.records import (
    Batch,
    CommitKind,
    Episode,
    Group,
    Order,
    OrderKind,
    Rollout,
    Segment,
    Slot,
    join_turns,
    pack_ids,
)
from rollswarm.node.report.activity import Activity
from rollswarm.node.report.detokenize import Detokenizer
from rollswarm.node.run.folder import Folder
from rollswarm.swarm import Identity

REWARDS = """
def length(prompts, completions, level, log_extra, **_):
    log_extra("level", level)
    log_extra("seen", [completion[-1]["content"] if isinstance(completion, list) else completion
                       for completion in completions])
    return [float(len(str(completion)) % 5) for completion in completions]
"""


def amend(folder, run, **sections):
    recipe = run.state.recipe.model_copy(update=sections)
    order = Order(run=run.id, sequence=run.state.orders + 1, kind=OrderKind.AMEND, recipe=recipe)
    commit(run, CommitKind.ORDER, orders=(order.sign(Identity.load(folder.owner_key)),))


@pytest.fixture(scope="module")
def machine(tmp_path_factory, model_folder):
    """Steps 1, 2, a rollback to 1, 4, a rollback to 2, and 6, which scales its advantages."""
    folder = tmp_path_factory.mktemp("exported")
    sections = {"[rewards]": {"weight": 0.5}, "training": {"groups_per_step": 2, "steps": 9}}
    run_file = write_run(folder, model_folder, reward="rewards.py:length", rewards=REWARDS, **sections)
    machine = ReferenceTrainer(run_file, folder / "home")

    def keep_columns(groups):
        machine.updater.extra_columns.save(groups[0].slot.step, groups)
        return groups

    machine.train(2, keep_columns)
    machine.roll_back(1)
    machine.train(4, keep_columns)
    machine.roll_back(2)
    amend(machine.folder, machine.run, loss=Loss(scale_rewards="group"))
    machine.train(6, keep_columns)
    return machine


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with tarfile.open(ROOT / "tests/recorded/0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def exported(target, path, **options):
    export_rollouts(target, path, **options)
    return pq.read_table(path).to_pylist()


def assert_agrees(rows, lines):
    """Compare rows with their steps' lines of metrics.jsonl."""
    assert {row["step"] for row in rows} == {line["step"] for line in lines if "groups" in line}
    for line in filter(lambda line: "groups" in line, lines):
        own = [row for row in rows if row["step"] == line["step"] and not row["shared"]]
        shared = {row["group"] for row in rows if row["step"] == line["step"] and row["shared"]}
        assert (len({row["group"] for row in own}), len(shared)) == (
            line["groups"],
            line.get("shared_groups", 0),
        )
        assert sum(row["tokens"] for row in own) == line["tokens"]
        assert fmean(row["truncated"] for row in own) == line["truncated_share"]
        for name in (name for name in line if name == "reward" or name.startswith("rewards/")):
            assert fmean(row[name] for row in own if row[name] is not None) == pytest.approx(line[name])


def test_both_formats_hold_what_the_rewards_saw_and_the_steps_learned(machine, tmp_path):
    rows = exported(machine.folder.path, tmp_path / "all.parquet")
    export_rollouts(machine.folder.path, tmp_path / "all.jsonl")
    assert [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()] == rows
    assert Dataset.from_parquet(str(tmp_path / "all.parquet"), cache_dir=tmp_path).to_list() == rows
    assert Dataset.from_json(str(tmp_path / "all.jsonl"), cache_dir=tmp_path).to_list() == rows
    assert_agrees(rows, [{"step": made.step, **made.metrics} for made in machine.run.ledger.commits()])
    assert {row["step"]: row["rolled_back"] for row in rows} == {1: False, 2: False, 4: True, 6: False}
    special = machine.context.prompts.tokenizer.all_special_tokens
    for (step, _), group in groupby(rows, itemgetter("step", "group")):
        group = list(group)
        rewards = [row["reward"] for row in group]
        scale = stdev(rewards) + 1e-4 if step == 6 else 1
        for row in group:
            assert row["advantage"] == pytest.approx((row["reward"] - fmean(rewards)) / scale)
            assert row["reward"] == row["rewards/length"] / 2 and row["worker"] == WORKER.id
            assert f" {row['extra/level']}" in row["prompt"]
            assert row["completion"] == row["extra/seen"] or any(map(row["completion"].__contains__, special))
    assert any(row["advantage"] for row in rows if row["step"] == 6)


def test_missing_steps_are_named_and_no_file_is_left_without_any(machine, tmp_path):
    home = shutil.copytree(machine.folder.path, tmp_path / "home")
    with Folder(home).current_run() as run:
        amend(Folder(home), run, training=Training(steps=9, keep_rollouts=4))
        run.shards.discard(run.ledger.commit_of(step).batch for step in (1, 2, 4))
    with pytest.warns(UserWarning) as warned:
        result = export_rollouts(home, tmp_path / "rest.jsonl")
    assert (result.rows, result.steps, result.missing) == (8, [6], {"pruned": [1, 2], "not_held": [4]})
    assert "steps 1-2 have been pruned" in str(warned[0].message) and "step 4" in str(warned[1].message)
    for steps, cause in [(range(4), "steps 1-2 have been pruned"), (3, "last step is 6"), ("1-2", "a range")]:
        with pytest.raises(NodeError, match=cause):
            export_rollouts(home, tmp_path / "none.parquet", steps=steps)
    assert {path.name for path in tmp_path.iterdir()} == {"home", "rest.jsonl"}


@pytest.mark.parametrize("kind", ["whole", "learner", "episodes"])
def test_a_folder_of_the_first_release_agrees_with_its_metrics(recorded, tmp_path, kind):
    home = recorded / kind / "node"
    rows = exported(home, tmp_path / "rows.parquet")
    assert_agrees(rows, metrics(home))
    assert any(row["shared"] for row in rows) == (kind == "learner")
    assert any(row["rolled_back"] for row in rows) == (kind == "whole")
    if kind == "episodes":
        rows = [row for row in rows if row["turns"] is not None]  # The run has single turns too.
        first_step = [row for row in rows if row["step"] == 1]
        assert fmean(len(row["turns"]) for row in first_step) == metrics(home)[1]["episodes/turns"] > 1
        for row in rows:
            first, *later = row["turns"]
            assert (first["prompt"], row["turns"][-1]["completion"]) == (row["prompt"], row["completion"])
            assert not first["continues"] and all(turn["continues"] and turn["worker"] for turn in later)


def test_an_agents_turns_have_their_own_prompts_rewards_and_advantages():
    def episode(turns, turn_scores, reward):
        pairs = [
            (Segment(tokens=pack_ids(prompt)), Segment(tokens=pack_ids(reply), behaviour_logprobs=b""))
            for prompt, reply in turns
        ]
        segments = join_turns([Rollout(segments=pair, stopped=True) for pair in pairs])
        return Rollout(
            segments=segments, stopped=True, reward=reward, episode=Episode(turn_scores=turn_scores)
        )

    rollouts = (
        episode([([1, 2], [3, 9]), ([1, 2, 3, 9, 4], [5, 9]), ([1, 6], [7])], (1, 0, 2), 3.0),
        episode([([1, 2], [8, 9])], (1,), 1.0),
        episode([], (), None),
    )
    slot = Slot(step=1, index=0, task=0, nonce=bytes(32), version=0)
    group = Group(slot=slot, temperature=1, rollouts=rollouts, advantage_scale=2)
    batch = Batch(groups=(group, group.model_copy(update={"replaced": True})))
    builder = StepRows(1, False, Objective(Loss(advantages="turn")), Detokenizer(), stop_ids=[9])
    rows = list(builder.of_batch(batch, [{}, {}]))
    assert list(
        map(itemgetter("prompt", "continues", "completion", "reward", "advantage"), rows[0]["turns"])
    ) == [
        ("<1><2>", False, "<3>", 1, 2),
        ("<4>", True, "<5>", 0, 2),
        ("<1><6>", False, "<7>", 2, 2),
    ]
    assert [row["advantage"] for row in rows] == [2, -2, None, None, None, None]
    assert (rows[2]["prompt"], rows[2]["turns"], rows[2]["worker"]) == ("", [], None)


async def test_an_interrupted_export_leaves_nothing(machine, tmp_path):
    asked = asyncio.Event()

    async def fetch_forever(_blob):
        asked.set()
        await asyncio.Future()

    with Folder(shutil.copytree(machine.folder.path, tmp_path / "home")).current_run() as run:
        exporter = exporting._Exporter(run, fetch_forever, Activity())
        writing = asyncio.create_task(exporter.write(tmp_path / "rows.jsonl", None))
        await asked.wait()
        writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)
    assert writing.cancelled() and [path.name for path in tmp_path.iterdir()] == ["home"]
