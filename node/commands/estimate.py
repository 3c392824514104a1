"""`rollswarm estimate`: the memory, disk and traffic of each role, from the model's config alone."""

from dataclasses import replace
from pathlib import Path

import torch

from ..config.settings import Settings
from ..errors import NodeError
from ..optim.checkpoint import KEPT_CHECKPOINTS
from ..planning.footprint import ASSUMED_PROMPT_TOKENS, Workload
from ..planning.machine import Machine, MachineKind
from ..planning.refusal import LeastNeed, Sizes
from ..planning.sharing import SharedMachine
from ..policy.loading import quiet_libraries, read_shape
from ..policy.shape import ModelShape
from ..report.activity import Activity
from ..report.estimate_result import EstimateResult, RoleEstimate
from ..run.resources import LEDGER_DISK, TYPICAL_PATCH_SHARE, ResourceEstimate
from ..training.storage import TOKEN_BYTES

_UNLIMITED = 1 << 60
_ANSWER_BYTES_PER_TOKEN = 8
"""A token's id and its logit."""
_ID_BYTES = 4
_SNAPSHOTS_KEPT = 2


def estimate_run(
    settings: Settings, folder: Path, device: torch.device, prompt_tokens: int | None
) -> EstimateResult:
    """Estimate a run file's needs, and say how it would run on this machine. `folder` holds the run file."""
    quiet_libraries()
    shape = read_shape(settings.model, settings.lora, folder)
    workload = Workload.of(settings, shape, prompt_tokens or ASSUMED_PROMPT_TOKENS)
    max_tokens = max(workload.completion_tokens, settings.sampling.max_tokens)
    if max_tokens + (prompt_tokens or 1) > shape.context:
        prompts = f"Prompts of {prompt_tokens:,} tokens" if prompt_tokens else "A prompt"
        raise NodeError(
            f"{prompts} and sampling.max_tokens = {max_tokens} exceed the model's context of "
            f"{shape.context:,}."
        )
    machine = Machine.of(device)
    workers = int(settings.mode == "joint")
    return EstimateResult(
        model=settings.model.name,
        weights=shape.weights,
        adapter_weights=shape.adapter,
        prompt_tokens=workload.prompt_tokens,
        completion_tokens=workload.completion_tokens,
        steps=settings.training.steps,
        roles=_estimate_roles(settings, shape, workload, machine),
        device=str(device),
        shortfall=LeastNeed(machine, shape, workload, workers=workers).shortfall() or None,
        choices=SharedMachine(machine, machine, workers).plan_trainer(shape, workload).choices,
    )


def require_new_run_fits(
    settings: Settings, folder: Path, machine: SharedMachine, activity: Activity
) -> None:
    """Raise NodeError unless a new run fits the machine. It reads only the model's config."""
    activity.doing("checking that the model fits")
    shape = read_shape(settings.model, settings.lora, folder)
    workload = Workload.of(settings, shape)
    together = LeastNeed(machine.whole, shape, workload, workers=machine.workers)
    if shortfall := together.shortfall() or LeastNeed(machine.limited, shape, workload).shortfall():
        raise NodeError(shortfall)


def least_memory(
    kind: MachineKind, shape: ModelShape, workload: Workload, trainers: int, workers: int
) -> Sizes:
    """Return the least memory of a device of this kind, and of its host, for so many trainers and workers."""
    machine = Machine(kind, _UNLIMITED, _UNLIMITED)
    return LeastNeed(machine, shape, workload, trainers, workers).sizes


def memory_on(machine: Machine, shape: ModelShape, workload: Workload, trainers: int, workers: int) -> int:
    """Return the memory that a trainer and its local workers, or a lone worker, take on a machine."""
    footprints = machine.footprints(shape, workload)
    if not trainers:
        return machine.need(footprints.worker(machine.plan_worker(shape, workload)))
    shared = SharedMachine(machine, machine, workers)
    worker_part = replace(machine, capacity=shared.worker_bytes(shape, workload))
    for_workers = workers * memory_on(worker_part, shape, workload, trainers=0, workers=1)
    return machine.need(footprints.trainer(shared.plan_trainer(shape, workload))) + for_workers


def _estimate_roles(
    settings: Settings, shape: ModelShape, workload: Workload, machine: Machine
) -> list[RoleEstimate]:
    sizes = ResourceEstimate(model=2 * shape.weights, tokenizer=0, adapter=4 * shape.adapter)
    patch = sizes.adapter or int(TYPICAL_PATCH_SHARE * sizes.model)
    rows = workload.groups_per_step * workload.group_size
    answers = _ANSWER_BYTES_PER_TOKEN * rows * workload.completion_tokens
    leases = _ID_BYTES * rows * workload.prompt_tokens
    training = settings.training
    history = training.steps * (patch + TOKEN_BYTES * rows * workload.completion_tokens)
    snapshots = min(training.steps // training.snapshot_every, _SNAPSHOTS_KEPT) * sizes.version
    trainer_disk = sizes.model + snapshots + (KEPT_CHECKPOINTS + 1) * sizes.checkpoint + history

    def role(name: str, trainers: int, workers: int, disk: int, received: int, sent: int) -> RoleEstimate:
        gpu, host = least_memory("cuda", shape, workload, trainers, workers)
        cpu = least_memory("cpu", shape, workload, trainers, workers).host
        fits = LeastNeed(machine, shape, workload, trainers, workers).fits
        here = memory_on(machine, shape, workload, trainers, workers) if fits else None
        return RoleEstimate(
            name,
            gpu,
            host,
            cpu,
            here,
            disk,
            sizes.model + sizes.adapter,
            received,
            sent,
        )

    if settings.mode == "share":
        return [role("learner", 1, 0, trainer_disk, received=patch + answers, sent=patch + answers)]
    worker_disk = min(sizes.shards, sizes.model + snapshots + training.steps * patch) + LEDGER_DISK
    trainer = role("trainer", 1, 0, trainer_disk, received=answers, sent=patch + leases)
    both = role(
        "trainer with a local worker", 1, 1, trainer_disk + worker_disk, received=answers, sent=patch + leases
    )
    return [role("worker", 0, 1, worker_disk, received=patch + leases, sent=patch + answers), trainer, both]
