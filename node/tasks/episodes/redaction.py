"""A tool's error as the model reads it. Workers get that text in the next lease."""

import os
import re

from ....swarm.privacy import without_paths

_MAX_READ, _MAX_SHOWN = 4000, 300
"""Characters of a message."""
_URL = re.compile(
    r"""(?:\b[a-z][a-z0-9+.-]{0,30}://  # Whole,
    |(?<=url:\ )/|(?<=\(host=')         # or in two parts, as urllib3 writes one,
    |(?<![\w/])/[^\s'"?]*\?(?=\w+=))    # or from its path on.
    [^\s'"<>]*[^\s'"<>.,;:)]""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_MIN_SECRET = 8
"""Characters. A shorter value is a setting, such as TOKENIZERS_PARALLELISM."""


def describe_for_model(error: BaseException, known: str) -> str:
    """Give an exception's type and first line. It is redacted before it is cut, which could split a key."""
    lines, name = str(error).strip().splitlines(), type(error).__name__
    return f"{name}: {redacted(lines[0][:_MAX_READ], known)[:_MAX_SHOWN]}" if lines else name


def redacted(text: str, known: str) -> str:
    """Take the owner's URLs, folders and keys out of a message, but for those in `known`."""
    text = _URL.sub(lambda url: url[0] if url[0] in known else "<URL>", text)
    secrets = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET:
            text = text.replace(secret, "<secret>")
    # An address differs from run to run, and so would the episode.
    return without_paths(re.sub(r" at 0x[0-9a-f]+>", ">", text), known)
