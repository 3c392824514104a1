import itertools
import weakref
from collections import Counter

from kit.runs import TRAINER, state
from rollswarm.node.records import Answer, Contribution, DiscardReason, Lease
from rollswarm.node.rollouts import admission, reputation
from rollswarm.node.rollouts.lease_table import LeaseTable
from rollswarm.node.rollouts.leases import MAX_ANSWER_AGE
from rollswarm.node.rollouts.plan import job_for, plan
from rollswarm.node.rollouts.reputation import Reputation, Reputations
from rollswarm.node.rollouts.throughput import UNTIMED_TIMEOUT
from rollswarm.node.rollouts.verification import GroupVerdict
from rollswarm.swarm.identity import Identity
from rollswarm.verify import Evidence, Tolerance

ANN, BOB, NEW = Identity(b"a" * 32), Identity(b"b" * 32), Identity(b"n" * 32)
GOOD = GroupVerdict(None, evidence=(Evidence((0.0,), (1.0,)),))
BAD = GroupVerdict(DiscardReason.WRONG_DICE, evidence=(Evidence((0.0,), (-1.0,)),))


def post(lease_table, step, groups, **training):
    now = state(groups_per_step=groups, **training)
    lease_table.open_step(step, plan(now, step), lambda slot: job_for(slot, [5], now.recipe.sampling, (1,)))


def lease_table_of(groups, steps=(1,), **training):
    """Ann and Bob have each delivered one group before, so they are proven and have a quota of two."""
    lease_table = LeaseTable(
        bytes(32), TRAINER, Reputations(Contribution(peer=worker.id, accepted=1) for worker in (ANN, BOB))
    )
    for step in steps:
        post(lease_table, step, groups, **training)
    return lease_table


def places(leases):
    return [(lease.open(Lease).slot.step, lease.open(Lease).slot.index) for lease in leases]


def answer(lease_table, worker, lease, now=1.0):
    return lease_table.receive(
        worker.id, lease.id, Answer(lease=lease.id, completions=()).sign(worker), (), now
    )


def conclude_all(lease_table, finding=GOOD, now=1.0):
    while delivery := lease_table.next_answer(now):
        lease_table.apply_verdict(delivery, finding, Tolerance(), now)


def test_workers_get_different_slots_and_a_step_comes_back_in_slot_order():
    lease_table = lease_table_of(4)
    first, second = lease_table.issue(ANN.id, 64, 0), lease_table.issue(BOB.id, 64, 0)
    assert (places(first), places(second)) == ([(1, 0), (1, 1)], [(1, 2), (1, 3)])
    for worker, leases in [(BOB, second), (ANN, first)]:
        for lease in reversed(leases):
            answer(lease_table, worker, lease)
            conclude_all(lease_table)
    assert [group.slot.index for group in lease_table.finish_step(1)] == [0, 1, 2, 3]


def test_a_pause_lends_nothing_keeps_its_answers_and_costs_no_quota():
    lease_table, much_later = lease_table_of(3), 100 * UNTIMED_TIMEOUT
    leases = lease_table.issue(ANN.id, 64, 0)
    lease_table.set_paused(True)
    assert [answer(lease_table, ANN, lease) for lease in leases] == [None, None]
    assert lease_table.issue(ANN.id, 64, much_later) == lease_table.issue(BOB.id, 64, much_later) == []
    lease_table.set_paused(False)
    conclude_all(lease_table, now=much_later)
    assert (
        lease_table.filled_count(1),
        lease_table.reputations[ANN.id].quota,
        lease_table.pending_credit.take(),
    ) == (2, 4, ())


def test_an_offer_holds_one_version_and_about_the_rows_asked_for():
    assert places(lease_table_of(4).issue(ANN.id, 1, 0)) == [(1, 0)]
    lease_table = lease_table_of(3, steps=(1, 2), max_lag=0)
    lease_table.issue(BOB.id, 64, 0)
    assert places(lease_table.issue(ANN.id, 64, 0)) == [(1, 2)]


