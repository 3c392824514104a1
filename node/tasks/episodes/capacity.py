"""The bound on how many environments and agents are open at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Capacity:
    """A number of places, which episodes get in the order in which they ask. Use it on one event loop."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._taken = 0
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def place(self, together: int = 1) -> AsyncIterator[None]:
        """Hold a place within the block, after waiting until `together` are free, or all that there are.

        Pass `EpisodeSampler.together`, so that a group starts at once and its turns can share leases.
        """
        async with self._first_in_line:
            while self._places - self._taken < min(together, self._places):
                self._freed.clear()
                await self._freed.wait()
            self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1
            self._freed.set()
