"""Which held-out tasks a run has never trained on.

Sources keep held-out tasks out of training. But an amendment can hold out one that was trained on earlier:
by a larger `eval.tasks`, by rows that come or go, or by another `tasks.prompt`. A question whose own words
are edited cannot be told from a new one, so that gets only a warning.
"""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from ...swarm.broadcast.store import Blob, MissingShard, ShardStore
from ...swarm.wire import sha256
from ..records import IDENTITY_BYTES, Batch, Commit, pack_ids
from ..run.folder import Run
from ..tasks.prompts import Prompts
from ..tasks.sources.finite import FiniteSource
from ..tasks.suite import TaskSuite
from ..tasks.task import Task

if TYPE_CHECKING:  # It imports torch, which `amend` does without.
    from .context import TrainingContext


def untrained_tasks(run: Run, context: "TrainingContext", until: int) -> list[Task]:
    """List the held-out tasks that no step up to `until` has trained on."""
    return untrained_among(run, context.suite.source.held_out, context.prompts, until)


def untrained_among(run: Run, held_out: list[Task], prompts: Prompts, until: int) -> list[Task]:
    """List those of `held_out` that no step up to `until` has trained on."""
    held_out_identities = {task.identity for task in held_out}
    trained_identities = set[int]()
    trained_prompts = set[bytes]()
    for commit in run.ledger.commits():
        if commit.step > until:
            break
        identities = _task_identities(commit)
        trained_identities |= held_out_identities.intersection(identities)
        if commit.batch and not identities:  # Release 0.1 recorded none, so its batches have to tell.
            trained_prompts |= _prompt_hashes(run.shards, commit.batch.encode())

    def was_in_a_batch(task: Task) -> bool:
        if not trained_prompts or not task.identity:  # Games that all open alike have no identity.
            return False
        return sha256(pack_ids(prompts.encode(task))) in trained_prompts

    return [task for task in held_out if task.identity not in trained_identities and not was_in_a_batch(task)]


def left_out_warning(count: int) -> str:
    """Say that `count` held-out tasks are not evaluated, since they were trained on."""
    return f"{count} of the held-out tasks were trained on before they were held out, and are left out."


def rewording_warning(run: Run, suite: TaskSuite) -> str | None:
    """Return a warning if amending the run to `suite` seems to reword the questions that it has trained on.

    That matters only for a source whose own rows are split into training and held-out tasks.
    """
    recipe = run.state.recipe
    parts = suite.source.parts
    if suite.recipe(recipe.verification).tasks.digest == recipe.tasks.digest:
        return None
    trained = {identity for commit in run.ledger.commits() for identity in _task_identities(commit)}
    # The ledger does not say which source of a mix a task came from, so there one match must do.
    min_present = 1 if len(recipe.sources) > 1 else len(trained) / 2
    in_use = [source.name for source in recipe.sources if source.weight] or list(parts)
    for name, part in parts.items():
        if not (isinstance(part, FiniteSource) and part.holds_out_own_rows):
            continue
        if trained and name in in_use and part.count_present(trained) < min_present:
            return (
                f"{suite.settings.tasks.sources_by_name[name].source} lacks most of the questions that this "
                "run has trained on. If they were only reworded, some are now held out, and will raise the "
                "held-out score. In that case undo the edit and reword them with tasks.prompt, or name "
                "untrained tasks in tasks.held_out."
            )
    return None


def _task_identities(commit: Commit) -> list[int]:
    packed = commit.task_identities
    starts = range(0, len(packed), IDENTITY_BYTES)
    return [int.from_bytes(packed[start : start + IDENTITY_BYTES]) for start in starts]


@lru_cache(maxsize=1 << 14)
def _prompt_hashes(shards: ShardStore, encoded_blob: bytes) -> frozenset[bytes]:
    """Hash the prompts of a batch, if this node holds it."""
    with suppress(MissingShard):
        groups = Batch.decode(shards.read(Blob.decode(encoded_blob))).groups
        return frozenset(
            sha256(prompt.tokens) for group in groups for prompt in group.rollouts[0].segments[:1]
        )
    return frozenset()
