"""Formatting steps, durations and tables as plain text, for a terminal or a notebook."""

from collections.abc import Mapping

from ..errors import LIST_ITEM
from ..records import FAILED_ENDINGS
from ..run.resources import format_size
from .sources import SourceStatus
from .status import Status, Step, StepTiming


def printable(text: str) -> str:
    """Escape what a terminal would act on instead of showing: control codes, line breaks, direction marks."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_error(message: str) -> str:
    """Escape an error's message as `printable` does, but keep the lines of a list of problems."""
    return LIST_ITEM.join(map(printable, message.split(LIST_ITEM)))


def format_duration(seconds: float) -> str:
    """Format a duration, as in "2 min 5 s"."""
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes} min {remainder} s" if minutes else f"{remainder} s"


def format_seconds(seconds: float) -> str:
    """Format a duration, with fractions of a second if it is under a minute, as in "0.25 s"."""
    if seconds >= 60:
        return format_duration(seconds)
    return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"


def align_columns(rows: list[list[str]]) -> list[str]:
    """Format rows as lines of text with their columns aligned."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def describe_episodes(metrics: Mapping[str, float]) -> list[str]:
    """Describe a step's episodes in a few phrases, or in none if it had no episodes."""
    if "episodes/turns" not in metrics:
        return []
    calls = metrics.get("episodes/tool_calls", 0)
    failures = metrics.get("episodes/tool_failures", 0)
    parts = [f"{metrics['episodes/turns']:.1f} turns"]
    if calls:
        parts.append(f"{failures} of {calls} tool calls failed" if failures else f"{calls} tool call(s)")
    for ending, culprit in FAILED_ENDINGS.items():
        if count := metrics.get(f"episodes/{ending}", 0):
            parts.append(f"{count} {culprit}(s) failed")
    return parts


def describe_source(source: SourceStatus) -> str:
    """Describe a task source's share and difficulty, as in "sums 67% to level 3 of 4"."""
    level = f" to level {source.top} of {source.levels[1]}" if source.levels else ""
    return f"{source.name} {source.share:.0%}{level}"


def describe_step(step: Step, status: Status | None) -> tuple[str, str]:
    """Describe a step for the screen. Returns a title, such as "step  3/14", and a line of metrics."""
    last = str(status.steps) if status else "?"
    title = f"step {step.step:>{len(last)}}/{last}"
    return title, "  ".join([*_describe_training(step), *_describe_evaluation(step.metrics)])


def describe_news(step: Step, status: Status | None) -> tuple[str, str] | None:
    """Do as `describe_step`, without what the screen has shown of a delayed step. None if that is all."""
    title, line = describe_step(step, status)
    if step.timing is StepTiming.DELAYED:
        line = "  ".join(_describe_evaluation(step.metrics))
        return (title, line) if line else None
    return title, line


def _describe_training(step: Step) -> list[str]:
    metrics = step.metrics
    parts = ["base model"] if step.step == 0 else []
    if "reward" in metrics:
        parts.append(f"reward {metrics['reward']:.2f}")
    if "kl" in metrics:
        parts.append(f"KL {metrics['kl']:.2g}")
    if step.rolled_back_to is not None:
        parts.append(f"the owner rolled back to the weights of step {step.rolled_back_to}")
        parts.append(f"patch {format_size(step.patch_bytes)}")
    elif step.is_flat:
        parts.append("all groups zero-variance (equal rewards): nothing was learned")
    elif step.step:
        parts.append(f"zero-variance {metrics.get('flat_share', 0):4.0%}")
        # The share includes episodes that ran out of turns, though none of their replies was truncated.
        cut = "cut short" if "episodes/count" in metrics else "truncated"
        parts.append(f"{cut} {metrics.get('truncated_share', 0):4.0%}")
        parts.append(f"patch {format_size(step.patch_bytes):>7}")
    parts += describe_episodes(metrics)
    if "shared_groups" in metrics:
        parts.append(f"{metrics['shared_groups']} shared")
    if metrics.get("refills"):
        parts.append(f"{metrics['refills']} resampled")
    if metrics.get("invalid_rewards"):
        parts.append(f"{metrics['invalid_rewards']} unscored")
    if metrics.get("groups_left_out"):
        parts.append(f"{metrics['groups_left_out']} group(s) left out: a gradient was not finite")
    if len(step.trainers) > 1:
        parts.append(f"{len(step.trainers)} trainers")
    if "seconds" in metrics:
        parts.append(format_duration(metrics["seconds"]))
    return parts


def _describe_evaluation(metrics: Mapping[str, float]) -> list[str]:
    parts = []
    if "eval_reward" in metrics:
        parts.append(f"held out {metrics['eval_reward']:.2f}")
    if metrics.get("eval_scored", 0) < metrics.get("eval_tasks", 0):
        parts.append(f"({metrics.get('eval_scored', 0)} of {metrics['eval_tasks']} held-out tasks scored)")
    return parts


def format_progress(step: int, steps: int) -> str:
    """Format a step, as in "5 of 6". One that a rollback has added after the last stands alone."""
    return f"{step:,} of {steps:,}" if step <= steps else f"{step:,}"
