"""The forms of --listen and --announce. Nothing is bound."""

import errno

import pytest

from rollswarm.node import NodeError
from rollswarm.node.peer.addresses import parse_announce, parse_listen
from rollswarm.node.peer.listening import listen
from rollswarm.node.peer.options import Options
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.swarm.address import Address
from rollswarm.swarm.errors import BadInput


@pytest.mark.parametrize("parse", [parse_listen, parse_announce])
@pytest.mark.parametrize(
    ("text", "multiaddress"),
    [
        ("192.0.2.1:4001", "/ip4/192.0.2.1/tcp/4001"),
        ("[2001:db8::1]:4001", "/ip6/2001:db8::1/tcp/4001"),
        ("gpu-1.example.org:65535", "/dns/gpu-1.example.org/tcp/65535"),
        ("/dns4/example.org/tcp/1", "/dns4/example.org/tcp/1"),
    ],
)
def test_a_host_and_port_stand_for_a_multiaddress(parse, text, multiaddress):
    assert list(map(str, parse([text]))) == [multiaddress]


@pytest.mark.parametrize("texts", [["4001"], [":4001"], ["4001", "0.0.0.0:4001"]])
@pytest.mark.parametrize("has_ipv6", [False, True])
def test_a_port_alone_stands_for_every_interface(monkeypatch, texts, has_ipv6):
    monkeypatch.setattr(Address, "is_local", has_ipv6)
    expected = ["/ip4/0.0.0.0/tcp/4001"] + ["/ip6/::/tcp/4001"] * has_ipv6
    assert list(map(str, parse_listen(texts))) == expected


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_listen, "", "does not end in a port"),
        (parse_listen, "-1", "does not end in a port"),
        (parse_listen, "[::1]", "does not end in a port"),
        (parse_listen, "65536", "above 65535"),
        (parse_listen, "::1:4001", "square brackets"),
        (parse_listen, "tcp://localhost:4001", "a URL"),
        (parse_listen, "127.1:4001", "neither an IP address nor a name"),
        (parse_listen, "[]:4001", "neither an IP address nor a name"),
        (parse_listen, " :4001", "neither an IP address nor a name"),
        (parse_announce, "4001", "names no host"),
        (parse_announce, "0.0.0.0:4001", "no peer could dial it"),
        (parse_announce, "example.org:0", "no peer could dial it"),
    ],
)
def test_a_mistake_is_named_with_the_right_form(parse, text, cause):
    with pytest.raises(BadInput, match=f"{cause}.* Give --.*HOST:PORT"):
        parse([text])


async def test_another_machines_address_is_sent_to_announce(tmp_path, monkeypatch):
    def refuse(address):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(Address, "try_binding", refuse)
    options = Options(listen=parse_listen(["192.0.2.1:0"]))
    with pytest.raises(NodeError, match=r"192\.0\.2\.1:0: it is not an address of this machine.*--announce"):
        async with listen(Folder(tmp_path), bytes(32), (), options, Activity()):
            pass
