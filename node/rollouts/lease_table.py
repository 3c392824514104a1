"""Which worker gets which slot, and whose answer is verified next. It does no I/O: time is an argument.

A slot goes through `LeaseTable.open_step`, `LeaseTable.issue`, `LeaseTable.receive`,
`LeaseTable.next_answer`, `LeaseTable.apply_verdict` and `LeaseTable.finish_step`, in that order.

A slot is never taken away from a worker. The run only stops counting on that worker, and issues the same job
to others too: at once if the worker is untrusted, as a backup where the schedule sees fit, and to everyone
once the lease is overdue. So a worker that withholds its answer delays a slot once at most. The first answer
that verifies fills the slot, and seeded sampling makes the tokens the same whoever sent it.

An untrusted worker is on *probation*: it gets few leases, and nothing waits for them. Its answer is verified
even if it comes second, since that is how it earns trust. A slot with episodes has many jobs, which come
from `LeaseTable.add_job`, and each is leased by itself.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence

from ...swarm.identity import Identity
from ...swarm.wire import KIB, Signed
from ...verify import Tolerance
from ..records import Completion, DiscardReason, Group, Job, Lease, Rollout, Slot
from .admission import Admission
from .credit import PendingCredit
from .leases import MAX_ANSWER_AGE, IssuedLeases, LeaseRecord, PendingAnswer
from .reputation import RecentWorkers, Reputations
from .scheduler import MAX_HELD, Scheduler, lateness
from .slots import JobState, OnVerified, SlotState, SlotTable
from .throughput import Forecast
from .verification import GroupVerdict

MAX_PROBATION_BACKLOG = 16
"""Once this many untrusted answers wait for a verdict, untrusted workers get no more leases."""
_MAX_QUEUED_UNTRUSTED = 4 * MAX_PROBATION_BACKLOG
"""Once this many wait, further untrusted answers are discarded."""
FIRST_BATCH = 8
"""The most leases that a run's only worker gets before it is trusted and timed."""
_ANSWER_BYTES_PER_ROW = 32
_ANSWER_BYTES_PER_TOKEN = 8


