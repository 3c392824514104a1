"""Packing token ids and per-token values into bytes."""

import struct
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from ..recipe import MAX_SEQUENCE

BYTES_PER_ID = 4

Packed32 = Annotated[bytes, Field(strict=True, max_length=4 * MAX_SEQUENCE)]
"""Little-endian 32-bit values, one for each token: ids, logits or log-probabilities."""
PackedBfloat16 = Annotated[bytes, Field(strict=True, max_length=2 * MAX_SEQUENCE)]
"""Little-endian bfloat16 values, one for each token."""


def pack_ids(ids: Sequence[int]) -> bytes:
    """Pack token ids as little-endian uint32 values."""
    return struct.pack(f"<{len(ids)}I", *ids)


def unpack_ids(words: bytes) -> tuple[int, ...]:
    """Unpack little-endian uint32 token ids."""
    return struct.unpack_from(f"<{len(words) // 4}I", words)


def common_prefix_length(first: bytes, second: bytes) -> int:
    """Count the ids with which two packed sequences both begin."""
    count = min(len(first), len(second)) // BYTES_PER_ID
    differs = np.frombuffer(first, "<u4", count) != np.frombuffer(second, "<u4", count)
    return int(differs.argmax()) if differs.any() else count


def unpack_floats(words: bytes) -> tuple[float, ...]:
    """Unpack little-endian float32 values."""
    return struct.unpack_from(f"<{len(words) // 4}f", words)


def pack_bfloat16(values: Sequence[float]) -> bytes:
    """Pack floats as bfloat16, rounding toward zero so that a value within a tolerance stays within it."""
    words = struct.pack(f"<{len(values)}f", *values)
    # A bfloat16 is the upper half of a float32.
    return memoryview(words).cast("H")[1::2].tobytes()


def unpack_bfloat16(halves: bytes) -> tuple[float, ...]:
    """Unpack little-endian bfloat16 values."""
    count = len(halves) // 2
    words = bytearray(4 * count)
    words[2::4] = halves[: 2 * count : 2]
    words[3::4] = halves[1::2]
    return unpack_floats(bytes(words))
