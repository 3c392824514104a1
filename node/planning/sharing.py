"""Dividing one machine's memory between a trainer and the workers that it starts."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from ..policy.memory_plan import MemoryPlan
from ..policy.shape import ModelShape
from ..run.resources import ResourceLimits
from .footprint import Workload
from .machine import Machine


@dataclass(frozen=True)
class SharedMachine:
    """A machine with one trainer and some local workers. The user's limits are the trainer's alone."""

    whole: Machine
    limited: Machine
    """The machine within those limits."""
    workers: int = 0
    ranks: int = 1
    """How many devices the trainer is sharded over."""

    @classmethod
    def of(cls, device: torch.device, caps: ResourceLimits, workers: int = 0, ranks: int = 1) -> Self:
        """Measure this machine."""
        return cls(Machine.of(device), Machine.of(device, caps), workers, ranks)

    def plan_trainer(self, shape: ModelShape, workload: Workload) -> MemoryPlan:
        """Return the fastest plan that fits the trainer's part, or else the thriftiest."""
        return self.trainer_part(shape, workload).plan_trainer(shape, workload)

    def trainer_part(self, shape: ModelShape, workload: Workload) -> Machine:
        """Return the machine as the trainer may use it."""
        left = self.whole.capacity - self.workers * self.worker_bytes(shape, workload)
        return replace(self.limited, capacity=min(left, self.limited.capacity))

    def worker_limits(self, shape: ModelShape, workload: Workload) -> ResourceLimits:
        """Return what tells a local worker its part."""
        size = self.worker_bytes(shape, workload)
        if self.whole.kind != "cuda":
            size = min(size, self.limited.capacity)  # A child process inherits the trainer's --max-memory.
        return ResourceLimits(memory_share=size or None)

    def worker_bytes(self, shape: ModelShape, workload: Workload) -> int:
        """Return each local worker's part.

        First every process gets the least that it needs. Then the workers get room for a whole group, and
        the trainer for its fastest plan. The workers get half of the rest, or all that a limit leaves.
        """
        if not self.workers:
            return 0
        machine = self.whole
        footprints = machine.footprints(shape, workload)

        def workers_need(plan: MemoryPlan) -> int:
            return self.workers * machine.need(footprints.worker(plan))

        def left_by_trainer(plan: MemoryPlan) -> int:
            return machine.capacity - machine.need(footprints.trainer(plan).sharded(self.ranks))

        *_, for_a_group, for_one_row = machine.worker_options(shape, workload)
        trainer_plans = machine.trainer_options(shape, workload)
        fastest = trainer_plans[0]
        thriftiest = trainer_plans[-1]
        part = max(min(workers_need(for_a_group), left_by_trainer(thriftiest)), workers_need(for_one_row))
        part += max(left_by_trainer(fastest) - part, 0) // 2
        left_by_limit = machine.capacity - self.limited.capacity
        return max(part, left_by_limit) // self.workers
