"""The interface that an environment implements, and helpers for calling the owner's code through it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ...errors import NodeError
from ..code_ref import accepted_arguments
from ..rewards.adapter import event_loop

_TOOL_RESULT_TYPES = ("str", "int", "float", "bool", "dict")
"""A `step` that is annotated to return one of these is a tool of one of TRL's environments."""


class UnusableEnvironment(NodeError):
    """A built-in environment cannot be played with any seed. The message is complete."""


class Environment(Protocol):
    """One episode of a multi-turn task. A class needs no import from here: these two methods are enough.

    Given the same seed and replies, it must give the same observations and rewards, since an episode is
    replayed whenever its process or its trainer is lost. If it has a `close()`, that is called at the end.
    Any of the methods may be `async`.
    """

    reset: Callable[..., Any]
    """Start the episode, and return the task: a prompt, a chat or a row.

    It gets whichever of `seed` and `difficulty` it names. As `tasks.environment`, it may name the task's
    `prompt` and columns as well, and returns None.
    """

    def step(self, reply: str, /) -> tuple[str | None, float, bool]:
        """Return what the model reads next, the reward for this reply, and whether the episode is over."""
        ...


def is_environment(value: Any) -> bool:
    """Return whether `value` is a class with `reset`, and with a `step` that is not a tool."""
    step = getattr(value, "step", None)
    if not (inspect.isclass(value) and callable(step) and callable(getattr(value, "reset", None))):
        return False
    returned = getattr(step, "__annotations__", {}).get("return")
    return getattr(returned, "__name__", returned) not in _TOOL_RESULT_TYPES


def call_by_name(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a plain or async function with the arguments that it names, or with all if it has `**kwargs`."""
    return run_if_awaitable(function(**accepted_arguments(function, arguments)))


def close_environment(environment: Any) -> None:
    """Call an environment's `close`, if it has one."""
    close = getattr(environment, "close", None)
    if callable(close):
        run_if_awaitable(close())


def run_if_awaitable(result: Any) -> Any:
    """Return a call's result, after running it to completion if the function was async."""
    return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
