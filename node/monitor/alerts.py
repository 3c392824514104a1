"""A joint run's health and alerts: what is wrong, and what to do about it.

Each rule is a function that yields the alerts that a `RunMoment` calls for. `learner_alerts` reuses some for
share runs. The public view shows these texts, so none may hold an address, a path or a peer's chosen name.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from ...swarm.identity import short_id
from ..records import FAILED_ENDINGS, Contribution, DiscardReason, Ending
from ..report.activity import Phase
from ..report.format import format_duration
from ..report.live import Disk, LiveReports
from ..run.resources import format_size
from .moment import RunMoment, recent_steps, seconds_per_step, seconds_waited
from .peers import CHEATING_REASONS, late_workers, newly_credited_workers
from .schema import Alert, Health
from .trainers import describe_quorum

# A run has stalled once it has waited `STALL_STEPS` times as long as a step takes.
STALL_STEPS = 5
MIN_STALL_SECONDS = 30.0
LONG_STALL_SECONDS = 900.0
"""The least wait that counts as a stall when a step may rightly be slow, as during an evaluation."""

# There is no learning signal if this share of the groups of this many steps has zero variance.
NO_SIGNAL_STEPS = 5
NO_SIGNAL_SHARE = 0.9

# Failures of rewards, environments and tools are counted over this many steps.
FAILURE_STEPS = 3
UNSCORED_SHARE = 0.1
"""The share of rollouts that a failing reward or environment must leave unscored for a warning."""
CRITICAL_UNSCORED_SHARE = 0.5
MIN_TOOL_CALLS = 10
FAILED_TOOL_CALL_SHARE = 0.5

# Proofs are failing if, in this many commits, both this number and this share of them were rejected.
REJECTION_COMMITS = 10
MIN_REJECTIONS = 5
REJECTED_SHARE = 0.2

MAX_LATE_ALERTS = 3

# A disk should hold what the run will write within the horizon, with this many bytes to spare.
DISK_HORIZON_SECONDS = 6 * 3600.0
LOW_DISK_BYTES = 10**9
CRITICAL_DISK_BYTES = 10**8

_TOKEN_LIMIT_REMEDY = "Most completions are truncated, so raise sampling.max_tokens."
_ENDING_REMEDIES = {
    Ending.TURN_LIMIT: "Most episodes run out of turns, so raise episodes.max_turns, or give partial credit.",
    Ending.CONTEXT_LIMIT: "Most episodes outgrow the model's context, so lower episodes.max_observation "
    "or sampling.max_tokens.",
    Ending.TOOL_FAILED: "Most episodes end at a tool that failed. Fix it, or let the model try again, with "
    'episodes.on_tool_failure = "observe".',
    Ending.ENVIRONMENT_FAILED: "The environment fails in most episodes, so fix that first.",
    Ending.AGENT_FAILED: "The agent fails in most episodes, so fix that first.",
}

Metrics = Mapping[str, float]
"""One step's metrics, by name."""
Rule = Callable[[RunMoment], Iterator[Alert]]


def find_alerts(moment: RunMoment) -> list[Alert]:
    """Return the run's alerts, critical ones first.

    A finished run has none, and a paused one only those that would keep it from resuming.
    """
    if moment.status.finished:
        return []
    rules: list[Rule] = [_check_quorum, check_disk]
    if not moment.status.paused:
        rules += [
            _check_stall,
            check_rewards,
            _check_environment,
            _check_tools,
            check_signal,
            _check_proofs,
            _check_late_workers,
        ]
    return apply_rules(rules, moment)


def apply_rules(rules: Iterable[Rule], moment: RunMoment) -> list[Alert]:
    """Return the alerts that `rules` raise: critical ones first, and otherwise in the rules' order."""
    alerts = (alert for rule in rules for alert in rule(moment))
    return sorted(alerts, key=lambda alert: alert.severity != "critical")


