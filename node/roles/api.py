"""The owner's commands as functions, for a script or a notebook. Each blocks, and raises NodeError."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Literal

from ...swarm.address import Address
from ..errors import NodeError
from ..ranks.launch import refuse_under_torchrun
from ..report.activity import Activity, Note
from ..report.comparison import Comparison
from ..report.status import Status, Step
from ..report.trial import Trial
from ..report.words import printable, step_words
from ..run.config import RunConfig
from ..run.invite import Invite
from ..run.text import locate
from .guest import Visit, one_kind_of_error, run_aside, settings_restored
from .options import Options
from .starter import write_starter
from .status import read_status
from .target import load_key, parse_target

Place = str | os.PathLike[str]
Choice = int | Literal["best"] | None


@one_kind_of_error()
def init(folder: Place) -> Path:
    """Write a run file, a reward and some tasks that work as they are. Returns the run file."""
    return write_starter(_path(folder))[0]


@one_kind_of_error()
@settings_restored()
def check(
    run: RunConfig | Place, *, groups: int = 4, device: str = "auto", threads: int | None = None
) -> Trial:
    """Check every task, and sample and score a few. Print the result, or read its `problems`."""
    from ..policy.compute import Compute
    from .rehearsal import rehearse

    _require("groups", groups, 1, 256)
    config, compute = _config(run), Compute(device, _threads(threads))
    with Visit() as activity:
        return run_aside(lambda: compute(rehearse, config, groups, compute.device, activity))


@one_kind_of_error()
@settings_restored()
def train(
    run: RunConfig | Place,
    folder: Place,
    *,
    workers: int = 1,
    listen: str | Sequence[str] = (),
    announce: str | Sequence[str] = (),
    peers: str | Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    engine: Literal["auto", "transformers", "vllm"] = "auto",
    tensor_parallel: int = 1,
    on_step: Callable[[dict[str, object]], object] | None = None,
    quiet: bool = False,
) -> Status:
    """Start, resume or amend the run in `folder`, and return after its last step.

    `on_step` gets each new line of metrics.jsonl. It is called on the network's thread, and must be quick.
    """
    from . import host
    from .crew import Hand

    def hear(event: Note | Step) -> None:
        if not quiet:
            is_note = isinstance(event, Note)
            _print_line(event.text if is_note else "  ".join(step_words(event, activity.status)))
        if on_step is not None and isinstance(event, Step):
            on_step(event.to_json())

    refuse_under_torchrun("The Python API")
    _require("workers", workers, 0, 64)
    _require("tensor_parallel", tensor_parallel, 1, 64)
    config, home, activity, hands = _config(run), _path(folder), Visit(hear), [Hand.HONEST] * workers
    addresses = _addresses(listen), _addresses(announce), _addresses(peers, dialable=True)
    options = Options(*addresses, device, _threads(threads), engine=engine, tensor_parallel=tensor_parallel)
    with activity:
        run_aside(
            lambda: host.train(
                config.settings,
                config.folder,
                home,
                options,
                activity,
                hands,
                given=config.given,
                saved_ns=config.saved_ns,
            )
        )
    return status(home)


@one_kind_of_error()
@settings_restored()
def evaluate(
    run: RunConfig | Place,
    folder: Place | None = None,
    *,
    step: Choice = None,
    samples: int = 4,
    threshold: float | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> Comparison:
    """Score a version of the run in `folder`, the last by default, against the base model."""
    from ..policy.compute import Compute
    from .grading import Grading

    config, compute = _config(run), Compute(device, _threads(threads))
    home = None if folder is None else _path(folder)
    with Visit() as activity:
        grading = Grading(samples, threshold, compute.device, activity)
        return run_aside(lambda: compute(grading.compare, config, home, step))


@one_kind_of_error()
@settings_restored()
def export(folder: Place, out: Place, *, step: Choice = None, adapter: bool = False) -> int:
    """Write a version, the last by default, as a folder that transformers or peft loads. Returns its step."""
    from ..policy.export import export

    return export(_path(folder), _path(out), step, adapter=adapter)


@one_kind_of_error()
def status(target: Place, *, key: Place | None = None) -> Status:
    """Of a node's folder or an invite. A private run's invite takes the file of an admitted `key`."""
    where = parse_target(os.fspath(target))
    identity = load_key(None if key is None else _path(key))
    with settings_restored() if isinstance(where, Invite) else nullcontext():  # A folder takes no torch.
        return run_aside(lambda: read_status(where, identity, Activity()))


def _print_line(text: str) -> None:
    """Print "?" for what standard output cannot encode. The stream is the caller's, so it is not changed."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):  # A reader that has gone is no reason to stop.
        print(printable(text).encode(encoding, errors="replace").decode(encoding), flush=True)


def _config(run: RunConfig | Place) -> RunConfig:
    return run if isinstance(run, RunConfig) else RunConfig(run)


def _path(place: Place) -> Path:
    return locate(os.fspath(place)).absolute()


def _addresses(texts: str | Sequence[str], dialable: bool = False) -> list[Address]:
    return [Address.parse(each, dialable=dialable) for each in ([texts] if isinstance(texts, str) else texts)]


def _threads(count: int | None) -> int | None:
    if count is not None:
        _require("threads", count, 1, 1024)
    return count


def _require(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise NodeError(f"{name} must be {least} to {most}, not {value}.")
