"""How the owner's word reaches a trainer, and how the trainer says what became of it."""

from typing import Annotated

from pydantic import Field

from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, Count, Hash, Message, Signed

MAX_WORDS = 400
"""Bytes of a reason, as in any refusal."""

Words = Annotated[str, Field(max_length=MAX_WORDS)]


class Submission(Signed):
    """A signed order, as its sender hands it to a trainer."""

    ticket: Hash | None = None
    """Random, and the same in each request about this order. Without one, a failure comes as a refusal."""

    @property
    def order(self) -> Signed:
        return Signed(body=self.body, signer=self.signer, signature=self.signature)


class Obeyed(Message):
    """What has become of an order. With neither `height` nor `failure`, send it again to hear more."""

    height: Count | None = None
    """At or after the commit that holds the order."""
    doing: Words = ""
    """What the order waits for."""
    failure: Words | None = None
    """Why the trainer has stopped work on it."""
    may_commit: bool = False
    """After a failure: the ledger may hold it all the same, as when a vote on it is not decided yet."""


ORDER = Rpc("order", Submission, Obeyed, max_request=128 * KIB, max_reply=2 * KIB, wait=30.0)
WITHDRAW = Rpc("withdraw", Submission, Obeyed, max_request=128 * KIB, max_reply=2 * KIB, wait=5.0)
