"""Deciding whether a worker generates with vLLM, and on which GPUs."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from ...errors import NodeError
from ...extras import how_to_install

_ENGINES = ("auto", "transformers", "vllm", "mlx")
_SUPPORTED_MINORS = range(33, 36)
"""The N of each vLLM 0.N that we support. The interfaces that we use are internal to vLLM, and change."""


@dataclass(frozen=True)
class VllmConfig:
    """Where vLLM runs, and how much GPU memory it may use."""

    device: torch.device
    folder: Path
    """The folder for the files that vLLM reads: the model's config and an adapter."""
    gpus: int = 1
    """The tensor-parallel size. The GPUs are consecutive, starting at `device`."""
    memory: int | None = None
    """The most bytes to take on each GPU, or None for all that is free."""

    @property
    def device_indices(self) -> list[int]:
        """The CUDA indices of the GPUs to use."""
        return [self.device.index + offset for offset in range(self.gpus)]

    def allowance(self, free: int) -> int:
        """Return how many bytes vLLM may take on a GPU that has `free` bytes left."""
        return free if self.memory is None else min(free, self.memory)


def installed_vllm_version() -> str | None:
    """Return the version of vLLM that is installed, or None, without importing it."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def should_use_vllm(engine: str, device: torch.device, gpus: int) -> bool:
    """Return whether to generate with vLLM, given `--engine`, the device and `--tensor-parallel`.

    "auto" uses it on CUDA if a supported version is installed. Raises NodeError if the flags demand vLLM and
    it cannot be used.
    """
    version = installed_vllm_version()
    gpu_count = torch.cuda.device_count()
    if engine not in _ENGINES:
        raise NodeError(f"There is no engine {engine!r}. Choose from: {', '.join(_ENGINES)}.")
    if engine not in ("auto", "vllm") and gpus > 1:
        raise NodeError(f"--tensor-parallel needs vLLM. Leave it out, or leave out --engine {engine}.")
    if engine != "vllm" and gpus == 1:
        return engine == "auto" and device.type == "cuda" and _is_supported(version)
    flag = "--engine vllm" if engine == "vllm" else "--tensor-parallel"
    if not _is_supported(version):
        raise NodeError(
            f"{flag} needs vLLM 0.{_SUPPORTED_MINORS[0]} to 0.{_SUPPORTED_MINORS[-1]}, and "
            f"{version or 'none'} is installed. " + how_to_install("vllm")
        )
    if device.type == "mps":
        raise NodeError(f"{flag} does not work on mps. Leave it out.")
    if device.type == "cuda" and device.index + gpus > gpu_count:
        raise NodeError(
            f"--tensor-parallel {gpus} takes the GPUs from {device} to cuda:{device.index + gpus - 1}, "
            f"and this machine has {gpu_count}. Lower it, or start from another --device."
        )
    return True


def _is_supported(version: str | None) -> bool:
    return any(f"{version}.".startswith(f"0.{minor}.") for minor in _SUPPORTED_MINORS)
