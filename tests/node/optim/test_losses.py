"""What TRL cannot vouch for: splits, masks, the owner's own loss, replays and the rate."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import get_scheduler

from kit.models import tiny_policy
from kit.reference_trainer import ReferenceTrainer
from kit.runs import FLOAT32, commit, write_run
from rollswarm.node import NodeError
from rollswarm.node.config.user_code import CodeLoader, LoadedCode
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim import reference
from rollswarm.node.optim.custom_loss import CustomLoss
from rollswarm.node.optim.gradient import MicroBatchConfig, compute_gradient, dry_run_loss
from rollswarm.node.optim.loss_metrics import LossMetrics
from rollswarm.node.optim.losses import LossInputs
from rollswarm.node.optim.objective import Objective
from rollswarm.node.recipe import DEFAULT_RATIO_LIMITS, Loss, Training
from rollswarm.node.records import (
    Batch,
    CommitKind,
    Group,
    Order,
    OrderKind,
    Rollout,
    Segment,
    Slot,
    pack_ids,
)
from rollswarm.swarm import Identity

OWN = """
def anchored(logprobs, behaviour_logprobs, advantage, reference_logprobs):
    return -(logprobs - behaviour_logprobs).exp() * advantage + (logprobs - reference_logprobs) ** 2
"""


def group(rewards, stopped=(True,) * 4, first=10):
    rollouts = []
    for index, (reward, has_stopped) in enumerate(zip(rewards, stopped, strict=True)):
        ids = range(first + index, first + 2 * index + 2)  # 2, 3, 4 and 5 tokens
        sampled = Segment(
            tokens=pack_ids(ids), behaviour_logprobs=torch.full([len(ids)], -6.0).numpy().tobytes()
        )
        rollouts.append(
            Rollout(segments=(Segment(tokens=pack_ids([5, 6])), sampled), stopped=has_stopped, reward=reward)
        )
    slot = Slot(step=2, index=0, task=0, nonce=bytes(32), version=0)
    return Group(slot=slot, temperature=0.7, turns=(), rollouts=tuple(rollouts))


FLAT = group([1, 1, 1, 1])
GROUPS = [group([1, 0, None, 3]), FLAT, group([0, 2, 1, 5], (True, False, True, False), first=50)]


@pytest.fixture(scope="module")
def packer():
    return Packer(tiny_policy())


@pytest.fixture(scope="module")
def learn(packer):
    base = Packer(tiny_policy(seed=1))

    def learn(groups, function=None, **loss):
        objective = Objective(Loss(**loss), 8, function and CustomLoss(LoadedCode("own", function, b"")))
        return compute_gradient(packer, groups, objective, lambda: nullcontext(base))

    return learn


class HostReads(TorchFunctionMode):
    """Counts the reads of floating-point values, each of which would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "__float__", "cpu", "numpy"):
            self.count += args[0].is_floating_point()
        return function(*args, **(kwargs or {}))


def flat(gradient):
    return torch.cat([total.flatten() for total in gradient.sums.values()])


def is_close(found, expected):
    return (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", DEFAULT_RATIO_LIMITS)
def test_the_shares_of_a_batch_add_up_and_the_whole_repeats_bit_for_bit(learn, name):
    loss = {"name": name, "kl": 0.1, "entropy": 0.1, "scale_rewards": "group", "mask_truncated": True}
    whole, shares = learn(GROUPS, **loss), [learn([group], **loss) for group in GROUPS]
    assert sum(share.count for share in shares) == whole.count
    assert is_close(sum(map(flat, shares)), flat(whole))
    assert torch.equal(flat(learn(GROUPS, **loss)), flat(whole))
    added = sum((share.metrics for share in shares), LossMetrics())
    assert added.means == pytest.approx(whole.metrics.means, rel=1e-5) and len(added.means) == 3


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("grpo", 0.2, 0.2), ("dapo", 0.2, 0.28), ("dr_grpo", 0.2, 0.2), ("gspo", 3e-4, 4e-4)],
)
def test_a_token_loses_its_gradient_just_past_the_usual_clip(name, low, high):
    def is_learned(ratio, advantage):
        logprobs = torch.tensor([ratio]).log().requires_grad_()
        tokens = LossInputs(logprobs, torch.zeros(1), torch.tensor(advantage), None, None)
        Objective(Loss(name=name)).rollout_loss(tokens).backward()
        return bool(logprobs.grad)

    assert is_learned(1 + 0.99 * high, 1.0) and not is_learned(1 + 1.01 * high, 1.0)
    assert is_learned(1 - 0.99 * low, -1.0) and not is_learned(1 - 1.01 * low, -1.0)


