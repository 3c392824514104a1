"""Renders one source's conversations with the model's chat template.

A chat template renders a whole conversation, and may render a reply differently once it is in the past.
So no sampled reply ever goes through it. The template gets a placeholder in the reply's place, and the text
that follows the placeholder is appended to the tokens that were sampled.

Templates do not declare what they support, so `ChatRenderer` finds out by rendering small probe chats.
"""

import datetime
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from ..config.settings import CommonTaskSettings
from ..errors import NodeError, describe_error
from ..reasoning import THINK, Reasoning, Tags
from ..recipe import MAX_SEQUENCE
from .task import MAX_PROMPT, PROMPT_TOO_LONG, SYSTEM_ROLES, Chat, Schema, Task, as_chat, with_system
from .tokenizing import tokenize
from .tool_calls import CallFormat, JsonCalls, NativeCalls, ToolCall, candidate_formats, tool_instructions

PLACEHOLDER = "THE-REPLY-GOES-HERE"
"""What the template gets in place of a sampled reply."""
_PROBE_QUESTION = {"role": "user", "content": "THE-QUESTION"}
_PROBE_REPLY = {"role": "assistant", "content": PLACEHOLDER}
_PROBE_SYSTEM = {"role": "system", "content": "THE-SYSTEM-MESSAGE"}
_PROBE_RESULT = {"role": "tool", "name": "probe", "content": "THE-RESULT"}
_PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "A.", "parameters": _PROBE_PARAMETERS}}
]
_KEEP_LEADING_NEWLINE = "{{ '' }}"
"""Jinja drops a line break that follows a block, and the template may begin with one."""

_RENDERED_BY_SOME_MODEL = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|(im_start|start_header_id|system|user|start)\|>|<\|turn>|<start_of_turn>|\[INST\]|\[gMASK\]|<\uff5c)"
)
"""The start of a prompt that one of the usual chat templates has rendered."""
_START_CHARACTERS = 8
"""How much of a prompt's start is compared with the template's, to tell whether it is rendered already."""


class _QuestionFrame(NamedTuple):
    """The text that a template puts around a lone question."""

    before: str
    after: str
    """From the question's end to the start of the reply, without any tag that opens the reasoning."""


