"""Which held-out tasks a run has never trained on.

Sources keep held-out tasks out of training. But an amendment can hold out one that was trained on earlier:
by a larger `eval.tasks`, by rows that come or go, or by another `tasks.prompt`.
"""

from contextlib import suppress
from functools import lru_cache

from ...swarm.shards import Blob, MissingShard, ShardStore
from ...swarm.wire import sha256
from ..records import IDENTITY_BYTES, Batch, pack_ids
from ..run.folder import Run
from ..tasks.task import Task
from .founding import Subject


def untrained_tasks(run: Run, subject: Subject, until: int) -> list[Task]:
    """List the held-out tasks that no step up to `until` has drawn."""
    course, identities, prompts = subject.course, set[int](), set[bytes]()
    wanted = {task.identity for task in course.source.held_out}
    for commit in run.ledger.commits():
        if commit.step > until:
            break
        drawn = commit.task_identities
        starts = range(0, len(drawn), IDENTITY_BYTES)
        identities |= wanted.intersection(int.from_bytes(drawn[at : at + IDENTITY_BYTES]) for at in starts)
        if commit.batch and not drawn:  # Version 0.1 recorded none, so its batches have to tell.
            prompts |= _prompts_in(run.shards, commit.batch.encode())

    def was_in_a_batch(task: Task) -> bool:
        if not prompts or task.source in course.director.environments:  # Its games may all open alike.
            return False
        return sha256(pack_ids(subject.prompts.encode(task))) in prompts

    return [
        task
        for task in course.source.held_out
        if task.identity not in identities and not was_in_a_batch(task)
    ]


def left_out_warning(count: int) -> str:
    return f"{count} of the held-out tasks were trained on before they were held out, and are left out."


@lru_cache(maxsize=1 << 14)
def _prompts_in(shards: ShardStore, blob: bytes) -> frozenset[bytes]:
    """Hash the prompts of a batch, if this node holds it."""
    with suppress(MissingShard):
        groups = Batch.decode(shards.read(Blob.decode(blob))).groups
        return frozenset(sha256(group.rollouts[0].segments[0].tokens) for group in groups)
    return frozenset()
