"""Functions that misbehave, and the life of the process that they run in."""

import gc
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from kit.tasks.rewards import STAGE, marks, open_scorer, replies, score, survivors, task
from rollswarm.node import NodeError, child_threads
from rollswarm.node.policy.compute import Compute, available_cores, default_threads

CODE = """
import asyncio, os, re, signal, subprocess, sys

def stick(): re.match("(a+)+$", "a" * 64 + "b")  # It holds the interpreter's lock.

FAULTS = {
    "hang": stick,
    "exit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "quit": sys.exit,
    "raise": lambda: 1 / 0,
}

def rank(completions, log_extra):
    for text in completions:
        FAULTS.get(text, int)()
    log_extra("seen", completions)
    return [sorted(completions).index(text) for text in completions]

async def remote(completions, log_extra):
    if "wait" in completions:
        await asyncio.Event().wait()
    return rank(completions, log_extra)

def noisy(completions):
    print("to stdout")
    os.write(2, b"to stderr\\x1b[2J\\n")
    print("flood" * 200_000)
    return [len(sys.stdin.read())] * len(completions)

def pid(completions): return [os.getpid()] * len(completions)
def heavy(completions): return [len({"torch", "numpy", "pydantic"} & set(sys.modules))] * len(completions)

def threads(completions):
    import torch
    grandchild = subprocess.check_output(["sh", "-c", "echo $OPENBLAS_NUM_THREADS $RAYON_NUM_THREADS"])
    return [torch.get_num_threads(), *map(int, grandchild.split())]

def stuck(completions, fifo):
    helper = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    with open(fifo[0], "w") as file:
        file.write(f"{os.getpid()} {helper.pid}")
    stick()
"""


@pytest.fixture
def scorer(tmp_path):
    (tmp_path / "rewards.py").write_text(CODE)
    return lambda name, **settings: open_scorer({"use": f"rewards.py:{name}", **settings}, folder=tmp_path)


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.mark.parametrize(
    ("name", "fault", "failure"),
    [
        ("rank", "hang", "took over 1 s"),
        ("rank", "exit", "ended its process (status 0)"),
        ("rank", "kill", "ended its process (Killed"),
        ("rank", "quit", "raised SystemExit"),
        ("rank", "raise", "raised ZeroDivisionError: division by zero, at line 11"),
        ("remote", "wait", "took over 1 s"),
        ("remote", "exit", "ended its process (status 0)"),
    ],
)
def test_a_completion_that_makes_a_function_fail_costs_only_its_own_score(scorer, name, fault, failure):
    groups = [replies(task(), texts) for texts in (["b", "a"], ["z", fault, "x", "y"], ["a", "b"])]
    with scorer(name, timeout=1) as ranking:
        before, struck, after = ranking.score(groups, STAGE)
    assert (before.rewards, struck.rewards, after.rewards) == ([1, 0], [2, None, 0, 1], [0, 1])
    assert struck.extras == {"seen": ["z", None, "x", "y"]}
    assert [len(scores.failures) for scores in (before, struck, after)] == [0, 1, 0]
    assert struck.failures[0].startswith(f"rewards.py:{name} {failure}")


def test_a_failure_that_quotes_a_completion_cannot_steer_the_terminal():
    def strict(completions):
        raise ValueError(completions[0])

    with open_scorer("strict", given={"strict": strict}) as scorer:
        assert score(scorer, task(), ["a\x1b[2J"]).failures == ["strict raised ValueError: a\\x1b[2J"]


def test_what_a_function_prints_goes_to_the_log_in_bounds_and_not_to_the_terminal(scorer, capfd, caplog):
    with caplog.at_level(logging.INFO, "rollswarm"), scorer("noisy") as noisy:
        assert marks(noisy, task(), ["a" * 200_000]) == [0]
    assert capfd.readouterr() == ("", "")
    assert "to stdout" in caplog.text and "to stderr" in caplog.text
    assert "\x1b" not in "".join(caplog.messages) and len(caplog.text) < 20_000


def test_a_restart_runs_the_text_that_was_hashed(scorer, tmp_path):
    with scorer("rank") as ranking:
        (tmp_path / "rewards.py").write_text("def rank(completions): return [7] * len(completions)")
        assert score(ranking, task(), ["exit"]).rewards == [None]
        assert marks(ranking, task(), ["b", "a"]) == [1, 0]


