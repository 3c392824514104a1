"""The messages between a trainer and the child process that runs its rewards, and helpers that both use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from ...reasoning import THINK, Reasoning
from ..environment_copy import EnvironmentCopy

COMPLETION_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "completion_stopped",
    "dialogues",
    "final_answers",
)
"""The lists, with an item for each completion, that any function may ask for besides the data's columns."""

TRAINER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
"""The other arguments that any function may ask for, as in TRL."""

MODEL_REWARDS = ("builtin:reward_model", "builtin:judge")
"""The built-ins that ask a model. They get whole episodes, and their options name files or a server."""


@dataclass(frozen=True)
class RewardInfo:
    """What the child found out about a function when it loaded it."""

    required_columns: tuple[str, ...]
    is_async: bool
    is_verl: bool
    """Whether it has the signature of verl's `compute_score`, rather than that of a TRL reward."""


class FinalAnswer(NamedTuple):
    """The part of a completion that follows its reasoning."""

    text: str | None
    """None if the reasoning never ends."""
    tokens: int | None = None
    """How many of the completion's last tokens it takes. None if there was no reasoning."""


@dataclass(frozen=True)
class RewardCall:
    """The input of one call to a reward function: completions of one task, and the run's progress."""

    prompt: Any
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    stopped: list[bool]
    answers: list[FinalAnswer]
    step: int
    steps: int
    dialogues: list[list[dict[str, str]]] | None = None
    """For episodes, each one's messages after the prompt. Its text is then its last reply."""
    messages: list[list[dict[str, Any]]] | None = None
    """For episodes with tools, those messages in TRL's format."""
    environments: list[EnvironmentCopy | None] | None = None
    """For episodes with TRL's environments, each one's final state. None for one that failed."""


class NoScore(float):
    """The NaN with which a built-in leaves one rollout out of the step, and the reason for the user."""

    reason: str

    def __new__(cls, reason: str) -> Self:
        value = super().__new__(cls, "nan")
        value.reason = reason
        return value


class Fault(Enum):
    """The way in which a call failed."""

    ERROR = auto()
    UNAVAILABLE = auto()
    """It raised an error that says that a service cannot answer now."""
    TIMEOUT = auto()
    CRASH = auto()


class Outage(Enum):
    """The reason why a failure may be no fault of the completions, so that a later try may score them."""

    SERVICE_DOWN = auto()
    """The function uses a service, and now fails on a group that it has scored before."""
    STOPPED_WORKING = auto()
    """It now fails on a group that it has scored before, with no sign of a service."""
    NEVER_REACHED = auto()
    """It uses a service, and has not scored anything since the start."""
    FLAKY = auto()
    """It scores other groups, but its service says "try later" or fails at random."""


@dataclass(frozen=True)
class Outcome:
    """The result of one `RewardCall`."""

    values: list[float | None]
    """Each completion's score. None if the function skipped it, and NaN if the function failed on it."""
    failure: str = ""
    """What went wrong, for the user. Empty if nothing did."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    fault: Fault | None = None
    outage: Outage | None = None
    seconds: float = 0.0
    uses_network: bool = False
    """Whether the child process has opened a connection since it started."""
    no_score_reason: str = ""
    """Why a call that did not fail gave NaN to a completion, if the function says."""


def failed_outcome(call: RewardCall, failure: str, fault: Fault = Fault.ERROR) -> Outcome:
    """Return the outcome of a call that failed for all of its completions."""
    return Outcome([float("nan")] * len(call.texts), escape_unprintable(failure), fault=fault)


def escape_unprintable(message: str) -> str:
    """Escape the control characters of a message for the terminal, since it may quote an untrusted text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)


def with_final_answer(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Take the reasoning off a row's `answer`, which may be a reasoning model's whole reply."""
    answer = columns.get("answer")
    if not isinstance(answer, str) or THINK.close not in answer:
        return columns
    return {**columns, "answer": Reasoning().split(answer).answer or answer}


def ground_truth(columns: Any) -> Any:
    """Return a row's answer: `reward_model.ground_truth` as in verl's datasets, or else `answer`."""
    reward_model = columns.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    return columns.get("answer") if truth is None else truth
