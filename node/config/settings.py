"""The run file, run.toml: its sections, and how it is read and validated.

The sections that every peer sees, such as [sampling] and [training], are defined in `node/recipe.py`. The
configuration reference is generated from the docstrings of the sections and fields, so they address users.
"""

import datetime
import json
import numbers
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError

from ...swarm.wire import MIB, Message, derive
from ..errors import NodeError
from ..recipe import (
    MAX_SOURCES,
    SINGLE_SOURCE,
    Access,
    Curriculum,
    Description,
    Drift,
    Episodes,
    Evaluation,
    Fingerprint,
    Level,
    Lora,
    Loss,
    Numerics,
    RunName,
    Sampling,
    Share,
    SourceName,
    ToleranceValue,
    Training,
    Verification,
    Weight,
)
from .errors import (
    BACKSLASH_ADVICE,
    IS_MISSING,
    Location,
    explain_toml_error,
    explain_validation_error,
    format_location,
    list_problems,
)
from .pasted import ForeignLines, PastedField, explain_pasted, find_foreign_lines, split_pasted
from .text_files import open_text

MAX_RUN_FILE_CHARS = MIB

LORA_LEARNING_RATE = 1e-4
"""The learning rate of a run that has [lora] and sets no rate of its own."""

GIVEN_PREFIX = "given "
"""The start of the name that `RunConfig` makes up for a source of tasks that was passed as an object."""

SINGLE_TURN_ONLY = "a share run's tasks have one turn, so it takes no tools, environment or agent"

AGENT_LIMITS = {"max_turns": 64, "timeout": 600.0}
"""The settings of [episodes] in a run that has an agent and leaves them unset."""
_SOURCES_WITH_AGENTS = ("openenv:", "verifiers:")

_RESERVED_TEMPLATE_KWARGS = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "strftime_now"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("sanitize_control_tokens", "padding", "truncation", "max_length"),
}


def _check_no_backslashes(name: str) -> str:
    if re.search(r"[\\\x00-\x1f]", name):  # In double quotes, the \t of data\tasks.jsonl is a tab.
        raise ValueError("write a path with /, not with backslashes")
    return name


def _check_one_line(name: str) -> str:
    if len(name.strip().splitlines()) > 1:
        raise ValueError("write it on one line, and the rest in description")
    return name


def _check_ascending(levels: tuple[int, int]) -> tuple[int, int]:
    if levels[0] > levels[1]:
        raise ValueError("give the lowest level first")
    return levels


