"""Classes that are written for TRL's `environment_factory`, unedited."""

import functools
import os
import random
import signal
import threading
from contextlib import chdir
from pathlib import Path

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kit.models import tiny_model
from kit.tasks.episodes import call, observations, staged
from kit.tasks.templates import tokenizer_of
from rollswarm.node import NodeError
from rollswarm.node.records import Ending

ROW = {"prompt": [{"role": "user", "content": "Count."}], "goal": 5}
ONE_PROCESS = {"processes": 1}


class Counter:
    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, **kwargs):
        self.count, self.goal, self.row = 0, kwargs["goal"], sorted(kwargs)
        return f" Reach {self.goal}."

    def step(self, size: int) -> int:
        """Add to the count.

        Args:
            size: How much.
        """
        self.count += size
        if size < 0:
            raise ValueError("went down")
        return self.count

    async def close(self) -> str:
        """Give up."""
        self.count = -1
        return "Closed."

    def get_reward(self):
        return float(self.count == self.goal)

    def _private(self):
        pass


def shown(environments, prompts, completions, log_extra, **kwargs):
    states = [(type(env).__name__, env.count, env.row) for env in environments]
    messages = [[sorted(message.items()) for message in completion] for completion in completions]
    log_extra("seen", list(map(repr, zip(states, prompts, messages, strict=True))))
    return [env.count / 100 for env in environments]


def play_inside_trl(tokenizer, scripts, folder):
    """Return what `shown` saw in GRPOTrainer's own loop, each episode's reward, and the tools' names."""
    seen = {}

    def reward(log_extra, **kwargs):
        return shown(log_extra=seen.__setitem__, **kwargs)

    size = len(scripts)
    config = GRPOConfig(
        folder, num_generations=size, per_device_train_batch_size=size, use_cpu=True, bf16=False, report_to=[]
    )
    config.max_completion_length = 1500
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=9000)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    data = Dataset.from_list([ROW])
    trainer = GRPOTrainer(
        model, reward, config, data, processing_class=tokenizer, environment_factory=Counter
    )
    turns = iter(range(9))

    def generate(prompts, *args, **kwargs):
        turn = next(turns)
        return [script[turn] for script in scripts if turn < len(script)], None, None

    trainer._generate_single_turn = generate
    trainer._generate_and_score_completions([dict(data[0]) for _ in scripts])
    rewards = list(map(sum, zip(*trainer._logs["rewards"].values(), strict=True)))
    return seen["seen"], rewards, [tool.__name__ for tool in trainer.tools]


@pytest.mark.filterwarnings("ignore:You are using")
def test_prompts_messages_instances_and_rewards_are_those_of_trls_own_loop(tmp_path):
    tokenizer = tokenizer_of("qwen3", "<|im_end|>")
    texts = [
        [call("step", size=2), call("step", size=3), "Done."],
        [call("step", size=7) + call("step", size=-2), "Done."],
        [call("step", size=5), call("close"), "No."],
        ["No."],
    ]
    scripts = [[tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False) for text in s] for s in texts]
    with staged(tokenizer, tasks={"source": [ROW], "environment": Counter}, rewards=shown) as stage:
        stage.play(*scripts[::-1])  # Its instances are used again.
        ours = stage.play(*scripts)
        tools = [tool["function"]["name"] for tool in stage.suite.episode_runner.tools["tasks"]]
    seen, rewards, trl_tools = play_inside_trl(tokenizer_of("qwen3", "<|im_end|>"), scripts, tmp_path)
    assert ours.scores.extras["seen"] == seen
    assert ours.scores.rewards == pytest.approx(rewards) == [1.05, 1.05, -0.01, 0]
    assert tools == trl_tools
    assert "user\nCount. Reach 5.<|im_end|>" in stage.text(ours.rollouts[0])


