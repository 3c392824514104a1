"""Calling a reward function as TRL or verl would. This runs in the child process.

A TRL reward takes a group's `completions` and returns a list of scores. A verl reward takes one
`solution_str` and returns a score, or a dict that holds one. The function's signature tells which it is.
"""

import copy
import difflib
import functools
import inspect
import math
import re
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...config.import_ref import format_error_line
from ...errors import NodeError, describe_error
from ..code_ref import CodeRef
from ..environment_copy import LazyEnvironments
from .protocol import (
    COMPLETION_ARGUMENTS,
    MODEL_REWARDS,
    TRAINER_ARGUMENTS,
    Fault,
    NoScore,
    Outcome,
    RewardCall,
    RewardInfo,
    escape_unprintable,
    failed_outcome,
    ground_truth,
    with_final_answer,
)
from .services import is_service_unavailable

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_NESTED_LIST_ANNOTATION = re.compile(r"(?i)((typing\.)?list\[){2}[^|]*")
_TYPO_SIMILARITY = 0.85
"""An option that is this similar to a parameter's name is taken for a misspelling of it."""


class RewardFunction:
    """A loaded reward function, which gets the arguments that it names and whose result is checked."""

    def __init__(self, code_ref: CodeRef) -> None:
        self.use = code_ref.use
        self._options = dict(code_ref.options)
        self._is_rule = self.use.startswith("builtin:") and self.use not in MODEL_REWARDS
        """Whether it is a built-in that applies a rule to the last reply."""
        self._reads_reasoning = self._is_rule and self._options.pop("reasoning", False)
        self._function = code_ref.load()
        if inspect.isclass(self._function) or not _is_reward(self._function):
            self._function = _call_factory(self.use, self._function, self._options)
            self._options = {}
        self._parameters, required, self._has_kwargs = _read_signature(self._function)
        is_verl = "solution_str" in self._parameters
        supplied = _VERL_ARGUMENTS if is_verl else COMPLETION_ARGUMENTS + TRAINER_ARGUMENTS
        _check_options(self.use, self._options, self._function, supplied)
        required_columns = tuple(name for name in required if name not in (*supplied, *self._options))
        self.info = RewardInfo(required_columns, _is_async(self._function), is_verl)
        # The functions of trl.rewards expect chat messages whatever the prompt is, and are annotated so.
        annotation = self._parameters["completions"].annotation if "completions" in self._parameters else ""
        self._wants_chat = _NESTED_LIST_ANNOTATION.fullmatch(str(annotation)) is not None

    async def score(self, call: RewardCall) -> Outcome:
        """Score a call's completions. However the function fails, the outcome says so.

        This coroutine suspends only if the function is async.
        """
        logs = _RewardLogs()
        started = time.monotonic()
        try:
            if self._is_rule:
                result = await self._call_as_rule(call, logs)
            elif self.info.is_verl:
                result = await self._call_as_verl(call, logs)
            else:
                result = await self._call_as_trl(call, logs)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            traceback.print_exc()
            if isinstance(error, NodeError):
                return failed_outcome(call, f"{self.use}: {error}")
            fault = Fault.UNAVAILABLE if is_service_unavailable(error) else Fault.ERROR
            failure = f"{self.use} raised {describe_error(error)}{format_error_line(error, self.use)}"
            return failed_outcome(call, failure, fault)
        if (values := _to_scores(result)) is None:
            return failed_outcome(call, f"{self.use} returned {repr(result)[:60]}, not a list of numbers")
        if len(values) != len(call.texts):
            failure = f"{self.use} returned {len(values)} scores for {len(call.texts)} completions"
            return failed_outcome(call, failure)
        reasons = [value.reason for value in values if isinstance(value, NoScore)]
        return Outcome(
            [None if value is None else float(value) for value in values],
            metrics=logs.metrics,
            extras=logs.extras,
            seconds=time.monotonic() - started,
            no_score_reason=escape_unprintable(reasons[0]) if reasons else "",
        )

    async def _call_as_trl(self, call: RewardCall, logs: "_RewardLogs") -> Any:
        """Call the function once, with each column repeated for each completion."""
        prompt = self._as_wanted(call.prompt)
        single_replies = [[{"role": "assistant", "content": text}] for text in call.texts]
        completions = (
            call.texts if isinstance(prompt, str) else copy.deepcopy(call.messages or single_replies)
        )
        row = {name: value for name, value in self._row(call).items() if self._accepts(name)}
        arguments: dict[str, Any] = {
            name: [copy.deepcopy(value) for _ in call.texts]
            for name, value in (row | {"prompts": prompt}).items()
        }
        arguments |= {
            "completions": completions,
            "completion_ids": call.ids,
            "completion_stopped": call.stopped,
            "trainer_state": _trainer_state(call),
            "log_metric": logs.log_metric,
            "log_extra": logs.log_extra,
        }
        if "dialogues" in self._parameters:
            arguments["dialogues"] = copy.deepcopy(call.dialogues or single_replies)
        if call.environments is not None:
            # A function that would only get them through **kwargs most likely never reads them.
            environments = LazyEnvironments(call.environments)
            is_named = "environments" in self._parameters
            arguments["environments"] = list(environments) if is_named else environments
            arguments["prompts"] = [
                copy.deepcopy(self._as_wanted(played.prompt) if played else prompt)
                for played in call.environments
            ]
        if "final_answers" in self._parameters:
            arguments["final_answers"] = [answer.text for answer in call.answers]
        return await self._invoke(arguments)

    async def _call_as_rule(self, call: RewardCall, logs: "_RewardLogs") -> list[Any]:
        """Score the final answers alone. A completion whose reasoning never ends has none, and gets 0."""
        if self._reads_reasoning:
            return await self._call_as_trl(replace(call, messages=None), logs)
        answer_ids = [
            ids if answer.tokens is None else ids[len(ids) - answer.tokens :]
            for ids, answer in zip(call.ids, call.answers, strict=True)
        ]
        answers_only = replace(
            call,
            columns=dict(with_final_answer(call.columns)),
            texts=[answer.text or "" for answer in call.answers],
            ids=answer_ids,
            messages=None,
        )
        scores = await self._call_as_trl(answers_only, logs)
        return [
            0.0 if answer.text is None else score for score, answer in zip(scores, call.answers, strict=True)
        ]

    async def _call_as_verl(self, call: RewardCall, logs: "_RewardLogs") -> list[Any]:
        """Call the function for each completion. Of a dict's numbers, all but the score become metrics."""
        row = self._row(call)
        shared = {name: value for name, value in row.items() if name in self._parameters} | {
            "data_source": row.get("data_source"),
            "ground_truth": ground_truth(row),
            "extra_info": row.get("extra_info") or {},
        }
        coroutines = (self._invoke(copy.deepcopy(shared) | {"solution_str": text}) for text in call.texts)
        if self.info.is_async:
            import asyncio

            results = await asyncio.gather(*coroutines)
        else:
            results = [await coroutine for coroutine in coroutines]
        for result in results:
            if isinstance(result, Mapping):
                if "score" not in result:
                    raise NodeError(f'it returned a dict with no "score" ({repr(result)[:60]})')
                for name, value in result.items():
                    if name != "score" and hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0:
                        logs.log_metric(name, value)
        return [result["score"] if isinstance(result, Mapping) else result for result in results]

    def _row(self, call: RewardCall) -> dict[str, Any]:
        """Return the task's columns, with None for a required one that it lacks. `prompt` must be named."""
        row = dict.fromkeys(self.info.required_columns) | call.columns
        return {name: value for name, value in row.items() if name != "prompt" or name in self._parameters}

    def _as_wanted(self, prompt: Any) -> Any:
        """Return a prompt as it is, or as a chat if the function is annotated to take chats."""
        return (
            [{"role": "user", "content": prompt}] if self._wants_chat and isinstance(prompt, str) else prompt
        )

    def _accepts(self, name: str) -> bool:
        return self._has_kwargs or name in self._parameters

    async def _invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function with its options and those of `arguments` that it accepts."""
        accepted = {name: value for name, value in arguments.items() if self._accepts(name)}
        result = self._function(**accepted | copy.deepcopy(self._options))
        if not inspect.isawaitable(result):
            return result
        if self.info.is_async:
            return await result
        return event_loop().run_until_complete(result)  # An async function behind a plain wrapper.


@functools.cache
def event_loop() -> Any:
    """Return the process's one event loop: a client or a semaphore belongs to the loop that first used it."""
    import asyncio

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def unknown_option_error(use: str, name: str, known: Collection[str]) -> NodeError:
    """Return the error for an option that a function does not have, with the likeliest correction."""
    similar = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean {similar[0]}?" if similar else f"It has: {', '.join(known) or 'none'}."
    return NodeError(f'{use} has no option "{name}". {hint}')


