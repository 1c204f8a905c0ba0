"""What a second core gives a study, and how long a report on many runs takes.

python -m benchmarks.study_speed cores [--seeds 12]
python -m benchmarks.study_speed report [--runs 2000]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sb3_a2c_variants.study import Study
from sb3_a2c_variants.study.folder import read_json, run_path, write_json


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def cores(options, folder):
    """The whole of Study.run: starting the workers, checks, training, evaluation and writing."""
    Study("CartPole-v1", steps=10, seeds=1).run(folder / "warm", jobs=1, progress=False)
    variants = {"A2C": {}, "one-step": {"bootstrap_steps": 1}}
    study = Study("CartPole-v1", 100_000, options.seeds, {"n_envs": 8}, variants, eval={"every": 20_000})
    one, two = (timed(study.run, folder / str(jobs), jobs=jobs, progress=False) for jobs in (1, 2))
    print(f"{2 * options.seeds} runs: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f}x")


def report(options, folder):
    """`a2c-variants report` on folders of three shapes. One seed is really run; the others are made-up curves."""
    rng = np.random.default_rng(0)
    for envs, rates, horizons in ((1, 1, 2), (2, 10, 10), (10, 1, 20)):
        grid = {"learning_rate": np.geomspace(1e-4, 1e-2, rates).round(5), "n_steps": range(1, horizons + 1)}
        names = {f"pole {number}": {"env": "CartPole-v1", "max_episode_steps": 2 + number} for number in range(envs)}
        out = folder / str(envs)
        Study(names, steps=20, seeds=1, grid=grid, eval={"episodes": 1, "every": 20}).run(out, progress=False)
        index = read_json(out / "study.json")
        for cell in index["cells"]:
            cell["seeds"] = list(range(options.runs // len(index["cells"])))
            for seed in cell["seeds"]:
                curve = {
                    name: np.cumsum(rng.random(21)).tolist() for name in ("seconds", "score", "entropy", "value_loss")
                }
                curve |= {"steps": list(range(21)), "updates": list(range(21))}
                write_json(run_path(out, cell["runs"], seed), {"seed": seed, "status": "done", "curve": curve})
        write_json(out / "study.json", index)
        command = [sys.executable, "-m", "sb3_a2c_variants.cli", "report", out]
        seconds = timed(subprocess.run, command, check=True, capture_output=True)
        size = (out / "report.html").stat().st_size / 1e6
        print(f"{envs} environments, {rates * horizons} variants, {seed + 1} seeds: {seconds:.1f} s, {size:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cores", "report"])
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        {"cores": cores, "report": report}[options.what](options, Path(name))
