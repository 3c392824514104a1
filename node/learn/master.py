"""The float32 values behind a bfloat16 policy.

An early update is far smaller than the gap between two bfloat16 values. Were every master to start
in the middle of its rounding cell, none would cross an edge for many steps, and the policy would
not learn. Starting each at a random place in its cell makes the rounding unbiased from step 1.
"""

import numpy as np
import torch
from torch import Tensor

from ...swarm.wire import derive

_HALF_CELL = 32767
"""In units of a float32's last bit; one short of the tie."""
_MAGNITUDE = 0x7FFFFFFF
_OFFSETS_PER_BLOCK = 16
"""Philox gives 256 bits for each value of its counter."""


def dithered(values: Tensor, seed: int, name: str, start: int = 0) -> Tensor:
    """A master that rounds to `values`, keyed by the seed, the tensor's name and each value's index.

    For a stretch of a tensor, `start` is the index of its first value.
    """
    count, (block, skipped) = values.numel(), divmod(start, _OFFSETS_PER_BLOCK)
    dice = np.random.Philox(key=int.from_bytes(derive("dither", seed, name)[:16]), counter=block)
    words = dice.random_raw((skipped + count) // 4 + 1)
    offsets = torch.from_numpy(words.view(np.int16)[skipped : skipped + count]).to(values.device, torch.int32)
    bits = _bits(values)
    offsets = offsets.clamp_(min=-_HALF_CELL).view(bits.shape).masked_fill_(values == 0, 0)
    return offsets.add_(bits).view(torch.float32)


def clamp_into_cells(master: Tensor, values: Tensor) -> None:
    """Move each master that does not round to its value to the nearest float32 that does."""
    astray = _bits(master.to(torch.bfloat16)) != _bits(values)
    have, want = _bits(master[astray]), _bits(values[astray])
    centre = want & _MAGNITUDE
    magnitude = torch.where((have ^ want) < 0, 0, have & _MAGNITUDE)
    magnitude = magnitude.clamp((centre - _HALF_CELL).clamp(min=0), centre + _HALF_CELL)
    master[astray] = (magnitude | (want & ~_MAGNITUDE)).view(torch.float32)


def _bits(values: Tensor) -> Tensor:
    return values.detach().float().view(torch.int32)
