"""Where model work runs: a device, and one thread beside the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ..errors import NodeError

CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"

T = TypeVar("T")


class Compute:
    """Runs calls one at a time, in order, so that a model needs no lock and the network never waits."""

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        self.device = choose_device(device)
        self.threads = threads or default_threads()
        self._thread = ThreadPoolExecutor(1, "model", torch.set_num_threads, (self.threads,))

    async def __call__(self, function: Callable[..., T], /, *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """Half of the machine. Processes whose threads outnumber the cores run up to ten times slower."""
    return max(cores() // 2, 1)


def choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    chosen = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in present:
        raise NodeError(f"There is no device {name!r} here. Choose from: auto, {', '.join(present)}.")
    return torch.device(chosen)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def make_repeatable() -> None:
    """Have this process give the same gradient, bit for bit, each time it sees the same batch."""
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]


def repeatable_backward(loss: torch.Tensor) -> None:
    """CUDA's attention takes its repeatable kernel only when told to fail rather than warn without one."""
    strict = loss.is_cuda and torch.are_deterministic_algorithms_enabled()
    if strict:
        torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        loss.backward()
    finally:
        if strict:
            torch.use_deterministic_algorithms(True, warn_only=True)
