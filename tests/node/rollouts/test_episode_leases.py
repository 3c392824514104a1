"""Leasing the jobs of episodes: several at once, with shortened prompts, to the worker that has the cache."""

import pytest

from kit.runs import TRAINER, state
from rollswarm.node.records import (
    Answer,
    Completion,
    Contribution,
    Lease,
    Prefix,
    Row,
    build_rollout,
    pack_ids,
    sequences_of,
    with_whole_prompts,
)
from rollswarm.node.rollouts.lease_table import LeaseTable
from rollswarm.node.rollouts.plan import job_for, plan
from rollswarm.node.rollouts.reputation import Reputations
from rollswarm.node.rollouts.scheduler import CACHE_HOLDER_SECONDS
from rollswarm.node.rollouts.throughput import UNTIMED_TIMEOUT
from rollswarm.node.rollouts.verification import GroupVerdict
from rollswarm.swarm.errors import BadMessage
from rollswarm.swarm.identity import Identity
from rollswarm.verify import Evidence, Tolerance

ANN, BOB = Identity(b"a" * 32), Identity(b"b" * 32)
PROMPT = list(range(100, 140))
REPLY = Completion(tokens=pack_ids([7, 8]), proof=bytes(8))
SECOND_PROMPT = [*PROMPT, 7, 8, 9]


class Episodes:
    """A lease table with one slot of episodes, and two trusted workers."""

    def __init__(self):
        workers = (Contribution(peer=worker.id, accepted=1) for worker in (ANN, BOB))
        self.table, run = LeaseTable(bytes(32), TRAINER, Reputations(workers)), state(groups_per_step=1)
        self.table.open_step(
            1, plan(run, 1), lambda slot: job_for(slot, [5], run.recipe.sampling, (1,)), {"tasks"}
        )
        self.replies, self.jobs = [], []

    @property
    def slot(self):
        [slot] = self.table.unfinished_episodes()
        return slot

    def ask(self, *prompts):
        seeds = enumerate(prompts, 100 * len(self.jobs))
        rows = tuple(Row(prompt=pack_ids(prompt), sample=seed, limit=4) for seed, prompt in seeds)
        self.jobs.append(self.slot.first_job.model_copy(update={"rows": rows, "may_continue": True}))
        self.table.add_job(self.slot, self.jobs[-1], self.replies.append)
        return self.jobs[-1]

    def answer(self, worker, lease, now):
        completions = (REPLY,) * len(lease.open(Lease).job.rows)
        signed = Answer(lease=lease.id, completions=completions).sign(worker)
        self.table.receive(worker.id, lease.id, signed, completions, now)
        assert self.table.next_answer(now) is None, "it is no answer to a slot of one turn"
        if pending := self.table.next_answer(now, of_episodes=True):
            job = pending.record.lease.job
            rollouts = tuple(build_rollout(job, row, REPLY, bytes(8)) for row in job.rows)
            verdict = GroupVerdict(None, evidence=(Evidence((0.0,), (1.0,)),), rollouts=rollouts)
            self.table.apply_verdict(pending, verdict, Tolerance(), now)
        return pending

    def take_turn(self, worker, prompt, now=0.0):
        self.ask(prompt)
        [lease] = self.table.issue(worker.id, 8, now)
        return self.answer(worker, lease, now + 0.1)


def test_jobs_of_one_slot_go_to_different_workers_and_are_answered_in_any_order():
    episodes = Episodes()
    episodes.ask([1], [2])
    episodes.ask([3])
    [first], [second] = (episodes.table.issue(worker.id, 2, 0) for worker in (ANN, BOB))
    episodes.answer(BOB, second, 1)
    episodes.answer(ANN, first, 2)
    rollouts = [rollout for replies in episodes.replies for rollout in replies]
    assert [rollout.segments[0].tokens for rollout in rollouts] == [pack_ids([id_]) for id_ in (3, 1, 2)]
    assert [rollout.segments[1].origin for rollout in rollouts] == [(0, 0), (1, 0), (1, 1)]
    assert episodes.table.filled_count(1) == 0
    episodes.table.finish_episodes(episodes.slot, rollouts)
    assert episodes.table.finish_step(1)[0].workers == [BOB.id, ANN.id]


