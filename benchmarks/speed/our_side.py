"""Our side: `rollswarm train` with its local worker, timed from outside."""

import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil

from benchmarks.speed.jobs import Lap, Trace, peak_memory
from kit.nodes import Nodes, metrics, wait_for
from rollswarm.node.run.folder import Folder

POLL, TIMEOUT = 0.05, 3600
READY = "The model is loaded."
"""What a worker logs just before it asks for its first lease."""
VERIFYING = (sys.executable, "-m", "rollswarm.cli")
TRUSTING = (sys.executable, "-P", Path(__file__).with_name("trusting_trainer.py"))


@dataclass
class OurTrace(Trace):
    """It covers the first lease to the last step's commit, so neither start-up nor the last checkpoint."""

    trainer_cpu: float = 0.0
    """Of all its threads, its daemon and its reward processes, over all steps."""
    phases: Counter = field(default_factory=Counter)
    """The trainer's `time/` metrics, over all steps. They are by the clock, and some of them overlap."""
    flat_share: float = 0.0
    """The share of groups that had zero variance."""


class Reading(NamedTuple):
    """The clock, and CPU-seconds so far."""

    clock: float
    everyone: float
    trainer: float


def train(job, evaluator=None, program=VERIFYING):
    """Run all of the job's steps. With an `evaluator`, then find the first version that passes."""
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch), echo=False) as nodes:
        run_file, home = job.write(nodes.folder), nodes.folder / "trainer"
        launched = time.monotonic()
        readings, peak = watch(nodes.train(run_file, home, workers=1, online=True, program=program), home)
        first, last, steps = readings[0], readings[-1], metrics(home)[1:]
        laps = [
            Lap(after.clock - before.clock, after.everyone - before.everyone, step["tokens"])
            for (before, after), step in zip(pairwise(readings), steps, strict=True)
        ]
        phases = Counter()
        for step in steps:
            phases.update({name[5:]: seconds for name, seconds in step.items() if name.startswith("time/")})
        return OurTrace(
            startup=first.clock - launched,
            laps=laps,
            peak=peak,
            reached=evaluator and evaluator.first_to_pass(home),
            trainer_cpu=last.trainer - first.trainer,
            phases=phases,
            flat_share=fmean(step["flat_share"] for step in steps),
        )


def watch(node, home):
    """A reading as the first step begins and as each is committed, and the trainer's peak memory."""
    trainer, worker, readings, peak = psutil.Process(node.process.pid), None, [], 0
    worker_log, lines = Folder(home / "workers" / "1").log, Folder(home).metrics
    deadline = time.monotonic() + TIMEOUT
    while node.process.poll() is None and time.monotonic() < deadline:
        peak = max(peak, peak_memory(trainer.pid))
        if worker:
            worker.cpu()  # In case it ends before the next reading.
        elif READY in _text(worker_log):
            worker = _LocalWorker(trainer)
        while worker and len(readings) < _text(lines).count("\n"):
            readings.append(wait_for(partial(_read, trainer, worker), "a reading", patience=5))
        time.sleep(POLL)
    node.ends(patience=0)
    return readings, peak


class _LocalWorker:
    """The trainer's one local worker, which may end as soon as the last step is committed."""

    def __init__(self, trainer):
        [self._process] = (
            child
            for child in trainer.children()
            if child.status() != psutil.STATUS_ZOMBIE
            and any(word.endswith(".local_worker_main") for word in child.cmdline())
        )
        self._cpu = _family_cpu(self._process)

    def cpu(self):
        """Its CPU-seconds so far, with its daemon's. Once it has ended, the last that were seen."""
        with suppress(psutil.NoSuchProcess):
            self._cpu = max(self._cpu, _family_cpu(self._process))
        return self._cpu


def _read(trainer, worker):
    """None if a child ends meanwhile: its time then passes to its parent, and could be missed."""
    with suppress(psutil.NoSuchProcess):
        ended_children = trainer.cpu_times()[2:4]
        everyone, workers = _family_cpu(trainer), worker.cpu()
        if trainer.cpu_times()[2:4] == ended_children:
            return Reading(time.monotonic(), everyone, everyone - workers)
    return None


def _family_cpu(process):
    """The CPU-seconds of a process and of all its descendants, running or ended."""
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True)))


def _text(path):
    return path.read_text() if path.exists() else ""
