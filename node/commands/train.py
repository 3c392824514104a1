"""`rollswarm train`: creating or resuming a run, as its owner and first trainer, with local workers.

`train` does what needs no network: it loads the tasks and opens the run. `_OwnerNode.train` then goes online
and hands over to `Trainer`.
"""

import shlex
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...swarm.broadcast.store import MissingShard
from ...swarm.wire import derive
from ..config.settings import Settings
from ..errors import NodeError
from ..lifecycle import supervise
from ..owner import orders
from ..peer.connection import Connection, show_invite_scope
from ..peer.listening import local_dial_address
from ..peer.node import Node
from ..peer.opening import OpenNode, open_node
from ..peer.options import Options
from ..peer.resources import resource_limits
from ..peer.version_fetcher import VersionFetcher
from ..planning.sharing import SharedMachine
from ..policy.compute import Compute, available_cores, enable_determinism
from ..policy.loading import quiet_libraries
from ..ranks.coordinator import RankCoordinator
from ..ranks.launch import single_process_error
from ..recipe import Recipe, Verification
from ..records import OrderKind
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite, invite_scope_warning
from ..tasks.suite import TaskSuite
from ..trainer.startup import take_later_commits
from ..trainer.trainer import Trainer
from ..training.context import TrainingContext, import_context
from ..training.held_out import rewording_warning
from ..worker.worker import EngineConfig
from .estimate import require_new_run_fits
from .join_learner import train_as_first_learner
from .local_workers import LocalWorkers, WorkerKind


async def train(
    settings: Settings,
    config_folder: Path,
    home: Path,
    options: Options,
    activity: Activity,
    workers: Sequence[WorkerKind] = (),
    *,
    await_workers: bool = False,
    python_objects: Mapping[str, Any] | None = None,
    saved_ns: int = 0,
) -> None:
    """Create or resume the run in the folder `home`, and return after its last step.

    Args:
        config_folder: The folder that paths in `settings` are relative to.
        workers: The local workers to start. A share run has none.
        await_workers: Whether to issue no lease until all of them can ask for one.
        python_objects: The functions and data that names in `settings` stand for, from a `RunConfig`.
        saved_ns: When the run file was last written, or 0 if there is none.
    """
    if settings.mode == "share":
        if options.coordinator is not None:
            raise single_process_error("A share run's learner")
        await train_as_first_learner(settings, config_folder, home, options, activity, python_objects)
        return
    compute = Compute(options.device, options.threads)
    # Called for its errors: engine flags that a local worker cannot use should fail before any slow work.
    EngineConfig.from_options(options, compute.device, home)
    enable_determinism()
    quiet_libraries()
    ranks = options.coordinator.size if options.coordinator else 1
    honest_workers = workers.count(WorkerKind.HONEST)
    machine = await compute(SharedMachine.of, compute.device, options.caps, honest_workers, ranks)
    if ranks == 1 and Folder(home).load_state().run is None:
        await compute(require_new_run_fits, settings, config_folder, machine, activity)
    activity.doing("reading the tasks and rewards")
    suite = await compute(TaskSuite.load, settings, config_folder, python_objects)
    with (
        closing(suite),
        open_node(home, "trainer", options, activity) as opened,
        resource_limits(compute, options.caps),
    ):
        folder = opened.folder
        local_workers = LocalWorkers(folder, activity)
        async with local_workers.prestart(len(workers)):
            run, context = await compute(
                _open_or_create_run,
                folder,
                suite,
                config_folder,
                compute,
                activity,
                options.coordinator,
                machine,
            )
            with run:
                owner = _OwnerNode(
                    opened=opened,
                    run=run,
                    suite=suite,
                    context=context,
                    compute=compute,
                    machine=machine,
                    local_workers=local_workers,
                    workers=workers,
                    await_workers=await_workers,
                    saved_ns=saved_ns,
                )
                await opened.run_online(run.id, owner.train)


