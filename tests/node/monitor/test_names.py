"""Peers keep their names after they have left."""

import pytest

from kit.nodes import eventually
from kit.runs import TRAINER, commit, manifest
from rollswarm.node.lifecycle import supervise
from rollswarm.node.monitor import names as naming
from rollswarm.node.monitor.view import RunView
from rollswarm.node.records import Contribution
from rollswarm.node.report import peer_names
from rollswarm.node.report.live import LiveReports, TrainerReport, WorkerStatus
from rollswarm.node.report.peer_names import PeerNames
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.protocol import Profile
from rollswarm.swarm.identity import Identity

ANN, BOB, EVE = (Identity(bytes([number]) * 32).id for number in range(3))


@pytest.fixture
def run(tmp_path):
    with Folder(tmp_path).add_run(manifest()) as run:
        commit(run, contributions=tuple(Contribution(peer=peer, accepted=1) for peer in sorted([ANN, BOB])))
        yield run


def reports(*workers, **fields):
    return LiveReports({TRAINER.id: TrainerReport(workers=workers, **fields)})


async def test_a_later_dashboard_has_the_names_that_an_earlier_one_saw(run, monkeypatch):
    monkeypatch.setattr(naming, "SAVE_SECONDS", 0.01)
    ann = WorkerStatus(id=ANN, is_connected=True, profile=Profile(name="ann"))
    live = reports(ann, profile=Profile(name="owner"), names={BOB: "bob"})
    await supervise(eventually(PeerNames(run).read), naming.remember_names(PeerNames(run), lambda: live))
    view = RunView(run)
    shown = {row.id: row.claims.name for row in view.peers(private=False).peers}
    assert shown == {TRAINER.id: "owner", ANN: "ann", BOB: "bob"}
    assert [row.name for row in view.trainers(private=False).trainers] == ["owner"]


@pytest.mark.parametrize(
    ("profile", "name"), [(Profile(), "old"), (Profile(name="new"), "new"), (Profile(device="cpu"), None)]
)
def test_a_worker_that_returns_keeps_its_name_until_it_gives_another_or_none(run, profile, name):
    PeerNames(run).update({ANN: Profile(name="old")}, {})
    live = reports(WorkerStatus(id=ANN, is_connected=True, profile=profile))
    assert naming.current_names(PeerNames(run).read(), live).get(ANN) == name
    PeerNames(run).update({ANN: profile}, {})
    PeerNames(run).update({}, absent={ANN: "older"})
    assert naming.current_names(PeerNames(run).read(), reports(names={ANN: "older"})).get(ANN) == name


def test_new_keys_push_out_no_contributor_and_a_damaged_file_is_replaced(run, monkeypatch):
    monkeypatch.setattr(peer_names, "MAX_NAMES", 2)
    (run.path / "peer_names").write_text("[")
    PeerNames(run).update({peer: Profile(name="box") for peer in (EVE, ANN, "stranger", BOB)}, {})
    assert PeerNames(run).read() == {ANN: "box", BOB: "box"}
