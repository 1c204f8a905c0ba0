"""Each variant's scores and its comparison with the baseline, by environment and pooled."""

from typing import Any

import numpy as np
import pandas as pd

from sb3_a2c_variants.study.report import statistics
from sb3_a2c_variants.study.spec.cells import POOLED

METRICS = {"final": "Final score", "area": "Area under the curve"}
STATUSES = ("done", "diverged", "failed", "missing")
_PARTS = ("", "_low", "_high", "_improves", "_improves_low", "_improves_high", "_p", "_verdict")

#: For each variant, its runs' scores in each environment. A failed or missing run is NaN.
Strata = dict[str, list[np.ndarray]]


def scopes(envs: list[str]) -> list[str]:
    """What results are given for. The first stands for the whole study."""
    return [POOLED, *envs] if len(envs) > 1 else envs


def strata(runs: pd.DataFrame, scales: pd.DataFrame, scope: str, metric: str) -> Strata:
    """The scores in one environment, or normalised in all. A variant with none in an environment is left out."""
    envs, values = list(scales.index) if scope == POOLED else [scope], runs[metric].to_numpy(float)
    if scope == POOLED:
        scale = scales.loc[runs["env"]]
        values = (values - scale["low"].to_numpy()) / (scale["high"] - scale["low"]).to_numpy()
    rows = runs.groupby(["env", "variant"]).indices
    found = {variant: [values[rows[env, variant]] for env in envs] for variant in runs["variant"].unique()}
    return {variant: each for variant, each in found.items() if not any(np.isnan(scores).all() for scores in each)}


def summarise(runs: pd.DataFrame, scales: pd.DataFrame, baseline: str) -> pd.DataFrame:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    scores: dict[tuple[str, str], Strata] = {}
    for scope in scopes(list(scales.index)):
        here = runs if scope == POOLED else runs[runs["env"] == scope]
        for variant, statuses in here.groupby("variant", sort=False)["status"].agg(list).items():
            rows[scope, variant] = {"env": scope, "variant": variant}
            rows[scope, variant] |= {status: statuses.count(status) for status in STATUSES}
        scores |= {(scope, metric): strata(runs, scales, scope, metric) for metric in METRICS}

    compared = comparisons(scores, baseline)
    for (scope, metric), by_variant in scores.items():
        by_env = map(np.concatenate, zip(*by_variant.values(), strict=True))
        extremes = [(np.nanmin(values), np.nanmax(values)) for values in by_env]
        for variant, own in by_variant.items():
            score = map(float, statistics.iqm_allowing_for_gaps(own, extremes))
            values = (*score, *compared.get((scope, metric, variant), ()))
            rows[scope, variant] |= {metric + part: value for part, value in zip(_PARTS, values, strict=False)}
    estimated = [metric + part for metric in METRICS for part in _PARTS]
    return pd.DataFrame(list(rows.values()), columns=["env", "variant", *STATUSES, *estimated])


def comparisons(scores: dict[tuple[str, str], Strata], baseline: str) -> dict[tuple[str, str, str], tuple[Any, ...]]:
    """By scope, metric and variant: the probability of improvement, its interval, the p-value and the verdict.

    Each comparison is a chance of a false verdict, so all are judged together. One over all environments weighs as
    much as those of the single environments put together.
    """
    found, weights = {}, []
    for (scope, metric), by_variant in scores.items():
        for variant, own in by_variant.items():
            if variant != baseline and baseline in by_variant:
                chance, p_value = statistics.compare(own, by_variant[baseline])
                found[scope, metric, variant] = (*chance, p_value)
                weights.append(len(own))
    chances, p_values = (np.array([values[place] for values in found.values()]) for place in (0, -1))
    verdicts = statistics.verdicts(chances, p_values, np.array(weights))
    return {key: (*found[key], str(verdict)) for key, verdict in zip(found, verdicts, strict=True)}
