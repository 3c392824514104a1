"""What a real trainer spends on a step, and what overlaps, with a real worker in the same process."""

import asyncio
import threading
from collections import Counter

import pytest

from kit import cheats
from kit.nodes import eventually, hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import REWARDS, write_run
from kit.tasks.episodes import write_game
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.one_pass import OnePassGradient
from rollswarm.node.optim.updater import Updater
from rollswarm.node.owner.orders import sign_recovery
from rollswarm.node.records import REJECTIONS, Ban, OrderKind
from rollswarm.node.report.activity import Phase
from rollswarm.node.rollouts import reputation
from rollswarm.node.run.state import Certificate
from rollswarm.node.tasks.episodes import sampler
from rollswarm.node.tasks.rewards import runner
from rollswarm.node.tasks.rewards.protocol import Outage
from rollswarm.node.tasks.suite import TaskSuite
from rollswarm.node.trainer.verifier import Verifier
from rollswarm.node.training import reward_retries
from rollswarm.swarm import Identity

STEPS = 4
GROUPS = 6
PATIENCE = 60


@pytest.fixture
def passes(monkeypatch):
    """Count, by step, the answers that are verified and the forward passes that verify or train."""
    counts = Counter()
    steps = []
    run_pack = Packer._run

    def during(owner, name, step_of):
        original = getattr(owner, name)

        def wrapped(self, subject, *rest):
            if isinstance(self, Verifier):
                assert self.packer.continued_size(1)  # Its probes run now, and are not counted.
                counts["answers", step_of(subject)] += 1
            steps.append(step_of(subject))
            try:
                return original(self, subject, *rest)
            finally:
                steps.pop()

        monkeypatch.setattr(owner, name, wrapped)

    def counted(*arguments):
        counts.update(("passes", step) for step in steps[-1:])  # A turn may interrupt a backward pass.
        return run_pack(*arguments)

    during(Verifier, "_check_proofs", lambda answer: answer.record.lease.slot.step)
    during(OnePassGradient, "add", lambda group: group.slot.step)
    monkeypatch.setattr(Packer, "_run", counted)
    return counts


def small_run(tmp_path, model_folder, **training):
    return write_run(tmp_path / "run", model_folder, training={"steps": STEPS, **training}, eval={"tasks": 0})


async def run_to_the_end(swarm, run_file):
    trainer = swarm.train(run_file)
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.ended)
    await swarm.stop()
    return trainer.folder.path


def assert_one_machines_policy(home, run_file):
    committed = hashes(home)
    assert committed == ReferenceTrainer(run_file, home.parent / "alone").train(until=len(committed) - 1)
    assert len(set(committed)) == len(committed)


async def test_junk_costs_one_forward_pass_and_a_good_group_one(
    swarm, tmp_path, model_folder, passes, monkeypatch
):
    monkeypatch.setattr(reputation, "FIRST_BACKOFF_SECONDS", 0.0)
    # As if there were another trusted worker, without which the trainer would do the job itself.
    monkeypatch.setattr(Verifier, "_should_regenerate", lambda *_: False)
    monkeypatch.setattr("rollswarm.node.rollouts.lease_table.LeaseTable.is_disputed", lambda *_: False)
    stream = TransformersEngine.stream
    forged = []

    def forge_one_of_the_last_step(engine, waiting, progress):
        for job, completions in stream(engine, waiting, progress):
            if passes["answers", STEPS - 1] and job.nonce in last_nonces and not forged:
                forged.append(job)
                [completions] = cheats.shifted([completions], 1.0)
            yield job, completions

    run_file = small_run(tmp_path, model_folder, max_lag=0)
    machine = ReferenceTrainer(run_file, tmp_path / "alone")
    expected = machine.train(until=STEPS)
    last_nonces = {machine.job(group.slot).nonce for group in machine.batch(STEPS).groups}
    passes.clear()
    monkeypatch.setattr(TransformersEngine, "stream", forge_one_of_the_last_step)
    home = await run_to_the_end(swarm, run_file)

    assert forged and hashes(home) == expected
    assert [passes["passes", step] for step in range(2, STEPS)] == [GROUPS] * (STEPS - 2)
    assert passes["passes", STEPS] == passes["answers", STEPS] > GROUPS


