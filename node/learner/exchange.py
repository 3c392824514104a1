"""Pulling other learners' offers in the background, so that a step never waits for the network.

A *visit* is the task that follows one sender: it loads a replica of its model, and then queues its offers.
"""

import asyncio
import logging
import random
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ...swarm.errors import BadMessage, SwarmError
from ...swarm.identity import short_id
from ...swarm.timing import Notifier
from ...swarm.wire import Signed
from ..errors import NodeError, describe_error
from ..peer.ledger_sync import DRAIN_SECONDS
from ..peer.node import Node
from ..policy.compute import Compute
from ..recipe import Share
from ..records import Group, Offer
from ..report.live import LEARNER_STATUS, LearnerStatus
from ..run.manifest import Manifest
from ..run.protocol import ManifestRequest, fetch_manifest
from ..run.resources import ResourceLimits, format_size
from ..run.routes import is_near
from .offers import MAX_OFFERS, OFFERS, OffersRequest
from .replicas import SenderLedger, SenderReplica
from .selection import TRIES_PER_GROUP, OfferQueue, OfferSelector

MAX_VISITS = 32
MAX_REPLICAS = 8
IDLE_STEPS = 16
"""A sender that gave no group for so many of our steps gives way to one that waits, and stays out as long."""

_MAX_ATTEMPTS = 8
"""The failures after which a visit ends, so that another peer may get its place."""
_FIRST_RETRY_SECONDS = 0.25
"""The delay after a first failure, which then doubles. The peer may be no learner, or still be loading."""
_MAX_RETRY_SECONDS = 30.0
_POLL_SECONDS = 0.25
_MEMORY_CAP_PER_BYTE = 8
"""Replicas get a quarter of the user's memory cap, and each takes twice its model's size."""
_DISK_CAP_PER_BYTE = 24
"""Replicas get a quarter of the user's disk cap, and each takes up to six times its model's size."""
_MAX_MODEL_NAME = 100

log = logging.getLogger(__name__)


class SenderSlots:
    """Tracks which senders are of use, so that an idle one can give up its visit and its replica."""

    def __init__(self) -> None:
        self.step = 0
        """The number of steps that we have taken since the start. It is this class's clock."""
        self._last_useful: dict[str, int] = {}
        """For each sender: the step at which it was added, or last gave us a group."""
        self._evicted_at: dict[str, int] = {}

    def add(self, peer: str) -> None:
        """Count a sender's idle steps from now."""
        self._last_useful[peer] = self.step

    def remove(self, peer: str) -> None:
        """Stop counting a sender's idle steps."""
        self._last_useful.pop(peer, None)

    def next_step(self, taken_from: Iterable[str]) -> None:
        """Record a step that took groups from these senders."""
        self.step += 1
        self._last_useful |= {peer: self.step for peer in taken_from if peer in self._last_useful}
        self._evicted_at = {
            peer: step for peer, step in self._evicted_at.items() if self.step - step < IDLE_STEPS
        }

    def is_evicted(self, peer: str) -> bool:
        """Return whether a sender was evicted too recently to be visited again."""
        return peer in self._evicted_at

    def evict(self, among: Iterable[str]) -> str | None:
        """Evict and return the sender that has been idle for longest, if that is `IDLE_STEPS` or more."""
        idlest = min(self._last_useful.keys() & among, key=self._last_useful.__getitem__, default=None)
        if idlest is None or self.step - self._last_useful[idlest] < IDLE_STEPS:
            return None
        self.remove(idlest)
        self._evicted_at[idlest] = self.step
        return idlest


class _NoRoom(NodeError):
    """A sender's model does not fit beside the replicas that we hold."""


