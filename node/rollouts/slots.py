"""The slots of the open steps: which are filled, and which leases the run counts on to fill the rest."""

import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from ..records import Answer, Group, Job, Lease, Rollout, SequenceIndex, Slot, Turn, sequences_of
from .leases import LeaseRecord

_MAX_LEASES_PER_JOB = 64

P = ParamSpec("P")
R = TypeVar("R")

OnVerified = Callable[[Sequence[Rollout]], None]
"""Takes the verified replies to a job of some episodes, as a rollout of one turn for each row."""


@dataclass(eq=False)
class JobState:
    """One job of a slot, and its leases. It is *open* until it has a verified answer."""

    slot: Slot
    job: Job
    policy_hash: bytes | None
    """The hash of the version that samples it."""
    records: dict[str, LeaseRecord] = field(default_factory=dict)
    """By worker, its latest lease."""
    is_open: bool = True
    is_contested: bool = False
    """Whether a trusted worker has failed to fill it. From then on nobody holds it alone."""
    doubtful_failures: int = 0
    """How many of its answers failed verification although they may be honest."""
    reserved_until: float = math.inf
    """Until when the scheduler may withhold it from slow workers, in favour of faster ones."""
    # The rest is for the jobs of episodes.
    number: int = 0
    """Its position among its slot's jobs."""
    on_verified: OnVerified | None = None
    is_in_step: bool = False
    """Whether this job and all before it hold the next turn of every episode that was going on."""
    shortened: tuple[Job, tuple[bytes, ...]] | None = None
    """The job with only what is new in its prompts, and the sequences that they continue."""
    cache_holder: str | None = None
    """The worker that generated the slot's last answer, and so may have the earlier turns in its KV cache."""
    kept_until: float = math.inf
    """Until when the scheduler keeps it for `cache_holder`."""

    @property
    def awaited(self) -> list[LeaseRecord]:
        """The leases that the run counts on to fill it."""
        return [record for record in self.records.values() if record.is_awaited]

    @property
    def trusted_holders(self) -> int:
        """The number of trusted workers that have a lease of it."""
        return sum(record.is_trusted for record in self.records.values())


@dataclass(eq=False)
class SlotState:
    """How far one slot has come. A slot that starts again gets a new state."""

    slot: Slot
    first_job: Job
    """Its only job or, with episodes, the one that it would have without them."""
    has_episodes: bool
    jobs: dict[int, JobState] = field(default_factory=dict)
    """By number: the open ones, and the one that was answered last, with which new workers can be tested."""
    job_count: int = 0
    turns: list[Turn] = field(default_factory=list)
    """The verified answers so far."""
    sequences: SequenceIndex = field(default_factory=SequenceIndex)
    group: Group | None = None
    """All of its rollouts, once they are verified and their episodes have ended."""


def _changes_slots(
    method: Callable[Concatenate["SlotTable", P], R],
) -> Callable[Concatenate["SlotTable", P], R]:
    """Make a method of `SlotTable` report that it changes the table."""

    @functools.wraps(method)
    def reporting(table: "SlotTable", *args: P.args, **kwargs: P.kwargs) -> R:
        table._on_change()
        return method(table, *args, **kwargs)

    return reporting


