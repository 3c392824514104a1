"""`rollswarm doctor`: testing whether this machine can join a run, before any large download."""

import asyncio
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from ...swarm.address import LOOPBACK
from ...swarm.discovery.discovery import Mode
from ...swarm.files import write_durably
from ...swarm.identity import Identity
from ...swarm.transport.transport import open_transport
from ..errors import NodeError
from ..inference.mlx.config import should_use_mlx
from ..inference.vllm.config import installed_vllm_version, should_use_vllm
from ..peer.connection import Connection
from ..peer.connection_monitor import clock_advice
from ..peer.listening import listen
from ..peer.node import Node
from ..peer.observer import PROGRESS_TIMEOUT
from ..peer.options import Options
from ..peer.resources import ADDRESS_NOTICE, WorkerResources
from ..policy.compute import Compute, available_cores
from ..policy.loading import go_offline, quiet_libraries
from ..policy.memory import gpu_memory
from ..report.activity import Activity
from ..report.format import format_progress
from ..run.folder import Folder, Run
from ..run.invite import Invite, invite_scope_warning
from ..run.resources import format_size, free_disk, total_memory

_REACHABILITY_TEXT = {
    Mode.DIRECT: "other peers can connect to this machine",
    Mode.RELAYED: "behind a router or a firewall; peers reach it through a relay",
    Mode.OUTBOUND: (
        "outgoing connections only; fine for a worker, but a trainer needs an open port or a relay"
    ),
}
_RELAY_TIMEOUT = 3.0
"""How long a machine that cannot be dialled waits for a relay to take it."""
_TEST_MATRIX_SIZE = 64


@dataclass(frozen=True)
class Diagnosis:
    """The result of one test: a line of the report, and an item of `findings` in its JSON."""

    subject: str
    """What was tested, such as "device" or "clock"."""
    verdict: Literal["ok", "warning", "problem"]
    text: str


@dataclass(frozen=True)
class DoctorReport:
    """All that `doctor` has found, with the fields of its JSON."""

    findings: list[Diagnosis]
    name: str | None = None
    description: str | None = None
    """What the owner says of the run, as does `name`. Both may hold any character, so a view escapes them."""


async def diagnose(
    invite: Invite | None, home: Path, key: Identity | None, options: Options, activity: Activity
) -> DoctorReport:
    """Test this machine and, given an invite, its connection to the run and whether the run fits it.

    It dials with `key` or a throwaway key, and changes nothing in the node's folder `home`.
    """
    quiet_libraries()
    go_offline()
    compute = Compute(options.device, options.threads)
    activity.doing("trying the device")
    local = [
        await compute(_check_device, compute),
        _check_engine(compute.device, options),
        Diagnosis("memory", "ok", format_size(total_memory())),
        _check_disk(home),
    ]
    if invite is None:
        async with open_transport(Identity(), [LOOPBACK]):
            text = "the libp2p daemon runs; with an invite, the clock and reachability are tested too"
            return DoctorReport([*local, Diagnosis("network", "ok", text)])
    with tempfile.TemporaryDirectory(prefix="rollswarm-") as scratch:
        folder = Folder(Path(scratch))
        write_durably(folder.key, (key or Identity()).to_bytes(), mode=0o600)
        folder.update_state(port=Folder(home).load_state().port)  # A router may forward the node's own port.
        async with listen(folder, invite.run, invite.seeds, options, activity) as connection:
            report = await connection.run_connected(_check_swarm(connection, folder, home, compute, options))
    return replace(report, findings=local + report.findings)


