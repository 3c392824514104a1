"""The outside of the sandbox: starting it under bubblewrap, with our Python mounted, and sending it jobs."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import NodeError

_SYSTEM_FOLDERS = ("/usr", "/nix/store")
"""Paths under these say nothing about the owner, so they are never hidden."""
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")
_SCRATCH_BYTES = 64 << 20
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
"""The sandbox's whole environment. It makes scores repeatable, and avoids threads, which are not allowed."""
_HEADER_BYTES = 8
"""The size of the length that comes before each message to the server."""
_APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_APPARMOR_REMEDY = (
    "AppArmor restricts user namespaces on this machine (kernel.apparmor_restrict_unprivileged_userns = 1), "
    "as on Ubuntu 24.04. Keep that on, and load the profile that allows them to /usr/bin/bwrap: "
    "`sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`. "
    "In a container, the container must allow them too."
)
_USUAL_REMEDY = "It needs Linux, the package bubblewrap, and permission to create user namespaces."

_Answer = float | str | list[Any]
"""A score, a sentence if the task is at fault, or the Python tool's output and whether it failed."""


class Sandbox:
    """A sandbox that runs `grader`, a module of this package, on one completion at a time.

    Each job may use `seconds` of CPU time and `memory` MiB. Starting the sandbox has no timeout here: that
    of the `UserCodeProcess` in which this runs covers it.
    """

    def __init__(self, grader: str, seconds: int, memory: int) -> None:
        self._command = _bubblewrap_command(grader, seconds, memory)
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def grade(self, request: Any, setup: tuple[Any, ...] = ()) -> float:
        """Return a completion's score, which is 0 if it crashed or exceeded a limit.

        `setup` goes to the grader's `prepare`. Raises NodeError if the task or the sandbox is at fault.
        """
        answer = self._run_job(setup, request)
        if isinstance(answer, str):
            raise NodeError(answer)
        return 0.0 if isinstance(answer, list) else answer

    def run(self, code: str) -> tuple[str, bool] | None:
        """Return the Python tool's output and whether it failed, or None if it crashed or took too long."""
        answer = self._run_job((), code)
        return (answer[0], answer[1]) if isinstance(answer, list) else None

    def close(self) -> None:
        """End the sandbox. The next job starts another."""
        if (process := self._process) is not None:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process, self._stderr:
                process.kill()

    def _run_job(self, setup: tuple[Any, ...], request: Any) -> _Answer:
        """Run a job, and once more if it or the sandbox was killed or starved, which gives no real score."""
        with contextlib.suppress(NodeError):
            if (answer := self._try_job(setup, request)) is not None:
                return answer
        answer = self._try_job(setup, request)
        return 0.0 if answer is None else answer

    def _try_job(self, setup: tuple[Any, ...], request: Any) -> _Answer | None:
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange(setup, request)

    def _start(self) -> None:
        self.close()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=_ENVIRONMENT,
        )
        self._exchange(setup=None, request=None)  # An empty job, which shows that confinement works.

    def _exchange(self, setup: tuple[Any, ...] | None, request: Any) -> _Answer | None:
        """Send a job to the server and return its answer. Raises NodeError if the sandbox has ended."""
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            for data in (pickle.dumps(setup), pickle.dumps(request)):
                process.stdin.write(len(data).to_bytes(_HEADER_BYTES) + data)
            process.stdin.flush()
        if line := process.stdout.readline():
            return json.loads(line)
        status = process.wait()
        self._stderr.seek(0)
        last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.close()
        raise NodeError(f"the sandbox failed ({last_line[:300] or f'status {status}'})")


def open_sandbox(grader: str, seconds: int, memory: int) -> Sandbox:
    """Start a `Sandbox`, or raise a NodeError that is written to follow the name of a reward or a tool."""
    try:
        return Sandbox(grader, seconds, memory)
    except (NodeError, OSError) as error:
        remedy = _APPARMOR_REMEDY if _is_blocked_by_apparmor() else _USUAL_REMEDY
        raise NodeError(
            f"runs untrusted text as code, which it does only under bubblewrap, and {error}. {remedy}"
        ) from None


def _is_blocked_by_apparmor() -> bool:
    """Return whether AppArmor restricts user namespaces, and bubblewrap cannot set up even a plain sandbox.

    The restriction stays on once bubblewrap has a profile, so it alone explains no failure.
    """
    try:
        if _APPARMOR_RESTRICTION.read_text().strip() != "1":
            return False
        plain_sandbox = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", sys.executable, "--version"]
        return subprocess.run(plain_sandbox, capture_output=True).returncode != 0
    except OSError:  # The kernel has no such restriction, or bubblewrap is not installed.
        return False


@dataclass(frozen=True)
class Installation:
    """Where the sandbox finds the trainer's Python. `python`, `libraries` and `packages` are paths inside."""

    python: str
    libraries: str
    packages: list[str]
    mounts: dict[str, str]
    """From each path outside to its path inside."""


def find_installation(*, hides_paths: bool) -> Installation:
    """Find the running Python and its packages, and choose where to mount them.

    With `hides_paths`, they are mounted under names that reveal nothing about the owner's folders.
    """
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    prefix = Path(sys.base_prefix).resolve()
    libraries = Path(sys.base_prefix, "lib").resolve()
    interpreter_paths = [python, libraries, Path(sysconfig.get_path("stdlib")).resolve()]
    # Of a virtual environment, mount only its packages: the folder around them may hold the user's files.
    installed = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    installed += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    packages = list(dict.fromkeys(Path(os.path.realpath(entry)) for entry in installed))
    # Python finds its library relative to its executable, so those two move together or not at all.
    can_move_python = all(path.is_relative_to(prefix) for path in interpreter_paths)

    def mount_point(path: Path) -> str:
        if not hides_paths or any(map(path.is_relative_to, _SYSTEM_FOLDERS)):
            return str(path)
        if can_move_python and path.is_relative_to(prefix):
            return str("/python" / path.relative_to(prefix))
        return f"/packages/{packages.index(path)}" if path in packages else str(path)

    mounts = {str(path): mount_point(path) for path in (*interpreter_paths, *packages)}
    return Installation(mount_point(python), mount_point(libraries), list(map(mount_point, packages)), mounts)


def _bubblewrap_command(grader: str, seconds: int, memory: int) -> list[str]:
    """Return the command that runs `server` with no network, and with nothing writable but /scratch."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise NodeError("bwrap is not on the PATH")
    # What the Python tool prints reaches workers.
    installation = find_installation(hides_paths=grader == "python")
    command = [
        bwrap,
        "--unshare-all",
        "--die-with-parent",
        "--new-session",
        "--as-pid-1",
        "--cap-drop",
        "ALL",
    ]
    if b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout:
        command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/scratch"]
    else:  # Before version 0.7, bubblewrap cannot limit the size of a tmpfs, so nothing is writable.
        command += ["--dir", "/scratch"]
    for outside, inside in ({path: path for path in _SYSTEM_LIBRARIES} | installation.mounts).items():
        command += ["--ro-bind-try", outside, inside]
    if installation.libraries not in installation.mounts:  # The folder has moved, and libpython with it.
        command += ["--setenv", "LD_LIBRARY_PATH", installation.libraries]
    command += ["--ro-bind", str(Path(__file__).parent), "/program/sandbox", "--chdir", "/scratch"]
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
    script = (
        f"import sys; sys.path += {[*installation.packages, '/program']!r}; "
        f"from sandbox.server import serve; serve({grader!r}, {seconds}, {memory})"
    )
    return [*command, installation.python, "-SPB", "-X", "utf8", "-c", script]
