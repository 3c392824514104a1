"""What can go wrong between peers. Every message is fit to show to a user."""


class SwarmError(Exception):
    """The network, a key or a peer's message let us down."""


class BadInput(SwarmError):
    """An address or a key file is not one."""


class BadMessage(SwarmError):
    """Bytes that are too many, malformed or wrongly signed."""


class Unreachable(SwarmError):
    """A peer could not be dialled, hung up or took too long."""


class NotHeld(Unreachable):
    """Peers have said that they lack a shard. A plain Unreachable leaves open whether they hold it."""


class KeyInUse(SwarmError):
    """Another node, which started before this one, runs under the same key."""


class Refused(SwarmError):
    """A peer heard the request and declined it. A handler raises this to decline."""


class Busy(Refused):
    """A peer declined for now, and the same request may succeed in a moment."""
