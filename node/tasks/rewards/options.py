"""The options of the built-in rewards, and their validation."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...errors import NodeError, describe_error
from .adapter import unknown_option_error
from .builtin import schema_validator

_Name = Annotated[str, Field(min_length=1, max_length=1024)]


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


def _check_schema(schema: dict[str, Any] | str) -> dict[str, Any] | str:
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        schema_validator(text)
    except Exception as error:
        raise ValueError(f"it is not a JSON schema ({describe_error(error)})") from None
    remote = re.search(r'"\$ref"\s*:\s*"([^#"][^"]*)"', text)
    if remote and '"$id"' not in text:  # With an $id, a URL may name a part of this very schema.
        raise ValueError(f"it refers to {remote[1]}, and nothing is fetched. Put that schema under $defs")
    return schema


class Options(BaseModel):
    """The options of a built-in. This base has none."""

    model_config = ConfigDict(strict=True)

    unhashed: ClassVar[frozenset[str]] = frozenset()
    """The options that may differ between trainers, and so are left out of the reward's digest."""


class ExactOptions(Options):
    """The options of `builtin:exact`."""

    ignore_case: bool = False


class _ReasoningOptions(Options):
    """The options of a built-in that can score the reasoning as well as the final answer."""

    reasoning: bool | None = None
    """Whether it reads the reasoning too. If unset, only a pattern that names a reasoning tag does."""


class RegexOptions(_ReasoningOptions):
    """The options of `builtin:regex`."""

    pattern: Annotated[str, AfterValidator(_check_pattern)]
    whole: bool = False


class SchemaOptions(Options):
    """The options of `builtin:json_schema`. The field has an alias because pydantic reserves `schema`."""

    given: Annotated[dict[str, Any] | str, AfterValidator(_check_schema)] | None = Field(None, alias="schema")


class LengthOptions(_ReasoningOptions):
    """The options of `builtin:length`."""

    target: Annotated[int, Field(ge=1)]
    unit: Literal["tokens", "characters", "words"] = "tokens"


class SandboxOptions(Options):
    """The limits of a sandboxed built-in for each completion: seconds of CPU time, and MiB of memory."""

    seconds: Annotated[int, Field(ge=1, le=3600)] = 5
    memory: Annotated[int, Field(ge=128, le=1 << 20)] = 1024


class RewardModelOptions(Options):
    """The options of `builtin:reward_model`. The digest covers the model's files, and not where they are."""

    unhashed = frozenset({"model", "revision", "batch_tokens", "device"})

    model: _Name
    """A hub id or a folder."""
    revision: _Name | None = None
    label: _Name | None = None
    """The label whose logit or probability is the score. A model with one logit needs none."""
    output: Literal["logit", "probability"] = "logit"
    include_prompt: bool = True
    chat_template: bool | None = None
    """Whether to render with the model's chat template. If unset, chats and episodes are, if it has one."""
    special_tokens: bool | None = None
    """Whether plain text gets tokens such as [CLS]. If unset, only for a model with several labels."""
    max_tokens: Annotated[int, Field(ge=8, le=1 << 20)] | None = None
    """How many tokens at the end of a text are read. If unset, the model's context, up to 8,192."""
    batch_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 4096
    device: _Name = "cpu"
    dtype: Literal["float32", "bfloat16"] = "float32"


def validate_options(use: str, model: type[Options], options: dict[str, Any]) -> dict[str, Any]:
    """Check a built-in's options, and return them with their defaults filled in."""
    known = [field.alias or name for name, field in model.model_fields.items()]
    for name in options:
        if name not in known:
            raise unknown_option_error(use, name, known)
    try:
        return model.model_validate(options).model_dump(by_alias=True, exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            raise NodeError(f'{use} needs the option "{name}": options = {{ {name} = ... }}.') from None
        raise NodeError(f'{use}, option "{name}": {cause[0].lower()}{cause[1:]}.') from None
