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
    envs = list(scales.index)
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for scope in scopes(envs):
        here = runs if scope == POOLED else runs[runs["env"] == scope]
        for variant, statuses in here.groupby("variant", sort=False)["status"].agg(list).items():
            rows[scope, variant] = {"env": scope, "variant": variant} | {
                name: statuses.count(name) for name in STATUSES
            }
        for metric in METRICS:
            for variant, estimates in _estimates(strata(runs, scales, scope, metric), baseline).items():
                rows[scope, variant] |= {metric + part: value for part, value in zip(_PARTS, estimates, strict=False)}

    # Every comparison in the report is a chance of a false verdict, so they are judged together.
    tests = [(row, metric) for row in rows.values() for metric in METRICS if f"{metric}_p" in row]
    chances, p_values = (np.array([row[metric + part] for row, metric in tests]) for part in ("_improves", "_p"))
    weights = np.array([len(envs) if row["env"] == POOLED else 1 for row, _ in tests])
    for (row, metric), verdict in zip(tests, statistics.verdicts(chances, p_values, weights), strict=True):
        row[f"{metric}_verdict"] = str(verdict)
    estimated = [metric + part for metric in METRICS for part in _PARTS]
    return pd.DataFrame(list(rows.values()), columns=["env", "variant", *STATUSES, *estimated])


def _estimates(runs: Strata, baseline: str) -> dict[str, list[float]]:
    """For each variant, the numbers that ``_PARTS`` names, as far as they exist."""
    extremes = [
        (np.nanmin(scores), np.nanmax(scores)) for scores in map(np.concatenate, zip(*runs.values(), strict=True))
    ]
    estimates = {}
    for variant, scores in runs.items():
        estimates[variant] = [*map(float, statistics.iqm_allowing_for_gaps(scores, extremes))]
        if variant != baseline and baseline in runs:
            chance, p_value = statistics.compare(scores, runs[baseline])
            estimates[variant] += [*chance, p_value]
    return estimates
