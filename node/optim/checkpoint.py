"""Checkpoints of the optimizer: when to save one, their files, and which to resume from.

A checkpoint is a safetensors file with a hash of its content, so it is either whole or not used. Every step's
patch and batch are on disk anyway, so all that a checkpoint does is to shorten the replay after a restart.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...swarm.files import atomic_write, remove_drafts
from ..errors import NodeError, describe_error
from ..recipe import Training

FORMAT = 1
KEPT_CHECKPOINTS = 2
"""How many checkpoints stay on disk."""
MIN_REPLAY_TO_SAVE_RATIO = 20
"""A checkpoint waits until the replay that it spares would take this many times as long as saving it."""
CHEAP_SAVE_SECONDS = 1.0
"""A checkpoint that is saved as quickly as this never waits."""
MAX_CHECKPOINT_GAP = 200
"""The most steps between two checkpoints, by default. The batches since the older one stay on disk."""

_DEFAULT_EVERY = Training().checkpoint_every
_SET_ASIDE_STEM = re.compile(r"([0-9]+)\.aside-[0-9]+")


def max_checkpoint_gap(training: Training, limit: int = MAX_CHECKPOINT_GAP) -> int:
    """Work out the most steps between two checkpoints. Any `checkpoint_every` but the default is exact."""
    every = training.checkpoint_every
    return limit - limit % every if every == _DEFAULT_EVERY else every


def is_checkpoint_due(
    training: Training,
    step: int,
    last_saved: int,
    save_seconds: float,
    replay_seconds: Callable[[int], float],
    limit: int = MAX_CHECKPOINT_GAP,
) -> bool:
    """Decide whether to save after `step`. `replay_seconds` gives the time that replaying one step takes."""
    if step == training.steps:
        return True
    if step % training.checkpoint_every:
        return False
    cannot_wait = step + training.checkpoint_every - last_saved > max_checkpoint_gap(training, limit)
    if cannot_wait or save_seconds <= CHEAP_SAVE_SECONDS:
        return True
    return (
        sum(map(replay_seconds, range(last_saved + 1, step + 1))) >= MIN_REPLAY_TO_SAVE_RATIO * save_seconds
    )


class BadCheckpoint(NodeError):
    """A checkpoint could not be written or read. The ledger's batches can stand in for it."""


