"""One held-out task as successive versions answered it, from the evaluations in a trainer's folder."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from ...swarm.errors import BadMessage
from ...swarm.wire import MIB
from ..records import CommitKind
from ..run.evals import EvalRecord, EvalSample, EvalStore
from ..run.folder import Run
from ..run.rollup import Span, covering_spans
from ..run.state import ROLLED_BACK_TO
from .schema import HeldOut, Sitting

MAX_EVALUATIONS = 100
"""The most evaluations that one reply has."""
_MIN_EVALUATIONS = 3
"""The two ends of a range and one between them, so that narrowing the range always shows more."""
_MAX_READ_BYTES = 64 * MIB
_MAX_ROLLBACKS = 600
_STAY_WITH_TRAINER = "Held-out tasks stay in the folder of the trainer that evaluated them."


def build_held_out(run: Run, task: int, first: int = 0, last: int | None = None) -> HeldOut:
    """Collect the answers to one held-out task, of the versions from `first` to `last`.

    Of too many, it takes the oldest, the newest and some in between. Each answer counts those left out.
    """
    store = EvalStore(run.path)
    last = run.state.step if last is None else min(last, run.state.step)
    stored = [step for step in store.steps() if first <= step <= last]
    while stored and _recorded_reward(run, stored[-1]) is None:  # Its score may come with a later commit.
        stored.pop()
    chosen = _choose_steps(store, stored)
    samples: dict[int, EvalSample] = {}
    prompt = None
    task_count = 0
    for step, evaluation in _load_committed(run, store, chosen[::-1]):
        task_count = task_count or len(evaluation.samples)
        if not 0 <= task < task_count:
            note = f"There is no held-out task {task}: they are numbered from 0 to {task_count - 1}."
            return HeldOut(task=task, tasks=task_count, prompt=None, sittings=[], note=note)
        if task >= len(evaluation.samples):
            continue
        sample = evaluation.samples[task]
        if prompt is None:
            prompt = sample.prompt
        if sample.prompt == prompt:  # An amendment may have changed the tasks since this evaluation.
            samples[step] = sample
    history = _History(run, unread=sorted(set(stored) - set(chosen)))
    steps = sorted(samples)
    answers = [
        history.build_answer(step, samples[step], previous)
        for previous, step in zip([None, *steps], steps, strict=False)
    ]
    evaluations = history.count_evaluations(first, last)
    note = None
    if not answers:
        of_range = " of these versions" if first or last < run.state.step else ""
        note = f"This node holds no evaluation{of_range}. {_STAY_WITH_TRAINER}"
    elif len(answers) < evaluations:
        note = f"These are {len(answers):,} of {evaluations:,} evaluated versions."
    return HeldOut(task=task, tasks=task_count, prompt=prompt, sittings=answers, note=note)


class _History:
    """What happened between two versions whose answers are shown."""

    def __init__(self, run: Run, unread: Sequence[int]) -> None:
        """`unread` has the steps of the stored evaluations that were left out for lack of room, in order."""
        self._unread = unread
        self._read_span = cache(run.ledger.rollup.read_span)
        self._rollbacks = run.ledger.recent(_MAX_ROLLBACKS, CommitKind.ROLLBACK)

    def build_answer(self, step: int, sample: EvalSample, previous: int | None) -> Sitting:
        """Build the answer of version `step`, which is shown after that of version `previous`."""
        if previous is None:
            return Sitting(step=step, completion=sample.completion, reward=sample.reward)
        rollbacks = [commit for commit in self._rollbacks if previous < commit.step <= step]
        restored = rollbacks[-1].metrics.get(ROLLED_BACK_TO) if rollbacks else None
        return Sitting(
            step=step,
            completion=sample.completion,
            reward=sample.reward,
            skipped=self.count_evaluations(previous + 1, step - 1),
            can_show_skipped=bisect.bisect(self._unread, step) > bisect.bisect(self._unread, previous),
            rolled_back_to=None if restored is None else int(restored),
        )

    def count_evaluations(self, first: int, last: int) -> int:
        """Count the ledger's held-out scores from step `first` to step `last`, whichever trainer has them."""
        return self._count_before(last + 1) - self._count_before(first) if first <= last else 0

    def _count_before(self, step: int) -> int:
        all_sums = map(self._read_span, covering_spans(0, step))
        return sum(sums["eval_reward"][0] for sums in all_sums if "eval_reward" in sums)


def _choose_steps(store: EvalStore, steps: Sequence[int]) -> list[int]:
    """Choose evenly spaced evaluations, as many as fit in about `_MAX_READ_BYTES`."""
    if not steps:
        return []
    size = max(store.size(steps[0]), store.size(steps[-1]), 1)
    count = min(max(_MAX_READ_BYTES // size, _MIN_EVALUATIONS), MAX_EVALUATIONS)
    return sorted({steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)})


def _load_committed(run: Run, store: EvalStore, steps: Sequence[int]) -> Iterator[tuple[int, EvalRecord]]:
    """Yield the evaluations of those of `steps` whose score is in the ledger, each with its step."""
    for step in steps:
        with suppress(OSError, BadMessage):
            evaluation = store.load(step)
            if not evaluation.samples:
                continue
            # The file may be from a proposal that was never committed, or a step that a recovery abandoned.
            if evaluation.reward == _recorded_reward(run, step):
                yield step, evaluation


def _recorded_reward(run: Run, step: int) -> float | None:
    """Return the held-out score that the ledger has for `step`, whichever commit brought it."""
    sums = run.ledger.rollup.read_span(Span(step, 1))
    if "eval_reward" not in sums:
        return None
    _, reward, _ = sums["eval_reward"]
    return reward
