"""The messages between a trainer and a child process that runs agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....config.import_ref import ImportRef
from ...code_ref import CodeRef

GIVEN_ARGUMENTS = ("base_url", "api_key", "model", "prompt", "seed")
"""What any agent may ask for, besides its task's columns."""

Reward = float | tuple[float, ...] | None
"""One for the episode, one for each request, or None to leave it to the reward functions."""


class AgentError(Exception):
    """A built-in agent failed. The message is written to follow the agent's name."""


@dataclass(frozen=True)
class AgentSpec:
    """A source's agent, as a child process loads it."""

    code: CodeRef
    is_builtin: bool = False
    """Whether the code is a `BuiltinAgent` class, to be created with its options, and not a function."""
    python: Path | None = None
    """The interpreter of its processes, if it is not ours."""
    starts_program: bool = False
    """Whether each of its episodes starts a program."""
    episodes_per_process: int | None = None
    """After this many, a process is replaced."""


@dataclass(frozen=True)
class AgentInfo:
    """What the child found out about an agent when it loaded it."""

    required_columns: tuple[str, ...] = ()
    needs_own_process: bool = False
    """Whether it can learn the endpoint or its key only from the environment variables."""
    digest: bytes = b""
    """The hash of code that only the child can find."""


@dataclass(frozen=True)
class Play:
    """A request to run the agent once. It is answered by an `Outcome`, when the agent has ended."""

    episode_id: int
    arguments: dict[str, Any]
    is_alone: bool
    """Whether the agent has the process, and so its environment variables, to itself."""


@dataclass(frozen=True)
class Cancel:
    """A request to cancel an agent, as far as that can be done: a thread cannot be cancelled."""

    episode_id: int


@dataclass(frozen=True)
class Stop:
    """A request to clean up and exit."""


@dataclass(frozen=True)
class Outcome:
    """How one run of an agent ended."""

    episode_id: int
    reward: Reward = None
    failure: str = ""
    """What went wrong, written to follow the agent's name."""
    has_raised: bool = False
    """Whether the failure is an exception, or a command's exit status."""
    blames_model: bool = False
    """Whether it is one of the exceptions by which a framework gives up on the model's replies."""


@dataclass(frozen=True)
class Waiting:
    """Word that an agent waits for its turn at a server, which is no hang."""

    episode_id: int


@dataclass(frozen=True)
class Heartbeat:
    """Word that the child's event loop is not blocked."""


class BuiltinAgent(ABC):
    """An agent of ours. One instance plays all the episodes of its process, on the event loop."""

    digest = b""
    """As in `AgentInfo`."""

    @abstractmethod
    async def play(self, arguments: dict[str, Any], report_waiting: Callable[[], None]) -> Any:
        """Play one episode and return its reward. `report_waiting` restarts its time limit."""

    async def close(self) -> None:  # noqa: B027
        """Release what the episodes shared."""


def builtin_code(use: str, module: str, name: str, folder: Path, options: dict[str, Any]) -> CodeRef:
    """Refer to a class in one of this package's modules, which only the child imports."""
    return CodeRef(use, ImportRef(f"{__package__}.{module}", name, folder), options)
