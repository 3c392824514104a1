"""Who may take part: private runs, the owner's orders, and bans."""

import json
import signal

import pytest

from kit.nodes import metrics
from kit.runs import write_run
from rollswarm.node.records import Answer
from rollswarm.node.rollouts.protocol import ANSWER, LEASE, LeaseRequest
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.invite import Invite
from rollswarm.node.run.protocol import LEDGER, MANIFEST, NEWEST_SNAPSHOT, LedgerRequest, ManifestRequest
from rollswarm.swarm import Identity
from rollswarm.swarm.broadcast.fetcher import Broadcast
from rollswarm.swarm.broadcast.store import ShardStore
from rollswarm.swarm.errors import Refused, Unreachable
from rollswarm.swarm.transport.transport import open_transport

pytestmark = pytest.mark.slow

ENDLESS = {"steps": 10_000, "groups_per_step": 2}


def peers_of(nodes, target, *arguments):
    return {peer["id"]: peer for peer in nodes.status(target, *arguments)["peers"]}


async def assert_gets_nothing(key, home, trainer_home):
    """Of the node in `home`: the manifest, the ledger, weights, rollouts, and a lease if it has any."""
    invite = Invite.parse(Folder(home).invite.read_text())
    with Folder(trainer_home).current_run() as run:
        blobs = (run.manifest.model.weights, run.ledger.commit_of(1).patch, run.ledger.commit_of(1).batch)
    requests = [
        (MANIFEST, ManifestRequest(run=invite.run)),
        (LEDGER, LedgerRequest(chain=invite.run, start=0)),
        (NEWEST_SNAPSHOT, ManifestRequest(run=invite.run)),
    ]
    if home == trainer_home:
        answer = Answer(lease=bytes(32), completions=()).sign(key)
        requests += [(LEASE, LeaseRequest(run=invite.run, rows=1)), (ANSWER, answer)]
    async with open_transport(key) as network:
        await network.dial(seed := invite.seeds[0])
        for rpc, request in requests:
            with pytest.raises(Refused, match="the run is private"):
                await network.call(seed.peer, rpc, request)
        with pytest.raises(Unreachable, match="the run is private"):
            await Broadcast(network, ShardStore(home.parent / "loot")).fetch(blobs, [seed.peer])
        assert not (home.parent / "loot").exists()


async def test_a_private_run_is_for_those_whom_its_owner_admits(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, training=ENDLESS, access={"private": True})
    home, guest = tmp_path / "trainer", tmp_path / "guest"
    trainer = nodes.train(run_file, home)
    worker, guest_id = nodes.join(invite := trainer.invite(home), guest), nodes.id(guest)
    worker.says(f"rollswarm admit TARGET {guest_id} --role worker")
    assert not list(guest.glob("runs/*"))

    assert "not the key of this run's owner" in nodes.run(
        "admit", home, guest_id, "--role", "worker", "--key", guest / "node.key", status=1
    )
    admitted = nodes.run("admit", invite, guest_id, "--role", "worker", "--key", home / "owner.key")
    assert "Admitted as a worker" in admitted and "Warning" not in admitted
    worker.until(lambda: len(metrics(guest)) > 2, "two steps")
    for asked in (home, guest):
        await assert_gets_nothing(Identity(), asked, home)
    assert peers_of(nodes, invite, "--key", home / "owner.key")[guest_id]["accepted"] > 0

    nodes.run("ban", home, guest_id)
    assert "This node is banned from the run (by the owner)" in worker.ends(77)
    nodes.run("unban", home, guest_id)
    nodes.run("revoke", home, guest_id)
    await assert_gets_nothing(Folder(guest).identity(), home, home)
    assert not peers_of(nodes, home)[guest_id]["admitted"]


def test_a_cheat_is_banned_with_evidence_and_the_owner_bans_and_unbans(nodes, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, training=ENDLESS)
    home, honest = tmp_path / "trainer", tmp_path / "honest"
    trainer = nodes.train(run_file, home)
    cheater = nodes.misbehave("int8", invite := trainer.invite(home), tmp_path / "cheater")
    assert "This node is banned from the run (wrong_weights)" in cheater.ends()

    worker, worker_id = nodes.join(invite, honest), nodes.id(honest)
    worker.until(lambda: len(metrics(honest)) > 2, "two steps")
    nodes.run("ban", home, worker_id)
    assert "This node is banned from the run (by the owner)" in worker.ends(77)
    # The trainer may commit one more step, from groups that it had verified before the ban.
    own, trainers = peers_of(nodes, honest), peers_of(nodes, home)
    trainers[worker_id]["accepted"] = ENDLESS["groups_per_step"] * nodes.status(honest)["step"]
    assert own == trainers, "a worker's own counts are the ledger's, as far as it followed"

    found = json.loads(nodes.run("audit", invite, "--steps", "1-2", "--json", "--threads", 1))
    assert (found["rollouts"], found["bans"], found["altered"], found["unchecked"]) == ([1, 2], 1, [], {})

    trainer.signal(signal.SIGTERM)
    trainer.ends(143)
    nodes.run("unban", home, worker_id)
    assert "is not banned" in nodes.run("unban", home, worker_id, status=1)
    before = peers_of(nodes, home)[worker_id]["accepted"]
    write_run(tmp_path / "run", model_folder, training=ENDLESS | {"steps": len(metrics(home)) + 1})
    trainer, worker = nodes.train(run_file, home), nodes.join(invite, honest)
    trainer.ends()
    [own_row] = (line.split() for line in worker.ends().splitlines() if "(this node)" in line)
    peers = peers_of(nodes, home)
    assert own_row[0] == worker_id and int(own_row[4]) == peers[worker_id]["accepted"] == before + 4
    assert [peer["banned"] for peer in peers.values() if peer["banned"]] == ["wrong_weights"]

    Folder(home).metrics.write_text(Folder(home).metrics.read_text().replace('"lag": 0', '"lag": 7'))
    assert "ALTERED, step 1: " in nodes.run("audit", home, "--steps", "none", "--threads", 1, status=1)
