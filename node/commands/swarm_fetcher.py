"""Fetching a run's stored data for a command that reads the run by its invite."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from ...swarm.broadcast.store import Blob
from ...swarm.errors import NotHeld, SwarmError, Unreachable
from ..peer.node import Node
from ..peer.observer import read_whole_ledger
from ..run.protocol import fetch_newest_snapshot
from ..run.snapshots import Snapshot

T = TypeVar("T")


class SwarmFetcher:
    """A source of a run's stored data in the swarm. It retries while peers are busy or out of reach."""

    def __init__(self, node: Node, retry_seconds: float) -> None:
        self._node = node
        self._retry_seconds = retry_seconds

    async def adopt_newest_snapshot(self) -> None:
        """Record the trainers' newest snapshot, from which versions are rebuilt if older patches are gone."""
        node = self._node
        try:
            snapshot = await self._with_retries(self._fetch_newest_snapshot)
        except SwarmError:  # If it was needed, the versions that cannot be rebuilt make an audit incomplete.
            return
        if snapshot is None:
            return
        if snapshot.step > node.run.state.step:  # The run has advanced since we read the ledger.
            await read_whole_ledger(node)
        if snapshot.matches_ledger(node.run.ledger):
            node.run.keep_snapshot(snapshot)

    async def fetch(self, blob: Blob) -> None:
        """Fetch a blob, unless a trainer says that it is not held. Raises SwarmError on any other failure."""
        if self._node.run.shards.missing(blob):
            await self._with_retries(lambda: self._fetch_if_held(blob))

    async def _fetch_if_held(self, blob: Blob) -> None:
        try:
            await self._node.blobs.fetch_once(blob)
        except NotHeld:
            return
        except Unreachable:
            self._require_trainers()  # "No trainer is connected" is a more useful error than this one.
            raise

    def _require_trainers(self) -> list[str]:
        """Return the connected trainers. Raises Unreachable if there is none."""
        trainers = self._node.connected_trainers()
        if not trainers:
            raise Unreachable("no trainer is connected")
        return trainers

    async def _fetch_newest_snapshot(self) -> Snapshot | None:
        node = self._node
        trainers = self._require_trainers()
        snapshots = [await fetch_newest_snapshot(node.network, trainer, node.run) for trainer in trainers]
        return max(filter(None, snapshots), key=lambda snapshot: snapshot.step, default=None)

    async def _with_retries(self, request: Callable[[], Awaitable[T]]) -> T:
        deadline = time.monotonic() + self._retry_seconds
        while time.monotonic() < deadline:
            with suppress(SwarmError):
                return await request()
            await self._node.connection.wait_to_retry()
        self._retry_seconds = 0.0  # If the swarm is gone, wait for it once and not at every step.
        return await request()