def assess_health(moment: RunMoment, alerts: Sequence[Alert]) -> Health:
    """Sum up the run in one state and one sentence. The first case that fits decides."""
    status = moment.status
    live_reports = moment.live_reports
    progress = f"step {status.step:,} of {status.steps:,}"
    if status.finished:
        return Health(state="finished", sentence=f"The run has finished, at step {status.step:,}.")
    if live_reports is None:
        return Health(state="stopped", sentence=f"This node is not running; its ledger ends at {progress}.")
    workers = live_reports.workers_at_work
    if workers is None and not live_reports.busy:
        sentence = f"No trainer answers this node; its ledger ends at {progress}."
        return Health(state="unknown", sentence=sentence)
    if stalls := [alert for alert in alerts if alert.kind in ("no_quorum", "no_step")]:
        return Health(state="stalled", sentence=f"Stalled at {progress}: {as_clause(stalls[0])}")
    if status.paused:
        return Health(state="paused", sentence=f"The owner has paused the run at {progress}.")
    # A late worker wastes only its own time, so the run is still healthy.
    if problems := [alert for alert in alerts if alert.kind != "late_worker"]:
        return Health(state="troubled", sentence=f"At {progress}, but {as_clause(problems[0])}")
    if workers is None:
        sentence = f"At {progress}. The trainers are too busy to report to this node."
        return Health(state="training", sentence=sentence)
    workers = workers or len(newly_credited_workers(moment))
    with_workers = f"with {pluralize(workers, 'worker')}"
    if not status.step:
        stage = f"the first step is under way, {with_workers}" if workers else "no worker is ready yet"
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


def usual_step_clause(step_seconds: float | None) -> str:
    """Return a clause that says how long a step usually takes, or "" if that is not known."""
    if step_seconds is None:
        return ""
    return f" (one usually takes {format_duration(max(step_seconds, 1))})"


def stall_timeout(moment: RunMoment, step_seconds: float | None, *, may_be_slow: bool) -> float:
    """Return how long a step may take before it is a stall. `may_be_slow` allows for an evaluation too."""
    timeout = max(STALL_STEPS * (step_seconds or 0), MIN_STALL_SECONDS)
    if not may_be_slow:
        return timeout
    eval_seconds = max((commit.metrics.get("time/evaluating", 0) for commit in moment.recent), default=0)
    return max(timeout + 2 * eval_seconds, LONG_STALL_SECONDS)


def _check_quorum(moment: RunMoment) -> Iterator[Alert]:
    """Alert if trainers answer, and none of them has a quorum."""
    if moment.live_reports is not None and moment.live_reports.has_quorum is False:
        yield Alert(
            kind="no_quorum",
            severity="critical",
            text=describe_quorum(moment),
            remedy="Start the missing trainers, or fix the network between them: nothing is lost meanwhile. "
            "If they are gone for good, see `rollswarm recover --help`.",
        )


