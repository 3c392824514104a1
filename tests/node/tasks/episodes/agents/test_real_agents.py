"""Agents and environments on the real openai, openai-agents, OpenEnv and verifiers packages."""

import json
import shutil
import subprocess
import sys
import venv
from contextlib import ExitStack, chdir, contextmanager
from urllib.request import urlopen

import psutil
import pytest
from websockets.sync.client import connect

from kit.nodes import TESTS
from kit.reference_trainer import ReferenceTrainer
from kit.tasks.agents import recording_server, wait_for_exit
from kit.tasks.calling_model import save_calling_model
from kit.tasks.episodes import call, observations, staged, write_game
from rollswarm.node import NodeError
from rollswarm.node.commands import audit as auditing
from rollswarm.node.policy.compute import Compute
from rollswarm.node.records import Ending
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real agents")]

AGENTS = TESTS / "kit/agents"
VERIFIERS = str(TESTS.parent / ".venv-verifiers/bin/python")
RENTED = """
import verifiers.v1 as vf

__all__ = ["Rented"]

class RentedConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.PrimeConfig())

class Rented(vf.Env[RentedConfig]):
    async def run(self, task, agents): ...
"""


@pytest.fixture(scope="module", autouse=True)
def nothing_leaves_the_machine():
    """Send whatever is not for loopback to a proxy of ours, which must get nothing."""
    with recording_server() as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            patch.setenv(name, proxy.url)
            patch.setenv(name.upper(), proxy.url)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("OPENAI_API_KEY", "the-owners-key")
        patch.setenv("PYTHONDONTWRITEBYTECODE", "")
        yield
        assert list(proxy.paths.queue) == []


