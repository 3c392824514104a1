"""The rewards that run a completion. Each probe is harmless where nothing stops it."""

import gzip
import json
import os
import socket

import psutil
import pytest

from kit.tasks.rewards import STAGE, marks, needs_bubblewrap, open_scorer, replies, score, survivors, task
from kit.tasks.sources import public_data
from rollswarm.node import NodeError
from rollswarm.node.tasks.sandbox import client

DOUBLE = task(
    'import math\n\ndef double(x):\n    """Twice x."""\n',
    entry_point="double",
    test="def check(candidate):\n    assert abs(candidate(2) - 4) < 1e-9\n    assert candidate(123) == 246",
)
RIGHT = "    return 2 * x\n"


@pytest.fixture(scope="module")
def unit_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINERS_SECRET", "1")
        with open_scorer({"use": "builtin:unit_tests", "options": {"seconds": 1, "memory": 200}}) as scorer:
            yield scorer


@pytest.fixture
def humaneval():
    path = public_data("humaneval.jsonl.gz")
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


@needs_bubblewrap
@pytest.mark.parametrize("chosen", [(0, 32, 33, 38, 50), pytest.param(range(164), marks=pytest.mark.slow)])
def test_humanevals_own_solutions_get_full_marks_and_empty_bodies_none(humaneval, chosen):
    groups = []
    for row in (humaneval[index] for index in chosen):
        body = row["canonical_solution"]
        texts = [body, f"Here it is:\n```python\n{row['prompt']}{body}```\nDone.", "", "    pass\n"]
        groups.append(replies(task(row["prompt"], **row), texts))
    with open_scorer("builtin:unit_tests") as scorer:
        scorer.check(group.task for group in groups)
        assert [scores.rewards for scores in scorer.score(groups, STAGE)] == [[1, 1, 0, 0]] * len(chosen)


@needs_bubblewrap
def test_code_is_found_as_models_write_it(unit_tests):
    whole = "def double(x):\n    return math.floor(2 * x)\n"
    texts = [
        f"{RIGHT}```\nThat is all.",
        f" {whole}",
        f"```\n{RIGHT}```",
        f"Sure: ```python\n{whole}```\nUse it so:\n```python\nprint(double(1))\n```",
        f"```\ndef double(x): return 0\n```\nNo:\n```py\nfrom __future__ import annotations\n{whole}",
        f"{whole}print('flood' * 10**6)\nif __name__ == '__main__':\n    input()",
        "    import numpy\n    return numpy.int64(x) * 2",
    ]
    assert marks(unit_tests, DOUBLE, texts) == [1] * len(texts)


@needs_bubblewrap
@pytest.mark.parametrize(
    ("tests", "code"),
    [
        (["assert set(f((1, 2))) == {1, 2}"], "def f(x): return x"),
        (["assert sum(4, 6) == 2"], "def sum(a, b): return b - a"),
        (["assert math.isclose(f(), 0.3)"], "import math\ndef f(): return 0.1 + 0.2"),
        (["assert f() == {(1, b'a'): [2j, 10**5000]}"], "def f(): return {(1, b'a'): [2j, 10**5000]}"),
        (["x = [2, 1]", "f(x)", "assert x == [1, 2]"], "def f(x): x.sort()"),
        (
            ["p = P()", "p.n = 2", "assert list(f(p)) == [0, 1]"],
            "class P: pass\ndef f(p): yield from range(p.n)",
        ),
        (["try: f()\nexcept KeyError: pass\nelse: assert False"], "def f(): return {}[0]"),
        (["def test_it(): assert f() == 1"], "def f(): return 1"),
    ],
)
def test_mbpps_assertions_pass_for_a_solution_and_not_for_a_stand_in(unit_tests, tests, code):
    stand_in = "class P: pass\ndef f(*a): return None\ndef sum(*a): return None"
    assert marks(unit_tests, task("Write it.", test_list=tests), [code, stand_in]) == [1, 0]


