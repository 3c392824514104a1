"""Running the checks in a child process, and printing a row as each one ends.

A faulty kernel can hang, abort the process, or leave CUDA failing every later call. Then the child is
replaced, so that the remaining checks still say something. This process never imports torch.
"""

import multiprocessing
import time
from collections import Counter

from benchmarks.gpu.outcome import Outcome, Status

_EXIT_SECONDS = 3


class CannotStart(Exception):
    """The reason why the child can run no check."""


def run_checks(options):
    """Run the checks that the options select, and return whether all of them passed or were skipped."""
    started = time.monotonic()
    deadline = started + options.budget
    child = _Child(options)
    statuses = Counter()
    try:
        heading, names = child.start(deadline)
        print(f"{heading}\n\n| Check | Result | Measured | Seconds |\n|---|---|---|---|", flush=True)
        for name in names:
            check_started = time.monotonic()
            outcome = child.run(name, deadline)
            statuses[outcome.status] += 1
            text = " ".join(outcome.text.replace("|", "/").split())
            seconds = time.monotonic() - check_started
            print(f"| {name} | {outcome.status} | {text} | {seconds:.0f} |", flush=True)
    finally:
        child.stop()
    counts = ", ".join(f"{statuses[status]} {status}" for status in Status if statuses[status])
    print(f"\n{counts}, in {time.monotonic() - started:.0f} s.", flush=True)
    return not (statuses[Status.FAILED] or statuses[Status.NOT_RUN])


class _Child:
    """The process that runs the checks. It is started again when a check has ended it."""

    def __init__(self, options):
        self._options = options
        self._process = None
        self._pipe = None

    def start(self, deadline):
        """Start the process, and return the table's heading and the checks' names."""
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_pipe, self._options))
        self._process.start()
        child_pipe.close()
        try:
            greeting = self._receive(deadline - time.monotonic())
        except (EOFError, TimeoutError) as error:
            greeting = CannotStart(f"The checks could not start: {error}.")
        if isinstance(greeting, CannotStart):
            self.stop()
            raise greeting
        return greeting

    def run(self, name, deadline):
        """Run one check, for no longer than its own timeout and the deadline allow."""
        if time.monotonic() >= deadline:
            return Outcome(Status.NOT_RUN, "the time budget is spent")
        try:
            if self._process is None:
                self.start(deadline)
            self._pipe.send(name)
            outcome = self._receive(min(self._options.timeout, deadline - time.monotonic()))
        except CannotStart as error:
            return Outcome(Status.NOT_RUN, str(error))
        except (EOFError, OSError) as error:
            outcome = Outcome(Status.FAILED, str(error), ends_process=True)
        if outcome.ends_process:
            self.stop()
        return outcome

    def stop(self):
        if self._process is None:
            return
        self._pipe.close()
        self._process.terminate()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self._process = None

    def _receive(self, seconds):
        if not self._pipe.poll(max(seconds, 0)):
            raise TimeoutError(f"the process was stopped after {seconds:.0f} s")
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join(_EXIT_SECONDS)
            raise EOFError(f"the process ended with status {self._process.exitcode}") from None


def _serve(pipe, options):
    from benchmarks.gpu.suite import serve

    serve(pipe, options)
