"""Finding, downloading and hashing the files of `builtin:reward_model`, in the trainer's process."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

from ....swarm.wire import derive
from ...config.paths import locate
from ...errors import NodeError, TransientError, describe_error

_PATTERNS = (
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
)
"""The files that decide a model's scores. No other is downloaded, so neither code nor a pickle is."""


@dataclass(frozen=True)
class ModelFiles:
    """The files of a reward model, as they were when they were hashed."""

    name: str
    """The hub id or the folder, as the run file gives it."""
    folder: Path
    digest: bytes
    """A hash of their names and contents, which is the same for a hub id and for a copy in a folder."""
    stamps: dict[str, tuple[int, int]]
    """The size and the modification time of each."""

    @classmethod
    def find(cls, name: str, revision: str | None, relative_to: Path) -> Self:
        """Hash a model's files, after downloading them if `name` is a hub id. Raises NodeError."""
        folder = locate(name, relative_to).absolute()
        if not folder.is_dir():
            if name.startswith((".", "/", "~")):
                raise NodeError(f'builtin:reward_model cannot load "{name}": there is no folder {folder}.')
            folder = _download(name, revision)
        elif revision:
            raise NodeError(
                f'builtin:reward_model: "{name}" is a folder, so it has no revision. Remove that.'
            )
        stamps = _stamps(folder)
        if (folder / "adapter_config.json").exists():
            raise NodeError(f'builtin:reward_model: "{name}" is a peft adapter. Merge it into its model.')
        if "config.json" not in stamps or not any(file.endswith(".safetensors") for file in stamps):
            raise NodeError(
                f'builtin:reward_model needs config.json and weights in safetensors, and "{name}" does not '
                "have both. If you trust its files, load it with transformers and use save_pretrained."
            )
        return cls(name, folder, derive(*(derive(file, _sha256(folder / file)) for file in stamps)), stamps)

    def require_unchanged(self) -> None:
        """Raise NodeError if the files are no longer those that were hashed."""
        if _stamps(self.folder) != self.stamps:
            raise NodeError(f'finds that the files of "{self.name}" have changed. Start the trainer again.')


def _download(name: str, revision: str | None) -> Path:
    """Return the folder of a hub model in the hub's cache. Without a network, it is the cached revision."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(_PATTERNS)))
    except Exception as error:
        is_mistake = isinstance(
            error, errors.HFValidationError | errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        )
        at_revision = f' at revision "{revision}"' if revision else ""
        raise (NodeError if is_mistake else TransientError)(
            f'builtin:reward_model cannot download "{name}"{at_revision} ({describe_error(error)}). Name a '
            "sequence classifier by its hub id, or by a folder beside the run file."
        ) from None


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    stamps = {}
    for path in sorted(folder.glob("*")):
        if path.is_file() and any(fnmatch(path.name, pattern) for pattern in _PATTERNS):
            status = path.stat()
            stamps[path.name] = (status.st_size, status.st_mtime_ns)
    return stamps


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
