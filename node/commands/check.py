"""`rollswarm check`: a dry run that samples and scores the first groups of step 1, and tries the loss.

It runs in one process, opens no port and keeps nothing.
"""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ...swarm.broadcast.store import ShardStore
from ...swarm.wire import derive
from ..config.run_config import RunConfig
from ..config.settings import Settings
from ..errors import NodeError
from ..inference.engine import TransformersEngine
from ..inference.packing import Packer
from ..optim.gradient import dry_run_loss
from ..planning.footprint import Workload
from ..planning.machine import Machine
from ..planning.refusal import LeastNeed
from ..policy.loading import quiet_libraries, read_shape
from ..policy.shape import ModelShape
from ..records import Batch, Group, Job, Rollout, Slot
from ..report.activity import Activity
from ..report.check_result import CheckedCompletion, CheckedGroup, CheckResult
from ..report.metrics import episode_metrics
from ..rollouts.plan import job_for
from ..rollouts.verification import collect_evidence
from ..run.evals import mean_reward, unscored_floor
from ..run.manifest import ModelInfo
from ..run.resources import ResourceEstimate
from ..tasks.evaluation import sample_episodes
from ..tasks.scores import RewardDiagnostics, ScoredGroup
from ..tasks.suite import TaskSuite
from ..training.context import TrainingContext, import_context
from .check_lengths import advise_on_lengths, advise_on_thinking, reply_lengths
from .estimate import least_memory, memory_on

_WARNING_SHARE = 0.75
"""From this share of zero-variance groups, the user gets a warning."""


def dry_run(config: RunConfig, group_count: int, device: torch.device, activity: Activity) -> CheckResult:
    """Sample and score `group_count` groups, and at least one for each source. Runs on the model thread.

    What would keep the run from starting raises NodeError. What would spoil a step is in the result.
    """
    quiet_libraries()
    machine = Machine.of(device)
    _require_room_to_sample(config, machine, activity)
    activity.doing("reading the tasks and rewards")
    suite = TaskSuite.load(config.settings, config.folder, config.given)
    group_count = max(group_count, len(suite.source.parts))
    with closing(suite), tempfile.TemporaryDirectory(prefix="rollswarm-") as scratch:
        model, context = import_context(
            suite, config.folder, ShardStore(Path(scratch)), device, activity, planner=machine.plan_inference
        )
        if config.settings.verification.numerics == "fp16":
            context.measure_honest_errors(activity)  # A model that overflows float16 could not start.
        groups, scored_groups = _sample_and_score(context, model, group_count, activity)
        rollouts = [rollout.up_to_stop for group in groups for rollout in group.rollouts]
        settings = context.suite.settings
        lengths = reply_lengths(rollouts, settings.sampling.max_tokens, model.stop_ids)
        advice = advise_on_lengths(lengths, settings, context.prompts, suite.source.listed)

    activity.doing("trying the loss")
    problems = [f"{failure}." for failure in RewardDiagnostics.of(scored_groups).failures]
    problems += _try_custom_loss(context, groups)

    rewards = [rollout.reward for rollout in rollouts]
    reward = mean_reward(rewards, unscored_floor(rewards))
    if reward is None and not problems:
        problems.append("No completion got a score: every reward function returned None.")
    flat_share = sum(group.is_flat for group in groups) / group_count
    truncated_share = sum(not rollout.stopped for rollout in rollouts) / len(rollouts)
    episodes = {name.partition("/")[2]: value for name, value in episode_metrics(rollouts).items()}

    warnings = []
    if reward is not None:  # With no scores at all, every group counts as zero-variance.
        warnings += _zero_variance_warnings(flat_share)
    warnings += advice.warnings
    if not suite.source.held_out:
        warnings.append(
            "No task is held out, so the run will have no score and no best version. See eval.tasks."
        )
    if episodes:
        warnings += [*_episode_warnings(episodes, suite), *suite.episode_runner.warnings]
    warnings += _template_kwargs_warnings(context)
    thinking_note = advise_on_thinking(scored_groups, context.prompts)

    warnings += [*context.slow_paths(), *TransformersEngine(context.policy).slow_paths()]
    shape = context.policy.shape
    workload = context.workload
    if shortfall := _need_to_train(machine, settings, shape, workload).shortfall():
        warnings.append(f"`rollswarm train` would refuse this run here. {shortfall}")

    return CheckResult(
        model=model.name,
        model_bytes=model.weights.size,
        tasks=suite.source.size,
        held_out=len(suite.source.held_out),
        groups=[_to_checked_group(context, scored) for scored in scored_groups],
        reward=reward,
        flat_share=flat_share,
        truncated_share=truncated_share,
        reply_tokens=sorted(length.tokens for length in lengths),
        max_tokens=settings.sampling.max_tokens,
        suggested_max_tokens=advice.max_tokens,
        episodes=episodes,
        worker_memory_least=least_memory("cpu", shape, workload, trainers=0, workers=1).host,
        worker_memory_most=memory_on(Machine.of(torch.device("cpu")), shape, workload, trainers=0, workers=1),
        worker_disk=ResourceEstimate.of(model).disk,
        disclosure=_disclosure(suite),
        warnings=warnings,
        notes=[*advice.notes, thinking_note] if thinking_note else advice.notes,
        problems=problems,
    )


def _require_room_to_sample(config: RunConfig, machine: Machine, activity: Activity) -> None:
    """Refuse a model that cannot even generate here. One that cannot train here may train elsewhere."""
    activity.doing("checking that the model fits")
    settings = config.settings
    shape = read_shape(settings.model, settings.lora, config.folder)
    workload = replace(Workload.of(settings, shape), allows_bfloat16=False)
    if not LeastNeed(machine, shape, workload, trainers=0, workers=1).fits:
        raise NodeError(_need_to_train(machine, settings, shape, workload).shortfall())


