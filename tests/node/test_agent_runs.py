"""Runs with an agent on the `openai` client: what is trained on, and that faults change none of it."""

import asyncio
import json
import random
from collections import Counter
from contextlib import closing

import pytest
import torch

from kit.models import EOS, plain_logits, tiny_model
from kit.nodes import hashes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import FLOAT32
from kit.tasks.episodes import finish_with_a_victim_and_a_forger, write_game
from kit.tasks.templates import tokenizer_of
from rollswarm.node import check, evaluate
from rollswarm.node.commands.audit_rollouts import recheck_step
from rollswarm.node.monitor.archive import Archive
from rollswarm.node.optim.examples import examples_of
from rollswarm.node.optim.objective import Objective
from rollswarm.node.records import Batch, OrderKind
from rollswarm.node.report.activity import Phase
from rollswarm.node.rollouts import reputation
from rollswarm.node.run.folder import Folder
from rollswarm.node.trainer.evaluator import Evaluator

pytestmark = pytest.mark.slow

AGENT = '''
import asyncio, json, uuid, zlib
from pathlib import Path

from openai import AsyncOpenAI

def task(seed):
    return f"{seed % 1000} to go"

def user(text):
    return {"role": "user", "content": text}

async def agent(base_url, api_key, model, prompt):
    """Two turns, then two parallel calls on a summary of them, and a last turn that extends the longer."""
    seen = []

    async def ask(*messages):
        options = {"extra_body": {"return_token_ids": True}}
        response = await client.chat.completions.create(model=model, messages=messages, **options)
        [choice] = response.choices
        seen.append((response.prompt_token_ids, choice.token_ids))
        return choice.message

    try:
        async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            first = await ask(user(prompt))
            second = await ask(user(prompt), first, user("And then?"))
            summary = f"In short: {second.content!a}"
            replies = await asyncio.gather(ask(user(summary + "?")), ask(user(summary + "?!")))
            await ask(user(summary + "?!"), replies[1], user("Sure?"))
    finally:
        Path(__file__).with_name(f"{uuid.uuid4()}.seen").write_text(json.dumps(seen))
    return zlib.crc32(str(sorted(seen)).encode()) % 8 / 8
'''


def write_agent_run(folder, model, **tables):
    tasks = {"source": "agent.py:task", "agent": "agent.py:agent"}
    defaults = {"episodes": {"max_turns": 5, "processes": 1}, "eval": {"tasks": 0}}
    run_file = write_game(folder, model, tasks=tasks, **defaults | tables)
    (folder / "agent.py").write_text(AGENT)
    return run_file


def take_seen(folder):
    """Remove and return each (prompt, reply) that an agent got, in token ids."""
    seen = []
    for path in list(folder.glob("*.seen")):
        seen += [(tuple(prompt), tuple(reply)) for prompt, reply in json.loads(path.read_text())]
        path.unlink()
    return seen


def save_thinking_model(folder):
    """A tiny Qwen3, with Qwen3's template, that is fitted to reason briefly before it answers."""
    tokenizer, rng = tokenizer_of("qwen3", eos="<|im_end|>", special_tags=False), random.Random(0)
    model = tiny_model("qwen3", eos_token_id=tokenizer.eos_token_id, initializer_range=0.02)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def chat():
        noise, thought, answer = ("".join(rng.choices("abcd", k=count)) for count in (6, 2, 2))
        text = f"{noise}<|im_start|>assistant\n<think>\n{thought}\n</think>\n\n{answer}<|im_end|>"
        return tokenizer.encode(text, add_special_tokens=False)

    for _ in range(150):
        ids = torch.tensor([chat() for _ in range(8)])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


