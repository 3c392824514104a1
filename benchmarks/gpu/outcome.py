"""A check, and the ways in which it can end."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """A row's result."""

    OK = "ok"
    SKIPPED = "skipped"
    FAILED = "FAILED"
    NOT_RUN = "NOT RUN"


@dataclass(frozen=True)
class Check:
    """One row of the table. `run(bench, *arguments)` returns what it measured, as text, or raises."""

    name: str
    run: Callable[..., str]
    arguments: tuple = ()
    ends_process: bool = False
    """Whether it leaves its process unfit for another check, unless it is skipped."""


@dataclass(frozen=True)
class Outcome:
    """How a check ended."""

    status: Status
    text: str
    ends_process: bool = False


class Skipped(Exception):
    """The reason why a check does not apply to this machine."""


class CheckFailed(Exception):
    """A measurement that is out of bounds."""


def require(condition, problem, measured=""):
    """Fail the check unless `condition` holds. Its row still shows what was `measured`."""
    if not condition:
        raise CheckFailed(f"{problem}: {measured}" if measured else problem)
