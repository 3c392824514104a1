"""Reads and encodes each source in `sys.argv` with 1 GiB of memory to spare, and prints what came of it."""

import json
import resource
import sys
from pathlib import Path

import psutil

from kit.episodes import DATE
from kit.models import tiny_tokenizer
from kit.tasks import opened, settings_for
from rollswarm.node import NodeError
from rollswarm.node.tasks.prompts import Prompts

SPARE = 1 << 30


def outcome(source):
    try:
        tasks = opened(Path(), source, count=0).listed
        Prompts(tiny_tokenizer(), settings_for(source).tasks, 4096, 8, DATE).check(tasks)
    except (NodeError, MemoryError) as error:
        return f"{type(error).__name__}: {error}"
    return "read"


if __name__ == "__main__":
    if any(source.startswith("hf:") for source in sys.argv):
        import datasets  # noqa: F401 (what it imports must not meet the limit)
    limit = psutil.Process().memory_info().data + SPARE
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    for source in sys.argv[1:]:
        print(json.dumps([source, outcome(source)]), flush=True)
