"""Running a node as a service: its screen or JSON log, its exit status, metric exporters and dashboard."""

import asyncio
import dataclasses
import logging
import signal
import sys
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import typer

from ..node.config.paths import locate
from ..node.errors import describe_error
from ..node.lifecycle import (
    EXPECTED_ERRORS,
    STOPPED_MESSAGE,
    Stopped,
    exit_status,
    explain,
    run_until_signalled,
    supervise,
)
from ..node.monitor.exporters.exporter import export_to_sinks
from ..node.monitor.exporters.sink import Sink
from ..node.monitor.exporters.tensorboard import TensorBoardSink
from ..node.monitor.exporters.wandb import WandbSink
from ..node.peer.options import Options
from ..node.report.activity import Activity
from ..node.report.format import printable, printable_error
from .options import LogFormat
from .terminal.json_log import JsonLog
from .terminal.screen import Screen

T = TypeVar("T")

_SIGNAL_STATUS_BASE = 128
"""An exit status above this means that a signal stopped the node, which is not a failure."""

logger = logging.getLogger(__name__)


@contextmanager
def service(log_format: LogFormat) -> Iterator[Screen]:
    """Yield the node's screen. However the block ends, report that and exit with the matching status."""
    json_log = JsonLog() if log_format is LogFormat.JSON else None
    screen = Screen(json_log=json_log)
    traceback_lines: list[str] = []
    try:
        with screen:
            yield screen
    except (Stopped, KeyboardInterrupt) as stop:
        status = stop.status if isinstance(stop, Stopped) else Stopped(signal.SIGINT).status
        message = STOPPED_MESSAGE
    except EXPECTED_ERRORS as error:
        status = exit_status(error)
        message = explain(error)
    except (typer.BadParameter, typer.Exit):
        raise
    except Exception as error:
        status = 1
        message = f"This is a bug in rollswarm or a library ({describe_error(error)})."
        traceback_lines = [printable(line) for line in traceback.format_exc().splitlines()]
    else:
        status = 0
        message = "The run has ended."
    _report_exit(screen, json_log, status, message, traceback_lines)
    raise typer.Exit(status)


def _report_exit(
    screen: Screen, json_log: JsonLog | None, status: int, message: str, traceback_lines: list[str]
) -> None:
    """Say why the node has ended, in node.log and then on the terminal or in the JSON log."""
    has_failed = 0 < status < _SIGNAL_STATUS_BASE
    logger.log(logging.ERROR if has_failed else logging.INFO, "exit status %d: %r", status, message)
    for line in traceback_lines:
        logger.error("%s", line)
    if json_log is not None:
        fields: dict[str, object] = {"status": status}
        if (run := screen.activity.status) is not None:
            fields |= {"run_id": run.run_id, "step": run.step, "policy_hash": run.policy_hash}
        if traceback_lines:
            fields["traceback"] = traceback_lines
        json_log.write("error" if has_failed else "info", "exit", message, fields)
    elif status:
        prefix = "error: " if has_failed else ""
        print(*traceback_lines, prefix + printable_error(message), sep="\n", file=sys.stderr)
    else:
        screen.show_status()


@contextmanager
def export_metrics(
    options: Options, activity: Activity, tensorboard: Path | None, wandb: str | None
) -> Iterator[Options]:
    """Yield `options` with watchers added that send each step's metrics to TensorBoard and W&B, if asked."""
    sinks: list[Sink] = []
    if tensorboard is not None:
        sinks.append(TensorBoardSink(locate(tensorboard)))
    if wandb is not None:
        sinks.append(WandbSink(wandb))
    with export_to_sinks(sinks, activity) as watchers:
        yield dataclasses.replace(options, watchers=[*options.watchers, *watchers])


class NodeRunner(Protocol):
    """A function that runs a node's coroutine until it returns, or until a signal stops it."""

    def __call__(self, main: Coroutine[Any, Any, T]) -> T: ...


@contextmanager
def attach_dashboard(
    options: Options,
    activity: Activity,
    enabled: bool = True,
    port: int | None = None,
    *,
    keeps_folder: bool = True,
) -> Iterator[tuple[Options, NodeRunner]]:
    """Yield the options for a node, and a runner that serves the dashboard while it runs that node.

    A `port` implies `enabled`. With neither, the runner runs the node alone.
    """
    if not enabled and port is None:
        yield options, run_until_signalled
        return
    from ..node.monitor.view import HostNode
    from ..node.monitor.watchers import InProcessWatcher
    from .dashboard.server import Dashboard

    with (
        Dashboard(port=port, host_node=HostNode(keeps_folder)) as server,
        closing(InProcessWatcher(server.show)) as watcher,
    ):

        async def serve_beside(main: Coroutine[Any, Any, T]) -> T:
            """Run the node, and serve until the open tabs know how it ended, even after a signal."""
            serving = asyncio.create_task(server.serve())
            try:
                return await supervise(main, watcher.watch())
            finally:
                watcher.show_end()
                await server.let_tabs_see_end()
                serving.cancel()
                with suppress(asyncio.CancelledError):
                    await serving

        def run_with_dashboard(main: Coroutine[Any, Any, T]) -> T:
            server.announce(activity)
            return run_until_signalled(serve_beside(main))

        yield dataclasses.replace(options, watchers=[*options.watchers, watcher]), run_with_dashboard
