"""What trainers and learners report about themselves right now, to dashboards and to each other.

Reports are taken on trust, though a learner's chain can prove its metrics. A report holds no address, path or
error text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field

from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, MIB, Count, Hash, Message
from ..recipe import Accept
from ..records import MAX_VOTERS, Contribution, Name
from ..run.folder import Run
from ..run.protocol import ManifestRequest, Profile
from ..run.stop_record import StopCause
from .activity import Phase
from .compute_use import WorkerSupply
from .status import public_name
from .totals import read_totals

MAX_SENDERS = 64
MAX_LEARNERS = 128
"""The most learners that one dashboard polls and shows."""
MAX_REPORTED_WORKERS = 2048
"""The most workers that one trainer's report lists."""
WORKER_SILENCE_TIMEOUT = 60.0
"""Seconds of silence after which a connected worker counts as hung. A live one polls the ledger every 5."""

SLOW_PHASES = frozenset(
    {
        Phase.CATCHING_UP,
        Phase.EVALUATING,
        Phase.SCORING_EVALUATION,
        Phase.HANDLING_ORDER,
        Phase.SAVING_CHECKPOINT,
        Phase.SAVING_SNAPSHOT,
    }
)
"""The phases that may rightly take far longer than a step."""

Seconds = Annotated[float, Field(ge=0, le=1e12)]
UncheckedPeerId = Annotated[str, Field(pattern="^[0-9A-Za-z]{52}$")]
"""A peer id that is checked only for its form: decoding thousands of keys would block the event loop."""


class LearnerStatus(Message):
    """What a learner in a share run reports about itself."""

    chain: Hash
    model: Annotated[str, Field(max_length=1024)]
    profile: Profile
    accept: Accept
    step: Count
    steps: Count
    finished: bool
    reward: float | None
    """The mean reward of its own groups in its last step."""
    eval_reward: float | None
    senders: Annotated[tuple[Contribution, ...], Field(max_length=MAX_SENDERS)]
    """How many groups it has accepted and discarded from each other learner, the most accepted first."""

    @property
    def is_done(self) -> bool:
        """Whether the learner has made all of its steps, or its run has ended."""
        return self.finished or self.step >= self.steps

    @classmethod
    def of(cls, run: Run, profile: Profile) -> Self:
        """Build the status of the learner whose chain is `run`."""
        state = run.state
        headline = read_totals(run)
        assert state.recipe.share is not None, "only a learner has a learner status"
        senders = [sender for sender in run.ledger.credit() if sender.peer != run.manifest.trainer]
        senders.sort(key=lambda sender: -sender.accepted)
        return cls(
            chain=run.id,
            model=public_name(run.manifest.model),
            profile=profile,
            accept=state.recipe.share.accept,
            step=max(state.step, 0),
            steps=state.recipe.training.steps,
            finished=state.ended,
            reward=headline.reward,
            eval_reward=headline.eval_reward,
            senders=tuple(senders[:MAX_SENDERS]),
        )


LEARNER_STATUS = Rpc("card", ManifestRequest, LearnerStatus, max_reply=64 * KIB)
"""The RPC for a learner's status. The request names the share run, not the learner's chain."""


@dataclass(frozen=True)
class PolledLearner:
    """A learner's latest status, with times measured on our own clock."""

    status: LearnerStatus
    age: float = 0.0
    """Seconds since it last answered."""
    waited: float = 0.0
    """Seconds for which we have waited for its next step, while it has been answering."""
    has_stepped: bool = False
    """Whether it has made a step since it began to answer. Until then it may be replaying old ones."""


class WorkerStatus(Message):
    """One worker, as one trainer sees it."""

    id: UncheckedPeerId
    profile: Profile = Profile()
    is_connected: bool = False
    is_ready: bool = False
    """Whether it has asked for work since it connected, and is allowed to work."""
    behind: Count = 0
    """By how many versions it trailed the ledger when it took work, until it shows that it has caught up."""
    owes: Count = 0
    """The number of leases that it holds and has not answered."""
    is_overdue: bool = False
    """Whether those leases are taking much longer than usual for it."""
    failing: Name | None = None
    """Why its proofs fail, if they do."""
    seconds_a_group: Seconds | None = None
    """The seconds that it takes for each group."""
    since_heard: Seconds | None = None
    since_answer: Seconds | None = None

    @property
    def is_in_touch(self) -> bool:
        """Whether the worker is connected and has been heard from recently."""
        return self.is_connected and (self.since_heard or 0) < WORKER_SILENCE_TIMEOUT


class Disk(Message):
    """A trainer's disk space, in bytes."""

    free: Count
    total: Count
    needed: Count = 0
    """The space that the next checkpoint and snapshot will take."""