def test_a_lease_holds_only_what_is_new_and_evidence_holds_the_rest():
    episodes = Episodes()
    episodes.take_turn(ANN, PROMPT)
    known = sequences_of(episodes.jobs[0], [REPLY])
    job = episodes.ask(SECOND_PROMPT, [*PROMPT[:30], 1], [2, 3], PROMPT)
    [signed] = episodes.table.issue(ANN.id, 8, 1)
    lease = signed.open(Lease)
    assert lease.format == 2, "an earlier release must refuse it, and not read it as a short prompt"
    assert [row.prompt for row in lease.job.rows] == list(map(pack_ids, ([9], [1], [2, 3], PROMPT[-1:])))
    assert with_whole_prompts(lease.job, known) == job
    assert episodes.table.take_sequences(BOB.id, signed.id) == ()
    assert episodes.table.take_sequences(ANN.id, signed.id) == tuple(known.values())
    assert episodes.table.take_sequences(ANN.id, signed.id) == (), "a small request draws a large reply once"
    assert episodes.answer(ANN, signed, 2).signed_answer.whole_job == job
    too_long = Row(prompt=bytes(4), sample=0, limit=1, prefix=Prefix(sequence=next(iter(known)), length=43))
    for sequences, rows in [({}, lease.job.rows), (known, (too_long,))]:
        with pytest.raises(BadMessage, match="unknown, or too long"):
            with_whole_prompts(job.model_copy(update={"rows": rows}), sequences)


def test_a_worker_of_an_earlier_release_gets_whole_prompts():
    episodes = Episodes()
    episodes.take_turn(ANN, PROMPT)
    job = episodes.ask(SECOND_PROMPT)
    [lease] = (signed.open(Lease) for signed in episodes.table.issue(ANN.id, 8, 1, may_shorten=False))
    assert (lease.format, lease.job) == (1, job)


@pytest.mark.parametrize(("asker", "delay"), [(ANN, 0.0), (BOB, CACHE_HOLDER_SECONDS + 0.3)])
def test_the_next_turn_waits_for_the_worker_with_the_cache_but_not_for_long(asker, delay):
    episodes = Episodes()
    episodes.table.reputations[BOB.id].throughput.record_answer(-0.09, 1, 0)
    episodes.take_turn(ANN, PROMPT)
    episodes.ask(SECOND_PROMPT)
    assert episodes.table.issue(BOB.id, 8, 0.2) == []
    assert len(episodes.table.issue(asker.id, 8, 0.2 + delay)) == 1


def test_a_much_faster_worker_takes_an_episode_over_at_once():
    episodes = Episodes()
    episodes.table.reputations[BOB.id].throughput.record_answer(-0.01, 1, 0)
    episodes.take_turn(ANN, PROMPT)
    episodes.ask(SECOND_PROMPT)
    assert len(episodes.table.issue(BOB.id, 8, 0.2)) == 1


def test_a_late_answer_to_an_earlier_turn_never_fills_a_later_one():
    episodes, later = Episodes(), 2 * UNTIMED_TIMEOUT
    episodes.ask(PROMPT)
    [overdue] = episodes.table.issue(ANN.id, 8, 0)
    episodes.answer(BOB, *episodes.table.issue(BOB.id, 8, later), later)
    episodes.ask(SECOND_PROMPT)
    episodes.answer(ANN, overdue, later)
    assert len(episodes.replies) == 1 and episodes.slot.jobs[1].is_open


def test_episodes_that_an_expelled_worker_had_a_turn_in_start_again_and_take_no_earlier_lease():
    episodes = Episodes()
    job, before = episodes.ask(PROMPT), episodes.slot
    [for_bob] = episodes.table.issue(BOB.id, 8, 0)
    episodes.take_turn(ANN, [1, 2])
    episodes.table.expel(ANN.id, committed=0)
    assert episodes.slot is not before and episodes.slot.turns == []
    episodes.table.add_job(episodes.slot, job.model_copy(), episodes.replies.append)
    assert episodes.answer(BOB, for_bob, 1) is None and len(episodes.replies) == 1
