"""Between tasks and token ids. Templates and tokenizers run on trainers alone."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import NodeError
from ..run.settings import TaskSettings
from .task import Chat, Task
from .template import Schema, Template

_SLACK = 16
"""Tokens that a template may add to one prompt and not to another of the same roles."""


class Prompts:
    def __init__(
        self,
        tokenizer: Any,
        settings: TaskSettings,
        context: int,
        max_tokens: int,
        tools: Mapping[str, Sequence[Schema]] | None = None,
    ) -> None:
        """`tools` has an entry for each source of episodes."""
        self._tokenizer = tokenizer
        self._templates = {
            name: Template(tokenizer, part, (tools or {}).get(name)) for name, part in settings.parts.items()
        }
        self._context = context
        self._max_tokens = max_tokens

    def encode(self, task: Task) -> list[int]:
        try:
            ids = self._templates[task.source].opening(task.prompt)
        except NodeError as error:
            raise NodeError(f"{task.origin}: {error}") from None
        if not ids:
            raise NodeError(f"{task.origin}: the model's tokenizer makes no tokens of the prompt.")
        if not self.has_room(len(ids)):
            raise NodeError(
                f"{task.origin}: the prompt's {len(ids)} tokens and sampling.max_tokens = {self._max_tokens} "
                f"exceed the model's context of {self._context}. Shorten one of them."
            )
        return ids

    def encode_observations(self, task: Task, last_token: int, messages: Chat) -> list[int]:
        """All that comes between a reply that ends in `last_token` and the next."""
        return self._templates[task.source].between_replies(last_token, messages)

    def has_room(self, tokens: int) -> bool:
        """For a reply, after so many."""
        return tokens + self._max_tokens <= self._context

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
                roles, size = (task.source,), len(prompt.encode())
            else:
                roles, size = (task.source, *(each["role"] for each in prompt)), sum(map(_size, prompt))
            if roles not in added or added[roles] + size > room:
                added[roles] = min(len(self.encode(task)), added.get(roles, self._context))


def _size(message: dict[str, Any]) -> int:
    return len(message["content"].encode() if len(message) == 2 else json.dumps(message, default=str))
