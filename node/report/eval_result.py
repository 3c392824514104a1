"""The result of `rollswarm eval`: one version beside another, on the same tasks and sampling seeds.

Each score has a 95% confidence interval. The samples of one task are not independent, so every interval is
computed over tasks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from ..run.evals import mean_reward, unscored_floor
from .format import align_columns, printable
from .intervals import Estimate

Rewards = Sequence[Sequence[float | None]]
"""The reward of each sample, [tasks][k]. None marks a sample that got no valid score."""

_ROUNDING = 1e-9
"""How far rounding may leave a weighted sum of perfect scores below the sum of the weights."""


@dataclass(frozen=True)
class Version:
    """The weights that one row of the table is about."""

    label: str
    """The row's title: "base" or "step 12", after its folder's name if two runs are compared."""
    model: str
    step: int


@dataclass(frozen=True)
class TaskSelection:
    """Where the scored tasks come from, and how many others were left out."""

    benchmark: str | None = None
    """The name of the source that was to be scored whole. None stands for the held-out tasks."""
    rows: int | None = None
    """How many rows the tasks were chosen from. None if they were generated."""
    limit: int | None = None
    """How many tasks were asked for, from the first."""
    too_long: int = 0
    trained_on: int = 0

    def describe(self, tasks: int) -> str:
        """Name the `tasks` that were scored, for the start of a sentence."""
        if self.benchmark is None:
            return f"{tasks} held-out tasks"
        if self.rows is None:
            return f"{tasks} tasks of {self.benchmark}"
        if tasks == self.rows:
            return f"All {tasks} rows of {self.benchmark}"
        is_limited = self.limit is not None and self.limit < self.rows
        limit = f" (limited to the first {self.limit})" if is_limited else ""
        return f"{tasks} of the {self.rows} rows of {self.benchmark}{limit}"


@dataclass(frozen=True)
class Score:
    """The results of one version, or the change between two."""

    pass_at_1: Estimate | None
    pass_at_k: Estimate | None
    """The share of tasks with a passing sample. It and `pass_at_1` are None if no threshold is known."""
    reward: Estimate | None
    """The mean reward, or None if no sample was scored."""


@dataclass(frozen=True)
class Comparison:
    """A version's results beside those of another. `str()` gives the table that `eval` prints."""

    tasks: int
    k: int
    """The number of samples of each task."""
    threshold: float | None
    """The least reward that passes, if there is one and it is the same for every task."""
    step: int
    base: Score
    """The results of the first of `versions`: the base model, unless another was named to compare with."""
    trained: Score | None
    """The results of version `step`. It and `change` are None if only the base model was scored."""
    change: Score | None
    """The difference, paired by task, so that its intervals are narrower than the two scores' suggest."""
    scored: int
    unscored: int
    """The number of samples that got no valid score. They do not pass."""
    floor: float
    """The reward that an unscored sample counts as in a mean."""
    warnings: list[str]
    versions: list[Version]
    """The weights of `base`, and of `trained` if there is one."""
    selection: TaskSelection
    greedy: bool
    truncated: int
    """The number of samples that ended at a limit, and not by themselves."""
    better: int | None
    """On how many tasks `trained` has a higher mean reward than `base`."""
    worse: int | None

    @classmethod
    def of(
        cls,
        versions: Mapping[Version, Rewards],
        thresholds: Sequence[float] | None,
        warnings: list[str],
        selection: TaskSelection,
        *,
        greedy: bool = False,
        truncated: int = 0,
    ) -> Self:
        """Compare the rewards of one or two `versions`, of which the first is what the other is set against.

        `thresholds` has the least passing reward for each task.
        """
        ordered = list(versions)
        first_rewards = versions[ordered[0]]
        k = len(first_rewards[0])
        rewards = [reward for tasks in versions.values() for task in tasks for reward in task]
        floor = unscored_floor(rewards)
        values = {floor if reward is None else reward for reward in rewards}
        before = _TaskScores.of(first_rewards, thresholds, floor, values)
        after = _TaskScores.of(versions[ordered[-1]], thresholds, floor, values)
        has_two = len(versions) > 1
        changes = None
        if has_two and after.rewards and before.rewards:
            changes = _differences(after.rewards, before.rewards)
        return cls(
            tasks=len(first_rewards),
            k=k,
            threshold=thresholds[0] if thresholds and len(set(thresholds)) == 1 else None,
            step=ordered[-1].step,
            base=before.score(k),
            trained=after.score(k) if has_two else None,
            change=after.change_from(before) if has_two else None,
            scored=len(rewards) - rewards.count(None),
            unscored=rewards.count(None),
            floor=floor,
            warnings=warnings,
            versions=ordered,
            selection=selection,
            greedy=greedy,
            truncated=truncated,
            better=None if changes is None else sum(change > 0 for change in changes),
            worse=None if changes is None else sum(change < 0 for change in changes),
        )

    def __str__(self) -> str:
        if self.base.pass_at_1 is None:
            passing = "For pass@k, say which reward passes, with --threshold."
        elif self.threshold is None:
            passing = "Only a task's maximum reward passes."
        else:
            passing = f"A reward of {self.threshold:g} passes."
        decoding = "decoded greedily" if self.greedy else f"{self.k} sample(s) of each"
        lines = [
            printable(f"{self.selection.describe(self.tasks)}, {decoding}. {passing} Intervals are 95%."),
            *align_columns(self._table_rows()),
            *map(printable, self._notes()),
            *(f"Warning: {printable(warning)}" for warning in self.warnings),
        ]
        return "\n".join(lines)

    def _notes(self) -> Iterator[str]:
        """Yield the lines under the table."""
        if self.better is not None and self.worse is not None:
            same = self.tasks - self.better - self.worse
            yield f"The reward is higher on {self.better} task(s), lower on {self.worse} and equal on {same}."
        if len({version.model for version in self.versions}) > 1:
            yield f"The models are {' and '.join(version.model for version in self.versions)}."
        if self.truncated:
            yield f"{self.truncated} of {self.scored + self.unscored} completions were truncated."
        if self.unscored:
            yield (
                f"{self.scored} sample(s) were scored, and {self.unscored} got no valid score. "
                f"Those do not pass, and count as {self.floor:g}."
            )
        rows = self.selection.rows
        if self.selection.benchmark is None and rows and rows > self.tasks:
            yield f"These tasks are only {self.tasks} of {rows} rows. --tasks FILE scores all rows of a file."

    def _table_rows(self) -> list[list[str]]:
        rows = [["", *self._estimates(self.base)]]
        scores = (
            (self.versions[0].label, self.base, ""),
            (self.versions[-1].label, self.trained, ""),
            ("change", self.change, "+"),
        )
        for title, score, sign in scores:
            if score is not None:
                estimates = self._estimates(score).values()
                cells = ["none" if estimate is None else format(estimate, sign) for estimate in estimates]
                rows.append([title, *cells])
        return rows

    def _estimates(self, score: Score) -> dict[str, Estimate | None]:
        """Pick the estimates that the table shows, by column heading."""
        shown: dict[str, Estimate | None] = {}
        if self.base.pass_at_1 is not None:
            shown["pass@1"] = score.pass_at_1
            if self.k > 1:
                shown[f"pass@{self.k}"] = score.pass_at_k
        shown["mean reward"] = score.reward
        return shown


