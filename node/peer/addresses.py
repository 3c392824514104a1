"""The addresses of --listen and --announce: a port, HOST:PORT, or a multiaddress."""

import re
from collections.abc import Iterable

from ...swarm.address import Address, Scope
from ...swarm.errors import BadInput

_MAX_PORT = 65535
_SHORT_FORM = re.compile(r"(?:(?P<host>\[[^\[\]]*\]|[^:\[\]]*):)?(?P<port>[0-9]{1,9})")
_HOST_NAME = re.compile(r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z][A-Za-z0-9-]{0,62}\.?")
_LISTEN_ADVICE = "Give --listen a port, as in 4001, or HOST:PORT, as in 192.0.2.1:4001 or [::1]:4001."
_ANNOUNCE_ADVICE = "Give --announce the HOST:PORT to dial, as in 203.0.113.7:4001 or example.org:4001."


def parse_listen(texts: Iterable[str]) -> list[Address]:
    """Parse the addresses to listen on, or raise BadInput. A port with no host stands for every interface."""
    addresses = []
    for text in texts:
        if text.startswith("/"):
            addresses.append(Address.parse(text))
            continue
        host, port = _split(text, _LISTEN_ADVICE)
        addresses += [_address_of(host, port, text, _LISTEN_ADVICE)] if host else all_interfaces(port)
    return list(dict.fromkeys(addresses))


def parse_announce(texts: Iterable[str]) -> list[Address]:
    """Parse the addresses that peers should dial, or raise BadInput."""
    return [Address.parse(text) if text.startswith("/") else _parse_dialed(text) for text in texts]


def all_interfaces(port: int) -> list[Address]:
    """Return the wildcard address of IPv4, and that of IPv6 if this machine has it."""
    ipv4 = Address("ip4", "0.0.0.0", port)
    has_ipv6 = Address("ip6", "::1", 0).is_local
    return [ipv4, Address("ip6", "::", port)] if has_ipv6 else [ipv4]


def _parse_dialed(text: str) -> Address:
    host, port = _split(text, _ANNOUNCE_ADVICE)
    if not host:
        raise _no_address(text, "it names no host", _ANNOUNCE_ADVICE)
    address = _address_of(host, port, text, _ANNOUNCE_ADVICE)
    if address.scope is Scope.NOWHERE or not port:
        raise _no_address(text, "no peer could dial it", _ANNOUNCE_ADVICE)
    return address


def _split(text: str, advice: str) -> tuple[str, int]:
    """Return the host, which may be empty, and the port."""
    match = _SHORT_FORM.fullmatch(text)
    if match is None:
        if "://" in text:
            raise _no_address(text, "it is a URL", advice)
        if text.count(":") > 1 and "[" not in text:
            raise _no_address(text, "an IPv6 host goes in square brackets", advice)
        raise _no_address(text, "it does not end in a port", advice)
    port = int(match["port"])
    if port > _MAX_PORT:
        raise _no_address(text, f"its port is above {_MAX_PORT}", advice)
    return match["host"] or "", port


def _address_of(host: str, port: int, text: str, advice: str) -> Address:
    if host.startswith("["):
        scheme, host = "ip6", host[1:-1]
    else:
        scheme = "dns" if _HOST_NAME.fullmatch(host) else "ip4"
    try:
        return Address.parse(f"/{scheme}/{host}/tcp/{port}")
    except BadInput:
        raise _no_address(text, "its host is neither an IP address nor a name", advice) from None


def _no_address(text: str, problem: str, advice: str) -> BadInput:
    return BadInput(f"{text[:120]!r} is no address: {problem}. {advice}")
