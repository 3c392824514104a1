"""The public view's metrics, as Prometheus scrapes them from /metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...node.monitor.schema import Alert, Condition, Overview
from ...node.monitor.view import RunView
from ...node.report.compute_use import ComputeUse, Limit

_ALERT_KINDS = get_args(Alert.model_fields["kind"].annotation)
_SOURCE_HELP = {
    "share": "Each task source's share of the groups that are being planned.",
    "top": "The hardest difficulty level that is being sampled from each task source.",
    "reward": "Each task source's mean reward over recent steps.",
    "eval_reward": "Each task source's newest held-out score.",
}
"""The help text for each `SourceRow` field that has a gauge.

These are steadier than a source's metrics in `last_step`, since not every step samples or evaluates it.
"""


class RunCollector(Collector):
    """A collector of one run's metrics. No label names a peer, so a larger swarm adds no time series."""

    def __init__(self, view: RunView) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. A gauge whose value is unknown is left out."""
        overview = self._view.overview(private=False)
        yield from _gauges(overview, self._view.trainers(private=False).has_quorum)
        yield from _counters(overview)
        yield from _compute_gauges(overview.compute)

        conditions = Counter(peer.condition for peer in self._view.peers(private=False).peers)
        peers = {condition.value: conditions[condition] for condition in Condition}
        help_text = "The number of peers in each condition, including trainers."
        yield _labelled(GaugeMetricFamily, "peers", help_text, "condition", peers)

        raised = Counter(alert.kind for alert in overview.alerts)
        alerts = {kind: raised[kind] for kind in _ALERT_KINDS}
        yield _labelled(
            GaugeMetricFamily, "alerts", "The number of active alerts of each kind.", "kind", alerts
        )

        for field, help_text in _SOURCE_HELP.items():
            values = {source.name: getattr(source, field) for source in overview.sources}
            if known := {source: value for source, value in values.items() if value is not None}:
                yield _labelled(GaugeMetricFamily, f"source_{field}", help_text, "source", known)

        help_text = "The last step's metrics, by their keys in metrics.jsonl."
        yield _labelled(GaugeMetricFamily, "last_step", help_text, "name", self._view.status().metrics)


def _gauges(overview: Overview, has_quorum: bool | None) -> Iterator[Metric]:
    learners = overview.sharing.learners if overview.sharing else None
    for name, help_text, value in (
        ("healthy", "Whether /healthz answers 200.", overview.health.is_healthy),
        ("paused", "Whether the owner has paused the run.", overview.paused),
        ("finished", "Whether the run has ended.", overview.finished),
        ("quorum", "Whether enough trainers answer to commit a step.", has_quorum),
        ("learners", "The number of active learners in a share run.", learners),
        ("step", "The last committed step.", overview.step),
        ("planned_steps", "The step at which the run ends.", overview.steps),
        ("last_step_age_seconds", "The time since the last step.", overview.seconds_since_step),
        ("remaining_seconds", "The time left, at the recent rate of steps.", overview.seconds_left),
        ("reward", "The last step's mean reward.", overview.reward),
        ("eval_reward", "The newest held-out score.", overview.eval_reward),
        ("tokens_per_second", "Sampled tokens per second, over recent steps.", overview.tokens_per_second),
    ):
        if value is not None:
            yield GaugeMetricFamily(f"rollswarm_{name}", help_text, value)


def _compute_gauges(use: ComputeUse) -> Iterator[Metric]:
    help_text = "The mean seconds of a recent step, by what the leading trainer did or waited for."
    yield _labelled(GaugeMetricFamily, "step_phase_seconds", help_text, "phase", use.phases)
    limits = {limit.value: limit is use.limit for limit in Limit}
    yield _labelled(GaugeMetricFamily, "limit", "1 for what limits the run's speed.", "kind", limits)
    gains = {"worker": use.worker_gain, "trainer": use.trainer_gain}
    if known := {role: gain for role, gain in gains.items() if gain is not None}:
        help_text = "The largest share of a step's time that one more peer of this role would save."
        yield _labelled(GaugeMetricFamily, "gain_ratio", help_text, "role", known)
    if use.generating_seconds is not None:
        help_text = "The estimated seconds that all workers together spend generating a step."
        yield GaugeMetricFamily("rollswarm_generating_seconds", help_text, use.generating_seconds)


def _counters(overview: Overview) -> Iterator[Metric]:
    unit = "Leases" if overview.has_episodes else "Groups"
    accepted = overview.accepted
    yield CounterMetricFamily("rollswarm_accepted_groups", f"{unit} accepted for training.", accepted)
    if overview.sharing is not None:
        shared = overview.sharing.shared_groups
        yield CounterMetricFamily("rollswarm_shared_groups", "Groups taken from other learners.", shared)
    yield CounterMetricFamily(
        "rollswarm_patch_bytes", "The size of all weight patches.", overview.patch_bytes
    )
    help_text = (
        f"{unit} not trained on, by reason. Only wrong_weights, wrong_dice, malformed and inconclusive are "
        "failed proofs. The others, such as stale (late) and duplicate, were only discarded."
    )
    yield _labelled(CounterMetricFamily, "rejected_groups", help_text, "reason", overview.rejected)


def _labelled(
    family_class: type[CounterMetricFamily] | type[GaugeMetricFamily],
    name: str,
    help_text: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    """Build a metric with one label, and a sample for each of `values`."""
    family = family_class(f"rollswarm_{name}", help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
