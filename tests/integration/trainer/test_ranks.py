"""Two gloo ranks under FSDP2 against one device. This process is rank 0, and the other is a real command."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from kit import cheats
from kit.models import job, save_tiny_model, tiny_model
from kit.nodes import Nodes
from kit.ranks import Sabotage, ShardedReferenceTrainer, Weigh, Weights, as_rank_zero, weight
from kit.reference_trainer import CPU, ReferenceTrainer
from kit.runs import FLOAT32, write_run
from rollswarm.node.errors import Float16Overflow, TransientError
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.optim import optimizer
from rollswarm.node.ranks import passes
from rollswarm.node.records import Batch, unpack_ids
from rollswarm.node.rollouts.calibration import generate_honestly
from rollswarm.node.rollouts.verification import VerificationPass, collect_evidence, decide_verdict
from rollswarm.verify import Tolerance

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

TRAINING = {"groups_per_step": 3, "micro_batch_tokens": 70, "steps": 9}
LOSS = """
def own(logprobs, reference_logprobs, entropy, advantage):
    return -advantage * logprobs + 0.1 * (logprobs - reference_logprobs) ** 2 - 0.01 * entropy
"""
JOBS = [job([0, 40, 41 + name], name=name, limit=3 + 2 * name) for name in range(3)]


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("ranks"), quick=True) as nodes, as_rank_zero(nodes, 2) as coordinator:
        yield coordinator


@pytest.fixture
def pair(coordinator, model_folder, tmp_path):
    """One device's machine after some steps, and two ranks' on a copy of its folder."""

    def start(steps=0, model=model_folder, training=TRAINING, **sections):
        run_file = write_run(tmp_path / "run", model, training=FLOAT32 | training, **sections)
        (run_file.parent / "loss.py").write_text(LOSS)
        one = ReferenceTrainer(run_file, tmp_path / "one")
        one.train(until=steps)
        one.updater.save_checkpoint()
        shutil.copytree(tmp_path / "one", tmp_path / "two")
        return one, ShardedReferenceTrainer(run_file, tmp_path / "two", coordinator)

    return start


def gradient(machine, batch):
    return machine.updater.compute_gradient(machine.run.state.step + 1, batch, lambda *_: None)


def distance(found, expected):
    """The largest over the tensors, relative to each one's norm."""
    assert list(found.sums) == list(expected.sums) and found.count == expected.count
    assert found.norm == pytest.approx(expected.norm, rel=1e-5)
    assert found.metrics.means == pytest.approx(expected.metrics.means, rel=1e-3, abs=1e-6)
    return max(
        float((found.sums[name] - total).norm() / total.norm()) for name, total in expected.sums.items()
    )


def state(machine):
    updater = machine.updater
    return [updater.read_piece(piece)[1] for piece in range(len(updater._optimizer.pieces))]


def test_two_ranks_give_one_ranks_gradient_whatever_the_number_of_packs(pair):
    one, two = pair(steps=1)
    groups, counts = one.groups(2), set()
    for size in (1, 2, 3):
        batch = Batch(groups=tuple(groups[:size]))
        transcripts = [
            TokenSequence.of_rollout(rollout) for group in batch.groups for rollout in group.rollouts
        ]
        counts.add(len(list(one.packer.forward(transcripts, TRAINING["micro_batch_tokens"]))))
        print(f"gradient difference: {(found := distance(gradient(two, batch), gradient(one, batch))):.2g}")
        assert found < 1e-6
    assert {count % 2 for count in counts} == {0, 1} and max(counts) > 2


def test_each_rank_holds_half_of_the_policy_the_gradient_and_the_optimizer(pair, coordinator):
    one, two = pair()
    batch = Batch(groups=tuple(one.groups(1)))
    gradient(two, batch)  # Nothing refers to this one, so the ranks drop it.
    ours, whole = gradient(two, batch), gradient(one, batch)
    expected = Weights(
        policy=weight(one.context.policy.tensors.values()),
        gradients=weight(whole.sums.values()),
        optimizer=weight(one.updater._optimizer.state.values()),
    )
    for found in coordinator.ask(Weigh(), Weights):
        print(f"a rank holds {found} of {expected}")
        assert dict(found) == pytest.approx({name: size / 2 for name, size in expected}, rel=0.01)
    assert ours.sums and state(two) == state(one), "the dithered masters must be those of one rank"


