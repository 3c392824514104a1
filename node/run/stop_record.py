"""Why a node last stopped, as its folder records it in stop.json."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ..errors import EpisodesFailed, RewardsFailed, describe_error
from ..lifecycle import EXPECTED_ERRORS, explain

_MAX_MESSAGE = 2000


class StopCause(StrEnum):
    """Why a node stopped. The values are stored and sent in reports, so they never change."""

    ENDED = "ended"
    REQUESTED = "requested"
    REWARDS = "rewards"
    EPISODES = "episodes"
    ERROR = "error"
    BUG = "bug"
    KILLED = "killed"

    @classmethod
    def parse(cls, text: str) -> "StopCause":
        """Read a cause from a peer. One that this release does not know counts as an error."""
        return cls(text) if text in set(cls) else cls.ERROR

    @property
    def clause(self) -> str:
        """What happened, to follow a subject such as "The trainer"."""
        return _CLAUSES[self]


_CLAUSES = {
    StopCause.ENDED: "exited at the run's end",
    StopCause.REQUESTED: "was stopped with Ctrl-C or a signal",
    StopCause.REWARDS: "stopped because a reward function keeps failing",
    StopCause.EPISODES: "stopped because an environment or an agent failed in every episode",
    StopCause.ERROR: "stopped on an error",
    StopCause.BUG: "stopped on a bug in rollswarm or a library",
    StopCause.KILLED: "was killed, or its machine went down",
}


class StopRecord(BaseModel, frozen=True):
    """The contents of stop.json. While the node runs it says `KILLED`, which is what a kill leaves."""

    format: int = 1
    cause: StopCause
    message: str | None = None
    """The error as the node's screen showed it. It may hold a path or a secret."""
    written_at: float
    """Unix time."""

    @classmethod
    def of(cls, error: BaseException | None) -> Self:
        """Build the record of a node that is ending with `error`, or without any."""
        while isinstance(error, asyncio.CancelledError) and error.args:
            reason = error.args[0]  # `supervise` cancels a task with the error of the one beside it.
            if not isinstance(reason, BaseException):
                break
            error = reason
        message = None
        if isinstance(error, Exception):
            message = explain(error) if isinstance(error, EXPECTED_ERRORS) else describe_error(error)
            message = message.encode(errors="replace").decode()[:_MAX_MESSAGE]
        return cls(cause=_cause_of(error), message=message, written_at=time.time())

    def describe(self) -> str:
        """Say what happened, with the error if there was one."""
        return f"The node {self.cause.clause}. {self.message or ''}".rstrip()


def _cause_of(error: BaseException | None) -> StopCause:
    if error is None:
        return StopCause.ENDED
    if not isinstance(error, Exception):
        return StopCause.REQUESTED
    if isinstance(error, RewardsFailed):
        return StopCause.REWARDS
    if isinstance(error, EpisodesFailed):
        return StopCause.EPISODES
    return StopCause.ERROR if isinstance(error, EXPECTED_ERRORS) else StopCause.BUG


def read_stop_record(path: Path) -> StopRecord | None:
    """Read a folder's record. Returns None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return StopRecord.model_validate_json(path.read_bytes())
    return None


@contextmanager
def recording_stop(
    path: Path, root_cause: Callable[[BaseException], BaseException] = lambda error: error
) -> Iterator[None]:
    """Record in `path` how the block ends. `root_cause` may trace its error to another."""
    _write(path, StopRecord(cause=StopCause.KILLED, written_at=time.time()))
    try:
        yield
    except BaseException as error:
        _write(path, StopRecord.of(root_cause(error)))
        raise
    _write(path, StopRecord.of(None))


def _write(path: Path, record: StopRecord) -> None:
    """Overwrite the file in place, which works on a full disk too. A failure must not hide the node's own."""
    with suppress(OSError):
        path.write_text(record.model_dump_json(indent=2), "utf-8")
