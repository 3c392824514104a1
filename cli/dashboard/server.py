"""Serving the dashboard on the running event loop, beside a node or alone."""

import os
import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Self

from ...node.errors import NodeError
from ...node.http_server import is_loopback, listen, serve_http, url_of
from ...node.lifecycle import supervise
from ...node.monitor.view import HostNode, RunView
from ...node.report.activity import Activity
from .app import create_app
from .guard import Access

DEFAULT_PORT = 8470
TOKEN_VARIABLE = "ROLLSWARM_DASHBOARD_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_CONNECTIONS = 256


class Dashboard:
    """The dashboard's HTTP server.

    It binds its port when it is constructed, so that a port in use is reported before any long work begins.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | None = None,
        names: Collection[str] = (),
        *,
        public: bool = False,
        host_node: HostNode | None = None,
    ) -> None:
        self._user_token = _pop_token_from_environment()
        token = None
        if not public:
            token = self._user_token or secrets.token_urlsafe(24)
        self._socket = listen("The dashboard", host or "127.0.0.1", port, DEFAULT_PORT)
        allowed_names = {name.lower() for name in (host, *names)}
        self._access = Access(token, allowed_names, is_exposed=not is_loopback(self._socket.getsockname()[0]))
        self._app = create_app(self._access)
        self._app.state.host_node = host_node

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def show(self, view: RunView | None) -> None:
        """Start serving the panels of `view`, or with None, say that the run has been deleted."""
        self._app.state.view = view
        self._app.state.is_deleted = view is None

    async def let_tabs_see_end(self) -> None:
        """Say that the host node has stopped, and wait until the open tabs have fetched its last state."""
        state = self._app.state
        state.host_node = replace(state.host_node, has_stopped=True)
        if state.view is not None:
            await state.tabs.wait_until_current()

    def announce(self, activity: Activity) -> None:
        """Tell the user the dashboard's address. A token that the user chose is never printed."""
        token = self._access.token
        address = f"{url_of(self._socket)}/"
        if token is None:
            activity.note("The dashboard is public and read-only, at:")
        elif self._user_token:
            activity.note(f"For the dashboard's controls, add #token= and your {TOKEN_VARIABLE} to:")
        else:
            activity.note(
                "Open the dashboard at this address. Without the token, it is the read-only public view:"
            )
            address += f"#token={token}"
        activity.command(address)
        if token is not None and self._access.is_exposed:
            activity.warn("The dashboard uses plain HTTP, so use its token only through a tunnel or TLS.")

    async def serve(self) -> None:
        """Serve requests until cancelled."""
        await supervise(
            serve_http(self._app, self._socket, MAX_CONNECTIONS), self._app.state.tabs.keep_time()
        )


def _pop_token_from_environment() -> str | None:
    """Return the user's token, if any, and remove it so that rewards and local workers cannot inherit it."""
    token = os.environ.pop(TOKEN_VARIABLE, "")
    if token and not re.fullmatch(rf"[\w-]{{{MIN_TOKEN_LENGTH},}}", token, re.ASCII):
        raise NodeError(f"{TOKEN_VARIABLE} must be at least {MIN_TOKEN_LENGTH} letters, digits, - or _.")
    return token or None
