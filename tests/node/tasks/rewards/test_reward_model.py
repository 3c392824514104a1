"""`builtin:reward_model` against TRL and transformers' pipeline. It runs in this process, to save imports."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline
from trl import GRPOConfig, GRPOTrainer

from kit.models import ARCHITECTURES, EOS, TEMPLATE, VOCABULARY, tiny_tokenizer
from rollswarm.node.config.settings import RewardSettings
from rollswarm.node.config.user_code import CodeLoader
from rollswarm.node.errors import NodeError, TransientError
from rollswarm.node.tasks.rewards.adapter import RewardFunction
from rollswarm.node.tasks.rewards.protocol import FinalAnswer, RewardCall
from rollswarm.node.tasks.rewards.registry import find_reward

TEXTS = [" fine.", " a long and rather dull affair, all told.", "", " <think>never ends", " fine."]
CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "How was it?"}]
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
MOODS = {0: "sad", 1: "calm", 2: "glad"}


def save_classifier(folder, architecture, template, seed=0, **settings):
    config = AutoConfig.for_model(architecture, vocab_size=VOCABULARY, eos_token_id=EOS, **settings)
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny_tokenizer(template)
    if architecture == "llama":
        tokenizer.pad_token = None
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def one_logit(tmp_path_factory):
    """A decoder with a chat template, and with no padding token."""
    folder = tmp_path_factory.mktemp("one-logit")
    return save_classifier(folder, "llama", TEMPLATE, num_labels=1, **ARCHITECTURES["llama"])


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    """An encoder with three labels, a context of 64 tokens and no chat template."""
    return save_classifier(tmp_path_factory.mktemp("moods"), "bert", None, id2label=MOODS, **ENCODER)


def find(model, **options):
    settings = RewardSettings(use="builtin:reward_model", options={"model": str(model), **options})
    return find_reward(settings, CodeLoader(Path(), {}))


def load(model, **options):
    return RewardFunction(find(model, **options).code_ref)


def outcome_of(function, prompt, texts, **episodes):
    answers = [FinalAnswer(None if "<think>" in text else text) for text in texts]
    call = RewardCall(prompt, {}, texts, [[] for _ in texts], [True] * len(texts), answers, 0, 1, **episodes)
    outcome = asyncio.run(function.score(call))
    assert not outcome.failure
    return outcome


def classify(model, texts, label, **options):
    results = pipeline("text-classification", str(model), top_k=None, device="cpu")(texts, **options)
    return pytest.approx(
        [item["score"] for result in results for item in result if item["label"] == label], abs=1e-5
    )


def reply(text):
    return {"role": "assistant", "content": text}


def test_a_model_with_one_logit_gives_trls_rewards_for_text_chats_and_episodes(
    one_logit, model_folder, tmp_path
):
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = GRPOTrainer(str(model_folder), str(one_logit), config, Dataset.from_dict({"prompt": ["x"]}))

    def trl(prompt, completions):
        count = len(completions)
        rewards = trainer._calculate_rewards([{}] * count, [prompt] * count, completions, [[]] * count)
        assert len(set(rewards[:, 0].tolist())) > 1
        return pytest.approx(rewards[:, 0].tolist(), abs=1e-5)

    function = load(one_logit)
    assert outcome_of(function, "It was", TEXTS).values == trl("It was", TEXTS)
    assert outcome_of(function, CHAT, TEXTS).values == trl(CHAT, [[reply(text)] for text in TEXTS])
    dialogues = [[reply(first), {"role": "user", "content": "Sure?"}, reply("Yes")] for first in "AB"]
    assert outcome_of(function, CHAT, ["Yes"] * 2, dialogues=dialogues).values == trl(CHAT, dialogues)
    parsed = [[reply(first), {"role": "tool", "name": "f", "content": "3"}, reply("Yes")] for first in "CD"]
    with_tools = outcome_of(function, CHAT, ["Yes"] * 2, dialogues=dialogues, messages=parsed)
    assert with_tools.values == trl(CHAT, parsed)
    as_chat = outcome_of(load(one_logit, chat_template=True), "How was it?", TEXTS)
    assert as_chat.values == trl(CHAT[1:], [[reply(text)] for text in TEXTS])


@pytest.mark.parametrize(("output", "applied"), [("probability", "softmax"), ("logit", "none")])
def test_a_model_with_labels_gives_what_transformers_pipeline_gives(moods, output, applied):
    function = load(moods, label="glad", output=output)
    expected = classify(moods, [f"It was{text}" for text in TEXTS], "glad", function_to_apply=applied)
    assert outcome_of(function, "It was", TEXTS).values == expected
    joined = classify(moods, ["Be kind.\n\nHow was it?\n\nGood"], "glad", function_to_apply=applied)
    assert outcome_of(function, CHAT, ["Good"]).values == joined


def test_independent_labels_and_a_single_logit_get_a_sigmoid(one_logit, tmp_path):
    tags = save_classifier(
        tmp_path, "bert", None, id2label=MOODS, problem_type="multi_label_classification", **ENCODER
    )
    scores = outcome_of(load(tags, label="sad", output="probability", include_prompt=False), "Q", TEXTS)
    assert scores.values == classify(tags, TEXTS, "sad")
    function = load(one_logit, output="probability", special_tokens=True)
    assert outcome_of(function, "It was", [" good"]).values == classify(one_logit, ["It was good"], "LABEL_0")


def test_a_long_text_loses_its_start_and_is_counted(moods):
    outcome = outcome_of(load(moods, label="calm", output="probability"), "x" * 60, ["abc", "abcdefgh"])
    # The tokenizer has a token for each byte, and adds one at the start.
    assert outcome.values == classify(moods, ["x" * 60 + "abc", "x" * 55 + "abcdefgh"], "calm")
    assert outcome.metrics == {"reward_model/truncated": [0.0, 1.0]}


def test_a_score_depends_on_neither_order_nor_batching_nor_earlier_groups(one_logit):
    function = load(one_logit, include_prompt=False)
    first = outcome_of(function, "Q", TEXTS).values
    outcome_of(function, "Q", ["another group" * 9])
    assert outcome_of(function, "Q", TEXTS[::-1]).values == first[::-1]
    singly = outcome_of(load(one_logit, include_prompt=False, batch_tokens=1), "Q", TEXTS).values
    assert singly == pytest.approx(first, abs=1e-5)


def test_no_batch_has_more_tokens_than_its_limit_unless_it_is_one_text(one_logit):
    shapes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            shapes.append(tuple(inputs[0].shape))

    function = load(one_logit, include_prompt=False, batch_tokens=20)
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        outcome_of(function, "Q", ["a" * length for length in (30, 2, 10, 5, 6, 5, 9)])
    assert shapes == [(3, 6), (2, 10), (1, 30)]


def test_the_digest_covers_the_files_and_what_changes_a_score_but_not_the_place(moods, tmp_path):
    digest = find(moods, label="sad").digest
    copy = shutil.copytree(moods, tmp_path / "copy")
    (copy / "README.md").write_text("A model.")
    assert find(copy, label="sad", device="cuda:1", batch_tokens=7).digest == digest
    others = [find(copy, label="glad").digest, find(copy, label="sad", output="probability").digest]
    others.append(find(save_classifier(copy, "bert", None, 1, id2label=MOODS, **ENCODER), label="sad").digest)
    tiny_tokenizer(None, merges=True).save_pretrained(copy)
    others.append(find(copy, label="sad").digest)
    assert len({digest, *others}) == 5


def test_a_restarted_process_refuses_files_that_changed_after_they_were_hashed(moods, tmp_path):
    copy = shutil.copytree(moods, tmp_path / "copy")
    reward = find(copy, label="sad")
    save_classifier(copy, "bert", None, 1, id2label=MOODS, **ENCODER)
    with pytest.raises(NodeError, match="have changed"):
        RewardFunction(reward.code_ref)


def test_a_hub_id_is_read_at_its_revision_and_hashed_as_its_folder_is(moods, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "models--someone--moods"
    shutil.copytree(moods, cache / "snapshots" / ("a" * 40))
    save_classifier(cache / "snapshots" / ("b" * 40), "bert", None, 1, id2label=MOODS, **ENCODER)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("b" * 40)
    assert find("someone/moods", revision="a" * 40).digest == find(moods).digest
    assert find("someone/moods").digest != find(moods).digest
    with pytest.raises(TransientError, match='cannot download "someone/else"'):
        find("someone/else")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'needs the option "label": .* has the labels sad, calm, glad'),
        ({"label": "GLAD"}, 'no label "GLAD"'),
        ({"label": "sad", "max_tokens": 65}, "reads at most 64"),
        ({"label": "sad", "chat_template": True}, "no chat template"),
        ({"label": "sad", "device": "tpu"}, "no device 'tpu'"),
        ({"label": "sad", "revision": "main"}, "is a folder"),
        ({"lable": "sad"}, "Did you mean label"),
    ],
)
def test_a_wrong_option_is_named(moods, options, message):
    with pytest.raises(NodeError, match=message):
        load(moods, **options)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_model_that_cannot_score_is_refused(one_logit, model_folder, tmp_path):
    with pytest.raises(NodeError, match="there is no folder"):
        find(tmp_path / "absent")
    with pytest.raises(NodeError, match=r"needs a sequence classifier, and .* is a LlamaForCausalLM"):
        load(model_folder)
    headless = shutil.copytree(model_folder, tmp_path / "headless")
    edit_config(headless, architectures=["LlamaForSequenceClassification"], id2label={0: "score"})
    with pytest.raises(NodeError, match=r"no weights for score\.weight"):
        load(headless)
    bare = shutil.copytree(one_logit, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(NodeError, match="tokenizer"):
        load(bare)
    pickled = shutil.copytree(one_logit, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(NodeError, match="weights in safetensors"):
        load(pickled)


def test_a_models_own_code_is_never_run(one_logit, tmp_path):
    folder = shutil.copytree(one_logit, tmp_path / "custom")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(NodeError, match="own code is never run"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_config_can_name_neither_a_kernel_nor_other_weights(one_logit, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = shutil.copytree(one_logit, tmp_path / "custom")
    edit_config(folder, attn_implementation="someone/kernel", transformers_weights="other.safetensors")
    assert outcome_of(load(folder), "Q", TEXTS).values == outcome_of(load(one_logit), "Q", TEXTS).values
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(NodeError, match="is quantized"):
        load(folder)
