"""The one-pass gradient, against plain transformers passes over whole sequences."""

import gc
import weakref
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch

from kit import cheats
from kit.models import job, tiny_policy, update_policy
from kit.reference_trainer import WORKER, signed_answer_for
from rollswarm.node.inference.pack import TokenSequence
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim import one_pass
from rollswarm.node.optim.gradient import MicroBatchConfig
from rollswarm.node.optim.objective import Objective
from rollswarm.node.optim.one_pass import OnePassGradient
from rollswarm.node.policy.memory_plan import MemoryPlan
from rollswarm.node.recipe import Loss
from rollswarm.node.records import Episode, Lease, Rollout, Row, Segment, Slot, pack_ids
from rollswarm.node.rollouts.verification import VerificationPass, decide_verdict, verify_answer
from rollswarm.swarm.wire import derive
from rollswarm.verify import Tolerance

TEMPERATURE = 0.7
PROMPT = list(range(40, 60))
OBSERVATION = Segment(tokens=pack_ids([70, 71, 72]))
REWARDS = [1.0, 0.0, 0.25, 0.5]
NO_SPARE_MEMORY = MemoryPlan(activation_bytes=0)


class Sampled(NamedTuple):
    group: object
    answers: list
    """The job and the completions of each turn."""


def sample(policy, index, turns=(1, 1, 1, 1), rewards=REWARDS, cut=None):
    """Make a scored group whose rollouts take so many turns each. `cut` shortens each first reply."""
    slot = Slot(step=2, index=index, task=index, nonce=bytes(32), version=0)
    asked = job(PROMPT, name=index, temperature=TEMPERATURE, stop_ids=(1, 2, 3, 4, 5, 6))
    is_episodic = max(turns) > 1
    segments = [[Segment(tokens=pack_ids(PROMPT))] for _ in turns]
    answers, signed_turns = [], []
    while asked:
        [completions] = cheats.honest(policy, [asked])
        lease = Lease(run=bytes(32), worker=WORKER.id, serial=0, slot=slot, turn=len(answers), job=asked)
        verdict = verify_answer(Packer(policy), asked, completions, Tolerance())
        group = verdict.to_group(lease, signed_answer_for(lease, completions))
        rollouts = [
            rollout.model_copy(update={"cut": None if answers else cut}) for rollout in group.rollouts
        ]
        answers.append((asked, completions))
        signed_turns += group.turns
        prompts = {}
        for row, rollout in zip(asked.rows, rollouts, strict=True):
            segments[row.sample].append(rollout.up_to_stop.segments[-1])
            if turns[row.sample] > len(answers):
                segments[row.sample].append(OBSERVATION)
                prompts[row.sample] = b"".join(segment.tokens for segment in segments[row.sample])
        rows = tuple(
            Row(prompt=prompt, sample=sample, limit=asked.rows[0].limit) for sample, prompt in prompts.items()
        )
        asked = rows and asked.model_copy(update={"rows": rows, "nonce": derive(asked.nonce)})
    if is_episodic:
        rollouts = [Rollout(segments=tuple(own), stopped=True, episode=Episode()) for own in segments]
    group = group.model_copy(update={"turns": tuple(signed_turns), "rollouts": tuple(rollouts)})
    return Sampled(group.with_rewards(rewards), answers)


def new_gradient(policy, loss=None, reference=None, **config):
    packer = Packer(policy)
    assert packer.continued_size(1) >= 0  # Its probes run now, and not while a test counts passes.
    open_reference = reference and (lambda: nullcontext(Packer(reference)))
    objective = Objective(loss or Loss())
    return packer, OnePassGradient(
        packer, lambda _: None, objective, open_reference, MicroBatchConfig(**config)
    )


def verify(packer, gradient, sampled):
    for turn, (asked, completions) in enumerate(sampled.answers):
        asked = asked.model_copy(update={"may_continue": sampled.group.has_episodes})
        check = VerificationPass(asked, completions)
        earlier = turn if sampled.group.has_episodes else None
        gradient.forward(sampled.group.slot, check.sequences, TEMPERATURE, check.proof_checker, earlier)
        assert decide_verdict(check.finish(packer, sampled.group.slot), Tolerance()).discard_reason is None


def train(packer, gradient, batch, verified=None):
    for sampled in batch if verified is None else verified:
        verify(packer, gradient, sampled)
    for sampled in batch:
        gradient.add(sampled.group)
    return gradient.take()


