"""Check that the pinned versions can be installed on each platform and Python that users have.

uv resolves the pins once for all platforms, and then picks each target's wheels in a dry run.
Nothing is installed, so it makes no difference which build of torch this machine has.

    python .ci/check_pins.py [CONSTRAINTS]
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# docs/guides/volunteering.md states these as the oldest glibc and macOS.
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin")
OLDEST_MACOS = "14.0"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")

# These publish no wheel, and every other package must have one.
# Only pycosat, which the extra `gym` brings, needs a compiler.
SOURCE_ONLY = ("cellpylib", "prefetch-generator", "pycosat", "python-baseconv", "varint", "zss")

# On Linux only the tests need MLX, whose wheels there need glibc 2.35. It is checked for macOS alone.
NOT_FOR_LINUX_USERS = ("mlx", "mlx-cpu")


def run_uv(*arguments: str) -> bool:
    """Run `uv pip`, and return whether it succeeded. It prints its own errors."""
    command = [sys.executable, "-m", "uv", "pip", *arguments, "--quiet", f"--python={sys.executable}"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL).returncode == 0


def resolve(constraints: Path, lock: Path, left_out: tuple[str, ...] = ()) -> bool:
    """Write every package that any platform needs to `lock`. Return False if the pins conflict."""
    return run_uv(
        "compile",
        "pyproject.toml",
        # It includes every extra for users but vllm, so each smaller install resolves if this one does.
        "--extra=dev",
        f"--constraint={constraints}",
        "--universal",
        f"--python-version={PYTHONS[0]}",
        f"--output-file={lock}",
        *(f"--no-emit-package={package}" for package in left_out),
    )


def has_wheels(lock: Path, platform: str, python: str) -> bool:
    """Return whether each package that this target needs has a wheel for it, or is in SOURCE_ONLY."""
    return run_uv(
        "install",
        "--dry-run",
        "--offline",
        f"--requirement={lock}",
        f"--target={lock.parent / 'empty'}",
        f"--python-platform={platform}",
        f"--python-version={python}",
        "--only-binary=:all:",
        *(f"--no-binary={package}" for package in SOURCE_ONLY),
    )


def main() -> int:
    """Print a line for each target, and return 1 if any of them failed."""
    constraints = Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "constraints.txt"
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        lock = Path(folder, "pylock.toml")
        linux_lock = Path(folder, "pylock.linux.toml")
        if not (resolve(constraints, lock) and resolve(constraints, linux_lock, NOT_FOR_LINUX_USERS)):
            print(f"FAILED: {constraints.name} does not resolve.")
            return 1
        for platform, python in itertools.product(PLATFORMS, PYTHONS):
            if has_wheels(linux_lock if "linux" in platform else lock, platform, python):
                print(f"ok: {platform}, Python {python}", flush=True)
            else:
                print(f"FAILED: {platform}, Python {python}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
