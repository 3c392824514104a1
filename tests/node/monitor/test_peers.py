"""Conditions, alerts and health, from made-up moments."""

import time
from dataclasses import replace

import pytest

from kit.moments import GB, OTHER, SECOND, STEP, TRAINER, WORKER, commit, moment, report, seen, steps, verdict
from rollswarm.node.monitor.alerts import find_alerts
from rollswarm.node.monitor.health import assess_health
from rollswarm.node.monitor.moment import seconds_per_step, seconds_since_step
from rollswarm.node.monitor.peers import build_peers
from rollswarm.node.monitor.trainers import build_trainers
from rollswarm.node.records import Contribution, DiscardReason
from rollswarm.node.report.live import Disk, LiveReports
from rollswarm.node.report.status import PeerStatus
from rollswarm.node.run.protocol import Profile
from rollswarm.node.run.state import BY_THE_OWNER

OF_OFFERS = {"unverified", "wrong_question", "unusable", "flat", "unlikely"}


def row(moment, peer=WORKER):
    return next(row for row in build_peers(moment, private=True).peers if row.id == peer)


def credit(**rejected):
    return (Contribution(peer=WORKER, rejected=rejected), Contribution(peer=OTHER, accepted=8))


@pytest.mark.parametrize(
    ("status", "condition"),
    [
        ({}, "working"),
        ({"owes": 0, "since_answer": 3}, "working"),
        ({"owes": 0, "since_answer": 30}, "idle"),
        ({"owes": 0, "behind": 9}, "idle"),
        ({"behind": 3}, "working"),
        ({"behind": 4}, "out_of_date"),
        ({"is_ready": False, "owes": 0, "since_heard": None}, "out_of_date"),
        ({"seconds_a_group": 2.9}, "working"),
        ({"seconds_a_group": 3.1}, "slow"),
        ({"is_overdue": True, "since_heard": 5, "since_answer": 3600}, "slow"),
        ({"is_connected": False}, "unreachable"),
        ({"since_heard": 61}, "unreachable"),
        ({"failing": "wrong_dice"}, "dishonest"),
        ({"failing": "wrong_dice", "is_connected": False}, "dishonest"),
    ],
)
def test_a_worker_status_decides_the_condition_and_never_the_counts(status, condition):
    found = row(moment(report(seen(**status))))
    assert (found.condition, found.accepted, found.rejected) == (condition, 7, {"stale": 2})


def test_a_worker_is_unreachable_only_where_a_report_would_have_named_it():
    assert row(moment(report())).condition == "unreachable"
    assert row(moment(report(left_out=1))).condition == "unknown"
    assert row(moment(report(step=STEP - 1), recent=steps(contributions=credit()))).condition == "working"
    assert row(moment(report(), finished=True)).condition == "unknown"
    assert row(replace(moment(), live_reports=None)).condition == "unknown"
    both = LiveReports({TRAINER: report(seen(is_connected=False)), SECOND: report(seen())})
    found = row(replace(moment(), live_reports=both))
    assert (found.condition, found.seen_by, both.workers_at_work) == ("working", [SECOND], 2)


@pytest.mark.parametrize(
    ("accepted", "rejected", "banned", "condition"),
    [
        (7, {}, BY_THE_OWNER, "banned"),
        (7, {}, "wrong_weights", "dishonest"),
        (0, {"malformed": 1}, None, "dishonest"),
        (0, {"stale": 50, "inconclusive": 2}, None, "unknown"),
    ],
)
def test_the_ledger_alone_tells_cheats_from_the_late_and_the_banned(accepted, rejected, banned, condition):
    stopped = replace(
        moment(worker=PeerStatus(WORKER, "worker", accepted, rejected, banned)), live_reports=None
    )
    assert row(stopped).condition == condition


