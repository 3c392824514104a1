"""Waiting out a reward's outage, such as a judge's server that is down, so that it changes no score."""

import asyncio
import time
from collections.abc import Callable, Sequence

from ..errors import RewardsFailed
from ..policy.compute import TaskThread
from ..report.activity import Activity, Phase
from ..report.format import format_duration
from ..tasks.rewards.protocol import Outage
from ..tasks.scores import ScoredGroup
from ..tasks.suite import TaskSuite
from .context import TrainingContext

FIRST_RETRY_SECONDS = 1.0
"""The delay before the first retry, which then doubles."""
MAX_RETRY_SECONDS = 30.0
OUTAGE_TIMEOUTS = {
    Outage.SERVICE_DOWN: 6 * 3600.0,
    Outage.NEVER_REACHED: 300.0,
    Outage.STOPPED_WORKING: 60.0,
    Outage.FLAKY: 60.0,
}
"""For how many seconds each kind is waited out, since the last group that got its scores."""


async def rescore(
    context: TrainingContext,
    groups: Sequence[ScoredGroup],
    steps_done: int,
    activity: Activity,
    thread: TaskThread,
) -> list[ScoredGroup]:
    """Score again what an outage left unscored. It scores on `thread`, which is free between tries.

    Raises RewardsFailed if the reward stays down.
    """
    retries = RewardRetries(context.suite, groups, steps_done, activity)

    def retry() -> None:
        with context.policy.timers.measure("scoring"):
            retries.retry()

    while (delay := retries.next_delay()) is not None:
        await asyncio.sleep(delay)
        await thread(retry)
    return retries.groups


def rescore_blocking(
    suite: TaskSuite, groups: Sequence[ScoredGroup], steps_done: int, activity: Activity
) -> list[ScoredGroup]:
    """Do as `rescore`, on a thread that has nothing else to do. Closing the suite ends the wait."""
    retries = RewardRetries(suite, groups, steps_done, activity)
    while (delay := retries.next_delay()) is not None:
        suite.scorer.sleep(delay)
        retries.retry()
    return retries.groups


class RewardRetries:
    """One batch's scored groups, and the back-off for those that an outage has left unscored."""

    def __init__(
        self,
        suite: TaskSuite,
        groups: Sequence[ScoredGroup],
        steps_done: int,
        activity: Activity,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.groups = list(groups)
        self._suite = suite
        self._steps_done = steps_done
        self._activity = activity
        self._clock = clock
        self._started_at = self._last_scored_at = clock()
        self._backoff = FIRST_RETRY_SECONDS
        self._has_waited = False

    def next_delay(self) -> float | None:
        """Show what we wait for, and return the seconds until the next try, or None if there is to be none.

        Raises RewardsFailed once an outage has lasted for its timeout.
        """
        outages = [outage for group in self.groups for outage in group.scores.outages.items()]
        if not outages:
            if self._has_waited:
                waited = format_duration(self._clock() - self._started_at)
                self._activity.note(f"The reward works again, after {waited}. No score was lost.")
            return None
        kind, cause = max(outages, key=lambda outage: _severity(outage[0]))
        timeout = OUTAGE_TIMEOUTS[kind]
        if self._clock() - self._last_scored_at >= timeout:
            if kind is Outage.FLAKY:  # It scores other text, so this text is taken to be the cause.
                return None
            raise RewardsFailed(
                f"A reward has been down for {_format_timeout(timeout)}: {cause}. "
                "Fix it or its service, and start again. No step was made without its scores."
            )
        if not self._has_waited:
            self._activity.warn(f"{cause}. Trying again, for up to {_format_timeout(timeout)}.")
        self._activity.doing(f"waiting for a reward that is down ({cause})", Phase.WAITING_FOR_REWARD)
        self._has_waited = True
        delay = self._backoff
        self._backoff = min(2 * self._backoff, MAX_RETRY_SECONDS)
        return delay

    def retry(self) -> None:
        """Score once more the groups that met an outage. The others keep their scores."""
        indices = [index for index, group in enumerate(self.groups) if group.scores.outages]
        rescored = self._suite.rescore([self.groups[index] for index in indices], self._steps_done)
        for index, group in zip(indices, rescored, strict=True):
            self.groups[index] = group
            if not group.scores.outages:
                self._last_scored_at = self._clock()


def _severity(kind: Outage) -> tuple[bool, float]:
    """Rank a kind of outage: a flaky reward is the least, and the others go by their timeouts."""
    return kind is not Outage.FLAKY, OUTAGE_TIMEOUTS[kind]


def _format_timeout(seconds: float) -> str:
    return f"{seconds / 3600:g} hours" if seconds > 3600 else f"{seconds:g} s"
