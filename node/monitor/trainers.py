"""The trainers panel: who votes, where a step's time goes, and which policy versions the workers hold."""

from collections import Counter

from ...swarm.identity import short_id
from ..report.live import LiveReports
from ..report.status import PeerStatus
from .moment import RunMoment, compute_use
from .names import newest_profile
from .peers import max_versions_behind
from .schema import Spread, TrainerRow, Trainers

_MAX_MISSING_NAMED = 8


def build_trainers(moment: RunMoment, *, private: bool) -> Trainers:
    """Build the trainers panel. What a trainer is doing is private, as it may hold an address or a path."""
    status = moment.status
    live_reports = moment.live_reports or LiveReports()

    def build_row(peer: PeerStatus) -> TrainerRow:
        report = live_reports.reports.get(peer.id)
        doing = report.doing if report else None
        if peer.id == live_reports.me:
            doing = live_reports.doing
        is_reachable = live_reports.is_reachable(peer.id)
        if status.finished and not is_reachable:
            is_reachable = None  # Trainers exit once the run has ended, which is no fault.
        return TrainerRow(
            id=peer.id,
            name=moment.names.get(peer.id),
            voter=peer.voter,
            reachable=is_reachable,
            leads=report is not None and report.leads,
            step=max(report.step, 0) if report else None,
            doing=doing if private else None,
            free_disk=report.disk.free if report and report.disk else None,
        )

    patches = [commit.patch for commit in moment.recent if commit.patch and commit.step == status.step]
    return Trainers(
        trainers=[build_row(peer) for peer in moment.trainers],
        has_quorum=None if status.finished else live_reports.has_quorum,
        quorum=describe_quorum(moment),
        epoch=status.epoch,
        version=status.step,
        oldest_current_version=max(status.step - max_versions_behind(moment), 0),
        policy_hash=status.policy_hash,
        model_bytes=status.model_bytes,
        patch_bytes=sum(patch.size for patch in patches),
        spread=_count_workers_by_version(moment, live_reports),
        step_seconds=compute_use(moment).phases,
    )


def describe_quorum(moment: RunMoment) -> str:
    """Say in one sentence whether the trainers have a quorum, and which voters are missing."""
    live_reports = moment.live_reports
    if moment.learner:
        return "A share run has no trainers, and needs no quorum."
    if moment.status.finished:
        return "The run has ended, and needs no quorum."
    if live_reports is None:
        return "This dashboard is not connected to the trainers, so it cannot tell whether there is a quorum."
    if live_reports.has_quorum is None and live_reports.busy:
        return "The trainers are too busy to tell this node whether there is a quorum."
    if live_reports.has_quorum is None:
        return "No trainer answers this node, so it cannot tell whether there is a quorum."
    voters = [peer.id for peer in moment.status.peers if peer.voter]
    missing = [short_id(voter) for voter in voters if not live_reports.is_reachable(voter)]
    reachable = f"{len(voters) - len(missing)} of the {len(voters)} voting trainers can be reached"
    if missing:
        reachable += f" (missing: {', '.join(missing[:_MAX_MISSING_NAMED])})"
    if live_reports.has_quorum:
        return (
            f"There is a quorum: {reachable}." if len(voters) > 1 else "The only voting trainer is a quorum."
        )
    if missing:
        return f"There is no quorum: only {reachable}."
    return f"There is no quorum: {reachable}, but they cannot reach each other."


def _count_workers_by_version(moment: RunMoment, live_reports: LiveReports) -> list[Spread]:
    """Count the ready workers by the policy version that they report, the newest version first."""
    counts = Counter[int]()
    for by_trainer in live_reports.workers.values():
        ready = [status for status in by_trainer.values() if status.is_in_touch and status.is_ready]
        version = newest_profile(ready).version if ready else None
        if version is not None:
            # Our ledger may be a moment behind the worker's, and a worker may claim any version.
            counts[min(version, moment.status.step)] += 1
    return [Spread(version=version, workers=count) for version, count in sorted(counts.items(), reverse=True)]
