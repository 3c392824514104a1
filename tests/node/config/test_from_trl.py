"""docs/migrating.md against the installed TRL, our settings, and what we say of TRL's names."""

import dataclasses
import json
import re
import tomllib

import pytest
import tomlkit
from transformers import TrainingArguments
from trl import GRPOConfig

from kit import ROOT
from rollswarm.node import NodeError, RunConfig
from rollswarm.node.config.settings import parse_settings, read_settings
from rollswarm.node.report.format import printable_error
from rollswarm.node.tasks.max_tokens import PREFERRED_MAX_TOKENS

PAGE = (ROOT / "docs" / "migrating.md").read_text()
ROWS = [line[2:-2].split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
VERDICTS = [
    (name, *row[1:])
    for row in ROWS
    if row[1] in ("same", "renamed", "not needed", "unsupported")
    for name in re.findall(r"`(\w+)`", row[0])
]
THEIRS = {
    field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
    for field in dataclasses.fields(GRPOConfig)
}
LEAST = {"model": {"name": "m"}, "tasks": {"source": "t"}, "rewards": [{"use": "r"}]}


def ours(**tables):
    sections = parse_settings(LEAST | tables, "run").model_dump()
    sections["rewards"] = sections["rewards"][0]
    return {
        f"{name}.{key}": value
        for name, section in sections.items()
        if isinstance(section, dict)
        for key, value in section.items()
    }


def test_each_field_of_grpoconfigs_own_has_one_verdict_and_none_is_made_up():
    names = [name for name, *_ in VERDICTS]
    assert len(names) == len(set(names)) and set(names) <= set(THEIRS)
    assert set(THEIRS) - set(names) <= {field.name for field in dataclasses.fields(TrainingArguments)}


def test_each_setting_that_the_page_names_exists_and_its_example_is_valid():
    settings = ours(lora={})
    sections = "|".join({name.partition(".")[0] for name in settings})
    assert set(re.findall(rf"`((?:{sections})\.\w+)", PAGE)) - {"rewards.py"} <= set(settings)
    assert ours(**tomllib.loads(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)[0]))["loss.kl"] == 0.001


def test_the_defaults_that_differ_are_listed_as_they_are():
    listed = {row[0].strip("`"): (json.loads(row[1]), json.loads(row[3])) for row in ROWS if len(row) == 4}
    twins = {name: ours().get(here.split("`")[1]) for name, verdict, here in VERDICTS if verdict == "same"}
    twins |= {name: ours()[here.strip("`")] for name, _, here in VERDICTS if here.strip("`") in ours()}
    twins["lr_scheduler_type"] = ours()["training.schedule"]
    twins["max_completion_length"] = PREFERRED_MAX_TOKENS  # A new run's, where the model's context is long.
    unlike = {"max_steps", "save_steps", "eval_steps", "data_seed", "epsilon_high", "delta"}  # Unset in TRL.
    unlike |= {"gradient_checkpointing", "chat_template_kwargs"}
    differing = {name: (THEIRS[name], value) for name, value in twins.items() if THEIRS[name] != value}
    assert {name: pair for name, pair in differing.items() if name not in unlike} == listed


def test_a_name_of_trls_in_a_run_file_is_answered_as_the_page_has_it():
    for name, verdict, here in VERDICTS:
        with pytest.raises(NodeError) as caught:
            ours(**{name: "unusual"})
        if verdict == "same":
            assert f"belongs under [{here[1:].partition('.')[0]}]" in str(caught.value)
        elif verdict == "renamed":
            assert here.split("`")[1] in str(caught.value)
        else:
            assert not re.search("Did you mean|The settings here|is called|belongs", str(caught.value))


DIFFERING = {
    *("per_device_train_batch_size", "num_train_epochs", "learning_rate", "lr_scheduler_type", "seed"),
    *("max_completion_length", "scale_rewards", "epsilon", "disable_dropout", "eval_strategy", "save_steps"),
}
"""The fields whose defaults ask for something else than ours do."""


def reported(call):
    """The lines of the error that `call` raises, by the field that each is about."""
    with pytest.raises(NodeError) as caught:
        call()
    heading, *lines = printable_error(str(caught.value)).split("\n  - ")
    assert not re.search("Did you mean|The settings here|no counterpart", str(caught.value))
    lines = lines or [heading.partition(": ")[2]]
    return {line.split()[0].rpartition(".")[2].rstrip(":"): line for line in lines}


