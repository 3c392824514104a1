"""Which index the Makefile and the Dockerfile take torch from. They run with a pip that only takes notes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
OWN_INDEX = "file:///wheels"
CHOICES = [
    ({}, None),
    ({"TORCH": "cpu"}, CPU_INDEX),
    ({"TORCH_INDEX": OWN_INDEX}, OWN_INDEX),
    ({"TORCH": "cpu", "TORCH_INDEX": OWN_INDEX}, OWN_INDEX),
]


class Machine:
    """A checkout whose `python3`, `pip` and `uname` are stand-ins."""

    def __init__(self, folder, system="Linux"):
        self.folder = folder
        self._calls = folder / "calls"
        self._calls.touch()
        for name in ("Makefile", "pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, folder)
        self._write_program("bin/uname", f"echo {system}")
        self._write_program("bin/python3", "true")
        for pip in ("bin/pip", ".venv/bin/python"):
            self._write_program(pip, 'echo "$@" >> calls')

    def _write_program(self, name, line):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)

    def _run(self, command, variables):
        self._calls.write_text("")
        environment = {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", **variables}
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def make_install(self, choice):
        return self._run(["make", "install", *(f"{name}={value}" for name, value in choice.items())], {})

    def build_image(self, choice):
        """Run the Dockerfile's step that installs torch."""
        lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
        [step] = [line for line in lines if line.startswith("RUN ") and line.endswith(" torch")]
        declared = {line.removeprefix("ARG ").rstrip("=") for line in lines if line.startswith("ARG ")}
        arguments = {name: choice.get(name, "") for name in declared}
        return self._run(["sh", "-c", step.removeprefix("RUN ")], arguments)

    @property
    def index(self):
        """The index that the first install named for torch alone, if any."""
        first_install = self._calls.read_text().splitlines()[0]
        found = re.search(r"--no-deps --index-url (\S+) torch$", first_install)
        return found and found[1]


@pytest.mark.parametrize("install", [Machine.make_install, Machine.build_image])
@pytest.mark.parametrize(("choice", "index"), CHOICES)
def test_torch_comes_from_the_chosen_index(tmp_path, install, choice, index):
    machine = Machine(tmp_path)
    assert install(machine, choice).returncode == 0
    assert machine.index == index


@pytest.mark.parametrize("install", [Machine.make_install, Machine.build_image])
def test_a_mistyped_choice_is_refused(tmp_path, install):
    result = install(Machine(tmp_path), {"TORCH": "CPU"})
    assert result.returncode != 0
    assert 'TORCH is "CPU", but must be cpu or empty' in result.stderr


def test_macos_keeps_its_default_build(tmp_path):
    machine = Machine(tmp_path, system="Darwin")
    assert machine.make_install({"TORCH": "cpu"}).returncode == 0
    assert machine.index is None


def test_newer_pins_are_installed_from_the_index_that_was_chosen_before(tmp_path):
    machine = Machine(tmp_path)
    machine.make_install({"TORCH": "cpu"})
    os.utime(tmp_path / ".venv/installed", (0, 0))
    assert machine.make_install({}).returncode == 0
    assert machine.index == CPU_INDEX


@pytest.mark.parametrize("choice", ["", "yes", "no"])
def test_the_image_has_a_c_compiler_exactly_if_it_has_vllm(tmp_path, choice):
    machine = Machine(tmp_path)
    machine._write_program("bin/apt-get", 'echo "$@" >> calls')
    machine._write_program("bin/rm", "true")
    stages = (ROOT / "Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")[1:]
    assert all("\nARG VLLM=\n" in stage for stage in stages)
    steps = [re.search(r"^RUN (.*\$VLLM.*)", stage, re.M)[1] for stage in stages]
    result = machine._run(["sh", "-c", " && ".join(steps)], {"VLLM": choice})
    installed = set((tmp_path / "calls").read_text().split())
    assert (result.returncode != 0) == (choice == "no")
    assert {".[vllm]", "gcc", "libc6-dev"} <= installed if choice == "yes" else not installed


def test_compose_passes_on_each_of_the_images_arguments():
    declared = re.findall(r"^ARG (\w+)", (ROOT / "Dockerfile").read_text(), re.M)
    passed = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["x-node"]["build"]["args"]
    assert passed == {name: f"${{{name}:-}}" for name in declared}
