"""Whole swarms in one process, whose nodes crash at each phase of a step."""

import asyncio
import shutil

import pytest

from kit.nodes import hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.commands.export_rollouts import export_rollouts
from rollswarm.node.records import OrderKind
from rollswarm.node.report.activity import Activity, Phase
from rollswarm.node.rollouts import reputation

ENDLESS = {"steps": 100_000, "learning_rate": 1e-4}


@pytest.mark.parametrize("max_lag", [pytest.param(0, marks=pytest.mark.slow), 1])
async def test_crashes_of_the_trainer_and_the_worker_leave_the_policy_of_one_machine(
    swarm, tmp_path, model_folder, monkeypatch, max_lag
):
    monkeypatch.setattr(reputation, "ACTIVE_SECONDS", 1.0)  # The trainer misses a crashed worker sooner.
    phases = [Phase.SCORING, Phase.LEARNING, Phase.MAKING_PATCH, Phase.COMMITTING, Phase.APPLYING_STEP]
    run_file = write_run(tmp_path / "run", model_folder, training={**ENDLESS, "max_lag": max_lag})
    trainer = swarm.train(run_file)
    worker = swarm.join_as_worker(await trainer.invite())
    await worker.crash_at(Phase.GENERATING)
    await trainer.enters(Phase.WAITING_FOR_WORKERS)
    worker.start()
    for phase in (*phases, Phase.SAVING_CHECKPOINT):
        await trainer.crash_at(phase)
        step = trainer.commits()[-1].step
        await trainer.start().until(lambda state, step=step: state.step > step)
    await swarm.stop()

    committed = hashes(trainer.folder.path)
    assert committed == ReferenceTrainer(run_file, tmp_path / "alone").train(until=len(committed) - 1)
    assert len(set(committed)) == len(committed) > len(phases)


async def test_three_trainers_go_on_without_one_that_crashes_and_take_it_back(swarm, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, training=ENDLESS)
    owner = swarm.train(run_file)
    invite = await owner.invite()
    trainers = [owner, *(swarm.join_as_trainer(invite, run_file, name) for name in ("second", "third"))]
    await owner.enters(Phase.WAITING_FOR_WORKERS)
    for trainer in trainers[1:]:
        await owner.order(OrderKind.ADMIT, peer=trainer.id, role="trainer")
    await owner.until(lambda state: len(state.voters) == 3)
    swarm.join_as_worker(invite)

    async def step_by(members):
        ledger, start = members[0].node.run.ledger, members[0].node.run.state.step
        wanted = {member.id for member in members}
        await members[0].until(
            lambda state: state.step > start and set(ledger.commit_of(state.step).members) == wanted
        )

    await step_by(trainers)
    for victim, phase in ((owner, Phase.MAKING_PATCH), (trainers[2], Phase.ALL_REDUCING)):
        await victim.crash_at(phase)
        others = [trainer for trainer in trainers if trainer is not victim]
        await step_by(others)
        await step_by([*others, victim.start()])

    await asyncio.gather(owner.crash_at(Phase.LEARNING), trainers[2].crash_at(Phase.LEARNING))
    await trainers[1].enters(Phase.WAITING_FOR_QUORUM)
    await swarm.stop()

    ledgers = [trainer.commits() for trainer in trainers]
    longest = max(ledgers, key=len)
    assert all(ledger == longest[: len(ledger)] for ledger in ledgers)
    steps = [commit for commit in longest if commit.patch is not None]
    assert [commit.source.drawn for commit in steps] == [6 * commit.step for commit in steps]


async def test_a_paused_trainer_stays_paused_after_a_crash_and_serves_rollouts(swarm, tmp_path, model_folder):
    trainer = swarm.train(write_run(tmp_path / "run", model_folder, training=ENDLESS))
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.step >= 1)
    await trainer.order(OrderKind.PAUSE)
    paused_at = trainer.node.run.state.step
    await trainer.crash_at(Phase.PAUSED)
    await trainer.start().enters(Phase.PAUSED)
    assert trainer.node.run.state.step == paused_at
    await trainer.order(OrderKind.RESUME)
    await trainer.until(lambda state: state.step > paused_at)

    await trainer.order(OrderKind.PAUSE)
    run = trainer.node.run
    run.shards.discard([run.ledger.commit_of(1).batch])
    for name, target in {"invite": await trainer.invite(), "folder": trainer.folder}.items():
        written = await export_rollouts(target, None, tmp_path / f"{name}.jsonl", [1, 2], Activity())
        assert (written.rows, written.missing) == (24, {"not_held": [1]})
    assert (tmp_path / "invite.jsonl").read_text() == (tmp_path / "folder.jsonl").read_text()


async def test_a_learner_that_crashes_ends_with_the_policy_of_one_that_does_not(
    swarm, tmp_path, model_folder
):
    run_file = write_run(tmp_path / "run", model_folder, share={})
    steady = swarm.train(run_file, "steady")
    await steady.task
    (tmp_path / "crashing").mkdir()
    shutil.copy(steady.folder.key, tmp_path / "crashing")  # A learner's tasks follow from its key.
    crashing = swarm.train(run_file, "crashing")
    await crashing.crash_at(Phase.GENERATING)
    for phase in (Phase.LEARNING, Phase.MAKING_PATCH, Phase.SAVING_CHECKPOINT):
        await crashing.start(fails_at=phase).crashes()
    await crashing.start().task
    assert hashes(crashing.folder.path) == hashes(steady.folder.path)
    assert len(set(hashes(steady.folder.path))) == 5


async def test_a_learner_takes_groups_again_from_one_that_has_crashed(swarm, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, share={"wait_for": 1}, training=ENDLESS)
    first = swarm.train(run_file)
    second = swarm.join_as_learner(await first.invite(), run_file, "second")

    def has_shared_since(step):
        return any(line.get("shared_groups") for line in metrics(first.folder.path)[step + 1 :])

    await first.until(lambda _state: has_shared_since(0))
    await second.crash_at(Phase.LEARNING)
    await first.until(lambda state: not has_shared_since(state.step - 3))
    step = first.node.run.state.step
    second.start()
    await first.until(lambda _state: has_shared_since(step))
    credited = {
        credit.peer for commit in first.commits() for credit in commit.contributions if credit.accepted
    }
    assert credited == {first.id, second.id}
