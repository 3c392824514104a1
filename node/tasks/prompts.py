"""Converts tasks to token ids, and sampled ids back to replies. Workers never run a template or tokenizer."""

import copy
import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from ..config.settings import TaskSettings
from ..errors import NodeError
from ..records import BYTES_PER_ID, Rollout, unpack_ids
from .replies import Reply, ReplyReader
from .task import Chat, Schema, Task
from .template import ChatRenderer

_TEMPLATE_SLACK_TOKENS = 16
"""Tokens that a template may add to one prompt and not to another of the same roles."""
_TURN_START_TOKENS = 32
"""Tokens at the end of an observation that hold whatever the template writes to open a reply."""


class PromptTooLong(NodeError):
    """A prompt leaves no room for a reply in the model's context."""


class Prompts:
    """The encoder of every source's tasks for one model, and the decoder of that model's replies."""

    def __init__(
        self,
        tokenizer: Any,
        settings: TaskSettings,
        context: int,
        max_tokens: int,
        date: datetime.date,
        tools: Mapping[str, Sequence[Schema]] | None = None,
        vocabulary: int | None = None,
    ) -> None:
        """Prepare a renderer and a reader for each source.

        `context` is the model's context length. `date` is for templates that show one.
        `tools` has an entry for each source whose tasks are episodes. `vocabulary` is the model's, which
        may lack some of the tokenizer's ids.
        """
        self.tokenizer = tokenizer
        self._renderers = {
            name: ChatRenderer(tokenizer, source_settings, (tools or {}).get(name), date)
            for name, source_settings in settings.sources_by_name.items()
        }
        self._readers = {
            name: ReplyReader(tokenizer, renderer.reasoning, renderer.call_format)
            for name, renderer in self._renderers.items()
        }
        self.context_length = context
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens

    @cached_property
    def id_limit(self) -> int:
        """The lowest token id that the tokenizer or the model does not have."""
        return min(len(self.tokenizer), self._vocabulary or len(self.tokenizer))

    def with_max_tokens(self, max_tokens: int) -> Self:
        """Return a copy that leaves room for replies of this length."""
        prompts = copy.copy(self)
        prompts._max_tokens = max_tokens
        return prompts

    def encode(self, task: Task) -> list[int]:
        """Encode a task's prompt. Raises NodeError if it cannot be rendered or leaves no room for a reply."""
        try:
            ids = self._renderers[task.source].encode_prompt(task)
        except NodeError as error:
            raise NodeError(f"{task.origin}: {error}") from None
        if not ids:
            raise NodeError(f"{task.origin}: the model's tokenizer makes no tokens of the prompt.")
        if not self.has_room(len(ids)):
            raise PromptTooLong(
                f"{task.origin}: the prompt's {len(ids)} tokens and sampling.max_tokens = {self._max_tokens} "
                f"exceed the model's context of {self.context_length}. Shorten one of them."
            )
        return ids

    def encode_observations(self, task: Task, last_token: int, messages: Chat) -> list[int]:
        """Encode all that comes between a reply that ends in `last_token` and the next reply."""
        return self._renderers[task.source].encode_observations(task, last_token, messages)

    def has_room(self, tokens: int) -> bool:
        """Return whether the context has room for a reply of full length after this many tokens."""
        return tokens + self._max_tokens <= self.context_length

    def encode_reply(self, task: Task, text: str, stop_ids: Sequence[int]) -> list[int]:
        """Encode another model's reply, and end it with one of `stop_ids`, if there are any.

        A control token in the text is encoded as plain text.
        """
        eos = self.tokenizer.eos_token_id
        ending = [eos] if eos in stop_ids else stop_ids[:1]
        return [*self.reader(task).encode(text), *ending]

    def thinks_by_default(self, task: Task) -> bool:
        """Return whether the template has the model think on this task, though nobody asked it to."""
        return self._renderers[task.source].thinks_by_default(task)

    def renderer(self, task: Task) -> ChatRenderer:
        """Return the chat template of this task's source."""
        return self._renderers[task.source]

    def reader(self, task: Task) -> ReplyReader:
        """Return the reader for replies to this task."""
        return self._readers[task.source]

    def read_replies(
        self, task: Task, turn: Sequence[Rollout], stops: Sequence[str], *, is_first: bool = True
    ) -> list[tuple[Rollout, Reply]]:
        """Decode each rollout of one turn, and cut it at the stop strings."""
        renderer = self._renderers[task.source]
        reader = self.reader(task)
        if is_first:
            open_reasoning = renderer.open_reasoning(task)
            return [reader.read(rollout, open_reasoning, stops) for rollout in turn]
        replies = []
        for rollout in turn:
            open_reasoning = self.reasoning_opened_by(task, rollout.segments[0].tokens)
            replies.append(reader.read(rollout, open_reasoning, stops))
        return replies

    def reasoning_opened_by(self, task: Task, prompt: bytes) -> str:
        """Return the tag with which the end of a packed prompt opens a block of reasoning, or ""."""
        tail_ids = unpack_ids(prompt[-BYTES_PER_ID * _TURN_START_TOKENS :])
        return self.renderer(task).reasoning.opened_in(self.tokenizer.decode(tail_ids))

    def check(self, tasks: Iterable[Task]) -> None:
        """Raise NodeError for a task that cannot be encoded, or leaves no room for a reply."""
        self.room_for_reply(tasks, self._max_tokens)

    def room_for_reply(self, tasks: Iterable[Task], wanted: int) -> int:
        """Return how many tokens, up to `wanted`, fit after each of these prompts. Raises as `encode` does.

        Only the prompts that might be too long are tokenized. A token covers at least a byte, and the
        template adds fewer tokens to a prompt than any whole prompt of the same shape has. The sum of those
        two bounds a prompt's length.
        """
        room = wanted
        usable_context = self.context_length - _TEMPLATE_SLACK_TOKENS
        shortest: dict[tuple[object, ...], int] = {}  # By shape, in tokens.
        for task in tasks:
            renderer = self._renderers[task.source]
            try:
                shape, size = _shape_and_size(task, renderer.is_rendered(task))
                if shape not in shortest:
                    renderer.require_every_role(task)
            except NodeError as error:
                raise NodeError(f"{task.origin}: {error}") from None
            if shape not in shortest or shortest[shape] + size + room > usable_context:
                length = len(self.encode(task))
                shortest[shape] = min(length, shortest.get(shape, length))
                room = min(room, self.context_length - length)
        return room


def _shape_and_size(task: Task, is_rendered: bool) -> tuple[tuple[object, ...], int]:
    """Return a key for what decides the text that the template adds, and the bytes of the task's own text."""
    prompt = task.prompt
    if isinstance(prompt, str):
        shape = (task.source, is_rendered)
        size = len(prompt.encode())
    else:
        shape = (task.source, is_rendered, *(message["role"] for message in prompt))
        size = sum(map(_message_bytes, prompt))
    if inputs := task.template_inputs:
        shape = (*shape, bool(inputs.system), hash(repr((inputs.tools, inputs.kwargs))))
        size += len((inputs.system or "").encode())
    return shape, size


def _message_bytes(message: dict[str, Any]) -> int:
    has_only_role_and_content = len(message) == 2
    return len(message["content"].encode() if has_only_role_and_content else json.dumps(message, default=str))
