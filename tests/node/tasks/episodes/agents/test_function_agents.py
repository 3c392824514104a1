"""Agents that are Python functions, in real child processes, against the real endpoint."""

import os
import signal
import threading
from concurrent.futures import CancelledError

import psutil
import pytest

from kit.tasks.agents import CLIENT, agent_stage, recording_server, wait_for_exit
from kit.tasks.episodes import GAME, staged
from rollswarm.node import NodeError
from rollswarm.node.records import Ending, split_turns, unpack_ids
from rollswarm.node.tasks.episodes.agents import process


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.3)


def failures(group):
    return [rollout.episode.failure for rollout in group.rollouts]


def test_an_agent_gets_what_it_names_and_its_dialogue_reaches_the_rewards(tmp_path):
    code = """
    def agent(base_url, api_key, model, prompt, seed, answer, unknown=5):
        assert (model, seed, unknown) == ("rollswarm", 7, 5)
        chat = [{"role": "system", "content": "Be brief."}, user(f"Solve: {prompt}")]
        first = ask(base_url, api_key, chat)
        second = ask(base_url, api_key, [*chat, {"role": "assistant", "content": first}, user("Sure?")])
        return second == answer
    """

    def length(completions, **_):
        return [len(completion) for completion in completions]

    with agent_stage(tmp_path, code, row={"seed": 7}, rewards=[length]) as stage:
        group = stage.play(["3", "4"], ["4", "five"])
    assert group.scores.rewards == [1 + 1, 0 + 4]
    episode = group.rollouts[1].episode
    assert [(message["role"], message["content"]) for message in episode.dialogue] == [
        ("assistant", "4"),
        ("user", "Sure?"),
        ("assistant", "five"),
    ]
    assert episode.ending is Ending.FINISHED and group.rollouts[1].stopped
    asked = {row.prompt for job in stage.jobs for row in job.rows}
    assert {prompt for rollout in group.rollouts for prompt, _ in split_turns(rollout)} == asked


def test_each_kind_of_result_becomes_a_reward_or_a_failure_of_that_episode_alone(tmp_path):
    code = """
    async def agent(base_url, api_key):
        reply = await asyncio.to_thread(ask, base_url, api_key, [user("Go")])
        await asyncio.to_thread(ask, base_url, api_key, [user("Again")])
        return eval(reply)
    """
    results = ["[1, 0.5]", "[1]", "None", "'1'", "1e999", "1/0", "exit(3)"]
    with agent_stage(tmp_path, code) as stage:
        group = stage.play(*([result] for result in results))
    assert group.scores.rewards == [1.5] + [None] * 6
    assert group.scores.parts == {"agent": group.scores.rewards}
    assert group.rollouts[0].episode.turn_scores == (1, 0.5)
    causes = [
        "1 rewards for 2 replies",
        "no [[rewards]] apply",
        "gave '1' as",
        "gave inf",
        "ZeroDivision",
        "Exit",
    ]
    for rollout, cause in zip(group.rollouts[1:], causes, strict=True):
        assert rollout.episode.ending is Ending.AGENT_FAILED
        assert rollout.episode.failure.startswith("agent.py:agent ") and cause in rollout.episode.failure


def test_an_agent_that_makes_no_request_has_failed(tmp_path):
    with agent_stage(tmp_path, "def agent(base_url, api_key): return 1") as stage:
        group = stage.play([], [])
    assert group.scores.rewards == [None, None]
    assert "made no request" in failures(group)[0]


def test_an_agent_that_raises_at_the_turn_limit_gets_the_lowest_reward(tmp_path):
    code = """
    def agent(base_url, api_key):
        while (reply := ask(base_url, api_key, [user("Go")])) == "more":
            pass
        return float(reply)
    """
    with agent_stage(tmp_path, code, episodes={"max_turns": 2}) as stage:
        group = stage.play(["more", "more"], ["-2"], ["more", "3"])
    assert group.scores.rewards == [-2, -2, 3]
    assert group.rollouts[0].episode.ending is Ending.TURN_LIMIT and not group.rollouts[0].stopped


def test_an_agent_that_gets_past_an_overflow_has_finished_and_its_summary_is_in_the_dialogue(tmp_path):
    code = """
    def agent(base_url, api_key, prompt):
        plan = ask(base_url, api_key, [user(f"Solve: {prompt}")])
        assert send(base_url, api_key, [user("x" * 5000)]).getresponse().status == 400
        if plan != "quit":
            assert ask(base_url, api_key, [user(f"{prompt} So far: {plan}")]) != "raise"
        return 1
    """
    with agent_stage(tmp_path, code) as stage:
        group = stage.play(["add", "4"], ["quit"], ["add", "raise"])
    assert [(rollout.episode.ending, rollout.stopped) for rollout in group.rollouts] == [
        (Ending.FINISHED, True),
        (Ending.CONTEXT_LIMIT, False),
        (Ending.CONTEXT_LIMIT, False),
    ]
    dialogue = group.rollouts[0].episode.dialogue
    assert [message["content"] for message in dialogue] == ["add", "2 + 2? So far: add", "4"]


