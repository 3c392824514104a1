import csv
import json
import re
import runpy
import shutil
import sys

import datasets
import pytest

from kit import ROOT
from kit.models import save_tiny_model
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from kit.tasks.rewards import needs_bubblewrap
from kit.tasks.sources import as_verl, public_data
from rollswarm.node import check

EXAMPLES = sorted((ROOT / "examples").glob("*/run.toml"))
VARIED = '\n[[rewards]]\nuse = "builtin:length"\noptions = { target = 1, unit = "characters" }\n'
"""A random model earns nothing else, and then would not move."""


def assert_checks_and_trains(run_file):
    run_file.write_text(run_file.read_text() + VARIED)
    assert check(run_file, groups=1).problems == []
    machine = ReferenceTrainer(run_file, run_file.with_name("home"))
    assert len(set(machine.train(until=1))) == 2
    assert all(rollout.reward is not None for group in machine.batch(1).groups for rollout in group.rollouts)


def stand_in_for_the_hubs_gsm8k(folder):
    rows = [{"question": f"Al has {n} and gets 1.", "answer": f"{n}+1\n#### {n + 1}"} for n in range(99)]
    datasets.Dataset.from_list(rows).to_parquet(folder / "openai/gsm8k/train.parquet")
    (folder / "openai/gsm8k/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files: train.parquet\n---\n"
    )


def example_case(path):
    """An example that downloads a reward model is slow."""
    marks = [pytest.mark.slow] if "builtin:reward_model" in path.read_text() else []
    return pytest.param(path, id=path.parent.name, marks=marks)


@pytest.mark.parametrize("example", list(map(example_case, EXAMPLES)))
def test_an_example_passes_its_check_and_trains_a_tiny_model(example, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    run_file = shutil.copytree(example.parent, tmp_path / "example") / "run.toml"
    stand_in_for_the_hubs_gsm8k(run_file.parent)
    text = re.sub('(?m)^name = ".*/.*"', f'name = "{model_folder}"', run_file.read_text())
    run_file.write_text(text.replace("groups_per_step = 16", "groups_per_step = 2"))
    assert_checks_and_trains(run_file)


@pytest.mark.parametrize(
    ("name", "tasks", "reward"),
    [
        ("gsm8k-test.jsonl", {}, "number"),
        ("verl.parquet", {}, "number"),
        ("sheet.csv", {}, "number"),
        ("svamp.json", {"prompt": "{Body} {Question}"}, "number"),
        pytest.param("humaneval.jsonl.gz", {"chat_template": False}, "unit_tests", marks=needs_bubblewrap),
    ],
)
def test_public_data_passes_its_check_and_trains(name, tasks, reward, tmp_path, gsm8k):
    rows, path = [json.loads(line) for line in gsm8k.read_text("utf-8").splitlines()], tmp_path / name
    if name == "verl.parquet":
        datasets.Dataset.from_list([as_verl(row, n) for n, row in enumerate(rows)]).to_parquet(path)
    elif name == "sheet.csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([("Question", "Answer"), *map(dict.values, rows)])
    else:
        path = public_data(name)
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=2048)
    sections = {"tasks": {"source": str(path), **tasks}, "training": {"groups_per_step": 2}}
    assert_checks_and_trains(write_run(tmp_path, model, reward=f"builtin:{reward}", **sections))


def test_the_verify_example_accepts_honest_work_and_rejects_greedy_work(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["alone.py", str(model_folder)])
    runpy.run_path(str(EXAMPLES[0].parents[1] / "verify" / "alone.py"))
    assert capsys.readouterr().out == "honest: accept\ngreedy: reject: wrong_dice\n"