class ChatRenderer:
    """The model's chat template, with one source's system message, tools and template variables."""

    def __init__(
        self,
        tokenizer: Any,
        settings: CommonTaskSettings,
        tools: Sequence[Schema] | None,
        date: datetime.date,
    ) -> None:
        """Raise NodeError if the source has episodes that the template cannot render.

        `tools` is None for tasks of one turn, and empty for episodes without tools.
        """
        self._tokenizer = tokenizer
        self._bos = tokenizer.bos_token or ""
        self._added_tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self._system = settings.system
        self._kwargs = settings.chat_template_kwargs
        self._date = settings.date or date
        self._uses_chat_template = bool(tokenizer.chat_template and settings.chat_template)
        self._is_multi_turn = tools is not None
        self._tools = list(tools or ())
        if self._is_multi_turn:
            self._render_after_reply([_PROBE_QUESTION], None, {})  # To fail at launch, not in an episode.

    def encode_prompt(self, task: Task) -> list[int]:
        """Encode all that the model reads before its first reply, with one BOS token at most."""
        return self.encode_rendered(self._render_prompt(task))

    def encode_rendered(self, text: str) -> list[int]:
        """Encode a whole prompt that `render` gave."""
        if len(text) > MAX_PROMPT:
            raise NodeError(f"with its system message and tools, the prompt is {PROMPT_TOO_LONG}")
        # A template writes its own special tokens, and the tokenizer would add a second BOS.
        has_special_tokens = self._uses_chat_template or bool(self._bos and text.startswith(self._bos))
        return tokenize(self._tokenizer, text, add_special_tokens=not has_special_tokens)

    def _render_prompt(self, task: Task) -> str:
        """Render all that the model reads before its first reply."""
        inputs = task.template_inputs
        tools = self._tools_of(task)
        system = self.system_of(task)
        chat = as_chat(task.prompt)
        if self.is_rendered(task):
            if system or tools or (inputs and inputs.kwargs) or self._kwargs:
                raise NodeError(
                    "the prompt has been through the chat template already, so no system message, tools or "
                    "chat_template_kwargs can be added to it. Give it as messages, or remove those."
                )
            start = self._bos if self._frame.before.startswith(self._bos) else ""
            text = chat[0]["content"]
            return text if text.startswith(start) else start + text
        has_bos = bool(self._bos) and chat[0]["content"].startswith(self._bos)
        if has_bos:
            chat = [chat[0] | {"content": chat[0]["content"].removeprefix(self._bos)}, *chat[1:]]
        chat = with_system(chat, system)
        if tools and not self._handles_tools:
            chat = self.with_tool_instructions(chat, tools)
            tools = []
        if any("tool_calls" in message for message in chat) and not self.shows_calls:
            chat = list(map(with_calls_as_text, chat))
        text = self.render(chat, tools, inputs.kwargs if inputs else {})
        return self._bos + text if has_bos and not self._uses_chat_template else text

    def is_rendered(self, task: Task) -> bool:
        """Return whether a prompt has been through the template already.

        Raises NodeError if it looks as if another model's template has rendered it.
        """
        chat = as_chat(task.prompt)
        if not self._uses_chat_template or len(chat) > 1:
            return False
        text = chat[0]["content"]
        reply_opening = self._frame.after
        has_reply_opening = bool(reply_opening) and reply_opening in text
        if has_reply_opening and text.removeprefix(self._bos).lstrip().startswith(self._rendered_starts):
            return True
        if _RENDERED_BY_SOME_MODEL.match(text):
            raise NodeError(
                "the prompt looks rendered already, but not as this model's chat template ends a question. "
                "Give it as messages, or set tasks.chat_template = false to use it as it stands."
            )
        return False

    def require_every_role(self, task: Task) -> None:
        """Raise NodeError if the template drops any of the task's messages, other than an assistant's."""
        if not self._uses_chat_template or self.is_rendered(task):
            return
        chat = with_system(as_chat(task.prompt), self.system_of(task))
        probe = [message | {"content": f"<{PLACEHOLDER}-{number}>"} for number, message in enumerate(chat)]
        text = self.render(probe, self._tools_of(task) if self._handles_tools else None, {})
        for number, message in enumerate(chat):
            if message["role"] != "assistant" and f"{PLACEHOLDER}-{number}" not in text:
                raise NodeError(
                    f'the model\'s chat template leaves out its "{message["role"][:40]}" message. '
                    "Put that text into a user's message."
                )

    def _tools_of(self, task: Task) -> list[Schema]:
        """List the source's tools, and then any others that the task's row shows to the model."""
        if task.template_inputs is None:
            return self._tools
        names = {tool["function"]["name"] for tool in self._tools}
        others = [tool for tool in task.template_inputs.tools if tool["function"]["name"] not in names]
        return [*self._tools, *others]

    def encode_observations(self, task: Task, last_token: int, messages: Chat) -> list[int]:
        """Encode all that comes between a reply that ends in `last_token` and the next reply."""
        messages = [
            message | {"content": self.escape_control_tokens(message["content"])} for message in messages
        ]
        tools = self._tools_of(task) if self._tools and self._handles_tools else None
        kwargs = task.template_inputs.kwargs if task.template_inputs else {}
        if messages[0]["role"] != "tool":
            text = self._render_after_reply(messages, tools, kwargs)
        elif tools:
            text = self._render_after_calls(self.call_format, messages, tools, kwargs)
        else:
            text = self._render_after_reply([results_as_user_message(messages)], None, kwargs)
        return self.encode_after(last_token, text)

    def encode_after(self, last_token: int, text: str) -> list[int]:
        """Encode the text that the template writes after a reply that ends in `last_token`."""
        ids = tokenize(self._tokenizer, text[:MAX_PROMPT])
        # A huge text is tokenized whole only if its start does not overflow every context already.
        if len(text) > MAX_PROMPT and len(ids) <= MAX_SEQUENCE:
            ids = tokenize(self._tokenizer, text)
        # Do not repeat an end-of-turn token that the model sampled. The template may put a space before it.
        if last_token in ids[:2] and not self._tokenizer.decode(ids[: ids.index(last_token)]).strip():
            return ids[ids.index(last_token) + 1 :]
        return ids

    def open_reasoning(self, task: Task) -> str:
        """Return the start of a block of reasoning that the task's prompt leaves open, or ""."""
        text = self._render_prompt(task)
        last = as_chat(task.prompt)[-1]
        if last["role"] == "assistant":
            turn_start = text.rfind(last["content"].strip())
        elif self._frame.after:
            turn_start = text.rfind(self._frame.after)
        else:
            turn_start = -1
        return self.reasoning.opened_in(text, turn_start if turn_start >= 0 else None)

    def thinks_by_default(self, task: Task) -> bool:
        """Return whether `enable_thinking` is unset for this task, and false would change its prompt."""
        row_kwargs = task.template_inputs.kwargs if task.template_inputs else {}
        if "enable_thinking" in self._kwargs | row_kwargs or self.is_rendered(task):
            return False
        with suppress(NodeError):
            without_thinking = self.render([_PROBE_QUESTION], None, row_kwargs | {"enable_thinking": False})
            return without_thinking != self.render([_PROBE_QUESTION], None, row_kwargs)
        return False

    @cached_property
    def reasoning(self) -> Reasoning:
        """The model's reasoning tags: known ones, or else those that its template writes around reasoning."""
        known = Reasoning.of(str(self._tokenizer.chat_template or ""), self._added_tokens)
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "THE-REASONING")
        with suppress(NodeError):
            prompt = self.render([_PROBE_QUESTION], None, {})
            whole = self.render([_PROBE_QUESTION, _PROBE_REPLY | thoughts], None, {}, last_reply="closed")
            match = re.match(f"(?s)(.+)THE-REASONING(.+){PLACEHOLDER}", whole.removeprefix(prompt))
            if match and whole.startswith(prompt) and known.split(match[0]).answer != PLACEHOLDER:
                tags = Tags(match[1].strip(), match[2].strip())
                return Reasoning((tags, *known.own_tags)) if all(tags) else known
        return known

    @cached_property
    def call_format(self) -> CallFormat:
        """The format of the model's tool calls: its template's own, or else the JSON that we ask for."""
        return self._native_call_format or JsonCalls()

    @cached_property
    def _handles_tools(self) -> bool:
        """Whether tools are left to the template.

        If not, we describe them in the system prompt, and give their results as a user's message.
        """
        return self.has_native_calls if self._tools else self._shows_tools

    @property
    def has_native_calls(self) -> bool:
        """Whether the template shows tools and their results, and has a format of calls that we can parse."""
        return self._native_call_format is not None

    @property
    def shows_calls(self) -> bool:
        """Whether the template writes a message's `tool_calls`. LFM2's first expects them in the text."""
        return bool(self._rendered_call)

    @cached_property
    def _control_token_start(self) -> re.Pattern[str]:
        return _control_token_pattern(self._tokenizer)

    @cached_property
    def _shows_tools(self) -> bool:
        """Whether passing tools changes what the template renders."""
        with suppress(NodeError):
            with_tools = self.render([_PROBE_QUESTION], _PROBE_TOOLS, {})
            return with_tools != self.render([_PROBE_QUESTION], None, {})
        return False

    @cached_property
    def _rendered_call(self) -> str:
        """A reply with a tool call as the template writes it, or "" if the template drops calls."""
        with suppress(NodeError):
            chat = [_PROBE_QUESTION, _reply_with_calls([_PROBE_RESULT])]
            text = self.render(chat, _PROBE_TOOLS, {}, last_reply="closed")
            return text.rpartition(_PROBE_QUESTION["content"])[2] if PLACEHOLDER in text else ""
        return ""

    @cached_property
    def _native_call_format(self) -> CallFormat | None:
        """The format that parses the calls that the template writes, provided that it shows their results."""
        if not self._shows_tools:
            return None
        with suppress(NodeError):
            for call_format in (*candidate_formats(self._tokenizer), JsonCalls()):
                if self._rendered_call:
                    parsed = call_format.find(self._rendered_call, _PROBE_TOOLS)
                    fits = ToolCall("probe", {"x": PLACEHOLDER}) in parsed.calls
                else:  # The first LFM2 template writes no calls, and leaves that to the model.
                    fits = isinstance(call_format, NativeCalls) and call_format.marker in self._added_tokens
                if not fits:
                    continue
                observation = self._render_after_calls(call_format, [_PROBE_RESULT], _PROBE_TOOLS, {})
                if _PROBE_RESULT["content"] in observation:
                    return call_format
        return None

    @cached_property
    def _frame(self) -> _QuestionFrame:
        """The text around a question, which is empty if the template cannot render one."""
        with suppress(NodeError):
            before, _, after = self.render([_PROBE_QUESTION], None, {}).partition(_PROBE_QUESTION["content"])
            for tags in (*self.reasoning.own_tags, THINK):
                after = after.partition(tags.open)[0]
                # gpt-oss ends a question with the tag that ends its reasoning.
                after = after.partition(tags.close)[0] or after
            return _QuestionFrame(before, after.rstrip())
        return _QuestionFrame("", "")

    @cached_property
    def _rendered_starts(self) -> tuple[str, ...]:
        """The first characters of a rendered chat after its BOS token, with a system message and without."""
        starts = [self._frame.before]
        with suppress(NodeError):
            text = self.render([_PROBE_SYSTEM, _PROBE_QUESTION], None, {})
            starts.append(text.partition(_PROBE_SYSTEM["content"])[0])
        return tuple(start.removeprefix(self._bos).lstrip()[:_START_CHARACTERS] for start in starts)

    def system_of(self, task: Task) -> str | None:
        """Return the system message of the task's row, or else that of its source."""
        inputs = task.template_inputs
        return inputs.system if inputs and inputs.system else self._system

    def _render_after_calls(
        self, call_format: CallFormat, results: Chat, tools: list[Schema], kwargs: dict[str, Any]
    ) -> str:
        """Render what follows a reply's calls. Some templates show a result only after its call."""
        results = [result | {"tool_call_id": call_id(number)} for number, result in enumerate(results)]
        if isinstance(call_format, NativeCalls):
            text = self.render([_PROBE_QUESTION, _reply_with_calls(results), *results], tools, kwargs)
            if PLACEHOLDER in text:
                end = call_format.end_of_call(text, text.rindex(PLACEHOLDER))
                if end >= 0:
                    return text[end:]
        return self._render_after_reply(results, tools, kwargs)

    def _render_after_reply(self, messages: Chat, tools: list[Schema] | None, kwargs: dict[str, Any]) -> str:
        """Render what follows a reply: the end of its turn, `messages`, and the start of the next reply."""
        whole = self.render([_PROBE_QUESTION, _PROBE_REPLY, *messages], tools, kwargs)
        _, placeholder, text = whole.partition(PLACEHOLDER)
        if not placeholder:
            raise NodeError(
                "The model's chat template drops earlier replies, so it cannot render episodes. "
                "Use another model, or set tasks.chat_template = false."
            )
        return text

    def render(
        self,
        chat: Chat,
        tools: list[Schema] | None,
        kwargs: dict[str, Any],
        *,
        last_reply: Literal["open", "closed", "followed"] = "open",
    ) -> str:
        """Render a chat for the model to continue.

        A reply at the chat's end is left open, is closed, or is followed by the start of another.
        """
        ends_with_reply = chat[-1]["role"] == "assistant" and last_reply != "followed"
        if not self._uses_chat_template:
            return _as_plain_text(chat, is_labelled=self._is_multi_turn, opens_reply=not ends_with_reply)
        try:
            template = self._tokenizer.get_chat_template(tools=tools or None)
            return self._tokenizer.apply_chat_template(
                chat,
                tools=tools or None,
                chat_template=_with_fixed_date(template, self._date),
                tokenize=False,
                add_generation_prompt=not ends_with_reply,
                continue_final_message=ends_with_reply and last_reply == "open",
                **self._kwargs | kwargs,
            )
        except Exception as error:  # A template may raise anything.
            raise NodeError(f"the model's chat template refuses it ({describe_error(error)}).") from None

    def with_tool_instructions(self, chat: Chat, tools: list[Schema]) -> Chat:
        """Describe the tools in the system message, or in the first message if the template takes none."""
        instructions = tool_instructions([json.dumps(tool["function"], ensure_ascii=False) for tool in tools])
        if chat[0]["role"] in SYSTEM_ROLES:
            return [chat[0] | {"content": f"{chat[0]['content']}\n\n{instructions}"}, *chat[1:]]
        with suppress(NodeError):
            if _PROBE_SYSTEM["content"] in self.render([_PROBE_SYSTEM, _PROBE_QUESTION], None, {}):
                return [{"role": "system", "content": instructions}, *chat]
        return [chat[0] | {"content": f"{instructions}\n\n{chat[0]['content']}"}, *chat[1:]]

    def escape_control_tokens(self, text: str) -> str:
        """Break up control tokens with a zero-width space, since an observation may quote untrusted text."""
        return self._control_token_start.sub(lambda match: f"{match[0]}\u200b", text)


