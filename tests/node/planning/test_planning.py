import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kit import shapes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError
from rollswarm.node.commands import demo
from rollswarm.node.commands.check import dry_run
from rollswarm.node.commands.estimate import estimate_run
from rollswarm.node.commands.train import train
from rollswarm.node.config.run_config import RunConfig
from rollswarm.node.config.settings import read_settings
from rollswarm.node.peer.options import Options
from rollswarm.node.planning import machine as machine_module
from rollswarm.node.planning.footprint import Workload
from rollswarm.node.planning.machine import Machine
from rollswarm.node.planning.refusal import LeastNeed
from rollswarm.node.planning.sharing import SharedMachine
from rollswarm.node.policy.shape import ModelShape
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.resources import ResourceLimits

GB = 10**9
CPU = torch.device("cpu")
LONG = Workload(completion_tokens=2048)
shape_of = cache(shapes.shape_of)


def card(gigabytes, host=64):
    return Machine("cuda", gigabytes * GB, host * GB, "the GPU has")


@pytest.mark.parametrize(
    ("name", "lora", "gigabytes", "trainers", "workers"),
    [
        ("SmolLM2-135M", False, 6, 1, 2),
        ("Qwen3-4B", True, 12, 0, 1),
        ("Qwen3-4B", True, 24, 1, 1),
        ("Qwen3-8B", True, 24, 1, 0),
        ("Qwen3-1.7B", False, 24, 1, 0),
    ],
)
def test_common_models_fit_common_cards_and_not_one_of_half_the_size(
    name, lora, gigabytes, trainers, workers
):
    need = LeastNeed(card(gigabytes), shape_of(name, lora), LONG, trainers, workers)
    assert need.fits and not need.shortfall()
    assert not replace(need, machine=card(gigabytes / 2)).fits


def test_a_shape_counts_what_the_model_has():
    shape = shape_of("Qwen3-4B", True)
    assert (shape.weights, shape.adapter) == (4_022_468_096, 33_030_144)
    assert shape.cache_per_token == 36 * 2 * 8 * 128


def test_a_trainer_saves_memory_only_as_far_as_its_card_requires():
    plans = [card(size).plan_trainer(shape_of("Qwen3-1.7B", False), LONG) for size in (80, 40, 26, 17)]
    choices = [(plan.compact, plan.host_optimizer) for plan in plans]
    assert choices == [(False, False), (True, False), (False, True), (True, True)]


def test_the_cache_takes_what_a_card_has_spare_and_no_more():
    shape = shape_of("Qwen3-0.6B", False)
    caches = []
    for machine in map(card, (4, 8, 16, 24)):
        plan = machine.plan_worker(shape, LONG)
        assert 0.8 < machine.need(machine.footprints(shape, LONG).worker(plan)) / machine.capacity <= 1
        caches.append(plan.cache_bytes)
    assert caches == sorted(set(caches))


def test_a_laptop_keeps_most_of_its_memory_for_its_owner():
    laptop = Machine("cpu", 32 * GB, 32 * GB)
    assert not laptop.plan_worker(shape_of("SmolLM2-135M", False), LONG).compact
    plan = laptop.plan_worker(shape := shape_of("Qwen3-4B", True), LONG)
    assert plan.compact and laptop.need(laptop.footprints(shape, LONG).worker(plan)) < 16 * GB
    assert replace(laptop, kind="mps").plan_trainer(shape, LONG).host_optimizer


def test_a_cpu_trainer_keeps_a_whole_group_of_a_small_model_within_a_quarter_of_its_memory():
    shape, workload = shape_of("SmolLM2-135M", False), Workload(completion_tokens=256, prompt_tokens=100)
    plan = Machine("cpu", 16 * GB, 16 * GB).plan_trainer(shape, workload)
    assert plan.graph_bytes(shape, workload.group_tokens, recompute=False) <= plan.activation_bytes <= 4 * GB


def test_kept_activations_stop_well_short_of_a_limit_on_host_memory():
    shape, capped = shape_of("SmolLM2-135M", False), Machine("cpu", 10 * GB, 32 * GB)
    plan = capped.plan_trainer(shape, LONG)
    least = capped.footprints(shape, LONG).trainer(replace(plan, cache_bytes=0, activation_bytes=0))
    assert 8 * GB < capped.need(least) + plan.activation_bytes < 9 * GB


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("gigabytes", [36, 48, 80])
def test_a_trainer_and_its_local_workers_each_fit_their_part_of_a_card(gigabytes, workers):
    sizes = shape_of("Qwen3-4B", True), LONG
    shared = SharedMachine(card(gigabytes), card(gigabytes), workers)
    trainer = shared.trainer_part(*sizes)
    worker = replace(trainer, capacity=shared.worker_limits(*sizes).memory_share)
    assert trainer.capacity + workers * worker.capacity <= gigabytes * GB
    assert trainer.fits(trainer.footprints(*sizes).trainer(shared.plan_trainer(*sizes)))
    assert worker.fits(worker.footprints(*sizes).worker(worker.plan_worker(*sizes)))


def test_local_workers_get_what_a_limit_on_the_trainer_leaves():
    shared = SharedMachine(card(80), card(20), workers=2)
    assert shared.worker_limits(shape_of("Qwen3-4B", True), LONG).memory_share == 30 * GB


