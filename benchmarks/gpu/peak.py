"""Measuring the most memory that tensors take on a device, and comparing it with the planner's estimate."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from benchmarks.gpu.outcome import Skipped, require
from rollswarm.node.run.resources import format_size

_MOST_OVER_ESTIMATE = 1.1
_WORKSPACE_BYTES = 64 << 20
"""cuBLAS's workspaces for the forward and the backward thread. torch counts them as tensors."""


@dataclass
class Peak:
    """The bytes that a block added at its peak. Both stay 0 on the CPU."""

    allocated: int = 0
    reserved: int = 0
    """With what the allocator holds beside the tensors."""


def require_gpu(device):
    if device.type == "cpu":
        raise Skipped("the CPU has no allocator to ask")


def release_memory(device):
    """Free unreachable tensors, and whatever the allocator has cached."""
    gc.collect()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.synchronize()
        module.empty_cache()


def reserved_memory(device):
    """Return the bytes that count against the process's memory fraction."""
    module = torch.get_device_module(device)
    return module.driver_allocated_memory() if device.type == "mps" else module.memory_reserved()


@contextmanager
def measure_peak(device):
    """Yield a `Peak`, which is filled in when the block ends."""
    peak = Peak()
    release_memory(device)
    if device.type == "cpu":
        yield peak
        return
    counters = torch.accelerator if device.type == "mps" else torch.get_device_module(device)
    allocated, reserved = counters.memory_allocated(), counters.memory_reserved()
    counters.reset_peak_memory_stats()
    yield peak
    peak.allocated = counters.max_memory_allocated() - allocated
    peak.reserved = counters.max_memory_reserved() - reserved


def compare_with_estimate(peak, footprint):
    """Describe a peak beside its estimate. Fail if the estimate is too low, since then a plan may not fit."""
    measured = (
        f"{format_size(peak.allocated)} at the peak ({format_size(peak.reserved)} reserved), "
        f"{peak.allocated / footprint.device:.2f} times the estimate of {format_size(footprint.device)}"
    )
    require(peak.allocated >= footprint.weights / 2, "the measurement misses the weights", measured)
    most = _MOST_OVER_ESTIMATE * footprint.device + _WORKSPACE_BYTES
    require(peak.allocated <= most, "the estimate is too low", measured)
    return measured
