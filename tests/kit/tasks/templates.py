"""The chat templates that trl ships, each on a tiny tokenizer that has the template's control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from kit.models import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>')
_TAG = re.compile(r"</?(?:think|tool_call|function_calls|arg_key|arg_value)>")


def tokenizer_of(name, eos="</s>", special_tags=True):
    """With `special_tags`, tags such as <think> are special tokens too, as they are in some models."""
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), eos, special_tags)


def tokenizer_for(template, eos="</s>", special_tags=True):
    """The same, for a template's text."""
    tokenizer = tiny_tokenizer(template)
    controls = {*_CONTROL.findall(template), eos}
    tags = set(_TAG.findall(template))
    if "<|tool_response_start|>" in template:
        controls |= {"<|tool_call_start|>", "<|tool_call_end|>"}
    if "<|channel|>" in template:
        controls.add("<|constrain|>")
    tokenizer.add_tokens(sorted(controls), special_tokens=True)
    tokenizer.add_tokens(sorted(tags), special_tokens=special_tags)
    tokenizer.eos_token = eos
    return tokenizer
