"""Estimates from few runs, after Agarwal et al. (2021). benchmarks/interval_coverage.py measures how often they hold.

A *stratum* is the runs of one variant on one environment, along the last axis of an array.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special, stats

CONFIDENCE = 0.95
MIN_SEEDS = 5
_MOST_RUNS_FOR_EXACT_TEST = 100
_RESAMPLED_AT_ONCE = 2_000_000


class Estimate(NamedTuple):
    """``low`` and ``high`` are NaN where there are too few seeds to claim an interval."""

    value: Any
    low: Any = np.nan
    high: Any = np.nan


def mean_interval(values: Sequence[float] | np.ndarray) -> Estimate:
    """The mean of one model's episodes, with Student's interval."""
    mean, count = float(np.mean(values)), len(values)
    if count < MIN_SEEDS:
        return Estimate(mean)
    reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * np.std(values, ddof=1) / np.sqrt(count))
    return Estimate(mean, mean - reach, mean + reach)


def iqm(*strata: np.ndarray, axis: int = -1) -> Any:
    """The interquartile mean: the mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(strata, axis=axis), 0.25, axis=axis)


def iqm_interval(strata: Sequence[np.ndarray], resamples: int = 10_000) -> Estimate:
    """The IQM with a stratified bootstrap interval.

    The plain percentile interval is too narrow for small samples in two ways: resampling shrinks the variance
    by (n - 1) / n, and it has a normal's tails where Student's apply. The percentiles are moved out to make up
    for both, which gives the expanded percentile interval.
    """
    value = iqm(*strata)
    seeds = min(stratum.shape[-1] for stratum in strata)
    if seeds < MIN_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    student = stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1)
    level = 2 * stats.norm.cdf(np.sqrt(seeds / (seeds - 1)) * student) - 1
    low, high = percentile_interval(strata, level, resamples)
    if 2 * 0.5 ** sum(stratum.shape[-1] for stratum in strata) > 1 - CONFIDENCE:
        # So few runs all fall on one side of the truth too often, and no resample reaches past them. Student's does.
        reach = student * strata[0].std(axis=-1, ddof=1) / np.sqrt(seeds)
        low, high = np.minimum(low, value - reach), np.maximum(high, value + reach)
    return Estimate(value, low, high)


def percentile_interval(strata: Sequence[np.ndarray], level: float, resamples: int) -> tuple[Any, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)  # every run may get the top score
        return stats.bootstrap(
            strata,
            iqm,
            n_resamples=resamples,
            batch=max(1, _RESAMPLED_AT_ONCE // sum(stratum.size for stratum in strata)),
            axis=-1,
            confidence_level=level,
            method="percentile",
            rng=0,
        ).confidence_interval


def probability_of_improvement(variant: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> tuple[Estimate, float]:
    """The chance that a run of the variant beats one of the baseline, and the p-value of its being one half.

    It is Mann and Whitney's U / mn, a tie counting half, averaged over environments. A bootstrap interval of it
    collapses to a point when one side wins every time, so this is a score interval (Newcombe's).
    """
    m, n = (np.array([len(stratum) for stratum in side]) for side in (variant, baseline))
    ranks = [stats.rankdata(np.concatenate(pair)) for pair in zip(variant, baseline, strict=True)]
    wins = np.array([rank[:size].sum() for rank, size in zip(ranks, m, strict=True)]) - m * (m + 1) / 2
    value = float(np.mean(wins / (m * n)))
    continuity = 0.5 / np.min(m * n) / len(m)

    # The stratified rank-sum test, corrected for ties.
    null_spread = np.sqrt(np.sum(np.array([rank.var(ddof=1) for rank in ranks]) / (m * n * (m + n)))) / len(m)
    excess = abs(value - 0.5) - continuity
    p_value = 2 * stats.norm.sf(excess / null_spread) if excess > 0 else 1.0
    # With ties, the normal curve can call a few runs rarer than winning or losing every time is.
    p_value = max(p_value, 2 * np.prod(1 / special.comb(m + n, m)))
    if len(m) == 1 and len(set(ranks[0])) == m[0] + n[0] <= _MOST_RUNS_FOR_EXACT_TEST:
        # The normal curve overstates small p-values, and many comparisons at once need small ones.
        p_value = stats.mannwhitneyu(variant[0], baseline[0], method="exact").pvalue
    if min(m.min(), n.min()) < MIN_SEEDS:
        return Estimate(value), p_value

    z = stats.norm.ppf((1 + CONFIDENCE) / 2)

    def beyond_reach(truth: float) -> float:
        dependence = 1 + ((m + n) / 2 - 1) * ((1 - truth) / (2 - truth) + truth / (1 + truth))
        spread = np.sqrt(np.sum(truth * (1 - truth) * dependence / (m * n))) / len(m)
        return abs(value - truth) - continuity - z * spread

    low, high = (end if beyond_reach(end) <= 0 else optimize.brentq(beyond_reach, value, end) for end in (0.0, 1.0))
    return Estimate(value, low, high), p_value


def iqm_allowing_for_gaps(strata: Sequence[np.ndarray], extremes: Sequence[tuple[float, float]]) -> Estimate:
    """The IQM of the scores that are not NaN. Its interval allows for the others being as low or high as any.

    :param extremes: The lowest and highest score of each environment.
    """
    estimate = iqm_interval(known(strata))
    if np.isnan(estimate.low) or not any(np.isnan(stratum).any() for stratum in strata):
        return estimate
    worst, best = (
        iqm_interval([np.nan_to_num(stratum, nan=score) for stratum, score in zip(strata, scores, strict=True)])
        for scores in zip(*extremes, strict=True)
    )
    return Estimate(estimate.value, min(estimate.low, worst.low), max(estimate.high, best.high))


def compare(variant: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> tuple[Estimate, float]:
    """:func:`probability_of_improvement`, where a run that failed or is missing is NaN.

    A variant may fail on just its worst seeds. So the interval and the p-value hold whatever such runs would score.
    """
    chance, p_value = probability_of_improvement(known(variant), known(baseline))
    if not any(np.isnan(stratum).any() for stratum in (*variant, *baseline)):
        return chance, p_value
    (worst, worst_p), (best, best_p) = (
        probability_of_improvement(_filled(variant, sign), _filled(baseline, -sign)) for sign in (-1, 1)
    )
    p_value = worst_p if worst.value > 0.5 else best_p if best.value < 0.5 else 1.0
    return Estimate(chance.value, np.minimum(chance.low, worst.low), np.maximum(chance.high, best.high)), p_value


def known(strata: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [stratum[~np.isnan(stratum)] for stratum in strata]


def _filled(strata: Sequence[np.ndarray], sign: int) -> list[np.ndarray]:
    """With each NaN beyond any real score, and no two of them tied."""
    return [np.where(np.isnan(each), sign * 1e300 * np.arange(1, len(each) + 1), each) for each in strata]


def verdicts(probabilities: np.ndarray, p_values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """For many comparisons at once, so that the chance of any false verdict among them is at most 5%.

    This is Holm's method. The comparisons share the 5% by their weights. Each one that is decided, the clearest
    first, hands its share on to the others.
    """
    weights = np.ones(len(p_values)) if weights is None else weights
    order = np.argsort(p_values / weights)
    shares = weights[order] / np.cumsum(weights[order][::-1])[::-1]
    decided = np.empty(len(order), bool)
    decided[order] = np.logical_and.accumulate(p_values[order] <= (1 - CONFIDENCE) * shares)
    return np.where(decided, np.where(probabilities > 0.5, "better", "worse"), "cannot tell")
