"""A run file's tasks and rewards, loaded and checked against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...swarm.wire import derive
from ..recipe import Fingerprint, Loss, Recipe, Verification
from ..records import Rollout
from ..run.code import Code, Workbench
from ..run.settings import LossSettings, Settings
from .marking import Marked, cut_at_stop
from .prompts import Prompts
from .scorer import Replies, Scorer, Stage
from .sources import open_source
from .task import Source, Task


@dataclass(frozen=True)
class Course:
    settings: Settings
    bench: Workbench
    source: Source
    scorer: Scorer
    loss_function: Code | None

    @classmethod
    def load(cls, settings: Settings, beside: Path, given: Mapping[str, Any] | None = None) -> Self:
        """Paths in `settings` are relative to `beside`. Names in `given` stand for its values."""
        bench = Workbench(beside, given or {})
        loss_function = bench.code(settings.loss.use) if settings.loss.use else None
        source, scorer = open_source(settings, bench), Scorer(settings.rewards, bench)
        try:
            scorer.check(source.listed)
        except BaseException:
            scorer.close()
            raise
        return cls(settings, bench, source, scorer, loss_function)

    def recipe(self, verification: Verification) -> Recipe:
        settings, function = self.settings, self.loss_function
        wording = settings.tasks.model_dump_json(exclude={"source", "held_out"}, exclude_defaults=True)
        return Recipe(
            tasks=Fingerprint(
                name=Path(settings.tasks.source).name, digest=derive(self.source.digest, wording)
            ),
            rewards=self.scorer.fingerprints,
            sampling=settings.sampling,
            training=settings.training,
            eval=settings.eval,
            verification=verification,
            access=settings.access,
            loss=Loss(**settings.loss.model_dump(exclude={"use"})),
            loss_function=function and Fingerprint(name=Path(function.name).name, digest=function.digest),
            share=settings.share,
        )

    def under(self, recipe: Recipe) -> Self:
        """With the run's settings in place of the file's. Our files are read again if that may help."""
        if (course := self.beside(recipe)) is not self:
            self.scorer.close()
        return course

    def beside(self, recipe: Recipe) -> Self:
        """Like `under`, but this course stays open."""
        sections = {name: getattr(recipe, name) for name in ("sampling", "training", "eval", "access")}
        loss = LossSettings(**recipe.loss.model_dump(), use=self.settings.loss.use)
        settings = self.settings.model_copy(update=sections | {"loss": loss})
        if settings == self.settings and not self.differences(recipe):
            return self
        return self.load(settings, self.bench.folder, self.bench.given)

    def differences(self, recipe: Recipe) -> str:
        """How our tasks and rewards differ from the run's, as a sentence; empty if they do not."""
        ours, found = self.recipe(recipe.verification), []
        role = "learner" if recipe.share else "trainer"
        parts = (
            ("tasks (their rows, or the [tasks] settings)", [ours.tasks], [recipe.tasks]),
            ("rewards (their code, order or weights)", ours.rewards, recipe.rewards),
            ("loss function's contents", [ours.loss_function], [recipe.loss_function]),
        )
        for what, mine, theirs in parts[:2] if recipe.share else parts:  # A learner's loss is its own.
            if [each and each.digest for each in mine] != [each and each.digest for each in theirs]:
                here, there = (", ".join(map(str, each)) for each in (mine, theirs))
                found.append(f"This {role}'s {what} differ from the run's: {here} here, {there} in the run.")
        return " ".join(found)

    def mark(
        self, work: Sequence[tuple[Task, Sequence[Rollout]]], prompts: Prompts, steps_done: int
    ) -> list[Marked]:
        """Cut each task's rollouts at the stop strings, and score them."""
        stops = self.settings.sampling.stop
        read = [[cut_at_stop(each, prompts.decode, stops) for each in rollouts] for _, rollouts in work]
        replies = [
            Replies(
                task,
                [text for _, text in pairs],
                [list(rollout.kept.sampled_ids) for rollout, _ in pairs],
                [rollout.kept.stopped for rollout, _ in pairs],
            )
            for (task, _), pairs in zip(work, read, strict=True)
        ]
        scores = self.scorer.score(replies, Stage(steps_done, self.settings.training.steps))
        return [
            Marked(tuple(rollout for rollout, _ in pairs), said, scored)
            for pairs, said, scored in zip(read, replies, scores, strict=True)
        ]