class _RewardLogs:
    """What a function logs during one call, through TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        """Record a value of a metric, unless it is not finite."""
        value = float(value)
        if math.isfinite(value):
            self.metrics.setdefault(str(name), []).append(value)

    def log_extra(self, column: str, values: list[Any]) -> None:
        """Record values for an extra column beside the completions."""
        self.extras.setdefault(str(column), []).extend(map(_to_json_value, values))


def _to_scores(result: Any) -> list[float | None] | None:
    """Convert a function's result to a list of scores. Return None if it is not a sequence of them."""
    try:
        if isinstance(result, str | bytes | Mapping | set):
            return None
        return [value if isinstance(value, NoScore | None) else float(value) for value in result]
    except Exception:
        return None


def _to_json_value(value: Any) -> Any:
    """Convert a value to what JSON can hold, so that the trainer needs none of the owner's classes."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    is_plain = type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)


def _trainer_state(call: RewardCall) -> SimpleNamespace:
    """Return a stand-in for transformers' TrainerState, which would import torch. The run is one epoch."""
    return SimpleNamespace(
        global_step=call.step,
        max_steps=call.steps,
        epoch=call.step / max(call.steps, 1),
        num_train_epochs=1,
        logging_steps=1,
        log_history=[],
        is_local_process_zero=True,
        is_world_process_zero=True,
        is_hyper_param_search=False,
        **dict.fromkeys(("eval_steps", "save_steps", "num_input_tokens_seen", "total_flos"), 0),
        **dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint", "train_batch_size")),
        **dict.fromkeys(("trial_name", "trial_params")),
    )


