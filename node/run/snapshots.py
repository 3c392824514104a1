"""Snapshots: versions that are kept whole, so that a peer that joins late need not apply every patch."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from ...swarm.broadcast.store import Blob
from ...swarm.errors import BadMessage
from ...swarm.files import write_durably
from ...swarm.wire import Count, Document, Hash, Message
from .ledger import Ledger
from .manifest import Probe


class BestVersion(Message):
    """The version with the best held-out score, and its weights."""

    step: Count
    snapshot: Blob


class Snapshot(Message):
    """The record of a version that is kept whole."""

    step: Count
    policy_hash: Hash
    snapshot: Blob
    """The weights. They are the same bytes on every peer, so each makes its own copy and all can serve it."""
    merged: Blob | None = None
    """The policy hash, followed by a single patch from version 0. Only trainers make this and the fields
    below.
    """
    probe: Probe | None = None
    """Reference completions of this version, against which a worker checks its arithmetic."""
    best: BestVersion | None = None
    """The best version up to `step`, unless that is version 0. Keeping it lets its patches be pruned."""

    @model_validator(mode="after")
    def _best_is_a_version(self) -> Self:
        if self.best and not (self.best.step <= self.step and self.best.snapshot.size == self.snapshot.size):
            raise ValueError("its best version must be no later than its snapshot, and as large")
        return self

    @property
    def blobs(self) -> list[Blob]:
        """All the blobs that this record refers to."""
        best = self.best.snapshot if self.best else None
        return [blob for blob in (self.snapshot, self.merged, best) if blob]

    def matches_ledger(self, ledger: Ledger) -> bool:
        """Return whether the ledger has this step, with the same policy hash."""
        return (
            0 < self.step <= ledger.state.step and ledger.commit_of(self.step).policy_hash == self.policy_hash
        )


class _SnapshotsFile(Document):
    """The stored list of snapshots, newest first."""

    KIND: ClassVar[str] = "landmarks"

    landmarks: tuple[Snapshot, ...]


class SnapshotIndex:
    """A run's last two snapshots. The older one stays for peers that are still downloading it."""

    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path = path
        self._ledger = ledger
        self.reload()

    def reload(self) -> None:
        """Read the stored list, which another process may have changed."""
        try:
            self.kept = _SnapshotsFile.decode(self._path.read_bytes()).landmarks
        except (FileNotFoundError, BadMessage):  # Snapshots are only a short cut, and another will be made.
            self.kept = ()

    @property
    def newest(self) -> Snapshot | None:
        """The newest snapshot that matches the ledger, from which a recovery may have removed steps."""
        return next((snapshot for snapshot in self.kept if snapshot.matches_ledger(self._ledger)), None)

    @property
    def step(self) -> int:
        """The step of the newest snapshot, or 0 if there is none."""
        newest = self.newest
        return newest.step if newest else 0

    def add(self, snapshot: Snapshot) -> list[Snapshot]:
        """Record `snapshot` as the newest, and return those that are dropped to make room for it."""
        before = self.kept
        older = [other for other in before if other.step < snapshot.step]
        kept = (snapshot, *older[:1])
        write_durably(self._path, _SnapshotsFile(landmarks=kept).encode())
        self.kept = kept
        return [other for other in before if other not in kept]