@pytest.mark.parametrize("section", [None, "training", "grpo", "rewards"])
def test_all_of_trls_defaults_at_once_are_accepted_or_explained_wherever_they_stand(section):
    tables = {None: THEIRS, "rewards": {"rewards": [{"use": "r"} | THEIRS]}}.get(section, {section: THEIRS})
    in_their_place = {"learning_rate", "seed"} if section == "training" else set()
    assert reported(lambda: RunConfig(**LEAST | tables)).keys() == DIFFERING - in_their_place


def test_no_field_is_ignored_whatever_unusual_value_it_has():
    unusual = dict.fromkeys(THEIRS, 0.123)
    lines = reported(lambda: ours(**unusual))
    assert lines.keys() == THEIRS.keys() and all(len(line.split()) > 3 for line in lines.values())


def test_a_whole_config_that_the_run_matches_is_accepted_and_changes_nothing():
    config = GRPOConfig(
        num_generations=4,
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        max_steps=50,
        beta=0.04,
        epsilon_high=0.28,
        disable_dropout=True,
        eval_strategy="steps",
        eval_steps=5,
        bf16=False,
    ).to_dict()
    del config["accelerator_config"]
    tables = LEAST | {
        "sampling": {"group_size": 4, "max_tokens": 512},
        "training": {
            "steps": 50,
            "groups_per_step": 3,
            "learning_rate": 1e-6,
            "schedule": "linear",
            "seed": 42,
        }
        | {"checkpoint_every": 500, "gradient_checkpointing": True, "precision": "float32"},
        "loss": {"kl": 0.04, "scale_rewards": "group"},
        "eval": {"every": 5},
    }
    assert RunConfig(**tables, **config).settings == RunConfig(**tables).settings


@pytest.mark.parametrize(
    ("pasted", "tables", "refused"),
    [
        ({"max_completion_length": 256, "eval_steps": 20}, {}, {"max_completion_length", "eval_steps"}),
        ({"max_completion_length": None, "top_p": True}, {}, {"max_completion_length", "top_p"}),
        ({"learning_rate": 1e-5}, {"lora": {"top_p": 1}}, {"learning_rate"}),
        ({"epsilon": 0.2, "loss_type": "grpo", "beta": 1}, {"loss": {"name": "grpo"}}, {"beta"}),
        ({"loss_type": "grpo", "epsilon": 3e-4}, {"loss": {"name": "gspo"}}, {"loss_type", "epsilon"}),
        ({"loss_type": "dapo"}, {"loss": {"use": "l.py:f"}}, {"loss_type"}),
        ({"epsilon_high": 5.0, "scale_rewards": True}, {"loss": {"name": "cispo"}}, {"scale_rewards"}),
        ({"lr_scheduler_type": "constant"}, {"training": {"warmup_steps": 5}}, {"lr_scheduler_type"}),
        ({"per_device_train_batch_size": 64, "steps_per_generation": 4}, {}, {"steps_per_generation"}),
        ({"reward_weights": [1.0, 2.0], "num_train_epochs": 1}, {}, {"reward_weights", "num_train_epochs"}),
        (
            {"max_steps": 7, "beta": 0.1},
            {"training": {"steps": 7, "warmup_steps": 0.1}, "lora": {"r": 8}},
            {"beta", "warmup_steps", "r"},
        ),
    ],
)
def test_a_value_is_accepted_only_if_the_run_does_what_it_asks(pasted, tables, refused):
    assert reported(lambda: ours(**tables, **pasted)).keys() == refused


@pytest.mark.parametrize(
    "pasted",
    [
        "config = GRPOConfig(\n    num_generations=4,  # Few.\n    top_p=1.0,\n    use_vllm=True,\n"
        '    min_p=None,\n    hub_token="hf_secret",\n    beta=args.beta\n)',
        'GRPOConfig(num_generations=4, top_p=1.0, use_vllm=True, hub_token="hf_secret", beta=0.1)',
        "num_generations: 4\ntop_p: 1.0\nuse_vllm: true\nmin_p: null\nhub_token: hf_secret\nbeta: 0.1",
        "num_generations = 4\ntop_p = 1.0\nuse_vllm = True\nhub_token = hf_secret\nbeta = 0.1",
    ],
    ids=["python", "one line", "yaml", "nearly toml"],
)
def test_fields_in_another_syntax_are_explained_at_once_too(tmp_path, pasted):
    (tmp_path / "run.toml").write_text(f"{tomlkit.dumps(LEAST)}[training]\n{pasted}\n")
    lines = reported(lambda: read_settings(tmp_path / "run.toml"))
    assert lines.keys() == {"TRL's", "num_generations", "use_vllm", "hub_token", "beta"}
    assert "not valid TOML" in lines["TRL's"] and "hf_secret" not in str(lines)
    assert "is called sampling.group_size here. This run has 8." in lines["num_generations"]