async def test_what_an_agent_got_is_what_is_trained_on_though_it_summarizes_and_qwen3_drops_reasoning(
    tmp_path,
):
    tokenizer, folder = save_thinking_model(tmp_path / "model"), tmp_path / "run"
    tables = {
        "sampling": {"max_tokens": 16},
        "training": FLOAT32 | {"groups_per_step": 2},
        "eval": {"tasks": 2},
    }
    run_file = write_agent_run(folder, tmp_path / "model", **tables)
    machine = ReferenceTrainer(run_file, folder / "home")
    with closing(machine.context.suite):
        machine.train(until=1)
    seen, groups = take_seen(folder), machine.batch(1).groups

    texts = [(tokenizer.decode(prompt), tokenizer.decode(reply)) for prompt, reply in seen]
    assert len(seen) == 2 * 4 * 5 and sum("</think>" in reply for _, reply in texts) > len(seen) / 2
    assert sum("And then?" in prompt and "<think>" not in prompt for prompt, _ in texts) >= 4
    every_rollout = Objective(machine.run.state.recipe.loss.model_copy(update={"entropy": 1.0}))
    sequences = [example.sequence for group in groups for example in examples_of(group, every_rollout)]
    assert Counter(
        sequence.tokens[: index + 1] for sequence in sequences for index in sequence.sampled
    ) == Counter(prompt + reply[: index + 1] for prompt, reply in seen for index in range(len(reply)))

    policy, total = machine.versions.checkout(0), 0
    for episode in (seen[start : start + 5] for start in range(0, len(seen), 5)):
        [(group, rollout)] = (
            (group, rollout)
            for group in groups
            for rollout in group.rollouts
            if sorted(rollout.sampled_ids) == sorted(token for _, reply in episode for token in reply)
        )
        advantage = rollout.reward - sum(other.reward for other in group.rollouts) / 4
        for prompt, reply in episode:
            logprobs = plain_logits(policy.model, prompt, reply).log_softmax(-1)
            total = total - advantage * logprobs[range(len(reply)), reply].sum()
    parts = torch.autograd.grad(total / sum(len(reply) for _, reply in seen), list(policy.tensors.values()))
    plain = torch.cat([part.flatten() for part in parts])
    ours = machine.updater.compute_gradient(1, Batch(groups=groups), lambda *_: None)
    found = torch.cat([ours.sums[name].flatten() / ours.count for name in policy.tensors])
    assert plain.norm() > 1e-3 and (found - plain).norm() < 1e-4 * plain.norm()

    [sample, *_] = (await Archive(machine.run, None).transcript(1, 0)).samples
    assert len(sample.moves) == 5 and "In short" in sample.moves[2].given and sample.moves[2].kept_tokens
    assert all(token.lead is not None for token in sample.tokens)
    trial = check(run_file, groups=1)
    assert trial.problems == [] and trial.episodes["turns"] == 5
    assert "2 held-out tasks" in str(evaluate(run_file, folder / "home"))


def test_an_agent_with_a_worker_killed_in_mid_episode_and_a_forger_gives_one_machines_policy(
    nodes, tmp_path, model_folder
):
    run_file, home = write_agent_run(tmp_path, model_folder, training={"steps": 2}), tmp_path / "trainer"
    machine = ReferenceTrainer(run_file, tmp_path / "machine")
    with closing(machine.context.suite):
        expected = machine.train(until=2)
    honest_turns = take_seen(tmp_path)
    assert len(set(expected)) == 3

    finish_with_a_victim_and_a_forger(nodes, nodes.train(run_file, home), home, tmp_path)

    assert hashes(home) == hashes(tmp_path / "honest") == expected
    assert set(take_seen(tmp_path)) == set(honest_turns), "no agent may see a forged reply"
    peers = {peer["id"]: peer for peer in nodes.status(home)["peers"]}
    died, forged = (peers[Folder(tmp_path / name).identity().id] for name in ("victim", "forger"))
    assert died["accepted"] > 0 and forged["rejected"]["wrong_dice"] > 0
    assert "Nothing that was checked was altered" in nodes.run("audit", home)


