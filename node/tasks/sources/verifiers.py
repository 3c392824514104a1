"""The rows of "verifiers:ID", which a child process reads from the task set."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from ....swarm.wire import derive
from ..episodes.agents.options import parse_options
from ..episodes.agents.verifiers_env import TASK_COLUMN, TasksetHandler
from ..episodes.agents.verifiers_options import VerifiersOptions
from ..task import Rows
from ..user_process import UserCodeProcess

_FEW_PROMPTS = 16
"""So few prompts, if they repeat, are a game's openings, and do not tell its tasks apart."""


def read_taskset(name: str, folder: Path, options: dict[str, Any]) -> Rows:
    """Yield a row for each task, with all of its data, its answer if it has one, and a prompt.

    The prompt decides what is held out. The model reads whatever the environment sends.
    """
    parsed = parse_options(VerifiersOptions, options, name)
    code = (parsed.env_table(name), parsed.limit, folder.absolute())
    with closing(UserCodeProcess(TasksetHandler, name, name, code, parsed.find_python(folder))) as process:
        tasks: list[dict[str, Any]] = process.start()
    prompts = [_prompt_text(task["prompt"]) for task in tasks]
    prompt_count = len(set(prompts))
    are_openings = prompt_count <= _FEW_PROMPTS and prompt_count < len(prompts)
    for number, (task, prompt) in enumerate(zip(tasks, prompts, strict=True), 1):
        label = prompt
        if are_openings or not prompt.strip():  # The hash tells it from the same number in another split.
            label = f"Task {number} of {name} ({derive(json.dumps(task, sort_keys=True)).hex()[:8]})."
        answer = {"answer": task["answer"]} if "answer" in task else {}
        yield number, {"prompt": label, TASK_COLUMN: task, **answer}


def _prompt_text(prompt: str | list[dict[str, Any]] | None) -> str:
    """Return the text of a prompt, which may be messages, or absent if the environment opens the dialogue."""
    if not isinstance(prompt, list):
        return prompt or ""
    texts = []
    for message in prompt:
        content = message.get("content") or ""
        texts += [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return "\n\n".join(texts)
