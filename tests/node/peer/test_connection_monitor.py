from types import SimpleNamespace

import pytest

from kit.nodes import eventually
from rollswarm.node.peer.connection import Connection
from rollswarm.node.peer.connection_monitor import ConnectionMonitor, clock_advice
from rollswarm.node.peer.connection_text import describe_connection
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.invite import invite_scope_warning
from rollswarm.swarm.address import Address
from rollswarm.swarm.discovery.discovery import HELLO, GreetingReply, Mode


@pytest.fixture
def watched(enter, background, tmp_path):
    async def start(seeds):
        network, discovery = await enter(seeds)
        node = SimpleNamespace(
            network=network, discovery=discovery, folder=Folder(tmp_path), notes=[], slept=0
        )
        node.link, activity = (
            Connection(bytes(32), network, discovery),
            Activity(lambda e: node.notes.append(e.text)),
        )
        node.activity = activity
        lookout = ConnectionMonitor(
            network, discovery, node.folder, activity, lambda: node.link.invite, lambda: node.slept
        )
        background(lookout.run())
        return node

    return start


async def test_a_node_remembers_its_peers_and_connects_anew_after_a_sleep(enter, watched):
    seed, _ = await enter()
    node = await watched(seed.addresses)
    await eventually(lambda: node.folder.load_state().peers == [str(seed.addresses[0])])
    node.slept = 3600
    await eventually(lambda: node.network.starts == 2)
    looks = node.discovery.refresh_count
    await eventually(lambda: node.discovery.refresh_count > looks + 1 and node.discovery.neighbours)
    assert seed.id in await node.network.connected()
    assert node.notes == ["This machine slept for 3600 s. Connecting again."]
    assert node.link.invite.seeds == [*node.network.addresses, *seed.addresses]


async def test_a_node_without_peers_says_so_in_plain_words_and_stores_the_documented_value(enter, watched):
    node = await watched(())
    assert await eventually(lambda: node.activity.connection) == "no peer is connected yet"
    assert node.folder.load_state().connection == "isolated"
    await enter(node.network.addresses)
    await eventually(lambda: node.activity.connection.startswith("connected"))


def test_every_connection_mode_has_words_for_the_screen():
    assert all("connected" in describe_connection(mode.value) for mode in Mode)


async def test_the_user_is_told_what_to_do_about_a_newer_swarm(peer, watched):
    async def welcome(_caller, _hello):
        return GreetingReply(version=2)

    await (newer := await peer()).serve(HELLO, welcome)
    node = await watched(newer.addresses)
    [note] = await eventually(lambda: node.notes)
    assert "it speaks protocol 2 and this node 1. Upgrade rollswarm here" in note


def test_only_a_large_skew_is_reported_with_its_direction_and_remedy():
    assert not any(map(clock_advice, (None, 10, -10)))
    assert "600 s behind" in clock_advice(600) and "600 s ahead" in clock_advice(-600)
    assert "time synchronisation" in clock_advice(600)


@pytest.mark.parametrize(
    ("hosts", "remedy"),
    [
        (["127.0.0.1"], "--listen"),
        (["10.0.0.1", "100.64.0.1"], "--role relay"),
        (["10.0.0.1", "192.0.2.1"], ""),
    ],
)
def test_an_invite_that_cannot_cross_the_internet_comes_with_a_remedy(hosts, remedy):
    advice = invite_scope_warning([Address("ip4", host, 1) for host in hosts])
    assert remedy in advice and bool(advice) == bool(remedy)
