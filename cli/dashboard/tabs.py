"""The browser tabs that poll a dashboard, so that one which ends with its node can let them see the end."""

import asyncio
from contextlib import suppress

from cachetools import TTLCache

TAB_HEADER = "x-rollswarm-tab"
CLOSING_TIMEOUT = 8.0
"""The longest that a dashboard stays for its tabs."""
_MAX_TABS = 64
_SILENCE_SECONDS = 5.0
"""A tab polls each second, so one that is silent for this long has been closed."""
_POLLS_TO_FINISH = 2
"""A tab learns of the end from its first poll, and makes its second once it has the last charts."""
_RECHECK_SECONDS = 0.05
_TICK_SECONDS = 0.5


class OpenTabs:
    """The tabs that have asked for the overview lately. Use it from the event loop alone."""

    def __init__(self) -> None:
        self._seconds_listened = 0.0
        self._polls = TTLCache[str, int](_MAX_TABS, _SILENCE_SECONDS, lambda: self._seconds_listened)
        """Each tab's number of polls since closing began."""
        self._is_closing = False

    async def keep_time(self) -> None:
        """Time the tabs' silence until cancelled, except while the event loop is blocked and hears nobody."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._seconds_listened += _TICK_SECONDS

    def record_poll(self, tab: str) -> None:
        """Note that a tab has asked for the overview."""
        self._polls[tab] = self._polls.get(tab, 0) + self._is_closing

    async def wait_until_current(self) -> None:
        """Wait until every tab has fetched the run as it is now, for `CLOSING_TIMEOUT` at most."""
        self._is_closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_TIMEOUT):
                while any(polls < _POLLS_TO_FINISH for _, polls in self._polls.items()):
                    await asyncio.sleep(_RECHECK_SECONDS)
