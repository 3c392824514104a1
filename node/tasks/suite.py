"""The `TaskSuite`: a run file's tasks, rewards and environments, loaded and checked against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ...swarm.wire import derive
from ..config.settings import SINGLE_TURN_ONLY, LossSettings, Settings, SourceSettings
from ..config.user_code import CodeLoader, LoadedCode
from ..errors import NodeError
from ..recipe import MAX_GROUP_TOKENS, SINGLE_SOURCE, Fingerprint, Loss, Recipe, SourceSpec, Verification
from ..records import Rollout
from .episodes.agents import openenv_server, verifiers_options
from .episodes.runner import EpisodeRunner
from .prompts import Prompts
from .rewards.protocol import FinalAnswer
from .rewards.scorer import AGENT_LABEL, ENVIRONMENT_LABEL, Replies, Scorer, TrainingProgress
from .scores import ScoredGroup
from .sources.benchmark import Benchmark
from .sources.loading import Mix, open_benchmark, open_source
from .task import Task

_REWARDS_FROM_0_TO_1 = {
    f"builtin:{name}"
    for name in ("number", "exact", "regex", "json_schema", "math", "unit_tests", "gym", "judge")
}
_UNHASHED_SOURCE_FIELDS = {"name", "source", "held_out", "tools", "environment", "agent", "weight"}
"""Left out of the tasks' digest: paths may differ between trainers, and weights are amended in the recipe."""
_RECIPE_SECTIONS = ("sampling", "episodes", "curriculum", "training", "eval", "access")
"""The sections of a run file that the run's recipe replaces whole."""
_MAX_TASKS_NAME = 1024


