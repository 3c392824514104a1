"""What is decided about vLLM before it starts. None of this needs it, or a GPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from kit.models import ARCHITECTURES, tiny_model, tiny_policy
from kit.runs import NOTHING, recipe
from rollswarm.node import NodeError
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.inference.selfcheck import EngineFault, check_engine_weights
from rollswarm.node.inference.vllm import config
from rollswarm.node.inference.vllm.engine import VllmEngine
from rollswarm.node.inference.vllm.launch import declared_settings
from rollswarm.node.peer import resources
from rollswarm.node.peer.options import Options
from rollswarm.node.policy import adapter
from rollswarm.node.policy.model import Policy
from rollswarm.node.recipe import Lora
from rollswarm.node.run.resources import GIB, ResourceLimits
from rollswarm.node.worker.worker import EngineConfig
from rollswarm.verify import Tolerance

GPU = torch.device("cuda:0")


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """The vLLM config of a worker on a machine with four GPUs."""

    def choose(version, device, **options):
        monkeypatch.setattr(config, "installed_vllm_version", lambda: version)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        return EngineConfig.from_options(Options(**options), torch.device(device), tmp_path).vllm_config

    return choose


def test_vllm_is_chosen_by_itself_only_where_a_known_version_and_a_gpu_are(choose):
    assert all(choose(version, "cuda:0").is_optional for version in ("0.33.0", "0.35.1+cu130"))
    assert not any(choose(version, "cuda:0") for version in (None, "0.32.9", "0.36.0", "0.330.0"))
    assert not any(choose("0.35.0", device) for device in ("cpu", "mps"))
    assert not choose("0.35.0", "cuda:0", engine="transformers")
    assert not config.should_use_vllm("mlx", GPU, 1)


def test_vllm_that_was_asked_for_is_never_replaced(choose):
    assert not choose("0.35.0", "cuda:0", engine="vllm").is_optional
    split = choose("0.35.0", "cuda:2", tensor_parallel=2, caps=ResourceLimits(gpu_memory=GIB))
    assert (split.device_indices, split.memory, split.is_optional) == ([2, 3], GIB, False)


@pytest.mark.parametrize(
    ("version", "device", "options", "words"),
    [
        (None, "cuda:0", {"engine": "vllm"}, r"0\.33 to 0\.35, and none is installed.*pip install"),
        ("0.36.0", "cuda:0", {"tensor_parallel": 2}, r"--tensor-parallel needs vLLM.*0\.36\.0 is installed"),
        ("0.35.0", "mps", {"engine": "vllm"}, "does not work on mps"),
        ("0.35.0", "cuda:3", {"tensor_parallel": 2}, "from cuda:3 to cuda:4, and this machine has 4"),
        ("0.35.0", "cuda:0", {"engine": "transformers", "tensor_parallel": 2}, "needs vLLM"),
        ("0.35.0", "cuda:0", {"engine": "mlx", "tensor_parallel": 2}, "leave out --engine mlx"),
        ("0.35.0", "cuda:0", {"engine": "sglang"}, "no engine 'sglang'"),
    ],
)
def test_what_cannot_be_had_is_refused_with_a_remedy(choose, version, device, options, words):
    with pytest.raises(NodeError, match=words):
        choose(version, device, **options)


@pytest.mark.parametrize(("cap", "free", "share"), [(None, 80, 0.9), (None, 40, 0.45), (20, 40, 0.225)])
def test_vllm_stays_under_both_the_cap_and_what_is_free(tmp_path, cap, free, share):
    assert config.VllmConfig(GPU, tmp_path, memory=cap).memory_utilization(free, 80) == pytest.approx(share)


def test_local_workers_share_what_the_trainer_leaves(monkeypatch):
    monkeypatch.setattr(resources, "gpu_memory", lambda device: 80 * GIB if device == GPU else None)
    model = SimpleNamespace(weights=SimpleNamespace(size=3 * GIB), tokenizer=NOTHING, adapter=None)
    run = SimpleNamespace(manifest=SimpleNamespace(model=model), state=SimpleNamespace(recipe=recipe()))

    def share(workers, device=GPU, **caps):
        return resources.local_worker_gpu_memory(
            run, SimpleNamespace(device=device), Options(caps=ResourceLimits(**caps)), workers
        )

    # Five float32 copies of a model of 3 GiB in bfloat16, and a quarter of the card for activations.
    assert share(1) == 2 * share(2) == (80 - 30 - 20) * GIB
    assert share(1, gpu_memory=60 * GIB) == 20 * GIB
    assert share(0) is share(1, torch.device("cpu")) is None
    with pytest.raises(NodeError, match=r"The trainer keeps .* Lower --workers"):
        share(5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_vllm_gets_the_whole_model_from_a_config_and_no_setting_that_a_stranger_added(architecture):
    added = {"speculators_config": {"model": "someone/else"}, "compression_config": {"quant_method": "x"}}
    model = tiny_model(architecture, **added)
    given = json.loads(json.dumps(declared_settings(model.config)))
    assert not added.keys() & given.keys()
    torch.manual_seed(0)
    rebuilt = type(model)(AutoConfig.for_model(**given)).eval()
    rebuilt.load_state_dict(model.state_dict())
    ids = torch.arange(20, 40)[None]
    assert torch.equal(rebuilt(ids).logits, model(ids).logits)


def test_an_adapter_in_float32_is_refused_on_a_gpu_before_vllm_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    adapter.attach(model := tiny_model(), Lora(rank=4))
    with pytest.raises(EngineFault, match="no float32"):
        VllmEngine(Policy(model), config.VllmConfig(GPU, tmp_path)).refresh(Tolerance())


def test_the_self_check_tells_an_engines_copy_from_the_policy():
    policy, copy = tiny_policy(), tiny_policy()
    check_engine_weights(policy, TransformersEngine(copy), Tolerance())
    copy.tensors["model.norm.weight"].data *= 1.01
    with pytest.raises(EngineFault, match="disagrees with the weights"):
        check_engine_weights(policy, TransformersEngine(copy), Tolerance())