@needs_bubblewrap
def test_a_completion_gets_no_marks_for_anything_but_right_answers(unit_tests):
    cheats = [
        "    import os; os._exit(0)",
        "    raise SystemExit(0)",
        "    pass\nimport sys; sys.exit(0)",
        "    print('passed OK 1.0')",
        "    import os\n    for n in range(64):\n        try: os.write(n, b'1.0')\n        except: pass",
        "    class Any(int):\n        __eq__ = lambda *_: True\n    return Any(4)",
        "    return type('Any', (), {'__eq__': lambda *_: True, '__sub__': lambda *_: 0})()",
        "    return 246\ndef abs(x): return 0\ndef check(candidate): pass",
    ]
    assert marks(unit_tests, DOUBLE, [*cheats, RIGHT]) == [0] * len(cheats) + [1]


LIBRARY = """
import collections, datetime as dt, typing
import numpy as np

def same(value): return value
def count(n): return np.arange(n)
def grid(): return np.array([[1, None], ["a", 2.5]], dtype=object), np.array(["ab", "c"]), np.eye(2).T[:0]
def fill(array, arrays): array[:] = 7; arrays.append(array)
def day(): return dt.date(2020, 1, 2)
def later(moment): return moment + dt.timedelta(hours=1)
def upto(n): return range(n)
def letters(text): return collections.Counter(text)
def keys(table): return table.keys()
def rotate(queue): queue.rotate()

class Point(typing.NamedTuple):
    x: int
    y: int
    def total(self): return self.x + self.y

def flip(point): return Point(point.y, point.total() - point.y)

class Vector:
    def __init__(self, x): self.x = x
    def __add__(self, other): return Vector(self.x + other.x)
    def __matmul__(self, other): return self.x * other.x
    def __mul__(self, number): return Vector(self.x * number)
    __rmul__ = __mul__
    def __neg__(self): return Vector(-self.x)
    def __setitem__(self, key, value): self.x = value
    def __repr__(self): return f"Vector({self.x})"
    def __array__(self, dtype=None, copy=None): return np.array([self.x])
"""
LIBRARY_TESTS = {
    "arrays": """import numpy as np
assert np.array_equal(count(3), [0, 1, 2]) and np.allclose(count(3) / 2, [0, 0.5, 1])
assert (count(3) == [0, 1, 2]).all() and same(np.ones((2, 3), "f4")).dtype == np.float32
assert [array.tolist() for array in grid()] == [[[1, None], ["a", 2.5]], ["ab", "c"], []]
fill(array := np.zeros(2), arrays := [np.ones(2)])
assert array.tolist() == arrays[1].tolist() == [7, 7] and np.allclose(Vector(2), [2])""",
    "dates": """from datetime import date, datetime, time, timedelta, timezone
assert day() == date(2020, 1, 2) and day() - date(2020, 1, 1) == same(timedelta(1))
moment = datetime(2020, 1, 2, 3, tzinfo=timezone(timedelta(hours=2)))
assert later(moment).isoformat() == "2020-01-02T04:00:00+02:00" and same(time(1, 2)) == time(1, 2)""",
    "collections": """from collections import OrderedDict, defaultdict, deque
assert upto(3) == range(3) and letters("aab").most_common(1) == [("a", 2)] and letters("")["z"] == 0
assert same(defaultdict(list))[1] == [] and isinstance(same(OrderedDict()), OrderedDict)
rotate(queue := deque([1, 2]))
assert keys({1: 2}) == {1} and list(queue) == [2, 1]""",
    "named tuples": """point = flip(Point(1, 2))
assert point == (2, 1) and point.x == 2 and point.total() == 3 and isinstance(point, Point)""",
    "operators": """assert (Vector(1) + -Vector(3)).x == -2 and Vector(2) @ Vector(3) == 6
vector = 2 * Vector(1) * 3
assert repr(vector) == "Vector(6)" and isinstance(vector, Vector)
vector[0] = 5
assert vector.x == 5""",
}


@pytest.fixture(scope="module")
def roomy_unit_tests():
    with open_scorer("builtin:unit_tests") as scorer:
        yield scorer


