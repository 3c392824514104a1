from pathlib import Path

import numpy as np
import pytest

from rollswarm.node import NodeError
from rollswarm.node.config.settings import parse_settings, read_settings, read_tables

LEAST = '[model]\nname = "m"\n[tasks]\nsource = "t.jsonl"\n[[rewards]]\nuse = "builtin:number"\n'
WITH_AGENT = LEAST.replace("[[rewards]]", "agent = %s\n[[rewards]]")


@pytest.mark.parametrize(
    "data",
    [LEAST.encode(), LEAST.encode("utf-8-sig"), LEAST.encode("utf-16"), LEAST.replace("\n", "\r\n").encode()],
    ids=["plain", "byte-order mark", "utf-16", "crlf"],
)
def test_a_model_tasks_and_a_reward_are_enough_however_the_file_was_saved(tmp_path, data):
    (tmp_path / "run.toml").write_bytes(data)
    settings = read_settings(tmp_path / "run.toml")
    assert (settings.model.name, settings.sampling.max_tokens, settings.training.max_lag) == ("m", 256, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "model is missing"),
        (LEAST + "[training\n", "not valid TOML.*line 7"),
        (LEAST + "[training]\nlearning_rat = 1e-5", "training.learning_rat .* Did you mean learning_rate"),
        (LEAST + "[trainig]\nsteps = 1", "Did you mean training"),
        (LEAST + "[training]\ntemperature = 0.7", r"belongs under \[sampling\]"),
        (LEAST.replace("name", "nme"), "model.nme .* Did you mean name"),
        (LEAST + "[training]\nsteps = 0", r"training.steps: .* equal to 1 \(found: 0\)"),
        (LEAST + "[training]\nsteps = true", "training.steps: .* integer"),
        (LEAST + '[training]\nlearning_rate = "1e-5"', "learning_rate: .* number.* without quotes"),
        (LEAST + "[training]\nlearning_rate = nan", "training.learning_rate: .* finite"),
        (LEAST + '[verification]\nnumerics = "fp8"', "'exact', 'fp16' or 'bf16'"),
        (LEAST + "[sampling]\ngroup_size = 1", "sampling.group_size"),
        (LEAST + "[sampling]\ntemperature = 0", "sampling.temperature"),
        (LEAST + "[sampling]\ngroup_size = 256\nmax_tokens = 60000", "group_size × max_tokens"),
        (LEAST + "[sampling]\ntop_p = 0.9", "top_p is not supported: honest workers"),
        (LEAST + 'weight = "much"', r"rewards\[1\].weight"),
        (LEAST.replace("[[rewards]]", "[rewards]"), "double brackets"),
        ('model = "m"\n' + LEAST.partition('"m"')[2], r"model: input should be a \[section\]"),
        (LEAST.replace("[model]", "[Model]"), "Model is not .* Did you mean model.* lower case"),
        (LEAST + "[training]\nLearning-Rate = 1e-5", "Did you mean learning_rate"),
        (LEAST + "wieght = 2", r"rewards\[1\].wieght .* Did you mean weight"),
        (LEAST + "[lora]\nrnak = 2", "lora.rnak .* Did you mean rank"),
        (LEAST + '[lora]\ntargets = "all-linear"', "Leave it out to adapt every linear layer"),
        (LEAST + '[lora]\ntargets = ["all-linear"]', "Leave it out to adapt every linear layer"),
        (LEAST + "[training]\ntemprature = 1", "Did you mean sampling.temperature"),
        (LEAST + "[training]\nnum_generation = 4", "Did you mean sampling.group_size"),
        (LEAST + "[training]\nnum_generations = 4", "num_generations is called sampling.group_size"),
        (LEAST + "[training.lora]\nrank = 2", r"section of its own: \[lora\]"),
        (LEAST + "[loss]\nweight = 2", r"belongs under \[\[rewards\]\]"),
        (LEAST + "[loss]\nuse_vllm = true", "use_vllm is not needed: each worker"),
        (LEAST + "[loss]\nvllm_device = 1", "TRL setting with no counterpart"),
        (LEAST + "temperature = 1.0", r"rewards\[1\].temperature belongs under"),
        (LEAST + "[eval]\nzzz = 1", "The settings here are: tasks, every"),
        (LEAST + '[loss]\nname = "GRPO"', "loss.name: .* Did you mean 'grpo'"),
        (LEAST + '[loss]\nname = "Dr. GRPO"', "Did you mean 'dr_grpo'"),
        (LEAST + '[training]\nschedule = "cosin"', "Did you mean 'cosine'"),
        (LEAST + '[loss]\nname = "cispo"\nclip_high = 5', "clip_high means nothing for cispo"),
        (LEAST + "[loss]\nclip_high = 5", r"clip_high \(5\) means nothing above max_ratio \(4\)"),
        (LEAST + '[loss]\nuse = "l.py:f"\nmax_ratio = 2', "max_ratio means nothing with loss.use"),
        (LEAST + "[sampling]\nmin_p = 0.1", "min_p is not supported: honest workers"),
        (LEAST + "[training]\nrepetition_penalty = 1.1", "repetition_penalty is not supported: a proof"),
        (LEAST + '[sampling]\nstop = "###"', "sampling.stop: .* square brackets"),
        (LEAST.replace('"m"', "\u201cm\u201d"), "line 2.*curly quotes"),
        (LEAST.replace('"m"', '"m\u201d'), "line 2.*curly quotes"),
        (LEAST.replace("name =", "name\u00a0="), "line 2.*no-break"),
        (LEAST.replace("t.jsonl", r"C:\Users\me\t.jsonl"), "line 4.*Write paths with /"),
        (LEAST.replace("t.jsonl", r"data\tasks.jsonl"), "tasks.source: write a path with /"),
        (LEAST.replace('"t.jsonl"', r"'data\tasks.jsonl'"), "tasks.source: write a path with /"),
        (LEAST + r'options = {say = "Use \boxed{}"}', r"rewards\[1\].options.say: its \\b .*'single quotes'"),
        (WITH_AGENT % repr("x" * 901), "tasks.agent: string should have at most 900"),
        (WITH_AGENT % r"'my\agent.py:f'", "tasks.agent: write a path with /"),
        (WITH_AGENT % '["sleep", 1]', "tasks.agent: give a function.* words in quotes"),
        (WITH_AGENT % "[]", "tasks.agent: give a function"),
        (LEAST + '[[tasks.mix]]\nname = "a"\nsource = "t"\nagent = {}', r"mix\[1\].agent: give a function"),
        (LEAST + "[loss]\nmask_truncated = True", "`mask_truncated = True`. Write true and false"),
        (LEAST + "[loss]\nname = dapo", "Put text in quotes"),
        (LEAST + "[loss]\nkl = 0,5", "Write a number as"),
        (LEAST + "[loss]\nkl: 0.5", "Write NAME = VALUE"),
        (LEAST + "[model]\n", "each section and setting once"),
        (f"```toml\n{LEAST}```", "line 1.*code fence"),
        ("format = 2\n" + LEAST, "format"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (LEAST + "#" * 2_000_000, "over the 1,048,576 characters"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_run_file_gets_one_line_that_names_the_cause(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(NodeError, match=rf"run\.toml.*{cause}") as caught:
        read_settings(tmp_path / "run.toml")
    assert "\n" not in str(caught.value)


def test_an_unreadable_run_file_says_why(tmp_path):
    (tmp_path / "latin.toml").write_bytes("# café au lait".encode("latin-1"))
    for name, cause in [("absent.toml", "No such file"), ("", "Is a directory"), ("latin.toml", "not UTF-8")]:
        with pytest.raises(NodeError, match=cause):
            read_settings(tmp_path / name)


@pytest.mark.parametrize(
    ("more", "rate"),
    [
        ("", 1e-5),
        ("[lora]", 1e-4),
        ("[lora]\n[training]\nsteps = 3", 1e-4),
        ("[lora]\n[training]\nlearning_rate = 1e-5", 1e-5),
    ],
)
def test_an_adapter_learns_faster_unless_a_rate_is_given(tmp_path, more, rate):
    (tmp_path / "run.toml").write_text(LEAST + more)
    assert read_settings(tmp_path / "run.toml").training.learning_rate == rate


def test_a_programs_tables_give_what_the_same_file_gives_and_the_same_errors(tmp_path):
    (path := tmp_path / "run.toml").write_text(LEAST + '[sampling]\nstop = ["."]\ngroup_size = 4')
    tables = read_tables(path) | {
        "model": {"name": Path("m")},
        "sampling": {"stop": (".",), "group_size": np.int64(4)},
    }
    assert parse_settings(tables, "train()") == read_settings(path)
    with pytest.raises(NodeError, match=r"^train\(\): loss.beta is called loss.kl"):
        parse_settings(tables | {"loss": {"beta": 0.1}}, "train()")
    with pytest.raises(NodeError, match=r"tasks\.system: give text.* not set"):
        parse_settings(tables | {"tasks": {"source": "t", "system": {"Hi"}}}, "train()")
