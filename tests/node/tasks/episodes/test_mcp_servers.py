"""The tools of a real MCP server, through the real client."""

import socket
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import psutil
import pytest

import kit.programs
from kit.nodes import wait_for
from kit.tasks.episodes import call, observations, staged
from rollswarm.node import NodeError
from rollswarm.node.errors import TransientError

SERVER = Path(kit.programs.__file__).with_name("mcp_server.py")
SECRET = "hunter2hunter2"


@contextmanager
def with_server(folder, server, **episodes):
    tasks = {"source": [{"prompt": "6*7?", "answer": 42}], "tools": [server, "builtin:calculator"]}
    limits = {"processes": 1} | episodes
    with chdir(folder), staged(tasks=tasks, rewards="builtin:number", episodes=limits) as stage:
        yield stage


def results(stage, *calls):
    return observations(stage.play(["".join(calls), "42"]).rollouts[0])


def pids(folder):
    return list(map(int, (folder / "pids").read_text().split()))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def http_server(folder, port):
    with subprocess.Popen([sys.executable, SERVER, str(port)], cwd=folder) as process:
        try:
            wait_for(lambda: is_listening(port), "the server to listen")
            yield
        finally:
            process.kill()


def test_a_commands_tools_are_listed_and_called_and_its_errors_are_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN", SECRET)
    with with_server(tmp_path, f"mcp:python '{SERVER}' ${{LOGIN}}") as stage:
        tools = [tool["function"] for tool in stage.suite.episode_runner.tools["tasks"]]
        calls = [call("add-up", a=41), call("add-up", a="x"), call("misbehave", how="picture")]
        seen = results(stage, *calls, call("misbehave", how="raise"))
        psutil.Process(*pids(tmp_path)).suspend()  # So it does not see that its input has ended.
    assert [tool["name"] for tool in tools] == ["add-up", "misbehave", "calculator"]
    assert (tools[0]["description"], tools[0]["parameters"]["required"]) == ("Add.", ["a"])
    assert seen[0] == "42" and "a Input should be a valid integer" in seen[1]
    assert seen[2] == "Look:\n[image/png]"
    assert seen[3].endswith("no row in rows.db at <URL>, with <secret>")
    wait_for(lambda: has_ended(*pids(tmp_path)), "the server to end with the trainer")


@pytest.mark.slow
def test_a_command_that_dies_or_hangs_is_started_again(tmp_path):
    with with_server(tmp_path, f"mcp:python '{SERVER}'", timeout=1) as stage:
        psutil.Process(*pids(tmp_path)).kill()
        script = [call("add-up", a=1), call("misbehave", how="freeze"), call("add-up", a=2), "42"]
        [rollout] = stage.play(script).rollouts
        assert list(map(has_ended, pids(tmp_path))) == [True, True, False]
    assert observations(rollout) == ["2", "Error: TimeoutError: the tool took over 1 s", "3"]
    assert rollout.episode.tool_timeouts == 1


@pytest.mark.slow
def test_a_url_is_reconnected_and_only_its_tools_are_hashed(tmp_path, caplog):
    caplog.set_level("INFO")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"mcp:http://ann:{SECRET}@127.0.0.1:{port}/mcp?key={SECRET}"
    cause = f"mcp:http://127.0.0.1:{port} does not list"
    with pytest.raises(TransientError, match=cause) as refusal, with_server(tmp_path, url):
        pass
    with ExitStack() as stack:
        with http_server(tmp_path, port):
            stage = stack.enter_context(with_server(tmp_path, url))
            seen = results(stage, call("add-up", a=1))
        seen += results(stage, call("add-up", a=2))
        with http_server(tmp_path, port):
            seen += results(stage, call("add-up", a=3))
    assert seen == ["2", "Error: the tool's server does not answer", "4"]
    assert SECRET not in f"{refusal.value} {caplog.text}" and "cannot be reached" in caplog.text

    def digests(command):
        with with_server(tmp_path, command) as other:
            return other.suite.episode_runner.digests

    assert stage.suite.episode_runner.digests == digests(f"mcp:python '{SERVER}'")
    assert stage.suite.episode_runner.digests != digests(f"mcp:env ONLY_ADD=1 python '{SERVER}'")


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (f"mcp:ftp://{SECRET}@127.0.0.1", "write an MCP server as"),
        (f"mcp:server '{SECRET}", "quotes closed"),
        (f"mcp:KEY={SECRET} server", "mcp:env NAME=VALUE"),
        ("mcp:server ${ROLLSWARM_UNSET}", "variable ROLLSWARM_UNSET. Set it"),
        (f"mcp:./absent {SECRET}", "mcp:absent: there is no such program"),
        (f"http://127.0.0.1/{SECRET}", 'write it as "mcp:URL"'),
        pytest.param(f"mcp:false {SECRET}", "mcp:false does not list its tools", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_cannot_work_is_refused_without_its_secret(tmp_path, server, cause):
    with pytest.raises(NodeError, match=cause) as refusal, with_server(tmp_path, server):
        pass
    assert SECRET not in str(refusal.value)
