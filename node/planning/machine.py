"""A machine's memory, and the fastest `MemoryPlan` that fits in it.

Every choice follows from the machine's size and the user's limits, and none from a failed attempt.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from ..policy.loading import build_policy, model_shape
from ..policy.memory import CUDA_CONTEXT, free_gpu_memory
from ..policy.memory_plan import CPU_PASSES, LARGE_GPU_PASSES, SMALL_GPU_PASSES, MemoryPlan
from ..policy.model import Policy
from ..policy.shape import ModelShape
from ..run.folder import Run
from ..run.resources import LIBRARY_MEMORY, ResourceLimits, total_memory
from .footprint import Footprint, Footprints, Workload

Planner = Callable[[ModelShape, Workload], MemoryPlan]
MachineKind = Literal["cpu", "cuda", "mps"]

FRAGMENTATION = 1.05
"""How much more CUDA's allocator reserves than its tensors take."""
_SECOND_GRADIENT_SHARE = 1 / 4
"""The most of the memory that is spare for speed which may go to a second gradient."""
_OPTIONAL_SHARE = 1 / 10
"""The most of the host's memory for float32 weights, or for a larger cache. Other programs need the rest."""
_ACTIVATION_SHARE = 1 / 4
"""The most of the host's memory for kept activations. It is larger, since they save a whole forward pass."""
_HEAP_USE = 3 / 4
"""How much of the host's spare memory activations may fill. Freeing them leaves holes in the heap."""


