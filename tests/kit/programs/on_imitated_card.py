"""The real command line, with an imitated card as its "auto" device: SETTINGS ARGUMENTS...

SETTINGS is JSON. Start it with `nodes.train(..., program=on_imitated_card(report=path))`.
"""

import json
import os
import sys
from pathlib import Path

from kit.devices import install
from rollswarm.cli.main import main
from rollswarm.node.report.activity import Activity, Phase


def on_imitated_card(capacity=None, report=None, fail_at=(), allows_threads=False):
    """Return this program with its settings, as a `program=` for `Nodes`.

    `report` is the path of a JSON file that the node writes as it ends, unless it is killed. `fail_at` holds
    phases, their names, or activities' whole texts. When each first starts, the card's next allocation fails.
    """
    settings = {
        "capacity": capacity,
        "report": report and str(report),
        "fail_at": [moment.name if isinstance(moment, Phase) else moment for moment in fail_at],
        "allows_threads": allows_threads,
    }
    return (sys.executable, "-m", "kit.programs.on_imitated_card", json.dumps(settings))


def fail_at_first_start(card, unreached):
    """Fail one allocation when an activity in `unreached` starts, and remove the activity from that set."""
    doing = Activity.doing

    def doing_and_failing(activity, text, phase=Phase.WORKING, **options):
        if reached := unreached & {text, phase.name}:
            unreached.difference_update(reached)
            card.fail_next()
        return doing(activity, text, phase, **options)

    Activity.doing = doing_and_failing


def report_at_exit(card, unreached, path):
    """Write the report from `os._exit`, through which a node ends without running `atexit` handlers."""
    exit_process = os._exit
    node_pid = os.getpid()

    def report_and_exit(status):
        report = {
            "peak": card.peak,
            "violations": [violation._asdict() for violation in card.violations],
            "out_of_memory_errors": card.out_of_memory_errors,
            "signatures": len(card.signatures),
            "unreached": sorted(unreached),
        }
        try:
            if os.getpid() == node_pid:
                path.write_text(json.dumps(report))
        finally:
            exit_process(status)

    os._exit = report_and_exit


def run(capacity=None, report=None, fail_at=(), allows_threads=False):
    card = install(capacity)
    card.allows_threads = allows_threads
    unreached = set(fail_at)
    fail_at_first_start(card, unreached)
    if report:
        report_at_exit(card, unreached, Path(report).absolute())
    main()


if __name__ == "__main__":
    run(**json.loads(sys.argv.pop(1)))
