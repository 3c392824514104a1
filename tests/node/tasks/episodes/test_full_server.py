"""Environments that hold one of a server's few sessions, and tasks whose generator fails for a while."""

import socket
import socketserver
import threading
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import pytest

from kit.models import EOS
from kit.nodes import wait_for
from kit.tasks.episodes import call, observations, staged
from rollswarm.node.errors import TransientError
from rollswarm.node.records import Job, Row, pack_ids


@contextmanager
def limited_server(sessions):
    """A server on loopback that refuses a connection while it has `sessions` open."""
    lock = threading.Lock()

    class Session(socketserver.BaseRequestHandler):
        def handle(self):
            with lock:
                is_full = server.open == sessions
                server.open += not is_full
                server.refusals += is_full
                server.peak = max(server.peak, server.open)
            self.request.sendall(b"-" if is_full else b"+")
            if not is_full:
                self.request.recv(1)
                with lock:
                    server.open -= 1

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Session) as server:
        server.daemon_threads, server.block_on_close = True, False
        server.open = server.peak = server.refusals = 0
        server.options = {"port": server.server_address[1]}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def connect(port):
    connection = socket.create_connection(("127.0.0.1", port))
    if connection.recv(1) != b"+":
        raise RuntimeError("the server is full")
    return connection


class Client:
    def __init__(self, port):
        self.connection = connect(port)

    def reset(self, seed):
        self.count = 0
        return f"Game {seed}."

    def step(self, reply):
        self.count += 1
        return str(self.count), 1, self.count == 3

    def close(self):
        self.connection.close()


class Picky(Client):
    def reset(self, prompt):
        super().reset(0)
        if prompt == "bad":
            raise KeyError(prompt)


class TrlClient:
    """It never closes its connection, since TRL would not ask it to."""

    def __init__(self, port):
        self.connection = connect(port)

    def reset(self, **kwargs):
        self.count = 0

    def move(self) -> int:
        """Move."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count


def play_groups(stage, count, script=("a", "b", "c")):
    """Play groups of 8 at once, and return their episodes."""
    groups = [stage.start(*[script] * 8, place=place) for place in range(count)]
    return [rollout.episode for group in groups for rollout in group.result(60)]


def test_a_server_with_16_sessions_loses_none_of_96_episodes():
    with limited_server(16) as server, staged(tasks={"source": Client, "options": server.options}) as stage:
        episodes = play_groups(stage, 12)
    assert [episode.score for episode in episodes] == [3] * 96
    assert server.peak == 16
    assert 0 < server.refusals < 4 * 96, "if all who wait tried at every close, there would be thousands"


def test_a_task_is_the_same_when_episodes_hold_every_session_and_wait_for_their_turns():
    with limited_server(2) as server, staged(tasks={"source": Client, "options": server.options}) as stage:
        source, requests = stage.suite.source, SimpleQueue()
        task = source.at(99)
        source.parts["tasks"]._make.cache_clear()
        rows = tuple(Row(prompt=pack_ids([5]), sample=sample, limit=8) for sample in range(2))
        job = Job(nonce=bytes(32), temperature=1, stop_ids=(EOS,), rows=rows)
        group = stage.suite.episode_runner.play(source.at(0), stage.prompts, job, requests.put)

        def answer_requests():
            while not requests.empty():
                request = requests.get()
                request.answer([stage.reply(row.prompt, "a") for row in request.job.rows])
            return group.done()

        first = requests.get()
        first.answer([stage.reply(row.prompt, "a") for row in first.job.rows])
        wait_for(lambda: server.open == 2 and not requests.empty(), "the episodes to take both sessions")
        refusals = server.refusals
        assert source.at(99) == task and server.refusals > refusals
        wait_for(answer_requests, "the episodes to end")
    assert list(map(observations, group.result())) == [["1", "2"]] * 2


def test_trls_environments_keep_their_sessions_and_pass_them_on():
    with limited_server(3) as server:
        tasks = {"source": ["a", "b"], "environment": TrlClient, "options": {"environment": server.options}}
        with staged(tasks=tasks, episodes={"processes": 2}) as stage:
            episodes = play_groups(stage, 2, [call("move") * 2, "Done."])
    assert [episode.score for episode in episodes] == [2] * 16 and server.refusals


def test_max_concurrent_bounds_the_open_environments():
    with limited_server(99) as server:
        tasks = {"source": ["a"], "environment": Picky, "options": {"environment": server.options}}
        with staged(tasks=tasks, episodes={"max_concurrent": 8, "processes": 1}) as stage:
            episodes = play_groups(stage, 4)
    # The server may see a connection before it has noticed the close that made room for it.
    assert len(episodes) == 32 and 8 <= server.peak < 16


def test_a_task_whose_reset_always_raises_fails_and_costs_no_other_episode(caplog):
    caplog.set_level("INFO")
    with limited_server(99) as server:
        tasks = {
            "source": ["a", "b", "bad"],
            "environment": Picky,
            "options": {"environment": server.options},
        }
        with staged(tasks=tasks, episodes={"processes": 1}) as stage:
            episodes = play_groups(stage, 3)
        wait_for(lambda: server.open == 0, "every environment to be closed")
    assert sorted(episode.failure.partition(", at")[0] for episode in episodes) == (
        [""] * 16 + ["Picky raised KeyError: 'bad'"] * 8
    )
    assert "Traceback" in caplog.text


def test_a_generator_that_fails_for_a_while_never_changes_a_task(tmp_path):
    outage = tmp_path / "outage"

    def make(seed):
        if left := int(Path(outage).read_text()):
            outage.write_text(str(left - 1))
            raise ConnectionError("down")
        return f"Say {seed}."

    outage.write_text("0")
    with staged(tasks=make, rewards=lambda completions: [0], episodes={"timeout": 1}) as stage:
        task = stage.suite.source.at(99)
        for failures in (1, 2, 5):
            outage.write_text(str(failures))
            stage.suite.source.parts["tasks"]._make.cache_clear()
            assert stage.suite.source.at(99) == task
        outage.write_text("999")
        with pytest.raises(TransientError, match=r"ConnectionError: down.* a seed that worked before"):
            stage.suite.source.at(100)
