"""Scoring groups of completions with all of a run's reward functions, and combining their scores."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ...config.settings import RewardSettings
from ...config.user_code import CodeLoader
from ...errors import NodeError
from ...recipe import SINGLE_SOURCE, Fingerprint
from ...records import Episode
from ..environment_copy import EnvironmentCopy
from ..task import Chat, Task
from .protocol import COMPLETION_ARGUMENTS, FinalAnswer, Outage, Outcome, RewardCall, with_final_answer
from .registry import RowCheck, check_ground_truth, find_reward
from .runner import CLOSED_MESSAGE, RewardRunner

ENVIRONMENT_LABEL = "environment"
"""The label of an environment's own rewards."""
AGENT_LABEL = "agent"
"""The label of the rewards that a `tasks.agent` returns."""
_MAX_SCORE = 1e30
"""Beyond this, an advantage would overflow float32."""
_MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class Replies:
    """A group of completions of one task, ready to be scored. Each list has an item for each completion."""

    task: Task
    texts: list[str]
    ids: list[list[int]]
    stopped: list[bool]
    """Whether each one ended by itself, rather than at a limit."""
    dialogues: list[Chat] | None = None
    """For episodes, their messages. The text is then the last reply, and the ids are those of all replies."""
    messages: list[Chat] | None = None
    """For episodes with tools, their messages as TRL gives them to rewards."""
    answers: list[FinalAnswer] | None = None
    """What follows each one's reasoning. If None, the whole text is the answer."""
    environments: list[EnvironmentCopy | None] | None = None
    """For episodes with TRL's environments, each one's final state. None for one that failed."""

    def transcript(self, index: int) -> str:
        """Return a completion for display, or an episode with each observation on a line of its own."""
        if not self.dialogues:
            return self.texts[index]
        return "\n".join(
            message["content"] if message["role"] == "assistant" else f"→ {message['content']}"
            for message in self.dialogues[index]
        )


@dataclass(frozen=True)
class TrainingProgress:
    """How far the run has come, which reward functions read in `trainer_state`."""

    step: int
    """How many steps are done."""
    steps: int
    """How many the run has in all."""


