"""A joint run's health: its state in one word, and the sentence that heads the dashboard."""

from collections.abc import Sequence

from ..records import CommitKind
from ..report.activity import Phase
from ..report.format import format_duration, format_progress
from ..run.state import ROLLED_BACK_TO
from .moment import RunMoment, seconds_per_step
from .peers import newly_credited_workers
from .schema import Alert, Health
from .stalls import MIN_STALL_SECONDS, longest_in
from .stops import is_every_trainer_lost

CANNOT_CONNECT = "This dashboard cannot connect to the swarm. Try rollswarm doctor, and start it again."
_NEEDS_KEY = "The run is private, so to see its trainers, start the dashboard with an admitted --key."
_TRY_REWARDS = "If that is too long, look for a call that hangs, with rollswarm check."


def assess_health(moment: RunMoment, alerts: Sequence[Alert]) -> Health:
    """Sum up the run in one state and one sentence. The first case that fits decides."""
    if moment.status.finished:
        return Health(state="finished", sentence=_describe_end(moment))
    live_reports = moment.live_reports
    if live_reports is None or not (live_reports.reports or live_reports.busy):
        return _health_without_trainers(moment, alerts)
    progress = _progress(moment)
    if stalls := [alert for alert in alerts if alert.kind in ("no_quorum", "no_step")]:
        return Health(state="stalled", sentence=f"Stalled at {progress}: {as_clause(stalls[0])}")
    if moment.is_paused:
        return Health(state="paused", sentence=f"The owner has paused the run at {progress}.")
    # A late worker wastes only its own time, so the run is still healthy.
    if problems := [alert for alert in alerts if alert.kind != "late_worker"]:
        has_lost_trainer = problems[0].kind in ("node_stopped", "missing_trainer")
        opening = "The run goes on at" if has_lost_trainer else "At"
        return Health(state="troubled", sentence=f"{opening} {progress}, but {as_clause(problems[0])}")
    workers = live_reports.workers_at_work
    if workers is None:
        sentence = f"At {progress}. The trainers are too busy to report to this node."
        return Health(state="training", sentence=sentence)
    workers = workers or len(newly_credited_workers(moment))
    with_workers = f"with {pluralize(workers, 'worker')}"
    if not live_reports.workers_at_work and moment.is_worker_loading:
        return Health(state="starting", sentence=f"At {progress}, waiting for a worker to load the model.")
    if wait := _describe_reward_wait(moment):
        if moment.step:
            return Health(state="training", sentence=f"At {progress}, {wait}")
        return Health(state="starting", sentence=f"Starting: {wait}")
    if not moment.step:
        stage = f"the first step is under way, {with_workers}" if workers else "no worker is ready yet"
        if any(report.step < 0 and report.phase is Phase.EVALUATING for report in moment.trainer_reports):
            stage = "the base model is being evaluated"
        return Health(state="starting", sentence=f"Starting: {stage}.")
    if not workers:
        return Health(state="troubled", sentence=f"At {progress}, but no worker is active.")
    return Health(
        state="training", sentence=f"Training: {progress}, {with_workers}{step_rate_clause(moment)}."
    )


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 worker" or "1,200 workers"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def as_clause(alert: Alert) -> str:
    """Return an alert's text with a lower-case first letter, to continue a sentence."""
    return alert.text[0].lower() + alert.text[1:]


def step_rate_clause(moment: RunMoment) -> str:
    """Return a clause such as ", a step every 2.5 s", or "" if the rate is not known yet."""
    seconds = seconds_per_step(moment) if moment.status.step > 1 else None
    if seconds is None:
        return ""
    interval = f"{seconds:.1f} s" if seconds < 10 else format_duration(seconds)
    return f", a step every {interval}"


def _progress(moment: RunMoment) -> str:
    return f"step {format_progress(moment.step, moment.status.steps)}"


def _describe_reward_wait(moment: RunMoment) -> str:
    """Describe a long wait for rewards that is no alert, since nothing says what is usual. Else return ""."""
    waits = {"an evaluation": longest_in(moment, Phase.SCORING_EVALUATION)}
    if not moment.step:
        waits["the first step"] = longest_in(moment, Phase.SCORING)
    for work, seconds in waits.items():
        if seconds > MIN_STALL_SECONDS:
            return f"{work} has waited {format_duration(seconds)} for a reward function. {_TRY_REWARDS}"
    return ""


def _describe_end(moment: RunMoment) -> str:
    versions = [commit for commit in moment.recent if commit.kind in (CommitKind.TRAIN, CommitKind.ROLLBACK)]
    if versions and ROLLED_BACK_TO in versions[-1].metrics:
        restored = int(versions[-1].metrics[ROLLED_BACK_TO])
        return f"The run has finished, rolled back to the weights of step {restored:,}."
    return f"The run has finished, at step {moment.status.step:,}."


def _health_without_trainers(moment: RunMoment, alerts: Sequence[Alert]) -> Health:
    """Sum up a run of which no trainer answers."""
    live_reports = moment.live_reports
    progress = _progress(moment)
    texts = {alert.kind: as_clause(alert) for alert in alerts}
    if moment.have_trainers_ended:
        sentence = "The run has finished."
        if moment.is_node_stopped:
            sentence = f"The other trainers have finished the run. This folder ends at {progress}."
        return Health(state="finished", sentence=sentence)
    is_shut_out = live_reports is not None and live_reports.is_shut_out
    if moment.is_node_stopped:
        stopped = texts["node_stopped"]
        if not moment.is_trainers_folder:
            return Health(state="stopped", sentence=f"This folder ends at {progress}: {stopped}")
        if not moment.other_trainers:
            return Health(state="stopped", sentence=f"At {progress}, {stopped}")
        if is_shut_out:
            return Health(state="stopped", sentence=f"This folder ends at {progress}: {stopped} {_NEEDS_KEY}")
        if is_every_trainer_lost(moment):
            sentence = f"This folder ends at {progress}: {stopped} No other trainer answers."
            return Health(state="stopped", sentence=sentence)
        sentence = f"This folder ends at {progress}: {stopped} Other trainers may be going on with the run."
        return Health(state="unknown", sentence=sentence)
    if is_shut_out:
        return Health(state="unknown", sentence=_NEEDS_KEY)
    if moment.fails_to_connect:
        return Health(state="unknown", sentence=f"At {progress}. {CANNOT_CONNECT}")
    if "no_step" in texts:
        assert live_reports is not None
        if live_reports.stops:
            return Health(state="stopped", sentence=f"At {progress}, {texts['no_step']}")
        return Health(state="unknown", sentence=f"Last seen at {progress}: {texts['no_step']}")
    if moment.is_trainer_starting:
        return Health(
            state="starting", sentence=f"At {progress}. Waiting for this folder's trainer to report…"
        )
    return Health(state="starting", sentence=f"At {progress}. Connecting to the trainers…")
