"""What goes wrong in episodes: tools and environments that fail, and limits that end them."""

from collections.abc import Iterator, Mapping, Sequence

from ..records import Ending
from .panels import Alert
from .scene import Scene
from .tempo import steps_of

STEPS = 3
LEAST_CALLS, FAILED_CALLS = 10, 0.5
BROKEN_SHARE, GRAVE_BROKEN_SHARE = 0.1, 0.5

Figures = Mapping[str, float]

_EARLY_ENDS = {
    Ending.TURN_LIMIT: "Most episodes run out of turns, so raise episodes.max_turns, or give partial credit.",
    Ending.CONTEXT_LIMIT: "Most episodes outgrow the model's context, so lower episodes.max_observation "
    "or sampling.max_tokens.",
    Ending.TOOL_FAILED: "Most episodes end at a tool that failed. Mend it, or let the model try again, with "
    'episodes.on_tool_failure = "observe".',
    Ending.ENVIRONMENT_FAILED: "The environment fails in most episodes, so mend that first.",
}


def counted(steps: Sequence[Figures], name: str) -> float:
    return sum(each.get(f"episodes/{name}", 0) for each in steps)


def remedy_for_truncation(steps: Sequence[Figures], group_size: int) -> str:
    """For its commonest cause. An episode that did not finish counts as truncated, whatever ended it."""
    truncated = group_size * sum(each.get("truncated_share", 0) * each.get("groups", 0) for each in steps)
    ended = {remedy: counted(steps, ending) for ending, remedy in _EARLY_ENDS.items()}
    cut = {"Most completions are cut off, so raise sampling.max_tokens.": truncated - sum(ended.values())}
    causes = cut | ended
    return max(causes, key=causes.__getitem__)


def failing_tools(scene: Scene) -> Iterator[Alert]:
    steps = _last_steps(scene)
    calls, failures, timeouts = (counted(steps, f"tool_{each}") for each in ("calls", "failures", "timeouts"))
    if calls < LEAST_CALLS or failures <= FAILED_CALLS * calls:
        return
    if timeouts > failures / 2:
        remedy = "Most of those timed out, so raise episodes.timeout, or make the tool quicker."
    else:
        remedy = (
            "Rollouts shows the calls, and the errors that the model read. If the calls are badly written, "
            "give an example in tasks.system or in the tool's docstring. If not, mend the tool."
        )
    yield Alert(
        kind="failing_tools",
        severity="warning",
        text=f"Tools mostly fail: {failures:,.0f} of the {calls:,.0f} calls "
        f"in the last {len(steps)} step(s).",
        remedy=remedy,
    )


def failing_environment(scene: Scene) -> Iterator[Alert]:
    steps = _last_steps(scene)
    failures = [counted([each], Ending.ENVIRONMENT_FAILED) for each in steps]
    episodes = counted(steps, "count")
    share = sum(failures) / episodes if episodes else 0.0
    if sum(map(bool, failures)) > 1 or share >= BROKEN_SHARE:
        yield Alert(
            kind="failing_environment",
            severity="critical" if share >= GRAVE_BROKEN_SHARE else "warning",
            text=f"An environment failed in {sum(failures):,.0f} of the {episodes:,.0f} episodes of the last "
            f"{len(steps)} step(s), and those went unscored.",
            remedy="The trainer's screen and its node.log have the error. Mend it, or raise episodes.timeout "
            "if it was only slow. Try it with `rollswarm check RUN.toml`, and start `train` again.",
        )


def _last_steps(scene: Scene) -> list[Figures]:
    return [each.metrics for each in steps_of(scene)[-STEPS:]]
