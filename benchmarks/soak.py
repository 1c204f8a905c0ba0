"""
Memory over a long run of CartPole, each in a process of its own: ``python -m benchmarks.soak [WORD ...]``.

The figure is the resident memory of that process and its children, summed. Compiling takes memory that a later
run does not need, so a short run comes first.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import chosen, hardware, print_header, print_row

N_ENVS = 8
RUNS = {
    "stock A2C": None,
    "A2CVariant": {},
    "A3C, 4 threads": {"n_workers": 4},
    "A3C, 2 processes": {"n_workers": 2, "backend": "process"},
}


def megabytes():
    own = psutil.Process()
    return sum(each.memory_info().rss for each in (own, *own.children(recursive=True))) / 1e6


class Gauge(BaseCallback):
    def __init__(self, marks):
        super().__init__()
        self.marks, self.readings = marks, []

    def _on_step(self):
        if self.num_timesteps >= self.marks[len(self.readings)]:
            self.readings.append(megabytes())
        return len(self.readings) < len(self.marks)


def soak(name, marks):
    th.set_num_threads(1)
    env, gauge, settings = make_vec_env("CartPole-v1", N_ENVS), Gauge(marks), RUNS[name]
    if settings is None:
        A2C("MlpPolicy", env, seed=0).learn(2 * marks[-1], gauge)
        return gauge.readings

    from sb3_a2c_variants import A3C, A2CVariant  # Here, so that stock's process does not hold Numba.
    from sb3_a2c_variants.checkpoint import AutoCheckpoint

    model = (A3C if settings else A2CVariant)("MlpPolicy", env, seed=0, **settings)
    with tempfile.TemporaryDirectory() as folder:
        model.learn(2 * marks[-1], [gauge, AutoCheckpoint(folder, every_steps=marks[0] // 4)])
    if settings:
        model.close()
    return gauge.readings


def in_new_process(name, marks):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(soak, name, marks).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only those whose names contain one of these")
    parser.add_argument("--steps", type=int, default=10_000_000)
    options = parser.parse_args()
    marks = [options.steps // 10, options.steps // 2, options.steps]
    in_new_process("A2CVariant", [10_000])
    print(hardware())
    print_header("run", *(f"MB at {mark:,} steps" for mark in marks))
    for name in chosen(RUNS, options.words):
        # Stock is too slow for the whole run.
        readings = in_new_process(name, marks[:1] if RUNS[name] is None else marks)
        print_row(name, *readings, *[""] * (len(marks) - len(readings)))


if __name__ == "__main__":
    main()
