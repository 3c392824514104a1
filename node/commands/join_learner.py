"""Starting a learner: a peer of a share run, which trains a model of its own and shares its rollouts.

The first learner creates the run with `rollswarm train`, and the others join it with `rollswarm join`. Each
keeps its own *chain* of commits. The first learner's chain also identifies the run.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...swarm.files import write_durably
from ..config.settings import ModelSettings, Settings
from ..errors import NodeError
from ..learner.builtin_config import as_run_file, encode_builtin_config, settings_from_manifest
from ..learner.learner import Learner
from ..learner.offers import TOLERANCE
from ..owner import orders
from ..peer.connection import Connection, show_invite_scope
from ..peer.opening import OpenNode, open_node
from ..peer.options import Options
from ..peer.resources import ADDRESS_NOTICE, resource_limits
from ..planning.refusal import LeastNeed
from ..planning.sharing import SharedMachine
from ..policy.compute import Compute, enable_determinism
from ..policy.loading import go_offline, quiet_libraries
from ..recipe import Accept, Recipe, Share, Verification
from ..report.about import show_about
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.releases import require_known_settings
from ..run.resources import ResourceLimits, format_size
from ..tasks.suite import TaskSuite
from ..training.context import TrainingContext, import_context
from .estimate import require_new_run_fits


async def train_as_first_learner(
    settings: Settings,
    config_folder: Path,
    home: Path,
    options: Options,
    activity: Activity,
    python_objects: Mapping[str, Any] | None = None,
) -> None:
    """Create or resume a share run in the folder `home`, and train until this learner's last step.

    This is `rollswarm train` for a share run. The arguments are those of `train.train`.
    """
    compute = _set_up_compute(options)
    activity.doing("reading the tasks and rewards")
    suite = await compute(TaskSuite.load, settings, config_folder, python_objects)
    with (
        closing(suite),
        open_node(home, "learner", options, activity) as opened,
        resource_limits(compute, options.caps),
    ):
        folder = opened.folder
        run, context = await compute(
            open_chain, folder, None, suite, config_folder, compute.device, activity, options.caps
        )
        with run:
            go_offline()  # Any further model is named by an untrusted peer.
            pending_orders = _amendment_orders(folder, run, suite, activity)

            async def learn(connection: Connection) -> None:
                _show_invite(connection, run)
                node = opened.attach(run, connection)
                learner = Learner(node, None, folder.identity(), context, compute, options)
                await learner.learn(pending_orders)

            await opened.run_online(run.id, learn)


async def join_as_learner(
    invite: Invite,
    model: str | None,
    settings: Settings | None,
    config_folder: Path,
    accept: Accept | None,
    home: Path,
    options: Options,
    activity: Activity,
) -> None:
    """Join a share run, and train until this learner's last step.

    `model` and `accept` override `settings`, whose paths are relative to `config_folder`. Without `settings`
    the learner uses the run's own, which works only if the run's tasks and rewards are built in.
    """
    compute = _set_up_compute(options)
    with (
        open_node(home, "learner", options, activity, invite) as opened,
        resource_limits(compute, options.caps),
    ):
        activity.note(ADDRESS_NOTICE)
        await opened.run_online(
            invite.run, partial(_join_and_learn, opened, compute, model, settings, config_folder, accept)
        )


async def _join_and_learn(
    opened: OpenNode,
    compute: Compute,
    model: str | None,
    settings: Settings | None,
    config_folder: Path,
    accept: Accept | None,
    connection: Connection,
) -> None:
    """Fetch the run's manifest, check our tasks and rewards against it, open our own chain, and train."""
    folder = opened.folder
    activity = opened.activity

    creator_run = await connection.open_run(folder)
    show_about(creator_run.state.recipe, activity)
    require_known_settings(creator_run)
    activity.doing("reading the tasks and rewards")
    merged_settings = _merge_settings(creator_run, model, settings, accept)
    suite = await compute(TaskSuite.load, merged_settings, config_folder)
    connection.resources.enter_context(closing(suite))
    if differences := suite.config_mismatch(creator_run.manifest.recipe):
        raise NodeError(f"{differences} Get the owner's files, and start again.")

    run, context = await compute(
        open_chain, folder, creator_run, suite, config_folder, compute.device, activity, opened.options.caps
    )
    connection.resources.enter_context(run)
    go_offline()  # Any further model is named by an untrusted peer.
    activity.note(f"Joined run {connection.run_id.hex()[:12]} as the learner {connection.network.id}.")
    run_file = folder.path / "run.toml"
    if settings is None and not run_file.exists():
        write_durably(run_file, as_run_file(suite.settings).encode())

    pending_orders = _amendment_orders(folder, run, suite, activity)
    node = opened.attach(run, connection)
    learner = Learner(node, creator_run, folder.identity(), context, compute, opened.options)
    await learner.learn(pending_orders)


def _set_up_compute(options: Options) -> Compute:
    if options.engine == "vllm" or options.tensor_parallel > 1:
        raise NodeError(
            "A learner generates with the model that it trains, so it runs no vLLM. "
            "Leave out --engine vllm and --tensor-parallel."
        )
    enable_determinism()
    quiet_libraries()
    return Compute(options.device, options.threads)


