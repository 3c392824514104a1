"""builtin:python: the model's code, in the sandbox of the unit-test reward."""

import os
import site
import sys
from collections.abc import Callable

from ..sandbox.outside import open_sandbox
from .messages import ToolError

_MEMORY = 1024
"""In MiB."""


def open_python(seconds: int) -> Callable[[str], str]:
    sandbox = open_sandbox("python", seconds, _MEMORY)

    def python(code: str) -> str:
        """Run Python code, and get what it prints. Nothing is kept between calls."""
        if (ran := sandbox.run(code)) is None:
            raise TimeoutError(f"the code crashed, or took over {seconds} s")
        output, has_failed = _without_installation(ran[0]), ran[1]
        if has_failed:
            raise ToolError(output)
        return output

    return python


def _without_installation(output: str) -> str:
    """Rename the folders of the owner's Python, which the sandbox shows where they are. Workers read this."""
    folders = {os.path.realpath(folder) for folder in (sys.prefix, sys.base_prefix, site.getuserbase())}
    for folder in sorted(folders - {"/", "/usr", "/usr/local"}, key=len, reverse=True):
        output = output.replace(folder, "/python")
    return output
