"""Who generates which jobs of an evaluation, and when. Only local workers and the trainer itself ever do.

A *local* worker is a process that this trainer started. Held-out prompts go to no other peer, and a local
worker's completions are taken without a proof check.

Jobs go out in *pieces*, which are small so that no training lease waits long for one. A worker gets a piece
when it has no lease to work on. If a whole step passes without that, the next piece is *overdue*, and goes
ahead of further leases. The trainer follows the same rules on its model thread, while it has no local worker.
"""

import math
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ...swarm.errors import Refused
from ...swarm.timing import Notifier
from ..records import Completion, Job
from ..rollouts.protocol import MAX_PIECE_JOBS, EvalAnswer, EvalPiece, EvalVersion

MIN_SILENCE_SECONDS = 60.0
"""A local worker that is silent for this long, and for `SILENT_STEPS` steps' time, is not waited for."""
SILENT_STEPS = 3
_TRAINER = "the trainer"
"""Stands for the trainer among the holders of jobs. No peer has this id."""


class Pace(Enum):
    """When the next piece of an evaluation may go out."""

    HELD = auto()
    """Not yet: a step was just committed, and the leases that it opens go first."""
    WHEN_IDLE = auto()
    """To whoever has nothing else to do."""
    OVERDUE = auto()
    """At once, since nobody was idle during the last step."""
    URGENT = auto()
    """At once and as large as an engine's batch, since a commit waits for the score."""


@dataclass(eq=False)
class QueuedJob:
    """One turn of one held-out task."""

    job: Job
    holder: str | None = None
    """Who took it last, unless that one has given it back."""
    completions: tuple[Completion, ...] | None = None


@dataclass
class _LocalWorker:
    """What the queue knows of one local worker."""

    heard_at: float = -math.inf
    answered: set[bytes] = field(default_factory=set)
    """The leases that it has answered, though its last request may list them as held."""
    piece_id: bytes | None = None
    piece: Sequence[QueuedJob] = ()
    has_declined: bool = False
    """Whether it could not load the version that is being evaluated."""


