"""Running the owner's code in a child process, where it may hang or crash without harming the trainer.

Rewards, tools, environments, agents and task generators all run this way. The trainer holds a
`UserCodeProcess`, and the child runs a `RequestHandler`. They exchange pickles over a pair of pipes. Every
child imports this module, so it must import nothing heavy.

A stock process pool would not do: a timeout must kill whatever the code has started too, and what the code
prints must go to the log.
"""

import contextlib
import logging
import os
import pickle
import selectors
import signal
import subprocess
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..child_threads import thread_variables
from ..errors import NodeError, TransientError, describe_error

log = logging.getLogger(__name__)

_LOAD_TIMEOUT = 600.0
"""Seconds to load the owner's code, which may download a model."""
_POLL_SECONDS = 0.25
"""How often to check that the child is alive. A process that it forked may keep its pipes open."""
_MAX_LOGGED_BYTES = 16_384
"""How much of the child's output is logged, for each request."""
_HEADER_BYTES = 8
"""The size of the length that comes before each answer."""
_READ_BYTES = 1 << 16
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)

_CHILD_SCRIPT = (
    "import sys; {setup}; from {module} import {handler}; {handler}.serve(*map(int, sys.argv[1:3]))"
)
_OUR_PYTHON_SETUP = "sys.path[:] = sys.argv[3:]"
_OTHER_PYTHON_SETUP = (
    "sys.path[:] = filter(None, sys.path); "
    "sys.modules.update({name: type(sys)(name) for name in ('rollswarm', 'rollswarm.node')}); "
    "sys.modules['rollswarm.node'].__path__ = sys.argv[3:]; "
    "import pathlib; sys.modules.setdefault('pathlib._local', pathlib)"
)
"""Another interpreter keeps its own packages, and gets only this one from us. It may be older than Python
3.13, whose pickles of paths name `pathlib._local`."""
_WATCHDOG_SCRIPT = 'read _; kill -s KILL -- "-$0"'
"""Kills the child's process group once our end of a pipe is closed, however we died. A thread of the child
could not do it, since a stuck function may hold the GIL."""


class ProcessLost(Exception):
    """The child hung or died. The message is written to follow the name of the code that was running."""


class ProcessKilled(ProcessLost):
    """The child was ended by a signal that most likely came from outside, as when memory runs out."""


class ProcessTimeout(ProcessLost):
    """The child did not answer in time, and was ended."""


class UserCodeProcess:
    """A child process for the owner's code, which can be started again whenever it is lost.

    Call `ensure_running`, then `call`. They are separate because a new child has none of the old one's
    state. Only one thread may use it at a time, except that any thread may call `interrupt` and `post`.
    """

    def __init__(
        self,
        handler: type["RequestHandler"],
        log_name: str,
        code_name: str,
        code: Any = None,
        python: Path | None = None,
    ) -> None:
        """Describe the process, without starting it.

        Each new child runs `handler`, which first loads `code` if there is any. What the child prints is
        logged under `log_name`, and errors call the code `code_name`. With `python`, the child runs under
        that interpreter, where the handler can count only on the standard library.
        """
        self._handler = handler
        self._log_name = log_name
        self._code_name = code_name
        self._code = code
        self._python = python
        self._posting = threading.Lock()
        self._child: _Child | None = None
        self.is_interrupted = False

    def start(self) -> Any:
        """Start a new child in place of any other, and return what its handler reports of the loaded code.

        Raises NodeError if the code cannot be loaded, or TransientError if a later try may succeed.
        """
        self.close()
        name = self._code_name
        try:
            self._child = _Child(self._handler, self._log_name, self._python)
            return None if self._code is None else self.load(self._code, name)
        except BaseException as error:
            self.close()
            if isinstance(error, ProcessTimeout):
                raise TransientError(f"Loading {name} {error}.") from None
            if isinstance(error, ProcessLost):
                raise NodeError(f"Loading {name} {error}. Try to import it in Python.") from None
            if isinstance(error, OSError):
                raise TransientError(
                    f"No process can be started for {name} ({describe_error(error)})."
                ) from None
            raise

    def ensure_running(self) -> bool:
        """Start a child unless one is alive or the process is interrupted. Return whether it did."""
        if self.is_interrupted or (self._child is not None and self._child.is_alive):
            return False
        self.start()
        return True

    def load(self, code: Any, name: str) -> Any:
        """Have the running child's handler load `code`, and return its report.

        Raises NodeError if the handler fails, and ProcessLost as `call` does.
        """
        answer = self.call(_LoadRequest(name, pickle.dumps(code)), _LOAD_TIMEOUT)
        if isinstance(answer, NodeError):
            raise answer
        return answer

    def call(self, request: Any, timeout: float) -> Any:
        """Send a request to the running child, and return its answer.

        Raises ProcessLost, and leaves no child running, if the child dies or takes over `timeout` seconds.
        """
        [answer] = self.stream(request, 1, timeout)
        return answer

    def stream(self, request: Any, count: int, timeout: float) -> Iterator[Any]:
        """Like `call`, but yield `count` answers as they come. Each has `timeout` seconds of its own."""
        child = self._child
        if self.is_interrupted:
            self.close()
            raise ProcessKilled("was interrupted")
        if child is None:
            raise ProcessLost("lost its process")
        child.send(request)
        try:
            for _ in range(count):
                yield child.receive(timeout)
        except BaseException:  # A late answer would be taken for that of the next request.
            self.close()
            raise

    def post(self, request: Any) -> None:
        """Send a request without waiting, from any thread, while another is in `listen`."""
        with self._posting:
            if self._child is not None:
                self._child.post(request)

    def listen(self) -> Iterator[Any]:
        """Yield whatever the running child sends, until it is lost. Then raise ProcessLost."""
        while (child := self._child) is not None:
            with contextlib.suppress(ProcessTimeout):
                yield child.receive(_POLL_SECONDS)
        raise ProcessLost("lost its process")

    def interrupt(self) -> None:
        """Kill the child, from any thread. The current call and all later ones raise, until `resume`."""
        self.is_interrupted = True
        if (child := self._child) is not None:
            child.kill()

    def resume(self) -> None:
        """Allow calls again after `interrupt`."""
        self.is_interrupted = False

    def close(self) -> None:
        """End the child and all the processes that it started. A new child can be started afterwards."""
        with self._posting:
            child, self._child = self._child, None
        if child is not None:
            child.end()


