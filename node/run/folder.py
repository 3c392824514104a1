"""A node's folder: its keys, the state that it keeps between starts, and each run that it has joined."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from ...swarm.address import Dialable
from ...swarm.broadcast.store import ShardStore, size_on_disk
from ...swarm.errors import BadMessage
from ...swarm.files import remove_drafts, write_durably
from ...swarm.identity import Identity
from ...swarm.wire import MIB, Signed
from ..errors import FolderInUse, NodeError, describe_error
from .invite import Invite
from .ledger import Ledger
from .ledger_mark import LedgerMark
from .manifest import Manifest, open_manifest
from .snapshots import Snapshot, SnapshotIndex
from .state import RunState
from .stop_record import StopCause, StopRecord, read_stop_record

FORMAT = 1
LOG_DISK = 9 * MIB
"""The bytes reserved for the log and its backup, with slack for writes between two disk checks."""
_LOCK_POLL_SECONDS = 0.05
_RUN_FOLDERS = "runs/" + "[0-9a-f]" * 64
_COPY_MANIFEST = "Copy that one file, `manifest`, from a backup or from the folder of any node of this run."


class NodeState(BaseModel):
    """The contents of node.json, which a node keeps from one start to the next."""

    format: int = FORMAT
    run: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """The id of the current run, in hex."""
    chain: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """The id of a learner's own chain, unless that is the run itself."""
    role: Literal["trainer", "worker", "relay", "learner"] | None = None
    port: int = Field(default=0, ge=0, le=65535)
    peers: list[Dialable] = []
    connection: str | None = None
    """How the node is connected, while it runs."""
    run_file: str | None = None
    """A hash of the settings, tasks and rewards that `train` last put into effect."""


@dataclass(frozen=True)
class NodeProcess:
    """The process of a folder's node. Release 0.1.0 recorded neither its start nor its stop."""

    is_running: bool
    started_at: float | None = None
    """The Unix time at which a running node started."""
    stop: StopRecord | None = None
    """Why a node that is not running stopped."""


