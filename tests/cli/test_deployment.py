"""The command lines in the files that deploy a node, against the real parser. Nothing is started."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from rollswarm.cli.main import app
from rollswarm.cli.options import node_options

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
UNIT = (ROOT / "deploy/rollswarm.service").read_text()
IMAGE = (ROOT / "Dockerfile").read_text()


def parsed(words):
    """The command's name and its parameters."""
    program, name, *arguments = words
    assert Path(program).name == "rollswarm"
    command = typer.main.get_command(app).commands[name]
    found = command.make_context(name, arguments).params
    node_options(found["listen"], found["announce"], found["peer"], found["device"], None, found["upnp"])
    return name, found


def command_of(service):
    def words(value):
        return shlex.split(value) if isinstance(value, str) else value

    entrypoint = service.get("entrypoint") or json.loads(re.search(r"^ENTRYPOINT (.*)", IMAGE, re.M)[1])
    line = [*words(entrypoint), *words(service.get("command", []))]
    return shlex.split(line[2].removeprefix("exec ")) if line[:2] == ["sh", "-c"] else line


def test_the_workers_join_with_the_invite_in_the_trainers_folder():
    name, trainer = parsed(command_of(SERVICES["trainer"]))
    assert name == "train"
    invite = Path(trainer["home"], "invite")
    assert SERVICES["trainer"]["healthcheck"]["test"][-1] == str(invite)
    assert command_of(SERVICES["invite"])[1] == str("/trainer" / invite.relative_to("/data"))
    workers = [service for name, service in SERVICES.items() if name.startswith("worker")]
    assert workers
    for worker in workers:
        name, found = parsed(command_of(worker))
        assert (name, found["invite"]) == ("join", "$$(cat /invite/invite)")
        assert not any(volume.startswith("trainer:") for volume in worker["volumes"])


def test_the_swarm_publishes_no_port():
    assert not any("ports" in service for service in SERVICES.values())


def test_the_unit_joins_with_its_default_options():
    options = re.search(r'^Environment="OPTIONS=(.*)"', UNIT, re.M)[1]
    line = re.search(r"^ExecStart=(.*)", UNIT, re.M)[1].replace("$OPTIONS", options)
    name, found = parsed(shlex.split(line))
    assert (name, found["invite"], found["max_upload"]) == ("join", "${INVITE}", 2_500_000)


@pytest.mark.parametrize("flags", ["--no-such-flag", "--max-disk plenty", "--listen 65536"])
def test_a_wrong_flag_would_be_noticed(flags):
    with pytest.raises(Exception, match=r"No such option|is not an amount|is no address"):
        parsed(["rollswarm", "join", "INVITE", *flags.split()])