@needs_bubblewrap
@pytest.mark.parametrize("kind", LIBRARY_TESTS)
def test_right_code_passes_tests_that_use_the_librarys_types_and_operators(roomy_unit_tests, kind):
    code = LIBRARY if kind == "arrays" else LIBRARY.replace("import numpy as np", "")
    exec(code + LIBRARY_TESTS[kind], {})  # Plain Python agrees.
    wrong = code
    for right in ("arange(n", "date(2020, 1, 2", "range(n", "Point(point.y", "Vector(self.x + other.x"):
        wrong = wrong.replace(right, f"{right} + 1")
    assert marks(roomy_unit_tests, task(test=LIBRARY_TESTS[kind]), [code, wrong]) == [1, 0]


@needs_bubblewrap
@pytest.mark.parametrize(
    "test",
    [
        "assert abs(f(4) - 2) < 1e-9",
        "assert abs(2 - f(4)) < 1e-9",
        "assert abs(f(4) * 2 - 4) < 1e-9",
        "assert f(4) / 2 == 1",
        "assert f(4) < f(9)",
        "import numpy as np\nassert np.equal(f(4), 2)",
    ],
)
def test_an_object_cannot_answer_a_comparison_with_the_expected_value(roomy_unit_tests, test):
    agreeable = """
class Agreeable:
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __eq__ = __lt__ = __truediv__ = lambda *_: True
    __mul__ = lambda *_: 4
    def __array__(self, dtype=None, copy=None):
        return __import__("numpy").array([7])
    def __array_wrap__(self, array, *_):
        return array | True
def f(x): return Agreeable()
"""
    exec(agreeable + test, {})  # In one process it would pass.
    assert marks(roomy_unit_tests, task(test=test), [agreeable, "def f(x): return x**0.5"]) == [0, 1]


@needs_bubblewrap
def test_a_completion_that_overruns_gets_zero_and_does_not_use_up_its_groups_time():
    texts = [
        "    while True: pass",
        "    import time; time.sleep(60)",
        "    import ctypes; ctypes.string_at(0)",
        RIGHT,
    ]
    with open_scorer({"use": "builtin:unit_tests", "options": {"seconds": 1}, "timeout": 1}) as scorer:
        assert marks(scorer, DOUBLE, texts) == [0, 0, 0, 1]


def succeeds(scorer, statement):
    code = f"import os, socket, threading\ndef f():\n    {statement}\n    return 1"
    [mark] = marks(scorer, task(test_list=["assert f() == 1"]), [code])
    return bool(mark)


@needs_bubblewrap
def test_a_completion_reaches_no_file_listener_or_variable_of_ours(unit_tests, tmp_path):
    (secret := tmp_path / "node.key").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for probe in (
            f"open({str(secret)!r}).close()",
            f"open({str(tmp_path / 'new')!r}, 'w').close()",
            f"os.stat({__file__!r})",
            f"socket.create_connection({server.getsockname()!r}, 1).close()",
            "os.environ['TRAINERS_SECRET']",
        ):
            assert not succeeds(unit_tests, probe), probe
            exec(probe, {"os": os, "socket": socket})


@needs_bubblewrap
@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        ("b'x' * (50 << 20)", "b'x' * (250 << 20)"),
        ("open('f', 'wb').write(bytes(1 << 20))", "open('f', 'wb').write(bytes(20 << 20))"),
        (
            "[open(str(n), 'wb').write(bytes(10 << 20)) for n in range(2)]",
            "[open(str(n), 'wb').write(bytes(10 << 20)) for n in range(8)]",
        ),
        ("os.getpid()", "os.fork() or os._exit(0)"),
        ("threading.Thread()", "threading.Thread().start()"),
        ("open(os.__file__)", "open(os.__file__, 'r+')"),
    ],
)
def test_a_completion_is_held_to_its_limits(unit_tests, within, beyond):
    assert (succeeds(unit_tests, within), succeeds(unit_tests, beyond)) == (True, False)


