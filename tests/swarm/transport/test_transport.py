import asyncio
import signal
from types import SimpleNamespace

import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from kit.nodes import eventually
from rollswarm.swarm import rpc
from rollswarm.swarm.address import LOOPBACK, Address
from rollswarm.swarm.errors import BadMessage, RefusalCode, Refused, SwarmError, Unreachable
from rollswarm.swarm.identity import Identity
from rollswarm.swarm.rate_limits import RateLimiter
from rollswarm.swarm.rpc import Rpc, read_frame
from rollswarm.swarm.transport import transport
from rollswarm.swarm.transport.daemon import Daemon, ListenConfig
from rollswarm.swarm.wire import MIB, Message


class Text(Message):
    text: str


ECHO = Rpc("echo", Text, Text, max_request=100, max_reply=1000)


@pytest.mark.parametrize(
    ("sent", "code", "detail"),
    [
        (b"this node is banned: wrong_dice", RefusalCode.BANNED, "wrong_dice"),
        (b"too many peers ask it for reports", RefusalCode.OVERLOADED, ""),
        (b"this node is banned from nothing: really", None, ""),
    ],
)
def test_a_refusal_has_a_code_only_if_its_reason_is_one(sent, code, detail):
    refusal = Refused.decode(sent)
    assert (refusal.code, refusal.detail, str(refusal).encode()) == (code, detail, sent)


async def echo(caller, request):
    match request.text:
        case "no":
            raise Refused("not today")
        case "bug":
            raise ZeroDivisionError
        case "long":
            return Text(text="x" * 2000)
        case "hang":
            await asyncio.Event().wait()
    return Text(text=f"{caller} {request.text}")


@pytest.fixture
async def pair(peer):
    server = await peer()
    await server.serve(ECHO, echo)
    return server, await peer(server)


async def test_a_handler_learns_who_calls_by_the_id_that_our_key_gives(pair):
    server, client = pair
    assert server.addresses[0].peer == server.id
    assert (await client.call(server.id, ECHO, Text(text="hi"))).text == f"{client.id} hi"


async def test_a_caller_with_another_kind_of_key_reaches_no_handler(pair):
    server, _ = pair
    key = rsa.generate_private_key(65537, 2048)
    data = key.private_bytes(Encoding.DER, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    in_libp2ps_format = b"\x08\x00\x12" + bytes([len(data) & 0x7F | 0x80, len(data) >> 7]) + data
    daemon = await Daemon.start(SimpleNamespace(to_bytes=lambda: in_libp2ps_format), ListenConfig())
    try:
        await daemon.connect(server.id, server.addresses)
        with pytest.raises(Unreachable, match="hung up"):
            await ECHO.ask(*await daemon.open_stream(server.id, ECHO.protocol), Text(text="hi"))
    finally:
        await daemon.stop()


async def test_each_failure_has_its_type_and_the_server_lives_on(pair, monkeypatch):
    server, client = pair
    for text, error, cause in [
        ("no", Refused, "not today"),
        ("x" * 200, Refused, "over the limit of 100"),
        ("long", BadMessage, "over the limit of 1,001"),
        ("bug", Unreachable, "hung up"),
    ]:
        with pytest.raises(error, match=cause):
            await client.call(server.id, ECHO, Text(text=text))
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="in time"):
        patch.setattr(rpc, "RPC_TIMEOUT", 0.2)
        await client.call(server.id, ECHO, Text(text="hang"))
    assert (await client.call(server.id, ECHO, Text(text="hi"))).text.endswith("hi")


@pytest.mark.parametrize(
    ("sent", "cause"), [(b"\xff\xff\xff\xff", "over the limit"), (b"\0\0\0\3\xc1\xc1\xc1", "malformed Text")]
)
async def test_a_bad_frame_is_refused_with_its_cause(pair, sent, cause):
    server, client = pair
    reader, writer = await client.open_stream(server.id, ECHO.protocol)
    writer.write(sent)
    assert cause in (await read_frame(reader, 1000)).decode()
    writer.close()


async def test_a_peer_gets_only_so_many_streams_and_others_are_still_served(pair, peer, monkeypatch):
    server, client = pair
    monkeypatch.setattr(transport, "MAX_STREAMS_PER_PEER", 2)
    calls = [asyncio.create_task(client.call(server.id, ECHO, Text(text="hang"))) for _ in range(3)]
    [turned_away], waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert "hung up" in str(turned_away.exception())
    assert (await (await peer(server)).call(server.id, ECHO, Text(text="hi"))).text.endswith("hi")
    for call in waiting:
        call.cancel()