class _Signature(NamedTuple):
    """The arguments that a function takes."""

    named: dict[str, inspect.Parameter]
    """Its parameters, but for `*args` and `**kwargs`."""
    required: list[str]
    """Those of them that have no default."""
    has_kwargs: bool


def _read_signature(function: Any) -> _Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Not written in Python.
        return _Signature({}, [], has_kwargs=True)
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}
    required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return _Signature(named, required, has_kwargs)


def _is_reward(function: Any) -> bool:
    """Return whether a function takes completions. If it does not, it is a factory of rewards."""
    signature = _read_signature(function)
    return signature.has_kwargs or any(
        name in signature.named for name in (*COMPLETION_ARGUMENTS, "environments", "solution_str")
    )


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _call_factory(use: str, factory: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Call a class or a factory with its options, and return the reward function that it makes."""
    _check_options(use, options, factory, ())
    why_called = f'{use} takes neither "completions" nor "solution_str", so it is called to make a reward'
    if missing := [name for name in _read_signature(factory).required if name not in options]:
        raise NodeError(f"{why_called}. For that it needs, in its options: {', '.join(missing)}.")
    try:
        function = factory(**options)
    except NodeError as error:
        raise NodeError(f"{use} {error}") from None
    except (Exception, SystemExit) as error:
        raise NodeError(
            f"{use} raised {describe_error(error)}{format_error_line(error, use)}. Check its options."
        ) from None
    if not callable(function) or not _is_reward(function):
        raise NodeError(f"{why_called}. It returned {repr(function)[:60]}, which is not one.")
    return function


def _check_options(use: str, options: dict[str, Any], function: Any, supplied: Collection[str]) -> None:
    """Raise NodeError for an option that the function does not take, or that the trainer supplies itself."""
    signature = _read_signature(function)
    known = [name for name in signature.named if name not in supplied]
    unset = [name for name in known if name not in options]
    for name in options:
        if name in supplied:
            raise NodeError(f'{use} gets "{name}" from the trainer, so it cannot be an option. Rename it.')
        if name in known:
            continue
        # **kwargs takes any name, so it would swallow a misspelling.
        if not signature.has_kwargs or difflib.get_close_matches(name, unset, cutoff=_TYPO_SIMILARITY):
            raise unknown_option_error(use, name, known)
