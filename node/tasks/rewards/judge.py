"""`builtin:judge`: a model on an OpenAI-compatible server grades completions by a rubric."""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from ...reasoning import KNOWN_TAGS, Reasoning
from ..task import Chat, as_chat
from .judge_client import JudgeClient
from .judge_prompt import Attempt, JudgePrompt, Message, write_prompt
from .protocol import NoScore

_REMEMBERED_REQUESTS = 4096
"""A group is scored again if any of its requests fails, and those that succeeded should not be paid twice."""
_MAX_EXPLANATION = 1000
"""How many characters at the end of the judge's reply are kept for display."""
_ANY_REASONING = Reasoning(KNOWN_TAGS)


class _Grade(NamedTuple):
    """An attempt's score, and what the judge wrote."""

    score: float | None
    explanation: str | None = None


class Judge:
    """Scores completions from 0 to 1: each in a request of its own, or a whole group in one.

    The options are described in `options.JudgeOptions`. It raises only if the server is unavailable, which
    the trainer treats as an outage. A completion that gets no verdict is left out of the step.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        rubric: str,
        mode: str,
        scale: int,
        seed: int,
        request: dict[str, Any],
        concurrency: int,
        retries: int,
        timeout: float,
        reasoning: bool = False,
        reference: str | None = None,
        api_key_env: str | None = None,
    ) -> None:
        fields = {"model": model, "temperature": 0} | request
        self._client = JudgeClient(base_url, api_key_env, fields, concurrency, timeout, retries)
        self._rubric = rubric
        self._is_ranking = mode == "rank"
        self._scale = scale
        self._seed = seed
        self._reads_reasoning = reasoning
        self._reference_column = reference
        self._remembered: LRUCache[bytes, list[_Grade]] = LRUCache(_REMEMBERED_REQUESTS)

    async def __call__(
        self,
        prompts: list[Any],
        dialogues: list[Chat],
        final_answers: list[str | None],
        completion_stopped: list[bool],
        log_extra: Callable[[str, list[Any]], None],
        **columns: Any,
    ) -> list[float | None]:
        attempts = list(map(self._read_attempt, prompts, dialogues, final_answers, completion_stopped))
        reference = _as_text(columns[self._reference_column][0]) if self._reference_column else None
        batches = self._batch([attempt for attempt in dict.fromkeys(attempts) if attempt is not None])
        requests = (
            self._grade(write_prompt(self._rubric, self._scale, reference, batch)) for batch in batches
        )
        # All are awaited even if one fails, so that their verdicts are remembered for the next try.
        results = await asyncio.gather(*requests, return_exceptions=True)
        grades: dict[Attempt | None, _Grade] = {None: _Grade(0.0)}
        for batch, result in zip(batches, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            grades.update(zip(batch, result, strict=True))
        log_extra("judge", [grades[attempt].explanation for attempt in attempts])
        return [grades[attempt].score for attempt in attempts]

    def _read_attempt(
        self, prompt: str | Chat, dialogue: Chat, final_answer: str | None, has_stopped: bool
    ) -> Attempt | None:
        """Return what the judge reads of a completion or an episode, or None if it has no answer to read."""
        replies = [index for index, message in enumerate(dialogue) if message["role"] == "assistant"]
        if not replies or (final_answer is None and not self._reads_reasoning):
            return None
        if not self._reads_reasoning:
            answers = {
                index: _ANY_REASONING.split(dialogue[index]["content"] or "").answer for index in replies[:-1]
            }
            answers[replies[-1]] = final_answer
            dialogue = [
                message | {"content": answers[index]} if index in answers else message
                for index, message in enumerate(dialogue)
            ]
        task = tuple(map(_read_message, as_chat(prompt)))
        return Attempt(task, tuple(map(_read_message, dialogue)), is_cut_off=not has_stopped)

    def _batch(self, attempts: Sequence[Attempt]) -> list[list[Attempt]]:
        """Divide a group's attempts among requests. Only attempts that had the same prompt are compared."""
        if not self._is_ranking:
            return [[attempt] for attempt in attempts]
        # The order depends on the whole group, so that no text always comes first.
        group_hash = _hash([self._seed, sorted(attempts)]).hex()
        by_task = defaultdict[tuple[Message, ...], list[Attempt]](list)
        for attempt in sorted(attempts, key=lambda attempt: _hash([group_hash, attempt])):
            by_task[attempt.task].append(attempt)
        return list(by_task.values())

    async def _grade(self, prompt: JudgePrompt) -> list[_Grade]:
        """Send one request, and return a grade for each attempt in it."""
        request_hash = _hash(prompt.messages)
        if request_hash in self._remembered:
            return self._remembered[request_hash]
        reply = await self._client.ask(prompt.messages)
        explanation = self._client.without_key(reply.text)[-_MAX_EXPLANATION:]
        if reply.problem:
            return [_Grade(NoScore(reply.problem), explanation)] * len(prompt.labels)
        scores = prompt.read_verdicts(reply.text)
        no_verdict = NoScore(f"its reply, which ends {explanation[-60:]!r}, has no valid verdict")
        grades = [_Grade(no_verdict if score is None else score, explanation) for score in scores]
        if None not in scores:
            self._remembered[request_hash] = grades
        return grades


def _read_message(message: dict[str, Any]) -> Message:
    """Return a message's role and text. Tool calls that are not in the text follow it, as JSON."""
    parts = [_as_text(message[name]) for name in ("content", "tool_calls") if message.get(name)]
    return Message(message["role"], "\n".join(parts))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _hash(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()