def test_checkpoints_pass_both_ways_and_steps_since_are_replayed(pair, coordinator, tmp_path):
    one, two = pair(steps=2)
    assert (two.resumed_from, two.warnings) == (2, []) and state(two) == state(one)

    for machine in (one, two):
        machine.train(until=3)
        machine.updater.save_checkpoint()
    saved, expected = (trainer.updater.checkpoints.load(3, CPU) for trainer in (two, one))
    torch.testing.assert_close(saved, expected, rtol=1e-4, atol=1e-6)
    back = ReferenceTrainer(tmp_path / "run/run.toml", tmp_path / "two")
    assert (back.resumed_from, back.warnings) == (3, []) and state(back) == state(two)

    hashes, before = two.train(until=4), state(two)
    again = ShardedReferenceTrainer(tmp_path / "run/run.toml", tmp_path / "two", coordinator)
    assert again.resumed_from == 3 and state(again) == before and len(set(hashes)) == 5


def test_a_damaged_checkpoint_gives_way_to_a_replay_and_a_rollback_starts_afresh(pair, coordinator, tmp_path):
    one, _ = pair(steps=2)
    [path] = (tmp_path / "two").rglob("2.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"torn")
    two = ShardedReferenceTrainer(tmp_path / "run/run.toml", tmp_path / "two", coordinator)
    assert two.resumed_from == 0 and "is damaged" in two.warnings[0]
    for machine in (one, two):
        machine.roll_back(1)
    assert state(two) == state(one)


def test_the_optimizer_is_handed_over_in_pieces_that_straddle_the_ranks(pair, monkeypatch):
    monkeypatch.setattr(optimizer, "PIECE_VALUES", 1500)
    one, two = pair(steps=1)
    two.updater._reset_optimizer(1)
    two.updater._optimizer_step = None
    assert state(one) and not two.updater.has_optimizer
    two.updater.expect_handover()
    for piece in sorted(two.updater.missing_pieces):
        assert two.updater.write_piece(piece, *one.updater.read_piece(piece))
    assert state(two) == state(one)


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 1}}], ids=["whole", "an adapter with empty slices"])
def test_an_owners_loss_with_a_reference_needs_no_file_on_the_other_rank(pair, lora):
    training = TRAINING | {"gradient_checkpointing": True, "learning_rate": 1e-2}
    one, two = pair(steps=2, training=training, loss={"use": "loss.py:own", "kl": 0.1}, **lora)
    batch = Batch(groups=tuple(one.groups(3)))  # The first that a version other than the reference samples.
    assert distance(sharded := gradient(two, batch), gradient(one, batch)) < 1e-5
    assert sharded.metrics.means["kl"] > 1e-5 and sharded.metrics.means["loss"]
    assert len(set(two.train(until=3))) == 4


def test_the_reference_of_a_run_that_starts_from_an_adapter_is_that_adapter(pair, tmp_path, model_folder):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(tiny_model(), config).save_pretrained(tmp_path / "adapter")
    lora = {"init": str(tmp_path / "adapter")}
    one, two = pair(steps=2, training=TRAINING | {"learning_rate": 1e-2}, loss={"kl": 10.0}, lora=lora)
    batch = Batch(groups=tuple(one.groups(3)))
    assert distance(gradient(two, batch), gradient(one, batch)) < 1e-5
    assert len(set(two.train(until=3))) == 4


@pytest.mark.parametrize(("rank", "backward"), [(1, False), (1, True), (0, True)])
def test_when_one_rank_runs_out_of_memory_all_do_the_pass_again(pair, coordinator, caplog, rank, backward):
    one, two = pair()
    batch = Batch(groups=tuple(one.groups(1)))
    assert two.packer.can_pack
    coordinator.tell(Sabotage(rank=rank, backward=backward))
    assert distance(gradient(two, batch), gradient(one, batch)) < 1e-6
    assert "out of memory" in caplog.text


def test_another_failure_names_its_rank_and_leaves_the_ranks_in_step(pair, coordinator):
    one, two = pair()
    batch = Batch(groups=tuple(one.groups(1)))
    coordinator.tell(Sabotage(rank=0, backward=True, words="a bad kernel"))
    with pytest.raises(TransientError, match=r"Rank 0 of this trainer failed: .*a bad kernel"):
        gradient(two, batch)
    assert distance(gradient(two, batch), gradient(one, batch)) < 1e-6


