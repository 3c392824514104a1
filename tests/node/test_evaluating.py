"""Evaluation beside training, in whole swarms. Scores are compared with those of one machine, afterwards."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from kit.nodes import hashes, metrics
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from kit.tasks.episodes import write_game
from rollswarm.node.commands import local_workers, train
from rollswarm.node.commands.local_workers import LocalWorkers, WorkerKind
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.updater import Updater
from rollswarm.node.owner.orders import requested_recipe
from rollswarm.node.peer.options import Options
from rollswarm.node.records import OrderKind
from rollswarm.node.report.activity import Activity, Phase
from rollswarm.node.run.folder import Folder
from rollswarm.node.trainer.eval_queue import EvalQueue
from rollswarm.node.trainer.evaluator import Evaluator
from rollswarm.node.training.evaluation import evaluate_blocking
from rollswarm.node.worker.evaluation import EvalAssignment
from rollswarm.node.worker.worker import Worker

SMALL = {"groups_per_step": 2, "learning_rate": 1e-2}
ENDLESS = {"steps": 100_000, "groups_per_step": 2, "learning_rate": 1e-4}
SLOW_REWARD = '''
import time

def low(completion_ids, **kwargs):
    """Leaves the model thread idle between forward and backward passes, so that pieces run there."""
    time.sleep(0.25 if len(completion_ids) > 1 else 0)
    return [1 - sum(ids) / len(ids) / 300 for ids in completion_ids]
'''
DYING_WORKER = """
import os, pathlib, signal, sys

if "rollswarm.node.commands.local_worker_main" in sys.orig_argv:
    from rollswarm.node.worker.evaluation import EvalAssignment

    def die_once(self, *arguments, carry_out=EvalAssignment.carry_out):
        died = pathlib.Path(__file__).with_name("died")
        if self.piece.version.step == 2 and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return carry_out(self, *arguments)

    EvalAssignment.carry_out = die_once
