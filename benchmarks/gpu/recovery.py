"""Work must go on, with the same result, after the device's own allocator has refused it memory."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.gpu.bench import Weights, groups_of, jobs_of, plan_for
from benchmarks.gpu.generation import VERIFIED_GROUPS
from benchmarks.gpu.outcome import require
from benchmarks.gpu.peak import measure_peak, release_memory, require_gpu, reserved_memory
from benchmarks.gpu.tolerances import require_accepted
from benchmarks.gpu.training import gradient_error
from rollswarm.node.inference import engine, packing
from rollswarm.node.optim.gradient import MicroBatchConfig, compute_gradient
from rollswarm.node.policy.compute import enable_determinism
from rollswarm.node.policy.memory import CUDA_CONTEXT, is_out_of_memory, limit_gpu_memory
from rollswarm.node.run.resources import format_size
from rollswarm.verify import Tolerance

_MOST_GROUPS = 8
_ROOM_FOR_CHECKPOINTING = 1.2
"""A pass is left so many times what it takes with gradient checkpointing."""
_MOST_GRADIENT_ERROR = 1e-3


def generating(bench):
    require_gpu(bench.device)
    model, workload = bench.sizes.model, bench.sizes.generating
    workload = replace(workload, groups_per_step=min(workload.groups_per_step, _MOST_GROUPS))
    policy = bench.worker_policy(model, Weights.COMPACT, workload)
    jobs = jobs_of(model, workload)
    one_row = replace(workload, completion_tokens=2, group_size=1, groups_per_step=1)
    with measure_peak(bench.device) as least:
        engine.TransformersEngine(policy).generate(jobs_of(model, one_row))
    with measure_peak(bench.device) as most:
        engine.TransformersEngine(policy).generate(jobs)
    room = (least.reserved + most.reserved) // 2
    with _leaving(bench.device, room, engine) as errors:
        answers = engine.TransformersEngine(policy).generate(jobs)
    verified = slice(VERIFIED_GROUPS)
    measured = require_accepted(packing.Packer(policy), jobs[verified], answers[verified], Tolerance())
    return f"{_describe(errors, room)}; {measured}"


def training(bench):
    require_gpu(bench.device)
    enable_determinism()
    model = bench.sizes.model
    policy = model.policy(bench.device, plan_for(Weights.COMPACT), lora=True)
    groups = groups_of(model, replace(bench.sizes.training, groups_per_step=1))
    checkpointing = MicroBatchConfig(recompute=True)
    with measure_peak(bench.device) as peak:
        expected = compute_gradient(packing.Packer(policy), groups, micro_batching=checkpointing)
    room = int(_ROOM_FOR_CHECKPOINTING * peak.reserved)
    with _leaving(bench.device, room, packing) as errors:
        gradient = compute_gradient(packing.Packer(policy), groups)
    error = gradient_error(gradient, expected)
    measured = f"{_describe(errors, room)}; gradient error {error:.1e}"
    require(error <= _MOST_GRADIENT_ERROR, "the gradient differs", measured)
    return measured


@contextmanager
def _leaving(device, room, module):
    """Leave the process `room` more bytes, as --max-gpu-memory does. Yield the errors that `module` meets."""
    errors = []

    def record(error):
        errors.append(type(error))  # The error itself would keep the failed pass's tensors.
        return is_out_of_memory(error)

    release_memory(device)
    context = CUDA_CONTEXT if device.type == "cuda" else 0
    limit_gpu_memory(device, reserved_memory(device) + room + context)
    try:
        with mock.patch.object(module, "is_out_of_memory", record):
            yield errors
    finally:
        torch.get_device_module(device).set_per_process_memory_fraction(1.0)


def _describe(errors, room):
    require(errors, f"memory did not run out with {format_size(room)} of room, so nothing was tested")
    return f"recovered from {len(errors)} error(s) with {format_size(room)} of room"
