"""A run at one moment, as one node sees it, and how fast it is going.

Health, alerts and peers' conditions are pure functions of a `RunMoment`. The timings here allow for pauses,
and for machines whose clocks disagree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median

from ..recipe import Recipe
from ..records import Commit, CommitKind
from ..report.compute_use import ComputeUse, WorkerSupply, assess_compute
from ..report.live import LiveReports, TrainerReport
from ..report.status import Status
from ..run.ledger import Ledger
from .names import current_names

RECENT_COMMITS = 32


@dataclass(frozen=True)
class RunMoment:
    """Everything that one node knows about a run at one moment: its ledger, and its peers' live reports."""

    status: Status
    recipe: Recipe
    recent: Sequence[Commit]
    """The latest commits, oldest first, from `recent_commits`."""
    live_reports: LiveReports | None
    """None if we are not connected to the swarm, because the folder's node is not running."""
    now: float
    """Unix time."""
    disk: tuple[int, int] | None = None
    """The free and total bytes of the disk that holds the node's folder, or None without a folder."""
    remembered_names: Mapping[str, str] = field(default_factory=dict)
    """The names in this node's `PeerNames`."""

    @cached_property
    def names(self) -> dict[str, str]:
        """The self-reported name of each peer that has one, even if it has left."""
        return current_names(self.remembered_names, self.live_reports)

    @property
    def learner(self) -> str | None:
        """In a share run, the id of the learner whose ledger this is. None in a joint run."""
        return self.status.peers[0].id if self.status.mode == "share" else None

    @property
    def has_folder(self) -> bool:
        """Whether the ledger comes from a node's folder. If not, it is the one that the invite names."""
        return self.disk is not None

    @property
    def trainer_reports(self) -> list[TrainerReport]:
        """The report of each trainer that answers."""
        return list(self.live_reports.reports.values()) if self.live_reports else []


def recent_commits(ledger: Ledger) -> list[Commit]:
    """Return the latest commits, the latest steps and the latest rollback, oldest first.

    The steps are read separately, since a long series of orders would crowd them out.
    """
    commits = [
        *ledger.recent(RECENT_COMMITS),
        *ledger.recent(RECENT_COMMITS, CommitKind.TRAIN),
        *ledger.recent(1, CommitKind.ROLLBACK),
    ]
    by_height = {commit.height: commit for commit in commits}
    return [by_height[height] for height in sorted(by_height)]


def recent_steps(moment: RunMoment) -> list[Commit]:
    """Return the recent commits that trained on a batch. Step 0, the base model, is not one of them."""
    return [commit for commit in moment.recent if commit.kind is CommitKind.TRAIN and commit.step > 0]


def compute_use(moment: RunMoment) -> ComputeUse:
    """Return where recent steps' time went, and what would shorten them."""
    status = moment.status
    supply = moment.live_reports.worker_supply if moment.live_reports else WorkerSupply()
    return assess_compute(
        moment.recent, moment.recipe, supply, is_paused=status.paused, has_ended=status.finished
    )


def seconds_per_step(moment: RunMoment) -> float | None:
    """Return the median time between recent steps, or else their median duration, if either is known."""
    steps = recent_steps(moment)
    intervals = [
        later.metrics["committed_at"] - earlier.metrics["committed_at"]
        for earlier, later in pairwise(steps)
        if later.height == earlier.height + 1  # A pause would have put an order between them.
        and later.members[:1] == earlier.members[:1]  # The same leader, and so the same clock.
        and "committed_at" in earlier.metrics
        and "committed_at" in later.metrics
    ]
    if positive := [seconds for seconds in intervals if seconds > 0]:
        return median(positive)
    timed = [commit for commit in steps if "seconds" in commit.metrics]
    # The first step includes the wait for workers to join, so it counts only if there is no other.
    timed = [commit for commit in timed if commit.step > 1] or timed
    durations = [commit.metrics["seconds"] for commit in timed if commit.metrics["seconds"] > 0]
    return median(durations) if durations else None


def seconds_since_step(moment: RunMoment) -> float | None:
    """Return the time since the last step: by a trainer's timer, or else by the commit's timestamp."""
    measured = [
        report.since_step
        for report in moment.trainer_reports
        if report.step >= moment.status.step and report.since_step is not None
    ]
    if measured:
        return max(measured)  # The trainer that saw the step first is the nearest to the truth.
    versions = [commit for commit in moment.recent if commit.kind in (CommitKind.TRAIN, CommitKind.ROLLBACK)]
    return _age(versions[-1], moment) if versions else None


def seconds_waited(moment: RunMoment) -> float | None:
    """Return how long the run has waited for its next step, not counting time spent paused or stopped."""
    if reports := moment.trainer_reports:
        up_to_date = [report for report in reports if max(report.step, 0) >= moment.status.step]
        return max((report.waited for report in up_to_date), default=None)
    return _age(moment.recent[-1], moment) if moment.recent else None


def _age(commit: Commit, moment: RunMoment) -> float | None:
    committed_at = commit.metrics.get("committed_at")
    return None if committed_at is None else max(moment.now - committed_at, 0.0)
