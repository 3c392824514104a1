"""Finding the reward function that a setting names, and what each built-in needs in options and columns."""

import difflib
import importlib.util
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....swarm.wire import derive
from ...config.import_ref import ImportRef
from ...config.settings import RewardSettings
from ...config.user_code import CodeLoader, stable_repr
from ...errors import NodeError
from ...extras import how_to_install
from ...reasoning import mentions_reasoning_tag
from ..code_ref import CodeRef, pickle_function
from .answer_checks import NO_ANSWER, check_exact_answer, check_math_answer, check_number_answer
from .model_files import ModelFiles
from .options import (
    ExactOptions,
    JudgeOptions,
    LengthOptions,
    Options,
    RegexOptions,
    RewardModelOptions,
    SandboxOptions,
    SchemaOptions,
    validate_options,
)
from .protocol import ground_truth

RowCheck = Callable[[Mapping[str, Any]], str]
"""Returns what is wrong with a task's columns, written to follow the reward's name, or "" if nothing is."""

_TIMEOUT_PER_CPU_SECOND = 4
"""The sandbox allows three times its CPU seconds by the clock, and must answer before the call times out."""
_JUDGE_CALL_TIMEOUT = 86_400.0
"""The judge applies `timeout` to each request, so that a group's wait for its turn does not count."""


@dataclass(frozen=True)
class Reward:
    """A reward function that has been found but not loaded, with its settings."""

    code_ref: CodeRef
    weight: float
    timeout: float
    """Seconds for one call, which scores a group."""
    digest: bytes
    """A hash of its code, weight, options and sources, on which all trainers must agree."""
    timeout_per_completion: float = 0.0
    """Extra seconds, where each completion has a limit of its own and must not use up the others' time."""
    check_row: RowCheck | None = None

    @property
    def use(self) -> str:
        """Its name as the config gives it."""
        return self.code_ref.use


def _check_schema_column(columns: Mapping[str, Any]) -> str:
    schema = columns.get("schema")
    is_present = isinstance(schema, dict) or (isinstance(schema, str) and "{" in schema)
    return "" if is_present else 'needs a JSON schema: its option "schema", or a column of that name'


def _check_test_columns(columns: Mapping[str, Any]) -> str:
    if test_list := columns.get("test_list"):
        is_code = isinstance(test_list, list | tuple) or (isinstance(test_list, str) and test_list[0] != "[")
        return "" if is_code else f'needs a list of assertions in "test_list", not {repr(test_list)[:60]}'
    test = columns.get("test")
    if not isinstance(test, str) or not test:
        return 'needs tests: the columns "test" and "entry_point" as in HumanEval, or "test_list" as in MBPP'
    if not columns.get("entry_point") and "def check(" in test and test.count("check(") == 1:
        return 'needs "entry_point", the name of the function to pass to check()'
    return ""


def _check_gym_columns(columns: Mapping[str, Any]) -> str:
    gym = columns.get("gym")
    is_present = isinstance(gym, dict) and "name" in gym and "metadata" in columns
    return "" if is_present else 'scores the tasks of a source such as "gym:chain_sum", and this is not one'


def _check_reference_column(name: str, columns: Mapping[str, Any]) -> str:
    return "" if columns.get(name) not in (None, "") else f'needs a reference answer in the column "{name}"'


def check_ground_truth(columns: Mapping[str, Any]) -> str:
    """Report a row that has no `ground_truth` for a verl function."""
    reward_model = columns.get("reward_model")
    # An object without a ground truth is how verl marks a task whose function needs none.
    if isinstance(reward_model, dict) or ground_truth(columns) is not None:
        return ""
    if reward_model is not None:
        return (
            f'needs an object in "reward_model", not {repr(reward_model)[:60]}. A spreadsheet turns objects '
            "into text: save the tasks as Parquet or JSONL"
        )
    return f"has no reward_model.ground_truth to read, so it {NO_ANSWER}"


