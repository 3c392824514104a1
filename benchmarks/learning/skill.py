"""Train examples/loans and its control, which is rewarded for format alone, and compare their true scores.

The agent plays against the real endpoint, but a run takes one thread and no network, and verifies no proof.
FOLDER keeps the held-out episodes of each finished run, which is not trained again.
"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import closing
from itertools import product
from math import sqrt
from pathlib import Path
from runpy import run_path
from statistics import fmean, stdev
from unittest.mock import patch

import tomlkit

from benchmarks import ROOT
from benchmarks.common import SMALL, heading, parser, row
from benchmarks.learning.delayed import TrustingTrainer, compare, mean_and_error
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.lifecycle import keep_freed_memory
from rollswarm.node.tasks.episodes import sampler
from rollswarm.node.tasks.evaluation import evaluate_tasks

EXAMPLE = ROOT / "examples" / "loans"
ARMS = ("task", "control")
TITLES = {"base": "the base model", "control": "rewarded for format", "task": "rewarded for the task"}

read_name = run_path(str(EXAMPLE / "agent.py"))["read_name"]


def write_run_file(folder, options, arm, seed):
    """Copy the example to `folder`, with an arm's settings."""
    run_file = shutil.copytree(EXAMPLE, folder) / "run.toml"
    tables = tomlkit.parse(run_file.read_text())
    tables["model"]["name"] = options.model
    tables["tasks"]["options"] = {"format_only": arm == "control"}
    tables["training"]["seed"] = seed
    tables["training"]["steps"] = options.steps or tables["training"]["steps"]
    tables["eval"] = {"tasks": options.held_out}
    run_file.write_text(tomlkit.dumps(tables))
    return run_file


def play_held_out(trainer):
    """Return an episode on each held-out problem, by the trainer's newest version."""
    context, step = trainer.context, trainer.run.state.step
    engine = TransformersEngine(trainer.versions.checkout_verified(step))
    stop_ids = trainer.run.manifest.model.stop_ids
    return [
        {
            "problem": {**group.replies.task.columns, "prompt": group.replies.task.prompt},
            "replies": group.rollouts[0].episode.answers,
            "transcript": group.replies.transcript(0),
            "score": group.scores.rewards[0],
        }
        for group in evaluate_tasks(context.suite, context.prompts, engine, stop_ids, step, lambda *_: None)
    ]


def train(trainer, name):
    """Train to the last step, and print each step's reward and policy hash."""
    for step in range(1, trainer.context.suite.settings.training.steps + 1):
        policy_hash = trainer.train(step)[-1]
        reward = fmean(rollout.reward for group in trainer.batch(step).groups for rollout in group.rollouts)
        print(f"{name}, step {step}: reward {reward:.3f}, hash {policy_hash[:12]}", file=sys.stderr)


def result_path(folder, arm, seed):
    return folder / f"{arm}-{seed}.json"


def run_arm(options, arm, seed):
    """Train and evaluate one run, and the base model with the same sampling seeds if that is still to do."""
    with tempfile.TemporaryDirectory() as scratch:
        run_file = write_run_file(Path(scratch, "example"), options, arm, seed)
        trainer = TrustingTrainer(run_file, Path(scratch, "home"))
        # The agent never pauses, so a group's turn can wait for all of it, however busy the machine is.
        with trainer.run, closing(trainer.context.suite), patch.object(sampler, "LINGER_SECONDS", 30):
            if not (base := result_path(options.folder, "base", seed)).exists():
                base.write_text(json.dumps({"episodes": play_held_out(trainer)}))
            started = time.process_time()
            train(trainer, f"{arm}, seed {seed}")
            result = {"cpu": time.process_time() - started, "episodes": play_held_out(trainer)}
    result_path(options.folder, arm, seed).write_text(json.dumps(result))


def is_well_formed(episode):
    """Return whether both replies were one of the names on offer, which is all that the control rewards."""
    names, loans = list(map(read_name, episode["replies"])), episode["problem"]["loans"]
    return len(names) == 2 and names[1] in loans[names[0]].values()


MEASURES = {
    "well formed": is_well_formed,
    "asks the right person": lambda episode: (
        read_name(episode["replies"][0]) == episode["problem"]["borrower"]
    ),
    "solved": lambda episode: episode["score"] == 1,
    "score": lambda episode: episode["score"],
}


def summarise(runs, measure):
    """Return each run's mean of a measure, and its standard error over the problems."""
    samples = ([float(measure(episode)) for episode in episodes] for episodes in runs)
    return [{"score": fmean(values), "error": stdev(values) / sqrt(len(values))} for values in samples]


def fixed_choices(problem, first, second):
    """Return whether it is right to ask the person at one position, and name the person at another."""
    asked = list(problem["loans"])[first]
    return asked == problem["borrower"], list(problem["loans"][asked].values())[second] == problem["holder"]


def report_chance(problems):
    """Print the best scores of players that ignore the problem, chosen with hindsight on these problems."""
    players = [
        [fixed_choices(problem, *positions) for problem in problems]
        for positions in product(range(3), repeat=2)
    ]
    score = max(fmean(map(fmean, player)) for player in players)
    solved = max(fmean(map(all, player)) for player in players)
    first = max(fmean(is_right for is_right, _ in player) for player in players)
    print(f"\nThe best fixed positions score {score:.3f}, and solve {solved:.3f}.")
    print(f"The best fixed first choice, with a faultless second, scores and solves {first:.3f}.")


def report(folder, seeds):
    """Print the tables, for the seeds of which both arms have finished."""
    finished = [seed for seed in seeds if all(result_path(folder, arm, seed).exists() for arm in ARMS)]
    print(f"Both arms have finished for the seeds {finished}, of {seeds}.")
    if not finished:
        return
    results = {
        arm: [json.loads(result_path(folder, arm, seed).read_text()) for seed in finished] for arm in TITLES
    }
    runs = {arm: [result["episodes"] for result in results[arm]] for arm in TITLES}
    heading("model", *MEASURES, "score of each seed")
    for arm, title in TITLES.items():
        means = (mean_and_error(summarise(runs[arm], measure)) for measure in MEASURES.values())
        each_seed = ", ".join(f"{run['score']:.3f}" for run in summarise(runs[arm], MEASURES["score"]))
        row(title, *(f"{mean:.3f} ± {error:.3f}" for mean, error in means), each_seed)
    gains = (compare(*(summarise(runs[arm], measure) for arm in ARMS))[0] for measure in MEASURES.values())
    row("gain over the control", *gains, "")
    report_chance([episode["problem"] for episode in runs["task"][0]])
    for arm in ARMS:
        print(f"A run {TITLES[arm]} takes {fmean(result['cpu'] for result in results[arm]):.0f} CPU-seconds.")
    print(f"\nThe first held-out problem: {runs['task'][0][0]['problem']['prompt']}")
    for arm, title in TITLES.items():
        print(f"\n{title}:\n{runs[arm][0][0]['transcript']}")


def main():
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    add = arguments.add_argument
    add("folder", type=Path, metavar="FOLDER", help="use a new one if you change any option but --seeds")
    add("--report", action="store_true", help="run nothing, and print the results so far")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add("--model", default=SMALL, help="a hub id, or a folder's absolute path")
    add("--steps", type=int, help="in place of the example's")
    add("--held-out", type=int, default=128, metavar="PROBLEMS")
    options = arguments.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()

    for seed, arm in product(options.seeds, ARMS):
        if not options.report and not result_path(options.folder, arm, seed).exists():
            run_arm(options, arm, seed)
    report(options.folder, options.seeds)


if __name__ == "__main__":
    main()
