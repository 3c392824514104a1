"""The child process in which the owner's code makes tasks from seeds: the trainer's side, then the child's.

There the code has the same hash seed and random seeds as it will have when the task's episode is played,
and it may hang or crash without harming the trainer.
"""

import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...config.import_ref import format_error_line
from ...errors import NodeError, TransientError, describe_error
from ..code_ref import CodeRef
from ..episodes.environment import (
    UnusableEnvironment,
    call_by_name,
    close_environment,
    is_environment,
    run_if_awaitable,
)
from ..episodes.sessions import openings_paused
from ..episodes.trl_environments import is_trl_source, make_task
from ..seeding import seed_globals
from ..user_process import ProcessKilled, ProcessLost, RequestHandler, UserCodeProcess

_FAILURES_TO_BLAME = 3
"""How often in a row a seed must raise, each time just before another seed works, to count as bad."""
_LOSSES_TO_BLAME = 2
"""How often it must hang or crash, which takes longer to find out."""
_FIRST_PAUSE = 0.05
"""Seconds to wait after a generator has failed on a seed that works. It doubles each time."""
_LONGEST_PAUSE = 2.0


class TaskGenerationError(Exception):
    """A seed gave no task. The message is written to follow the generator's name."""


class _GeneratorLost(TaskGenerationError):
    """The generator hung or crashed."""


class TaskGeneratorProcess:
    """Runs task generators in a child process, which starts on first use and again after it is lost.

    Any thread may use it.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process = UserCodeProcess(GeneratorHandler, "A source of tasks", "a source of tasks")
        self._loaded: list[CodeRef] = []
        """The generators that the current child has loaded, in order."""
        self._controls: dict[str, tuple[CodeRef, dict[str, int]]] = {}
        """By a generator's name, the last call of it that gave a task."""
        self._lock = threading.Lock()

    def make(self, generator: CodeRef, arguments: dict[str, int]) -> Any:
        """Return the task that a function, or an environment's `reset`, makes from a seed and a difficulty.

        Raises TaskGenerationError if these arguments make the generator fail, and TransientError if it has
        stopped working for any. A bad seed is skipped, so mistaking the two would change the run's tasks.
        """
        with self._lock:
            try:
                return self._attempt(generator, arguments)
            except TaskGenerationError as error:
                first_error = error
            with openings_paused(generator.use) as close_an_environment:
                return self._make_after_failure(generator, arguments, first_error, close_an_environment)

    def close(self) -> None:
        """End the child process for good. A `make` in another thread then raises."""
        self._process.interrupt()
        with self._lock:
            self._process.close()

    def _make_after_failure(
        self,
        generator: CodeRef,
        arguments: dict[str, int],
        error: TaskGenerationError,
        close_an_environment: Callable[[], None],
    ) -> Any:
        """Try a seed again, until it works or is to blame.

        After each failure comes a *control*, which is a call that has worked before. If that fails too, a
        server may be down, or full of our own episodes.
        """
        has_worked = generator.use in self._controls
        control = self._controls.get(generator.use, (generator, arguments | {"seed": 0}))
        deadline = time.monotonic() + self._timeout
        pause = _FIRST_PAUSE
        failures = 0
        while True:
            if self._works(*control):
                has_worked = True
                failures += 1
                if failures >= (
                    _LOSSES_TO_BLAME if isinstance(error, _GeneratorLost) else _FAILURES_TO_BLAME
                ):
                    raise error
            elif not has_worked:  # This is a launch, and the code may simply be wrong.
                raise error
            elif time.monotonic() > deadline:
                raise TransientError(f"{generator.use} {error}, and now fails on a seed that worked before.")
            else:
                failures = 0
                close_an_environment()
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                return self._attempt(generator, arguments)
            except TaskGenerationError as next_error:
                error = next_error

    def _works(self, generator: CodeRef, arguments: dict[str, int]) -> bool:
        try:
            self._attempt(generator, arguments)
        except TaskGenerationError:
            return False
        return True

    def _attempt(self, generator: CodeRef, arguments: dict[str, int]) -> Any:
        try:
            with suppress(ProcessKilled):  # A kill says nothing about the seed.
                return self._make(generator, arguments)
            return self._make(generator, arguments)
        except ProcessLost as error:
            raise _GeneratorLost(str(error)) from None

    def _make(self, generator: CodeRef, arguments: dict[str, int]) -> Any:
        if self._process.is_interrupted:
            raise TransientError("The trainer has stopped.")
        if self._process.ensure_running():
            self._loaded = []
        if generator not in self._loaded:
            self._load(generator)
        answer = self._process.call((self._loaded.index(generator), arguments), self._timeout)
        if isinstance(answer, TaskGenerationError | UnusableEnvironment):
            raise answer
        self._controls[generator.use] = (generator, arguments)
        return answer

    def _load(self, generator: CodeRef) -> None:
        try:
            self._process.load(generator, generator.use)
        except ProcessKilled:  # `make` tries again.
            raise
        except ProcessLost as error:
            raise NodeError(f"Loading {generator.use} {error}.") from None
        self._loaded.append(generator)


class GeneratorHandler(RequestHandler):
    """The child's side. A request is the index of a loaded generator and its arguments."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__(send)
        self._generators: list[_Generator] = []

    def load(self, code: CodeRef) -> None:
        """Load one more generator."""
        seed_globals(0)  # Its module may draw random numbers as it is imported.
        self._generators.append(_Generator(code))

    def handle(self, request: tuple[int, dict[str, int]]) -> None:
        """Send the task that a generator makes, or a TaskGenerationError."""
        index, arguments = request
        try:
            self._send(self._generators[index].generate(arguments))
        except (TaskGenerationError, UnusableEnvironment) as error:
            self._send(error)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            self._send(TaskGenerationError(f"gave a task that is not plain data ({describe_error(error)})"))


class _Generator:
    """A function or an environment's class that has been loaded to make tasks."""

    def __init__(self, code_ref: CodeRef) -> None:
        self._use = code_ref.use
        self._options = code_ref.options
        self._code = code_ref.load()
        self._trl_environment: Any = None
        """TRL's environments have no way to close, so one instance makes every task."""

    def generate(self, arguments: dict[str, int]) -> Any:
        """Make one task. Raises TaskGenerationError if the owner's code raises."""
        seed_globals(arguments["seed"])
        try:
            if is_environment(self._code):
                return self._reset_new_environment(arguments)
            if is_trl_source(self._code):
                return self._reset_trl_environment(arguments)
            return run_if_awaitable(self._code(**self._options, **arguments))
        except UnusableEnvironment:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            raise TaskGenerationError(
                f"raised {describe_error(error)}{format_error_line(error, self._use)}"
            ) from None

    def _reset_new_environment(self, arguments: dict[str, int]) -> Any:
        environment = self._code(**self._options)
        try:
            return call_by_name(environment.reset, arguments)
        finally:
            with suppress(Exception):  # Or its error would hide that of `reset`.
                close_environment(environment)

    def _reset_trl_environment(self, arguments: dict[str, int]) -> Any:
        environment = self._trl_environment
        self._trl_environment = None  # If `reset` raises, the instance may be broken.
        if environment is None:
            environment = self._code(**self._options)
        task = make_task(environment, arguments)
        self._trl_environment = environment
        return task