@dataclass(frozen=True)
class _Builtin:
    """A built-in reward: where its code is, and what it needs."""

    code: str
    options: type[Options]
    check_row: RowCheck | None = None
    required_module: str = ""
    """A module that it imports, which comes with the extra that has the reward's name."""


_BUILTINS = {
    "number": _Builtin(".builtin:number", Options, check_number_answer),
    "exact": _Builtin(".builtin:exact", ExactOptions, check_exact_answer),
    "regex": _Builtin(".builtin:regex", RegexOptions),
    "json_schema": _Builtin(".builtin:json_schema", SchemaOptions, _check_schema_column),
    "length": _Builtin(".builtin:length", LengthOptions),
    "math": _Builtin(".sandboxed:Math", SandboxOptions, check_math_answer, "math_verify"),
    "unit_tests": _Builtin(".sandboxed:UnitTests", SandboxOptions, _check_test_columns),
    "gym": _Builtin(".sandboxed:Gym", SandboxOptions, _check_gym_columns, "reasoning_gym"),
    "reward_model": _Builtin(".reward_model:RewardModel", RewardModelOptions),
    "judge": _Builtin(".judge:Judge", JudgeOptions),
}


def find_reward(settings: RewardSettings, loader: CodeLoader) -> Reward:
    """Find the function that a reward's settings name, without running any of the owner's code."""
    use = settings.use
    if use in loader.given:
        code = pickle_function(use, loader.given[use])
        digest = _digest(settings, use, loader.hashed_text(use))
    elif ":" in use and not use.startswith("builtin:"):
        code = loader.find(use)
        digest = _digest(settings, code.name if code.file else use, code.hashed_text)
    else:
        return _find_builtin(settings, loader)
    return Reward(CodeRef(use, code, settings.options), settings.weight, settings.timeout, digest)


def _find_builtin(settings: RewardSettings, loader: CodeLoader) -> Reward:
    use = settings.use
    name = use.removeprefix("builtin:")
    if name == use or name not in _BUILTINS:
        choices = ", ".join(f"builtin:{choice}" for choice in _BUILTINS)
        similar = difflib.get_close_matches(name.lower(), _BUILTINS, n=1)
        hint = f" Did you mean builtin:{similar[0]}?" if similar else ""
        raise NodeError(
            f'rewards: "{use}" is neither a function, as "rewards.py:correct", nor one of: {choices}.{hint}'
        )
    builtin = _BUILTINS[name]
    if builtin.required_module and importlib.util.find_spec(builtin.required_module) is None:
        raise NodeError(f"{use} needs an extra that is not installed. {how_to_install(name)}")
    options = validate_options(use, builtin.options, settings.options)
    if mentions_reasoning_tag(options.get("pattern", "")):
        options.setdefault("reasoning", True)
    files_digest = ""  # Otherwise a built-in is identified by its name alone.
    timeout = settings.timeout
    check_row = None if "schema" in options else builtin.check_row
    if name == "judge":
        options["timeout"] = timeout
        timeout = _JUDGE_CALL_TIMEOUT
        if "reference" in options:
            check_row = partial(_check_reference_column, options["reference"])
    elif name == "reward_model":
        files = ModelFiles.find(options.pop("model"), options.pop("revision", None), loader.folder)
        options["files"] = files
        files_digest = files.digest.hex()
    module, _, function = builtin.code.partition(":")
    code = ImportRef(importlib.util.resolve_name(module, __package__), function, loader.folder.absolute())
    return Reward(
        CodeRef(use, code, options),
        settings.weight,
        timeout,
        _digest(settings, name, files_digest, builtin.options.unhashed),
        timeout_per_completion=_TIMEOUT_PER_CPU_SECOND * options.get("seconds", 0),
        check_row=check_row,
    )


def _digest(settings: RewardSettings, name: str, code_text: str, unhashed: Collection[str] = ()) -> bytes:
    hashed = sorted((option, value) for option, value in settings.options.items() if option not in unhashed)
    options = [stable_repr(hashed)] if hashed else []
    return derive(name, code_text, repr(settings.weight), *options, *sorted(settings.sources))
