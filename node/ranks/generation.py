"""Generating on a sharded model. Each rank decodes its own jobs, and gathers every layer for every token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..errors import NodeError
from ..inference.engine import ProgressCallback, TransformersEngine
from ..policy.memory import is_out_of_memory
from ..policy.model import Policy
from ..records import Completion, Job
from .lockstep import PassAborted
from .sharded_model import ShardedModel

_MAX_RESTARTS = 16
"""More than the number of times that another rank can halve its batch."""


class _LockstepPolicy(Policy):
    """A policy each of whose forward passes is taken by all ranks together."""

    def __init__(self, sharded: ShardedModel) -> None:
        super().__init__(sharded.policy.model)
        self._sharded = sharded

    def logits(self, keep: Tensor, **inputs: Any) -> Tensor:
        self._sharded.lockstep.any_rank(True)  # Tells the ranks that have finished to join one more pass.
        return self._sharded.run(partial(super().logits, keep, **inputs))


def generate(
    sharded: ShardedModel, jobs: Sequence[Job], progress: ProgressCallback
) -> list[tuple[Completion, ...]]:
    """Generate this rank's jobs. All ranks must call it, and it returns when the last of them is done."""
    try:
        for _ in range(_MAX_RESTARTS):
            try:
                engine = TransformersEngine(_LockstepPolicy(sharded), keeps_rows=False)
                return engine.generate(jobs, progress)
            except NodeError:
                # An engine that is down to one row gives up, though it was another rank that lacked memory.
                if not sharded.lockstep.abort_reason:
                    raise
        raise sharded.lockstep.abort_class(f"{sharded.lockstep.abort_reason}, {_MAX_RESTARTS} times")
    finally:
        _join_remaining_passes(sharded)


def _join_remaining_passes(sharded: ShardedModel) -> None:
    """Take part in the passes of the ranks that are still generating, since they need our shards."""
    failure = None
    while sharded.lockstep.any_rank(False):
        try:
            sharded.run_dummy_pass()
        except Exception as error:
            will_be_retried = isinstance(error, PassAborted) or is_out_of_memory(error)  # With fewer rows.
            if not will_be_retried:
                failure = error
    if failure is not None:
        raise failure
