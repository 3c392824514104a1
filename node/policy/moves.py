"""Moving a policy's tensors between versions: along a patch, or to new values, which makes one."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from .patch import MAGIC, Change, read_patch, write_section

_BACKLOG = 16
"""By how many tensors the writing of a patch may trail their arrival."""
_KEPT_CHANGES = 1 << 23
"""A patch with more changes is decoded whenever it is needed, rather than held."""


class Mover:
    """Keeps the last patch decoded, since a trainer that lags undoes and redoes it in every step."""

    def __init__(self, tensors: Sequence[Tensor], precision: torch.dtype) -> None:
        self._tensors = tensors
        self._precision = precision
        self._last: tuple[bytes, list[Change]] = b"", []
        """Its digest, and its changes unless they are too many."""

    def advance(self, versions: Iterable[Tensor], hash_prefix: bytes) -> tuple[list[bytes], bytes]:
        """Take each tensor's new bits. Returns the pieces of the patch, and the hash of the new version.

        A second thread compares, compresses and hashes each tensor while the next is being made.
        """
        digest, kept, sections = hashlib.sha256(hash_prefix), _Kept(), list[Future[bytes]]()

        def record(tensor: Tensor, new: Tensor) -> bytes:
            digest.update((new := new.cpu()).numpy().data)
            kept.add(change := Change.between(to_bits(tensor, self._precision), new))
            self._shift(tensor, change.positions, change.differences)
            return write_section(change)

        with ThreadPoolExecutor(1, "patch") as scribe:
            for tensor, new in zip(self._tensors, versions, strict=True):
                sections.append(scribe.submit(record, tensor, new))
                if len(sections) > _BACKLOG:
                    sections[-_BACKLOG].result()
        patch = [MAGIC, *(each.result() for each in sections)]
        self._last = _digest(patch), kept.changes
        return patch, digest.digest()

    def apply(self, patch: Callable[[], Iterable[bytes]], undo: bool) -> None:
        sizes = [count * self._precision.itemsize // 2 for count in self._counts()]
        if (digest := _digest(patch())) != self._last[0]:
            self._last, kept = (b"", []), _Kept()
            for change in self._read(patch(), sizes):  # All of it first, in case it is malformed.
                kept.add(change)
            self._last = digest, kept.changes
        changes = self._last[1] or self._read(patch(), sizes)
        for tensor, change in zip(self._tensors, changes, strict=True):
            self._shift(tensor, change.positions, -change.differences if undo else change.differences)

    def _counts(self) -> Iterable[int]:
        """How many values each of a patch's tensors has."""
        return (tensor.numel() for tensor in self._tensors)

    def _read(self, pieces: Iterable[bytes], sizes: Sequence[int]) -> Iterable[Change]:
        return read_patch(pieces, sizes)

    def _shift(self, tensor: Tensor, positions: np.ndarray, differences: np.ndarray) -> None:
        halves = tensor.detach().view(-1).view(torch.int16)
        if tensor.dtype != self._precision:  # A bfloat16 is the upper half of its float32.
            halves = halves[1::2]
        if halves.is_cpu:
            np.add.at(halves.numpy(), positions, differences)
        else:
            places, steps = (torch.from_numpy(each).to(halves.device) for each in (positions, differences))
            halves[places] += steps


class SliceMover(Mover):
    """For flat tensors that each hold a stretch of one of the policy's. It only follows patches."""

    def __init__(
        self, slices: Sequence[Tensor], precision: torch.dtype, starts: Sequence[int], wholes: Sequence[int]
    ) -> None:
        super().__init__(slices, precision)
        self._starts = starts
        self._wholes = wholes

    def _counts(self) -> Iterable[int]:
        return self._wholes

    def _read(self, pieces: Iterable[bytes], sizes: Sequence[int]) -> Iterable[Change]:
        halves = self._precision.itemsize // 2
        for change, ours, start in zip(read_patch(pieces, sizes), self._tensors, self._starts, strict=True):
            within = slice(*change.positions.searchsorted([halves * start, halves * (start + len(ours))]))
            yield Change(change.positions[within] - halves * start, change.differences[within].copy())


class _Kept:
    """A patch's changes; none once they are too many."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._count = 0

    def add(self, change: Change) -> None:
        self._count += len(change.positions)
        self.changes.append(change)
        if self._count > _KEPT_CHANGES:
            self.changes.clear()


def to_bits(tensor: Tensor, precision: torch.dtype = torch.bfloat16) -> Tensor:
    """The values rounded to `precision`, as flat int16. A float32 gives two, its low half first."""
    return tensor.detach().to(precision).reshape(-1).view(torch.int16)


def _digest(pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
