"""Getting blobs (weights, patches, batches of rollouts) from peers, and serving ours to them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import TypeVar
from weakref import WeakValueDictionary

from ...swarm.broadcast.fetcher import Broadcast
from ...swarm.broadcast.store import Blob, MissingShard
from ...swarm.errors import Unreachable
from ..report.activity import Activity, Phase
from ..run.folder import Run
from .connection import RETRY_SECONDS, Connection
from .missing_shards import MissingShardTimeout

T = TypeVar("T")


class BlobFetcher:
    """Fills the run's shard store from peers. Each shard is checked against its hash."""

    def __init__(self, run: Run, connection: Connection, activity: Activity) -> None:
        self._run = run
        self._connection = connection
        self._activity = activity
        self._broadcast = Broadcast(connection.network, run.shards, connection.network.upload.rate)
        self._locks = WeakValueDictionary[Blob, asyncio.Lock]()
        """One for each blob that is being fetched, so that two tasks do not both download it."""

    @property
    def wanted_by_peers(self) -> set[bytes]:
        """The shards that peers are downloading from us, which should not be deleted now."""
        return self._broadcast.seeder.wanted

    async def serve(self) -> None:
        """Serve our shards to the run's peers, to trainers first."""
        await self._broadcast.serve(self._run.require_access, lambda peer: peer in self._run.state.trainers)

    async def fetch(self, blob: Blob, what: str) -> None:
        """Get a blob, retrying and showing progress. Raises TransientError if clearly nobody has it."""
        timeout = MissingShardTimeout(self._run, self._connection, self._activity)
        await asyncio.to_thread(self._copy_from_local_workers, blob)
        while self._run.shards.missing(blob):
            progress = self._activity.doing(f"downloading {what} from peers", Phase.CATCHING_UP, unit="bytes")
            try:
                await self.fetch_once(blob, progress=progress)
            except Unreachable as error:
                self._activity.doing(f"waiting for a peer that holds {what} ({error})", Phase.CATCHING_UP)
                timeout.note_failure([blob], error)
                timeout.raise_if_expired(what)
                await self._connection.wait_to_retry(4 * RETRY_SECONDS)

    async def fetch_once(
        self,
        *blobs: Blob,
        progress: Callable[[int, int], None] = lambda held, size: None,
        origins: Sequence[str] = (),
        wait: float = 0.0,
    ) -> None:
        """Make one attempt to get blobs. Raises Unreachable if it leaves shards missing.

        Give `origins` for a new blob, which no worker holds yet: they are the trainers that made it. They are
        asked only for shards that no other trainer has, so one that hangs holds nobody up.
        """
        connection = self._connection
        async with AsyncExitStack() as locks:
            for blob in dict.fromkeys(blobs):
                await locks.enter_async_context(self._locks.setdefault(blob, asyncio.Lock()))
            if origins:
                holders = {*origins, *connection.connected_trainers(self._run)} - {connection.network.id}
            else:
                holders = connection.discovery.holders
            await self._broadcast.fetch(blobs, holders, origins or self._run.state.trainers, progress, wait)

    async def with_repair(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work`. If it finds a shard missing or damaged, get that from peers and start it again."""
        while True:
            try:
                return await work()
            except MissingShard as damage:
                await self.fetch(damage.blob, "a missing or damaged shard")

    def _copy_from_local_workers(self, blob: Blob) -> None:
        """Take missing shards from the folders within ours, whose workers may not be running."""
        if self._connection.folder is None:
            return
        for worker_folder in self._connection.folder.local_workers():
            store = worker_folder.shards_of(self._run.id)
            for data in filter(None, map(store.get, self._run.shards.missing(blob))):
                self._run.shards.put(data)
