"""Explaining the mistakes in a run's settings, each in one line that names its cause and its remedy.

This includes the settings that people bring from peft and verl. Those of TRL are in `trl_fields`.
"""

import difflib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ..errors import LIST_ITEM
from ..recipe import MAX_SOURCES
from .trl_fields import COUNTERPARTS, FIELDS, explain_field

Location = Sequence[str | int]
"""The path to a setting, as pydantic gives it: `("rewards", 0, "use")`."""

BACKSLASH_ADVICE = "Write paths with /, and other text that has a backslash in 'single quotes'"

IS_MISSING = "is missing. A run needs [model] name, [tasks] source and [[rewards]] use."

_AGENT_FORMS = (
    'give a function, as "FILE.py:NAME", or a command, as a list of 1 to 256 words in quotes, such as '
    '["node", "agent.js"].'
)

_MAX_LINE_CHARS = 200
_MAX_NAME_CHARS = 100
_MAX_VALUE_CHARS = 60
_MAX_LISTED_PROBLEMS = 250

RENAMED = COUNTERPARTS | {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "dataset_name": "tasks.source",
    "train_dataset": "tasks.source",
    "eval_dataset": "tasks.held_out",
    "reward_funcs": "rewards.use",
    "max_new_tokens": "sampling.max_tokens",
    "max_response_length": "sampling.max_tokens",
    "stop_strings": "sampling.stop",
    "total_training_steps": "training.steps",
    "train_batch_size": "training.groups_per_step",
    "lr": "training.learning_rate",
    "lr_warmup_steps": "training.warmup_steps",
    "kl_loss_coef": "loss.kl",
    "clip_ratio_low": "loss.clip_low",
    "clip_ratio_high": "loss.clip_high",
    "entropy_coeff": "loss.entropy",
    "lora_adapter_path": "lora.init",
    "r": "lora.rank",
    "lora_r": "lora.rank",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "lora_target_modules": "lora.targets",
}
"""Our name for each setting of TRL, peft or verl that we have too."""

WITHOUT_COUNTERPART = (
    *("vllm_*", "*transformers_*", "fsdp_*", "ddp_*", "dataloader_*", "log_*", "logging_*"),
    *("hub_*", "save_*", "*_kwargs", "*_strategy"),
)
"""Shell patterns for the fields of other releases of TRL.

They get no "Did you mean", since some are close to names of ours that mean something else.
"""

_SYNTAX_REMEDIES = {
    r"^```": "Remove the code fence's lines",
    r"(=|^)[\s\[]*[\u2018-\u201f]|[\u2018-\u201f][\s\],]*$": "Replace the curly quotes with straight ones",
    r"\\": BACKSLASH_ADVICE,
    r"[\u00a0\u2000-\u200b\u202f\u3000\ufeff]": "It has a no-break or invisible space; type the line again",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"=\s*(None|null)\b": "Leave the line out for the default",
    r"=\s*[-+\u2212]?[.,]?\d": "Write a number as 1000, 0.5 or 1e-5, with nothing after it",
    r"=\s*(?!true|false)[A-Za-z./~]": "Put text in quotes",
    r"^\s*[\w.-]+\s*:": "Write NAME = VALUE, under a [section]",
}
"""The remedy for a line of invalid TOML, by a pattern that the line matches. The first match counts."""


def explain_toml_error(error: Exception, text: str) -> str:
    """Return tomllib's error, with the line of `text` that it is about and the likeliest remedy."""
    # tomllib reports the position and the kind of an error only in its message.
    position = re.search(r"at line (\d+)|at end of document", str(error))
    is_duplicate = str(error).startswith("Cannot")  # "Cannot declare ... twice", "Cannot overwrite a value"
    if position is None:
        return f"{error}."
    line = text.split("\n")[int(position[1]) - 1] if position[1] else text.rstrip().rpartition("\n")[2]
    line = line.strip(" \t")[:_MAX_LINE_CHARS]
    printable = "".join(character if character.isprintable() else " " for character in line)
    message = f"{error}: `{printable}`."
    if is_duplicate:
        return f"{message} Give each section and setting once; only [[rewards]] and [[tasks.mix]] repeat."
    for pattern, remedy in _SYNTAX_REMEDIES.items():
        if re.search(pattern, line):
            return f"{message} {remedy}."
    return message


def list_problems(origin: str, problems: Sequence[str]) -> str:
    """Join the problems of the settings from `origin` into one message, with a line for each."""
    if len(problems) == 1:
        return f"{origin}: {problems[0]}"
    heading = f"{origin} has {len(problems):,} problems. For TRL's and verl's names, see docs/migrating.md."
    return LIST_ITEM.join([heading, *problems[:_MAX_LISTED_PROBLEMS]])


def explain_validation_error(error: ValidationError, schema: type[BaseModel]) -> list[str]:
    """Explain each unknown name and each wrong value of a name that TRL has too, or else the first problem.

    The other problems may follow from these, as a misspelt name also leaves a setting missing.
    """
    problems = error.errors()
    telling = [
        problem
        for problem in problems
        if problem["type"] == "extra_forbidden" or FIELDS.intersection(problem["loc"][-1:])
    ]
    return [_explain_problem(problem, schema) for problem in telling[:_MAX_LISTED_PROBLEMS] or problems[:1]]