def check_template_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs`, or raise ValueError if it has a name that `apply_chat_template` reserves."""
    for name in kwargs:
        if not isinstance(name, str) or name in _RESERVED_TEMPLATE_KWARGS or name.startswith("return_"):
            raise ValueError(f"{repr(name)[:40]} is reserved, and cannot be a template variable. Remove it")
    return kwargs


NameOrPath = Annotated[str, Field(min_length=1, max_length=900), AfterValidator(_check_no_backslashes)]
Template = Annotated[str, Field(min_length=1)]


class ModelSettings(Message):
    """The model that the run starts from."""

    name: NameOrPath
    """The Hugging Face Hub id or the local folder of a causal language model that transformers knows.
    Its weights must be in safetensors, and not quantized. TRL: `model`."""
    revision: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The branch, tag or commit of the model on the Hub. If unset, it is the main branch as it stands when
    the run is created. It cannot change after that. TRL: `model_revision`."""


class CommonTaskSettings(Message):
    """The settings that [tasks] and each [[tasks.mix]] have in common."""

    options: dict[str, Any] = {}
    """Arguments for the source: how to parse a file, the arguments of `load_dataset`, a reasoning-gym config,
    or the keyword arguments of your function or environment. Those for `held_out` and `environment` go in
    the subtables `options.held_out` and `options.environment`."""
    held_out: NameOrPath | None = None
    """A separate source for the evaluation tasks, written like `source`. If unset, they are split off from
    `source` and never trained on. TRL: `eval_dataset`; verl: `data.val_files`."""
    system: str | None = None
    """The system prompt for every task that has none of its own. If unset, none is added."""
    prompt: Template | None = None
    """The column that holds the prompt, or a template of columns such as `"{Body} {Question}"`. If unset, it
    is the first column with a usual name, such as `prompt`, `question`, `problem` or `messages`."""
    answer: Template | None = None
    """The column, or a template of columns, that reward functions receive as `answer`. If unset, it is the
    first column with a usual name, such as `answer`, `reward_model.ground_truth` or `solution`."""
    chat_template: bool = True
    """Whether prompts are rendered with the model's chat template. If false, or if the model has no
    template, they are given to it as plain text."""
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_kwargs)] = {}
    """Variables for the chat template, such as `{ enable_thinking = false }`. A row's column of the same name
    adds to them and overrides them. TRL: `chat_template_kwargs`."""
    date: datetime.date | None = None
    """The date that a chat template shows as today, such as `2026-03-04`, so that prompts stay the same from
    day to day. If unset, it is the day on which the run was created, in UTC."""
    tools: Annotated[tuple[NameOrPath, ...], Field(max_length=64)] = ()
    """Tools that the model may call over several turns: `"builtin:calculator"`, `"builtin:python"`, your own
    functions as `"FILE.py:NAME"`, or all those of an MCP server, as `"mcp:URL"` or `"mcp:COMMAND ARGS"`. They
    run on the trainers, and only the built-in ones are sandboxed. TRL: `tools`."""
    environment: NameOrPath | None = None
    """The environment in which the tasks of `source` are played, as `"FILE.py:NAME"`: a class with `reset`
    and `step`, a class whose methods are tools as in TRL, or a function that creates either. Leave it unset
    for single-turn tasks, or if `source` is itself an environment. TRL: `environment_factory`."""
    agent: NameOrPath | Annotated[tuple[str, ...], Field(min_length=1, max_length=256)] | None = None
    """An agent that plays each task by calling an OpenAI-compatible endpoint: a function, as
    `"FILE.py:NAME"`, or a command, as a list such as `["node", "agent.js"]`. It runs on the trainers, and is
    not sandboxed. It may give the reward itself."""
    difficulty: Annotated[tuple[Level, Level], AfterValidator(_check_ascending)] | None = None
    """The lowest and the highest difficulty level, such as `[1, 10]`, of a source that generates tasks on
    demand. The `[curriculum]` section decides how the run moves between them. If unset, the source has no
    levels."""


class SourceSettings(CommonTaskSettings):
    """One source of tasks in a mix, with its own values for any of the settings of [tasks]."""

    name: SourceName
    """The name of this source in metrics and in `rewards.sources`. The source keeps its curriculum state for
    as long as it keeps its name."""
    source: NameOrPath
    """Where this source's tasks come from, written like `tasks.source`."""
    weight: Weight = 1.0
    """This source's share of each step's groups, relative to the weights of the other sources. A weight of 0
    pauses training on it."""

    @property
    def has_agent(self) -> bool:
        """Whether its tasks are played through the endpoint, by `agent` or by the source's own."""
        return self.agent is not None or self.source.startswith(_SOURCES_WITH_AGENTS)

    @property
    def source_options(self) -> dict[str, Any]:
        """The options for `source` itself, without the subtables for `held_out` and `environment`."""
        subtables = ("held_out", "environment") if self.environment else ("held_out",)
        return {name: value for name, value in self.options.items() if name not in subtables}


class TaskSettings(CommonTaskSettings):
    """The tasks to train on, and how each one becomes a prompt."""

    source: NameOrPath | None = None
    """Where the tasks come from: a JSONL, JSON, CSV, TSV or Parquet file, `"hf:NAME"` for a Hugging Face data
    set, `"gym:NAME"` for reasoning-gym, `"textarena:ID"` for a TextArena game, `"openenv:URL"` for an OpenEnv
    server, `"verifiers:ID"` for a verifiers environment, `"builtin:arithmetic"`, or your own function or
    environment as `"FILE.py:NAME"`. Leave it unset only if you set `mix`. TRL: `train_dataset`; verl:
    `data.train_files`."""
    mix: Annotated[tuple[SourceSettings, ...], Field(max_length=MAX_SOURCES)] = ()
    """Several sources in place of `source`, each under its own `[[tasks.mix]]`. A source takes the settings
    that it leaves unset from `[tasks]`, except for `options`, `held_out` and `difficulty`, which can only be
    set for each source."""

    @property
    def sources_by_name(self) -> dict[str, SourceSettings]:
        """Every source by its name, with its unset settings filled in from [tasks]."""
        common = {name: getattr(self, name) for name in CommonTaskSettings.model_fields}
        if self.source is not None:
            return {SINGLE_SOURCE: SourceSettings(name=SINGLE_SOURCE, source=self.source, **common)}
        sources = {}
        for source in self.mix:
            inherited = {name: value for name, value in common.items() if name not in source.model_fields_set}
            sources[source.name] = source.model_copy(update=inherited)
        return sources


class RewardSettings(Message):
    """One reward function, whose weighted score is added to each rollout's reward."""

    use: NameOrPath
    """A function with TRL's or verl's signature, as `"FILE.py:NAME"` or `"MODULE:NAME"`, or a built-in reward
    such as `"builtin:number"`. TRL: one item of `reward_funcs`; verl: `custom_reward_function`."""
    weight: float = 1.0
    """The factor by which this function's score is multiplied in the sum of rewards. TRL: one item of
    `reward_weights`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the function, or the options of a built-in reward. If `use` names a class or a
    factory function, it is called once with these and returns the reward function."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 60.0
    """How long the function may take to score one group, in seconds. Rollouts that keep making it overrun
    are left out of the step."""
    sources: tuple[SourceName, ...] = ()
    """The names of the sources in `tasks.mix` whose tasks this function scores. If unset, it scores all
    tasks."""
    safe_for_any_text: bool = False
    """Your promise that no text can harm this function, which rules out running a completion outside a
    sandbox. A share run requires this of every function of your own, and of `builtin:judge`. It has no effect
    in a joint run, whose rewards read only verified text."""

    def applies_to(self, source: str) -> bool:
        """Return whether this reward scores the tasks of the named source."""
        return not self.sources or source in self.sources


class LossSettings(Loss):
    """The policy-gradient loss, which is a built-in one or a function of your own."""

    use: NameOrPath | None = None
    """Your own function, as `"FILE.py:NAME"`, that returns the loss of each token of a rollout. With it,
    `name` decides only how tokens are averaged, and `clip_low`, `clip_high` and `max_ratio` cannot be set.
    If unset, the run uses the built-in loss that `name` selects."""


class LoraSettings(Lora):
    """A LoRA adapter that the run trains while the model's own weights stay frozen."""

    init: NameOrPath | None = None
    """The folder or Hub id of a trained adapter to start from, which also supplies `rank`, `alpha` and
    `targets` if you leave them out. If unset, the run starts a new adapter. verl: `lora_adapter_path`."""

    @property
    def init_fingerprint(self) -> Fingerprint | None:
        """What the manifest records of `init`: a hash and its last part, since it may be a private path."""
        return Fingerprint(name=Path(self.init).name, digest=derive(self.init)) if self.init else None


class VerificationSettings(Message):
    """The precision in which workers generate, and how much rounding error their proofs may show."""

    numerics: Numerics = "exact"
    """The precision in which workers generate. With `"exact"` all compute in float32. `"fp16"` lets their
    GPUs use float16, which is faster and needs wider tolerances. `"bf16"` is for a model that overflows
    float16: it is as fast, with tolerances about eight times as wide. Trainers always verify in float32."""
    logit_error: ToleranceValue | None = None
    """The largest accepted mean difference between the logits in a completion's proof and the trainer's own.
    A completion of n tokens is allowed 1 + 3/√n times as much. If unset, it is calibrated when the run is
    created, and again when `numerics` is amended."""
    margin: ToleranceValue | None = None
    """The most, in logits, by which a sampled token may trail the token that the trainer gets from the same
    sampling seed. If unset, it is calibrated when the run is created, and again when `numerics` is
    amended."""
    pooled_error: ToleranceValue | None = None
    """The mean logit error that a worker must stay under across many groups, or be banned. It catches
    slightly wrong weights that pass `logit_error`. If unset, it is calibrated when the run is created, and
    again when `numerics` is amended."""
    pooled_loss: ToleranceValue | None = None
    """The mean amount per token, in logits, by which a worker's tokens may trail the trainer's across many
    groups before it is banned. It catches slightly biased sampling that passes `margin`. If unset, it is
    calibrated when the run is created, and again when `numerics` is amended."""
    max_drift: Drift | None = None
    """The largest factor by which trainers may widen the tolerances as training makes honest rounding errors
    grow; 1 keeps them fixed. If unset, a new run gets 16, and an existing run keeps its value, which is 1 if
    version 0.1.0 created it."""

    @property
    def has_unset_tolerances(self) -> bool:
        """Whether any of the four tolerances is left to calibration."""
        return None in self.model_dump(exclude={"max_drift"}).values()

    def with_defaults(self, fallback: Verification) -> Verification:
        """Return these settings, with the values of `fallback` for those that are None."""
        return fallback.model_copy(update=self.model_dump(exclude_none=True))


class Settings(Message):
    """A whole run file, in which only the model, the tasks and a reward are required."""

    format: Literal[1] = 1
    """The version of the run file's format."""
    mode: Literal["joint", "share"] = "joint"
    """With `"joint"`, the swarm trains one model together. With `"share"`, each peer (a learner) trains a
    model of its own and mixes in groups that the others generated. Write it above the first section."""
    name: Annotated[RunName, AfterValidator(_check_one_line)] | None = None
    """The run's name, on one line of up to 200 characters. It is public: volunteers see it before they join,
    and dashboards show it. TRL: `run_name`; verl: `trainer.experiment_name`."""
    description: Description | None = None
    """What the run trains and why, and how to reach you, in up to 4,000 characters of plain text. It is
    shown with `name`. Both can be amended, except in a share run."""
    model: ModelSettings
    """The model that the run starts from."""
    tasks: TaskSettings
    """The tasks to train on, and how each one becomes a prompt."""
    rewards: Annotated[list[RewardSettings], Field(max_length=64)] = []
    """The reward functions, each under its own `[[rewards]]`; a rollout's reward is their weighted sum. Only
    a run whose rewards come from an environment or an agent may have none. TRL: `reward_funcs`."""
    sampling: Sampling = Sampling()
    """How the rollouts of each task are generated."""
    episodes: Episodes = Episodes()
    """The limits on multi-turn tasks, which are those with tools, an environment or an agent."""
    curriculum: Curriculum = Curriculum()
    """How the run chooses among its sources of tasks, and among their difficulty levels."""
    training: Training = Training()
    """The number and size of the steps, the optimizer, and checkpoints."""
    loss: LossSettings = LossSettings()
    """The policy-gradient loss."""
    lora: LoraSettings | None = None
    """A LoRA adapter to train, which also changes the default learning rate to 1e-4. Without this section,
    all of the model's weights are trained. TRL: `peft_config`."""
    eval: Evaluation = Evaluation()
    """How many tasks are held out, and how often the model is evaluated on them."""
    verification: VerificationSettings = VerificationSettings()
    """How workers' proofs are verified. A share run has fixed tolerances, and cannot set these."""
    access: Access = Access()
    """Who may join the run."""
    share: Share | None = None
    """How a learner uses the groups that other learners generated. It needs `mode = "share"`, and a share run
    without this section gets its defaults."""

    @property
    def sets_max_tokens(self) -> bool:
        """Whether `sampling.max_tokens` has been given a value, rather than left to the run."""
        return "max_tokens" in self.sampling.model_fields_set

    def for_share_run(self) -> Self:
        """Return these settings in share mode, as a learner uses them.

        Raises NodeError for a setting that a share run cannot honour.
        """
        share = self.share or Share()
        if conflict := _find_share_conflict(self, share):
            raise NodeError(f"{conflict}.")
        for reward in self.rewards:
            if reward.use == "builtin:judge" and not reward.safe_for_any_text:
                raise NodeError(
                    "in a share run, any peer can make builtin:judge send any text to its server, at your "
                    "cost. If you accept that, say so with safe_for_any_text = true."
                )
            if not (reward.use.startswith("builtin:") or reward.safe_for_any_text):
                raise NodeError(
                    f"in a share run, any peer can make {reward.use} read any text. If it never runs a "
                    "completion outside a sandbox, say so with safe_for_any_text = true."
                )
        return self.model_copy(update={"mode": "share", "share": share})


def read_settings(path: Path) -> Settings:
    """Read and validate a run file. Raises NodeError with a line that names each mistake."""
    return parse_settings(read_tables(path), str(path))


def read_tables(path: Path) -> dict[str, Any]:
    """Parse a run file's TOML, without validating the settings in it."""
    with open_text(path) as file:
        text = file.read(MAX_RUN_FILE_CHARS + 1)
    if len(text) > MAX_RUN_FILE_CHARS:
        raise NodeError(f"{path} is over the {MAX_RUN_FILE_CHARS:,} characters that a run file may have.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        if (foreign := find_foreign_lines(text)).fields:
            raise NodeError(list_problems(str(path), _explain_foreign_lines(foreign))) from None
        raise NodeError(f"{path} is not valid TOML: {explain_toml_error(error, text)}") from None


def _explain_foreign_lines(foreign: ForeignLines) -> list[str]:
    """List the problems of a file into which TRL's fields were pasted in another syntax."""
    try:
        tables = tomllib.loads(foreign.rest)
    except (ValueError, RecursionError) as error:
        problems = [explain_toml_error(error, foreign.rest), *explain_pasted(foreign.fields, {})]
    else:
        _, problems = _validate(tables, foreign.fields)
    return [foreign.advice, *problems]


def parse_settings(tables: Mapping[str, Any], origin: str) -> Settings:
    """Validate a run file's tables, and apply the defaults that depend on other settings.

    Tables built in Python may also hold paths and tuples. Fields of TRL's `GRPOConfig` are accepted if the
    run does what they ask for. A NodeError's message starts with `origin`.
    """
    settings, problems = _validate(tables)
    if settings is None or problems:
        raise NodeError(list_problems(origin, problems))
    if problem := _find_source_problem(settings):
        raise NodeError(f"{origin}: {problem}")
    unused_limits = settings.loss.explicit_limits
    if settings.loss.use and unused_limits:
        raise NodeError(
            f"{origin}: loss.{unused_limits[0]} means nothing with loss.use. Clip in the function instead."
        )
    if settings.mode == "share":
        try:
            settings = settings.for_share_run()
        except NodeError as error:
            raise NodeError(f"{origin}: {error}") from None
    elif settings.share is not None:
        raise NodeError(f'{origin}: [share] means nothing without mode = "share", above the first section.')
    return settings


def _validate(
    tables: Mapping[str, Any], more_pasted: Sequence[PastedField] = ()
) -> tuple[Settings | None, list[str]]:
    """Return the settings and their problems. With problems, the settings are incomplete, or None."""
    try:
        own_tables, pasted = split_pasted(tables)
        plain_tables = _to_json_value(own_tables, ())
    except (ValueError, RecursionError) as error:
        return None, [f"{error}."]
    problems = []
    try:
        settings = _build_settings(plain_tables)
    except ValidationError as error:
        problems = explain_validation_error(error, Settings)
        settings = _build_without_mistakes(plain_tables, error)
    except (ValueError, RecursionError) as error:
        return None, [f"{error}."]
    ours = {} if settings is None else _values_by_name(settings)
    return settings, [*problems, *explain_pasted([*more_pasted, *pasted], ours)]


def _build_without_mistakes(plain_tables: dict[str, Any], error: ValidationError) -> Settings | None:
    """Remove what `error` is about from the tables, and build the rest, to compare pasted fields with."""
    for problem in error.errors():
        with suppress(LookupError, TypeError, ValueError):
            *section, name = problem["loc"]
            table: Any = plain_tables
            for part in section:
                table = table[part]
            del table[name]
    with suppress(ValidationError):
        return _build_settings({"tasks": {}} | plain_tables | {"model": {"name": "unknown"}})
    return None


def _values_by_name(settings: Settings) -> dict[str, Any]:
    """Return the values that a run will have, by names such as "loss.kl"."""
    sections = ("tasks", "sampling", "episodes", "training", "loss", "eval")
    values = {f"{section}.{key}": value for section in sections for key, value in getattr(settings, section)}
    values |= {f"loss.{key}": value for key, value in settings.loss.limits._asdict().items()}
    values |= {"name": settings.name, "rewards.weight": [reward.weight for reward in settings.rewards]}
    # Left unset, these two depend on the model or on the existing run.
    if not settings.sets_max_tokens:
        del values["sampling.max_tokens"]
    if "every" not in settings.eval.model_fields_set:
        del values["eval.every"]
    return values


def _build_settings(plain_tables: dict[str, Any]) -> Settings:
    """Validate tables of JSON's types, and apply the defaults that depend on other settings."""
    # Through JSON, strict validation accepts tables for sections yet refuses "8" or true for 8.
    settings = Settings.model_validate_json(json.dumps(plain_tables), strict=True, extra="forbid")
    settings = with_agent_limits(settings)
    if settings.lora and "learning_rate" not in settings.training.model_fields_set:
        training = settings.training.model_copy(update={"learning_rate": LORA_LEARNING_RATE})
        return settings.model_copy(update={"training": training})
    return settings


def with_agent_limits(settings: Settings) -> Settings:
    """Return `settings` with `AGENT_LIMITS` for the limits that it leaves unset, if a source has an agent."""
    if not any(source.has_agent for source in settings.tasks.sources_by_name.values()):
        return settings
    limits = AGENT_LIMITS | settings.episodes.model_dump(exclude_unset=True)
    return settings.model_copy(update={"episodes": Episodes(**limits)})


def _find_share_conflict(settings: Settings, share: Share) -> str | None:
    """Describe the first setting that a share run cannot honour, if there is one."""
    tasks = settings.tasks
    groups = settings.training.groups_per_step
    groups_from_others, _ = share.quota(settings.training)
    if groups_from_others >= groups:
        return (
            f"share.groups must be less than training.groups_per_step ({groups}), so that a learner "
            "generates at least one of its own"
        )
    if settings.access.private:
        return "a share run is open to all who have its invite, so remove access.private"
    if settings.verification != VerificationSettings():
        return "all learners verify alike, with fixed tolerances, so remove [verification]"
    if tasks.mix or tasks.difficulty:
        return "a share run has one source, at one level, so remove tasks.mix and tasks.difficulty"
    if tasks.tools or tasks.environment or any(source.has_agent for source in tasks.sources_by_name.values()):
        return SINGLE_TURN_ONLY
    if settings.training.refills:
        return "a learner does not resample zero-variance groups, so remove training.refills"
    if share.wait_for and not groups_from_others:
        return "a learner that takes no groups from others has nobody to wait for, so remove share.wait_for"
    return None


def _find_source_problem(settings: Settings) -> str | None:
    """Describe the first mistake in the sources of tasks, or in how the rewards cover them, if any."""
    tasks = settings.tasks
    sources = tasks.sources_by_name.values()
    if not sources:
        return f"tasks.source {IS_MISSING}"
    if tasks.mix:
        for name in ("source", "options", "held_out", "difficulty"):
            if getattr(tasks, name):
                return f"tasks.{name} means nothing beside a mix. Put it under one [[tasks.mix]]."
    names = [source.name for source in tasks.mix]
    if repeated := [name for name in names if names.count(name) > 1]:
        return f'tasks.mix has two sources named "{repeated[0]}". Rename one of them.'
    if not any(source.weight for source in sources):
        return "every source of tasks.mix has the weight 0. Give at least one a positive weight."
    for number, reward in enumerate(settings.rewards, 1):
        if unknown := [name for name in reward.sources if name not in names]:
            known = ", ".join(names) or "the run has no mix"
            return f'rewards[{number}].sources: "{unknown[0]}" is not a name in tasks.mix ({known}).'
    if not settings.rewards and not any(_may_have_environment(source) for source in sources):
        return f"rewards {IS_MISSING}"
    return None


def _may_have_environment(settings: SourceSettings) -> bool:
    """Return whether a source may give rewards of its own. If it is code, only loading it will tell."""
    may_be_code = ".py:" in settings.source or settings.source.startswith((GIVEN_PREFIX, "textarena:"))
    return bool(settings.environment) or settings.has_agent or may_be_code


def _to_json_value(value: Any, location: Location) -> Any:
    """Convert a setting to the types that JSON has. Raises ValueError, naming `location`, if it cannot."""
    match value:
        case Mapping():
            return {str(key): _to_json_value(item, (*location, str(key))) for key, item in value.items()}
        case list() | tuple():
            return [_to_json_value(item, (*location, index)) for index, item in enumerate(value)]
        case str():
            _check_no_latex_escapes(value, location)
            return value
        case bool() | None:
            return value
        case numbers.Real():
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        case os.PathLike():
            return os.fspath(value)
        case datetime.date() | datetime.time():
            return str(value)
    raise ValueError(
        f"{format_location(location)}: give text, a number, a list or a table, not {type(value).__name__}"
    )


def _check_no_latex_escapes(text: str, location: Location) -> None:
    r"""Catch `\boxed` and `\frac` in double quotes, where `\b` and `\f` silently become other characters."""
    if escape := re.search("[\b\f]", text):
        written = {"\b": r"\b", "\f": r"\f"}[escape[0]]
        raise ValueError(
            f"{format_location(location)}: its {written} was read as a control character. {BACKSLASH_ADVICE}"
        )
