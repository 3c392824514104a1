"""builtin:python: the model's code, in the sandbox of the unit-test reward."""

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
        output, has_failed = ran
        if has_failed:
            raise ToolError(output)
        return output

    return python
