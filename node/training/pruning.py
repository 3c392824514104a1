"""Deleting old steps' patches and batches, to hold a trainer or a learner to its user's `--max-disk`.

Without that limit, every patch is kept. No step after the newest snapshot is dropped, and that snapshot also
holds the best of the versions before it. A version whose score is awaited is among the recent ones that stay.
"""

from ...swarm.broadcast.store import Blob, size_on_disk
from ..errors import NodeError
from ..optim.checkpoint import KEPT_CHECKPOINTS, Checkpoints
from ..records import MAX_SCORE_DELAY
from ..rollouts.leases import MAX_ANSWER_AGE
from ..run.evals import best_step
from ..run.extra_columns import ExtraColumnStore
from ..run.folder import Folder, Run
from ..run.resources import ResourceEstimate, format_size
from ..run.routes import oldest_replayed_version

CAPPED_CHECKPOINT_GAP = MAX_ANSWER_AGE // 2
"""The most steps between checkpoints under a cap. Two such gaps are within the steps that are kept anyway."""
_STEPS_AHEAD = 4
"""How many steps like the last one to leave room for."""
_VERSIONS_PER_SNAPSHOT = 4
"""The room for the next snapshot, in sizes of a version."""


def reserved_disk(run: Run) -> int:
    """Return the bytes that a trainer needs for its checkpoints, the next included, and its next snapshot."""
    needs = ResourceEstimate.of(run.manifest.model)
    return (KEPT_CHECKPOINTS + 1) * needs.checkpoint + _VERSIONS_PER_SNAPSHOT * needs.version


class Pruner:
    """Keeps a folder within `cap` bytes by dropping the oldest steps' blobs. Their commits stay."""

    def __init__(self, folder: Folder, run: Run, checkpoints: Checkpoints, cap: int) -> None:
        self._folder = folder
        self._run = run
        self._checkpoints = checkpoints
        self._extra_columns = ExtraColumnStore(run)
        self._cap = cap
        self._pruned_step = 0
        """The blobs up to this step have been dropped."""

    def make_room(self, wanted_by_peers: set[bytes]) -> None:
        """Drop old steps until the next steps, checkpoint and snapshot fit. Raises NodeError if they cannot.

        It stops at a step whose shards a peer is fetching, unless the room is needed urgently.
        """
        run = self._run
        step = run.state.step
        step_bytes = sum(size_on_disk(blob.size) for blob in self._blobs_of(step))
        step_bytes += self._extra_columns.size(step)
        to_come = reserved_disk(run) + self._checkpoints.size_aside() + _STEPS_AHEAD * step_bytes
        excess = self._folder.size(beside=self._checkpoints.folder) + to_come - self._cap
        if excess <= 0:
            return
        last_droppable = self._last_droppable_step(step)
        kept_steps = range(max(last_droppable, 0) + 1, step + 1)
        kept = [blob for kept_step in kept_steps for blob in self._blobs_of(kept_step)]
        while excess > 0 and self._pruned_step < last_droppable:
            blobs = self._blobs_of(self._pruned_step + 1)
            is_being_fetched = any(wanted_by_peers.intersection(blob.shards) for blob in blobs)
            if is_being_fetched and excess < to_come // 2:
                return
            freed = run.shards.discard(blobs, kept)
            if freed is None:  # The store is being read. The next step tries again.
                return
            self._pruned_step += 1
            excess -= freed + self._extra_columns.discard(self._pruned_step)
        if excess <= 0:
            return
        freed = self._drop_orphaned_shards(kept)
        if freed is not None and excess > freed:
            raise NodeError(
                f"This trainer needs {format_size(excess - freed)} more disk than --max-disk allows. Raise "
                "that, or have the owner lower training.checkpoint_every and training.snapshot_every."
            )

    def _last_droppable_step(self, step: int) -> int:
        """Return the last step that no replay, no new peer, no late answer and no `--step best` can need."""
        run = self._run
        checkpoint_steps = self._checkpoints.steps()
        older_checkpoint = checkpoint_steps[-1] if len(checkpoint_steps) > 1 else 0
        before_any_replay = oldest_replayed_version(run, older_checkpoint, step)
        before_any_answer = step - MAX_ANSWER_AGE - run.state.recipe.training.max_lag - 1
        return min(before_any_replay, self._last_step_covered_by_snapshot(step), before_any_answer)

    def _last_step_covered_by_snapshot(self, step: int) -> int:
        """Return the newest snapshot's step, or the best step if undoing patches is the only way to that.

        That happens when the best score came after a snapshot of a later step was saved.
        """
        snapshot = self._run.snapshots.newest
        if snapshot is None:
            return 0
        best = best_step(self._run, step)
        if not best or (snapshot.best is not None and snapshot.best.step == best):
            return snapshot.step
        could_be_late = snapshot.step - MAX_SCORE_DELAY < best < snapshot.step
        return best if could_be_late else snapshot.step

    def _drop_orphaned_shards(self, kept: list[Blob]) -> int | None:
        """Delete what lost rounds, kills and readers have left behind. Returns the bytes freed, if it could.

        Only shards older than `kept` go, since anything newer may yet be committed.
        """
        if not kept:
            return 0
        run = self._run
        model = run.manifest.model
        evidence = [ban.evidence for commit in run.ledger.commits() for ban in commit.bans]
        snapshots = [blob for snapshot in run.snapshots.kept for blob in snapshot.blobs]
        in_use = [*model.blobs, model.tokenizer, *kept, *evidence, *snapshots]
        return run.shards.discard_older(kept[0], in_use)

    def _blobs_of(self, step: int) -> list[Blob]:
        commit = self._run.ledger.commit_of(step)
        return [blob for blob in (commit.patch, commit.batch) if blob is not None]
