"""The command that serves a run's web dashboard, apart from any node."""

from pathlib import Path
from typing import Annotated

import typer

from ..options import DashboardPort, LogFormat, Logs, Target


def dashboard(
    target: Target,
    port: DashboardPort = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. The server speaks plain HTTP.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A host name by which browsers may reach the dashboard, as behind a proxy. May be repeated.",
        ),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Serve only the read-only public view, with no access token.")
    ] = False,
    key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The owner's key, which enables the controls, or an admitted key, to read a private run.",
        ),
    ] = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Serve a run's web dashboard, until stopped.

    It shows the run's metrics, alerts, peers and rollouts, and serves /metrics for Prometheus and /healthz.
    The address that it prints holds an access token. Without the token, visitors get a read-only public
    view. See docs/guides/monitoring.md.
    """
    from ...node.commands.status import load_key, parse_target
    from ...node.lifecycle import run_until_signalled, supervise
    from ...node.monitor.view import RunView
    from ...node.monitor.watchers import watch
    from ..dashboard.server import Dashboard
    from ..runtime import service

    with service(log_format) as screen, Dashboard(host, port, allow_host or (), public=public) as server:
        folder_or_invite = parse_target(target)
        identity = load_key(key)

        is_announced = False

        def show(view: RunView | None) -> None:
            nonlocal is_announced
            server.show(view)
            if not is_announced:
                is_announced = True
                server.announce(screen.activity)
            screen.activity.doing("serving the dashboard" if view else "waiting for a new run in the folder")

        watching = watch(folder_or_invite, identity, screen.activity, show)
        run_until_signalled(supervise(watching, server.serve()))