"""


@pytest.fixture
def local(monkeypatch):
    """Makes the keys in `ids` local workers of each trainer, and notes who generates which step."""
    seen = SimpleNamespace(ids=[], asking=set(), by_workers=[], by_trainer=[], may_score=asyncio.Event())
    seen.may_score.set()
    carry_out, generate, sample = EvalAssignment.carry_out, Evaluator._generate, Evaluator._sample_and_score

    class Trainer(train.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for worker in seen.ids:
                self.eval_queue.add_worker(worker)

    def on_request(self, worker, holding, note=EvalQueue.on_lease_request):
        seen.asking.add(worker)
        note(self, worker, holding)

    def on_worker(self, *arguments):
        seen.by_workers.append((self.node.id, self.piece.version.step))
        return carry_out(self, *arguments)

    def on_trainer(self, context, version, *arguments):
        seen.by_trainer.append(version.step)
        return generate(self, context, version, *arguments)

    async def when_allowed(self, context, step, *arguments):
        if step:
            await seen.may_score.wait()
        return await sample(self, context, step, *arguments)

    monkeypatch.setattr(train, "Trainer", Trainer)
    monkeypatch.setattr(EvalQueue, "on_lease_request", on_request)
    monkeypatch.setattr(EvalAssignment, "carry_out", on_worker)
    monkeypatch.setattr(Evaluator, "_generate", on_trainer)
    monkeypatch.setattr(Evaluator, "_sample_and_score", when_allowed)
    return seen


def scores(home):
    return {line["step"]: line["eval_reward"] for line in metrics(home) if "eval_reward" in line}


def assert_equals_one_machine(run_file, home, evaluated):
    committed = hashes(home)
    machine = ReferenceTrainer(run_file, home.with_name("alone"))
    assert committed == machine.train(until=len(committed) - 1)
    expected = {}
    for step in evaluated:
        machine.versions.checkout(step)
        expected[step] = evaluate_blocking(machine.run, machine.context, step, Activity())["eval_reward"]
    assert scores(home) == expected
    assert len(set(expected.values())) > 1


@pytest.mark.parametrize("task", ["plain", pytest.param("episodes", marks=pytest.mark.slow)])
async def test_a_local_worker_evaluates_and_a_stranger_never_does(swarm, local, tmp_path, model_folder, task):
    write = write_game if task == "episodes" else write_run
    sections = {"training": {**SMALL, "steps": 5}, "eval": {"tasks": 10, "every": 2}}
    run_file = write(tmp_path / "run", model_folder, **sections)
    local.ids.append(Folder(tmp_path / "local").identity().id)
    local.may_score.clear()
    trainer = swarm.train(run_file)
    for name in ("local", "stranger"):
        swarm.join_as_worker(await trainer.invite(), name)
    await trainer.until(lambda _state: len(local.asking) == 2)
    local.may_score.set()
    await trainer.task

    assert_equals_one_machine(run_file, trainer.folder.path, [0, 2, 4, 5])
    assert {worker for worker, _ in local.by_workers} == set(local.ids)
    assert {step for _, step in local.by_workers} >= {2, 4, 5}
    assert set(local.by_trainer) <= {0}  # The worker may have been starting.
    commits = trainer.commits()
    assert [commit.step for commit in commits if "eval_reward" in commit.metrics] == [0, 5]
    assert [commit.late_score.step for commit in commits if commit.late_score] == [2, 4]


@pytest.mark.slow
async def test_a_worker_checks_its_arithmetic_only_while_its_engine_has_the_policys_version(
    swarm, local, tmp_path, model_folder, monkeypatch
):
    """vLLM and MLX keep their own copy of the weights, and an older one would fail the check."""
    refreshed, matches = [], []
    monkeypatch.setattr(Worker, "_refresh", lambda self, _: refreshed.append(self._policy.hash()))
    monkeypatch.setattr(
        Worker, "_choose_dtype", lambda self, _: matches.append(refreshed[-1:] == [self._policy.hash()])
    )
    run_file = write_run(tmp_path / "run", model_folder, training={**SMALL, "steps": 2})
    local.ids.append(Folder(tmp_path / "local").identity().id)
    trainer = swarm.train(run_file)
    swarm.join_as_worker(await trainer.invite(), "local")
    await trainer.task
    assert (local.ids[0], 2) in local.by_workers and all(matches)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 3])
async def test_a_trainer_without_a_local_worker_evaluates_and_trains_the_same(
    swarm, local, tmp_path, model_folder, every, monkeypatch
):
    gradients, graphs_beside_engine = [], []

    def new_gradient(self, step, new=Updater.new_one_pass_gradient):
        gradients.append(new(self, step))
        return gradients[-1]

    def engine(self, *arguments, open_engine=Packer.engine):
        graphs_beside_engine.extend(slot for gradient in gradients for slot in gradient._graphs)
        return open_engine(self, *arguments)

    monkeypatch.setattr(Updater, "new_one_pass_gradient", new_gradient)
    monkeypatch.setattr(Packer, "engine", engine)
    sections = {"training": {**SMALL, "steps": 7}, "eval": {"tasks": 10, "every": every}}
    run_file = write_run(tmp_path / "run", model_folder, rewards=SLOW_REWARD, **sections)
    trainer = swarm.train(run_file)
    worker = swarm.join_as_worker(await trainer.invite())
    await asyncio.gather(trainer.task, worker.task)
    assert not graphs_beside_engine, "a memory plan has room for graphs or for a KV cache, and not for both"
    assert_equals_one_machine(run_file, trainer.folder.path, sorted({*range(0, 7, every), 7}))
    assert not local.by_workers
    assert metrics(worker.folder.path) == metrics(trainer.folder.path)


@pytest.mark.slow
async def test_training_goes_on_until_the_next_evaluation_is_due_and_a_crash_loses_no_score(
    swarm, local, tmp_path, model_folder
):
    sections = {"training": {**SMALL, "steps": 7}, "eval": {"tasks": 10, "every": 3}}
    run_file = write_run(tmp_path / "run", model_folder, **sections)
    local.may_score.clear()
    trainer = swarm.train(run_file)
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.step == 5)
    await trainer.enters(Phase.EVALUATING)
    assert (trainer.node.run.state.step, trainer.node.run.state.awaited_score) == (5, 3)
    trainer.task.cancel()
    await asyncio.wait([trainer.task])
    local.may_score.set()
    await trainer.start().task
    assert_equals_one_machine(run_file, trainer.folder.path, [0, 3, 6, 7])


@pytest.mark.slow
async def test_a_pause_gives_the_awaited_score_up_and_later_steps_get_theirs(
    swarm, local, tmp_path, model_folder
):
    run_file = write_run(tmp_path / "run", model_folder, training=ENDLESS, eval={"every": 4})
    local.may_score.clear()
    trainer = swarm.train(run_file)
    swarm.join_as_worker(await trainer.invite())
    await trainer.until(lambda state: state.step == 7)
    await trainer.enters(Phase.EVALUATING)
    await trainer.order(OrderKind.PAUSE)
    assert len(metrics(trainer.folder.path)) == 8
    local.may_score.set()
    await trainer.order(OrderKind.RESUME)
    await trainer.until(lambda state: state.step >= 12)
    assert list(scores(trainer.folder.path))[:2] == [0, 8]


@pytest.mark.slow
async def test_a_new_leader_makes_up_the_score_of_one_that_is_gone(swarm, local, tmp_path, model_folder):
    run_file = write_run(tmp_path / "run", model_folder, training=ENDLESS, eval={"every": 3})
    local.may_score.clear()
    owner = swarm.train(run_file)
    invite = await owner.invite()
    others = [swarm.join_as_trainer(invite, run_file, name) for name in ("second", "third")]
    await owner.enters(Phase.WAITING_FOR_WORKERS)
    for trainer in others:
        await owner.order(OrderKind.ADMIT, peer=trainer.id, role="trainer")
    await owner.until(lambda state: len(state.voters) == 3)
    swarm.join_as_worker(invite)
    await others[0].until(lambda state: state.step >= 4)
    owner.task.cancel()
    await asyncio.wait([owner.task])
    local.may_score.set()
    await others[0].until(lambda state: state.step >= 9)
    await swarm.stop()
    commits = others[0].commits()
    assert [commit.late_score.step for commit in commits if commit.late_score][:2] == [3, 6]
    assert not any(commit.late_score and owner.id in commit.members for commit in commits)


@pytest.mark.slow
def test_the_train_command_evaluates_on_the_worker_that_it_starts(nodes, tmp_path, model_folder):
    sections = {"training": {**SMALL, "steps": 5}, "eval": {"tasks": 10, "every": 2}}
    run_file, home = write_run(tmp_path / "run", model_folder, **sections), tmp_path / "home"
    output = nodes.train(run_file, home, workers=1).ends()
    assert_equals_one_machine(run_file, home, [0, 2, 4, 5])
    assert not any(line.get("time/evaluating") for line in metrics(home)[1:])
    assert f"step 2/5  held out {scores(home)[2]:.2f}" in output
    assert nodes.status(home)["evaluation"]["step"] == 5
    nodes.run("audit", home)


@pytest.mark.slow
def test_a_local_worker_that_is_killed_with_a_piece_costs_no_score(nodes, tmp_path, model_folder):
    sections = {"training": {**SMALL, "steps": 5}, "eval": {"tasks": 10, "every": 2}}
    run_file, home = write_run(tmp_path / "run", model_folder, **sections), tmp_path / "home"
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(DYING_WORKER)
    nodes.train(run_file, home, workers=1, on=("env", f"PYTHONPATH={hooks}")).ends()
    assert (hooks / "died").exists()
    assert_equals_one_machine(run_file, home, [0, 2, 4, 5])


def test_a_new_run_is_evaluated_regularly_and_an_existing_one_keeps_what_it_has(tmp_path, model_folder):
    def machine(name, **evaluation):
        return ReferenceTrainer(
            write_run(tmp_path / name, model_folder, eval=evaluation), tmp_path / name / "home"
        )

    unset, never = machine("unset"), machine("never", every=0)
    assert (unset.run.state.recipe.eval.every, never.run.state.recipe.eval.every) == (20, 0)
    assert requested_recipe(never.run, unset.context.suite).eval.every == 0
    assert requested_recipe(unset.run, never.context.suite).eval.every == 0


@pytest.mark.parametrize("kind", [WorkerKind.HONEST, WorkerKind.WRONG_WEIGHTS])
async def test_only_an_honest_local_worker_may_evaluate_and_only_while_it_runs(tmp_path, monkeypatch, kind):
    queue, while_running = EvalQueue(lambda: 0.0), []

    async def start(_home):
        return nullcontext()

    async def run(*_):
        while_running.extend(queue.workers)
        return 0, ""

    monkeypatch.setattr(local_workers, "_start_process", start)
    monkeypatch.setattr(local_workers, "_run_process", run)
    workers = LocalWorkers(Folder(tmp_path), Activity())
    await workers.keep_running(1, kind, "invite", Options(), queue)
    assert while_running == ([workers.home(1).identity().id] if kind is WorkerKind.HONEST else [])
    assert not queue.workers
