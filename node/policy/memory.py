"""Limiting a process's memory on the CPU and the GPU, and recognizing out-of-memory errors."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

CUDA_CONTEXT = 400 << 20
"""The GPU memory that CUDA takes for each process, beside its tensors."""

_USABLE_SHARE = 0.9
_PROC_STATUS = Path("/proc/self/status")
_OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "out of memory", "bad_alloc", "Invalid buffer size")


@contextmanager
def limit_memory_growth(extra_bytes: int) -> Iterator[None]:
    """Make allocations within the block fail once the process has grown by `extra_bytes`. Linux only."""
    if not _PROC_STATUS.exists():
        yield
        return
    [line] = (line for line in _PROC_STATUS.read_text().splitlines() if line.startswith("VmData:"))
    used_bytes = 1024 * int(line.split()[1])
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    finite_limits = [limit for limit in (soft, hard) if limit >= 0]
    resource.setrlimit(resource.RLIMIT_DATA, (min([used_bytes + extra_bytes, *finite_limits]), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def gpu_memory(device: torch.device) -> int | None:
    """Return a GPU's total memory in bytes, or None for the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return None if device.type == "cpu" else torch.get_device_module(device).recommended_max_memory()


def free_gpu_memory(device: torch.device) -> int | None:
    """Return the GPU memory that a node may plan for, or None for the CPU.

    A share of a CUDA card is always left to other programs. So a desktop's small changes do not change the
    node's plan, and with it the rounding, from one start to the next.
    """
    if device.type != "cuda":
        return gpu_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device) + CUDA_CONTEXT, int(_USABLE_SHARE * total))


def release_cached_memory(device: torch.device) -> None:
    """Give a GPU's freed buffers back, for other processes. MPS also drops its graph for each shape."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def limit_gpu_memory(device: torch.device, max_bytes: int | None) -> None:
    """Make torch's allocations on a GPU fail beyond `max_bytes`. None sets no limit."""
    if max_bytes is None:
        return
    total = gpu_memory(device)
    if total is None or max_bytes >= total:
        return
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(max(max_bytes - CUDA_CONTEXT, 0) / total, device)
    else:
        torch.get_device_module(device).set_per_process_memory_fraction(max_bytes / total)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that an allocation failed.

    On the CPU and on MPS, torch raises a plain RuntimeError, which only its text tells from any other.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
