"""The alert rules for nodes that are down: the one whose folder is watched, and the run's trainers.

A folder records why its node stopped. Any other trainer's cause is known only if it could announce it.
"""

from collections.abc import Iterator

from ...swarm.identity import short_id
from ..run.stop_record import StopCause
from .moment import RunMoment
from .schema import Alert

_RESTART = "The command that started it goes on from the last committed step."
_FIX_AND_RESTART = f"Fix it, and try it with `rollswarm check RUN.toml`. {_RESTART}"
_REMEDIES = {
    StopCause.REWARDS: _FIX_AND_RESTART,
    StopCause.EPISODES: _FIX_AND_RESTART,
    StopCause.ERROR: f"Fix what the error names. {_RESTART}",
    StopCause.BUG: f"Please report it, with the end of its node.log. {_RESTART}",
    StopCause.KILLED: "If you did not kill it, the system may have run out of memory: see `dmesg`, and "
    f"`rollswarm estimate RUN.toml`. {_RESTART}",
}
_CAUSES_WITH_ERROR = (StopCause.REWARDS, StopCause.EPISODES, StopCause.ERROR, StopCause.BUG)
_ASK_ITS_FOLDER = "On its machine, `rollswarm dashboard DIR` or `rollswarm status DIR`"
_MAX_MISSING_ALERTS = 8


def check_own_node(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the folder's node is not running. The alert's `error` is for the private view alone."""
    node = moment.node
    if node is None or node.process.is_running:
        return
    stop = node.process.stop
    cause = stop.cause if stop else None
    remedy = _REMEDIES.get(cause, _RESTART) if cause else _RESTART
    if moment.is_behind or node.role in ("worker", "relay"):
        remedy += " This page shows only what its folder holds. `rollswarm dashboard INVITE` follows the run."
    is_harmless = cause in (None, StopCause.REQUESTED, StopCause.ENDED) or moment.is_behind
    yield Alert(
        kind="node_stopped",
        severity="warning" if is_harmless else "critical",
        text=f"This {node.role} {cause.clause if cause else 'is not running'}.",
        remedy=remedy,
        error=stop.message if stop else None,
    )


def check_trainers(moment: RunMoment) -> Iterator[Alert]:
    """Alert if no trainer answers, or else for each voting trainer that is missing."""
    live_reports = moment.live_reports
    if live_reports is None or live_reports.is_shut_out:
        return
    if live_reports.reports or live_reports.busy:
        voters = [peer.id for peer in moment.other_trainers if peer.voter]
        missing = [voter for voter in voters if live_reports.is_reachable(voter) is False]
        for trainer in missing[:_MAX_MISSING_ALERTS]:
            yield from _alert_of_missing(trainer, live_reports.stops.get(trainer))
    elif not moment.is_node_stopped and is_every_trainer_lost(moment):
        yield _alert_of_all_lost(moment, list(live_reports.stops.values()))


def is_every_trainer_lost(moment: RunMoment) -> bool:
    """Return whether no trainer answers, and none is starting, is yet to be asked or has ended the run."""
    live_reports = moment.live_reports
    if live_reports is None or moment.is_trainer_starting or moment.have_trainers_ended:
        return False
    return all(trainer.id in live_reports.silent for trainer in moment.other_trainers)


def _alert_of_missing(trainer: str, cause: StopCause | None) -> Iterator[Alert]:
    if cause is not StopCause.ENDED:  # Then the ledger's end is on its way to us.
        yield Alert(
            kind="missing_trainer",
            severity="warning",
            text=f"Trainer {short_id(trainer)} {cause.clause if cause else 'does not answer'}.",
            remedy=f"{remedy_from_afar(cause)} If it is gone for good, revoke it, so that the quorum no "
            "longer counts on it.",
            peer=trainer,
        )


def _alert_of_all_lost(moment: RunMoment, causes: list[StopCause]) -> Alert:
    """Build the alert that no trainer answers, with the cause that the last of them announced, if it did."""
    is_sole = len(moment.other_trainers) == 1
    cause = causes[-1] if causes else None
    if cause is not None:
        text = f"The trainer {cause.clause}." if is_sole else f"No trainer answers, and one {cause.clause}."
    elif is_sole:
        text = "The trainer does not answer: it was stopped or killed, hangs, or is out of reach."
    else:
        text = "No trainer answers: they were stopped or killed, hang, or are out of reach."
    return Alert(kind="no_step", severity="critical", text=text, remedy=remedy_from_afar(cause))


def remedy_from_afar(cause: StopCause | None) -> str:
    """Return the remedy for a node whose folder we cannot read. `cause` is what it announced, if anything."""
    if cause is None:
        return f"{_ASK_ITS_FOLDER} shows whether it stopped, and why. {_RESTART}"
    remedy = _REMEDIES.get(cause, _RESTART)
    return f"{_ASK_ITS_FOLDER} shows the error. {remedy}" if cause in _CAUSES_WITH_ERROR else remedy