def test_a_refusal_names_only_changes_that_would_fit():
    need = LeastNeed(card(16), shape_of("Qwen3-4B", False), LONG, workers=1)
    text = need.shortfall()
    assert "the GPU has 16 GB" in text and "a [lora] section and --workers 0" in text
    assert "max_tokens" not in text and "other machines" not in text
    assert 0.6 < float(re.search(r"about ([\d.]+)B", text)[1]) < 1.7

    too_long = LeastNeed(card(12), shape_of("Qwen3-1.7B", True), Workload(completion_tokens=32_000))
    tokens = int(re.search(r"max_tokens = (\d+)", too_long.shortfall())[1])
    assert replace(too_long, workload=Workload(completion_tokens=tokens)).fits
    assert "host memory" in LeastNeed(card(24, host=16), shape_of("Qwen3-1.7B", False), LONG).shortfall()


def test_a_machine_names_the_limit_that_is_in_the_way():
    def shortfall(**caps):
        machine = Machine.of(CPU, ResourceLimits(**caps))
        return LeastNeed(machine, shape_of("SmolLM2-135M", False), LONG, trainers=0, workers=1).shortfall()

    assert not shortfall(gpu_memory=1)
    assert "--max-memory allows 1 GB" in shortfall(memory=GB)


@pytest.fixture
def config_alone(tmp_path, monkeypatch):
    """A run file whose model of 8B has a config and nothing else, on a machine of 16 GB."""
    monkeypatch.setattr(machine_module, "total_memory", lambda: 16 * GB)
    shapes.config_of("Qwen3-8B").save_pretrained(tmp_path / "model")
    return write_run(tmp_path, "model", tasks={"source": "missing.jsonl"}, sampling={"max_tokens": 2048})


async def test_train_and_check_refuse_before_they_read_weights_or_tasks(config_alone, tmp_path):
    refusal = r"A trainer .*takes at least .* this machine has 16 GB.* a model of about"
    with pytest.raises(NodeError, match=refusal):
        await train(
            read_settings(config_alone), tmp_path, tmp_path / "run", Options(device="cpu"), Activity()
        )
    with pytest.raises(NodeError, match=refusal):
        dry_run(RunConfig(config_alone), 1, CPU, Activity())
    assert not (tmp_path / "run").exists()


def test_an_estimate_needs_only_the_config(config_alone, tmp_path):
    result = estimate_run(read_settings(config_alone), tmp_path, CPU, prompt_tokens=512)
    worker, trainer, both = result.roles
    assert result.weights == 8_190_735_360 and "this machine has 16 GB" in str(result)
    assert 2 * result.weights == worker.first_download < worker.gpu_memory < 2.4 * result.weights
    assert trainer.cpu_memory > 18 * result.weights and trainer.disk > 24 * result.weights
    assert both.gpu_memory == worker.gpu_memory + trainer.gpu_memory
    assert trainer.download_per_step == 8 * 6 * 4 * 2048


@pytest.mark.parametrize(
    ("gigabytes", "named", "chosen"), [(2, "auto", "cpu"), (6, "auto", "auto"), (2, "cuda", "cuda")]
)
async def test_the_demo_leaves_a_gpu_that_is_too_small_unless_it_was_named(
    tmp_path, monkeypatch, gigabytes, named, chosen
):
    devices = []

    async def record_device(_settings, _folder, _home, options, *_, **__):
        devices.append(options.device)

    monkeypatch.setattr(demo, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(machine_module, "free_gpu_memory", lambda device: gigabytes * GB)
    monkeypatch.setattr(demo, "read_shape", lambda *_: shape_of("SmolLM2-135M", False))
    monkeypatch.setattr(demo, "train", record_device)
    monkeypatch.setattr(demo, "_read_result", lambda folder: None)
    await demo.run_joint_demo(tmp_path, 1, Options(device=named), Activity())
    assert devices == [chosen]


@pytest.mark.parametrize(
    ("changes", "prompt_tokens", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, None, "is quantized"),
        ({"max_position_embeddings": 2048}, None, "exceed the model's context of 2,048"),
        ({}, 31_000, "Prompts of 31,000 tokens and"),
    ],
)
def test_an_estimate_refuses_a_run_that_could_not_start(
    config_alone, tmp_path, changes, prompt_tokens, cause
):
    shapes.config_of("Qwen3-0.6B", **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(NodeError, match=cause):
        estimate_run(read_settings(config_alone), tmp_path, CPU, prompt_tokens)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma4_text", {}),  # Its layers have heads of different widths.
        ("mamba", {"num_attention_heads": 1000}),
        ("gpt2", {"head_dim": 10**400, "num_experts_per_tok": 10**400}),
    ],
)
def test_any_config_that_builds_has_a_plan(model_type, changes):
    with torch.device("meta"):
        shape = ModelShape.of(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **changes)))
    assert card(80).plan_worker(shape, LONG).cache_bytes > 0
    assert LeastNeed(card(0.5), shape, LONG).shortfall()


def test_a_trainer_and_a_worker_plan_for_the_runs_own_long_prompts(tmp_path, model_folder):
    run_file = write_run(tmp_path, model_folder, tasks={"system": "x" * 900})
    machine = ReferenceTrainer(run_file, tmp_path / "home")
    assert machine.context.workload.prompt_tokens > 900
    assert Workload.of_run(machine.run, machine.context.policy.shape).prompt_tokens > 900
