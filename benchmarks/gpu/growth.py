"""Memory beyond the weights must grow in proportion to a rollout's length, and not to its square."""

import itertools

from benchmarks.gpu.bench import Weights, groups_of, jobs_of, plan_for
from benchmarks.gpu.outcome import require
from benchmarks.gpu.peak import measure_peak, require_gpu
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.gradient import MicroBatchConfig, compute_gradient
from rollswarm.node.planning.footprint import Workload
from rollswarm.node.policy.compute import enable_determinism
from rollswarm.node.run.resources import format_size

_MOST_GROWTH = 2.3
_LAYERS = 4
"""With few layers, what one layer's attention takes is not hidden by what all of them keep."""
_COMPLETION_TOKENS = 8
_WARM_UP_TOKENS = 32
_LEAST_TOKENS = 512
"""Over the first few chunks of a prefill, its scores still grow faster than the length."""


def generating(bench):
    require_gpu(bench.device)
    model = bench.sizes.model.with_layers(_LAYERS)
    engine = TransformersEngine(model.policy(bench.device, plan_for(Weights.COMPACT)))
    return _measure(bench, model, lambda workload: engine.generate(jobs_of(model, workload)))


def training(bench):
    require_gpu(bench.device)
    enable_determinism()
    model = bench.sizes.model.with_layers(_LAYERS)
    packer = Packer(model.policy(bench.device, plan_for(Weights.COMPACT), lora=True))
    micro_batching = MicroBatchConfig(recompute=True)

    def train(workload):
        compute_gradient(packer, groups_of(model, workload), micro_batching=micro_batching)

    return _measure(bench, model, train)


def _measure(bench, model, work):
    def peak_at(length):
        workload = Workload(_COMPLETION_TOKENS, length - _COMPLETION_TOKENS, group_size=2, groups_per_step=1)
        with measure_peak(bench.device) as peak:
            work(workload)
        return peak.allocated

    peak_at(_WARM_UP_TOKENS)
    middle = max(bench.sizes.long_tokens, 2 * _LEAST_TOKENS)
    peaks = {length: peak_at(length) for length in (middle // 2, middle, 2 * middle)}
    factors = [longer / shorter for shorter, longer in itertools.pairwise(peaks.values())]
    sizes = ", ".join(f"{format_size(size)} at {length:,}" for length, size in peaks.items())
    measured = f"{model}: {sizes} tokens; {' and '.join(f'{factor:.2f}' for factor in factors)} times"
    require(max(factors) <= _MOST_GROWTH, f"a doubling takes over {_MOST_GROWTH} times as much", measured)
    return measured
