"""Passing --threads on to the child processes that run the owner's code.

The number belongs to the whole process, like torch's own, since children start from any thread and at any
time. It goes to them in the environment, which libraries read as they load and further children inherit.
"""

import os

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",  # The tokenizers library's.
)

_variables: dict[str, str] = {}


def set_child_threads(count: int, *, is_default: bool) -> None:
    """Give each child that starts from now on `count` threads.

    A default yields to the user's own variables, and OMP_NUM_THREADS then stands for any that are unset.
    """
    global _variables
    value = str(count)
    if is_default:
        value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or value
    variables: dict[str, str] = dict.fromkeys(_THREAD_VARIABLES, value)
    variables["MKL_DYNAMIC"] = "FALSE"  # Or MKL picks a lower number by itself, and results depend on it.
    _variables = {name: text for name, text in variables.items() if not (is_default and name in os.environ)}


def thread_variables() -> dict[str, str]:
    """Return the variables to add to a child's environment."""
    return _variables
