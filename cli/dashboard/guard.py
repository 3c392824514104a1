"""The dashboard's access control. Every request passes through `Guard` first."""

import asyncio
import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...node.http_server import host_name
from ...swarm.rate_limits import RateLimiter

MAX_BODY_BYTES = 4096
BURST = 500
REQUESTS_PER_SECOND = 50
"""The rate limit for all viewers without the token together, so that they cannot starve the node.

The API and the monitoring paths are limited separately, so that many viewers cannot fail a health check.
"""
_MONITORING_PATHS = ("/healthz", "/metrics")

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    """The token and the host names that a dashboard accepts."""

    token: str | None
    """None if there is only the public view."""
    names: Collection[str] = ()
    """The host names that browsers may use, besides localhost."""
    is_exposed: bool = False
    """Whether the server listens on more than loopback."""

    def allows_host(self, host: str) -> bool:
        """Return whether a request may have this Host header.

        This stops DNS rebinding: another site can point its name at our address, but its name is never an IP.
        """
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host in self.names
        return address.is_loopback or self.is_exposed or host in self.names

    def is_token(self, authorization: str) -> bool:
        """Return whether an Authorization header holds the token."""
        scheme, _, credentials = authorization.partition(" ")
        if self.token is None or scheme.lower() != "bearer":
            return False
        return secrets.compare_digest(credentials.encode("latin-1"), self.token.encode())


class Guard:
    """ASGI middleware that refuses forbidden requests, and adds security headers to every reply.

    It sets `request.state.private` if the request has the token.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._rate_limiter = RateLimiter(REQUESTS_PER_SECOND, BURST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_guarded(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if "etag" in headers else "no-store")
            await send(message)

        headers = Headers(scope=scope)
        private = self._access.is_token(headers.get("authorization", ""))
        if refusal := self._find_refusal(scope, headers, private=private):
            status, detail = refusal
            await JSONResponse({"detail": detail}, status)(scope, receive, send_guarded)
            return
        try:
            await self._app({**scope, "state": {"private": private}}, receive, send_guarded)
        except asyncio.CancelledError:  # uvicorn cancels open requests as it stops, and would log a crash.
            if not has_answered:
                await JSONResponse({"detail": "The node is stopping."}, 503)(scope, receive, send_guarded)

    def _find_refusal(self, scope: Scope, headers: Headers, *, private: bool) -> tuple[int, str] | None:
        """Return the HTTP status and the message with which to refuse a request, or None to let it pass."""
        host = headers.get("host", "")
        origin = headers.get("origin")
        if not self._access.allows_host(host_name(host)):
            return 403, "This dashboard does not answer to that host name. Start it with --allow-host NAME."
        if origin is not None and origin.partition("://")[2] != host:
            return 403, "A page from another origin may not use this dashboard."
        bucket = _rate_limit_bucket(scope["path"])
        if bucket and not (private or self._rate_limiter.take(bucket)):
            return 429, f"The public view answers {REQUESTS_PER_SECOND} requests a second. Try again soon."
        # A proxy's own login may leave another scheme in the header.
        if not private and headers.get("authorization", "").lower().startswith("bearer"):
            return (
                401,
                "That is not this dashboard's token. Open the address that it printed when it started.",
            )
        if scope["method"] in ("GET", "HEAD"):
            return None
        if not private:
            return 403, "The public view is read-only. The controls need the dashboard's token."
        length = headers.get("content-length", "")
        if not (length.isdecimal() and int(length) <= MAX_BODY_BYTES) or "transfer-encoding" in headers:
            return 413, f"A request needs a Content-Length of at most {MAX_BODY_BYTES} bytes."
        return None


def _rate_limit_bucket(path: str) -> str | None:
    """Return the rate limit that a path counts against. The static pages have none."""
    if path.startswith("/api/"):
        return "api"
    return "monitors" if path in _MONITORING_PATHS else None