def test_a_proof_is_judged_in_the_training_pass_on_whichever_rank_runs_it(pair, monkeypatch):
    # A group stays in one pack if its completions are shorter than their prompt.
    one, two = pair(training={"off_policy": "delayed"}, sampling={"max_tokens": 32})
    group = next(group for group in one.groups(1) if not group.is_flat)
    job = one.job(group.slot)
    [answer] = cheats.honest(one.context.policy, [job])
    one_pass = two.updater.new_one_pass_gradient(1)
    packs_by_pass = []
    run_on_ranks = passes._ParallelPacks._forward

    def counted(parallel, *arguments):
        packs_by_pass.append(len(parallel.packs))
        return run_on_ranks(parallel, *arguments)

    def verify(completions):
        check = VerificationPass(job, completions)
        one_pass.forward(group.slot, check.sequences, job.temperature, check.proof_checker)
        return check.finish(two.packer)

    monkeypatch.setattr(passes._ParallelPacks, "_forward", counted)
    for row in (0, len(answer) - 1):
        forged = answer[row].model_copy(update={"proof": bytes(len(answer[row].proof))})
        assert decide_verdict(verify([*answer[:row], forged, *answer[row + 1 :]]), Tolerance()).rejected
    packs_by_pass.clear()
    for (ours, _), (theirs, _) in zip(verify(answer), collect_evidence(one.packer, job, answer), strict=True):
        assert ours.leads == pytest.approx(theirs.leads, abs=1e-4)
    one_pass.add(group)
    found = two.updater.take_gradient(one_pass)
    assert packs_by_pass == [2], "one pass, with a pack on each rank"
    assert distance(found, gradient(one, Batch(groups=(group,)))) < 1e-6


def test_ranks_with_unequal_work_generate_one_devices_tokens_even_if_memory_runs_out(pair, coordinator):
    one, two = pair()
    expected, found = (generate_honestly(trainer.packer, JOBS, "exact") for trainer in (one, two))
    assert tokens(found) == tokens(expected)
    coordinator.tell(Sabotage(rank=1, backward=False, at=6))
    assert tokens(generate_honestly(two.packer, JOBS, "exact")) == tokens(expected)
    rough = generate_honestly(two.packer, JOBS[:1], "bf16")
    assert rough == generate_honestly(one.packer, JOBS[:1], "bf16") != expected[:1]


def test_ranks_generate_in_float16_as_one_device_does_and_report_an_overflow(pair):
    one, two = pair()
    expected = generate_honestly(one.packer, JOBS, "fp16")
    assert tokens(generate_honestly(two.packer, JOBS, "fp16")) == tokens(expected)
    assert generate_honestly(two.packer, JOBS[:1], "fp16") == generate_honestly(one.packer, JOBS[:1], "fp16")
    policy = two.packer.policy
    policy.tensors["model.norm.weight"].data.fill_(1e5)
    policy.scatter(policy.tensors)
    with pytest.raises(Float16Overflow):
        generate_honestly(two.packer, JOBS, "fp16")
    assert generate_honestly(two.packer, JOBS[:1], "exact")


def test_a_rank_with_one_row_does_not_give_up_for_anothers_shortage(pair, coordinator):
    one, two = pair()
    jobs = [job([0, 40 + rows], name=rows, rows=rows, limit=20, stop_ids=(1,)) for rows in (1, 8)]
    coordinator.tell(Sabotage(rank=1, backward=False, at=12))
    expected, found = (generate_honestly(trainer.packer, jobs, "exact") for trainer in (one, two))
    assert tokens(found) == tokens(expected)


def test_a_shortage_while_packing_is_tried_is_not_taken_for_a_verdict(pair, coordinator):
    _, two = pair()
    coordinator.tell(Sabotage(rank=1, backward=False, at=2))
    assert two.packer.retry_on_oom(lambda: two.packer.can_pack)


def tokens(answers):
    return [[unpack_ids(completion.tokens) for completion in answer] for answer in answers]


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "gemma2", "bloom", "mamba"])
def test_other_architectures_give_one_ranks_gradient(pair, tmp_path, architecture):
    one, two = pair(model=save_tiny_model(tmp_path / "model", architecture, vocab_size=301))
    batch = Batch(groups=tuple(two.groups(1)))
    found, expected = (gradient(trainer, batch).sums for trainer in (two, one))
    torch.testing.assert_close(dict(found), expected, rtol=1e-4, atol=1e-5)