def test_an_overdue_lease_is_repeated_exactly_and_the_slow_worker_may_still_fill_it():
    lease_table = lease_table_of(1)
    [slow] = lease_table.issue(ANN.id, 64, 0)
    assert lease_table.issue(BOB.id, 64, UNTIMED_TIMEOUT - 1) == []
    [spare] = lease_table.issue(BOB.id, 64, UNTIMED_TIMEOUT + 1)
    assert (spare.open(Lease).job, spare.open(Lease).slot) == (slow.open(Lease).job, slow.open(Lease).slot)
    assert answer(lease_table, ANN, slow, UNTIMED_TIMEOUT + 2) is None
    conclude_all(lease_table, now=UNTIMED_TIMEOUT + 2)
    assert answer(lease_table, BOB, spare) is DiscardReason.STALE
    assert [group.worker for group in lease_table.finish_step(1)] == [ANN.id]


def test_a_worker_that_asks_again_without_answering_is_no_longer_waited_for():
    lease_table = lease_table_of(2)
    assert places(lease_table.issue(ANN.id, 64, 0)) == [(1, 0), (1, 1)]
    assert places(lease_table.issue(ANN.id, 64, 1)) == [(1, 0)]
    assert places(lease_table.issue(BOB.id, 64, 2)) == [(1, 0), (1, 1)]


def test_nobody_answers_anothers_lease():
    lease_table = lease_table_of(1)
    [lease] = lease_table.issue(ANN.id, 64, 0)
    assert answer(lease_table, BOB, lease) is DiscardReason.STALE
    assert lease_table.next_answer(1) is None and lease_table.pending_credit.take() == ()


def test_a_failed_proof_frees_all_of_its_senders_slots_and_it_holds_nobody_up_again():
    lease_table = lease_table_of(2)
    lease, _ = lease_table.issue(ANN.id, 64, 0)
    answer(lease_table, ANN, lease)
    conclude_all(lease_table, BAD)
    assert answer(lease_table, ANN, lease) is DiscardReason.DUPLICATE
    assert places(lease_table.issue(BOB.id, 64, 2)) == [(1, 0), (1, 1)]
    assert lease_table.issue(ANN.id, 64, 2) == []
    assert len(lease_table.issue(ANN.id, 64, 10)) == 1 and not lease_table.reputations[ANN.id].is_trusted


def test_seven_good_two_stale_and_a_duplicate_are_counted_so_and_quota_recovers():
    lease_table = lease_table_of(9)
    late = lease_table.issue(ANN.id, 64, 0)
    for lease in lease_table.issue(BOB.id, 64, 100):
        answer(lease_table, BOB, lease, 101)
    conclude_all(lease_table, now=101)
    assert (lease_table.reputations[ANN.id].quota, lease_table.reputations[ANN.id].is_trusted) == (1, False)
    for lease in late:
        answer(lease_table, ANN, lease, 102)
    conclude_all(lease_table, now=102)
    sizes = []
    while leases := lease_table.issue(ANN.id, 64, 200):
        sizes.append(len(leases))
        assert [answer(lease_table, ANN, lease, 201) for lease in leases] == [None] * len(leases)
        conclude_all(lease_table, now=201)
        last = leases[-1]
    assert answer(lease_table, ANN, last) is DiscardReason.DUPLICATE
    assert sizes == [2, 4, 1] and lease_table.reputations[ANN.id].suspicion.rejections == 0
    credit = lease_table.pending_credit.take(lease_table.finish_step(1))
    assert Contribution(peer=ANN.id, accepted=7, rejected={"stale": 2, "duplicate": 1}) in credit


def test_a_newcomers_slot_also_goes_to_a_proven_worker_and_coming_second_still_proves_it():
    lease_table = lease_table_of(2)
    [trial] = lease_table.issue(NEW.id, 64, 0)
    leases = lease_table.issue(ANN.id, 64, 0)
    assert places([trial])[0] in places(leases)
    for lease in leases:
        answer(lease_table, ANN, lease)
    conclude_all(lease_table)
    assert answer(lease_table, NEW, trial) is None
    lease_table.finish_step(1)
    post(lease_table, 2, 8)
    assert lease_table.issue(NEW.id, 64, 1) == []
    conclude_all(lease_table)
    assert lease_table.pending_credit.take() == (Contribution(peer=NEW.id, rejected={"stale": 1}),)
    assert len(lease_table.issue(NEW.id, 64, 1)) == 2