def flat(sums):
    return torch.cat([tensor.reshape(-1) for tensor in sums.values()])


def plain_gradient(policy, batch, entropy=0.0, kl=0.0, reference=None):
    """REINFORCE with the group's mean as the baseline, averaged over the batch's tokens."""

    def distributions(model, sequence):
        logits = model(input_ids=torch.tensor([sequence.tokens])).logits[0]
        return (logits[[index - 1 for index in sequence.sampled]] / TEMPERATURE).log_softmax(-1)

    loss, tokens = 0, 0
    for group, _ in batch:
        baseline = sum(rollout.reward for rollout in group.rollouts) / len(group.rollouts)
        for rollout in group.rollouts:
            sequence = TokenSequence.of_rollout(rollout.up_to_stop)
            sampled = range(len(sequence.sampled)), [sequence.tokens[index] for index in sequence.sampled]
            all_logprobs = distributions(policy.model, sequence)
            logprobs = all_logprobs[sampled]
            loss = loss - (rollout.reward - baseline) * logprobs.sum()
            loss = loss + entropy * (all_logprobs.exp() * all_logprobs).sum()
            if kl:  # The score-function estimate of the KL's gradient.
                gap = logprobs.detach() - distributions(reference.model, sequence)[sampled].detach()
                loss = loss + kl * (gap * logprobs).sum()
            tokens += len(logprobs)
    return torch.cat(
        [part.reshape(-1) for part in torch.autograd.grad(loss / tokens, policy.tensors.values())]
    )


def assert_close(gradient, expected):
    assert (flat(gradient.sums) / gradient.count - expected).norm() < 2e-5 * expected.norm()


def count_tokens(policy):
    """Return a list that gets the number of tokens in each run of the model's last layer."""
    counts = []
    policy.model.model.layers[-1].mlp.register_forward_pre_hook(
        lambda _, inputs: counts.append(inputs[0].shape[1])
    )
    return counts


def distinct_prefixes(group):
    sequences = [TokenSequence.of_rollout(rollout).inputs for rollout in group.rollouts]
    return len({tokens[:end] for tokens in sequences for end in range(1, len(tokens) + 1)})


def mixed_batch(policy):
    return [
        sample(policy, 0),
        sample(policy, 1, rewards=[0.5] * 4),
        sample(policy, 2, turns=(1, 3, 2, 3)),
        sample(policy, 3, cut=10),
        sample(policy, 4, cut=1),
        sample(policy, 5, turns=(2, 2, 1, 2), cut=2),
        sample(policy, 6, rewards=[0.0, 0.5, 0.5, 1.0]),
    ]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2", "bloom"])
def test_the_gradient_is_that_of_plain_passes(architecture):
    policy = tiny_policy(architecture)
    batch = mixed_batch(policy)
    expected = plain_gradient(policy, batch)
    assert_close(train(*new_gradient(policy), batch), expected)
    assert_close(train(*new_gradient(policy, max_tokens=24), batch), expected)


def test_the_entropy_and_kl_terms_are_those_of_plain_passes():
    policy, reference = tiny_policy(), tiny_policy(seed=1)
    batch = mixed_batch(policy)
    found = train(*new_gradient(policy, Loss(entropy=0.1, kl=0.05), reference), batch)
    assert_close(found, plain_gradient(policy, batch, 0.1, 0.05, reference))


def test_a_turn_that_fills_several_attention_blocks_has_the_plain_gradient(monkeypatch):
    monkeypatch.setattr("rollswarm.node.inference.tree_attention.SMALL_BLOCK", 7)
    policy = tiny_policy("mistral")
    batch = [sample(policy, 0, turns=(3, 1, 2, 3))]
    assert_close(train(*new_gradient(policy), batch), plain_gradient(policy, batch))


@pytest.mark.parametrize("turns", [(1, 1, 1, 1), (3, 1, 2, 3)], ids=["one turn", "episodes"])
def test_each_token_goes_forward_once(turns):
    policy = tiny_policy()
    batch = [sample(policy, index, turns) for index in range(3)]
    packer, gradient = new_gradient(policy)
    counts = count_tokens(policy)
    train(packer, gradient, batch, verified=batch[::-1])
    assert sum(counts) == sum(distinct_prefixes(group) for group, _ in batch)


