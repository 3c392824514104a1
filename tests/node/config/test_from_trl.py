"""docs/migrating.md against the installed TRL, our settings, and what we say of TRL's names."""

import dataclasses
import json
import re
import tomllib

import pytest
from transformers import TrainingArguments
from trl import GRPOConfig

from kit import ROOT
from rollswarm.node import NodeError
from rollswarm.node.config.settings import parse_settings
from rollswarm.node.tasks.max_tokens import PREFERRED_MAX_TOKENS

PAGE = (ROOT / "docs" / "migrating.md").read_text()
ROWS = [line[2:-2].split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
VERDICTS = [
    (name, *row[1:])
    for row in ROWS
    if row[1] in ("same", "renamed", "not needed", "unsupported")
    for name in re.findall(r"`(\w+)`", row[0])
]
THEIRS = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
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
            ours(**{name: 1})
        if verdict == "same":
            assert f"belongs under [{here[1:].partition('.')[0]}]" in str(caught.value)
        elif verdict == "renamed":
            assert here.split("`")[1] in str(caught.value)
        else:
            assert not re.search("Did you mean|The settings here|is called|belongs", str(caught.value))
