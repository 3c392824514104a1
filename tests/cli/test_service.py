import errno
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from rollswarm.cli.main import app
from rollswarm.node.commands.local_workers import WorkerKind, local_worker_name
from rollswarm.node.errors import Banned, FolderInUse, NodeError
from rollswarm.node.lifecycle import exit_status
from rollswarm.swarm.errors import BadInput, Unreachable

UNIT = (Path(__file__).parents[2] / "deploy/rollswarm.service").read_text()
FAULTY = """
import os, sys
from rollswarm.cli.options import LogFormat
from rollswarm.cli.runtime import service
assert not {"torch", "wandb", "tensorboardX"} & sys.modules.keys()
with service(LogFormat.JSON) as screen:
    screen.activity.warn("a peer says \\x1b[2J\\n\\x9b\\u202e")
    print("a library's chatter", flush=True)
    os.system("echo a child process")
    1 / 0
"""


def listed(setting):
    return set(map(int, re.search(rf"^{setting}=(.*)", UNIT, re.M)[1].split()))


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Unreachable(), 75),
        (FolderInUse(), 75),
        (OSError(errno.ENOSPC, ""), 75),
        (Banned("peer", "why"), 77),
        (NodeError(), 78),
        (BadInput(), 78),
        (OSError(errno.EACCES, ""), 78),
    ],
)
def test_the_unit_restarts_only_after_what_may_pass(error, status):
    assert exit_status(error) == status
    assert (status in listed("RestartPreventExitStatus")) == (status != 75)
    assert status not in listed("SuccessExitStatus")


def test_the_unit_may_load_what_is_compiled_into_its_home():
    home = re.search(r"^Environment=HOME=(\S+)", UNIT, re.M)[1]
    assert home in re.search(r"^ExecPaths=(.*)", UNIT, re.M)[1].split()


def test_a_json_log_has_standard_output_to_itself_and_ends_with_the_fault():
    done = subprocess.run([sys.executable, "-c", FAULTY], capture_output=True, text=True, check=False)
    warning, end = map(json.loads, done.stdout.splitlines())
    assert (warning["level"], warning["message"]) == ("warning", r"a peer says \x1b[2J\n\x9b\u202e")
    assert (end["level"], end["event"], end["status"]) == ("error", "exit", 1)
    assert end["traceback"][-1] == "ZeroDivisionError: division by zero"
    assert "a library's chatter\na child process\n" in done.stderr


def test_a_name_is_text_of_up_to_64_characters():
    def name(*flags):
        return typer.main.get_command(app).commands["join"].make_context("join", ["I", *flags]).params["name"]

    assert (name(), name("--name", "é" * 64)) == (None, "é" * 64)
    for text, cause in (("x" * 65, "this has 65"), (" ", "this has 0"), ("\udcff", "not UTF-8")):
        with pytest.raises(typer.BadParameter, match=cause):
            name("--name", text)
    assert local_worker_name(None, 3, WorkerKind.WRONG_WEIGHTS) == "local 3, wrong weights"
    assert local_worker_name("x" * 64, 2, WorkerKind.HONEST) == "x" * 55 + ": local 2"