class RequestHandler(ABC):
    """The child's side of a `UserCodeProcess`: it loads the owner's code, and answers requests in order."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send

    @abstractmethod
    def load(self, code: Any) -> Any:
        """Load the owner's code, and return a report on it for the trainer. Raise NodeError on failure."""

    @abstractmethod
    def handle(self, request: Any) -> None:
        """Carry out a request, and pass each of its answers to `_send`."""

    @classmethod
    def serve(cls, reader: int, writer: int) -> None:
        """Run as the child's main loop on two file descriptors, until the trainer closes its end."""
        for descriptor in (reader, writer):
            os.set_inheritable(descriptor, False)
        requests = os.fdopen(reader, "rb")
        answers = os.fdopen(writer, "wb")
        del sys.argv[1:]  # The owner's code may parse it.

        def send(answer: Any) -> None:
            data = pickle.dumps(answer)
            answers.write(len(data).to_bytes(_HEADER_BYTES) + data)
            answers.flush()

        handler = cls(send)
        while requests.peek(1):
            request = pickle.load(requests)
            if not isinstance(request, _LoadRequest):
                handler.handle(request)
                continue
            try:
                send(handler.load(request.unpickle()))
            except NodeError as error:
                send(NodeError(str(error)))


class _LoadRequest(NamedTuple):
    """Code for a handler to load. It is pickled apart, so that a failure to unpickle it can be reported."""

    name: str
    pickled_code: bytes

    def unpickle(self) -> Any:
        """Rebuild the code's description, whose options may hold any of the owner's objects."""
        try:
            return pickle.loads(self.pickled_code)
        except Exception as error:
            raise NodeError(
                f"The options of {self.name} cannot be rebuilt in a child process ({describe_error(error)}). "
                "Use plain data in them."
            ) from None


