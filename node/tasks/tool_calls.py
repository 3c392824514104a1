"""Parses the tool calls in a reply, in each model family's own format.

transformers does the parsing, from a description of the format that it calls a response template.
"""

import ast
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .chats import parse_cell
from .task import Schema

MAX_CALLS = 8
"""The most calls that are taken from one reply. Any more are ignored."""
_MAX_JSON_CANDIDATES = 64
"""How many starts of a JSON object are tried in one reply."""
_MAX_ARGUMENT_DEPTH = 32

_JSON_START = re.compile(r'\{\s*"(name|arguments|parameters|type|id)"\s*:')
_JSON_WRAPPING = re.compile(r"</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]\s*\[[\s,]*\]")
_STRING_LITERAL = re.compile(r"""(?s)'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""")
_CALL_TAG = "<tool_call>"
_JSON_FORM = f'{_CALL_TAG}{{"name": NAME, "arguments": {{...}}}}</tool_call>'

_VERBATIM = {"name": "text", "args": {"strip": False}}
_HARMONY_CALL = (
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]++)"
    r"(?:<\|channel\|>\w++)? ?(?:<\|constrain\|>)?\w*+<\|message\|>"
)


class ToolCall(NamedTuple):
    """One tool call."""

    name: str
    arguments: dict[str, Any]

    @property
    def for_chat(self) -> dict[str, Any]:
        """The call as an item of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ParsedCalls(NamedTuple):
    """The tool calls that were parsed from a reply's final answer."""

    calls: list[ToolCall]
    content: str
    """The text outside the calls."""
    is_malformed: bool = False
    """Whether a call was begun and cannot be read."""


class CallFormat(Protocol):
    """The way in which a model family writes a tool call."""

    @property
    def form(self) -> str:
        """An outline of a valid call, which is shown to a model whose call cannot be parsed."""
        ...

    @property
    def marker(self) -> str:
        """The text that a call begins with, or "" if that is not known."""
        ...

    @property
    def openings(self) -> tuple[str, ...]:
        """The texts from which on an unfinished answer may turn out to be a call."""
        ...

    @property
    def reasoning_key(self) -> str:
        """The key under which the family's messages hold their reasoning."""
        ...

    def find(self, answer: str, tools: Sequence[Schema], stop: str = "") -> ParsedCalls:
        """Find the calls in an answer that the token `stop` ended. Arguments get the types in `tools`."""
        ...

    def is_marker(self, token: str) -> bool:
        """Return whether a special token is part of the format, and so must stay in a reply's text."""
        ...


class JsonCalls:
    """The `CallFormat` of a JSON object with a name and arguments, anywhere in the reply.

    Llama writes this, and we ask for it where a template has no format of its own.
    """

    form = _JSON_FORM
    marker = '{"name"'
    openings = ("{", _CALL_TAG, "<|python_tag|>", "[TOOL_CALLS]")
    reasoning_key = "reasoning_content"

    def find(self, answer: str, tools: Sequence[Schema], stop: str = "") -> ParsedCalls:
        """Find the calls in an answer. Other JSON objects stay part of its text."""
        calls: list[ToolCall] = []
        other_text: list[str] = []
        end = 0
        for candidate in itertools.islice(_JSON_START.finditer(answer), _MAX_JSON_CANDIDATES):
            start = candidate.start()
            if start < end or len(calls) == MAX_CALLS:
                continue
            try:
                value, call_end = json.JSONDecoder().raw_decode(answer, start)
            except (ValueError, RecursionError):
                continue
            if call := _as_call(value):
                calls.append(call)
                other_text.append(answer[end:start])
                end = call_end
        if not calls:
            return ParsedCalls([], answer, is_malformed=_CALL_TAG in answer)
        return ParsedCalls(calls, _JSON_WRAPPING.sub("", "".join([*other_text, answer[end:]])).strip())

    def is_marker(self, token: str) -> bool:
        """Return whether a special token is one of the tags around a call."""
        return token in (_CALL_TAG, "</tool_call>")


