"""Verifying an episode's turns from cached keys and values, against plain transformers passes."""

import random

import pytest
import torch

from kit.families import FAMILIES, family_model
from kit.models import plain_logits, tiny_policy
from rollswarm.node.inference import cached_attention, packing
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.policy.memory_plan import MemoryPlan, PassSizes
from rollswarm.node.policy.model import Policy

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, their width, float32.


class Verifier:
    """A packer that checks every logit against a plain pass, and counts the tokens that its model runs."""

    def __init__(self, policy):
        self.packer = Packer(policy)
        self.packer.continued_size(1)  # Its probes run now.
        self.passes = []
        self._embeddings = policy.model.get_input_embeddings()

    @torch.no_grad()
    def run(self, turns, owner="slot"):
        """Verify (prompt, reply) pairs, and return how many tokens that took."""
        sequences = [TokenSequence.of_turn(*turn) for turn in turns]
        self.passes = []
        with self._embeddings.register_forward_hook(lambda _, ids, __: self.passes.append(ids[0].numel())):
            packs = self.packer.retry_on_oom(lambda: list(self.packer.forward_cached(owner, sequences)))
        assert [member for pack in packs for member in pack.members] == sequences
        expected = [plain_logits(self.packer.policy.model, *turn) for turn in turns]
        logits = [logits for pack in packs for logits in pack.sequence_logits()]
        torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
        return sum(self.passes)


def with_room_for(tokens, **plan):
    return Verifier(tiny_policy(plan=MemoryPlan(activation_bytes=tokens * TOKEN_BYTES, **plan)))


def ids(first, count):
    return list(range(first, first + count))


@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "mistral", "gemma2", "qwen3_moe", "gemma3_text", "smollm3"]
)
def test_a_turn_runs_only_the_tokens_that_are_new(architecture):
    policy = Policy(family_model(architecture)) if architecture in FAMILIES else tiny_policy(architecture)
    verifier = Verifier(policy)
    system, first, second = ids(10, 20), ids(100, 6), ids(110, 9)
    assert verifier.run([(system, first), (system, second), (system, first)]) == 20 + 5 + 8
    extended = [*system, *first, *ids(120, 4)]
    without_reasoning = [*system, *second[:2], *ids(130, 3)]
    assert verifier.run([(extended, ids(140, 3)), (without_reasoning, ids(150, 3))]) == (1 + 4 + 2) + (3 + 2)
    assert len(verifier.passes) == 1
    summarised = [*system[:15], 7]
    assert (
        verifier.run([(summarised, [8, 9]), ([5], [6, 7]), ([*extended, *ids(140, 3), 9], [4])]) == 2 + 2 + 2
    )
    assert verifier.run([(system, second)]) == 9, "a reply that is verified again needs its logits again"


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("room", [0, 60, 10_000])
def test_any_prompts_give_plain_logits_within_any_room(architecture, room, monkeypatch):
    monkeypatch.setattr(packing, "NO_GRAD_PACK_TOKENS", 16)
    monkeypatch.setattr(cached_attention, "LARGE_BLOCK", 5)
    monkeypatch.setattr(cached_attention, "SMALL_BLOCK", 5)
    plan = MemoryPlan(activation_bytes=room * TOKEN_BYTES, passes=PassSizes(pack_tokens=16))
    verifier = Verifier(tiny_policy(architecture, plan=plan))
    choose = random.Random(0)
    seen = [[]]
    for _ in range(15):
        turns = []
        for earlier in choose.choices(seen[-8:], k=choose.randint(1, 4)):
            kept = earlier[: choose.choice([len(earlier), choose.randint(0, len(earlier))])]
            prompt = kept + choose.choices((30, 31), k=choose.choice([1, 3, 25]))
            turns.append((prompt, choose.choices((30, 31), k=choose.randint(1, 6))))
        verifier.run(turns, owner=choose.randrange(2))
        seen += [prompt + reply for prompt, reply in turns]
        assert verifier.packer.cached_bytes <= room * TOKEN_BYTES


