"""A joint run's alerts: what is wrong, and what to do about it.

Each rule is a function that yields the alerts that a `RunMoment` calls for. `stalls` and `stops` hold those
for a run that does not advance, and `learner_alerts` reuses some for share runs. The public view shows an
alert's text and remedy, so neither may hold an address, a path or a peer's chosen name.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from ...swarm.identity import short_id
from ..records import FAILED_ENDINGS, Contribution, DiscardReason, Ending
from ..report.live import Disk
from ..run.resources import format_size
from .moment import RunMoment, recent_steps, seconds_per_step
from .peers import CHEATING_REASONS, late_workers
from .schema import Alert
from .stalls import check_progress, check_quorum
from .stops import check_own_node, check_trainers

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
    rules: list[Rule] = [check_own_node, check_quorum, check_trainers, check_disk]
    if not moment.is_paused:
        rules.append(check_progress)
    if not (moment.is_paused or moment.is_behind):
        rules += [check_rewards, _check_environment, _check_tools, check_signal, _check_proofs]
        rules.append(_check_late_workers)
    return apply_rules(rules, moment)


def apply_rules(rules: Iterable[Rule], moment: RunMoment) -> list[Alert]:
    """Return the alerts that `rules` raise: critical ones first, and otherwise in the rules' order."""
    alerts = (alert for rule in rules for alert in rule(moment))
    return sorted(alerts, key=lambda alert: alert.severity != "critical")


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
    constant = _constant_reward(steps)
    if constant is not None and constant > 0:
        return f"Every rollout scored {constant:g}: the rewards may be constant, or the tasks too easy."
    if moment.learner:
        return (
            "The run's tasks may be too hard or too easy for this model, and a share run cannot change them."
        )
    if fmean(metrics.get("truncated_share", 0) for metrics in steps) > 0.5:
        remedy = _truncation_remedy(steps, moment.recipe.sampling.group_size)
        if constant is None:
            return remedy
        return (
            f"Every rollout scored {constant:g}, so first check that the rewards are not constant. "
            f"If they need a finished answer: {remedy[0].lower()}{remedy[1:]}"
        )
    if any(source.difficulty for source in moment.recipe.sources):
        return (
            "The difficulty levels may be too hard or too easy: widen the sources' difficulty, "
            "give partial credit, or check that curriculum.raise_at and lower_at suit the rewards."
        )
    return (
        "The tasks may be too hard or too easy: change them, give partial credit, "
        "or raise sampling.group_size or training.refills (which resamples zero-variance groups)."
    )


def _constant_reward(steps: Sequence[Metrics]) -> float | None:
    """Return the reward that every rollout of these steps got, or None if they differ."""
    rewards = {round(metrics["reward"], 9) for metrics in steps if "reward" in metrics}
    is_constant = len(rewards) == 1 and all(metrics["flat_share"] == 1 for metrics in steps)
    return rewards.pop() if is_constant else None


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
