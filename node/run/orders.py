"""How the owner's word reaches a trainer."""

from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, Count, Message, Signed


class Obeyed(Message):
    height: Count | None
    """At or after the commit that holds the order. None if it is still at work: send the order again."""


ORDER = Rpc("order", Signed, Obeyed, max_request=128 * KIB, wait=30.0)
