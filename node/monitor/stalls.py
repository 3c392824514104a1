"""The alert rules for a joint run whose trainers answer, and whose next step does not come.

The cause is read from what the trainers say that they are waiting for.
"""

from collections.abc import Iterator

from ..report.activity import Phase
from ..report.format import format_duration
from ..report.live import SLOW_PHASES, LiveReports, TrainerReport
from .moment import RunMoment, recent_steps, seconds_per_step, seconds_waited
from .schema import Alert
from .trainers import describe_quorum

# A run has stalled once it has waited `STALL_STEPS` times as long as a step takes.
STALL_STEPS = 5
MIN_STALL_SECONDS = 20.0
LONG_STALL_SECONDS = 900.0
"""The least wait that counts as a stall when a step may rightly be slow, as during an evaluation."""
NO_WORKER_SECONDS = 15.0
"""How long a trainer waits for a worker before there is a warning. A local worker may still be starting."""
FIRST_SCORING_SECONDS = 120.0
"""How long it waits for the first step's rewards before there is one. Nothing says yet what is usual."""

_ADD_WORKER = (
    "Start one with `rollswarm join INVITE`, or restart the trainer with `--workers 1`. "
    "A worker that has joined counts once it has downloaded and loaded the model."
)
_FIX_SLOW_REWARD = (
    "Time the rewards with `rollswarm check RUN.toml`, and look for a call that hangs. "
    "The trainer abandons a call after that reward's `timeout`."
)
_READ_THE_LOG = "Read the trainer's screen and its node.log. Restarting a trainer loses no committed step."
_SLOW_REWARD = ("a reward function has not returned", _FIX_SLOW_REWARD)
_EXPLANATIONS = {
    Phase.SCORING: _SLOW_REWARD,
    Phase.SCORING_EVALUATION: _SLOW_REWARD,
    Phase.WAITING_FOR_EPISODES: (
        "a tool, an environment or an agent has not returned",
        "Try it with `rollswarm check RUN.toml`. The trainer abandons it after episodes.timeout.",
    ),
}
"""A stall's cause and remedy, if any trainer is in this phase. The first that fits decides."""
_EXPLANATIONS_WITHOUT_LEADER = {
    Phase.WAITING_FOR_UPGRADE: (
        "the trainer that holds the optimizer runs an earlier release",
        "Upgrade rollswarm on the trainer that the Peers page shows as out of date.",
    ),
    Phase.CONFIG_MISMATCH: (
        "a trainer's tasks or rewards differ from the run's",
        "Start that trainer again with the owner's files.",
    ),
}
"""Phases in which one trainer may stay while the others train on, so they explain only a lack of a leader."""


def check_quorum(moment: RunMoment) -> Iterator[Alert]:
    """Alert if trainers answer, and none of them has a quorum."""
    if moment.live_reports is not None and moment.live_reports.has_quorum is False:
        yield Alert(
            kind="no_quorum",
            severity="critical",
            text=describe_quorum(moment),
            remedy="Start the missing trainers, or fix the network between them: nothing is lost meanwhile. "
            "If they are gone for good, see `rollswarm recover --help`.",
        )


