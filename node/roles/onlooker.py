"""A visitor to the swarm that reads the ledger of a running node's folder, and leaves the writing to it."""

import asyncio

from ...swarm.errors import Unreachable
from ..run.sync import LedgerPage, fetch_commits
from .member import Member

_LOOKS, _LOOK_SECONDS = 100, 0.1


class Onlooker(Member):
    async def ask(self, peer: str, *, wait: bool) -> LedgerPage:
        """Return once the folder's node holds what `peer` does."""
        page = await fetch_commits(self.link.network, peer, self.run, wait=False)
        for _ in range(_LOOKS):
            await asyncio.to_thread(self.run.ledger.refresh)
            if (self.run.state.epoch, self.run.state.height + 1) >= (page.epoch, page.length):
                return page.model_copy(update={"certificates": ()})
            await asyncio.sleep(_LOOK_SECONDS)
        raise Unreachable("the folder's node is behind the trainers")
