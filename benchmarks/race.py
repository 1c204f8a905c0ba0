"""
Run studies/race.yaml, put its results in the CSV files beside it, and draw docs/figures/race.png from those.

    python -m benchmarks.race [part of an environment's name ...]

A name that matches no environment only draws the figure. Runs are kept in results/race, and are not made twice.
"""

import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchmarks import harness
from sb3_a2c_variants.study import Study
from sb3_a2c_variants.study.report.figures import STYLE, panels

STUDY = Path(__file__).parent / "studies" / "race.yaml"
TIMES = STUDY.with_name("race.csv")
CURVES = STUDY.with_name("race-curves.csv")
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "race.png"
DRAWN = {"stock A2C": "#000000", "PPO": "#E69F00", "A2CVariant": "#56B4E9", "A2CVariant, fast": "#0072B2"}
EARLIEST_SECONDS = 0.005


def race(env: str, settings: dict) -> None:
    results = Study.load(STUDY, envs={env: settings}).run("results/race")
    replace_rows(TIMES, env, results.time_to_score())
    replace_rows(CURVES, env, results.curves[["env", "variant", "seed", "steps", "seconds", "score"]])


def replace_rows(path: Path, env: str, rows: pd.DataFrame) -> None:
    if path.exists():
        rows = pd.concat([pd.read_csv(path).query("env != @env"), rows])
    rows.round(4).to_csv(path, index=False)


def draw_env(axes: Axes, curves: pd.DataFrame, times: pd.DataFrame) -> None:
    """The median run's best score so far, up to the median time to the goal."""
    goal = times["score"].iloc[0]
    axes.axhline(goal, color="grey", linestyle=":", linewidth=1)
    for variant, colour in DRAWN.items():
        runs = curves[curves["variant"] == variant]
        finish = times.loc[variant, "seconds"]
        seconds = np.geomspace(EARLIEST_SECONDS, min(finish, runs["seconds"].max()), 200)
        scores = [
            np.interp(seconds, run["seconds"], run["score"].cummax().clip(upper=goal))
            for _, run in runs.groupby("seed")
        ]
        axes.plot(seconds, np.median(scores, axis=0), color=colour, label=variant)
        axes.plot(finish, goal, "o", color=colour)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")


def draw() -> None:
    times, curves = pd.read_csv(TIMES, index_col="variant"), pd.read_csv(CURVES)
    envs = times["env"].unique()
    with matplotlib.rc_context(STYLE):
        figure, all_axes = panels(len(envs), 3, height=2.1)
        for env, axes in zip(envs, all_axes, strict=True):
            draw_env(axes, curves[curves["env"] == env], times[times["env"] == env])
            axes.set_title(env)
        figure.supylabel("Best score so far", fontsize="medium")
        figure.supxlabel("Seconds of training on one core (log scale)", fontsize="medium")
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(DRAWN))
        figure.savefig(FIGURE, dpi=150)


if __name__ == "__main__":
    environments = Study.load(STUDY).envs
    for name in harness.chosen(environments, sys.argv[1:]):
        race(name, environments[name])
    draw()
    print(pd.read_csv(TIMES).to_string(index=False))
