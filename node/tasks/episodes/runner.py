"""Running episodes: each is a task of its own, on an event loop in a background thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol

from ...config.settings import Settings
from ...config.user_code import CodeLoader
from ...records import Job, Rollout
from ..prompts import Prompts
from ..task import Task
from .agents.pool import Agents
from .capacity import Capacity
from .environments import Environments
from .sampler import EpisodeSampler, GroupSampler, JobRequest


class Player(Protocol):
    """What plays the episodes of some sources: tools and environments, or agents."""

    sources: frozenset[str]
    """The names of those sources."""
    digests: list[bytes]
    """The digests of the owner's code that it runs."""

    async def play(self, sampler: EpisodeSampler) -> Rollout:
        """Play one episode to its end."""
        ...

    async def close(self) -> None:
        """End its child processes."""
        ...


class EpisodeRunner:
    """Plays groups of episodes, and leaves it to the caller to have their replies generated."""

    def __init__(self, settings: Settings, loader: CodeLoader) -> None:
        step_rollouts = settings.training.groups_per_step * settings.sampling.group_size
        self.places = settings.episodes.max_concurrent or step_rollouts
        """How many environments and agents may be open at once."""
        capacity = Capacity(self.places)
        self.warnings: deque[str] = deque()
        """What the owner should be told. Whoever shows one removes it."""
        self._max_turns = settings.episodes.max_turns
        self._players: list[Player] = []
        self._groups: set[asyncio.Task[object]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            environments = Environments(settings, loader, capacity)
            self._players.append(environments)
            self.agents = Agents(settings, loader, capacity, self.warnings.append)
            self._players.append(self.agents)
            on_failure.pop_all()
        self._player_of = {source: player for player in self._players for source in player.sources}
        self.sources = frozenset(self._player_of)
        """The names of the sources whose tasks are episodes."""
        self.rewarding_sources = environments.rewarding_sources | self.agents.sources
        """The names of the sources whose environment or agent may give rewards."""
        self.trl_sources = environments.trl_sources
        self.digests = [digest for player in self._players for digest in player.digests]
        self.tools = {source: environments.tools.get(source, []) for source in self._player_of}
        """For each source of episodes, the schemas of its own tools."""
        if self.sources:
            self._thread.start()
        else:
            self._loop.close()

    def play(
        self, task: Task, prompts: Prompts, first_job: Job, submit: Callable[[JobRequest], None]
    ) -> Future[Sequence[Rollout]]:
        """Start a task's group, and return a future of its rollouts. Cancel that to end the episodes.

        `first_job` is the job that the task would have with a single turn, and if it has, the only job.
        `submit` gets each job as it comes up, perhaps on another thread, and must not block.
        """
        if task.source not in self.sources:
            request = JobRequest(first_job)
            submit(request)
            return request.replies
        group = GroupSampler(task, prompts, first_job, submit)
        return asyncio.run_coroutine_threadsafe(self._play_group(group), self._loop)

    def close(self) -> None:
        """Cancel all episodes, and end the child processes."""
        if self._loop.is_closed():
            return
        if not self._thread.is_alive():
            self._thread.start()
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        groups = list(self._groups)
        for group in groups:
            group.cancel()
        if groups:  # An episode that is stuck in a call ends only once its process has.
            await asyncio.wait(groups, timeout=0.1)
        await asyncio.gather(*(player.close() for player in self._players))
        await asyncio.gather(*groups, return_exceptions=True)

    async def _play_group(self, group: GroupSampler) -> Sequence[Rollout]:
        own_task = asyncio.current_task()
        assert own_task is not None
        self._groups.add(own_task)
        try:
            async with asyncio.TaskGroup() as tasks:
                episodes = [tasks.create_task(self._play_episode(group, own)) for own in group.episodes]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            group.close()
            self._groups.discard(own_task)
        return _with_scores_at_limits([episode.result() for episode in episodes])

    async def _play_episode(self, group: GroupSampler, sampler: EpisodeSampler) -> Rollout:
        """Play an episode. If it fails after giving up on a slow reply, play it again once that has come.

        An agent's client times out while the run is paused or has no worker, which must not change the run.
        """
        player = self._player_of[sampler.task.source]
        rollout = await player.play(sampler)
        for _ in range(self._max_turns):
            has_failed = rollout.episode is not None and rollout.episode.failure
            if not (has_failed and sampler.abandoned):
                break
            await asyncio.wait(sampler.abandoned)
            sampler.restart()
            rollout = await player.play(sampler)
        group.on_episode_ended(sampler.index)
        return rollout


def _with_scores_at_limits(rollouts: list[Rollout]) -> tuple[Rollout, ...]:
    """Give each agent that raised at a limit the group's lowest score, and at most 0.

    Leaving it out would never teach the model to finish in time, and beside negative rewards 0 is high.
    """
    episodes = [rollout.episode for rollout in rollouts if rollout.episode]
    lowest = min([0.0, *(episode.score for episode in episodes if episode.score is not None)])
    return tuple(
        rollout.model_copy(update={"episode": episode.model_copy(update={"score": lowest})})
        if episode.has_raised_at_limit
        else rollout
        for rollout, episode in zip(rollouts, episodes, strict=True)
    )
