"""Made-up moments of a joint run, for the rules of its health, alerts and conditions."""

from dataclasses import replace

from kit.runs import recipe
from rollswarm.node.monitor.alerts import find_alerts
from rollswarm.node.monitor.health import assess_health
from rollswarm.node.monitor.moment import RunMoment
from rollswarm.node.records import Commit, CommitKind
from rollswarm.node.report.live import LiveReports, TrainerReport, WorkerStatus
from rollswarm.node.report.status import PeerStatus, Status
from rollswarm.swarm.broadcast.store import Blob
from rollswarm.swarm.identity import Identity

TRAINER, SECOND, WORKER, OTHER = (Identity(bytes([n]) * 32).id for n in range(4))
STEP, GB = 10, 10**9


def commit(step, at, height=None, contributions=(), **metrics):
    return Commit(
        chain=bytes(32),
        height=step if height is None else height,
        parent=bytes(32),
        kind=CommitKind.TRAIN,
        step=step,
        policy_hash=bytes(32),
        patch=Blob(size=1000, shards=(bytes(32),)),
        voters=(TRAINER,),
        contributions=contributions,
        metrics={"groups": 8, "flat_share": 0.25, "seconds": 1.5, **metrics}
        | ({} if at is None else {"committed_at": at}),
    )


def steps(pace=2, **fields):
    return [commit(step, step * pace, **fields) for step in range(1, STEP + 1)]


def seen(worker=WORKER, **changes):
    usual = {"is_connected": True, "is_ready": True, "owes": 1, "seconds_a_group": 1, "since_heard": 0}
    return WorkerStatus(id=worker, **usual | changes)


def report(*workers, **changes):
    usual = {"step": STEP, "is_ready": True, "has_quorum": True, "doing": "learning"}
    return TrainerReport(workers=(*workers, seen(OTHER)), **usual | changes)


def moment(told=None, *, worker=None, recent=None, **changes):
    peers = [
        PeerStatus(TRAINER, "trainer", 0, {}, voter=True),
        worker or PeerStatus(WORKER, "worker", 7, {"stale": 2}),
    ]
    status = Status("run", "model", 1000, STEP, 100, False, False, "00", {}, peers)
    live_reports = LiveReports({TRAINER: told or report(seen())})
    return RunMoment(
        replace(status, **changes), recipe(), steps() if recent is None else recent, live_reports, 21
    )


def verdict(moment):
    found = find_alerts(moment)
    return assess_health(moment, found).state, [alert.kind for alert in found]