class TrainerReport(Message):
    """What a trainer reports about itself and its workers."""

    profile: Profile = Profile()
    step: Annotated[int, Field(ge=-1, lt=1 << 62)] = -1
    doing: Name = ""
    """A `Phase`. It is read as text, since a later release may have more of them."""
    is_ready: bool = False
    """Whether it can take part in a step."""
    leads: bool = False
    """Whether it is the leader of the trainers."""
    has_quorum: bool = False
    hears: Annotated[tuple[UncheckedPeerId, ...], Field(max_length=MAX_VOTERS)] = ()
    """The other trainers whose heartbeats it receives."""
    since_step: Seconds | None = None
    """Seconds since the last step, or None if it has seen no step made since it started."""
    waited: Seconds = 0.0
    """Seconds spent waiting for the next step: since the last one, the end of a pause, or its own start.

    A wait that is over, as for an evaluation or a worker, is left out. It is 0 during a pause.
    """
    since_phase: Seconds = 0.0
    """Seconds for which it has been in its current phase, within the current step."""
    disk: Disk | None = None
    workers: Annotated[tuple[WorkerStatus, ...], Field(max_length=MAX_REPORTED_WORKERS)] = ()
    left_out: Count = 0
    """The number of connected workers that did not fit in `workers`."""
    outdated: Annotated[tuple[UncheckedPeerId, ...], Field(max_length=MAX_VOTERS)] = ()
    """The trainers that must upgrade rollswarm to take part in steps."""
    names: Annotated[dict[UncheckedPeerId, Name], Field(max_length=MAX_REPORTED_WORKERS)] = {}
    """The last known names of the ledger's peers that `workers` does not name, as far as it leaves room."""
    stopping: Name | None = None
    """A `StopCause`, in the last reports of a trainer that is about to go offline."""

    @property
    def phase(self) -> Phase:
        """What the trainer is doing. A phase that this release does not know counts as working."""
        return Phase(self.doing) if self.doing in set(Phase) else Phase.WORKING


REPORT = Rpc("report", ManifestRequest, TrainerReport, max_reply=3 * MIB)


@dataclass(frozen=True)
class LiveReports:
    """The latest reports that this node has gathered from its peers."""

    reports: Mapping[str, TrainerReport] = field(default_factory=dict)
    """The report of each trainer that answers, by peer id."""
    silent: frozenset[str] = frozenset()
    """The trainers or learners that were asked, and did not answer."""
    addresses: Mapping[str, str] = field(default_factory=dict)
    """The addresses that this node knows, by peer id."""
    me: str | None = None
    doing: str | None = None
    """This node's own activity text, which may hold an address or a path."""
    profile: Profile | None = None
    """This node's profile, if it is a worker."""
    busy: frozenset[str] = frozenset()
    """The trainers that refuse to report because too many peers are asking."""
    learners: Mapping[str, PolledLearner] = field(default_factory=dict)
    """In a share run, every learner that has ever answered."""
    stops: Mapping[str, StopCause] = field(default_factory=dict)
    """Why silent trainers stopped, for those that said so. The last to stop comes last."""
    answered_at: Mapping[str, float] = field(default_factory=dict)
    """The Unix time of each trainer's last answer."""
    is_shut_out: bool = False
    """Whether the run is private, and does not admit the key that asks for the reports."""

    @cached_property
    def workers(self) -> dict[str, dict[str, WorkerStatus]]:
        """Each worker's status as each trainer sees it: by worker id, and then by trainer id."""
        found: dict[str, dict[str, WorkerStatus]] = {}
        for trainer, report in self.reports.items():
            for worker in report.workers:
                found.setdefault(worker.id, {})[trainer] = worker
        return found

    @property
    def left_out(self) -> int:
        """The most workers that any trainer left out of its report."""
        return max((report.left_out for report in self.reports.values()), default=0)

    @property
    def workers_at_work(self) -> int | None:
        """The number of workers that are in touch, ask for work and fail no proofs. None without a report."""
        if not self.reports:
            return None
        at_work = {
            worker
            for worker, statuses in self.workers.items()
            if any(status.is_in_touch and status.is_ready for status in statuses.values())
            and not any(status.failing for status in statuses.values())
        }
        # One trainer may list workers that another left out, so incomplete reports cannot be added up.
        counts_by_trainer = [
            sum(worker.id in at_work for worker in report.workers) + report.left_out
            for report in self.reports.values()
        ]
        return max(len(at_work), *counts_by_trainer)

    @property
    def worker_supply(self) -> WorkerSupply:
        """The number of workers at work, and their speeds."""
        seconds_per_group = {}
        for worker, statuses in self.workers.items():
            # To each trainer, a worker seems slower by what it does for the others.
            if timed := [status.seconds_a_group for status in statuses.values() if status.seconds_a_group]:
                seconds_per_group[worker] = min(timed)
        return WorkerSupply(self.workers_at_work, seconds_per_group)

    @property
    def has_quorum(self) -> bool | None:
        """Whether any trainer reports a quorum. None without a report."""
        return any(report.has_quorum for report in self.reports.values()) if self.reports else None

    def trainers_in_touch_with(self, trainer: str) -> list[str]:
        """List the other trainers that are in touch with `trainer`."""
        return [other for other, report in self.reports.items() if trainer in report.hears]

    def is_reachable(self, trainer: str) -> bool | None:
        """Return whether this node or another trainer can reach `trainer`, or None if that is unknown."""
        if trainer in self.stops:
            return False
        if trainer in self.reports or trainer in self.busy or self.trainers_in_touch_with(trainer):
            return True
        return False if trainer in self.silent else None

    def answering_learner(self, learner: str) -> PolledLearner | None:
        """Return a learner's latest status, or None if it is not answering."""
        return None if learner in self.silent else self.learners.get(learner)

    @property
    def learners_at_work(self) -> set[str]:
        """The learners that answer and have not finished."""
        unfinished = {peer for peer, learner in self.learners.items() if not learner.status.is_done}
        return unfinished - self.silent