def _check_stall(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the next step is overdue, or at once if a trainer is waiting for a reward that is down."""
    live_reports = moment.live_reports
    waited = seconds_waited(moment)
    if live_reports is None or waited is None or live_reports.has_quorum is False:
        return
    if not (live_reports.reports or live_reports.silent or live_reports.busy):  # Polling has only just begun.
        return
    reports = sorted(moment.trainer_reports, key=lambda report: not report.leads)  # The leader's first.
    if any(report.phase is Phase.WAITING_FOR_REWARD for report in reports):
        yield Alert(
            kind="no_step",
            severity="critical",
            text="A reward function is down, and the trainer will retry it until it works.",
            remedy="The trainer's screen and `rollswarm status DIR` name the function and its error. "
            "Bring its service back: no score is lost meanwhile.",
        )
        return
    step_seconds = seconds_per_step(moment)
    if reports:
        may_be_slow = reports[0].phase in (Phase.EVALUATING, Phase.CATCHING_UP)
    else:
        may_be_slow = bool(live_reports.busy)  # A trainer that is too busy to report may be evaluating.
    if waited <= stall_timeout(moment, step_seconds, may_be_slow=may_be_slow or step_seconds is None):
        return
    cause, remedy = _explain_stall(live_reports, reports[0].doing if reports else None)
    text = (
        f"No step has been made for {format_duration(waited)}{usual_step_clause(step_seconds)}, and {cause}."
    )
    yield Alert(kind="no_step", severity="critical", text=text, remedy=remedy)


def _explain_stall(live_reports: LiveReports, phase: str | None) -> tuple[str, str]:
    """Return a stall's likely cause and its remedy. `phase` is None if no trainer reports one."""
    if phase is None and live_reports.busy:
        return "the trainers are too busy to say why", "Read a trainer's screen and its node.log."
    if phase is None:
        return "no trainer answers", "Check that a trainer is running, and that this machine can reach it."
    if not live_reports.workers_at_work:
        remedy = "Start a worker with `rollswarm join INVITE`, or restart the trainer with `--workers 1`."
        return "no worker is active", remedy
    remedy = (
        "Look for slow workers on the Peers page, and read the trainer's screen and its node.log. "
        "Restarting a trainer loses no committed step."
    )
    return f"the trainer's last reported activity is: {phase}", remedy


def check_signal(moment: RunMoment) -> Iterator[Alert]:
    """Alert if nearly all recent groups have zero variance, and so give no gradient."""
    steps = [commit.metrics for commit in recent_steps(moment) if "flat_share" in commit.metrics]
    steps = steps[-NO_SIGNAL_STEPS:]
    if len(steps) < NO_SIGNAL_STEPS:
        return
    share = fmean(metrics["flat_share"] for metrics in steps)
    if share < NO_SIGNAL_SHARE:
        return
    if any(metrics.get("shared_groups") for metrics in steps):  # A shared group always has some variance.
        return
    amount = "nothing" if share == 1 else "little"
    yield Alert(
        kind="no_signal",
        severity="critical" if share == 1 else "warning",
        text=f"There is {amount} to learn from: {share:.0%} of the groups "
        f"of the last {NO_SIGNAL_STEPS} steps had zero variance (all their rewards were equal).",
        remedy=f"{_no_signal_remedy(moment, steps)} "
        "`rollswarm check RUN.toml` shows completions with their scores.",
    )


def _no_signal_remedy(moment: RunMoment, steps: Sequence[Metrics]) -> str:
    if moment.learner:
        return (
            "The run's tasks may be too hard or too easy for this model, and a share run cannot change them."
        )
    if fmean(metrics.get("truncated_share", 0) for metrics in steps) > 0.5:
        return _truncation_remedy(steps, moment.recipe.sampling.group_size)
    if any(source.difficulty for source in moment.recipe.sources):
        return (
            "The difficulty levels may be too hard or too easy: widen the sources' difficulty, "
            "give partial credit, or check that curriculum.raise_at and lower_at suit the rewards."
        )
    return (
        "The tasks may be too hard or too easy: change them, give partial credit, "
        "or raise sampling.group_size or training.refills (which resamples zero-variance groups)."
    )


def _truncation_remedy(steps: Sequence[Metrics], group_size: int) -> str:
    """Return the remedy for the most common cause of truncation."""
    truncated_groups = sum(metrics.get("truncated_share", 0) * metrics.get("groups", 0) for metrics in steps)
    ended_early = {remedy: _episode_total(steps, ending) for ending, remedy in _ENDING_REMEDIES.items()}
    # Every unfinished episode counts as truncated, whatever ended it. The rest ran out of tokens.
    out_of_tokens = group_size * truncated_groups - sum(ended_early.values())
    counts = {_TOKEN_LIMIT_REMEDY: out_of_tokens, **ended_early}
    return max(counts, key=lambda remedy: counts[remedy])


def check_rewards(moment: RunMoment) -> Iterator[Alert]:
    """Alert if a reward function fails in several steps, or leaves many rollouts unscored."""
    steps = _failure_window(moment)

    def without_failed_episodes(name: str) -> list[float]:
        """Return a metric for each step, less the episodes that failed, which have their own alert."""
        return [max(metrics.get(name, 0) - _failed_episodes(metrics), 0) for metrics in steps]

    failures_by_step = without_failed_episodes("reward_failures")
    unscored = sum(without_failed_episodes("invalid_rewards"))
    rollouts = sum(metrics.get("groups", 0) for metrics in steps) * moment.recipe.sampling.group_size
    share = min(unscored / rollouts, 1.0) if rollouts else 0.0
    if not (_is_recurring(failures_by_step) or share >= UNSCORED_SHARE):
        return
    failures = sum(failures_by_step)
    problem = f"failed on {failures:,.0f} group(s)" if failures else "gave no valid score"
    if moment.learner:
        role = "learner"
        fix = "Every learner must have the same rewards, so fixing one needs a new run."
    else:
        role = "trainer"
        fix = "Fix it, try it with `rollswarm check RUN.toml`, and start `train` again."
    yield Alert(
        kind="failing_reward",
        severity="critical" if share >= CRITICAL_UNSCORED_SHARE else "warning",
        text=f"A reward function {problem} in the last {len(steps)} step(s), "
        f"and {share:.0%} of the rollouts went unscored.",
        remedy=f"The {role}'s screen and its node.log name the function and any error. {fix}",
    )


def _check_environment(moment: RunMoment) -> Iterator[Alert]:
    """Alert if an environment or an agent fails in several steps, or in many episodes."""
    steps = _failure_window(moment)
    failures_by_step = list(map(_failed_episodes, steps))
    culprit = FAILED_ENDINGS[max(FAILED_ENDINGS, key=lambda ending: _episode_total(steps, ending))]
    failures = sum(failures_by_step)
    episodes = _episode_total(steps, "count")
    share = failures / episodes if episodes else 0.0
    if _is_recurring(failures_by_step) or share >= UNSCORED_SHARE:
        yield Alert(
            kind="failing_environment",
            severity="critical" if share >= CRITICAL_UNSCORED_SHARE else "warning",
            text=f"An {culprit} failed in {failures:,.0f} of the {episodes:,.0f} episodes of the last "
            f"{len(steps)} step(s), and those went unscored.",
            remedy="The trainer's screen and its node.log have the error. Fix it, or raise episodes.timeout "
            "if it was only slow. Try it with `rollswarm check RUN.toml`, and start `train` again.",
        )


def _failed_episodes(metrics: Mapping[str, float]) -> float:
    return sum(metrics.get(f"episodes/{ending}", 0) for ending in FAILED_ENDINGS)


def _check_tools(moment: RunMoment) -> Iterator[Alert]:
    """Alert if most recent tool calls failed."""
    steps = _failure_window(moment)
    calls = _episode_total(steps, "tool_calls")
    failures = _episode_total(steps, "tool_failures")
    if calls < MIN_TOOL_CALLS or failures <= FAILED_TOOL_CALL_SHARE * calls:
        return
    if _episode_total(steps, "tool_timeouts") > failures / 2:
        remedy = "Most of those timed out, so raise episodes.timeout, or make the tool faster."
    else:
        remedy = (
            "The Rollouts page shows the calls, and the errors that the model read. "
            "If the calls are malformed, give an example in tasks.system or in the tool's docstring. "
            "If not, fix the tool."
        )
    yield Alert(
        kind="failing_tools",
        severity="warning",
        text=f"Most tool calls are failing: {failures:,.0f} of the {calls:,.0f} calls "
        f"in the last {len(steps)} step(s).",
        remedy=remedy,
    )


def _failure_window(moment: RunMoment) -> list[Metrics]:
    """Return the metrics of the last `FAILURE_STEPS` steps."""
    return [commit.metrics for commit in recent_steps(moment)[-FAILURE_STEPS:]]


def _episode_total(steps: Sequence[Metrics], name: str) -> float:
    """Sum the metric `episodes/NAME` over `steps`."""
    return sum(metrics.get(f"episodes/{name}", 0) for metrics in steps)


def _is_recurring(failures_by_step: Sequence[float]) -> bool:
    """Return whether more than one step had failures."""
    return sum(1 for failures in failures_by_step if failures) > 1


def recent_credit(moment: RunMoment) -> list[Contribution]:
    """List each peer's counts in the commits that alerts on failed checks look at."""
    return [credit for commit in moment.recent[-REJECTION_COMMITS:] for credit in commit.contributions]


def count_discards(
    credit: Sequence[Contribution], reasons: Sequence[DiscardReason]
) -> tuple[Counter[str], set[str]]:
    """Count the groups that were not used for one of `reasons`, and return the peers that sent them too."""
    counts = Counter[str]()
    peers = set[str]()
    for contribution in credit:
        for reason in reasons:
            if count := contribution.rejected.get(reason):
                counts[reason] += count
                peers.add(contribution.peer)
    return counts, peers


def _check_proofs(moment: RunMoment) -> Iterator[Alert]:
    """Alert if many recent proofs failed. Late and duplicate groups do not count."""
    credit = recent_credit(moment)
    accepted = sum(contribution.accepted for contribution in credit)
    reasons, peers = count_discards(credit, (*CHEATING_REASONS, DiscardReason.INCONCLUSIVE))
    rejected = reasons.total()
    verified = rejected + accepted
    if rejected < max(MIN_REJECTIONS, REJECTED_SHARE * verified):
        return
    [(main_reason, _)] = reasons.most_common(1)
    if main_reason == DiscardReason.INCONCLUSIVE:
        remedy = (
            "The tolerances may be too tight for honest workers. Raise verification.max_drift, so that the "
            "trainers can widen them, or lower the learning rate."
        )
    else:
        remedy = (
            "None of them was trained on, and the trainers ban proven cheaters automatically. If new keys "
            "keep coming, set access.private and admit workers one by one."
        )
    yield Alert(
        kind="refusals",
        severity="warning",
        text=f"Proofs are failing: {rejected:,} of the last {verified:,} checked answers were "
        f"rejected, from {len(peers):,} peer(s). The most common reason is: "
        f"{DiscardReason.label_of(main_reason)}.",
        remedy=remedy,
        peer=next(iter(peers)) if len(peers) == 1 else None,
    )


def _check_late_workers(moment: RunMoment) -> Iterator[Alert]:
    """Alert for the worst few connected workers whose answers nearly always come late."""
    workers = moment.live_reports.workers if moment.live_reports else {}
    present = [
        (peer, counts)
        for peer, counts in late_workers(moment).items()
        if any(status.is_in_touch and status.is_ready for status in workers.get(peer, {}).values())
    ]
    for peer, (late, total) in present[:MAX_LATE_ALERTS]:
        yield Alert(
            kind="late_worker",
            severity="warning",
            text=f"Worker {short_id(peer)} is nearly always late: {late} of its last {total} answers came "
            "when they were no longer needed.",
            remedy="It is not penalized, but its work is wasted. Its volunteer can give it a GPU or "
            "more --threads; the owner can raise training.max_lag (the off-policy steps allowed) or "
            "training.groups_per_step.",
            peer=peer,
        )


def check_disk(moment: RunMoment) -> Iterator[Alert]:
    """Alert for each trainer, and for this node, if its disk may fill within `DISK_HORIZON_SECONDS`."""
    expected_growth = _expected_disk_growth(moment)
    for trainer, disk in _known_disks(moment).items():
        # A worker prunes its folder to stay within its limit, so only trainers and learners grow.
        growth = expected_growth if trainer or moment.learner else 0
        safe = disk.needed + growth + LOW_DISK_BYTES
        if disk.free < safe:
            who = f"Trainer {short_id(trainer)}" if trainer else "This node"
            yield Alert(
                kind="filling_disk",
                severity="critical" if disk.free < disk.needed + CRITICAL_DISK_BYTES else "warning",
                text=f"{who} is low on disk space: {format_size(disk.free)} is free, "
                f"and {format_size(safe)} would be safe.",
                remedy="Free some space, or restart the node with --max-disk, so that it drops old patches.",
                peer=trainer,
            )


def _known_disks(moment: RunMoment) -> dict[str | None, Disk]:
    """Return each trainer's disk by its id. This node's is under None, unless it looks like one of those."""
    reports = moment.live_reports.reports if moment.live_reports else {}
    disks: dict[str | None, Disk] = {
        trainer: report.disk for trainer, report in reports.items() if report.disk
    }
    if moment.disk is not None:
        free, total = moment.disk
        is_reported = any(
            disk.total == total and abs(disk.free - free) < CRITICAL_DISK_BYTES for disk in disks.values()
        )
        if not is_reported:
            disks[None] = Disk(free=free, total=total)
    return disks


def _expected_disk_growth(moment: RunMoment) -> float:
    """Estimate the bytes of patches and batches that the run will write within `DISK_HORIZON_SECONDS`."""
    status = moment.status
    step_seconds = seconds_per_step(moment)
    if status.paused or not step_seconds:
        return 0
    steps_ahead = min(status.steps - status.step, DISK_HORIZON_SECONDS / step_seconds)
    bytes_by_step = [
        sum(blob.size for blob in (commit.patch, commit.batch) if blob) for commit in recent_steps(moment)
    ]
    return steps_ahead * fmean(bytes_by_step)
