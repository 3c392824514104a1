"""Uploading an export to a model repository on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..errors import NodeError, describe_error

_LOADED_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "pytorch_model*.bin.index.json"),
    *("adapter_config.json", "adapter_model.bin", "config.json", "generation_config.json"),
    *("tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.*", "additional_chat_templates/*"),
)
"""What `from_pretrained` or vLLM would read. One that an earlier upload left could shadow a new file."""

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class Upload:
    """What an upload did."""

    url: str
    removed: list[str]
    """The model's and the tokenizer's earlier files that the commit deleted. The history keeps them."""


@dataclass(frozen=True)
class HubRepo:
    """A model repository that exists, and that the user's token may write to."""

    id: str
    url: str
    is_public: bool

    @classmethod
    def open(cls, name: str, *, public: bool) -> Self:
        """Find or create the repository `name`, and check our access. It never changes a visibility.

        Raises NodeError if there is no token or no access, or if the visibility is not the one asked for.
        """
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise NodeError(
                f"{name[:200]!r} is not a repository's id. Write it as NAME or OWNER/NAME, with letters, "
                "digits, and - _ . between them."
            ) from None
        with _hub(name) as hub:
            url = hub.create_repo(name, private=not public, exist_ok=True)
            hub.auth_check(url.repo_id, write=True)
            repo = cls(url.repo_id, str(url), public)
            repo._require_visibility(hub.model_info(repo.id).private)
        return repo

    def upload(self, folder: Path, files: list[str], message: str) -> Upload:
        """Replace the repository's model with `files` of `folder`, in one commit. Raises NodeError."""
        with _hub(self.id) as hub:
            info = hub.model_info(self.id)
            self._require_visibility(info.private)
            present = (sibling.rfilename for sibling in info.siblings or ())
            stale = sorted(name for name in present if name not in files and _is_loaded(name))
            operations = [
                *(CommitOperationDelete(name, is_folder=False) for name in stale),
                *(CommitOperationAdd(name, folder / name) for name in files),
            ]
            # With a parent, the hub refuses the commit if another upload came between.
            hub.create_commit(self.id, operations, commit_message=message, parent_commit=info.sha)
        return Upload(self.url, stale)

    def _require_visibility(self, is_private: bool | None) -> None:
        if not is_private and not self.is_public:
            raise NodeError(
                f"{self.id} is a public repository. Add --public to publish there, or name another."
            )
        if is_private and self.is_public:
            raise NodeError(
                f"{self.id} is a private repository. Leave out --public, or make it public in its settings."
            )


def _is_loaded(name: str) -> bool:
    """Return whether a file is among `_LOADED_FILES`. One in another folder, such as a checkpoint, is not."""
    depth = len(PurePosixPath(name).parts)
    return any(fnmatchcase(name, pattern) and depth == pattern.count("/") + 1 for pattern in _LOADED_FILES)


@contextmanager
def _hub(repo: str) -> Iterator[HfApi]:
    """Yield a client with the user's token. Any failure becomes a NodeError that does not hold the token."""
    token = None
    try:
        token = get_token()
        if not token:
            raise NodeError(f"There is no Hugging Face token to upload {repo} with. {_LOG_IN}")
        if not (token.isascii() and token.isprintable()):  # The HTTP library would quote it in its error.
            raise NodeError(f"The Hugging Face token has characters that no token has. {_LOG_IN}")
        yield HfApi(token=True, library_name="rollswarm")
    except NodeError:
        raise
    except Exception as error:  # The client, its HTTP library and hf_xet share no base class.
        message = _explain(error, repo)
        raise NodeError(message.replace(token, "(the token)") if token else message) from None


def _explain(error: Exception, repo: str) -> str:
    if not isinstance(error, HfHubHTTPError):
        return f"The upload to {repo} failed: {describe_error(error)}"
    status = error.response.status_code
    if status == HTTPStatus.UNAUTHORIZED:
        return f"The hub does not accept your Hugging Face token. {_LOG_IN}"
    if status == HTTPStatus.PRECONDITION_FAILED:
        return f"{repo} changed during the upload, and was left as it is. Try again."
    reason = f"{status}: {error.server_message}" if error.server_message else str(status)
    if status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return f"The hub does not let your token write to {repo} ({reason}). Check the name. {_LOG_IN}"
    return f"The hub refused the upload to {repo} ({reason})."
