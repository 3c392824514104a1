"""What fits on common GPUs, by `rollswarm estimate`, and whether that holds on an imitated card.

For the check, a case is shrunk: each width, the vocabulary, each length and each block size by SCALE. Every
large tensor then shrinks by SCALE squared, and so does the card. The real code plans for that card,
generates, verifies and trains on it, and must never run out of memory.

The imitated card counts tensors exactly. It has no CUDA context and no fragmentation, so it gets only the
part of the real card that the estimate leaves to tensors.
"""

import gc
import multiprocessing
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import heading, parser, row
from kit import devices
from kit.models import job, update_policy
from kit.one_pass import one_pass_gradient
from kit.shapes import SHAPES, config_of, shape_of
from rollswarm.node.commands.estimate import least_memory
from rollswarm.node.inference import attention, decoders, packing, tree_attention
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.optim.backend import SingleDevice
from rollswarm.node.planning import footprint, machine
from rollswarm.node.planning.footprint import Workload
from rollswarm.node.planning.machine import FRAGMENTATION, Machine
from rollswarm.node.planning.sharing import SharedMachine
from rollswarm.node.policy import adapter, compact, memory_plan, model, products
from rollswarm.node.policy.memory_plan import PassSizes
from rollswarm.node.policy.placement import allocate, parameters_on_meta_device
from rollswarm.node.policy.shape import ModelShape
from rollswarm.node.recipe import Lora, Training
from rollswarm.node.records import Completion, Group, Slot, pack_ids
from rollswarm.node.rollouts.verification import collect_evidence

GB = 10**9
WORKLOAD = Workload(completion_tokens=2048)
HOST_MEMORY = 64 * GB


class Case(NamedTuple):
    label: str
    model: str
    lora: bool
    card_gb: int
    trainers: int = 1
    workers: int = 0


CASES = (
    Case("the demo's trainer and 2 workers", "SmolLM2-135M", False, 6, workers=2),
    Case("a worker", "Qwen3-4B", True, 12, trainers=0, workers=1),
    Case("a LoRA trainer and a local worker", "Qwen3-4B", True, 24, workers=1),
    Case("a LoRA trainer", "Qwen3-8B", True, 24),
    Case("a whole-model trainer", "Qwen3-1.7B", False, 24),
)


def fit(shape, workload, case, card, role):
    """Return a role's plan, its footprint, and the bytes of the card that its tensors may take."""
    shared = SharedMachine(card, card, case.workers)
    footprints = card.footprints(shape, workload)
    if role == "trainer":
        part = shared.trainer_part(shape, workload)
        plan = part.plan_trainer(shape, workload)
        tensors = footprints.trainer(plan)
    else:
        part = replace(card, capacity=shared.worker_bytes(shape, workload)) if case.trainers else card
        plan = part.plan_worker(shape, workload)
        tensors = footprints.worker(plan)
    return plan, tensors, int((part.capacity - machine.CUDA_CONTEXT) / FRAGMENTATION)


