"""The child process's side of episodes: it calls tools and steps environments, one request at a time."""

import functools
import gc
import inspect
import numbers
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ...config.import_ref import format_error_line
from ...errors import NodeError, describe_error
from ..code_ref import CodeRef
from ..environment_copy import dump_environment
from ..seeding import seed_globals
from ..task import MAX_PROMPT
from ..user_process import RequestHandler
from . import trl_environments as trl
from .environment import call_by_name, close_environment, is_environment, run_if_awaitable
from .mcp_servers import McpConnection
from .protocol import (
    MAX_REWARD,
    CloseRequest,
    DescribeRequest,
    EnvKind,
    EnvRequest,
    EnvSpec,
    FinishRequest,
    McpServer,
    MethodRequest,
    ResetRequest,
    Result,
    SourceInfo,
    StepRequest,
    ToolError,
    ToolRequest,
)
from .redaction import describe_for_model
from .tools import Tool, result_for_model, result_for_rewards, truncate

_MAX_RESULT_CHARACTERS = 1 << 20
"""Of a longer result of a tool, rewards get only what the model read."""
_STEP_AS_TOOL = ". If step is a tool, as in TRL, annotate it with -> str"
_USER_ERRORS = (Exception, SystemExit, KeyboardInterrupt)


class _OpenEnvironment(NamedTuple):
    """The environment of one episode, and the source that it belongs to."""

    source: str
    instance: Any


