"""`rollswarm eval`: scoring one or two versions on the same tasks, with the same sampling seeds."""

import gc
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from ...swarm.broadcast.store import MissingShard, ShardStore
from ..config.benchmark import BenchmarkConfig
from ..config.run_config import RunConfig
from ..errors import NodeError
from ..inference.engine import TransformersEngine
from ..owner.orders import revision_warning
from ..planning.machine import Machine
from ..policy.loading import import_model, load_initial_weights, model_shape, quiet_libraries
from ..policy.memory import release_cached_memory
from ..policy.versions import Versions
from ..recipe import MAX_GROUP_SIZE
from ..report.activity import Activity
from ..report.eval_result import Comparison, TaskSelection, Version
from ..report.table_file import check_table_path, write_rows
from ..run.evals import resolve_step
from ..run.folder import Folder, Run
from ..run.manifest import ModelInfo
from ..tasks.evaluation import evaluate_tasks
from ..tasks.prompts import Prompts, PromptTooLong
from ..tasks.scores import ScoredGroup
from ..tasks.sources.benchmark import MAX_BENCHMARK_TASKS
from ..tasks.suite import TaskSuite
from ..tasks.task import Task
from ..training.context import TrainingContext, build_prompts
from ..training.held_out import left_out_warning, untrained_among
from ..training.reward_retries import rescore_blocking
from .eval_rows import completion_rows

StepChoice = int | Literal["best"] | None
Results = dict[Version, list[ScoredGroup]]
"""Each version's groups, one for each task. A version that another is compared with comes first."""

DEFAULT_SAMPLES = 4

_MIN_TASKS = 2
"""A confidence interval needs a variance over tasks."""
_MAX_FAILURES_SHOWN = 3


@dataclass(frozen=True)
class VersionChoice:
    """A version as the user names it."""

    home: Path | None = None
    """The node's folder that holds the weights."""
    step: StepChoice = None


