"""Rollouts of several sequences, and per-turn advantages, against a plain forward pass for each turn."""

import asyncio
import random
import threading
from contextlib import nullcontext

import pytest
import torch

from kit.models import plain_logits, tiny_policy
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.gradient import MicroBatchConfig, compute_gradient, with_repeatable_logprobs
from rollswarm.node.optim.objective import Objective
from rollswarm.node.optim.one_pass import OnePassGradient
from rollswarm.node.policy.compute import Compute
from rollswarm.node.recipe import Loss
from rollswarm.node.records import (
    Batch,
    Episode,
    Group,
    Rollout,
    Segment,
    Slot,
    join_turns,
    pack_ids,
    split_turns,
    unpack_floats,
    unpack_ids,
)

SYSTEM = tuple(range(40, 52))
TURN_SCORES = [(0.0, 0.5, 0.0, 1.0), (0.5, 0.0), (0.25, 0.25, 0.25)]
FINAL_REWARDS = [0.0, 1.0, 0.5]


def turns_of(sample):
    """A turn, one that extends it, a summary, and a second branch from the first turn."""
    rng = random.Random(sample)
    first, second, third, fourth = (tuple(rng.choices(range(60, 90), k=rng.randint(2, 5))) for _ in range(4))
    turns = [
        (SYSTEM, first),
        ((*SYSTEM, *first, 30), second),
        ((*SYSTEM[:6], 31, *second), third),
        ((*SYSTEM, *first, 32), fourth),
    ]
    return turns[: len(TURN_SCORES[sample])]


def group_of(version=1, order=list):
    def one_turn(prompt, reply):
        sampled = Segment(tokens=pack_ids(reply), behaviour_logprobs=bytes(4 * len(reply)))
        return Rollout(segments=(Segment(tokens=pack_ids(prompt)), sampled), stopped=True)

    rollouts = [
        Rollout(
            segments=join_turns([one_turn(*turn) for turn in order(turns_of(sample))]),
            stopped=True,
            reward=sum(scores) + FINAL_REWARDS[sample],
            episode=Episode(turn_scores=scores),
        )
        for sample, scores in enumerate(TURN_SCORES)
    ]
    slot = Slot(step=2, index=0, task=0, nonce=bytes(32), version=version)
    return Group(slot=slot, temperature=1, rollouts=rollouts)


def plain_logprobs(policy, prompt, reply):
    return plain_logits(policy.model, prompt, reply).log_softmax(-1)[range(len(reply)), reply]


def plain_gradient(policy, loss):
    def to_go(sample, turn):
        return sum(TURN_SCORES[sample][turn if loss.advantages == "turn" else 0 :]) + FINAL_REWARDS[sample]

    total, all_tokens = 0, 0
    for sample in range(3):
        tokens = sum(len(reply) for _, reply in turns_of(sample))
        all_tokens += tokens
        for turn, (prompt, reply) in enumerate(turns_of(sample)):
            advantage = to_go(sample, turn) - sum(to_go(other, turn) for other in range(3)) / 3
            weight = 1 if loss.name == "dapo" else 1 / tokens
            total = total - weight * advantage * plain_logprobs(policy, prompt, reply).sum()
    count = all_tokens if loss.name == "dapo" else 3
    return flat(torch.autograd.grad(total / count, policy.tensors.values()))


def flat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def one_pass(policy, group, loss, max_tokens=None):
    gradient = OnePassGradient(
        Packer(policy), lambda _: None, Objective(loss), config=MicroBatchConfig(max_tokens)
    )
    gradient.add(group)
    return gradient.take()


@pytest.mark.parametrize("advantages", [None, "turn"])
@pytest.mark.parametrize("name", ["dapo", "grpo", "gspo"])
def test_the_gradient_is_that_of_a_plain_pass_for_each_turn(name, advantages):
    policy, loss = tiny_policy(), Loss(name=name, advantages=advantages)
    expected = plain_gradient(policy, loss)
    lagged = with_repeatable_logprobs(Packer(policy), group_of(version=0), Objective(loss))
    for found in (
        one_pass(policy, group_of(), loss),
        one_pass(policy, group_of(), loss, max_tokens=16),
        compute_gradient(Packer(policy), [lagged], Objective(loss)),
    ):
        assert (flat(found.sums.values()) / found.count - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["dapo", "grpo", "gspo"])
