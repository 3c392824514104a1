"""The messages between a trainer and a child process that runs its tools and environments."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ..code_ref import CodeRef

MAX_REWARD = 1e27
"""The bound on the reward for one reply, so that an episode's sum stays a valid score."""


@dataclass(frozen=True)
class McpServer:
    """An MCP server in `tasks.tools`."""

    name: str
    """What messages call it, which holds no secret."""
    address: str | tuple[str, ...] = field(repr=False)
    """Its URL, or the command that starts it."""
    folder: Path
    """Where a command runs."""
    timeout: float
    """Seconds for one call."""
    connect_timeout: float


@dataclass(frozen=True)
class EnvSpec:
    """The tools and the environment that one source's episodes are played with."""

    tools: tuple[CodeRef | McpServer, ...]
    environment: CodeRef | None
    makes_tasks: bool
    """Whether the environment is the source itself, so that its `reset` makes the tasks."""
    has_levels: bool
    """Whether the source has difficulty levels."""


class EnvKind(Enum):
    """The interface of an environment."""

    STEPS = auto()
    """Its `step` responds to each reply."""
    TRL = auto()
    """Its public methods are tools, as for TRL's `environment_factory`."""


@dataclass(frozen=True)
class DescribeRequest:
    """A request for each source's `SourceInfo`. The answer may be a NodeError."""


@dataclass(frozen=True)
class SourceInfo:
    """What a child found out about one source's tools and environment."""

    schemas: list[dict[str, Any]]
    """Those of all its tools."""
    servers: dict[str, McpServer]
    """The server of each tool that has one."""
    methods: frozenset[str]
    """The tools that are methods of the environment."""
    kind: EnvKind | None
    gives_rewards: bool


@dataclass(frozen=True)
class ToolRequest:
    """A request to call one of a source's functions, or a tool of one of its MCP servers."""

    source: str
    tool: str
    arguments: dict[str, Any]
    seed: bytes
    """Seeds the global random generators, so that the call is repeatable."""
    server: McpServer | None = None


@dataclass(frozen=True)
class ResetRequest:
    """A request to get and reset an environment for one episode. If that fails, none is left open."""

    source: str
    row: dict[str, Any]
    """The task's prompt and columns."""
    seed: int


@dataclass(frozen=True)
class StepRequest:
    """A request to step an environment with the model's reply."""

    reply: str
    seed: bytes
    """Seeds the global random generators, so that the step is repeatable."""


@dataclass(frozen=True)
class MethodRequest:
    """A request to call a tool that is a method of an environment."""

    tool: str
    arguments: dict[str, Any]
    seed: bytes


@dataclass(frozen=True)
class FinishRequest:
    """A request for what one of TRL's environments gives at the end of an episode."""

    seed: bytes
    wants_copy: bool


@dataclass(frozen=True)
class CloseRequest:
    """A request to close an environment and forget it. One of TRL's is kept for another episode."""


EnvAction = StepRequest | MethodRequest | FinishRequest


@dataclass(frozen=True)
class EnvRequest:
    """A request to the environment of one episode."""

    env_id: int
    action: ResetRequest | EnvAction | CloseRequest


@dataclass(frozen=True)
class Result:
    """The answer to a request to a tool or an environment."""

    text: str = ""
    """The tool's result or the environment's observation. After a failure, its cause."""
    reward: float | None = None
    is_done: bool = False
    has_failed: bool = False
    is_timeout: bool = False
    is_refused: bool = False
    """Whether an environment's constructor or `reset` raised, as it would if its server were full."""
    is_lost: bool = False
    """Whether the process was lost, with every environment in it."""
    traceback: str = ""
    """Of a refusal, to be logged if it is final."""
    for_rewards: str | list[Any] | None = None
    """A tool's result or error as TRL passes it to rewards. If None, they get `text`."""
    state: bytes | None = None
    """A copy of the environment, if a `FinishRequest` wants one."""


class ToolError(Exception):
    """A tool's failure whose message is written for the model, which reads it unchanged."""