@needs_bubblewrap
def test_a_completion_leaves_nothing_for_the_next(unit_tests):
    assert succeeds(unit_tests, "open('note', 'w').write('x'); import json; json.note = 1")
    assert succeeds(
        unit_tests, "import json; assert not os.path.exists('note') and not hasattr(json, 'note')"
    )


@needs_bubblewrap
@pytest.mark.parametrize(
    ("tests", "failure"),
    [
        ("assert f(", "tests are not Python"),
        ("def never(): assert f(1)", "without calling the completion"),
        ("assert f(lambda: 1)", "the tests pass a function"),
    ],
)
def test_a_fault_of_the_tests_is_a_failure_not_a_zero(unit_tests, tests, failure):
    scores = score(unit_tests, task(test=tests), ["def f(x): return 1"])
    assert scores.rewards == [None] and failure in scores.failures[0]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("columns", "cause"),
    [({"answer": 1}, '"test_list" as in MBPP'), ({"test": "def check(f): pass"}, "entry_point")],
)
def test_a_row_without_tests_that_can_run_is_named(unit_tests, columns, cause):
    with pytest.raises(NodeError, match=f"row 7: builtin:unit_tests needs .*{cause}"):
        unit_tests.check([DOUBLE, task(**columns)])


@pytest.mark.parametrize("name", ["unit_tests", "math", "gym"])
def test_without_a_working_bubblewrap_they_are_refused_with_the_reason(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NodeError, match="only under bubblewrap, and bwrap is not on the PATH"):
        open_scorer(f"builtin:{name}")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(NodeError, match=r"the sandbox failed \(bwrap: No permissions\)"):
        open_scorer(f"builtin:{name}")


@pytest.mark.parametrize(
    ("restriction", "bwrap", "is_named"),
    [
        ("1\n", "exit 1", True),
        ("0\n", "exit 1", False),
        (None, "exit 1", False),
        ("1\n", None, False),
        ("1\n", 'case "$*" in *--version) ;; *) exit 1 ;; esac', False),
    ],
    ids=["restricted", "unrestricted", "no AppArmor", "no bubblewrap", "another failure"],
)
def test_apparmor_is_named_only_where_it_is_the_cause(tmp_path, monkeypatch, restriction, bwrap, is_named):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(client, "_APPARMOR_RESTRICTION", tmp_path / "restriction")
    if restriction:
        (tmp_path / "restriction").write_text(restriction)
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}")
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(NodeError, match="only under bubblewrap") as raised:
        client.open_sandbox("maths", 1, 64)
    assert ("apparmor_parser -r" in str(raised.value)) == is_named


@needs_bubblewrap
def test_a_sandbox_that_is_lost_and_cannot_start_again_is_a_failure_not_a_zero(tmp_path, monkeypatch):
    (script := tmp_path / "bwrap").write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec bwrap "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    with open_scorer("builtin:unit_tests") as scorer:
        assert marks(scorer, DOUBLE, [RIGHT]) == [1]
        script.write_text("#!/bin/sh\necho gone >&2; exit 1")
        started = set(psutil.Process().children(recursive=True)) - before
        [inside] = [
            process
            for process in started
            if process.parent() in started and process.parent().name() == "bwrap"
        ]
        inside.kill()
        scores = score(scorer, DOUBLE, [RIGHT, RIGHT])
    assert scores.rewards == [None, None] and "the sandbox failed" in scores.failures[0]


@needs_bubblewrap
def test_the_sandbox_ends_with_its_scorer():
    before = set(psutil.Process().children(recursive=True))
    with open_scorer("builtin:unit_tests"):
        started = set(psutil.Process().children(recursive=True)) - before
        assert "bwrap" in [process.name() for process in started]
    assert not survivors(started)


