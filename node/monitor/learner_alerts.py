"""The health and alerts of one learner in a share run, which has no workers, trainers or quorum."""

from collections.abc import Iterator, Sequence

from ..records import DiscardReason
from ..report.format import format_duration
from .alerts import (
    MIN_REJECTIONS,
    REJECTED_SHARE,
    Rule,
    apply_rules,
    check_disk,
    check_rewards,
    check_signal,
    count_discards,
    recent_credit,
)
from .health import CANNOT_CONNECT, as_clause, pluralize, step_rate_clause
from .moment import RunMoment, recent_steps, seconds_per_step
from .peers import CHEATING_REASONS
from .schema import Alert, Health
from .stalls import stall_timeout, usual_step_clause
from .stops import check_own_node, remedy_from_afar

NO_SHARING_STEPS = 10
"""After this many steps without a group from another learner, there is an alert."""
_HARMLESS_ALERTS = ("unverified", "no_sharing")
"""Alerts that leave a learner healthy: the first is the user's choice, and a learner can train alone."""
_FAILED_CHECKS = (
    *CHEATING_REASONS,
    DiscardReason.INCONCLUSIVE,
    DiscardReason.UNVERIFIED,
    DiscardReason.WRONG_QUESTION,
)
"""The reasons which mean that an offer failed verification, or could not be verified."""


def find_alerts(moment: RunMoment) -> list[Alert]:
    """Return the learner's alerts, critical ones first.

    Only `unverified` remains after the last step, since the model has still learned from unchecked text.
    """
    rules: list[Rule] = [_check_unverified]
    if not moment.status.finished:
        rules += [check_own_node, _check_silence, _check_stall, check_disk]
        rules += [check_rewards, check_signal, _check_offers, _check_sharing]
    return apply_rules(rules, moment)


def assess_health(moment: RunMoment, alerts: Sequence[Alert]) -> Health:
    """Sum up the learner in one state and one sentence. The first case that fits decides."""
    status = moment.status
    progress = f"step {status.step:,} of {status.steps:,}"
    who = "This learner" if moment.has_folder else "The run's creator"
    others = _count_other_learners(moment)
    other_learners = pluralize(others, "other learner")
    verb = "is" if others == 1 else "are"
    others_note = f" {other_learners} {verb} active." if others else ""
    if status.finished:
        return Health(state="finished", sentence=f"{who} has finished, at step {status.step:,}.{others_note}")
    if stops := [alert for alert in alerts if alert.kind == "node_stopped"]:
        return Health(state="stopped", sentence=f"At {progress}, {as_clause(stops[0])}")
    if moment.fails_to_connect:
        return Health(state="unknown", sentence=f"At {progress}. {CANNOT_CONNECT}")
    if moment.live_reports is None:
        return Health(state="starting", sentence=f"At {progress}. Connecting to the learners…")
    if moment.learner in moment.live_reports.silent:
        sentence = f"{who} does not answer; its ledger ends at {progress}.{others_note}"
        return Health(state="unknown", sentence=sentence)
    if stalls := [alert for alert in alerts if alert.kind == "no_step"]:
        return Health(state="stalled", sentence=f"Stalled at {progress}: {as_clause(stalls[0])}")
    if problems := [alert for alert in alerts if alert.kind not in _HARMLESS_ALERTS]:
        return Health(state="troubled", sentence=f"At {progress}, but {as_clause(problems[0])}")
    if not status.step:
        awaited = _awaited_learners(moment)
        stage = f"waiting for {awaited} other learner(s)" if awaited else "the first step is under way"
        return Health(state="starting", sentence=f"Starting: {stage}.")
    company = f"with {other_learners}" if others else "alone"
    sentence = f"{who} is training: {progress}, {company}{step_rate_clause(moment)}."
    return Health(state="training", sentence=sentence)


def _count_other_learners(moment: RunMoment) -> int:
    """Count the other learners that answer and have steps left."""
    return len(moment.live_reports.learners_at_work - {moment.learner}) if moment.live_reports else 0


def _awaited_learners(moment: RunMoment) -> int:
    """Return `share.wait_for` if the learner's first step still waits for that many others, and else 0."""
    share = moment.recipe.share
    if share is None or moment.status.step:
        return 0
    return share.wait_for if _count_other_learners(moment) < share.wait_for else 0


