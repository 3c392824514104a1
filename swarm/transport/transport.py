"""Encrypted libp2p streams and a DHT, with limits on each caller, on a daemon that is replaced if it dies."""

import asyncio
import logging
import resource
import signal
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..address import Address
from ..errors import SwarmError, Unreachable
from ..identity import Identity, check_peer_id
from ..rate_limits import RateLimiter, Throttle
from ..rpc import Gate, Handler, Reply, Request, Rpc, StreamHandler
from ..timing import Notifier
from ..wire import Document, Signed
from .daemon import ROUTING_PROTOCOL, Daemon, ListenConfig, Stream
from .dht import Dht

MAX_STREAMS_PER_PEER = 64
MAX_STREAMS = 8192
UNFAVOURED_SHARE = 0.75
"""The share of the streams that any peer may use. The rest are kept for favoured peers."""
REQUESTS_PER_SECOND = 200
"""The rate at which a peer that is not favoured may open streams, after a `BURST`."""
BURST = 2000
MAX_DEATHS = 5
"""So many deaths of the daemon within `DEATH_WINDOW_SECONDS` end the node."""
DEATH_WINDOW_SECONDS = 300.0
DELIVERY_SECONDS = 2.0
"""The longest that a node stays online at its end, for replies that are still on their way."""

_START_TIMEOUT = 90.0
_RETRY_SECONDS = 2.0

_GetAddress = Callable[[], Address | None]

log = logging.getLogger(__name__)