@dataclass(frozen=True)
class _TaskScores:
    """One version's results, with a value for each task."""

    shares: list[float] | None
    """The share of each task's samples that pass, or None without thresholds."""
    rewards: list[float] | None
    """Each task's mean reward, or None if no sample was scored."""
    values: set[float]
    """The distinct rewards of all versions. If they are only 0 and 1, a mean reward is a rate."""

    @classmethod
    def of(cls, tasks: Rewards, thresholds: Sequence[float] | None, floor: float, values: set[float]) -> Self:
        """Reduce each task's samples to a pass share and a mean reward."""
        shares = None if thresholds is None else list(map(_passing_share, tasks, thresholds))
        means = [mean_reward(task, floor) for task in tasks]
        if all(mean is None for mean in means):
            return cls(shares, None, values)
        return cls(shares, [floor if mean is None else mean for mean in means], values)

    @property
    def _is_rate(self) -> bool:
        return self.values <= {0, 1} and (len(self.values) > 1 or self.shares is not None)

    def score(self, k: int) -> Score:
        """Estimate pass@1, pass@k and the mean reward over the tasks."""
        reward = None
        if self.rewards:
            reward = Estimate.of_rate(self.rewards, k) if self._is_rate else Estimate.of_mean(self.rewards)
        if self.shares is None:
            return Score(None, None, reward)
        return Score(Estimate.of_rate(self.shares, k), Estimate.of_rate(_solved(self.shares)), reward)

    def change_from(self, old: Self) -> Score:
        """Estimate the change from `old`, paired by task."""
        reward = None
        if self.rewards and old.rewards:
            changes = _differences(self.rewards, old.rewards)
            if self._is_rate:
                reward = Estimate.of_rate_change(changes)
            else:
                reward = Estimate.of_mean_change(changes, max(self.values) - min(self.values))
        if self.shares is None or old.shares is None:
            return Score(None, None, reward)
        pass_at_1 = Estimate.of_rate_change(_differences(self.shares, old.shares))
        pass_at_k = Estimate.of_rate_change(_differences(_solved(self.shares), _solved(old.shares)))
        return Score(pass_at_1, pass_at_k, reward)


def passes(reward: float | None, threshold: float) -> bool:
    """Return whether a sample with this reward passes. One without a score does not."""
    return reward is not None and reward >= threshold - _ROUNDING


def _passing_share(rewards: Sequence[float | None], threshold: float) -> float:
    return fmean(passes(reward, threshold) for reward in rewards)


def _solved(shares: list[float]) -> list[float]:
    """Return 1 for each task that has a passing sample, and 0 for the others."""
    return [float(share > 0) for share in shares]


def _differences(after: list[float], before: list[float]) -> list[float]:
    return [new - old for new, old in zip(after, before, strict=True)]
