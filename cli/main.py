"""The entry point of the `rollswarm` command.

Each command imports what it needs when it runs, so that `--help` stays quick.
"""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from .commands import dashboard, inspect, nodes, orders, prepare, serve
from .terminal.output import ignore_output_errors

_COMMANDS = {
    "demo": nodes.demo,
    "init": prepare.init,
    "estimate": prepare.estimate,
    "check": prepare.check,
    "train": nodes.train,
    "join": nodes.join,
    "doctor": nodes.doctor,
    "id": nodes.show_id,
    "status": inspect.status,
    "dashboard": dashboard.dashboard,
    "audit": inspect.audit,
    "calibrate": inspect.calibrate,
    "eval": prepare.evaluate,
    "export": inspect.export,
    "rollouts": inspect.rollouts,
    "serve": serve.serve,
    "pause": orders.pause,
    "resume": orders.resume,
    "rollback": orders.rollback,
    "amend": orders.amend,
    "admit": orders.admit,
    "revoke": orders.revoke,
    "ban": orders.ban,
    "unban": orders.unban,
    "recover": orders.recover,
}
"""Every command by its name, in the order that `--help` lists them."""

_LONG_RUNNING = ("demo", "train", "join", "dashboard", "serve")
"""The commands that keep running if their output is closed. The others are run for what they print."""

_ALLOWED_UNDER_TORCHRUN = ("train", "join")

app = typer.Typer(
    help=(
        "Post-train a language model with reinforcement learning, on machines that anyone may contribute.\n\n"
        "Try `rollswarm demo`, or start your own run with `rollswarm init DIR`. See docs/quickstart.md, or "
        "docs/migrating.md if you come from TRL or verl."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, function in _COMMANDS.items():
    app.command(name)(function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rollswarm {version('rollswarm')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def _replace_unencodable_output() -> None:
    """Print "?" for a character that the terminal's encoding lacks. JSON is ASCII, so it loses nothing."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A closed stream is None.
            stream.reconfigure(errors="replace")


def main() -> None:
    """Run the command in `sys.argv`, and end the process with its exit status."""
    _replace_unencodable_output()
    if sys.platform == "win32":
        sys.exit(
            "rollswarm does not run on Windows itself, since its libp2p daemon needs Unix sockets. "
            "Run `wsl --install` in PowerShell, and install rollswarm inside that Linux."
        )
    from ..node.lifecycle import (
        EXPECTED_ERRORS,
        STOPPED_MESSAGE,
        Stopped,
        defer_gc_for_imports,
        exit_now,
        explain,
        log_to,
    )
    from ..node.ranks.launch import refuse_under_torchrun
    from ..node.report.format import printable_error

    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command in _LONG_RUNNING:
        ignore_output_errors()
    log_to(None)
    defer_gc_for_imports()
    try:
        if command not in _ALLOWED_UNDER_TORCHRUN:
            refuse_under_torchrun(f"`rollswarm {command}`")
        app(prog_name="rollswarm")
    except SystemExit as request:
        exit_now(request.code if isinstance(request.code, int) else 1)
    except Stopped as stop:
        print(STOPPED_MESSAGE, file=sys.stderr)
        exit_now(stop.status)
    except EXPECTED_ERRORS as error:
        print(f"error: {printable_error(explain(error))}", file=sys.stderr)
        exit_now(1)
