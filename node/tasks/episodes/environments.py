"""Playing episodes with tools and environments: each reply gets a response, until the episode ends."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from ....swarm.wire import derive
from ...config.settings import Settings
from ...config.user_code import CodeLoader
from ...records import BYTES_PER_ID, Ending, Episode, Rollout, join_turns, pack_ids, unpack_ids
from ..replies import Reply
from ..rewards.protocol import escape_unprintable
from ..task import Chat
from ..tool_calls import ParsedCalls
from .capacity import Capacity
from .env_process import EnvProcess
from .protocol import EnvSpec, Result, ToolRequest
from .sampler import EpisodeSampler
from .specs import find_env_spec

T = TypeVar("T")


class Environments:
    """Plays the episodes of the sources that have tools or an environment, with a pool of child processes."""

    def __init__(self, settings: Settings, loader: CodeLoader, capacity: Capacity) -> None:
        self._settings = settings
        self._capacity = capacity
        self._specs: dict[str, EnvSpec] = {}
        self.digests: list[bytes] = []
        """For each of its sources, a digest of the code of the tools and the environment."""
        for name, source_settings in settings.tasks.sources_by_name.items():
            if (found := find_env_spec(source_settings, settings.episodes, loader)) is not None:
                spec, digest = found
                self._specs[name] = spec
                self.digests.append(digest)
        process_count = settings.episodes.processes if self._specs else 0
        self._processes = [EnvProcess(self._specs, settings.episodes) for _ in range(process_count)]
        self._episode_counts = Counter[EnvProcess]()
        self.sources = frozenset(self._specs)
        self.rewarding_sources = frozenset(name for name, spec in self._specs.items() if spec.environment)
        """The names of the sources that have an environment."""
        self.tools: dict[str, list[dict[str, Any]]] = self._processes[0].start() if self._processes else {}
        """For each of its sources, the tools' schemas."""

    async def play(self, sampler: EpisodeSampler) -> Rollout:
        """Play one episode to its end."""
        source = sampler.task.source
        process = min(self._processes, key=lambda process: self._episode_counts[process])
        play = _Play(
            self._settings, self._specs[source], self.tools[source], process, self._capacity, sampler
        )
        self._episode_counts[process] += 1
        try:
            return await play.run()
        finally:
            self._episode_counts[process] -= 1

    async def close(self) -> None:
        """End all the child processes."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(len(self._processes) or 1) as pool:  # Each may take some seconds.
            await asyncio.gather(*(loop.run_in_executor(pool, process.close) for process in self._processes))


class _Play:
    """One episode that is being played. Its environment, if it has one, stays in one process."""

    def __init__(
        self,
        settings: Settings,
        spec: EnvSpec,
        tools: list[dict[str, Any]],
        process: EnvProcess,
        capacity: Capacity,
        sampler: EpisodeSampler,
    ) -> None:
        self._limits = settings.episodes
        self._stop_strings = settings.sampling.stop
        self._spec = spec
        self._tools = tools
        self._process = process
        self._capacity = capacity
        self._sampler = sampler
        self._task = sampler.task
        self._prompts = sampler.prompts
        self._episode = Episode()
        self._turns: list[Rollout] = []
        self._history: list[tuple[str, str]] = []
        """The answers that the environment has received, each with its observation."""
        self._cleanup = AsyncExitStack()

    async def run(self) -> Rollout:
        """Sample replies and respond to them, until the episode ends."""
        prompt: bytes | None = self._sampler.first_prompt
        async with self._cleanup:
            while prompt is not None:
                sampled = await self._sampler.sample(prompt)
                [(turn, reply)] = self._prompts.read_replies(
                    self._task, [sampled], self._stop_strings, is_first=not self._turns
                )
                self._turns.append(turn.up_to_stop)
                prompt = await self._respond(reply)
        stopped = self._turns[-1].stopped and self._episode.ending is Ending.FINISHED
        return Rollout(segments=join_turns(self._turns), stopped=stopped, episode=self._episode)

    async def _respond(self, reply: Reply) -> bytes | None:
        """Record the last turn's reply and any response. Return the next prompt, unless the episode ends."""
        is_last_turn = len(self._turns) >= self._limits.max_turns
        reader = self._prompts.reader(self._task)
        answer = reply.answer or ""
        parsed = reader.calls_in(reply, self._tools) if self._spec.tools else ParsedCalls([], answer)
        calls_tools = bool(parsed.calls) or parsed.is_malformed

        observations: Chat = []
        reward_messages: Chat = []
        turn_score = 0.0
        if calls_tools and not is_last_turn:  # In the last turn, nobody would read the results.
            tool_results = await self._call_tools(parsed, reader.call_format.form)
            self._record_tool_calls([result for _, result in tool_results])
            observations = [_message_for_model(name, result) for name, result in tool_results]
            if not parsed.is_malformed:
                reward_messages = [_message_for_rewards(name, result) for name, result in tool_results]
        elif self._spec.environment and not calls_tools:
            result = await self._step(answer)
            turn_score = result.reward
            observations = reward_messages = [{"role": "user", "content": result.text}]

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
        if self._spec.tools:
            self._update(messages=(*episode.messages, reader.as_message(reply, parsed), *reward_messages))
        if self._spec.environment:
            turn_scores = (*episode.turn_scores, turn_score)
            self._update(turn_scores=turn_scores, score=sum(turn_scores))
        self._update(
            ending=ending,
            dialogue=(*episode.dialogue, {"role": "assistant", "content": reply.text}, *observations),
            answers=(*episode.answers, reply.answer),
            answer_tokens=reply.answer_tokens,
        )
        return next_prompt

    async def _step(self, answer: str) -> Result:
        """Step the environment, and end the episode if that was its last step or failed."""
        if not self._history:
            await self._cleanup.enter_async_context(self._capacity.place(self._sampler.together))
            self._cleanup.push_async_callback(self._close_environment)

        def step() -> Result:
            result = self._process.step(self._task, self._sampler.index, self._history, answer)
            self._history.append((answer, result.text))  # Here, since the episode may have been cancelled.
            return result

        result = await self._in_process(step)
        if result.has_failed:
            self._update(ending=Ending.ENVIRONMENT_FAILED, failure=escape_unprintable(result.text))
        elif result.is_done:
            self._update(ending=Ending.FINISHED)
        return result

    async def _close_environment(self) -> None:
        def release() -> None:
            self._process.release(self._task, self._sampler.index, [answer for answer, _ in self._history])

        await asyncio.shield(self._in_process(release))

    async def _call_tools(self, parsed: ParsedCalls, call_syntax: str) -> list[tuple[str, Result]]:
        """Run the tool calls of one reply, and return each one's tool name and result."""
        if parsed.is_malformed:
            return [("unknown", Result(f"write a call as {call_syntax}", has_failed=True))]
        seed = derive(self._task.origin, self._sampler.index, 2 * len(self._turns))
        tool_results = []
        for index, call in enumerate(parsed.calls):
            request = ToolRequest(self._task.source, call.name, call.arguments, derive(seed, index))
            result = await self._in_process(self._process.call_tool, request)
            tool_results.append((call.name if call.name.isidentifier() else "unknown", result))
            if result.has_failed and self._limits.on_tool_failure == "end":
                break
        return tool_results

    def _record_tool_calls(self, results: Sequence[Result]) -> None:
        """Add tool calls to the episode's counts, and end it if one failed and the settings say so."""
        episode = self._episode
        failures = sum(result.has_failed for result in results)
        self._update(
            tool_calls=episode.tool_calls + len(results),
            tool_failures=episode.tool_failures + failures,
            tool_timeouts=episode.tool_timeouts + sum(result.is_timeout for result in results),
            ending=Ending.TOOL_FAILED if failures and self._limits.on_tool_failure == "end" else None,
        )

    def _prompt_after(self, observations: Chat) -> bytes | None:
        """Return the prompt that follows the last reply, or None if the context has no room for a reply."""
        tokens = b"".join(segment.tokens for segment in self._turns[-1].segments)
        [last_token] = unpack_ids(tokens[-BYTES_PER_ID:])
        tokens += pack_ids(self._prompts.encode_observations(self._task, last_token, observations))
        return tokens if self._prompts.has_room(len(tokens) // BYTES_PER_ID) else None

    def _update(self, **fields: Any) -> None:
        self._episode = self._episode.model_copy(update=fields)

    def _in_process(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._process.executor, function, *arguments)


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