class LeaseTable:
    """One trainer's slots, the leases that it has issued for them, and the answers that await a verdict."""

    def __init__(
        self,
        run: bytes,
        trainer: Identity,
        reputations: Reputations,
        policy_hash_of: Callable[[int], bytes | None] = lambda version: None,
    ) -> None:
        self.reputations = reputations
        self.pending_credit = PendingCredit()
        self._is_paused = False
        self._signer = _LeaseSigner(run, trainer)
        self._admission = Admission()
        self._recent_workers = RecentWorkers()
        self._leases = IssuedLeases()
        self._scheduler = Scheduler(reputations, self._leases, self._recent_workers)
        self._slots = SlotTable(policy_hash_of, on_change=self._scheduler.invalidate)
        self._answers: list[PendingAnswer] = []
        """The answers that wait for a verdict, in the order of their arrival."""

    # Steps

    def clear(self, epoch: int, groups_per_step: int) -> None:
        """Forget every slot, lease and answer, in order to start on another plan."""
        self._discard(list(self._answers), DiscardReason.STALE)
        self._signer.epoch = epoch
        self._slots.clear(groups_per_step)
        self._leases.clear()

    def open_step(
        self, step: int, slots: Sequence[Slot], job_for: Callable[[Slot], Job], episodic: Container[str] = ()
    ) -> None:
        """Make these our slots of `step`. Those that were ours already keep their leases and groups.

        `episodic` names the sources whose slots get their jobs from `add_job`.
        """
        self._slots.set_step(step, slots, job_for, episodic)

    def filled_count(self, step: int) -> int:
        """Count the slots of `step` that have all their rollouts."""
        return sum(state.group is not None for state in self._slots.of_step(step).values())

    def verified_groups(self, step: int) -> dict[int, Group]:
        """Return the finished groups of `step`, by the index of their slots."""
        states = self._slots.of_step(step)
        return {index: state.group for index, state in states.items() if state.group}

    def finish_step(self, step: int) -> list[Group]:
        """Stop collecting a filled step, and return its groups in slot order.

        They stay in the table, in case the round fails.
        """
        self._slots.mark_taken(step)
        return list(self.verified_groups(step).values())

    def retire(self, committed: int) -> None:
        """Forget the slots up to step `committed`, and their leases unless those may yet be answered."""
        self._slots.retire(committed)
        self._leases.retire(committed)

    @property
    def head_step(self) -> int:
        """The earliest step that is not retired, or 0 if there is none."""
        return self._slots.head_step

    def set_paused(self, is_paused: bool) -> None:
        """Issue no leases while the run is paused. Those that are out may still be answered."""
        self._is_paused = is_paused

    def close(self) -> None:
        """Discard the answers that still wait for a verdict, because the run has ended."""
        self._discard(list(self._answers), DiscardReason.STALE)

    # Episodes

    def unfinished_episodes(self) -> Iterator[SlotState]:
        """Yield the slots whose episodes have yet to end, the most urgent first."""
        return (state for state in self._slots.collecting() if state.has_episodes and state.group is None)

    def add_job(
        self, state: SlotState, job: Job, on_verified: OnVerified, *, is_in_step: bool = False
    ) -> None:
        """Offer workers a job of a slot's episodes. `on_verified` gets its replies once they have passed."""
        self._slots.add_job(state, job, on_verified, is_in_step=is_in_step)

    def finish_episodes(self, state: SlotState, rollouts: Sequence[Rollout]) -> None:
        """Fill a slot with its episodes, which have all ended."""
        self._slots.finish_episodes(state, rollouts)

    def restart_episodes(self, state: SlotState) -> None:
        """Discard what a slot's unfinished episodes have come to, so that they can be played again."""
        for turn in state.turns:
            self.pending_credit.count_refusal(turn.answer.signer, DiscardReason.STALE)
        self._slots.restart(state)

    def is_in_step(self, lease: Lease) -> bool:
        """Return whether a lease is for an open job of episodes that have all taken each turn together."""
        state = self._slots.open_job(lease)
        return state is not None and state.is_in_step

    def take_sequences(self, worker: str, lease_id: bytes) -> tuple[bytes, ...]:
        """Return the sequences that one of a worker's leases continues. Only the first call gets them."""
        record = self._leases.find(worker, lease_id)
        if record is None or record.has_sent_sequences:
            return ()
        record.has_sent_sequences = True
        return record.sequences

    # Workers

    def active_workers(self, now: float) -> set[str]:
        """Return the workers that asked for work lately, or that the run is counting on."""
        return {*self._recent_workers.active(now), *self._leases.busy_workers()}

    def has_trusted_worker(self, now: float, besides: str | None = None) -> bool:
        """Return whether any active worker, other than `besides`, is trusted."""
        return any(self.reputations[worker].is_trusted for worker in self.active_workers(now) - {besides})

    def has_busy_worker(self, now: float) -> bool:
        """Return whether a trusted worker is at work for us, and not overdue."""
        return len(self._leases.busy_workers()) > len(self._leases.overdue_workers(now))

    def has_live_worker(self, now: float) -> bool:
        """Return whether any worker has asked for work lately, or is at work and not overdue."""
        return bool(self._recent_workers.active(now)) or self.has_busy_worker(now)

    def expel(self, worker: str, committed: int) -> None:
        """Forget a worker that has lost its right to work, and its groups of the steps after `committed`."""
        self._discard(self._answers_of(worker), DiscardReason.BANNED)
        if discarded_turns := self._slots.remove_worker(worker, committed):
            self.pending_credit.count_refusal(worker, DiscardReason.BANNED, discarded_turns)
        self._leases.pop_outstanding(worker)
        self._recent_workers.forget(worker)
        self.reputations.forget(worker)

    # Issuing leases

    def issue(
        self, worker: str, rows: int, now: float, holding: Sequence[bytes] = (), *, may_shorten: bool = True
    ) -> list[Signed]:
        """Issue leases of one version for about `rows` rows, or none if there is no work for this worker.

        `holding` names the leases that the worker is still at work on. It has lost any others that it owes.
        `may_shorten` says whether it understands prompts that leave out an episode's earlier turns.
        """
        self._recent_workers.note_request(worker, now)
        found = (self._leases.find(worker, lease_id) for lease_id in set(holding))
        in_progress = [record for record in found if record and not record.is_answered]
        overdue_workers = self._leases.overdue_workers(now)
        if not set(in_progress).issuperset(self._leases.outstanding(worker)):
            self._time_out(worker)
        for overdue_worker in overdue_workers:
            self._time_out(overdue_worker)

        reputation = self.reputations[worker]
        reputation.takes_prefixes = may_shorten
        reputation.extra_leases = len(in_progress) - len(self._leases.outstanding(worker))
        if self._is_paused or now < reputation.backoff_until or not any(self._slots.by_urgency()):
            return []
        if reputation.is_trusted:
            records = self._issue_scheduled(worker, rows, in_progress, now)
        else:
            records = self._issue_on_probation(worker, rows, in_progress, now)
        if not records:
            return []

        answer_bytes = max(_max_answer_bytes(record.lease.job) for record in records)
        reputation.largest_answer = max(reputation.largest_answer, answer_bytes)
        if not in_progress:
            reputation.throughput.busy_since = now
        self.reputations.store(worker, reputation)
        return [record.signed for record in records]

    def _issue_scheduled(
        self, worker: str, rows: int, in_progress: list[LeaseRecord], now: float
    ) -> list[LeaseRecord]:
        """Issue the leases that the schedule chooses for a trusted worker, and count on them."""
        schedule = self._scheduler.schedule(self._slots, now)
        workload = schedule.workload(worker, len(in_progress), now)
        limit = self._lease_limit(worker, rows, workload.owed, now)
        own_jobs = {record.lease.job.key for record in in_progress}
        states = _within(rows, schedule.choose(worker, workload, limit, own_jobs, now))
        if not states:
            return [
                self._issue_one(state, worker, workload.forecast(1, 1, now), 1, now)
                for state in schedule.choose_for_retiming(workload, now)
            ]

        self._give_up_on_late_holders(states, now)
        load = workload.owed + len(states)
        records = [
            self._issue_one(state, worker, workload.forecast(nth, len(states), now), load, now)
            for nth, state in enumerate(states, 1)
        ]
        for state, record in zip(states, records, strict=True):
            self._slots.set_awaited(record, not state.is_contested)
        self._leases.add_outstanding(worker, records)
        self._admission.on_trusted_leases(len(records))
        return records

    def _lease_limit(self, worker: str, rows: int, owed: int, now: float) -> int:
        """Return how many more leases a trusted worker may get: one batch, beside the one that it runs."""
        sizes = [len(state.job.rows) for state in itertools.islice(self._slots.by_urgency(), rows)]
        batch = max(rows * len(sizes) // sum(sizes), 1)
        quota = MAX_HELD if self._is_only_worker(worker, now) else self.reputations[worker].quota
        return min(batch, min(2 * batch, quota, MAX_HELD) - owed)

    def _give_up_on_late_holders(self, states: list[JobState], now: float) -> None:
        """Stop counting on the late leases of slots that another worker is about to get. That costs quota."""
        late = [record for state in states for record in state.awaited if lateness(record, now) > 0]
        for record in late:
            self._slots.give_up_on(record)
        for holder in {record.lease.worker for record in late}:
            self.reputations[holder].halve_quota()

    def _issue_on_probation(
        self, worker: str, rows: int, in_progress: list[LeaseRecord], now: float
    ) -> list[LeaseRecord]:
        """Issue leases to an untrusted worker, if it is its turn and its earlier work has been verified."""
        backlog = self._untrusted_answers()
        if in_progress or any(answer.worker == worker for answer in backlog):
            return []
        self._admission.join_queue(worker, now)
        if not self._admission.try_admit(worker, MAX_PROBATION_BACKLOG - len(backlog), now):
            return []
        states = self._probation_slots(worker, rows, now)
        return [self._issue_one(state, worker, Forecast.untimed(now), len(states), now) for state in states]

    def _probation_slots(self, worker: str, rows: int, now: float) -> list[JobState]:
        """Choose one slot for an untrusted worker, or a batch if the run has nobody else."""
        wanted = self._scheduler.schedule(self._slots, now).wanted
        if wanted and self._is_only_worker(worker, now) and not self.reputations[worker].suspicion.rejections:
            batch = min(max(rows // len(wanted[0].job.rows), 1), FIRST_BATCH)
            return _within(
                rows, [state for state in wanted if state.slot.step == wanted[0].slot.step][-batch:]
            )
        candidates = wanted
        if not wanted and not self._answers_of(worker):  # All are spoken for, but any will do as a test.
            candidates = list(self._slots.by_urgency())[-self._slots.step_size :]
        if self.has_trusted_worker(now):  # Take the least urgent slot, which they reach last.
            candidates = candidates[::-1]
        return [min(candidates, key=lambda state: len(state.records))] if candidates else []

    def _issue_one(
        self, state: JobState, worker: str, forecast: Forecast, worker_load: int, now: float
    ) -> LeaseRecord:
        reputation = self.reputations[worker]
        job, sequences = state.shortened if state.shortened and reputation.takes_prefixes else (state.job, ())
        lease, signed = self._signer.sign(state, worker, job)
        record = LeaseRecord(lease, signed, now, forecast, worker_load, reputation.is_trusted, sequences)
        self._leases.add(record)
        self._slots.add_lease(state, record)
        return record

    def _is_only_worker(self, worker: str, now: float) -> bool:
        """Return whether no other worker is active or has had work accepted. It then needs no quota."""
        return not self.reputations.has_other_established_worker(worker) and self.active_workers(now) == {
            worker
        }

    def _time_out(self, worker: str) -> None:
        """Stop counting on a worker that lost a lease or is overdue, and put it back on probation."""
        records = self._leases.pop_outstanding(worker)
        for record in records:
            self._slots.give_up_on(record)
        if records:
            self.reputations[worker].revoke_trust()

    # Receiving answers

    def receive(
        self, worker: str, lease: bytes, answer: Signed, completions: tuple[Completion, ...], now: float
    ) -> DiscardReason | None:
        """Queue the answer to the lease with id `lease` for its verdict, or return why it will get none."""
        record = self._leases.find(worker, lease)
        if record is None:  # It was never this worker's, or was issued before a restart.
            return DiscardReason.STALE
        if record.is_answered:
            self.pending_credit.count_refusal(worker, DiscardReason.DUPLICATE)
            return DiscardReason.DUPLICATE

        # The worker is timed on receipt, so that its throughput and its quota never depend on our backlog.
        reputation = self.reputations[worker]
        reputation.throughput.record_answer(record.issued_at, record.worker_load, now)
        record.is_trusted = record.is_trusted or reputation.is_trusted
        self._leases.mark_answered(record)

        is_late = not self._slots.is_collecting(record.lease.slot.step)
        pending = PendingAnswer(record, answer, completions, is_late)
        is_crowded_out = not record.is_trusted and len(self._untrusted_answers()) >= _MAX_QUEUED_UNTRUSTED
        if is_crowded_out or not self._deserves_verdict(pending):
            self.pending_credit.count_refusal(worker, DiscardReason.STALE)
            return DiscardReason.STALE
        self._answers.append(pending)
        self._slots.set_awaited(record, record.is_trusted)
        return None

    def next_answer(
        self,
        now: float,
        newest_version: float = math.inf,
        is_due: Callable[[PendingAnswer], bool] = lambda answer: True,
        *,
        of_episodes: bool = False,
    ) -> PendingAnswer | None:
        """Return the answer to verify next, which stays queued until `apply_verdict`.

        That is an untrusted worker's if their share of our time allows, and otherwise the trusted one of the
        earliest slot for which `is_due` holds. Answers of a version after `newest_version` wait. It is
        one to an episode's job with `of_episodes`, and otherwise one to a slot of a single turn.
        """
        useless = [answer for answer in self._answers if not self._deserves_verdict(answer)]
        self._discard(useless, DiscardReason.STALE)
        answers = [
            answer
            for answer in self._answers
            if answer.record.lease.slot.version <= newest_version
            and answer.record.lease.job.may_continue == of_episodes
        ]
        untrusted = next((answer for answer in answers if not answer.record.is_trusted), None)
        if untrusted and (self._admission.may_verify(now) or not self.has_trusted_worker(now)):
            return untrusted
        trusted = (answer for answer in answers if answer.record.is_trusted and is_due(answer))
        return min(trusted, key=_slot_order, default=None)

    def _answers_of(self, worker: str) -> list[PendingAnswer]:
        return [answer for answer in self._answers if answer.worker == worker]

    def _untrusted_answers(self) -> list[PendingAnswer]:
        return [answer for answer in self._answers if not answer.record.is_trusted]

    def _deserves_verdict(self, answer: PendingAnswer) -> bool:
        """Return whether the answer could fill its slot, or could earn its worker trust."""
        lease = answer.record.lease
        if self.is_open(lease):
            return True
        is_recent = lease.slot.step + MAX_ANSWER_AGE >= self._slots.head_step
        return is_recent and not self.reputations[answer.worker].is_trusted

    def _discard(self, answers: list[PendingAnswer], refusal: DiscardReason) -> None:
        for answer in answers:
            self._answers.remove(answer)
            self._slots.set_awaited(answer.record, False)
            self.pending_credit.count_refusal(answer.worker, refusal)

    # Acting on verdicts

    def apply_verdict(
        self, answer: PendingAnswer, verdict: GroupVerdict, tolerance: Tolerance, now: float
    ) -> None:
        """Act on a verdict: fill the slot or free it, and update the worker's reputation."""
        if answer not in self._answers:  # Its worker was expelled meanwhile, or the plan changed.
            return
        record = answer.record
        has_failed = verdict.discard_reason is not None
        reputation = self.reputations[answer.worker]
        if has_failed or not answer.is_late:  # A late answer may be a copy, so it earns nothing.
            reputation.record_verdict(answer.signed_answer, verdict, tolerance, now)
        self.reputations.store(answer.worker, reputation)

        if not has_failed and self.is_open(record.lease):
            self._answers.remove(answer)
            self.fill(record.lease, verdict.to_group(record.lease, answer.signed_answer))
        else:
            self._discard([answer], verdict.discard_reason or DiscardReason.STALE)

        if has_failed:
            self._on_failed_verification(answer, verdict)
        elif reputation.is_trusted and not record.is_trusted:  # This verdict vouches for its other answers.
            for other in self._answers_of(answer.worker):
                other.record.is_trusted = True
                self._slots.set_awaited(other.record, True)

    def _on_failed_verification(self, answer: PendingAnswer, verdict: GroupVerdict) -> None:
        """Stop counting on any of the worker's leases, and note if the job itself may be at fault."""
        worker = answer.worker
        queued = [other.record for other in self._answers_of(worker)]
        for record in (answer.record, *self._leases.outstanding(worker), *queued):
            self._slots.give_up_on(record)
            record.is_trusted = False
        # Sampling is deterministic, so an honest worker would fail this job again.
        may_be_honest = verdict.evidence and (
            not verdict.rejected or self.reputations.has_accepted_work(worker)
        )
        if may_be_honest and (state := self._slots.open_job(answer.record.lease)):
            self._slots.count_doubtful_failure(state)

    def charge_untrusted_time(self, seconds: float, now: float) -> None:
        """Count time that was spent on an untrusted worker, unless there was nobody else to spend it on."""
        if self.has_trusted_worker(now):
            self._admission.charge_seconds(seconds)

    def is_open(self, lease: Lease) -> bool:
        """Return whether the lease's job still needs an answer."""
        return self._slots.open_job(lease) is not None

    def is_disputed(self, lease: Lease, now: float) -> bool:
        """Return whether possibly honest answers to the job failed, and no other worker may do better."""
        state = self._slots.open_job(lease)
        if state is None:
            return False
        retries = 1 if self.has_trusted_worker(now) else 0
        return state.doubtful_failures > retries

    def fill(self, lease: Lease, group: Group) -> None:
        """Give the lease's job a verified answer, if it is still open."""
        if (state := self._slots.open_job(lease)) is not None:
            self._slots.fill(state, group)


class _LeaseSigner:
    """The maker of a trainer's numbered, signed leases."""

    def __init__(self, run: bytes, trainer: Identity) -> None:
        self.epoch = 0
        self._run = run
        self._trainer = trainer
        self._serial = 0

    def sign(self, state: JobState, worker: str, sent_job: Job) -> tuple[Lease, Signed]:
        """Make a lease with whole prompts, and return it with its signed form, which holds `sent_job`."""
        self._serial += 1
        lease = Lease(
            run=self._run,
            epoch=self.epoch,
            worker=worker,
            serial=self._serial,
            slot=state.slot,
            turn=state.number,
            job=state.job,
            policy_hash=state.policy_hash,
        )
        has_prefixes = any(row.prefix for row in sent_job.rows)
        sent = lease.model_copy(
            update={"job": sent_job, "format": Lease.NEWEST_FORMAT if has_prefixes else 1}
        )
        return lease, sent.sign(self._trainer)


def _within(rows: int, states: list[JobState]) -> list[JobState]:
    """Return the first jobs that have at most `rows` rows together, and at least one job."""
    totals = itertools.accumulate(len(state.job.rows) for state in states)
    return states[: max(sum(total <= rows for total in totals), 1)]


def _max_answer_bytes(job: Job) -> int:
    return KIB + sum(_ANSWER_BYTES_PER_ROW + _ANSWER_BYTES_PER_TOKEN * row.limit for row in job.rows)


def _slot_order(answer: PendingAnswer) -> tuple[int, int]:
    slot = answer.record.lease.slot
    return slot.step, slot.index