def test_a_flat_group_is_counted_but_run_only_if_something_needs_it(learn):
    assert (learn([FLAT]).sums, learn([FLAT]).count) == ({}, 14)
    assert learn([FLAT]).metrics.means == {"loss": 0, "clip_fraction": 0}
    for need in ({"kl": 0.1}, {"entropy": 0.1}, {"function": lambda logprobs: -logprobs}):
        assert learn([FLAT], **need).norm > 0


@pytest.mark.parametrize(
    ("name", "count"), [("grpo", 2), ("dapo", 6), ("dr_grpo", 16), ("cispo", 6), ("gspo", 2)]
)
def test_truncated_rollouts_leave_the_sum_and_the_count_alike(learn, name, count):
    half = learn([group([0, 9, 4, -5], (True, False, True, False))], name=name, mask_truncated=True)
    without = learn([group([0, None, 4, None])], name=name)  # The same baseline.
    assert half.count == without.count == count and torch.equal(flat(half), flat(without))
    nothing = learn([group([0, 9, 4, -5], (False,) * 4)], name=name, mask_truncated=True, kl=0.1)
    assert (nothing.sums, nothing.count, nothing.norm) == ({}, 0, None) and not nothing.metrics.means


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo"])
def test_a_custom_loss_that_spells_out_a_named_one_gives_its_gradient(learn, name):
    def spelt_out(entropy, advantage, logprobs, reference_logprobs, *, behaviour_logprobs, kl=0.1, **others):
        assert not others
        ratio, gap = (logprobs - behaviour_logprobs).exp(), reference_logprobs - logprobs
        gain = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(0.8, 4)
        return -gain * advantage + kl * ratio * (gap.expm1() - gap) - 0.3 * entropy

    own, named = (
        learn(GROUPS, spelt_out, name=name),
        learn(GROUPS, name=name, clip_high=0.2, kl=0.1, entropy=0.3),
    )
    assert own.count == named.count and is_close(flat(own), flat(named))
    expected = {metric: named.metrics.means[metric] for metric in ("loss", "kl")}
    assert own.metrics.means == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_is_not_finite_leaves_the_batch_without_one_and_can_still_be_sent(learn):
    def offset(logprobs):
        return torch.inf - logprobs

    infinite = LossMetrics.decode(learn(GROUPS, offset, kl=0.1).metrics.encode())
    assert set((learn(GROUPS, kl=0.1).metrics + infinite).means) == {"kl", "clip_fraction"}


def test_the_metrics_are_read_from_the_device_once_however_many_micro_batches_there_are(packer):
    def count_reads(groups):
        objective, config = Objective(Loss(kl=0.1)), MicroBatchConfig(max_tokens=8)
        with HostReads() as reads:
            compute_gradient(packer, groups, objective, lambda: nullcontext(packer), micro_batching=config)
        return reads.count

    count_reads(GROUPS[:1])  # The packer's probes run now.
    assert count_reads(GROUPS * 2) == count_reads(GROUPS[:1]) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("lambda logprobs: 1 / 0", r"failed \(ZeroDivisionError.*at line 2"),
        ("lambda logprobs: exit(1)", r"failed \(SystemExit"),
        ("lambda logprobs: logprobs.exp().mul_(2)", "failed .*inplace"),
        ("lambda logprobs: logprobs.mean()", r"returned shape \[\] for 2 tokens"),
        ("lambda logprobs: logprobs.tolist()", "returned list"),
        ("lambda logprobs: logprobs.detach()", "returned losses with no gradient"),
        ("lambda logprobs: logprobs / 0", "is not finite"),
        ("lambda logprobs, advantages: logprobs", 'asks for "advantages". It may name: .* advantage,'),
        ("lambda **kwargs: 0", "names neither logprobs nor entropy"),
    ],
)
def test_a_faulty_loss_is_named_with_its_fault(packer, tmp_path, source, cause):
    (tmp_path / "losses.py").write_text(f"from sys import exit\nown = {source}")
    with pytest.raises(NodeError, match=f"losses.py:own {cause}"):
        dry_run_loss(packer, GROUPS, Loss(), 8, CodeLoader(tmp_path).load("losses.py:own"))
    assert all(tensor.grad is None for tensor in packer.policy.tensors.values())