class Fragile:
    def __init__(self, folder):
        self.folder = folder

    def reset(self, **kwargs):
        self.total = random.randrange(1000)
        self.start = self.total

    def add(self, n: int) -> int:
        """Add. 8 has the process killed once, 9 crashes it, and 10 raises after adding."""
        self.total += n
        if n == 8 and not (mark := Path(self.folder, "killed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if n == 9:
            os._exit(3)
        if n == 10:
            raise ValueError("ten")
        return self.total - self.start

    async def get_reward(self):
        return self.total - self.start


def test_calls_that_changed_an_environment_are_replayed_after_its_process_is_lost(tmp_path):
    tasks = {"source": ["Add."], "environment": functools.partial(Fragile, str(tmp_path))}
    scripts = [[call("add", n=n) for n in numbers] for numbers in ([1, 10, 8, 2], [3, 4, 5, 9])]
    with staged(tasks=tasks, episodes=ONE_PROCESS) as stage:
        marked = stage.play(*scripts)
    assert list(map(observations, marked.rollouts)) == [
        ["1", "Error: ValueError: ten", "19", "21"],
        ["3", "7", "12", "Error: the tool ended its process (status 3)"],
    ]
    assert marked.scores.rewards == [21, 12]


SOURCE = '''
import random, threading

class Dice:
    def reset(self, **kwargs):
        self.secret, self.guess = random.randrange(10**6), None
        self.client, self.table = threading.Lock(), bytes(5 << 20)
        return f"Say {self.secret}."

    def say(self, number: int) -> str:
        """Answer."""
        self.guess = number
        return "Noted."
'''
REWARDS = """
def right(**kwargs):
    return [float(env.guess == env.secret) for env in kwargs["environments"]]

def greedy(environments, completions):
    uses = {"client": lambda env: env.client.locked(), "table": lambda env: len(env.table), "": lambda env: 0}
    return [uses[turns[-1]["content"]](env) for env, turns in zip(environments, completions)]
"""


def test_an_environment_may_be_the_source_and_rewards_learn_what_could_not_be_copied(tmp_path):
    (tmp_path / "dice.py").write_text(SOURCE)
    (tmp_path / "rewards.py").write_text(REWARDS)
    rewards = ["rewards.py:right", "rewards.py:greedy"]
    with chdir(tmp_path), staged(tasks="dice.py:Dice", rewards=rewards, episodes=ONE_PROCESS) as stage:
        prompts = [stage.suite.source.at(position).prompt[0]["content"] for position in range(3)]
        secret = int(prompts[0].strip("Say ."))
        marked = stage.play([call("say", number=secret)], [call("say", number=-1)])
        failures = [stage.play([name]).scores.failures[0] for name in ("client", "table")]
    assert len(set(prompts)) == 3 and marked.scores.rewards == [1, 0]
    assert stage.text(marked.rollouts[0]).count(prompts[0]) == 1
    assert "it uses Dice.client, which cannot be copied" in failures[0]
    assert "Dice.table" in failures[1] and "over 4 MiB" in failures[1]


class Drawn:
    def reset(self, kind, **kwargs):
        return {"number": f" {random.random()}", "long": "x" * 9999, "odd": 7}[kind]


def test_rows_with_one_prompt_get_different_problems_and_a_bad_reset_fails_its_episode():
    rows = [{"prompt": "Go.", "kind": kind} for kind in ("number", "number", "long", "odd")]
    tables = {"tasks": {"source": rows, "environment": Drawn}, "episodes": ONE_PROCESS}
    with staged(**tables, rewards=lambda completions: [1] * len(completions)) as stage:
        groups = [(stage.suite.source.at(n), stage.start(["a"], ["a"], place=n).result()) for n in range(4)]
        marked = sorted(stage.suite.score(groups, stage.prompts, 0), key=lambda m: m.replies.task.origin)
    texts = [{stage.text(rollout) for rollout in group.rollouts} for group in marked[:2]]
    assert len(texts[0]) == len(texts[1]) == 1 and texts[0] != texts[1]
    for group, cause in zip(marked[2:], ("exceed the model's context", "returned 7 from reset"), strict=True):
        assert group.scores.rewards == [None, None] and cause in group.scores.failures[0]
        assert group.rollouts[0].episode.ending is Ending.ENVIRONMENT_FAILED


class Undocumented(Drawn):
    def move(self, n: int):
        pass


@pytest.mark.parametrize(
    ("environment", "rewards", "cause"),
    [
        (Drawn, [], "Nothing scores"),
        (Undocumented, [], "Undocumented.move has no docstring"),
        (Fragile, [], "Fragile raised TypeError.*folder"),
        (None, lambda environments: 0, "Only a tasks.environment that is written for TRL"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_at_the_start(environment, rewards, cause):
    tasks = {"source": ["a"], "environment": environment}
    with pytest.raises(NodeError, match=cause), staged(tasks=tasks, rewards=rewards):
        pass
