"""A node that leaves a run, as its peers and its user see it."""

import asyncio
import signal
import sys
from contextlib import suppress

import pytest

from kit.nodes import TIMEOUT
from kit.runs import REWARDS, write_run
from rollswarm.node.api import settings_restored
from rollswarm.node.commands.train import train
from rollswarm.node.config.settings import read_settings
from rollswarm.node.peer.options import Options
from rollswarm.node.report.activity import Activity
from rollswarm.node.report.live import LEARNER_STATUS
from rollswarm.node.run.invite import Invite
from rollswarm.node.run.protocol import LEDGER, LedgerRequest, ManifestRequest
from rollswarm.swarm.errors import Unreachable

pytestmark = pytest.mark.slow

HANGS_WHEN_TOLD = """
import pathlib, threading

def hanging(completion_ids, **kwargs):
    if pathlib.Path(__file__).with_name("hang").exists():
        pathlib.Path(__file__).with_name("hanging").touch()
        threading.Event().wait()
    return low(completion_ids)
"""


@pytest.mark.parametrize("role", ["worker", "relay", "trainer", "learner"])
async def test_a_leaving_node_serves_its_ledger_as_long_as_peers_can_call(
    nodes, peer, tmp_path, model_folder, role
):
    owner, home = tmp_path / "owner", tmp_path / "joiner"
    sections = {"share": {}} if role == "learner" else {}
    run_file = write_run(tmp_path / "run", model_folder, training={"steps": 100_000}, **sections)
    invite = nodes.train(run_file, owner).invite(owner)
    arguments = ("--run", run_file) if role in ("trainer", "learner") else ()
    program = (sys.executable, "-m", "kit.programs.lingering_node")
    joiner = nodes.join(invite, home, "--role", role, *arguments, program=program)
    own_invite, joiner_id = Invite.parse(joiner.invite(home)), nodes.id(home)
    if role == "trainer":
        assert "Warning: without --role" in nodes.run("admit", owner, joiner_id)

    caller = await peer()
    await caller.dial(next(seed for seed in own_invite.seeds if seed.peer == joiner_id))

    async def first_commits():
        """The first commit of every chain that the joiner serves, or none if one is not to be had."""
        with suppress(Unreachable, IndexError):
            chains = [own_invite.run]
            if role == "learner":
                chains.append(
                    (await caller.call(joiner_id, LEARNER_STATUS, ManifestRequest(run=chains[0]))).chain
                )
            requests = [LedgerRequest(chain=chain, start=0) for chain in chains]
            return [(await caller.call(joiner_id, LEDGER, request)).certificates[0] for request in requests]
        return []

    async with asyncio.timeout(TIMEOUT):
        while not (before := await first_commits()):
            await asyncio.sleep(0.1)

    joiner.signal(signal.SIGTERM)
    joiner.says("Only the transport is left.")
    assert await first_commits() == before
    assert "Traceback" not in (home / "node.log").read_text()


def test_a_learner_that_holds_a_mirror_stops_without_waiting_for_its_step(nodes, tmp_path, model_folder):
    owner, home = tmp_path / "owner", tmp_path / "joiner"
    settings = {"reward": "rewards.py:hanging", "rewards": REWARDS + HANGS_WHEN_TOLD, "share": {}}
    settings |= {"training": {"steps": 100_000}, "[rewards]": {"timeout": 10 * TIMEOUT}}
    invite = nodes.train(write_run(tmp_path / "run", model_folder, **settings), owner).invite(owner)
    run_file = write_run(tmp_path / "own", model_folder, **settings)
    joiner = nodes.join(invite, home, "--role", "learner", "--run", run_file)
    joiner.says("Met ")
    run_file.with_name("hang").touch()
    joiner.until(run_file.with_name("hanging").exists, "its reward to hang")
    joiner.until(lambda: list(home.glob("mirrors/*")), "a mirror")

    joiner.signal(signal.SIGTERM)
    joiner.ends(143)
    assert not list(home.glob("mirrors/*"))


async def test_a_finished_learner_still_has_its_last_card_for_a_dashboard(tmp_path, model_folder):
    settings = read_settings(write_run(tmp_path, model_folder, share={}, training={"steps": 1}))
    members = []
    with settings_restored():
        await train(settings, tmp_path, tmp_path / "home", Options(watchers=[members.append]), Activity())
    [node] = members
    card = await node.call(node.id, LEARNER_STATUS, ManifestRequest(run=node.run.swarm))
    assert (card.step, card.finished) == (1, True)
