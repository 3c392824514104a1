"""The command line. Each command imports what it needs when it runs, so that `--help` stays quick."""

import sys

import typer

from . import ordering, preparing, reading, running, watching

app = typer.Typer(
    help="Post-train a language model with reinforcement learning, on machines that anyone may lend.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(
        running.demo,
        preparing.init,
        preparing.check,
        running.train,
        running.join,
        running.doctor,
        running.show_id,
    ),
    *(reading.status, watching.dashboard),
    *(reading.audit, reading.calibrate, preparing.evaluate, reading.export),
    *ordering.COMMANDS,
):
    app.command({"show_id": "id", "evaluate": "eval"}.get(command.__name__, command.__name__))(command)


def main() -> None:
    if sys.platform == "win32":
        sys.exit(
            "rollswarm does not run on Windows itself, since its libp2p daemon needs Unix sockets. "
            "Run `wsl --install` in PowerShell, and install rollswarm inside that Linux."
        )
    from ..node.ranks.launch import refuse_under_torchrun
    from ..node.report.words import printable
    from ..node.roles.heap import expect_imports
    from ..node.roles.lifecycle import EXPECTED, STOPPED, Stopped, explain, leave, log_to

    log_to(None)
    expect_imports()
    try:
        if (command := " ".join(sys.argv[1:2])) not in ("train", "join"):
            refuse_under_torchrun(f"`rollswarm {command}`")
        app(prog_name="rollswarm")
    except SystemExit as done:
        leave(done.code if isinstance(done.code, int) else 1)
    except Stopped as stop:
        print(STOPPED, file=sys.stderr)
        leave(stop.status)
    except EXPECTED as error:
        print(f"error: {printable(explain(error))}", file=sys.stderr)
        leave(1)
