"""`rollswarm eval`: scoring a version and the base model on the same held-out tasks and sampling seeds."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ...swarm.broadcast.store import MissingShard, ShardStore
from ..config.run_config import RunConfig
from ..errors import NodeError
from ..inference.engine import TransformersEngine
from ..owner.orders import revision_warning
from ..planning.machine import Machine
from ..policy.loading import quiet_libraries
from ..policy.versions import Versions
from ..recipe import MAX_GROUP_SIZE
from ..report.activity import Activity
from ..report.eval_result import Comparison
from ..run.evals import resolve_step
from ..run.folder import Folder, Run
from ..tasks.evaluation import evaluate_tasks
from ..tasks.scores import RewardDiagnostics, ScoredGroup
from ..tasks.suite import TaskSuite
from ..tasks.task import Task
from ..training.context import TrainingContext, import_context
from ..training.held_out import left_out_warning, untrained_tasks
from ..training.reward_retries import rescore_blocking

StepChoice = int | Literal["best"] | None

_MIN_TASKS = 2
"""A confidence interval needs a variance over tasks."""


@dataclass(frozen=True)
class Evaluator:
    """The options of one evaluation, which `compare` runs."""

    samples: int
    """How many completions to sample for each task: the k of pass@k."""
    threshold: float | None
    """The least reward that passes. None stands for the highest possible reward, if that is known."""
    device: torch.device
    activity: Activity

    def compare(self, config: RunConfig, home: Path | None, step: StepChoice) -> Comparison:
        """Score version `step` and the base model on the held-out tasks. Runs on the model thread.

        `config` gives the tasks, rewards and sampling settings, and the node's folder `home` the weights.
        Without `home`, only the base model is scored.
        """
        self._check_arguments(home, step)
        quiet_libraries()
        self.activity.doing("reading the tasks and rewards")
        suite = TaskSuite.load(config.settings, config.folder, config.given)
        with closing(suite):
            _require_enough_tasks(suite.source.held_out)
            if home is None:
                by_version = {0: self._evaluate_base(suite)}
                warnings = []
            else:
                with Folder(home).current_run() as run:
                    by_version = dict(self._evaluate_step_and_base(suite, run, resolve_step(run, step)))
                    warnings = _caveats(suite, run, step)
        base_groups = by_version[0]
        if left_out := len(suite.source.held_out) - len(base_groups):
            warnings.append(left_out_warning(left_out))

        all_groups = [group for groups in by_version.values() for group in groups]
        failures = RewardDiagnostics.of(all_groups).failures
        if all(reward is None for group in all_groups for reward in group.scores.rewards):
            cause = next(iter(failures), "every reward returned None")
            raise NodeError(f"No sample could be scored: {cause}.")
        warnings += [f"{failure}." for failure in failures]

        if self.threshold is not None:
            thresholds = [self.threshold] * len(base_groups)
        elif max_rewards := suite.max_rewards(all_groups):
            thresholds = [max_rewards[group.replies.task.source] for group in base_groups]
        else:
            thresholds = None
        rewards = {
            version: [group.scores.rewards for group in groups] for version, groups in by_version.items()
        }
        return Comparison.of(rewards, thresholds, warnings)

    def _check_arguments(self, home: Path | None, step: StepChoice) -> None:
        if not 1 <= self.samples <= MAX_GROUP_SIZE:
            raise NodeError(f"Take 1 to {MAX_GROUP_SIZE} samples of each task, not {self.samples}.")
        if not math.isfinite(self.threshold or 0):
            raise NodeError(f"The threshold must be a finite number, not {self.threshold}.")
        if home is None and step not in (None, 0):
            raise NodeError(f"Step {step} of which run? Name its folder, with --dir.")

    def _evaluate_base(self, suite: TaskSuite) -> list[ScoredGroup]:
        """Score the model that the run file names, with no run."""
        with tempfile.TemporaryDirectory(prefix="rollswarm-") as scratch:
            shards = ShardStore(Path(scratch))
            model, context = import_context(
                suite,
                suite.loader.folder,
                shards,
                self.device,
                self.activity,
                planner=Machine.of(self.device).plan_inference,
            )
        return self._sample_and_score(context, suite.source.held_out, model.stop_ids, 0)

    def _evaluate_step_and_base(
        self, suite: TaskSuite, run: Run, step: int
    ) -> Iterator[tuple[int, list[ScoredGroup]]]:
        """Yield version `step` and version 0, each with its groups for the tasks that were not trained on."""
        suite = suite.with_default_max_tokens(run.state.recipe.sampling.max_tokens)
        try:
            context = TrainingContext.prepare(
                suite,
                run.manifest.model,
                run.shards,
                self.device,
                planner=Machine.of(self.device).plan_inference,
            )
            versions = Versions(context.policy, run)
            tasks = untrained_tasks(run, context, step)
            _require_enough_tasks(tasks)
            for version in dict.fromkeys((step, 0)):  # Only once if `step` is 0.
                self.activity.doing(f"rebuilding step {version}")
                versions.checkout_verified(version)
                yield version, self._sample_and_score(context, tasks, run.manifest.model.stop_ids, version)
        except MissingShard as error:
            raise NodeError(f"This node does not hold all of version {step} and the base: {error}.") from None

    def _sample_and_score(
        self, context: TrainingContext, tasks: list[Task], stop_ids: tuple[int, ...], version: int
    ) -> list[ScoredGroup]:
        progress = self.activity.doing(f"step {version}: sampling the held-out tasks", unit="%")
        engine = TransformersEngine(context.policy)
        scored = evaluate_tasks(
            context.suite, context.prompts, engine, stop_ids, version, progress, self.samples, tasks=tasks
        )
        return rescore_blocking(context.suite, scored, version, self.activity)


def _require_enough_tasks(tasks: list[Task]) -> None:
    if len(tasks) < _MIN_TASKS:
        raise NodeError(
            f"{len(tasks)} task(s) are held out and were never trained on, and an evaluation needs "
            f"{_MIN_TASKS} or more. See eval.tasks."
        )


def _caveats(suite: TaskSuite, run: Run, step: StepChoice) -> list[str]:
    """List the reasons why the scores may not mean what the user expects."""
    run_recipe = run.state.recipe
    file_recipe = suite.recipe(run_recipe.verification)
    caveats = []
    if file_recipe.tasks.digest != run_recipe.tasks.digest or file_recipe.eval.tasks != run_recipe.eval.tasks:
        caveats.append(
            "These are not the run's own held-out tasks, so it may have been trained on some of them."
        )
    elif step == "best":
        caveats.append("The best step was chosen on these very tasks, so its score is a little high.")
    if not run.manifest.model.is_named(suite.settings.model.name):
        caveats.append(
            f"The base model here is the run's, {run.manifest.model.name}, and not the run file's."
        )
    elif warning := revision_warning(run.manifest.model, suite.settings.model.revision):
        caveats.append(warning)
    return caveats
