"""Tests that install the imitated card, in a process of their own that `test_imitated_card` starts."""

import gc

import pytest
import torch

from kit import devices
from kit.families import FAMILIES, family_model
from kit.models import job, tiny_model, tiny_tokenizer
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.inference.selfcheck import NumericsCheck
from rollswarm.node.policy.compute import Compute
from rollswarm.node.policy.loading import build_policy, load_initial_weights
from rollswarm.node.policy.memory_plan import MemoryPlan
from rollswarm.node.policy.model import Policy
from rollswarm.node.records import unpack_ids

TRAINING = {"groups_per_step": 1}


@pytest.fixture
def card():
    card = devices.install()
    card.violations.clear()
    gc.collect()
    card.reset_peak()
    yield card
    card.fail_next(0)
    assert {violation.kind for violation in card.violations} <= {devices.Refusal.OVER_CAPACITY}


def trainer_on(card, run_file, home, **choices):
    return ReferenceTrainer(run_file, home, card.device, lambda *_: MemoryPlan(**choices))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_verifies_and_trains_with_compact_weights(card, tmp_path, family):
    family_model(family).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    run_file = write_run(
        tmp_path,
        "model",
        training=TRAINING,
        verification={"logit_error": 1e-4, "margin": 1e-4, "pooled_error": 1e-4, "pooled_loss": 1e-6},
    )
    assert len(set(trainer_on(card, run_file, tmp_path / "home", compact=True).train(until=2))) == 3


def test_an_optimizer_in_host_memory_takes_the_same_steps_and_none_of_the_card(card, tmp_path, model_folder):
    run_file = write_run(tmp_path, model_folder, training=TRAINING)
    results = []
    for host_optimizer in (False, True):
        home = tmp_path / str(host_optimizer)
        first = trainer_on(card, run_file, home, host_optimizer=host_optimizer)
        first.train(until=1)
        first.updater.save_checkpoint()
        first.train(until=2)
        del first
        resumed = trainer_on(card, run_file, home, host_optimizer=host_optimizer)
        hashes, weights = resumed.train(until=3), resumed.context.policy.shape.weights
        gc.collect()
        results.append((hashes, round(card.allocated / weights)))
        del resumed
    assert results == [(hashes, 16), (hashes, 4)]


