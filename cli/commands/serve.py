"""The command that serves a run's newest version through an OpenAI-compatible API."""

from typing import Annotated

import typer

from ..options import Device, LogFormat, Logs, ReaderKey, Target, Threads


def serve(
    target: Target,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="The port to listen on. Default: 8000, or a free port if that one is taken.",
        ),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. Any other than loopback needs an API key, in ROLLSWARM_API_KEY.",
        ),
    ] = "127.0.0.1",
    key: ReaderKey = None,
    device: Device = "auto",
    threads: Threads = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Serve a run's newest version through an OpenAI-compatible API, until stopped.

    It answers chat completions, completions and responses under /v1, and loads each new version as it is
    committed. A folder is only read, so its node may be running. See docs/guides/serving.md.
    """
    from ...node.commands.status import load_key, parse_target
    from ...node.lifecycle import run_until_signalled
    from ..runtime import service

    with service(log_format) as screen:
        folder_or_invite = parse_target(target)
        identity = load_key(key)

        from ...node.commands.serve import serve
        from ...node.policy.compute import Compute

        compute = Compute(device, threads)
        run_until_signalled(serve(folder_or_invite, identity, host, port, compute, screen.activity))
