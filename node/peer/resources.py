"""A volunteer's resources: stating what a run will take, checking that it fits, and enforcing the limits."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ...swarm.wire import MIB
from ..planning.footprint import Workload
from ..planning.machine import Machine
from ..planning.refusal import LeastNeed
from ..policy.compute import Compute
from ..policy.loading import model_shape
from ..policy.memory import limit_gpu_memory, limit_memory_growth
from ..policy.memory_plan import MemoryPlan
from ..policy.shape import ModelShape
from ..run.folder import Run
from ..run.resources import (
    GIB,
    LIBRARY_MEMORY,
    ResourceEstimate,
    ResourceLimits,
    daily_traffic,
    format_size,
)
from .options import Options

ADDRESS_NOTICE = "The run's peers will see this machine's IP address."

_MEMORY_PER_THREAD = 64 * MIB
_SPARE_MEMORY = 2 * GIB
"""What a worker may take beyond its plan, for patches and for memory that it maps and does not use."""
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class WorkerResources:
    """A run's needs, as a worker on this machine sees them."""

    run: Run
    compute: Compute
    options: Options
    machine: Machine
    shape: ModelShape
    workload: Workload

    @classmethod
    def measure(cls, run: Run, compute: Compute, options: Options) -> Self:
        """Measure the model and the machine, on the model thread. Raises NodeError for an unknown model."""
        shape = model_shape(run.manifest.model)
        machine = Machine.of(compute.device, options.caps)
        return cls(run, compute, options, machine, shape, Workload.of_run(run, shape))

    @property
    def plan(self) -> MemoryPlan:
        """The fastest memory plan that fits."""
        return self.machine.plan_worker(self.shape, self.workload)

    @property
    def most_memory(self) -> int:
        """The bytes that the worker may use beyond what its libraries take."""
        plan = self.plan
        footprint = self.machine.footprints(self.shape, self.workload).worker(plan)
        # A later prompt or an amendment may bring any length that the model's context allows.
        longest = replace(self.workload, prompt_tokens=self.shape.context, completion_tokens=1)
        for_longest = (
            self.machine.footprints(self.shape, longest).worker(replace(plan, cache_bytes=0)).working
        )
        if self.machine.kind != "cpu":
            return self.machine.need(footprint)
        # Loading the model from the hub's cache maps its files.
        loading = self.run.manifest.model.weights.size
        most = footprint.weights + max(footprint.working, loading, min(for_longest, self.machine.host // 2))
        most = max(most, footprint.weights + plan.cache_bytes)
        most += _SPARE_MEMORY + self.compute.threads * _MEMORY_PER_THREAD
        cap = self.options.caps.memory
        return most if cap is None else min(most, cap - LIBRARY_MEMORY)

    def shortfall(self, home: Path) -> str:
        """Return why this machine has too little memory or disk for the run, or "" if it has enough."""
        run = self.run
        model = run.manifest.model
        all_gpus = replace(self.machine, capacity=self.machine.capacity * self.options.tensor_parallel)
        if reason := LeastNeed(all_gpus, self.shape, self.workload, trainers=0, workers=1).shortfall():
            return reason
        newest = run.snapshots.newest
        blobs = (model.base, newest.snapshot if newest else model.start)
        to_download = sum(run.shards.missing_bytes(blob) for blob in blobs if blob is not None)
        return ResourceEstimate.of(model).disk_shortfall(self.options.caps, home, to_download)

    def describe_costs(self) -> list[str]:
        """Describe to a volunteer the run's model, and the memory, disk and traffic that it will take."""
        model = self.run.manifest.model
        caps = self.options.caps
        estimate = ResourceEstimate.of(model)
        disk = min(estimate.disk, caps.disk or estimate.disk)
        upload = "about as much"
        if caps.upload is not None:
            upload = f"at most {format_size(_SECONDS_PER_DAY * caps.upload)}"
        size = format_size(estimate.model)
        if estimate.adapter:
            size += f" and an adapter of {format_size(estimate.adapter)}"
        memory = format_size(self.most_memory)
        memory += " of GPU memory" if self.machine.kind == "cuda" else " more memory"
        download = format_size(daily_traffic(self.run))
        return [
            f"The model is {model.name}: {size}, from this machine's cache or from peers.",
            f"It may take up to {memory} and {format_size(disk)} of disk.",
            f"Each day it downloads about {download}, and uploads {upload} to peers.",
        ]


def resource_limits(
    compute: Compute, caps: ResourceLimits, memory: int | None = None
) -> AbstractContextManager[None]:
    """Return a context in which the process grows by at most `memory` bytes, or else by what `caps` allow.

    A GPU's driver maps far more memory than it uses, so with a GPU only the GPU's own memory is limited.
    """
    limit_gpu_memory(compute.device, caps.gpu_memory)
    if not memory and caps.memory:
        memory = max(caps.memory - LIBRARY_MEMORY, 1)
    return limit_memory_growth(memory) if memory and compute.device.type == "cpu" else nullcontext()