def _check_unverified(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the learner takes shared groups without checking their proofs."""
    if moment.status.accept == "signed":
        yield Alert(
            kind="unverified",
            severity="warning",
            text='Shared groups are unverified: with accept = "signed", this learner checks no proof, '
            "so any peer can send it any text.",
            remedy="To learn only what a sender's model provably wrote, start it with `--accept verified`, "
            'or set share.accept = "verified" in its run file.',
        )


def _check_silence(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the run's creator, which is watched by the invite, does not answer."""
    if moment.node is None and moment.live_reports and moment.learner in moment.live_reports.silent:
        yield Alert(
            kind="no_step",
            severity="critical",
            text="The run's creator does not answer: it was stopped or killed, hangs, or is out of reach.",
            remedy=remedy_from_afar(None),
        )


def _check_stall(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the learner answers, but its next step is overdue."""
    if moment.live_reports is None:
        return
    polled = moment.live_reports.answering_learner(moment.status.peers[0].id)
    if polled is None:
        return
    step_seconds = seconds_per_step(moment)
    next_step = polled.status.step + 1
    eval_every = moment.recipe.eval.every
    may_evaluate = next_step >= polled.status.steps or bool(eval_every and next_step % eval_every == 0)
    timeout = stall_timeout(moment, step_seconds, may_be_slow=may_evaluate or not polled.has_stepped)
    if polled.waited <= timeout:
        return
    if awaited := _awaited_learners(moment):
        detail = f", because it is waiting for {awaited} other learner(s)"
        remedy = (
            "Start one with `rollswarm join INVITE --role learner --model NAME`, or lower share.wait_for."
        )
    else:
        detail = usual_step_clause(step_seconds)
        remedy = "Read the learner's screen and its node.log. Restarting it loses no committed step."
    text = f"No step has been made for {format_duration(polled.waited)}{detail}."
    yield Alert(kind="no_step", severity="critical", text=text, remedy=remedy)


def _check_offers(moment: RunMoment) -> Iterator[Alert]:
    """Alert if many recent offers failed verification, or could not be verified."""
    credit = recent_credit(moment)
    taken = sum(contribution.accepted for contribution in credit if contribution.peer != moment.learner)
    reasons, senders = count_discards(credit, _FAILED_CHECKS)
    failed = reasons.total()
    checked = failed + taken
    if failed < max(MIN_REJECTIONS, REJECTED_SHARE * checked):
        return
    [(main_reason, _)] = reasons.most_common(1)
    yield Alert(
        kind="refusals",
        severity="warning",
        text=f"Offers are failing verification: {failed:,} of the last {checked:,} "
        "were rejected or could not be verified, "
        f"from {len(senders):,} sender(s). The most common reason is: "
        f"{DiscardReason.label_of(main_reason)}.",
        remedy="None of them was trained on, and a sender whose proof is false is ignored from then on. "
        "The learner's node.log says why an offer could not be verified.",
        peer=next(iter(senders)) if len(senders) == 1 else None,
    )


def _check_sharing(moment: RunMoment) -> Iterator[Alert]:
    """Alert if the learner may take shared groups, but has taken none for `NO_SHARING_STEPS` steps."""
    share = moment.recipe.share
    if share is None or moment.live_reports is None:
        return
    allowed_groups, _ = share.quota(moment.recipe.training)
    steps = recent_steps(moment)[-NO_SHARING_STEPS:]
    if not allowed_groups or len(steps) < NO_SHARING_STEPS:
        return
    if any(commit.metrics.get("shared_groups") for commit in steps):
        return
    if _count_other_learners(moment):
        remedy = (
            "The others may be slower, or their groups may have zero variance. "
            "The Learners page shows why offers were not taken, and "
            "the learner's screen says if a model is too large for share.hold_gb."
        )
    else:
        remedy = (
            "No other learner is active. Start one with `rollswarm join INVITE --role learner --model NAME`."
        )
    text = f"The last {NO_SHARING_STEPS} steps took no group from another learner."
    yield Alert(kind="no_sharing", severity="warning", text=text, remedy=remedy)
