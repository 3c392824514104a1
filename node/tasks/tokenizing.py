"""Calls the tokenizer from any thread."""

import threading
from typing import Any

_lock = threading.Lock()
"""transformers keeps a call's options on the tokenizer, where another thread's call would pick them up."""


def tokenize(
    tokenizer: Any, text: str, *, add_special_tokens: bool = False, split_special_tokens: bool = False
) -> list[int]:
    """Encode a text. With `split_special_tokens`, a special token in it is encoded as plain text."""
    options = {"split_special_tokens": True} if split_special_tokens else {}
    encodable = text.encode(errors="replace").decode()  # JSON can carry half of a surrogate pair.
    with _lock:
        return tokenizer.encode(encodable, add_special_tokens=add_special_tokens, verbose=False, **options)
