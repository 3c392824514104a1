"""Rewards, stop strings and environments go by a reply's final answer, however reasoning is marked."""

import psutil
import pytest

from kit.models import EOS, TEMPLATE, tiny_tokenizer
from kit.tasks.episodes import observations, staged
from kit.tasks.rewards import needs_bubblewrap
from kit.tasks.templates import NAMES, tokenizer_of
from rollswarm.node.reasoning import Reasoning
from rollswarm.node.report.detokenize import Detokenizer

OPENS_THE_BLOCK = TEMPLATE.replace("a:{% endif %}", "a:<think>\n{% endif %}")
SUM = {"question": "3 + 4?", "answer": 7}


def with_special_tags(template=TEMPLATE):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>", "<|user|>"], special_tokens=True)
    return tokenizer


def scored(replies, rewards="builtin:number", tokenizer=None, row=SUM, tasks=None, **tables):
    with staged(tokenizer, tasks={"source": [row], **(tasks or {})}, rewards=rewards, **tables) as stage:
        return stage.score(replies)


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("7", None, "7"),
        (" 7\n", None, " 7\n"),
        ("<think>\n4?\n</think>\n\n7", "4?", "7"),
        ("4</think>7", "4", "7"),
        ("Well. <think>4</think> 7", "4", "7"),
        ("<think>4</think>5<think>6</think>7", "4", "7"),
        ("<think>It is 7", "It is 7", None),
        ("<think>4</think>7<think>or", "or", None),
        ("<think>7</think>", "7", ""),
        ("<think>4</think>\n    return 7", "4", "    return 7"),
        ("<reasoning>4</reasoning>\n<answer>7</answer>", "4", "<answer>7</answer>"),
        ("<doc><reasoning>4</reasoning></doc>", None, "<doc><reasoning>4</reasoning></doc>"),
        ("<|channel|>final<|message|>7", None, "7"),
    ],
)
def test_a_reply_is_divided_into_its_reasoning_and_its_answer(reply, reasoning, answer):
    assert Reasoning().split(reply) == (reasoning, answer)


def test_a_model_without_tags_of_its_own_may_mention_one():
    assert Reasoning(()).split("Write <think> first.") == (None, "Write <think> first.")
    assert Reasoning(()).split("Well. <think>4</think>7") == ("4", "7")


@pytest.mark.parametrize("special_tags", [True, False])
def test_every_real_template_that_shows_reasoning_has_its_answer_found(special_tags):
    thoughts = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Perhaps 4")
    chat = [{"role": "user", "content": "3 + 4?"}, {"role": "assistant", "content": "7", **thoughts}]
    tried = []
    with staged(tasks=[SUM], rewards="builtin:exact") as stage:
        for name in NAMES:
            tokenizer = tokenizer_of(name, special_tags=special_tags)
            if "think" not in tokenizer.chat_template and "reasoning" not in tokenizer.chat_template:
                continue
            turn = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("3 + 4?")[2]
            stage.use(tokenizer, context=9999)
            header = tokenizer.decode(stage.prompts.encode(stage.suite.source.at(0))).rpartition("3 + 4?")[2]
            if "Perhaps 4" in turn and turn.startswith(header):
                said = turn.removeprefix(header).rpartition("7")[0]
                unfinished = said.partition("Perhaps 4")[0] + "7"
                assert stage.score([said + "7", said + "4", unfinished]).scores.rewards == [1, 0, 0], name
                tried.append(name)
    families = ("qwen3", "qwen3_5_think", "gemma4_v5", "glm4_7", "gptoss", "mistral_large_4", "inkling")
    assert set(families) <= set(tried) and len(tried) > 30


BUILTINS = [
    pytest.param({"use": "builtin:number"}, {}, "7", "4", id="number"),
    pytest.param({"use": "builtin:exact"}, {}, "7", "4", id="exact"),
    pytest.param({"use": "builtin:regex", "options": {"pattern": "7|^$"}}, {}, "7", "4", id="regex"),
    pytest.param({"use": "builtin:json_schema"}, {"schema": {"const": 7}}, "7", "4", id="json_schema"),
    pytest.param({"use": "builtin:math"}, {}, r"\boxed{7}", r"\boxed{4}", id="math", marks=needs_bubblewrap),
    pytest.param(
        {"use": "builtin:unit_tests"},
        {"test_list": ["assert f() == 7"]},
        "```python\ndef f(): return 7\n```",
        "No idea.",
        id="unit_tests",
        marks=needs_bubblewrap,
    ),
    pytest.param(
        {"use": "builtin:gym"},
        {"answer": "7", "gym": {"name": "chain_sum"}, "metadata": {}},
        "<answer>7</answer>",
        "four",
        id="gym",
        marks=needs_bubblewrap,
    ),
]


@pytest.mark.parametrize(("reward", "columns", "right", "wrong"), BUILTINS)
def test_a_builtin_reads_the_final_answer_and_gives_an_unfinished_block_nothing(
    reward, columns, right, wrong
):
    replies = [f"{wrong}\n</think>{right}", f"{right}\n</think>{wrong}", right]
    with staged(tasks=[SUM | columns], rewards=reward) as stage:
        for make in (tiny_tokenizer, with_special_tags):
            stage.use(make(OPENS_THE_BLOCK))
            assert stage.score(replies).scores.rewards == [1, 0, 0]
            stage.use(make(TEMPLATE))
            assert stage.score([f"<think>{reply}" for reply in replies]).scores.rewards == [1, 0, 0]