class _Child:
    """One operating-system process and its pipes.

    It ends when `end` is called, when this object is garbage-collected, or when our process dies. It has a
    session of its own, so it gets no Ctrl-C.
    """

    def __init__(self, handler: type[RequestHandler], log_name: str, python: Path | None) -> None:
        self._log_name = log_name
        child_reader, writer = os.pipe()
        reader, child_writer = os.pipe()
        self._requests = os.fdopen(writer, "wb", 0)
        self._answers = os.fdopen(reader, "rb", 0)
        try:
            self._process = _spawn_child(handler, python, child_reader, child_writer)
        finally:
            os.close(child_reader)
            os.close(child_writer)
        watchdog = spawn_watchdog(self._process.pid)
        assert self._process.stdout and watchdog.stdin
        self._output = self._process.stdout
        self._files = (self._requests, self._answers, self._output, watchdog.stdin)
        for file in self._files:
            os.set_blocking(file.fileno(), False)
        self._unsent = memoryview(b"")
        self._writing = threading.Lock()
        self._received = bytearray()
        self._printed = bytearray()
        self._log_budget = _MAX_LOGGED_BYTES
        self.end = weakref.finalize(self, _end_child, self._process, watchdog, self._files)
        _CHILDREN.add(self)

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self.end.alive and self._process.poll() is None

    def send(self, request: Any) -> None:
        """Queue a request. `receive` writes it, so that its deadline covers a child that does not read."""
        self._unsent = memoryview(pickle.dumps(request))
        self._log_budget = _MAX_LOGGED_BYTES

    def post(self, request: Any) -> None:
        """Queue a request after the others, and write what the pipe takes. `receive` writes the rest."""
        with self._writing:
            self._unsent = memoryview(bytes(self._unsent) + pickle.dumps(request))
        self._log_budget = _MAX_LOGGED_BYTES
        self._write_request()

    def receive(self, timeout: float) -> Any:
        """Return the next answer, and log what the child printed meanwhile. Raises ProcessLost."""
        try:
            return self._next_answer(timeout)
        finally:
            self._read_output()
            for line in self._printed.decode(errors="replace").splitlines():
                log.info("%s printed: %s", self._log_name, "".join(filter(str.isprintable, line)))
            self._printed.clear()

    def kill(self) -> None:
        """Kill the process, from any thread, which makes `receive` raise."""
        self._process.kill()

    def disown(self) -> None:
        """Let go of the process without ending it."""
        self.end.detach()
        for file in self._files:
            file.close()

    def _next_answer(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            selector.register(self._output, selectors.EVENT_READ)
            if self._unsent:
                selector.register(self._requests, selectors.EVENT_WRITE)
            while len(self._received) < self._answer_end():
                status = self._process.poll()
                seconds_left = deadline - time.monotonic()
                wait = min(seconds_left, _POLL_SECONDS) if status is None else 0
                ready = [key.fileobj for key, _ in selector.select(wait)]
                if self._output in ready and not self._read_output():
                    selector.unregister(self._output)
                if self._requests in ready and not self._write_request():
                    selector.unregister(self._requests)
                if self._answers in ready:
                    if not self._read_answers():
                        selector.unregister(self._answers)
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            self._process.wait(_POLL_SECONDS)
                elif status is not None:
                    raise _exit_error(status)
                elif seconds_left <= 0:
                    raise ProcessTimeout(f"took over {timeout:g} s")
        end = self._answer_end()
        answer = pickle.loads(self._received[_HEADER_BYTES:end])
        del self._received[:end]
        return answer

    def _answer_end(self) -> int:
        """Return where the next answer ends in the buffer. While its header is partial, that is beyond it."""
        return _HEADER_BYTES + int.from_bytes(self._received[:_HEADER_BYTES])

    def _write_request(self) -> bool:
        """Write what the pipe takes of the queued request. Return whether any of it is left."""
        with self._writing:
            try:
                written = self._requests.write(self._unsent) or 0
                self._unsent = self._unsent[written:]
            except BrokenPipeError:
                self._unsent = memoryview(b"")
            return bool(self._unsent)

    def _read_answers(self) -> bool:
        """Buffer what has arrived of the answers. Return whether more may come."""
        data = os.read(self._answers.fileno(), _READ_BYTES)
        self._received += data
        return bool(data)

    def _read_output(self) -> bool:
        """Buffer what the child has printed, within the log's budget. Return whether more may come."""
        try:
            data = os.read(self._output.fileno(), _READ_BYTES)
        except BlockingIOError:
            return True
        if self._log_budget > 0:
            self._printed += data[: self._log_budget]
            if len(data) >= self._log_budget:
                self._printed += b"\n(and more)"
        self._log_budget -= len(data)
        return bool(data)


def _spawn_child(
    handler: type[RequestHandler], python: Path | None, reader: int, writer: int
) -> subprocess.Popen[bytes]:
    setup = _OTHER_PYTHON_SETUP if python else _OUR_PYTHON_SETUP
    folders = [Path(__file__).parents[1]] if python else sys.path
    script = _CHILD_SCRIPT.format(setup=setup, module=handler.__module__, handler=handler.__name__)
    hash_seed = {"PYTHONHASHSEED": "0"}  # Or a set's order would differ between trainers.
    return subprocess.Popen(
        [python or sys.executable, "-u", "-c", script, str(reader), str(writer), *map(str, folders)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=(reader, writer),
        env=hash_seed | dict(os.environ) | thread_variables(),
        start_new_session=True,
    )


def search_path() -> str:
    """Return PATH as if our virtual environment were activated, so that "python" has our packages."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def spawn_watchdog(process_group: int) -> subprocess.Popen[bytes]:
    """Start a process that kills a process group once its input is closed, as it is when we die."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, str(process_group)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _exit_error(status: int) -> ProcessLost:
    """Return the error for a child that has exited. A negative status is the number of a signal."""
    cause = signal.strsignal(-status) if status < 0 else f"status {status}"
    error_type = ProcessKilled if -status in _EXTERNAL_SIGNALS else ProcessLost
    return error_type(f"ended its process ({cause})")


def _end_child(
    child: subprocess.Popen[bytes], watchdog: subprocess.Popen[bytes], files: tuple[Any, ...]
) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    watchdog.kill()
    for process in (child, watchdog):
        process.wait()
    for file in files:
        file.close()


def _disown_children() -> None:
    """Let go of every child in a fork of our process, which must neither end them nor keep them alive."""
    for child in _CHILDREN:
        child.disown()


_CHILDREN: weakref.WeakSet[_Child] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_children)
