"""The document that a manifest names as its tokenizer."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from ...swarm.wire import Document

# No path, and nothing that Python or transformers would run or unpickle.
FILE_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.-]{0,100}\.(json|txt|model|jinja|tiktoken|spm)")


def _check_name(name: str) -> str:
    if not FILE_NAME.fullmatch(name):
        raise ValueError("not the name of a tokenizer's file")
    return name


class TokenizerFiles(Document):
    KIND: ClassVar[str] = "tokenizer"

    files: Annotated[dict[Annotated[str, AfterValidator(_check_name)], bytes], Field(max_length=64)]