def check_progress(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the run has stalled, or else warn of a wait that is likely to become a stall."""
    live_reports = moment.live_reports
    if live_reports is None or live_reports.has_quorum is False:
        return
    if not (live_reports.reports or live_reports.busy):
        return
    if stall := _find_stall(moment, live_reports):
        yield stall
    else:
        yield from _check_workers(moment, live_reports)
        yield from _check_scoring(moment)


def stall_timeout(moment: RunMoment, step_seconds: float | None, *, may_be_slow: bool) -> float:
    """Return how long a step may take before it is a stall. `may_be_slow` allows for an evaluation too."""
    timeout = max(STALL_STEPS * (step_seconds or 0), MIN_STALL_SECONDS)
    if not may_be_slow:
        return timeout
    eval_seconds = max((commit.metrics.get("time/evaluating", 0) for commit in moment.recent), default=0)
    return max(timeout + 2 * eval_seconds, LONG_STALL_SECONDS)


def usual_step_clause(step_seconds: float | None) -> str:
    """Return a clause that says how long a step usually takes, or "" if that is not known."""
    if step_seconds is None:
        return ""
    return f" (one usually takes {format_duration(max(step_seconds, 1))})"


def _find_stall(moment: RunMoment, live_reports: LiveReports) -> Alert | None:
    """Return an alert if the next step is overdue, or at once if a reward is down."""
    reports = sorted(moment.trainer_reports, key=lambda report: not report.leads)  # The leader's first.
    if any(report.phase is Phase.WAITING_FOR_REWARD for report in reports):
        return Alert(
            kind="no_step",
            severity="critical",
            text="A reward function is down, and the trainer is trying it again.",
            remedy="The trainer's screen and `rollswarm status DIR` name the function and its error. "
            "Fix it or bring its service back: no score is lost meanwhile.",
        )
    waited = seconds_waited(moment)
    step_seconds = seconds_per_step(moment)
    may_be_slow = (
        step_seconds is None
        or not reports  # A trainer that is too busy to report may be evaluating.
        or any(report.phase in SLOW_PHASES for report in moment.active_reports)
        or (moment.is_worker_loading and not live_reports.workers_at_work)
    )
    if waited is None or waited <= stall_timeout(moment, step_seconds, may_be_slow=may_be_slow):
        return None
    cause, remedy = _explain_stall(live_reports, reports)
    text = (
        f"No step has been made for {format_duration(waited)}{usual_step_clause(step_seconds)}, and {cause}."
    )
    return Alert(kind="no_step", severity="critical", text=text, remedy=remedy)


def _explain_stall(live_reports: LiveReports, reports: list[TrainerReport]) -> tuple[str, str]:
    """Return a stall's likely cause and its remedy. The leader's report is the first of `reports`."""
    if not reports:
        return "the trainers are too busy to say why", _READ_THE_LOG
    phases = {report.phase for report in reports}
    explanations = _EXPLANATIONS if reports[0].leads else _EXPLANATIONS | _EXPLANATIONS_WITHOUT_LEADER
    for phase, explanation in explanations.items():
        if phase in phases:
            return explanation
    if not live_reports.workers_at_work:
        return _explain_lack_of_workers(live_reports)
    if phases & {Phase.COLLECTING, Phase.WAITING_FOR_WORKERS}:
        remedy = "Look for slow or hung workers on the Peers page, or add one with `rollswarm join INVITE`."
        return "the workers have not delivered its rollouts", remedy
    return f"the trainer's last reported activity is: {reports[0].phase}", _READ_THE_LOG


def _explain_lack_of_workers(live_reports: LiveReports) -> tuple[str, str]:
    statuses = (status for by_trainer in live_reports.workers.values() for status in by_trainer.values())
    if any(status.is_in_touch and status.failing for status in statuses):
        remedy = "The Peers page says why. Test their machines with `rollswarm doctor INVITE`, or add others."
        return "no worker's proofs pass", remedy
    return "no worker is active", _ADD_WORKER


def _check_workers(moment: RunMoment, live_reports: LiveReports) -> Iterator[Alert]:
    """Warn if a trainer has been waiting for a worker, and there is none."""
    if live_reports.workers_at_work or moment.is_worker_loading:
        return
    if longest_in(moment, Phase.WAITING_FOR_WORKERS) < NO_WORKER_SECONDS:
        return
    cause, remedy = _explain_lack_of_workers(live_reports)
    yield Alert(kind="no_worker", severity="warning", text=f"{cause.capitalize()}.", remedy=remedy)


def _check_scoring(moment: RunMoment) -> Iterator[Alert]:
    """Warn if a trainer has been waiting for its rewards far longer than they took in any recent step."""
    seconds = longest_in(moment, Phase.SCORING)
    usual = max((commit.metrics.get("time/scoring", 0) for commit in recent_steps(moment)), default=0)
    if seconds > max(STALL_STEPS * usual, MIN_STALL_SECONDS if moment.step else FIRST_SCORING_SECONDS):
        text = f"A trainer has waited {format_duration(seconds)} for a reward function."
        yield Alert(kind="slow_reward", severity="warning", text=text, remedy=_FIX_SLOW_REWARD)


def longest_in(moment: RunMoment, phase: Phase) -> float:
    """Return the most seconds for which a trainer that is in `phase` has been in it."""
    return max((report.since_phase for report in moment.trainer_reports if report.phase is phase), default=0)
