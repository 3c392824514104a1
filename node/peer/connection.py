"""A node's connection to one run's swarm, which comes before the node holds anything of the run."""

import asyncio
import random
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...swarm.address import Address, rank_for_advertising
from ...swarm.discovery.address_book import MAX_ADDRESSES
from ...swarm.discovery.discovery import Discovery
from ...swarm.discovery.duplicate_key import DuplicateKeyWatch
from ...swarm.errors import SwarmError
from ...swarm.identity import Identity, short_id
from ...swarm.transport.transport import Transport, open_transport
from ...swarm.wire import Signed
from ..lifecycle import supervise
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite, invite_scope_warning
from ..run.protocol import fetch_manifest
from .connection_monitor import ConnectionMonitor

RETRY_SECONDS = 0.5
_OWN_ADDRESSES = 3
"""The most addresses of this node in an invite, so that there is room for other peers'."""
_FAILURES_SHOWN = 2

T = TypeVar("T")


@dataclass(frozen=True)
class Connection:
    """A transport, and the search for one run's peers over it. Get one from `listen` or `visit`."""

    run_id: bytes
    """The id of the run."""
    network: Transport
    discovery: Discovery
    listening: Sequence[Address] = ()
    """The addresses that the node is bound to."""
    folder: Folder | None = None
    """None for a visitor, such as `rollswarm status INVITE`."""
    activity: Activity = field(default_factory=Activity)
    resources: ExitStack = field(default_factory=ExitStack)
    """What the node's RPC handlers use. `listen` closes it after the transport: peers call until then."""
    remembered_peers: Sequence[Address] | None = None
    """The peers of earlier starts. None if the folder has never been online in this run."""

    @property
    def invite(self) -> Invite:
        """An invite that names this node, and also relays and trainers so that it outlives this node."""
        discovery = self.discovery
        own = [address for address in discovery.addresses if not address.via][:_OWN_ADDRESSES]
        stable_peers = discovery.stable_neighbours
        candidates = [address for address in discovery.neighbour_addresses if address.peer in stable_peers]
        candidates += discovery.seeds
        usable = set(rank_for_advertising([*own, *candidates]))
        others = [
            address
            for address in dict.fromkeys(candidates)
            if address in usable and not address.via and address not in own
        ]
        # The widest scope comes first. Within a scope, each peer gets one place before any gets a second.
        first_address = {address.peer: address for address in reversed(others)}
        others.sort(key=lambda address: (-address.scope, first_address[address.peer] != address))
        ranked = [address for address in own if address in usable] + others
        addresses = ranked[:MAX_ADDRESSES] or self.network.addresses[:1]
        return Invite(run=self.run_id, addresses=tuple(map(str, addresses)))

    @property
    def failure_details(self) -> str:
        """The addresses that fail and why, as text to append to a sentence. Trainers and seeds come first."""
        discovery = self.discovery
        failures = discovery.failures
        seeds = {seed.peer for seed in discovery.seeds}
        ranked = sorted(
            failures, key=lambda address: (address.peer not in discovery.wanted, address.peer not in seeds)
        )
        shown = ranked[:_FAILURES_SHOWN]
        return "".join(f" ({address.without_peer}: {failures[address]})" for address in shown)

    def connected_trainers(self, run: Run) -> list[str]:
        """List the run's other trainers that this node is connected to, the oldest first."""
        neighbours = self.discovery.neighbours
        return [peer for peer in run.state.by_seniority if peer != self.network.id and peer in neighbours]

    async def wait_to_retry(self, seconds: float = RETRY_SECONDS) -> None:
        """Wait before trying again, while discovery looks for whoever is missing."""
        self.discovery.refresh_soon()
        await asyncio.sleep(seconds)

    async def run_connected(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` while staying connected. Raises if the network fails for good."""
        helpers = [self.network.watch(), self.discovery.run()]
        if self.folder is not None:
            monitor = ConnectionMonitor(
                self.network, self.discovery, self.folder, self.activity, lambda: self.invite
            )
            key_watch = DuplicateKeyWatch(self.network, self.discovery, self.activity.warn)
            helpers += [monitor.run(), key_watch.run()]
        return await supervise(main, *helpers)

    async def open_run(self, folder: Folder) -> Run:
        """Open the run in `folder` until the node goes offline. A new run's manifest comes from peers."""
        run = folder.find_run(self.run_id) or folder.add_run(await self.wait_for_manifest(self.activity))
        self.resources.enter_context(run)
        if folder.load_state().role == "trainer":
            folder.note_lost_steps(run)
        else:  # Only a trainer could fork the run by lacking commits. Any other node just fetches them.
            run.ledger.confirm()
        return run

    async def wait_for_manifest(self, activity: Activity) -> Signed:
        """Ask peers for the run's manifest until one gives it, showing on `activity` what goes wrong."""
        activity.doing("looking for the swarm")
        discovery = self.discovery
        has_warned = False
        while True:
            await discovery.changed.wait()
            last_error = ""
            for peer in random.sample(sorted(discovery.neighbours), len(discovery.neighbours)):
                try:
                    return await fetch_manifest(self.network, peer, self.run_id)
                except SwarmError as error:
                    last_error = f" ({short_id(peer)}: {error})"
            if discovery.failures and not (discovery.neighbours or has_warned):
                has_warned = True
                if advice := invite_scope_warning(discovery.seeds):
                    activity.warn(advice)
            details = f"{self.failure_details}{last_error}"
            if discovery.failures and not (discovery.neighbours or discovery.incompatible_peers):
                details += "; the run may have ended"
            activity.doing(f"waiting for a peer of this run to answer{details}")
            discovery.refresh_soon()


@asynccontextmanager
async def visit(invite: Invite, identity: Identity) -> AsyncIterator[Connection]:
    """Come online for a moment, listening nowhere and announcing nothing."""
    async with open_transport(identity) as network:
        yield Connection(invite.run, network, Discovery(network, invite.run, invite.seeds))


def show_invite_scope(connection: Connection) -> None:
    """Tell the user who can use the invite, unless anyone can. For a purely local run that is no warning."""
    seeds = connection.invite.seeds
    if advice := invite_scope_warning(seeds):
        if seeds[0].is_loopback:
            connection.activity.note(advice)
        else:
            connection.activity.warn(advice)
