"""What a node is doing and what it has to tell its user. Roles write here, and screens read."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from .status import Status, Step

Unit = Literal["", "%", "bytes"]

log = logging.getLogger(__name__)


class Phase(StrEnum):
    """What a trainer is doing, for programs: alerts depend on this, and never on the screen's text.

    The values are sent in reports, so they never change. They hold no address, path or error.
    """

    WORKING = "working"
    CATCHING_UP = "catching up"
    GENERATING = "generating"
    COLLECTING = "gathering and verifying groups"
    SCORING = "scoring"
    LEARNING = "learning"
    ALL_REDUCING = "summing gradients"
    MAKING_PATCH = "making the patch"
    EVALUATING = "evaluating"
    SCORING_EVALUATION = "scoring an evaluation"
    COMMITTING = "committing"
    APPLYING_STEP = "applying a step"
    SAVING_CHECKPOINT = "saving a checkpoint"
    SAVING_SNAPSHOT = "keeping a snapshot"
    HANDLING_ORDER = "carrying out the owner's order"
    PAUSED = "paused"
    SHUTTING_DOWN = "seeing the run's end through"
    WAITING_FOR_WORKERS = "waiting for workers"
    WAITING_FOR_REWARD = "waiting for a reward that is down"
    WAITING_FOR_EPISODES = "running tools, environments or agents"
    WAITING_FOR_QUORUM = "waiting for a quorum"
    WAITING_FOR_TRAINERS = "waiting for the other trainers"
    WAITING_FOR_OPTIMIZER = "waiting for a trainer that holds the optimizer"
    WAITING_FOR_UPGRADE = "waiting for a trainer to upgrade rollswarm"
    MUST_UPGRADE = "only voting: it must upgrade rollswarm"
    CONFIG_MISMATCH = "only voting: its files differ from the run's"


@dataclass(frozen=True)
class ActivityState:
    """A node's current activity, and its progress."""

    text: str
    phase: Phase = Phase.WORKING
    done: int = 0
    total: int | None = None
    unit: Unit = ""
    since: float = field(default_factory=time.monotonic)
    """When the activity began, by `time.monotonic`."""


@dataclass(frozen=True)
class Note:
    """A message for the user."""

    text: str
    kind: Literal["news", "warning", "command"] = "news"
    """A command is for pasting, so it is never wrapped."""


class Activity:
    """A node's current activity, and the channel for its messages and committed steps.

    Any thread may write to it. The text may quote a peer, so a view must treat it as untrusted.
    """

    def __init__(self, listener: Callable[[Note | Step], None] = lambda event: None) -> None:
        self.now = ActivityState("starting", Phase.CATCHING_UP)
        """What the node is doing at the moment."""
        self.status: Status | None = None
        self.me: str | None = None
        self.connection: str | None = None
        self.labels: dict[str, str] = {}
        """Labels to show beside some peers, by peer id."""
        self._listener = listener

    def doing(
        self, text: str, phase: Phase = Phase.WORKING, *, unit: Unit = ""
    ) -> Callable[[int, int], None]:
        """Set what the node is doing or waiting for. Returns a callback for progress: (done, total)."""
        if (text, phase) != (self.now.text, self.now.phase):
            self.now = ActivityState(text, phase, unit=unit)

        def progress(done: int, total: int) -> None:
            if self.now.text == text:
                self.now = replace(self.now, done=done, total=total)

        return progress

    def note(self, text: str) -> None:
        """Show and log a message."""
        log.info("%r", text)
        self._listener(Note(text))

    def warn(self, text: str) -> None:
        """Show and log a warning."""
        log.warning("%r", text)
        self._listener(Note(text, "warning"))

    def command(self, text: str) -> None:
        """Show a command for the user to paste. It is not logged."""
        self._listener(Note(text, "command"))

    def committed(self, step: Step) -> None:
        """Show a step that has been committed."""
        self._listener(step)
