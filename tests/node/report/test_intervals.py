import numpy as np
import pytest
from scipy import optimize, special, stats

from rollswarm.node.report.intervals import Estimate


@pytest.mark.parametrize("passed", [0, 1, 40, 128])
def test_a_rate_of_single_samples_has_wilsons_interval(passed):
    found = Estimate.of_rate([1.0] * passed + [0.0] * (128 - passed))
    assert (found.low, found.high) == pytest.approx(
        stats.binomtest(passed, 128).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize("count", [2, 6, 7, 128])
def test_a_mean_has_students_interval(count):
    values = np.random.default_rng(0).normal(size=count).tolist()
    found, (low, high) = Estimate.of_mean(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert found.high - found.low == pytest.approx(high - low, rel=0.01)


@pytest.mark.parametrize("spread", [0.1, 50], ids=["tasks differ widely", "tasks are alike"])
def test_the_interval_of_pass_at_1_holds_the_truth_19_times_in_20(spread):
    random = np.random.default_rng(0)
    trials = (random.binomial(8, random.beta(spread, 3 * spread, size=64)) / 8 for _ in range(500))
    found = [Estimate.of_rate(shares.tolist(), 8) for shares in trials]
    assert 0.92 < np.mean([interval.low < 0.25 < interval.high for interval in found]) < 0.98


def paired_change(gains, losses, tasks):
    return Estimate.of_rate_change([1.0] * gains + [-1.0] * losses + [0.0] * (tasks - gains - losses))


@pytest.mark.parametrize(
    ("gains", "losses", "tasks"), [(3, 0, 343), (1, 2, 20), (86, 150, 1600), (17, 1, 20)]
)
def test_the_limits_of_a_paired_change_are_where_the_score_test_begins_to_reject(gains, losses, tasks):
    def score(change):
        def misfit(loss_rate):
            rates = [loss_rate + change, loss_rate, 1 - 2 * loss_rate - change]
            return -special.xlogy([gains, losses, tasks - gains - losses], rates).sum()

        bounds = (max(0, -change), (1 - change) / 2)
        loss_rate = optimize.minimize_scalar(misfit, bounds=bounds, options={"xatol": 1e-10}).x
        return (gains - losses - tasks * change) / np.sqrt(tasks * (2 * loss_rate + change - change**2))

    found = paired_change(gains, losses, tasks)
    assert [score(found.high), score(found.low)] == pytest.approx(stats.norm.interval(0.95), abs=1e-4)


@pytest.mark.parametrize(
    ("tasks", "gain_rate", "loss_rate"), [(343, 0.012, 0), (100, 0.03, 0.01), (50, 0.1, 0)]
)
def test_a_change_of_few_tasks_is_covered_19_times_in_20(tasks, gain_rate, loss_rate):
    """The coverage is summed over the outcomes. Student's interval fails the first case and the last."""
    outcomes = [(gains, losses) for gains in range(16) for losses in range(8 if loss_rate else 1)]
    rates = [gain_rate, loss_rate, 1 - gain_rate - loss_rate]
    chances = stats.multinomial.pmf([(*counts, tasks - sum(counts)) for counts in outcomes], tasks, rates)
    found = [paired_change(*counts, tasks) for counts in outcomes]
    assert (
        0.94 < chances @ [interval.low < gain_rate - loss_rate < interval.high for interval in found] < 0.985
    )


@pytest.mark.parametrize("share", [0.05, 1], ids=["few tasks change", "all do"])
def test_a_change_over_several_samples_is_covered_19_times_in_20(share):
    random = np.random.default_rng(0)
    shape = (500, 64)
    passes = random.binomial(4, 0.7, shape) - random.binomial(4, 0.2, shape)
    found = [Estimate.of_rate_change(row) for row in ((random.random(shape) < share) * passes / 4).tolist()]
    assert 0.93 < np.mean([interval.low < share / 2 < interval.high for interval in found]) < 0.99


def test_a_change_in_a_continuous_reward_has_the_interval_of_the_paired_t_test():
    before, after = np.random.default_rng(0).normal(size=(2, 40))
    found = Estimate.of_mean_change((after - before).tolist(), 1.0)
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-4)
