import json
import statistics
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from kit.families import family_model, save_family_model
from kit.models import ARCHITECTURES, job, save_tiny_model, tiny_model
from kit.nodes import TESTS
from kit.reference_trainer import CPU, ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError
from rollswarm.node.commands.audit import audit
from rollswarm.node.config.settings import LoraSettings, ModelSettings
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.selfcheck import NumericsCheck
from rollswarm.node.owner.orders import prepare_amendment
from rollswarm.node.policy import adapter
from rollswarm.node.policy.compute import Compute
from rollswarm.node.policy.export import export
from rollswarm.node.policy.loading import (
    build_policy,
    import_from_hub_cache,
    import_model,
    load_initial_weights,
)
from rollswarm.node.policy.versions import Versions
from rollswarm.node.report.activity import Activity
from rollswarm.node.rollouts.verification import collect_evidence
from rollswarm.node.run.manifest import ModelInfo
from rollswarm.node.run.resources import ResourceEstimate
from rollswarm.node.worker.demo_cheat import Int8Engine
from rollswarm.swarm.broadcast.store import Blob, ShardStore
from rollswarm.swarm.errors import BadMessage

IDS, LORA = torch.tensor([[0, 40, 41, 42]]), LoraSettings(rank=4)


def lora_run(folder, model, **sections):
    return write_run(folder, model, lora={"rank": 4}, training={"groups_per_step": 2}, **sections)


def imported(model, store, lora=LORA, seed=0):
    return import_model(str(model), store, ShardStore(store), lambda text: None, lora, seed)


def with_lora(facts, **changes):
    lora = facts.adapter.lora.model_copy(update=changes)
    return facts.model_copy(update={"adapter": facts.adapter.model_copy(update={"lora": lora})})


@pytest.fixture(scope="module")
def run_file(tmp_path_factory, model_folder):
    return lora_run(tmp_path_factory.mktemp("lora"), model_folder)


@pytest.fixture(scope="module")
def trained(run_file):
    machine = ReferenceTrainer(run_file, run_file.parent / "home")
    assert len(set(machine.train(until=4))) == 5
    return machine


@pytest.mark.parametrize(
    "architecture", [architecture for architecture in ARCHITECTURES if architecture != "mamba"]
)
def test_version_0_is_the_base_model_and_adapts_what_peft_calls_all_linear(architecture, tmp_path):
    facts = imported(save_tiny_model(tmp_path / "model", architecture), tmp_path)
    load_initial_weights(policy := build_policy(facts, CPU), facts, ShardStore(tmp_path))
    assert policy.hash() == facts.policy_hash
    assert torch.equal(policy.model(IDS).logits, tiny_model(architecture)(IDS).logits)
    config = LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2")
    values, _ = get_peft_model(tiny_model(architecture), config).get_nb_trainable_parameters()
    assert policy.size == 4 * values


def test_the_start_follows_the_seed_alone_and_the_hash_binds_the_base(model_folder, tmp_path):
    first, again, reseeded = (imported(model_folder, tmp_path, seed=seed) for seed in (0, 0, 1))
    assert first == again and first.weights == reseeded.weights and first.start != reseeded.start
    other = imported(save_tiny_model(tmp_path / "other", seed=1), tmp_path)
    assert other.start == first.start and other.policy_hash != first.policy_hash


def test_a_run_moves_only_the_adapter_and_a_patch_is_the_adapters_size(trained):
    policy, plain = trained.versions.checkout(4), tiny_model()
    assert all(torch.equal(tensor, plain.state_dict()[name]) for name, tensor in policy.base.items())
    assert policy.base_size == 2 * plain.num_parameters()
    assert not torch.allclose(policy.model(IDS).logits, plain(IDS).logits, atol=1e-2)
    with policy.without_adapter():
        assert torch.equal(policy.model(IDS).logits, plain(IDS).logits)
    assert {name for name, parameter in policy.model.named_parameters() if parameter.requires_grad} == {
        name.replace(".weight", ".default.weight") for name in policy.tensors
    }
    assert 0.7 * policy.size < trained.run.ledger.commit_of(4).patch.size < 1.2 * policy.size


def test_the_adapter_is_the_optimizers_master_unrounded_and_all_that_a_checkpoint_holds(trained):
    policy = trained.versions.checkout(4)
    trained.updater.save_checkpoint()
    state = trained.updater.checkpoints.load(4, CPU)
    assert {name.partition("/")[2] for name in state} == set(policy.tensors)
    for name, tensor in policy.tensors.items():
        assert torch.equal(state[f"master/{name}"], tensor)
        assert not torch.equal(tensor, tensor.bfloat16().float())
    stated = ResourceEstimate.of(trained.run.manifest.model).checkpoint
    assert stated == sum(tensor.nbytes for tensor in state.values() if tensor.ndim)


