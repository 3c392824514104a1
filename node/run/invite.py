"""The invite: one shell-safe word that names a run and some peers through which to join it."""

import re
from collections.abc import Sequence
from typing import Annotated, Self

import base58
from pydantic import Field

from ...swarm.address import Address, Dialable, Scope
from ...swarm.discovery.address_book import MAX_ADDRESSES
from ...swarm.errors import BadMessage
from ...swarm.wire import Hash, Message
from ..errors import NodeError

FORMAT = 1
MAX_INVITE = 4096
_PATTERN = re.compile(r"rollswarm(\d{1,4})-(.*)", re.DOTALL)


class Invite(Message):
    """A run's id and the addresses of some of its peers. `str()` gives the word that users paste."""

    run: Hash
    addresses: Annotated[tuple[Dialable, ...], Field(min_length=1, max_length=MAX_ADDRESSES)]

    @property
    def seeds(self) -> list[Address]:
        """The addresses of the peers to dial first."""
        return [Address.parse(address) for address in self.addresses]

    def __str__(self) -> str:
        return f"rollswarm{FORMAT}-{base58.b58encode_check(self.encode()).decode()}"

    @staticmethod
    def resembles(text: str) -> bool:
        """Return whether `text` looks like an invite, valid or not."""
        return _PATTERN.fullmatch(_clean_pasted(text)) is not None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a pasted invite. Raises NodeError, saying what is wrong with it."""
        match = _PATTERN.fullmatch(_clean_pasted(text))
        if match is None:
            raise NodeError(
                f"{text[:40]!r} is not an invite. An invite is one word that starts with "
                f"rollswarm{FORMAT}-; `rollswarm train` prints it."
            )
        if int(match[1]) != FORMAT:
            raise NodeError(f"This invite has format {match[1]}, and we read {FORMAT}. Upgrade rollswarm.")
        if len(match[2]) > MAX_INVITE:
            raise NodeError(f"This invite is over the {MAX_INVITE} characters that one may have.")
        try:
            return cls.decode(base58.b58decode_check(match[2]))
        except ValueError:
            raise NodeError("This invite is cut short or mistyped. Copy the whole word again.") from None
        except BadMessage as error:
            raise NodeError(f"This invite cannot be used: {error}.") from None


def invite_scope_warning(addresses: Sequence[Address]) -> str:
    """Return "" if an invite with these addresses works over the internet, or else a warning."""
    widest = max((address.scope for address in addresses), default=Scope.PUBLIC)
    if widest is Scope.PUBLIC:
        return ""
    if widest is not Scope.PRIVATE:
        return "This invite works on one machine only. For others, train with --listen 4001."
    return (
        "This invite holds only private addresses, so it works within its owner's network only. To open "
        "the run, the owner forwards the port and names it with --announce, or tries --upnp, or starts "
        "`rollswarm join INVITE --role relay` on a public machine and names that with --peer."
    )


def _clean_pasted(text: str) -> str:
    """Undo what mail and chat do to a long word: break it over lines, and quote it."""
    return "".join(text.split()).strip("\"'`<>")
