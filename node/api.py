"""The Python API: the commands of a run's owner as functions, for a script or a notebook.

    from rollswarm.node import RunConfig, check, evaluate, export, train

    run = RunConfig(model="Qwen/Qwen2.5-0.5B-Instruct", tasks="tasks.jsonl", rewards="builtin:number")
    print(check(run))
    train(run, "runs/first")
    print(evaluate(run, "runs/first"))
    export("runs/first", "my-model", step="best")

Each function blocks, and raises NodeError for a problem that the user can fix. Call one at a time: while it
runs, it takes over the process's logging, warnings, torch and hub settings, and afterwards it restores them.
See docs/reference/python.md.

The first half of this file lets a node run inside a program that has its own event loop, signals and logging.
The API itself starts at `init`.
"""

import asyncio
import csv
import logging
import os
import resource
import sys
import threading
import warnings
from collections.abc import Callable, Container, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from ..swarm.address import Address
from .commands.init import write_starter
from .commands.status import load_key, parse_target, read_status
from .config.paths import locate
from .config.run_config import RunConfig
from .errors import NodeError
from .lifecycle import EXPECTED_ERRORS, explain
from .peer.addresses import parse_announce, parse_listen
from .peer.options import Options
from .ranks.launch import refuse_under_torchrun
from .report.activity import Activity, Note, Phase, Unit
from .report.check_result import CheckResult
from .report.eval_result import Comparison
from .report.format import describe_news, printable
from .report.status import Status, Step, StepTiming
from .run.invite import Invite

if TYPE_CHECKING:
    from .commands.export_rollouts import RolloutExport

StrPath = str | os.PathLike[str]
StepChoice = int | Literal["best"] | None

T = TypeVar("T")