@pytest.mark.parametrize("max_lag", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_the_next_steps_passes_run_while_a_step_is_applied_and_saved(
    swarm, tmp_path, model_folder, passes, monkeypatch, max_lag
):
    learned = {step: threading.Event() for step in range(STEPS + 2)}
    overlaps = []

    def take_gradient(updater, one_pass, original=Updater.take_gradient):
        step = one_pass._groups[0].slot.step
        gradient = original(updater, one_pass)
        learned[step].set()
        return gradient

    def apply_gradient(updater, state, *rest, original=Updater.apply_gradient):
        if state.step + 1 == 2:
            overlaps.append(learned[3].wait(PATIENCE))
        return original(updater, state, *rest)

    def save_checkpoint(updater, original=Updater.save_checkpoint):
        if updater.step == 3:
            overlaps.append(learned[4].wait(PATIENCE))
        original(updater)

    run_file = small_run(tmp_path, model_folder, max_lag=max_lag)
    with monkeypatch.context() as patched:
        for function in (take_gradient, apply_gradient, save_checkpoint):
            patched.setattr(Updater, function.__name__, function)
        home = await run_to_the_end(swarm, run_file)

    assert overlaps == [True, True]
    assert passes["passes", STEPS] == GROUPS
    assert_one_machines_policy(home, run_file)
    timers = {"verifying", "learning", "waiting_for_workers", "scoring", "optimizing", "patching"}
    assert {f"time/{name}" for name in timers} <= {name for step in metrics(home) for name in step}


async def test_a_slow_reward_gets_every_group_even_with_no_room_for_their_graphs(
    swarm, tmp_path, model_folder, passes, monkeypatch
):
    monkeypatch.setattr(Packer, "spare_activation_bytes", 0)
    all_verified = threading.Event()
    batch_sizes = []

    def score(suite, work, *rest, original=TaskSuite.score):
        batch_sizes.append(len(work))
        assert all_verified.wait(PATIENCE)
        return original(suite, work, *rest)

    async def release():
        await eventually(lambda: passes["answers", 1] >= GROUPS)
        all_verified.set()

    run_file = small_run(tmp_path, model_folder, steps=1)
    monkeypatch.setattr(TaskSuite, "score", score)
    home, _ = await asyncio.gather(run_to_the_end(swarm, run_file), release())
    assert sum(batch_sizes) == GROUPS > len(batch_sizes)
    assert_one_machines_policy(home, run_file)


@pytest.mark.slow
async def test_an_episodes_turns_take_one_forward_pass_each(
    swarm, tmp_path, model_folder, passes, monkeypatch
):
    monkeypatch.setattr(sampler, "LINGER_SECONDS", PATIENCE)
    run_file = write_game(tmp_path / "run", model_folder, training={"steps": STEPS}, eval={"tasks": 0})
    home = await run_to_the_end(swarm, run_file)
    assert passes["passes", STEPS] == passes["answers", STEPS] > GROUPS
    assert_one_machines_policy(home, run_file)


@pytest.mark.slow
@pytest.mark.parametrize("off_policy", ["delayed", "corrected"])
async def test_episodes_that_advance_apart_leave_one_machines_policy(
    swarm, tmp_path, model_folder, monkeypatch, off_policy
):
    tables = {"training": {"off_policy": off_policy}, "loss": {"advantages": "turn"}}
    run_file = write_game(tmp_path / "run", model_folder, **tables)
    with monkeypatch.context() as patched:
        patched.setattr(sampler, "MAX_GROUP_SIZE", 3)  # No job holds a whole group of four.
        home = await run_to_the_end(swarm, run_file)
    assert_one_machines_policy(home, run_file)


@pytest.mark.slow
async def test_a_turn_whose_version_a_recovery_abandons_gets_no_verdict(
    swarm, tmp_path, model_folder, monkeypatch
):
    tables = {"training": {"steps": 10**6, "groups_per_step": 2}, "eval": {"tasks": 0}}
    owner = swarm.train(write_game(tmp_path / "run", model_folder, **tables))
    swarm.join_as_worker(await owner.invite())
    verify = Verifier.verify

    async def recover_first(verifier, answer, *rest):
        run, me = owner.node.run, owner.folder.identity()
        if answer.record.lease.slot.version >= 2 and not run.state.epoch:
            parent = run.ledger.state_before(run.ledger.commit_of(2).height)
            order = sign_recovery(parent, me.id, Identity.load(owner.folder.owner_key))
            owner.node.ledger_sync.append([Certificate.of(parent.build_order_commit(order), me)])
        return await verify(verifier, answer, *rest)

    monkeypatch.setattr(Verifier, "verify", recover_first)
    await owner.until(lambda state: state.epoch and state.step >= 3)
    refusals = {
        reason for commit in owner.commits() for credit in commit.contributions for reason in credit.rejected
    }
    assert not refusals & REJECTIONS


@pytest.mark.slow
async def test_the_corrected_gradient_leaves_one_machines_policy_too(swarm, tmp_path, model_folder):
    run_file = small_run(tmp_path, model_folder, off_policy="corrected")
    home = await run_to_the_end(swarm, run_file)
    assert_one_machines_policy(home, run_file)
    delayed = ReferenceTrainer(small_run(tmp_path / "other", model_folder), tmp_path / "delayed")
    assert delayed.train(until=STEPS)[-1] != hashes(home)[-1]


FAILING_REWARDS = """
import pathlib

def drops_one_task(completion_ids, level, **kwargs):
    first = pathlib.Path(__file__).with_name("first")
    if not first.exists():
        first.write_text(str(level[0]))
    if first.read_text() == str(level[0]):
        raise ConnectionResetError("the judge drops this task")
    return low(completion_ids)

def breaks(completion_ids, **kwargs):
    if pathlib.Path(__file__).with_name("broken").exists():
        raise ValueError("broken")
    return low(completion_ids)
"""


def run_with_reward(tmp_path, model_folder, name, steps):
    sections = {"training": {"steps": steps}, "eval": {"tasks": 0}}
    code = REWARDS + FAILING_REWARDS
    return write_run(tmp_path / "run", model_folder, reward=f"rewards.py:{name}", rewards=code, **sections)


@pytest.mark.slow
async def test_a_first_group_that_a_judge_drops_is_not_taken_for_an_outage(
    swarm, tmp_path, model_folder, monkeypatch
):
    monkeypatch.setattr(runner, "_SHORTCUT_SECONDS", 0.0)
    monkeypatch.setitem(reward_retries.OUTAGE_TIMEOUTS, Outage.FLAKY, 0.0)
    monkeypatch.setitem(reward_retries.OUTAGE_TIMEOUTS, Outage.NEVER_REACHED, 20.0)
    home = await run_to_the_end(swarm, run_with_reward(tmp_path, model_folder, "drops_one_task", 1))
    assert metrics(home)[1]["invalid_rewards"] == 4


@pytest.mark.slow
async def test_a_pause_stops_the_retries_of_a_reward_that_is_down(swarm, tmp_path, model_folder):
    trainer = swarm.train(run_with_reward(tmp_path, model_folder, "breaks", 1000))
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.step >= 1)
    (tmp_path / "run" / "broken").touch()
    await trainer.enters(Phase.WAITING_FOR_REWARD)
    await trainer.order(OrderKind.PAUSE)
    await eventually(lambda: not any("LocalStep" in repr(task.get_coro()) for task in asyncio.all_tasks()))
    (tmp_path / "run" / "broken").unlink()
    paused_at = trainer.node.run.state.step
    await trainer.order(OrderKind.RESUME)
    await trainer.until(lambda state: state.step > paused_at)


