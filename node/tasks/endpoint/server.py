"""The HTTP server: it finds each request's backend by its key, and runs the request until it ends."""

import asyncio
import hashlib
import json
import logging
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...errors import NodeError
from ...http_server import listen, serve_http, url_of
from .chat_route import ChatRoute
from .errors import ApiError, invalid_field
from .guard import check_caller, parse_body, read_body
from .query import MODEL_NAME, Backend, Draft
from .responses_route import ResponsesRoute
from .route import Json, Route
from .text_route import TextRoute

MAX_OPEN_REQUESTS = 256
"""For one key."""
MAX_CONNECTIONS = 8192
_KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none is closed just as it is used again."""

_ROUTES: dict[str, Callable[[Json], Route]] = {
    "/v1/chat/completions": ChatRoute,
    "/v1/completions": TextRoute,
    "/v1/responses": ResponsesRoute,
}
_MODELS_PATH = "/v1/models"

log = logging.getLogger(__name__)


@dataclass
class _Client:
    """The backend of one key, and the tasks that answer its open requests."""

    backend: Backend
    requests: set[asyncio.Task[None]] = field(default_factory=set)


class Endpoint:
    """The OpenAI-compatible API, on the running event loop. Use it from that loop only."""

    base_url: str
    """The URL that clients are given, which ends in /v1. It is set by `start`."""

    def __init__(
        self,
        warn: Callable[[str], None] = log.warning,
        listener: socket.socket | None = None,
        *,
        allows_any_host: bool = False,
    ) -> None:
        """`warn` tells the owner of each kind of field that is ignored, once.

        Without a `listener`, it listens on a free port of loopback. `allows_any_host` is for a server that
        requires a key, and that clients reach by names which we cannot know.
        """
        self._warn = warn
        self._warnings: set[str] = set()
        self._listener = listener
        self._allows_any_host = allows_any_host
        self._clients: dict[bytes | None, _Client] = {}
        """By the hash of the key, so that a lookup's time tells nothing. None stands for any key."""
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start answering requests."""
        self._listener = self._listener or listen("The agents' endpoint", "127.0.0.1", 0)
        self.base_url = f"{url_of(self._listener)}/v1"
        serving = serve_http(self._handle, self._listener, MAX_CONNECTIONS, _KEEP_ALIVE_SECONDS)
        self._serving = asyncio.create_task(serving)

    async def close(self) -> None:
        """Give every open request an error, and stop listening."""
        for key_hash in list(self._clients):
            self._revoke(key_hash)
        if self._serving is not None:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        if self._listener is not None:
            self._listener.close()

    @contextmanager
    def serving(self, session: Backend) -> Iterator[str]:
        """Yield a fresh API key for a session. Afterwards it is void, and its open requests get an error."""
        key = f"sk-{secrets.token_hex(24)}"
        self.add(session, key)
        try:
            yield key
        finally:
            self._revoke(_hash_key(key))

    def add(self, backend: Backend, key: str | None) -> None:
        """Answer the requests that have this key, or with None all requests, until the endpoint closes."""
        self._clients[None if key is None else _hash_key(key)] = _Client(backend)

    def _revoke(self, key_hash: bytes | None) -> None:
        if client := self._clients.pop(key_hash, None):
            for task in client.requests:
                task.cancel()

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._warn(text)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request. It is the ASGI application."""
        call = _Call(Request(scope, receive), send, self._warn_once)
        try:
            check_caller(call.request.headers, allows_any_host=self._allows_any_host)
            client = self._admit(call.request)
            answering = asyncio.create_task(call.answer(client.backend))
            client.requests.add(answering)
            answering.add_done_callback(client.requests.discard)
            await answering
        except ApiError as error:
            await call.fail(error)
        except asyncio.CancelledError:  # Its key is void, or its client has left and reads nothing.
            await call.fail(ApiError("This API key is no longer served.", 401, code="invalid_api_key"))
        except ClientDisconnect:
            await call.fail(ApiError("The request's body is incomplete."))
        except Exception as error:
            log.exception("a request to %s failed", scope["path"])
            cause = str(error) if isinstance(error, NodeError) else "The server failed. Its log says why."
            await call.fail(ApiError(cause, 500))

    def _admit(self, request: Request) -> _Client:
        """Find the client of a request's key, or raise ApiError."""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        client = self._clients.get(_hash_key(key.strip())) if scheme.lower() == "bearer" else None
        client = client or self._clients.get(None)
        if client is None:
            raise ApiError("Incorrect API key provided.", 401, code="invalid_api_key")
        if len(client.requests) >= MAX_OPEN_REQUESTS:
            message = f"One key may have at most {MAX_OPEN_REQUESTS} requests open at once."
            raise ApiError(message, 429, code="rate_limit_exceeded")
        return client