def test_a_newcomer_is_listed_with_its_claims_and_every_reason_is_explained():
    profile = Profile(name="ada", version=9, policy_hash=b"\xab" * 32)
    live = moment(report(seen(SECOND, profile=profile)), worker=PeerStatus(WORKER, "worker", 7, {"novel": 1}))
    found = row(live, SECOND)
    assert (found.accepted, found.claims.name, found.claims.policy_hash) == (0, "ada", "ab" * 32)
    assert build_peers(live, private=False).reasons.keys() == {*DiscardReason, "novel"} - OF_OFFERS
    assert [(row.version, row.workers) for row in build_trainers(live, private=False).spread] == [(9, 1)]


def test_the_trainers_page_calls_the_same_versions_current_as_the_peers_page():
    allowed = STEP - build_trainers(moment(), private=False).oldest_current_version
    assert row(moment(report(seen(behind=allowed)))).condition == "working"
    assert row(moment(report(seen(behind=allowed + 1)))).condition == "out_of_date"
    assert build_trainers(moment(step=1), private=False).oldest_current_version == 0


def test_addresses_and_a_nodes_own_words_are_for_the_private_view_only():
    own = LiveReports(
        {TRAINER: report(seen(), waited=99, disk=Disk(free=1, total=GB))},
        addresses={WORKER: "/ip4/192.0.2.1/tcp/1"},
        me=TRAINER,
        doing="waiting (/ip4/192.0.2.1/tcp/1)",
    )
    live = replace(moment(), live_reports=own)
    for panel in (build_peers, build_trainers):
        assert "192.0.2.1" in panel(live, private=True).model_dump_json()
        assert "192.0.2.1" not in panel(live, private=False).model_dump_json()
    assert len(found := find_alerts(live)) == 2 and "192.0.2.1" not in f"{found}{assess_health(live, found)}"


def played(figures=(), **counts):
    """Steps in which all 16 rollouts were episodes."""
    return steps(
        **{f"episodes/{name}": count for name, count in {"count": 16, **counts}.items()}, **dict(figures)
    )


