"""A share run's survey: asking learners for their cards, for a dashboard."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...swarm.errors import SwarmError
from ..report.cards import CARD, MAX_LEARNERS, Card, Heard
from ..report.sightings import Sightings
from ..run.sync import ManifestRequest
from .survey import STALE_SECONDS, known_addresses

if TYPE_CHECKING:
    from .member import Member

ROUND_SECONDS, CALLS_A_ROUND = 0.5, 8
REST, NEIGHBOURS_REST, LONGEST_REST = 1.0, 4.0, 60.0
"""Seconds between calls to one peer. They double while it fails, but a neighbour may only be loading."""

log = logging.getLogger(__name__)


@dataclass
class _Contact:
    card: Card | None = None
    answered: float = 0.0
    waiting_since: float = 0.0
    has_stepped: bool = False
    failures: int = 0
    """In a row."""
    ended: float = -math.inf
    """When our last call did."""
    calling_since: float | None = None

    def is_silent(self, now: float) -> bool:
        hangs = self.calling_since is not None and now - self.calling_since >= STALE_SECONDS
        return hangs or self.failures > 0

    def hear(self, card: Card, now: float) -> None:
        if self.card is None or self.failures:
            self.waiting_since, self.has_stepped = now, False
        elif card.step != self.card.step:
            self.waiting_since, self.has_stepped = now, True
        self.card, self.answered, self.failures = card, now, 0


class Canvass:
    def __init__(self, member: "Member", clock: Callable[[], float] = time.monotonic) -> None:
        self._member = member
        self._me = member.link.network.id
        self._subject = member.run.manifest.trainer
        self._clock = clock
        self._contacts: dict[str, _Contact] = {}
        self._latest = Sightings(me=self._me)

    def sightings(self) -> Sightings:
        """For any thread."""
        return self._latest

    async def run(self) -> None:
        """Until cancelled."""
        calls: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._contacts = {each: self._contacts.get(each) or _Contact() for each in self._chosen()}
                for peer in calls.keys() - self._contacts.keys():
                    calls.pop(peer).cancel()
                for peer in self._due()[:CALLS_A_ROUND]:
                    self._contacts[peer].calling_since = self._clock()
                    calls[peer] = tasks.create_task(self._call(peer, self._contacts[peer]))
                await asyncio.sleep(ROUND_SECONDS)
                self._publish()

    def _chosen(self) -> list[str]:
        """Keys are free, so those that a card merely names come after all that we know at first hand."""
        status, contacts = self._member.activity.status, self._contacts
        cards = {peer: each.card for peer, each in contacts.items() if each.card is not None}
        answering = (each for each in cards if not contacts[each].failures)
        credited = [each.id for each in status.peers] if status else []
        named = itertools.zip_longest(*(card.senders for card in cards.values()))
        ranked = itertools.chain(
            [self._subject],
            answering,
            credited[: MAX_LEARNERS // 2],
            sorted(self._member.link.discovery.holders),
            cards,
            (each.peer for rank in named for each in rank if each is not None),
        )
        chosen: dict[str, None] = {}
        for peer in ranked:
            if len(chosen) == MAX_LEARNERS:
                break
            chosen[peer] = None
        return list(chosen)

    def _due(self) -> list[str]:
        """The learner whose ledger we read, and then those that have waited longest."""
        now, near = self._clock(), self._member.link.discovery.holders

        def is_due(peer: str, contact: _Contact) -> bool:
            longest = REST if peer == self._subject else NEIGHBOURS_REST if peer in near else LONGEST_REST
            rest = min(REST * 2 ** min(contact.failures, 8), longest)
            return contact.calling_since is None and now - contact.ended >= rest

        due = (peer for peer, contact in self._contacts.items() if is_due(peer, contact))
        return sorted(due, key=lambda peer: (peer != self._subject, self._contacts[peer].ended))

    async def _call(self, peer: str, contact: _Contact) -> None:
        member = self._member
        try:
            if peer != self._me:
                card = await member.link.network.call(peer, CARD, ManifestRequest(run=member.run.swarm))
                contact.hear(card, self._clock())
            elif member.own_card is not None:
                contact.hear(member.own_card(), self._clock())
        except SwarmError as error:
            log.debug("no card from %s: %r", peer, str(error))
            contact.failures += 1
        except Exception:  # A dashboard must never stop the node that it watches.
            log.exception("no card from %s", peer)
            contact.failures += 1
        contact.calling_since, contact.ended = None, self._clock()

    def _publish(self) -> None:
        now = self._clock()
        self._latest = Sightings(
            learners={
                peer: Heard(each.card, now - each.answered, now - each.waiting_since, each.has_stepped)
                for peer, each in self._contacts.items()
                if each.card is not None
            },
            silent=frozenset(peer for peer, each in self._contacts.items() if each.is_silent(now)),
            addresses=known_addresses(self._member),
            me=self._me,
        )