@dataclass(frozen=True)
class TaskSuite:
    """Everything that a run file says to load: tasks, rewards, environments and any custom loss.

    It owns the child processes in which the owner's code runs, so close it after use.
    """

    settings: Settings
    loader: CodeLoader
    source: Mix
    scorer: Scorer
    episode_runner: EpisodeRunner
    loss_function: LoadedCode | None

    @classmethod
    def load(cls, settings: Settings, folder: Path, given: Mapping[str, Any] | None = None) -> Self:
        """Load and check all that `settings` names.

        Its paths are relative to `folder`. `given` holds the objects passed through the Python API,
        under the names that stand for them in `settings`.
        """
        loader = CodeLoader(folder, given or {}, hashes_helpers=settings.share is None)
        return cls._assemble(settings, loader)

    @classmethod
    def load_benchmark(
        cls, settings: Settings, folder: Path, given: Mapping[str, Any], limit: int | None
    ) -> Self:
        """Load as `load` does, but hold out all tasks of the only source, or the first `limit`."""
        loader = CodeLoader(folder, given, hashes_helpers=settings.share is None)
        with ExitStack() as stack:
            source = stack.enter_context(closing(open_benchmark(settings, loader, limit)))
            suite = cls._assemble(settings, loader, source)
            stack.pop_all()
        return suite

    @classmethod
    def _assemble(
        cls,
        settings: Settings,
        loader: CodeLoader,
        source: Mix | None = None,
        scorer: Scorer | None = None,
        episode_runner: EpisodeRunner | None = None,
        loss_function: LoadedCode | None = None,
    ) -> Self:
        """Load the parts that are not given. A failure closes only those."""
        is_already_checked = source is not None and scorer is not None
        if loss_function is None and settings.loss.use:
            loss_function = loader.load(settings.loss.use)
        with ExitStack() as stack:
            if source is None:
                source = stack.enter_context(closing(open_source(settings, loader)))
            if scorer is None:
                scorer = stack.enter_context(closing(Scorer(settings.rewards, loader)))
            if episode_runner is None:
                episode_runner = stack.enter_context(closing(EpisodeRunner(settings, loader)))
            if episode_runner.sources and settings.share:
                raise NodeError(f"{settings.tasks.source} is an environment, and {SINGLE_TURN_ONLY}.")
            for name, part in source.parts.items():
                has_reward = any(reward.applies_to(name) for reward in settings.rewards)
                if not has_reward and name not in episode_runner.rewarding_sources:
                    raise NodeError(
                        f"Nothing scores {settings.tasks.sources_by_name[name].source}. Add [[rewards]] for "
                        "it."
                    )
                if not is_already_checked:
                    scorer.check(part.listed, name, has_environments=name in episode_runner.trl_sources)
                episode_runner.agents.check(part.listed, name)
            stack.pop_all()
        return cls(settings, loader, source, scorer, episode_runner, loss_function)

    def close(self, keep: "TaskSuite | None" = None) -> None:
        """End the processes of the owner's code, except those that this suite shares with `keep`."""
        kept_parts = () if keep is None else (keep.source, keep.scorer, keep.episode_runner)
        for part in (self.source, self.scorer, self.episode_runner):
            if not any(part is kept for kept in kept_parts):
                part.close()

    def max_rewards(self, groups: Sequence[ScoredGroup]) -> dict[str, float] | None:
        """Return each source's highest possible reward, or None unless every function scores from 0 to 1.

        Most built-in rewards are known to. For any other function, the scores in `groups` must show it.
        """
        seen_scores = defaultdict[str, set[float]](set)
        for group in groups:
            for label, scores in group.scores.parts.items():
                seen_scores[label].update(score for score in scores if score is not None)
        rewards = dict(zip(self.scorer.labels, self.settings.rewards, strict=True))
        highest = {}
        for source in {group.replies.task.source for group in groups}:
            weights = {label: reward.weight for label, reward in rewards.items() if reward.applies_to(source)}
            if source in self.episode_runner.rewarding_sources:
                weights[self._episode_label(source)] = 1.0
            for label, weight in weights.items():
                is_known = label in rewards and rewards[label].use in _REWARDS_FROM_0_TO_1
                if (
                    weight
                    and not is_known
                    and not _runs_from_0_to_1(seen_scores[label], weight, len(weights))
                ):
                    return None
            highest[source] = sum(max(weight, 0.0) for weight in weights.values())
        return highest if all(highest.values()) else None

    def recipe(self, verification: Verification) -> Recipe:
        """Build the recipe, a run's replicated settings, that this suite stands for."""
        settings = self.settings
        sources = settings.tasks.sources_by_name.values()
        hashed_settings = [_hashed_settings(source) for source in sources]
        source_terms = ()
        if settings.tasks.mix or settings.tasks.difficulty:
            source_terms = tuple(
                SourceSpec(name=source.name, weight=source.weight, difficulty=source.difficulty)
                for source in sources
            )
        loss_fingerprint = None
        if loss_function := self.loss_function:
            loss_fingerprint = Fingerprint(name=Path(loss_function.name).name, digest=loss_function.digest)
        return Recipe(
            tasks=Fingerprint(
                name=", ".join(map(_public_name, sources))[:_MAX_TASKS_NAME],
                digest=derive(self.source.digest, *hashed_settings, *self.episode_runner.digests),
            ),
            sources=source_terms,
            agent_sources=tuple(source.name for source in sources if source.has_agent) or None,
            episodes=settings.episodes,
            curriculum=settings.curriculum,
            rewards=self.scorer.fingerprints,
            sampling=settings.sampling,
            training=settings.training,
            eval=settings.eval,
            verification=verification,
            access=settings.access,
            loss=Loss(**settings.loss.model_dump(exclude={"use"})),
            loss_function=loss_fingerprint,
            share=settings.share,
            name=(settings.name or "").strip() or None,
            description=(settings.description or "").strip() or None,
        )

    def with_default_max_tokens(self, max_tokens: int) -> Self:
        """Return a suite that has this limit unless the run file sets one. The two share all their parts."""
        if self.settings.sets_max_tokens:
            return self
        largest = MAX_GROUP_TOKENS // self.settings.sampling.group_size
        sampling = self.settings.sampling.model_copy(update={"max_tokens": min(max_tokens, largest)})
        return replace(self, settings=self.settings.model_copy(update={"sampling": sampling}))

    def with_benchmark_tasks(self, tasks: list[Task]) -> Self:
        """Return a benchmark's suite with only these of its tasks. The two share their processes."""
        benchmark = Benchmark(tasks, self.source.held_out_from, self.source.digest)
        return replace(self, source=Mix({SINGLE_SOURCE: benchmark}, self.source.close))

    def with_default_off_policy(self, off_policy: str | None) -> Self:
        """Return a suite that has this update rule unless the run file sets one, or is a share run's."""
        settings = self.settings
        if settings.training.off_policy or settings.share:
            return self
        training = settings.training.model_copy(update={"off_policy": off_policy})
        return replace(self, settings=settings.model_copy(update={"training": training}))

    def adopt_recipe(self, recipe: Recipe) -> Self:
        """Return a suite with the run's settings in place of the file's, and close what it does not use."""
        suite = self.with_recipe(recipe)
        self.close(keep=suite)
        return suite

    def with_recipe(self, recipe: Recipe) -> Self:
        """Return a suite with the run's settings in place of the file's, and leave this one open.

        The two share their unchanged parts. A file is read again only if ours differs from the run's, or if
        the settings that choose the held-out tasks have changed.
        """
        sections = {name: getattr(recipe, name) for name in _RECIPE_SECTIONS}
        loss = LossSettings(**recipe.loss.model_dump(), use=self.settings.loss.use)
        old = self.settings
        new = old.model_copy(update=sections | {"loss": loss})
        if new == old and not self.config_mismatch(recipe):
            return self
        ours = self.recipe(recipe.verification)
        has_same_tasks = ours.tasks.digest == recipe.tasks.digest
        keeps_source = has_same_tasks and self._source_settings(new) == self._source_settings(old)
        keeps_episode_runner = has_same_tasks and _episode_settings(new) == _episode_settings(old)
        keeps_scorer = _digests(ours.rewards) == _digests(recipe.rewards)
        keeps_loss = _digests([ours.loss_function]) == _digests([recipe.loss_function])
        return self._assemble(
            new,
            self.loader,
            self.source if keeps_source else None,
            self.scorer if keeps_scorer else None,
            self.episode_runner if keeps_episode_runner else None,
            self.loss_function if keeps_loss else None,
        )

    def _source_settings(self, settings: Settings) -> tuple[object, ...]:
        """Collect what `open_source` reads from outside [tasks]. A fixed list of tasks has no timeout."""
        timeout = settings.episodes.timeout if self.source.size is None else None
        return settings.eval.tasks, settings.training.seed, timeout

    def config_mismatch(self, recipe: Recipe) -> str:
        """Describe how our tasks, rewards and loss differ from the run's. Return "" if they do not."""
        ours = self.recipe(recipe.verification)
        role = "learner" if recipe.share else "trainer"
        comparisons: list[tuple[str, Sequence[Fingerprint | None], Sequence[Fingerprint | None]]] = [
            ("tasks (their rows, their code, or the [tasks] settings)", [ours.tasks], [recipe.tasks]),
            ("rewards (their code, order or weights)", ours.rewards, recipe.rewards),
        ]
        if not recipe.share:  # A learner chooses its own loss.
            comparisons.append(
                ("loss settings (the code of loss.use)", [ours.loss_function], [recipe.loss_function])
            )
        differences = []
        for what, local, in_run in comparisons:
            if _digests(local) != _digests(in_run):
                here = ", ".join(str(fingerprint or "none") for fingerprint in local)
                there = ", ".join(str(fingerprint or "none") for fingerprint in in_run)
                differences.append(
                    f"This {role}'s {what} differ from the run's: {here} here, {there} in the run."
                )
        if differences:
            return " ".join(differences)
        # The digest of a run's only source does not cover its name.
        here = _source_names(ours)
        there = _source_names(recipe)
        if here != there:
            return f'This {role}\'s source of tasks is named "{here}", and the run\'s "{there}".'
        return ""

    def score(
        self, work: Sequence[tuple[Task, Sequence[Rollout]]], prompts: Prompts, steps_done: int
    ) -> list[ScoredGroup]:
        """Cut each task's rollouts at the stop strings, and score them."""
        return self._score([self._decode(task, rollouts, prompts) for task, rollouts in work], steps_done)

    def rescore(self, groups: Sequence[ScoredGroup], steps_done: int) -> list[ScoredGroup]:
        """Score the same replies once more."""
        return self._score([(group.rollouts, group.replies) for group in groups], steps_done)

    def _score(
        self, decoded: Sequence[tuple[tuple[Rollout, ...], Replies]], steps_done: int
    ) -> list[ScoredGroup]:
        """Run the rewards on decoded groups, and add what an environment gave during its episodes."""
        stage = TrainingProgress(steps_done, self.settings.training.steps)
        scores_by_group = self.scorer.score([replies for _, replies in decoded], stage)
        groups = []
        for (rollouts, replies), scores in zip(decoded, scores_by_group, strict=True):
            episodes = [rollout.episode for rollout in rollouts if rollout.episode]
            has_failure = any(episode.failure for episode in episodes)
            if has_failure or replies.task.source in self.episode_runner.rewarding_sources:
                scores = scores.with_environment(episodes, self._episode_label(replies.task.source))
            groups.append(ScoredGroup(rollouts, replies, scores))
        return groups

    def _episode_label(self, source: str) -> str:
        """Return the label of the rewards that a source's episodes get as they are played."""
        has_own_agent = self.settings.tasks.sources_by_name[source].agent is not None
        is_taken = AGENT_LABEL in self.scorer.labels  # By a reward function of that name.
        return AGENT_LABEL if has_own_agent and not is_taken else ENVIRONMENT_LABEL

    def _decode(
        self, task: Task, rollouts: Sequence[Rollout], prompts: Prompts
    ) -> tuple[tuple[Rollout, ...], Replies]:
        """Return one task's rollouts, cut at their stop strings, and their text as rewards get it."""
        if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
            # Each turn was decoded and cut as it was played.
            texts = [episode.dialogue[-1]["content"] if episode.dialogue else "" for episode in episodes]
            answers = [
                FinalAnswer(episode.answers[-1] if episode.answers else "", episode.answer_tokens)
                for episode in episodes
            ]
        else:
            decoded = prompts.read_replies(task, rollouts, self.settings.sampling.stop)
            rollouts = [rollout for rollout, _ in decoded]
            texts = [reply.text for _, reply in decoded]
            answers = [FinalAnswer(reply.answer, reply.answer_tokens) for _, reply in decoded]
        has_environments = task.source in self.episode_runner.trl_sources
        has_messages = any(episode.messages for episode in episodes)
        return tuple(rollouts), Replies(
            task,
            texts,
            ids=[list(rollout.up_to_stop.sampled_ids) for rollout in rollouts],
            stopped=[rollout.up_to_stop.stopped for rollout in rollouts],
            dialogues=[list(episode.dialogue) for episode in episodes] or None,
            messages=[list(episode.messages) for episode in episodes] if has_messages else None,
            answers=answers,
            environments=[episode.environment for episode in episodes] if has_environments else None,
        )