@dataclass(frozen=True)
class NativeCalls:
    """A model family's own `CallFormat`, which transformers parses."""

    calls_field: dict[str, Any]
    """The field `tool_calls` of a response template."""
    marker: str = ""
    form: str = "the instructions show"
    reasoning_key: str = "reasoning_content"
    content_field: dict[str, Any] = field(default_factory=dict)
    """The field `content` of a response template."""
    parse_block: Callable[[Any], Any] = lambda call: call
    """Turns what the parser found between a call's tags into a call, or into a list of them."""

    @property
    def openings(self) -> tuple[str, ...]:
        """The marker alone."""
        return (self.marker,)

    def find(self, answer: str, tools: Sequence[Schema], stop: str = "") -> ParsedCalls:
        """Find the calls in an answer. If any one cannot be parsed, the whole answer is malformed."""
        from transformers.utils.chat_parsing import parse_response

        if self.marker not in answer:
            return ParsedCalls([], answer)
        fields = {"tool_calls": self.calls_field, "content": self.content_field}
        try:
            template = {"start_anchor": "\0", "fields": fields}
            message = parse_response(answer + stop, template, prefix="", tools=[*tools])
            blocks = _flatten(message.get("tool_calls", []))
            parsed = _flatten([self.parse_block(block) for block in blocks])
            # A call of a tool without parameters may leave its arguments out.
            calls = [_as_call({"parameters": {}} | call.get("function", call)) for call in parsed]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return ParsedCalls([], answer, is_malformed=True)
        if not calls or None in calls:
            return ParsedCalls([], answer, is_malformed=bool(calls or self.marker))
        content = message.get("content", "").removesuffix(stop)
        calls = [_parse_container_arguments(call, tools) for call in calls[:MAX_CALLS] if call]
        return ParsedCalls(calls, content if content.strip() else "")

    def is_marker(self, token: str) -> bool:
        """Return whether a special token appears in the format's patterns."""
        patterns = json.dumps(self.calls_field, ensure_ascii=False)
        return token in patterns.replace("\\", "")  # Without the patterns' escapes, as in <\|call\|>.

    def end_of_call(self, text: str, inside: int) -> int:
        """Find the end of the call that holds the offset `inside`, in a rendered chat. Return -1 if none."""
        literals = self.calls_field.get("close", [])
        literals = [literals] if isinstance(literals, str) else literals
        close = re.compile(self.calls_field.get("close_pattern") or "|".join(map(re.escape, literals)))
        match = close.search(text, inside)
        return match.start() + len(match[0].rstrip()) if match else -1


def _named_calls_field(opening: str, closing: str, content: str, **content_args: Any) -> dict[str, Any]:
    """Describe calls that give the tool's name in their opening, and its arguments as their content."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": True,
        "content": content,
        "content_args": content_args,
        "transform": {"name": "{name}", "arguments": "{content}"},
    }


def _with_schema_types(calls_field: dict[str, Any]) -> dict[str, Any]:
    """Nest calls under the key "function", since only there does transformers give arguments their types."""
    return calls_field | {"transform": {"function": calls_field.get("transform", "{content}")}}


def _parse_python_calls(block: str) -> list[dict[str, Any]]:
    """Parse calls in Python's syntax, in a list or on a line each. Nothing is run.

    transformers has a parser for the list alone, and only in versions that vLLM 0.33 does not allow.
    """
    try:
        lines: list[Any] = ast.parse(_STRING_LITERAL.sub(_escape_newlines, block.strip())).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(error) from None
    calls = [call for line in lines for call in getattr(line.value, "elts", [line.value])]
    if any(call.args or not all(keyword.arg for keyword in call.keywords) for call in calls):
        raise ValueError("every argument must have a name")
    return [
        {
            "name": ast.unparse(call.func),
            "arguments": {keyword.arg: _parse_literal(keyword.value) for keyword in call.keywords},
        }
        for call in calls
    ]


def _escape_newlines(string: re.Match[str]) -> str:
    """Escape the line breaks in a string literal, which LFM2.5's first templates leave raw."""
    return string[0].replace("\n", "\\n")


def _parse_literal(node: ast.expr) -> Any:
    """Read a value in Python's syntax or in JSON's."""
    match node:
        case ast.Name(id="true" | "false" | "null"):
            return json.loads(node.id)
        case ast.List() | ast.Tuple():
            return [_parse_literal(item) for item in node.elts]
        case ast.Dict() if None not in node.keys:
            return {
                str(_parse_literal(key)): _parse_literal(value)
                for key, value in zip(node.keys, node.values, strict=True)
                if key
            }
    return json.loads(json.dumps(ast.literal_eval(node)))  # It refuses bytes, sets and complex numbers.


