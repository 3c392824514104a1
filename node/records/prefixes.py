"""Shortening the prompts of a lease, so that an episode's earlier turns are not sent and stored again.

A *sequence* here is the prompt and the completion of a row that has been answered. A shortened row names one
by its hash, and holds only the tokens that follow the part which it shares with it.
"""

import bisect
from collections.abc import Mapping, Sequence

from ...swarm.errors import BadMessage
from ...swarm.wire import sha256
from ..recipe import MAX_SEQUENCE
from .tokens import BYTES_PER_ID, common_prefix_length
from .work import Completion, Job, Prefix, Row

_SHORTEST_PREFIX = 16
"""Fewer tokens than this take less room than the hash that would stand for them."""


class SequenceIndex:
    """The sequences of one group, sorted, so that the longest prefix of a prompt is quick to find."""

    def __init__(self) -> None:
        self._sorted: list[tuple[bytes, bytes]] = []
        """Each sequence, with its hash."""

    def add(self, sequences: Mapping[bytes, bytes]) -> None:
        """Add sequences, which are given by their hashes."""
        for sequence_hash, tokens in sequences.items():
            bisect.insort(self._sorted, (tokens, sequence_hash))

    def shorten(self, job: Job) -> tuple[Job, tuple[bytes, ...]]:
        """Return the job with its prompts shortened, and the sequences that it then needs."""
        rows = []
        needed: dict[bytes, bytes] = {}
        for row in job.rows:
            position = bisect.bisect(self._sorted, (row.prompt,))
            matches = (
                (common_prefix_length(row.prompt[:-BYTES_PER_ID], tokens), tokens, sequence_hash)
                for tokens, sequence_hash in self._sorted[max(position - 1, 0) : position + 1]
            )
            length, tokens, sequence_hash = max(matches, default=(0, b"", b""))
            if length >= _SHORTEST_PREFIX:
                needed[sequence_hash] = tokens
                prefix = Prefix(sequence=sequence_hash, length=length)
                row = row.model_copy(update={"prefix": prefix, "prompt": row.prompt[BYTES_PER_ID * length :]})
            rows.append(row)
        return job.model_copy(update={"rows": tuple(rows)}), tuple(needed.values())


def by_hash(sequences: Sequence[bytes]) -> dict[bytes, bytes]:
    """Key sequences by the hashes that name them."""
    return {sha256(tokens): tokens for tokens in sequences}


def sequences_of(job: Job, completions: Sequence[Completion]) -> dict[bytes, bytes]:
    """Return the sequences of an answered job with whole prompts, by their hashes."""
    rows = zip(job.rows, completions, strict=True)
    return by_hash([row.prompt + completion.tokens for row, completion in rows])


def with_whole_prompts(job: Job, sequences: Mapping[bytes, bytes]) -> Job:
    """Undo the shortening of a job's prompts. Raises BadMessage if it names what is not in `sequences`."""
    if not any(row.prefix for row in job.rows):
        return job

    def restore(row: Row) -> Row:
        if row.prefix is None:
            return row
        size = BYTES_PER_ID * row.prefix.length
        start = sequences.get(row.prefix.sequence, b"")[:size]
        if len(start) < size or size + len(row.prompt) > BYTES_PER_ID * MAX_SEQUENCE:
            raise BadMessage("a lease continues a sequence that is unknown, or too long")
        return row.model_copy(update={"prefix": None, "prompt": start + row.prompt})

    return job.model_copy(update={"rows": tuple(map(restore, job.rows))})