def test_free_keys_together_get_a_bounded_share_of_leases_and_time_and_take_turns():
    """Ann is always at work. Fifty keys ask at every tick, one of them ten times, and send bad work."""
    lease_table, keys = lease_table_of(8), [Identity(bytes([100 + n]) * 32) for n in range(50)]
    leases, seconds, step, now = Counter(), Counter(), 1, 0.0
    while now < 300:
        for worker in (*keys, *[keys[0]] * 9, ANN):
            for lease in lease_table.issue(worker.id, 64, now):
                leases[worker] += 1
                answer(lease_table, worker, lease, now)
        for _ in range(8):
            if delivery := lease_table.next_answer(now):
                now += 0.1
                seconds[delivery.worker == ANN.id] += 0.1
                lease_table.apply_verdict(
                    delivery, GOOD if delivery.worker == ANN.id else BAD, Tolerance(), now
                )
                if delivery.worker != ANN.id:
                    lease_table.charge_untrusted_time(0.1, now)
                    lease_table.reputations.forget(delivery.worker)  # As if it came back under a new key.
        if lease_table.filled_count(step) == 8:
            lease_table.finish_step(step)
            post(lease_table, step := step + 1, 8)
        now += 0.01
    assert 0.15 * now < seconds[False] <= admission.UNTRUSTED_SHARE * now + admission.MAX_SAVED_SECONDS + 0.1
    assert leases.total() - leases[ANN] <= 0.25 * leases[ANN] + admission.BASE_LEASES_PER_SECOND * now
    assert max(leases[key] for key in keys) <= 2 * min(leases[key] for key in keys)
    assert step > 0.7 * now / 0.8


def test_silent_keys_cannot_keep_the_first_honest_worker_out():
    lease_table, fresh = (
        LeaseTable(bytes(32), TRAINER, Reputations()),
        (Identity(n.to_bytes(32)) for n in itertools.count(1)),
    )
    post(lease_table, 1, 4)
    crowd = [next(fresh) for _ in range(16)]
    for tick in range(40):
        crowd = [next(fresh) if lease_table.issue(key.id, 64, tick / 4) else key for key in crowd]
        for lease in lease_table.issue(NEW.id, 64, tick / 4):
            answer(lease_table, NEW, lease, tick / 4)
        conclude_all(lease_table, now=tick / 4)
    assert lease_table.filled_count(1) == 4


def test_no_number_of_strangers_pushes_out_a_worker_that_has_delivered(monkeypatch):
    monkeypatch.setattr(reputation, "MAX_NEW_WORKERS", 3)
    reputations = lease_table_of(1).reputations
    for number in range(10):
        reputations.store(f"stranger {number}", Reputation(largest_answer=1))
    assert reputations[ANN.id].is_trusted
    assert [reputations[f"stranger {number}"].largest_answer for number in range(10)] == [0] * 7 + [1] * 3


def test_nothing_of_an_expelled_worker_is_trained_on():
    lease_table = lease_table_of(2)
    first, second = lease_table.issue(ANN.id, 64, 0)
    answer(lease_table, ANN, first)
    conclude_all(lease_table)
    answer(lease_table, ANN, second)
    being_verified = lease_table.next_answer(1)
    lease_table.expel(ANN.id, committed=0)
    lease_table.apply_verdict(being_verified, GOOD, Tolerance(), 1)
    assert lease_table.filled_count(1) == 0 and places(lease_table.issue(BOB.id, 64, 2)) == [(1, 0), (1, 1)]
    assert lease_table.pending_credit.take() == (Contribution(peer=ANN.id, rejected={"banned": 2}),)


def test_a_slot_that_was_withheld_once_is_never_held_alone_again():
    lease_table = lease_table_of(1)
    lease_table.reputations.store(NEW.id, Reputation(quota=2, is_trusted=True))
    assert places(lease_table.issue(ANN.id, 64, 0)) == [(1, 0)] and not lease_table.issue(NEW.id, 64, 1)
    for worker in (BOB, NEW):
        assert places(lease_table.issue(worker.id, 64, UNTIMED_TIMEOUT + 1)) == [(1, 0)]


def test_an_idle_veteran_does_not_wait_for_a_key_that_has_only_just_been_proven():
    lease_table = lease_table_of(2)
    lease_table.reputations.store(NEW.id, Reputation(quota=2, is_trusted=True))
    lease_table.reputations[ANN.id].quota = 8
    lease_table.issue(BOB.id, 1, 0), lease_table.issue(NEW.id, 1, 0)
    lease_table.reputations[BOB.id].quota = 3
    assert places(lease_table.issue(ANN.id, 64, 0)) == [(1, 1)]