def _explain_problem(problem: Any, schema: type[BaseModel]) -> str:
    kind = problem["type"]
    location = problem["loc"]
    is_agent = location[:1] == ("tasks",) and location[-2:-1] == ("agent",)
    if is_agent:
        location = location[:-1]  # It may be text or a list, and pydantic adds which of them it tried.
    name = format_location(location)
    if is_agent and not isinstance(problem["input"], str):
        return f"{name}: {_AGENT_FORMS}"
    is_difficulty = location[:1] == ("tasks",) and "difficulty" in location
    if is_difficulty and kind in ("missing", "tuple_type", "too_long"):
        return f"{name.removesuffix('[2]')}: give the lowest level and the highest, as [1, 10]."
    if kind == "missing" and location[:2] == ("tasks", "mix"):
        return f"{name} is missing. Each source of a mix needs a name and a source."
    if kind == "missing":
        return f"{name} {IS_MISSING}"
    if kind == "extra_forbidden":
        return f"{name} {_explain_unknown_setting(location, schema)}"
    if location == ("rewards",):
        return "rewards: write 1 to 64 of them, each under [[rewards]], with double brackets."
    if location == ("tasks", "mix"):
        return (
            f"tasks.mix: write up to {MAX_SOURCES} sources, each under [[tasks.mix]], with double brackets."
        )
    cause = problem["msg"].removeprefix("Value error, ").replace("an object", "a [section]")
    value = problem["input"]
    found = "" if isinstance(value, dict) else f" (found: {repr(value)[:_MAX_VALUE_CHARS]})"
    message = f"{name or 'the file'}: {cause[0].lower()}{cause[1:]}{found}."
    remedy = _suggest_remedy(problem)
    return f"{message} {remedy}" if remedy else message


def format_location(location: Location) -> str:
    """Format the path to a setting for a message, counting from 1: `rewards[1].use`."""
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    name = "".join(parts)[1:_MAX_NAME_CHARS]  # Without the first dot.
    return repr(name)[1:-1]  # Escapes any control characters, which would break the line.


def _suggest_remedy(problem: Any) -> str | None:
    """Suggest a fix for a value of the wrong type or form, if it looks like a common mistake."""
    kind = problem["type"]
    value = problem["input"]
    if kind == "string_type" and isinstance(value, int | float):
        return "Put it in quotes."
    if not isinstance(value, str):
        return None
    if value == "all-linear" and problem["loc"][:2] == ("lora", "targets"):  # peft's word for our default.
        return "Leave it out to adapt every linear layer."
    if kind == "string_pattern_mismatch" and problem["loc"][-1] == "name":
        return "Use up to 32 letters, digits, hyphens and underscores."
    if kind == "literal_error":
        closest = _find_closest(value, re.findall(r"'(\w+)'", problem["ctx"]["expected"]))
        return f"Did you mean '{closest}'?" if closest else None
    if kind == "tuple_type":
        return "Put it in square brackets, as a list."
    is_number_or_bool = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", value.strip().lower())
    if is_number_or_bool and kind in ("int_type", "float_type", "bool_type"):
        return "Write it without quotes."
    return None


def _explain_unknown_setting(location: Location, schema: type[BaseModel]) -> str:
    """Say what an unknown setting was probably meant to be, in words that follow its name."""
    key = re.sub(r"[\s-]+", "_", str(location[-1]).strip().lower())
    sections = {name: _list_settings(field.annotation) for name, field in schema.model_fields.items()}
    siblings = list(_model_at(location[:-1], schema).model_fields)
    if key in siblings:
        return f"is not a setting. Did you mean {key}? Names are in lower case, with underscores."
    if key in FIELDS:
        return explain_field(key, {})
    if key == "lora_dropout":
        return "is not a setting: dropout is always off, so that a step can be replayed."
    if key in RENAMED:
        return f"is called {RENAMED[key]} here."
    if key in sections:
        return f"is a section of its own: [{key}]." if sections[key] else "belongs above the first section."
    if sections_with_key := [name for name, settings in sections.items() if key in settings]:
        headings = (f"[[{name}]]" if name == "rewards" else f"[{name}]" for name in sections_with_key)
        return f"belongs under {' or '.join(headings)}."
    if any(fnmatchcase(key, pattern) for pattern in WITHOUT_COUNTERPART):
        return "is a TRL setting with no counterpart here. Remove it; docs/migrating.md says why."
    # Reversed, so that a name which several sections have is suggested under the first of them.
    full_names = {setting: f"{name}.{setting}" for name in reversed(sections) for setting in sections[name]}
    suggestions = RENAMED | full_names | {setting: setting for setting in siblings}
    closest = _find_closest(key, suggestions, cutoff=0.8) or _find_closest(key, siblings)
    if closest:
        return f"is not a setting. Did you mean {suggestions[closest]}?"
    return f"is not a setting. The settings here are: {', '.join(siblings)}."


def _find_closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word[:_MAX_NAME_CHARS].lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _model_at(location: Location, schema: type[BaseModel]) -> type[BaseModel]:
    """Return the model of the section at `location`."""
    for part in location:
        if isinstance(part, str):
            schema = _section_model(schema.model_fields[part].annotation) or schema
    return schema


def _list_settings(annotation: Any) -> list[str]:
    """List the settings of the section that has this type. A top-level setting such as `mode` has none."""
    model = _section_model(annotation)
    return list(model.model_fields) if model else []


def _section_model(annotation: Any) -> type[BaseModel] | None:
    """Return the model in the type of a section, an optional section or a list of sections."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None
