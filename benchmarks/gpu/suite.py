"""The checks in their order, and the child process that runs them. The quick and the essential come first."""

import faulthandler
import gc
import os
import platform
import signal
import sys
import traceback
from contextlib import suppress
from importlib import metadata

import torch

from benchmarks.gpu import (
    external_engines,
    families,
    generation,
    golden,
    growth,
    products,
    recovery,
    tolerances,
    training,
)
from benchmarks.gpu.bench import Bench, Weights
from benchmarks.gpu.outcome import Check, CheckFailed, Outcome, Skipped, Status
from benchmarks.gpu.peak import release_memory
from benchmarks.gpu.supervisor import CannotStart
from kit.families import FAMILIES
from rollswarm.node.errors import NodeError, describe_error
from rollswarm.node.policy.compute import Compute, default_threads, device_name, enable_determinism
from rollswarm.node.policy.loading import go_offline
from rollswarm.node.policy.memory import gpu_memory
from rollswarm.node.run.resources import format_size

_EXACT = (Weights.FLOAT32, Weights.COMPACT)
_WORKERS = (*_EXACT, Weights.FLOAT16)
_EXTERNAL = (Weights.FLOAT16, Weights.FLOAT32)
_ONE_PASS_SETUPS = (training.Setup.LORA, training.Setup.WHOLE_HOST_OPTIMIZER)
_LIBRARIES = ("torch", "transformers", "peft", "triton", "vllm", "mlx")


def _each(title, run, cases, **options):
    return [Check(f"{title}: {case}", run, (case,), **options) for case in cases]


CHECKS = [
    Check("Golden vectors: noise bits", golden.noise),
    Check("Golden vectors: tokens", golden.tokens),
    *_each("Hash, patch and undo", golden.patches, Weights),
    Check("AdamW against the CPU's", golden.optimizer_step),
    Check("No compiler: one-token prompts", families.one_token_prompts),
    *_each("Family", families.agrees_with_cpu, FAMILIES),
    *_each("Generation", generation.speed, _WORKERS),
    *_each("Verification's cost", generation.verification_cost, _EXACT),
    *_each("Worker's memory", generation.memory, _WORKERS),
    *_each("Device's proofs on the CPU", tolerances.verified_on_cpu, Weights),
    Check("CPU's proofs on the device", tolerances.verified_on_device),
    Check("bfloat16 under a CPU's calibration", tolerances.calibrated_on_cpu),
    *_each("Training step", training.speed, training.Setup),
    Check("Split products: error and speed", products.one_product),
    *_each("Split products: proofs", products.proofs, _EXACT),
    *_each("One-pass step", products.one_pass_step, _ONE_PASS_SETUPS),
    Check("Short packs: the same gradient bits", training.short_packs),
    *_each("Trainer's memory", training.memory, training.Setup),
    Check("Memory's growth: generating", growth.generating),
    Check("Memory's growth: training", growth.training),
    Check("Out of memory: generating", recovery.generating),
    Check("Out of memory: training", recovery.training),
    Check("No compiler: the checks above", families.nothing_compiled),
    *_each("MLX", external_engines.mlx, _EXTERNAL),
    *_each("vLLM", external_engines.vllm, _EXTERNAL, ends_process=True),
]


def serve(pipe, options):
    """Send the table's heading and the checks' names. Then run each check that is named on the pipe."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries must not print into the table.
    faulthandler.enable()
    try:
        checks = _select(options.only)
        bench = _prepare(options)
    except (CannotStart, NodeError) as error:
        pipe.send(CannotStart(str(error)))
        return
    pipe.send((_heading(bench.device), list(checks)))
    with suppress(EOFError):
        while True:
            check = checks[pipe.recv()]
            # A check that is stopped for its time shows where it was.
            faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
            outcome = _run(check, bench)
            faulthandler.unregister(signal.SIGTERM)
            pipe.send(outcome)


def _select(texts):
    checks = {
        check.name: check
        for check in CHECKS
        if not texts or any(text.lower() in check.name.lower() for text in texts)
    }
    if not checks:
        raise CannotStart("--only matches no check. They are:\n" + "\n".join(check.name for check in CHECKS))
    return checks


def _prepare(options):
    enable_determinism()  # Its setting for cuBLAS must be there before CUDA starts.
    go_offline()
    device = Compute(options.device).device
    if device.type == "cpu" and options.device != "cpu":
        raise CannotStart(
            f"These checks need a GPU, and torch {torch.__version__} finds neither CUDA nor MPS here. "
            "To try the script itself at tiny sizes, give it --device cpu."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    is_tiny = options.tiny or device.type == "cpu"
    torch.set_num_threads(1 if is_tiny else default_threads())
    bench = Bench.of(device, is_tiny)
    gc.freeze()  # So that collecting garbage between measurements does not walk through the libraries.
    return bench


def _heading(device):
    name = device_name(device)
    if memory := gpu_memory(device):
        name += f", {format_size(memory)}"
    versions = [f"Python {platform.python_version()}"]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    if device.type == "cuda":
        versions.append(f"CUDA {torch.version.cuda}")
    host = f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} CPU thread(s)"
    return f"### {name}\n\n{', '.join(versions)}. {host}."


def _run(check, bench):
    torch.use_deterministic_algorithms(False)  # As in a worker. The checks of training turn it on.
    try:
        status, text = Status.OK, check.run(bench, *check.arguments)
        bench.synchronize()
    except Skipped as reason:
        return Outcome(Status.SKIPPED, str(reason))
    except Exception as error:
        print(f"\n{check.name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        status = Status.FAILED
        text = str(error) if isinstance(error, CheckFailed) else describe_error(error)
    return Outcome(status, text, ends_process=check.ends_process or not _still_works(bench.device))


def _still_works(device):
    """Free what the last check left on the device, and return whether the device still computes."""
    try:
        release_memory(device)
        return torch.ones(2, device=device).sum().item() == 2
    except Exception:
        return False
