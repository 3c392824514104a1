"""Agents that are programs."""

import os
import signal
import subprocess
import sys
from contextlib import chdir

import pytest

from kit.nodes import TESTS, wait_for
from kit.tasks.agents import agent_stage, wait_for_exit
from rollswarm.node import NodeError, RunConfig
from rollswarm.node.config.user_code import CodeLoader
from rollswarm.node.tasks.episodes.agents.specs import find_agent_spec

PYTHON = {"agent": [sys.executable, "-S", "agent.py"]}
LINGERING = {"agent": "sh -c 'sleep 600 & echo $! > marks/pid.new; mv marks/pid.new marks/pid; wait'"}


def started_pid(folder):
    wait_for((folder / "marks/pid").exists, "the agent to start")
    return int((folder / "marks/pid").read_text())


def test_a_command_reads_its_task_and_writes_its_reward_and_its_output_is_none(tmp_path):
    code = """
    assert json.load(sys.stdin) == {"prompt": "2 + 2?", "answer": "4", "seed": 7}
    reply = ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], [user("Go")])
    print(100)
    if reply == "fail":
        sys.exit("no luck")
    if reply != "silent":
        Path(os.environ["ROLLSWARM_REWARD_FILE"]).write_text(reply)
    """
    with agent_stage(tmp_path, code, row={"seed": 7}, tasks=PYTHON) as stage:
        group = stage.play(["0.5\n"], ["[2]"], ["silent"], ["NaN"], ["high"], ["fail"])
    assert group.scores.rewards == [0.5, 2, None, None, None, None]
    causes = ["gave no reward", "gave nan", "gave 'high'", "ended with status 1: no luck"]
    for rollout, cause in zip(group.rollouts[2:], causes, strict=True):
        assert cause in rollout.episode.failure


@pytest.mark.parametrize("command", ["python agent.py", "env python agent.py"])
def test_python_is_the_trainers_even_if_its_environment_is_not_activated(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PATH", os.defpath)
    code = "Path(MARKS, 'prefix').write_text(sys.prefix)"
    with agent_stage(tmp_path, code, tasks={"agent": command}) as stage:
        stage.play([])
    assert (tmp_path / "marks/prefix").read_text() == sys.prefix


def test_what_a_command_started_ends_when_it_exits(tmp_path):
    with agent_stage(tmp_path, "", tasks={"agent": "sh -c 'sleep 600 & echo $! > marks/pid'"}) as stage:
        stage.play([])
        wait_for_exit(started_pid(tmp_path))


def test_what_a_command_started_ends_when_its_episode_is_cancelled(tmp_path):
    with agent_stage(tmp_path, "", tasks=LINGERING) as stage:
        group = stage.start([])
        pid = started_pid(tmp_path)
        group.cancel()
        wait_for_exit(pid)


@pytest.mark.slow
def test_what_a_command_started_ends_when_the_trainer_is_killed(tmp_path):
    script = f"""
from pathlib import Path
from kit.tasks.agents import agent_stage
with agent_stage(Path({str(tmp_path)!r}), "", tasks={LINGERING!r}) as stage:
    stage.play([])
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(TESTS)}
    ) as trainer:
        try:
            pid = started_pid(tmp_path)
        finally:
            trainer.send_signal(signal.SIGKILL)
    wait_for_exit(pid)


def digest(folder, command):
    with chdir(folder):
        settings = RunConfig(model="m", tasks={"source": "builtin:arithmetic", "agent": command}).settings
    [source] = settings.tasks.sources_by_name.values()
    return find_agent_spec(source, settings.episodes, CodeLoader(folder))[1]


def test_a_commands_digest_covers_its_arguments_and_files_but_not_their_places(tmp_path):
    for name in ("run.sh", "agent.js", "config.json"):
        (tmp_path / name).write_text("1")
    (tmp_path / "run.sh").chmod(0o700)
    command = ["./run.sh", "agent.js", "--config=config.json", "x" * 300]
    digests = [digest(tmp_path, command)]
    assert digest(tmp_path, " ".join(command)) == digests[0]
    assert digest(tmp_path, [command[0], str(tmp_path / "agent.js"), *command[2:]]) == digests[0]
    digests.append(digest(tmp_path, [*command, "--fast"]))
    for name in ("run.sh", "agent.js", "config.json"):
        (tmp_path / name).write_text("2")
        digests.append(digest(tmp_path, command))
    assert len(set(digests)) == 5


@pytest.mark.parametrize(
    ("command", "message"),
    [("agent.py", "neither a function"), (" ", "neither a function"), ("sh 'open", "cannot be split")],
)
def test_a_command_that_cannot_be_run_is_refused_at_launch(tmp_path, command, message):
    with pytest.raises(NodeError, match=message):
        digest(tmp_path, command)
