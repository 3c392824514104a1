"""Tool calls in each family's own format, with its real chat template, and what TRL's rewards see of them."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kit.models import tiny_model, tiny_tokenizer
from kit.tasks.episodes import observations, staged
from kit.tasks.templates import NAMES, tokenizer_of
from rollswarm.node.records import Ending
from rollswarm.node.tasks.episodes.tools import Tool

CHAT = [{"role": "user", "content": "How far?"}]
ENDS = {
    "qwen": "<|im_end|>",
    "nemotron": "<|im_end|>",
    "lfm2": "<|im_end|>",
    "olmo3": "<|im_end|>",
    "gemma4": "<turn|>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "llama3": "<|eot_id|>",
    "mistral": "</s>",
}
"""The token with which each family ends a final answer."""
NO_CALLS = ("qwen2", "qwen2_base", "qwen2_5_vl", "lfm2_v3", "llama3", "llama3_1_v2", "mistral")
"""Templates of those families that know no tools."""
WITH_CALLS = [
    name
    for name in NAMES
    if name.startswith(tuple(ENDS))
    and name not in (*NO_CALLS, "lfm2")
    and not name.startswith(("mistral_v", "olmo3_think"))
]


def route(city: str, days: int = 1, zip_code: str = "", stops: list[str] = (), fast: bool = False) -> str:
    """Plan a trip.

    Args:
        city: Where to.
        days: For how long.
        zip_code: Of the hotel.
        stops: On the way.
        fast: Whether to hurry.
    """
    return f"{city}|{days}|{zip_code}|{list(stops)}|{fast}"


def rows(table: str) -> list:
    """Read a table.

    Args:
        table: Its name.
    """
    parts = [{"type": "text", "text": "a"}] * 2
    return {"full": [("a", 1), ("b", 2)], "parts": parts, "empty": [], "one": {"a": None}}[table]


def end_of(name):
    return next(end for family, end in ENDS.items() if name.startswith(family))


def calling(*calls):
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    listed = [{"type": "function", "id": f"call{n:05}", "function": f} for n, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def stage_of(tokenizer, rewards="builtin:number", **tasks):
    tasks = {"source": [{"prompt": CHAT, "answer": 42}], "tools": [route, rows], **tasks}
    return staged(tokenizer, context=20_000, tasks=tasks, rewards=rewards, episodes={"processes": 1})


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def stage():
    with stage_of(tiny_tokenizer()) as stage:
        yield stage


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_as_the_template_writes_it_is_run_and_its_result_is_shown_as_the_template_would(stage, name):
    tokenizer = stage.use(tokenizer_of(name, end_of(name)))
    arguments = {"city": "São Paulo, (SP)", "days": 3, "zip_code": "01310", "stops": ["a", "b"], "fast": True}
    result = route(**arguments)
    tools = [Tool("route", route).schema, Tool("rows", rows).schema]
    chat = [*CHAT, calling(("route", arguments))]
    chat.append({"role": "tool", "name": "route", "tool_call_id": "call00000", "content": result})
    whole = tokenizer.apply_chat_template(chat, tools, tokenize=False, add_generation_prompt=True)
    asked = tokenizer.apply_chat_template(CHAT, tools, tokenize=False).removesuffix("</s>")
    turn = whole[whole.index("How far?") + len(asked.rpartition("How far?")[2]) + len("How far?") :]
    stops = ("<|im_end|>", "<|tool_response>", "<turn|>", "<|observation|>", "<|call|>", "<|eot_id|>", "</s>")
    end = min(turn.index(stop) + len(stop) for stop in stops if stop in turn)
    opening = tokenizer.decode(stage.prompts.encode(stage.suite.source.at(0)))
    header = opening.rpartition(asked.rpartition("How far?")[2] or "How far?")[2]
    said = turn[:end].removeprefix(header.partition("<think>")[0].partition("<|channel>")[0])
    if header.rstrip().endswith("<think>"):
        said = "Hm.</think>" + said.rpartition("</think>")[2]

    [rollout] = stage.start([ids(tokenizer, said), ids(tokenizer, "Far.")]).result()

    assert observations(rollout) == [result]
    assert rollout.episode.messages[0]["tool_calls"][0]["function"] == {
        "name": "route",
        "arguments": arguments,
    }
    assert "To call one, write" not in opening
    assert stage.text(rollout) == opening + said + turn[end:] + "Far."


@pytest.mark.parametrize(
    ("name", "said", "results"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.route <|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
            ["Oslo|1||[]|False"],
        ),
        (
            "lfm2",
            '<|tool_call_start|>[route(city="Oslo", fast=True), rows(table="empty")]<|tool_call_end|>'
            "<|im_end|>",
            ["Oslo|1||[]|True", "[]"],
        ),
        (
            "olmo3_instruct",
            '<function_calls>route(city="a)\\nb(")\nrows(table="empty")</function_calls><|im_end|>',
            ["a)\nb(|1||[]|False", "[]"],
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=route>\n<parameter=city>\n  x\ny\n</parameter>\n</function>\n</tool_call>"
            "<|im_end|>",
            ["  x\ny|1||[]|False"],
        ),
        (
            "gemma4",
            '<|tool_call>call:rows{table:<|"|>empty<|"|>}<tool_call|>'
            '<|tool_call>call:route{city:<|"|>a:{b<|"|>}<tool_call|><|tool_response>',
            ["[]", "a:{b|1||[]|False"],
        ),
        (
            "llama3_2",
            '{"type": "function", "name": "rows", "parameters": {"table": "empty"}}<|eot_id|>',
            ["[]"],
        ),
        (
            "qwen3",
            '<think>Hm.</think><tool_call>{"name": "route", "arguments": {"city": "</think> <think>"}}'
            "</tool_call><|im_end|>",
            ["</think> <think>|1||[]|False"],
        ),
        ("qwen2_5", '<tool_call>{"name": "rows"}</tool_call><|im_end|>', ["Error: table: Field required"]),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[route(city='a\nb')]<|tool_call_end|><|im_end|>",
            ["a\nb|1||[]|False"],
        ),
    ],
    ids=[
        "gpt-oss",
        "LFM2",
        "OLMo 3",
        "indentation",
        "Gemma 4",
        "Llama",
        "tags",
        "no arguments",
        "line breaks",
    ],
)
def test_calls_that_models_write_unlike_their_templates_are_run(stage, name, said, results):
    tokenizer = stage.use(tokenizer_of(name, end_of(name)))
    [rollout] = stage.start([ids(tokenizer, said)]).result()
    assert observations(rollout) == results and len(rollout.segments) == 4


@pytest.mark.parametrize(
    ("name", "said", "form"),
    [
        ("qwen3", '<tool_call>{"name": "rows", </tool_call>', '{"name": NAME'),
        ("qwen3", '<tool_call>{"name": "rows", "arguments": ' + "[" * 50_000, '{"name": NAME'),
        ("qwen3_coder", '<tool_call>{"name": "rows", "arguments": {}}</tool_call>', "<function=NAME>"),
        ("lfm2_2_5", "<|tool_call_start|>[rows(__import__('os'))]<|tool_call_end|>", "NAME(KEY=VALUE)"),
        ("olmo3_instruct", "<function_calls>rows(table=open('x'))</function_calls>", "NAME(KEY=VALUE)"),
        ("olmo3_instruct", "<function_calls>rows(table=" + "[" * 999, "NAME(KEY=VALUE)"),
        ("gemma4", "<|tool_call>call:rows{table:oops}<tool_call|>", "call:NAME"),
    ],
    ids=["cut short", "endless", "another family's", "no name", "code", "deep", "unquoted"],
)
def test_a_call_that_cannot_be_read_is_answered_with_the_familys_form(stage, name, said, form):
    tokenizer = stage.use(tokenizer_of(name, end_of(name)), context=99_000)
    [rollout] = stage.start([ids(tokenizer, said + end_of(name))]).result()
    [seen] = observations(rollout)
    assert seen.startswith("Error: write a call as") and form in seen
    assert (rollout.episode.tool_calls, rollout.episode.tool_failures) == (1, 1)


def test_a_format_that_only_the_tokenizer_describes_is_read(stage):
    tokenizer = tiny_tokenizer(
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        "@{{ c.function.name }}{{ c.function.arguments | tojson }};{% endfor %}"
        "</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "transform": transform}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"tool_calls": calls}}
    stage.use(tokenizer)
    marked = stage.play(['@rows{"table": "empty"};', "42"])
    assert stage.text(marked.rollouts[0]).endswith('"empty"};</s>tool:[]</s>assistant:42</s>')
    assert marked.scores.rewards == [1]


def test_a_call_in_the_reasoning_is_not_run(stage):
    tokenizer = stage.use(tokenizer_of("qwen3", "<|im_end|>"))
    call = '<tool_call>\n{"name": "rows", "arguments": {"table": "empty"}}\n</tool_call>'
    said = [f"<think>{call}? No.</think>42<|im_end|>", f"<think>{call}<|im_end|>"]
    rollouts = stage.start(*([ids(tokenizer, text)] for text in said)).result()
    assert [(rollout.episode.ending, rollout.episode.tool_calls) for rollout in rollouts] == [
        (Ending.FINISHED, 0)
    ] * 2


def agent_reward(completions, answer, log_extra, **kwargs):
    """Written for TRL: it pays for calls, for their results and for the answer."""
    log_extra("messages", [repr([sorted(turn.items()) for turn in turns]) for turns in completions])
    scores = []
    for turns, expected in zip(completions, answer, strict=True):
        calls = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        score = len(calls) + sum(call["arguments"].get("days", 0) / 10 for call in calls)
        score += sum(
            len(result) if isinstance(result, list) else -2 * ("error" in result) for result in results
        )
        scores.append(score + 100 * (turns[-1]["content"].strip() == str(expected)))
    return scores


def scores_inside_trl(tokenizer, scripts, folder):
    """Have GRPOTrainer play its own tool loop on scripted replies, and return what the reward gave."""
    seen = {}

    def reward(completions, answer, **kwargs):
        seen["scores"] = agent_reward(completions, answer, seen.__setitem__)
        return seen["scores"]

    config = GRPOConfig(
        folder,
        num_generations=len(scripts),
        per_device_train_batch_size=len(scripts),
        max_completion_length=1500,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=9000)
    model.generation_config.eos_token_id = sorted({ids[-1] for script in scripts for ids in script})
    data = Dataset.from_list([{"prompt": CHAT, "answer": 42}])
    trainer = GRPOTrainer(model, reward, config, data, processing_class=tokenizer, tools=[route, rows])
    turns = iter(range(9))

    def generate(prompts, *args, **kwargs):
        turn = next(turns)
        return [script[turn] for script in scripts if turn < len(script)], None, None

    trainer._generate_single_turn = generate
    trainer._generate_and_score_completions([dict(data[0]) for _ in scripts])
    return seen


FAMILIES = {
    "qwen3": ("<think>\nHm.\n</think>\n\n", "<|im_end|>"),
    "qwen3_5_think": ("Hm.\n</think>\n\n", "<|im_end|>"),
    "glm4_7": ("Hm.</think>", "<|observation|>"),
    "gemma4": ("<|channel>thought\nHm.\n<channel|>", "<|tool_response>"),
    "lfm2_2_5": ("<think>Hm.</think>", "<|im_end|>"),
    "gptoss": ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|call|>"),
    "llama3_2": ("", "<|eot_id|>"),
}
"""How each reasons, and the token that ends its calls."""
CALL_STARTS = ("<tool_call>", "<|tool_call>", "<|tool_call_start|>", " to=functions", '{"name"')


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reward_for_trls_tool_episodes_sees_the_same_messages_here(name, tmp_path):
    tokenizer, (reasoning, stop) = tokenizer_of(name, end_of(name)), FAMILIES[name]

    def call(tool, **arguments):
        text = tokenizer.apply_chat_template([*CHAT, calling((tool, arguments))], tokenize=False)
        text = text.rpartition("How far?")[2]
        start = min(text.index(start) for start in CALL_STARTS if start in text)
        return ids(tokenizer, reasoning + text[start:].partition(stop)[0] + stop)

    def answer(text):
        header = "<|channel|>final<|message|>" if name == "gptoss" else ""
        return ids(tokenizer, reasoning + header + text + end_of(name))

    full = "parts" if name in ("qwen3_5_think", "gemma4") else "full"  # TRL cannot render their tuples.
    scripts = [
        [call("route", city="Oslo", days=3), call("rows", table=full), answer("42")],
        [call("rows", table="empty"), call("rows", table="one"), answer("41")],
        [call("rows", table="none"), call("nothing", table="x"), answer("42")],
        [answer("42")],
    ]
    with stage_of(tokenizer, agent_reward) as stage:
        ours = stage.play(*scripts).scores
    theirs = scores_inside_trl(tokenizer_of(name, end_of(name)), scripts, tmp_path)
    assert ours.extras["messages"] == theirs["messages"]
    assert ours.rewards == theirs["scores"] == [104.3, 2, 98, 100]