class _Call:
    """One HTTP request and its response. It is the `Listener` of the request's query."""

    def __init__(self, request: Request, send: Send, warn: Callable[[str], None]) -> None:
        self.request = request
        self.warn = warn
        self.wants_drafts = False
        self._send = send
        self._route: Route | None = None
        self._has_begun = False
        self._drafts: dict[int, Draft] = {}
        """The newest unsent draft of each choice. A slow client gets fewer and longer pieces."""
        self._has_news = asyncio.Event()

    def on_model(self, name: str) -> None:
        assert self._route is not None
        self._route.model = name

    def on_draft(self, draft: Draft) -> None:
        self._drafts[draft.choice] = draft
        self._has_news.set()

    async def answer(self, backend: Backend) -> None:
        """Read the request and respond, or raise ApiError. It is cancelled if the client leaves."""
        path = self.request.scope["path"].rstrip("/")
        method = self.request.method
        if method == "GET" and (path == _MODELS_PATH or path.startswith(f"{_MODELS_PATH}/")):
            model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "rollswarm"}
            model |= backend.describe()
            await self._respond(
                json.dumps({"object": "list", "data": [model]} if path == _MODELS_PATH else model)
            )
            return
        if method != "POST" or path not in _ROUTES:
            raise ApiError(
                f"Invalid URL ({method} {path[:200]}). The routes are GET {_MODELS_PATH} and POST "
                f"{', '.join(_ROUTES)}.",
                405 if path in _ROUTES or path == _MODELS_PATH else 404,
                code="unknown_url",
            )
        body = await read_body(self.request)
        watching = asyncio.create_task(self._cancel_on_disconnect(asyncio.current_task()))
        try:
            route = self._route = await asyncio.to_thread(_parse, _ROUTES[path], body)
            for notice in route.query.notices:
                self.warn(notice)
            await self._complete(route, backend)
        finally:
            watching.cancel()

    async def fail(self, error: ApiError) -> None:
        """Respond with an error, or end the stream with it."""
        if not self._has_begun:
            await self._respond(json.dumps(error.body), error.status)
        elif self._route is not None and self._route.is_streamed:
            with suppress(RuntimeError):  # The stream had just ended.
                await self._stream([self._route.error_event(error.body)], is_last=True)

    async def _complete(self, route: Route, backend: Backend) -> None:
        if not route.is_streamed:
            choices = await backend.complete(route.query, self)
            await self._respond(await asyncio.to_thread(lambda: json.dumps(route.response(choices))))
            return
        self.wants_drafts = True
        streaming = asyncio.create_task(self._stream_drafts(route))
        try:
            choices = await backend.complete(route.query, self)
            self.wants_drafts = False
            self._has_news.set()
            await streaming
        finally:
            streaming.cancel()
        await self._stream(await asyncio.to_thread(lambda: list(route.last_events(choices))), is_last=True)

    async def _stream_drafts(self, route: Route) -> None:
        while self.wants_drafts:
            await self._has_news.wait()
            self._has_news.clear()
            drafts, self._drafts = self._drafts, {}
            if events := [event for draft in drafts.values() for event in route.draft_events(draft)]:
                await self._stream(events)

    async def _cancel_on_disconnect(self, task: asyncio.Task[None] | None) -> None:
        await self.request.receive()  # After the body, there is no other message.
        if task is not None:
            task.cancel()

    async def _respond(self, body: str, status: int = 200) -> None:
        self._has_begun = True
        response = Response(body, status, media_type="application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def _stream(self, events: Iterable[str], is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body = "".join(events).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def _parse(route_class: Callable[[Json], Route], body: bytes) -> Route:
    try:
        return route_class(parse_body(body))
    except ValidationError as error:
        raise invalid_field(error) from None


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
