"""The turns of an episode: storing them as one rollout, and arranging them into sequences to train on.

A turn is a prompt and the reply that was sampled for it. Usually its prompt extends the turn before. An agent
may also summarize its history, drop reasoning or make calls in parallel, and so start other sequences.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...swarm.errors import BadMessage
from ...swarm.wire import derive, sha256
from .groups import Rollout, Segment
from .tokens import BYTES_PER_ID, common_prefix_length


class TurnSequence(NamedTuple):
    """Turns of one rollout, of which each extends the one before."""

    segments: tuple[Segment, ...]
    """Alternately given and sampled."""
    turns: tuple[int, ...]
    """The number of each of them in the rollout."""


def turn_seeds(sample: int, prompt: bytes, limit: int) -> Iterator[int]:
    """Yield the `Row.sample` for the first time that a rollout makes a request, the second, and so on."""
    prompt_hash = sha256(prompt)
    for repeat in range(1 << 32):
        yield int.from_bytes(derive("request", sample, prompt_hash, limit, repeat)[:4])


def join_turns(turns: Sequence[Rollout]) -> tuple[Segment, ...]:
    """Join rollouts of one turn each into an episode's segments, which hold no shared prefix twice."""
    segments: list[Segment] = []
    earlier: list[bytes] = []
    for turn in turns:
        prompt, reply = turn.up_to_stop.segments
        if not earlier:
            segments.append(prompt)
        elif prompt.tokens.startswith(earlier[-1]):
            segments.append(Segment(tokens=prompt.tokens[len(earlier[-1]) :]))
        else:
            lengths = [common_prefix_length(prompt.tokens, tokens) for tokens in earlier]
            length = max(lengths)
            new_tokens = prompt.tokens[BYTES_PER_ID * length :]
            segments.append(Segment(tokens=new_tokens, after=(lengths.index(length), length)))
        segments.append(reply)
        earlier.append(prompt.tokens + reply.tokens)
    return tuple(segments)


def split_turns(rollout: Rollout) -> Iterator[tuple[bytes, Segment]]:
    """Yield the whole prompt and the reply of each of a rollout's turns. Raises BadMessage."""
    earlier: list[bytes] = []
    for given, reply in zip(rollout.segments[::2], rollout.segments[1::2], strict=False):
        start = earlier[-1] if earlier else b""
        if given.after is not None:
            turn, length = given.after
            if turn >= len(earlier):
                raise BadMessage("a turn continues one that does not come before it")
            start = earlier[turn][: BYTES_PER_ID * length]
        prompt = start + given.tokens
        yield prompt, reply
        earlier.append(prompt + reply.tokens)


def split_sequences(rollout: Rollout) -> list[TurnSequence]:
    """Arrange a rollout's turns into sequences, in which each reply counts as sampled exactly once.

    The result depends on the tokens alone, and not on the order in which parallel requests arrived.
    """
    if all(segment.after is None for segment in rollout.segments):
        return [TurnSequence(rollout.segments, tuple(range(len(rollout.segments) // 2)))]
    turns = [
        (prompt + reply.tokens, len(prompt), number, reply)
        for number, (prompt, reply) in enumerate(split_turns(rollout))
    ]
    sequences: list[TurnSequence] = []
    last_tokens = b""
    # Sorting puts each turn right before those that extend it.
    for tokens, prompt_bytes, number, reply in sorted(turns):
        prompt = tokens[:prompt_bytes]
        if sequences and prompt.startswith(last_tokens):
            start = sequences.pop()
            prompt = prompt[len(last_tokens) :]
        else:
            start = TurnSequence((), ())
        sequences.append(
            TurnSequence((*start.segments, Segment(tokens=prompt), reply), (*start.turns, number))
        )
        last_tokens = tokens
    return sequences