def _merge_settings(
    creator_run: Run, model: str | None, own_settings: Settings | None, accept: Accept | None
) -> Settings:
    """Combine a learner's own choices with the run's sampling, seed and number of held-out tasks.

    All learners must agree on those three, since proofs and the positions of tasks depend on them.
    """
    recipe = creator_run.manifest.recipe
    if recipe.share is None:
        raise NodeError("This run trains one model, so it has no learners. Join it without --role.")
    settings = own_settings or settings_from_manifest(creator_run.manifest, model or "")
    share = settings.share or Share()
    own_model = settings.model
    if model and model != own_model.name:  # The file's revision is of the file's model.
        own_model = ModelSettings(name=model)
    return settings.model_copy(
        update={
            "model": own_model,
            "sampling": recipe.sampling,
            "training": settings.training.model_copy(update={"seed": recipe.training.seed}),
            "eval": settings.eval.model_copy(update={"tasks": recipe.eval.tasks}),
            "share": share.model_copy(update={"accept": accept or share.accept}),
        }
    ).for_share_run()


def open_chain(
    folder: Folder,
    creator_run: Run | None,
    suite: TaskSuite,
    config_folder: Path,
    device: torch.device,
    activity: Activity,
    caps: ResourceLimits = ResourceLimits(),  # noqa: B008 (frozen)
) -> tuple[Run, TrainingContext]:
    """Open the learner's own chain, or create it if the folder has none. Runs on the model thread.

    `creator_run` is the first learner's chain, or None if this is the first learner.
    """
    machine = SharedMachine.of(device, caps)
    if folder.load_state().role == "learner":
        chain = _reopen_chain(folder, activity)
        suite = suite.with_default_max_tokens(chain.state.recipe.sampling.max_tokens)
        return chain, TrainingContext.prepare(
            suite, chain.manifest.model, chain.shards, device, planner=machine.plan_trainer
        )
    require_new_run_fits(suite.settings, config_folder, machine, activity)
    shards = folder.fresh_shards()
    model, context = import_context(
        suite, config_folder, shards, device, activity, planner=machine.plan_trainer
    )
    for slow_path in context.slow_paths():
        activity.note(slow_path)
    recipe = context.suite.recipe(Verification(numerics="exact", **asdict(TOLERANCE)))
    if creator_run:
        recipe = _with_name_of(creator_run, recipe)
    assert recipe.share is not None
    memory = LeastNeed(machine.limited, context.policy.shape, context.workload).sizes.device
    activity.note(
        f"Training {model.name} takes over {format_size(memory)} of memory. Other learners' models, which "
        "it loads to verify their groups, take at most "
        f"{format_size(2 * recipe.share.hold_bytes(model.total_bytes))} more."
    )
    swarm = creator_run.id if creator_run else None
    builtin_config = None if creator_run else encode_builtin_config(suite.settings)
    chain = orders.create_run(
        folder, model, shards, recipe, context.probe(), swarm=swarm, builtin_config=builtin_config
    )
    return chain, context


def _reopen_chain(folder: Folder, activity: Activity) -> Run:
    chain = folder.current_run()
    if folder.identity().id != chain.manifest.trainer:
        raise NodeError(f"{folder.key} is not the key that this learner's chain is signed with. Restore it.")
    # No peer keeps a learner's patches, so an outdated folder has nobody to catch up from.
    if chain.ledger.mark.is_copy or chain.ledger.is_behind:
        activity.warn(f"This folder is a copy. The learner continues from its step {chain.state.step}.")
        chain.ledger.confirm()
    return chain


def _amendment_orders(
    folder: Folder, run: Run, suite: TaskSuite, activity: Activity
) -> list[orders.PendingOrder]:
    """Return the order that amends the learner's chain to its current settings, if they have changed."""
    settings = suite.settings
    recipe = orders.requested_recipe(run, suite)
    if run.manifest.swarm:  # Only the creator's run file names the run.
        recipe = _with_name_of(run, recipe)
    amendment = orders.prepare_amendment(run, settings.model, settings.lora, recipe, folder.owner_key)
    if amendment is None:
        return []
    for difference in amendment.differences:
        activity.note(f"Amending {difference}")
    return [amendment.order]


def _with_name_of(run: Run, recipe: Recipe) -> Recipe:
    """Return `recipe` with the name and the description that `run` has."""
    return recipe.model_copy(update=run.state.recipe.model_dump(include={"name", "description"}))


def _show_invite(connection: Connection, run: Run) -> None:
    needs_files = not run.manifest.syllabus or run.manifest.recipe.loss_function
    run_flag = " --run RUN.toml" if needs_files else ""
    connection.activity.note(
        f"Run {run.id.hex()[:12]} shares rollouts. A learner joins it with a model of its own:"
    )
    connection.activity.command(f"rollswarm join {connection.invite} --role learner --model NAME{run_flag}")
    show_invite_scope(connection)
