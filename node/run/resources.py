"""The user's limits, and estimates of the disk and traffic that a run needs. For memory, see `planning`."""

import os
import re
import shutil
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ByteSize, TypeAdapter, ValidationError

from ...swarm.wire import MIB
from .folder import LOG_DISK, Run
from .manifest import ModelInfo

GIB = 1 << 30
LIBRARY_MEMORY = 3 * GIB // 4
"""The memory that Python, torch and the libp2p daemon take."""
LEDGER_DISK = 2 * GIB
"""The disk space for the ledger, metrics.jsonl, the manifest and the log."""

TYPICAL_PATCH_SHARE = 1 / 50
"""A patch's size as a share of the model's, for a run that has no steps yet."""
_TYPICAL_STEP_SECONDS = 60.0
_RECENT_STEPS = 10
_SECONDS_PER_DAY = 86_400
_ADAPTERS_KEPT = 52
"""Two snapshots and, by default, the 50 patches between them. Each is as large as the adapter."""


@dataclass(frozen=True)
class ResourceLimits:
    """The limits that the user has set, in bytes. `upload` is in bytes a second."""

    memory: int | None = None
    gpu_memory: int | None = None
    disk: int | None = None
    upload: int | None = None
    memory_share: int | None = None
    """A local worker's part of its device's memory. It plans for that, but a long prompt may take more."""


@dataclass(frozen=True)
class ResourceEstimate:
    """The disk space that a run needs, in bytes, from the sizes of its model, tokenizer and adapter."""

    model: int
    tokenizer: int
    adapter: int = 0

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        """Build the estimate for a manifest's model."""
        return cls(model.weights.size, model.tokenizer.size, model.adapter.start.size if model.adapter else 0)

    @property
    def version(self) -> int:
        """The size of a snapshot."""
        return self.adapter or self.model

    @property
    def checkpoint(self) -> int:
        """The size of a checkpoint: the master weights and AdamW's two moments, in float32."""
        return 3 * (self.adapter or 2 * self.model)

    @property
    def largest_patch(self) -> int:
        """An upper bound on a patch's size. One that changes every value takes three quarters of this."""
        return 4 * self.version + 16 * MIB

    @property
    def shards(self) -> int:
        """The disk space for a worker's shards, beyond which it deletes the oldest."""
        history = min(_ADAPTERS_KEPT * self.adapter, 4 * self.model) or self.model
        return self.model + history + self.tokenizer + self.largest_patch

    @property
    def disk(self) -> int:
        """The most disk space that a worker uses."""
        return self.shards + LEDGER_DISK

    @property
    def least_disk(self) -> int:
        """The least disk space in which a worker can run.

        That is a snapshot, the next one while it is written, some patches, and the base model of an adapter.
        """
        weights = self.model + 8 * self.adapter if self.adapter else 5 * self.model // 2
        return weights + self.tokenizer + LOG_DISK + 2 * MIB

    def disk_shortfall(self, limits: ResourceLimits, folder: Path, to_download: int) -> str:
        """Return a message if the run cannot fit on disk, or else an empty string."""
        if limits.disk is not None and self.least_disk > limits.disk:
            least = format_size(self.least_disk)
            most = format_size(limits.disk)
            return f"The run takes at least {least} of disk, and --max-disk allows {most}."
        free = free_disk(folder)
        if to_download > free:
            return (
                f"The run's model takes {format_size(to_download)} of disk, and {folder} has "
                f"{format_size(free)} free. Make room, or name another --home."
            )
        return ""


def daily_traffic(run: Run) -> int:
    """Estimate the bytes that following the run downloads in a day, at the pace of its last steps."""
    state = run.state
    estimate = ResourceEstimate.of(run.manifest.model)
    first_step = max(state.step + 1 - _RECENT_STEPS, 1)
    commits = [run.ledger.commit_of(step) for step in range(first_step, state.step + 1)]
    sizes = [len(commit.encode()) + (commit.patch.size if commit.patch else 0) for commit in commits]
    durations = [commit.metrics.get("seconds", _TYPICAL_STEP_SECONDS) for commit in commits]
    if not commits:
        sizes = [estimate.adapter or TYPICAL_PATCH_SHARE * estimate.model]
        durations = [_TYPICAL_STEP_SECONDS]
    steps_per_day = _SECONDS_PER_DAY / max(statistics.median(durations), 0.01)
    steps_left = state.recipe.training.steps - max(state.step, 0)
    return int(statistics.fmean(sizes) * min(steps_per_day, steps_left))


def total_memory() -> int:
    """Return the machine's memory in bytes, or its container's limit if that is lower."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def free_disk(folder: Path) -> int:
    """Return the free bytes on the disk that holds `folder`, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def format_size(size: float) -> str:
    """Format a number of bytes to three significant digits, as in "5.79 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def parse_amount(text: str) -> int:
    """Parse a size such as 8GB, 500MiB or 20Mbit, with or without /s, into bytes. Raises ValueError."""
    bare = text.strip().removesuffix("/s")
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]{1,9})? ?[A-Za-z]+", bare):  # The unit is required.
        with suppress(ValidationError):
            size = int(TypeAdapter(ByteSize).validate_python(bare))
            if size:
                return size
    raise ValueError(f"{text[:40]!r} is not an amount. Give a number and a unit, as in 8GB, 500MB or 20Mbit")
