"""Between tasks and token ids. Templates and tokenizers run on trainers alone."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import NodeError, describe
from ..run.settings import TaskSettings
from .task import Chat, Task

_SLACK = 16
"""Tokens that a template may add to one prompt and not to another of the same roles."""


class Prompts:
    def __init__(self, tokenizer: Any, settings: TaskSettings, context: int, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._context = context
        self._max_tokens = max_tokens

    def encode(self, task: Task) -> list[int]:
        chat = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        if self._settings.system and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self._settings.system}, *chat]
        if self._tokenizer.chat_template and self._settings.chat_template:
            ids = self._through_template(task, chat)
        else:
            ids = self._tokenizer.encode(_as_plain_text(chat), verbose=False)
        if not ids:
            raise NodeError(f"{task.origin}: the model's tokenizer makes no tokens of the prompt.")
        if len(ids) + self._max_tokens > self._context:
            raise NodeError(
                f"{task.origin}: the prompt's {len(ids)} tokens and sampling.max_tokens = {self._max_tokens} "
                f"exceed the model's context of {self._context}. Shorten one of them."
            )
        return ids

    def encode_reply(self, text: str, stop_ids: Sequence[int]) -> list[int]:
        """Another model's text, in which no control token is obeyed, and then one of `stop_ids`, if any."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        usual = self._tokenizer.eos_token_id
        return [*ids, *([usual] if usual in stop_ids else stop_ids[:1])]

    def decode(self, ids: Sequence[int]) -> str:
        """For rewards and screens only: what is verified and learned is the ids."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def check(self, tasks: Iterable[Task]) -> None:
        """Raise for a task that cannot be encoded, tokenizing only those that might be one."""
        room = self._context - self._max_tokens - _SLACK
        # No token is under a byte, and what is added to a prompt is less than any whole prompt of its roles.
        added: dict[tuple[str, ...], int] = {}
        for task in tasks:
            if isinstance(prompt := task.prompt, str):
                roles, size = (), len(prompt.encode())
            else:
                roles, size = tuple(each["role"] for each in prompt), sum(map(_size, prompt))
            if roles not in added or added[roles] + size > room:
                added[roles] = min(len(self.encode(task)), added.get(roles, self._context))

    def _through_template(self, task: Task, chat: Chat) -> list[int]:
        begun = chat[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        except Exception as error:  # A template may raise anything.
            raise NodeError(
                f"{task.origin}: the model's chat template refuses it ({describe(error)})."
            ) from None
        # The template writes its own special tokens; the tokenizer would add a second BOS.
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _as_plain_text(chat: Chat) -> str:
    """For a base model: one question as it stands, after any system prompt; more as a labelled dialogue."""
    system = [each["content"] for each in chat if each["role"] == "system"]
    turns = [each for each in chat if each["role"] != "system"]
    if [each["role"] for each in turns] == ["user"]:
        return "\n\n".join([*system, turns[0]["content"]])
    lines = [f"{each['role'].capitalize()}: {each['content']}" for each in turns]
    return "\n\n".join([*system, *lines, *([] if chat[-1]["role"] == "assistant" else ["Assistant:"])])


def _size(message: dict[str, Any]) -> int:
    return len(message["content"].encode() if len(message) == 2 else json.dumps(message, default=str))
