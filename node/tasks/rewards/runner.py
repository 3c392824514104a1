"""Getting scores from reward functions that may raise, hang or crash, losing as few scores as possible.

When a function fails on a group, either some completion makes it fail or the function has an outage, as when
the service that it calls is down. To tell these apart, the runner scores each completion alone, and repeats
a *control*: a call that the function has scored before. If the control passes, the completions that fail
alone lose their scores, and the others keep theirs. If it fails too, the outcome names an `Outage`.
"""

import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import NodeError, describe_error
from ..user_process import ProcessLost, ProcessTimeout, UserCodeProcess
from .child import RewardHandler
from .protocol import Fault, Outage, Outcome, RewardCall, RewardInfo, failed_outcome
from .registry import Reward

CLOSED_MESSAGE = "The rewards were closed while they were scoring."

_ASYNC_GRACE_SECONDS = 1.0
"""Extra time for an async function, whose process reports a timeout by itself unless it is stuck."""
_SINGLE_TIMEOUT_SHARE = 0.25
"""The share of a group's timeout that one completion gets when it is scored alone."""
_MIN_SINGLE_TIMEOUT = 1.0
"""Seconds below which that share does not reduce the timeout."""
_MAX_STALLS = 4
"""How many timeouts or failed starts end the search through a group. The untried then count as sound."""
_REMOTE_REPEATS = 3
"""How often a service's error must recur on a completion before the completion is blamed."""
_SHORTCUT_SECONDS = 0.005
"""A call that is quicker than this has not waited for anything that could be down."""
_UNTRIED = Outcome([])
"""Stands for the outcome of a call that was skipped after too many stalls."""
_PER_COMPLETION_FIELDS = ("texts", "ids", "stopped", "answers", "dialogues", "messages", "environments")


class _TimedCall(NamedTuple):
    """A call that succeeded, and how long it took."""

    seconds: float
    call: RewardCall


