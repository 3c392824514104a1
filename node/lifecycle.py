"""Starting and stopping a node's process: memory tuning, task supervision, signals, logs and exit statuses.

No task outlives a failure, and no process outlives its node. The memory settings affect the whole process, so
they are only for commands that own theirs.
"""

import asyncio
import ctypes
import errno
import gc
import logging
import logging.handlers
import os
import platform
import signal
import sys
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..swarm.broadcast.store import MissingShard
from ..swarm.errors import BadInput, SwarmError
from .errors import AccessDenied, NodeError, TransientError

T = TypeVar("T")

EXPECTED_ERRORS = (NodeError, SwarmError, OSError)
"""The errors that get a message rather than a traceback."""
STOPPED_MESSAGE = "Stopped. The same command goes on from here."

# The parameters of glibc's mallopt, as numbered in <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_LARGEST_HEAP_BLOCK = 32 << 20
"""In bytes. Larger blocks, such as logits, would leave holes in the heap that add a tenth to its peak."""
_LARGEST_THRIFTY_HEAP_BLOCK = 9 << 19
"""Just above the rows of a compact weight that are converted at once, which should be reused."""

_DEFAULT_GC_THRESHOLD = gc.get_threshold()[0]
_IMPORT_GC_THRESHOLD = 200_000

_LOG_BYTES = 4 << 20
_BAD_PATH_ERRNOS = (errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS)

_keeps_freed_memory = threading.Event()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory instead of returning it to the system.

    Each step needs about as much as the last. Call this before starting any thread.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        mallopt(_M_ARENA_MAX, 1)  # A thread's own arena would shrink despite the settings above.
        _keeps_freed_memory.set()


def keep_less_freed_memory() -> None:
    """After `keep_freed_memory`, return activations to the system after all, where memory is scarce.

    The holes that they leave in the heap grow with the model's layers, and may take more than they do.
    """
    if _keeps_freed_memory.is_set():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRIFTY_HEAP_BLOCK)


def defer_gc_for_imports() -> None:
    """Make garbage collection rare until `resume_gc_after_imports` is called.

    Importing torch creates a million objects and no garbage, and collecting takes a quarter of its time.
    """
    gc.set_threshold(_IMPORT_GC_THRESHOLD)


def resume_gc_after_imports() -> None:
    """Undo `defer_gc_for_imports`, and exempt the objects created so far from garbage collection."""
    if gc.get_threshold()[0] == _IMPORT_GC_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_DEFAULT_GC_THRESHOLD)


class Stopped(BaseException):
    """A signal stopped the node, which has cleaned up. `status` is the exit status to use."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


async def supervise(main: Coroutine[Any, Any, T], *helpers: Coroutine[Any, Any, object]) -> T:
    """Run `main` with `helpers` beside it. When it returns, or any of them raises, all are cancelled.

    The error, if any, is the argument of their CancelledError, so that they can tell why they are ending.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in (main, *helpers)]
    reason = None
    try:
        running = set(tasks)
        while not tasks[0].done():
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return tasks[0].result()  # pyright: ignore[reportReturnType]
    except BaseException as error:
        reason = error
        raise
    finally:
        for task in tasks:
            task.cancel(reason)
        del reason  # Its traceback holds this frame, and such a cycle would keep tensors alive.
        await asyncio.gather(*tasks, return_exceptions=True)


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run the coroutines until one returns or raises, and then cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def run_until_signalled(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` as `asyncio.run` does. SIGINT, SIGTERM and SIGHUP cancel it and then raise Stopped."""
    received: list[int] = []
    resume_gc_after_imports()

    async def guarded() -> T:
        task = asyncio.create_task(main)

        def stop(signal_number: int) -> None:
            if not received:  # A second signal must not cut the clean-up short.
                task.cancel()
            received.append(signal_number)

        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
                continue  # We were started under nohup.
            asyncio.get_running_loop().add_signal_handler(signal_number, stop, signal_number)
        return await task

    try:
        return asyncio.run(guarded())
    except (asyncio.CancelledError, *EXPECTED_ERRORS):
        if received:  # Ctrl-C also stops the libp2p daemon, and the errors that follow are not faults.
            raise Stopped(received[0]) from None
        raise


def explain(error: Exception) -> str:
    """Turn one of the `EXPECTED_ERRORS` errors into a message for the user."""
    if isinstance(error, MissingShard):
        return (
            f"{error}. A trainer or worker gets it from its peers when it needs it. Otherwise copy that one "
            "file from a backup, or from the folder of another node of this run."
        )
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    return str(error)


def exit_status(error: Exception) -> int:
    """Return the exit status for one of the `EXPECTED_ERRORS` errors.

    Only EX_TEMPFAIL means that the same command is worth another try.
    """
    if isinstance(error, AccessDenied):
        return os.EX_NOPERM
    if isinstance(error, OSError):
        is_permanent = error.errno in _BAD_PATH_ERRNOS
    else:
        is_permanent = isinstance(error, NodeError | BadInput) and not isinstance(error, TransientError)
    return os.EX_CONFIG if is_permanent else os.EX_TEMPFAIL


def exit_now(status: int) -> NoReturn:
    """End the process at once.

    A normal exit would wait for the model thread, which may be busy for minutes.
    """
    try:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def log_to(path: Path | None) -> None:
    """Send every library's logs and warnings to `path`, or nowhere, and keep them off the screen."""
    handler = logging.NullHandler()
    if path is not None:
        handler = logging.handlers.RotatingFileHandler(
            path, maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace"
        )
    logging.basicConfig(
        handlers=[handler], format="%(asctime)s %(levelname)s %(name)s %(message)s", force=True
    )
    logging.getLogger("rollswarm").setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A full disk is reported once, by whoever needs the space.
