"""Passes that all ranks finish, or that all give up.

A pass is a chain of collectives, and a rank that fails in the middle of one, as when its memory runs out,
would leave the others waiting for ever. So the ranks vote before each collective, once its buffers are
allocated, and once more at the end. A rank that has failed says so in the next vote, and all stop there.
Only one that fails within a collective itself cannot, and ends the trainer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..policy.memory import is_out_of_memory
from .group import Line, RankLost, Stranded


class _Trouble(IntEnum):
    NONE = 0
    MEMORY = 1
    OTHER = 2


class Halted(RuntimeError):
    """A pass was given up for another rank's sake. If that ran out of memory, this reads as if we had."""


class Lockstep:
    def __init__(self, line: Line) -> None:
        self._line = line
        self.halt: str | None = None
        """Why the last block was given up, if that was for another rank's sake."""
        self._stranded: Stranded | RankLost | None = None
        """Once a collective has failed, a vote might never be answered."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks enter the block, and it raises on all of them or on none."""
        self.halt = None
        try:
            yield
        except Exception as error:
            if self.halt is None:
                self._highest(_Trouble.MEMORY if is_out_of_memory(error) else _Trouble.OTHER, 0, 0)
            raise
        self.vote(0)

    def vote(self, size: int) -> None:
        """For a collective of `size` values. After a halt it only raises, in case the first was caught."""
        if self.halt is None:
            trouble, most, least = self._highest(_Trouble.NONE, size, -size)
            if trouble:
                self.halt = f"another rank {'ran out of memory' if trouble == _Trouble.MEMORY else 'failed'}"
            elif most != -least:
                self.halt = "the model runs other layers on one rank than on another"
        if self.halt is not None:
            raise Halted(self.halt)

    def anyone(self, wants: bool) -> bool:
        """Between two blocks, on all ranks."""
        return bool(self._highest(wants)[0])

    @contextmanager
    def collective(self, size: int) -> Iterator[None]:
        self.vote(size)
        try:
            yield
        except RuntimeError as error:
            is_ours = is_out_of_memory(error) or isinstance(error, dist.DistBackendError)
            self._stranded = Stranded(error) if is_ours else RankLost(None)
            raise self._stranded from error

    def _highest(self, *values: int) -> list[int]:
        if self._stranded is not None:
            raise self._stranded
        return self._line.highest(*values)


class _Voted:
    """As FSDP2's own collectives, whose base classes are private."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class VotedAllGather(_Voted):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        with self._lockstep.collective(input_tensor.numel()):
            return dist.all_gather_single(output_tensor, input_tensor, group, async_op)


class VotedReduceScatter(_Voted):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        with self._lockstep.collective(input_tensor.numel()):
            return dist.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)
