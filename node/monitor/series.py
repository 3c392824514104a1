"""The series panel: each metric over the whole run, averaged down to a chart's width.

The values come from the ledger's rollup, which holds sums over aligned spans of steps, so a longer ledger
takes no longer to read.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby, pairwise
from math import inf

from ..report.totals import recent_rollbacks, tokens_per_second
from ..run.folder import Run
from ..run.rollup import MetricSums, Rollup, Span, covering_spans, merge_sums
from ..run.state import ROLLED_BACK_TO
from .schema import Line, Series

_MAX_SPLITS = 4096
"""The most spans that are halved to find the exact steps of rare metrics."""
_MAX_ROLLBACKS = 600
"""How many of the newest rollbacks are followed, as for the run's totals."""

_SpanSums = dict[Span, MetricSums]
"""The sums of consecutive spans, in order."""
_SpansFor = Callable[[str], list[MetricSums]]
"""A function from a metric's name to the sums that make its line's points."""


def build_series(run: Run, points: int = 600) -> Series:
    """Build the series panel, with at most `points` points in each line, and two more for each rollback.

    A metric with no more values than that, such as the held-out reward, is not averaged. No point averages
    steps from both sides of a rollback, or steps that were undone with steps that were not.
    """
    rollup = run.ledger.rollup
    length = run.state.step + 1
    points = max(points, 1)
    stride = 1 << (max(length - 1, 0) // points).bit_length()  # The least power of two that needs no more.
    rollbacks = recent_rollbacks(run, _MAX_ROLLBACKS)
    kept = _kept_steps(rollbacks, length)
    undone = [range(earlier.stop, later.start) for earlier, later in pairwise(kept)]
    cuts = sorted({*rollbacks, *(steps.start for steps in undone)})

    def crosses_a_cut(span: Span, _: MetricSums) -> bool:
        return bisect_right(cuts, span.start) != bisect_right(cuts, span.start + span.size - 1)

    spans = _halve_spans(rollup, _read_spans(rollup, length, stride), crosses_a_cut)
    by_point = groupby(spans, key=lambda span: (span.start // stride, bisect_right(cuts, span.start)))
    coarse = [merge_sums(spans[span] for span in parts) for _, parts in by_point]

    whole_run = merge_sums(rollup.read_span(span) for span in covering_spans(0, length))
    whole_run.pop(ROLLED_BACK_TO, None)
    rare = {name for name, (count, _, _) in whole_run.items() if count <= points}

    def repeats_a_rare_metric(_: Span, sums: MetricSums) -> bool:
        return any(sums[name][0] > 1 for name in rare.intersection(sums))

    fine = list(_halve_spans(rollup, spans, repeats_a_rare_metric, _MAX_SPLITS).values())
    kept_spans = {span: sums for span, sums in spans.items() if any(span.start in steps for steps in kept)}
    newest = _newest_steps(rollup, kept_spans, whole_run)
    return Series(
        stride=stride,
        lines=_build_lines(whole_run, lambda name: fine if name in rare else coarse, lambda _: coarse),
        latest=_latest_values(whole_run, newest),
        rollbacks=rollbacks,
        undone=[(steps[0], steps[-1]) for steps in undone],
    )


def _kept_steps(rollbacks: dict[int, int], length: int) -> list[range]:
    """Return the ranges of steps that led to the current weights, in order.

    A rollback to a step that an earlier one undid brings that step back, with those that led to it.
    """
    kept: list[range] = []
    stop = length
    for rollback in sorted(rollbacks, reverse=True):
        if rollback < stop:
            kept.append(range(rollback, stop))
            stop = rollbacks[rollback] + 1
    return [range(stop), *reversed(kept)]


def _read_spans(rollup: Rollup, length: int, stride: int) -> _SpanSums:
    """Read the whole run in spans of `stride` steps, and its last steps in shorter ones."""
    full_count = length // stride
    full_sums = rollup.read(Span(0, stride), full_count)
    full = {Span(index * stride, stride): sums for index, sums in enumerate(full_sums)}
    return full | {span: rollup.read_span(span) for span in covering_spans(full_count * stride, length)}


def _halve_spans(
    rollup: Rollup, spans: _SpanSums, is_too_long: Callable[[Span, MetricSums], bool], most: float = inf
) -> _SpanSums:
    """Halve each span until no part `is_too_long`, or until there have been `most` splits."""
    stack = list(reversed(spans.items()))
    parts: _SpanSums = {}
    splits = 0
    while stack:
        span, sums = stack.pop()
        if splits < most and is_too_long(span, sums):
            halves = list(zip(span.halves, rollup.read(span.halves[0], 2), strict=False))
            stack += reversed(halves)
            splits += 1
        else:
            parts[span] = sums
    return parts


def _newest_steps(rollup: Rollup, spans: _SpanSums, names: Iterable[str]) -> dict[str, MetricSums]:
    """Return for each metric the sums of the last single step in `spans` that has it."""
    missing = set(names)
    newest: dict[str, MetricSums] = {}
    stack = list(spans.items())
    while stack and missing:
        span, sums = stack.pop()
        found = missing.intersection(sums)
        if found and span.size > 1:
            stack += zip(span.halves, rollup.read(span.halves[0], 2), strict=False)
        else:
            newest |= dict.fromkeys(found, sums)
            missing -= found
    return newest


def _latest_values(names: Collection[str], newest: dict[str, MetricSums]) -> dict[str, float]:
    """Return each line's value in the newest step that has it."""

    def newest_with(name: str) -> list[MetricSums]:
        return [newest[name]] if name in newest else []

    lines = _build_lines(names, newest_with, newest_with)
    return {name: line.values[0] for name, line in lines.items() if line.values}


def _build_lines(names: Collection[str], for_means: _SpansFor, for_ratios: _SpansFor) -> dict[str, Line]:
    """Build the line of each metric, and those that are derived from them."""
    lines = {name: _mean_line(name, for_means(name)) for name in names}
    throughput = _throughput_line(for_ratios("tokens"))
    if throughput.steps:
        lines["tokens_per_second"] = throughput
    for name, numerator, denominator in _derived_ratios(names):
        lines[name] = _ratio_line(numerator, denominator, for_ratios(denominator))
    return lines


def _mean_line(name: str, spans: list[MetricSums]) -> Line:
    """Return a metric's mean in each span that has it, placed at the mean of its steps."""
    present = [sums[name] for sums in spans if name in sums]
    return Line(
        steps=[step_sum // count for count, _, step_sum in present],
        values=[total / count for count, total, _ in present],
    )


def _throughput_line(spans: list[MetricSums]) -> Line:
    steps: list[int] = []
    values: list[float] = []
    for sums in spans:
        if (rate := tokens_per_second(sums)) is not None:
            count, _, step_sum = sums["tokens"]
            steps.append(step_sum // count)
            values.append(rate)
    return Line(steps=steps, values=values)


def _derived_ratios(names: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the names of a ratio, its numerator and its denominator, for each count that is best shown so."""
    for name in names:
        match name.split("/"):
            case ["sources", source, "groups"]:
                yield f"sources/{source}/share", name, "groups"
            case ["episodes", metric] if metric not in ("count", "turns"):
                yield f"per_episode/{metric}", name, "episodes/count"
            case _:
                pass


def _ratio_line(numerator: str, denominator: str, spans: list[MetricSums]) -> Line:
    """Return the ratio of two metrics' totals in each span.

    Means would not do: a step that drew nothing from a source has no count for it, rather than a zero.
    """
    steps: list[int] = []
    values: list[float] = []
    for sums in spans:
        count, total, step_sum = sums.get(denominator, (0, 0.0, 0))
        _, part, _ = sums.get(numerator, (0, 0.0, 0))
        if total >= 1:
            steps.append(step_sum // count)
            values.append(part / total)
    return Line(steps=steps, values=values)
