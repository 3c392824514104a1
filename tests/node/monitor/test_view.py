"""The panels of a folder's ledger, as a view keeps them."""

import asyncio

import pytest

from kit.runs import OWNER, commit, manifest
from rollswarm.node.errors import TransientError
from rollswarm.node.monitor.view import PANEL_CACHE_SECONDS, RunView
from rollswarm.node.peer import observer
from rollswarm.node.records import CommitKind, Order, OrderKind
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.manifest import Manifest


@pytest.fixture
def run(tmp_path):
    model = manifest().open(Manifest).model.model_copy(update={"name": "/home/ada/tiny/", "is_local": True})
    with Folder(tmp_path).add_run(manifest(model)) as run:
        run.ledger.disable_durability()
        commit(run)
        commit(run, metrics={"reward": 0.5, "time/learning": 3.0, "committed_at": 1.0})
        yield run


def test_a_panel_is_made_once_until_time_passes_or_the_ledger_moves(run):
    now = 0.0
    view = RunView(run, clock=lambda: now)
    first = view.peers(private=False)
    assert view.peers(private=False).encoded is first.encoded and view.peers(private=True) is not first
    assert [view.overview(private=private).viewer.is_public for private in (True, False)] == [False, True]
    now += PANEL_CACHE_SECONDS
    assert view.peers(private=False) is not first and view.overview(private=False).step == 1
    commit(run)
    assert view.overview(private=False).step == 2


def test_the_tiles_are_of_the_step_shown_though_another_is_committed_during_the_read(run, monkeypatch):
    def commit_once_and_read_credit():
        monkeypatch.undo()
        commit(run, metrics={"reward": 0.9})
        return run.ledger.credit()

    view = RunView(run)
    monkeypatch.setattr(run.ledger, "credit", commit_once_and_read_credit)
    overviews = [view.overview(private=False) for _ in range(2)]
    assert [(overview.step, overview.reward) for overview in overviews] == [(1, 0.5), (2, 0.9)]


def test_the_height_changes_with_the_charts_when_another_process_has_written_ahead(run, tmp_path):
    with Folder(tmp_path).find_run(run.id) as reader:
        view = RunView(reader)
        reader.ledger.refresh()
        commit(run, metrics={"reward": 0.9})

        def shown():
            return view.overview(private=False).height, view.series().lines["reward"].values

        assert shown() == (1, [0.5])
        reader.ledger.refresh()
        assert shown() == (2, [0.5, 0.9])


def test_a_row_of_orders_leaves_the_last_steps_metrics(run):
    for sequence, kind in enumerate([OrderKind.PAUSE, OrderKind.RESUME] * 20, 1):
        commit(run, CommitKind.ORDER, orders=[Order(run=run.id, sequence=sequence, kind=kind).sign(OWNER)])
    overview = (view := RunView(run)).overview(private=False)
    assert (overview.reward, overview.height) == (0.5, 41) and overview.seconds_since_step > 0
    assert view.trainers(private=False).step_seconds == {"learning": 3.0}


def test_a_local_model_is_named_without_its_path(run):
    assert RunView(run).overview(private=False).model == "tiny"


async def test_a_swarm_out_of_reach_is_worth_another_try(monkeypatch):
    monkeypatch.setattr(observer, "PROGRESS_TIMEOUT", 0)
    with pytest.raises(TransientError, match="Gave up"):
        await observer.with_progress_timeout(asyncio.Event().wait(), Activity())