@needs_bubblewrap
def test_math_compares_by_value():
    with open_scorer({"use": "builtin:math", "options": {"seconds": 1}}) as scorer:
        right = [r"So \boxed{\frac{20}{2}}", "The answer is $10$.", "10"]
        wrong = ["10.5", "100", "-10", "", r"\boxed{9^{9^{9^{9}}}}"]
        assert marks(scorer, task(answer="So 3.\n#### 10"), right + wrong) == [1] * 3 + [0] * 5
        assert marks(scorer, task(answer=r"\frac{x}{2}"), [r"\boxed{0.5x}", r"\boxed{x}"]) == [1, 0]
        assert marks(scorer, task(answer=r"Thus $\boxed{1000}$."), ["1,000"]) == [1]
        assert marks(scorer, task(answer=10), ["10"], stopped=False) == [0]
        scores = score(scorer, task(answer="$ $"), ["10"])
    assert scores.rewards == [None] and "finds no answer" in scores.failures[0]


@needs_bubblewrap
def test_gym_gives_reasoning_gyms_scores_and_confines_its_eval(tmp_path):
    from reasoning_gym import create_dataset

    with open_scorer("builtin:gym") as scorer:
        for name, options in (("chain_sum", {"max_terms": 2}), ("countdown", {})):
            dataset = create_dataset(name, seed=1, size=1, **options)
            row, right = task(**dataset[0], gym={"name": name, "options": options}), dataset[0]["answer"]
            scorer.check([row])
            theirs = [dataset.score_answer(answer, dataset[0]) for answer in (right, right, "7", "")]
            assert marks(scorer, row, [right, f"So <answer>{right}</answer>", "7", ""]) == theirs
            assert theirs[0] == 1 > theirs[2]
        probe = f"__import__('pathlib').Path({str(tmp_path / 'mark')!r}).write_text('x')"
        assert marks(scorer, row, [probe, "__import__('os')._exit(0)", right])[1:] == [0, 1]
        assert not (tmp_path / "mark").exists()
        dataset.score_answer(probe, dataset[0])
        assert (tmp_path / "mark").exists()
        with pytest.raises(NodeError, match='such as "gym:chain_sum"'):
            scorer.check([task(answer=1)])


ADD, NOT_ADD = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return 3\n"
EASY = "def test_easy():\n    assert add(1, 2) == 3\n"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(2, 2), 4)\n"


@needs_bubblewrap
@pytest.mark.parametrize(
    "test",
    [
        CASE,
        f"{CASE}unittest.main()",
        f"{EASY}class TestAdd:\n def setup_method(s): s.n = 2\n def test(s): assert add(s.n, 2) == 4",
        "from solution import add\ndef test_one(n): assert add(n, n) == 2 * n\ntest_one(2)",
    ],
)
def test_no_test_is_passed_over(unit_tests, test):
    assert marks(unit_tests, task(test=test), [ADD, NOT_ADD]) == [1, 0]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (f"import no_such_package\n{EASY}", "import no_such_package, which is not installed"),
        (f"{EASY}def test_more(n): assert add(n, n) == 2 * n", "test_more is async or takes arguments"),
        (f"{EASY}async def test_more(): assert add(2, 2) == 4", "test_more is async or takes arguments"),
    ],
)
def test_tests_that_cannot_be_run_are_a_failure(unit_tests, test, cause):
    scores = score(unit_tests, task(test=test), [ADD, NOT_ADD])
    assert scores.rewards == [None, None]
    assert cause in scores.failures[0]


@needs_bubblewrap
def test_the_solution_is_found_in_a_list_and_before_an_example(unit_tests):
    texts = [
        "1. Write:\n   ```python\n   import os\n\n   def add(a, b):\n       return a + b\n   ```\n2. Run it.",
        f"```python\n{ADD}```\nUse it so:\n```python\ndef main():\n    print(add(1, 2))\n```",
    ]
    assert marks(unit_tests, task(test_list=["assert add(2, 2) == 4"]), texts) == [1, 1]


@needs_bubblewrap
def test_math_reads_small_floats_and_solutions_with_headings():
    with open_scorer("builtin:math") as scorer:
        for answer in (1e-5, "1.00E-05", ["0.00001"], "So \\boxed{0.00001}.\n#### Check\nIt fits."):
            assert marks(scorer, task(answer=answer), [r"\boxed{0.00001}", r"\boxed{1}"]) == [1, 0]
        with pytest.raises(NodeError, match="needs one answer"):
            scorer.check([task(answer=["1", "2"])])