class EnvHandler(RequestHandler):
    """Runs the owner's tools and environments. An error in their code becomes a failed `Result`."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__(send)
        seed_globals(0)  # The owner's modules may draw random numbers as they are imported.
        self._environments: dict[int, _OpenEnvironment] = {}
        self._idle = defaultdict[str, list[Any]](list)
        """By source, instances of TRL's environments between episodes. As in TRL, they are never closed."""
        self._methods: dict[tuple[type, str], Tool] = {}
        self._connection_to = functools.cache(McpConnection)

    def load(self, code: tuple[dict[str, EnvSpec], int]) -> None:
        """Load each source's functions, and the class or the factory of its environments."""
        self._specs, self._max_observation = code
        self._tools = {
            source: [tool if isinstance(tool, McpServer) else _load_tool(tool) for tool in spec.tools]
            for source, spec in self._specs.items()
        }
        self._factories = {
            source: functools.partial(spec.environment.load(), **spec.environment.options)
            for source, spec in self._specs.items()
            if spec.environment
        }

    def handle(self, request: DescribeRequest | ToolRequest | EnvRequest) -> None:
        """Send the answer to a request."""
        match request:
            case DescribeRequest():
                try:
                    self._send({source: self._describe(source) for source in self._specs})
                except NodeError as error:
                    self._send(error)
            case ToolRequest():
                self._send(self._run_tool(request, functools.partial(self._call_tool, request)))
            case EnvRequest():
                self._send(self._call_environment(request))

    def _describe(self, source: str) -> SourceInfo:
        """List a source's tools, and find out which kind of environment it has."""
        schemas = []
        servers = {}
        for tool in self._tools[source]:
            if isinstance(tool, Tool):
                schemas.append(tool.schema)
            else:
                listed = self._connection_to(tool).list_schemas()
                schemas += listed
                servers |= {schema["function"]["name"]: tool for schema in listed}
        kind = None
        methods = []
        gives_rewards = False
        if source in self._factories:
            instance = self._probe(source)
            kind = EnvKind.STEPS if instance is None else EnvKind.TRL
            gives_rewards = instance is None or hasattr(type(instance), "get_reward")
            methods = [] if instance is None else trl.tool_names(type(instance))
            schemas += [self._method_as_tool(source, instance, name).schema for name in methods]
        names = [schema["function"]["name"] for schema in schemas]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise NodeError(f'tasks.tools has two tools named "{repeated[0]}". Rename one of them.')
        return SourceInfo(schemas, servers, frozenset(methods), kind, gives_rewards)

    def _probe(self, source: str) -> Any:
        """Return an instance of a source's environment if it is one of TRL's, and None if it has steps."""
        use = self._use(source)
        factory = self._factories[source]
        if is_environment(factory.func):
            return None
        instance = None
        if trl.is_trl_environment(factory.func) or not inspect.isclass(factory.func):
            try:
                instance = run_if_awaitable(factory())
            except _USER_ERRORS as error:
                traceback.print_exc()
                raise NodeError(f"{_describe_raised(use, error)}.") from None
        if is_environment(type(instance)):
            with suppress(Exception):
                close_environment(instance)
            return None
        if not trl.is_trl_environment(type(instance)):
            raise NodeError(
                f"{use} is not an environment. Give a class with the methods reset and step, or one with "
                "reset and tools as for TRL's environment_factory, or a function that creates either."
            )
        self._idle[source].append(instance)
        return instance

    def _method_as_tool(self, source: str, instance: Any, name: str) -> Tool:
        """Return the schema and the argument checks of a method, which all instances of a class share."""
        key = (type(instance), name)
        if key not in self._methods:
            self._methods[key] = Tool(f"{self._use(source)}.{name}", getattr(instance, name), name)
        return self._methods[key]

    def _call_tool(self, request: ToolRequest) -> Any:
        if request.server is not None:
            return self._connection_to(request.server).call(request.tool, request.arguments)
        functions = {tool.name: tool for tool in self._tools[request.source] if isinstance(tool, Tool)}
        return functions[request.tool](request.arguments)

    def _call_method(self, environment: _OpenEnvironment, request: MethodRequest) -> Any:
        tool = self._method_as_tool(environment.source, environment.instance, request.tool)
        return getattr(environment.instance, request.tool)(**tool.validate(request.arguments))

    def _run_tool(self, request: ToolRequest | MethodRequest, call: Callable[[], Any]) -> Result:
        """Make a tool's call, and convert its result or its error."""
        try:
            seed_globals(request.seed)
            value = run_if_awaitable(call())
            text = result_for_model(value)
            for_rewards = result_for_rewards(value) if len(text) <= _MAX_RESULT_CHARACTERS else None
            return Result(self._truncate(text), for_rewards=for_rewards)
        except _USER_ERRORS as error:
            if not isinstance(error, ToolError | TimeoutError):
                traceback.print_exc()
            # Workers get what the model reads, and an exception may hold the owner's paths or keys.
            redacted = describe_for_model(error, known=str(request.arguments))
            text = str(error) if isinstance(error, ToolError) else redacted
            return Result(
                self._truncate(text),
                has_failed=True,
                is_timeout=isinstance(error, TimeoutError),
                for_rewards=self._truncate(str(error)),
            )

    def _call_environment(self, request: EnvRequest) -> Result:
        action = request.action
        if isinstance(action, ResetRequest):
            return self._open(request.env_id, action)
        environment = self._environments[request.env_id]
        try:
            match action:
                case StepRequest():
                    seed_globals(action.seed)
                    return self._parse_step(run_if_awaitable(environment.instance.step(action.reply)))
                case MethodRequest():
                    return self._run_tool(action, functools.partial(self._call_method, environment, action))
                case FinishRequest():
                    return _finish(environment.instance, action)
                case CloseRequest():
                    del self._environments[request.env_id]
                    if is_environment(type(environment.instance)):
                        close_environment(environment.instance)
                    else:
                        self._idle[environment.source].append(environment.instance)
                    return Result()
        except NodeError as error:
            return Result(f"{self._use(environment.source)} {error}", has_failed=True)
        except _USER_ERRORS as error:
            traceback.print_exc()
            return Result(_describe_raised(self._use(environment.source), error), has_failed=True)

    def _open(self, env_id: int, request: ResetRequest) -> Result:
        """Create an episode's environment, or take an idle one, and reset it."""
        use = self._use(request.source)
        idle = self._idle[request.source]
        instance = None
        try:
            seed_globals(request.seed)
            instance = idle.pop() if idle else run_if_awaitable(self._factories[request.source]())
            observation = self._reset(instance, request)
            self._environments[env_id] = _OpenEnvironment(request.source, instance)
            return Result(truncate(observation, MAX_PROMPT))
        except NodeError as error:
            failure = Result(f"{use} {error}", has_failed=True)
        except _USER_ERRORS as error:
            cause = _describe_raised(use, error)
            failure = Result(cause, has_failed=True, is_refused=True, traceback=traceback.format_exc())
        if is_environment(type(instance)):
            with suppress(Exception):  # Or its error would hide that of `reset`.
                close_environment(instance)
        elif instance is not None:
            del instance
            gc.collect()  # It has no `close`, so only this ends any session that it holds.
        return failure

    def _reset(self, instance: Any, request: ResetRequest) -> str:
        """Reset an environment, and return what it adds to the prompt. Check that it agrees with the task."""
        spec = self._specs[request.source]
        extras = {"seed": request.seed}
        if spec.makes_tasks and spec.has_levels:
            extras["difficulty"] = request.row["difficulty"]
        if not is_environment(type(instance)):
            row = {"prompt": trl.empty_prompt()} if spec.makes_tasks else request.row
            return trl.reset_with_row(instance, row, extras)
        arguments = request.row | extras
        if spec.makes_tasks:
            if column := _changed_column(call_by_name(instance.reset, extras), arguments):
                raise NodeError(
                    f'gave two values of "{column}" for one seed. Let the seed decide the whole task'
                )
        elif call_by_name(instance.reset, arguments) is not None:
            raise NodeError(
                "is used as tasks.environment, so the source gives the prompts. Let reset return None"
                f"{_STEP_AS_TOOL}"
            )
        return ""

    def _parse_step(self, returned: Any) -> Result:
        """Check what an environment's `step` returned, and convert it."""
        match returned:
            case (str() | None as observation, reward, is_done) if observation is not None or is_done:
                return Result(self._truncate(observation or ""), _check_reward(reward), bool(is_done))
        hint = _STEP_AS_TOOL if isinstance(returned, str) else ""
        raise NodeError(f"returned {repr(returned)[:60]} from step, not (observation, reward, done){hint}")

    def _truncate(self, text: str) -> str:
        return truncate(text, self._max_observation)

    def _use(self, source: str) -> str:
        """Return the name of a source's environment, as the settings give it."""
        code_ref = self._specs[source].environment
        assert code_ref is not None
        return code_ref.use


