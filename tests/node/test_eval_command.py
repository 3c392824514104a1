"""`rollswarm eval` on a whole benchmark, with greedy decoding, a results file and two versions."""

import asyncio
import json

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from kit.models import save_tiny_model
from kit.reference_trainer import ReferenceTrainer
from kit.runs import write_run
from kit.tasks.episodes import write_game
from rollswarm.cli.main import app
from rollswarm.node import NodeError, RunConfig, evaluate, export
from rollswarm.node.api import settings_restored
from rollswarm.node.config.benchmark import evaluation_config

QUESTIONS = [{"question": f"What is {n} + {n * n}?", "answer": n + n * n} for n in range(343)]
DIGIT = {"use": "builtin:regex", "options": {"pattern": "[0-9]"}}


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def greedy_completions(folder, questions, max_tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    completions = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        [ids] = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
        completions.append(ids[inputs["input_ids"].shape[1] :].tolist())
    return completions


def ids_as_number(completion_ids, **_):
    return [sum(token * 300**place for place, token in enumerate(ids)) for ids in completion_ids]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_folder):
    """Two runs of the same tasks. That of "b" has another architecture and tokenizer, and a short context."""
    folder = tmp_path_factory.mktemp("runs")
    other = save_tiny_model(folder / "small", "gpt2", merges=True, n_positions=64)
    trainers = {}
    for seed, (name, model, steps) in enumerate([("a", model_folder, 2), ("b", other, 1)]):
        training = {"learning_rate": 0.01, "groups_per_step": 2, "seed": seed}
        run_file = write_run(folder / name, model, training=training, sampling={"max_tokens": 5})
        trainers[name] = ReferenceTrainer(run_file, folder / name / "run")
        trainers[name].train(until=steps)
    return folder, trainers


def test_every_row_is_scored_from_a_run_file_without_a_source(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr("rollswarm.node.lifecycle.run_until_signalled", asyncio.run)
    monkeypatch.setattr("rollswarm.node.tasks.evaluation._TASKS_AT_ONCE", 200)
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "bench.jsonl", QUESTIONS)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/eval.toml").write_text(
        f'[model]\nname = "{model_folder}"\n[sampling]\nmax_tokens = 3\n'
        '[[rewards]]\nuse = "builtin:regex"\noptions = { pattern = "[a-z]" }\n'
    )
    command = "eval configs/eval.toml --tasks bench.jsonl --greedy --output rows.jsonl --json"
    with settings_restored():
        found = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

    rows = read_jsonl(tmp_path / "rows.jsonl")
    assert (found["tasks"], found["k"], found["selection"]["rows"], found["warnings"]) == (343, 1, 343, [])
    assert [(row["row"], row["prompt"], row["answer"]) for row in rows] == [
        (number, task["question"], task["answer"]) for number, task in enumerate(QUESTIONS, 1)
    ]
    passed = [any("a" <= letter <= "z" for letter in row["completion"]) for row in rows]
    assert 0 < sum(passed) < 343 and [row["passed"] for row in rows] == passed
    assert [row["rewards"] for row in rows] == [{"regex": float(has_passed)} for has_passed in passed]
    assert found["base"]["pass_at_1"]["value"] == pytest.approx(sum(passed) / 343)
    assert found["truncated"] == sum(row["truncated"] for row in rows) > 0


def test_greedy_completions_of_two_runs_are_those_of_transformers(runs, tmp_path):
    folder, _ = runs
    config = RunConfig(folder / "a/run.toml", rewards=ids_as_number)
    output = tmp_path / "rows.parquet"
    tasks = QUESTIONS[:4]
    found = evaluate(
        config, folder / "a/run", tasks=tasks, against=folder / "b/run", greedy=True, output=output
    )

    assert [version.label for version in found.versions] == ["b/run step 1", "a/run step 2"]
    rows = pq.read_table(output).to_pylist()
    means = []
    for name, version in zip("ba", found.versions, strict=True):
        export(folder / name / "run", tmp_path / name)
        expected = ids_as_number(greedy_completions(tmp_path / name, [task["question"] for task in tasks], 5))
        assert [row["reward"] for row in rows if row["version"] == version.label] == expected
        means.append(sum(expected) / 4)
    assert found.change.reward.value == pytest.approx(means[1] - means[0])
    assert "All 4 rows" in str(found) and "The models are small and" in str(found)


def test_a_task_that_either_run_cannot_be_scored_on_is_left_out_for_both_and_counted(runs, tmp_path):
    folder, trainers = runs
    trained = {
        trainer.context.suite.source.for_slot(group.slot).prompt
        for trainer in trainers.values()
        for group in trainer.batch(1).groups
    }
    prompts = ["One", "x" * 100, *sorted(trained), "Two", "One", "Beyond the limit"]
    bench = write_jsonl(tmp_path / "bench.jsonl", prompts)
    options = {"limit": len(prompts) - 1, "samples": 2, "output": tmp_path / "rows.jsonl"}
    found = evaluate(
        folder / "a/run.toml", folder / "a/run", tasks=bench, against=folder / "b/run", **options
    )

    assert len(trained) > 2
    assert (found.tasks, found.selection.too_long, found.selection.trained_on) == (3, 1, len(trained))
    assert [(row["row"], row["step"], row["sample"]) for row in read_jsonl(options["output"])] == [
        (row, step, sample)
        for row in (1, len(prompts) - 2, len(prompts) - 1)
        for step in (1, 2)
        for sample in (1, 2)
    ]
    too_long, trained_on, repeats = found.warnings
    assert "bench.jsonl, row 2" in too_long and "trained on" in trained_on and "1 task(s) repeat" in repeats
    assert f"3 of the {len(prompts)} rows of bench.jsonl (limited to" in str(found)


