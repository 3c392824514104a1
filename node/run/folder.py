"""A node's folder: its key, its memory between starts, and each run that it has been part of."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from ...swarm.address import Dialable
from ...swarm.errors import BadMessage
from ...swarm.files import sweep_drafts, write_durably
from ...swarm.identity import Identity
from ...swarm.shards import ShardStore, on_disk
from ...swarm.wire import MIB, Signed
from ..errors import FolderInUse, NodeError, describe
from .chain import RunState
from .invite import Invite
from .landmark import Landmark, Landmarks
from .ledger import Ledger
from .manifest import open_manifest

FORMAT = 1
LOG_DISK = 9 * MIB
"""The log and its backup, and slack for what is written between two looks at the disk."""


class Memory(BaseModel):
    """node.json: what a node keeps from one start to the next."""

    format: int = FORMAT
    run: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    chain: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """A learner's own, unless that is the run itself."""
    role: Literal["trainer", "worker", "relay", "learner"] | None = None
    port: int = Field(default=0, ge=0, le=65535)
    peers: list[Dialable] = []
    connection: str | None = None
    """How the node is connected, while it runs."""


class Run:
    """One run's state on this node. Close it, or use it in a `with` block."""

    def __init__(self, path: Path, signed: Signed, run_id: bytes) -> None:
        self.id = run_id
        self.path = path
        self.signed_manifest = signed
        self.manifest = open_manifest(signed, run_id)
        self.shards = ShardStore(path / "shards")
        self.ledger = Ledger(path / "ledger.sqlite", RunState.opening(run_id, self.manifest))
        self.landmarks = Landmarks(path / "landmarks", self.ledger)

    @property
    def state(self) -> RunState:
        return self.ledger.state

    @property
    def swarm(self) -> bytes:
        """The id in the invite."""
        return self.manifest.swarm or self.id

    def lacks_landmark(self, step: int) -> bool:
        """Whether a snapshot of `step` would be our newest whole one."""
        newest = self.landmarks.newest
        if newest is None or newest.step != step:
            return step > self.landmarks.step
        return bool(self.shards.missing(newest.snapshot))

    def keep(self, landmark: Landmark) -> None:
        gone = self.landmarks.add(landmark)
        kept = [*self.manifest.model.blobs, *(blob for each in self.landmarks.kept for blob in each.blobs)]
        self.shards.discard((blob for each in gone for blob in each.blobs), kept)

    def require_one_model(self) -> None:
        if self.manifest.recipe.share is not None:
            raise NodeError(
                "In this run each peer trains a model of its own. Join it with --role learner --model NAME."
            )

    def require_access(self, peer: str) -> None:
        self.state.require_access(peer)

    def require_trainer(self, peer: str) -> None:
        self.state.require_trainer(peer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.close()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.invite = path / "invite"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "node.log"
        self.key = path / "node.key"
        self.owner_key = path / "owner.key"
        self._memory = path / "node.json"
        self._written: Invite | None = None

    def identity(self) -> Identity:
        self.create()
        return Identity.load_or_create(self.key)

    def create(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise NodeError(f"{self.path} is a file, and a node needs a folder.")
        self.path.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self, patience: float = 3.0) -> Iterator[None]:
        """Keep other nodes out. The system drops the lock when its holder dies, however it dies."""
        self.create()
        with (self.path / "lock").open("a") as lock:
            deadline = time.monotonic() + patience  # A holder that was just killed takes a moment.
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() >= deadline:
                        raise FolderInUse(
                            f"Another node is running in {self.path}. Stop it, or name another folder."
                        ) from None
                    time.sleep(0.05)
            for shards in self.path.glob("runs/*/shards"):
                sweep_drafts(shards)
            yield

    def is_running(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError), (self.path / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def size(self, beside: Path | None = None) -> int:
        """The disk that it takes, less `beside` and its local workers' folders. The log counts as full."""
        total, left_out = LOG_DISK, (beside, self.path / "workers")
        for parent, folders, files in os.walk(self.path):
            folders[:] = [name for name in folders if Path(parent, name) not in left_out]
            for name in files:
                with suppress(FileNotFoundError):
                    total += (
                        0 if name.startswith(self.log.name) else on_disk(Path(parent, name).lstat().st_size)
                    )
        return total

    def write_invite(self, invite: Invite) -> None:
        if invite != self._written:
            write_durably(self.invite, f"{invite}\n".encode())
            self._written = invite

    def recall(self) -> Memory:
        try:
            fields = json.loads(self._memory.read_bytes())
            if (found := fields["format"]) > FORMAT:
                raise NodeError(
                    f"{self.path} has format {found}, and we read up to {FORMAT}. Upgrade rollswarm."
                )
            return Memory.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError):
            return Memory()
        except (ValueError, KeyError, TypeError) as error:
            raise NodeError(
                f"{self._memory} is damaged ({describe(error)}). Restore it from a backup."
            ) from None

    def remember(self, **changes: object) -> None:
        memory = self.recall()
        if (changed := memory.model_copy(update=changes)) != memory:
            write_durably(self._memory, changed.model_dump_json(indent=2).encode())

    def current_run(self) -> Run:
        run = (memory := self.recall()).chain or memory.run
        found = None if run is None else self.find_run(bytes.fromhex(run))
        if found is None:
            raise NodeError(
                f"{self.path} holds no run. Name the folder of a node that has trained or joined."
            )
        return found

    def find_run(self, run_id: bytes) -> Run | None:
        path = self._run_path(run_id)
        try:
            return Run(path, Signed.decode((path / "manifest").read_bytes()), run_id)
        except FileNotFoundError:
            return None
        except BadMessage as error:
            raise NodeError(f"The run in {path} cannot be opened: {error}") from None

    def fresh_shards(self) -> ShardStore:
        """An empty store for a run that has no id yet, to be handed to `add_run`."""
        draft = self.path / "runs" / "new" / "shards"
        shutil.rmtree(draft, ignore_errors=True)
        return ShardStore(draft)

    def add_run(self, manifest: Signed, shards: ShardStore | None = None) -> Run:
        path = self._run_path(manifest.id)
        if shards is not None:
            shards.folder.parent.rename(path)
        path.mkdir(parents=True, exist_ok=True)
        write_durably(path / "manifest", manifest.encode())
        return Run(path, manifest, manifest.id)

    def _run_path(self, run_id: bytes) -> Path:
        return self.path / "runs" / run_id.hex()
