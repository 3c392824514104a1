"""A held-out task's answers say what lies between them."""

import pytest

from kit.runs import commit, manifest, roll_back
from rollswarm.node.monitor import eval_history
from rollswarm.node.monitor.eval_history import build_held_out
from rollswarm.node.run.evals import EvalRecord, EvalSample, EvalStore
from rollswarm.node.run.folder import Folder

LEARNED_AT = 22
ELSEWHERE = 30
"""The step that another trainer evaluated."""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Folder(tmp_path_factory.mktemp("evaluated")).add_run(manifest(steps=99)) as run:
        for step in range(41):
            reward = float(step >= LEARNED_AT)
            commit(run, metrics={} if step % 2 else {"eval_reward": reward})
            if step % 2 == 0 and step != ELSEWHERE:
                sample = EvalSample(prompt="2 + 2", completion="", reward=reward)
                EvalStore(run.path).save(step, EvalRecord(samples=(sample,)))
        commit(run)  # This version's score is in no commit yet.
        EvalStore(run.path).save(41, EvalStore(run.path).load(40))
        yield run


def test_following_the_gaps_leads_to_the_version_that_made_the_gain(run, monkeypatch):
    monkeypatch.setattr(eval_history, "_MAX_READ_BYTES", 1)
    found = build_held_out(run, 0)
    assert found.note == "These are 3 of 21 evaluated versions."
    assert sum(answer.skipped for answer in found.sittings) == 21 - 3
    for _ in range(4):
        before = max(answer.step for answer in found.sittings if not answer.reward)
        gain = next(answer for answer in found.sittings if answer.reward)
        assert gain.skipped == (gain.step - before) // 2 - 1 and gain.can_show_skipped == (gain.skipped > 0)
        found = build_held_out(run, 0, before, gain.step)
    assert ([answer.step for answer in found.sittings], found.note) == ([LEARNED_AT - 2, LEARNED_AT], None)


def test_an_evaluation_of_another_trainer_is_a_gap_that_cannot_be_shown(run):
    found = build_held_out(run, 0)
    gaps = [
        (answer.step, answer.skipped, answer.can_show_skipped) for answer in found.sittings if answer.skipped
    ]
    assert gaps == [(ELSEWHERE + 2, 1, False)] and found.note == "These are 20 of 21 evaluated versions."
    assert "no evaluation of these versions" in build_held_out(run, 0, ELSEWHERE, ELSEWHERE).note
    assert build_held_out(run, 0, 9, 3).sittings == []


def test_the_first_answer_after_a_rollback_says_so(tmp_path):
    record = EvalRecord(samples=(EvalSample(prompt="2 + 2", completion="4", reward=1),))
    with Folder(tmp_path).add_run(manifest(steps=99)) as run:
        for step in range(6):
            if step == 3:
                roll_back(run, 1)
            else:
                commit(run, policy_hash=bytes([step]) * 32, metrics={"eval_reward": 1})
                EvalStore(run.path).save(step, record)
        answers = build_held_out(run, 0).sittings
    assert [answer.rolled_back_to for answer in answers] == [None, None, None, 1, None]
