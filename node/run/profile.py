"""What a node says of itself. Nothing checks it, and nothing but a dashboard depends on it."""

from functools import cache
from importlib import metadata
from typing import Self

from ...swarm.wire import Count, Hash, Message
from ..records import Name

_LONGEST = 64


class Profile(Message):
    name: Name | None = None
    version: Count | None = None
    """Of the policy that it holds."""
    policy_hash: Hash | None = None
    device: Name | None = None
    software: Name | None = None

    @classmethod
    def own(cls, name: str | None, device: str, held: tuple[int, bytes] | None = None) -> Self:
        version, policy_hash = held or (None, None)
        return cls(
            name=_fitted(name),
            version=version,
            policy_hash=policy_hash,
            device=_fitted(device),
            software=_fitted(_software()),
        )


def _fitted(text: str | None) -> str | None:
    """A command line may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()[:_LONGEST] if text else None


@cache
def _software() -> str | None:
    try:
        return metadata.version("rollswarm")
    except metadata.PackageNotFoundError:
        return None
