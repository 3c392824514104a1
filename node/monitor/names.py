"""The names that a dashboard shows: those that peers report now, and else the last that they reported."""

import asyncio
from collections.abc import Callable, Collection, Mapping

from ..report.live import LiveReports, WorkerStatus
from ..report.peer_names import PeerNames
from ..run.protocol import Profile

SAVE_SECONDS = 1.0


async def remember_names(names: PeerNames, live_reports: Callable[[], LiveReports]) -> None:
    """Record the names in the live reports, until cancelled."""
    while True:
        await asyncio.sleep(SAVE_SECONDS)
        reports = live_reports()
        await asyncio.to_thread(names.update, _present_profiles(reports), _absent_names(reports))


def current_names(remembered: Mapping[str, str], live_reports: LiveReports | None) -> dict[str, str]:
    """Return the name of each peer that has one."""
    live_reports = live_reports or LiveReports()
    present = {peer: profile.name for peer, profile in _present_profiles(live_reports).items()}
    names = {**_absent_names(live_reports), **remembered, **present}
    return {peer: name for peer, name in names.items() if name}


def newest_profile(statuses: Collection[WorkerStatus]) -> Profile:
    """Return the most up-to-date of the profiles that several trainers hold for one worker."""
    newest = max(
        statuses,
        key=lambda status: (status.is_ready, status.profile.version or 0, bool(status.profile.device)),
    )
    return newest.profile


def _present_profiles(live_reports: LiveReports) -> dict[str, Profile]:
    """Return the profiles of the peers that are connected, and have said something about themselves."""
    profiles: dict[str, Profile] = {}
    for worker, statuses in live_reports.workers.items():
        if connected := [status for status in statuses.values() if status.is_connected]:
            profiles[worker] = newest_profile(connected)
    if live_reports.me and live_reports.profile:
        profiles[live_reports.me] = live_reports.profile
    profiles |= {trainer: report.profile for trainer, report in live_reports.reports.items()}
    profiles |= {peer: learner.status.profile for peer, learner in live_reports.learners.items()}
    empty = Profile()
    return {peer: profile for peer, profile in profiles.items() if profile != empty}


def _absent_names(live_reports: LiveReports) -> dict[str, str]:
    """Return the names that the trainers remember."""
    names: dict[str, str] = {}
    for report in live_reports.reports.values():
        names |= report.names
        names |= {worker.id: worker.profile.name for worker in report.workers if worker.profile.name}
    return names
