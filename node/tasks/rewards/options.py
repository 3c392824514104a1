"""The options of the built-in rewards, and their validation."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...errors import NodeError, describe_error
from .adapter import unknown_option_error
from .builtin import schema_validator
from .protocol import COMPLETION_ARGUMENTS, TRAINER_ARGUMENTS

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


def _check_base_url(url: str) -> str:
    """Check a server's address. No error quotes it, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        parts, is_valid = None, False
    if parts is None or not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise ValueError('it must be an HTTP address, such as "http://localhost:8000/v1"')
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("it cannot hold a password or a query. For a key, use the option api_key_env")
    if parts.path.rstrip("/").endswith("/completions"):
        raise ValueError("it must end before /chat/completions")
    return url


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError(
            "it must be the name of an environment variable, in capitals, and not the key itself"
        )
    return name


def _check_column_name(name: str) -> str:
    if name in ("prompt", *COMPLETION_ARGUMENTS, *TRAINER_ARGUMENTS):
        raise ValueError(f'a reward cannot read a column named "{name}". Rename it')
    return name


def _check_request_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if reserved := sorted(fields.keys() & {"model", "messages", "stream", "n"}):
        raise ValueError(f'it cannot set "{reserved[0]}"')
    try:
        json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it cannot be sent as JSON ({describe_error(error)})") from None
    return fields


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


class JudgeOptions(_ReasoningOptions):
    """The options of `builtin:judge`. The digest covers what it is asked, not how it is reached."""

    unhashed = frozenset({"base_url", "api_key_env", "concurrency", "retries"})

    base_url: Annotated[_Name, AfterValidator(_check_base_url)]
    model: _Name
    rubric: Annotated[str, Field(min_length=1, max_length=100_000)]
    api_key_env: Annotated[_Name, AfterValidator(_check_variable_name)] | None = None
    """The environment variable that holds the key. If unset, no key is sent."""
    mode: Literal["alone", "rank"] = "alone"
    """Whether each completion has a request of its own, or a group is compared in one."""
    reference: Annotated[_Name, AfterValidator(_check_column_name)] | None = None
    """The column that holds a reference answer."""
    scale: Annotated[int, Field(ge=1, le=1000)] = 10
    """The highest verdict. A score is the verdict divided by this."""
    seed: int = 0
    """The seed for the order of the completions in a request that ranks."""
    request: Annotated[dict[str, Any], AfterValidator(_check_request_fields)] = {}
    """Further fields of each request. The temperature is 0 unless it is set here."""
    concurrency: Annotated[int, Field(ge=1, le=512)] = 16
    """The most requests that one trainer has open."""
    retries: Annotated[int, Field(ge=0, le=10)] = 3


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
