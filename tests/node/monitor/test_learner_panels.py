"""A share run on the dashboard: its panels from made-up moments, and its statuses over real connections."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace as Mock

import pytest

from kit.nodes import eventually
from kit.runs import recipe
from rollswarm.node.monitor import pollers
from rollswarm.node.monitor.learners import build_learners
from rollswarm.node.monitor.moment import RunMoment, WatchedNode
from rollswarm.node.monitor.overview import build_overview
from rollswarm.node.monitor.peers import build_peers
from rollswarm.node.monitor.schema import Viewer
from rollswarm.node.monitor.trainers import build_trainers
from rollswarm.node.peer.node import Node
from rollswarm.node.recipe import Evaluation, Share
from rollswarm.node.records import Commit, CommitKind, Contribution
from rollswarm.node.report.activity import Activity
from rollswarm.node.report.live import (
    LEARNER_STATUS,
    MAX_LEARNERS,
    MAX_SENDERS,
    LearnerStatus,
    LiveReports,
    PolledLearner,
)
from rollswarm.node.report.status import PeerStatus, Status
from rollswarm.node.report.totals import Totals
from rollswarm.node.run.folder import NodeProcess
from rollswarm.node.run.protocol import Profile
from rollswarm.swarm.errors import Unreachable
from rollswarm.swarm.identity import Identity

ME, ANN, BOB, *CROWD = (Identity(n.to_bytes(32)).id for n in range(400))
TOTALS = Totals(0, 0, 0.1, 0.3, 0.5, None)
VIEWER = Viewer(node=ME, is_public=True, can_control=False, why_not=None)
GB = 10**9


def learner_status(*senders, **changes):
    usual = {"chain": bytes(32), "model": "m", "profile": Profile(), "accept": "verified", "finished": False}
    usual |= {"step": 10, "steps": 100, "reward": 0.25, "eval_reward": None}
    return LearnerStatus(senders=senders, **usual | changes)


def steps(rejected=None, **metrics):
    credit = [Contribution(peer=ME, accepted=4), Contribution(peer=ANN, accepted=2, rejected=rejected or {})]
    usual = {"groups": 4, "shared_groups": 2, "flat_share": 0.25, "seconds": 2}
    facts = {"chain": bytes(32), "parent": bytes(32), "policy_hash": bytes(32), "kind": CommitKind.TRAIN}
    return [
        Commit(height=n, step=n, voters=(ME,), contributions=credit, metrics=usual | metrics, **facts)
        for n in range(1, 11)
    ]


def moment(*, heard=None, silent=(), recent=None, rejected=None, free=100 * GB, **changes):
    peers = [
        PeerStatus(ME, "learner", 40, {}, voter=True),
        PeerStatus(ANN, "learner", 20, rejected or {"flat": 3}),
    ]
    status = replace(
        Status("run", "model", 1, 10, 100, False, False, "00", {}, peers, mode="share"), **changes
    )
    polled = {ME: PolledLearner(learner_status(), has_stepped=True), ANN: PolledLearner(learner_status())} | (
        heard or {}
    )
    live_reports = LiveReports(learners=polled, silent=frozenset(silent), me=ME)
    sharing = recipe().model_copy(update={"share": Share(), "eval": Evaluation(every=50)})
    return RunMoment(
        status, sharing, steps() if recent is None else recent, live_reports, 1e9, (free, 200 * GB)
    )


def verdict(moment):
    found = build_overview(moment, TOTALS, VIEWER)
    words = f"{found.health.sentence} {[(alert.text, alert.remedy) for alert in found.alerts]}".lower()
    assert not any(word in words for word in ("worker", "trainer", "quorum")), words
    return found.health.state, [alert.kind for alert in found.alerts]


def waiting(seconds, *, has_stepped=True, **changes):
    return {ME: PolledLearner(learner_status(**changes), waited=seconds, has_stepped=has_stepped)}


@pytest.mark.parametrize(
    ("changes", "state", "kinds"),
    [
        ({}, "training", []),
        ({"silent": [ANN]}, "training", []),
        ({"silent": [ME]}, "unknown", ["no_step"]),
        ({"step": 0, "recent": []}, "starting", []),
        ({"accept": "signed"}, "training", ["unverified"]),
        ({"accept": "signed", "finished": True, "free": 1}, "finished", ["unverified"]),
        ({"heard": waiting(31)}, "stalled", ["no_step"]),
        ({"heard": waiting(600, has_stepped=False)}, "training", []),
        ({"heard": waiting(600, step=49)}, "training", []),
        ({"heard": waiting(901, step=49)}, "stalled", ["no_step"]),
        ({"recent": steps(shared_groups=0)}, "training", ["no_sharing"]),
        ({"recent": steps(flat_share=1)}, "training", []),
        ({"recent": steps(flat_share=1, shared_groups=0)}, "troubled", ["no_signal", "no_sharing"]),
        ({"recent": steps(reward_failures=1)}, "troubled", ["failing_reward"]),
        ({"recent": steps({"flat": 9, "unlikely": 9, "duplicate": 9})}, "training", []),
        ({"recent": steps({"unverified": 1})}, "troubled", ["refusals"]),
        ({"free": GB // 2}, "troubled", ["filling_disk"]),
    ],
)
def test_a_learners_health_and_alerts(changes, state, kinds):
    assert verdict(moment(**changes)) == (state, kinds)


def test_the_overview_counts_own_and_shared_groups_apart_and_only_learners_at_work():
    live = moment(
        heard={BOB: PolledLearner(learner_status(finished=True)), CROWD[0]: PolledLearner(learner_status())},
        silent=[CROWD[0]],
    )
    found = build_overview(live, TOTALS, VIEWER)
    assert (found.sharing.learners, found.sharing.own_groups, found.sharing.shared_groups) == (2, 40, 20)
    assert "with 1 other learner," in found.health.sentence
    stopped = replace(live, live_reports=None, node=WatchedNode(ME, "learner", NodeProcess(is_running=False)))
    assert verdict(stopped) == ("stopped", ["node_stopped"])
    assert (build_trainers(live, private=True).trainers, build_trainers(live, private=True).has_quorum) == (
        [],
        None,
    )
    assert {peer.id: (peer.role, peer.condition) for peer in build_peers(live, private=False).peers} == {
        ME: ("learner", "working"),
        ANN: ("learner", "working"),
        BOB: ("learner", "idle"),
        CROWD[0]: ("learner", "unreachable"),
    }


def test_a_status_adds_its_own_flows_but_neither_alters_the_ledgers_nor_makes_anyone_dishonest():
    said = [
        Contribution(peer=ME, accepted=7, rejected={"wrong_dice": 1, "<b>": 2, "made up": 3}),
        Contribution(peer=ANN, accepted=99),
        Contribution(peer=BOB, accepted=5),
    ]
    heard = {
        ANN: PolledLearner(learner_status(*said, accept="signed")),
        ME: PolledLearner(learner_status(said[1], step=77)),
    }
    found = build_learners(moment(heard=heard), TOTALS)
    assert {(flow.taker, flow.sender): (flow.taken, flow.refused) for flow in found.flows} == {
        (ME, ANN): (20, {"flat": 3}),
        (ANN, ME): (7, {"wrong_dice": 1, "other": 5}),
        (ANN, BOB): (5, {}),
    }
    assert {"flat", "wrong_dice", "other"} <= found.reasons.keys() and found.learners[0].id == ME
    assert {row.id: (row.condition, row.step, row.accept, row.is_from_ledger) for row in found.learners} == {
        ME: ("working", 10, "verified", True),
        ANN: ("working", 10, "signed", False),
        BOB: ("unknown", None, None, False),
    }
    assert build_learners(moment(rejected={"wrong_dice": 1}), TOTALS).learners[1].condition == "dishonest"


def naming(peers):
    return learner_status(*(Contribution(peer=peer, accepted=1) for peer in peers))


def test_statuses_that_name_a_crowd_do_not_swell_the_panel_or_push_out_those_that_answer():
    heard = {CROWD[n]: PolledLearner(naming(CROWD[9 + n * MAX_SENDERS :][:MAX_SENDERS])) for n in range(5)}
    found = build_learners(moment(heard=heard), TOTALS)
    shown = {learner.id for learner in found.learners}
    assert (len(shown), found.left_out) == (MAX_LEARNERS, 7 + 5 * MAX_SENDERS - MAX_LEARNERS)
    assert {ME, ANN, *heard} <= shown and {flow.sender for flow in found.flows} <= shown


def node_on(network, context, neighbours):
    run = Mock(swarm=bytes(32), manifest=Mock(trainer=context))
    connection = Mock(
        network=network, discovery=Mock(holders=neighbours, neighbour_addresses=[], addresses=[])
    )
    return Node(run, connection, Activity(), ledger_sync=None, blobs=None)


async def test_a_poller_hears_neighbours_and_whom_they_name_beside_one_that_hangs(
    peer, background, monkeypatch
):
    async def serving(make):
        learner = await peer()
        await learner.serve(LEARNER_STATUS, lambda caller, request: make())
        return learner

    monkeypatch.setattr(pollers, "ROUND_SECONDS", 0.02)
    now, step, hung = 0.0, 1, await serving(asyncio.Future)
    far = await serving(lambda: asyncio.sleep(0, learner_status()))
    near = await serving(
        lambda: asyncio.sleep(0, learner_status(Contribution(peer=far.id, accepted=1), step=step))
    )
    node = node_on(await peer(hung, far, near), near.id, {hung.id})
    background((asking := pollers.LearnerPoller(node, lambda: now)).run())
    await eventually(lambda: asking.live_reports().learners.keys() == {near.id, far.id})
    assert not asking.live_reports().silent
    now = 7.0
    await eventually(
        lambda: asking.live_reports().learners[near.id].age == 0 and asking.live_reports().silent
    )
    assert asking.live_reports().silent == {hung.id} and asking.live_reports().learners[near.id].waited == 7
    now, step = 9.0, 2
    await eventually(lambda: asking.live_reports().learners[near.id].has_stepped)
    assert asking.live_reports().learners[near.id].waited == 0


async def test_a_poller_asks_few_peers_at_a_bounded_rate_and_the_absent_ever_less(background, monkeypatch):
    async def call(peer, _rpc, _request):
        calls.append((now, peer))
        if peer not in liars:
            raise Unreachable("it is made up")
        return naming(CROWD[liars.index(peer) * MAX_SENDERS :][:MAX_SENDERS])

    async def rest(seconds):
        nonlocal now
        await asyncio.sleep(0)
        now += seconds
        if now >= 300:
            await asyncio.Future()

    now, calls, liars = 0.0, [], [ANN, BOB, *CROWD[-3:]]
    monkeypatch.setattr(pollers, "asyncio", Mock(sleep=rest, TaskGroup=asyncio.TaskGroup))
    node = node_on(Mock(id=ME, call=call), ANN, set(liars))
    background(pollers.LearnerPoller(node, lambda: now).run())
    await eventually(lambda: now >= 300)
    times = [at for at, _ in calls]
    assert max(map(times.count, set(times))) == pollers.CALLS_PER_ROUND
    assert len({peer for at, peer in calls if at > 10}) == MAX_LEARNERS
    late = [peer for at, peer in calls if at >= 240]
    assert late.count(ANN) == 60 and max(late.count(sender) for sender in set(late) - set(liars)) == 1
