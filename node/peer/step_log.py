"""Showing the ledger's changes to the node's user: on the screen, and in metrics.jsonl.

A line of metrics.jsonl never changes, so that a program can follow the file. While a step's held-out score is
awaited, its line and the later ones therefore wait. The screen shows those steps at once.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from ..records import Commit
from ..report.activity import Activity
from ..report.metrics import append_metrics, rewrite_metrics
from ..report.status import Status, Step, StepTiming
from ..run.evals import ScoreJoiner
from ..run.folder import Folder, Run
from ..run.state import RunState
from .ledger_sync import LedgerChange, Rewind

PAUSED_MESSAGE = "The owner has paused the run. This node stays up, and goes on when the run does."
_STEPS_SHOWN = 3
"""How many of a page's last steps are shown, so that a late joiner is spared the whole history."""


class StepLog:
    """A subscriber to the ledger that keeps the screen's status and metrics.jsonl up to date."""

    def __init__(self, run: Run, folder: Folder | None, activity: Activity) -> None:
        self._run = run
        self._folder = folder
        self._activity = activity
        self._is_file_ahead = run.ledger.is_behind
        """Whether metrics.jsonl holds steps that the ledger has lost. It is then left as it is."""
        self._joiner = ScoreJoiner()
        self._provisional: set[int] = set()
        """The steps that were shown, now or before a restart, and whose lines wait for a score."""
        activity.status = Status.of(run)
        if folder is not None:
            self._start_again(run.ledger.commits())

    def record(self, change: LedgerChange) -> None:
        """Show and log one change of the ledger."""
        if change.rewind is not None:
            self._record_rewind(change.before, change.rewind)
        self._activity.status = Status.of(self._run)
        final_steps = _steps_of(self._joiner.add(change.commits))
        self._write(final_steps)
        self._show(final_steps, [] if change.has_more else _steps_of(change.commits)[-_STEPS_SHOWN:])
        is_paused = self._run.state.paused
        if change.commits and is_paused != change.before.paused:
            self._activity.note(PAUSED_MESSAGE if is_paused else "The owner has resumed the run.")

    def _start_again(self, commits: Iterable[Commit]) -> None:
        """Write metrics.jsonl afresh from these commits, which are the ledger's first."""
        self._joiner = ScoreJoiner()
        final_steps = _steps_of(self._joiner.add(commits))
        self._provisional = {commit.step for commit in self._joiner.held}
        if self._folder is not None and not self._is_file_ahead:
            rewrite_metrics(self._folder.metrics, final_steps)

    def _show(self, final_steps: list[Step], new_steps: list[Step]) -> None:
        """Announce the steps that have waited for a score and are now final, and then `new_steps`."""
        unshown = {step.step: step for step in new_steps}
        for step in final_steps:
            if step.step in self._provisional:
                self._provisional.remove(step.step)
                self._activity.committed(replace(step, timing=StepTiming.DELAYED))
            elif unshown.pop(step.step, None) is not None:
                self._activity.committed(step)
        for step in unshown.values():
            self._provisional.add(step.step)
            self._activity.committed(replace(step, timing=StepTiming.PROVISIONAL))

    def _write(self, steps: list[Step]) -> None:
        if self._folder is None:
            return
        if not self._is_file_ahead:
            append_metrics(self._folder.metrics, steps)
        elif not self._run.ledger.is_behind:
            self._is_file_ahead = False
            rewrite_metrics(self._folder.metrics, _steps_of(ScoreJoiner().add(self._run.ledger.commits())))

    def _record_rewind(self, before: RunState, rewind: Rewind) -> None:
        self._activity.warn(
            f"The owner has recovered the run from step {rewind.step}, where this node had reached step "
            f"{before.step}. That abandons {before.height + 1 - rewind.height} commit(s)."
        )
        self._start_again(takewhile(lambda commit: commit.height < rewind.height, self._run.ledger.commits()))


def _steps_of(commits: Iterable[Commit]) -> list[Step]:
    return [step for step in map(Step.of, commits) if step is not None]
