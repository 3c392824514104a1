"""Tool calls in a reply: JSON with a name and arguments, as Hermes, Qwen and Llama write it."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_CALLS = 8
"""In one reply. Any more are passed over."""
_MAX_TRIES = 64

_START = re.compile(r'\{\s*"(name|arguments|parameters|type|id)"\s*:')
_TAG = "<tool_call>"
FORM = f'{_TAG}{{"name": NAME, "arguments": {{...}}}}</tool_call>'


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def instructions(tools: Sequence[str]) -> str:
    """For a model whose chat template knows nothing of tools."""
    return "\n".join(["You have these tools:", *tools, f"To call one, write {FORM}"])


def calls_in(reply: str) -> list[Call | None]:
    """None stands for a call that was begun and cannot be read."""
    calls, end, decoder = list[Call | None](), 0, json.JSONDecoder()
    for start in itertools.islice(_START.finditer(reply), _MAX_TRIES):
        if start.start() >= end and len(calls) < MAX_CALLS:
            try:
                found, stop = decoder.raw_decode(reply, start.start())
            except (ValueError, RecursionError):
                continue
            name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
            if isinstance(name, str) and isinstance(arguments, dict) and _is_shallow(arguments):
                calls.append(Call(name, arguments))
                end = stop
    return calls or [None] * (_TAG in reply)


def _is_shallow(value: Any, levels: int = 32) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels > 0 and all(_is_shallow(each, levels - 1) for each in inner)