def test_a_function_that_can_no_longer_start_is_a_failure(tmp_path):
    (table := tmp_path / "table.json").write_text("[1]")
    (tmp_path / "rewards.py").write_text(
        f"import json\nSCORES = json.load(open({str(table)!r}))\ndef f(completions): return SCORES"
    )
    with open_scorer("rewards.py:f", folder=tmp_path) as scorer:
        scorer.close()
        table.write_text("[")
        scores = score(scorer, task(), ["a"])
    assert scores.rewards == [None]
    assert "cannot be started again" in scores.failures[0] and "JSONDecodeError" in scores.failures[0]


def test_the_child_is_light_and_the_owners_file_runs_nowhere_else(scorer):
    with scorer("heavy") as heavy:
        assert marks(heavy, task(), ["a"]) == [0]
    assert not [
        module for module in list(sys.modules.values()) if "FAULTS" in getattr(module, "__dict__", ())
    ]


def test_the_child_is_out_of_reach_of_ctrl_c_and_ends_when_closed_or_collected(scorer):
    before = set(psutil.Process().children())
    ours = scorer("pid").thing
    [first] = marks(ours, task(), ["a"])
    assert os.getsid(int(first)) != os.getsid(0)
    ours.close()
    assert set(psutil.Process().children()) <= before
    assert marks(ours, task(), ["a"]) not in ([first], [None])
    del ours
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_torch_in_a_reward_and_the_programs_that_it_starts_get_the_nodes_threads(scorer, monkeypatch):
    monkeypatch.setattr(child_threads, "_variables", {})
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    count = available_cores() + 1  # No library would choose this by itself.
    Compute("cpu", count)
    with scorer("threads") as counting:
        assert marks(counting, task(), ["torch", "BLAS", "tokenizers"]) == [count] * 3


@pytest.mark.parametrize(("users", "expected"), [(None, default_threads()), ("77", 77)])
def test_without_threads_a_child_gets_half_the_cores_or_the_users_own_limit(monkeypatch, users, expected):
    monkeypatch.setattr(child_threads, "_variables", {})
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": users} if users else {})
    Compute("cpu")
    variables = os.environ | child_threads.thread_variables()
    assert variables["OMP_NUM_THREADS"] == variables["MKL_NUM_THREADS"] == str(expected)


def test_closing_ends_a_call_in_another_thread_and_what_it_started(scorer, fifo):
    with ThreadPoolExecutor() as threads, scorer("stuck", timeout=600) as stuck:
        call = threads.submit(score, stuck, task(fifo=str(fifo)), ["a", "b"])
        children = [psutil.Process(int(pid)) for pid in fifo.read_text().split()]
        stuck.close()
        with pytest.raises(NodeError, match="closed"):
            call.result()
    assert not survivors(children)


SCRIPT = """
import os, sys
from pathlib import Path
from rollswarm.node.tasks.rewards.scorer import *

print("started", flush=True)
def own(completions): return [len(text) for text in completions]
def group(**columns): return [Replies(Task("", "Q", columns), ["abc"], [[1]], [True])]

code = CodeLoader(Path(), {"own": own})
print(Scorer([RewardSettings(use="own")], code).score(group(), TrainingProgress(0, 1))[0].rewards, flush=True)
scorer = Scorer([RewardSettings(use="rewards.py:stuck", timeout=600)], code)
if os.fork() == 0:  # As a pool of a data library's would; it stays until its input ends.
    sys.stdin.read()
    os._exit(0)
scorer.score(group(fifo="fifo"), TrainingProgress(0, 1))
"""


def test_a_script_needs_no_guard_and_its_stuck_child_does_not_outlive_kill_9(scorer, tmp_path, fifo):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes) as script,
        closing(script.stdin),
    ):
        assert [script.stdout.readline() for _ in range(2)] == [b"started\n", b"[3.0]\n"]
        children = [psutil.Process(int(pid)) for pid in fifo.read_text().split()]
        script.send_signal(signal.SIGKILL)
        assert not survivors(children)