@lru_cache(maxsize=64)
def _with_fixed_date(template: str, date: datetime.date) -> str:
    """Make a template's `strftime_now` give this date, by a macro: transformers takes no function for it."""
    if "strftime_now" not in template:
        return template
    directives = dict.fromkeys(re.findall(r"%-?[A-Za-z]", template))
    filters = "".join(f"|replace({code!r}, {date.strftime(code)!r})" for code in directives)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
    return macro + _KEEP_LEADING_NEWLINE + template


def call_id(number: int) -> str:
    """Make an id for a tool call. Mistral's templates require nine letters or digits."""
    return f"call{number:05}"


def _reply_with_calls(results: Chat) -> dict[str, Any]:
    """Make a reply that has a call for each of these results, with the placeholder as its argument."""
    calls = [
        {"id": call_id(number), **ToolCall(result["name"], {"x": PLACEHOLDER}).for_chat}
        for number, result in enumerate(results)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _control_token_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Compile a pattern that matches the first character of any control token."""
    added = tokenizer.added_tokens_decoder.values()
    texts = [token.content for token in added if token.special or token.content.startswith(("<", "["))]
    return re.compile(f"(?s)(?={'|'.join(map(re.escape, [*texts, '</tool_response>', PLACEHOLDER]))}).")


def _as_plain_text(chat: Chat, is_labelled: bool, opens_reply: bool) -> str:
    """Render a chat for a base model, after any system prompt.

    A lone question stays as it is, unless `is_labelled`. Anything else becomes a "User: ..." dialogue.
    """
    system = [message["content"] for message in chat if message["role"] in SYSTEM_ROLES]
    turns = [message for message in chat if message["role"] not in SYSTEM_ROLES]
    if [turn["role"] for turn in turns] == ["user"] and not is_labelled:
        return "\n\n".join([*system, turns[0]["content"]])
    lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns]
    if opens_reply:
        lines.append("Assistant:")
    return "\n\n".join([*system, *lines])


def results_as_user_message(results: Chat) -> dict[str, Any]:
    """Write the results of tools as one message from the user, for a template that does not show them."""
    blocks = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(blocks)}


def with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Write a message's calls into its text, in the JSON format that we ask the model for."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    text = message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
