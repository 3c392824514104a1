"""Building the commit of a step, in the same way for a trainer and for a learner."""

from collections.abc import Callable, Mapping, Sequence

from ..errors import EpisodesFailed, RewardsFailed
from ..optim.loss_metrics import LossMetrics
from ..optim.updater import UncommittedUpdate
from ..records import FAILED_ENDINGS, Batch, Commit, CommitKind, Contribution, Group
from ..report.activity import Activity
from ..report.metrics import measure_step, with_commit_time
from ..rollouts.curriculum import source_state_after
from ..run.state import RunState
from ..tasks.scores import RewardDiagnostics


def build_base_commit(state: RunState, metrics: dict[str, float]) -> Commit:
    """Build step 0: the base model, with its held-out scores."""
    return state.build_commit(CommitKind.TRAIN, step=0, metrics=with_commit_time(metrics))


def train_commit_builder(
    state: RunState,
    update: UncommittedUpdate,
    batch: Batch,
    diagnostics: RewardDiagnostics,
    loss_metrics: LossMetrics,
    *,
    credit: tuple[Contribution, ...],
    seconds: float,
    metrics: Mapping[str, float | None],
    members: tuple[str, ...] = (),
    drift: float = 1.0,
) -> Callable[[RunState], Commit]:
    """Describe the step that `update` made from `state`.

    Returns a function from the ledger's state to the commit, since an order may get in before the step.
    Groups that a learner took from other learners count in the loss, but neither in the rollouts' metrics
    nor for the curriculum.
    """
    own_groups = [group for group in batch.groups if group.offer is None]
    all_metrics = measure_step(
        own_groups,
        gradient_norm=update.gradient_norm,
        learning_rate=state.recipe.training.learning_rate_at(update.step),
        drift=drift if drift > 1 else None,
        seconds=seconds,
        groups_left_out=len(batch.left_out) or None,
        **{**loss_metrics.means, **diagnostics.metrics, **metrics},
    )
    fields = {
        "step": update.step,
        "round": update.round,
        "members": members,
        "policy_hash": update.policy_hash,
        "patch": update.patch,
        "batch": update.batch,
        "source": source_state_after(state, own_groups),
        "drift": drift,
        "task_identities": diagnostics.task_identities,
        "contributions": credit,
        "metrics": with_commit_time(all_metrics),
    }
    return lambda latest: latest.build_commit(CommitKind.TRAIN, **fields)


def report_reward_failures(
    step: int, groups: Sequence[Group], diagnostics: RewardDiagnostics, activity: Activity
) -> None:
    """Warn of rollouts that a reward function failed on. Raises if it scored none at all."""
    failures = diagnostics.failures
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    if failures and all(rollout.reward is None for rollout in rollouts):
        endings = (rollout.episode and rollout.episode.ending for rollout in rollouts)
        error_class = EpisodesFailed if all(ending in FAILED_ENDINGS for ending in endings) else RewardsFailed
        raise error_class(
            f"No rollout of step {step} could be scored: {failures[0]}. Fix it and start again."
        )
    for failure in failures:
        activity.warn(f"Step {step}: {failure}. Those rollouts are left out.")
