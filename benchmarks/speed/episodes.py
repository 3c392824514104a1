"""What an episode of 20 turns costs, beside one of 2: stored bytes, and the CPU time of trainer and worker.

Both runs are `rollswarm train` with one local worker, on a dialogue with a short prompt and a fixed number of
turns. No group has zero variance. With --agent, an agent on the `openai` client holds the same dialogue.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import SMALL, heading, parser, row
from benchmarks.speed.jobs import write_run_file
from benchmarks.speed.our_side import VERIFYING, watch
from kit.nodes import Nodes, metrics
from rollswarm.node.records import Batch
from rollswarm.node.run.folder import Folder

TURNS = (2, 20)
DIALOGUE = """
import zlib

def task(seed):
    return f"Tell me a long story about the number {seed}, a few words at a time."

def observation(turn):
    return f"That was part {turn}. Go on with the story."

def score(reply):
    return zlib.crc32(reply.encode()) % 1000 / 1000

class Dialogue:
    def reset(self, seed):
        self.turn = 0
        return task(seed)

    def step(self, reply):
        self.turn += 1
        return observation(self.turn), score(reply), self.turn == TURNS

def agent(base_url, api_key, model, prompt):
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    for turn in range(1, TURNS + 1):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": observation(turn)}]
    return score(reply.content or "")
"""


class Cost(NamedTuple):
    """Of one step."""

    sampled_tokens: float
    stored_bytes: float
    uncompressed_bytes: float
    lease_bytes: float
    trainer_cpu_seconds: float
    worker_cpu_seconds: float


def measure(arguments, turns):
    tasks = {"source": "dialogue.py:Dialogue"}
    if arguments.agent:
        tasks = {"source": "dialogue.py:task", "agent": "dialogue.py:agent"}
    tables = {
        "model": {"name": arguments.model},
        "tasks": tasks,
        "sampling": {"group_size": arguments.group_size, "max_tokens": 16},
        "episodes": {"max_turns": turns},
        "training": {"steps": arguments.steps, "groups_per_step": arguments.groups},
        "eval": {"tasks": 0},
    }
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch), echo=False) as nodes:
        (nodes.folder / "dialogue.py").write_text(f"TURNS = {turns}\n{DIALOGUE}")
        run_file, home = write_run_file(nodes.folder, tables), nodes.folder / "trainer"
        trainer = nodes.train(run_file, home, workers=1, online=True, program=VERIFYING)
        (first, *_, last), _ = watch(trainer, home)
        with Folder(home).current_run() as run:
            steps = range(1, arguments.steps + 1)
            stored = [run.shards.read(run.ledger.commit_of(step).batch) for step in steps]
        sampled_tokens = sum(step["tokens"] for step in metrics(home)[1:])
    batches = list(map(Batch.decode, stored))
    trainer_cpu = last.trainer - first.trainer
    totals = Cost(
        sampled_tokens,
        sum(map(len, stored)),
        sum(len(batch.encode()) for batch in batches),
        sum(len(turn.lease.body) for batch in batches for group in batch.groups for turn in group.turns),
        trainer_cpu,
        last.everyone - first.everyone - trainer_cpu,
    )
    return Cost(*(total / arguments.steps for total in totals))


def main():
    options = parser(__doc__, gsm8k=False, numerics=False)
    options.add_argument("--model", default=SMALL)
    options.add_argument("--agent", action="store_true")
    options.add_argument("--steps", type=int, default=2)
    options.add_argument("--groups", type=int, default=2)
    options.add_argument("--group-size", type=int, default=4)
    arguments = options.parse_args()
    short, long = (measure(arguments, turns) for turns in TURNS)
    heading("A step", *(f"{turns} turns" for turns in TURNS), "Ratio")
    for name, few, many in zip(Cost._fields, short, long, strict=True):
        row(name.replace("_", " "), f"{few:,.1f}", f"{many:,.1f}", f"{many / few:.1f}")


if __name__ == "__main__":
    main()