class RewardRunner:
    """Calls reward functions in a child process, and finds the cause when one fails.

    Only one thread may use it at a time, except that any thread may call `interrupt`.
    """

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        names = ", ".join(reward.use for reward in rewards)[:300]
        code = [reward.code_ref for reward in rewards]
        self._process = UserCodeProcess(RewardHandler, "A reward", names, code)
        self._stall_count = 0
        """How many calls have timed out or found that the child cannot start. Both are slow to find out."""
        self._controls: dict[int, RewardCall] = {}
        """For each function, a call that it has scored. If that fails too, no completion is to blame."""
        self._slowest: _TimedCall | None = None
        """The slowest success in this `run`, which is the least likely to have taken a shortcut."""
        self._uses_network = False
        self.infos: list[RewardInfo] = self._process.start() if rewards else []
        """What the child found out about each function."""

    def run(self, reward_index: int, calls: Sequence[RewardCall]) -> list[Outcome]:
        """Score each call with one function. An outcome that names an outage is worth another try later."""
        try:
            return self._run(reward_index, calls)
        except BaseException:  # Its answers would be taken for those of the next request.
            self.close()
            raise

    def interrupt(self) -> None:
        """Make the current `run` and all later ones raise NodeError, until `resume`."""
        self._process.interrupt()

    def resume(self) -> None:
        """Allow `run` again after `interrupt`."""
        self._process.resume()

    def close(self) -> None:
        """End the child process. The next `run` starts another."""
        self._process.close()

    def _run(self, reward_index: int, calls: Sequence[RewardCall]) -> list[Outcome]:
        self._slowest = None
        outcomes = self._attempt(reward_index, calls, timeout_share=1.0, max_stalls=1)
        if self._slowest is not None and not any(outcome.failure for outcome in outcomes):
            self._controls[reward_index] = self._slowest.call
        # Once one call shows that the function is down, the failures of later ones need no diagnosis.
        down: Outcome | None = None
        for index, call in enumerate(calls):
            outcome = outcomes[index]
            if down is not None and (outcome.failure or outcome is _UNTRIED):
                outcome = dataclasses.replace(failed_outcome(call, down.failure), outage=down.outage)
            elif outcome is _UNTRIED:
                outcome = self._attempt_one(reward_index, call)
            if outcome.failure and outcome.outage is None:
                outcome = self._isolate_failure(reward_index, call, outcome)
            if outcome.outage in (Outage.SERVICE_DOWN, Outage.STOPPED_WORKING):
                down = outcome
            outcomes[index] = outcome
        return outcomes

    def _isolate_failure(self, reward_index: int, call: RewardCall, group_outcome: Outcome) -> Outcome:
        """Find the completions that make a failed call fail, and score the rest. Or name the outage.

        A completion is blamed only if it fails alone both before and after the function passes its control.
        """
        # A kill, or an error that has passed, needs no search.
        if group_outcome.fault is not Fault.TIMEOUT:
            group_outcome = self._attempt_one(reward_index, call)
            if not group_outcome.failure:
                return group_outcome
        culprits = self._failing_alone(reward_index, call, range(len(call.texts)))
        if reward_index not in self._controls:
            outage = Outage.NEVER_REACHED if self._may_be_remote(group_outcome) else None
            return dataclasses.replace(group_outcome, outage=outage)
        fails_quickly = group_outcome.fault in (Fault.ERROR, Fault.UNAVAILABLE)
        repeats = _REMOTE_REPEATS if fails_quickly and self._may_be_remote(group_outcome) else 1
        for _ in range(repeats):
            if culprits:
                outage = self._check_control(reward_index, group_outcome)
                if outage is not None:
                    return dataclasses.replace(group_outcome, outage=outage)
            culprits = self._failing_alone(reward_index, call, culprits)
        return self._score_without(reward_index, call, culprits, group_outcome)

    def _score_without(
        self, reward_index: int, call: RewardCall, culprits: Sequence[int], group_outcome: Outcome
    ) -> Outcome:
        """Score all completions but the culprits. They go in one call, since a function may compare them."""
        sound = [index for index in range(len(call.texts)) if index not in culprits]
        scored = group_outcome
        if sound:
            rest = self._attempt_one(reward_index, _select_completions(call, sound))
            if rest.fault is Fault.CRASH:  # Its process may have been killed from outside.
                rest = self._attempt_one(reward_index, _select_completions(call, sound))
            if rest.failure:
                is_flaky = self._uses_network or rest.fault is Fault.UNAVAILABLE
                outage = self._check_control(reward_index, rest)
                if outage is None and is_flaky:
                    outage = Outage.FLAKY
                return dataclasses.replace(group_outcome, outage=outage)
            if not culprits:
                return rest
            scored = _expand_outcome(rest, sound, len(call.texts))
        elif not culprits:  # The group is empty.
            return group_outcome
        outage = Outage.FLAKY if group_outcome.fault is Fault.UNAVAILABLE else None
        return dataclasses.replace(scored, failure=group_outcome.failure, outage=outage)

    def _failing_alone(self, reward_index: int, call: RewardCall, indices: Sequence[int]) -> list[int]:
        """Score each of the completions at `indices` by itself, and return the indices of those that fail."""
        timeout_share = _SINGLE_TIMEOUT_SHARE if len(call.texts) > 1 else 1.0
        single_calls = [_select_completions(call, [index]) for index in indices]
        outcomes = self._attempt(reward_index, single_calls, timeout_share, _MAX_STALLS)
        return [index for index, outcome in zip(indices, outcomes, strict=True) if outcome.failure]

    def _check_control(self, reward_index: int, failure: Outcome) -> Outage | None:
        """Repeat a call that the function has scored, and return the outage if it fails on that too.

        If `failure` says that a service is unavailable, the control must also pass in a new process.
        """
        control = self._controls[reward_index]
        outcome = self._attempt_one(reward_index, control)
        if not outcome.failure and failure.fault is not Fault.UNAVAILABLE:
            return None
        candidates = [] if outcome.failure else [control]
        if self._slowest is not None and self._slowest.call is not control:  # A control may go bad itself.
            candidates.append(self._slowest.call)
        for call in candidates:
            if self._passes_in_new_process(reward_index, call):
                self._controls[reward_index] = call
                return None
        is_remote = self._may_be_remote(outcome if outcome.failure else failure)
        return Outage.SERVICE_DOWN if is_remote else Outage.STOPPED_WORKING

    def _passes_in_new_process(self, reward_index: int, call: RewardCall) -> bool:
        """Return whether a new child, which has nothing cached, scores the call and takes no shortcut."""
        self.close()
        outcome = self._attempt_one(reward_index, call)
        did_work = outcome.uses_network if self._uses_network else outcome.seconds > _SHORTCUT_SECONDS
        return did_work and not outcome.failure

    def _may_be_remote(self, failure: Outcome) -> bool:
        """Return whether a service may have caused a failure. A child that hangs may be waiting for one."""
        return self._uses_network or failure.fault in (Fault.UNAVAILABLE, Fault.TIMEOUT)

    def _attempt_one(self, reward_index: int, call: RewardCall) -> Outcome:
        return self._attempt(reward_index, [call], timeout_share=1.0, max_stalls=math.inf)[0]

    def _attempt(
        self, reward_index: int, calls: Sequence[RewardCall], timeout_share: float, max_stalls: float
    ) -> list[Outcome]:
        """Try each call, with a share of the reward's timeout. After `max_stalls`, the rest are untried."""
        reward = self._rewards[reward_index]
        answers: dict[int, Outcome | str] = {}
        pickled_calls = {}
        for index, call in enumerate(calls):
            try:
                pickled_calls[index] = _pickle_call(call)
            except Exception as error:
                answers[index] = f"the task's columns cannot be sent to its process ({describe_error(error)})"
        timeout = max(reward.timeout * timeout_share, min(reward.timeout, _MIN_SINGLE_TIMEOUT))
        stalls_before = self._stall_count
        if self.infos[reward_index].is_async and len(pickled_calls) > 1:
            # If this loses the process, nobody knows which call did it, so the rest then go one by one.
            self._request_scores(reward_index, pickled_calls, timeout, answers)
        for index, data in pickled_calls.items():
            if index not in answers and self._stall_count - stalls_before < max_stalls:
                call_timeout = timeout + reward.timeout_per_completion * len(calls[index].texts)
                if loss := self._request_scores(reward_index, {index: data}, call_timeout, answers):
                    cause, fault = loss
                    answers[index] = failed_outcome(calls[index], f"{reward.use} {cause}", fault)
        outcomes = []
        for index, call in enumerate(calls):
            answer = answers.get(index, _UNTRIED)
            outcome = failed_outcome(call, f"{reward.use}: {answer}") if isinstance(answer, str) else answer
            self._record_outcome(reward_index, call, outcome)
            outcomes.append(outcome)
        return outcomes

    def _record_outcome(self, reward_index: int, call: RewardCall, outcome: Outcome) -> None:
        """Note any use of the network, and keep a successful call as a possible control."""
        self._uses_network |= outcome.uses_network
        if outcome is not _UNTRIED and not outcome.failure:
            self._controls.setdefault(reward_index, call)
            if self._slowest is None or outcome.seconds > self._slowest.seconds:
                self._slowest = _TimedCall(outcome.seconds, call)

    def _request_scores(
        self,
        reward_index: int,
        pickled_calls: dict[int, bytes],
        timeout: float,
        answers: dict[int, Outcome | str],
    ) -> tuple[str, Fault] | None:
        """Send calls to the child, and add to `answers` as they come. If the child is lost, return how."""
        grace = _ASYNC_GRACE_SECONDS if self.infos[reward_index].is_async else 0.0
        request = (reward_index, pickled_calls, timeout)
        try:
            self._process.ensure_running()
            for index, answer in self._process.stream(request, len(pickled_calls), timeout + grace):
                answers[index] = answer
            return None
        except ProcessTimeout:
            self._stall_count += 1
            loss = f"took over {timeout:g} s", Fault.TIMEOUT
        except ProcessLost as error:
            loss = str(error), Fault.CRASH
        except NodeError as error:
            self._stall_count += 1
            loss = f"cannot be started again: {str(error).removesuffix('.')}", Fault.CRASH
        if self._process.is_interrupted:
            raise NodeError(CLOSED_MESSAGE)
        return loss


def _expand_outcome(outcome: Outcome, indices: list[int], count: int) -> Outcome:
    """Widen the outcome of the completions at `indices` to all `count`, with gaps for the others."""

    def expand(values: list[Any], gap: Any) -> list[Any]:
        by_index = dict(zip(indices, values, strict=True))
        return [by_index.get(index, gap) for index in range(count)]

    extras = {
        name: expand(items, None) for name, items in outcome.extras.items() if len(items) == len(indices)
    }
    return Outcome(expand(outcome.values, math.nan), metrics=outcome.metrics, extras=extras)


def _select_completions(call: RewardCall, indices: list[int]) -> RewardCall:
    """Return the call with only the completions at `indices`."""
    names = [name for name in _PER_COMPLETION_FIELDS if getattr(call, name)]
    selected = {name: [getattr(call, name)[index] for index in indices] for name in names}
    return dataclasses.replace(call, **selected)


def _pickle_call(call: RewardCall) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(call, pickle.HIGHEST_PROTOCOL)
