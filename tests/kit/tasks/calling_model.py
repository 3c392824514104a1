"""A tiny random model that calls tools, with no training: each whole call is one token of its vocabulary."""

from kit.models import VOCABULARY, tiny_model, tiny_tokenizer


def save_calling_model(folder, calls, **changes):
    """`calls` are up to 42 distinct texts. With that many, about one token in seven is a call."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(calls))
    assert len(tokenizer) <= VOCABULARY
    tokenizer.save_pretrained(folder)
    tiny_model(**{"max_position_embeddings": 4096} | changes).save_pretrained(folder)
    return folder
