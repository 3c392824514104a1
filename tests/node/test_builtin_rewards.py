"""The built-in rewards that only read a completion, and what all of them ask of options and tasks."""

import json
import re
import socket
import sys
import weakref
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.rewards import STAGE, marks, open_scorer, replies, score, task
from rollswarm.node import NodeError
from rollswarm.node.tasks.number import final_number, has_number, number

PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}


def builtin(name, /, **options):
    return open_scorer({"use": f"builtin:{name}", "options": options})


@pytest.mark.parametrize(
    "text",
    ["10", "It is 10.", "$10.00", "3 + 7 = 10", "20-10", "#### 10\nor 3 days", "20/2", "1e1", "so...10"],
)
def test_the_answer_10_gets_full_marks(text):
    assert number([text], ["work 5\n#### 10"], [True]) == [1]


@pytest.mark.parametrize(
    "text",
    [
        "10.5",
        "100",
        "-10",
        "= −10",
        "-$10",
        "",
        "ten",
        "10 or 11",
        "1/10",
        "1,010",
        ".10",
        "10/0",
        "9" * 5000,
    ],
)
def test_what_is_not_10_gets_nothing(text):
    assert number([text], [10], [True]) == [0]


def test_a_completion_that_was_cut_off_gets_nothing():
    assert number(["10"], [10.0], [False]) == [0]


@given(st.lists(st.sampled_from([*"01/.,-e a½", "####", "9" * 5000]), max_size=6).map("".join))
def test_the_quick_look_for_a_number_agrees_with_the_full_one(text):
    assert has_number(text) == (final_number(text) is not None)


def test_gsm8ks_own_solutions_get_full_marks_and_nothing_when_off_by_one(gsm8k):
    groups = []
    for row in map(json.loads, gsm8k.read_text().splitlines()):
        work, right = row["answer"].split("#### ")
        right = int(right.replace(",", ""))
        texts = [row["answer"], f"It is {right}.", f"{work}#### {right + 1}", f"{work}#### {right - 1}"]
        groups.append(replies(task(row["question"], **row), texts))
    with builtin("number") as scorer:
        scorer.check(each.task for each in groups)
        assert [each.rewards for each in scorer.score(groups, STAGE)] == [[1, 1, 0, 0]] * 1319


def test_exact_wants_the_whole_finished_answer():
    with builtin("exact") as strict, builtin("exact", ignore_case=True) as loose:
        assert marks(strict, task(answer="Paris"), [" Paris\n", "paris", "Paris.", ""]) == [1, 0, 0, 0]
        assert marks(strict, task(answer=10.0), ["10", "10.5", "100", "-10", ""]) == [1, 0, 0, 0, 0]
        assert marks(strict, task(answer="10"), ["10"], stopped=False) == [0]
        assert marks(loose, task(answer=["Paris", "Lutetia"]), ["PARIS", "lutetia", "Rome"]) == [1, 1, 0]


def test_regex_searches_or_matches_the_whole():
    with builtin("regex", pattern=r"\d+") as part, builtin("regex", pattern=r"\d+", whole=True) as whole:
        assert marks(part, task(), ["12\n", "a 12", "a"]) == [1, 1, 0]
        assert marks(whole, task([{"role": "user", "content": "Q"}]), ["12\n", "a 12", "a"]) == [1, 0, 0]


@pytest.mark.parametrize(
    ("unit", "expected"), [("tokens", [0.5, 0.4]), ("characters", [1, 0.4]), ("words", [2 / 3, 2 / 3])]
)
def test_length_peaks_at_its_target(unit, expected):
    with builtin("length", target=2, unit=unit) as scorer:
        assert marks(scorer, task(), ["éé", "a b c"]) == expected


def test_regex_and_length_take_the_option_reasoning():
    with builtin("regex", pattern="a", reasoning=True) as found:
        assert marks(found, task(), ["a", "b"]) == [1, 0]
    with builtin("length", target=2, reasoning=False) as short:
        assert marks(short, task(), ["ab"]) == [1]


def test_json_schema_takes_its_schema_from_an_option_or_a_column():
    right = ['{"age": 3}', '```json\n{"age": 3}\n```']
    wrong = ['{"age": "3"}', "{}", 'So: {"age": 3}', '{"age": 3, "x": NaN}', "[" * 100_000, ""]
    with builtin("json_schema", schema=PERSON) as fixed, builtin("json_schema") as by_row:
        for scorer, row in (
            (fixed, task()),
            (by_row, task(schema=PERSON)),
            (by_row, task(schema=json.dumps(PERSON))),
        ):
            scorer.check([row])
            assert marks(scorer, row, right + wrong) == [1] * 2 + [0] * 6