class Run:
    """One run's files on this node: its manifest, ledger and shards.

    Close it by using it in a `with` block.
    """

    def __init__(self, path: Path, signed: Signed, run_id: bytes) -> None:
        self.id = run_id
        self.path = path
        self.signed_manifest = signed
        self.manifest = open_manifest(signed, run_id)
        self.shards = ShardStore(path / "shards")
        self.ledger = Ledger(path / "ledger.sqlite", RunState.initial(run_id, self.manifest))
        self.snapshots = SnapshotIndex(path / "landmarks", self.ledger)
        self.halted_file = path / "halted"
        """A file that says why the trainer last halted. It lets the owner recover a sole trainer."""

    @property
    def state(self) -> RunState:
        """The run's state after the last commit."""
        return self.ledger.state

    @property
    def swarm(self) -> bytes:
        """The id in the invite. It differs from `id` only for a learner that joined a share run."""
        return self.manifest.swarm or self.id

    def lacks_snapshot(self, step: int) -> bool:
        """Return whether a snapshot of `step` is wanted: it is newer than ours, or ours but incomplete."""
        newest = self.snapshots.newest
        if newest is None or newest.step != step:
            return step > self.snapshots.step
        return bool(self.shards.missing(newest.snapshot))

    def keep_snapshot(self, snapshot: Snapshot) -> None:
        """Record a new snapshot, and delete the shards that only the snapshots that it replaces used."""
        replaced = self.snapshots.add(snapshot)
        snapshot_blobs = [blob for kept in self.snapshots.kept for blob in kept.blobs]
        replaced_blobs = (blob for old in replaced for blob in old.blobs)
        self.shards.discard(replaced_blobs, [*self.manifest.model.blobs, *snapshot_blobs])

    def require_one_model(self) -> None:
        """Raise NodeError if this is a share run, in which each peer trains its own model."""
        if self.manifest.recipe.share is not None:
            raise NodeError(
                "In this run each peer trains a model of its own. Join it with --role learner --model NAME."
            )

    def require_access(self, peer: str) -> None:
        """Raise Refused unless `peer` may read the run in its current state."""
        self.state.require_access(peer)

    def require_trainer(self, peer: str) -> None:
        """Raise Refused unless `peer` is currently one of the run's trainers."""
        self.state.require_trainer(peer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.close()


class Folder:
    """A node's folder on disk. Constructing one reads and creates nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.invite = path / "invite"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "node.log"
        self.stop_file = path / "stop.json"
        self.key = path / "node.key"
        self.owner_key = path / "owner.key"
        self._state_file = path / "node.json"
        self._written_invite: Invite | None = None

    def identity(self) -> Identity:
        """Load the node's key, creating it and the folder if they are missing."""
        self.create()
        return Identity.load_or_create(self.key)

    def create(self) -> None:
        """Create the folder if it is missing."""
        if self.path.exists() and not self.path.is_dir():
            raise NodeError(f"{self.path} is a file, and a node needs a folder.")
        self.path.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self, timeout: float = 3.0) -> Iterator[None]:
        """Hold the folder's lock, or raise FolderInUse if another node still has it after `timeout` seconds.

        The system drops the lock when its holder dies, however it dies.
        """
        self.create()
        with (self.path / "lock").open("a") as lock:
            deadline = time.monotonic() + timeout  # A holder that was just killed takes a moment to exit.
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() >= deadline:
                        raise FolderInUse(
                            f"Another node is running in {self.path}. Stop it, or name another folder."
                        ) from None
                    time.sleep(_LOCK_POLL_SECONDS)
            for shards in self.path.glob("runs/*/shards"):
                remove_drafts(shards)
            yield

    def is_running(self) -> bool:
        """Return whether a node holds the folder's lock."""
        with suppress(FileNotFoundError, NotADirectoryError), (self.path / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def read_process(self) -> NodeProcess:
        """Return whether the folder's node is running, and else why it stopped."""
        is_locked = self.is_running()
        record = read_stop_record(self.stop_file)
        # A command that gives an order to a stopped node holds the lock too.
        if is_locked and (record is None or record.cause is StopCause.KILLED):
            return NodeProcess(is_running=True, started_at=record.written_at if record else None)
        return NodeProcess(is_running=False, stop=record)

    def size(self, beside: Path | None = None) -> int:
        """Return the bytes that the folder takes on disk, without `beside` and its local workers' folders.

        The log counts at its largest size.
        """
        total = LOG_DISK
        excluded = (beside, self.path / "workers")
        for parent, folders, files in os.walk(self.path):
            folders[:] = [name for name in folders if Path(parent, name) not in excluded]
            for name in files:
                if not name.startswith(self.log.name):
                    with suppress(FileNotFoundError):
                        total += size_on_disk(Path(parent, name).lstat().st_size)
        return total

    def write_invite(self, invite: Invite) -> None:
        """Write the invite file, unless this object has just written the same invite."""
        if invite != self._written_invite:
            write_durably(self.invite, f"{invite}\n".encode())
            self._written_invite = invite

    def load_state(self) -> NodeState:
        """Read node.json, or reconstruct it from the folder's other files if it is missing."""
        try:
            fields = json.loads(self._state_file.read_bytes())
            found = fields["format"]
            if found > FORMAT:
                raise NodeError(
                    f"{self.path} has format {found}, and we read up to {FORMAT}. Upgrade rollswarm."
                )
            return NodeState.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError):
            return self._rebuild_state()
        except (ValueError, KeyError, TypeError) as error:
            raise NodeError(
                f"{self._state_file} is damaged ({describe_error(error)}). Delete it: the node then makes it "
                "again from the folder's other files."
            ) from None

    def update_state(self, **changes: object) -> None:
        """Set the given fields of node.json, writing it only if it changes or is missing."""
        state = self.load_state()
        updated = state.model_copy(update=changes)
        if updated != state or not self._state_file.exists():
            write_durably(self._state_file, updated.model_dump_json(indent=2).encode())

    def current_run(self, *, may_rebuild: bool = False) -> Run:
        """Open the folder's current run.

        Raises NodeError if its ledger was lost, unless the caller `may_rebuild` it from peers.
        """
        state = self.load_state()
        name = state.chain or state.run
        if name is None:
            raise NodeError(
                f"{self.path} holds no run. Name the folder of a node that has trained or joined."
            )
        run_id = bytes.fromhex(name)
        path = self._run_path(run_id)
        # This comes first, because opening a missing ledger would create it.
        if not may_rebuild and _size_of(path / "ledger.sqlite") == 0:
            self._raise_if_ledger_lost(path)
        if (run := self.find_run(run_id)) is None:
            raise NodeError(f"{path / 'manifest'} is missing. {_COPY_MANIFEST}")
        if may_rebuild:
            self.note_lost_steps(run)
        elif run.state.height < 0:
            with ExitStack() as closer:  # It closes the run only if the check raises.
                closer.enter_context(run)
                self._raise_if_ledger_lost(path)
                closer.pop_all()
        return run

    def current_run_path(self) -> Path | None:
        """Return the folder of the current run's files, or None if there is no such run."""
        state = self.load_state()
        name = state.chain or state.run
        return None if name is None else self._run_path(bytes.fromhex(name))

    def note_lost_steps(self, run: Run) -> None:
        """Mark an empty ledger as behind, if the folder's other files show that the run had made steps."""
        if run.state.height >= 0:
            return
        if (step := self._last_step_seen(run.path)) >= 0:
            run.ledger.mark.expect(step)

    def local_workers(self) -> list["Folder"]:
        """List the folders of the workers that this folder's trainer has ever started."""
        return [Folder(path) for path in sorted(self.path.glob("workers/*/"))]

    def shards_of(self, run_id: bytes) -> ShardStore:
        """Open a run's shards for reading, without its ledger."""
        return ShardStore(self._run_path(run_id) / "shards", read_only=True)

    def find_run(self, run_id: bytes) -> Run | None:
        """Open the run with this id, or return None if the folder has no manifest for it."""
        path = self._run_path(run_id)
        try:
            return Run(path, Signed.decode((path / "manifest").read_bytes()), run_id)
        except FileNotFoundError:
            return None
        except BadMessage as error:
            raise NodeError(f"The run in {path} cannot be opened: {error}. {_COPY_MANIFEST}") from None

    def fresh_shards(self) -> ShardStore:
        """Create an empty shard store for a run that has no id yet.

        Pass it to `add_run` once it is filled.
        """
        draft = self.path / "runs" / "new" / "shards"
        shutil.rmtree(draft, ignore_errors=True)
        return ShardStore(draft)

    def add_run(self, manifest: Signed, shards: ShardStore | None = None) -> Run:
        """Store a run's manifest, move in any `shards` from `fresh_shards`, and open the run."""
        path = self._run_path(manifest.id)
        if shards is not None:
            shards.folder.parent.rename(path)
        path.mkdir(parents=True, exist_ok=True)
        write_durably(path / "manifest", manifest.encode())
        return Run(path, manifest, manifest.id)

    def _run_path(self, run_id: bytes) -> Path:
        return self.path / "runs" / run_id.hex()

    def _raise_if_ledger_lost(self, path: Path) -> None:
        if (step := self._last_step_seen(path)) < 0:
            return
        remedy = "Start this folder's node, which gets the commits from its peers."
        if self.load_state().role == "learner":  # Its peers keep no copy of its chain.
            remedy = "Copy that one file from a backup, or start a new learner in another folder."
        raise NodeError(
            f"{path / 'ledger.sqlite'} is missing or empty, though the run had reached step {step}. {remedy}"
        )

    def _last_step_seen(self, path: Path) -> int:
        """Return the latest step of the run in `path` that any file besides its ledger shows, or -1."""
        _, marked = LedgerMark(path / "ledger.sqlite").reached
        saved = [int(file.stem) for file in path.glob("checkpoints/*") if file.stem.isdecimal()]
        logged = -1
        with suppress(FileNotFoundError), self.metrics.open("rb") as lines:
            logged = sum(1 for _ in lines) - 1  # A line for each step from 0.
        return max(marked, logged, *saved)

    def _rebuild_state(self) -> NodeState:
        """Work out from the other files what a missing node.json held."""
        paths = sorted(self.path.glob(_RUN_FOLDERS), key=lambda path: path.stat().st_mtime)
        if not paths:
            return NodeState()
        me = Identity.load(self.key).id if self.key.exists() else None
        owner = Identity.load(self.owner_key).id if self.owner_key.exists() else None
        candidates = [_state_if_trained(path, me, owner) for path in paths]
        trained = [state for state in candidates if state is not None]
        if len(trained) > 1:
            raise NodeError(
                f"{self._state_file} is missing, and {self.path / 'runs'} holds several runs that this "
                "node has trained. Move all but one of them out of it."
            )
        state = trained[0] if trained else NodeState(run=paths[-1].name, role="worker")
        with suppress(OSError, ValueError, NodeError):  # Without the invite, the node takes a new port.
            seeds = Invite.parse(self.invite.read_text()).seeds
            state.port = next((seed.port for seed in seeds if seed.peer == me and not seed.via), 0)
            state.peers = [str(seed) for seed in seeds if seed.peer != me]
        return state


def _state_if_trained(path: Path, me: str | None, owner: str | None) -> NodeState | None:
    """Return the state of a node that trained the run in `path`, or None if this one only followed it."""
    try:
        manifest = Signed.decode((path / "manifest").read_bytes()).open(Manifest)
    except (FileNotFoundError, BadMessage):
        manifest = None
    is_ours = owner is not None  # Without a manifest, an owner's key is the only hint.
    if manifest is not None:
        is_ours = manifest.trainer == me or manifest.owner == owner
    if not (is_ours or (path / "checkpoints").exists() or (path / "promises").exists()):
        return None
    if manifest is None or manifest.recipe.share is None:
        return NodeState(run=path.name, role="trainer")
    if manifest.swarm is None:
        return NodeState(run=path.name, role="learner")
    return NodeState(run=manifest.swarm.hex(), chain=path.name, role="learner")


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
