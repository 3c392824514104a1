"""`rollswarm join`: joining a run as a worker, which generates rollouts."""

from functools import partial
from pathlib import Path

from ..errors import NodeError
from ..peer.connection import Connection
from ..peer.opening import OpenNode, open_node
from ..peer.options import Options
from ..peer.resources import ADDRESS_NOTICE, WorkerResources, resource_limits
from ..peer.step_log import PAUSED_MESSAGE
from ..policy.compute import Compute
from ..policy.loading import go_offline, quiet_libraries
from ..report.about import show_about
from ..report.activity import Activity
from ..run.invite import Invite
from ..run.releases import WORKER_SECTIONS, require_known_settings
from ..run.state import RunState
from ..worker.worker import EngineConfig, Worker, require_can_work


async def join_as_worker(
    invite: Invite, home: Path, options: Options, activity: Activity, engine: EngineConfig | None = None
) -> None:
    """Join a run as a worker, and generate rollouts until it ends.

    This takes over the process's logging, memory limit and access to the hub. `engine` overrides the
    inference engine that `options` would choose.
    """
    compute = Compute(options.device, options.threads)
    engine_config = engine or EngineConfig.from_options(options, compute.device, home)
    with open_node(home, "worker", options, activity, invite) as opened:
        quiet_libraries()
        go_offline()
        activity.note(ADDRESS_NOTICE)
        await opened.run_online(invite.run, partial(_join_and_work, opened, compute, engine_config))
    activity.note("The run has ended.")


async def _join_and_work(
    opened: OpenNode, compute: Compute, engine_config: EngineConfig, connection: Connection
) -> None:
    """Fetch the run's ledger, check that the run fits this machine, and work."""
    folder = opened.folder
    options = opened.options
    activity = opened.activity

    run = await connection.open_run(folder)
    run.require_one_model()
    folder.update_state(run=run.id.hex(), role="worker")
    activity.note(f"Joined run {run.id.hex()[:12]} as {connection.network.id}, on {compute.device}.")
    node = opened.attach(run, connection)
    if run.state.height >= 0:
        # Serve our commits at once: a trainer that has lost some refuses us until it has them again.
        await node.serve()
    known = run.state
    if known.ended:
        activity.note(
            f"The run had ended at step {known.step} when this node last saw it. If no peer answers, the "
            "worker waits in case the owner continues it. Press Ctrl-C to leave."
        )
    activity.doing("reading the ledger")
    while not await node.ledger_sync.pull_page_from_anyone():
        require_can_work(node)
    show_about(run.state.recipe, activity)
    _show_why_no_work(known, run.state, activity)

    require_known_settings(run, WORKER_SECTIONS)
    resources = await compute(WorkerResources.measure, run, compute, options)
    if reason := resources.shortfall(folder.path):
        raise NodeError(reason)
    for line in resources.describe_costs():
        activity.note(line)
    with resource_limits(compute, options.caps, resources.most_memory):
        await Worker(node, folder.identity(), compute, engine_config, options, resources.plan).run()


def _show_why_no_work(known: RunState, state: RunState, activity: Activity) -> None:
    """Say that the run has ended or is paused. `known` is its state before the ledger was read."""
    if state.ended:
        activity.note(f"The run ended at step {state.step}, so it has no work left.")
    elif state.paused and known.paused:  # `StepLog` has announced a pause that is new to this node.
        activity.note(PAUSED_MESSAGE)
