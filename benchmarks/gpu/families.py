"""Each model family at a tiny size: it must compute as on the CPU, and without compiling a kernel."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.common import CPU
from benchmarks.gpu.bench import Weights, groups_of, jobs_of, plan_for
from benchmarks.gpu.outcome import require
from benchmarks.gpu.random_model import FamilyModel
from benchmarks.gpu.tolerances import require_accepted
from benchmarks.gpu.training import gradient_error
from kit.families import FAMILIES
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.gradient import MicroBatchConfig, compute_gradient
from rollswarm.node.planning.footprint import Workload
from rollswarm.node.policy.compute import enable_determinism
from rollswarm.verify import Tolerance

_WORKLOAD = Workload(completion_tokens=6, prompt_tokens=12, group_size=2, groups_per_step=2)
_ONE_TOKEN = Workload(completion_tokens=2, prompt_tokens=1, group_size=1, groups_per_step=1)
_MOST_GRADIENT_ERROR = 1e-3


def agrees_with_cpu(bench, family):
    model = FamilyModel(family)
    on_cpu = model.policy(CPU, plan_for(Weights.FLOAT32))
    cpu_packer = Packer(on_cpu)
    decoder = TransformersEngine(on_cpu).decoder
    jobs = jobs_of(model, _WORKLOAD)
    policies = {weights: model.policy(bench.device, plan_for(weights), weights.dtype) for weights in Weights}
    proofs = {}
    for weights, policy in policies.items():
        engine = TransformersEngine(policy)
        require(
            engine.decoder is decoder, f"{weights} gets {engine.decoder.__name__}, not {decoder.__name__}"
        )
        proofs[weights] = engine.generate(jobs)
    require_accepted(cpu_packer, jobs, proofs[Weights.COMPACT], Tolerance())
    measured = require_accepted(cpu_packer, jobs, proofs[Weights.FLOAT32], Tolerance())

    enable_determinism()
    groups = groups_of(model, _WORKLOAD)
    expected = compute_gradient(cpu_packer, groups)
    errors = []
    # Gradient checkpointing repeats the forward pass where CUDA refuses any nondeterministic kernel.
    for weights, recompute in ((Weights.FLOAT32, False), (Weights.COMPACT, True)):
        packer = Packer(policies[weights])
        require(packer.can_pack == cpu_packer.can_pack, f"{weights} is not packed as on the CPU", measured)
        gradient = compute_gradient(packer, groups, micro_batching=MicroBatchConfig(recompute=recompute))
        errors.append(gradient_error(gradient, expected))
    measured = f"{decoder.__name__}; gradient error {max(errors):.1e}; {measured}"
    require(all(error <= _MOST_GRADIENT_ERROR for error in errors), "the gradient differs", measured)
    return measured


def one_token_prompts(bench):
    """Generate where a product could have a single key, with no C compiler and an empty Triton cache."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, CC=str(Path(folder, "no-compiler"))):
            for family in FAMILIES:
                model = FamilyModel(family)
                policy = model.policy(bench.device, plan_for(Weights.COMPACT))
                for weights in (Weights.COMPACT, Weights.BFLOAT16):
                    policy.cast(weights.dtype)
                    TransformersEngine(policy).generate(jobs_of(model, _ONE_TOKEN))
        require(not any(Path(folder).iterdir()), "Triton wrote to its cache")
    return f"{len(FAMILIES)} families in float32 and bfloat16; {nothing_compiled(bench)}"


def nothing_compiled(bench):
    """Check that torch has loaded none of the kernels that it compiles on their first use.

    Whether `triton` has been imported says nothing, since torch imports it to see whether it is there.
    """
    native_modules = [name for name in list(sys.modules) if name.startswith("torch._native.ops.")]
    loaded = [name for name in native_modules if name.endswith("_kernels")]
    require(not loaded, f"torch loaded {', '.join(loaded)}")
    return "torch loaded no kernel that needs compiling"