def test_a_seed_in_a_csv_file_reaches_the_agent_as_a_number(tmp_path):
    code = """
    def agent(base_url, api_key, seed):
        ask(base_url, api_key, [user("Go")])
        return seed
    """
    (tmp_path / "tasks.csv").write_text("prompt,seed\nPlay.,7\n")
    with agent_stage(tmp_path, code, tasks={"source": "tasks.csv"}) as stage:
        assert stage.play([]).scores.rewards == [7]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_last_of_overlapping_requests_is_chosen_by_its_tokens(tmp_path, order):
    code = f"""
    async def agent(base_url, api_key):
        prompts = ["Short", "A longer question"]
        asking = [send(base_url, api_key, [user(prompts[index])]) for index in {order}]
        [request.getresponse().read() for request in asking]
        return 0
    """
    with agent_stage(tmp_path, code) as stage, pytest.MonkeyPatch.context() as patch:
        held = []

        def submit(request):  # No reply is given until both have been asked for.
            held.append(request)
            if sum(len(one.job.rows) for one in held) == 2:
                for one in held:
                    one.answer([stage.reply(row.prompt, "x") for row in one.job.rows])

        play = stage.suite.episode_runner.play
        patch.setattr(stage.suite.episode_runner, "play", lambda *arguments: play(*arguments[:3], submit))
        [rollout] = stage.start([]).result()
    prompts = [stage.tokenizer.decode(unpack_ids(prompt)) for prompt, _ in split_turns(rollout)]
    assert "Short" in prompts[0] and "longer" in prompts[1]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [("os._exit(9)", "ended its process (status 9)"), ("threading.Event().wait()", "episodes.timeout")],
    ids=["crash", "blocked loop"],
)
def test_an_agent_that_takes_down_its_process_changes_no_other_episode(tmp_path, harm, cause):
    code = f"""
    async def agent(base_url, api_key):
        first = await asyncio.to_thread(ask, base_url, api_key, [user("Go")])
        if first == "bad":
            Path(MARKS, "bad").touch()
            {harm}
        while not Path(MARKS, "bad").exists():
            await asyncio.sleep(0.01)
        return float(first + await asyncio.to_thread(ask, base_url, api_key, [user(first)]))
    """
    with agent_stage(tmp_path, code, episodes={"timeout": 1.5}) as stage:
        group = stage.play(["1", "2"], ["bad"], ["3", "4"])
    assert group.scores.rewards == [12, None, 34]
    assert cause in failures(group)[1]
    assert sum(len(job.rows) for job in stage.jobs) == 5  # Nothing was generated twice.


def test_a_process_that_is_killed_from_outside_changes_no_episode(tmp_path):
    code = """
    def agent(base_url, api_key):
        Path(MARKS, str(os.getpid())).touch()
        return float(ask(base_url, api_key, [user("Go")]))
    """

    def kill():
        os.kill(int(next((tmp_path / "marks").iterdir()).name), signal.SIGKILL)
        return "1"

    with agent_stage(tmp_path, code) as stage:
        assert stage.play([kill], ["2"]).scores.rewards == [1, 2]


def test_a_stuck_thread_fails_its_episode_and_retires_its_process(tmp_path):
    code = """
    def agent(base_url, api_key):
        if ask(base_url, api_key, [user("Go")]) == "hang":
            threading.Event().wait()
        return os.getpid()
    """
    with agent_stage(tmp_path, code, episodes={"timeout": 1.5}) as stage:
        group = stage.play(["hang"], ["ok"])
        assert "neither made a request nor ended for 1.5 s" in failures(group)[0]
        wait_for_exit(int(group.scores.rewards[1]))
        assert stage.play(["ok"]).scores.rewards[0] not in (None, group.scores.rewards[1])


def test_waiting_for_a_reply_is_no_hang(tmp_path):
    code = "def agent(base_url, api_key): return float(ask(base_url, api_key, [user('Go')]))"
    with (
        agent_stage(tmp_path, code, episodes={"timeout": 0.8}) as stage,
        pytest.MonkeyPatch.context() as patch,
    ):
        play = stage.suite.episode_runner.play

        def play_slowly(task, prompts, job, submit):
            return play(task, prompts, job, lambda request: threading.Timer(1.2, submit, [request]).start())

        patch.setattr(stage.suite.episode_runner, "play", play_slowly)
        assert stage.play(["1"]).scores.rewards == [1]


