"""Evaluating versions beside training, and getting their scores into the ledger.

The commit of a step that is due names it as `awaited_score`. Whoever leads the following steps evaluates it,
and the first commit after that brings the result as its `late_score`. So the ledger alone says what is owed,
and a trainer that restarts or takes the lead makes it up.

One score is awaited at a time. A commit waits for it if the next evaluation is due, or if `MAX_SCORE_DELAY`
steps have passed. Step 0 and the last step have their scores in their own commits, which wait for them.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field

from ...swarm.broadcast.store import MissingShard
from ..lifecycle import supervise
from ..optim.updater import UncommittedUpdate, Updater
from ..peer.ledger_sync import LedgerChange
from ..peer.node import Node
from ..policy.compute import Compute
from ..policy.model import Policy
from ..records import MAX_SCORE_DELAY, Commit, Completion, Job, LateScore
from ..report.activity import Phase
from ..rollouts.protocol import EvalVersion
from ..run.state import RunState
from ..tasks.episodes.sampler import JobRequest
from ..tasks.evaluation import LocalGroups, eval_jobs, rollouts_of
from ..tasks.scores import ScoredGroup
from ..training.context import TrainingContext
from ..training.evaluation import is_eval_due, save_results, tasks_to_evaluate
from ..training.reward_retries import RewardRetries
from .amendments import CurrentContext
from .eval_queue import EvalQueue
from .rounds import Round

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 0.1
"""The model thread counts as idle after so long without a call. Shorter gaps are part of a step."""

Scores = dict[str, float]
"""The held-out metrics of one version. Empty if it could not be evaluated."""


@dataclass(frozen=True)
class CommitScores:
    """What evaluation adds to the commit of one step."""

    metrics: Scores = field(default_factory=dict)
    """The step's own held-out metrics, if it has them already, and how long its commit waited."""
    settled: LateScore | None = None
    """The result for the awaited step, if its evaluation is over. It has no metrics if that was given up."""
    is_deferred: bool = False
    """Whether this step is to be evaluated after its commit."""

    def add_to(self, commit: Commit, latest: RunState) -> Commit:
        """Return the commit that follows `latest`, with the score that it brings and the one that it awaits.

        An order may have given the awaited score up since it was measured. It is then left out.
        """
        awaited = latest.awaited_score
        late_score = None
        if self.settled is not None and self.settled.step == awaited:
            late_score = self.settled if self.settled.metrics else None
            awaited = None
        if self.is_deferred:
            awaited = commit.step
        return commit.model_copy(update={"awaited_score": awaited, "late_score": late_score})


@dataclass(frozen=True)
class _Evaluation:
    """An evaluation that is under way, or whose scores are not in the ledger yet."""

    step: int
    task: asyncio.Task[Scores]


class _Cancelled(Exception):
    """The evaluation needs the piece on the model thread no more."""