def test_each_token_of_a_long_episode_is_verified_once_from_the_cache_and_trained_on_once(monkeypatch):
    monkeypatch.setattr(one_pass, "MAX_CONTINUED_TURNS", 1)
    policy = tiny_policy()
    sampled = sample(policy, 0, turns=(12, 12, 12, 12))
    expected = plain_gradient(policy, [sampled])
    packer, gradient = new_gradient(policy)
    counts = count_tokens(policy)
    verify(packer, gradient, sampled)
    verified_tokens = sum(counts)
    assert_close(train(packer, gradient, [sampled], verified=[]), expected)
    assert sum(counts) - verified_tokens == distinct_prefixes(sampled.group) > 0.8 * verified_tokens


@pytest.mark.parametrize("max_tokens", [None, 48])
def test_the_bits_are_the_same_whichever_graphs_were_kept(max_tokens):
    batch = mixed_batch(tiny_policy())

    def gradient_with(plan=None, verified=None, **config):
        packer, gradient = new_gradient(tiny_policy(plan=plan), max_tokens=max_tokens, **config)
        return flat(train(packer, gradient, batch, verified).sums)

    replayed = gradient_with(verified=[])
    assert torch.equal(gradient_with(), replayed)
    assert torch.equal(gradient_with(verified=batch[::-2]), replayed)
    assert torch.equal(gradient_with(recompute=True), replayed)
    for spare in (0, 300_000, 900_000):
        assert torch.equal(gradient_with(MemoryPlan(activation_bytes=spare)), replayed)


def test_graphs_stay_within_the_plans_memory_but_for_one_pack():
    policy = tiny_policy(plan=NO_SPARE_MEMORY)
    packer, gradient = new_gradient(policy, max_tokens=32)
    assert gradient.has_room(100) and not gradient.has_room(100, reserve=0.5)
    for sampled in mixed_batch(policy):
        verify(packer, gradient, sampled)
    assert [len(graphs) for graphs in gradient._graphs.values()] == [1] and not gradient.has_room(1)


@pytest.mark.parametrize("plan", [None, MemoryPlan(compact=True)], ids=["float32", "compact"])
def test_a_graph_outlasts_a_visit_to_another_version_and_a_sum_outlasts_another_dtype(plan):
    policy = tiny_policy(plan=plan)
    batch = mixed_batch(policy)
    expected = flat(train(*new_gradient(policy), batch).sums)
    packer, gradient = new_gradient(policy)
    for sampled in batch:
        verify(packer, gradient, sampled)
    patch, _ = update_policy(policy, tiny_policy(seed=1).tensors.values())
    policy.apply_patch(lambda: patch, undo=True)
    gradient.add(batch[0].group)
    with packer.engine(torch.bfloat16) as engine:
        engine.generate([job(PROMPT)])
    assert torch.equal(flat(train(packer, gradient, batch[1:], verified=[]).sums), expected)


def test_running_out_of_memory_within_a_backward_pass_loses_and_repeats_nothing(monkeypatch):
    policy = tiny_policy()
    batch = mixed_batch(policy)
    expected = train(*new_gradient(policy), batch)
    failures = [False, False, True]

    def backward(*arguments, original=one_pass.backward):
        original(*arguments)
        if failures and failures.pop(0):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(one_pass, "backward", backward)
    found = train(*new_gradient(policy), batch)
    assert (
        not failures and found.count == expected.count and torch.equal(flat(found.sums), flat(expected.sums))
    )
    assert found.metrics == expected.metrics and found.metrics.means["loss"]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_dropped_episode_is_freed_at_once(recompute, monkeypatch):
    monkeypatch.setattr("rollswarm.node.inference.tree_attention.SMALL_BLOCK", 7)
    policy = tiny_policy()
    packer, gradient = new_gradient(policy, recompute=recompute)
    verify(packer, gradient, sample(policy, 0, turns=(3, 3, 3, 3)))
    [graphs] = gradient._graphs.values()
    held = [weakref.ref(graph.keys_and_values) for graph in graphs]
    del graphs
    gc.disable()
    try:
        gradient.drop(lambda slot: True)
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


def test_a_forward_pass_counts_as_learning_only_if_it_is_trained_on():
    policy = tiny_policy()
    packer, gradient = new_gradient(policy)
    batch = [sample(policy, 0), sample(policy, 1, rewards=[0.5] * 4)]
    now = [0.0]
    policy.timers = type(policy.timers)(lambda: now[0])
    policy.model.model.layers[0].register_forward_hook(lambda *_: now.append(now.pop() + 1))
    train(packer, gradient, batch)
    assert policy.timers.take_metrics() == {"time/learning": 1, "time/verifying": 1}
