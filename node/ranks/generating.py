"""Generating on a sliced model. Each rank decodes jobs of its own, and every token gathers every layer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from ..policy.engine import Progress, TransformersEngine
from ..policy.model import Policy
from ..records import Completion, Job
from .lockstep import Halted
from .sliced import Sliced


class _InStep(Policy):
    """Each of its passes is one that all ranks take."""

    def __init__(self, sliced: Sliced) -> None:
        super().__init__(sliced.policy.model)
        self._sliced = sliced

    def logits(self, keep: Tensor, **inputs: Any) -> Tensor:
        self._sliced.lockstep.anyone(True)
        return self._sliced.run(partial(super().logits, keep, **inputs))


def generate(sliced: Sliced, jobs: Sequence[Job], progress: Progress) -> list[tuple[Completion, ...]]:
    """On all ranks at once. It returns when the last of them is done."""
    try:
        return TransformersEngine(_InStep(sliced)).generate(jobs, progress)
    finally:
        while sliced.lockstep.anyone(False):
            with suppress(Halted):  # Whoever failed will try again with fewer rows, or report it.
                sliced.run_for_others()
