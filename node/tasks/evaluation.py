"""Samples and scores the held-out tasks, with the same sampling seeds for every version."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from queue import Empty, SimpleQueue

from ...swarm.wire import derive
from ..inference.batch import GREEDY
from ..inference.engine import Engine, ProgressCallback
from ..records import Completion, Job, Rollout, Row, build_rollout, pack_ids
from ..run.evals import EvalRecord, EvalSample
from .episodes.sampler import JobRequest
from .prompts import Prompts
from .scores import ScoredGroup
from .suite import TaskSuite
from .task import Task

_BACKGROUND_SHARE = 1 / 4
"""The share of the places that an evaluation takes while no commit waits for it."""
_WAVE_GAP_SECONDS = 0.1
"""A wave of jobs is complete once no other has come for this long."""
_TASKS_AT_ONCE = 2048
"""Each task that waits for its turn costs a little time for every other one."""


def build_eval_record(groups: Sequence[ScoredGroup], floor: float) -> EvalRecord:
    """Build the stored record of an evaluation, from the first sample of each task."""
    samples = []
    for group in groups:
        prompt = group.replies.task.prompt
        question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        completion = group.replies.transcript(0)
        samples.append(EvalSample(prompt=question, completion=completion, reward=group.scores.rewards[0]))
    return EvalRecord(samples=tuple(samples), floor=floor)


def evaluate_tasks(
    suite: TaskSuite,
    prompts: Prompts,
    engine: Engine,
    stop_ids: tuple[int, ...],
    step: int,
    progress: ProgressCallback,
    samples: int = 1,
    *,
    tasks: Sequence[Task] | None = None,
    greedy: bool = False,
) -> list[ScoredGroup]:
    """Evaluate the engine's policy, version `step`, on `tasks`, or else on every held-out task.

    Each task gets `samples` replies. Raising that number adds replies, and leaves the first ones the same.
    Only the transformers engine can be `greedy`.
    """
    tasks = suite.source.held_out if tasks is None else tasks
    first_jobs = eval_jobs(suite, prompts, tasks, stop_ids, samples)
    if greedy:
        first_jobs = [job.model_copy(update={"temperature": GREEDY}) for job in first_jobs]
    rollouts: list[tuple[Rollout, ...]] = []

    def report_progress(done: int, total: int) -> None:
        tasks_in_part = min(len(tasks) - len(rollouts), _TASKS_AT_ONCE)
        progress(len(rollouts) * total + tasks_in_part * done, len(tasks) * total)

    def sample_turn(jobs: list[Job]) -> list[list[Rollout]]:
        return list(map(rollouts_of, jobs, engine.generate(jobs, report_progress)))

    for start in range(0, len(tasks), _TASKS_AT_ONCE):
        part = slice(start, start + _TASKS_AT_ONCE)
        rollouts += sample_episodes(suite, prompts, tasks[part], first_jobs[part], sample_turn)
    return suite.score(list(zip(tasks, rollouts, strict=True)), prompts, step)


def eval_jobs(
    suite: TaskSuite, prompts: Prompts, tasks: Sequence[Task], stop_ids: tuple[int, ...], samples: int = 1
) -> list[Job]:
    """Build the job of each task's first turn. Its sampling seeds depend on its position alone."""
    sampling = suite.settings.sampling

    def build_job(index: int, task: Task) -> Job:
        prompt = pack_ids(prompts.encode(task))
        rows = (Row(prompt=prompt, sample=sample, limit=sampling.max_tokens) for sample in range(samples))
        return Job(
            nonce=derive("exam", suite.settings.training.seed, index),  # A new label would change the seeds.
            temperature=sampling.temperature,
            stop_ids=stop_ids,
            rows=tuple(rows),
        )

    return [build_job(index, task) for index, task in enumerate(tasks)]


def rollouts_of(job: Job, completions: Sequence[Completion]) -> list[Rollout]:
    """Turn a job's completions into rollouts of one turn, which are scored and not trained on."""
    pairs = zip(job.rows, completions, strict=True)
    return [build_rollout(job, row, completion, b"") for row, completion in pairs]


class LocalGroups:
    """The groups of some tasks, whose jobs the caller generates in waves. Close it to end their episodes."""

    def __init__(
        self,
        suite: TaskSuite,
        prompts: Prompts,
        tasks: Sequence[Task],
        first_jobs: Sequence[Job],
        is_in_background: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `is_in_background` holds, most places for environments and agents are left to training."""
        self._runner = suite.episode_runner
        self._prompts = prompts
        self._is_in_background = is_in_background
        self._waiting = deque(zip(tasks, first_jobs, strict=True))
        self._groups: list[Future[Sequence[Rollout]]] = []
        self._news = SimpleQueue[JobRequest | None]()
        """None says that a group has ended."""
        self._lock = threading.Lock()

    @property
    def rollouts(self) -> list[tuple[Rollout, ...]]:
        """Each task's rollouts, once `next_wave` has returned nothing."""
        return [tuple(group.result()) for group in self._groups]

    def next_wave(self) -> list[JobRequest]:
        """Wait for jobs, and return those that come together. Return none once every group has ended."""
        wave: list[JobRequest] = []
        while len(wave) < self._start_groups():
            try:
                request = self._news.get(timeout=_WAVE_GAP_SECONDS if wave else None)
            except Empty:
                break
            wave += filter(None, [request])
        return wave

    def close(self) -> None:
        """Cancel the groups that have not ended. Another thread may be in `next_wave`."""
        with self._lock:
            self._waiting.clear()
            for group in self._groups:
                group.cancel()

    def _start_groups(self) -> int:
        """Start the groups that may start, and count those that run. Raises the error of one that failed."""
        with self._lock:
            ended = [group for group in self._groups if group.done()]
            for group in ended:
                group.result()
            running = len(self._groups) - len(ended)
            while self._waiting and self._may_start(self._waiting[0][0], running):
                task, job = self._waiting.popleft()
                self._groups.append(self._runner.play(task, self._prompts, job, self._news.put))
                self._groups[-1].add_done_callback(lambda _: self._news.put(None))
                running += 1
            return running

    def _may_start(self, task: Task, running: int) -> bool:
        is_limited = task.source in self._runner.sources and self._is_in_background()
        return not is_limited or running < max(_BACKGROUND_SHARE * self._runner.places, 1)


def sample_episodes(
    suite: TaskSuite,
    prompts: Prompts,
    tasks: Sequence[Task],
    first_jobs: Sequence[Job],
    sample_jobs: Callable[[list[Job]], Sequence[Sequence[Rollout]]],
) -> list[tuple[Rollout, ...]]:
    """Sample each task's rollouts on this machine, until every episode has ended."""
    with closing(LocalGroups(suite, prompts, tasks, first_jobs)) as groups:
        while wave := groups.next_wave():
            for request, rollouts in zip(wave, sample_jobs([request.job for request in wave]), strict=True):
                request.answer(rollouts)
        return groups.rollouts
