"""`rollswarm status`, and parsing the TARGET and --key arguments that other commands share with it.

A status is read from a node's folder, which loads no torch, or from the swarm by invite.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...swarm.errors import SwarmError
from ...swarm.identity import Identity
from ..config.paths import locate
from ..records import CommitKind
from ..report.activity import Activity, ActivityState
from ..report.compute_use import TIMED_STEPS, WorkerSupply, assess_compute
from ..report.live import REPORT, LiveReports, TrainerReport
from ..report.notices import NoticeFile, notices_of
from ..report.status import Status
from ..report.worker_speeds import WorkerSpeedFile
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.protocol import ManifestRequest

if TYPE_CHECKING:
    from ..peer.node import Node

_REPORT_TIMEOUT = 2.0


def parse_target(text: str) -> Folder | Invite:
    """Parse a TARGET argument, which is a node's folder or an invite."""
    if Invite.resembles(text) and not os.path.isdir(text):  # noqa: PTH112 (Path raises on a long name)
        return Invite.parse(text)
    return Folder(locate(text))


def load_key(path: Path | None) -> Identity | None:
    """Load the key file that --key names, if it names one."""
    return None if path is None else Identity.load(locate(path))


async def read_status(target: Folder | Invite, key: Identity | None, activity: Activity) -> Status:
    """Read a run's status, with what its running trainers report. A private run's invite needs `key`."""
    if isinstance(target, Folder):
        with target.current_run() as run:
            process = target.read_process()
            if not process.is_running:
                status = _status_with_compute(run, WorkerSupply())
                if process.stop is None or status.finished:
                    return status
                return replace(status, stopped=process.stop.describe())
            status = _status_with_compute(run, WorkerSupply(None, WorkerSpeedFile(run.path).read()))
            notices = NoticeFile(run.path).read()
            return replace(status, connection=target.load_state().connection, notices=notices)

    from ..peer.observer import observe

    async def read_from_swarm(node: "Node") -> Status:
        trainers = list(node.connected_trainers())
        replies = await asyncio.gather(*(_fetch_report(node, trainer) for trainer in trainers))
        reports = {trainer: report for trainer, report in zip(trainers, replies, strict=True) if report}
        notices = dict.fromkeys(
            notice
            for report in reports.values()
            for notice in notices_of(ActivityState(report.phase.value, report.phase), report.outdated)
        )
        status = _status_with_compute(node.run, LiveReports(reports).worker_supply)
        return replace(status, notices=tuple(notices))

    return await observe(target, key, activity, read_from_swarm)


def _status_with_compute(run: Run, supply: WorkerSupply) -> Status:
    status = Status.of(run)
    steps = run.ledger.recent(TIMED_STEPS + 1, CommitKind.TRAIN)
    use = assess_compute(steps, run.state.recipe, supply, is_paused=status.paused, has_ended=status.finished)
    return replace(status, compute=use)


async def _fetch_report(node: "Node", trainer: str) -> TrainerReport | None:
    """Ask a trainer for its report. Returns None if it does not answer in time."""
    with suppress(SwarmError, TimeoutError):
        async with asyncio.timeout(_REPORT_TIMEOUT):
            return await node.network.call(trainer, REPORT, ManifestRequest(run=node.run.id))
    return None
