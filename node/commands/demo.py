"""`rollswarm demo`: a whole swarm, as processes on this machine."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from ...swarm.files import write_durably
from ..config.settings import Settings, read_settings
from ..errors import NodeError
from ..lifecycle import supervise
from ..peer.node import Node
from ..peer.options import Options
from ..planning.footprint import Workload
from ..planning.machine import Machine
from ..planning.refusal import LeastNeed
from ..policy.compute import choose_device
from ..policy.loading import read_shape
from ..report.activity import Activity
from ..report.status import Status, Step, history
from ..run.evals import EvalRecord, EvalStore
from ..run.folder import Folder
from .local_workers import LocalWorkers, WorkerKind
from .train import train

# The demo recognises its own run file by this exact text, so any change makes it refuse older demo folders.
_HEADING = "# Written by `rollswarm demo`. Edit it, and go on with `rollswarm train`.\n"
_RUN_FILE = """
[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[tasks]
source = "builtin:arithmetic"
system = "Answer briefly."

[[rewards]]
use = "builtin:number"

[sampling]
group_size = 8
max_tokens = 16

[training]
steps = {steps}
groups_per_step = 8
learning_rate = 1e-5
max_lag = 1
"""
_SHARING_FILE = (
    'mode = "share"\n'
    + _RUN_FILE.removesuffix("max_lag = 1\n")
    + """
[share]
groups = 4
per_sender = 4
wait_for = 1
"""
)


@dataclass(frozen=True)
class DemoResult:
    """A finished demo run, with its first and last evaluations."""

    status: Status
    steps: list[Step]
    before: EvalRecord
    after: EvalRecord


async def run_joint_demo(home: Path, steps: int, options: Options, activity: Activity) -> DemoResult:
    """Train one model in the folder `home`, with a trainer, two honest workers and a cheating one."""
    settings = read_settings(_write_run_file(Folder(home), _RUN_FILE, steps))
    workers = (WorkerKind.HONEST, WorkerKind.HONEST, WorkerKind.WRONG_WEIGHTS)
    options = replace(options, engine="transformers")  # vLLM would take longer to start than the demo.
    options = await _on_a_device_that_fits(settings, home, options, activity, workers=2)
    await train(settings, home, home, options, activity, workers, await_workers=True)
    return _read_result(Folder(home))


async def run_share_demo(home: Path, steps: int, options: Options, activity: Activity) -> list[DemoResult]:
    """Train two learners that share rollouts, in learners/1 and learners/2 of `home`.

    The first runs in this process and reports to `activity`. The second is a child process.
    """
    learners = LocalWorkers(Folder(home), activity, "learner")
    first_folder = learners.home(1)
    second_folder = learners.home(2)
    run_file = _write_run_file(first_folder, _SHARING_FILE, steps)
    _write_run_file(second_folder, _SHARING_FILE, steps)
    options = await _on_a_device_that_fits(read_settings(run_file), home, options, activity, trainers=2)
    online_nodes = asyncio.Queue[Node]()
    first_options = replace(options, name="local 1", watchers=(*options.watchers, online_nodes.put_nowait))
    second_finished = asyncio.Event()

    async def run_first() -> None:
        await train(read_settings(run_file), first_folder.path, first_folder.path, first_options, activity)
        activity.doing("waiting for the second learner to finish")
        await second_finished.wait()

    async def run_second() -> None:
        first_node = await online_nodes.get()
        await learners.keep_running(2, WorkerKind.LEARNER, first_node.connection.invite, options)
        second_finished.set()

    await supervise(run_first(), run_second())
    return [_read_result(first_folder), _read_result(second_folder)]


async def _on_a_device_that_fits(
    settings: Settings,
    folder: Path,
    options: Options,
    activity: Activity,
    trainers: int = 1,
    workers: int = 0,
) -> Options:
    """Return the options, with the CPU in place of an automatically chosen GPU that is too small."""
    device = choose_device(options.device)
    if options.device != "auto" or device.type == "cpu":
        return options
    shape = await asyncio.to_thread(read_shape, settings.model, settings.lora, folder)
    need = LeastNeed(Machine.of(device), shape, Workload.of(settings, shape), trainers, workers)
    if need.fits:
        return options
    activity.note(f"{need.lack()} So the demo runs on the CPU.")
    return replace(options, device="cpu")


def _write_run_file(folder: Folder, template: str, steps: int) -> Path:
    """Write the demo's run.toml. Raises NodeError if the folder holds a run or a file of the user's own."""
    run_file = folder.path / "run.toml"
    before_steps, after_steps = (_HEADING + template).split("{steps}")
    with folder.locked():
        text = run_file.read_text(errors="replace") if run_file.exists() else ""
        is_ours = text.removeprefix(before_steps).removesuffix(after_steps).isdecimal()
        if not is_ours and (run_file.exists() or folder.load_state().run):
            raise NodeError(
                f"{folder.path} holds a run or a run.toml that is not the demo's own. Name another --dir."
            )
        write_durably(run_file, f"{before_steps}{steps}{after_steps}".encode())
    return run_file


def _read_result(folder: Folder) -> DemoResult:
    with folder.current_run() as run:
        steps = history(run)
        evals = EvalStore(run.path)
        evaluated = [step.step for step in steps if "eval_reward" in step.metrics]
        return DemoResult(Status.of(run), steps, evals.load(evaluated[0]), evals.load(evaluated[-1]))
