"""In the rewards' process: the signs that a function depends on a service, and that the service is down."""

import socket
import sys

_UNAVAILABLE_STATUSES = (408, 429, 502, 503, 504, 529)
_MAX_CAUSES = 16


class NetworkWatch:
    """Notices the first connection that any Python code of this process opens."""

    def __init__(self) -> None:
        self.is_used = False
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, _arguments: object) -> None:
        if event in ("socket.connect", "socket.getaddrinfo"):
            self.is_used = True


def says_unavailable(error: BaseException) -> bool:
    """Whether an error, or one that led to it, is a failed connection or an HTTP status of "try later"."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, ConnectionError | socket.gaierror) or _has_unavailable_status(cause):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _has_unavailable_status(error: BaseException) -> bool:
    """Look where urllib, aiohttp, requests, httpx and openai keep the status."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and status in _UNAVAILABLE_STATUSES:
                return True
    return False
