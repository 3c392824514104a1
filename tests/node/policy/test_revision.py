"""`model.revision`, against a hub cache that holds two commits of one model. Nothing goes online."""

import json

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM

from kit.models import save_tiny_model, tiny_policy
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from rollswarm.node import NodeError, RunConfig, evaluate, export
from rollswarm.node.commands.join_learner import _merge_settings, open_chain
from rollswarm.node.config.settings import ModelSettings, read_settings
from rollswarm.node.owner.orders import diff_settings, revision_warning
from rollswarm.node.policy.loading import import_from_hub_cache
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.node.tasks.suite import TaskSuite
from rollswarm.swarm.broadcast.store import ShardStore

NAME = "some/model"
MAIN, TAGGED = "a" * 40, "b" * 40
TAGGED_SEED = 1


@pytest.fixture(scope="module", autouse=True)
def hub_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    repository = cache / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for ref, commit, seed in [("main", MAIN, 0), ("v1", TAGGED, TAGGED_SEED)]:
        save_tiny_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / ref).write_text(commit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


def run_file_at_v1(folder, **sections):
    run_file = write_run(folder, NAME, **sections)
    run_file.write_text(run_file.read_text().replace("[model]", '[model]\nrevision = "v1"'))
    return run_file


@pytest.fixture(scope="module")
def trainer(hub_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return ReferenceTrainer(run_file_at_v1(folder, lora={"rank": 2}, eval={"tasks": 2}), folder / "home")


def test_a_run_starts_from_that_commit_and_a_worker_finds_it_in_its_cache(trainer, tmp_path):
    model = trainer.run.manifest.model
    assert (model.revision, model.hub_commit) == ("v1", TAGGED)
    assert model.adapter.base_hash == tiny_policy(seed=TAGGED_SEED).hash()
    import_from_hub_cache(model, shards := ShardStore(tmp_path))
    assert shards.missing(model.weights) == []


@pytest.mark.parametrize(
    ("revision", "is_same"), [("v1", True), (TAGGED, True), ("main", False), (MAIN, False), (None, False)]
)
def test_it_cannot_be_amended_but_may_be_written_as_its_commit(trainer, revision, is_same):
    run = trainer.run
    edit = (run, ModelSettings(name=NAME, revision=revision), trainer.context.suite.settings.lora)
    assert (revision_warning(run.manifest.model, revision) is None) == is_same
    if is_same:
        assert diff_settings(*edit, run.state.recipe) == {}
    else:
        with pytest.raises(NodeError, match=f"model.revision: v1 → {revision or 'unset'}, but a run cannot"):
            diff_settings(*edit, run.state.recipe)


def test_an_evaluation_says_that_the_base_is_not_the_run_files(trainer):
    home = trainer.folder.path
    found = evaluate(RunConfig(home.parent / "run.toml", model={"revision": "main"}), home, samples=1)
    assert any("model.revision is v1. The run file's is main" in warning for warning in found.warnings)


def test_an_exported_adapter_loads_on_that_commit(trainer, tmp_path):
    export(trainer.folder.path, tmp_path / "out", adapter=True)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == TAGGED
    card = (tmp_path / "out/README.md").read_text()
    assert f"Base revision: `v1`, at commit `{TAGGED}`" in card and f'"{NAME}", revision="{TAGGED}"' in card
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = tiny_policy(seed=TAGGED_SEED).model
    assert torch.equal(loaded.get_input_embeddings().weight, expected.get_input_embeddings().weight)


def test_a_learner_trains_that_commit_unless_it_names_another_model(tmp_path):
    settings = read_settings(run_file_at_v1(tmp_path, share={}))
    folder = Folder(tmp_path / "home")
    folder.create()
    suite = TaskSuite.load(settings, tmp_path)
    chain, _ = open_chain(folder, None, suite, tmp_path, torch.device("cpu"), Activity())
    suite.close()
    with chain:
        assert chain.manifest.model.policy_hash == tiny_policy(seed=TAGGED_SEED).hash()
        merged = [_merge_settings(chain, flag, settings, None).model for flag in (None, NAME, "other/model")]
    assert [model.revision for model in merged] == ["v1", "v1", None]
