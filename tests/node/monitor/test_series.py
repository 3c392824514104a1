"""The lines and totals of a run, held against plain sums over its commits."""

import subprocess
import sys
from itertools import groupby
from statistics import fmean

import pytest

from kit.long_ledger import write_long_ledger
from kit.runs import OWNER, TRAINER, commit, manifest, roll_back
from rollswarm.node.monitor.schema import Line
from rollswarm.node.monitor.series import build_series
from rollswarm.node.owner.orders import sign_recovery
from rollswarm.node.recipe import MAX_SOURCES
from rollswarm.node.records import CommitKind, Order, OrderKind
from rollswarm.node.report.status import Status, history
from rollswarm.node.report.totals import Totals, read_totals
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.rollup import MAX_NAMES
from rollswarm.node.run.state import Certificate


@pytest.fixture
def run(tmp_path):
    with Folder(tmp_path).add_run(manifest()) as run:
        run.ledger.disable_durability()
        yield run


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    write_long_ledger(folder := tmp_path_factory.mktemp("long"), steps=302, peers=20)
    with Folder(folder).current_run() as run:
        yield run


def give(run, kind, **fields):
    return Order(run=run.id, sequence=run.state.orders + 1, kind=kind, **fields).sign(OWNER)


@pytest.mark.parametrize(("points", "stride"), [(303, 1), (301, 2), (76, 4), (10, 32), (1, 512)])
def test_each_point_is_the_mean_of_its_steps(long_run, points, stride):
    found, steps = build_series(long_run, points), [record.to_json() for record in history(long_run)]
    spans = [[line for line in steps[at : at + stride] if line["step"]] for at in range(0, 303, stride)]
    spans = [span for span in spans if span]
    assert found.stride == stride and max(len(line.steps) for line in found.lines.values()) <= points
    for name in ("reward", "entropy", "patch_bytes"):
        assert found.lines[name].steps == [int(fmean(line["step"] for line in span)) for span in spans]
        assert found.lines[name].values == pytest.approx(
            [fmean(line[name] for line in span) for span in spans]
        )
    rates = [sum(line["tokens"] for line in span) / sum(line["seconds"] for line in span) for span in spans]
    assert found.lines["tokens_per_second"].values == pytest.approx(rates)


def test_totals_are_those_of_the_commits(long_run):
    steps = [record.to_json() for record in history(long_run)]
    sent, recent = sum(line["patch_bytes"] for line in steps), steps[-20:]
    assert read_totals(long_run) == Totals(
        patch_bytes=sent,
        bytes_saved=302 * long_run.manifest.model.weights.size - sent,
        base_eval_reward=steps[0]["eval_reward"],
        eval_reward=steps[300]["eval_reward"],
        evaluated_step=300,
        reward=steps[-1]["reward"],
        tokens_per_second=pytest.approx(
            sum(line["tokens"] for line in recent) / sum(line["seconds"] for line in recent)
        ),
    )
    assert len(Status.of(long_run).peers) == 21 and long_run.ledger.verify_history()[1] is None


def test_a_run_without_commits_has_no_lines(run):
    assert (build_series(run).lines, run.ledger.recent(5)) == ({}, [])
    assert read_totals(run) == Totals(0, 0, None, None, None, None)


def test_a_rare_figure_keeps_its_true_steps_and_a_rollback_is_marked(run):
    examined = [0, 1, 2, 17, 18, 64, 66]
    for step in range(67):
        commit(run, metrics={"reward": 1.0} | ({"eval_reward": step / 100} if step in examined else {}))
    roll_back(run, 17)
    commit(run, CommitKind.END)
    found = build_series(run, 8)
    assert found.lines["eval_reward"] == Line(steps=examined, values=[step / 100 for step in examined])
    assert (found.stride, len(found.lines["reward"].steps), found.rollbacks) == (16, 6, {67: 17})
    assert [(commit.kind, commit.step) for commit in run.ledger.recent(3)] == [
        ("train", 66),
        ("rollback", 67),
        ("end", 67),
    ]


@pytest.mark.parametrize("points", [600, 20, 3])
@pytest.mark.parametrize(
    ("rollbacks", "undone"),
    [
        ({17: 6}, [(7, 16)]),
        ({69: 0}, [(1, 68)]),
        ({17: 6, 41: 34, 42: 33}, [(7, 16), (34, 41)]),
        ({17: 6, 41: 2}, [(3, 40)]),
        ({17: 6, 41: 17}, [(7, 16), (18, 40)]),
        ({17: 6, 69: 11}, [(12, 68)]),  # The second brings back steps 7 to 11.
    ],
)
def test_no_point_spans_a_rollback_and_the_latest_values_are_the_totals(run, points, rollbacks, undone):
    for step in range(70):
        if step in rollbacks:
            roll_back(run, rollbacks[step])
            continue
        trained = {"reward": step**2, "groups": 4, "sources/a/groups": step % 4} if step else {}
        commit(run, metrics=trained | ({"eval_reward": step} if step % 5 == 0 else {}))
    found, totals = build_series(run, points), read_totals(run)
    assert (found.rollbacks, found.undone) == (rollbacks, undone)
    assert (found.latest.get("reward"), found.latest["eval_reward"]) == (totals.reward, totals.eval_reward)
    assert found.latest.get("sources/a/share") == (totals.reward and totals.reward**0.5 % 4 / 4)

    def point_of(step):
        is_undone = any(first <= step <= last for first, last in undone)
        return step // found.stride, sum(rollback <= step for rollback in rollbacks), is_undone

    trained_steps = [step for step in range(1, 70) if step not in rollbacks]
    averaged = [list(steps) for _, steps in groupby(trained_steps, point_of)]
    assert found.lines["reward"].steps == [int(fmean(steps)) for steps in averaged]
    means = [fmean(step**2 for step in steps) for steps in averaged]
    assert found.lines["reward"].values == pytest.approx(means)


