"""A model that is ready to be trained on a task suite, and the measurement of its honest errors."""

import datetime
import itertools
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from ...swarm.broadcast.store import ShardStore
from ...verify import Evidence, Tolerance, calibrate
from ..config.settings import Settings
from ..inference.selfcheck import HALF_PRECISION_ROWS_AND_TOKENS
from ..lifecycle import keep_less_freed_memory
from ..optim.backend import Backend, SingleDevice
from ..planning.footprint import ASSUMED_PROMPT_TOKENS, Workload
from ..planning.machine import Machine, Planner
from ..policy.compute import Compute
from ..policy.loading import build_policy, import_model, load_initial_weights, model_shape, quiet_libraries
from ..policy.model import Policy
from ..policy.shape import ModelShape
from ..policy.tokenizer import load_tokenizer
from ..policy.versions import Versions
from ..ranks.backend import ShardedBackend
from ..ranks.coordinator import RankCoordinator
from ..recipe import Verification
from ..records import Job
from ..report.activity import Activity
from ..rollouts.calibration import (
    MAX_TOKENS,
    PROMPTS,
    calibration_jobs,
    generate_honestly,
    honest_evidence,
    late_jobs,
    trial_jobs,
)
from ..rollouts.drift import DEFAULT_MAX_DRIFT
from ..run.folder import Folder, Run
from ..run.manifest import ModelInfo, Probe
from ..tasks.max_tokens import choose_max_tokens
from ..tasks.prompts import Prompts
from ..tasks.suite import TaskSuite

_EXACT_ROWS_AND_TOKENS = (2, 4)
"""The size of each job of a probe under `exact` numerics."""
_PROBE_PROMPTS = 2
_DEFAULT_TOLERANCE_MARGIN = 3
"""A model whose errors are so many times smaller than the default tolerances allow needs no calibration."""


@dataclass(frozen=True)
class TrainingContext:
    """A model, with a task suite whose prompts are known to fit it. Its methods run on the model thread."""

    suite: TaskSuite
    backend: Backend
    prompts: Prompts
    tokenizer: Any
    date: datetime.date
    """The date that chat templates are given. It is the manifest's, so that prompts never change."""
    workload: Workload
    """What memory is planned for, by the longest of the first few prompts."""

    @classmethod
    def prepare(
        cls,
        suite: TaskSuite,
        model: ModelInfo,
        shards: ShardStore,
        device: torch.device,
        coordinator: RankCoordinator | None = None,
        planner: Planner | None = None,
    ) -> Self:
        """Build the policy, without its weights yet, and check that the suite's prompts fit it.

        With a `coordinator`, the policy is sharded over that one's ranks. Otherwise `planner` fits it to the
        machine, by default as a trainer that has the machine to itself.
        """
        shape = model_shape(model)
        prompts = build_prompts(suite, model, shape, shards)
        prompts.check(suite.source.listed)
        lengths = [len(prompts.encode(task)) for task in itertools.islice(suite.source.listed, PROMPTS)]
        workload = Workload.of(suite.settings, shape, max([ASSUMED_PROMPT_TOKENS, *lengths]))
        if coordinator is None:
            plan = (planner or Machine.of(device).plan_trainer)(shape, workload)
            if plan.compact:
                keep_less_freed_memory()
            backend = SingleDevice(build_policy(model, device, plan=plan))
        else:
            backend = ShardedBackend(model, coordinator)
        date = datetime.date.fromisoformat(model.date)
        return cls(suite, backend, prompts, prompts.tokenizer, date, workload)

    @classmethod
    def for_inference(cls, suite: TaskSuite, run: Run, device: torch.device) -> Self:
        """Prepare a run's policy, without its weights yet, for a command that only generates and verifies."""
        suite = suite.with_default_max_tokens(run.state.recipe.sampling.max_tokens)
        planner = Machine.of(device).plan_inference
        return cls.prepare(suite, run.manifest.model, run.shards, device, planner=planner)

    @property
    def policy(self) -> Policy:
        """The model that is trained."""
        return self.backend.policy

    def for_new_run(self) -> Self:
        """Return this context with the `sampling.max_tokens` and the update rule that a new run gets."""
        max_tokens = choose_max_tokens(self.suite, self.prompts, self.policy.max_sequence_length)
        suite = self.suite.with_default_max_tokens(max_tokens).with_default_off_policy("auto")
        return replace(self, suite=suite, prompts=self.prompts.with_max_tokens(max_tokens))

    def initial_verification(self, activity: Activity) -> Verification:
        """Return the verification settings that a new run starts with.

        Tolerances that the run file leaves out are calibrated, unless the defaults suffice for this model.
        """
        verification = self._calibrated_verification(DEFAULT_MAX_DRIFT, activity)
        if verification.tolerances != asdict(Tolerance()):
            activity.note(f"Tolerances: {', '.join(f'{name} = {value}' for name, value in verification)}.")
        return verification

    def amended_verification(self, run: Run, activity: Activity) -> Verification:
        """Return the verification settings for a run whose numerics the run file changes.

        They are calibrated as a new run's are, but on its last version, which is loaded into the policy.
        """
        activity.doing("loading the run's last version, to calibrate its new numerics")
        Versions(self.policy, run).checkout_verified(max(run.state.step, 0))
        return self._calibrated_verification(run.state.recipe.verification.max_drift, activity)

    def measure_honest_errors(self, activity: Activity) -> list[Evidence]:
        """Generate rollouts as an honest worker would, and return the evidence from verifying them.

        Under `fp16`, raises Float16Overflow if the model does not fit that dtype.
        """
        settings = self.suite.settings
        numerics = settings.verification.numerics
        jobs = calibration_jobs(
            self._first_prompts(PROMPTS), settings.sampling, self.policy.max_sequence_length
        )
        progress = activity.doing(f"calibrating {numerics} numerics on {self.policy.device}", unit="%")
        return honest_evidence(self.backend.new_packer(), jobs, numerics, progress)

    def slow_paths(self) -> list[str]:
        """Say where this model's architecture makes training slower. The policy must have its weights."""
        if self.backend.new_packer().can_pack:
            return []
        return [
            f"This architecture ({self.policy.config.model_type}) cannot share a prompt between rollouts, so "
            "the trainer runs each one alone, with its whole prompt. That is slower."
        ]

    def probe(self) -> Probe:
        """Generate a few completions with the current version, for workers to test their machines on."""
        jobs = self._probe_jobs()
        answers = generate_honestly(self.backend.new_packer(), jobs, "exact")
        completions = tuple(completion for answer in answers for completion in answer)
        return Probe(jobs=tuple(jobs), completions=completions)

    def _calibrated_verification(self, max_drift: float | None, activity: Activity) -> Verification:
        requested = self.suite.settings.verification
        # Under `fp16` it runs even if every tolerance is set, since it also finds an overflow.
        needs_calibration = requested.numerics == "fp16" or requested.has_unset_tolerances
        tolerance = Tolerance()
        if needs_calibration and not (requested.numerics == "exact" and self._default_tolerances_suffice()):
            tolerance = calibrate(self.measure_honest_errors(activity))
        defaults = Verification(numerics=requested.numerics, max_drift=max_drift, **asdict(tolerance))
        return requested.with_defaults(defaults)

    def _default_tolerances_suffice(self) -> bool:
        """Return whether this model's float32 errors are far within the default tolerances, as most are."""
        sampling = self.suite.settings.sampling
        trials = [self._probe_jobs()]
        if sampling.max_tokens > MAX_TOKENS:
            rows, tokens = HALF_PRECISION_ROWS_AND_TOKENS
            prompts = self._first_prompts(PROMPTS)
            trials.append(late_jobs(prompts, sampling, self.policy.max_sequence_length, rows, tokens)[-1:])
        packer = self.backend.new_packer()
        errors = (Evidence.pool(honest_evidence(packer, jobs, "exact")).logit_error for jobs in trials)
        return all(_DEFAULT_TOLERANCE_MARGIN * error < Tolerance().usual_error for error in errors)

    def _probe_jobs(self) -> list[Job]:
        sampling = self.suite.settings.sampling
        is_exact = self.suite.settings.verification.numerics == "exact"
        rows, tokens = _EXACT_ROWS_AND_TOKENS if is_exact else HALF_PRECISION_ROWS_AND_TOKENS
        prompts = self._first_prompts(_PROBE_PROMPTS)
        return trial_jobs(prompts, sampling.temperature, rows, min(tokens, sampling.max_tokens))

    def _first_prompts(self, count: int) -> list[list[int]]:
        return [self.prompts.encode(self.suite.source.at(position)) for position in range(count)]