def test_length_and_regex_read_the_reasoning_only_if_they_are_asked_to():
    options = [
        ("length", {"target": 3}),
        ("length", {"target": 2, "unit": "characters"}),
        ("length", {"target": 9, "reasoning": True}),
        ("regex", {"pattern": "</think>"}),
        ("regex", {"pattern": r"^<think>.*<\/think>\d+$"}),
        ("regex", {"pattern": "four", "reasoning": True}),
        ("regex", {"pattern": "</think>", "reasoning": False}),
    ]
    rewards = [{"use": f"builtin:{name}", "options": chosen} for name, chosen in options]
    parts = scored(["<think>four</think>77", "<think>four"], rewards, with_special_tags()).scores.parts
    assert list(parts.values()) == [[1, 0], [1, 0], [1, 0.75], [1, 0], [1, 0], [1, 1], [0, 0]]


def test_an_own_reward_sees_the_whole_block_and_may_ask_for_the_answer():
    def shown(completions, final_answers, log_extra):
        log_extra("seen", list(zip(completions, final_answers, strict=True)))
        return [0] * len(completions)

    rewards = ["trl.rewards:think_format_reward", shown]
    scores = scored(
        ["4<|user|></think><answer>7</answer>", "4"], rewards, with_special_tags(OPENS_THE_BLOCK)
    ).scores
    assert scores.parts["think_format_reward"] == [1, 0]
    assert scores.extras["seen"] == [
        ["<think>\n4</think><answer>7</answer>", "<answer>7</answer>"],
        ["<think>\n4", None],
    ]


@pytest.mark.parametrize(
    ("prompt", "tasks", "is_open"),
    [
        ("Reason after <think>, and then answer.", {}, False),
        ("Reason after <think>, and then answer.", {"chat_template": False}, False),
        ("Reason in <think></think>. 3 + 4?\n<think>", {"chat_template": False}, True),
        ([{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>So,"}], {}, True),
        (
            [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think></think>So,"}],
            {},
            False,
        ),
        ("<s>u:3 + 4?\na:<think>\nFirst,", {}, True),
    ],
    ids=["a mention", "a mention in plain text", "plain text", "a prefill", "a closed prefill", "rendered"],
)
def test_a_prompt_opens_a_block_only_in_the_models_own_turn(prompt, tasks, is_open):
    marked = scored(["7", "4</think>7"], row={"prompt": prompt, "answer": 7}, tasks=tasks)
    assert marked.scores.rewards == [0 if is_open else 1, 1]


def test_thinking_can_be_turned_off_for_a_run_and_on_again_for_a_row():
    tokenizer, tasks = tokenizer_of("qwen3_5_think"), {"chat_template_kwargs": {"enable_thinking": False}}
    assert scored(["7"], tokenizer=tokenizer).scores.rewards == [0]
    assert scored(["7"], tokenizer=tokenizer, tasks=tasks).scores.rewards == [1]
    row = SUM | {"chat_template_kwargs": {"enable_thinking": True}}
    assert scored(["7"], tokenizer=tokenizer, tasks=tasks, row=row).scores.rewards == [0]


def test_an_answer_column_that_holds_a_whole_reply_counts_by_its_final_answer():
    row = SUM | {"answer": r"<think>\boxed{4}? No.</think>seven"}
    assert scored(["seven", "4"], "builtin:exact", row=row).scores.rewards == [1, 0]


def test_a_stop_string_in_the_reasoning_ends_nothing_unless_it_is_the_tag():
    replies = ["a\n\nb</think>\n\n7\n\nQ: 9", "a\n\nb"]
    marked = scored(replies, tokenizer=tiny_tokenizer(OPENS_THE_BLOCK), sampling={"stop": ["\n\n"]})
    assert marked.replies.texts == ["<think>\na\n\nb</think>\n\n7", "<think>\na\n\nb"]
    assert [rollout.cut for rollout in marked.rollouts] == [len("a\n\nb</think>\n\n7\n\n"), None]
    assert marked.scores.rewards == [1, 0]
    marked = scored(["<think>a</think>7"], tokenizer=with_special_tags(), sampling={"stop": ["</think>"]})
    assert marked.rollouts[0].cut == 3


class Echo:
    def reset(self, seed):
        return "Speak."

    def step(self, reply):
        return f"You said {reply!r}.", 0, reply == "bye"


def test_an_environment_gets_each_final_answer_and_is_rebuilt_from_the_same():
    others = set(psutil.Process().children())

    def after_a_crash():
        for child in set(psutil.Process().children()) - others:
            child.kill()
        return "</think>bye"

    with staged(with_special_tags(OPENS_THE_BLOCK), tasks=Echo) as stage:
        rollouts = stage.start(["bye?</think>\nhello", "bye", after_a_crash]).result()
    assert observations(rollouts[0]) == ["You said 'hello'.", "You said ''."]
    assert rollouts[0].episode.ending == "finished"


def test_a_shared_reply_keeps_its_tags_from_one_learners_tokens_to_anothers():
    tokenizer = with_special_tags()
    ids = tokenizer.encode("<think>4</think>7<|user|></s>", add_special_tokens=False)
    text = Detokenizer(tokenizer.backend_tokenizer).reply(ids)
    assert text == "<think>4</think>7"
    with staged(tokenizer, tasks=[SUM], rewards="builtin:number") as stage:
        retold = stage.prompts.encode_reply(stage.suite.source.at(0), text + "<|user|>", [EOS])
    assert retold[:4] == ids[:4] and ids[4] not in retold