BROKEN = played({"reward_failures": 1, "invalid_rewards": 3}, environment_failed=3)
TROUBLES = {
    "failing_environment": ("troubled", lambda **status: moment(recent=BROKEN, **status)),
    "failing_tools": (
        "troubled",
        lambda **status: moment(recent=played(tool_calls=4, tool_failures=3), **status),
    ),
    "no_step": ("stalled", lambda **status: moment(report(seen(), waited=31), **status)),
    "no_quorum": (
        "stalled",
        lambda **status: moment(report(seen(), has_quorum=False, waited=99), **status),
    ),
    "no_signal": ("troubled", lambda **status: moment(recent=steps(flat_share=1), **status)),
    "failing_reward": ("troubled", lambda **status: moment(recent=steps(reward_failures=1), **status)),
    "refusals": (
        "troubled",
        lambda **status: moment(recent=steps(contributions=credit(wrong_dice=2)), **status),
    ),
    "late_worker": (
        "training",
        lambda **status: moment(recent=steps(contributions=credit(stale=9)), **status),
    ),
    "filling_disk": ("troubled", lambda **status: replace(moment(**status), disk=(GB // 2, 100 * GB))),
}


@pytest.mark.parametrize("kind", TROUBLES)
def test_each_trouble_raises_its_own_alert_unless_a_pause_or_the_end_makes_it_moot(kind):
    state, troubled = TROUBLES[kind]
    assert verdict(troubled()) == (state, [kind])
    assert verdict(troubled(paused=True))[1] == [kind] * (kind in ("no_quorum", "filling_disk"))
    assert verdict(troubled(finished=True)) == ("finished", [])


@pytest.mark.parametrize(
    ("counts", "remedy"),
    [
        ({"tool_calls": 4, "tool_failures": 2}, None),
        ({"tool_calls": 3, "tool_failures": 3}, None),
        ({"tool_calls": 9, "tool_failures": 5, "tool_timeouts": 2}, "docstring"),
        ({"tool_calls": 9, "tool_failures": 5, "tool_timeouts": 3}, "episodes.timeout"),
    ],
)
def test_tools_raise_an_alert_only_if_most_of_enough_calls_fail(counts, remedy):
    found = find_alerts(moment(recent=played(**counts)))
    assert [remedy in alert.remedy for alert in found] == [True] * bool(remedy)


def test_a_reward_that_fails_beside_an_environment_is_blamed_for_its_own_part():
    both = played({"reward_failures": 2, "invalid_rewards": 12}, environment_failed=8)
    environment, reward = find_alerts(moment(recent=both))
    assert (environment.kind, environment.severity) == ("failing_environment", "critical")
    assert (reward.kind, reward.severity) == ("failing_reward", "warning") and "25%" in reward.text


@pytest.mark.parametrize(
    ("counts", "remedy"),
    [
        ({"turn_limit": 12}, "raise episodes.max_turns"),
        ({"turn_limit": 4, "context_limit": 9}, "lower episodes.max_observation"),
        ({"tool_failed": 12}, "episodes.on_tool_failure"),
        ({"turn_limit": 4, "finished": 12}, "raise sampling.max_tokens"),
    ],
)
def test_flat_groups_of_unfinished_episodes_get_the_remedy_for_what_ended_most(counts, remedy):
    [alert] = find_alerts(moment(recent=played({"flat_share": 1, "truncated_share": 1}, **counts)))
    assert alert.kind == "no_signal" and remedy in alert.remedy


def test_health_without_alerts():
    assert verdict(moment()) == ("training", [])
    assert verdict(moment(paused=True)) == ("paused", [])
    assert verdict(moment(report(step=0, waited=300), step=0, recent=[])) == ("starting", [])
    assert verdict(replace(moment(), live_reports=None, now=1e6)) == ("starting", [])
    assert verdict(replace(moment(), live_reports=LiveReports(), now=1e6)) == ("starting", [])
    lost = LiveReports(silent=frozenset({TRAINER}))
    assert verdict(replace(moment(), live_reports=lost, now=1e6)) == ("unknown", ["no_step"])


def test_a_trainer_that_is_too_busy_to_report_is_alive():
    busy = replace(moment(), live_reports=LiveReports(busy=frozenset({TRAINER})), now=600)
    assert verdict(busy) == ("training", []) and row(busy, TRAINER).condition == "working"
    assert verdict(replace(busy, now=1e6)) == ("stalled", ["no_step"])


def test_the_stall_timeout_and_the_need_for_disk_follow_the_runs_pace():
    assert verdict(moment(report(seen(), waited=2999), recent=steps(pace=600)))[1] == []
    assert verdict(moment(report(seen(), waited=3001), recent=steps(pace=600)))[1] == ["no_step"]
    assert verdict(moment(report(seen(), waited=600, doing="evaluating")))[1] == []
    told = report(seen(), disk=Disk(free=GB + 5_000_000, total=100 * GB))
    assert verdict(moment(told, steps=10**6, recent=steps(pace=600)))[1] == []
    assert verdict(moment(told, steps=10**6, recent=steps(pace=2)))[1] == ["filling_disk"]


def test_the_pace_ignores_a_pause_and_the_time_since_a_step_a_wrong_clock():
    paused = [commit(2, 0), commit(3, 4), commit(4, 5000, height=6)]
    assert seconds_per_step(moment(recent=paused)) == 4
    assert seconds_per_step(moment(recent=[commit(1, None, seconds=90), commit(2, None)])) == 1.5
    assert seconds_per_step(moment(recent=[])) is None
    assert seconds_since_step(moment()) == 1
    assert seconds_since_step(replace(moment(), now=-500)) == 0
    assert seconds_since_step(replace(moment(report(since_step=3)), now=5000)) == 3
    assert seconds_since_step(moment(recent=[commit(2, None)])) is None


def test_a_thousand_peers_are_quick():
    ids = [f"{n:052}" for n in range(1000)]
    live = moment(
        report(*map(seen, ids)), peers=[PeerStatus(peer, "worker", 1, {"stale": 1}) for peer in ids]
    )
    started = time.process_time()
    assert len(build_peers(live, private=True).peers) == 1001 and verdict(live) == ("training", [])
    assert time.process_time() - started < 1
