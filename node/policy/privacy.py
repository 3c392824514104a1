"""Taking paths out of the JSON that transformers saves, where any tool may have left one."""

import json
import re
from typing import Any

_NAMES_A_PLACE = ("name_or_path", "_file", "_dir")
_HOLDS_TEXT = ("token", "tokens", "tokens_decoder", "chat_template", "stop_strings")
"""Endings of keys whose values the model reads or writes, and which may look like anything."""
_PATH = re.compile(r"(~[\w.-]*|\.\.|[A-Za-z]:)?[/\\][^/\\\n]+[/\\][^\n]*")


def without_path_settings(text: str) -> str:
    """Drop each setting that holds a path from a JSON object. One that has none stays byte for byte."""
    settings = json.loads(text)
    kept = _without_paths(settings)
    return text if kept == settings else json.dumps(kept, indent=2) + "\n"


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: setting if key.endswith(_HOLDS_TEXT) else _without_paths(setting)
        for key, setting in value.items()
        if key.endswith(_HOLDS_TEXT) or not _holds_path(key, setting)
    }


def _holds_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_holds_path(key, item) for item in value)
    return isinstance(value, str) and (key.endswith(_NAMES_A_PLACE) or bool(_PATH.fullmatch(value)))
