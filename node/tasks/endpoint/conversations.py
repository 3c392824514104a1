"""Renders a request's conversation with the chat template: whole, or only what follows a sampled reply."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...errors import NodeError
from ..prompts import Prompts
from ..task import Chat, Task, with_system
from ..template import PLACEHOLDER, results_as_user_message, with_calls_as_text
from ..tool_calls import NativeCalls
from .messages import REASONING
from .query import Conversation

_EARLIER_TEXT = "AN-EARLIER-MESSAGE"
_EARLIER_REASONING = "EARLIER-REASONING"
_REPLY_REASONING = "THE-REPLYS-REASONING"


class ConversationRenderer:
    """The chat template of one task's source, for conversations that bring their own tools."""

    def __init__(self, task: Task, prompts: Prompts) -> None:
        self._template = prompts.renderer(task)
        self._reader = prompts.reader(task)
        self._system = self._template.system_of(task)
        self._task_kwargs = task.template_inputs.kwargs if task.template_inputs else {}

    def render(self, conversation: Conversation) -> str:
        """Render a whole conversation as a server would. Raises NodeError if the template refuses it."""
        messages = [self._escaped(message) for message in conversation.messages]
        return self._render(conversation, messages, continues_reply=conversation.continues_reply)

    def render_after(self, conversation: Conversation, reply_index: int) -> str | None:
        """Render what follows the reply at this index.

        Returns None if the later messages make the template rewrite that reply or what precedes it, as
        Qwen3's drops all reasoning once the user speaks again. The earlier texts do not decide that, so the
        template gets short ones in their place.
        """
        earlier = [self._outline(message) for message in conversation.messages[:reply_index]]
        reply = self._placeholder_for(conversation.messages[reply_index])
        later = [self._escaped(message) for message in conversation.messages[reply_index + 1 :]]
        with suppress(NodeError):
            whole = self._render(conversation, [*earlier, reply, *later], conversation.continues_reply)
            asked = self._render(conversation, earlier, continues_reply=False)
            # What opens a reply may differ from what the template writes there afterwards.
            history = asked[: max(asked.rfind(_EARLIER_TEXT), 0)]
            placeholder = whole.find(PLACEHOLDER, len(history))
            keeps_reasoning = REASONING not in reply or _REPLY_REASONING in whole[:placeholder]
            if placeholder >= 0 and whole.startswith(history) and keeps_reasoning:
                return self._text_after(reply, whole, placeholder)
        return None

    def _text_after(self, reply: dict[str, Any], text: str, placeholder: int) -> str | None:
        """Cut a rendered chat after the reply that holds the placeholder."""
        call_format = self._template.call_format
        if "tool_calls" in reply and isinstance(call_format, NativeCalls):
            end = call_format.end_of_call(text, placeholder)
            return text[end:] if end >= 0 else None
        return text[placeholder + len(PLACEHOLDER) :]

    def _render(self, conversation: Conversation, messages: Chat, continues_reply: bool) -> str:
        template = self._template
        chat = _with_instruction(with_system(messages, self._system), conversation.instruction)
        tools = conversation.tools
        if not template.has_native_calls:
            chat = _with_results_as_text([with_calls_as_text(message) for message in chat])
            chat = template.with_tool_instructions(chat, tools) if tools else chat
            tools = []
        return template.render(
            [self._for_template(message) for message in chat],
            tools,
            self._task_kwargs | conversation.template_kwargs,
            last_reply="open" if continues_reply else "followed",
        )

    def _for_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """Give a reply the form that this family's template takes."""
        call_format = self._template.call_format
        # Llama's template refuses more than one call.
        has_too_many = len(message.get("tool_calls", ())) > 1 and not isinstance(call_format, NativeCalls)
        if has_too_many or not self._template.shows_calls:
            message = with_calls_as_text(message)
        if REASONING in message:
            message = message | {call_format.reasoning_key: message[REASONING]}
        return message

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """Keep the control tokens in a message as text. Only the system message is trusted with them."""
        if message["role"] == "system":
            return message
        if message["role"] == "assistant":
            return _map_texts(message, self._reader.escape_hidden_tokens)
        return _map_texts(message, self._template.escape_control_tokens)

    def _outline(self, message: dict[str, Any]) -> dict[str, Any]:
        """Shorten an earlier message to its shape. A system message may switch thinking off, so it stays."""
        if message["role"] == "system":
            return message
        outline = message | {"content": _EARLIER_TEXT}
        if REASONING in message:
            outline[REASONING] = _EARLIER_REASONING
        if "tool_calls" in message:
            outline["content"] = _EARLIER_TEXT if message["content"] else ""
            outline["tool_calls"] = [_with_argument(call, _EARLIER_TEXT) for call in message["tool_calls"]]
        return outline

    def _placeholder_for(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Return a reply of the same shape that ends with the placeholder, in its text or its last call."""
        placeholder: dict[str, Any] = {"role": "assistant", "content": PLACEHOLDER}
        if REASONING in reply:
            placeholder[REASONING] = _REPLY_REASONING
        ends_in_call = self._template.shows_calls and isinstance(self._template.call_format, NativeCalls)
        if "tool_calls" in reply and ends_in_call:
            *first_calls, last_call = reply["tool_calls"]
            calls = [_with_argument(call, _EARLIER_TEXT) for call in first_calls]
            placeholder |= {"content": "", "tool_calls": [*calls, _with_argument(last_call, PLACEHOLDER)]}
        return placeholder


def _with_argument(call: dict[str, Any], text: str) -> dict[str, Any]:
    """Return a call of the same tool whose only argument is this text."""
    return call | {"function": {"name": call["function"]["name"], "arguments": {"x": text}}}


def _with_instruction(chat: Chat, instruction: str) -> Chat:
    """Add a text to the end of the first message, which is the system's or else the user's."""
    if not instruction:
        return chat
    return [chat[0] | {"content": f"{chat[0]['content']}\n\n{instruction}"}, *chat[1:]]


def _with_results_as_text(chat: Chat) -> Chat:
    """Turn each run of results into a user's message, with any that follows: roles may have to alternate."""
    rewritten: Chat = []
    follows_results = False
    for role, group in itertools.groupby(chat, key=lambda message: message["role"]):
        messages = list(group)
        if role == "tool":
            messages = [results_as_user_message(messages)]
        elif role == "user" and follows_results:
            rewritten[-1]["content"] += f"\n{messages.pop(0)['content']}"
        rewritten += messages
        follows_results = role == "tool"
    return rewritten


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a function to every string in a JSON value, and to every key."""
    if isinstance(value, dict):
        return {change(key): _map_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