def _finish(instance: Any, request: FinishRequest) -> Result:
    """Copy one of TRL's environments for the reward functions, and then ask for its own reward."""
    state = dump_environment(instance) if request.wants_copy else None
    reward = None
    if hasattr(type(instance), "get_reward"):
        seed_globals(request.seed)
        reward = run_if_awaitable(instance.get_reward())
    return Result(reward=None if reward is None else _check_reward(reward), state=state)


def _check_reward(reward: Any) -> float:
    if not (isinstance(reward, numbers.Real) and abs(float(reward)) < MAX_REWARD):
        raise NodeError(f"gave the reward {repr(reward)[:60]}, not a finite number")
    return float(reward)


def _describe_raised(use: str, error: BaseException) -> str:
    return f"{use} raised {describe_error(error)}{format_error_line(error, use)}"


def _changed_column(remade_task: Any, columns: dict[str, Any]) -> str | None:
    """Return a column in which a task that was made again differs from the original, if there is one.

    Only the prompt and strings are compared, since other values may not be equal to their copies.
    """
    row = remade_task if isinstance(remade_task, dict) else {"prompt": remade_task}
    for name, value in row.items():
        is_comparable = name == "prompt" or isinstance(value, str)
        if is_comparable and name not in ("answer", "seed", "difficulty") and value != columns.get(name):
            return name
    return None


def _load_tool(code_ref: CodeRef) -> Tool:
    """Load a tool. A reference with options names a factory that returns the tool."""
    function = code_ref.load()
    if code_ref.options:
        try:
            function = function(**code_ref.options)
        except NodeError as error:
            raise NodeError(f"{code_ref.use} {error}") from None
    return Tool(code_ref.use, function)
