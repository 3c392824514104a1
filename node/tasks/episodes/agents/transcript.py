"""Turning what an agent asked for, and what it returned, into a rollout."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from ....records import Ending, Episode, Rollout, join_turns
from ...endpoint.session import Exchange, Session
from ...rewards.protocol import escape_unprintable
from ...task import Chat, Task, as_chat
from ..sampler import EpisodeSampler
from .protocol import Outcome


class RequestOrder:
    """Samples an episode's replies, and orders them so that chance has no say among overlapping requests.

    A wave is a run of requests with no moment at which none was open. Waves keep their order, and within one
    the tokens decide.
    """

    def __init__(self, sampler: EpisodeSampler) -> None:
        self._sampler = sampler
        self._open = 0
        self._wave = 0
        self._waves = defaultdict[bytes, list[int]](list)
        """By prompt, the wave of each request. A replay keeps them, since instant replies never overlap."""
        self._answered = Counter[bytes]()

    def restart(self) -> None:
        """Let the episode be played again, with the same replies."""
        self._sampler.restart()
        self._answered.clear()

    async def sample(self, prompt: bytes, limit: int) -> Rollout:
        """Sample a reply as `EpisodeSampler` does, and note its wave."""
        if not self._open:
            self._wave += 1
        wave = self._wave
        self._open += 1
        try:
            turn = await self._sampler.sample(prompt, limit)
        finally:
            self._open -= 1
        self._answered[prompt] += 1
        if self._answered[prompt] > len(self._waves[prompt]):
            self._waves[prompt].append(wave)
        return turn

    def sort(self, exchanges: Sequence[Exchange]) -> list[int]:
        """Return the indices of the exchanges in their final order. A wave's longest prompt is last."""
        waves = {prompt: iter(numbers) for prompt, numbers in self._waves.items()}
        keys = []
        for exchange in exchanges:
            prompt, reply = (segment.tokens for segment in exchange.turn.segments)
            keys.append((next(waves[prompt]), len(prompt), prompt, reply))
        return sorted(range(len(keys)), key=keys.__getitem__)


def build_rollout(
    sampler: EpisodeSampler,
    session: Session,
    order: Sequence[int],
    outcome: Outcome,
    agent_name: str,
    *,
    has_rewards: bool,
) -> Rollout:
    """Build the rollout of an episode that has ended. `has_rewards` says if [[rewards]] apply to its task."""
    exchanges = [session.exchanges[index] for index in order]
    is_at_limit = outcome.blames_model or session.limit_reached is not None
    has_raised_at_limit = outcome.has_raised and is_at_limit and bool(exchanges)
    failure = "" if has_raised_at_limit else _find_failure(session, outcome, has_rewards)
    ending = Ending.AGENT_FAILED if failure else _find_ending(session, outcome)
    score = None if failure else outcome.reward
    turn_scores: tuple[float, ...] = ()
    if isinstance(score, tuple):
        turn_scores = tuple(score[index] for index in order)
        score = sum(turn_scores)
    dialogue, messages = _read_dialogue(sampler.task, exchanges)
    tool_calls = sum(exchange.tool_calls for exchange in exchanges)
    episode = Episode(
        ending=ending,
        tool_calls=tool_calls,
        turn_scores=turn_scores,
        dialogue=tuple(dialogue),
        messages=tuple(messages),
        answers=tuple(exchange.reply.answer for exchange in exchanges),
        answer_tokens=exchanges[-1].reply.answer_tokens if exchanges else None,
        score=score,
        has_raised_at_limit=has_raised_at_limit,
        failure=failure and escape_unprintable(f"{agent_name} {failure}"),
    )
    turns = [exchange.turn for exchange in exchanges]
    stopped = ending is Ending.FINISHED and turns[-1].up_to_stop.stopped
    return Rollout(segments=join_turns(turns), stopped=stopped, episode=episode)


def _find_ending(session: Session, outcome: Outcome) -> Ending:
    """Return how an episode that has not failed ended. An overflow that the agent got past is no ending."""
    if session.has_recovered and not outcome.has_raised:
        return Ending.FINISHED
    return session.limit_reached or Ending.FINISHED


def _find_failure(session: Session, outcome: Outcome, has_rewards: bool) -> str:
    """Say why an episode cannot be scored, in words that follow the agent's name. Return "" if it can."""
    replies = len(session.exchanges)
    if not replies and session.limit_reached is Ending.CONTEXT_LIMIT:
        return "got no reply, since its first prompt leaves no room for one in the model's context"
    if not replies and outcome.has_raised:
        return f"{outcome.failure} (before any reply from the endpoint)"
    if outcome.failure:
        return outcome.failure
    if not replies:
        return "made no request that the endpoint answered. Give its client base_url and api_key"
    if isinstance(outcome.reward, tuple) and len(outcome.reward) != replies:
        return f"gave {len(outcome.reward)} rewards for {replies} replies. Give one for each, or one number"
    if outcome.reward is None and not has_rewards:
        return "gave no reward, and no [[rewards]] apply to its tasks. Give one, or add them"
    return ""


def _read_dialogue(task: Task, exchanges: Sequence[Exchange]) -> tuple[Chat, Chat]:
    """Return each reply after the messages that it answers: as plain texts, and as TRL's rewards read them.

    System messages and those that only state the task are left out, as the prompt is in any dialogue.
    """
    task_texts = _task_texts(task, exchanges[0].messages) if exchanges else set()
    dialogue: Chat = []
    messages: Chat = []
    for exchange in exchanges:
        is_opening = all(message["role"] != "assistant" for message in exchange.messages)
        newest = itertools.takewhile(lambda one: one["role"] != "assistant", reversed(exchange.messages))
        for message in reversed(list(newest)):
            states_task = (is_opening or not messages) and message["content"].strip() in task_texts
            if message["role"] != "system" and not states_task:
                shown = {key: message[key] for key in ("role", "name", "content") if key in message}
                dialogue.append(shown)
                if messages:  # TRL's start with the first reply.
                    messages.append(shown)
        dialogue.append({"role": "assistant", "content": exchange.reply.text})
        messages.append(exchange.message)
    return dialogue, messages


def _task_texts(task: Task, first_request: Chat) -> set[str]:
    """Return the task's messages, and any of the first request that put instructions around its last.

    A later message that quotes the task may hold more, such as a summary or a draft to criticise.
    """
    texts = [message["content"].strip() for message in as_chat(task.prompt)]
    asked = (message["content"].strip() for message in first_request)
    return {*texts, *(text for text in asked if texts[-1] in text)}
