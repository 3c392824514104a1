"""Wrapping a typed Python function as a tool, and converting its results for the model and for rewards."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from ...errors import NodeError, describe_error
from .protocol import ToolError
from .redaction import redact

_DOCSTRING_SECTION = re.compile(r"^\s*(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
_ELLIPSIS = " … "


class Tool:
    """A function that the model can call, with a JSON `schema` made from its type hints and docstring."""

    def __init__(self, use: str, function: Callable[..., Any], name: str | None = None) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        self.name = name or getattr(inner, "__name__", "")
        self._function = function
        if inspect.isclass(inner) or not self.name.isidentifier():
            raise NodeError(f"The tool {use} is not a function with a name. Write it with def.")
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise NodeError(f"The tool {use} yields. Let it return its whole result.")
        summary, *sections = _DOCSTRING_SECTION.split(inspect.getdoc(inner) or "")
        if not summary.strip():
            raise NodeError(f"The tool {use} has no docstring, which is how the model learns what it is for.")
        argument_docs = sections[1] if sections else ""  # The text under the first heading.
        try:
            hints = get_type_hints(inner, include_extras=True)
            fields = _pydantic_fields(use, function, hints, argument_docs)
            self._argument_model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            parameters = _without_titles(self._argument_model.model_json_schema())
        except NodeError:
            raise
        except Exception as error:
            raise NodeError(
                f"The tool {use} has an argument that JSON cannot give ({describe_error(error)})."
            ) from None
        parameters.pop("additionalProperties")
        definition = {"name": self.name, "description": " ".join(summary.split()), "parameters": parameters}
        self.schema = {"type": "function", "function": definition}

    def __call__(self, arguments: dict[str, Any]) -> Any:
        """Validate the model's arguments and call the function. Raises ToolError if they are invalid."""
        return self._function(**self.validate(arguments))

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the model's arguments to the function's types. Raises ToolError if they are invalid."""
        try:
            checked = self._argument_model.model_validate(arguments)
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:3]
            )
            raise ToolError(redact("; ".join(problems), known=f"{self.schema} {arguments}")) from None
        fields = self._argument_model.model_fields
        return {fields[key].alias or key: getattr(checked, key) for key in checked.model_fields_set}


def truncate(text: str, limit: int) -> str:
    """Cut the middle out of a text that is too long for an observation."""
    if len(text) > limit:
        half = (limit - len(_ELLIPSIS)) // 2
        text = f"{text[:half]}{_ELLIPSIS}{text[-half:]}"
    # JSON can spell a lone surrogate, which a tokenizer would refuse.
    return text.encode(errors="replace").decode()


def result_for_model(result: Any) -> str:
    """Return a tool's result as the model reads it: a string as it is, and anything else as JSON."""
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_stable_str)


def result_for_rewards(result: Any) -> str | list[Any]:
    """Return a tool's result as TRL's rewards get it: a list as it is, and all else as `str` writes it."""
    return _to_plain_data(result) if isinstance(result, list) else _stable_str(result)


def _to_plain_data(value: Any) -> Any:
    """Put text in place of any object that the trainer would need the owner's code to rebuild."""
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_to_plain_data(item) for item in value)
    if isinstance(value, dict):
        return {_to_plain_data(key): _to_plain_data(item) for key, item in value.items()}
    return value if type(value) in (str, bytes, int, float, bool, type(None)) else _stable_str(value)


def _stable_str(value: Any) -> str:
    """Return `str(value)` without memory addresses, which would differ from run to run."""
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def _pydantic_fields(
    use: str, function: Callable[..., Any], hints: dict[str, Any], argument_docs: str
) -> dict[str, Any]:
    """Return a pydantic field for each parameter that the model is to supply.

    A parameter's name is its field's alias, since it may be a name that pydantic reserves.
    """
    fields = {}
    bound_by_partial = getattr(function, "keywords", {})
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name in bound_by_partial:
            continue
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not takes_keyword:
            raise NodeError(f'The tool {use} must take "{name}" by name and with a type, as {name}: str.')
        # "name (type): text", and the lines below it that are indented further.
        doc = re.search(rf"(?m)^( *){name}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", argument_docs)
        description: dict[str, Any] = {"description": " ".join(doc[2].split())} if doc else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument_{index}"] = hints[name], Field(default, alias=name, **description)
    return fields


def _without_titles(schema: Any) -> Any:
    """Drop a schema's titles, which only repeat the names and cost tokens. A parameter `title` is kept."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_titles(value)
        for key, value in schema.items()
        if key != "title" or isinstance(value, dict)
    }
