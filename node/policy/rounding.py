"""Rounding a model's weights to bfloat16 without losing a light fine-tune.

A fine-tune of a bfloat16 model, saved in float32, may have moved most values by less than half the gap to the
next bfloat16. Rounding to the nearest would put them back. Stochastic rounding keeps each move on average.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...swarm.wire import derive

_GAP = 1 << 16
"""How many float32 values lie from one bfloat16 to the next."""
_SAMPLE = 1 << 20
_AT_ONCE = 1 << 22
_USUAL_DISTANCE, _SPREAD = 0.25, math.sqrt(1 / 48)
"""The mean and standard deviation of a random value's distance from the nearest bfloat16, in gaps."""


def is_light_fine_tune(values: Tensor) -> bool:
    """Whether float32 values lie nearer to bfloat16 ones than chance would put them, yet not on them."""
    flat = values.detach().reshape(-1)
    if torch.equal(flat, flat.bfloat16().float()):
        return False
    offsets = flat[:: -(-len(flat) // _SAMPLE)].contiguous().view(torch.int32) % _GAP
    distance = int(torch.minimum(offsets, _GAP - offsets).sum()) / _GAP / len(offsets)
    return distance < _USUAL_DISTANCE - max(5 * _SPREAD / math.sqrt(len(offsets)), 0.005)


def round_stochastically(values: Tensor, name: str) -> Tensor:
    """Round float32 values up or down, each with the odds that keep its mean. `name` seeds the draws."""
    generator = np.random.Philox(key=int.from_bytes(derive("rounding", name)[:16]))
    rounded = []
    for part in values.detach().reshape(-1).split(_AT_ONCE):
        noise = torch.from_numpy((generator.random_raw(len(part)) >> 48).astype(np.int32))
        rounded.append(((part.view(torch.int32) + noise) >> 16).to(torch.int16))
    return torch.cat(rounded).view(torch.bfloat16).view(values.shape)