NATIVE_FORMATS = {
    "Hermes": NativeCalls(
        _with_schema_types(
            {"open_pattern": r"\n?<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        ),
        marker=_CALL_TAG,
        form=_JSON_FORM,
        content_field={"content_args": {"strip": False}, "repeats": True, "join": ""},
    ),
    "Qwen3.5": NativeCalls(
        _with_schema_types(
            _named_calls_field(
                r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
                "</tool_call>",
                "xml-inline",
                tag_pattern=r"<parameter=(?P<key>[^<>\n]+)>\n?"
                r"(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>",
                value_parser=_VERBATIM,
            )
        ),
        marker=_CALL_TAG,
        form="<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    ),
    "GLM": NativeCalls(
        _with_schema_types(
            _named_calls_field(
                r"<tool_call>\s*(?P<name>[\w.-]+)(?=\s*<)",
                "</tool_call>",
                "xml-inline",
                tag_pattern=r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>"
                r"(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
                value_parser=_VERBATIM,
            )
        ),
        marker=_CALL_TAG,
        form="<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
    ),
    "Gemma 4": NativeCalls(
        _with_schema_types(
            _named_calls_field(
                r"<\|tool_call>call:(?P<name>[\w.-]+)",
                r"<tool_call\|>",
                "json",
                unquoted_keys=True,
                string_delims=[['<|"|>', '<|"|>']],
            )
        ),
        marker="<|tool_call>",
        form='<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>',
    ),
    "LFM2": NativeCalls(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "repeats": True},
        parse_block=_parse_python_calls,
        marker="<|tool_call_start|>",
        form="<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>",
        reasoning_key="thinking",
    ),
    "OLMo 3": NativeCalls(
        {"open": "<function_calls>", "close": "</function_calls>", "repeats": True},
        parse_block=_parse_python_calls,
        marker="<function_calls>",
        form="<function_calls>NAME(KEY=VALUE)</function_calls>",
    ),
    "gpt-oss": NativeCalls(
        _with_schema_types(_named_calls_field(_HARMONY_CALL, r"(?=<\|(?:call|end|return)\|>)", "json")),
        marker="to=functions.",
        form="JSON on the commentary channel, to=functions.NAME",
        reasoning_key="thinking",
    ),
    "Mistral": NativeCalls(
        _with_schema_types(
            _named_calls_field(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]", r"(?=\[TOOL_CALLS\]|</s>)", "json")
        ),
        marker="[TOOL_CALLS]",
        form="[TOOL_CALLS]NAME[ARGS]{...}",
    ),
}


def candidate_formats(tokenizer: Any) -> list[NativeCalls]:
    """List the formats to try on a chat template, with any that its tokenizer describes first."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    if "tool_calls" not in fields:
        return list(NATIVE_FORMATS.values())
    reasoning_key = "thinking" if "thinking" in fields else "reasoning_content"
    return [NativeCalls(fields["tool_calls"], reasoning_key=reasoning_key), *NATIVE_FORMATS.values()]


def tool_instructions(tools: Sequence[str]) -> str:
    """Write the text that describes tools to a model whose chat template does not support them."""
    return "\n".join(["You have these tools:", *tools, f"To call one, write {_JSON_FORM}"])


def _as_call(parsed: Any) -> ToolCall | None:
    """Return a parsed object as a call, or None unless it has a name and an object of arguments."""
    name = parsed.get("name")
    arguments = parsed.get("arguments", parsed.get("parameters"))
    is_call = isinstance(name, str) and isinstance(arguments, dict) and _is_shallow(arguments)
    return ToolCall(name, arguments) if is_call else None


def _parse_container_arguments(call: ToolCall, tools: Sequence[Schema]) -> ToolCall:
    """Read the lists and objects that a model wrote in Python's syntax, as Qwen3-Coder's template does."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    properties = functions.get(call.name, {}).get("parameters", {}).get("properties", {})
    containers = {
        name
        for name, schema in properties.items()
        if isinstance(schema, dict) and schema.get("type") in ("array", "object")
    }
    arguments = {
        name: parse_cell(value) if name in containers else value for name, value in call.arguments.items()
    }
    return ToolCall(call.name, arguments)


def _flatten(calls: Any) -> list[Any]:
    """Flatten the list of lists that comes from a format with several calls in one block."""
    return [call for inner in calls for call in _flatten(inner)] if isinstance(calls, list) else [calls]


def _is_shallow(value: Any, levels: int = _MAX_ARGUMENT_DEPTH) -> bool:
    """Return whether a value has at most this many levels, counting the innermost values as one."""
    if levels <= 0:
        return False
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return all(_is_shallow(child, levels - 1) for child in children)