def shrink_constants(scale):
    """Shrink the sizes that the code fixes, for as long as this process lasts."""
    area = scale**2
    products.CONVERTED_VALUES["gpu"] //= area
    model._TRANSFER_CHUNK_SIZE //= area
    machine.CUDA_CONTEXT //= area
    lengths = (
        "PREFILL_CHUNK",
        "MIN_CACHE_TOKENS",
        "LARGE_BLOCK",
        "NO_GRAD_PACK_TOKENS",
        "MIN_GROUP_PACK_TOKENS",
    )
    for module in (attention, decoders, tree_attention, packing, footprint, memory_plan):
        for name in vars(module).keys() & lengths:
            setattr(module, name, getattr(module, name) // scale)
    for name in ("LARGE_GPU_PASSES", "SMALL_GPU_PASSES"):
        pack, prefill, chunk = astuple(getattr(machine, name))
        setattr(machine, name, PassSizes(pack // scale, prefill // scale, chunk // area))


def shrunk_model(case, scale):
    """Return the case's model without memory, `scale` times narrower."""
    widths = ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
    config = config_of(case.model, **{name: SHAPES[case.model][name] // scale for name in widths})
    with parameters_on_meta_device():
        built = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    built.tie_weights()
    if case.lora:
        adapter.attach(built, Lora(rank=Lora().rank // scale))
    return built


def random_policy(built, plan, device):
    allocate(built, device, compact=plan.compact)
    for weight in built.parameters():
        compact.stored(weight).copy_(0.02 * torch.randn(weight.shape) + (weight.ndim == 1))
    policy = model.Policy(built, plan)
    policy.base_hash = bytes(32)
    return policy


def measure(case, role, scale):
    """Return a shrunk case's plan, its estimate and peak scaled back up, and how often memory ran out."""
    shrink_constants(scale)
    area = scale**2
    tokens = WORKLOAD.completion_tokens // scale
    workload = Workload(tokens, WORKLOAD.prompt_tokens // scale)
    built = shrunk_model(case, scale)
    small_card = Machine("cuda", case.card_gb * GB // area, HOST_MEMORY)
    plan, estimate, capacity = fit(ModelShape.of(built), workload, case, small_card, role)
    card = devices.install(capacity)
    policy = random_policy(built, plan, card.device)

    def jobs(count, rows):
        prompts = torch.randint(policy.vocab_size, (count, WORKLOAD.prompt_tokens // scale)).tolist()
        return [
            job(prompt, name=name, rows=rows, limit=tokens, stop_ids=())
            for name, prompt in enumerate(prompts)
        ]

    engine = TransformersEngine(policy)
    if role == "worker":
        one_batch = -(-engine.rows_at_once(tokens) // WORKLOAD.group_size)
        next(engine.stream(deque(jobs(one_batch, WORKLOAD.group_size)), lambda *_: None))
    else:
        backend = SingleDevice(policy)
        optimizer, packer = backend.new_optimizer(seed=0), backend.new_packer()
        [task] = jobs(1, WORKLOAD.group_size)
        sampled = torch.randint(policy.vocab_size, (WORKLOAD.group_size, tokens)).tolist()
        answer = [Completion(tokens=pack_ids(ids), proof=bytes(4 * tokens)) for ids in sampled]
        verified = collect_evidence(packer, task, answer)
        rollouts = [
            rollout.model_copy(update={"reward": index}) for index, (_, rollout) in enumerate(verified)
        ]
        slots = [Slot(step=1, index=index, task=0, nonce=bytes(32), version=0) for index in range(2)]
        groups = [Group(slot=slot, temperature=1.0, rollouts=tuple(rollouts)) for slot in slots]
        gradient = one_pass_gradient(packer, groups)
        update_policy(policy, optimizer.step(gradient, Training(), 1))
        gc.collect()
        # This card sends a gradient to the host. CUDA keeps it, and may still hold it during an evaluation.
        held_gradient = [tensor.to(card.device) for tensor in gradient.sums.values()]
        next(engine.stream(deque(jobs(WORKLOAD.eval_tasks, 1)), lambda *_: None))
        del held_gradient
    return plan, estimate.device * area, card.peak * area, card.out_of_memory_errors


def print_estimates():
    heading("Model", "Worker", "LoRA trainer", "with a worker", "Whole-model trainer", "its host memory")
    for name in SHAPES:
        if "shaped" not in name:
            whole, lora = shape_of(name), shape_of(name, lora=True)
            roles = ((lora, 0, 1), (lora, 1, 0), (lora, 1, 1))
            sizes = [least_memory("cuda", shape, WORKLOAD, *counts).device for shape, *counts in roles]
            sizes += least_memory("cuda", whole, WORKLOAD, trainers=1, workers=0)
            row(name, *(f"{size / GB:.1f}" for size in sizes))


def main():
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    arguments.add_argument("--scale", type=int, choices=[4, 8, 16], default=8)
    scale = arguments.parse_args().scale
    print_estimates()
    heading("Case", "Card", "Least", "Process", "Its plan", "Estimated tensors", "Measured", "Out of memory")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in CASES:
            least, _ = least_memory(
                "cuda", shape_of(case.model, case.lora), WORKLOAD, case.trainers, case.workers
            )
            for role in ["trainer"] * case.trainers + ["worker"] * bool(case.workers):
                plan, estimate, peak, errors = pool.submit(measure, case, role, scale).result()
                sizes = (f"{size / GB:.1f} GB" for size in (estimate, peak))
                choices = " and ".join(plan.choices) or "all in float32"
                row(
                    f"{case.model}: {case.label}",
                    f"{case.card_gb} GB",
                    f"{least / GB:.1f} GB",
                    role,
                    choices,
                    *sizes,
                    errors,
                )


if __name__ == "__main__":
    main()
