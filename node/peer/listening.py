"""Bringing a node online. It keeps its port from one start to the next, so that invites outlive restarts."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

from ...swarm.address import LOOPBACK, Address
from ...swarm.discovery.discovery import Discovery
from ...swarm.transport.transport import open_transport
from ..errors import NodeError, TransientError
from ..report.activity import Activity
from ..run.folder import Folder
from .addresses import all_interfaces
from .connection import Connection
from .options import Options

_PORT_TIMEOUT = 3.0
"""Seconds to wait for a port. The daemon of a node that was just killed holds its port a moment longer."""
_FAMILIES = {"dns": socket.AF_UNSPEC, "dns4": socket.AF_INET, "dns6": socket.AF_INET6}
"""The address family in which each kind of host name is looked up."""


@asynccontextmanager
async def listen(
    folder: Folder,
    run: bytes,
    seeds: Sequence[Address],
    options: Options,
    activity: Activity,
    *,
    is_relay: bool = False,
) -> AsyncIterator[Connection]:
    """Come online as the folder's node, in the swarm of the run whose id is `run`."""
    activity.doing("starting the network")
    saved = folder.load_state()
    identity = folder.identity()
    seeds = [*seeds, *options.peers]
    is_new = saved.run != run.hex()
    if seeds and is_new and all(seed.peer == identity.id for seed in seeds):
        raise NodeError(
            f"The invite names only the key in {folder.path}, so that is a copy of another node's. "
            "Name another --home, and copy no node.key into it."
        )
    wanted = await _resolve_names(options.listen) or _default_addresses(seeds, options)
    addresses = await _claim_ports(wanted, saved.port)
    if saved.port not in (0, addresses[0].port) and not wanted[0].port:
        activity.warn(f"Port {saved.port} is taken, so this node has a new one, and a new invite.")
    peers = [] if is_new else saved.peers
    folder.update_state(port=addresses[0].port, peers=peers)
    with ExitStack() as resources:
        async with open_transport(
            identity, addresses, options.announce, upnp=options.upnp, upload=options.caps.upload
        ) as network:
            known = [Address.parse(address) for address in peers]
            discovery = Discovery(network, run, seeds, known, is_relay=is_relay)
            remembered = None if is_new or not saved.port else known
            connection = Connection(
                run, network, discovery, addresses, folder, activity, resources, remembered
            )
            folder.write_invite(connection.invite)
            yield connection


def local_dial_address(listening: Address, peer: str) -> Address:
    """Return the address at which another process on this machine dials a `peer` bound to `listening`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listening.host, listening.host)
    return replace(listening, host=host, peer=peer)


def _default_addresses(seeds: Sequence[Address], options: Options) -> list[Address]:
    """Choose where to listen without --listen: on loopback only, if the whole swarm is on this machine."""
    is_local = all(address.is_loopback for address in (*seeds, *options.announce)) and not options.upnp
    port = options.announce[0].port if options.announce else 0
    return [replace(LOOPBACK, port=port)] if is_local else all_interfaces(port)


async def _resolve_names(wanted: Sequence[Address]) -> list[Address]:
    """Return `wanted`, with each host name replaced by the addresses of this machine that it stands for."""
    resolved = []
    for address in wanted:
        if address.via:
            raise NodeError(f"--listen takes an address of this machine, not {address}. Give that to --peer.")
        resolved += await _own_addresses(address) if address.scheme in _FAMILIES else [address]
    return list(dict.fromkeys(resolved))


async def _own_addresses(named: Address) -> list[Address]:
    """Look up a host name, and return those of its addresses that this machine has, IPv4 first."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            named.host, None, family=_FAMILIES[named.scheme], type=socket.SOCK_STREAM
        )
    except (OSError, UnicodeError):
        raise TransientError(f"Cannot listen on {named.host}: no such host. Change --listen.") from None
    addresses = [
        Address("ip6" if family == socket.AF_INET6 else "ip4", str(host), named.port)
        for family, _, _, _, (host, *_) in found
    ]
    own = sorted(address for address in addresses if address.is_local)
    if not own:
        raise TransientError(_explain_foreign_address(named))
    return own


async def _claim_ports(wanted: Sequence[Address], preferred_port: int) -> list[Address]:
    """Return `wanted`, with port 0 replaced by `preferred_port` if that is free, and else by a new port."""
    claimed = []
    for address in wanted:
        try:
            first_choice = replace(address, port=address.port or preferred_port)
            port = await _find_free_port(first_choice, is_required=bool(address.port))
        except OSError as error:
            raise TransientError(_explain_bind_error(address, error)) from None
        claimed.append(replace(address.without_peer, port=port))
        if not address.port:  # The other addresses get the same port if they can.
            preferred_port = port
    return claimed


def _explain_bind_error(address: Address, error: OSError) -> str:
    if error.errno == errno.EADDRNOTAVAIL:
        return _explain_foreign_address(address)
    return f"Cannot listen on {_host_and_port(address)}: {error.strerror}. Change --listen."


def _explain_foreign_address(address: Address) -> str:
    return (
        f"Cannot listen on {_host_and_port(address)}: it is not an address of this machine. If a router "
        "forwards it here, give it to --announce instead."
    )


def _host_and_port(address: Address) -> str:
    host = f"[{address.host}]" if address.scheme == "ip6" else address.host
    return f"{host}:{address.port}"


async def _find_free_port(address: Address, *, is_required: bool) -> int:
    """Return the address's port once it is free. If it stays taken, return another or raise OSError."""
    deadline = time.monotonic() + _PORT_TIMEOUT
    while address.port and time.monotonic() < deadline:
        try:
            return address.try_binding()
        except OSError:
            await asyncio.sleep(0.1)
    last_choice = address if is_required else replace(address, port=0)
    return last_choice.try_binding()
