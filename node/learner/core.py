"""The part of a learner that runs on the model thread: generating its own groups, and taking a step.

It knows no network, so tests and benchmarks can run many learners in one process.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from ...swarm.broadcast.store import MissingShard
from ...swarm.identity import Identity
from ...swarm.wire import Signed, derive
from ..errors import NodeError
from ..inference.engine import TransformersEngine
from ..optim.checkpoint import MAX_CHECKPOINT_GAP
from ..optim.gradient import Gradient
from ..optim.updater import Updater
from ..records import (
    IDENTITY_BYTES,
    Answer,
    Batch,
    Commit,
    CommitKind,
    Completion,
    Group,
    Job,
    Lease,
    Offer,
    Reply,
    SignedAnswer,
    Slot,
)
from ..report.activity import Activity, Phase
from ..report.detokenize import Detokenizer
from ..rollouts.credit import PendingCredit
from ..rollouts.plan import job_for
from ..rollouts.verification import verify_answer
from ..run.folder import Run
from ..run.state import Certificate
from ..tasks.scores import RewardDiagnostics
from ..tasks.task import Task
from ..training.commits import build_base_commit, report_reward_failures, train_commit_builder
from ..training.context import TrainingContext
from ..training.disk import checkpoint_if_due
from ..training.evaluation import evaluate_blocking, is_eval_due
from ..training.reward_retries import rescore_blocking
from .offers import TOLERANCE, own_slots
from .selection import OfferSelector

_RECALLED_STEPS = 8
"""After a restart, the offers that so many recent steps took are still recognized as duplicates."""


@dataclass(frozen=True)
class OwnGroups:
    """The scored groups that a learner has generated itself for one step."""

    groups: list[Group]
    diagnostics: RewardDiagnostics
    offers: list[Signed]
    """The groups as offers for other learners, without those of zero variance."""


class LearnerCore:
    """The owner of a learner's policy and optimizer.

    Append each certificate that it returns to the ledger, and then call `catch_up`.
    """

    def __init__(self, run: Run, identity: Identity, context: TrainingContext, activity: Activity) -> None:
        self._run = run
        self._identity = identity
        self._context = context
        self._activity = activity
        self._detokenizer = Detokenizer.load(run.shards.read(run.manifest.model.tokenizer))
        self._pending_credit = PendingCredit()
        self._step_started_at = time.monotonic()
        self.updater = Updater(run, context.backend, lambda: context.suite.loss_function, activity.warn)
        self._versions = self.updater.versions
        self._packer = self.updater.packer
        self.selector = OfferSelector(run, context, self._packer, self._pending_credit)

    def resume(self) -> None:
        """Get the policy and the optimizer to the ledger's last step."""
        last = max(self._run.state.step, 0)
        self._activity.doing("loading the model", Phase.CATCHING_UP)
        self.updater.move_to(last, {})
        start = self.updater.replay(self._activity.doing("replaying steps", Phase.CATCHING_UP, unit="%"))
        if last:
            self._activity.note(f"Resumed after step {last}, with {last - start} replayed step(s).")
        if not self._detokenizer.has_tokenizer:
            self._activity.warn("Others cannot read this model's tokenizer safely, so it offers no groups.")
        self._recall_recent_offers()

    def sign_base_model(self) -> Certificate:
        """Evaluate the base model, and return its signed commit as step 0."""
        metrics = self._evaluate_if_due(0) | self._context.policy.timers.take_metrics()
        return self.sign(build_base_commit(self._run.state, metrics))

    def start_step_timer(self) -> None:
        """Count the next step's duration from now."""
        self._step_started_at = time.monotonic()

    def generate(self, count: int) -> OwnGroups:
        """Generate, verify and score `count` groups of our own. One whose proof fails is left out."""
        state = self._run.state
        context = self._context
        timers = context.policy.timers
        stop_ids = self._run.manifest.model.stop_ids
        slots = own_slots(state, count)
        tasks = [context.suite.source.at(slot.task) for slot in slots]
        jobs = [
            job_for(slot, context.prompts.encode(task), state.recipe.sampling, stop_ids)
            for slot, task in zip(slots, tasks, strict=True)
        ]
        progress = self._activity.doing(
            f"step {state.step + 1}: generating {count} groups", Phase.GENERATING, unit="%"
        )
        with timers.measure("generating"):
            answers = TransformersEngine(self._versions.checkout(state.step)).generate(jobs, progress)
        verified = []
        for slot, task, job, completions in zip(slots, tasks, jobs, answers, strict=True):
            if (group := self._verify_own(slot, job, completions)) is not None:
                verified.append((task, group))
        if not verified:
            raise NodeError(
                "None of this learner's own groups passes its own proof. Either this machine's arithmetic is "
                "faulty, or the model has diverged: try a new folder and a lower training.learning_rate."
            )
        groups, diagnostics = self._score(verified, state.step)
        return OwnGroups(groups, diagnostics, self._build_offers(groups))

    def learn(self, own: OwnGroups, shared: Sequence[Group]) -> Certificate:
        """Take a step on our own groups and on `shared` ones, and return its signed commit.

        Other learners' groups count as ours do: as on-policy, and each against its own mean reward.
        """
        state = self._run.state
        step = state.step + 1
        activity = self._activity
        report_reward_failures(step, own.groups, own.diagnostics, activity)
        renumbered = [
            group.model_copy(update={"slot": group.slot.model_copy(update={"index": index})})
            for index, group in enumerate(shared, start=own.groups[-1].slot.index + 1)
        ]
        batch = Batch(groups=(*own.groups, *renumbered))
        self.updater.extra_columns.save(step, batch.groups)
        progress = activity.doing(f"step {step}: learning", Phase.LEARNING, unit="%")
        gradient = self.updater.compute_gradient(step, batch, progress)
        if not math.isfinite(gradient.norm or 0):
            activity.warn(f"Step {step}: the gradient is not finite, and was left out.")
            batch = Batch(groups=batch.groups, left_out=tuple(group.slot.index for group in batch.groups))
            gradient = Gradient({}, 0)
        activity.doing(f"step {step}: making the patch", Phase.MAKING_PATCH)
        update = self.updater.apply_gradient(state, derive("round", state.head), batch, gradient)

        seconds = time.monotonic() - self._step_started_at
        metrics = {
            "shared_groups": len(renumbered),
            "shared_reward": _mean_reward(renumbered),
            **self._evaluate_if_due(step),
            **self._context.policy.timers.take_metrics(),
        }
        source = self._context.suite.source
        identities = (source.at(group.slot.task).identity.to_bytes(IDENTITY_BYTES) for group in renumbered)
        diagnostics = own.diagnostics + RewardDiagnostics(task_identities=b"".join(identities))
        credit = self._pending_credit.take(batch.groups)
        build_commit = train_commit_builder(
            state,
            update,
            batch,
            diagnostics,
            gradient.metrics,
            credit=credit,
            seconds=seconds,
            metrics=metrics,
        )
        return self.sign(build_commit(state))

    def catch_up(self, longest_gap: int = MAX_CHECKPOINT_GAP) -> None:
        """Move to the step that was just committed. `longest_gap` is in steps between checkpoints."""
        step = self._run.state.step
        self.updater.move_to(step, {})
        if step == 0:
            return
        checkpoint_if_due(self.updater, step, longest_gap, self._activity)
        if step % self._run.state.recipe.training.snapshot_every == 0:
            self._activity.doing(f"step {step}: saving a snapshot for other learners", Phase.SAVING_SNAPSHOT)
            self._versions.save_snapshot(self._context.probe())

    def sign(self, commit: Commit) -> Certificate:
        """Sign a commit. Ours is the only signature that it needs."""
        return Certificate.of(commit, self._identity)

    def _recall_recent_offers(self) -> None:
        run = self._run
        for commit in run.ledger.recent(_RECALLED_STEPS, CommitKind.TRAIN):
            if commit.batch is None:
                continue
            with suppress(MissingShard):
                for group in Batch.decode(run.shards.read(commit.batch)).groups:
                    if group.offer is not None:
                        self.selector.mark_seen(Offer.decode(group.offer.body))

    def _verify_own(self, slot: Slot, job: Job, completions: Sequence[Completion]) -> Group | None:
        """Make a group from our own completions, or return None if their proof fails.

        Verifying gives their log-probabilities, and keeps us from offering what others would reject.
        """
        with self._context.policy.timers.measure("verifying"):
            verdict = verify_answer(self._packer, job, completions, TOLERANCE)
        if verdict.discard_reason is not None:
            return None
        lease = Lease(run=self._run.id, worker=self._identity.id, serial=0, slot=slot, job=job)
        signed_lease = lease.sign(self._identity)
        answer = Answer(lease=signed_lease.id, completions=tuple(completions)).sign(self._identity)
        return verdict.to_group(lease, SignedAnswer(lease=signed_lease, answer=answer))

    def _score(
        self, verified: Sequence[tuple[Task, Group]], steps_done: int
    ) -> tuple[list[Group], RewardDiagnostics]:
        context = self._context
        work = [(task, group.rollouts) for task, group in verified]
        with context.policy.timers.measure("scoring"):
            all_scores = context.suite.score(work, context.prompts, steps_done)
        all_scores = rescore_blocking(context.suite, all_scores, steps_done, self._activity)
        groups = [scores.applied_to(group) for scores, (_, group) in zip(all_scores, verified, strict=True)]
        return groups, RewardDiagnostics.of(all_scores)

    def _build_offers(self, groups: Sequence[Group]) -> list[Signed]:
        if not self._detokenizer.has_tokenizer:
            return []
        offers = (self._build_offer(group) for group in groups if not group.is_flat)
        return [offer for offer in offers if offer is not None]

    def _build_offer(self, group: Group) -> Signed | None:
        """Sign one of our groups as an offer. Returns None if a reply is longer than an offer may hold."""
        run = self._run
        completions = Answer.decode(group.turns[0].answer.body).completions
        with suppress(ValueError):
            return Offer(
                run=run.swarm,
                chain=run.id,
                version=group.slot.version,
                policy_hash=run.state.policy_hash,
                task=group.slot.task,
                prompt=group.rollouts[0].segments[0].tokens,
                completions=completions,
                replies=tuple(
                    Reply(text=self._detokenizer.reply(rollout.sampled_ids), stopped=rollout.stopped)
                    for rollout in group.rollouts
                ),
            ).sign(self._identity)
        return None

    def _evaluate_if_due(self, step: int) -> dict[str, float]:
        if not is_eval_due(self._run, self._context, step):
            return {}
        return evaluate_blocking(self._run, self._context, step, self._activity)


def _mean_reward(groups: Sequence[Group]) -> float | None:
    rewards = [rollout.reward for group in groups for rollout in group.rollouts if rollout.reward is not None]
    return fmean(rewards) if rewards else None
