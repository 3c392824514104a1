"""Recording the names of a trainer's peers in its folder, for dashboards that open after they have left."""

import asyncio
from contextlib import suppress

from ...swarm.errors import SwarmError
from ..peer.node import Node
from ..report.live import REPORT
from ..report.peer_names import PeerNames
from ..run.protocol import ManifestRequest, Profile
from .lease_server import WorkerActivity
from .membership import Membership

SAVE_SECONDS = 2.0


async def keep_names(node: Node, profile: Profile, workers: WorkerActivity, membership: Membership) -> None:
    """Keep our name, our workers' and the other trainers' in the run's folder. Runs until cancelled."""
    names = PeerNames(node.run)
    trainers = {node.id: profile}

    def present_and_absent() -> tuple[dict[str, Profile], dict[str, str]]:
        records = workers.records
        present = {worker: record.profile for worker, record in records.items() if record.is_connected}
        absent = {worker: record.profile.name for worker, record in records.items() if record.profile.name}
        return present | trainers, absent

    try:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await asyncio.to_thread(names.update, *present_and_absent())
            heard = membership.heartbeat.hears
            for gone in trainers.keys() - {node.id, *heard}:  # It may come back under another name.
                del trainers[gone]
            for trainer in set(heard) - trainers.keys():
                with suppress(SwarmError):
                    report = await node.call(trainer, REPORT, ManifestRequest(run=node.run.id))
                    trainers[trainer] = report.profile
    finally:
        names.update(*present_and_absent())
