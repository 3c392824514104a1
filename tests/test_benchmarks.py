"""Every benchmark imports and the quickest run, so that a rename does not break them unnoticed."""

import json
import re
import sys

import pytest

from kit import ROOT
from kit.models import save_tiny_model

IMPORT_ALL = """
import importlib, pkgutil, sys, unittest.mock, benchmarks
sys.modules["toploc"] = unittest.mock.Mock()  # It is built from source, and is no dependency of ours.
for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
    importlib.import_module(module.name)
    print(module.name)
"""


def run_benchmark(nodes, *arguments):
    return nodes.run(*arguments, program=("env", f"PYTHONPATH={ROOT}", sys.executable), patience=280)


def test_every_benchmark_imports(nodes):
    output = run_benchmark(nodes, "-c", IMPORT_ALL)
    files = [file.relative_to(ROOT).with_suffix("") for file in ROOT.glob("benchmarks/*/[!_]*.py")]
    assert files and {".".join(file.parts) for file in files} <= set(output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "arguments", "result"),
    [
        ("io.growth", ["--steps", 60], "disk, at most"),
        ("network.scale", ["--workers", 200, "--groups", 100], "The trainer's resource"),
        ("network.soak", ["--steps", 60], "worker: memory, MB"),
    ],
    ids=["growth", "scale", "soak"],
)
def test_a_short_benchmark_prints_its_result(nodes, benchmark, arguments, result):
    assert result in run_benchmark(nodes, "-m", f"benchmarks.{benchmark}", *arguments)


@pytest.mark.slow
def test_the_trainer_that_owner_compares_with_spends_no_time_verifying(nodes, model_folder):
    tasks = nodes.folder / "sums.jsonl"
    tasks.write_text("\n".join(json.dumps({"question": f"{n} + 1?", "answer": n + 1}) for n in range(20)))
    options = ["--model", model_folder, "--steps", 2]
    output = run_benchmark(nodes, "-m", "benchmarks.speed.owner", tasks, "flat", *options)
    runs = dict(re.findall(r"^- (.*), a step: .* 50% flat, .* by the clock \((.*)\)", output, re.MULTILINE))
    assert "verifying" in runs["verifying"]
    assert "verifying" not in runs["not verifying"]
    assert "| GSM8K, half flat | the owner |" in output


COMPARE_TRAINERS = """
import sys
from pathlib import Path

import numpy as np

from benchmarks.learning.delayed import Trial, TrustingTrainer
from benchmarks.speed.jobs import SCATTERED, write_run_file
from kit.reference_trainer import ReferenceTrainer

tables = Trial(sys.argv[1], 3, 2, "game", "corrected", 1, 0).tables | {"rewards": [{"use": SCATTERED}]}
tables["training"] |= {"groups_per_step": 2, "learning_rate": 1e-2}
trainer = TrustingTrainer(write_run_file(Path.cwd(), tables), Path("home").resolve())
trainer.train(2)
for ours, verified in zip(trainer.groups(3), ReferenceTrainer.groups(trainer, 3), strict=True):
    assert ours.slot.lag == 1 and len(verified.turns) > 1
    for rollout, expected in zip(ours.rollouts, verified.rollouts, strict=True):
        assert (rollout.sampled_ids, rollout.reward) == (expected.sampled_ids, expected.reward)
        for pair in zip(rollout.segments, expected.segments, strict=True):
            logprobs = (np.frombuffer(segment.behaviour_logprobs or b"", "<f4") for segment in pair)
            np.testing.assert_allclose(*logprobs, atol=1e-4)
trainer.context.suite.close()
print("equal")
"""


@pytest.mark.slow
def test_the_delayed_benchmark_trains_on_the_episodes_that_a_verifying_trainer_gets(nodes, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=1024)
    assert "equal" in run_benchmark(nodes, "-c", COMPARE_TRAINERS, model)
