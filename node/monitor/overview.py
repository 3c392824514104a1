"""The overview panel, which is the dashboard's first page: health, alerts, totals and task sources."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean

from ..records import Commit, CommitKind
from ..report.sources import SourceStatus
from ..report.totals import Totals
from ..run.invite import Invite, invite_scope_warning
from . import learner_alerts
from .alerts import find_alerts
from .health import assess_health
from .moment import RunMoment, compute_use, seconds_per_step, seconds_since_step
from .schema import InviteText, Overview, Sharing, SourceRow, Viewer


def build_overview(
    moment: RunMoment, totals: Totals, viewer: Viewer, invite: Invite | None = None
) -> Overview:
    """Build the overview panel, with the alert rules for the run's mode."""
    status = moment.status
    if moment.learner:
        raised = learner_alerts.find_alerts(moment)
        health = learner_alerts.assess_health(moment, raised)
    else:
        raised = find_alerts(moment)
        health = assess_health(moment, raised)
    if viewer.is_public:
        raised = [alert.model_copy(update={"error": None}) for alert in raised]
    discards = Counter[str]()
    for peer in status.peers:
        discards.update(peer.rejected)
    step_seconds = seconds_per_step(moment)
    steps_left = max(status.steps - status.step, 0)
    is_advancing = health.state in ("training", "troubled") and not moment.is_behind
    return Overview(
        run_id=status.run_id,
        name=status.name,
        description=status.description,
        invite=None if invite is None or viewer.is_public else _describe_invite(invite, moment),
        model=status.model,
        sharing=_build_sharing(moment),
        health=health,
        alerts=raised,
        viewer=viewer,
        step=status.step,
        steps=status.steps,
        height=moment.recent[-1].height if moment.recent else -1,
        policy_hash=status.policy_hash,
        paused=status.paused,
        finished=status.finished,
        seconds_since_step=seconds_since_step(moment),
        seconds_left=step_seconds * steps_left if step_seconds and is_advancing else None,
        reward=totals.reward,
        eval_reward=totals.eval_reward,
        evaluated_step=totals.evaluated_step,
        base_eval_reward=totals.base_eval_reward,
        tokens_per_second=totals.tokens_per_second,
        workers=moment.live_reports.workers_at_work if moment.live_reports else None,
        compute=compute_use(moment),
        accepted=sum(peer.accepted for peer in status.peers),
        rejected=dict(discards),
        patch_bytes=totals.patch_bytes,
        bytes_saved=totals.bytes_saved,
        sources=_build_source_rows(status.sources, moment.recent, totals.eval_source_metrics),
        has_episodes=totals.has_episodes,
    )


def _describe_invite(invite: Invite, moment: RunMoment) -> InviteText:
    role = " --role learner --model NAME" if moment.learner else ""
    warning = invite_scope_warning(invite.seeds) or None
    return InviteText(command=f"rollswarm join {invite}{role}", warning=warning)


def _build_source_rows(
    sources: Sequence[SourceStatus], recent: Sequence[Commit], eval_metrics: Mapping[str, float]
) -> list[SourceRow]:
    """Build a row for each source. `eval_metrics` are those of the step with the newest held-out score."""
    last_rollback = max((commit.step for commit in recent if commit.kind is CommitKind.ROLLBACK), default=0)
    steps = [
        commit.metrics for commit in recent if commit.kind is CommitKind.TRAIN and commit.step > last_rollback
    ]

    def weighted_mean(source: str, metric: str) -> float | None:
        """Average a source's metric over the steps, weighting each by the source's number of groups in it."""
        value_key = f"sources/{source}/{metric}"
        groups_key = f"sources/{source}/groups"
        measured = [metrics for metrics in steps if value_key in metrics and metrics.get(groups_key, 0) > 0]
        if not measured:
            return None
        values = [metrics[value_key] for metrics in measured]
        return fmean(values, weights=[metrics[groups_key] for metrics in measured])

    return [
        SourceRow(
            **asdict(source),
            reward=weighted_mean(source.name, "reward"),
            flat_share=weighted_mean(source.name, "flat_share"),
            eval_reward=eval_metrics.get(f"sources/{source.name}/eval_reward"),
        )
        for source in sources
    ]


def _build_sharing(moment: RunMoment) -> Sharing | None:
    if moment.learner is None:
        return None
    watched, *senders = moment.status.peers
    return Sharing(
        learner=watched.id,
        accept=moment.status.accept,
        learners=len(moment.live_reports.learners_at_work) if moment.live_reports else None,
        own_groups=watched.accepted,
        shared_groups=sum(sender.accepted for sender in senders),
    )
