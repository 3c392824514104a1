"""Where a sandbox finds the trainer's Python and its packages."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

_SYSTEM = ("/usr", "/nix/store")


@dataclass(frozen=True)
class Installation:
    """Python's files. `python`, `libraries` and `packages` are paths inside the sandbox."""

    python: str
    libraries: str
    packages: list[str]
    mounts: dict[str, str]
    """From each path outside to its path inside."""


def find_installation(*, hides_paths: bool) -> Installation:
    """With `hides_paths`, it is mounted under names that say nothing of the owner's folders."""
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    prefix, libraries = Path(sys.base_prefix).resolve(), Path(sys.base_prefix, "lib").resolve()
    own = [python, libraries, Path(sysconfig.get_path("stdlib")).resolve()]
    # Of a virtual environment only its packages: the folder around them may be the user's own.
    installed = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    installed += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    packages = list(dict.fromkeys(Path(os.path.realpath(entry)) for entry in installed))
    # Python finds its library from its own place, so those two move together or not at all.
    can_move_python = all(path.is_relative_to(prefix) for path in own)

    def inside(path: Path) -> str:
        if not hides_paths or any(map(path.is_relative_to, _SYSTEM)):
            return str(path)
        if can_move_python and path.is_relative_to(prefix):
            return str("/python" / path.relative_to(prefix))
        return f"/packages/{packages.index(path)}" if path in packages else str(path)

    mounts = {str(path): inside(path) for path in (*own, *packages)}
    return Installation(inside(python), inside(libraries), list(map(inside, packages)), mounts)
