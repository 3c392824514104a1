"""Runs an HTTP server on the node's event loop, for the dashboard and the OpenAI-compatible API."""

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from .errors import NodeError, TransientError


def listen(what: str, host: str, port: int | None, default_port: int = 0) -> socket.socket:
    """Open a listening socket. Without a `port`, use the default one, or any free one if that is in use.

    `what` names the server in the error.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, default_port if port is None else port), family=family)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None)
        if port is None and code == errno.EADDRINUSE:
            return listen(what, host, 0)
        cause = os.strerror(code) if code and code > 0 else "there is no such address"
        error_class = TransientError if code == errno.EADDRINUSE else NodeError
        raise error_class(f"{what} cannot listen on {host} port {port or default_port}: {cause}.") from None
    # Connections inherit this. Without it, a reply's body waits up to 40 ms for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches a listening socket, without a path."""
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        return f"http://localhost:{port}"
    return f"http://[{address}]:{port}" if address.version == 6 else f"http://{address}:{port}"


async def serve_http(
    app: ASGIApp, listener: socket.socket, max_connections: int, keep_alive_seconds: int = 5
) -> None:
    """Serve requests until cancelled, on any thread. It installs no signal handler and no log handler."""
    server = _Server(
        uvicorn.Config(
            app,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=max_connections,
            timeout_keep_alive=keep_alive_seconds,
            timeout_graceful_shutdown=1,
        )
    )
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving


def host_name(host: str) -> str:
    """Return a Host header's name without its port, or "" if the header is malformed."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    if "@" in parts.netloc or parts.path:
        return ""
    return parts.hostname or ""


def is_loopback(host: str) -> bool:
    """Return whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to the node."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers."""
        yield
