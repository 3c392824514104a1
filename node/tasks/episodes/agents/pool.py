"""Playing episodes with agents: each gets a key to the endpoint, and runs in a child process."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from .....swarm.wire import derive
from ....config.settings import Settings
from ....config.user_code import CodeLoader
from ....errors import NodeError
from ....records import Rollout
from ...endpoint.query import MODEL_NAME
from ...endpoint.server import Endpoint
from ...endpoint.session import Session
from ...task import Task, task_seed
from ...user_process import ProcessLost
from ..capacity import Capacity
from ..sampler import EpisodeSampler
from .process import AgentProcesses
from .protocol import GIVEN_ARGUMENTS, Outcome
from .specs import find_agent_spec
from .transcript import RequestOrder, build_rollout

DEFAULT_MAX_PROGRAMS = 32
"""How many episodes that need a process each may run at once, unless episodes.max_concurrent is set."""


@dataclass(frozen=True)
class _Agent:
    """One source's agent."""

    processes: AgentProcesses
    has_rewards: bool
    """Whether any of [[rewards]] apply to the source."""


class _Attempt(NamedTuple):
    """One run of an agent."""

    session: Session
    outcome: Outcome
    may_be_innocent: bool
    """Whether it failed in a way that another agent, or a signal from outside, may have caused."""


class Agents:
    """Plays the episodes of the sources that have an agent. Use it on one event loop."""

    def __init__(
        self, settings: Settings, loader: CodeLoader, capacity: Capacity, warn: Callable[[str], None]
    ) -> None:
        """Load and check each agent, or raise NodeError. `warn` gets what the endpoint tells the owner."""
        self._settings = settings
        self._capacity = capacity
        limits = settings.episodes
        self._programs = Capacity(limits.max_concurrent or DEFAULT_MAX_PROGRAMS)
        self._replays = Capacity(DEFAULT_MAX_PROGRAMS)
        self._endpoint = Endpoint(warn)
        self._endpoint_start: asyncio.Task[None] | None = None
        self._agents: dict[str, _Agent] = {}
        self.digests: list[bytes] = []
        """For each source with an agent, a digest of the agent's code."""
        with ExitStack() as on_failure:
            for name, source in settings.tasks.sources_by_name.items():
                if source.has_agent:
                    spec, digest = find_agent_spec(source, limits, loader)
                    processes = AgentProcesses(spec, limits.timeout, limits.processes)
                    on_failure.callback(processes.close_unused)
                    has_rewards = any(reward.applies_to(name) for reward in settings.rewards)
                    self._agents[name] = _Agent(processes, has_rewards)
                    self.digests.append(derive("agent", digest, processes.info.digest))
            on_failure.pop_all()
        self.sources = frozenset(self._agents)
        """The names of the sources that have an agent."""

    def check(self, tasks: Iterable[Task], source: str) -> None:
        """Raise NodeError if a source's agent needs an argument that its tasks do not have."""
        if source not in self._agents:
            return
        processes = self._agents[source].processes
        columns = next(iter(tasks)).columns  # All of a source's tasks have the same.
        if missing := [name for name in processes.info.required_columns if name not in columns]:
            available = ", ".join(dict.fromkeys([*GIVEN_ARGUMENTS, *columns]))
            raise NodeError(
                f'tasks.agent: {processes.spec.code.use} needs the argument "{missing[0]}", which nothing '
                f"supplies. Give it a default, or use one of: {available}."
            )

    async def play(self, sampler: EpisodeSampler) -> Rollout:
        """Play one episode to its end. An error, hang or crash of its agent is a failure of the episode."""
        if self._endpoint_start is None:
            self._endpoint_start = asyncio.create_task(self._endpoint.start())
        await asyncio.shield(self._endpoint_start)
        processes = self._agents[sampler.task.source].processes
        if not (processes.spec.starts_program or processes.info.needs_own_process):
            return await self._play(sampler)
        async with self._programs.place(sampler.together):
            return await self._play(sampler)

    async def close(self) -> None:
        """Void every key, and end the child processes."""
        await self._endpoint.close()
        await asyncio.gather(*(agent.processes.close() for agent in self._agents.values()))

    async def _play(self, sampler: EpisodeSampler) -> Rollout:
        agent = self._agents[sampler.task.source]
        order = RequestOrder(sampler)
        async with self._capacity.place(sampler.together):
            attempt = await self._attempt(agent.processes, sampler, order, is_replay=False)
            if attempt.may_be_innocent:
                async with self._replays.place():
                    order.restart()
                    attempt = await self._attempt(agent.processes, sampler, order, is_replay=True)
        session, outcome, _ = attempt
        name = agent.processes.spec.code.use
        return build_rollout(
            sampler, session, order.sort(session.exchanges), outcome, name, has_rewards=agent.has_rewards
        )

    async def _attempt(
        self, processes: AgentProcesses, sampler: EpisodeSampler, order: RequestOrder, *, is_replay: bool
    ) -> _Attempt:
        """Run the agent once, with a key that is void afterwards. A replay gets a fresh process to itself."""
        task = sampler.task
        settings = self._settings
        # A run file may leave max_tokens to a default, which is chosen after we are created.
        sampling = settings.sampling.model_copy(update={"max_tokens": sampler.max_tokens})
        session = Session(task, sampler.prompts, order.sample, sampling, settings.episodes.max_turns)
        is_alone = is_replay or processes.info.needs_own_process
        with processes.hold(is_fresh=is_replay) as process, self._endpoint.serving(session) as key:
            endpoint = {"base_url": self._endpoint.base_url, "api_key": key, "model": MODEL_NAME}
            arguments = {**task.columns, "prompt": task.prompt, "seed": task_seed(task), **endpoint}
            started = time.monotonic()
            try:
                outcome = await process.run(arguments, lambda: session.idle_since, is_alone=is_alone)
            except ProcessLost as error:
                return _Attempt(session, Outcome(0, failure=str(error)), may_be_innocent=True)
            was_blocked = not is_alone and process.was_blocked_since(started)
            return _Attempt(session, outcome, may_be_innocent=bool(outcome.failure) and was_blocked)