def test_an_answer_that_could_be_copied_from_a_published_step_proves_nobody():
    lease_table = lease_table_of(1, steps=(1, 2))
    [lease] = lease_table.issue(NEW.id, 64, 0)
    lease_table.finish_step(1)
    answer(lease_table, NEW, lease)
    conclude_all(lease_table)
    assert not lease_table.reputations[NEW.id].is_trusted


def test_a_worker_that_died_with_a_lease_does_not_pass_for_one_at_work():
    lease_table = lease_table_of(1)
    lease_table.issue(ANN.id, 64, 0)
    assert lease_table.has_busy_worker(1) and not lease_table.has_busy_worker(UNTIMED_TIMEOUT + 1)


def test_a_worker_that_says_what_it_holds_gets_its_next_batch_and_no_third():
    lease_table = lease_table_of(8)
    lease_table.reputations[ANN.id].quota = 32
    first = lease_table.issue(ANN.id, 4, 0)
    second = lease_table.issue(ANN.id, 4, 0, [lease.id for lease in first])
    assert (places(first), places(second)) == ([(1, 0), (1, 1)], [(1, 2), (1, 3)])
    assert lease_table.issue(ANN.id, 4, 0, [lease.id for lease in first + second]) == []
    assert lease_table.reputations[ANN.id].is_trusted


def test_a_verdict_that_waits_neither_makes_a_worker_overdue_nor_holds_back_its_leases():
    lease_table = lease_table_of(4)
    for now in (0, 1000):
        for lease in lease_table.issue(ANN.id, 64, now):
            answer(lease_table, ANN, lease, now + 1)
        assert lease_table.next_answer(now + 1, is_due=lambda _: False) is None
    assert lease_table.issue(BOB.id, 64, 2000) == [] and lease_table.reputations[ANN.id].is_trusted
    assert trusted_slots(lease_table, 2000) == [0, 1, 2, 3]


def trusted_slots(lease_table, now):
    """List the slots of the trusted workers' answers that wait for a verdict."""
    seen = []
    lease_table.next_answer(now, is_due=lambda pending: seen.append(pending.record.lease.slot.index))
    return sorted(seen)


def test_only_a_runs_sole_worker_gets_a_whole_step_unproven_and_one_verdict_vouches_for_the_rest():
    lease_table = LeaseTable(bytes(32), TRAINER, Reputations())
    post(lease_table, 1, 4)
    leases = lease_table.issue(NEW.id, 64, 0)
    assert len(leases) == 4 and len(lease_table.issue(BOB.id, 64, 0)) == 1
    for lease in leases:
        answer(lease_table, NEW, lease)
    assert not lease_table.next_answer(1).record.is_trusted
    lease_table.apply_verdict(lease_table.next_answer(1), GOOD, Tolerance(), 1)
    assert trusted_slots(lease_table, 1) == [1, 2, 3]


def test_slots_are_not_kept_for_ever_for_a_fast_worker_that_asks_and_takes_little():
    lease_table = lease_table_of(64)
    for worker, seconds in [(ANN, 0.01), (BOB, 2.0)]:
        lease_table.reputations[worker.id].throughput.record_answer(-seconds, 1, 0)
    lent = []
    for now in range(10):
        for lease in lease_table.issue(ANN.id, 2, now):
            answer(lease_table, ANN, lease, now + 0.01)
        lent.append(bool(lease_table.issue(BOB.id, 2, now + 0.5)))
    assert lent.index(True) == 7


def test_a_slot_that_a_ban_emptied_before_its_step_was_taken_is_lent_in_the_next_round():
    lease_table = lease_table_of(1)
    answer(lease_table, ANN, *lease_table.issue(ANN.id, 64, 0))
    conclude_all(lease_table)
    lease_table.expel(ANN.id, committed=0)
    lease_table.finish_step(1)
    post(lease_table, 1, 1)
    assert places(lease_table.issue(BOB.id, 64, 2)) == [(1, 0)]


def test_leases_of_committed_steps_are_forgotten_unless_they_may_yet_be_answered():
    lease_table = lease_table_of(2)
    answered, unanswered = lease_table.issue(ANN.id, 64, 0)
    answer(lease_table, ANN, answered)
    conclude_all(lease_table)
    gone, late = weakref.ref(answered), unanswered.id
    del answered
    lease_table.retire(1)
    assert gone() is None and list(lease_table._leases._recent) == [late]
    lease_table.retire(1 + MAX_ANSWER_AGE)
    assert not lease_table._leases._recent
