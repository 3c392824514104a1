"""The result of `rollswarm check`: a few groups from the base model, as the trainer would see them."""

from dataclasses import dataclass
from statistics import median_low
from typing import Any

from ..run.resources import format_size
from .format import align_columns, printable

_PROMPT_WIDTH = 400
_COMPLETION_WIDTH = 100


@dataclass(frozen=True)
class CheckedCompletion:
    """One sampled completion, with its rewards."""

    text: str
    tokens: int
    stopped: bool
    reward: float | None
    scores: dict[str, float | None]
    """Each reward function's unweighted score."""
    extras: dict[str, Any]
    """What the reward functions passed to `log_extra`."""
    dialogue: list[dict[str, str]] | None = None
    """An episode's messages after the prompt. `text` is its last reply."""


@dataclass(frozen=True)
class CheckedGroup:
    """One task, with the completions that were sampled for it."""

    origin: str
    """Where the task comes from in its source."""
    prompt: str
    """The prompt as the model reads it, with the chat template applied."""
    answer: str | None
    completions: list[CheckedCompletion]


@dataclass(frozen=True)
class CheckResult:
    """What a dry run found. `str()` gives the report that the command prints."""

    model: str
    model_bytes: int
    tasks: int | None
    """The number of training tasks, or None for an endless source."""
    held_out: int
    groups: list[CheckedGroup]
    reward: float | None
    flat_share: float
    """The fraction of groups that have zero variance."""
    truncated_share: float
    reply_tokens: list[int]
    """The length of each completion, or of each reply of an episode, in ascending order."""
    max_tokens: int
    """The `sampling.max_tokens` that a new run gets from this run file."""
    suggested_max_tokens: int | None
    """A limit that suits these lengths better, if there is one."""
    episodes: dict[str, float]
    """The `episodes/` metrics of metrics.jsonl, without the prefix. Empty if there were no episodes."""
    worker_memory_least: int
    worker_memory_most: int
    worker_disk: int
    disclosure: str
    """A statement of what workers will see of the run, and what stays with the trainers."""
    warnings: list[str]
    notes: list[str]
    """Advice that would make the run faster, where nothing is wrong."""
    problems: list[str]
    """Failures that would also happen in the real run."""

    def __str__(self) -> str:
        lines: list[str] = []
        for group in self.groups:
            lines += [*_group_lines(group), ""]
        lines += [*align_columns(self._summary_rows()), "", self.disclosure]
        lines += [f"Warning: {printable(warning)}" for warning in self.warnings]
        lines += [f"Note: {printable(note)}" for note in self.notes]
        lines += [f"Problem: {printable(problem)}" for problem in self.problems]
        if not self.problems:
            lines.append("The run can start.")
        return "\n".join(lines)

    def _summary_rows(self) -> list[list[str]]:
        tasks = "an endless stream" if self.tasks is None else f"{self.tasks:,}"
        rows = [
            ["model", f"{self.model}, {format_size(self.model_bytes)}"],
            ["tasks", f"{tasks} to train on, {self.held_out:,} held out"],
            ["mean reward", "none" if self.reward is None else f"{self.reward:.2f}"],
            ["zero-variance", f"{self.flat_share:.0%} of groups (equal rewards, so nothing to learn from)"],
            ["lengths", _length_summary(self.reply_tokens, self.max_tokens)],
            ["truncated", f"{self.truncated_share:.0%} of completions"],
        ]
        if self.episodes:
            rows.append(["episodes", _episode_summary(self.episodes)])
        memory = f"{format_size(self.worker_memory_least)} to {format_size(self.worker_memory_most)}"
        rows.append(
            ["a worker needs", f"{memory} of memory, and up to {format_size(self.worker_disk)} of disk"]
        )
        return rows


def _length_summary(tokens: list[int], max_tokens: int) -> str:
    return (
        f"{tokens[0]:,} to {tokens[-1]:,} tokens, median {median_low(tokens):,} "
        f"(sampling.max_tokens is {max_tokens:,})"
    )


def _episode_summary(metrics: dict[str, float]) -> str:
    summary = f"{metrics['turns']:.1f} turns on average"
    if metrics["tool_calls"]:
        summary += f"; {metrics['tool_calls']:.0f} tool calls, of which {metrics['tool_failures']:.0f} failed"
    return summary


def _group_lines(group: CheckedGroup) -> list[str]:
    reward_names = list(group.completions[0].scores)
    rows = [["reward", *reward_names, "tokens", "completion"]]
    for completion in group.completions:
        rows += _completion_rows(completion, reward_names)
    lines = [f"prompt: {_shorten(group.prompt, _PROMPT_WIDTH)}"]
    if group.answer is not None:
        lines.append(f"answer: {_shorten(group.answer, _COMPLETION_WIDTH)}")
    lines += align_columns(rows)
    return [printable(group.origin), *(f"  {line}" for line in lines)]


def _completion_rows(completion: CheckedCompletion, reward_names: list[str]) -> list[list[str]]:
    """Build a table row with the scores and the first reply, and one more for each later message."""
    first, *later = completion.dialogue or [{"content": completion.text}]
    scores = [completion.reward, *(completion.scores[name] for name in reward_names)]
    cells = ["none" if score is None else f"{score:.3g}" for score in scores]
    cells.append(str(completion.tokens) if completion.stopped else f"{completion.tokens} (truncated)")
    rows = [[*cells, _shorten(first["content"], _COMPLETION_WIDTH)]]
    blanks = [""] * len(cells)
    for message in later:
        prefix = "" if message["role"] == "assistant" else "→ "
        rows.append([*blanks, prefix + _shorten(message["content"], _COMPLETION_WIDTH)])
    return rows


def _shorten(text: str, width: int) -> str:
    """Cut out the middle of a long text. The end is kept, since that is where an answer usually is."""
    return printable(text if len(text) <= width else f"{text[: width // 2]} … {text[-width // 2 :]}")
