"""`rollswarm join --role trainer`: joining a run as a further trainer, with a copy of the owner's files."""

from contextlib import closing
from functools import partial
from pathlib import Path

from ..config.settings import Settings
from ..errors import NodeError
from ..lifecycle import race, supervise
from ..owner.orders import revision_warning
from ..peer.connection import Connection
from ..peer.follower import LedgerFollower
from ..peer.ledger_sync import DRAIN_SECONDS
from ..peer.node import Node
from ..peer.opening import OpenNode, open_node
from ..peer.options import Options
from ..peer.resources import ADDRESS_NOTICE, resource_limits
from ..planning.footprint import Workload
from ..planning.machine import Machine
from ..planning.refusal import LeastNeed
from ..policy.compute import Compute, enable_determinism
from ..policy.loading import go_offline, import_from_hub_cache, model_shape, quiet_libraries
from ..recipe import Recipe
from ..report.about import show_about
from ..report.activity import Activity
from ..run.folder import LOG_DISK, Run
from ..run.invite import Invite
from ..run.releases import require_known_settings
from ..run.resources import format_size
from ..tasks.suite import TaskSuite
from ..trainer.startup import take_later_commits
from ..trainer.trainer import Trainer
from ..training.context import TrainingContext
from ..training.pruning import reserved_disk

_REFRESHES_BEFORE_HINT = 3
"""After so many rounds of discovery with peers but no manifest, the run may well be private."""


async def join_as_trainer(
    invite: Invite, settings: Settings, config_folder: Path, home: Path, options: Options, activity: Activity
) -> None:
    """Join a run as a trainer, once the owner admits this node, and train until the run ends.

    Only the tasks and rewards of `settings` are used, with paths relative to `config_folder`. Every other
    setting comes from the ledger.
    """
    compute = Compute(options.device, options.threads)
    enable_determinism()
    quiet_libraries()
    activity.doing("reading the tasks and rewards")
    suite = _CurrentSuite(await compute(TaskSuite.load, settings, config_folder), compute)
    go_offline()  # Not earlier, since our own tasks may be on the hub. The model's name is untrusted.
    with (
        closing(suite),
        open_node(home, "trainer", options, activity, invite) as opened,
        resource_limits(compute, options.caps),
    ):
        await opened.run_online(invite.run, partial(_join_and_train, opened, suite, compute))
    activity.note("The run has ended.")


class _CurrentSuite:
    """The owner of this trainer's task suite, which is replaced whenever it adopts the run's recipe."""

    def __init__(self, suite: TaskSuite, compute: Compute) -> None:
        self._suite = suite
        self._compute = compute

    async def adopt(self, recipe: Recipe) -> TaskSuite:
        """Return the suite for `recipe`. Any that was returned before is closed, and must not be used."""
        self._suite = await self._compute(self._suite.adopt_recipe, recipe)
        return self._suite

    def close(self) -> None:
        """Close the newest suite."""
        self._suite.close()


async def _join_and_train(
    opened: OpenNode, suite: _CurrentSuite, compute: Compute, connection: Connection
) -> None:
    """Fetch the run, wait to be admitted, download the model, and train."""
    folder = opened.folder
    options = opened.options
    activity = opened.activity

    run = await supervise(connection.open_run(folder), _hint_at_private_run(connection, activity))
    run.require_one_model()
    node = opened.attach(run, connection)
    machine = await compute(Machine.of, compute.device, options.caps)
    await compute(_check_and_report_resources, run, machine, options, activity)
    if folder.load_state().role == "trainer":
        await take_later_commits(node)
    if connection.network.id not in run.state.trainers and not await _wait_for_admission(node, suite):
        return
    folder.update_state(run=run.id.hex(), role="trainer")
    activity.note(
        f"Joined run {run.id.hex()[:12]} as the trainer {connection.network.id}, on {compute.device}."
    )

    model = run.manifest.model
    if run.shards.missing(model.weights):
        await compute(import_from_hub_cache, model, run.shards)
    await node.blobs.fetch(model.tokenizer, "the tokenizer")
    for blob in model.blobs:
        await node.blobs.fetch(blob, "the model")

    activity.doing("checking the prompts")
    run_suite = await suite.adopt(run.state.recipe)
    if warning := revision_warning(model, run_suite.settings.model.revision):
        activity.warn(warning)
    context = await node.blobs.with_repair(
        lambda: compute(
            TrainingContext.prepare,
            run_suite,
            model,
            run.shards,
            compute.device,
            options.coordinator,
            machine.plan_trainer,
        )
    )
    await Trainer(node, folder.identity(), context, compute, options).train(linger=DRAIN_SECONDS)


async def _hint_at_private_run(connection: Connection, activity: Activity) -> None:
    """Tell the user how to be admitted, if peers keep withholding the manifest."""
    discovery = connection.discovery
    await discovery.changed.until(
        lambda: discovery.neighbours and discovery.refresh_count > _REFRESHES_BEFORE_HINT
    )
    activity.note("If the run is private, its owner must first admit this node as a trainer, with:")
    activity.command(f"rollswarm admit DIR {connection.network.id} --role trainer")


def _check_and_report_resources(run: Run, machine: Machine, options: Options, activity: Activity) -> None:
    """Tell the user what training this run takes. Raises NodeError if --max-disk allows too little."""
    caps = options.caps
    model = run.manifest.model
    least_disk = reserved_disk(run) + sum(blob.size for blob in model.blobs) + LOG_DISK
    shape = model_shape(model)
    need = LeastNeed(machine, shape, Workload.of_run(run, shape))
    memory = need.sizes.device
    if caps.disk is not None and least_disk > caps.disk:
        raise NodeError(
            f"A trainer takes at least {format_size(least_disk)} of disk, and --max-disk allows "
            f"{format_size(caps.disk)}."
        )
    activity.note(
        f"The model is {model.name}: {format_size(model.weights.size)}. A trainer takes "
        f"{format_size(least_disk)} of disk and more with each step, and over {format_size(memory)} of "
        f"memory. {ADDRESS_NOTICE}"
    )
    if options.coordinator is None and not need.fits:
        activity.warn(need.lack())


async def _wait_for_admission(node: Node, suite: _CurrentSuite) -> bool:
    """Check that our files match the run's, and wait until the owner admits this node as a trainer.

    Returns False if the run ends first.
    """
    run = node.run
    own_id = node.id
    follower = LedgerFollower(node)

    async def check_and_wait() -> None:
        await node.ledger_sync.committed.until(lambda: node.ledger_sync.is_synced)
        recipe = run.state.recipe
        show_about(recipe, node.activity)
        require_known_settings(run)
        run_suite = await suite.adopt(recipe)
        if differences := run_suite.config_mismatch(recipe):
            raise NodeError(f"{differences} Get the owner's files, and start again.")
        if own_id not in run.state.trainers:
            node.activity.note("This node is not admitted as a trainer yet. The run's owner does that with:")
            node.activity.command(f"rollswarm admit DIR {own_id} --role trainer")
            node.activity.doing("waiting to be admitted as a trainer")
        await node.ledger_sync.committed.until(lambda: own_id in run.state.trainers)

    await supervise(race(check_and_wait(), follower.until_ended()), follower.run(parallel=3))
    return own_id in run.state.trainers and not run.state.ended
