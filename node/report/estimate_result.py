"""The result of `rollswarm estimate`. All sizes are in bytes."""

from dataclasses import dataclass

from ..run.resources import format_size
from .format import align_columns, printable

_ROWS = {
    "gpu_memory": "GPU memory, at least",
    "host_memory": "  with host memory",
    "cpu_memory": "memory on a CPU, at least",
    "memory_here": "memory that it takes here",
    "disk": "disk at the last step",
    "first_download": "first download",
    "download_per_step": "download in a step",
    "upload_per_step": "upload in a step",
}


@dataclass(frozen=True)
class RoleEstimate:
    """What one role takes. It runs in the least memory that is given here, and faster in more."""

    role: str
    gpu_memory: int
    host_memory: int
    """The host memory that goes with `gpu_memory`."""
    cpu_memory: int
    """The memory without a GPU."""
    memory_here: int | None
    """What it takes on this machine's device, with the fastest choices that fit. None if none does."""
    disk: int
    first_download: int
    download_per_step: int
    upload_per_step: int


@dataclass(frozen=True)
class EstimateResult:
    """A run's needs. `str()` gives the report that the command prints."""

    model: str
    weights: int
    adapter_weights: int
    prompt_tokens: int
    completion_tokens: int
    steps: int
    roles: list[RoleEstimate]
    device: str
    shortfall: str | None
    """Why `rollswarm train` would refuse the run on this machine, and what would fit."""
    choices: list[str]
    """How a trainer would save memory on this machine."""

    def __str__(self) -> str:
        adapter = f", and an adapter of {self.adapter_weights:,}" if self.adapter_weights else ""
        table = [["", *(role.role for role in self.roles)]]
        for field, label in _ROWS.items():
            sizes = [getattr(role, field) for role in self.roles]
            table.append([label, *("does not fit" if size is None else format_size(size) for size in sizes)])
        verdict = self.shortfall or f"It fits{', with ' if self.choices else ''}{' and '.join(self.choices)}."
        return "\n".join(
            [
                f"{printable(self.model)}: {self.weights:,} weights{adapter}.",
                f"For {self.steps:,} steps, with prompts of {self.prompt_tokens:,} tokens and completions of "
                f"{self.completion_tokens:,}:",
                "",
                *align_columns(table),
                "",
                f"On this machine ({self.device}): {verdict}",
            ]
        )
