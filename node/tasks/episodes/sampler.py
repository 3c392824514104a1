"""Turning the requests of a group's episodes into jobs, and handing each episode its verified replies.

Episodes advance independently. Requests that come at about the same time share a job, which saves leases and
passes. That never changes a reply, since each row has a seed of its own.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ...recipe import MAX_GROUP_SIZE, MAX_GROUP_TOKENS
from ...records import BYTES_PER_ID, Job, Rollout, Row, turn_seeds
from ..prompts import Prompts
from ..task import Task

LINGER_SECONDS = 0.5
"""For how long after an episode got its reply the others of its group wait for its next request."""
_MAX_OPEN_JOBS = 2
"""While a group has this many jobs out, further requests gather for the next."""


@dataclass(frozen=True)
class JobRequest:
    """A job that a group waits for. Whoever has it generated calls `answer`, from any thread."""

    job: Job
    is_in_step: bool = False
    """Whether this job and all before it hold the next turn of every episode that was going on."""
    replies: Future[Sequence[Rollout]] = field(default_factory=Future)

    def answer(self, rollouts: Sequence[Rollout]) -> None:
        """Hand over a rollout of one turn for each row. Nothing happens if the group has been cancelled."""
        with suppress(InvalidStateError):
            self.replies.set_result(rollouts)


@dataclass(eq=False)
class _Request:
    """One turn of one episode."""

    index: int
    """The episode's index in its group."""
    row: Row
    reply: asyncio.Future[Rollout]
    is_claimed: bool = True
    """Whether the episode has got the reply or waits for it. If not, an identical request takes it."""


class EpisodeSampler:
    """The policy, as one episode sees it."""

    def __init__(
        self, group: "GroupSampler", task: Task, prompts: Prompts, first_job: Job, index: int
    ) -> None:
        self.task = task
        self.prompts = prompts
        self.index = index
        """The episode's index in its group."""
        self.together = 1 if index else len(first_job.rows)
        """For `Capacity.place`: the first episode of a group waits for room for all of them."""
        self.first_prompt = first_job.rows[index].prompt
        """The task's own prompt."""
        self.max_tokens = first_job.rows[index].limit
        self._group = group
        self._requests: dict[tuple[bytes, int], list[_Request]] = {}
        """By prompt and limit, in the order of their seeds."""
        self.abandoned: set[asyncio.Future[Rollout]] = set()
        """The replies that the episode stopped waiting for, and has not asked for again."""

    async def sample(self, prompt: bytes, limit: int | None = None) -> Rollout:
        """Return a verified reply to a packed prompt, as a rollout of one turn. Calls may overlap.

        If a call is cancelled, the next identical one gets its reply, as a client's retry should.
        """
        limit = limit or self.max_tokens
        fits = self.prompts.has_room(len(prompt) // BYTES_PER_ID + limit - self.max_tokens)
        if not (prompt and fits and limit <= self.max_tokens):
            raise ValueError("no worker would take this prompt and limit")
        repeats = self._requests.setdefault((prompt, limit), [])
        request = next((request for request in repeats if not request.is_claimed), None)
        if request is None:
            seeds = turn_seeds(self.index, prompt, limit)
            seed = [next(seeds) for _ in range(len(repeats) + 1)][-1]
            row = Row(prompt=prompt, sample=seed, limit=limit)
            request = _Request(self.index, row, asyncio.get_running_loop().create_future())
            repeats.append(request)
            self._group.add(request)
        request.is_claimed = True
        self.abandoned.discard(request.reply)
        try:
            return await asyncio.shield(request.reply)
        except asyncio.CancelledError:
            request.is_claimed = False
            self.abandoned.add(request.reply)
            raise

    def restart(self) -> None:
        """Let the episode be played again. The same requests get the same replies, without new jobs."""
        self.abandoned = set()
        for repeats in self._requests.values():
            for request in repeats:
                request.is_claimed = False


class GroupSampler:
    """Gathers the requests of one group into jobs. Use it on the episodes' event loop."""

    def __init__(
        self, task: Task, prompts: Prompts, first_job: Job, submit: Callable[[JobRequest], None]
    ) -> None:
        """`first_job` is the job that the task would have with a single turn."""
        size = len(first_job.rows)
        self.episodes = [EpisodeSampler(self, task, prompts, first_job, index) for index in range(size)]
        self._first_job = first_job
        self._submit = submit
        self._max_rows = min(MAX_GROUP_SIZE, MAX_GROUP_TOKENS // first_job.rows[0].limit)
        self._pending: list[_Request] = []
        self._open_jobs: set[asyncio.Future[Sequence[Rollout]]] = set()
        self._running = set(range(size))
        self._busy_since = dict.fromkeys(self._running, time.monotonic())
        """For each episode that waits for no reply, since when it has not."""
        self._last_prompts: dict[int, bytes] | None = {}
        """By episode. None once the group has fallen out of step."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, request: _Request) -> None:
        """Queue a request for the next job."""
        self._pending.append(request)
        self._busy_since.pop(request.index, None)
        self._schedule()

    def on_episode_ended(self, index: int) -> None:
        """Stop waiting for an episode's requests."""
        self._running.discard(index)
        self._busy_since.pop(index, None)
        self._schedule()

    def close(self) -> None:
        """Cancel the jobs that are out, and submit no more."""
        self._pending = []
        self._schedule()
        for replies in self._open_jobs:
            replies.cancel()

    def _schedule(self) -> None:
        """Set the time of the next job, which is when no episode is likely to ask soon any more."""
        if self._timer is not None:
            self._timer.cancel()
        if self._pending and len(self._open_jobs) < _MAX_OPEN_JOBS:
            due = max(self._busy_since.values(), default=-LINGER_SECONDS) + LINGER_SECONDS
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._submit_pending)

    def _submit_pending(self) -> None:
        requests = sorted(self._pending[: self._max_rows], key=lambda request: request.index)
        del self._pending[: self._max_rows]
        rows = tuple(request.row for request in requests)
        job = self._first_job.model_copy(update={"rows": rows, "may_continue": True})
        job_request = JobRequest(job, self._stays_in_step(requests))
        replies = asyncio.wrap_future(job_request.replies)
        self._open_jobs.add(replies)
        replies.add_done_callback(partial(self._on_answered, requests))
        self._submit(job_request)
        self._schedule()

    def _stays_in_step(self, requests: list[_Request]) -> bool:
        """Note the next job's requests, and return whether they are one further turn of every episode."""
        last_prompts = self._last_prompts
        is_in_step = (
            last_prompts is not None
            and not self._open_jobs
            and [request.index for request in requests] == sorted(self._running)
            and all(
                request.row.prompt.startswith(last_prompts.get(request.index, b"")) for request in requests
            )
        )
        self._last_prompts = (
            {request.index: request.row.prompt for request in requests} if is_in_step else None
        )
        return is_in_step

    def _on_answered(self, requests: list[_Request], replies: asyncio.Future[Sequence[Rollout]]) -> None:
        self._open_jobs.discard(replies)
        if replies.cancelled():
            return
        for request, rollout in zip(requests, replies.result(), strict=True):
            request.reply.set_result(rollout)
            if request.index in self._running:
                self._busy_since[request.index] = time.monotonic()
        self._schedule()
