"""One source's conversations as the model reads them.

A chat template renders a whole conversation, and may render a reply differently once it is in the past.
So no reply ever goes through it. It gets a mark in the reply's place, and what follows the mark is added to
the tokens that were sampled.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..errors import NodeError, describe
from ..run.settings import Handling
from .episodes.calls import Call, calls_in, instructions
from .task import Chat

Schema = dict[str, Any]
"""A tool, as chat templates take it."""

_MARK = "THE-REPLY-GOES-HERE"
_QUESTION, _REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}
_CALL_ID = "call00000"
"""Mistral's templates want nine letters or digits."""


class Template:
    def __init__(self, tokenizer: Any, settings: Handling, tools: Sequence[Schema] | None) -> None:
        """`tools` is None for tasks of one turn. Raises NodeError if episodes cannot be rendered."""
        self._tokenizer = tokenizer
        self._system = settings.system
        self._is_chat = bool(tokenizer.chat_template and settings.chat_template)
        self._has_turns, self._tools = tools is not None, list(tools or ())
        self._knows_tools = bool(self._tools and self._is_chat) and self._renders_tools()
        """Otherwise we describe them in the system prompt, and give their results as the user."""
        if self._has_turns:
            self._controls = _control_tokens(tokenizer)
            self.between_replies(-1, [_QUESTION])

    def opening(self, prompt: str | Chat) -> list[int]:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self._system}, *chat]
        if self._tools and not self._knows_tools:
            chat = self._instructed(chat)
        text = self._render(chat, self._knows_tools)
        # A template writes its own special tokens; the tokenizer would add a second BOS.
        return self._tokenizer.encode(text, add_special_tokens=not self._is_chat, verbose=False)

    def between_replies(self, last_token: int, messages: Chat) -> list[int]:
        messages = [each | {"content": self._defused(each["content"])} for each in messages]
        if messages[0]["role"] == "tool" and not self._knows_tools:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages)
            messages = [{"role": "user", "content": "\n".join(results)}]
        text = self._after_reply(messages, self._knows_tools)
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # The model may have ended its turn as the template would, which may put a space before the end.
        if last_token in ids[:2] and not self._tokenizer.decode(ids[: ids.index(last_token)]).strip():
            return ids[ids.index(last_token) + 1 :]
        return ids

    def _after_reply(self, messages: Chat, with_tools: bool) -> str:
        messages = [
            each | {"tool_call_id": _CALL_ID} if each["role"] == "tool" else each for each in messages
        ]
        _, mark, text = self._render([_QUESTION, _REPLY, *messages], with_tools).partition(_MARK)
        if not mark:
            raise NodeError("The model's chat template drops earlier replies, so it can have no episodes.")
        return text

    def _render(self, chat: Chat, with_tools: bool) -> str:
        if not self._is_chat:
            return _as_plain_text(chat, is_labelled=self._has_turns)
        begun = chat[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                tools=self._tools if with_tools else None,
                tokenize=False,
                add_generation_prompt=not begun,
                continue_final_message=begun,
            )
        except Exception as error:  # A template may raise anything.
            raise NodeError(f"the model's chat template refuses it ({describe(error)}).") from None

    def _renders_tools(self) -> bool:
        """Whether it shows the tools and their results, and writes a call in a way that we can read."""
        name = self._tools[0]["function"]["name"]
        call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": {"x": _MARK}}}
        result = {"role": "tool", "name": name, "tool_call_id": _CALL_ID, "content": "THE-RESULT"}
        with suppress(NodeError):
            text = self._render(
                [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result], True
            )
            return (
                self._render([_QUESTION], True) != self._render([_QUESTION], False)
                and Call(name, {"x": _MARK}) in calls_in(text[max(text.rfind(_MARK) - 200, 0) :])
                and result["content"] in self._after_reply([result], True)
            )
        return False

    def _instructed(self, chat: Chat) -> Chat:
        """In the system prompt, or in the first message if the template takes none."""
        told = instructions([json.dumps(each["function"], ensure_ascii=False) for each in self._tools])
        if chat[0]["role"] == "system":
            return [chat[0] | {"content": f"{chat[0]['content']}\n\n{told}"}, *chat[1:]]
        with suppress(NodeError):
            self._render([system := {"role": "system", "content": told}, _QUESTION], False)
            return [system, *chat]
        return [chat[0] | {"content": f"{told}\n\n{chat[0]['content']}"}, *chat[1:]]

    def _defused(self, text: str) -> str:
        """An observation may quote a stranger. A zero-width space keeps a control token in it mere text."""
        return self._controls.sub(lambda found: f"{found[0]}\u200b", text)


def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the first character of each."""
    added = tokenizer.added_tokens_decoder.values()
    texts = [each.content for each in added if each.special or each.content.startswith(("<", "["))]
    return re.compile(f"(?s)(?={'|'.join(map(re.escape, [*texts, '</tool_response>']))}).")


def _as_plain_text(chat: Chat, is_labelled: bool) -> str:
    """For a base model: one question as it stands, after any system prompt; more as a labelled dialogue."""
    system = [each["content"] for each in chat if each["role"] == "system"]
    turns = [each for each in chat if each["role"] != "system"]
    if [each["role"] for each in turns] == ["user"] and not is_labelled:
        return "\n\n".join([*system, turns[0]["content"]])
    lines = [f"{each['role'].capitalize()}: {each['content']}" for each in turns]
    return "\n\n".join([*system, *lines, *([] if chat[-1]["role"] == "assistant" else ["Assistant:"])])