@dataclass(frozen=True)
class _OwnerNode:
    """The owner's node, with its run open, ready to go online."""

    opened: OpenNode
    run: Run
    suite: TaskSuite
    context: TrainingContext | None
    """None if the tokenizer is damaged, and must first be fetched from peers."""
    compute: Compute
    machine: SharedMachine
    local_workers: LocalWorkers
    workers: Sequence[WorkerKind]
    await_workers: bool
    saved_ns: int

    async def train(self, connection: Connection) -> None:
        """Catch up with peers, apply any edit of the run file, and train until the run ends."""
        run = self.run
        folder = self.opened.folder
        options = self.opened.options
        activity = self.opened.activity
        settings = self.suite.settings

        node = self.opened.attach(run, connection)
        await take_later_commits(node)  # An amendment must build on the run as its peers know it.
        context = self.context or await node.blobs.with_repair(
            lambda: self.compute(
                _prepare_context, run, self.suite, self.compute, activity, options.coordinator, self.machine
            )
        )
        recipe = await _choose_recipe(
            node, folder, self.suite, self.saved_ns, lambda: self._calibrate_new_numerics(node, context)
        )
        amendment = orders.prepare_amendment(run, settings.model, settings.lora, recipe, folder.owner_key)
        trainer = Trainer(node, folder.identity(), context, self.compute, options)
        _report_start(run, folder, self.suite, amendment, activity)
        if choices := context.policy.plan.choices:
            activity.note(f"This trainer keeps {' and '.join(choices)}.")

        workers = () if run.state.ended and amendment is None else self.workers
        worker_options = _local_worker_options(self.compute, options, len(workers))
        worker_caps = self.machine.worker_limits(context.policy.shape, context.workload)
        options_by_kind = {
            WorkerKind.HONEST: replace(worker_options, caps=worker_caps),
            WorkerKind.WRONG_WEIGHTS: replace(worker_options, device="cpu"),  # It holds the weights twice.
        }
        pending_orders = [amendment.order] if amendment else []
        if recipe.access.private:
            worker_folders = map(self.local_workers.home, range(1, len(workers) + 1))
            worker_ids = [worker_folder.identity().id for worker_folder in worker_folders]
            pending_orders += _admission_orders(run, folder, worker_ids)
        _show_invite(connection, run, recipe.access.private, activity)

        local_address = local_dial_address(connection.listening[0], node.id)
        local_invite = Invite(run=run.id, addresses=(str(local_address),))
        await supervise(
            trainer.train(pending_orders, await_workers=len(workers) if self.await_workers else 0),
            _show_invite_once_public(connection),
            *(
                self.local_workers.keep_running(
                    number, kind, local_invite, options_by_kind[kind], trainer.eval_queue
                )
                for number, kind in enumerate(workers, 1)
            ),
        )

    async def _calibrate_new_numerics(self, node: Node, context: TrainingContext) -> Verification:
        """Calibrate the run file's numerics on the run's last version, which peers may have to send first."""
        run = self.run
        settings = self.suite.settings
        # An amendment that would be refused should fail before any slow work.
        orders.diff_settings(run, settings.model, settings.lora, orders.requested_recipe(run, self.suite))
        fetcher = VersionFetcher(node)
        step = max(run.state.step, 0)
        while not await fetcher.fetch_version(min(run.snapshots.step, step), step):
            await node.connection.wait_to_retry()
        return await node.blobs.with_repair(
            lambda: self.compute(context.amended_verification, run, node.activity)
        )


def _report_start(
    run: Run, folder: Folder, suite: TaskSuite, amendment: orders.Amendment | None, activity: Activity
) -> None:
    """Tell the user what the run file changes, or that the run has ended or is paused."""
    if amendment is not None:
        for difference in amendment.differences:
            activity.note(f"Amending {difference}")
        if warning := rewording_warning(run, suite):
            activity.warn(warning)
    elif run.state.ended:
        activity.note(f"This run ended at step {run.state.step}. Raise training.steps to continue.")
    if run.state.paused:
        activity.warn("The owner has paused this run, and restarting does not resume it. This does:")
        activity.command(f"rollswarm resume {shlex.quote(str(folder.path))}")


async def _choose_recipe(
    node: Node,
    folder: Folder,
    suite: TaskSuite,
    saved_ns: int,
    calibrate: Callable[[], Awaitable[Verification]],
) -> Recipe:
    """Return the run file's recipe if the file has been edited since it was last in effect, else the run's.

    That way a plain restart, as after a crash, does not undo `rollswarm amend`. `calibrate` is called if the
    edited file changes the numerics.
    """
    run = node.run
    settings = suite.settings
    recipe = orders.requested_recipe(run, suite)
    as_written = suite.recipe(settings.verification.with_defaults(run.manifest.recipe.verification))
    digest = derive(repr(as_written.model_dump(exclude_defaults=True)), saved_ns).hex()
    if digest == folder.load_state().run_file and not suite.config_mismatch(run.state.recipe):
        if recipe != run.state.recipe:
            node.activity.note(
                "The run keeps the settings of its last amendment, since the run file has not been edited. "
                "To go back to the file's, use `rollswarm amend`."
            )
        return run.state.recipe
    if orders.changes_numerics(run, suite):
        recipe = orders.requested_recipe(run, suite, await calibrate())

    is_remembered = False

    def remember_once_in_effect() -> None:
        nonlocal is_remembered
        if not is_remembered and run.state.recipe == recipe:
            is_remembered = True
            folder.update_state(run_file=digest)

    remember_once_in_effect()
    node.ledger_sync.subscribe(lambda _change: remember_once_in_effect())
    return recipe