async def test_two_trainers_play_an_agent_and_one_resumes_after_a_crash(swarm, tmp_path, model_folder):
    tables = {"training": {"steps": 10**6, "groups_per_step": 2}, "eval": {"tasks": 2, "every": 2}}
    run_file = write_agent_run(tmp_path / "run", model_folder, **tables)
    owner = swarm.train(run_file)
    invite = await owner.invite()
    second = swarm.join_as_trainer(invite, run_file, "second")
    await owner.enters(Phase.WAITING_FOR_WORKERS)
    await owner.order(OrderKind.ADMIT, peer=second.id, role="trainer")
    await owner.until(lambda state: len(state.voters) == 2)
    swarm.join_as_worker(invite)

    async def step_by_both():
        ledger, start = owner.node.run.ledger, owner.node.run.state.step
        await owner.until(lambda state: state.step > start and len(ledger.commit_of(state.step).members) == 2)

    await step_by_both()
    await second.crash_at(Phase.ALL_REDUCING)
    second.start()
    await step_by_both()
    await swarm.stop()
    steps = [commit.metrics for commit in owner.commits() if "episodes/count" in commit.metrics]
    assert {(step["episodes/finished"], step["episodes/turns"]) for step in steps} == {(8, 5)}
    assert hashes(second.folder.path)[:2] == hashes(owner.folder.path)[:2]


FAILS_AT_ONCE = """
import itertools
from agent import agent as play

calls = itertools.count()

async def agent(base_url, api_key, model, prompt):
    if next(calls) < 5:
        raise ValueError("not yet")
    return await play(base_url, api_key, model, prompt)
"""


async def test_episodes_and_whole_groups_that_made_no_request_are_stored_shown_and_audited(
    tmp_path, model_folder
):
    run_file = write_agent_run(tmp_path, model_folder, training={"groups_per_step": 2})
    run_file.write_text(run_file.read_text().replace("agent.py:agent", "failing.py:agent"))
    (tmp_path / "failing.py").write_text(FAILS_AT_ONCE)
    machine = ReferenceTrainer(run_file, tmp_path / "home")
    with closing(machine.context.suite):
        machine.train(until=1)
    commit, batch = machine.run.ledger.commit_of(1), machine.batch(1)
    assert commit.metrics["episodes/agent_failed"] == 5 and not batch.groups[0].turns
    machine.versions.checkout(0)
    recheck_step(
        machine.run.ledger.state_before(commit.height), commit, batch, (EOS,), lambda _: machine.packer
    )
    samples = (await Archive(machine.run, None).transcript(1, 1)).samples
    assert sorted(len(sample.moves) for sample in samples) == [0, 5, 5, 5]


async def test_an_evaluation_leaves_places_to_training_and_gets_them_all_when_the_workers_have_left(
    swarm, tmp_path, model_folder, monkeypatch
):
    monkeypatch.setattr(reputation, "ACTIVE_SECONDS", 1.0)
    tables = {
        "training": {"steps": 10**6, "groups_per_step": 2, "max_lag": 2},
        "eval": {"tasks": 10, "every": 2},
    }
    owner = swarm.train(write_agent_run(tmp_path / "run", model_folder, **tables))
    worker = swarm.join_as_worker(await owner.invite())
    answer, before_commit, released = Evaluator._answer, Evaluator.before_commit, asyncio.Event()

    async def held_back(evaluator, wave):
        if evaluator._run.state.step >= 2:
            await released.wait()
        await answer(evaluator, wave)

    async def worker_leaves(evaluator, update):
        if update.step == 4:  # Its commit needs the score of step 2, whose first episodes hold places.
            worker.task.cancel()
            released.set()
        return await before_commit(evaluator, update)

    monkeypatch.setattr(Evaluator, "_answer", held_back)
    monkeypatch.setattr(Evaluator, "before_commit", worker_leaves)
    await owner.until(lambda state: state.step >= 4)
    assert owner.commits()[-1].late_score.metrics["eval_scored"] == 10
