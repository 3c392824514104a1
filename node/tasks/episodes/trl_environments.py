"""The contract of TRL's `environment_factory`: `reset`, an optional `get_reward`, and methods as tools."""

import inspect
from collections.abc import Mapping
from typing import Any

from ...errors import NodeError
from ..seeding import seed_globals
from ..task import Chat
from .environment import call_by_name, is_environment

_NOT_TOOLS = ("reset", "get_reward")


def is_trl_environment(environment_class: Any) -> bool:
    """Return whether a class has `reset`, and no `step` that responds to replies."""
    has_reset = inspect.isclass(environment_class) and callable(getattr(environment_class, "reset", None))
    return has_reset and not is_environment(environment_class)


def is_trl_source(value: Any) -> bool:
    """Return whether `tasks.source` names one of TRL's environments. A class of rows may have `reset` too."""
    return is_trl_environment(value) and not any(hasattr(value, name) for name in ("__iter__", "__getitem__"))


def tool_names(environment_class: type) -> list[str]:
    """List the methods that are tools, in alphabetical order, which is how TRL shows them."""
    methods = inspect.getmembers(environment_class, inspect.isfunction)
    return [name for name, _ in methods if name not in _NOT_TOOLS and not name.startswith("_")]


def reset_with_row(environment: Any, row: Mapping[str, Any], extras: Mapping[str, int]) -> str:
    """Call `reset` with a row, and return the text that it adds to the prompt.

    `extras` holds the seed and any difficulty. TRL has neither, so `reset` gets them only if it names them.
    """
    parameters = inspect.signature(environment.reset).parameters
    named_extras = {name: value for name, value in extras.items() if name in parameters}
    seed_globals(extras["seed"])  # After any constructor, so that a new and a reused instance draw alike.
    observation = call_by_name(environment.reset, {**named_extras, **row})
    if observation is None or isinstance(observation, str):
        return observation or ""
    if isinstance(observation, list) and all(map(_is_text_part, observation)):
        return "".join(part["text"] for part in observation)
    raise NodeError(f"returned {repr(observation)[:60]} from reset, not text or None")


def make_task(environment: Any, extras: Mapping[str, int]) -> Chat | None:
    """Return the prompt of an environment that needs no data set, or None if its `reset` gives none."""
    observation = reset_with_row(environment, {"prompt": empty_prompt()}, extras)
    return with_observation(empty_prompt(), observation) if observation else None


def empty_prompt() -> Chat:
    """Return the prompt that TRL starts from when it has no data set."""
    return [{"role": "user", "content": ""}]


def with_observation(prompt: Any, observation: str) -> Any:
    """Append what `reset` returned to a prompt, or to the last message of a chat."""
    if isinstance(prompt, str):
        return prompt + observation
    *earlier, last = prompt
    return [*earlier, last | {"content": last["content"] + observation}]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
