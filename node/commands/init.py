"""`rollswarm init`: writing a run file, a reward and tasks that work as they are, for the user to edit."""

import json
from pathlib import Path

from ..errors import NodeError
from ..tasks.sources.arithmetic import Arithmetic

_RUN_FILE = """\
# Try it with `rollswarm check run.toml`, then start it with `rollswarm train run.toml --dir run`.
# docs/reference/config.md lists every setting.

# name = "Arithmetic"  # Volunteers see the run's name and description before they join.
# description = "Teaches a small model to answer arithmetic questions briefly."

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A hub id or a folder.

[tasks]
source = "tasks.jsonl"  # Or JSON, CSV, TSV, Parquet, "hf:NAME", "gym:NAME", "FILE.py:GENERATOR".
system = "Answer briefly."
# prompt = "{context} {question}"  # If the prompt's column has an unusual name, or there are several.

[[rewards]]
use = "rewards.py:correct"  # A TRL or verl function, or a built-in one such as "builtin:number".

[sampling]
group_size = 8
max_tokens = 16  # Enough for these tasks. Most need far more.

[training]
steps = 20
groups_per_step = 8
# learning_rate = 1e-5  # The default is 1e-5 for the whole model and 1e-4 with [lora].

[eval]
every = 10

# [lora]  # Train only a LoRA adapter. This cannot change once the run has started.
# rank = 16
"""

_REWARDS = '''\
"""Reward functions, as in TRL: each takes lists with an item for each completion, and returns the scores.

Every column of the tasks is passed as a keyword argument; here that is `answer`. `completions` holds each
whole reply. `final_answers` holds the text after any reasoning, or None if the reasoning never ends.
A score of None leaves that completion unscored. See docs/guides/rewards.md.
"""

import re


def correct(final_answers, completion_stopped, answer, **kwargs):
    """Score 1 if the model finished, and its last number is the answer."""
    scores = []
    for text, stopped, expected in zip(final_answers, completion_stopped, answer, strict=True):
        numbers = re.findall(r"-?\\d+(?:\\.\\d+)?", text or "")
        scores.append(float(stopped and bool(numbers) and float(numbers[-1]) == float(expected)))
    return scores
'''

_GENERATED_TASKS = 3000
"""How many arithmetic tasks are generated. Duplicates among them are dropped."""


def write_starter(folder: Path) -> list[Path]:
    """Write the starter files into `folder`, and return their paths, the run file first.

    Raises NodeError, and writes nothing, if any of them exists.
    """
    rows = (next(Arithmetic().for_training(0, position)) for position in range(_GENERATED_TASKS))
    unique_lines = dict.fromkeys(json.dumps(row) + "\n" for row in rows)
    files = {
        folder / "run.toml": _RUN_FILE,
        folder / "rewards.py": _REWARDS,
        folder / "tasks.jsonl": "".join(unique_lines),
    }
    if existing := [path.name for path in files if path.exists() or path.is_symlink()]:
        raise NodeError(f"{folder} has {' and '.join(existing)} already. Name another folder.")
    if folder.is_file():
        raise NodeError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)