def test_any_two_steps_of_a_run_are_compared_and_a_held_out_share_says_so(runs):
    folder, _ = runs
    arguments = (folder / "a/run.toml", folder / "a/run")
    first = evaluate(*arguments, step=1)
    backwards = evaluate(*arguments, step=1, against=folder / "b/../a/run")
    assert [version.label for version in backwards.versions] == ["step 2", "step 1"]
    assert backwards.trained == first.trained and backwards.base != first.base
    assert "only 4 of 40 rows. --tasks FILE" in str(first)


def test_a_generator_of_episodes_is_a_benchmark_too(tmp_path, model_folder):
    run_file = write_game(tmp_path, model_folder, episodes={"processes": 1})
    output = tmp_path / "rows.jsonl"
    found = evaluate(run_file, tasks=f"{tmp_path}/game.py:Walk", limit=6, greedy=True, output=output)
    rows = read_jsonl(output)
    assert found.tasks == len(rows) == 6 and str(found).startswith("6 tasks of game.py:Walk")
    assert rows[0]["row"] is None and "to go" in rows[0]["completion"]
    assert rows[0]["rewards"] == {"environment": rows[0]["reward"]}


def test_a_benchmark_gets_the_options_and_rewards_of_the_source_that_names_it(tmp_path):
    def benchmark(run, tasks=None):
        config = evaluation_config(run, tasks)
        [source] = config.settings.tasks.sources_by_name.values()
        return (
            source.source,
            source.options,
            source.system,
            [reward.use for reward in config.settings.rewards],
        )

    options = {"name": "main", "split": "train", "held_out": {"split": "hard"}}
    mix = [
        {"name": "hub", "source": "hf:set", "held_out": "hf:set", "options": options},
        {"name": "file", "source": "a.csv", "options": {"encoding": "cp1252"}, "system": "Own"},
    ]
    run_file = tmp_path / "run.toml"
    run_file.write_text(
        '[model]\nname = "m"\n[[rewards]]\nuse = "builtin:number"\n'
        '[tasks]\nheld_out = "hf:set"\noptions = { split = "hard" }\n'
    )
    assert benchmark(run_file) == ("hf:set", {"split": "hard"}, None, ["builtin:number"])

    run_file.write_text('[model]\nname = "m"\n[[rewards]]\nuse = "builtin:number"\n')
    with pytest.raises(NodeError, match="names no tasks"):
        benchmark(run_file)
    rewards = ["builtin:number", DIGIT | {"sources": ["file"]}]
    run = RunConfig(run_file, tasks={"mix": mix, "system": "Common"}, rewards=rewards)
    assert benchmark(run, "hf:set")[1:] == ({"name": "main", "split": "hard"}, "Common", ["builtin:number"])
    both = ["builtin:number", "builtin:regex"]
    assert benchmark(run, tmp_path / "a.csv")[1:] == ({"encoding": "cp1252"}, "Own", both)
    with pytest.raises(NodeError, match="rewards differ by source"):
        benchmark(run, "other.jsonl")
    run = RunConfig(run_file, tasks={"mix": mix, "system": "Common"}, rewards=rewards[:1])
    assert benchmark(run, "other.jsonl")[1:] == ({}, "Common", ["builtin:number"])


def test_a_benchmark_has_the_levels_and_the_episode_limits_that_it_would_have_in_a_run():
    def config(**tasks):
        return RunConfig(model="m", tasks=tasks, rewards="builtin:number", episodes={"timeout": 5})

    run = config(source="gym:leg_counting", held_out="gym:chain_sum", difficulty=[1, 3])
    assert evaluation_config(run, "gym:leg_counting").settings.tasks.difficulty == (1, 3)
    assert evaluation_config(run, "gym:chain_sum").settings.tasks.difficulty is None
    limits = evaluation_config(run, "verifiers:wordle").settings.episodes
    assert limits == config(source="verifiers:wordle").settings.episodes != run.settings.episodes


def test_mistakes_are_named_and_no_file_is_overwritten(runs, tmp_path):
    folder, _ = runs
    taken = write_jsonl(tmp_path / "taken.jsonl", ["kept"])
    for arguments, cause in [
        ({"output": taken}, "exists"),
        ({"greedy": True, "samples": 4}, "one completion"),
        ({"limit": 0}, "limit is 2 to"),
        ({"against_step": 1}, "of which run"),
        ({"tasks": tmp_path / "missing.jsonl"}, "missing.jsonl"),
        ({"folder": folder / "a/run", "against_step": 2}, "step 2 with itself"),
    ]:
        with pytest.raises(NodeError, match=cause):
            evaluate(folder / "a/run.toml", **arguments)
    assert read_jsonl(taken) == ["kept"]
    (tmp_path / "excel.csv").write_text("question\nZoë\nJosé\n", encoding="cp1252")
    config = RunConfig(folder / "a/run.toml", tasks={"options": {"encoding": "cp1252"}})
    with pytest.raises(NodeError, match="options are for its own source"):
        evaluate(config, tasks=tmp_path / "excel.csv")
