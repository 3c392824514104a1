"""Training on what MLX generates ends on the same policy hashes as with the transformers engine."""

import pytest

from kit import reference_trainer
from kit.families import save_family_model
from kit.models import save_tiny_model
from kit.nodes import hashes
from kit.reference_trainer import CPU, ReferenceTrainer
from kit.runs import write_run
from rollswarm.node.inference.mlx.engine import MlxEngine
from rollswarm.node.policy.loading import build_policy
from rollswarm.node.policy.memory_plan import MemoryPlan
from rollswarm.node.policy.versions import Versions

pytestmark = pytest.mark.slow

STEPS = 3


def write_small_run(folder, family, **sections):
    save = save_tiny_model if family == "qwen2" else save_family_model
    training = {"steps": STEPS, "groups_per_step": 2, "max_lag": 0}
    model = save(folder / "model", family)
    return write_run(folder / "run", model, training=training, eval={"tasks": 0}, **sections)


class MlxWorker:
    """A compact policy of its own, which follows a trainer's versions through their patches."""

    def __init__(self, trainer):
        policy = build_policy(trainer.run.manifest.model, CPU, plan=MemoryPlan(compact=True))
        self.trainer = trainer
        self.versions = Versions(policy, trainer.run)
        self.engine = MlxEngine(policy)
        self.used_versions = set()

    def generate(self, jobs):
        version = self.trainer.versions.held
        if self.versions.held != version:
            self.versions.checkout_verified(version)
            self.engine.refresh(self.trainer.tolerance)
        self.used_versions.add(version)
        return self.engine.generate(jobs)


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        *((family, {}) for family in ("llama3_2", "qwen2", "qwen3", "smollm3", "gemma3_text", "gemma3")),
        *((family, {"lora": {"rank": 4}}) for family in ("qwen3", "gemma3")),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value), "whole"),
)
def test_training_on_mlxs_rollouts_ends_on_the_transformers_engines_hashes(
    tmp_path, monkeypatch, family, sections
):
    run_file = write_small_run(tmp_path, family, **sections)
    expected = ReferenceTrainer(run_file, tmp_path / "transformers").train(until=STEPS)

    trainer = ReferenceTrainer(run_file, tmp_path / "mlx")
    worker = MlxWorker(trainer)
    monkeypatch.setattr(reference_trainer, "TransformersEngine", lambda _policy: worker)
    assert trainer.train(until=STEPS) == expected
    assert len(set(expected)) == STEPS + 1 and worker.used_versions == set(range(STEPS))


def test_a_run_whose_only_worker_uses_mlx_ends_on_one_machines_hash(nodes, tmp_path):
    run_file = write_small_run(tmp_path, "gemma3_text")
    home = tmp_path / "trainer"
    trainer = nodes.train(run_file, home)
    worker = nodes.join(trainer.invite(home), tmp_path / "volunteer", "--engine", "mlx")
    expected = ReferenceTrainer(run_file, tmp_path / "alone").train(until=STEPS)
    said = " ".join(worker.ends().split())
    trainer.ends()

    assert "MLX generates" in said and "takes over" not in said
    assert hashes(home) == expected and len(set(expected)) == STEPS + 1
    [peer] = (peer for peer in nodes.status(home)["peers"] if peer["role"] == "worker")
    assert peer["accepted"] >= 2 * STEPS and not peer["rejected"]
