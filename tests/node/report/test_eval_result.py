import pytest
from scipy import stats

from rollswarm.node.report.eval_result import Comparison, TaskSelection, Version


def compare(before, after, thresholds, warnings=()):
    versions = {Version("base", "model", 0): before, Version("step 7", "model", 7): after}
    return Comparison.of(versions, thresholds, list(warnings), TaskSelection())


def test_a_comparison_counts_an_unscored_sample_as_no_pass_and_no_reward():
    base = [[0.0, 0.0], [1.0, 0.5], [None, None], [0.0, 0.0]]
    trained = [[1.0, 0.7 + 0.2 + 0.1], [1.0, 0.5], [1.0, None], [0.0, 0.0]]
    found = compare(base, trained, [1.0] * 4, ["\x1b[2J"])
    assert (found.base.pass_at_1.value, found.base.pass_at_k.value) == (1 / 8, 1 / 4)
    assert (found.trained.pass_at_1.value, found.trained.pass_at_k.value) == (1 / 2, 3 / 4)
    assert (found.base.reward.value, found.scored) == (1.5 / 8, 13)
    assert (found.change.pass_at_1.value, found.change.reward.value) == pytest.approx((3 / 8, 3 / 8))
    assert found.unscored == 3 and "pass@2" in str(found) and "\x1b" not in str(found)


def test_a_change_in_a_rate_is_never_certain_nor_beyond_what_a_rate_can_do():
    def change(before, after):
        versions = [[[score] for score in scores] for scores in (before, after)]
        found = compare(*versions, [1.0] * len(before)).change.pass_at_1
        return found.low, found.high

    unseen = stats.binomtest(0, 12).proportion_ci(method="wilson").high
    assert change([0.0] * 12, [0.0] * 12) == pytest.approx((-unseen, unseen))
    assert change([0.0] * 12, [1.0] * 12) == pytest.approx((1 - 2 * unseen, 1))
    low, high = change([0.0, 0.0], [0.0, 1.0])
    assert -1 <= low < 0 and 0.5 < high <= 1


@pytest.mark.parametrize("high", [1.0, 5.0])
@pytest.mark.parametrize("gains", [0, 2])
def test_a_reward_of_two_values_changes_as_its_pass_rate_does(high, gains):
    before = [[high]] * 10 + [[0.0]] * 30
    after = [[high]] * (10 + gains) + [[0.0]] * (30 - gains)
    found = compare(before, after, [high] * 40)
    rate, reward = found.change.pass_at_1, found.change.reward
    assert (reward.low, reward.high) == pytest.approx((high * rate.low, high * rate.high))
    assert reward.low < 0 and f"higher on {gains} task(s), lower on 0 and equal on {40 - gains}" in str(found)