async def test_a_ban_that_is_proven_while_a_step_is_applied_follows_its_commit(
    swarm, tmp_path, model_folder, monkeypatch
):
    is_applying, is_proven = threading.Event(), threading.Event()

    def apply_gradient(updater, state, *rest, original=Updater.apply_gradient):
        if state.step == 0:
            is_applying.set()
            assert is_proven.wait(PATIENCE)
        return original(updater, state, *rest)

    async def ban_if_proven(verifier, lease, _verdict):
        if lease.slot.step == 1 or not is_applying.is_set() or is_proven.is_set():
            return None
        asyncio.get_running_loop().call_later(0.2, is_proven.set)  # Time for a ban to overtake the step.
        return Ban(peer=lease.worker, reason="wrong_weights", evidence=verifier.run.shards.write([b"proof"]))

    async def verify(verifier, answer, *rest, original=Verifier.verify):
        if answer.record.lease.slot.step == 2 and answer.record.is_trusted:
            await eventually(is_applying.is_set)
        return await original(verifier, answer, *rest)

    monkeypatch.setattr(Updater, "apply_gradient", apply_gradient)
    monkeypatch.setattr(Verifier, "_ban_if_proven", ban_if_proven)
    monkeypatch.setattr(Verifier, "verify", verify)
    trainer = swarm.train(small_run(tmp_path, model_folder))
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.banned)
    [ban_commit] = [commit for commit in trainer.commits() if commit.bans]
    assert ban_commit.step == 1
    credit = [entry for commit in trainer.commits() for entry in commit.contributions]
    assert sum(entry.accepted for entry in credit) == GROUPS
    assert sum(entry.rejected.get("banned", 0) for entry in credit) <= GROUPS