def _need_to_train(machine: Machine, settings: Settings, shape: ModelShape, workload: Workload) -> LeastNeed:
    return LeastNeed(machine, shape, workload, workers=int(settings.mode == "joint"))


def _sample_and_score(
    context: TrainingContext, model: ModelInfo, group_count: int, activity: Activity
) -> tuple[list[Group], list[ScoredGroup]]:
    """Return each group twice: as the loss takes it, and with its texts and each reward's scores."""
    suite = context.suite
    sampling = suite.settings.sampling
    packer = Packer(context.policy)
    engine = TransformersEngine(context.policy)
    slots = list(itertools.islice(_first_step_slots(suite.settings), group_count))
    tasks = [suite.source.for_slot(slot) for slot in slots]
    jobs = [
        job_for(slot, context.prompts.encode(task), sampling, model.stop_ids)
        for slot, task in zip(slots, tasks, strict=True)
    ]

    def sample_turn(turn_jobs: list[Job]) -> list[list[Rollout]]:
        answers = engine.generate(turn_jobs, activity.doing(f"sampling {len(turn_jobs)} groups", unit="%"))
        activity.doing("scoring")
        return [
            [rollout for _, rollout in collect_evidence(packer, job, completions)]
            for job, completions in zip(turn_jobs, answers, strict=True)
        ]

    rollouts = sample_episodes(suite, context.prompts, tasks, jobs, sample_turn)
    scored_groups = suite.score(list(zip(tasks, rollouts, strict=True)), context.prompts, 0)
    groups = [
        scored.applied_to(Group(slot=slot, temperature=sampling.temperature, turns=(), rollouts=()))
        for slot, scored in zip(slots, scored_groups, strict=True)
    ]
    return groups, scored_groups


def _first_step_slots(settings: Settings) -> Iterator[Slot]:
    """Yield slots of step 1 without end. The sources of a mix take turns, each at its lowest difficulty."""
    sources = list(settings.tasks.sources_by_name)
    for index in itertools.count():
        nonce = derive("slot", settings.training.seed, 1, index)
        task, source_index = divmod(index, len(sources))
        yield Slot(step=1, index=index, task=task, nonce=nonce, version=0, source=sources[source_index])


def _try_custom_loss(context: TrainingContext, groups: list[Group]) -> list[str]:
    """Run the user's own loss function, if there is one, and return its error, if it has one."""
    settings = context.suite.settings
    loss_function = context.suite.loss_function
    if loss_function is None:
        return []
    trained_groups = Batch(groups=tuple(groups)).trained_groups
    # If every rollout were masked as truncated, the function would never be called.
    loss = settings.loss.model_copy(update={"mask_truncated": False})
    try:
        dry_run_loss(
            Packer(context.policy), trained_groups, loss, settings.sampling.max_tokens, loss_function
        )
    except NodeError as error:
        return [str(error)]
    return []


def _to_checked_group(context: TrainingContext, scored: ScoredGroup) -> CheckedGroup:
    replies = scored.replies
    scores = scored.scores
    task = replies.task
    completions = [
        CheckedCompletion(
            text=text,
            tokens=len(replies.ids[index]),
            stopped=replies.stopped[index],
            reward=scores.rewards[index],
            scores={name: values[index] for name, values in scores.parts.items()},
            extras={name: values[index] for name, values in scores.extras.items() if index < len(values)},
            dialogue=replies.dialogues[index] if replies.dialogues else None,
        )
        for index, text in enumerate(replies.texts)
    ]
    answer = task.columns.get("answer")
    prompt = context.tokenizer.decode(context.prompts.encode(task))
    return CheckedGroup(task.origin, prompt, None if answer is None else str(answer), completions)


def _disclosure(suite: TaskSuite) -> str:
    """State what workers will see of the run, and what stays with the trainers."""
    visible = "the prompts and observations" if suite.episode_runner.sources else "the prompts"
    audience = "Every worker that you admit" if suite.settings.access.private else "Anyone with the invite"
    return (
        f"{audience} will see {visible}, the weights and the rewarded completions. "
        "The other columns, the held-out tasks and your code stay with the trainers."
    )


def _zero_variance_warnings(flat_share: float) -> list[str]:
    if flat_share < _WARNING_SHARE:
        return []
    return [
        f"{flat_share:.0%} of these groups are zero-variance: their rewards are all equal. Easier tasks, "
        "partial credit, a larger sampling.group_size or training.refills give the model more to "
        "learn from."
    ]


def _episode_warnings(episodes: dict[str, float], suite: TaskSuite) -> list[str]:
    warnings = []
    calls = episodes["tool_calls"]
    if any(suite.episode_runner.tools.values()) and episodes["tool_failures"] == calls:
        symptom = f"All {calls:.0f} tool calls failed" if calls else "No episode called a tool"
        warnings.append(f"{symptom}. Show a call in tasks.system, or start from a model that knows tools.")
    if episodes["context_limit"]:
        warnings.append(
            f"{episodes['context_limit']:.0f} episodes outgrew the context. Lower episodes.max_turns, "
            "episodes.max_observation or sampling.max_tokens."
        )
    return warnings


def _template_kwargs_warnings(context: TrainingContext) -> list[str]:
    """Warn of each name in `chat_template_kwargs` that the chat template never mentions."""
    template = str(context.tokenizer.chat_template)
    sources = context.suite.settings.tasks.sources_by_name.values()
    unused = {name for source in sources for name in source.chat_template_kwargs if name not in template}
    return [
        f'The chat template has no use for "{name}", of tasks.chat_template_kwargs.'
        for name in sorted(unused)
    ]
