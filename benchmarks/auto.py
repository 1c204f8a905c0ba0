"""
The preset ``auto`` against PPO: the table and the figure of docs/benchmarks/auto.md.

    a2c-variants ablate benchmarks/studies/auto.yaml --out results/auto
    python -m benchmarks.auto keep results/auto     its curves, into studies/auto.csv
    python -m benchmarks.auto time                  the speeds, into studies/auto-speeds.csv (run nothing else)
    python -m benchmarks.auto                       the table and the figure, from those two files
"""

import sys
import time
import timeit
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks import harness
from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.study import Results, Study
from sb3_a2c_variants.study.bundled import a2c_real_units as own
from sb3_a2c_variants.study.report.figures import STYLE, panels
from sb3_a2c_variants.study.run.models import build_model

STUDY = Path(__file__).parent / "studies" / "auto.yaml"
CURVES, SPEEDS = STUDY.with_suffix(".csv"), STUDY.with_name("auto-speeds.csv")
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "auto.png"
COLOURS = {"PPO": "#E69F00", "auto": "#0072B2"}
TUNED_ON = ["LunarLander-v3", "Pendulum-v1", "MountainCarContinuous-v0", "Taxi-v4", "Hopper-v5", "HalfCheetah-v5"]
RULES = {own.Scheduling: own.scheduling_rule, own.Battery: own.battery_rule, own.Reactor: own.reactor_rule}
STEPS, EVERY = 200_000, 20_000
# Two of PPO's rollouts, and twenty of ours: the Kronecker factors are decomposed once in so many updates.
TIMED_STEPS = {"PPO": 4096, "auto": 5120}


def keep(folders):
    curves = pd.concat([Results(folder).curves for folder in folders])
    curves = curves[curves["env"].isin(list(Study.load(STUDY).envs))].copy()
    curves["steps"] = curves["steps"] // EVERY * EVERY  # An evaluation waits for the end of a rollout.
    curves = curves.drop_duplicates(["env", "variant", "seed", "steps"], keep="last")
    curves[["env", "variant", "seed", "steps", "score"]].round(3).to_csv(CURVES, index=False)


def time_all():
    rows = []
    with limited_threads(1):
        for cell in Study.load(STUDY).cells:
            steps = TIMED_STEPS[cell.variant]
            model = build_model(cell.setup, 0).learn(steps if cell.variant == "auto" else 1)
            start = time.perf_counter()
            model.learn(steps, reset_num_timesteps=False)
            rows.append((cell.env, cell.variant, round(steps / (time.perf_counter() - start))))
        print(f"An update costs {update_cost():.1f} microseconds a sample")
    pd.DataFrame(rows, columns=["env", "variant", "steps_per_second"]).to_csv(SPEEDS, index=False)


def update_cost():
    """Microseconds for each sample of Pendulum, without collecting it."""
    # A constant target, since the preset's is zero when learn() ends.
    model = A2CVariant.from_preset("auto", "Pendulum-v1", target_kl=1e-3, seed=0).learn(20_000)
    seconds = min(timeit.repeat(model.train, number=40, repeat=5)) / 40
    return 1e6 * seconds / (model.n_steps * model.n_envs)


def rule_score(env, rule, episodes=200):
    total = 0.0
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(rule(observation))
            total, is_over = total + reward, terminated or truncated
    return total / episodes


def margin(scores):
    """Half the width of the mean's 95% interval, over the last axis."""
    return stats.t.ppf(0.975, scores.shape[-1] - 1) * stats.sem(scores, axis=-1)


def by_seed(curves, env, variant):
    return curves.query("env == @env and variant == @variant").pivot(index="steps", columns="seed", values="score")


def compare(curves, speeds, env):
    ppo, auto = (by_seed(curves, env, variant) for variant in COLOURS)
    theirs, ours = ppo.iloc[-1], auto.iloc[-1]
    is_constant = theirs.std() == ours.std() == 0
    gain = ours.mean() - theirs.mean()
    low, high = (gain, gain) if is_constant else stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    means = auto.mean(axis=1).iloc[1:]
    steps = means.index[means >= theirs.mean()].min()
    steps = np.inf if np.isnan(steps) else steps
    gains = auto - auto.iloc[0]
    digits = 2 if max(abs(theirs.mean()), abs(ours.mean())) < 2 else 0
    return {
        "Environment": env,
        "PPO": f"{theirs.mean():,.{digits}f} ± {margin(theirs):,.{digits}f}",
        "auto": f"{ours.mean():,.{digits}f} ± {margin(ours):,.{digits}f}",
        "verdict": "better" if low > 0 else "worse" if high < 0 else "cannot tell",
        "speed": f"{speeds[env, 'auto'] / speeds[env, 'PPO']:.1f}x",
        "steps": steps / STEPS,
        "time": (steps / speeds[env, "auto"]) / (STEPS / speeds[env, "PPO"]),
        "fell back": int((gains.iloc[-1] < gains.max() / 2).sum()),
    }


def print_table(table):
    harness.print_header("Environment", "PPO", "`auto`", "`auto` is", "Its speed", "Steps to match", "Time to match")
    for row in table.itertuples(index=False):
        shares = [f"{share:.0%}" if share < np.inf else "never" for share in (row.steps, row.time)]
        harness.print_row(*row[:5], *shares)
    print(f"\n{table['verdict'].value_counts().to_dict()}; {table['fell back'].sum()} runs fell back")
    print(f"Medians: {table['steps'].median():.0%} of the steps, {table['time'].median():.1%} of the time")


def draw(curves, speeds, envs):
    """For each environment, the mean score and its interval: by steps, and beside that by seconds."""
    with matplotlib.rc_context(STYLE):
        figure, all_axes = panels(2 * len(envs), 6, height=1.45)
        figure.set_figwidth(12)
        for env, by_steps, by_time in zip(envs, all_axes[::2], all_axes[1::2], strict=True):
            by_time.sharey(by_steps)
            by_time.tick_params(labelleft=False)
            for variant, colour in COLOURS.items():
                scores = by_seed(curves, env, variant)
                mean, half = scores.mean(axis=1), margin(scores.to_numpy())
                for axes, x in ((by_steps, scores.index / 1000), (by_time, scores.index / speeds[env, variant])):
                    axes.plot(x, mean, ".-", color=colour, label=variant, markersize=3)
                    axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.2, linewidth=0)
            by_steps.set(title=env, xlabel="thousand steps")
            by_time.set(xlabel="seconds")
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        figure.savefig(FIGURE, dpi=110)


def report():
    curves = pd.read_csv(CURVES)
    speeds = pd.read_csv(SPEEDS).set_index(["env", "variant"])["steps_per_second"]
    held_out = [env for env in Study.load(STUDY).envs if env not in TUNED_ON]
    for envs in (held_out, TUNED_ON, held_out + TUNED_ON):
        print_table(pd.DataFrame([compare(curves, speeds, env) for env in envs]))
    for env, rule in RULES.items():
        print(f"The simple rule for {env.__name__} scores {rule_score(env(), rule):,.0f}")
    draw(curves, speeds, held_out)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["keep", *folders]:
            keep(folders)
        case ["time"]:
            time_all()
        case _:
            report()
