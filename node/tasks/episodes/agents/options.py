"""Checking tasks.options for the sources that bring their own agent."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ....errors import NodeError
from ...rewards.adapter import unknown_option_error

Options = TypeVar("Options", bound=BaseModel)


def parse_options(model: type[Options], options: dict[str, Any], source: str) -> Options:
    """Validate a source's options. Raises NodeError, which names the first one that is wrong."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise unknown_option_error(source, name, list(model.model_fields)) from None
        raise NodeError(f"tasks.options.{name}: {problem['msg']}.") from None
