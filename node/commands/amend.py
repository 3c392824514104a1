"""`rollswarm amend`: applying an edited run file to a run, while its trainers stay up."""

from contextlib import closing
from pathlib import Path

from ...swarm.identity import Identity
from ...swarm.wire import Signed
from ..config.settings import Settings
from ..errors import NodeError
from ..owner.client import execute_order, resolve_owner_key
from ..owner.orders import NO_ORDERS_MESSAGE, diff_settings, requested_recipe, sign_amendment
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.releases import require_known_settings
from ..tasks.suite import TaskSuite
from ..training.held_out import rewording_warning


def amend(
    target: Folder | Invite, key: Identity | None, settings: Settings, config_folder: Path, activity: Activity
) -> list[str]:
    """Amend the run to `settings`, wait for the commit, and return a description of each change."""
    if settings.mode == "share":
        raise NodeError(NO_ORDERS_MESSAGE)
    owner = resolve_owner_key(target, key)
    activity.doing("reading the tasks and rewards")
    suite = TaskSuite.load(settings, config_folder)
    changes: dict[str, str] = {}

    def sign(run: Run) -> Signed:
        nonlocal changes
        require_known_settings(run)  # The amendment would drop any setting that this release does not know.
        recipe = requested_recipe(run, suite)
        changes = diff_settings(run, settings.model, settings.lora, recipe)
        if not changes:
            raise NodeError("The run has those settings, tasks and rewards already.")
        if warning := rewording_warning(run, suite):
            activity.warn(warning)
        return sign_amendment(run.state, recipe, owner)

    with closing(suite):
        execute_order(target, owner, sign, activity)
    return list(changes.values())