def test_patches_undo_and_bfloat16_arithmetic_rounds_no_adapter(trained):
    versions = Versions(build_policy(trained.run.manifest.model, CPU, torch.bfloat16), trained.run)
    for step in (4, 1, 0, 3):
        assert versions.checkout(step).hash() == trained.run.ledger.commit_of(step).policy_hash
    exact, policy = trained.versions.checkout(3).model(IDS).logits, versions.policy
    assert 0 < (policy.model(IDS).logits - exact).abs().mean() < 0.05
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        policy.cast(dtype)
    assert torch.equal(policy.model(IDS).logits, exact)


@pytest.mark.parametrize("checkpoint", [0, 2])
def test_a_resume_by_replay_goes_on_as_if_never_stopped(run_file, trained, tmp_path, checkpoint):
    first = ReferenceTrainer(run_file, tmp_path)
    first.train(until=checkpoint)
    first.updater.save_checkpoint()
    first.train(until=3)
    again = ReferenceTrainer(run_file, tmp_path)
    assert (again.resumed_from, again.warnings) == (checkpoint, [])
    assert again.train(until=4) == trained.train(until=4)


def test_a_bf16_run_is_calibrated_and_a_worker_meets_it_in_bfloat16(model_folder, tmp_path):
    run_file = lora_run(tmp_path, model_folder, verification={"numerics": "bf16"})
    machine = ReferenceTrainer(run_file, tmp_path / "home")
    machine.train(until=1)
    probe, policy = machine.context.probe(), machine.versions.policy
    arithmetic = NumericsCheck.measure(policy, TransformersEngine(policy), probe, [torch.bfloat16])
    arithmetic.select_dtype(machine.tolerance, pytest.fail)
    assert policy.model.dtype == torch.bfloat16 and arithmetic.errors[torch.bfloat16] > 1e-4
    assert policy.hash() == machine.run.state.policy_hash


def test_the_demos_cheat_fails_its_proofs_from_version_0_on(trained):
    asked = job([0, 40, 41])
    [completions] = Int8Engine(trained.versions.checkout(0)).generate([asked], lambda *_: None)
    errors = (evidence.logit_error for evidence, _ in collect_evidence(trained.packer, asked, completions))
    assert statistics.fmean(errors) > 10 * trained.tolerance.logit_error


async def test_an_audit_rebuilds_every_version_and_does_not_take_a_missing_base_for_fraud(run_file, tmp_path):
    (machine := ReferenceTrainer(run_file, tmp_path)).train(until=2)
    found = await audit(machine.folder, None, None, Compute("cpu", 1), Activity())
    assert (found.versions, found.rollouts, found.altered, found.unchecked) == ([0, 1, 2], [1, 2], [], {})
    machine.run.shards.discard([machine.run.manifest.model.weights])
    found = await audit(machine.folder, None, None, Compute("cpu", 1), Activity())
    assert (found.versions, found.altered) == ([], []) and "the base model: not held" in found.unchecked


@pytest.mark.parametrize(
    ("lora", "said"),
    [
        (None, "lora: set → unset"),
        (LoraSettings(rank=8), "lora.rank: 4 → 8"),
        (LoraSettings(rank=4, alpha=8), "lora.alpha: 32.0 → 8.0"),
        (LoraSettings(rank=4, targets=("q_proj",)), r"lora.targets: \[\] → \['q_proj'\]"),
    ],
)
def test_lora_cannot_be_amended(trained, model_folder, lora, said):
    run, key = trained.run, trained.folder.owner_key
    assert prepare_amendment(run, ModelSettings(name=str(model_folder)), LORA, run.state.recipe, key) is None
    with pytest.raises(NodeError, match=f"^{said}, but a run cannot change that"):
        prepare_amendment(run, ModelSettings(name=str(model_folder)), lora, run.state.recipe, key)


def test_targets_choose_layers_by_the_ends_of_their_names(model_folder, tmp_path):
    policy = build_policy(
        imported(model_folder, tmp_path, LoraSettings(targets=("v_proj", "1.mlp.up_proj"))), CPU
    )
    layers = {name.removeprefix("model.layers.").partition(".lora_")[0] for name in policy.tensors}
    assert layers == {"0.self_attn.v_proj", "1.self_attn.v_proj", "1.mlp.up_proj"}


@pytest.mark.parametrize(
    ("architecture", "lora", "said"),
    [
        (
            "llama",
            LoraSettings(targets=("q_proj", "proj")),
            r'"proj" is not among.*q_proj, k_proj.*down_proj\.$',
        ),
        ("llama", LoraSettings(targets=("lm_head",)), '"lm_head" is not among'),
        ("gpt2", LoraSettings(targets=("q_proj",)), r"Choose from: c_attn, c_proj, c_fc\.$"),
        ("llama", LoraSettings(rank=1024), "^lora.rank: at 1024 the adapter has 1,048,576 values"),
        ("mamba", LoraSettings(rank=2), "^lora.targets: peft cannot adapt .* from: in_proj"),
    ],
)
def test_an_adapter_that_cannot_be_made_is_refused_with_the_remedy(architecture, lora, said, tmp_path):
    with pytest.raises(NodeError, match=said):
        imported(save_tiny_model(tmp_path / "model", architecture), tmp_path, lora)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return save_family_model(tmp_path_factory.mktemp("multimodal"), "gemma3")