def build_prompts(suite: TaskSuite, model: ModelInfo, shape: ModelShape, shards: ShardStore) -> Prompts:
    """Build the encoder of a suite's prompts for a model, without loading its weights."""
    return Prompts(
        load_tokenizer(shards.read(model.tokenizer), model.config),
        suite.settings.tasks,
        shape.context,
        suite.settings.sampling.max_tokens,
        datetime.date.fromisoformat(model.date),
        suite.episode_runner.tools,
        shape.vocabulary,
    )


def import_context(
    suite: TaskSuite,
    relative_to: Path,
    shards: ShardStore,
    device: torch.device,
    activity: Activity,
    coordinator: RankCoordinator | None = None,
    planner: Planner | None = None,
) -> tuple[ModelInfo, TrainingContext]:
    """Import the run file's model into `shards` as version 0, and return its description and its context."""
    settings = suite.settings
    model = import_model(
        settings.model.name,
        relative_to,
        shards,
        activity.doing,
        settings.lora,
        settings.training.seed,
        revision=settings.model.revision,
    )
    activity.doing("checking the prompts")
    context = TrainingContext.prepare(suite, model, shards, device, coordinator, planner)
    load_initial_weights(context.policy, model, shards)
    return model, context.for_new_run()


async def measure_for_calibration(
    settings: Settings, relative_to: Path, home: Path | None, compute: Compute, activity: Activity
) -> list[Evidence]:
    """Measure honest errors for `rollswarm calibrate`.

    That is done on the last version of the run in `home`, or without one on the run file's model.
    """

    def measure() -> list[Evidence]:
        suite = TaskSuite.load(settings, relative_to)
        if home is None:
            planner = Machine.of(compute.device).plan_inference
            with tempfile.TemporaryDirectory(prefix="rollswarm-") as scratch:
                _, context = import_context(
                    suite, relative_to, ShardStore(Path(scratch)), compute.device, activity, planner=planner
                )
        else:
            with Folder(home).current_run() as run:
                context = TrainingContext.for_inference(suite, run, compute.device)
                Versions(context.policy, run).checkout_verified(max(run.state.step, 0))
        return context.measure_honest_errors(activity)

    quiet_libraries()
    return await compute(measure)
