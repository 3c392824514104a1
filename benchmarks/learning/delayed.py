"""The held-out score of the delayed gradient at several lags, beside the corrected gradient at max_lag 1.

Nothing is timed, so each run takes one thread and no network, and verifies no proof. With --results, the runs
can be spread over time, and over processes: each process passes over the runs that another has begun.
"""

import fcntl
import json
import tempfile
import time
import zlib
from contextlib import closing
from itertools import groupby, product
from math import hypot, sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.common import SMALL, heading, parser, row
from benchmarks.speed.jobs import Job, write_run_file
from kit.reference_trainer import WORKER, ReferenceTrainer, signed_answer_for
from rollswarm.node.config.settings import read_tables
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.lifecycle import keep_freed_memory
from rollswarm.node.records import Group, Lease, Turn
from rollswarm.node.rollouts.curriculum import with_advantage_scale
from rollswarm.node.rollouts.plan import plan
from rollswarm.node.tasks.evaluation import evaluate_tasks, rollouts_of, sample_episodes

JOBS = ("reference", "game")
BASELINE = ("corrected", 1)
"""The rule and the lag that the others are compared with."""
NOISE = 2
"""A difference is within noise if it is at most this many of its standard errors."""


class Trial(NamedTuple):
    """One training run."""

    model: str
    steps: int
    held_out: int
    job: str
    rule: str
    lag: int
    seed: int

    @property
    def key(self):
        return " ".join(map(str, self))

    @property
    def tables(self):
        if self.job == "reference":
            tables = Job(self.model, self.steps).tables
        else:
            tables = read_tables(ROOT / "examples/game/run.toml")
            tables["tasks"]["source"] = f"{ROOT / 'examples/game'}/{tables['tasks']['source']}"
        training = tables["training"] | {"steps": self.steps, "max_lag": self.lag, "seed": self.seed}
        training["off_policy"] = self.rule
        return tables | {
            "model": {"name": self.model},
            "training": training,
            "eval": {"tasks": self.held_out},
        }


class TrustingTrainer(ReferenceTrainer):
    """A trainer that generates each turn of a step in one batch, and verifies nothing."""

    def __init__(self, run_file, home):
        super().__init__(run_file, home)
        self._engine = TransformersEngine(self.context.policy)

    def groups(self, step):
        suite, state = self.context.suite, self.run.state
        slots = plan(state, step)
        tasks = [suite.source.for_slot(slot) for slot in slots]
        self.versions.checkout(state.version_for(step))
        unscored = self._sample_groups(slots, tasks)
        rollouts = [group.rollouts for group in unscored]
        scored = suite.score(list(zip(tasks, rollouts, strict=True)), self.context.prompts, step - 1)
        groups = []
        for group, scores in zip(unscored, scored, strict=True):
            group = with_advantage_scale(state, scores.applied_to(group))
            groups.append(self.updater.with_repeatable_logprobs(group))
        return groups

    def held_out_rewards(self):
        """Return the last version's reward on each held-out task."""
        suite, step = self.context.suite, self.run.state.step
        self.versions.checkout_verified(step)
        stop_ids = self.run.manifest.model.stop_ids
        scored = evaluate_tasks(suite, self.context.prompts, self._engine, stop_ids, step, lambda *_: None)
        return [group.scores.rewards[0] for group in scored]

    def _sample_groups(self, slots, tasks):
        """Sample every slot's episodes, with the jobs that come together in one batch."""
        jobs = list(map(self.job, slots))
        slot_of = {job.nonce: slot for job, slot in zip(jobs, slots, strict=True)}
        turns = {slot: [] for slot in slots}

        def record(job, completions):
            """The log-probabilities are empty, so that a loss that reads them fails."""
            slot = slot_of[job.nonce]
            signed = signed_answer_for(
                Lease(run=self.run.id, worker=WORKER.id, serial=0, slot=slot, job=job), completions
            )
            turns[slot].append(
                Turn(lease=signed.lease, answer=signed.answer, logit_error=0.0, least_lead=0.0)
            )
            answered = Group(slot=slot, temperature=job.temperature, rollouts=rollouts_of(job, completions))
            return answered.replies_as_turn(len(turns[slot]) - 1)

        def sample(wave):
            return list(map(record, wave, self._engine.generate(wave)))

        all_rollouts = sample_episodes(self.context.suite, self.context.prompts, tasks, jobs, sample)
        return [
            Group(slot=slot, temperature=job.temperature, turns=turns[slot], rollouts=rollouts)
            for slot, job, rollouts in zip(slots, jobs, all_rollouts, strict=True)
        ]