def test_cancelling_a_group_ends_its_agents_and_voids_their_keys(tmp_path):
    with recording_server() as server:
        code = f"""
        async def agent(base_url, api_key):
            try:
                urlopen("{server.url}/started")
                await asyncio.Event().wait()
            finally:
                status = send(base_url, api_key, [user("Go")]).getresponse().status
                urlopen(f"{server.url}/{{status}}")
        """
        with agent_stage(tmp_path, code) as stage:
            group = stage.start([])
            assert server.next_path() == "/started"
            group.cancel()
            assert server.next_path() == "/401"
            with pytest.raises(CancelledError):
                group.result()


def test_processes_start_on_demand_up_to_the_setting_and_end_with_the_run(tmp_path):
    code = """
    def agent(base_url, api_key):
        ask(base_url, api_key, [user("Go")])
        return os.getpid()
    """
    with agent_stage(tmp_path, code, episodes={"processes": 2}) as stage:
        assert len(set(stage.play(*[["a"]] * 4).scores.rewards)) == 1
        pids = set(stage.play(*[["a"]] * 24).scores.rewards)
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_an_agent_that_reads_its_variables_as_it_is_imported_gets_each_episodes_key(tmp_path):
    (tmp_path / "client.py").write_text(
        "import os\nURL = os.environ['OPENAI_BASE_URL']\nKEY = os.environ['OPENAI_API_KEY']"
    )
    code = """
    import client

    def agent(prompt):
        return float(ask(client.URL, client.KEY, [user(prompt)]))
    """
    with agent_stage(tmp_path, code, episodes={"max_concurrent": 2}) as stage:
        assert stage.play(["1"], ["2"], ["3"], ["4"]).scores.rewards == [1, 2, 3, 4]


def test_the_owners_key_and_proxy_get_nothing_but_an_explicit_judge_is_reached(tmp_path, monkeypatch):
    with recording_server() as outside, recording_server() as judge:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, outside.url)
        monkeypatch.setenv("no_proxy", "example.invalid")
        monkeypatch.setenv("OPENAI_API_KEY", "the-owners-key")
        monkeypatch.setenv("JUDGE_KEY", "for-the-judge")
        code = f"""
        def agent(base_url, api_key):
            assert "the-owners-key" not in os.environ.values()
            assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
            assert os.environ["OPENAI_BASE_URL"] == os.environ["OPENAI_API_BASE"] == "http://127.0.0.1:0/v1"
            assert "example.invalid" in os.environ["no_proxy"]
            urlopen(Request(base_url + "/models", headers={{"Authorization": "Bearer " + api_key}}))
            urlopen("{judge.url}/" + os.environ["JUDGE_KEY"])
            return float(ask(base_url, api_key, [user("Go")]))
        """
        with agent_stage(tmp_path, code) as stage:
            group = stage.play(["1"])
        assert (failures(group), group.scores.rewards) == ([""], [1])
        assert judge.next_path() == "/for-the-judge" and outside.paths.empty()


def test_an_agent_that_shares_its_key_with_the_others_in_its_process_is_not_scored(tmp_path):
    code = """
    def agent(base_url, api_key):
        os.environ["OPENAI_API_KEY"] = api_key
        return len(ask(base_url, os.environ["OPENAI_API_KEY"], [user("Go")]))
    """
    with agent_stage(tmp_path, code) as stage:
        group = stage.play(["a"], ["b"])
    assert all("makes its key a default" in failure for failure in failures(group))


def test_a_function_can_be_passed_as_an_object():
    client = CLIENT

    def agent(base_url, api_key):
        exec(client, names := {})
        return len(names["ask"](base_url, api_key, [names["user"]("Go")]))

    with staged(tasks={"source": "builtin:arithmetic", "agent": agent}) as stage:
        assert stage.play(["abc"]).scores.rewards == [3]


@pytest.mark.parametrize(
    ("code", "tasks", "message"),
    [
        ("def agent(question): ...", {}, 'needs the argument "question", .* one of: base_url, .*answer'),
        ("def agent(prompt, /): ...", {}, "only by position"),
        ("class agent: ...", {}, "is a class"),
        ("import nowhere", {}, "cannot be run: ModuleNotFoundError"),
        ("def agent(): ...", {"tools": ["builtin:calculator"]}, "brings its own tools"),
        (f"{GAME}\ndef agent(): ...", {"source": "agent.py:Walk"}, "both an agent and .* an environment"),
    ],
    ids=["argument", "positional", "class", "import", "tools", "environment"],
)
def test_a_wrong_agent_is_refused_at_launch(tmp_path, code, tasks, message):
    children = set(psutil.Process().children())
    with pytest.raises(NodeError, match=message), agent_stage(tmp_path, code, tasks=tasks):
        pass
    assert set(psutil.Process().children()) <= children
