import itertools

import numpy as np
import pytest
from scipy import stats

from sb3_a2c_variants.study.report import statistics


def test_the_iqm_pools_strata_and_drops_a_quarter_at_each_end():
    assert statistics.iqm(np.array([-1000.0, 1, 2, 3]), np.array([4.0, 5, 6, 1000])) == 3.5


def test_resampling_stays_within_each_environment():
    assert statistics.iqm_interval([np.zeros(6), np.ones(6)]) == (0.5, 0.5, 0.5)


def test_no_interval_is_claimed_from_four_seeds():
    few, many = np.arange(4.0), np.arange(20.0)
    assert np.isnan(statistics.iqm_interval([few, many])[1:]).all()
    assert np.isnan(statistics.probability_of_improvement([many], [few])[0][1:]).all()


@pytest.mark.parametrize("seeds", [5, 10])
def test_the_interval_covers_where_the_plain_bootstrap_does_not(seeds):
    samples = [np.random.default_rng(1).normal(size=(1500, seeds))]
    low, high = statistics.iqm_interval(samples, resamples=1000)[1:]
    covered = np.mean((low <= 0) & (high >= 0))
    assert 0.945 <= covered <= 0.98
    low, high = statistics.percentile_interval(samples, 0.95, resamples=1000)
    assert np.mean((low <= 0) & (high >= 0)) < covered - 0.02


@pytest.mark.parametrize("seed", range(10))
def test_probability_of_improvement_against_counting_pairs(seed):
    rng = np.random.default_rng(seed)
    variant, baseline = ([rng.integers(0, 5, rng.integers(5, 12)) for _ in range(3)] for _ in range(2))
    counted = [
        np.mean([(x > y) + (x == y) / 2 for x, y in itertools.product(*pair)])
        for pair in zip(variant, baseline, strict=True)
    ]
    (value, low, high), p_value = statistics.probability_of_improvement(variant, baseline)
    assert value == pytest.approx(np.mean(counted)) and 0 <= low < value < high <= 1
    mirrored, mirrored_p = statistics.probability_of_improvement(baseline, variant)
    assert (*mirrored, mirrored_p) == pytest.approx((1 - value, 1 - high, 1 - low, p_value))
    reference = stats.mannwhitneyu(variant[0], baseline[0], method="asymptotic").pvalue
    assert statistics.probability_of_improvement(variant[:1], baseline[:1])[1] == pytest.approx(reference)


def test_winning_every_time_is_not_certainty():
    (value, low, high), p_value = statistics.probability_of_improvement([np.arange(5) + 9], [np.arange(5)])
    assert value == high == 1 and 0.5 < low < 0.7 and p_value < 0.05
    assert statistics.probability_of_improvement([np.arange(3) + 9], [np.arange(3)])[1] > 0.05


def test_ties_do_not_make_three_seeds_enough():
    top, bottom = np.full(3, 500.0), np.zeros(3)
    assert statistics.probability_of_improvement([top], [bottom])[1] == pytest.approx(2 / 20)
    assert statistics.probability_of_improvement([top[:1]] * 5, [bottom[:1]] * 5)[1] >= 2 / 2**5


def test_runs_that_all_tie_cannot_be_told_apart():
    chance, p_value = statistics.probability_of_improvement([np.full(9, 500.0)], [np.full(9, 500.0)])
    assert (chance.value, p_value) == (0.5, 1)


def test_verdicts_allow_for_the_number_of_variants():
    assert list(statistics.verdicts(np.array([0.8]), np.array([0.03]))) == ["better"]
    many = statistics.verdicts(np.array([0.8, 0.1, 0.5, 0.5]), np.array([0.03, 0.001, 0.9, 0.9]))
    assert list(many) == ["cannot tell", "worse", "cannot tell", "cannot tell"]


@pytest.mark.parametrize("seed", range(20))
def test_verdicts_against_holms_method_step_by_step(seed):
    rng = np.random.default_rng(seed)
    p_values, weights = 10 ** rng.uniform(-3.5, -1, 8), rng.choice([1, 4], 8)
    undecided = set(range(8))
    while clear := {i for i in undecided if p_values[i] <= 0.05 * weights[i] / weights[list(undecided)].sum()}:
        undecided -= clear
    assert set(np.flatnonzero(statistics.verdicts(np.ones(8), p_values, weights) == "cannot tell")) == undecided


def test_the_p_value_of_few_runs_is_exact():
    p_value = statistics.probability_of_improvement([np.arange(5) + 9], [np.arange(5)])[1]
    assert p_value == pytest.approx(2 / 252)
