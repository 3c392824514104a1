"""Getting scores out of functions that may hang or crash, at the least cost to the completions beside."""

import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import Any

from ...errors import NodeError, Transient, describe
from ..process import Lost, Process
from .catalog import Reward
from .messages import Call, Loaded, Outcome, failed

_LOADING = 600.0
"""Seconds to load the functions, which may fetch a model."""
_GRACE = 1.0
"""Seconds more for an async function, whose process reports a timeout by itself unless it is stuck."""
_ALONE = 0.25
"""The share of a group's time that one completion gets by itself, if that is over a second."""
_MAX_STALLS = 4
"""Timeouts or failed starts that end the search through a group. The untried then count as sound."""
_UNTRIED = Outcome([])
_BY_COMPLETION = ("texts", "ids", "stopped", "answers", "dialogues", "messages")


class Trials:
    """For one thread at a time, but for `interrupt`."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._process: Process | None = None
        self._stalls = 0
        self.is_interrupted = False
        self.loaded = self._start() if rewards else []

    def run(self, which: int, calls: Sequence[Call]) -> list[Outcome]:
        try:
            outcomes = self._attempt(which, calls, 1.0, math.inf)
            return [
                self._salvage(which, call, outcome) if outcome.failure and len(call.texts) > 1 else outcome
                for call, outcome in zip(calls, outcomes, strict=True)
            ]
        except BaseException:  # Its answers would be taken for those of the next request.
            self.close()
            raise

    def interrupt(self) -> None:
        self.is_interrupted = True
        if (process := self._process) is not None:
            process.interrupt()

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.end()

    def _salvage(self, which: int, call: Call, whole: Outcome) -> Outcome:
        """Find the completions that fail alone. Score the rest together, as a function may compare them."""
        places = range(len(call.texts))
        alone = self._attempt(which, [_part(call, [each]) for each in places], _ALONE, _MAX_STALLS)
        sound = [place for place in places if not alone[place].failure]
        if len(sound) in (0, len(places)):
            return whole
        [rest] = self._attempt(which, [_part(call, sound)], 1.0, math.inf)

        def spread(values: list[Any], gap: Any) -> list[Any]:
            found = dict(zip(sound, values, strict=True))
            return [found.get(place, gap) for place in places]

        extras = {name: spread(each, None) for name, each in rest.extras.items() if len(each) == len(sound)}
        return Outcome(spread(rest.values, math.nan), whole.failure, rest.metrics, extras)

    def _attempt(self, which: int, calls: Sequence[Call], share: float, max_stalls: float) -> list[Outcome]:
        reward, answers, packed = self._rewards[which], {}, {}
        for place, call in enumerate(calls):
            try:
                packed[place] = _pack(call)
            except Exception as error:
                answers[place] = f"the task's columns cannot be sent to its process ({describe(error)})"
        stalls_before, is_async = self._stalls, self.loaded[which].is_async
        timeout = max(reward.timeout * share, min(reward.timeout, 1.0))
        if is_async and len(packed) > 1:
            # If this loses the process, nobody knows which call did it: those left go one by one.
            self._ask(which, packed, timeout, answers)
        for place, data in packed.items():
            if place not in answers and self._stalls - stalls_before < max_stalls:
                allowed = timeout + reward.allowance * len(calls[place].texts)
                if loss := self._ask(which, {place: data}, allowed, answers):
                    answers[place] = failed(calls[place], f"{reward.use} {loss}")
        found = [answers.get(place, _UNTRIED) for place in range(len(calls))]
        return [
            failed(call, f"{reward.use}: {answer}") if isinstance(answer, str) else answer
            for call, answer in zip(calls, found, strict=True)
        ]

    def _ask(self, which: int, packed: dict[int, bytes], timeout: float, answers: dict[int, Any]) -> str:
        """Add to `answers` as they come. Returns how the process was lost, if it was."""
        try:
            if not self.is_interrupted and (self._process is None or not self._process.is_alive):
                self._start()
            if self.is_interrupted or self._process is None:
                raise Lost
            self._process.send((which, packed, timeout))
            for _ in packed:
                place, answer = self._process.receive(timeout + _GRACE * self.loaded[which].is_async)
                answers[place] = answer
            return ""
        except TimeoutError:
            self._stalls += 1
            loss = f"took over {timeout:g} s"
        except Lost as error:
            loss = str(error)
        except NodeError as error:
            self._stalls += 1
            loss = f"cannot be started again: {str(error).removesuffix('.')}"
        self.close()
        if self.is_interrupted:
            raise NodeError("The rewards were closed while they were scoring.")
        return loss

    def _start(self) -> list[Loaded]:
        self.close()
        try:
            self._process = Process(f"{__package__}.child", "A reward")
            self._process.send([reward.wanted for reward in self._rewards])
            if isinstance(answer := self._process.receive(_LOADING), str):
                raise NodeError(answer)
            return answer
        except BaseException as error:
            self.close()
            names = ", ".join(reward.use for reward in self._rewards)[:300]
            if isinstance(error, TimeoutError):
                raise Transient(f"Loading {names} took over {_LOADING:g} s.") from None
            if isinstance(error, Lost):
                raise NodeError(f"Loading {names} {error}. Try to import it in Python.") from None
            if isinstance(error, OSError):
                raise Transient(f"No process can be started for {names} ({describe(error)}).") from None
            raise


def _part(call: Call, places: list[int]) -> Call:
    names = [name for name in _BY_COMPLETION if getattr(call, name)]
    lists = {name: [getattr(call, name)[each] for each in places] for name in names}
    return dataclasses.replace(call, **lists)


def _pack(call: Call) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(call, pickle.HIGHEST_PROTOCOL)