class Checkpoints:
    """The checkpoint files in one folder, each named for its step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint in use, the newest first."""
        stems = (path.stem for path in self.folder.glob("*.safetensors"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        """Write the checkpoint of `step`, and delete old ones. Raises BadCheckpoint."""
        self.save_streaming(step, {name: tensor.shape for name, tensor in state.items()}, state.__getitem__)

    def save_streaming(
        self, step: int, shapes: Mapping[str, torch.Size], get_tensor: Callable[[str], Tensor]
    ) -> None:
        """Write a checkpoint one float32 tensor at a time, so that host memory never holds a copy of it all.

        The safetensors library cannot write a file in this way.
        """
        digest = hashlib.sha256()
        with self._saving(step) as draft, draft.open("wb") as file:
            file.seek(len(_header(shapes, digest)))  # The header holds the hash, so it is written last.
            for name in sorted(shapes):
                file.write(_hash_tensor(digest, name, get_tensor(name)))
            file.seek(0)
            file.write(_header(shapes, digest))

    def load(self, step: int, device: torch.device) -> dict[str, Tensor]:
        """Read the checkpoint of `step` onto a device. Raises BadCheckpoint."""
        return {name: tensor.to(device, copy=True) for name, tensor in self.load_streaming(step)}

    def load_streaming(self, step: int) -> Iterator[tuple[str, Tensor]]:
        """Yield a checkpoint's tensors by name, as views of the file.

        The hash is checked after the last one, and may raise BadCheckpoint, so trust none until then.
        """
        digest = hashlib.sha256()
        try:
            with safe_open(self._path(step), "pt") as file:
                metadata = file.metadata() or {}
                if int(metadata.get("format", FORMAT)) > FORMAT:
                    raise NodeError(
                        f"{self._path(step)} has a newer format than {FORMAT}. Upgrade rollswarm."
                    )
                for name in sorted(file.keys()):
                    tensor = file.get_tensor(name)
                    _hash_tensor(digest, name, tensor)
                    yield name, tensor
            if digest.hexdigest() != metadata.get("sha256"):
                raise ValueError("its content does not match its hash")
        except (OSError, ValueError, SafetensorError) as error:
            raise BadCheckpoint(
                f"The checkpoint of step {step} is damaged ({describe_error(error)})."
            ) from None

    def set_aside(self, step: int) -> Path:
        """Rename a checkpoint that does not match the ledger, and return its new path.

        There it is never deleted or overwritten, and does not push out the checkpoints that do match.
        """
        paths = (self.folder / f"{step}.aside-{number}.safetensors" for number in itertools.count(1))
        return self._path(step).rename(next(path for path in paths if not path.exists()))

    def list_set_aside(self) -> list[tuple[int, Path]]:
        """List the checkpoints that were set aside, with their steps, the newest first."""
        matches = ((_SET_ASIDE_STEM.fullmatch(path.stem), path) for path in self.folder.glob("*.safetensors"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def reinstate(self, step: int, path: Path) -> None:
        """Undo `set_aside`. No other checkpoint of that step may be in use."""
        path.rename(self._path(step))

    def size_in_use(self) -> int:
        """Add up the bytes of the checkpoints that are in use."""
        return sum(self._path(step).stat().st_size for step in self.steps())

    def size_aside(self) -> int:
        """Add up the bytes of the checkpoints that were set aside, by this release or by 0.1."""
        unused = (path for path in self.folder.glob("*.safetensors") if not path.stem.isdecimal())
        return sum(path.stat().st_size for path in unused)

    @contextmanager
    def _saving(self, step: int) -> Iterator[Path]:
        """Give a temporary path that becomes the checkpoint of `step`, and then delete older ones."""
        try:
            self.folder.mkdir(exist_ok=True)
            with atomic_write(self._path(step)) as draft:
                yield draft
        except OSError as error:
            raise BadCheckpoint(
                f"The checkpoint of step {step} was not saved ({describe_error(error)})."
            ) from None
        for old_step in self.steps()[KEPT_CHECKPOINTS:]:
            self._path(old_step).unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"{step}.safetensors"


def load_newest(
    checkpoints: Checkpoints,
    origin: int,
    last: int,
    try_load: Callable[[int], bool],
    warn: Callable[[str], None],
) -> int | None:
    """Load the newest usable checkpoint after step `origin` and up to step `last`, and return its step.

    `try_load` loads the checkpoint of a step, and returns whether its weights are the ledger's. Those of
    another history are set aside. Returns None if no checkpoint is usable.
    """

    def set_aside(step: int, reason: str) -> None:
        path = checkpoints.set_aside(step)
        warn(f"The checkpoint of step {step} {reason}. It is kept as {path}, until you delete it.")

    if remove_drafts(checkpoints.folder):
        warn("A checkpoint was left half written. Using the one before it.")
    for step in checkpoints.steps():
        if step > last:
            set_aside(step, f"is ahead of the ledger, which ends at step {last}")

    in_use = [step for step in checkpoints.steps() if step > origin]
    for step, path in checkpoints.list_set_aside():
        if max([origin, *in_use]) < step <= last:  # The ledger has since come that far.
            checkpoints.reinstate(step, path)
            with suppress(BadCheckpoint):
                if try_load(step):
                    return step
            checkpoints.set_aside(step)

    for step in in_use:
        try:
            if try_load(step):
                return step
            set_aside(step, "has other weights than the ledger's version of that step")
        except BadCheckpoint as error:
            warn(f"{error} Using the one before it.")
    return None


def _hash_tensor(digest: "hashlib._Hash", name: str, tensor: Tensor) -> memoryview:
    """Add a tensor to the hash, and return its bytes. Tensors are hashed in the order of their names."""
    data = tensor.cpu().reshape(-1).numpy().data
    digest.update(name.encode())
    digest.update(data)
    return data


def _metadata(digest: "hashlib._Hash") -> dict[str, str]:
    return {"format": str(FORMAT), "sha256": digest.hexdigest()}


def _header(shapes: Mapping[str, torch.Size], digest: "hashlib._Hash") -> bytes:
    """Build a safetensors header for tensors in the order of their names. Any digest gives one length."""
    entries: dict[str, object] = {"__metadata__": _metadata(digest)}
    start = 0
    for name, shape in sorted(shapes.items()):
        end = start + torch.float32.itemsize * shape.numel()
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # The format aligns the tensors to 8 bytes.
    return len(text).to_bytes(8, "little") + text
