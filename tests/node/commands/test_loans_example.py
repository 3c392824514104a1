"""What the benchmark of examples/loans relies on: its rewards, its control and its unseen problems."""

import runpy
from contextlib import chdir

import pytest

from kit import ROOT
from kit.tasks.episodes import staged

EXAMPLE = ROOT / "examples" / "loans"


@pytest.mark.parametrize(
    ("format_only", "expected"), [(False, [1, 0.5, 0, 0.5, 0, 0]), (True, [1, 1, 1, 0, 0, 0])]
)
def test_the_task_rewards_the_choices_and_the_control_only_the_format(format_only, expected):
    tasks = {
        "source": "problems.py:training",
        "agent": "agent.py:find_holder",
        "options": {"format_only": format_only},
    }
    with chdir(EXAMPLE), staged(tasks=tasks, episodes={"processes": 1}) as stage:
        loans, borrower, holder = map(stage.suite.source.at(0).columns.get, ("loans", "borrower", "holder"))
        other_borrower = min(loans.keys() - {borrower})
        group = stage.play(
            [borrower, f"{holder}."],
            [borrower, min(set(loans[borrower].values()) - {holder})],
            [other_borrower, min(loans[other_borrower].values())],
            [borrower, "No idea"],
            [other_borrower, "No idea"],
            [f"{borrower} or {other_borrower}", holder],
        )
    assert group.scores.rewards == expected


def test_held_out_problems_share_no_name_and_no_thing_with_training():
    problems = runpy.run_path(str(EXAMPLE / "problems.py"))

    def words(source):
        return {
            word
            for seed in range(200)
            for borrower, passed_on in problems[source](seed)["loans"].items()
            for word in (borrower, *passed_on, *passed_on.values())
        }

    assert words("held_out") and words("held_out").isdisjoint(words("training"))
