"""A run's history as lines to draw, and as totals. Neither takes longer as the ledger grows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..records import CommitKind
from ..run.chain import ROLLED_BACK_TO
from ..run.folder import Run
from ..run.rollup import Rollup, Span, Sums, cover, merge
from .panels import Line, Series

RECENT_STEPS = 20
_MAX_SPLITS = 4096
"""Of spans, in the search for the true steps of rare figures."""
_MAX_ROLLBACKS = 600


@dataclass(frozen=True)
class Totals:
    patch_bytes: int
    bytes_saved: int
    """For one worker, against downloading each version after the first whole."""
    base_eval_reward: float | None
    eval_reward: float | None
    reward: float | None
    """Each is the newest on the way to the present weights, and so never of a step that was rolled back."""
    tokens_per_second: float | None
    """Over the last `RECENT_STEPS` steps."""
    examined: dict[str, float] = field(default_factory=dict)
    """The sources' figures in the step that `eval_reward` is of."""


def series(run: Run, points: int = 600) -> Series:
    """At most `points` for each line. A figure that has no more values than that keeps its true steps."""
    rollup, length, points = run.ledger.rollup, run.state.step + 1, max(points, 1)
    stride = 1 << (max(length - 1, 0) // points).bit_length()
    whole = length // stride
    spans = {Span(at * stride, stride): sums for at, sums in enumerate(rollup.read(Span(0, stride), whole))}
    tail = {span: rollup.over(span) for span in cover(whole * stride, length)}
    coarse = [*spans.values(), merge(tail.values())]
    overall = merge(rollup.over(span) for span in cover(0, length))
    overall.pop(ROLLED_BACK_TO, None)
    rare = {name for name, (count, _, _) in overall.items() if count <= points}
    fine = list(_split(rollup, spans | tail, rare))
    lines = {name: _line(name, fine if name in rare else coarse) for name in overall}
    rates = [(sums["tokens"], rate) for sums in coarse if (rate := _rate(sums)) is not None]
    if rates:
        steps = [steps // count for (count, _, steps), _ in rates]
        lines["tokens_per_second"] = Line(steps=steps, values=[rate for _, rate in rates])
    lines |= {name: _ratio(part, whole, coarse) for name, part, whole in _ratios(overall)}
    return Series(stride=stride, lines=lines, rollbacks=_rollbacks(run, points))


def totals(run: Run) -> Totals:
    rollup, length = run.ledger.rollup, run.state.step + 1
    patches, patch_bytes, _ = merge(map(rollup.over, cover(0, length))).get("patch_bytes", (0, 0.0, 0))
    rollbacks = _rollbacks(run, _MAX_ROLLBACKS)
    recent = rollup.read(Span(max(length - RECENT_STEPS, 0), 1), RECENT_STEPS)
    base, examined, trained = (
        _inherited(rollup, "eval_reward", 0, {}),
        _inherited(rollup, "eval_reward", length - 1, rollbacks),
        _inherited(rollup, "reward", length - 1, rollbacks),
    )
    return Totals(
        patch_bytes=int(patch_bytes),
        bytes_saved=max(patches * run.manifest.model.start.size - int(patch_bytes), 0),
        base_eval_reward=base.get("eval_reward"),
        eval_reward=examined.get("eval_reward"),
        reward=trained.get("reward"),
        tokens_per_second=_rate(merge(recent)),
        examined={name: value for name, value in examined.items() if name.startswith("sources/")},
    )


def _rollbacks(run: Run, most: int) -> dict[int, int]:
    return {
        commit.step: int(commit.metrics[ROLLED_BACK_TO])
        for commit in run.ledger.recent(most, CommitKind.ROLLBACK)
        if ROLLED_BACK_TO in commit.metrics
    }


def _split(rollup: Rollup, spans: dict[Span, Sums], names: set[str]) -> Iterator[Sums]:
    """The spans in order, each halved until no part has two values of any of `names`."""
    pending, splits = list(reversed(spans.items())), 0
    while pending:
        span, sums = pending.pop()
        if splits < _MAX_SPLITS and any(sums[name][0] > 1 for name in names.intersection(sums)):
            pending += reversed(list(zip(span.halves, rollup.read(span.halves[0], 2), strict=False)))
            splits += 1
        else:
            yield sums


def _line(name: str, spans: list[Sums]) -> Line:
    found = [sums[name] for sums in spans if name in sums]
    return Line(
        steps=[steps // count for count, _, steps in found],
        values=[total / count for count, total, _ in found],
    )


def _ratios(names: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """For each count that means more as a ratio: the ratio's name, the count's, and its divisor's."""
    for name in names:
        match name.split("/"):
            case ["sources", source, "groups"]:
                yield f"sources/{source}/share", name, "groups"
            case ["episodes", figure] if figure not in ("count", "turns"):
                yield f"per_episode/{figure}", name, "episodes/count"
            case _:
                pass


def _ratio(part: str, whole: str, spans: list[Sums]) -> Line:
    """Of totals. A step that drew nothing from a source lacks its count, which a mean would pass over."""
    found = [(sums.get(part, (0, 0.0, 0))[1], *sums[whole]) for sums in spans if whole in sums]
    points = [(steps // count, amount / total) for amount, count, total, steps in found if total >= 1]
    return Line(steps=[step for step, _ in points], values=[value for _, value in points])


def _rate(sums: Sums) -> float | None:
    """Tokens over seconds, each summed first, so that a quick step counts for no more than it took."""
    tokens, seconds = sums.get("tokens"), sums.get("seconds")
    return tokens[1] / seconds[1] if tokens and seconds and seconds[1] > 1e-9 else None


def _inherited(rollup: Rollup, name: str, step: int, rollbacks: dict[int, int]) -> dict[str, float]:
    """The figures of the newest step that has `name`, among `step` and those that its weights are from."""
    while (measured := _newest(rollup, name, step)) is not None:
        if not (since := [each for each in rollbacks if measured < each <= step]):
            return {figure: value for figure, (_, value, _) in rollup.over(Span(measured, 1)).items()}
        step = min(rollbacks[max(since)], max(since) - 1)
    return {}


def _newest(rollup: Rollup, name: str, last: int) -> int | None:
    spans = (each for each in reversed(list(cover(0, last + 1))) if name in rollup.over(each))
    if (span := next(spans, None)) is None:
        return None
    while span.size > 1:
        earlier, later = span.halves
        span = later if name in rollup.over(later) else earlier
    return span.start
