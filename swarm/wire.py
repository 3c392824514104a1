"""Typed msgpack messages, and signatures over them.

A signature covers a message's bytes as sent, and those bytes travel and are stored untouched, so
nothing depends on two encoders agreeing. Readers skip fields that they do not know; a change that
an old reader must not skip raises the document's `format`.
"""

import hashlib
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgpack
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from .errors import BadMessage
from .identity import Identity, check_peer_id, check_signature

KIB = 1 << 10
MIB = 1 << 20
MAX_ITEMS = 1 << 18
"""The longest list or map in any message."""

Hash = Annotated[bytes, Field(strict=True, min_length=32, max_length=32)]
Signature = Annotated[bytes, Field(strict=True, min_length=64, max_length=64)]
PeerId = Annotated[str, AfterValidator(check_peer_id)]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]


def sha256(data: bytes) -> bytes:
    """Return the 32-byte SHA-256 digest."""
    return hashlib.sha256(data).digest()


def derive(*parts: bytes | str | int) -> bytes:
    """Hash several values together, so that no other list of values gives the same hash."""
    return sha256(_pack(parts))


class Message(BaseModel):
    """An immutable value that is sent to peers or stored on disk, as a msgpack map keyed by field name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def encode(self) -> bytes:
        """Serialize the message as msgpack."""
        return _pack(self.model_dump())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse untrusted bytes, whose size the caller has limited. Raises only BadMessage."""
        fields = _unpack(data, cls.__name__)
        cls._check_format(fields)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(str(part)[:40] for part in first["loc"][:8])
            raise BadMessage(f"malformed {cls.__name__}: {place}: {first['msg']}") from None

    @classmethod
    def _check_format(cls, fields: dict[str, Any]) -> None:
        """Raise BadMessage if the format is too new to read. Only a `Document` has a format of its own."""


class Document(Message):
    """A message that is signed or stored, and so names its kind and its format."""

    KIND: ClassVar[str]
    NEWEST_FORMAT: ClassVar[int] = 1
    """The newest format that can be read, unless the default of `format` is newer."""

    format: Annotated[int, Field(ge=1)] = 1

    @classmethod
    def signed_bytes(cls, body: bytes) -> bytes:
        """Return the bytes that a signature covers. They name the kind, so no other kind can pass for it."""
        return b"rollswarm/" + cls.KIND.encode() + b"\0" + body

    def sign(self, identity: Identity) -> "Signed":
        """Encode the document and sign it with this key."""
        body = self.encode()
        return Signed(body=body, signer=identity.id, signature=identity.sign(self.signed_bytes(body)))

    @classmethod
    def _check_format(cls, fields: dict[str, Any]) -> None:
        found = fields.get("format")
        newest = max(cls.NEWEST_FORMAT, cls.model_fields["format"].default)
        if isinstance(found, int) and found > newest:
            raise BadMessage(
                f"this {cls.KIND} has format {found}, and this rollswarm reads up to {newest}. "
                "Upgrade rollswarm."
            )


D = TypeVar("D", bound=Document)


class Signed(Message):
    """An encoded document, with its signer and signature."""

    body: Annotated[bytes, Field(strict=True)]
    signer: PeerId
    signature: Signature

    @property
    def id(self) -> bytes:
        """The hash of the document, which does not depend on who signed it."""
        return sha256(self.body)

    def open(self, kind: type[D]) -> D:
        """Check the signature and return the document. The caller must check the signer's authority."""
        check_signature(self.signer, kind.signed_bytes(self.body), self.signature)
        return kind.decode(self.body)


def _pack(value: object) -> bytes:
    return msgpack.Packer().pack(value)


def _unpack(data: bytes, what: str) -> dict[str, Any]:
    """Parse an untrusted msgpack map, using memory only in proportion to its size."""
    containers_left = 1024 + len(data) // 8

    def count(container: object) -> object:
        """Limit the number of lists and maps, since an empty map takes 1 byte to send and 64 to hold."""
        nonlocal containers_left
        containers_left -= 1
        if containers_left < 0:
            raise ValueError("too many lists and maps for its size")
        return container

    try:
        # msgpack allocates a list at its declared length. Skipping allocates nothing, and proves
        # that every declared item is really there.
        walker = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
        walker.feed(data)
        walker.skip()
        fields = msgpack.unpackb(
            data,
            use_list=False,
            list_hook=count,
            object_hook=count,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, msgpack.UnpackException) as error:
        cause = str(error)[:80] or type(error).__name__
        raise BadMessage(f"malformed {what}: not msgpack within the limits ({cause})") from None
    if not isinstance(fields, dict):
        raise BadMessage(f"malformed {what}: not a map")
    return fields
