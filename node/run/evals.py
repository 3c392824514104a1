"""Held-out evaluations: their stored samples, their scores, and which version is the best.

An evaluation's mean reward is in its step's commit, or comes as the `late_score` of a later one if training
went on meanwhile. Its samples stay in the folder of the trainer that ran it. Two scores are compared only if
they were measured under the same settings.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal, Self

from ...swarm.errors import BadMessage
from ...swarm.files import write_durably
from ...swarm.wire import Document, Message
from ..errors import NodeError
from ..recipe import Recipe
from ..records import MAX_SCORE_DELAY, Commit, CommitKind, Order
from .folder import Run
from .state import ROLLED_BACK_TO

EVAL_FLOOR = "eval_floor"
"""The metric that records what an unscored sample counted as, if that is below 0."""


class EvalSample(Message):
    """One held-out task's prompt, with the model's completion and its reward."""

    prompt: str
    completion: str
    reward: float | None


def unscored_floor(rewards: Iterable[float | None]) -> float:
    """Return the reward that an unscored sample counts as: 0, or the lowest reward seen if that is less."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def mean_reward(rewards: Sequence[float | None], floor: float) -> float | None:
    """Return the mean reward, or None if no sample was scored.

    Unscored samples count as `floor`, so that a failure cannot raise the mean.
    """
    if all(reward is None for reward in rewards):
        return None
    return fmean(floor if reward is None else reward for reward in rewards)


class EvalRecord(Document):
    """The samples of one evaluation, as they are stored."""

    KIND: ClassVar[str] = "exam"

    samples: tuple[EvalSample, ...]
    floor: float | None = None
    """The reward that an unscored sample counts as. None in a record that left such samples out of its mean.
    """

    @property
    def scored(self) -> int:
        """The number of samples that have a reward."""
        return sum(sample.reward is not None for sample in self.samples)

    @property
    def reward(self) -> float | None:
        """The mean reward, which equals the step's `eval_reward`."""
        rewards = [sample.reward for sample in self.samples]
        if self.floor is None:
            rewards = [reward for reward in rewards if reward is not None]
        return mean_reward(rewards, self.floor or 0.0)


