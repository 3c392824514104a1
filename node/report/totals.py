"""A run's headline metrics. They are read from the rollup, so a longer ledger takes no longer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..records import CommitKind
from ..run.folder import Run
from ..run.rollup import MetricSums, Rollup, Span, covering_spans, merge_sums
from ..run.state import ROLLED_BACK_TO

RECENT_STEPS = 20
HELD_UP_FACTOR = 3
_MAX_ROLLBACKS = 600


@dataclass(frozen=True)
class Totals:
    """A run's headline metrics.

    Each reward is the newest on the way to the current weights, and so is never that of a step that was
    rolled back.
    """

    patch_bytes: int
    """The size of all patches together."""
    bytes_saved: int
    """The download that patches have saved one worker, compared with fetching each later version whole."""
    base_eval_reward: float | None
    eval_reward: float | None
    reward: float | None
    """The mean training reward."""
    tokens_per_second: float | None
    """The throughput over the `usual_steps` among the last `RECENT_STEPS`."""
    evaluated_step: int | None = None
    """The step that `eval_reward` comes from."""
    eval_source_metrics: dict[str, float] = field(default_factory=dict)
    """The `sources/` metrics of that step."""
    has_episodes: bool = False
    """Whether any step had multi-turn episodes, so that the ledger counts leases rather than groups."""


def read_totals(run: Run, last_step: int | None = None) -> Totals:
    """Read a run's headline metrics, as of `last_step` or else of its newest step."""
    rollup = run.ledger.rollup
    if last_step is None:
        last_step = run.state.step
    versions = last_step + 1
    whole_run = merge_sums(map(rollup.read_span, covering_spans(0, versions)))
    patch_count, patch_bytes, _ = whole_run.get("patch_bytes", (0, 0.0, 0))
    rollbacks = recent_rollbacks(run, _MAX_ROLLBACKS)
    recent = {step: _metrics_of(rollup, step) for step in range(max(versions - RECENT_STEPS, 0), versions)}
    base = _latest_metrics(rollup, "eval_reward", 0, {})
    evaluated_step = _latest_step(rollup, "eval_reward", last_step, rollbacks)
    evaluated = {} if evaluated_step is None else _metrics_of(rollup, evaluated_step)
    trained = _latest_metrics(rollup, "reward", last_step, rollbacks)
    return Totals(
        patch_bytes=int(patch_bytes),
        bytes_saved=max(patch_count * run.manifest.model.start.size - int(patch_bytes), 0),
        base_eval_reward=base.get("eval_reward"),
        eval_reward=evaluated.get("eval_reward"),
        reward=trained.get("reward"),
        tokens_per_second=_usual_throughput(recent),
        evaluated_step=evaluated_step,
        eval_source_metrics={name: value for name, value in evaluated.items() if name.startswith("sources/")},
        has_episodes="episodes/count" in whole_run,
    )


def read_last_evaluation(run: Run) -> dict[str, int | float] | None:
    """Read the `step` and the held-out metrics of the newest evaluation on the way to the current weights."""
    rollup = run.ledger.rollup
    step = _latest_step(rollup, "eval_reward", run.state.step, recent_rollbacks(run, _MAX_ROLLBACKS))
    if step is None:
        return None
    metrics = _metrics_of(rollup, step)
    held_out = {name: value for name, value in metrics.items() if is_held_out_metric(name)}
    counts = {name: int(held_out[name]) for name in ("eval_tasks", "eval_scored") if name in held_out}
    return {"step": step, **held_out, **counts}


def is_held_out_metric(name: str) -> bool:
    """Return whether a metric is a result of an evaluation."""
    return name.startswith("eval_") or (name.startswith("sources/") and name.endswith("/eval_reward"))


def recent_rollbacks(run: Run, most: int) -> dict[int, int]:
    """Map the step of each of the last `most` rollbacks to the step that it restored."""
    return {
        commit.step: int(commit.metrics[ROLLED_BACK_TO])
        for commit in run.ledger.recent(most, CommitKind.ROLLBACK)
        if ROLLED_BACK_TO in commit.metrics
    }


def tokens_per_second(sums: MetricSums) -> float | None:
    """Divide total tokens by total seconds, so that each step is weighted by its duration."""
    if "tokens" not in sums or "seconds" not in sums:
        return None
    _, tokens, _ = sums["tokens"]
    _, seconds, _ = sums["seconds"]
    return tokens / seconds if seconds > 1e-9 else None


def longest_usual(durations: Sequence[float]) -> float:
    """Return the duration beyond which a step counts as held up, as by a wait for a worker.

    At most a tenth of the steps can be, or else one. More frequent waits are part of the run's pace.
    """
    rare = max(len(durations) // 10, 1)
    return HELD_UP_FACTOR * max(sorted(durations)[:-rare], default=math.inf)


def usual_steps(steps: Mapping[int, Mapping[str, float]]) -> list[Mapping[str, float]]:
    """Return the metrics of the steps that show the run's speed, leaving out those that were held up.

    The run's first step includes the wait for workers to join, so it counts only if it mostly worked.
    """
    timed = [
        metrics
        for step, metrics in steps.items()
        if metrics.get("seconds", 0) > 0
        and (step > 1 or metrics.get("time/waiting_for_workers", 0) < metrics["seconds"] / 2)
    ]
    longest = longest_usual([metrics["seconds"] for metrics in timed])
    return [metrics for metrics in timed if metrics["seconds"] <= longest]


def _usual_throughput(steps: Mapping[int, Mapping[str, float]]) -> float | None:
    counted = [metrics for metrics in usual_steps(steps) if "tokens" in metrics]
    if not counted:
        return None
    return sum(metrics["tokens"] for metrics in counted) / sum(metrics["seconds"] for metrics in counted)


def _latest_metrics(rollup: Rollup, name: str, step: int, rollbacks: dict[int, int]) -> dict[str, float]:
    """Return the metrics of the newest step that has `name`, among those that led to version `step`."""
    measured = _latest_step(rollup, name, step, rollbacks)
    return {} if measured is None else _metrics_of(rollup, measured)


def _metrics_of(rollup: Rollup, step: int) -> dict[str, float]:
    return {metric: value for metric, (_, value, _) in rollup.read_span(Span(step, 1)).items()}


def _latest_step(rollup: Rollup, name: str, step: int, rollbacks: dict[int, int]) -> int | None:
    """Return the newest step that has `name`, among those that led to version `step`."""
    while (measured := _last_step_with(rollup, name, step)) is not None:
        later_rollbacks = [rollback for rollback in rollbacks if measured < rollback <= step]
        if not later_rollbacks:
            return measured
        # The measured step may have been undone, so search again from where the last rollback led.
        last_rollback = max(later_rollbacks)
        step = min(rollbacks[last_rollback], last_rollback - 1)
    return None


def _last_step_with(rollup: Rollup, name: str, last: int) -> int | None:
    """Find by bisection the newest step up to `last` that has the metric `name`."""
    newest_first = reversed(list(covering_spans(0, last + 1)))
    span = next((span for span in newest_first if name in rollup.read_span(span)), None)
    if span is None:
        return None
    while span.size > 1:
        earlier, later = span.halves
        span = later if name in rollup.read_span(later) else earlier
    return span.start
