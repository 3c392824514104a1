"""A node's screen: its messages scroll by, above a live view of what it is doing or waiting for."""

import logging
import threading
import time
from typing import Self

from rich.console import Console
from rich.live import Live

from ...node.report.activity import Activity, ActivityState, Note
from ...node.report.format import describe_news, format_duration
from ...node.report.status import Step
from .json_log import JsonLog
from .views import activity_line, live_view, plain, status_view, step_line

_WIDTH_WITHOUT_TERMINAL = 200

# Where there is no live view, a line now and then says what the node is doing.
_POLL_SECONDS = 0.5
_SLOW_ACTIVITY_SECONDS = 5.0
"""A new activity gets a line once it has lasted this long."""
_SILENCE_SECONDS = 20.0
"""It gets one sooner if nothing has been printed for this long."""
_REPEAT_SECONDS = 60.0
"""The same activity gets another line after this much silence, if it has made progress."""
_MAX_REPEAT_SECONDS = 3600.0
"""Without progress, the silence between its lines doubles, up to this."""

_NOTE_STYLES = {"news": "", "warning": "yellow", "command": "bold cyan"}

logger = logging.getLogger(__name__)


class ProgressLines:
    """Decides when a screen with no live view says what the node is doing. No line repeats the last."""

    def __init__(self) -> None:
        self._last_text: str | None = None
        self._last_line: str | None = None
        self._repeat_seconds = _REPEAT_SECONDS

    def due_line(self, state: ActivityState, now: float, silence: float) -> str | None:
        """Return the line to print at the time `now`, after `silence` seconds without output, if any."""
        line = activity_line(state)
        elapsed = now - state.since
        if line == self._last_line:
            if silence <= self._repeat_seconds:
                return None
            self._repeat_seconds = min(2 * self._repeat_seconds, _MAX_REPEAT_SECONDS)
            return f"{line} (still, after {format_duration(elapsed)})"
        if state.text == self._last_text:
            is_due = silence > _REPEAT_SECONDS
        else:
            is_due = silence > _SILENCE_SECONDS or elapsed > _SLOW_ACTIVITY_SECONDS
        if not is_due:
            return None
        self._last_text = state.text
        self._last_line = line
        self._repeat_seconds = _REPEAT_SECONDS
        return line


class Screen:
    """The display of one command. Hand its `activity` to the node, and use it in a `with` block.

    Args:
        quiet: Show no messages or steps, and leave standard output to the command's result. A terminal still
            gets the live view, on standard error.
        to_stderr: Print to standard error. A quiet screen then shows warnings, and what a long wait is for.
        json_log: Send everything there instead, and show no live view.
    """

    def __init__(
        self, *, quiet: bool = False, to_stderr: bool = False, json_log: JsonLog | None = None
    ) -> None:
        self._json_log = json_log
        self.console = Console(highlight=False, stderr=to_stderr)
        if not self.console.is_terminal:
            self.console.width = _WIDTH_WITHOUT_TERMINAL

        is_silent = quiet and not to_stderr
        if is_silent:
            self.activity = Activity()
        else:
            self.activity = Activity(self._show_warning if quiet else self._show)
        self.activity.doing("loading libraries")

        live_console = Console(stderr=True) if is_silent else self.console
        self._live = None
        if live_console.is_interactive and json_log is None:
            self._live = Live(
                console=live_console, get_renderable=lambda: live_view(self.activity), transient=True
            )
        self._prints_progress = self._live is None and not is_silent
        self._closed = threading.Event()
        self._last_printed_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live is not None:
            self._live.start()
        if self._prints_progress:
            threading.Thread(target=self._print_progress_until_closed, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._live is not None:
            self._live.stop()

    def show_status(self) -> None:
        """Print the run's status and its peers, if the node has got as far as holding a run."""
        if self.activity.status is not None:
            self.console.print(status_view(self.activity.status, self.activity))

    def _show_warning(self, event: Note | Step) -> None:
        if isinstance(event, Note) and event.kind == "warning":
            self._show(event)

    def _show(self, event: Note | Step) -> None:
        news = describe_news(event, self.activity.status) if isinstance(event, Step) else None
        if news is not None:  # Log a step too, since the terminal may be gone. `Activity` logs the notes.
            logger.info("%r", "  ".join(news))
        if self._json_log is not None:
            self._json_log.write_event(event, self.activity.status)
        elif isinstance(event, Note):
            self.console.print(plain(event.text, _NOTE_STYLES[event.kind]), soft_wrap=True)
        elif news is not None:
            self.console.print(step_line(event, self.activity.status), soft_wrap=True)
        self._last_printed_at = time.monotonic()

    def _print_progress_until_closed(self) -> None:
        lines = ProgressLines()
        while not self._closed.wait(_POLL_SECONDS):
            state = self.activity.now
            now = time.monotonic()
            line = lines.due_line(state, now, now - self._last_printed_at)
            if line is None:
                continue
            if self._json_log is not None:
                self._json_log.write_progress(state, line)
            else:
                self.console.print(plain(f"… {line}"), soft_wrap=True)
            self._last_printed_at = now