class SlotTable:
    """The owner of this trainer's slots. Others read their states, and change them through these methods.

    Each change calls `on_change`, which is the one place where the cached schedule is dropped. The exceptions
    are `reserved_until` and `kept_until`, which the scheduler keeps for itself.
    """

    def __init__(self, policy_hash_of: Callable[[int], bytes | None], on_change: Callable[[], None]) -> None:
        self.step_size = 1
        """The number of slots in a full step."""
        self._policy_hash_of = policy_hash_of
        self._on_change = on_change
        self._steps: dict[int, dict[int, SlotState]] = {}
        """By step, and then by the slot's index."""
        self._taken_steps: set[int] = set()
        """The steps whose groups have been handed over for training."""

    # Queries

    @property
    def head_step(self) -> int:
        """The earliest step, which the trainer waits for, or 0 if there is none."""
        return min(self._steps) if self._steps else 0

    def of_step(self, step: int) -> dict[int, SlotState]:
        """Return the slots of a step, by index."""
        return self._steps[step]

    def is_collecting(self, step: int) -> bool:
        """Return whether we have slots in this step, and have not handed them over for training."""
        return step in self._steps and step not in self._taken_steps

    def collecting(self) -> Iterator[SlotState]:
        """Yield the slots of the steps that are being collected, the earliest first."""
        for step in filter(self.is_collecting, sorted(self._steps)):
            yield from self._steps[step].values()

    def by_urgency(self) -> Iterator[JobState]:
        """Yield the jobs of the steps that are being collected, the earliest first."""
        return (job_state for state in self.collecting() for job_state in state.jobs.values())

    def open_job(self, lease: Lease) -> JobState | None:
        """Return the job that an answer to this lease would fill, or None if it needs no such answer."""
        state = self._find(lease.slot)
        job_state = state.jobs.get(lease.turn) if state else None
        if state is None or job_state is None or not job_state.is_open:
            return None
        # A lease from before its episodes started again may continue sequences that the group now lacks.
        is_same = job_state.job is lease.job if state.has_episodes else job_state.job == lease.job
        return job_state if is_same else None

    # Changes

    @_changes_slots
    def clear(self, step_size: int) -> None:
        """Forget every slot."""
        self.step_size = step_size
        self._steps = {}
        self._taken_steps = set()

    @_changes_slots
    def set_step(
        self, step: int, slots: Sequence[Slot], job_for: Callable[[Slot], Job], episodic: Container[str]
    ) -> None:
        """Make these the slots of `step`. Those that it has already keep their state."""
        before = self._steps.get(step, {})
        states = {
            slot.index: before.get(slot.index)
            or self._new_state(slot, job_for(slot), slot.source in episodic)
            for slot in slots
        }
        if states.keys() != before.keys() or not all(state.group for state in states.values()):
            self._taken_steps.discard(step)
        self._steps[step] = states
        self.step_size = max(self.step_size, len(states))

    @_changes_slots
    def mark_taken(self, step: int) -> None:
        """Stop collecting a step, whose groups have been handed over for training."""
        self._taken_steps.add(step)

    @_changes_slots
    def retire(self, committed: int) -> None:
        """Forget the slots up to step `committed`."""
        self._steps = {step: states for step, states in self._steps.items() if step > committed}
        self._taken_steps &= self._steps.keys()

    @_changes_slots
    def add_job(self, state: SlotState, job: Job, on_verified: OnVerified, *, is_in_step: bool) -> None:
        """Open a job that a slot's episodes have asked for."""
        state.jobs[state.job_count] = JobState(
            state.slot,
            job,
            self._policy_hash_of(state.slot.version),
            number=state.job_count,
            on_verified=on_verified,
            is_in_step=is_in_step,
            shortened=state.sequences.shorten(job),
            cache_holder=state.turns[-1].answer.signer if state.turns else None,
        )
        state.job_count += 1

    @_changes_slots
    def add_lease(self, state: JobState, record: LeaseRecord) -> None:
        """Attach a new lease to its job. If that has too many, drop the oldest that is not awaited."""
        records = state.records
        records[record.lease.worker] = record
        if len(records) > _MAX_LEASES_PER_JOB:
            del records[next(worker for worker, other in records.items() if not other.is_awaited)]

    @_changes_slots
    def set_awaited(self, record: LeaseRecord, is_awaited: bool) -> None:
        """Say whether the run counts on a lease to fill its job."""
        record.is_awaited = is_awaited

    @_changes_slots
    def give_up_on(self, record: LeaseRecord) -> None:
        """Stop counting on a lease whose worker is late or has failed. It may still be answered."""
        record.is_awaited = False
        if record.is_trusted and (state := self.open_job(record.lease)):
            state.is_contested = True

    @_changes_slots
    def count_doubtful_failure(self, state: JobState) -> None:
        """Count an answer that failed verification although it may be honest."""
        state.doubtful_failures += 1

    @_changes_slots
    def fill(self, job_state: JobState, answered: Group) -> None:
        """Give an open job its verified answer. That finishes its slot, or goes to the slot's episodes."""
        state = self._find(job_state.slot)
        assert state is not None
        [turn] = answered.turns
        state.turns.append(turn)
        job_state.is_open = False
        if job_state.on_verified is None:
            state.group = answered
            return
        state.jobs = {number: other for number, other in state.jobs.items() if other.is_open}
        state.jobs[job_state.number] = job_state
        state.sequences.add(sequences_of(job_state.job, Answer.decode(turn.answer.body).completions))
        job_state.on_verified(answered.replies_as_turn(len(state.turns) - 1))

    @_changes_slots
    def finish_episodes(self, state: SlotState, rollouts: Sequence[Rollout]) -> None:
        """Finish a slot whose episodes have all ended. No job that they have left open is needed."""
        temperature = state.first_job.temperature
        state.group = Group(
            slot=state.slot, temperature=temperature, turns=tuple(state.turns), rollouts=tuple(rollouts)
        )
        state.sequences = SequenceIndex()
        for job_state in state.jobs.values():
            job_state.is_open = False

    @_changes_slots
    def remove_worker(self, worker: str, committed: int) -> int:
        """Restart each slot after step `committed` in which the worker had a turn, and count those turns."""
        discarded_turns = 0
        for step, states in self._steps.items():
            for state in states.values() if step > committed else ():
                for job_state in state.jobs.values():
                    job_state.records.pop(worker, None)
                if turns := sum(turn.answer.signer == worker for turn in state.turns):
                    self.restart(state)
                    discarded_turns += turns
        return discarded_turns

    @_changes_slots
    def restart(self, state: SlotState) -> None:
        """Give a slot a new state, with no answer and no lease."""
        slot = state.slot
        self._steps[slot.step][slot.index] = self._new_state(slot, state.first_job, state.has_episodes)
        self._taken_steps.discard(slot.step)

    def _new_state(self, slot: Slot, job: Job, has_episodes: bool) -> SlotState:
        jobs = {} if has_episodes else {0: JobState(slot, job, self._policy_hash_of(slot.version))}
        return SlotState(slot, job, has_episodes, jobs)

    def _find(self, slot: Slot) -> SlotState | None:
        state = self._steps.get(slot.step, {}).get(slot.index)
        return state if state is not None and state.slot == slot else None
