"""Going on from a trained model: an adapter as the start, a light fine-tune, and a finished folder."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from kit.models import EOS, save_tiny_model, tiny_model, tiny_tokenizer
from kit.nodes import hashes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError, export, train
from rollswarm.node.config.settings import LoraSettings, ModelSettings
from rollswarm.node.optim.reference import Reference
from rollswarm.node.owner.orders import diff_settings
from rollswarm.node.policy import loading
from rollswarm.node.policy.rounding import is_light_fine_tune, round_stochastically
from rollswarm.swarm.broadcast.store import ShardStore

IDS = torch.tensor([[0, 40, 41, 42]])
TRAINING = {"groups_per_step": 2}


def machine_of(folder, model, **sections):
    return ReferenceTrainer(write_run(folder, model, training=TRAINING, **sections), folder / "home")


def logits(machine, step):
    return machine.versions.checkout(step).model(IDS).logits


def peft_adapter(folder, **config):
    """Save an adapter with values in both factors, as peft does. Returns its model."""
    torch.manual_seed(1)
    settings = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    model = get_peft_model(tiny_model(), LoraConfig(**settings | config)).eval()
    model.save_pretrained(folder)
    return model


def test_a_run_starts_exactly_where_an_exported_adapter_ended(tmp_path, model_folder):
    first = machine_of(tmp_path / "first", model_folder, lora={"rank": 4, "alpha": 8})
    first.train(until=2)
    export(first.folder.path, tmp_path / "adapter", adapter=True)
    second = machine_of(tmp_path / "second", model_folder, lora={"init": str(tmp_path / "adapter")})
    assert second.run.manifest.model.policy_hash == first.run.state.policy_hash
    assert len(set(second.train(until=2))) == 3
    assert str(tmp_path).encode() not in second.run.signed_manifest.body

    with Reference(second.run, second.packer).packer() as reference:
        assert torch.equal(reference.policy.model(IDS).logits, logits(first, 2))
    assert second.context.policy.hash() == second.run.state.policy_hash

    def changes(**lora):
        return diff_settings(
            second.run, ModelSettings(name=str(model_folder)), LoraSettings(**lora), second.run.state.recipe
        )

    assert not changes(init=str(tmp_path / "adapter")) and not changes(init=str(tmp_path / "adapter"), rank=4)
    for lora in ({"init": "other/adapter"}, {"rank": 4, "alpha": 8}):
        with pytest.raises(NodeError, match=r"^lora.init: adapter .* a run cannot change that"):
            changes(**lora)


@pytest.mark.parametrize(
    ("config", "lora"),
    [
        ({}, {}),
        ({"use_rslora": True, "lora_dropout": 0.1}, {}),
        ({"layers_to_transform": [1]}, {}),
        ({"target_modules": "all-linear"}, {"rank": 2}),
        ({}, {"targets": ["q_proj", "up_proj", "v_proj"]}),
    ],
)
def test_an_adapter_of_pefts_computes_the_same_as_version_0(tmp_path, model_folder, config, lora):
    theirs = peft_adapter(tmp_path / "adapter", **config)(IDS).logits
    machine = machine_of(tmp_path, model_folder, lora={"init": "adapter", **lora})
    torch.testing.assert_close(logits(machine, 0), theirs)
    assert not torch.allclose(theirs, tiny_model()(IDS).logits, atol=0.01)


@pytest.mark.parametrize(
    ("config", "lora", "cause"),
    [
        ({"use_dora": True}, {}, "is not plain LoRA: it has use_dora"),
        ({"alpha_pattern": {"q_proj": 9}}, {}, "it has alpha_pattern"),
        ({"modules_to_save": ["norm"]}, {}, "it has modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "it has init_lora_weights = pissa"),
        ({}, {"rank": 8}, "lora.rank is 8, and that of .* is 2"),
        ({}, {"targets": ["q_proj"]}, "up_proj, and lora.targets leaves that out"),
        ({}, {"init": "."}, "cannot be loaded .* adapter_config.json"),
    ],
)
def test_an_adapter_that_would_compute_otherwise_is_refused(tmp_path, model_folder, config, lora, cause):
    peft_adapter(tmp_path / "adapter", **config)
    with pytest.raises(NodeError, match=cause):
        machine_of(tmp_path, model_folder, lora={"init": "adapter", **lora})


@pytest.mark.parametrize("other", [{"hidden_size": 16}, {"num_hidden_layers": 1}])
def test_an_adapter_of_another_model_is_refused_and_an_adapter_is_no_model(tmp_path, other):
    peft_adapter(tmp_path / "adapter")
    with pytest.raises(NodeError, match=r"does not fit model\.name"):
        machine_of(tmp_path, save_tiny_model(tmp_path / "model", **other), lora={"init": "adapter"})
    with pytest.raises(NodeError, match=r"and the adapter as lora\.init"):
        machine_of(tmp_path, "adapter")


def flat(model):
    return torch.cat([tensor.detach().float().flatten() for tensor in model.parameters() if tensor.ndim == 2])


@pytest.mark.parametrize("dtype_in_config", ["float32", "bfloat16"])
def test_a_light_fine_tune_survives_rounding_on_average_and_the_same_on_every_node(
    tmp_path, monkeypatch, dtype_in_config
):
    base, tuned = tiny_model(hidden_size=128), tiny_model(hidden_size=128)
    with torch.no_grad():
        for tensor in tuned.parameters():
            tensor += 4e-5 * torch.randn_like(tensor)
    tuned.save_pretrained(tmp_path / "tuned")
    tiny_tokenizer().save_pretrained(tmp_path / "tuned")
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    (tmp_path / "tuned/config.json").write_text(json.dumps(config | {"dtype": dtype_in_config}))
    machine = machine_of(tmp_path, "tuned")
    change = flat(tuned) - flat(base)

    def kept(model):
        return float((flat(model) - flat(base)) @ change / (change @ change))

    assert kept(machine.versions.checkout(0).model) == pytest.approx(1, abs=0.05)
    assert kept(tuned.bfloat16()) < 0.25

    facts, shards = machine.run.manifest.model, ShardStore(tmp_path / "worker")
    monkeypatch.setattr(loading, "_cached_snapshot", lambda name: str(tmp_path / "tuned"))
    loading.import_from_hub_cache(facts, shards)
    assert not shards.missing(facts.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 64, 5000, 1 << 21])
def test_weights_that_are_no_fine_tune_of_bfloat16_are_rounded_to_the_nearest(dtype, size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(size)) * 0.05
    assert not is_light_fine_tune(values.to(dtype).float())


def test_stochastic_rounding_picks_a_neighbour_with_the_odds_that_keep_the_mean():
    for value in (1 + 2**-9, -(1 + 2**-9), 1.0, 0.0):
        rounded = round_stochastically(torch.full((100, 400), value), "name").float()
        assert set(rounded.abs().unique().tolist()) <= {0, 1, 1 + 2**-7}
        assert float(rounded.mean()) == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}], ids=["whole", "adapter"])
def test_an_export_keeps_the_base_models_generation_settings(tmp_path, lora):
    model = save_tiny_model(tmp_path / "model")
    # transformers loads a temperature without do_sample, and would refuse to save it.
    settings = {
        "temperature": 0.6,
        "top_k": 20,
        "repetition_penalty": 1.1,
        "eos_token_id": [7],
        "pad_token_id": 9,
    }
    (model / "generation_config.json").write_text(json.dumps(settings | {"custom_generate": "a/stranger"}))
    export(machine_of(tmp_path, model, **lora).folder.path, tmp_path / "out", adapter=bool(lora))
    kept = GenerationConfig.from_pretrained(tmp_path / "out").to_dict()
    assert {name: kept[name] for name in settings} == settings | {"eos_token_id": [EOS, 7]}
    assert "custom_generate" not in kept
    if not lora:
        assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.top_k == 20


def test_a_finished_folder_refuses_other_settings_unless_there_are_steps_to_take(tmp_path, model_folder):
    def run_file(**training):
        return write_run(tmp_path, model_folder, training=TRAINING | {"steps": 2} | training)

    machine = ReferenceTrainer(run_file(), home := tmp_path / "home")
    trained, recipe = machine.train(until=2), machine.run.state.recipe
    for training in ({"learning_rate": 0.1}, {"steps": 1}):
        with pytest.raises(NodeError, match=r"finished at step 2, so nothing would be trained .* new --dir"):
            train(run_file(**training), home, workers=0, quiet=True)
    assert train(run_file(), home, workers=0, quiet=True).finished and hashes(home) == trained
    longer = recipe.training.model_copy(update={"steps": 3, "learning_rate": 0.1})
    with machine.folder.current_run() as run:
        assert run.state.recipe == recipe
        assert (
            len(
                diff_settings(
                    run,
                    ModelSettings(name=str(model_folder)),
                    None,
                    recipe.model_copy(update={"training": longer}),
                )
            )
            == 2
        )
