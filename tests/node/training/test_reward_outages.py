"""Telling a reward's outage from a completion's fault, and repeating the work of a killed process."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from kit.nodes import wait_for
from kit.tasks.episodes import call, observations, staged
from kit.tasks.judge import Judge
from kit.tasks.rewards import STAGE, needs_bubblewrap, open_scorer, replies, task
from rollswarm.node.config.user_code import CodeLoader
from rollswarm.node.errors import TransientError
from rollswarm.node.report.activity import Activity
from rollswarm.node.tasks.episodes.specs import find_code
from rollswarm.node.tasks.rewards.protocol import Outage
from rollswarm.node.tasks.sandbox.client import Sandbox
from rollswarm.node.tasks.scores import ScoredGroup
from rollswarm.node.tasks.sources.generator_process import TaskGeneratorProcess
from rollswarm.node.training.reward_retries import MAX_RETRY_SECONDS, OUTAGE_TIMEOUTS, RewardRetries

GROUPS = [replies(task(), texts) for texts in (["a", "b"], ["c", "odd"])]


@pytest.fixture
def judged(tmp_path):
    with Judge() as judge:
        (tmp_path / "rewards.py").write_text(judge.code)
        with open_scorer("rewards.py:judged", folder=tmp_path) as scorer:
            yield judge, scorer


def score_patiently(scorer):
    """Returns the groups' rewards, and the seconds waited by a clock that only the delays move."""

    def mark(said):
        return [ScoredGroup((), *pair) for pair in zip(said, scorer.score(said, STAGE), strict=True)]

    suite = SimpleNamespace(rescore=lambda marks, _step: mark([marked.replies for marked in marks]))
    delays = []
    retries = RewardRetries(suite, mark(GROUPS), 0, Activity(), lambda: sum(delays))
    while (delay := retries.next_delay()) is not None:
        assert delay <= MAX_RETRY_SECONDS
        delays.append(delay)
        retries.retry()
    return [marked.scores.rewards for marked in retries.groups], sum(delays)


def test_no_outage_changes_a_score_wherever_it_begins_and_ends_and_an_odd_text_costs_no_wait(judged):
    judge, scorer = judged

    def fail_during(outage):
        requests = iter(range(10**6))
        judge.status_for = lambda request: (
            500 if next(requests) in outage or list(b"odd") in request["ids"] else 200
        )

    fail_during(())
    expected, waited = score_patiently(scorer)
    assert [reward is None for rewards in expected for reward in rewards] == [False, False, False, True]
    assert waited == 0
    for start in range(12):
        for length in (1, 3, 7):
            fail_during(range(start, start + length))
            assert score_patiently(scorer)[0] == expected, (start, length)


def test_a_service_that_stays_down_ends_in_an_error_that_names_it(judged, monkeypatch):
    judge, scorer = judged
    monkeypatch.setitem(OUTAGE_TIMEOUTS, Outage.SERVICE_DOWN, 400)
    for seconds in (300, 400):  # Before its first score, and after.
        judge.status_for = lambda request: 503
        with pytest.raises(TransientError, match=f"down for {seconds} s: rewards.py:judged raised HTTPError"):
            score_patiently(scorer)
        judge.status_for = lambda request: 200
        score_patiently(scorer)


def test_a_text_that_always_gets_a_503_is_left_out_in_the_end(judged, monkeypatch):
    judge, scorer = judged
    monkeypatch.setitem(OUTAGE_TIMEOUTS, Outage.FLAKY, 1)
    judge.status_for = lambda request: 503 if list(b"odd") in request["ids"] else 200
    [_, (sound, odd)], waited = score_patiently(scorer)
    assert sound is not None and odd is None and waited == 1


def scores_of(scorer, *texts):
    [scores] = scorer.score([replies(task(), list(texts))], STAGE)
    return scores


GATED = """
def gated(completions, completion_ids, trainer_state):
    if "odd" in completions:
        raise ValueError("an odd text")
    pairs = zip(completions, completion_ids)
    return [judged([ids], trainer_state)[0] if text.startswith("<") else 0.0 for text, ids in pairs]
"""


def test_a_score_that_needs_no_service_hides_no_outage_and_a_bad_control_makes_none(tmp_path):
    with Judge() as judge:
        (tmp_path / "rewards.py").write_text(judge.code + GATED)
        with open_scorer("rewards.py:gated", folder=tmp_path) as scorer:
            judge.status_for = lambda request: 503
            assert scores_of(scorer, "<a>", "malformed", "<b>").outages.keys() == {Outage.SERVICE_DOWN}

            judge.status_for = lambda request: 200
            assert None not in scores_of(scorer, "<a>", "<b>").rewards
            judge.status_for = lambda request: 404 if list(b"<a>") in request["ids"] else 200
            scores = scores_of(scorer, "odd", "<c>")
            assert not scores.outages and [reward is None for reward in scores.rewards] == [True, False]


KILLED_ONCE = """
import os, pathlib, signal

def die_once():
    if not (mark := pathlib.Path(__file__).with_name("killed")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

def make(seed):
    die_once()
    return f"task {seed}"

def tool() -> str:
    "Answer."
    die_once()
    return "answer"

class Game:
    def reset(self): self.moves = []
    def step(self, reply):
        if self.moves: die_once()
        self.moves.append(reply)
        return " ".join(self.moves), 0, False
"""


def test_a_killed_generator_tool_or_environment_is_asked_again(tmp_path):
    (tmp_path / "code.py").write_text(KILLED_ONCE)
    make, _ = find_code("code.py:make", {}, CodeLoader(tmp_path))
    with closing(TaskGeneratorProcess(60)) as generator:
        assert generator.make(make, {"seed": 7}) == "task 7"
    code = tmp_path / "code.py"
    with staged(tasks={"source": ["Go."], "tools": [f"{code}:tool"], "environment": f"{code}:Game"}) as stage:
        for script, seen in [([call("tool")], ["answer"]), (["a", "b"], ["a", "a b"])]:
            (tmp_path / "killed").unlink()
            [rollout] = stage.start(script).result()
            assert observations(rollout)[: len(seen)] == seen and (tmp_path / "killed").exists()


@needs_bubblewrap
@pytest.mark.parametrize("victim", ["sandbox", "turn"])
def test_a_killed_sandbox_runs_the_code_again(victim):
    with closing(Sandbox("python", 20, 1024)) as sandbox, ThreadPoolExecutor() as threads:
        idle = set(psutil.Process().children(recursive=True))
        running = threads.submit(sandbox.run, "import time\nwhile time.process_time() < 0.5: pass\nprint(7)")
        [turn] = wait_for(lambda: set(psutil.Process().children(recursive=True)) - idle, "the turn")
        wait_for(lambda: sum(turn.cpu_times()) > 0.05, "the code to run")
        os.kill(turn.pid if victim == "turn" else turn.ppid(), signal.SIGKILL)
        assert running.result() == ("7", False)


def test_a_killed_reward_that_compares_completions_scores_its_group_again(tmp_path):
    comparing = """
def longest(completions):
    die_once()
    first, second = map(len, completions)
    return [first > second, second > first]
"""
    (tmp_path / "rewards.py").write_text(KILLED_ONCE + comparing)
    with open_scorer("rewards.py:longest", folder=tmp_path) as scorer:
        assert scores_of(scorer, "a", "bb").rewards == [0, 1]
    assert (tmp_path / "killed").exists()