class EvalQueue:
    """The jobs of the one evaluation that is under way, and the local workers that may take them."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.changed = Notifier()
        """Notified when jobs come, finish or are given back, and when the pace changes."""
        self._clock = clock
        self._workers: dict[str, _LocalWorker] = {}
        self._version: EvalVersion | None = None
        self._jobs: list[QueuedJob] = []
        self._pace = Pace.HELD
        self._piece_rows = 1
        self._steps_left = 1
        self._has_progressed = True
        """Whether a piece has gone out before it was overdue, since the last step began."""
        self._step_seconds = 0.0

    # Local workers

    @property
    def workers(self) -> Collection[str]:
        """The ids of the local workers."""
        return self._workers.keys()

    @property
    def has_worker(self) -> bool:
        """Whether a local worker can be counted on."""
        return bool(self._present_workers())

    @property
    def local_workers(self) -> list[str]:
        """The keys of the local workers whose processes run."""
        return list(self._workers)

    def add_worker(self, worker: str) -> None:
        """Let a key take pieces. It must be that of an honest process that this trainer has started."""
        self._workers[worker] = _LocalWorker()

    def remove_worker(self, worker: str) -> None:
        """Forget a local worker whose process has ended, and free its jobs."""
        if local := self._workers.pop(worker, None):
            self._take_back_piece(worker, local)  # It comes back under the same key, and without the piece.
        self.changed.notify()

    def require_local(self, worker: str) -> None:
        """Raise Refused unless `worker` is a local one."""
        if worker not in self._workers:
            raise Refused("that is for this trainer's own workers")

    def on_lease_request(self, worker: str, holding: Collection[bytes]) -> None:
        """Note that a worker asks for leases. It never does while it has a piece, so it has lost any such."""
        if local := self._workers.get(worker):
            local.heard_at = self._clock()
            local.answered.intersection_update(holding)
            self._take_back_piece(worker, local)

    def on_lease_answer(self, worker: str, lease: bytes) -> None:
        """Note that a worker has answered a lease."""
        if local := self._workers.get(worker):
            local.heard_at = self._clock()
            local.answered.add(lease)

    def piece_for(
        self, worker: str, rows: int, holding: Collection[bytes], *, got_leases: bool
    ) -> EvalPiece | None:
        """Return a piece for a worker that asks for leases, if it is a local one and a piece is due.

        `rows` and `holding` are from its request, and `got_leases` says whether the reply has leases too.
        """
        local = self._workers.get(worker)
        if local is None or local.has_declined or self._version is None:
            return None
        is_idle = not got_leases and local.answered.issuperset(holding)
        if not self._is_piece_due(is_idle):
            return None
        local.heard_at = self._clock()
        free = self._free_jobs()
        share = math.ceil(len(free) / len(self._present_workers()))
        size = share if self._pace is Pace.URGENT else self._paced_size(len(free))
        taken = self._take(worker, free[: min(size, rows, MAX_PIECE_JOBS)])
        if not taken:
            return None
        local.piece_id = secrets.token_bytes(32)
        local.piece = taken
        return EvalPiece(
            id=local.piece_id,
            version=self._version,
            jobs=tuple(queued.job for queued in taken),
            is_followed=len(free) > len(taken) and (is_idle or self._pace is Pace.URGENT),
        )

    def receive(self, worker: str, answer: EvalAnswer) -> None:
        """Take a local worker's answer to its piece. One to any other piece is ignored."""
        local = self._workers.get(worker)
        if local is None or answer.piece != local.piece_id:
            return
        local.heard_at = self._clock()
        if [len(rows) for rows in answer.completions] == [len(queued.job.rows) for queued in local.piece]:
            self.complete(local.piece, answer.completions)
        else:
            local.has_declined = True
        self._take_back_piece(worker, local)

    # The trainer's own engine

    def piece_for_trainer(self, *, is_idle: bool) -> list[QueuedJob]:
        """Return the jobs that the trainer should generate now: none while it has a local worker."""
        if not self._is_piece_due(is_idle) or self._present_workers():
            return []
        free = self._free_jobs()
        may_get_help = any(not local.has_declined for local in self._workers.values())  # One may be starting.
        takes_all = self._pace is Pace.URGENT and not may_get_help
        return self._take(_TRAINER, free if takes_all else free[: self._paced_size(len(free))])

    def complete(self, piece: Sequence[QueuedJob], completions: Sequence[tuple[Completion, ...]]) -> None:
        """Record the completions of a piece's jobs. Of two answers to one job, the first counts."""
        for queued, own in zip(piece, completions, strict=True):
            queued.completions = queued.completions or own
        self.changed.notify()

    def give_back(self, piece: Sequence[QueuedJob]) -> None:
        """Free the jobs of a piece that the trainer could not begin."""
        for queued in piece:
            queued.holder = None

    # An evaluation

    @property
    def is_urgent(self) -> bool:
        """Whether a commit waits for the evaluation."""
        return self._pace is Pace.URGENT

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the current turn's jobs are done, and how many it has."""
        return sum(queued.completions is not None for queued in self._jobs), len(self._jobs)

    def open(self, version: EvalVersion, piece_rows: int) -> None:
        """Start on an evaluation whose pieces have `piece_rows` jobs, as a rule, and drop any other."""
        self.close()
        self._version = version
        self._piece_rows = piece_rows

    def close(self) -> None:
        """Drop the evaluation. Answers to its pieces will be ignored."""
        self._version = None
        self._jobs = []
        self._pace = Pace.HELD
        self._steps_left = 1
        self._has_progressed = True
        for local in self._workers.values():
            local.piece_id = None
            local.piece = ()
            local.has_declined = False

    async def generate(self, jobs: Sequence[Job]) -> list[tuple[Completion, ...]]:
        """Queue the jobs of one turn, and return their completions, in order, once all have come."""
        self._jobs = queued_jobs = [QueuedJob(job) for job in jobs]
        self.changed.notify()
        await self.changed.until(lambda: all(queued.completions for queued in queued_jobs))
        return [queued.completions or () for queued in queued_jobs]

    def hold(self) -> None:
        """Hand out no piece until `begin_step`."""
        self._pace = Pace.HELD

    def begin_step(self, steps_left: int, step_seconds: float) -> None:
        """Hand out pieces again, now that a step's leases are open.

        The score must be in one of the next `steps_left` commits. The last step took `step_seconds`.
        """
        is_piece_out = any(queued.holder and not queued.completions for queued in self._jobs)
        self._pace = Pace.WHEN_IDLE if self._has_progressed or is_piece_out else Pace.OVERDUE
        self._has_progressed = False
        self._steps_left = max(steps_left, 1)
        self._step_seconds = step_seconds
        self.changed.notify()

    def hurry(self) -> None:
        """Put the rest of the evaluation before all other work."""
        self._pace = Pace.URGENT
        self.changed.notify()

    def _is_piece_due(self, is_idle: bool) -> bool:
        return self._pace in (Pace.OVERDUE, Pace.URGENT) or (self._pace is Pace.WHEN_IDLE and is_idle)

    def _paced_size(self, free: int) -> int:
        """Return the size of a piece. An overdue one is large enough that one a step finishes in time."""
        if self._pace is Pace.OVERDUE:
            return max(self._piece_rows, math.ceil(free / self._steps_left))
        return self._piece_rows

    def _present_workers(self) -> set[str]:
        """Return the local workers that can be counted on to ask for a piece, or to answer theirs."""
        since = self._clock() - max(MIN_SILENCE_SECONDS, SILENT_STEPS * self._step_seconds)
        return {
            worker
            for worker, local in self._workers.items()
            if local.heard_at > since and not local.has_declined
        }

    def _free_jobs(self) -> list[QueuedJob]:
        """List the unfinished jobs that nobody is counted on for."""
        holders = {_TRAINER, *self._present_workers()}
        return [queued for queued in self._jobs if not queued.completions and queued.holder not in holders]

    def _take(self, holder: str, jobs: list[QueuedJob]) -> list[QueuedJob]:
        for queued in jobs:
            queued.holder = holder
        if jobs and self._pace is Pace.OVERDUE:
            self._pace = Pace.WHEN_IDLE
        elif jobs:
            self._has_progressed = True
        return jobs

    def _take_back_piece(self, worker: str, local: _LocalWorker) -> None:
        if local.piece_id is not None:
            self.give_back([queued for queued in local.piece if queued.holder == worker])
            local.piece_id = None
            local.piece = ()
            self.changed.notify()
