"""Playing episodes with tools and environments: each reply gets a response, until the episode ends."""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from ....swarm.wire import derive
from ...config.settings import Settings
from ...config.user_code import CodeLoader
from ...errors import NodeError
from ...records import BYTES_PER_ID, Ending, Episode, Rollout, join_turns, pack_ids, unpack_ids
from ..environment_copy import EnvironmentCopy
from ..replies import Reply
from ..rewards.protocol import escape_unprintable
from ..task import Chat
from ..tool_calls import ParsedCalls, ToolCall
from .capacity import Capacity
from .env_process import EnvProcess
from .episode_environment import EnvironmentFailed, EpisodeEnvironment
from .protocol import EnvKind, EnvSpec, MethodRequest, Result, SourceInfo, ToolRequest
from .sampler import EpisodeSampler
from .sessions import Sessions
from .specs import find_env_spec
from .tools import truncate
from .trl_environments import empty_prompt, with_observation


@dataclass(frozen=True)
class _Resources:
    """What all episodes share."""

    settings: Settings
    processes: Sequence[EnvProcess]
    capacity: Capacity
    sessions: Sessions


class Environments:
    """Plays the episodes of the sources that have tools or an environment, with a pool of child processes."""

    def __init__(self, settings: Settings, loader: CodeLoader, capacity: Capacity) -> None:
        self._specs: dict[str, EnvSpec] = {}
        code_digests = {}
        for name, source_settings in settings.tasks.sources_by_name.items():
            if (found := find_env_spec(source_settings, settings.episodes, loader)) is not None:
                self._specs[name], code_digests[name] = found
        process_count = settings.episodes.processes if self._specs else 0
        self._processes = [EnvProcess(self._specs, settings.episodes) for _ in range(process_count)]
        self._resources = _Resources(settings, self._processes, capacity, Sessions())
        self._infos = self._processes[0].describe() if self._processes else {}
        self.digests = [_with_server_tools(code_digests[name], info) for name, info in self._infos.items()]
        """For each of its sources, a digest of the tools and the environment."""
        self.sources = frozenset(self._specs)
        self.rewarding_sources = frozenset(name for name, info in self._infos.items() if info.gives_rewards)
        """The names of the sources whose environment gives rewards."""
        self.trl_sources = frozenset(name for name, info in self._infos.items() if info.kind is EnvKind.TRL)
        """The names of the sources whose environments are TRL's, which reward functions may read."""
        self.tools = {name: info.schemas for name, info in self._infos.items()}
        """For each of its sources, the tools' schemas."""

    async def play(self, sampler: EpisodeSampler) -> Rollout:
        """Play one episode to its end."""
        source = sampler.task.source
        return await _Play(self._resources, self._specs[source], self._infos[source], sampler).run()

    async def close(self) -> None:
        """End all the child processes."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(len(self._processes) or 1) as pool:  # Each may take some seconds.
            await asyncio.gather(*(loop.run_in_executor(pool, process.close) for process in self._processes))


class _Play:
    """One episode that is being played."""

    def __init__(
        self, resources: _Resources, spec: EnvSpec, info: SourceInfo, sampler: EpisodeSampler
    ) -> None:
        self._resources = resources
        self._limits = resources.settings.episodes
        self._spec = spec
        self._info = info
        self._sampler = sampler
        self._task = sampler.task
        self._prompts = sampler.prompts
        self._episode = Episode()
        self._turns: list[Rollout] = []
        self._environment: EpisodeEnvironment | None = None
        self._cleanup = AsyncExitStack()

    async def run(self) -> Rollout:
        """Sample replies and respond to them, until the episode ends."""
        async with self._cleanup:
            try:
                if self._info.kind is EnvKind.TRL:
                    await self._play_turns(await self._reset_trl_environment())
                    await self._finish_trl_environment()
                else:
                    await self._play_turns(self._sampler.first_prompt)
            except EnvironmentFailed as failure:
                self._fail(failure)
        stopped = self._episode.ending is Ending.FINISHED and self._turns[-1].stopped
        return Rollout(segments=join_turns(self._turns), stopped=stopped, episode=self._episode)

    async def _play_turns(self, prompt: bytes | None) -> None:
        stop_strings = self._resources.settings.sampling.stop
        while prompt is not None:
            sampled = await self._sampler.sample(prompt)
            [(turn, reply)] = self._prompts.read_replies(
                self._task, [sampled], stop_strings, is_first=not self._turns
            )
            self._turns.append(turn.up_to_stop)
            prompt = await self._respond(reply)

    async def _respond(self, reply: Reply) -> bytes | None:
        """Record the last turn's reply and any response. Return the next prompt, unless the episode ends."""
        is_last_turn = len(self._turns) >= self._limits.max_turns
        reader = self._prompts.reader(self._task)
        answer = reply.answer or ""
        parsed = reader.calls_in(reply, self._info.schemas) if self._info.schemas else ParsedCalls([], answer)
        calls_tools = bool(parsed.calls) or parsed.is_malformed

        observations: Chat = []
        reward_messages: Chat = []
        turn_score = 0.0
        try:
            if calls_tools and not is_last_turn:  # In the last turn, nobody would read the results.
                tool_results = await self._call_tools(parsed, reader.call_format.form)
                self._record_tool_calls(tool_results)
                observations = [_message_for_model(name, result) for name, result in tool_results]
                if not parsed.is_malformed:
                    reward_messages = [_message_for_rewards(name, result) for name, result in tool_results]
            elif self._info.kind is EnvKind.STEPS and not calls_tools:
                result = await (await self._own_environment()).step(answer)
                turn_score = result.reward or 0.0
                observations = reward_messages = [{"role": "user", "content": result.text}]
                self._update(ending=Ending.FINISHED if result.is_done else None)
        except EnvironmentFailed as failure:
            self._fail(failure)

        next_prompt = None
        if self._episode.ending is not None:
            ending = self._episode.ending
        elif not calls_tools and not observations:
            ending = Ending.FINISHED
        elif is_last_turn:
            ending = Ending.TURN_LIMIT
        else:
            next_prompt = self._prompt_after(observations)
            ending = Ending.CONTEXT_LIMIT if next_prompt is None else None
        if ending is not None:
            observations = reward_messages = []

        episode = self._episode
        if self._info.schemas:
            self._update(messages=(*episode.messages, reader.as_message(reply, parsed), *reward_messages))
        if self._info.kind is EnvKind.STEPS:
            turn_scores = (*episode.turn_scores, turn_score)
            self._update(turn_scores=turn_scores, score=sum(turn_scores))
        self._update(
            ending=ending,
            dialogue=(*episode.dialogue, {"role": "assistant", "content": reply.text}, *observations),
            answers=(*episode.answers, reply.answer),
            answer_tokens=reply.answer_tokens,
        )
        return next_prompt

    async def _own_environment(self) -> EpisodeEnvironment:
        """Return the episode's environment. The first call waits for a place."""
        if self._environment is None:
            assert self._spec.environment and self._info.kind
            resources = self._resources
            await self._cleanup.enter_async_context(resources.capacity.place(self._sampler.together))
            self._environment = EpisodeEnvironment(
                self._spec.environment.use,
                self._info.kind,
                self._task,
                resources.processes,
                resources.sessions,
            )
            self._cleanup.push_async_callback(self._environment.close)
        return self._environment

    async def _reset_trl_environment(self) -> bytes:
        """Open the environment, and return the first prompt, which ends with what `reset` returned."""
        environment = await self._own_environment()
        observation = await environment.reset()
        if not observation:
            return self._sampler.first_prompt
        prompt = empty_prompt() if self._spec.makes_tasks else self._task.prompt
        self._task = replace(self._task, prompt=with_observation(prompt, observation))
        try:
            return pack_ids(self._prompts.encode(self._task))
        except NodeError as error:
            raise EnvironmentFailed(
                f"{environment.name} added to the prompt of {error}".rstrip(".")
            ) from None

    async def _finish_trl_environment(self) -> None:
        """Get the environment's own reward, and a copy of it if a reward function could read one."""
        rewards = (
            reward for reward in self._resources.settings.rewards if reward.applies_to(self._task.source)
        )
        wants_copy = any(not reward.use.startswith("builtin:") for reward in rewards)
        if self._episode.failure or not (wants_copy or self._info.gives_rewards):
            return
        result = await (await self._own_environment()).finish(wants_copy)
        self._update(score=result.reward)
        if result.state is not None:
            assert self._spec.environment
            self._update(environment=EnvironmentCopy(self._task.prompt, self._spec.environment, result.state))

    async def _call_tools(self, parsed: ParsedCalls, call_syntax: str) -> list[tuple[str, Result]]:
        """Run the tool calls of one reply, and return each one's tool name and result."""
        if parsed.is_malformed:
            return [("unknown", Result(f"write a call as {call_syntax}", has_failed=True))]
        seed = derive(self._task.origin, self._sampler.index, 2 * len(self._turns))
        tool_results = []
        for index, call in enumerate(parsed.calls):
            result = await self._call_tool(call, derive(seed, index))
            is_plain_name = call.name.isidentifier() or call.name in self._info.servers
            tool_results.append((call.name if is_plain_name else "unknown", result))
            if result.has_failed and self._limits.on_tool_failure == "end":
                break
        return tool_results

    async def _call_tool(self, call: ToolCall, seed: bytes) -> Result:
        """Call a method of the environment, or else any other tool in the process that is least busy."""
        if call.name in self._info.methods:
            environment = await self._own_environment()
            return await environment.call_method(MethodRequest(call.name, call.arguments, seed))
        names = [schema["function"]["name"] for schema in self._info.schemas]
        if call.name not in names:
            text = truncate(
                f"there is no such tool. There are: {', '.join(names)}", self._limits.max_observation
            )
            return Result(text, has_failed=True, for_rewards=f"Tool {call.name} not found.")
        server = self._info.servers.get(call.name)
        process = min(self._resources.processes, key=lambda process: process.load)
        return await process.call_tool(
            ToolRequest(self._task.source, call.name, call.arguments, seed, server)
        )

    def _record_tool_calls(self, tool_results: Sequence[tuple[str, Result]]) -> None:
        """Add tool calls to the episode's counts, and end it if one failed and the settings say so."""
        episode = self._episode
        results = [result for _, result in tool_results]
        errors = [f"{name}: {result.text}" for name, result in tool_results if result.has_failed]
        is_ended = bool(errors) and self._limits.on_tool_failure == "end"
        self._update(
            tool_calls=episode.tool_calls + len(results),
            tool_failures=episode.tool_failures + len(errors),
            tool_timeouts=episode.tool_timeouts + sum(result.is_timeout for result in results),
            ending=Ending.TOOL_FAILED if is_ended else None,
            tool_error=escape_unprintable(errors[0]) if is_ended else "",
        )

    def _prompt_after(self, observations: Chat) -> bytes | None:
        """Return the prompt that follows the last reply, or None if the context has no room for a reply."""
        tokens = b"".join(segment.tokens for segment in self._turns[-1].segments)
        [last_token] = unpack_ids(tokens[-BYTES_PER_ID:])
        tokens += pack_ids(self._prompts.encode_observations(self._task, last_token, observations))
        return tokens if self._prompts.has_room(len(tokens) // BYTES_PER_ID) else None

    def _update(self, **fields: Any) -> None:
        self._episode = self._episode.model_copy(update=fields)

    def _fail(self, failure: EnvironmentFailed) -> None:
        self._update(ending=Ending.ENVIRONMENT_FAILED, failure=escape_unprintable(str(failure)))


def _with_server_tools(code_digest: bytes, info: SourceInfo) -> bytes:
    """Add the schemas of any MCP servers' tools to a source's digest, in place of their code."""
    schemas = [schema for schema in info.schemas if schema["function"]["name"] in info.servers]
    return derive(code_digest, json.dumps(schemas, sort_keys=True)) if schemas else code_digest


def _message_for_model(tool: str, result: Result) -> dict[str, Any]:
    """Return a tool's result as the model reads it."""
    content = f"Error: {result.text}" if result.has_failed else result.text
    return {"role": "tool", "name": tool, "content": content}


def _message_for_rewards(tool: str, result: Result) -> dict[str, Any]:
    """Return a tool's result as TRL's rewards read it."""
    content = result.text if result.for_rewards is None else result.for_rewards
    return {
        "role": "tool",
        "name": tool,
        "content": str({"error": content}) if result.has_failed else content,
    }