def test_the_metrics_count_each_sampled_token_once_and_each_rollout_once(name):
    policy, reference = tiny_policy(), tiny_policy(seed=1)
    objective = Objective(Loss(name=name, kl=0.5))
    rewards = torch.tensor([rollout.reward for rollout in group_of().rollouts])
    advantages = rewards - rewards.mean()
    with torch.no_grad():
        gaps = [
            torch.cat([plain_logprobs(reference, *turn) - plain_logprobs(policy, *turn) for turn in turns])
            for turns in map(turns_of, range(3))
        ]
    kls = [gap.exp() - gap - 1 for gap in gaps]
    losses = [0.5 * kl - advantage for kl, advantage in zip(kls, advantages, strict=True)]
    loss = torch.cat(losses).mean() if name == "dapo" else sum(map(torch.mean, losses)) / 3
    expected = {"loss": float(loss), "kl": float(torch.cat(kls).mean()), "clip_fraction": 0}
    gradient = OnePassGradient(
        Packer(policy), lambda _: None, objective, lambda: nullcontext(Packer(reference))
    )
    for _ in range(2):  # One step leaves nothing for the next.
        gradient.add(group_of())
        assert gradient.take().metrics.means == pytest.approx(expected, rel=1e-4)

    # The behaviour log-probabilities are 0, so every token with a negative advantage is clipped.
    stale = compute_gradient(Packer(policy), [group_of(version=0)], Objective(Loss(name=name)))
    weights = torch.tensor([1 if name == "gspo" else len(gap) for gap in gaps])
    clipped = float(weights[advantages < 0].sum() / weights.sum())
    assert stale.metrics.means["clip_fraction"] == pytest.approx(clipped)


def test_the_order_in_which_requests_arrived_changes_no_bit():
    policy = tiny_policy()
    forward, backward = (one_pass(policy, group_of(order=order), Loss()) for order in (list, reversed))
    assert torch.equal(flat(forward.sums.values()), flat(backward.sums.values()))


def test_repeatable_logprobs_go_to_the_turns_that_they_belong_to():
    policy = tiny_policy()
    group = with_repeatable_logprobs(Packer(policy), group_of(order=reversed), Objective())
    for prompt, reply in split_turns(group.rollouts[0]):
        expected = plain_logprobs(policy, unpack_ids(prompt), unpack_ids(reply.tokens))
        assert unpack_floats(reply.behaviour_logprobs) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("off_policy", ["delayed", "corrected"])
async def test_a_turn_is_verified_under_another_version_in_the_middle_of_a_gradient(
    tmp_path, model_folder, off_policy
):
    training = {"off_policy": off_policy, "micro_batch_tokens": 24}
    machine = ReferenceTrainer(write_run(tmp_path, model_folder, training=training), tmp_path / "home")
    machine.train(until=2)
    batch, updater, compute = Batch(groups=tuple(machine.groups(3))), machine.updater, Compute("cpu", 1)
    expected = updater.compute_gradient(3, batch, lambda *_: None)
    events, has_begun, is_queued = [], threading.Event(), threading.Event()

    def progress(*_):
        has_begun.set()
        is_queued.wait()
        events.append("pack")

    def visit():
        events.append("turn")
        machine.versions.checkout(0)

    updater.between_packs = compute.run_urgent_calls
    learning = asyncio.create_task(compute(updater.compute_gradient, 3, batch, progress))
    await asyncio.to_thread(has_begun.wait)
    asyncio.get_running_loop().call_later(0, is_queued.set)  # It runs once the visit is queued.
    await compute.urgently(visit)
    found = await learning
    assert events[:3] == ["pack", "turn", "pack"]
    assert torch.equal(flat(found.sums.values()), flat(expected.sums.values()))
