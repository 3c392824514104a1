"""Where this node may be dialled: its own addresses, those that witnesses confirm, and its relays."""

import random
import time
from collections.abc import Collection
from dataclasses import replace

from .address import Address, widest_first
from .book import MAX_ADDRESSES, Book, Presence
from .reachability import KNOCK, Knock, Reachability, Sighting
from .transport import Transport
from .wire import Signed

RELAYS = 2


class Whereabouts:
    def __init__(self, network: Transport, swarm: bytes, book: Book, *, is_relay: bool) -> None:
        self.reachability = Reachability()
        self.relays: list[str] = []
        """The neighbours through which we may be reached."""
        self.signed: Signed | None = None
        """What `presence` last made."""
        self._network = network
        self._swarm = swarm
        self._book = book
        self._is_relay = is_relay
        self._presence: Presence | None = None

    @property
    def addresses(self) -> list[Address]:
        """The widest first."""
        me, entries = self._network.id, self._book.entries
        circuits = [
            replace(address, peer=me, via=relay)
            for relay in self.relays
            for address in widest_first(each for each in entries[relay].addresses if not each.via)[:2]
        ]
        # One at most on a witness's word, so that liars cannot crowd out those that we know to be ours.
        seen = sorted(set(self.reachability.reached_at).difference(self._network.addresses))[:1]
        direct = widest_first([*self._network.addresses, *seen])
        return widest_first([*direct[: MAX_ADDRESSES - len(circuits)], *circuits])

    @property
    def relays_needed(self) -> int:
        return RELAYS if self.reachability.needs_relay(self._network.addresses) else 0

    def presence(self) -> Signed | None:
        """Signed anew whenever the addresses have changed. None if we listen nowhere."""
        if not self._network.addresses:
            return None
        addresses, before = tuple(map(str, self.addresses)), self._presence
        if before is None or before.addresses != addresses:
            serial = max(time.time_ns() // 1_000_000, before.serial + 1 if before else 0)
            presence = Presence(swarm=self._swarm, serial=serial, addresses=addresses, relay=self._is_relay)
            self._presence, self.signed = presence, self._network.sign(presence)
        return self.signed

    def choose_relays(self, neighbours: Collection[str], named: Collection[str]) -> None:
        """Anyone can claim to relay, so those that the user has `named` come first."""
        entries = self._book.entries
        offered = [peer for peer in neighbours if entries[peer].relay and entries[peer].addresses]
        offered.sort(key=lambda peer: (peer not in named, peer not in self.relays, random.random()))
        self.relays = offered[: self.relays_needed]

    async def ask_for_a_knock(self, witness: str, seen: str) -> bool:
        """Have a peer dial us on the host that it has `seen` us on. False if that would tell nothing new."""
        network, reachability = self._network, self.reachability
        if not (own := widest_first(network.addresses)):
            return False
        address = Address.parse(seen)
        port = next((each for each in own if each.host == address.host), own[0]).port
        address = replace(address, port=port, peer=network.id, via="")
        if not (
            address.scheme.startswith("ip")
            and reachability.is_worth_asking(witness, address, time.monotonic())
        ):
            return False
        reached = (await network.call(witness, KNOCK, Knock(port=port))).reached
        reachability.note(witness, Sighting(address, reached, time.monotonic()))
        await network.set_reachable(bool(reachability.reached_at))
        return True
