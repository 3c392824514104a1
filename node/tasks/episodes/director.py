"""What follows a turn: tools are called or the environment steps, and the episode goes on or ends."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ....swarm.wire import derive
from ...records import Ending, Episode, Rollout, Segment, going_on, pack_ids, unpack_ids
from ...run.code import Workbench
from ...run.settings import Settings
from ..marking import cut_at_stop
from ..prompts import Prompts
from ..rewards.messages import escaped
from ..task import Task
from .calls import FORM, Call, calls_in
from .casting import cast_of
from .lane import Lane, Moves
from .messages import Result, Use

_UNREADABLE = Result(f"write a call as {FORM}", has_failed=True)


class Director:
    """A rollout holds all of its episode's state. An environment that lives on between turns is a cache."""

    def __init__(self, settings: Settings, bench: Workbench) -> None:
        found = {name: cast_of(part, settings.episodes, bench) for name, part in settings.tasks.parts.items()}
        self._casts = {name: each[0] for name, each in found.items() if each}
        self._limits, self._stops = settings.episodes, settings.sampling.stop
        self._lanes = [Lane(self._casts, self._limits) for _ in range(self._limits.processes) if self._casts]
        self.sources = frozenset(self._casts)
        """Those whose tasks are episodes."""
        self.environments = frozenset(name for name, cast in self._casts.items() if cast.environment)
        self.digests = [each[1] for each in found.values() if each]
        self.tools: dict[str, list[dict[str, Any]]] = self._lanes[0].start() if self._lanes else {}
        """For each source of episodes, its tools' schemas."""

    def answer(
        self, task: Task, before: Sequence[Rollout], turn: Sequence[Rollout], prompts: Prompts, lane: int = 0
    ) -> Future[tuple[Rollout, ...]]:
        """A group's rollouts after a turn, which has a prompt and a reply for each that was going on.

        A group that keeps its `lane` from turn to turn finds its environments as it left them.
        """
        if task.source not in self.sources:
            (done := Future[tuple[Rollout, ...]]()).set_result(tuple(turn))
            return done
        chosen = self._lanes[lane % len(self._lanes)]

        def play() -> tuple[Rollout, ...]:
            rollouts = list(before) or [
                Rollout(segments=each.segments[:1], stopped=False, episode=Episode()) for each in turn
            ]
            for sample, said in zip(going_on(rollouts), turn, strict=True):
                rollouts[sample] = self._after(chosen, task, sample, rollouts[sample], said, prompts)
            return tuple(rollouts)

        return chosen.thread.submit(play)

    def abandon(self) -> None:
        """For a new plan, in which no episode that is under way will go on."""
        for lane in self._lanes:
            lane.thread.submit(lane.vacate)

    def close(self) -> None:
        with ThreadPoolExecutor(len(self._lanes) or 1) as pool:  # Each may take some seconds.
            list(pool.map(Lane.close, self._lanes))

    def _after(
        self, lane: Lane, task: Task, sample: int, past: Rollout, said: Rollout, prompts: Prompts
    ) -> Rollout:
        assert past.episode is not None
        said, reply = cut_at_stop(said, prompts.decode, self._stops)
        segments, episode = (*past.segments, said.kept.segments[-1]), past.episode
        is_last, cast = len(segments) >= 2 * self._limits.max_turns, self._casts[task.source]
        calls, moves = calls_in(reply) if cast.tools else [], _moves(episode)
        observations: list[dict[str, str]] = []
        if calls and not is_last:  # In the last turn, nobody would read the results.
            dice = derive(task.origin, sample, len(segments))
            episode, observations = self._call(lane, task.source, calls, dice, episode)
        elif cast.environment and not calls:
            result = lane.step(task, sample, moves, reply)
            episode, observations = _stepped(episode, result), [{"role": "user", "content": result.text}]
            moves = [*moves, (reply, result.text)]
        ending = episode.ending or (Ending.FINISHED if not (calls or observations) else None)
        ending = ending or (Ending.TURN_LIMIT if is_last else None)
        if ending is None:
            ids = prompts.encode_observations(task, unpack_ids(segments[-1].tokens)[-1], list(observations))
            if prompts.has_room(sum(len(each.tokens) for each in segments) // 4 + len(ids)):
                segments = (*segments, Segment(tokens=pack_ids(ids)))
            else:
                ending = Ending.CONTEXT_LIMIT
        if ending is not None:
            lane.release(task, sample, [each for each, _ in moves])
        dialogue = (
            *episode.dialogue,
            {"role": "assistant", "content": reply},
            *(() if ending else observations),
        )
        return Rollout(
            segments=segments,
            stopped=said.kept.stopped and ending is Ending.FINISHED,
            episode=episode.model_copy(update={"ending": ending, "dialogue": dialogue}),
        )

    def _call(
        self, lane: Lane, source: str, calls: Sequence[Call | None], dice: bytes, episode: Episode
    ) -> tuple[Episode, list[dict[str, str]]]:
        results, observations, ending = list[Result](), list[dict[str, str]](), None
        for number, call in enumerate(calls):
            results.append(
                result := lane.use(Use(source, *call, derive(dice, number))) if call else _UNREADABLE
            )
            name = call.name if call and call.name.isidentifier() else "unknown"
            observations.append(
                {"role": "tool", "name": name, "content": "Error: " * result.has_failed + result.text}
            )
            if result.has_failed and self._limits.on_tool_failure == "end":
                ending = Ending.TOOL_FAILED
                break
        counts = {
            "tool_calls": episode.tool_calls + len(results),
            "tool_failures": episode.tool_failures + sum(each.has_failed for each in results),
            "tool_timeouts": episode.tool_timeouts + sum(each.is_timeout for each in results),
        }
        return episode.model_copy(update=counts | {"ending": ending}), observations


def _moves(episode: Episode) -> Moves:
    pairs = zip(episode.dialogue, episode.dialogue[1:], strict=False)
    return [(reply["content"], answer["content"]) for reply, answer in pairs if answer["role"] == "user"]


def _stepped(episode: Episode, result: Result) -> Episode:
    if result.has_failed:
        return episode.model_copy(
            update={"ending": Ending.ENVIRONMENT_FAILED, "failure": escaped(result.text)}
        )
    ending = Ending.FINISHED if result.is_done else None
    return episode.model_copy(update={"ending": ending, "score": episode.score + result.reward})