def _open_or_create_run(
    folder: Folder,
    suite: TaskSuite,
    config_folder: Path,
    compute: Compute,
    activity: Activity,
    coordinator: RankCoordinator | None,
    machine: SharedMachine,
) -> tuple[Run, TrainingContext | None]:
    """Open the folder's run, or create one once every prompt is known to fit the model.

    The context is None if the tokenizer is damaged, and must first be fetched from peers. Runs on the model
    thread.
    """
    if folder.load_state().run is not None:
        run = folder.current_run(may_rebuild=True)
        if folder.identity().id not in run.state.trainers and not run.ledger.is_behind:
            raise NodeError(
                f"{folder.path}/node.key is not the key of one of this run's trainers. Restore that key, or "
                "have the owner admit it and come back with `rollswarm join --role trainer`."
            )
        try:
            return run, _prepare_context(run, suite, compute, activity, coordinator, machine)
        except MissingShard:
            return run, None
    shards = folder.fresh_shards()
    model, context = import_context(
        suite, config_folder, shards, compute.device, activity, coordinator, machine.plan_trainer
    )
    for slow_path in context.slow_paths():
        activity.note(slow_path)
    recipe = context.suite.recipe(context.initial_verification(activity))
    activity.doing("signing the manifest")
    return orders.create_run(folder, model, shards, recipe, context.probe()), context


def _prepare_context(
    run: Run,
    suite: TaskSuite,
    compute: Compute,
    activity: Activity,
    coordinator: RankCoordinator | None,
    machine: SharedMachine,
) -> TrainingContext:
    activity.doing("checking the prompts")
    suite = suite.with_default_max_tokens(run.state.recipe.sampling.max_tokens)
    return TrainingContext.prepare(
        suite, run.manifest.model, run.shards, compute.device, coordinator, machine.plan_trainer
    )


def _local_worker_options(compute: Compute, options: Options, workers: int) -> Options:
    """Build a local worker's options, with its share of the cores that the trainer leaves."""
    ranks = options.coordinator.group.launch.local_size if options.coordinator else 1
    spare_cores = available_cores() - ranks * compute.threads
    return Options(
        device=options.device,
        threads=max(spare_cores // max(workers, 1), 1),
        engine=options.engine,
        tensor_parallel=options.tensor_parallel,
        name=options.name,
    )


def _admission_orders(run: Run, folder: Folder, worker_ids: list[str]) -> list[orders.PendingOrder]:
    """Build the orders that admit local workers to a private run, for those that are not admitted yet."""

    def admit(worker: str) -> orders.PendingOrder:
        key = orders.load_owner_key(run, folder.owner_key, "Admitting a local worker to this private run")
        return lambda state: orders.sign_peer_order(state, OrderKind.ADMIT, worker, key, "worker")

    return [admit(worker) for worker in worker_ids if worker not in run.state.admitted]


def _show_invite(connection: Connection, run: Run, is_private: bool, activity: Activity) -> None:
    activity.note(f"Run {run.id.hex()[:12]} trains {run.manifest.model.name}. A volunteer joins it with:")
    activity.command(f"rollswarm join {connection.invite}")
    show_invite_scope(connection)
    if is_private:
        activity.note("The run is private: `rollswarm admit DIR PEER --role worker` lets a volunteer in.")


async def _show_invite_once_public(connection: Connection) -> None:
    """Show the invite again once it works over the internet, as when a router has forwarded a port."""
    if invite_scope_warning(connection.invite.seeds):
        await connection.discovery.changed.until(lambda: not invite_scope_warning(connection.invite.seeds))
        connection.activity.note("The run can now be joined over the internet, with:")
        connection.activity.command(f"rollswarm join {connection.invite}")