def test_the_totals_pass_over_steps_that_were_rolled_back(run):
    def train(until):
        for step in range(run.state.step + 1, until + 1):
            examined = {"eval_reward": step / 100, "sources/a/eval_reward": step} if step % 5 == 0 else {}
            commit(run, metrics=({"reward": step / 10} if step else {}) | examined)
        return read_totals(run).reward, read_totals(run).eval_reward

    def back_to(step):
        roll_back(run, step)
        return read_totals(run).reward, read_totals(run).eval_reward

    assert train(until=16) == (1.6, 0.15)
    assert back_to(7) == (0.7, 0.05)
    assert train(until=19) == (1.9, 0.05)
    assert back_to(11) == (1.1, 0.1) and read_totals(run).eval_source_metrics == {"sources/a/eval_reward": 10}
    assert back_to(18) == (1.8, 0.05)
    assert back_to(0) == (None, 0.0)
    assert train(until=25) == (2.5, 0.25)


def test_a_flood_of_names_or_huge_values_spoils_no_other_line(run):
    for step in range(16):
        logged = {f"logged/{step}-{number}": 1.0 for number in range(200)}
        commit(run, metrics=logged | {"huge": 1.7e308, "reward": 0.5, "rewards/z": 0.25})
    lines = build_series(run, 4).lines
    assert len(lines) == MAX_NAMES and "huge" not in lines
    assert (lines["reward"].values, lines["rewards/z"].values) == ([0.5] * 4, [0.25] * 4)


def test_the_largest_mix_keeps_all_its_lines_beside_the_most_rewards(run):
    figures = ("groups", "reward", "flat_share", "difficulty", "eval_reward")
    names = {f"sources/s{number}/{name}" for number in range(MAX_SOURCES) for name in figures}
    names |= {"time/learning", "episodes/turns", *(f"rewards/{number}" for number in range(65))}
    for _ in range(8):
        commit(run, metrics=dict.fromkeys([*names, *(f"logged/{number}" for number in range(100))], 1.0))
    assert names <= build_series(run, 2).lines.keys()


def test_shares_are_of_totals_and_count_the_steps_that_drew_nothing_from_a_source(run):
    rare = {"sources/rare/groups": 2, "episodes/count": 8, "episodes/finished": 8}
    for step in range(8):
        usual = {"episodes/count": 24, "episodes/finished": 0} if step == 0 else {}
        commit(run, metrics={"groups": 4} | (rare if step == 1 else usual))
    lines = build_series(run, 2).lines
    assert lines["sources/rare/share"] == Line(steps=[1, 5], values=[2 / 16, 0])
    assert lines["per_episode/finished"].values == [8 / 32]


@pytest.mark.parametrize("kept", [6, 7, 8])
def test_a_reader_follows_orders_and_sees_nothing_of_what_a_recovery_abandoned(run, tmp_path, kept):
    for _ in range(kept + 1):
        commit(run, metrics={"reward": 1.0, "eval_reward": 1.0})
    parent = run.state
    with Folder(tmp_path).find_run(run.id) as reader:
        assert reader.state == parent
        commit(run, CommitKind.ORDER, orders=[give(run, OrderKind.BAN, peer=OWNER.id)])
        for _ in range(12):
            commit(run, metrics={"reward": 9.0, "eval_reward": 9.0})
        assert reader.ledger.refresh() and not reader.ledger.refresh()
        assert reader.state == run.state and reader.state.banned

        run.ledger.append(
            Certificate.of(parent.build_order_commit(sign_recovery(parent, TRAINER.id, OWNER)), TRAINER)
        )
        while run.state.step < 31:
            commit(run, metrics={"reward": 1.0})
        assert reader.ledger.refresh() and reader.state == run.state and not reader.state.banned
        assert build_series(reader, 4).lines["reward"] == Line(steps=[3, 11, 19, 27], values=[1.0] * 4)
        assert read_totals(reader).eval_reward == 1.0


def test_reading_history_loads_no_model_library():
    code = (
        "import sys, rollswarm.node.monitor.series, rollswarm.node.monitor.archive;"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