@pytest.fixture(scope="module")
def openenv(nothing_leaves_the_machine):
    command = [TESTS.parent / ".venv-openenv/bin/python", "-P", AGENTS / "openenv_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.fixture
def folder(tmp_path):
    for name in ("long_words.py", "on_openai.py", "on_openai_agents.py", "command.py"):
        shutil.copy(AGENTS / name, tmp_path)
    with chdir(tmp_path):
        yield tmp_path


async def train_and_audit(folder, model, tasks, monkeypatch, groups=2):
    """Train for two steps, and return the suite and the rollouts."""
    tables = {"episodes": {"max_concurrent": 2}, "training": {"steps": 2, "groups_per_step": groups}}
    run_file = write_game(folder, model, tasks=tasks, sampling={"max_tokens": 10}, **tables)
    machine = ReferenceTrainer(run_file, folder / "home")
    try:
        hashes = machine.train(until=2)
    finally:
        machine.context.suite.close()
    assert len(set(hashes)) == 3
    monkeypatch.setattr(auditing, "go_offline", lambda: None)
    audit = await auditing.audit(Folder(folder / "home"), None, None, Compute("cpu", 1), Activity())
    assert audit.rollouts == [1, 2]
    assert "127.0.0.1" not in machine.run.state.recipe.tasks.name
    rollouts = [
        rollout for step in (1, 2) for group in machine.batch(step).groups for rollout in group.rollouts
    ]
    assert all(rollout.reward is not None for rollout in rollouts)
    return machine.context.suite, rollouts


@pytest.mark.parametrize(
    "agent", ["on_openai.py:agent", [sys.executable, "command.py"]], ids=["openai", "command"]
)
async def test_an_agent_trains(folder, model_folder, monkeypatch, agent):
    await train_and_audit(folder, model_folder, {"source": "builtin:arithmetic", "agent": agent}, monkeypatch)


@pytest.mark.parametrize("function", ["with_own_client", "with_default_client"])
async def test_an_agent_on_openai_agents_trains_and_its_tool_is_called(folder, monkeypatch, function):
    calls = [call("add", number=number) for number in range(42)]
    model = save_calling_model(folder / "model", calls, eos_token_id=list(range(1, 65)))  # Most replies end.
    tasks = {"source": "builtin:arithmetic", "agent": f"on_openai_agents.py:{function}"}
    _, rollouts = await train_and_audit(folder, model, tasks, monkeypatch)
    used_the_tool = [rollout for rollout in rollouts if rollout.reward >= 1]  # Only its code gives that much.
    assert used_the_tool and all(rollout.episode.tool_calls for rollout in used_the_tool)


def test_openai_agents_giving_up_on_the_model_is_the_lowest_reward_and_no_failure(folder):
    adding = call("add", number=1)
    with staged(
        tasks={"source": "builtin:arithmetic", "agent": "on_openai_agents.py:with_own_client"}
    ) as stage:
        assert stage.play([adding, "Done."], [adding] * 3, [call("subtract")]).scores.rewards == [1.5, 0, 0]


async def test_an_openenv_server_trains(folder, model_folder, monkeypatch, openenv):
    _, rollouts = await train_and_audit(
        folder, model_folder, {"source": f"openenv:{openenv}/walk"}, monkeypatch
    )
    assert all(len(rollout.episode.turn_scores) == 2 for rollout in rollouts)


async def test_a_verifiers_environment_trains(folder, model_folder, monkeypatch):
    options = {"python": VERIFIERS, "limit": 20, "held_out": {"taskset": {"split": "test"}}}
    tasks = {"source": "verifiers:long-words", "held_out": "verifiers:long-words", "options": options}
    suite, _ = await train_and_audit(folder, model_folder, tasks, monkeypatch, groups=1)
    assert suite.source.size == 20
    assert ["test word" in task.prompt for task in suite.source.held_out] == [True] * 4


@contextmanager
def on_openenv(url, episodes=None, **options):
    with staged(tasks={"source": f"openenv:{url}", "options": options}, episodes=episodes or {}) as stage:
        yield stage


def test_a_full_openenv_server_is_waited_for_beyond_the_time_limit_and_loses_no_episode(openenv):
    with on_openenv(f"{openenv}/walk", {"timeout": 2}) as stage:
        with ExitStack() as others:
            for _ in range(2):
                other = others.enter_context(connect(f"ws{openenv.removeprefix('http')}/walk/ws"))
                other.send('{"type": "reset"}')
                assert json.loads(other.recv())["type"] == "observation"
            group = stage.start(*(["x" * length, "y"] for length in range(1, 13)))
            with pytest.raises(TimeoutError):
                group.result(timeout=3)
        assert [rollout.episode.score for rollout in group.result()] == list(range(2, 14))
    assert json.load(urlopen(f"{openenv}/sessions"))["most"] == 2


def test_openenv_shows_text_as_it_is_and_keeps_the_rewards_at_the_turn_limit(openenv):
    with on_openenv(f"{openenv}/walk", {"max_turns": 2}, reset={"strides": 3}) as stage:
        cut_short, fallen = stage.play(["a", "bb"], ["trip"]).rollouts
        assert "hidden" not in stage.text(cut_short)
    assert observations(cut_short)[0].startswith("Start at") and observations(cut_short)[1:] == ["2 to go"]
    assert observations(cut_short)[0] == observations(fallen)[0]
    assert (cut_short.episode.ending, cut_short.episode.turn_scores) == (Ending.TURN_LIMIT, (1, 2))
    assert fallen.episode.failure == "the OpenEnv environment failed in step: fell over"


def test_openenv_actions_of_several_fields_are_json_and_a_wrong_one_is_explained(openenv):
    replies = ["up", '{"direction": "left"}', 'So: {"direction": "up"}', '{"direction": "up", "distance": 2}']
    with on_openenv(f"{openenv}/climb") as stage:
        [rollout] = stage.play(replies).rollouts
    opening, no_json, wrong, moved = observations(rollout)
    assert '"enum": ["up", "down"]' in opening and "no JSON object" in no_json and "direction: " in wrong
    assert json.loads(moved) == {"height": 1, "weather": "fair"}
    assert rollout.episode.turn_scores == (0, 0, 0, 1)


def test_openenv_options_choose_the_actions_field_and_the_observations_text(openenv):
    with on_openenv(f"{openenv}/climb", action="direction", observation="At {height}.") as stage:
        [rollout] = stage.play(["up", " up\n", "up"]).rollouts
    assert observations(rollout)[1:] == ["At 1.", "At 2."] and rollout.episode.score == 1


def test_openenv_tools_are_offered_to_the_model(openenv):
    with on_openenv(f"{openenv}/safe") as stage:
        group = stage.play([call("dial", number=3), call("pick"), call("dial", number=7)], ["I give up."])
        assert "Try a number." in stage.text(group.rollouts[0])
    assert group.scores.rewards == [1, 0]
    assert observations(group.rollouts[0])[:2] == ["Open the safe.", "not 3"]
    assert observations(group.rollouts[0])[2].startswith("Error: ")


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("{}/climb", {"action": "way"}, 'no field "way" .they have: direction, distance'),
        ("{}/climb", {"action": "distance"}, 'also need "direction"'),
        ("{}/climb", {"actions": "x"}, "Did you mean action"),
        ("{}/climb", {"api_key_env": "NO_SUCH_VARIABLE"}, "holds no key"),
        ("{}/nothing", {}, "status 404"),
        ("{}/walk?token=1", {}, "no user, password or query"),
        ("walk", {}, "write a server's address"),
    ],
)
def test_wrong_openenv_settings_are_refused_at_launch(openenv, address, options, message):
    with pytest.raises(NodeError, match=message), on_openenv(address.format(openenv), **options):
        pass