def test_json_schema_fetches_nothing():
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"}
        with pytest.raises(NodeError, match="nothing is fetched"):
            builtin("json_schema", schema=schema)
        with open_scorer({"use": "builtin:json_schema", "timeout": 10}) as scorer:
            scores = score(scorer, task(schema=schema), ["{}"])
        assert scores.rewards == [None] and "Unresolvable" in scores.failures[0]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("use", "options", "cause"),
    [
        ("builtin:numbers", {}, "Did you mean builtin:number?"),
        ("math", {}, "Did you mean builtin:math?"),
        ("builtin:number", {"x": 1}, 'has no option "x". It has: none.'),
        ("builtin:regex", {"patern": "a"}, "Did you mean pattern?"),
        ("builtin:regex", {}, 'needs the option "pattern"'),
        ("builtin:regex", {"pattern": "("}, "not a regular expression"),
        ("builtin:length", {"target": "5"}, 'option "target": input should be a valid integer'),
        ("builtin:json_schema", {"schema": {"type": "objet"}}, "not a JSON schema"),
        ("builtin:unit_tests", {"seconds": 0}, 'option "seconds"'),
        ("builtin:math", {}, "In rollswarm's folder, run: pip install '.[math]'"),
        ("builtin:gym", {}, "In rollswarm's folder, run: pip install '.[gym]'"),
    ],
)
def test_a_builtin_that_cannot_work_is_refused_at_load(monkeypatch, use, options, cause):
    for module in ("math_verify", "reasoning_gym"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(NodeError, match=re.escape(cause)):
        open_scorer({"use": use, "options": options})


def test_checking_walks_the_tasks_once_keeps_none_and_names_the_row():
    walked = []

    def tasks(last):
        for answer in [*range(50), last]:
            assert sum(each() is not None for each in walked) <= 2
            yield (made := task(answer=answer))
            walked.append(weakref.ref(made))

    with open_scorer("builtin:number", "builtin:exact") as scorer:
        scorer.check(tasks("#### 1,000"))
        assert len(walked) == 51
        with pytest.raises(NodeError, match=r"row 7: builtin:number finds no number in \"answer\" \('ten'\)"):
            scorer.check(tasks("ten"))
        with pytest.raises(NodeError, match=r"row 7: builtin:number needs .* tasks\.answer .*label"):
            scorer.check([task(label=1)])


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("#### Step 3: add\n9 + 9 = 18", 18, 3),
        ("#### 1. Add\n9 + 9\n\n#### **Final answer**\n9 + 9 = 18", 18, 9),
        ("#### 18\n#### Notes\nIt took 2 steps.", 18, 2),
        (r"\boxed{\frac{3}{4}}", 0.75, 4),
        (r"-\dfrac12", "-0.5", 12),
        ("0.5", r"\frac{1}{2}", r"\frac{3}{2}"),
        (r"\boxed{1{,}000}", 1000, 0),
        (r"1,\!000\,000", 10**6, 0),
        (r"-\$10", -10, 10),
        ("It is \u201310", -10, 10),
    ],
)
def test_a_number_is_read_from_markdown_and_latex(text, right, wrong):
    assert number([text] * 2, [right, wrong], [True] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("It takes 2 1/2 hours.", "2.5"),
        ("#### 2 1/2", "2.5"),
        ("-2 1/2", "-2.5"),
        ("1,000 3/4", "1000.75"),
        (r"2 \frac{1}{2}", "2.5"),
        ("2½", "2.5"),
        ("2 ½", "2.5"),
        ("-½", "-0.5"),
        ("2 7/2", "3.5"),
        ("0.2 1/2", "0.5"),
        ("1/4 1/2", "0.5"),
        ("2\n1/2", "0.5"),
    ],
)
def test_a_whole_number_and_a_proper_fraction_are_one_number(text, value):
    assert final_number(text) == Fraction(value)


@pytest.mark.parametrize("text", [r"\sqrt{3}", r"3\pi", "2^3", r"\frac{x}{3}", r"1\frac{1}{3}"])
def test_a_part_of_a_formula_is_not_its_value(text):
    assert number([text], [3], [True]) == [0]
    assert not has_number(text)


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("number", r"2\sqrt{3}", "use builtin:math"),
        ("number", [3, 4], "needs one answer"),
        ("exact", float("nan"), "the row has none"),
        ("exact", [], "the row has none"),
        ("exact", " ", "the row has none"),
        ("exact", {"text": ["a"]}, 'tasks.answer = "answer.text"'),
    ],
)
def test_an_answer_that_would_be_marked_wrongly_is_named_before_launch(name, answer, cause):
    with builtin(name) as scorer, pytest.raises(NodeError, match=f"row 7: .*{cause}"):
        scorer.check([task(answer=answer)])


def test_a_fence_may_name_json_in_capitals():
    with builtin("json_schema", schema=PERSON) as scorer:
        assert marks(scorer, task(), ['```JSON\n{"age": 3}\n```']) == [1]
