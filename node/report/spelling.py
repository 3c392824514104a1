"""Token ids as text, without transformers."""

from collections.abc import Sequence
from typing import Self

from tokenizers import Tokenizer

from ..run.tokenizer_files import TokenizerFiles

_LONGEST_CHARACTER = 8
"""In tokens, with room to spare."""


class Spelling:
    """Without a tokenizer, each token is spelt as its id."""

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def load(cls, packed: bytes) -> Self:
        try:
            return cls(Tokenizer.from_buffer(TokenizerFiles.decode(packed).files["tokenizer.json"]))
        except (
            BaseException
        ) as error:  # The library raises plain Exceptions, and its panics are not even that.
            if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
                raise
            return cls()

    @property
    def has_words(self) -> bool:
        return self._tokenizer is not None

    def text(self, ids: Sequence[int], *, special: bool = True) -> str:
        if self._tokenizer is None:
            return "".join(f"<{each}>" for each in ids)
        return self._tokenizer.decode(list(ids), skip_special_tokens=not special)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """`text(ids)`, cut into a piece for each token. A character that spans tokens goes to the last."""
        tokenizer, whole = self._tokenizer, self.text(ids)
        # A model may have more ids than its tokenizer, and those spell nothing.
        places = [at for at, each in enumerate(ids) if tokenizer is None or tokenizer.id_to_token(each)]
        known, pieces = [ids[at] for at in places], [""] * len(ids)
        start = done = cursor = 0
        for end, place in enumerate(places, 1):
            # A token is read after the one before it, since a decoder may trim the start of a text.
            new = self.text(known[start:end])[len(self.text(known[start:done])) :]
            if end == len(places):
                pieces[place] = whole[cursor:]
            elif whole.startswith(new, cursor) or end - done >= _LONGEST_CHARACTER:
                pieces[place] = whole[cursor : cursor + len(new)]
                # What spelt nothing may be the middle of a broken character, and would be misread alone.
                start = done if new or end - start > 2 * _LONGEST_CHARACTER else start
                done, cursor = end, cursor + len(new)
        return pieces
