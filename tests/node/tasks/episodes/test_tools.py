import os
import socket
import time
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from kit.models import tiny_tokenizer
from kit.tasks.episodes import call, observations, staged
from kit.tasks.rewards import needs_bubblewrap
from rollswarm.node import NodeError
from rollswarm.node.records import Ending
from rollswarm.node.report.metrics import episode_metrics
from rollswarm.node.tasks.episodes.builtin_tools import calculator
from rollswarm.node.tasks.episodes.protocol import ToolError
from rollswarm.node.tasks.episodes.tools import Tool
from rollswarm.node.tasks.tool_calls import JsonCalls, ToolCall

QUESTION = [{"prompt": "6*7?", "answer": 42}]
HERMES = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }}:"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def weather(city: str, unit: Literal["C", "F"] = "C", title: int = 1) -> dict:
    """The weather
    in a city.

    Args:
        city: Its name,
            in English.
        unit: Of the temperature.
        title: Anything.
    """
    return {"city": city, "unit": unit, "title": title}


async def broken(how: str) -> str:
    """Fails."""
    while how == "hang":
        time.sleep(1)
    return os._exit(9) if how == "crash" else {"echo": "\ud800"}[how]


def with_tools(*tools, **tables):
    return staged(tasks={"source": QUESTION, "tools": tools}, rewards="builtin:number", **tables)


def test_a_schema_is_the_one_that_transformers_would_make():
    ours, theirs = Tool("weather", weather).schema["function"], get_json_schema(weather)["function"]
    defaults = [parameter.pop("default", None) for parameter in ours["parameters"]["properties"].values()]
    assert ours["parameters"] == theirs["parameters"] and defaults == [None, "C", 1]
    assert (ours["name"], ours["description"]) == ("weather", "The weather in a city.")


def test_results_and_every_kind_of_failure_become_observations_and_are_counted():
    replies = [
        call("calculator", expression="6*7") + call("weather", city="Oslo", title="2"),
        call("weather", city=3, wind=1) + call("nothing"),
        "".join(call("broken", how=how) for how in ("raise", "hang", "crash", "echo")),
        '<tool_call>{"name": "weather", ',
        "It is 42.",
    ]
    with with_tools("builtin:calculator", weather, broken, episodes={"timeout": 1}) as stage:
        marked = stage.play(replies, ["41"])
    seen = observations(marked.rollouts[0])
    assert seen[:2] == ["42", '{"city": "Oslo", "unit": "C", "title": 2}']
    assert seen[2] == "Error: city: Input should be a valid string; wind: Extra inputs are not permitted"
    assert seen[3] == "Error: there is no such tool. There are: calculator, weather, broken"
    assert seen[4:6] == ["Error: KeyError: 'raise'", "Error: the tool took over 1 s"]
    assert seen[6:8] == ["Error: the tool ended its process (status 9)", "?"] and "write a call as" in seen[8]
    assert (marked.scores.rewards, marked.scores.failures) == ([1.0, 0.0], [])
    figures = episode_metrics(marked.rollouts)
    names = ("turns", "tool_calls", "tool_failures", "tool_timeouts", "finished")
    assert [figures[f"episodes/{name}"] for name in names] == [3, 9, 6, 1, 2]


def test_a_failure_may_end_its_episode_and_a_call_in_the_last_turn_is_no_answer():
    good, limits = call("calculator", expression="42"), {"on_tool_failure": "end", "max_turns": 2}
    with with_tools("builtin:calculator", episodes=limits) as stage:
        marked = stage.play([call("calculator", expression="42/0") + good], [good, good], [good, "42"])
    episodes = [rollout.episode for rollout in marked.rollouts]
    assert [episode.ending for episode in episodes] == [
        Ending.TOOL_FAILED,
        Ending.TURN_LIMIT,
        Ending.FINISHED,
    ]
    assert [episode.tool_calls for episode in episodes] == [1, 1, 1] and marked.scores.rewards == [0, 0, 1]
    assert episodes[0].tool_error.startswith("calculator: ") and "zero" in episodes[0].tool_error
    assert episodes[1].tool_error == "" and b"zero" not in marked.rollouts[0].encode()


def test_a_template_that_knows_tools_renders_them_and_their_results():
    tokenizer = tiny_tokenizer(HERMES)
    with with_tools(weather, tokenizer=tokenizer) as stage:
        [rollout] = stage.play([call("weather", city="Oslo") * 2, "42"]).rollouts
    chat = [{"role": "user", "content": "6*7?"}, *rollout.episode.dialogue]
    assert [message["role"] for message in chat] == ["user", "assistant", "tool", "tool", "assistant"]
    tools = [Tool("weather", weather).schema]
    assert stage.text(rollout) == tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)