class Transport:
    """This node's connection to a libp2p network. It implements `Network`; `open_transport` makes one."""

    def __init__(self, identity: Identity, config: ListenConfig, upload: float | None) -> None:
        self.id = identity.id
        self.addresses: list[Address] = []
        """The addresses that this node listens on, or was told to announce."""
        self.is_favoured: Callable[[str], bool] = lambda peer: False
        """Whether a peer is exempt from the rate limit, and may use the streams that are kept in reserve."""
        self.is_pinned: Callable[[str], bool] = lambda peer: False
        """Whether a peer's DHT records are safe from eviction."""
        self.upload = Throttle(upload)
        """The bandwidth limit on what is sent in bulk for others' sake."""
        self.starts = 0
        """How many daemons have been started. Each begins with no connections."""
        self.daemon: Daemon
        self.dht: Dht
        self._identity = identity
        self._config = config
        self._handlers: dict[str, StreamHandler] = {}
        self._streams: dict[str, dict[asyncio.Task[Any], _GetAddress]] = {}
        """Each peer's running handlers, with a function that returns where that stream comes from."""
        self._replying: set[asyncio.Task[Any] | None] = set()
        """The running calls whose handler has ended, so that at most the reply is left to deliver."""
        self._open_streams = 0
        self._max_streams = min(MAX_STREAMS, _raise_file_limit() // 2)
        self._rate_limiter = RateLimiter(REQUESTS_PER_SECOND, BURST)
        self._serves_routing = True
        self._needs_attention = Notifier()
        self._fatal_error: Exception | None = None
        self._restart_requested = False
        self._is_stopped = False

    def sign(self, document: Document) -> Signed:
        """Sign a document with this node's key."""
        return document.sign(self._identity)

    async def serve(
        self, rpc: Rpc[Request, Reply], handler: Handler[Request, Reply], gate: Gate | None = None
    ) -> None:
        """Start answering an RPC with `handler`, for the callers that `gate` lets in."""

        async def make_reply(peer: str, request: Request) -> Reply:
            try:
                return await handler(peer, request)
            finally:  # The handler's refusal is a reply too.
                self._replying.add(asyncio.current_task())

        await self.serve_streams(
            rpc.protocol, lambda peer, reader, writer: rpc.answer(reader, writer, peer, make_reply, gate)
        )

    async def serve_streams(self, protocol: str, handler: StreamHandler) -> None:
        """Start passing each incoming stream of this protocol to `handler`."""
        self._handlers[protocol] = handler
        with suppress(Unreachable):  # The daemon is dead, and the next is told of every handler.
            await self.daemon.handle(protocol, partial(self._on_stream, protocol))

    async def call(self, peer: str, rpc: Rpc[Request, Reply], request: Request) -> Reply:
        """Send a peer a request and return its reply. Raises Refused, Unreachable or BadMessage."""
        reader, writer = await self.open_stream(peer, rpc.protocol)
        try:
            return await rpc.ask(reader, writer, request)
        finally:
            writer.transport.abort()

    async def open_stream(self, peer: str, protocol: str) -> Stream:
        """Open a stream to a peer, or raise Unreachable. The caller must close it."""
        return await self.daemon.open_stream(peer, protocol)

    async def dial(self, address: Address, *others: Address) -> None:
        """Connect to a peer, at whichever of its addresses answers."""
        await self.daemon.connect(address.peer, (address, *others))

    async def connected(self) -> set[str]:
        """Return the ids of the connected peers."""
        return await self.daemon.peers()

    async def is_in_use(self) -> bool:
        """Return whether anyone is connected, neighbour or not."""
        with suppress(Unreachable):
            return bool(await self.connected())
        return False

    def caller_address(self, caller: str) -> Address | None:
        """Return where the caller's connection comes from, or None if it is relayed. Call it in a handler."""
        task = asyncio.current_task()
        address = None if task is None else self._streams[caller][task]()
        return address if address and not address.via else None

    async def refresh_addresses(self) -> None:
        """Update `addresses` from the daemon.

        The daemon also lists the addresses at which peers say that they see us. So only this machine's own
        are kept, unless the user asked for UPnP or named addresses to announce.
        """
        visible = await self.daemon.addresses() if self._config.listen else []
        keeps_all = self._config.upnp or self._config.announce
        own = {replace(address, peer=self.id) for address in visible if keeps_all or address.is_local}
        self.addresses = sorted(own) or self.addresses

    async def set_reachable(self, is_reachable: bool) -> None:
        """Record whether others can dial us. Only then do we store their records and route their look-ups."""
        self.dht.serves = is_reachable and bool(self._config.listen)
        if self._serves_routing and not is_reachable:
            self._serves_routing = False
            await self.daemon.stop_serving(ROUTING_PROTOCOL)

    def restart_daemon(self) -> None:
        """Have `watch` start a new daemon: one with no dead connections, and no back-off of its own."""
        self._restart_requested = True
        self._needs_attention.notify()

    async def watch(self) -> None:
        """Replace the daemon whenever it ends or loses a socket. Raises if the transport fails for good."""
        deaths: deque[float] = deque(maxlen=MAX_DEATHS)
        while True:
            trouble = self._needs_attention.until(lambda: self._fatal_error or self._restart_requested)
            events = (self.daemon.wait_for_exit(), trouble, self._watch_sockets())
            waiters = [asyncio.create_task(event) for event in events]
            try:
                await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for waiter in waiters:
                    waiter.cancel()
            if self._fatal_error is not None:
                raise self._fatal_error
            if not self._restart_requested:
                log.warning("the libp2p daemon stopped")
                deaths.append(time.monotonic())
                if len(deaths) == MAX_DEATHS and deaths[-1] - deaths[0] < DEATH_WINDOW_SECONDS:
                    raise SwarmError(
                        f"the libp2p daemon stopped {MAX_DEATHS} times in a few minutes. "
                        "The system's log may say why; a lack of memory is the usual cause."
                    )
                await asyncio.sleep(0.5)  # Ctrl-C reaches the daemon first, and then no other is wanted.
            await self._stop()
            await self._start_again()

    async def _watch_sockets(self) -> None:
        await self.daemon.wait_for_lost_socket()
        log.warning("a socket of the libp2p daemon was deleted, so another daemon is started")
        self.restart_daemon()

    async def _start_again(self) -> None:
        """Try to start a daemon until it works. Our address may be gone until the network is back."""
        while True:
            try:
                async with asyncio.timeout(_START_TIMEOUT):
                    return await self._start()
            except (SwarmError, OSError) as error:
                log.warning("no new libp2p daemon yet: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _start(self) -> None:
        self.daemon = await Daemon.start(self._identity, self._config)
        self._serves_routing = True
        self._restart_requested = False
        self._is_stopped = False
        try:
            for protocol in list(self._handlers):
                await self.daemon.handle(protocol, partial(self._on_stream, protocol))
            self.dht = await Dht.start(
                self.daemon,
                self._identity,
                lambda peer: self.is_pinned(peer),
                serves=bool(self._config.listen),
            )
            await self.refresh_addresses()
        except BaseException:
            await self.daemon.stop()
            raise
        self.starts += 1

    async def _stop(self, delivery_seconds: float = 0.0) -> None:
        """End the handlers and the daemon. Replies that are on their way get `delivery_seconds` to arrive."""
        self._is_stopped = True  # A handler that started from here on would outlive the transport.
        tasks = [task for streams in self._streams.values() for task in streams]
        for task in tasks:
            if task in self._replying:
                asyncio.get_running_loop().call_later(delivery_seconds, task.cancel)
            else:
                task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            self.daemon.signal(signal.SIGCONT)  # A suspended daemon would never hear that it should end.
            await self.daemon.stop()

    async def _on_stream(
        self,
        protocol: str,
        peer: str,
        get_address: _GetAddress,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """Run the protocol's handler on an incoming stream, or close the stream if it is over a limit."""
        task = asyncio.current_task()
        if task is None or self._is_stopped or not (_has_ed25519_key(peer) and self._has_room_for(peer)):
            writer.transport.abort()
            return
        self._streams.setdefault(peer, {})[task] = get_address
        self._open_streams += 1
        try:
            await self._handlers[protocol](peer, reader, writer)
        except (SwarmError, asyncio.CancelledError) as error:
            log.debug("dropped %s from %s: %r", protocol, peer, error)
        except OSError as error:  # This machine is at fault, as with a full disk, so `watch` raises it.
            self._fatal_error = self._fatal_error or error
            self._needs_attention.notify()
        except Exception:
            # A request must never be able to stop the node, even through a bug of ours.
            log.exception("failed to answer %s from %s", protocol, peer)
        finally:
            writer.transport.abort()
            self._replying.discard(task)
            self._open_streams -= 1
            del self._streams[peer][task]
            if not self._streams[peer]:
                del self._streams[peer]

    def _has_room_for(self, peer: str) -> bool:
        if len(self._streams.get(peer, ())) >= MAX_STREAMS_PER_PEER:
            return False
        if self.is_favoured(peer):
            return self._open_streams < self._max_streams
        return self._open_streams < UNFAVOURED_SHARE * self._max_streams and self._rate_limiter.take(peer)


@asynccontextmanager
async def open_transport(
    identity: Identity,
    listen: Sequence[Address] = (),
    announce: Sequence[Address] = (),
    *,
    upnp: bool = False,
    upload: float | None = None,
) -> AsyncIterator[Transport]:
    """Run a daemon for the length of the block. With nothing to `listen` on, it only dials out.

    `upnp` asks the router for a port. `upload` is in bytes a second, for shards and relayed traffic.
    """
    transport = Transport(identity, ListenConfig(listen, announce, upnp), upload)
    await transport._start()
    try:
        yield transport
    finally:
        await transport._stop(DELIVERY_SECONDS)


def _has_ed25519_key(peer: str) -> bool:
    """Return whether our messages can hold this id. libp2p lets in RSA and other keys too."""
    try:
        return bool(check_peer_id(peer))
    except ValueError:
        return False


def _raise_file_limit() -> int:
    """Raise the limit on open files if possible, and return the limit in force.

    Each stream is a socket, and the usual limit is as low as 256.
    """
    wanted = 2 * MAX_STREAMS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 0:  # A negative limit means that there is none.
        return wanted
    target = wanted if hard < 0 else min(wanted, hard)
    if soft < target:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
            return target
    return soft