class OfferExchange:
    """Visits other learners, and keeps a queue of each one's offers that is ready to be verified."""

    def __init__(
        self,
        node: Node,
        creator: SenderLedger | None,
        selector: OfferSelector,
        compute: Compute,
        scratch: Path,
        caps: ResourceLimits,
    ) -> None:
        """`creator` follows the ledger that the invite names, unless it is ours. Replicas go in `scratch`."""
        self.met: set[str] = set()
        """The first learners that we have met, whether or not we could hold their models."""
        self.changed = Notifier()
        """Notified when we meet a learner, and when a step has taken its groups."""
        self._node = node
        self._run = node.run
        self._network = node.network
        self._creator = creator
        self._selector = selector
        self._compute = compute
        self._scratch = scratch
        self._caps = caps
        self._queues: dict[str, OfferQueue] = {}
        self._replicas: dict[str, SenderReplica] = {}
        self._slots = SenderSlots()
        self._visits: dict[str, asyncio.Task[None]] = {}
        self._warned_of: set[str] = set()
        self._selecting = asyncio.Lock()

    @property
    def _share(self) -> Share:
        share = self._run.state.recipe.share
        assert share is not None, "a learner's recipe has one"
        return share

    async def run(self) -> None:
        """Keep visiting other learners until cancelled. Returns at once if we take no groups from others."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        async with asyncio.TaskGroup() as tasks:
            try:
                while self._takes_groups():
                    self._start_visits(tasks)
                    await self._node.discovery.changed.wait(1.0)
            finally:  # `_release` would keep a node that is stopping waiting for the model thread.
                while self._replicas:
                    _, replica = self._replicas.popitem()
                    replica.drop()
                shutil.rmtree(self._scratch, ignore_errors=True)  # With those whose drop is still queued.

    async def select_groups(self) -> list[Group]:
        """Choose the next step's groups from the queued offers. Each sender is then asked for more."""
        async with self._selecting:
            groups = await self._compute(self._selector.pick, dict(self._queues), self._share)
        self._slots.next_step(group.worker for group in groups)
        cheats = [peer for peer in self._queues if self._selector.reputations.is_blocked(peer)]
        for peer in cheats:
            self._node.activity.warn(
                f"Rejected an offer of {short_id(peer)}, which failed verification. "
                "No more of its offers are taken."
            )
            self._visits[peer].cancel()
        self.changed.notify()
        return groups

    async def drain(self) -> None:
        """Stay a little for the learners that have not finished, which may yet want our last groups."""

        async def wait_for(peer: str) -> None:
            with suppress(SwarmError):
                while not (await self._fetch_status(peer)).finished:
                    self._node.activity.doing(f"offering the last groups to {short_id(peer)}")
                    await asyncio.sleep(_POLL_SECONDS)

        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(*map(wait_for, list(self._visits)))

    def _takes_groups(self) -> bool:
        max_groups, _ = self._share.quota(self._run.state.recipe.training)
        return max_groups > 0

    def _start_visits(self, tasks: asyncio.TaskGroup) -> None:
        """Forget the visits that have ended, and start new ones as far as there is room."""
        visits = self._visits
        for peer in [peer for peer, visit in visits.items() if visit.done()]:
            del visits[peer]
            self._slots.remove(peer)
        candidates = list(filter(self._may_visit, self._node.discovery.holders - visits.keys()))
        if candidates and len(visits) == MAX_VISITS:
            self._evict_idlest(visits)
        for peer in random.sample(candidates, min(len(candidates), MAX_VISITS - len(visits))):
            visits[peer] = tasks.create_task(self._visit_with_retries(peer))
            self._slots.add(peer)

    def _may_visit(self, peer: str) -> bool:
        return not (self._selector.reputations.is_blocked(peer) or self._slots.is_evicted(peer))

    def _evict_idlest(self, among: Iterable[str]) -> bool:
        """End the visit of a sender that has long been idle. Returns whether there was one."""
        idlest = self._slots.evict(among)
        if idlest is None:
            return False
        self._visits[idlest].cancel()
        return True

    async def _fetch_status(self, peer: str) -> LearnerStatus:
        return await self._network.call(peer, LEARNER_STATUS, ManifestRequest(run=self._run.swarm))

    async def _visit_with_retries(self, peer: str) -> None:
        """Visit a peer while it is connected. Only a network error is worth a prompt retry."""
        backoff = _FIRST_RETRY_SECONDS
        for _ in range(_MAX_ATTEMPTS):
            delay = _MAX_RETRY_SECONDS
            try:
                await self._visit(peer)
            except _NoRoom as error:
                self._warn_once(peer, f"{error} Raise share.hold_gb, and any cap, to use its groups.")
            except NodeError as error:
                self._warn_once(peer, f"The groups of {short_id(peer)} cannot be verified here. {error}")
            except SwarmError as error:
                log.debug("no offers from %s: %r", peer, str(error))
                delay = backoff
            except Exception as error:  # An untrusted peer's model, ledger or patch may raise anything.
                self._warn_once(
                    peer, f"The model of {short_id(peer)} cannot be loaded: {describe_error(error)}"
                )
            finally:
                await self._release(peer)
            if peer not in self._node.discovery.neighbours:
                return
            await asyncio.sleep(delay)
            backoff = min(2 * backoff, _MAX_RETRY_SECONDS)

    async def _visit(self, peer: str) -> NoReturn:
        """Load the peer's model if we verify offers, and then queue its offers once for each of our steps."""
        status = await self._fetch_status(peer)
        await self._follow_if_creator(status)
        try:
            if self._share.accept == "verified":
                await self._load_replica(peer, status)
        finally:
            if len(self.met) < MAX_VISITS:
                self.met.add(peer)
            self.changed.notify()
        self._node.activity.note(f"Met {short_id(peer)}, which trains {status.model[:_MAX_MODEL_NAME]}.")
        since = 0
        while True:
            _, max_per_sender = self._share.quota(self._run.state.recipe.training)
            limit = min(TRIES_PER_GROUP * max_per_sender, MAX_OFFERS)
            request = OffersRequest(run=self._run.swarm, since=since, most=limit)
            reply = await self._network.call(peer, OFFERS, request)
            step = self._slots.step
            await self._follow_if_creator(status)
            if reply.offers:
                last_version = await self._enqueue(peer, status, reply.offers, limit)
                since = last_version + 1
                await self.changed.until(lambda: self._slots.step > step)  # noqa: B023
            else:
                await asyncio.sleep(OFFERS.wait if reply.finished else _POLL_SECONDS)

    async def _follow_if_creator(self, status: LearnerStatus) -> None:
        """Keep our copy of the creator's ledger current, so that the invite shows the run through us too."""
        if self._creator is not None and status.chain == self._run.swarm:
            await self._creator.follow()

    async def _enqueue(
        self, peer: str, status: LearnerStatus, new_offers: tuple[Signed, ...], limit: int
    ) -> int:
        """Queue a peer's newest offers, once its replica can verify them. Returns their last version."""
        async with self._selecting:  # While the queue is out, the selector does not touch the replica.
            queue = self._queues.pop(peer, OfferQueue())
        offers = [(Offer.decode(signed.body), signed) for signed in (*queue.offers, *new_offers)][-limit:]
        if any(offer.chain != status.chain for offer, _ in offers):
            raise BadMessage("its offers are of another ledger than its status named")
        last_version = max(offer.version for offer, _ in offers)
        recent = [(offer.version, signed) for offer, signed in offers if is_near(offer.version, last_version)]
        recent.sort(key=lambda versioned_offer: versioned_offer[0])
        first_version, _ = recent[0]
        replica = self._replicas.get(peer)
        if replica is None or await replica.fetch_versions(first_version, last_version):
            model = None if replica is None else replica.model
            self._queues[peer] = OfferQueue(deque(signed for _, signed in recent), model)
        return last_version

    async def _load_replica(self, peer: str, status: LearnerStatus) -> None:
        signed = await fetch_manifest(self._network, peer, status.chain)
        manifest = signed.open(Manifest)
        swarm = manifest.swarm or status.chain  # The creator's manifest names none, since it is the run's.
        if manifest.trainer != peer or swarm != self._run.swarm:
            raise BadMessage("the ledger that it names is not its own in this run")
        self._require_room(peer, manifest.model.total_bytes)
        path = self._scratch / status.chain.hex()
        replica = SenderReplica.create(path, signed, self._node.connection, self._compute)
        self._replicas[peer] = replica
        self._slots.add(peer)
        await replica.load(self._run)

    def _require_room(self, peer: str, size: int) -> None:
        """Raise _NoRoom unless a model of `size` bytes fits, or SwarmError if it may fit in a moment."""
        room = self._share.hold_bytes(self._run.manifest.model.total_bytes)
        if self._caps.memory:
            room = min(room, self._caps.memory // _MEMORY_CAP_PER_BYTE)
        if self._caps.disk:
            room = min(room, self._caps.disk // _DISK_CAP_PER_BYTE)
        held = sum(replica.run.manifest.model.total_bytes for replica in self._replicas.values())
        if held + size <= room and len(self._replicas) < MAX_REPLICAS:
            return
        if size <= room and self._evict_idlest(self._replicas):
            raise SwarmError("an idle replica is being dropped to make room for it")
        raise _NoRoom(
            f"The model of {short_id(peer)} takes {format_size(size)}, and this learner holds "
            f"{len(self._replicas)} of at most {MAX_REPLICAS} others, in {format_size(held)} of "
            f"{format_size(room)}."
        )

    async def _release(self, peer: str) -> None:
        """Drop a peer's queue and its replica."""
        self._queues.pop(peer, None)
        if (replica := self._replicas.pop(peer, None)) is not None:
            await self._compute(replica.drop)  # On the model thread, after any call that still reads it.

    def _warn_once(self, peer: str, warning: str) -> None:
        if peer not in self._warned_of and len(self._warned_of) < MAX_VISITS:
            self._warned_of.add(peer)
            self._node.activity.warn(warning)
