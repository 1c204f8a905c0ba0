"""How often the report's 95% intervals hold the truth.

python -m benchmarks.interval_coverage [--trials 2000] [--seeds 3 5 10 20]
"""

import argparse

import numpy as np

from sb3_a2c_variants.study.report import statistics

# Shapes that scores take: a bell, a long tail of bad runs, runs that learn or do not, and a top score.
SCORES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.lognormal(size=size),
    "two modes": lambda rng, size: rng.normal(size=size) + 8 * (rng.random(size) < 0.6),
    "ceiling": lambda rng, size: np.minimum(rng.normal(size=size), 0),
}
LARGE = 1_000_000


def strata(draw, rng, n_envs, size):
    """Environments differ in level and in spread."""
    return [draw(rng, size) * (1 + env) + env for env in range(n_envs)]


def holds(low, high, truth):
    return np.mean((low <= truth) & (truth <= high)) if not np.isnan(low).any() else np.nan


def iqm_coverage(draw, rng, n_envs, seeds, trials):
    truth = statistics.iqm(*strata(draw, rng, n_envs, LARGE))
    samples = strata(draw, rng, n_envs, (trials, seeds))
    plain = statistics.percentile_interval(samples, statistics.CONFIDENCE, 2000)
    return holds(*plain, truth), holds(*statistics.iqm_interval(samples, 2000)[1:], truth)


def compare(draw, rng, n_envs, seeds, trials, shift):
    """The true probability of improvement, and the estimate of each trial."""

    def pair(size):
        return [scores + shift for scores in strata(draw, rng, n_envs, size)], strata(draw, rng, n_envs, size)

    truth = np.mean([np.mean(x > y) + np.mean(x == y) / 2 for x, y in zip(*pair(LARGE), strict=True)])
    return truth, np.array([statistics.probability_of_improvement(*pair(seeds))[0] for _ in range(trials)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 5, 10, 20])
    options = parser.parse_args()
    print("| seeds | environments | scores | IQM, plain | IQM, ours | P(improve), ours |")
    print("|---|---|---|---|---|---|")
    for seeds in options.seeds:
        for n_envs in (1, 3):
            for name, draw in SCORES.items():
                case = (draw, np.random.default_rng([seeds, n_envs]), n_envs, seeds, options.trials)
                truth, estimates = compare(*case, shift=1.5)
                shares = [*iqm_coverage(*case), holds(*estimates.T[1:], truth)]
                cells = ["none claimed" if np.isnan(share) else f"{share:.1%}" for share in shares]
                print(f"| {seeds} | {n_envs} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