async def test_a_crowd_of_strangers_leaves_streams_for_the_favoured(pair, peer, background):
    server, stranger = pair
    friend = await peer(server)
    server.is_favoured, server._max_streams = friend.id.__eq__, 4
    for _ in range(3):
        background(stranger.call(server.id, ECHO, Text(text="hang")))
    await eventually(lambda: server._open_streams == 3)
    with pytest.raises(Unreachable):
        await (await peer(server)).call(server.id, ECHO, Text(text="hi"))
    assert (await friend.call(server.id, ECHO, Text(text="hi"))).text.endswith("hi")


def test_requests_beyond_a_burst_wait_for_the_rate_and_each_peer_has_its_own():
    now = 0.0
    allowances = RateLimiter(rate=2, burst=3, clock=lambda: now)
    assert [allowances.take("greedy") for _ in range(5)] == [True] * 3 + [False] * 2
    assert allowances.take("other")
    now = 1.0
    assert [allowances.take("greedy") for _ in range(3)] == [True, True, False]


async def test_a_dead_daemon_is_replaced_unless_it_keeps_dying(peer, background):
    server = await peer(port=Address("ip4", "127.0.0.1", 0).try_binding())
    await server.serve(ECHO, echo)
    watching = background(server.watch())
    for starts in range(2, transport.MAX_DEATHS + 1):
        server.daemon.signal(signal.SIGKILL)
        await eventually(lambda starts=starts: server.starts == starts)
    assert (await (await peer(server)).call(server.id, ECHO, Text(text="hi"))).text.endswith("hi")
    server.daemon.signal(signal.SIGKILL)
    with pytest.raises(SwarmError, match="daemon stopped 5 times"):
        await watching


async def test_no_handler_starts_while_the_transport_stops(peer, background):
    heard, cancelled, release = [], asyncio.Event(), asyncio.Event()
    client, identity = await peer(), Identity()

    async def slow_to_cancel(caller, request):
        heard.append(request.text)
        if request.text == "early":
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()
                await release.wait()
        return request

    async def serve():
        async with transport.open_transport(identity) as server:
            await server.serve(ECHO, slow_to_cancel)
            await server.dial(client.addresses[0])
            background(client.call(identity.id, ECHO, Text(text="early")))
            await eventually(lambda: heard)

    serving = background(serve())
    await cancelled.wait()
    with pytest.raises(Unreachable):
        await client.call(identity.id, ECHO, Text(text="late"))
    release.set()
    await serving
    assert heard == ["early"]


async def test_a_transport_that_stops_first_delivers_the_replies_that_it_has_made(peer, monkeypatch):
    async def reply(_caller, _request):
        has_replied.set()
        return last_words

    monkeypatch.setattr(transport, "DELIVERY_SECONDS", 1000)
    large = Rpc("large", Text, Text, max_reply=9 * MIB)
    last_words, has_replied, client = Text(text="x" * 8 * MIB), asyncio.Event(), await peer()
    async with transport.open_transport(Identity(), [LOOPBACK]) as server:
        await server.serve(large, reply)
        await client.dial(server.addresses[0])
        call = asyncio.create_task(client.call(server.id, large, Text(text="hi")))
        await has_replied.wait()
    assert await call == last_words


async def test_a_caller_that_never_hangs_up_cannot_keep_a_transport_from_stopping(peer, monkeypatch):
    monkeypatch.setattr(rpc, "RPC_TIMEOUT", 1000)
    monkeypatch.setattr(transport, "DELIVERY_SECONDS", 0.1)
    client = await peer()
    async with asyncio.timeout(60), transport.open_transport(Identity(), [LOOPBACK]) as server:
        await server.serve(ECHO, echo)
        await client.dial(server.addresses[0])
        reader, writer = await client.open_stream(server.id, ECHO.protocol)
        await ECHO.ask(reader, writer, Text(text="hi"))
    assert await reader.read() == b""
    writer.close()


async def test_calls_that_fail_or_are_cancelled_leave_no_socket_open(pair):
    server, client = pair
    before = psutil.Process().num_fds()
    for _ in range(20):
        with pytest.raises(Unreachable):
            await client.call(Identity().id, ECHO, Text(text="hi"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.open_stream(server.id, "/none"), 0)
    await eventually(lambda: psutil.Process().num_fds() <= before, 30)


async def test_a_daemon_that_cannot_start_yet_is_tried_again(peer, background, monkeypatch):
    async def fail(*_):
        monkeypatch.undo()
        raise SwarmError("the network is not back")

    node = await peer()
    monkeypatch.setattr(transport.Daemon, "start", fail)
    watching = background(node.watch())
    node.restart_daemon()
    await eventually(lambda: node.starts == 2 or watching.done())
    assert await node.connected() == set()


async def test_unasked_a_daemon_tries_no_router_and_no_bootstrap_peer(peer):
    flags = psutil.Process((await peer()).daemon.p2p._child.pid).cmdline()
    assert {"-natPortMap=0", "-b=0", "-autoRelay=0"} <= set(flags)
    assert not [flag for flag in flags if flag.startswith("-bootstrapPeers")]
