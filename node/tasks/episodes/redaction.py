"""Removing the owner's URLs, paths and keys from a tool's error.

The model reads the error, so workers get its text in the next lease.
"""

import os
import re

from ....swarm.privacy import without_paths

_MAX_SCANNED_CHARACTERS = 4000
_MAX_SHOWN_CHARACTERS = 300
_URL = re.compile(
    r"""(?:\b[a-z][a-z0-9+.-]{0,30}://  # A URL: whole,
    |(?<=url:\ )/|(?<=\(host=')         # or in two parts, as urllib3 writes one,
    |(?<![\w/])/[^\s'"?]*\?(?=\w+=))    # or from its path on.
    [^\s'"<>]*[^\s'"<>.,;:)]""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8
"""A variable with a shorter value is a setting, such as TOKENIZERS_PARALLELISM."""


def describe_for_model(error: BaseException, known: str) -> str:
    """Return an exception's type and first line, redacted as by `redact`."""
    name = type(error).__name__
    lines = str(error).strip().splitlines()
    if not lines:
        return name
    return f"{name}: {redact_and_shorten(lines[0], known)}"


def redact_and_shorten(message: str, known: str) -> str:
    """Return the start of an error's message, redacted as by `redact`."""
    # Redact it before shortening it, which could split a key.
    return redact(message[:_MAX_SCANNED_CHARACTERS], known)[:_MAX_SHOWN_CHARACTERS]


def redact(text: str, known: str) -> str:
    """Remove the owner's URLs, folders and keys from a message.

    URLs and paths that appear in `known`, a text that the model already has, are kept.
    """
    text = _URL.sub(lambda url: url[0] if url[0] in known else "<URL>", text)
    secrets = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "<secret>")
    # A memory address differs from run to run, and so would the episode.
    return without_paths(re.sub(r" at 0x[0-9a-f]+>", ">", text), known)