def _check_device(compute: Compute) -> Diagnosis:
    device = compute.device
    memory = gpu_memory(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    try:
        ones = torch.ones(_TEST_MATRIX_SIZE, _TEST_MATRIX_SIZE, device=device)
        if (ones @ ones).mean().item() != _TEST_MATRIX_SIZE:
            raise RuntimeError("a test matrix product was wrong")
    except RuntimeError as error:
        return Diagnosis("device", "problem", f"{name}: {error}. Fix its driver, or use --device cpu.")
    detail = f"{compute.threads} of {available_cores()} cores" if memory is None else format_size(memory)
    return Diagnosis("device", "ok", f"{name}, {detail}")


def _check_engine(device: torch.device, options: Options) -> Diagnosis:
    try:
        if should_use_vllm(options.engine, device, options.tensor_parallel):
            return Diagnosis("engine", "ok", f"vLLM {installed_vllm_version()}, which is not started here")
        if should_use_mlx(options.engine, device):
            return Diagnosis("engine", "ok", "MLX, which is not started here")
    except NodeError as error:
        return Diagnosis("engine", "problem", str(error))
    text = "transformers"
    extra = {"cuda": "vllm", "mps": "mlx"}.get(device.type)
    if extra and options.engine == "auto":
        text += f"; install the extra `{extra}` for an engine that is made for this GPU"
    return Diagnosis("engine", "ok", text)


def _check_disk(home: Path) -> Diagnosis:
    """Test that `home` can be written, or if it does not exist yet, its nearest parent that does."""
    try:
        existing = next(path for path in (home, *home.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(dir=existing):
            return Diagnosis("disk", "ok", f"{format_size(free_disk(home))} free for {home}")
    except OSError as error:
        return Diagnosis(
            "disk", "problem", f"{home} cannot be written: {error.strerror}. Name another --home."
        )


async def _check_swarm(
    connection: Connection, scratch: Folder, home: Path, compute: Compute, options: Options
) -> DoctorReport:
    """Run the tests that need the run's peers. The run's ledger goes into `scratch`."""
    discovery = connection.discovery
    activity = connection.activity
    activity.doing("looking for the swarm")
    await discovery.changed.until(
        lambda: discovery.neighbours or discovery.incompatible_peers, PROGRESS_TIMEOUT
    )
    if not discovery.neighbours:
        text = f"No peer of the run could be joined{connection.failure_details}."
        if not discovery.incompatible_peers:
            advice = invite_scope_warning(discovery.seeds) or "Ask the run's owner for a newer invite."
            text += f" The run may have ended, or its machines may be offline. {advice}"
        return DoctorReport([Diagnosis("swarm", "problem", text)])

    diagnoses = []
    name = description = None
    try:
        manifest = await asyncio.wait_for(connection.wait_for_manifest(activity), PROGRESS_TIMEOUT)
    except TimeoutError:
        diagnoses.append(Diagnosis("run", "problem", f"Gave up {activity.now.text}."))
    else:
        with scratch.add_run(manifest) as run:
            diagnoses.append(await _check_trainers(Node.attach(run, connection, activity)))
            diagnoses.append(await compute(_check_run_fits, run, home, compute, options))
            name = run.state.recipe.name
            description = run.state.recipe.description
    diagnoses.append(await _check_reachability(connection))
    diagnoses.append(_check_clock(discovery.clock_offset))
    return DoctorReport(diagnoses, name, description)


async def _check_trainers(node: Node) -> Diagnosis:
    """Read the ledger, and test that one of the run's trainers answers."""
    connection = node.connection
    if node.run.state.recipe.share:
        peers = len(connection.discovery.neighbours)
        return Diagnosis("swarm", "ok", f"a share run; {peers} peer(s) answer, and a learner needs none")
    connection.activity.doing("reading the ledger")
    try:
        while not await asyncio.wait_for(node.ledger_sync.pull_page_from_anyone(), PROGRESS_TIMEOUT):
            pass
    except TimeoutError:
        return Diagnosis("swarm", "problem", f"Gave up {connection.activity.now.text}.")
    if node.run.state.ended:
        text = f"the run ended at step {node.run.state.step}, so it has no work left"
        return Diagnosis("swarm", "warning", text)
    connection.discovery.refresh_soon()
    await connection.discovery.changed.until(node.connected_trainers, PROGRESS_TIMEOUT)
    connected = len(node.connected_trainers())
    state = node.run.state
    if not connected:
        text = f"No trainer can be reached{connection.failure_details}. A worker would wait."
        return Diagnosis(
            "swarm", "problem", f"The owner has paused the run. {text}" if state.paused else text
        )
    progress = f"step {format_progress(max(state.step, 0), state.recipe.training.steps)}"
    text = f"{progress}; {connected} of {len(state.trainers)} trainer(s) answer"
    if state.paused:
        return Diagnosis("swarm", "warning", f"paused by the owner, so a worker would wait; {text}")
    return Diagnosis("swarm", "ok", text)


def _check_run_fits(run: Run, home: Path, compute: Compute, options: Options) -> Diagnosis:
    """Test that the run's model can be built here, and fits this machine and the user's limits."""
    if run.state.recipe.share:
        return Diagnosis(
            "run", "ok", f"A learner's memory and disk depend on its own model. {ADDRESS_NOTICE}"
        )
    try:
        resources = WorkerResources.measure(run, compute, options)
    except NodeError as error:
        return Diagnosis("run", "problem", str(error))
    if reason := resources.shortfall(home):
        return Diagnosis("run", "problem", reason)
    return Diagnosis("run", "ok", " ".join(["It fits.", *resources.describe_costs(), ADDRESS_NOTICE]))


async def _check_reachability(connection: Connection) -> Diagnosis:
    discovery = connection.discovery
    connection.activity.doing("having peers dial this machine")
    await discovery.changed.until(lambda: discovery.mode in _REACHABILITY_TEXT, PROGRESS_TIMEOUT)
    await discovery.changed.until(lambda: discovery.mode is not Mode.OUTBOUND, _RELAY_TIMEOUT)
    verdict = "ok" if discovery.mode in (Mode.DIRECT, Mode.RELAYED) else "warning"
    return Diagnosis("reach", verdict, _REACHABILITY_TEXT.get(discovery.mode, "no peer could test it"))


def _check_clock(offset: float | None) -> Diagnosis:
    if advice := clock_advice(offset):
        return Diagnosis("clock", "warning", advice)
    bound = abs(offset or 0) + 0.5  # So that formatting rounds it up.
    return Diagnosis("clock", "ok", f"within {bound:.0f} s of its peers'")