def run_in_thread(main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `main()` as `asyncio.run` would, but on a new thread, since this one may have an event loop.

    An interrupt cancels it, and is raised here once it has cleaned up.
    """
    loop = asyncio.new_event_loop()
    ended = Future[T]()
    task = loop.create_task(main())

    async def await_task() -> T:
        return await task

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                result = runner.run(await_task())
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(result)

    threading.Thread(target=run_loop, name="rollswarm").start()
    try:
        wait([ended])
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        wait([ended])
        raise
    return ended.result()


class CallActivity(Activity):
    """The `Activity` of one API call, which cancels any work that outlives the call.

    An interrupt cannot stop the model thread, so that thread gets CancelledError at its next progress report.
    """

    _is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True

    def doing(
        self, text: str, phase: Phase = Phase.WORKING, *, unit: Unit = ""
    ) -> Callable[[int, int], None]:
        self._cancel_if_over()
        report = super().doing(text, phase, unit=unit)

        def progress(done: int, total: int) -> None:
            self._cancel_if_over()
            report(done, total)

        return progress

    def _cancel_if_over(self) -> None:
        if self._is_over:
            raise asyncio.CancelledError


@contextmanager
def raise_as_node_error() -> Iterator[None]:
    """Turn network and file errors into NodeError, so that callers have one exception to catch."""
    try:
        yield
    except NodeError:
        raise
    except EXPECTED_ERRORS as error:
        raise NodeError(explain(error)) from error


@contextmanager
def settings_restored() -> Iterator[None]:
    """Restore, when the block ends, the process-wide settings that a node and its libraries change."""
    with ExitStack() as undo:
        _restore_python(undo)
        _restore_logging(undo)
        _restore_torch(undo)
        _restore_hub(undo)
        yield


def _restore_python(undo: ExitStack) -> None:
    undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    undo.callback(csv.field_size_limit, csv.field_size_limit())
    undo.callback(sys.path.__setitem__, slice(None), sys.path[:])


def _restore_logging(undo: ExitStack) -> None:
    import transformers  # noqa: F401 (it sets up its logger when imported)

    undo.enter_context(warnings.catch_warnings())
    logs_warnings = getattr(warnings.showwarning, "__module__", None) == "logging"
    undo.callback(logging.captureWarnings, logs_warnings)
    undo.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
    root = logging.getLogger()
    for logger in (root, logging.getLogger("transformers"), logging.getLogger("rollswarm")):
        undo.callback(setattr, logger, "handlers", logger.handlers[:])
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(logger.setLevel, logger.level)
    root.handlers = []  # Otherwise setting up the node's log would close the caller's handlers.
    undo.callback(_close_handlers, root)


def _close_handlers(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        handler.close()


def _restore_torch(undo: ExitStack) -> None:
    import torch
    from torch import multiprocessing
    from torch.utils import deterministic

    from .policy.compute import CUBLAS_WORKSPACE

    if CUBLAS_WORKSPACE not in os.environ:
        undo.callback(os.environ.pop, CUBLAS_WORKSPACE, None)
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, is_deterministic, warn_only=only_warns)
    flag = "fill_uninitialized_memory"
    undo.callback(setattr, deterministic, flag, getattr(deterministic, flag))
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    # Importing hivemind changes the sharing strategy.
    undo.callback(multiprocessing.set_sharing_strategy, multiprocessing.get_sharing_strategy())


def _restore_hub(undo: ExitStack) -> None:
    import transformers
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    undo.callback(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
    # This runs after the callback below, since transformers switches the hub's bars along with its own.
    undo.callback(disable_progress_bars if are_progress_bars_disabled() else enable_progress_bars)
    if transformers.logging.is_progress_bar_enabled():
        undo.callback(transformers.logging.enable_progress_bar)


@raise_as_node_error()
def init(folder: StrPath) -> Path:
    """Write a run file, a reward function and some tasks that work as they are, for you to edit.

    Args:
        folder: Where to write run.toml, rewards.py and tasks.jsonl. It is created if it is missing.

    Returns:
        The path of the run file.

    Raises:
        NodeError: If any of the three files exists. Nothing is written then.
    """
    return write_starter(_resolve_path(folder))[0]


@raise_as_node_error()
@settings_restored()
def check(
    run: RunConfig | StrPath, *, groups: int = 4, device: str = "auto", threads: int | None = None
) -> CheckResult:
    """Do a dry run: validate every task, sample and score a few groups, and try a custom loss.

    It opens no port and keeps nothing.

    Args:
        run: A `RunConfig`, or the path of a run file.
        groups: How many tasks to sample a group for, from 1 to 256. Each source of a mix gets at least one.
        device: "auto" (CUDA, then MPS, then the CPU), "cpu", "cuda", "cuda:N" or "mps".
        threads: The number of CPU threads. The default is half the cores.

    Returns:
        A report to print, with the fields of `rollswarm check --json`. Its `problems` lists what would fail
        in training, such as a reward that raises, and its `warnings` gives advice.

    Raises:
        NodeError: If the run could not start, as with a wrong setting or a model that cannot be loaded.
    """
    from .commands.check import dry_run
    from .policy.compute import Compute

    _require_range("groups", groups, 1, 256)
    config = _as_config(run)
    compute = Compute(device, _validate_threads(threads))
    with CallActivity() as activity:
        return run_in_thread(lambda: compute(dry_run, config, groups, compute.device, activity))


@raise_as_node_error()
@settings_restored()
def train(
    run: RunConfig | StrPath,
    folder: StrPath,
    *,
    workers: int = 1,
    listen: int | str | Sequence[int | str] = (),
    announce: str | Sequence[str] = (),
    peers: str | Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    engine: Literal["auto", "transformers", "vllm"] = "auto",
    tensor_parallel: int = 1,
    on_step: Callable[[dict[str, object]], object] | None = None,
    quiet: bool = False,
) -> Status:
    """Create or resume the run in `folder`, as its owner and first trainer, and train to its last step.

    If the settings, tasks or rewards have changed since the last call, the run is amended to them. An
    interrupt stops the trainer and its workers, and the same call resumes from the last committed step.

    Args:
        run: A `RunConfig`, or the path of a run file.
        folder: The folder for the run's keys, ledger, checkpoints and metrics.jsonl. Use one for each run.
        workers: How many workers to start on this machine, from 0 to 64. With 0, training waits for workers
            to join. A share run starts none.
        listen: Where to listen: a port such as 4001, which is opened on every interface, or "HOST:PORT", or
            a list of them. Without it, `announce` or `peers`, only this machine can join.
        announce: The "HOST:PORT" that peers should dial, if it differs from `listen`, as behind a router.
        peers: Further peers to dial, such as a relay. Each address ends in /p2p/ID.
        device: "auto" (CUDA, then MPS, then the CPU), "cpu", "cuda", "cuda:N" or "mps".
        threads: The trainer's CPU threads. The default is half the cores. Local workers share the rest.
        engine: What local workers generate with. "auto" is vLLM if it is installed and there is a GPU.
        tensor_parallel: The number of GPUs over which each local worker's vLLM shards the model.
        on_step: Called with each new line of metrics.jsonl, as a dictionary. It runs on the node's network
            thread, so it must be quick. An evaluated step's line, and later ones, wait for its score.
        quiet: Whether to print nothing. Otherwise the invite, each step and any warnings are printed.

    Returns:
        The run's status after its last step, as `status` gives it.

    Raises:
        NodeError: If the run cannot start or continue, or if this process was started by torchrun. To shard
            a trainer over several GPUs, use `rollswarm train`.
    """
    from .commands.local_workers import WorkerKind
    from .commands.train import train as train_command

    refuse_under_torchrun("The Python API")
    _require_range("workers", workers, 0, 64)
    _require_range("tensor_parallel", tensor_parallel, 1, 64)
    config = _as_config(run)
    home = _resolve_path(folder)
    options = Options(
        listen=parse_listen(_as_texts(listen)),
        announce=parse_announce(_as_texts(announce)),
        peers=[Address.parse(text, dialable=True) for text in _as_texts(peers)],
        device=device,
        threads=_validate_threads(threads),
        engine=engine,
        tensor_parallel=tensor_parallel,
    )

    def on_event(event: Note | Step) -> None:
        if isinstance(event, Note):
            if not quiet:
                _print_line(event.text)
            return
        if not quiet and (news := describe_news(event, activity.status)):
            _print_line("  ".join(news))
        if on_step is not None and event.timing is not StepTiming.PROVISIONAL:
            on_step(event.to_json())

    with CallActivity(on_event) as activity:
        run_in_thread(
            lambda: train_command(
                config.settings,
                config.folder,
                home,
                options,
                activity,
                [WorkerKind.HONEST] * workers,
                python_objects=config.given,
                saved_ns=config.saved_ns,
            )
        )
    return status(home)


@raise_as_node_error()
@settings_restored()
def evaluate(
    run: RunConfig | StrPath,
    folder: StrPath | None = None,
    *,
    step: StepChoice = None,
    tasks: Any = None,
    limit: int | None = None,
    against: StrPath | None = None,
    against_step: StepChoice = None,
    greedy: bool = False,
    samples: int | None = None,
    threshold: float | None = None,
    output: StrPath | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> Comparison:
    """Compare a trained version with the base model or another version, on the same tasks and seeds.

    Args:
        run: A `RunConfig`, or the path of a run file. It gives the held-out tasks, the prompt's form, the
            rewards and the sampling settings.
        folder: The node's folder that holds the weights. Without it, only the base model is scored.
        step: A step's number, or "best" for the one with the best held-out score. The default is the last.
        tasks: A benchmark to score whole, in place of the held-out tasks: a file, rows, a data set, or any
            other source. A run file then needs no source.
        limit: How many of the tasks to score, from the first.
        against: Another run's folder, to compare with in place of the base model.
        against_step: The step to compare with. The default is the last of `against`, or else the base model.
        greedy: Whether to take the likeliest token each time, in place of sampling.
        samples: How many completions to sample for each task: the k of pass@k. The default is 4, or 1 with
            `greedy`.
        threshold: The least reward that counts as a pass. The default is the highest possible reward if
            every reward function runs from 0 to 1. Otherwise there are no pass rates without it.
        output: A new .jsonl or .parquet file for every completion, with its task and rewards.
        device: "auto" (CUDA, then MPS, then the CPU), "cpu", "cuda", "cuda:N" or "mps".
        threads: The number of CPU threads. The default is half the cores.

    Returns:
        A report to print, with the fields of `rollswarm eval --json`: pass@1, pass@k and the mean reward of
        `base` and `trained`, and their `change`, each with a 95% confidence interval.

    Raises:
        NodeError: If the folder lacks that version, under two tasks are left, or nothing got a score.
    """
    from .commands.evaluate import Evaluator, VersionChoice
    from .config.benchmark import evaluation_config
    from .policy.compute import Compute

    config = evaluation_config(run, tasks)
    compute = Compute(device, _validate_threads(threads))
    chosen = VersionChoice(None if folder is None else _resolve_path(folder), step)
    other = VersionChoice(None if against is None else _resolve_path(against), against_step)
    with CallActivity() as activity:
        evaluator = Evaluator(
            device=compute.device,
            activity=activity,
            config=config,
            limit=limit,
            samples=samples,
            greedy=greedy,
            threshold=threshold,
            output=None if output is None else _resolve_path(output),
        )
        return run_in_thread(lambda: compute(evaluator.compare, chosen, other))


@raise_as_node_error()
@settings_restored()
def export(
    folder: StrPath,
    out: StrPath | None = None,
    *,
    step: StepChoice = None,
    adapter: bool = False,
    push: str | None = None,
    public: bool = False,
) -> int:
    """Write a trained version, with its tokenizer and a model card, as a folder for `from_pretrained`.

    Args:
        folder: The node's folder that holds the weights. Its node may be running.
        out: The folder to write. It must be new or empty. With `push` it is optional.
        step: A step's number, or "best" for the one with the best held-out score. The default is the last.
        adapter: For a LoRA run, whether to write the peft adapter alone instead of the merged model.
        push: A repository on the Hugging Face Hub to upload it to, which is created if it is missing. The
            token is that of `hf auth login` or HF_TOKEN.
        public: Whether that repository is public. Otherwise it must be private.

    Returns:
        The step that was written.

    Raises:
        NodeError: If `out` is not empty, `folder` lacks that version, there is no adapter to write, or the
            hub refuses the upload.
    """
    from .policy import export as exporting

    home = _resolve_path(folder)
    path = None if out is None else _resolve_path(out)
    if push is not None:
        written_step, _ = exporting.push(home, path, push, step, adapter=adapter, public=public)
        return written_step
    if path is None:
        raise NodeError("Name a folder to write as out, or a repository to upload to as push.")
    if public:
        raise NodeError("public means nothing without push.")
    return exporting.export(home, path, step, adapter=adapter)


@raise_as_node_error()
def export_rollouts(
    target: StrPath, out: StrPath, *, steps: int | Container[int] | None = None, key: StrPath | None = None
) -> "RolloutExport":
    """Write a run's rollouts, with their rewards, to a file with a row for each. It warns of missing steps.

    Args:
        target: The folder of a trainer or a learner, whether or not it is running, or an invite.
        out: The new file to write, ending in .jsonl or .parquet.
        steps: A step, or several such as `range(10, 21)`. The default is all.
        key: For a private run's invite, the file of the owner's key or of an admitted one.

    Returns:
        The number of `rows`, the `steps` that were written, and the steps that are `missing`, under "pruned"
        or "not_held".

    Raises:
        NodeError: If `out` exists, none of the steps has rollouts, or the invite's peers do not answer.
    """
    from .commands.export_rollouts import export_rollouts

    if not isinstance(steps, int | Container | None) or isinstance(steps, str):
        raise NodeError("steps must be a step's number, or a range or a list of them.")
    chosen_steps = [steps] if isinstance(steps, int) else steps
    folder_or_invite = parse_target(os.fspath(target))
    identity = load_key(None if key is None else _resolve_path(key))
    path = _resolve_path(out)
    with settings_restored() if isinstance(folder_or_invite, Invite) else nullcontext():
        result = run_in_thread(
            lambda: export_rollouts(folder_or_invite, identity, path, chosen_steps, Activity())
        )
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=3)
    return result


@raise_as_node_error()
def status(target: StrPath, *, key: StrPath | None = None) -> Status:
    """Read a run's step, policy hash and last metrics, and what each peer has contributed.

    Args:
        target: A node's folder, whether or not the node is running, or an invite.
        key: For a private run's invite, the file of the owner's key or of an admitted one.

    Returns:
        The status, with the fields of `rollswarm status --json`.

    Raises:
        NodeError: If the folder holds no run, or no peer of the invite answers.
    """
    folder_or_invite = parse_target(os.fspath(target))
    identity = load_key(None if key is None else _resolve_path(key))
    # Reading a folder changes no settings, and saving them would import torch.
    with settings_restored() if isinstance(folder_or_invite, Invite) else nullcontext():
        return run_in_thread(lambda: read_status(folder_or_invite, identity, Activity()))


def _print_line(text: str) -> None:
    """Print a line, with "?" for what stdout cannot encode. We must not reconfigure the caller's stream."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):  # A closed pipe must not stop training.
        print(printable(text).encode(encoding, errors="replace").decode(encoding), flush=True)


def _as_config(run: RunConfig | StrPath) -> RunConfig:
    return run if isinstance(run, RunConfig) else RunConfig(run)


def _resolve_path(path: StrPath) -> Path:
    return locate(os.fspath(path)).absolute()


def _as_texts(addresses: int | str | Sequence[int | str]) -> list[str]:
    if isinstance(addresses, int | str):
        addresses = [addresses]
    return [str(address) for address in addresses]


def _validate_threads(count: int | None) -> int | None:
    if count is not None:
        _require_range("threads", count, 1, 1024)
    return count


def _require_range(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise NodeError(f"{name} must be {least} to {most}, not {value}.")
