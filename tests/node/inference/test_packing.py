import pytest
import torch

from kit.families import FAMILIES, family_model
from kit.models import ARCHITECTURES, VOCABULARY, chunks_of, plain_logits, tiny_policy
from rollswarm.node.inference import tree_attention
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.inference.prefix_tree import PrefixTree
from rollswarm.node.policy.model import Policy
from rollswarm.node.records import Rollout, Segment, pack_ids

PROMPT, OTHER = [0, 40, 41, 42, 43], [0, 40, 50]
TURNS = [
    (PROMPT, [60, 61, 62, 1]),
    (PROMPT, [60, 61, 63]),
    (PROMPT, [1]),
    (PROMPT, [60, 61, 62, 1]),
    (OTHER, list(range(70, 90))),
    (OTHER, [70, 1]),
]
TRANSCRIPTS = [TokenSequence.of_turn(*turn) for turn in TURNS]


@pytest.mark.parametrize("is_thrifty", [False, True], ids=["whole", "in chunks and blocks, recomputed"])
@pytest.mark.parametrize("architecture", ARCHITECTURES | FAMILIES)
def test_logits_and_gradients_are_those_of_plain_passes(architecture, is_thrifty, monkeypatch):
    policy = Policy(family_model(architecture)) if architecture in FAMILIES else tiny_policy(architecture)
    if is_thrifty:
        policy.plan = chunks_of(3 * VOCABULARY)
        monkeypatch.setattr(tree_attention, "SMALL_BLOCK", 4)
    model = policy.model

    expected = [plain_logits(model, *turn) for turn in TURNS]
    losses = [
        -(turn_logits / 0.8).log_softmax(-1)[range(len(ids)), ids]
        for turn_logits, (_, ids) in zip(expected, TURNS, strict=True)
    ]
    gradients = torch.autograd.grad(torch.cat(losses).sum(), list(model.parameters()), allow_unused=True)

    packs = list(Packer(policy).forward(TRANSCRIPTS, recompute=is_thrifty))
    assert [member for pack in packs for member in pack.members] == TRANSCRIPTS
    torch.testing.assert_close(
        [logits for pack in packs for logits in pack.sequence_logits()], expected, atol=2e-5, rtol=0
    )
    sum(-torch.cat(pack.compute_logprobs(0.8).logprobs).sum() for pack in packs).backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()], list(gradients), atol=5e-4, rtol=1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2"])
def test_a_shared_prefix_is_computed_once(architecture):
    policy = tiny_policy(architecture)
    packer, shapes = Packer(policy), []
    assert packer.can_pack
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    [pack] = packer.forward(TRANSCRIPTS)
    prefixes = {
        transcript.inputs[:end] for transcript in TRANSCRIPTS for end in range(1, len(transcript.inputs) + 1)
    }
    assert shapes == [(1, len(prefixes))]
    assert pack.hidden_states.shape == (4 + 20, 32)


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_a_model_that_ignores_masks_or_positions_is_not_packed(architecture):
    assert not Packer(tiny_policy(architecture)).can_pack


def test_a_pack_stays_within_its_budget():
    transcripts = [TokenSequence.of_turn(PROMPT, range(first, first + 11)) for first in range(20, 25)]
    assert [len(pack.members) for pack in Packer(tiny_policy()).forward(transcripts, 30)] == [2, 2, 1]


def test_attention_over_many_completions_costs_far_less_than_the_packs_square():
    packer = Packer(tiny_policy())
    transcripts = [TokenSequence.of_turn(PROMPT, range(first, first + 11)) for first in range(20, 55)]
    assert packer.can_pack
    with torch.profiler.profile(record_shapes=True) as profile:
        [_] = packer.forward(transcripts)
    shapes = [
        event.input_shapes for event in profile.events() if event.name == "aten::scaled_dot_product_attention"
    ]
    assert shapes and all(keys[2] < 150 for _, keys, *_ in shapes)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_turn_after_long_histories_attends_row_by_row_and_has_plain_gradients(architecture):
    policy = tiny_policy(architecture)
    packer, parameters = Packer(policy), list(policy.model.parameters())
    assert packer.continued_size(1)
    histories = [[row, *range(20, 220)] for row in range(4)]
    first = PrefixTree.of(TokenSequence.of_turn(history[:-1], history[-1:]) for history in histories)
    reply = list(range(230, 254))
    second = PrefixTree.of((TokenSequence.of_turn(history, reply) for history in histories), first)
    earlier = tree_attention.KeysAndValues()
    packer.continue_pack(first, earlier, recompute=False)
    later = tree_attention.KeysAndValues(earlier)
    with torch.profiler.profile(record_shapes=True) as profile:
        logits = list(packer.continue_pack(second, later, recompute=False).sequence_logits())
    scores = [event.input_shapes[0] for event in profile.events() if event.name.endswith("::softmax")]
    fused = [event.input_shapes[1] for event in profile.events() if event.name.endswith("product_attention")]
    assert max([shape[-1] for shape in scores] + [shape[2] for shape in fused]) == 201 + 23

    expected = [plain_logits(policy.model, history, reply) for history in histories]
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)

    def gradient_of(logits_by_row):
        loss = torch.cat(logits_by_row).square().mean()
        return torch.autograd.grad(loss, parameters)

    torch.testing.assert_close(gradient_of(logits), gradient_of(expected), atol=1e-5, rtol=1e-4)


def test_a_prompt_beyond_the_budget_is_still_shared():
    transcripts = [TokenSequence.of_turn(range(100), [first, 5, 6]) for first in range(8)]
    assert [len(pack.members) for pack in Packer(tiny_policy()).forward(transcripts, 30)] == [8]


def test_the_backward_pass_is_left_neither_all_logits_nor_the_layers_of_a_long_pack():
    policy = tiny_policy(plan=chunks_of(8 * 4096), vocab_size=4096)
    weights = {tensor.untyped_storage().data_ptr() for tensor in policy.tensors.values()}

    def floats_kept(tokens):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            [pack] = Packer(policy).forward([TokenSequence.of_turn(PROMPT, range(tokens))], 16)
            assert len(pack.compute_logprobs(1.0).logprobs[0]) == tokens
        return sum(size for place, size in kept.items() if place not in weights)

    assert (floats_kept(800) - floats_kept(400)) / 400 < 10 * policy.config.hidden_size


@pytest.mark.parametrize("changes", [{}, {"logit_scale": 2.0}], ids=["known", "misleading config"])
def test_a_head_runs_apart_only_if_that_gives_the_models_logits(changes):
    policy = tiny_policy("gemma2", **changes)
    [pack] = Packer(policy).forward(TRANSCRIPTS[2:3])
    assert pack.hidden_states.shape[1] == (VOCABULARY if changes else 32)
    torch.testing.assert_close(next(pack.sequence_logits()), plain_logits(policy.model, *TURNS[2]))


def test_only_sampled_segments_of_a_rollout_bear_loss():
    given, sampled = (
        Segment(tokens=pack_ids([7, 8])),
        Segment(tokens=pack_ids([9]), behaviour_logprobs=bytes(4)),
    )
    rollout = Rollout(segments=(given, sampled, given, sampled), stopped=False)
    assert TokenSequence.of_rollout(rollout) == TokenSequence((7, 8, 9, 7, 8, 9), (2, 5))
