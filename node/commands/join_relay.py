"""`rollswarm join --role relay`: an entry point for new peers, and a route to peers behind NAT.

A relay follows the ledger and holds no model.
"""

import asyncio
from functools import partial
from pathlib import Path

from ...swarm.discovery.discovery import Mode
from ...swarm.discovery.relay import Relay
from ..errors import NodeError
from ..lifecycle import supervise
from ..peer.connection import Connection
from ..peer.follower import LedgerFollower
from ..peer.opening import OpenNode, open_node
from ..peer.options import Options
from ..peer.resources import ADDRESS_NOTICE, resource_limits
from ..policy.compute import Compute
from ..report.activity import Activity
from ..run.invite import Invite
from ..run.resources import LEDGER_DISK, format_size

_ADDRESSES_SHOWN = 2
_IDLE_REPORT_SECONDS = 5.0
_BUSY_REPORT_SECONDS = 60.0
"""How often the screen's totals are updated once the relay has carried any traffic."""


async def join_as_relay(invite: Invite, home: Path, options: Options, activity: Activity) -> None:
    """Join a run as a relay, and carry its peers' traffic until it ends."""
    with (
        open_node(home, "relay", options, activity, invite) as opened,
        resource_limits(Compute("cpu", 1), options.caps),
    ):
        activity.note(f"A relay keeps the ledger and no model, and carries others' traffic. {ADDRESS_NOTICE}")
        await opened.run_online(invite.run, partial(_relay_and_follow, opened))
    activity.note("The run has ended.")


async def _relay_and_follow(opened: OpenNode, connection: Connection) -> None:
    """Start relaying before fetching the run, since its owner may have no other way to be reached."""
    relay = Relay(connection.network, lambda peer: peer in connection.discovery.neighbours)
    await relay.serve()
    addresses = connection.discovery.addresses[:_ADDRESSES_SHOWN]
    opened.activity.note("This relay is up. A trainer that it cannot dial connects to it with:")
    opened.activity.command(" ".join(f"--peer {address}" for address in addresses))
    await supervise(_follow_ledger(opened, connection, relay), _warn_if_unreachable(connection))


async def _follow_ledger(opened: OpenNode, connection: Connection, relay: Relay) -> None:
    """Keep a copy of the ledger and serve it, until the run ends."""
    folder = opened.folder
    disk_limit = opened.options.caps.disk or LEDGER_DISK

    def check_disk() -> None:
        if folder.size() > disk_limit:
            raise NodeError(
                f"{folder.path} has outgrown {format_size(disk_limit)}. Allow more with --max-disk."
            )

    run = await connection.open_run(folder)
    folder.update_state(run=run.id.hex(), role="relay")
    node = opened.attach(run, connection)
    follower = LedgerFollower(node, check_disk)
    await node.serve()
    if run.state.recipe.share:  # This never returns: other learners may outlast the creator's chain.
        await supervise(follower.run(parallel=2), _report_traffic(connection, relay))
    await node.ledger_sync.acknowledge_end(
        await supervise(follower.until_ended(), follower.run(parallel=2), _report_traffic(connection, relay))
    )
    await node.ledger_sync.drain()


async def _report_traffic(connection: Connection, relay: Relay) -> None:
    while True:
        peers = len(connection.discovery.neighbours)
        carried = format_size(relay.carried)
        connection.activity.doing(f"relaying: {peers} peers, {relay.circuits} circuits, {carried} carried")
        await asyncio.sleep(_BUSY_REPORT_SECONDS if relay.carried else _IDLE_REPORT_SECONDS)


async def _warn_if_unreachable(connection: Connection) -> None:
    await connection.discovery.changed.until(
        lambda: connection.discovery.mode in (Mode.RELAYED, Mode.OUTBOUND)
    )
    port = connection.listening[0].port
    connection.activity.warn(
        f"Peers cannot dial this relay, so they cannot use it. Open TCP port {port} to this machine."
    )
