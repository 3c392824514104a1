"""Where the model runs: a device, and the one model thread beside the event loop."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch
from torch.backends import python_native

from ..child_threads import set_child_threads
from ..errors import NodeError, TransientError
from .memory import is_out_of_memory

CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_NEXT_CALL_SECONDS = 0.02
"""How long the event loop is given to follow one urgent call with another."""

T = TypeVar("T")

log = logging.getLogger(__name__)


class TaskThread:
    """A thread beside the event loop. `await thread(function, *arguments)` runs calls in order."""

    def __init__(self, name: str, device: torch.device, threads: int) -> None:
        """`device` is where its calls compute, and `threads` is how many threads torch may use for them."""
        self.device = device
        self.threads = threads
        self._thread = ThreadPoolExecutor(1, name, initializer=torch.set_num_threads, initargs=(threads,))
        self._urgent = SimpleQueue[Callable[[], None]]()
        self._open_calls = 0
        self._last_call_ended_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """For how long nobody has been waiting for a call on this thread, or 0 if somebody is."""
        return 0.0 if self._open_calls else time.monotonic() - self._last_call_ended_at

    def submit(self, function: Callable[..., object], /, *arguments: object) -> None:
        """Queue a call that cannot fail, without waiting for it."""
        self._thread.submit(function, *arguments)

    async def __call__(self, function: Callable[..., T], /, *arguments: object) -> T:
        return await self._result_of(self._thread.submit(function, *arguments))

    async def urgently(self, function: Callable[..., T], /, *arguments: object) -> T:
        """Run a call in its turn, or sooner if the call that is running pauses with `run_urgent_calls`."""
        future = Future[T]()
        self._urgent.put(partial(_fulfil, future, partial(function, *arguments)))
        self._thread.submit(self.run_urgent_calls, 0.0)
        return await self._result_of(future)

    def run_urgent_calls(self, linger: float = _NEXT_CALL_SECONDS) -> None:
        """Run the urgent calls that wait, and any that follow within `linger` s. Call it on this thread."""
        with suppress(Empty):
            self._urgent.get_nowait()()
            while linger:
                self._urgent.get(timeout=linger)()

    async def _result_of(self, future: Future[T]) -> T:
        self._open_calls += 1
        try:
            return await asyncio.wrap_future(future)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Generating and training retry with less. This is what they could not avoid.
            log.error("out of memory", exc_info=error)
            raise TransientError(
                f"Memory ran out on {self.device}. Close other programs that use it, or leave them room with "
                "--max-gpu-memory or --max-memory. Nothing is lost: the same command goes on from here."
            ) from None
        finally:
            self._open_calls -= 1
            self._last_call_ended_at = time.monotonic()


class Compute(TaskThread):
    """A device, and the model thread on which everything that touches a model runs.

    So a model needs no lock, and never blocks the event loop. Child processes that run the owner's code get
    the same number of threads.
    """

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        super().__init__("model", choose_device(device), threads or default_threads())
        set_child_threads(self.threads, is_default=threads is None)
        if self.device.type == "cuda":
            # torch would compile a few small products with Triton, which needs a C compiler.
            python_native.triton.enabled = False  # pyright: ignore[reportAttributeAccessIssue]

    def other_thread(self, name: str) -> TaskThread:
        """Make a thread for work that runs beside the model's."""
        return TaskThread(name, self.device, self.threads)


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads() -> int:
    """Return the default number of torch threads, which is half of the cores.

    Processes whose threads together outnumber the cores run up to ten times slower.
    """
    return max(available_cores() // 2, 1)


def available_devices() -> list[str]:
    """List the names of this machine's devices, the best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and hasattr(torch.get_device_module(accelerator), "recommended_max_memory"):  # As MPS has.
        gpus.append(accelerator.type)
    return [*gpus, "cpu"]


def shareable_device(device: torch.device) -> torch.device:
    """Return where to keep a tensor that other threads use. On MPS, a second thread can kill the process."""
    return device if device.type == "cuda" else torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """Return the device of this name. "auto" is the first CUDA device, or else MPS, or else the CPU."""
    available = available_devices()
    chosen = {"auto": available[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in available:
        raise NodeError(f"There is no device {name!r} here. Choose from: auto, {', '.join(available)}.")
    return torch.device(chosen)


def device_name(device: torch.device) -> str:
    """Return a name to show for a device: the model of a CUDA GPU, or else "cpu" or "mps"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device is a GPU with bfloat16 arithmetic, which NVIDIA's have from Ampere on."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type != "cpu"


def enable_determinism() -> None:
    """Turn on deterministic kernels, so that the same batch always gives the same gradient, bit for bit."""
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It is not deterministic, yet `warn_only` allows it.
    torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]


def deterministic_backward(loss: torch.Tensor) -> None:
    """Call `loss.backward()`, with a deterministic attention kernel if `enable_determinism` has been called.

    CUDA's attention uses that kernel only in torch's strict mode, where nondeterminism is an error rather
    than a warning.
    """
    strict = loss.is_cuda and torch.are_deterministic_algorithms_enabled()
    if strict:
        torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        loss.backward()
    finally:
        if strict:
            torch.use_deterministic_algorithms(True, warn_only=True)