def test_a_custom_loss_may_leave_rollouts_out_and_may_run_out_of_memory(learn):
    assert learn(GROUPS, lambda logprobs: torch.zeros_like(logprobs)).sums == {}
    failures = [torch.OutOfMemoryError()]

    def greedy(logprobs):
        if failures:
            raise failures.pop()
        return -logprobs

    norm = dry_run_loss(Packer(tiny_policy()), GROUPS, Loss(kl=1), 8, LoadedCode("own", greedy, b""))
    assert norm == pytest.approx(learn(GROUPS, greedy).norm)


def run_file(folder, model, **sections):
    path = write_run(folder, model, training=FLOAT32 | {"groups_per_step": 2}, **sections)
    (folder / "losses.py").write_text(OWN)
    return path


def amend(machine, **changes):
    run, owner = machine.run, Identity.load(machine.folder.owner_key)
    order = Order(
        run=run.id, sequence=1, kind=OrderKind.AMEND, recipe=run.state.recipe.model_copy(update=changes)
    )
    commit(run, CommitKind.ORDER, orders=(order.sign(owner),))


def moments(machine):
    return torch.cat([tensor.flatten() for tensor in machine.updater._optimizer.state.values()])


def test_a_replay_gives_the_same_hashes_with_kl_and_a_custom_loss(tmp_path, model_folder):
    path = run_file(tmp_path, model_folder, loss={"use": "losses.py:anchored", "kl": 0.5})
    hashes = ReferenceTrainer(path, tmp_path / "steady").train(until=4)
    ReferenceTrainer(path, tmp_path / "stopped").train(until=3)
    again = ReferenceTrainer(path, tmp_path / "stopped")
    assert (again.resumed_from, again.warnings) == (0, [])
    assert again.train(until=4) == hashes and len(set(hashes)) == 5


def test_a_replay_uses_each_steps_own_loss_and_only_kl_builds_a_second_model(
    tmp_path, model_folder, monkeypatch
):
    built, build = [], reference.build_policy
    monkeypatch.setattr(reference, "build_policy", lambda *given: built.append(given) or build(*given))
    first = ReferenceTrainer(path := run_file(tmp_path, model_folder), tmp_path / "home")
    first.train(until=1)
    assert not built
    amend(first, loss=Loss(name="grpo", kl=0.5))
    first.train(until=3)
    assert len(built) == 1
    assert torch.equal(moments(ReferenceTrainer(path, tmp_path / "home")), moments(first))


def test_a_step_whose_function_has_changed_is_not_replayed_with_the_new_one(tmp_path, model_folder):
    path = run_file(tmp_path, model_folder, loss={"use": "losses.py:anchored"})
    hashes = ReferenceTrainer(path, tmp_path / "home").train(until=1)
    (tmp_path / "losses.py").write_text(OWN.replace("** 2", "** 4"))
    again = ReferenceTrainer(path, tmp_path / "home")
    [warning] = again.warnings
    assert "Step 1 used losses.py:anchored" in warning and "momentum lacks that step" in warning
    with pytest.raises(NodeError, match=r"Step 2 needs the loss function losses\.py:anchored"):
        again.train(until=2)
    amend(again, loss_function=again.context.suite.recipe(again.run.state.recipe.verification).loss_function)
    assert again.train(until=2)[:2] == hashes


@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["whole", "adapter"])
def test_the_reference_is_version_0_however_far_the_policy_has_moved(tmp_path, model_folder, sections):
    path = run_file(tmp_path, model_folder, loss={"kl": 0.5}, **sections)
    machine, base = (
        ReferenceTrainer(path, tmp_path / "home"),
        ReferenceTrainer(path, tmp_path / "untrained").packer,
    )
    assert machine.packer.policy.has_adapter == bool(sections)
    machine.train(until=2)
    group = FLAT.model_copy(update={"slot": FLAT.slot.model_copy(update={"step": 3, "version": 2})})
    found = machine.updater.compute_gradient(3, Batch(groups=(group,)), lambda *_: None)
    expected = compute_gradient(machine.packer, [group], Objective(Loss(kl=0.5)), lambda: nullcontext(base))
    assert expected.norm > 0 and is_close(flat(found), flat(expected))


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_rate_is_that_of_transformers_with_the_warm_up_one_step_sooner(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10)
    theirs = []
    for _ in range(10):
        theirs += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    training = Training(steps=10, learning_rate=0.5, warmup_steps=warmup, schedule=schedule)
    ours = [training.learning_rate_at(step) for step in range(1, 11)]
    assert ours == pytest.approx(theirs[1 : warmup + 1] + theirs[warmup:])