def _hashed_settings(source: SourceSettings) -> str:
    """Write the settings of a source that its digest covers. verifiers' interpreter is a path too."""
    if source.source.startswith(verifiers_options.PREFIX):
        options = {name: value for name, value in source.options.items() if name != "python"}
        source = source.model_copy(update={"options": options})
    return source.model_dump_json(exclude=_UNHASHED_SOURCE_FIELDS, exclude_defaults=True)


def _public_name(source: SourceSettings) -> str:
    """Name a source for the ledger, which anyone can read, without its folder or its server's address."""
    return "openenv" if source.source.startswith(openenv_server.PREFIX) else Path(source.source).name


def _digests(fingerprints: Sequence[Fingerprint | None]) -> list[bytes | None]:
    return [fingerprint.digest if fingerprint else None for fingerprint in fingerprints]


def _source_names(recipe: Recipe) -> str:
    return ", ".join(source.name for source in recipe.sources) or SINGLE_SOURCE


def _episode_settings(settings: Settings) -> tuple[object, ...]:
    """Collect what an `EpisodeRunner` reads from outside [tasks]."""
    return settings.episodes, settings.sampling, settings.training.groups_per_step


def _runs_from_0_to_1(scores: set[float], weight: float, function_count: int) -> bool:
    """Infer a function's range from its scores. All 1s could be from 1 to 10, and all 0s from a penalty."""
    if not all(0 <= score <= 1 for score in scores):
        return False
    if weight < 0 or (function_count == 1 and scores == {0}):
        return True
    return 1 in scores and len(scores) > 1
