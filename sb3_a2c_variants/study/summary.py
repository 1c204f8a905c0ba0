"""Each variant's scores and its comparison with the baseline, by environment and pooled."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sb3_a2c_variants.study import statistics
from sb3_a2c_variants.study.curves import aligned

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

POOLED = "(all)"
METRICS = {"final": "Final score", "area": "Area under the curve"}
STATUSES = ("done", "diverged", "failed", "missing")
_PARTS = ("", "_low", "_high", "_improves", "_improves_low", "_improves_high", "_p", "_verdict")


def scales(results: "Results") -> pd.DataFrame:
    """An environment's ``score_range``, or the extremes of its IQM curves, which one wild run cannot move."""
    rows = []
    for env in results.envs:
        stated = results.cells[env, results.baseline]["score_range"]
        by_variant = [results.scored[env, variant].values() for variant in results.variants]
        heights = [height for runs in by_variant if runs for height in statistics.iqm(aligned(runs, "steps")[1])]
        low, high = stated or (min(heights, default=0.0), max(heights, default=0.0))
        rows.append((env, low, high if high > low else low + 1, stated is not None))
    return pd.DataFrame(rows, columns=["env", "low", "high", "stated"]).set_index("env")


def strata(results: "Results", scope: str, metric: str) -> dict[str, list[np.ndarray]]:
    """Each variant's runs in one environment, or normalised in all. A variant that lacks an environment is left out."""
    runs = results.runs
    runs = runs[runs[metric].notna()]
    envs, values = results.envs, runs[metric].to_numpy(float)
    if scope == POOLED:
        scale = results.scales.loc[runs["env"]]
        values = (values - scale["low"].to_numpy()) / (scale["high"] - scale["low"]).to_numpy()
    else:
        envs = [scope]
    rows = runs.groupby(["env", "variant"]).indices
    return {
        variant: [values[rows[env, variant]] for env in envs]
        for variant in results.variants
        if all((env, variant) in rows for env in envs)
    }


def scopes(results: "Results") -> list[str]:
    """The first is the one that stands for the whole study."""
    return [POOLED, *results.envs] if len(results.envs) > 1 else results.envs


def summarise(results: "Results") -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    for scope in scopes(results):
        envs = results.envs if scope == POOLED else [scope]
        by_variant = {}
        for variant in results.variants:
            statuses = [record["status"] for env in envs for record in results.records[env, variant]]
            counts = {status: statuses.count(status) for status in STATUSES}
            by_variant[variant] = {"env": scope, "variant": variant, **counts}
        for metric in METRICS:
            for variant, estimates in _estimates(strata(results, scope, metric), results.baseline).items():
                by_variant[variant] |= {metric + part: value for part, value in zip(_PARTS, estimates, strict=False)}
        rows += by_variant.values()
    estimated = [metric + part for metric in METRICS for part in _PARTS]
    return pd.DataFrame(rows, columns=["env", "variant", *STATUSES, *estimated])


def _estimates(runs: dict[str, list[np.ndarray]], baseline: str) -> dict[str, list[Any]]:
    """For each variant, the values that ``_PARTS`` names, as far as they exist."""
    estimates: dict[str, list[Any]] = {name: [*map(float, statistics.iqm_interval(runs[name]))] for name in runs}
    rivals = [variant for variant in runs if variant != baseline and baseline in runs]
    if rivals:
        compared = [statistics.probability_of_improvement(runs[variant], runs[baseline]) for variant in rivals]
        verdicts = statistics.verdicts(*np.array([(chance.value, p_value) for chance, p_value in compared]).T)
        for variant, (chance, p_value), verdict in zip(rivals, compared, verdicts, strict=True):
            estimates[variant] += [*chance, p_value, str(verdict)]
    return estimates