def train(trial):
    """Return a run's held-out score, that score's standard error over tasks, and the CPU-seconds it took."""
    started = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = TrustingTrainer(write_run_file(Path(scratch), trial.tables), Path(scratch, "home"))
        with trainer.run, closing(trainer.context.suite):
            trainer.train(trial.steps)
            rewards = trainer.held_out_rewards()
    error = stdev(rewards) / sqrt(len(rewards))
    return {"score": fmean(rewards), "error": error, "cpu": time.process_time() - started}


class Results:
    """A JSON file of results by `Trial.key`, which several processes may add to."""

    def __init__(self, path):
        self._path = path
        self._locks = path.with_suffix(".lock").open("a")
        """Its first byte is locked during a write, and one other byte for each trial that has begun."""

    def read(self):
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def claim(self, trial):
        """Return whether a trial is ours to run: it has no result, and no live process has claimed it."""
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + zlib.crc32(trial.key.encode()))
        except (BlockingIOError, PermissionError):
            return False
        return trial.key not in self.read()

    def add(self, trial, result):
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 0)
        unfinished = self._path.with_suffix(".new")
        unfinished.write_text(json.dumps(self.read() | {trial.key: result}, indent=1))
        unfinished.replace(self._path)
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 0)

    def close(self):
        self._locks.close()


def mean_and_error(results):
    """Return the mean score of some seeds, and its standard error.

    A few seeds can agree by chance, so the error is at least that of sampling the held-out tasks.
    """
    scores = [result["score"] for result in results]
    over_tasks = hypot(*(result["error"] for result in results)) / len(results)
    over_seeds = stdev(scores) / sqrt(len(scores)) if len(scores) > 1 else 0
    return fmean(scores), max(over_tasks, over_seeds)


def compare(results, baseline):
    """Return the cells that compare some seeds' results with the baseline's."""
    (mean, error), (their_mean, their_error) = mean_and_error(results), mean_and_error(baseline)
    difference, noise = mean - their_mean, hypot(error, their_error)
    outside = "**better**" if difference > 0 else "**worse**"
    return f"{difference:+.3f} ± {noise:.3f}", "within noise" if abs(difference) <= NOISE * noise else outside


def report(trials, known):
    """Print a row for each job, rule and lag that has results."""
    heading("job", "gradient", "max_lag", "each seed", "mean ± standard error", "difference", "verdict")
    finished = sorted(trial for trial in trials if trial.key in known)
    for (job, rule, lag), group in groupby(finished, lambda trial: (trial.job, trial.rule, trial.lag)):
        seeds = list(group)
        results = [known[trial.key] for trial in seeds]
        baseline = [known.get(trial._replace(rule=BASELINE[0], lag=BASELINE[1]).key) for trial in seeds]
        comparison = compare(results, baseline) if all(baseline) and (rule, lag) != BASELINE else ("", "")
        scores = ", ".join(f"{result['score']:.3f}" for result in results)
        row(job, rule, lag, scores, "{:.3f} ± {:.3f}".format(*mean_and_error(results)), *comparison)
    if len(finished) < len(trials):
        print(f"\n{len(trials) - len(finished)} of the {len(trials)} runs have no result yet.")


def main():
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    add = arguments.add_argument
    add("--results", type=Path, metavar="FILE", help="keep the results in this JSON file, and reuse them")
    add("--report", action="store_true", help="run nothing, and print the results so far")
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--rules", nargs="+", choices=["corrected", "delayed"], default=["corrected", "delayed"])
    add("--lags", nargs="+", type=int, default=[1, 2, 4], help="of the delayed gradient")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--model", default=SMALL, help="a hub id, or a folder's absolute path")
    add("--steps", type=int, default=12)
    add("--held-out", type=int, default=128, metavar="TASKS")
    options = arguments.parse_args()
    keep_freed_memory()

    variants = [BASELINE, *(("delayed", lag) for lag in options.lags)]
    trials = [
        Trial(options.model, options.steps, options.held_out, job, rule, lag, seed)
        for (rule, lag), seed, job in product(variants, options.seeds, options.jobs)
        if rule in options.rules
    ]
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Results(options.results or Path(scratch, "results.json"))) as results,
    ):
        for trial in trials:
            if not options.report and results.claim(trial):
                results.add(trial, result := train(trial))
                print(f"{trial.key}: {result['score']:.3f}, in {result['cpu']:.0f} CPU-s", flush=True)
        report(trials, results.read())


if __name__ == "__main__":
    main()
