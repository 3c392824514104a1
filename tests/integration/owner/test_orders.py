"""The owner pauses, rolls back, amends and resumes a run whose nodes are real processes."""

import asyncio
import signal

import pytest

from kit.nodes import eventually, hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError
from rollswarm.node.commands.amend import amend
from rollswarm.node.config.settings import read_settings
from rollswarm.node.owner.client import give_order, send_order
from rollswarm.node.peer.observer import observe
from rollswarm.node.records import OrderKind
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.invite import Invite
from rollswarm.swarm import Identity

TRAINING = {"steps": 100_000, "groups_per_step": 2, "learning_rate": 1e-4}


@pytest.mark.slow
def test_a_swarm_that_is_paused_rolled_back_and_restarted_equals_one_machine(nodes, model_folder, tmp_path):
    home, volunteer = tmp_path / "trainer", tmp_path / "worker"
    run_file = write_run(tmp_path / "run", model_folder, training=TRAINING)
    trainer = nodes.train(run_file, home)
    invite = trainer.invite(home)
    worker, owner = nodes.join(invite, volunteer), Identity.load(home / "owner.key")

    async def pause_twice(member):
        with pytest.raises(NodeError, match="not the key of this run's owner"):
            await send_order(member, Identity(), OrderKind.PAUSE)
        await eventually(lambda: len(metrics(home)) > 2)
        await send_order(member, owner, OrderKind.PAUSE)
        first = member.run.state.step
        await eventually(lambda: "The owner has paused the run" in worker.output)
        with pytest.raises(NodeError, match="paused already"):
            await send_order(member, owner, OrderKind.PAUSE)
        await send_order(member, owner, OrderKind.RESUME)
        await eventually(lambda: len(metrics(home)) > first + 2)
        await send_order(member, owner, OrderKind.PAUSE)
        return member.run.state.step

    paused = asyncio.run(observe(Invite.parse(invite), None, Activity(), pause_twice))
    old, last = hashes(home)[1], paused + 4
    assert f"step {paused + 1} has the weights of step 1" in nodes.run("rollback", home, 1)
    worker.says(f"This node holds version {paused + 1}, with the hash {old}.")
    assert f"{paused + 1} of 100,000, paused by the owner" in nodes.run("status", home)

    def amend_to(**sections):
        edited = write_run(tmp_path / "edited", model_folder, **sections)
        return amend(Folder(home), None, read_settings(edited), edited.parent, Activity())

    with pytest.raises(NodeError, match=r"rewards .* differ from the run's"):
        amend_to(training=TRAINING, reward="rewards.py:high")
    assert amend_to(training=TRAINING | {"steps": last}) == [f"training.steps: 100000 → {last}"]

    trainer.signal(signal.SIGKILL)
    trainer.process.wait()
    trainer = nodes.train(tmp_path / "edited" / "run.toml", home)
    trainer.says(f"rollswarm resume {home}")
    trainer.says(f"from the rollback of step {paused + 1} and 0 replayed")
    assert len(metrics(home)) == paused + 2
    give_order(Folder(home), None, Activity(), OrderKind.RESUME)
    trainer.ends()
    worker.ends()

    machine = ReferenceTrainer(run_file, tmp_path / "alone")
    machine.train(until=paused)
    machine.roll_back(1)
    assert hashes(home) == hashes(volunteer) == machine.train(until=last)
    assert len(set(hashes(home))) == last, "every step but the rollback must move the policy"
    assert metrics(volunteer)[paused + 1]["rolled_back_to"] == 1