@dataclass(frozen=True)
class Scores:
    """The rewards of one group, with each function's part in them and what went wrong."""

    rewards: list[float | None]
    """Each completion's weighted sum. None where no function gave a score, or one gave an invalid score."""
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    """Each function's own scores before its weight, by its label."""
    failures: list[str] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What the functions gave to `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they gave to `log_extra`."""
    invalid_indices: set[int] = field(default_factory=set)
    """The completions that have no reward because a score was invalid, not because none was given."""
    outages: dict[Outage, str] = field(default_factory=dict)
    """The failures that may pass, by their kind. If there is one, these scores are not final."""

    def with_environment(self, episodes: Sequence[Episode], label: str) -> Self:
        """Return these scores with each episode's reward from its environment or agent added, as `label`."""
        env_scores = [None if episode.failure else episode.score for episode in episodes]
        rewards = list(self.rewards)
        for index, episode in enumerate(episodes):
            if episode.failure or index in self.invalid_indices:
                rewards[index] = None
            elif episode.score is not None:
                rewards[index] = episode.score + (rewards[index] or 0.0)
        env_failures = dict.fromkeys(episode.failure for episode in episodes if episode.failure)
        return replace(
            self,
            rewards=rewards,
            parts={label: env_scores, **self.parts},
            failures=[*env_failures, *self.failures],
        )


class Scorer:
    """Scores completions with a run's reward functions. Any thread may use it.

    The functions run in a child process, which is started again whenever one hangs or crashes.
    """

    def __init__(self, settings: Sequence[RewardSettings], loader: CodeLoader) -> None:
        self._rewards = [find_reward(reward_settings, loader) for reward_settings in settings]
        self._settings = settings
        self._runner = RewardRunner(self._rewards)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.labels = _make_labels([reward.use for reward in settings])
        """The keys of `Scores.parts`, in the order of the settings."""
        self.fingerprints = tuple(
            Fingerprint(name=Path(reward.use).name, digest=reward.digest) for reward in self._rewards
        )

    def check(
        self, tasks: Iterable[Task], source: str = SINGLE_SOURCE, has_environments: bool = False
    ) -> None:
        """Raise NodeError if a function needs something that a source's tasks lack. It reads them once."""
        row_checks: list[tuple[str, RowCheck]] = []
        missing: dict[str, str] = {}  # The columns that no task has had yet, and a function that needs each.
        for reward_index in self._rewards_for(source):
            reward = self._rewards[reward_index]
            info = self._runner.infos[reward_index]
            check_row = check_ground_truth if info.is_verl else reward.check_row
            if check_row is not None:
                row_checks.append((reward.use, check_row))
            missing |= dict.fromkeys(info.required_columns, reward.use)
        if has_environments:
            missing.pop("environments", None)
        if not row_checks and not missing:
            return
        available: list[str] = []
        for task in tasks:
            columns = task.columns
            for use, check_row in row_checks:
                if problem := check_row(with_final_answer(columns)):
                    raise NodeError(f"{task.origin}: {use} {problem} (its columns: {_join_names(columns)}).")
            if missing:
                missing = {name: use for name, use in missing.items() if name not in columns}
                available = available or list(columns)
            elif not row_checks:
                break
        if missing:
            column, use = next(iter(missing.items()))
            raise _missing_column_error(use, column, source, available)

    def score(self, groups: Sequence[Replies], progress: TrainingProgress) -> list[Scores]:
        """Return the scores of each group.

        Each function is called once for each group, and again on parts of a group only if it fails on it.
        """
        calls = [_make_call(group, progress) for group in groups]
        outcomes: list[dict[int, Outcome]] = [{} for _ in groups]  # By group, then by function.
        with self._lock:
            self._closed.clear()
            for reward_index, reward in enumerate(self._settings):
                indices = [
                    index for index, group in enumerate(groups) if reward.applies_to(group.task.source)
                ]
                reward_outcomes = self._runner.run(reward_index, [calls[index] for index in indices])
                for index, outcome in zip(indices, reward_outcomes, strict=True):
                    outcomes[index][reward_index] = outcome
        return [
            self._combine(group_outcomes, len(call.texts))
            for group_outcomes, call in zip(outcomes, calls, strict=True)
        ]

    def sleep(self, seconds: float) -> None:
        """Wait between two tries. Raises NodeError as soon as another thread closes the scorer."""
        if self._closed.wait(seconds):
            raise NodeError(CLOSED_MESSAGE)

    def close(self) -> None:
        """End the child process, which makes a `score` in another thread raise. A later one starts anew."""
        self._runner.interrupt()
        with self._lock:
            self._runner.close()
            self._runner.resume()
            self._closed.set()

    def _rewards_for(self, source: str) -> list[int]:
        """Return the indices of the functions that score a source's tasks."""
        return [index for index, reward in enumerate(self._settings) if reward.applies_to(source)]

    def _combine(self, outcomes: Mapping[int, Outcome], count: int) -> Scores:
        """Give each of a group's `count` completions the weighted sum of the functions that scored it."""
        scores = Scores([])
        for reward_index, outcome in outcomes.items():
            self._add_outcome(scores, reward_index, outcome)
        for index in range(count):
            terms = [
                (self._rewards[reward_index].weight, value)
                for reward_index, outcome in outcomes.items()
                if (value := outcome.values[index]) is not None
            ]
            if not terms:
                scores.rewards.append(None)
                continue
            total = sum(weight * value for weight, value in terms)
            are_terms_valid = all(_is_valid(value) for _, value in terms)
            if are_terms_valid and _is_valid(total):
                scores.rewards.append(total)
                continue
            if are_terms_valid:
                scores.failures.append(f"the rewards' weighted sum is {total:g}")
            scores.rewards.append(None)
            scores.invalid_indices.add(index)
        return scores

    def _add_outcome(self, scores: Scores, reward_index: int, outcome: Outcome) -> None:
        """Add one function's own scores, failure and logged values to a group's `scores`."""
        reward = self._rewards[reward_index]
        label = self.labels[reward_index]
        invalid = [value for value in outcome.values if value is not None and not _is_valid(value)]
        if outcome.no_score_reason:
            scores.failures.append(f"{reward.use} gave no score: {outcome.no_score_reason}")
        elif outcome.failure or invalid:
            scores.failures.append(outcome.failure or f"{reward.use} returned {invalid[0]}")
        if outcome.outage is not None:
            scores.outages.setdefault(outcome.outage, outcome.failure)
        scores.parts[label] = [
            value if value is not None and _is_valid(value) else None for value in outcome.values
        ]
        for name, numbers in outcome.metrics.items():
            scores.metrics.setdefault(name, []).extend(numbers)
        for name, items in outcome.extras.items():
            key = f"{label}/{name}" if name in scores.extras else name
            scores.extras[key] = items


def _is_valid(score: float) -> bool:
    """Return whether a score can be trained on: it is neither NaN nor too large."""
    return abs(score) < _MAX_SCORE


def _make_call(group: Replies, progress: TrainingProgress) -> RewardCall:
    return RewardCall(
        prompt=group.task.prompt,
        columns=dict(group.task.columns),
        texts=group.texts,
        ids=group.ids,
        stopped=group.stopped,
        answers=group.answers or [FinalAnswer(text) for text in group.texts],
        step=progress.step,
        steps=progress.steps,
        dialogues=group.dialogues,
        messages=group.messages,
        environments=group.environments,
    )


def _make_labels(uses: Sequence[str]) -> tuple[str, ...]:
    """Label each function with its name, and add a number where that is taken."""
    labels: list[str] = []
    for use in uses:
        name = use.rpartition(":")[2][:_MAX_LABEL_LENGTH]
        label = name
        number = 1
        while label == ENVIRONMENT_LABEL or label in labels:
            number += 1
            label = f"{name}_{number}"
        labels.append(label)
    return tuple(labels)


def _missing_column_error(use: str, column: str, source: str, available: Sequence[str]) -> NodeError:
    remedy = " Name the column that holds it with tasks.answer." if column == "answer" else ""
    if column == "environments":
        remedy = " Only a tasks.environment that is written for TRL's environment_factory gives it."
    if source != SINGLE_SOURCE:
        remedy += f' If it is not for the source "{source}", list those that it is for as its `sources`.'
    return NodeError(
        f'{use} needs "{column}", which is neither a column of the tasks nor one of its options. '
        f"A reward can ask for: {_join_names([*COMPLETION_ARGUMENTS, *available])}.{remedy}"
    )


def _join_names(names: Iterable[str]) -> str:
    return ", ".join(map(str, names))[:300] or "none"
