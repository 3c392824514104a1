"""The demo's dishonest worker. It follows the protocol to the letter, with cheaper weights."""

import copy
from collections import deque
from collections.abc import Iterator
from functools import cached_property

import torch

from ..inference.engine import Engine, FinishedJob, ProgressCallback, TransformersEngine
from ..policy.memory_plan import CPU_MAX_ROWS
from ..policy.model import Policy
from ..records import Job


class Int8Engine(Engine):
    """Generates with an int8 copy of the first version that it sees: good text, and the wrong logits."""

    max_rows = CPU_MAX_ROWS

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def stream(self, waiting: deque[Job], progress: ProgressCallback) -> Iterator[FinishedJob]:
        return self._engine.stream(waiting, progress)

    @cached_property
    def _engine(self) -> TransformersEngine:
        return TransformersEngine(quantized(self._policy, bits=8))


@torch.no_grad()
def quantized(policy: Policy, bits: int) -> Policy:
    """Return a copy of the policy whose matrices are rounded to `bits` bits, with a scale for each row."""
    cheap = Policy(copy.deepcopy(policy.model))
    largest_integer = 2 ** (bits - 1) - 1
    for tensor in (cheap.base | cheap.tensors).values():
        if tensor.ndim == 2:
            row_max = tensor.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)  # [rows, 1]
            scale = row_max / largest_integer
            tensor.copy_((tensor / scale).round() * scale)
    return cheap
