"""Trainers' reports, over real connections, from a reporter whose trainer is made up."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace as Mock

import msgpack
import pytest

from kit.nodes import eventually
from kit.runs import TRAINER, manifest, state
from rollswarm.node.monitor import pollers
from rollswarm.node.peer.node import Node
from rollswarm.node.recipe import Access
from rollswarm.node.report.activity import Activity, Phase
from rollswarm.node.report.live import MAX_REPORTED_WORKERS, REPORT, TrainerReport, WorkerStatus
from rollswarm.node.report.peer_names import PeerNames
from rollswarm.node.report.worker_speeds import WorkerSpeedFile
from rollswarm.node.rollouts.protocol import LEASE, LeaseRequest
from rollswarm.node.rollouts.reputation import Reputation, Reputations
from rollswarm.node.rollouts.scheduler import MAX_HELD
from rollswarm.node.rollouts.throughput import Throughput
from rollswarm.node.run.manifest import Manifest
from rollswarm.node.run.protocol import ManifestRequest, Profile
from rollswarm.node.run.stop_record import StopCause
from rollswarm.node.trainer import name_keeper, reporter
from rollswarm.node.trainer.lease_server import MAX_WORKER_RECORDS, WorkerActivity
from rollswarm.node.trainer.rounds import Heartbeat, LocalState
from rollswarm.swarm.errors import BadMessage, RefusalCode, Refused
from rollswarm.swarm.identity import Identity
from rollswarm.swarm.transport.transport import open_transport
from rollswarm.verify import Suspicion

RUN, WIDE = bytes(32), "\U0001f600" * 64
ASK = ManifestRequest(run=RUN)
LARGEST = Profile(name=WIDE, version=1 << 61, policy_hash=bytes(32), device=WIDE, software=WIDE)


def node_on(network, path, **changes):
    run = Mock(id=RUN, path=path, state=replace(state(), **changes), manifest=manifest().open(Manifest))
    run.require_access = lambda peer: run.state.require_access(peer)
    discovery = Mock(neighbour_addresses=[], addresses=[], refresh_soon=lambda: None)
    followed = []
    ledger = Mock(subscribe=[].append, subscribe_to_followers=followed.append, follower_listeners=followed)
    return Node(run, Mock(network=network, discovery=discovery), Activity(), ledger, blobs=None)


class Trainer:
    def __init__(self, network, path):
        self.now, self.reputations, self.node = 0.0, Reputations(), node_on(network, path)
        self.register = WorkerActivity(self.reputations.has_accepted_work)
        collector = Mock(
            lease_server=Mock(worker_activity=self.register, eval_queue=Mock(local_workers=[])),
            lease_table=Mock(reputations=self.reputations),
            pending_bans={},
        )
        team = Mock(local=LocalState(), heartbeat=Heartbeat(), has_quorum=True, outdated=[])
        self.reporter = reporter.Reporter(self.node, team, collector, Profile(name="first"), lambda: self.now)

    async def sees(self, worker, after=1.0):
        self.now += after
        return next(row for row in (await self.reporter.report()).workers if row.id == worker)


@pytest.fixture
async def trainer(peer, tmp_path):
    made = Trainer(await peer(identity=TRAINER), tmp_path)
    await made.reporter.serve()
    return made


def test_the_largest_messages_fit_their_calls_and_larger_ones_are_refused():
    request = LeaseRequest(run=RUN, rows=256, holding=(bytes(32),) * MAX_HELD, profile=LARGEST)
    assert len(request.encode()) <= LEASE.max_request
    times = dict.fromkeys(["seconds_a_group", "since_heard", "since_answer"], 0.1)
    worker = WorkerStatus(id=TRAINER.id, profile=LARGEST, failing=WIDE, behind=1 << 61, owes=1 << 61, **times)
    full = TrainerReport(
        profile=LARGEST, doing=WIDE, hears=(TRAINER.id,) * 64, workers=(worker,) * MAX_REPORTED_WORKERS
    )
    assert len(full.encode()) <= REPORT.max_reply and TrainerReport.decode(full.encode()) == full
    for kind, fields in [
        (TrainerReport, {"workers": [{"id": TRAINER.id}] * (MAX_REPORTED_WORKERS + 1)}),
        (TrainerReport, {"workers": [{"id": "<b>".ljust(52, "x")}]}),
        (LeaseRequest, {"run": RUN, "rows": 1, "profile": {"name": "x" * 65}}),
    ]:
        with pytest.raises(BadMessage):
            kind.decode(msgpack.packb(fields))
    assert Profile.decode(Profile.own("\udcff" + "x" * 99, "cpu").encode()).name == "?" + "x" * 63


async def test_a_restarted_trainer_reports_the_names_of_absent_workers_as_far_as_there_is_room(
    trainer, monkeypatch
):
    first, second, present, stranger = (Identity(bytes([number]) * 32).id for number in range(4))
    names = dict.fromkeys([stranger, second, first, present], "old")
    PeerNames(trainer.node.run).update({}, absent=names)
    trainer.node.activity.status = Mock(peers=[Mock(id=peer) for peer in (present, first, second)])
    trainer.register.on_request(present, Profile(name="new"), 0, 0)
    assert (await trainer.reporter.report()).names == {first: "old", second: "old"}
    monkeypatch.setattr(reporter, "MAX_REPORTED_WORKERS", 2)
    trainer.now += 1
    assert (await trainer.reporter.report()).names == {first: "old"}


async def test_a_trainer_records_its_own_name_its_workers_and_the_other_trainers(
    trainer, peer, tmp_path, monkeypatch
):
    monkeypatch.setattr(name_keeper, "SAVE_SECONDS", 0.01)
    (folder := tmp_path / "second").mkdir()
    node = node_on(await peer(), folder)
    await node.network.dial(trainer.node.network.addresses[0])
    workers, names = WorkerActivity(bool), PeerNames(node.run)
    team = Mock(heartbeat=Heartbeat(hears=(TRAINER.id,)))
    keeper = asyncio.create_task(name_keeper.keep_names(node, Profile(name="second"), workers, team))
    await eventually(lambda: TRAINER.id in names.read())
    workers.on_request("last to come", Profile(name="box"), 0, 0)
    keeper.cancel()
    await asyncio.wait([keeper])
    assert names.read() == {TRAINER.id: "first", node.id: "second", "last to come": "box"}


def test_a_crowd_of_new_keys_does_not_push_a_veteran_out_of_the_register():
    register = WorkerActivity("veteran".__eq__)
    for worker in ["veteran", *map(str, range(MAX_WORKER_RECORDS + 5))]:
        register.on_request(worker, Profile(), 0, 0.0)
    assert len(register.records) == MAX_WORKER_RECORDS + 1 and "veteran" in register.records


async def test_a_report_follows_a_worker_until_its_connection_is_lost(trainer):
    async with open_transport(Identity()) as worker:
        await worker.dial(trainer.node.network.addresses[0])
        trainer.reputations.store(worker.id, reputation := Reputation(throughput=Throughput(busy_since=0)))
        trainer.register.on_request(worker.id, Profile(version=1), 0, 0)
        trainer.register.on_leases(worker.id, 2, step=9)
        assert (await trainer.sees(worker.id)).behind == 8
        trainer.register.on_request(worker.id, Profile(version=8), 2, trainer.now)
        assert (await trainer.sees(worker.id, after=0.9)).behind == 8  # The same report.

        trainer.now += 3600  # One long generation, in which it only follows the ledger.
        [hear] = trainer.node.ledger_sync.follower_listeners
        hear(worker.id)
        seen = await trainer.sees(worker.id)
        assert (seen.behind, seen.is_in_touch, seen.is_overdue, seen.failing) == (0, True, True, None)
        reputation.suspicion = Suspicion(rejections=1)
        assert (await trainer.sees(worker.id)).failing
    async with asyncio.timeout(10):
        while (await trainer.sees(worker.id)).is_connected:
            pass


async def test_a_trainer_keeps_its_timed_workers_speeds_in_a_file_from_step_to_step(
    trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr(reporter, "CACHE_SECONDS", 0.01)
    file, run = WorkerSpeedFile(tmp_path), trainer.node.run
    file.write({"from an earlier start": 9.0})
    posting = asyncio.create_task(trainer.reporter.post_worker_speeds())
    await eventually(lambda: not file.read())
    for worker in ("timed", "new"):
        trainer.register.on_request(worker, Profile(), 0, 0)
    trainer.reputations.store("timed", reputation := Reputation())
    reputation.throughput.record_answer(issued_at=0, worker_load=1, now=2.5)
    run.state = replace(run.state, step=1)
    await eventually(lambda: file.read() == {"timed": 2.5})
    posting.cancel()


async def test_reports_are_bounded_and_keep_secrets(trainer, peer):
    visitor, node = await peer(trainer.node.network), trainer.node
    node.activity.doing("waiting for a quorum (/ip4/192.0.2.1: /home/ada)", Phase.CATCHING_UP)
    for worker in [*(f"{n:052}" for n in range(MAX_REPORTED_WORKERS + 9)), visitor.id]:
        trainer.register.on_request(worker, LARGEST, 0, 0)
    report = await visitor.call(TRAINER.id, REPORT, ASK)
    assert (report.doing, report.profile.name) == ("catching up", "first")
    assert len(report.workers) == MAX_REPORTED_WORKERS and report.workers[0].id == visitor.id
    calls = (visitor.call(TRAINER.id, REPORT, ASK) for _ in range(reporter.BURST + 1))
    replies = await asyncio.gather(*calls, return_exceptions=True)
    assert {(reply.code, str(reply)) for reply in replies if type(reply) is Refused} == {
        (RefusalCode.OVERLOADED, "too many peers ask it for reports"),
        (RefusalCode.RATE_LIMITED, "this peer asks for reports too often"),
    }
    trainer.now += 60
    private = node.run.state.recipe.model_copy(update={"access": Access(private=True)})
    node.run.state = replace(node.run.state, recipe=private)
    with pytest.raises(Refused, match="private"):
        await visitor.call(TRAINER.id, REPORT, ASK)


async def test_a_stopping_trainer_stays_for_a_dashboard_whose_poll_was_held_up(trainer, peer, monkeypatch):
    monkeypatch.setattr(reporter, "STOP_NOTICE_SECONDS", 1000)
    slow, quick = [await peer(trainer.node.network) for _ in range(2)]
    await slow.call(TRAINER.id, REPORT, ASK)
    trainer.now += 20
    await quick.call(TRAINER.id, REPORT, ASK)
    stopping = asyncio.create_task(trainer.reporter.announce_stop(StopCause.REQUESTED))
    assert (await quick.call(TRAINER.id, REPORT, ASK)).stopping == "requested"
    assert not (await asyncio.wait([stopping], timeout=0.5))[0]
    assert (await slow.call(TRAINER.id, REPORT, ASK)).stopping == "requested"
    await asyncio.wait_for(stopping, 60)


@pytest.mark.parametrize("who", ["a dashboard that has left", "a dashboard of long ago", "another trainer"])
async def test_a_stopping_trainer_does_not_stay_for(who, trainer, monkeypatch):
    monkeypatch.setattr(reporter, "STOP_NOTICE_SECONDS", 1000)
    run = trainer.node.run
    async with open_transport(Identity()) as caller:
        if who == "another trainer":
            run.state = replace(run.state, trainers=(TRAINER.id, caller.id))
        await caller.dial(trainer.node.network.addresses[0])
        await caller.call(TRAINER.id, REPORT, ASK)
        if who == "a dashboard of long ago":
            trainer.now += reporter.POLLER_SILENCE_SECONDS
        stopping = asyncio.create_task(trainer.reporter.announce_stop(StopCause.ENDED))
        if who != "a dashboard that has left":
            await asyncio.wait_for(stopping, 60)
    await asyncio.wait_for(stopping, 60)


def test_the_phases_that_readers_act_on_keep_their_wire_values_and_an_unknown_one_is_harmless():
    assert TrainerReport(doing="evaluating").phase is Phase.EVALUATING
    assert TrainerReport(doing="catching up").phase is Phase.CATCHING_UP
    assert TrainerReport(doing="waiting for a reward that is down").phase is Phase.WAITING_FOR_REWARD
    assert TrainerReport(doing="evaluating in some later way").phase is Phase.WORKING


async def test_a_survey_hears_itself_and_others_beside_a_trainer_that_hangs(
    trainer, peer, background, monkeypatch, tmp_path
):
    monkeypatch.setattr(pollers, "POLL_SECONDS", 0.05)
    hung = await peer()
    await hung.serve(REPORT, lambda caller, request: asyncio.Future())
    own = await peer(hung, trainer.node.network)
    node = node_on(own, tmp_path, trainers=(hung.id, TRAINER.id, own.id))
    await node.handle(REPORT, lambda *_: asyncio.sleep(0, TrainerReport(doing="ours")))
    watching = pollers.TrainerPoller(node, lambda: trainer.now)
    background(watching.run())
    await eventually(lambda: watching.live_reports().reports.keys() == {TRAINER.id, own.id}, patience=8)
    assert watching.live_reports().is_reachable(hung.id) is None
    trainer.now += pollers.SILENCE_TIMEOUT
    await eventually(lambda: watching.live_reports().silent == {hung.id}, patience=8)


async def test_a_survey_rests_a_busy_trainer_without_calling_it_silent(
    peer, background, monkeypatch, tmp_path
):
    async def tell(_caller, _request):
        if len(rests) > 1:
            raise Refused(RefusalCode.OVERLOADED)
        return TrainerReport(doing="learning")

    async def rest(seconds):
        """Time passes only here, and only for the busy trainer's poll."""
        if asyncio.current_task().get_coro().__name__ == "_poll":
            rests.append(seconds)
            seen.append(watching.live_reports())
        await asyncio.sleep(0.01)

    busy, rests, seen = await peer(), [], []
    await busy.serve(REPORT, tell)
    node = node_on(await peer(busy), tmp_path, trainers=(busy.id,))
    monkeypatch.setattr(pollers, "asyncio", Mock(sleep=rest, TaskGroup=asyncio.TaskGroup))
    watching = pollers.TrainerPoller(node, lambda: sum(rests))
    background(watching.run())
    await eventually(lambda: sum(rests) > 2 * pollers.MAX_REPORT_AGE_SECONDS, patience=30)
    assert rests[:2] == [1, 1] and all(4 < rest <= 8 for rest in rests[4:])
    assert not any(report.silent for report in seen) and all(report.is_reachable(busy.id) for report in seen)
    assert busy.id in seen[3].reports and not seen[-1].reports


async def test_a_survey_logs_a_fault_in_its_own_nodes_report_and_goes_on(
    peer, background, monkeypatch, tmp_path, caplog
):
    async def report(_caller, _request):
        return TrainerReport(doing=doings.pop())

    monkeypatch.setattr(pollers, "POLL_SECONDS", 0.01)
    own, doings = await peer(), [*["fine"] * 10_000, "too long" * 64]
    node = node_on(own, tmp_path, trainers=(own.id,))
    await node.handle(REPORT, report)
    running = background((watching := pollers.TrainerPoller(node)).run())
    await eventually(lambda: watching.live_reports().reports or running.done())
    assert watching.live_reports().reports[own.id].doing == "fine" and "ValidationError" in caplog.text
