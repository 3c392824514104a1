"""A node that leaves a run, as its peers see it."""

import asyncio
import signal
import sys
from contextlib import suppress

import pytest

from kit.nodes import PATIENCE
from kit.runs import write_run
from rollswarm.node.run.invite import Invite
from rollswarm.node.run.sync import LEDGER, LedgerRequest
from rollswarm.swarm.errors import Unreachable


@pytest.mark.parametrize("role", ["worker", "relay", "trainer", "learner"])
async def test_a_leaving_node_serves_its_ledger_as_long_as_peers_can_call(
    nodes, peer, tmp_path, model_folder, role
):
    owner, home = tmp_path / "owner", tmp_path / "joiner"
    sections = {"share": {}} if role == "learner" else {}
    run_file = write_run(tmp_path / "run", model_folder, training={"steps": 100_000}, **sections)
    invite = nodes.train(run_file, owner).invite(owner)
    arguments = ("--run", run_file) if role in ("trainer", "learner") else ()
    program = (sys.executable, "-m", "kit.lingering_node")
    joiner = nodes.join(invite, home, "--role", role, *arguments, program=program)
    own_invite, joiner_id = Invite.parse(joiner.invite(home)), nodes.id(home)
    if role == "trainer":
        nodes.run("admit", owner, joiner_id)

    caller = await peer()
    await caller.dial(next(seed for seed in own_invite.seeds if seed.peer == joiner_id))
    request = LedgerRequest(chain=own_invite.run, start=0)

    async def served_commits():
        with suppress(Unreachable):
            return (await caller.call(joiner_id, LEDGER, request)).certificates
        return ()

    async with asyncio.timeout(PATIENCE):
        while not (before := await served_commits()):
            await asyncio.sleep(0.1)

    joiner.signal(signal.SIGTERM)
    joiner.says("Only the transport is left.")
    assert (await served_commits())[: len(before)] == before
    assert "Traceback" not in (home / "node.log").read_text()
