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
_RESAMPLED_AT_ONCE = 2_000_000


class Estimate(NamedTuple):
    """``low`` and ``high`` are NaN where there are too few seeds to claim an interval."""

    value: Any
    low: Any = np.nan
    high: Any = np.nan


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
    if min(m.min(), n.min()) < MIN_SEEDS:
        return Estimate(value), p_value

    z = stats.norm.ppf((1 + CONFIDENCE) / 2)

    def beyond_reach(truth: float) -> float:
        dependence = 1 + ((m + n) / 2 - 1) * ((1 - truth) / (2 - truth) + truth / (1 + truth))
        spread = np.sqrt(np.sum(truth * (1 - truth) * dependence / (m * n))) / len(m)
        return abs(value - truth) - continuity - z * spread

    low, high = (end if beyond_reach(end) <= 0 else optimize.brentq(beyond_reach, value, end) for end in (0.0, 1.0))
    return Estimate(value, low, high), p_value


def verdicts(probabilities: np.ndarray, p_values: np.ndarray) -> np.ndarray:
    """For each of many variants tried against one baseline, allowing for their number (Benjamini and Hochberg)."""
    told_apart = stats.false_discovery_control(p_values) < 1 - CONFIDENCE
    return np.where(told_apart, np.where(probabilities > 0.5, "better", "worse"), "cannot tell")
