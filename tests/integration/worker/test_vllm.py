"""The official vLLM wheel on the CPU, in an environment of its own."""

import pytest

from kit import ROOT, vllm_cpu
from kit.families import save_family_model
from kit.models import save_tiny_model
from kit.nodes import hashes
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from kit.vllm_cpu import DENSE_FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("vllm")]


@pytest.fixture
def beside_vllm(nodes, tmp_path):
    """Starts a module."""
    assert vllm_cpu.PYTHON.exists(), "vLLM needs an environment of its own: run `make vllm`"
    prefix = ["env", *map("=".join, vllm_cpu.environment(tmp_path).items())]
    return lambda *arguments: nodes.start(*arguments, program=(vllm_cpu.PYTHON, "-m"), on=prefix)


def test_the_engines_rollouts_pass_the_transformers_verifier(beside_vllm, tmp_path, monkeypatch):
    for family in DENSE_FAMILIES:  # Saved here, since the cases run offline and a template may be on the hub.
        save_family_model(tmp_path / "families" / family, family, head_dim=32)
    monkeypatch.setenv("FAMILY_MODELS", str(tmp_path / "families"))
    cases = beside_vllm(
        "pytest", ROOT / "tests/integration/worker/vllm_cases.py", "--basetemp", tmp_path / "cases"
    )
    cases.ends(patience=800)


def test_a_run_whose_only_worker_uses_vllm_ends_on_one_machines_hash(nodes, beside_vllm, tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen2", hidden_size=128)
    small = {"sampling": {"max_tokens": 4}, "training": {"steps": 3, "groups_per_step": 2, "max_lag": 0}}
    run_file = write_run(tmp_path / "run", model, eval={"tasks": 0}, **small)
    home, volunteer = tmp_path / "trainer", tmp_path / "volunteer"
    trainer = nodes.train(run_file, home)
    flags = ("--home", volunteer, "--engine", "vllm", "--device", "cpu", "--threads", 1)
    worker = beside_vllm("rollswarm.cli", "join", trainer.invite(home), *flags)
    expected = ReferenceTrainer(run_file, tmp_path / "alone").train(until=3)
    assert "vLLM generates" in worker.ends(patience=600)
    trainer.ends()

    assert hashes(home) == expected and len(set(expected)) == 4
    [peer] = (peer for peer in nodes.status(home)["peers"] if peer["role"] == "worker")
    assert peer["accepted"] >= 6 and not peer["rejected"]
    assert not worker.survivors()
