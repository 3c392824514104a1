"""Settings of a whole process's memory, for the commands that own their process."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_USUAL, _WHILE_IMPORTING = gc.get_threshold()[0], 200_000
_LARGEST_KEPT = 32 << 20
"""Larger blocks, such as logits, would leave holes in the heap that add a tenth to its peak."""


def keep_freed_memory() -> None:
    """A step needs much the same as the last, and glibc would hand it back. Call it before any thread."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_ARENA_MAX, 1)  # A thread's own arena shrinks whatever it is told.


def expect_imports() -> None:
    """Importing torch makes a million objects and no garbage, and collecting takes a quarter of its time."""
    gc.set_threshold(_WHILE_IMPORTING)


def settle_after_imports() -> None:
    if gc.get_threshold()[0] == _WHILE_IMPORTING:
        gc.freeze()
        gc.set_threshold(_USUAL)