def test_a_long_prompt_is_run_in_parts_and_once_for_its_group(monkeypatch):
    monkeypatch.setattr(packing, "NO_GRAD_PACK_TOKENS", 16)
    turns = [(ids(10, 70), ids(100 + 5 * row, 5)) for row in range(6)]
    verifier = with_room_for(1000, passes=PassSizes(pack_tokens=16))
    assert verifier.run(turns) <= 70 + 6 * 4 + 2
    assert max(verifier.passes) <= 16
    assert with_room_for(0, passes=PassSizes(pack_tokens=16)).run(turns) == 70 + 6 * 4


def test_each_row_attends_to_its_own_keys_alone():
    verifier = with_room_for(1000)
    histories = [ids(10 + 30 * row, 30) for row in range(8)]
    verifier.run([(history[:-2], history[-2:]) for history in histories])
    sequences = [TokenSequence.of_turn([*history, 5], [6, 7]) for history in histories]
    with torch.profiler.profile(record_shapes=True) as profile:
        list(verifier.packer.forward_cached("slot", sequences))
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert {(call.input_shapes[0][2], call.input_shapes[1][2]) for call in calls} == {(3, 32)}


def test_owners_share_nothing_and_are_dropped_apart():
    verifier = with_room_for(1000)
    policy = verifier.packer.policy
    old, new = list(policy.serialize()), list(tiny_policy(seed=1).serialize())
    first, second = (ids(10, 20), [5, 6]), ([*ids(10, 20), 5, 6], [7])
    for owner, weights in enumerate([old, new]):
        policy.load(weights)
        assert verifier.run([first], owner) == 21
    assert verifier.packer.cached_bytes == 2 * 21 * TOKEN_BYTES
    verifier.packer.drop_cached(lambda owner: owner == 0)
    assert verifier.packer.cached_bytes == 21 * TOKEN_BYTES
    assert verifier.run([second], 1) == 1
    policy.load(old)
    assert verifier.run([second], 0) == 22


def test_episodes_that_do_not_all_fit_keep_their_places_until_they_end():
    verifier = with_room_for(250)

    def cycle(first_episode, turn):
        """Give eight episodes of 40 tokens a turn each, and count those that started from the cache."""
        episodes = range(first_episode, first_episode + 8)
        return sum(verifier.run([([episode] * (40 + turn), [episode])]) < 10 for episode in episodes)

    assert [cycle(10, turn) >= 4 for turn in range(4)] == [False, True, True, True]
    assert [cycle(30, turn) >= 4 for turn in range(5)][-2:] == [True, True]


def test_graphs_and_engines_take_the_memory_back():
    verifier = with_room_for(1000)
    packer = verifier.packer
    turns = [(ids(10, 200), [5])]
    verifier.run(turns)
    with packer.engine():
        assert not packer.cached_bytes
    verifier.run(turns)
    list(packer.forward([TokenSequence.of_turn([1], [2])]))
    assert packer.cached_bytes
    list(packer.forward([TokenSequence.of_turn([1], ids(10, 200))]))
    assert not packer.cached_bytes
    packer.graph_bytes = lambda: 900 * TOKEN_BYTES
    verifier.run(turns)
    assert not packer.cached_bytes


def test_running_out_of_memory_frees_the_cache_before_it_changes_any_pack():
    verifier = with_room_for(1000)
    packer = verifier.packer
    verifier.run([(ids(10, 20), [5])])

    def fail_while_cached(*_):
        if packer.cached_bytes:
            raise torch.OutOfMemoryError

    with packer.policy.model.model.norm.register_forward_hook(fail_while_cached):
        assert verifier.run([(ids(10, 21), [5])]) == 1 + 21
    assert packer.spare_activation_bytes == 1000 * TOKEN_BYTES


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_a_model_that_cannot_continue_runs_whole_sequences(architecture):
    verifier = Verifier(tiny_policy(architecture))
    assert [verifier.run([(ids(10, length), [5])]) for length in (20, 21)] == [20, 21]
