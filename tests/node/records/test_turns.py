"""Storing an episode's turns, and arranging them into sequences, on seeded random agents."""

import random
from collections import Counter

import pytest

from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.records import (
    Episode,
    Rollout,
    Segment,
    join_turns,
    pack_ids,
    split_sequences,
    split_turns,
    unpack_ids,
)


def random_turns(rng):
    """Prompts that extend, cut short, repeat or ignore earlier turns. Few distinct ids make many collide."""

    def some_ids(least):
        return tuple(rng.choices((1, 2, 300), k=rng.randint(least, 3)))

    turns = []
    for _ in range(rng.randint(1, 8)):
        prompt, reply = rng.choice(turns) if turns else ((), ())
        start = rng.choice([prompt + reply, prompt + reply, (prompt + reply)[:2], prompt, ()])
        turns.append((start + some_ids(0 if start else 1), some_ids(1)))
    return turns


def joined(turns):
    def as_rollout(prompt, reply):
        sampled = Segment(tokens=pack_ids(reply), behaviour_logprobs=bytes(4 * len(reply)))
        return Rollout(segments=(Segment(tokens=pack_ids(prompt)), sampled), stopped=True)

    segments = join_turns([as_rollout(*turn) for turn in turns])
    return Rollout.decode(Rollout(segments=segments, stopped=True, episode=Episode()).encode())


def token_sequences(rollout):
    parts = (rollout.model_copy(update={"segments": part.segments}) for part in split_sequences(rollout))
    return list(map(TokenSequence.of_rollout, parts))


@pytest.mark.parametrize("seed", range(3))
def test_each_sampled_token_is_trained_on_once_after_its_own_prompt_whatever_the_order_of_arrival(seed):
    rng = random.Random(seed)
    for _ in range(100):
        turns = random_turns(rng)
        rollout = joined(turns)
        assert [
            (unpack_ids(prompt), unpack_ids(reply.tokens)) for prompt, reply in split_turns(rollout)
        ] == turns
        sequences = token_sequences(rollout)
        trained = Counter(
            sequence.tokens[: index + 1] for sequence in sequences for index in sequence.sampled
        )
        assert trained == Counter(
            prompt + reply[: index + 1] for prompt, reply in turns for index in range(len(reply))
        )
        assert token_sequences(joined(rng.sample(turns, len(turns)))) == sequences


def test_a_history_whose_reasoning_is_dropped_is_stored_in_linear_room():
    def stored_tokens(turn_count):
        history, turns = (9,) * 10, []
        for turn in range(turn_count):
            turns.append((history, (7, 7, 7, 100 + turn)))
            history += (100 + turn, 8, 8)
        return sum(len(unpack_ids(segment.tokens)) for segment in joined(turns).segments)

    assert stored_tokens(41) - stored_tokens(21) == stored_tokens(21) - stored_tokens(1) == 20 * 7