def adapted_parts(policy):
    return {name.split(".")[1] for name in policy.tensors}


@pytest.mark.parametrize("targets", [(), ("q_proj",)])
def test_a_new_run_adapts_no_vision_tower_and_an_earlier_release_refuses_it(multimodal, tmp_path, targets):
    facts = imported(multimodal, tmp_path, LoraSettings(rank=2, targets=targets))
    assert adapted_parts(build_policy(facts, CPU)) == {"language_model"}
    without_the_field = facts.adapter.model_copy(update={"skips_towers": None})
    with pytest.raises(NodeError, match="not those that the manifest describes"):
        build_policy(facts.model_copy(update={"adapter": without_the_field}), CPU)


def test_a_model_of_text_alone_has_a_manifest_that_an_earlier_release_reads_in_full(trained):
    assert trained.run.manifest.model.adapter.skips_towers is None


def test_a_layer_that_only_the_vision_tower_has_is_no_target(multimodal, tmp_path):
    with pytest.raises(NodeError, match=r'"fc1" is not among'):
        imported(multimodal, tmp_path, LoraSettings(targets=("fc1",)))


@pytest.mark.slow
def test_a_run_that_adapts_the_vision_tower_trains_on_and_a_new_run_starts_from_its_export(
    multimodal, tmp_path, monkeypatch
):
    run_file = lora_run(tmp_path, multimodal, eval={"tasks": 0})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(adapter, "language_model_prefix", lambda model: "")
        ReferenceTrainer(run_file, tmp_path / "old").train(until=1)
    old = ReferenceTrainer(run_file, tmp_path / "old")
    assert len(set(old.train(until=2))) == 3
    assert adapted_parts(old.versions.policy) == {"language_model", "vision_tower"}
    export(tmp_path / "old", tmp_path / "old-adapter", adapter=True)

    init = {"init": str(tmp_path / "old-adapter")}
    new = ReferenceTrainer(write_run(tmp_path, multimodal, lora=init, eval={"tasks": 0}), tmp_path / "new")
    assert adapted_parts(new.versions.policy) == {"language_model"}
    assert torch.equal(new.versions.checkout(0).model(IDS).logits, old.versions.checkout(2).model(IDS).logits)
    new.train(until=1)
    export(tmp_path / "new", tmp_path / "adapter", adapter=True)
    export(tmp_path / "new", tmp_path / "merged")
    expected = new.versions.checkout(1).model(IDS).logits
    with_peft = PeftModel.from_pretrained(family_model("gemma3"), tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert all(torch.allclose(model(IDS).logits, expected, atol=1e-4) for model in (with_peft, merged))


def test_a_manifest_cannot_ask_for_an_adapter_out_of_proportion(model_folder, tmp_path):
    facts = imported(model_folder, tmp_path)
    for rank, said in [(8, "not those that the manifest describes"), (1024, "the adapter has")]:
        with pytest.raises(NodeError, match=said):
            build_policy(with_lora(facts, rank=rank), CPU)
    vast = facts.adapter.model_copy(update={"start": Blob(size=1 << 20, shards=(bytes(32),))})
    with pytest.raises(BadMessage, match="more values than the model"):
        ModelInfo.decode(facts.model_copy(update={"adapter": vast}).encode())


def test_a_peft_adapter_is_refused_as_the_model(tmp_path):
    get_peft_model(tiny_model(), LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(NodeError, match=r"^model\.name: .* is a peft adapter.*base model"):
        imported(tmp_path / "adapter", tmp_path, None)


def test_the_base_is_seeded_from_the_hubs_cache(model_folder, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--some--model"
    save_tiny_model(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    facts = imported(model_folder, tmp_path / "owner").model_copy(update={"name": "some/model"})
    import_from_hub_cache(facts, own := ShardStore(tmp_path / "worker"))
    assert not own.missing(facts.weights)


@pytest.mark.slow
def test_a_run_without_lora_never_imports_peft(model_folder, tmp_path):
    script = f"""
import json, pathlib, sys
from kit.reference_trainer import ReferenceTrainer
from rollswarm.node.policy.export import export
from rollswarm.node.commands import audit, join_trainer, train
from rollswarm.node.worker import worker
folder = pathlib.Path({str(write_run(tmp_path, model_folder).parent)!r})
ReferenceTrainer(folder / "run.toml", folder / "home").train(until=1)
export(folder / "home", folder / "out")
print(json.dumps([name in sys.modules for name in ("transformers", "peft")]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=TESTS, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout) == [True, False]
