"""A run at one moment, as one node sees it, and how fast it is going.

Health, alerts and peers' conditions are pure functions of a `RunMoment`. The timings here allow for pauses,
and for machines whose clocks disagree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from ..recipe import Recipe
from ..records import Commit, CommitKind
from ..report.activity import Phase
from ..report.compute_use import ComputeUse, WorkerSupply, assess_compute
from ..report.live import LiveReports, TrainerReport
from ..report.status import PeerStatus, Status
from ..report.totals import longest_usual, usual_steps
from ..run.folder import NodeProcess
from ..run.ledger import Ledger
from ..run.stop_record import StopCause
from .names import current_names

RECENT_COMMITS = 32
MAX_START_SECONDS = 900.0
"""How long a folder's trainer may take to load its model and give its first report."""
MAX_CONNECT_SECONDS = 60.0
"""How long a dashboard may take to connect to the swarm of a folder's running node."""


@dataclass(frozen=True)
class WatchedNode:
    """The node whose folder a dashboard reads."""

    id: str | None
    role: str
    process: NodeProcess


@dataclass(frozen=True)
class RunMoment:
    """Everything that one node knows about a run at one moment: its ledger, and its peers' live reports."""

    status: Status
    recipe: Recipe
    recent: Sequence[Commit]
    """The latest commits, oldest first, from `recent_commits`."""
    live_reports: LiveReports | None
    """None while we are not connected to the swarm, as when the folder's node is not running."""
    now: float
    """Unix time."""
    disk: tuple[int, int] | None = None
    """The free and total bytes of the disk that holds the node's folder, or None without a folder."""
    remembered_names: Mapping[str, str] = field(default_factory=dict)
    """The names in this node's `PeerNames`."""
    node: WatchedNode | None = None
    """None if the run is watched by its invite."""
    unpolled_since: float | None = None
    """While there are no `live_reports`: the Unix time since which that is so."""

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

    @property
    def active_reports(self) -> list[TrainerReport]:
        """The reports of the trainers that can take part in a step, or all reports if none can."""
        return [report for report in self.trainer_reports if report.is_ready] or self.trainer_reports

    @property
    def is_worker_loading(self) -> bool:
        """Whether a worker that may work is connected to a trainer, and has not asked it for work yet."""
        banned = {peer.id for peer in self.status.peers if peer.banned}
        statuses = (status for report in self.trainer_reports for status in report.workers)
        return any(
            status.is_connected and not (status.is_ready or status.failing or status.id in banned)
            for status in statuses
        )

    @property
    def fails_to_connect(self) -> bool:
        """Whether the folder's node has been running for long without our getting through to its swarm."""
        if self.unpolled_since is None or self.node is None or self.is_trainer_starting:
            return False
        return self.now - max(self.unpolled_since, self.node.process.started_at or 0) > MAX_CONNECT_SECONDS

    @property
    def is_node_stopped(self) -> bool:
        """Whether the ledger comes from the folder of a node that is not running."""
        return self.node is not None and not self.node.process.is_running

    @property
    def is_behind(self) -> bool:
        """Whether trainers go on with the run, while the folder's stopped node leaves its ledger as it is."""
        return self.is_node_stopped and bool(self.trainer_reports)

    @property
    def step(self) -> int:
        """The run's last step, which is later than the ledger's if that is behind."""
        reported = [report.step for report in self.trainer_reports] if self.is_behind else []
        return max([self.status.step, *reported])

    @property
    def is_paused(self) -> bool:
        """Whether the owner has paused the run."""
        if self.is_behind:
            return any(report.phase is Phase.PAUSED for report in self.trainer_reports)
        return self.status.paused

    @cached_property
    def trainers(self) -> list[PeerStatus]:
        """The run's trainers."""
        return [peer for peer in self.status.peers if peer.role == "trainer"]

    @property
    def is_trainers_folder(self) -> bool:
        """Whether the ledger comes from the folder of one of the run's trainers."""
        return self.node is not None and any(trainer.id == self.node.id for trainer in self.trainers)

    @property
    def is_trainer_starting(self) -> bool:
        """Whether the folder's trainer has started lately, and has not given us a report since."""
        started_at = self.node.process.started_at if self.node else None
        if self.node is None or started_at is None or not self.is_trainers_folder:
            return False
        answered_at = self.live_reports.answered_at.get(self.node.id or "", 0) if self.live_reports else 0
        return answered_at < started_at and self.now - started_at < MAX_START_SECONDS

    @property
    def other_trainers(self) -> list[PeerStatus]:
        """The trainers that should answer: all but the folder's own, if it is stopped or still starting."""
        if self.node is not None and (self.is_node_stopped or self.is_trainer_starting):
            return [trainer for trainer in self.trainers if trainer.id != self.node.id]
        return self.trainers

    @property
    def have_trainers_ended(self) -> bool:
        """Whether a trainer has exited at the run's end, which our ledger may not have yet."""
        if self.live_reports is None or self.is_trainer_starting:
            return False
        return StopCause.ENDED in self.live_reports.stops.values()


def recent_commits(ledger: Ledger, up_to: int) -> list[Commit]:
    """Return the latest commits, the latest steps and the latest rollback up to a height, oldest first.

    The steps are read separately, since a long series of orders would crowd them out.
    """
    commits = [
        *ledger.recent(RECENT_COMMITS, up_to=up_to),
        *ledger.recent(RECENT_COMMITS, CommitKind.TRAIN, up_to),
        *ledger.recent(1, CommitKind.ROLLBACK, up_to),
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
    """Return the mean time between recent steps, or else their mean duration, without any held up."""
    steps = recent_steps(moment)
    intervals = [
        (later.metrics["committed_at"] - earlier.metrics["committed_at"], _evaluation_seconds(later))
        for earlier, later in pairwise(steps)
        if later.height == earlier.height + 1  # A pause would have put an order between them.
        and later.members[:1] == earlier.members[:1]  # The same leader, and so the same clock.
        and "committed_at" in earlier.metrics
        and "committed_at" in later.metrics
    ]
    if positive := [(seconds, evaluating) for seconds, evaluating in intervals if seconds > 0]:
        # An evaluation is part of the run's pace, however rare and long it is.
        longest = longest_usual([max(seconds - evaluating, 0) for seconds, evaluating in positive])
        return fmean(seconds for seconds, evaluating in positive if seconds - evaluating <= longest)
    durations = [
        metrics["seconds"] for metrics in usual_steps({commit.step: commit.metrics for commit in steps})
    ]
    return fmean(durations) if durations else None


def _evaluation_seconds(step: Commit) -> float:
    return max(step.metrics.get("time/evaluating", 0), step.metrics.get("evaluation_wait", 0))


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
    if reports := moment.active_reports:
        up_to_date = [report for report in reports if max(report.step, 0) >= moment.step]
        # The report of a paused trainer may be from just before the order to resume.
        waits = (report.waited for report in up_to_date if report.phase is not Phase.PAUSED)
        return min(waits, default=None)  # Only the trainer that did some slow work leaves it out.
    return _age(moment.recent[-1], moment) if moment.recent else None


def _age(commit: Commit, moment: RunMoment) -> float | None:
    committed_at = commit.metrics.get("committed_at")
    return None if committed_at is None else max(moment.now - committed_at, 0.0)
