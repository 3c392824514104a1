"""Where a node listens. It keeps its port, so that invites outlive restarts."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from ...swarm.address import Address
from ..errors import NodeError, Transient

LOOPBACK = Address("ip4", "127.0.0.1", 0)

_PORT_PATIENCE = 3.0
"""The daemon of a node that was just killed holds the port a moment longer."""


def everywhere() -> list[Address]:
    """Every interface, over IPv6 too if this machine has it."""
    both = [Address("ip4", "0.0.0.0", 0), Address("ip6", "::", 0)]
    try:
        both[1].try_binding()
    except OSError:
        return both[:1]
    return both


async def claim(wanted: Sequence[Address], kept_port: int) -> list[Address]:
    """`wanted`, with port 0 replaced by `kept_port` if that is free, and by a new port otherwise."""
    claimed = []
    for address in wanted:
        if address.scheme.startswith("dns") or address.via:
            raise NodeError(f"--listen takes an IP address, not {address}. Give a name to --announce.")
        try:
            port = await _free_port(
                replace(address, port=address.port or kept_port), insist=bool(address.port)
            )
        except OSError as error:
            raise Transient(f"Cannot listen on {address}: {error.strerror}. Change --listen.") from None
        claimed.append(replace(address.bare, port=port))
        kept_port = kept_port if address.port else port
    return claimed


def from_this_machine(listening: Address, peer: str) -> Address:
    """How a process beside us dials a peer that listens on `listening`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listening.host, listening.host)
    return replace(listening, host=host, peer=peer)


async def _free_port(address: Address, *, insist: bool) -> int:
    deadline = time.monotonic() + _PORT_PATIENCE
    while address.port and time.monotonic() < deadline:
        try:
            return address.try_binding()
        except OSError:
            await asyncio.sleep(0.1)
    return (address if insist else replace(address, port=0)).try_binding()