@dataclass
class _Model:
    """A model's stored weights, and the versions of it that are to be scored."""

    info: ModelInfo
    shards: ShardStore
    run: Run | None = None
    """None for the run file's model, which has only version 0."""
    prefix: str = ""
    """What tells its versions' labels from those of another model."""
    versions: list[Version] = field(default_factory=list)

    def add_version(self, step: StepChoice) -> None:
        """Choose a version to score. Raises NodeError if the run has no such step."""
        number = 0 if self.run is None else resolve_step(self.run, step)
        label = f"step {number}" if number else "base"
        version = Version(self.prefix + label, self.info.name, number)
        if version not in self.versions:
            self.versions.append(version)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """The options of one evaluation, which `compare` runs."""

    device: torch.device
    activity: Activity
    config: RunConfig
    """The tasks, rewards and sampling settings, and the model to score if no folder is named."""
    limit: int | None = None
    """How many of the tasks to take, from the first."""
    samples: int | None = None
    """How many completions to sample for each task: the k of pass@k."""
    greedy: bool = False
    threshold: float | None = None
    """The least reward that passes. None stands for the highest possible reward, if that is known."""
    output: Path | None = None
    """The new file for every completion and its rewards."""

    @property
    def is_benchmark(self) -> bool:
        """Whether all of the source's tasks are scored, and not its held-out ones."""
        return isinstance(self.config, BenchmarkConfig)

    def compare(self, chosen: VersionChoice, against: VersionChoice) -> Comparison:
        """Score the `chosen` version, and the one to compare it `against`. Runs on the model thread.

        Without a folder of its own, `against` is a version of the same run, by default the base model.
        """
        self._check_arguments(chosen, against)
        quiet_libraries()
        self.activity.doing("reading the tasks and rewards")
        with ExitStack() as stack:
            suite = stack.enter_context(closing(self._load_suite()))
            self._require_enough_tasks(suite.source.held_out)
            models = self._open_models(suite, chosen, against, stack)
            if run := next((model.run for model in reversed(models) if model.run), None):
                suite = suite.with_default_max_tokens(run.state.recipe.sampling.max_tokens)
            tasks, selection, warnings = self._select_tasks(suite, models)
            warnings += self._caveats(suite, models, has_best="best" in (chosen.step, against.step))
            if self.is_benchmark:
                suite = suite.with_benchmark_tasks(tasks)
            results: Results = {}
            for model in models:
                results |= self._score_versions(suite, model, tasks, has_own_limit=run is None)
                gc.collect()  # Two models need not fit in memory together.
                release_cached_memory(self.device)
        return self._report(suite, results, selection, warnings)

    def _check_arguments(self, chosen: VersionChoice, against: VersionChoice) -> None:
        if self.samples is not None and not 1 <= self.samples <= MAX_GROUP_SIZE:
            raise NodeError(f"Take 1 to {MAX_GROUP_SIZE} samples of each task, not {self.samples}.")
        if self.greedy and self.samples not in (None, 1):
            raise NodeError("Greedy decoding has one completion for each task. Drop --samples or --greedy.")
        if self.limit is not None and not _MIN_TASKS <= self.limit <= MAX_BENCHMARK_TASKS:
            raise NodeError(f"The limit is {_MIN_TASKS} to {MAX_BENCHMARK_TASKS:,} tasks, not {self.limit}.")
        if not math.isfinite(self.threshold or 0):
            raise NodeError(f"The threshold must be a finite number, not {self.threshold}.")
        if chosen.home is None and chosen.step not in (None, 0):
            raise NodeError(f"Step {chosen.step} of which run? Name its folder, with --dir.")
        if chosen.home is None and against.home is None and against.step is not None:
            raise NodeError(f"Against step {against.step} of which run? Name its folder, with --dir.")
        if self.output is not None:
            check_table_path(self.output)

    def _load_suite(self) -> TaskSuite:
        config = self.config
        if not isinstance(config, BenchmarkConfig):
            return TaskSuite.load(config.settings, config.folder, config.given)
        try:
            return TaskSuite.load_benchmark(config.settings, config.folder, config.given, self.limit)
        except NodeError as error:
            if not config.ignores_options:
                raise
            raise type(error)(
                f"{error} This run file's tasks.options are for its own source. To give --tasks some, "
                "use a run file without tasks.source."
            ) from None

    def _open_models(
        self, suite: TaskSuite, chosen: VersionChoice, against: VersionChoice, stack: ExitStack
    ) -> list[_Model]:
        """Open the one or two models to score, with that of `against` first. `stack` closes them."""

        def open_run(home: Path) -> _Model:
            run = stack.enter_context(Folder(home).current_run())
            return _Model(run.manifest.model, run.shards, run)

        other_home = against.home
        if other_home and chosen.home and other_home.resolve() == chosen.home.resolve():
            other_home = None
        other = open_run(other_home) if other_home else None
        model = open_run(chosen.home) if chosen.home else self._import_model(suite, stack)
        if other_home and other:
            other.prefix, model.prefix = _label_prefixes(other_home, chosen.home or Path(model.info.name))
        models = [other, model] if other else [model]
        is_against_base = against == VersionChoice()
        models[0].add_version(0 if is_against_base else against.step)
        model.add_version(chosen.step)
        if not is_against_base and not other and len(model.versions) == 1:
            raise NodeError(
                f"That compares step {model.versions[0].step} with itself. Name another version, "
                "with --step, --against or --against-step."
            )
        return models

    def _import_model(self, suite: TaskSuite, stack: ExitStack) -> _Model:
        """Import the model that the run file names, into a folder that `stack` deletes."""
        settings = suite.settings
        shards = ShardStore(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollswarm-"))))
        info = import_model(
            settings.model.name,
            suite.loader.folder,
            shards,
            self.activity.doing,
            settings.lora,
            settings.training.seed,
            revision=settings.model.revision,
        )
        return _Model(info, shards)

    def _select_tasks(
        self, suite: TaskSuite, models: Sequence[_Model]
    ) -> tuple[list[Task], TaskSelection, list[str]]:
        """Choose the tasks that fit every model and that none has trained on, and warn of the others."""
        self.activity.doing("checking the prompts")
        tasks = suite.source.held_out[: self.limit]
        too_long: list[PromptTooLong] = []
        trained_on = 0
        for model in models:
            try:
                prompts = build_prompts(suite, model.info, model_shape(model.info), model.shards)
            except MissingShard as error:
                raise _missing_weights_error(model, error) from None
            if self.is_benchmark:
                tasks = list(_fitting_tasks(tasks, prompts, too_long))
            if model.run:
                last_step = max(version.step for version in model.versions)
                untrained = untrained_among(model.run, tasks, prompts, last_step)
                trained_on += len(tasks) - len(untrained)
                tasks = untrained

        warnings = []
        if too_long:
            warnings.append(f"{len(too_long)} task(s) are too long, and are left out. One is {too_long[0]}")
        if trained_on and self.is_benchmark:
            warnings.append(f"{trained_on} task(s) were trained on, and are left out.")
        elif trained_on:
            warnings.append(left_out_warning(trained_on))
        self._require_enough_tasks(tasks, warnings)
        if self.is_benchmark and (repeats := _count_repeats(tasks)):
            warnings.append(
                f"{repeats} task(s) repeat an earlier one's prompt. They are scored, and the intervals "
                "take them for different tasks."
            )
        selection = TaskSelection(
            benchmark=_benchmark_name(suite) if self.is_benchmark else None,
            rows=suite.source.held_out_from,
            limit=self.limit,
            too_long=len(too_long),
            trained_on=trained_on,
        )
        return tasks, selection, warnings

    def _require_enough_tasks(self, tasks: Sequence[Task], reasons: Sequence[str] = ()) -> None:
        if len(tasks) >= _MIN_TASKS:
            return
        if self.is_benchmark:
            problem = f"{len(tasks)} task(s) can be scored, and an evaluation needs {_MIN_TASKS} or more."
            raise NodeError(" ".join([problem, *reasons]))
        raise NodeError(
            f"{len(tasks)} task(s) are held out and were never trained on, and an evaluation needs "
            f"{_MIN_TASKS} or more. See eval.tasks, or score every row of a file with --tasks."
        )

    def _caveats(self, suite: TaskSuite, models: Sequence[_Model], has_best: bool) -> list[str]:
        """List the reasons why the scores may not mean what the user expects."""
        caveats = []
        if not self.is_benchmark:
            for model in models:
                if model.run and not _has_own_held_out_tasks(suite, model.run):
                    whose = f"{model.prefix.strip()}'s" if model.prefix else "the run's"
                    caveats.append(
                        f"These are not {whose} own held-out tasks, so it may have been trained on some "
                        "of them."
                    )
            if has_best and len(caveats) < sum(model.run is not None for model in models):
                caveats.append("The best step was chosen on these very tasks, so its score is a little high.")
        [model, *others] = models
        if model.run and not others:
            requested = suite.settings.model
            if not model.info.is_named(requested.name):
                caveats.append(
                    f"The base model here is the run's, {model.info.name}, and not the run file's."
                )
            elif warning := revision_warning(model.info, requested.revision):
                caveats.append(warning)
        return caveats

    def _score_versions(
        self, suite: TaskSuite, model: _Model, tasks: Sequence[Task], has_own_limit: bool
    ) -> Results:
        """Load a model, and score its versions. With `has_own_limit`, `max_tokens` is that of a new run."""
        planner = Machine.of(self.device).plan_inference
        try:
            context = TrainingContext.prepare(suite, model.info, model.shards, self.device, planner=planner)
            if has_own_limit:
                context = context.for_new_run()
            if model.run is None:
                load_initial_weights(context.policy, model.info, model.shards)
                [base] = model.versions
                return {base: self._sample_and_score(context, tasks, model.info, base)}
            versions = Versions(context.policy, model.run)
            groups: Results = {}
            for version in sorted(model.versions, key=lambda version: version.step, reverse=True):
                self.activity.doing(f"{version.label}: rebuilding the weights")
                versions.checkout_verified(version.step)
                groups[version] = self._sample_and_score(context, tasks, model.info, version)
        except MissingShard as error:
            raise _missing_weights_error(model, error) from None
        return {version: groups[version] for version in model.versions}

    def _sample_and_score(
        self, context: TrainingContext, tasks: Sequence[Task], model: ModelInfo, version: Version
    ) -> list[ScoredGroup]:
        progress = self.activity.doing(f"{version.label}: generating for {len(tasks)} tasks", unit="%")
        scored = evaluate_tasks(
            context.suite,
            context.prompts,
            TransformersEngine(context.policy),
            model.stop_ids,
            version.step,
            progress,
            self.samples or (1 if self.greedy else DEFAULT_SAMPLES),
            tasks=tasks,
            greedy=self.greedy,
        )
        return rescore_blocking(context.suite, scored, version.step, self.activity)

    def _report(
        self, suite: TaskSuite, results: Results, selection: TaskSelection, warnings: list[str]
    ) -> Comparison:
        """Compute the scores, and write the output file. Raises NodeError if no sample has a score."""
        all_groups = [group for groups in results.values() for group in groups]
        failures = list(dict.fromkeys(failure for group in all_groups for failure in group.scores.failures))
        if all(reward is None for group in all_groups for reward in group.scores.rewards):
            cause = next(iter(failures), "every reward returned None")
            raise NodeError(f"No sample could be scored: {cause}.")

        tasks = [group.replies.task for group in next(iter(results.values()))]
        if self.threshold is not None:
            thresholds = [self.threshold] * len(tasks)
        elif max_rewards := suite.max_rewards(all_groups):
            thresholds = [max_rewards[task.source] for task in tasks]
        else:
            thresholds = None
        if self.output is not None:
            write_rows(self.output, completion_rows(results, thresholds))
        return Comparison.of(
            {version: [group.scores.rewards for group in groups] for version, groups in results.items()},
            thresholds,
            warnings + [f"{failure}." for failure in failures[:_MAX_FAILURES_SHOWN]],
            selection,
            greedy=self.greedy,
            truncated=sum(group.replies.stopped.count(False) for group in all_groups),
        )


def _label_prefixes(first: Path, second: Path) -> tuple[str, str]:
    """Name two folders by their last parts, or by as much of their paths as tells them apart."""
    first, second = (Path(os.path.abspath(path)) for path in (first, second))  # noqa: PTH100 (it drops "..")
    if first.name != second.name:
        return f"{first.name} ", f"{second.name} "
    if first == second:  # A run's folder has the name of the run file's model.
        return f"{first.name} ", ""
    common = os.path.commonpath([first.parent, second.parent])
    return f"{first.relative_to(common)} ", f"{second.relative_to(common)} "


def _fitting_tasks(tasks: Sequence[Task], prompts: Prompts, too_long: list[PromptTooLong]) -> Iterator[Task]:
    """Yield the tasks that leave room for a reply, and add an error to `too_long` for each other one."""
    for task in tasks:
        try:
            prompts.encode(task)
        except PromptTooLong as error:
            too_long.append(error)
        else:
            yield task


def _count_repeats(tasks: Sequence[Task]) -> int:
    """Count the rows whose prompt is that of an earlier row. A generator's games may well open alike."""
    counts = Counter(repr((task.prompt, task.template_inputs)) for task in tasks if task.row is not None)
    return counts.total() - len(counts)


def _benchmark_name(suite: TaskSuite) -> str:
    name = suite.settings.tasks.source or ""
    return Path(name).name if Path(name).is_absolute() else name


def _has_own_held_out_tasks(suite: TaskSuite, run: Run) -> bool:
    run_recipe = run.state.recipe
    file_recipe = suite.recipe(run_recipe.verification)
    has_same_tasks = file_recipe.tasks.digest == run_recipe.tasks.digest
    return has_same_tasks and file_recipe.eval.tasks == run_recipe.eval.tasks


def _missing_weights_error(model: _Model, error: MissingShard) -> NodeError:
    labels = " and ".join(version.label for version in model.versions)
    return NodeError(f"This node does not hold all the weights of {labels}: {error}.")