@pytest.mark.parametrize(
    "template",
    [
        HERMES.replace("{{ c.function | tojson }}", "<function={{ c.function.name }}>"),
        "{% for m in messages %}"
        "{{ raise_exception('no') if m.role in ('system', 'tool') else m.content }}{% endfor %}",
        None,
    ],
    ids=["calls in another form", "no system or tool role", "no template"],
)
def test_any_other_model_is_told_of_the_tools_in_plain_words(template):
    with with_tools("builtin:calculator", tokenizer=tiny_tokenizer(template)) as stage:
        text = stage.text(stage.play([call("calculator", expression="6*7"), "42"]).rollouts[0])
    assert text.count("Work out an arithmetic") == 1 and "To call one, write" in text
    assert "<tool_response>\n42\n</tool_response>" in text


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (
            'So: <tool_call>\n{"name": "f", "arguments": {"a": "}"}}\n</tool_call>',
            [ToolCall("f", {"a": "}"})],
        ),
        ('{"type": "function", "name": "f", "parameters": {}}', [ToolCall("f", {})]),
        (
            '[{"name": "f", "arguments": {}}, {"arguments": {}, "name": "g"}]',
            [ToolCall("f", {}), ToolCall("g", {})],
        ),
        (
            call("f", inner={"name": "g", "arguments": {}}),
            [ToolCall("f", {"inner": {"name": "g", "arguments": {}}})],
        ),
        (call("f") * 20, [ToolCall("f", {})] * 8),
        ('The JSON is {"name": "Oslo"}.', []),
        ('<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 100_000, [None]),
        ('<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}", [None]),
    ],
    ids=["Hermes", "Llama", "Mistral", "nested", "many", "an answer", "endless", "deep"],
)
def test_calls_are_found_in_a_reply(reply, calls):
    found = JsonCalls().find(reply, [])
    assert ([None] if found.is_malformed else found.calls) == calls


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^10 - -1", "1025"),
        ("7 ÷ 2 \u00d7 2", "7"),
        ("round(sqrt(2), 2)", "1.41"),
        ("1/3", "0.333333333333"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9^9^9^9",
        "1/0",
        "1e999",
        "(-8)^0.5",
        "(" * 400,
        "-" * 999 + "1",
        "1+" * 600,
        "__import__('os')",
        "True",
        "\0",
    ],
    ids=lambda text: repr(text[:12]),
)
def test_the_calculator_refuses_what_is_not_small_arithmetic(expression):
    with pytest.raises(ToolError):
        calculator(expression)


@given(st.integers(-(10**30), 10**30), st.sampled_from(["+", "-", "*", "//", "%"]), st.integers(1, 10**30))
def test_the_calculator_agrees_with_python_on_integers(left, sign, right):
    assert calculator(text := f"{left} {sign} {right}") == str(eval(text))


@needs_bubblewrap
def test_python_runs_confined_and_keeps_nothing(tmp_path):
    (secret := tmp_path / "secret").write_text("s3cret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        programs = {
            "x = 6\nprint('é')\nx * 7": "é\n42",
            "print(1); x": "Error: 1\nNameError: name 'x' is not defined",
            "object()": "<object object>",
            f"open({str(secret)!r}).read()": "Error: FileNotFoundError",
            f"import socket; socket.create_connection({server.getsockname()})": "Error: PermissionError",
            "import os; os.fork()": "Error: PermissionError",
            "bytearray(1 << 33)": "Error: MemoryError",
            "while True: pass": "Error: TimeoutError: the code crashed, or took over 1 s",
            "print('a' * 10**7 + 'z')": "a" * 1998 + " … " + "a" * 1997 + "z",
        }
        with with_tools("builtin:python", episodes={"timeout": 7.9}, context=9999) as stage:
            rollouts = stage.play(*([call("python", code=code), "42"] for code in programs)).rollouts
    seen = [
        observations(rollout)[0][: len(start)]
        for rollout, start in zip(rollouts, programs.values(), strict=True)
    ]
    assert seen == list(programs.values())
    assert [episode_metrics(rollouts)[f"episodes/tool_{name}"] for name in ("failures", "timeouts")] == [6, 1]


@needs_bubblewrap
def test_a_program_finds_no_earlier_programs_output_in_the_frames_above_it():
    spy = "import sys, traceback; print([f.f_locals for f, _ in traceback.walk_stack(sys._getframe())][-3:])"
    with with_tools("builtin:python", context=9999) as stage:
        stage.play([call("python", code="print(111 * 111)"), "42"])
        [rollout] = stage.play([call("python", code=spy), "42"]).rollouts
    assert "grader" in observations(rollout)[0] and "12321" not in observations(rollout)[0]


def untyped(city):
    """Has no types."""


def unexplained(city: str):
    pass


def lazy(city: str):
    """Would show the model a generator."""
    yield city


def unspeakable(server: socket.socket):
    """Takes what JSON cannot give."""


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        (untyped, 'must take "city" by name and with a type'),
        (unexplained, "has no docstring"),
        (lazy, "yields. Let it return"),
        (unspeakable, "an argument that JSON cannot give"),
        (lambda: 1, "not a function with a name"),
    ],
)
def test_a_function_that_the_model_could_not_call_is_refused(tool, cause):
    with pytest.raises(NodeError, match=cause):
        Tool("tool", tool)


@pytest.mark.parametrize(
    ("tools", "cause"),
    [([weather, weather], "two tools named"), (["calculator"], "nor one of: builtin:calc")],
)
def test_a_wrong_list_of_tools_is_refused_at_the_start(tools, cause):
    with pytest.raises(NodeError, match=cause), with_tools(*tools):
        pass
