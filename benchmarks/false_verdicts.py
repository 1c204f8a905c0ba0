"""How often a whole report has a false verdict, and how often it finds a real gain.

python -m benchmarks.false_verdicts [--trials 4000]
"""

import argparse

import numpy as np
import pandas as pd

from sb3_a2c_variants.study.report.summary import METRICS, comparisons, scopes, strata

# Environments, variants beside the baseline, seeds.
STUDIES = ((1, 1, 10), (1, 5, 10), (3, 3, 5), (8, 1, 10))
GAIN = 1.5


def verdicts(rng, n_envs, n_variants, n_seeds, gain):
    """Those of one report, where the first variant is better by ``gain`` standard deviations."""
    envs = [f"env {number}" for number in range(n_envs)]
    names = ["baseline", *(f"variant {number}" for number in range(n_variants))]
    runs = pd.MultiIndex.from_product([envs, names, range(n_seeds)], names=["env", "variant", "seed"]).to_frame(False)
    # A run's final score and area have a correlation of 0.5.
    shared = rng.normal(size=len(runs))
    for metric in METRICS:
        runs[metric] = (shared + rng.normal(size=len(runs))) / np.sqrt(2) + gain * (runs["variant"] == "variant 0")
    scales = pd.DataFrame({"low": 0.0, "high": 1.0}, index=envs)
    scores = {(scope, metric): strata(runs, scales, scope, metric) for scope in scopes(envs) for metric in METRICS}
    return {key: values[-1] for key, values in comparisons(scores, "baseline").items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print("| environments | variants | seeds | reports with a false verdict | gain found |\n|---|---|---|---|---|")
    for study in STUDIES:
        rng = np.random.default_rng(study)
        false = np.mean([set(verdicts(rng, *study, 0).values()) != {"cannot tell"} for _ in range(trials)])
        reports = (verdicts(rng, *study, GAIN) for _ in range(trials // 4))
        found = np.mean([next(iter(report.values())) == "better" for report in reports])
        print(f"| {' | '.join(map(str, study))} | {false:.1%} | {found:.0%} |", flush=True)


if __name__ == "__main__":
    main()