@dataclass(frozen=True)
class EvalStore:
    """The evaluation records in a run's folder, one file for each evaluated step."""

    run_folder: Path

    def save(self, step: int, record: EvalRecord) -> None:
        """Write the record of `step` durably."""
        self._folder.mkdir(exist_ok=True)
        write_durably(self._folder / str(step), record.encode())

    def load(self, step: int) -> EvalRecord:
        """Read the record of `step`."""
        return EvalRecord.decode((self._folder / str(step)).read_bytes())

    def size(self, step: int) -> int:
        """Return the size of the record of `step`, in bytes."""
        return (self._folder / str(step)).stat().st_size

    def steps(self) -> list[int]:
        """List the steps that have a record, in order."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    @property
    def _folder(self) -> Path:
        return self.run_folder / "exams"


class ScoreJoiner:
    """Puts each late score into the metrics of the step that it is of, for readers of a stream of commits.

    It holds a commit back while its score is awaited, and the later ones too, so that they stay in order.
    """

    def __init__(self) -> None:
        self.held: list[Commit] = []
        """The commit whose score is awaited, and those since."""

    def add(self, commits: Iterable[Commit]) -> Iterator[Commit]:
        """Take the next commits, and yield those whose metrics are now final. Iterate to the end."""
        for commit in commits:
            if self.held and not _still_awaits(commit, self.held[0].step):
                yield from self._release(commit)
            is_evaluated_later = commit.kind is CommitKind.TRAIN and commit.awaited_score == commit.step
            if self.held or is_evaluated_later:
                self.held.append(commit)
            else:
                yield commit

    def _release(self, settling: Commit) -> list[Commit]:
        """Return the held commits, with the score that `settling` brings, if it brings one."""
        evaluated, *later = self.held
        self.held = []
        late_score = settling.late_score
        if late_score is not None and late_score.step == evaluated.step:
            evaluated = evaluated.model_copy(update={"metrics": evaluated.metrics | late_score.metrics})
        return [evaluated, *later]


def _still_awaits(commit: Commit, step: int) -> bool:
    return commit.awaited_score == step and commit.step < step + MAX_SCORE_DELAY


def with_late_scores(commits: Iterable[Commit]) -> Iterator[Commit]:
    """Yield all the commits in order, each with any late score of its step among its metrics."""
    joiner = ScoreJoiner()
    yield from joiner.add(commits)
    yield from joiner.held


@dataclass(frozen=True)
class HeldOutScore:
    """The mean held-out reward of one step."""

    step: int
    reward: float
    series: int
    """How many earlier amendments and upgrades changed what a held-out score means. Only scores of the same
    series are comparable.
    """
    floor: float
    """The reward that an unscored sample counts as."""
    unscored: int
    unscored_share: float

    def with_floor(self, floor: float) -> Self:
        """Return the score with its unscored samples counted as `floor`."""
        return replace(self, reward=self.reward + self.unscored_share * (floor - self.floor), floor=floor)


def held_out_scores(run: Run) -> list[HeldOutScore]:
    """Return the run's held-out scores, in step order.

    An unscored sample counts as the lowest reward of any comparable evaluation, a later one included.
    """
    scores: list[HeldOutScore] = []
    settings = _eval_settings(run.manifest.recipe)
    series = 0
    last_conditions = None
    for commit in with_late_scores(run.ledger.commits()):
        for signed in commit.orders:
            if (recipe := Order.decode(signed.body).recipe) is not None:
                settings = _eval_settings(recipe)
        if "eval_reward" in commit.metrics:
            # Release 0.1, which had other prompts and built-in scores, recorded no `eval_scored`.
            conditions = (settings, "eval_scored" in commit.metrics)
            if scores and conditions != last_conditions:
                series += 1
            last_conditions = conditions
            scores.append(_read_score(run, commit, series))
    floors = defaultdict[int, float](float)
    for score in scores:
        floors[score.series] = min(floors[score.series], score.floor)
    return [score.with_floor(floors[score.series]) for score in scores]


def _read_score(run: Run, commit: Commit, series: int) -> HeldOutScore:
    step = commit.step
    metrics = commit.metrics
    if "eval_scored" in metrics:
        unscored = int(metrics.get("eval_tasks", 0) - metrics["eval_scored"])
        share = unscored / max(metrics.get("eval_tasks", 0), 1)
        return HeldOutScore(
            step, metrics["eval_reward"], series, metrics.get(EVAL_FLOOR, 0.0), unscored, share
        )
    # Release 0.1 left unscored samples out of the mean. If this node has the samples, count them back in.
    with suppress(OSError, BadMessage):
        record = EvalStore(run.path).load(step)
        if record.reward == metrics["eval_reward"]:
            rewards = [sample.reward for sample in record.samples]
            floor = unscored_floor(rewards)
            unscored = rewards.count(None)
            reward = mean_reward(rewards, floor) or 0.0
            return HeldOutScore(step, reward, series, floor, unscored, unscored / len(rewards))
    return HeldOutScore(step, metrics["eval_reward"], series, floor=0.0, unscored=0, unscored_share=0.0)


def best_step(run: Run, until: int) -> int | None:
    """Return the step up to `until` with the best held-out score, or None if none was evaluated.

    Only the newest series of comparable scores counts, and a tie goes to the later step. So a trainer need
    keep no other old step: the best gives way only to a newer one, unless a reward lower than any before
    lowers the score of a best step that had unscored samples.
    """
    scores = [score for score in held_out_scores(run) if score.step <= until]
    if not scores:
        return None
    return max(scores, key=lambda score: (score.series, score.reward, score.step)).step


def resolve_step(run: Run, step: int | Literal["best"] | None) -> int:
    """Turn a user's choice of step into a number: None is the last, and "best" the best held-out score.

    Raises NodeError if the run has no such step.
    """
    if step is None:
        return max(run.state.step, 0)
    if step != "best":
        if isinstance(step, bool) or not isinstance(step, Integral) or step < 0:
            raise NodeError(f'{step!r} is not a step. Name a step\'s number, or "best".')
        return run.ledger.commit_of(int(step)).step if step else 0
    if (best := best_step(run, run.state.step)) is None:
        raise NodeError("No step of this run has a held-out score, so none is the best. Name a step.")
    return best


def trained_at(run: Run, step: int) -> int:
    """Return the step that trained the weights of `step`, which for a rollback is an earlier one."""
    while step:
        earlier = run.ledger.commit_of(step).metrics.get(ROLLED_BACK_TO)
        if earlier is None:
            break
        step = int(earlier)
    return step


def _eval_settings(recipe: Recipe) -> object:
    """Collect the settings that must be equal for two held-out scores to be comparable."""
    sampling = recipe.sampling
    return (
        recipe.tasks.digest,
        [reward.digest for reward in recipe.rewards],
        recipe.eval.tasks,
        (sampling.temperature, sampling.max_tokens, sampling.stop),
        recipe.episodes.model_dump(exclude={"processes", "max_concurrent"}),
    )
