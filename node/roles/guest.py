"""Running a node inside someone else's program, which has its own event loop, signals and logging."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from ..errors import NodeError
from ..report.activity import Activity, Unit
from .lifecycle import EXPECTED, explain

T = TypeVar("T")


def run_aside(main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Like `asyncio.run`, on a thread of its own. An interrupt unwinds `main` before it is raised here."""
    loop, ended = asyncio.new_event_loop(), Future[T]()
    task = loop.create_task(main())

    async def follow() -> T:
        return await task

    def work() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                result = runner.run(follow())
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(result)

    threading.Thread(target=work, name="rollswarm").start()
    try:
        wait([ended])
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        wait([ended])
        raise
    return ended.result()


class Visit(Activity):
    """The activity of one call. Model work that an interrupt leaves behind ends when it next reports."""

    _is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True

    def doing(self, text: str, unit: Unit = "") -> Callable[[int, int], None]:
        self._leave_if_over()
        report = super().doing(text, unit)

        def progress(done: int, total: int) -> None:
            self._leave_if_over()
            report(done, total)

        return progress

    def _leave_if_over(self) -> None:
        if self._is_over:
            raise asyncio.CancelledError


@contextmanager
def one_kind_of_error() -> Iterator[None]:
    try:
        yield
    except NodeError:
        raise
    except EXPECTED as error:
        raise NodeError(explain(error)) from error


@contextmanager
def settings_restored() -> Iterator[None]:
    """Put back what a node sets for its whole process."""
    import torch
    import transformers
    from huggingface_hub import constants as hub

    was_offline = hub.HF_HUB_OFFLINE
    root, theirs = logging.getLogger(), logging.getLogger("transformers")
    loggers = [(each, each.handlers[:], each.propagate) for each in (root, theirs)]
    is_repeatable = torch.are_deterministic_algorithms_enabled()
    only_warns, threads = torch.is_deterministic_algorithms_warn_only_enabled(), torch.get_num_threads()
    has_bars, raises = transformers.logging.is_progress_bar_enabled(), logging.raiseExceptions
    root.handlers = []  # Or the node's own log would close them.
    try:
        yield
    finally:
        for handler in root.handlers:
            handler.close()
        for logger, handlers, propagates in loggers:
            logger.handlers, logger.propagate = handlers, propagates
        logging.captureWarnings(False)
        logging.raiseExceptions = raises
        torch.use_deterministic_algorithms(is_repeatable, warn_only=only_warns)
        torch.set_num_threads(threads)
        hub.HF_HUB_OFFLINE = was_offline
        if has_bars:
            transformers.logging.enable_progress_bar()
