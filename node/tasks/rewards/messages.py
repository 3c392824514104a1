"""What passes between a trainer and its rewards' process."""

from dataclasses import dataclass, field
from typing import Any

GIVEN = ("prompts", "completions", "completion_ids", "completion_stopped", "dialogues")
"""What every function may ask for, an item for each completion, besides the columns of the data."""

SERVICES = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Loaded:
    needs: tuple[str, ...]
    """The columns that it cannot do without."""
    is_async: bool
    is_verl: bool


@dataclass(frozen=True)
class Call:
    """Completions of one task, and where the run is."""

    prompt: Any
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    stopped: list[bool]
    step: int
    steps: int
    dialogues: list[list[dict[str, str]]] | None = None
    """Of episodes: each one's messages after the prompt. The text is then its last reply."""


@dataclass(frozen=True)
class Outcome:
    values: list[float | None]
    """NaN for a completion that the function failed on."""
    failure: str = ""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)


def failed(call: Call, failure: str) -> Outcome:
    return Outcome([float("nan")] * len(call.texts), escaped(failure))


def escaped(failure: str) -> str:
    """The words may quote a stranger's completion, and are bound for a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in failure)


def ground_truth(columns: Any) -> Any:
    """Where verl keeps the answer, or else where we do."""
    model = columns.get("reward_model")
    truth = model.get("ground_truth") if isinstance(model, dict) else None
    return columns.get("answer") if truth is None else truth