class Evaluator:
    """Evaluates versions on this trainer's local workers, or else on its own model thread."""

    def __init__(
        self,
        node: Node,
        queue: EvalQueue,
        context: CurrentContext,
        updater: Updater,
        compute: Compute,
        clock: Callable[[], float],
    ) -> None:
        self._me = node.id
        self._run = node.run
        self._activity = node.activity
        self._queue = queue
        self._context = context
        self._updater = updater
        self._compute = compute
        self._clock = clock
        self._current: _Evaluation | None = None
        self._paced_step: int | None = None
        """The step for which the queue's pace was last set."""
        self._proposed: UncommittedUpdate | None = None
        """The update whose commit waits for an evaluation, if one does."""
        self._own_progress = 0.0
        """How many jobs' worth of the piece on the model thread is done."""
        self._is_scoring = False
        """Whether the current evaluation has all its rollouts, and needs only their rewards."""
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        node.ledger_sync.subscribe(self._on_ledger_change)

    async def run(self) -> None:
        """Wait until cancelled, and then stop evaluating. Raises the error of an evaluation that fails."""
        try:
            await self._failure
        finally:
            if (stopped := self._stop()) is not None:
                await asyncio.wait([stopped.task])

    def on_slots_opened(self, round_: Round) -> None:
        """Go on with the awaited evaluation if we lead the round, and otherwise leave it to the leader."""
        state = self._run.state
        awaited = state.awaited_score
        if self._proposed is not None:  # A commit waits for it already.
            return
        if awaited is None or round_.leader != self._me:
            self._stop()
            return
        if self._current is None:
            self._start(self._committed_version(awaited))
        if self._paced_step != round_.step or self._queue.is_urgent:  # If urgent, the last round has failed.
            self._paced_step = round_.step
            step_seconds = self._run.ledger.commit_of(state.step).seconds or 0.0
            self._queue.begin_step(_deadline(state, awaited) - state.step, step_seconds)

    async def score_base_model(self) -> Scores:
        """Evaluate version 0, for its own commit."""
        if not is_eval_due(self._run, self._context.value, 0):
            return {}
        return await self._evaluate_now(self._committed_version(0))

    async def before_commit(self, update: UncommittedUpdate) -> CommitScores:
        """Return what the commit of `update` should say of evaluations. It waits for any that it needs."""
        state = self._run.state
        step = update.step
        is_due = is_eval_due(self._run, self._context.value, step)
        is_last = step >= state.recipe.training.steps
        awaited = state.awaited_score
        must_settle = awaited is not None and step >= _deadline(state, awaited)
        started = self._clock()
        waits = (must_settle and self._finished() is None) or (is_due and is_last)
        metrics: Scores = {}
        self._proposed = update
        try:
            if awaited is not None and must_settle:
                await self._wait_for(self._current or self._start(self._committed_version(awaited)))
            settled = self._finished()
            if is_due and is_last:
                version = EvalVersion(step=step, policy_hash=update.policy_hash, patch=update.patch)
                metrics = await self._evaluate_now(version)
        finally:
            self._proposed = None
        if waits:
            metrics = metrics | {"evaluation_wait": round(self._clock() - started, 4)}
        return CommitScores(metrics, settled, is_deferred=is_due and not is_last)

    def _committed_version(self, step: int) -> EvalVersion:
        run = self._run
        policy_hash = run.ledger.commit_of(step).policy_hash if step else run.manifest.model.policy_hash
        return EvalVersion(step=step, policy_hash=policy_hash)

    def _start(self, version: EvalVersion) -> _Evaluation:
        self._stop()
        self._is_scoring = False
        recipe = self._run.state.recipe
        # Half a step's rollouts, which without shared prompts take about as long as the whole step's.
        piece_rows = max(recipe.training.groups_per_step * recipe.sampling.group_size // 2, 1)
        self._queue.open(version, piece_rows)
        task = asyncio.create_task(self._evaluate(self._context.value, version, piece_rows))
        task.add_done_callback(self._on_done)
        self._current = _Evaluation(version.step, task)
        return self._current

    def _stop(self) -> _Evaluation | None:
        """Cancel and forget the current evaluation, and return it."""
        stopped = self._current
        self._current = None
        self._paced_step = None
        self._queue.close()
        if stopped is not None:
            stopped.task.cancel()
        return stopped

    def _finished(self) -> LateScore | None:
        """Return the current evaluation's result, if it has one."""
        current = self._current
        if current is None or not current.task.done():
            return None
        return LateScore(step=current.step, metrics=current.task.result())

    def _on_done(self, task: asyncio.Task[Scores]) -> None:
        error = None if task.cancelled() else task.exception()
        is_current = self._current is not None and self._current.task is task
        if error is not None and is_current and not self._failure.done():
            self._failure.set_exception(error)

    def _on_ledger_change(self, change: LedgerChange) -> None:
        """Stop an evaluation that is awaited no more, and let each new step's leases go before its pieces."""
        awaited = change.before.awaited_score
        state = self._run.state
        if self._current is None or self._current.step != awaited:
            return
        if state.awaited_score != awaited or change.rewind is not None:
            self._stop()
            if any(commit.orders for commit in change.commits):
                self._activity.note(
                    f"Step {awaited} gets no held-out score, since the owner's order came before it. "
                    f"`rollswarm eval --step {awaited}` scores that version."
                )
        elif state.step != change.before.step:
            self._queue.hold()

    async def _evaluate_now(self, version: EvalVersion) -> Scores:
        """Evaluate a version whose own commit waits for the scores."""
        evaluation = self._start(version)
        try:
            await self._wait_for(evaluation)
            return await evaluation.task
        finally:
            self._stop()

    async def _wait_for(self, evaluation: _Evaluation) -> None:
        """Put an evaluation before all other work, and show its progress until it is over or cancelled."""
        if evaluation.task.done():
            return
        text = f"step {evaluation.step}: evaluating on the held-out tasks"
        show_progress = self._activity.doing(text, Phase.EVALUATING, unit="%")
        self._queue.hurry()
        while not (evaluation.task.done() or self._is_scoring):
            done, total = self._queue.progress
            show_progress(min(round(100 * (done + self._own_progress)), 100 * total), 100 * total)
            await asyncio.wait([evaluation.task], timeout=_POLL_SECONDS)
        if self._activity.now.phase is Phase.EVALUATING:  # A reward that is down has said so itself.
            text = f"step {evaluation.step}: scoring the held-out tasks"
            self._activity.doing(text, Phase.SCORING_EVALUATION)
        await asyncio.wait([evaluation.task])

    async def _evaluate(self, context: TrainingContext, version: EvalVersion, piece_rows: int) -> Scores:
        """Sample, score and store one evaluation. Its blocking parts run on threads of their own."""
        step = version.step
        try:
            scored = await supervise(
                self._sample_and_score(context, step, piece_rows), self._generate_here(context, version)
            )
        except MissingShard:  # This trainer came by a snapshot of a later version.
            self._activity.warn(f"Step {step} cannot be evaluated, since this trainer lacks its weights.")
            return {}
        return await asyncio.to_thread(save_results, self._run, context, step, scored, self._activity)

    async def _sample_and_score(
        self, context: TrainingContext, step: int, piece_rows: int
    ) -> list[ScoredGroup]:
        suite = context.suite
        tasks = await asyncio.to_thread(tasks_to_evaluate, self._run, context, step, self._activity)
        stop_ids = self._run.manifest.model.stop_ids
        first_jobs = await asyncio.to_thread(eval_jobs, suite, context.prompts, tasks, stop_ids)
        groups = LocalGroups(suite, context.prompts, tasks, first_jobs, lambda: not self._queue.is_urgent)
        with closing(groups):
            while wave := await asyncio.to_thread(groups.next_wave):
                await self._answer(wave)
            rollouts = groups.rollouts

        self._is_scoring = True
        scored: list[ScoredGroup] = []
        for indices in self._in_parts(range(len(tasks)), piece_rows):
            work = [(tasks[index], rollouts[index]) for index in indices]
            scored += await asyncio.to_thread(suite.score, work, context.prompts, step)
        retries = RewardRetries(suite, scored, step, self._activity)
        while (delay := retries.next_delay()) is not None:
            await asyncio.sleep(delay)
            await asyncio.to_thread(retries.retry)
        return retries.groups

    async def _answer(self, wave: Sequence[JobRequest]) -> None:
        """Have a wave's jobs generated. The queue takes a job for each row."""
        jobs = [
            request.job.model_copy(update={"rows": (row,)}) for request in wave for row in request.job.rows
        ]
        completions = itertools.chain.from_iterable(await self._queue.generate(jobs))
        for request in wave:
            own = list(itertools.islice(completions, len(request.job.rows)))
            request.answer(rollouts_of(request.job, own))

    def _in_parts(self, indices: Sequence[int], size: int) -> Iterator[list[int]]:
        """Split work for the rewards, which training shares, unless a commit waits for it."""
        remaining = iter(indices)
        while part := list(itertools.islice(remaining, None if self._queue.is_urgent else size)):
            yield part

    async def _generate_here(self, context: TrainingContext, version: EvalVersion) -> None:
        """Generate on the model thread the pieces that the queue leaves to the trainer, until cancelled."""
        queue = self._queue
        is_cancelled = threading.Event()
        try:
            while True:
                if piece := queue.piece_for_trainer(is_idle=self._compute.idle_seconds > _IDLE_SECONDS):
                    jobs = [queued.job for queued in piece]
                    completions = await self._compute(self._generate, context, version, jobs, is_cancelled)
                    self._own_progress = 0.0
                    if completions is not None:
                        queue.complete(piece, completions)
                        continue
                    queue.give_back(piece)
                await queue.changed.wait(_POLL_SECONDS)
        finally:
            is_cancelled.set()

    def _generate(
        self, context: TrainingContext, version: EvalVersion, jobs: list[Job], is_cancelled: threading.Event
    ) -> list[tuple[Completion, ...]] | None:
        """Generate one piece. Returns None if that version is not on disk yet. Runs on the model thread."""

        def progress(done: int, total: int) -> None:
            if is_cancelled.is_set():
                raise _Cancelled
            self._own_progress = len(jobs) * done / max(total, 1)

        updater = self._updater
        committed = version.step if version.patch is None else version.step - 1
        if updater.step is None or updater.step < committed:
            return None
        updater.packer.free_memory()  # The memory plan gives the KV cache the room of kept graphs.
        with (
            context.policy.timers.measure("evaluating"),
            self._policy_at(version),
            updater.packer.engine() as engine,
        ):
            return engine.generate(jobs, progress)

    def _policy_at(self, version: EvalVersion) -> AbstractContextManager[Policy]:
        """Return a block in which the policy holds `version`."""
        versions = self._updater.versions
        if version.patch is None:
            return nullcontext(versions.checkout(version.step))
        return versions.at_proposed(version.step, version.patch)


def _deadline(state: RunState, awaited: int) -> int:
    """Return the step whose commit must bring the score of `awaited`, if no earlier one does."""
    recipe = state.recipe
    return min(awaited + min(recipe.eval.every or MAX_SCORE_DELAY, MAX_SCORE_DELAY), recipe.training.steps)