def test_verifiers_gives_its_tasks_tools_and_rewards_and_its_servers_end_with_the_run(folder):
    options = {"python": VERIFIERS, "limit": 5, "taskset": {"has_ruler": True}}
    tasks = {"source": "verifiers:long-words", "options": options}
    doubling = call("ruler_double", number=4)
    with staged(tasks=tasks, episodes={"max_turns": 2}) as stage:
        assert stage.suite.source.size == 5
        group = stage.play([doubling, "yes"], [doubling] * 2, ["trip"])
        assert "Be brief." in stage.text(group.rollouts[0])
        servers = [one for one in psutil.Process().children(True) if "long_words" in one.cmdline()]
    assert group.scores.rewards == [101.5, 0, None]
    assert observations(group.rollouts[0]) == ["twice is 8"]
    assert "fell over" in group.rollouts[2].episode.failure
    [server] = servers
    wait_for_exit(server.pid)


def test_an_interpreter_without_verifiers_or_rollswarm_is_refused_with_the_remedy(folder):
    venv.create(folder / "bare")
    for python, message in [
        ("bare/bin/python", "cannot import verifiers 0.4 .* tasks.options.python"),
        ("nowhere", "is not a program"),
    ]:
        tasks = {"source": "verifiers:long-words", "options": {"python": python}}
        with pytest.raises(NodeError, match=message), staged(tasks=tasks):
            pass


def test_verifiers_stays_on_this_machine_and_runs_no_commands_unless_told_to(folder):
    script = """
import pytest
import verifiers.v1 as vf
from rollswarm.node.errors import NodeError
from rollswarm.node.tasks.episodes.agents.verifiers_env import load_environment

def load(**table):
    return load_environment({"taskset": {"id": "long-words"}} | table).config.agent

assert (load().runtime.type, load().harness.id) == ("subprocess", "null")
assert vf.JudgeConfig().base_url == "http://127.0.0.1:0/v1"
with pytest.raises(NodeError, match="tasks.options.taskset.splat"):
    load(taskset={"id": "long-words", "splat": 1})
with pytest.raises(NodeError, match="runs commands that the model writes"):
    load(agent={"harness": {"id": "bash"}})
assert load(agent={"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}).harness.id == "bash"
with pytest.raises(NodeError, match="outside service"):
    load(id="rented")
assert load(id="rented", agent={"runtime": {"type": "subprocess"}}).runtime.type == "subprocess"
"""
    (folder / "rented.py").write_text(RENTED)
    subprocess.run([VERIFIERS, "-c", script], check=True)