@dataclass(frozen=True)
class Machine:
    """The memory that a process may use."""

    kind: MachineKind
    """Only CUDA has memory of its own. The others share the host's."""
    capacity: int
    """In bytes: of the GPU with CUDA, and otherwise of the host."""
    host: int
    """All of the host's memory, in bytes."""
    limit: str = "this machine has"
    """What sets `capacity`, as a message says it."""

    @classmethod
    def of(cls, device: torch.device, caps: ResourceLimits = ResourceLimits()) -> Self:  # noqa: B008 (frozen)
        """Measure this machine, within the user's limits."""
        host = total_memory()
        gpu = free_gpu_memory(device)
        kind = device.type if device.type in ("cpu", "cuda") else "mps"
        ceilings = {"the trainer leaves": caps.memory_share}
        if kind != "cuda":
            ceilings |= {"this machine has": host, "--max-memory allows": caps.memory}
        if gpu is not None:
            ceilings |= {"the GPU has": gpu, "--max-gpu-memory allows": caps.gpu_memory}
        capacity, limit = min((size, what) for what, size in ceilings.items() if size is not None)
        return cls(kind, capacity, min(host, caps.memory or host) if kind == "cuda" else host, limit)

    def need(self, footprint: Footprint) -> int:
        """Return how much of `capacity` a process with this footprint takes."""
        if self.kind == "cuda":
            return int(FRAGMENTATION * footprint.device) + CUDA_CONTEXT
        return footprint.device + footprint.host + LIBRARY_MEMORY

    def host_need(self, footprint: Footprint) -> int:
        """Return how much host memory a process with this footprint takes."""
        return footprint.host + LIBRARY_MEMORY if self.kind == "cuda" else self.need(footprint)

    def fits(self, footprint: Footprint) -> bool:
        """Return whether a process with this footprint fits."""
        return self.need(footprint) <= self.capacity and self.host_need(footprint) <= self.host

    def footprints(self, shape: ModelShape, workload: Workload) -> Footprints:
        """Return the footprints of a run on this kind of machine."""
        return Footprints(shape, workload, on_gpu=self.kind != "cpu")

    # A worker

    def worker_options(self, shape: ModelShape, workload: Workload) -> list[MemoryPlan]:
        """List a worker's plans, the fastest first. All but the last generate a whole group at once."""
        footprints = self.footprints(shape, workload)
        itemsize = footprints.worker_itemsize
        cache = footprints.cache_for(workload.group_size, itemsize)
        options = [plan for plan in self._options(shape, cache) if plan.compact or itemsize == 4]
        return [*options, replace(options[-1], cache_bytes=footprints.cache_for(1, itemsize))]

    def plan_worker(self, shape: ModelShape, workload: Workload) -> MemoryPlan:
        """Return the fastest plan for generating that fits, or else the thriftiest."""
        footprints = self.footprints(shape, workload)
        plan = self._first_fit(self.worker_options(shape, workload), footprints.worker)
        return self._with_larger_cache(plan, replace(footprints, fills_cache=True).worker)

    def plan_inference(self, shape: ModelShape, workload: Workload) -> MemoryPlan:
        """Return a worker's plan for a policy that always computes in float32, as to evaluate or audit."""
        return self.plan_worker(shape, replace(workload, allows_bfloat16=False))

    # A trainer

    def trainer_options(self, shape: ModelShape, workload: Workload) -> list[MemoryPlan]:
        """List a trainer's plans, the fastest first. All use gradient checkpointing."""
        options = list(self._options(shape, self.footprints(shape, workload).cache_for(1)))
        in_host_memory = [replace(plan, host_optimizer=True) for plan in options]
        # MPS may be used from one thread alone, and peers read the optimizer from others.
        return {"cpu": options, "cuda": options + in_host_memory, "mps": in_host_memory}[self.kind]

    def plan_trainer(self, shape: ModelShape, workload: Workload) -> MemoryPlan:
        """Return the fastest plan for training that fits, or else the thriftiest."""
        footprint_of = self.footprints(shape, workload).trainer
        plan = self._first_fit(self.trainer_options(shape, workload), footprint_of)
        is_host_memory_scarce = self.kind != "cuda" and plan.compact
        if not is_host_memory_scarce:
            plan = self._with_second_gradient(plan, shape, footprint_of)
            spare = self._spare(footprint_of(plan)) - self.footprints(shape, workload).beside_passes()
            usable = spare if self.kind == "cuda" else int(_HEAP_USE * spare)
            plan = replace(plan, activation_bytes=self._optional(max(usable, 0), _ACTIVATION_SHARE))
        footprints = replace(self.footprints(shape, workload), fills_cache=True)
        return self._with_larger_cache(plan, footprints.trainer)

    def _with_second_gradient(
        self, plan: MemoryPlan, shape: ModelShape, footprint_of: Callable[[MemoryPlan], Footprint]
    ) -> MemoryPlan:
        """Make room for a second gradient if that takes little of what is spare. Activations gain more."""
        size = torch.float32.itemsize * shape.trained
        is_affordable = size <= self._optional(self._spare(footprint_of(plan))) * _SECOND_GRADIENT_SHARE
        return replace(plan, second_gradient=is_affordable)

    def _options(self, shape: ModelShape, cache_bytes: int) -> Iterator[MemoryPlan]:
        """Yield the ways to hold the weights and size the passes, the fastest first."""
        all_passes = [CPU_PASSES] if self.kind == "cpu" else [LARGE_GPU_PASSES, SMALL_GPU_PASSES]
        thrifty = MemoryPlan(compact=True, cache_bytes=cache_bytes, activation_bytes=0)
        float32_extra = 2 * shape.weights
        if self._optional(float32_extra) == float32_extra:
            yield replace(thrifty, compact=False, passes=all_passes[0])
        yield from (replace(thrifty, passes=passes) for passes in all_passes)

    def _first_fit(
        self, options: list[MemoryPlan], footprint_of: Callable[[MemoryPlan], Footprint]
    ) -> MemoryPlan:
        return next((plan for plan in options if self.fits(footprint_of(plan))), options[-1])

    def _with_larger_cache(
        self, plan: MemoryPlan, footprint_of: Callable[[MemoryPlan], Footprint]
    ) -> MemoryPlan:
        """Give the KV cache what is spare, less what the further rows take beside their cache."""
        extra = self._optional(plan.cache_bytes + self._spare(footprint_of(plan))) - plan.cache_bytes
        while extra > 0 and not self.fits(footprint_of(replace(plan, cache_bytes=plan.cache_bytes + extra))):
            extra = extra * 7 // 8
        return replace(plan, cache_bytes=plan.cache_bytes + max(extra, 0))

    def _spare(self, footprint: Footprint) -> int:
        return max(int((self.capacity - self.need(footprint)) / FRAGMENTATION), 0)

    def _optional(self, size: int, host_share: float = _OPTIONAL_SHARE) -> int:
        """Return as much of `size` as may be spent on speed alone."""
        return size if self.kind == "cuda" else min(size, int(host_share * self.host))


def build_for_inference(run: Run, device: torch.device) -> Policy:
    """Build a run's policy for verifying in float32, fitted to this machine."""
    model = run.manifest.model
    shape = model_shape(model)
    plan = Machine.of(device).plan_inference(shape, Workload.of_run(run, shape))
    # It never generates and verifies at once, so verified turns are cached in the engine's budget.
    return build_policy(model, device, plan=replace(plan, activation_bytes=plan.cache_bytes))
