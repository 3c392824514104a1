"""Runs with episodes, and replies that are scripted where a random model would never write them."""

import datetime
import itertools
import json
import signal
from contextlib import closing, contextmanager

import tomlkit

from kit.models import EOS, tiny_tokenizer
from kit.runs import write_run
from rollswarm.node import RunConfig
from rollswarm.node.records import Job, Rollout, Row, Segment, pack_ids, turn_seeds, unpack_ids
from rollswarm.node.tasks.prompts import Prompts
from rollswarm.node.tasks.suite import TaskSuite

GAME = '''
import random

class Walk:
    """Each reply is a stride. Episodes end at different turns, and every reward hangs on all strides."""

    def reset(self, seed, difficulty=1):
        self.left = 5 * difficulty + random.randrange(8)
        return f"{self.left} to go"

    def step(self, reply):
        self.left -= sum(map(ord, reply)) % 8
        return f"{self.left} to go", abs(self.left) % 5 / 10, self.left <= 0
'''
DATE = datetime.date(2025, 3, 4)
OPENING = 16
"""More tokens than the game's first turn has, and fewer than any later."""


def write_game(folder, model, **tables):
    run_file = write_run(folder, model)
    (folder / "game.py").write_text(GAME)
    run = {
        "model": {"name": str(model)},
        "tasks": {"source": "game.py:Walk"},
        "sampling": {"group_size": 4, "max_tokens": 4},
        "episodes": {"max_turns": 3, "processes": 2},
        "training": {"steps": 3, "groups_per_step": 4, "learning_rate": 1e-3},
        "eval": {"tasks": 4},
    }
    run |= {
        name: run[name] | table if name in run and name != "tasks" else table
        for name, table in tables.items()
    }
    run_file.write_text(tomlkit.dumps(run))
    return run_file


def finish_with_a_victim_and_a_forger(nodes, trainer, home, folder):
    """Kill a worker in mid-episode, let a second forge turns, and have an honest third finish the run.

    Neither of the first two does a later turn honestly, so the run cannot end without the third.
    """
    victim = nodes.misbehave("stall", invite := trainer.invite(home), folder / "victim")
    victim.says("holding a later turn")
    victim.signal(signal.SIGKILL)
    forger = nodes.misbehave("forge", invite, folder / "forger")
    trainer.says("wrong sampling seed")
    honest = nodes.join(invite, folder / "honest")
    for node in (trainer, honest, forger):
        node.ends()


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def episode_of(row, group_size):
    """Find the index of the episode that asked for a row."""
    seeds = (turn_seeds(sample, row.prompt, row.limit) for sample in range(group_size))
    return next(sample for sample, own in enumerate(seeds) if row.sample in itertools.islice(own, 64))


class Stage:
    def __init__(self, suite, tokenizer, context):
        self.suite, self.jobs = suite, []
        self.use(tokenizer, context)

    def use(self, tokenizer, context=20_000):
        """Go on with another model's tokenizer, and return it."""
        self.tokenizer, suite = tokenizer, self.suite
        self.prompts = Prompts(tokenizer, suite.settings.tasks, context, 8, DATE, suite.episode_runner.tools)
        return tokenizer

    def reply(self, prompt, reply):
        """`reply` is text, which gets a stop token, or ids, which stop if they end in an added token."""
        ids = reply
        if isinstance(reply, str):
            ids = [*self.tokenizer.encode(reply, add_special_tokens=False), EOS]
        said = Segment(tokens=pack_ids(ids), behaviour_logprobs=bytes(4 * len(ids)))
        stopped = ids[-1] in self.tokenizer.added_tokens_decoder
        return Rollout(segments=(Segment(tokens=prompt), said), stopped=stopped)

    def start(self, *scripts, place=0):
        """Start a group with a script of replies for each of its episodes, and return a future of it.

        A callable in a script is called for its reply. An episode whose script has run out gets "".
        """
        task, replies = self.suite.source.at(place), [iter(script) for script in scripts]
        prompt = pack_ids(self.prompts.encode(task))
        rows = tuple(Row(prompt=prompt, sample=sample, limit=8) for sample in range(len(scripts)))

        def reply_to(row):
            reply = next(replies[episode_of(row, len(scripts))], "")
            return self.reply(row.prompt, reply() if callable(reply) else reply)

        def submit(request):
            self.jobs.append(request.job)
            request.answer(list(map(reply_to, request.job.rows)))

        job = Job(nonce=bytes(32), temperature=1, stop_ids=(EOS,), rows=rows)
        return self.suite.episode_runner.play(task, self.prompts, job, submit)

    def score(self, replies):
        """One group of a task that has one turn."""
        task = self.suite.source.at(0)
        rollouts = [self.reply(pack_ids(self.prompts.encode(task)), reply) for reply in replies]
        return self.suite.score([(task, rollouts)], self.prompts, 0)[0]

    def play(self, *scripts):
        """One group, as in `start`, to the end and scored."""
        return self.suite.score([(self.suite.source.at(0), self.start(*scripts).result())], self.prompts, 0)[
            0
        ]

    def text(self, rollout):
        return self.tokenizer.decode(unpack_ids(b"".join(segment.tokens for segment in rollout.segments)))


@contextmanager
def staged(tokenizer=None, context=4096, **tables):
    config = RunConfig(model="m", eval={"tasks": 0}, **tables)
    with closing(TaskSuite.load(config.settings, config.folder, config.given)) as suite:
        yield Stage(suite, tokenizer or tiny_tokenizer(), context)


def observations(rollout):
    return [message["content"] for message in rollout.episode.dialogue if message["role"] != "assistant"]
