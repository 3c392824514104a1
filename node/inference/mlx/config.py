"""Deciding whether a worker generates with MLX."""

import re
from importlib import metadata

import torch

from ...errors import NodeError
from ...extras import how_to_install

_OLDEST_VERSION = (0, 32)
"""In older ones, running out of GPU memory aborts the process."""


def installed_mlx_version() -> str | None:
    """Return the version of MLX that is installed, or None, without importing it."""
    try:
        return metadata.version("mlx")
    except metadata.PackageNotFoundError:
        return None


def should_use_mlx(engine: str, device: torch.device) -> bool:
    """Return whether to generate with MLX, given `--engine` and the device.

    "auto" uses it on Apple's GPU if a supported version is installed. Raises NodeError if the flag demands
    MLX and there is none.
    """
    version = installed_mlx_version()
    if engine != "mlx":
        return engine == "auto" and device.type == "mps" and _is_supported(version)
    if not _is_supported(version):
        major, minor = _OLDEST_VERSION
        raise NodeError(
            f"--engine mlx needs MLX {major}.{minor} or newer, and {version or 'none'} is installed. "
            + how_to_install("mlx")
        )
    return True


def _is_supported(version: str | None) -> bool:
    numbers = re.findall(r"\d+", version or "")
    return tuple(map(int, numbers[:2])) >= _OLDEST_VERSION