@pytest.mark.parametrize("compact", [False, True], ids=["float32", "compact"])
def test_any_one_allocation_of_a_step_may_fail_and_the_step_is_the_same(
    card, tmp_path, model_folder, compact
):
    run_file = write_run(
        tmp_path, model_folder, training=TRAINING | {"steps": 100}, sampling={"max_tokens": 4}
    )
    expected = trainer_on(card, run_file, tmp_path / "roomy", host_optimizer=True, compact=compact).train(
        until=24
    )
    machine = trainer_on(card, run_file, tmp_path / "short", host_optimizer=True, compact=compact)
    machine.train(until=1)
    before = card.allocations
    machine.train(until=2)
    in_a_step = card.allocations - before
    failures = card.out_of_memory_errors
    for step in range(3, 25):
        machine.packer._oom_count = 0  # A second failure would halve the packs, and so reorder their sums.
        card.fail_next(after=(step - 3) * in_a_step // 22)
        machine.train(until=step)
    assert machine.train(until=24) == expected
    assert card.out_of_memory_errors - failures >= 20


def test_a_card_that_is_too_small_for_the_plan_gets_smaller_batches_and_packs(card):
    policy = Policy(tiny_model().to(card.device))
    jobs = [job([0, *range(20, 60)], name=name, rows=16, limit=48, stop_ids=()) for name in range(2)]
    sequences = [TokenSequence.of_turn([0], range(first, first + 100)) for first in range(30)]
    engine, packer = TransformersEngine(policy), Packer(policy)

    def generate():
        return [[unpack_ids(completion.tokens) for completion in answer] for answer in engine.generate(jobs)]

    def accumulate():
        packer.zero_gradient()
        for pack in packer.forward(sequences):
            torch.cat(pack.compute_logprobs(1.0).logprobs).mean().mul(len(pack.members)).backward()
        return packer.gradient()

    for work in (generate, lambda: packer.retry_on_oom(accumulate)):
        card.capacity = None
        card.reset_peak()
        expected, weights, failures = work(), card.allocated, card.out_of_memory_errors
        card.capacity = weights + (card.peak - weights) // 4
        torch.testing.assert_close(work(), expected, atol=1e-4, rtol=1e-4)
        assert card.out_of_memory_errors > failures


def test_episodes_go_on_from_cached_turns_whichever_allocation_fails(card):
    def play(policy, failing_allocation=None):
        engine, packer = TransformersEngine(policy), Packer(policy)
        assert engine.decoder.shares_prompts and packer.continued_size(1)
        if failing_allocation is not None:
            card.fail_next(after=failing_allocation)
        before = card.allocations
        prompt = list(range(20, 40))
        for _ in range(2):
            turn = job(prompt, rows=2, limit=2, stop_ids=()).model_copy(update={"may_continue": True})
            [answer] = engine.generate([turn])
            sequences = [TokenSequence.of_turn(prompt, unpack_ids(row.tokens)) for row in answer]

            @torch.no_grad()
            def verify(sequences=sequences):
                [pack] = packer.forward_cached("slot", sequences)
                return torch.cat(pack.compute_logprobs(1.0).logprobs).cpu()

            logprobs = packer.retry_on_oom(verify)
            prompt = [*sequences[0].tokens, 5]
        return (prompt, logprobs), card.allocations - before

    expected, _ = play(Policy(tiny_model()))
    policy = Policy(tiny_model().to(card.device))
    _, allocations = play(policy)
    for failing_allocation in range(0, allocations, allocations // 8):
        torch.testing.assert_close(play(policy, failing_allocation)[0], expected)


async def test_memory_that_cannot_be_done_without_gives_a_message(card):
    card.allows_threads = True
    card.capacity = 100
    with pytest.raises(NodeError, match="Memory ran out on imitated"):
        await Compute()(lambda: torch.ones(100, device=card.device))
    card.allows_threads = False


def test_a_workers_self_check_fits_a_card_that_holds_the_model_only_in_bfloat16(card, tmp_path):
    tiny_model(
        hidden_size=256, intermediate_size=2048, num_hidden_layers=8, initializer_range=0.03
    ).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    run_file = write_run(tmp_path, "model", verification={"numerics": "bf16"}, sampling={"max_tokens": 2})
    trainer = ReferenceTrainer(run_file, tmp_path / "home")
    manifest = trainer.run.manifest
    card.capacity = card.allocated + int(1.4 * manifest.model.weights.size)
    policy = build_policy(manifest.model, card.device, torch.bfloat16)
    load_initial_weights(policy, manifest.model, trainer.run.shards)
    engine = TransformersEngine(policy)
    check = NumericsCheck.measure(policy, engine, manifest.probe, [torch.bfloat16, torch.float32])
    check.measure_again(manifest.probe)
    assert check.errors[torch.float32] < 1e-5 < check.errors[torch.bfloat16] < 0.1
    assert not card.violations


def test_decoding_meets_few_shapes_however_long_it_goes_on(card):
    engine = TransformersEngine(Policy(tiny_model(num_hidden_layers=1).to(card.device)))

    def shapes_after(tokens):
        engine.generate([job([0, 5, 6], limit=tokens, stop_ids=())])
        return len(card.signatures)

    card.signatures.clear()
    assert shapes_after(8) == shapes_after(64)
    before = len(card.signatures)
    assert shapes_after(512) - before < 448 // 2


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("is_prompt", [True, False], ids=["prompt", "completion"])
def test_memory_is_linear_in_the_length(card, family, is_prompt):
    policy = Policy(family_model(family).to(card.device))
    packer = Packer(policy)

    def peak(length):
        long, short = [token % 300 for token in range(length)], [1, 2, 3]
        weights = card.allocated
        card.reset_peak()
        turns = [(long, [first, *short]) if is_prompt else (short, [first, *long]) for first in range(2)]
        for pack in packer.forward([TokenSequence.of_turn(*turn) for turn in turns], recompute=True):
            torch.cat(pack.compute_logprobs(1.0).logprobs).sum().backward()
        packer.zero_gradient()
        if is_prompt:
            TransformersEngine(policy).generate([job(long, limit=2)])
        return card.peak - weights

    assert peak(3000) < 2.3 * peak(1500)
