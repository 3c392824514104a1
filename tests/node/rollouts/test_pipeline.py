"""Nobody idles, and nothing is done twice unless a worker is late: the real lease table in virtual time."""

import pytest

from kit.pipeline import Pipeline, Worker
from rollswarm.node.rollouts.scheduler import Scheduler


def batching():
    """Eight groups cost it 6 s together, and 17 one at a time."""
    return Worker(0.55, batch=8, overhead=1.6)


def generated(workers):
    return sum(sum(worker.batches) for worker in workers)


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_lone_worker_gets_each_step_whole_and_once(max_lag):
    pipeline = Pipeline([worker := batching()], groups=8, max_lag=max_lag, learning=8)
    pipeline.run(4)
    assert worker.batches == [8] * (4 + max_lag) and pipeline.lease_table.pending_credit.take() == ()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 4])
def test_groups_that_take_many_minutes_each_are_all_accepted_in_the_end(workers):
    pipeline = Pipeline([Worker(600, asks_for=1) for _ in range(workers)], groups=8)
    pipeline.run(1, patience=10_000)
    assert pipeline.run(2, patience=10_000) > 0.7 * workers / 600


def test_thirty_two_workers_deliver_thirty_two_times_as_much():
    pipeline = Pipeline(workers := [Worker(2, asks_for=8) for _ in range(32)], groups=64)
    pipeline.run(3)
    assert pipeline.run(6) > 0.95 * 32 / 2
    assert not any(worker.lapses for worker in workers)


@pytest.mark.parametrize("max_lag", [0, 1])
def test_steadily_slow_workers_add_their_speed_and_are_never_overdue(max_lag):
    slow = [Worker(20, asks_for=8) for _ in range(4)]
    pipeline = Pipeline([Worker(2, asks_for=8), *slow], groups=64, max_lag=max_lag)
    pipeline.run(1)
    assert pipeline.run(2) > 1.25 / 2
    assert all(pipeline.accepted[worker] > 5 and not worker.lapses for worker in slow)


def test_a_slow_worker_that_came_first_holds_no_step_back_and_gets_work_accepted():
    pipeline = Pipeline([slow := Worker(20, asks_for=32)], groups=64)
    pipeline.join(Worker(2, asks_for=32))
    assert pipeline.run(1) > 1 / 2 and pipeline.accepted[slow] > 2


def test_equal_workers_split_a_step_and_repeat_none_of_it():
    pipeline = Pipeline(workers := [batching(), batching()], groups=8, max_lag=0)
    pipeline.run(4)
    before = generated(workers)
    pipeline.run(6)
    assert generated(workers) - before == 6 * 8
    assert {size for worker in workers for size in worker.batches[-6:]} <= {3, 4, 5}


def test_a_slow_worker_that_stalls_holds_a_step_back_by_the_fast_ones_pace_not_its_own():
    pipeline = Pipeline([Worker(2), slow := Worker(20)], groups=32, max_lag=0)
    pipeline.run(2)
    quota, slow.seconds = (reputation := pipeline.lease_table.reputations[pipeline.keys[slow].id]).quota, 1e6
    assert 32 / pipeline.run(1) < (32 + 3) * 2
    assert reputation.quota <= quota // 2


def test_a_worker_that_was_too_slow_for_any_slot_gets_work_once_it_is_fast():
    pipeline = Pipeline([Worker(1), other := Worker(1)], groups=8, max_lag=0)
    pipeline.run(2)
    reputation = pipeline.lease_table.reputations[pipeline.keys[other].id]
    for _ in range(8):
        reputation.throughput.record_answer(
            reputation.throughput.busy_since, 1, reputation.throughput.busy_since + 10
        )
    reputation.throughput.busy_since, before = pipeline.now, len(other.batches)
    pipeline.run(4)
    assert len(other.batches) == before
    pipeline.run(12)
    before = pipeline.accepted[other]
    pipeline.run(4)
    assert pipeline.accepted[other] - before >= 12


def test_a_cached_schedule_always_wants_the_slots_that_nobody_is_counted_on_to_fill(monkeypatch):
    schedule_of, schedules = Scheduler.schedule, []

    def checked(scheduler, slots, now):
        schedules.append(schedule_of(scheduler, slots, now))
        expected = [state for state in slots.by_urgency() if state.is_open and not state.awaited]
        assert schedules[-1].wanted == expected
        return schedules[-1]

    monkeypatch.setattr(Scheduler, "schedule", checked)
    pipeline = Pipeline([Worker(1), batching(), stalling := Worker(2)], groups=8)
    pipeline.run(2)
    stalling.seconds = 1e6
    pipeline.run(4)
    assert len(set(schedules)) < len(schedules) / 2
