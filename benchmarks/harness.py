"""Timing for the benchmarks: after a warm-up, the best of interleaved rounds in one run."""

import platform
import time
from collections.abc import Callable
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch as th
from gymnasium.vector.utils import batch_space

from sb3_a2c_variants.common.system import usable_cores

# BLAS and OpenMP threads spin for a while after their work, and would take a core from the next runner.
SETTLE_SECONDS = 0.15

Runner = Callable[[int], int]
"""Does about this many units of work (steps, unless a table says otherwise) and returns how many it did."""


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    packages = ", ".join(f"{each} {version(each)}" for each in ("stable-baselines3", "torch", "numba", "gymnasium"))
    return f"{usable_cores()} cores of {name}; Python {platform.python_version()}, {packages}"


def learner(model, threads=1, **learn_arguments) -> Runner:
    """
    ``model.learn()`` with this many torch threads.

    Each round starts from the first weights, which act at random as :func:`bare` does: what a step costs can
    depend on the policy, in LunarLander by a third.
    """
    first_weights = deepcopy(model.policy.state_dict())

    def run(steps):
        model.policy.load_state_dict(first_weights)
        th.set_num_threads(threads)
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False, **learn_arguments)
        return model.num_timesteps - before

    return run


def at_each_thread_count(name, make_model, **learn_arguments) -> dict[str, Runner]:
    """A runner for one torch thread and one for all cores. :func:`best_rates` reports the better under ``name``."""
    return {f"{name}/{threads}": learner(make_model(), threads, **learn_arguments) for threads in {1, usable_cores()}}


def bare(env) -> Runner:
    """A ``VecEnv`` stepped with ready-made actions and no learner."""
    space = batch_space(env.action_space, env.num_envs)
    space.seed(0)
    actions = np.array([space.sample() for _ in range(1000)])
    env.reset()

    def run(steps):
        calls = -(-steps // env.num_envs)
        for call in range(calls):
            env.step(actions[call % len(actions)])
        return calls * env.num_envs

    return run


def best_rates(runners: dict[str, Runner], seconds=0.5, rounds=5, first=64) -> dict[str, float]:
    """Units a second for each runner, in rounds that last about ``seconds`` each."""
    amounts = {}
    for name, run in runners.items():
        run(first)  # Compiles, or loads what was compiled.
        amount = first
        while (timed := _time(run, amount, 0))[1] < seconds / 8:
            amount = 4 * timed[0]
        amounts[name] = max(1, int(timed[0] * seconds / timed[1]))
    rates = {}
    for _ in range(rounds):
        for name, run in runners.items():
            done, elapsed = _time(run, amounts[name])
            shown = name.split("/")[0]
            rates[shown] = max(rates.get(shown, 0), done / elapsed)
    return rates


def _time(run, amount, pause=SETTLE_SECONDS):
    time.sleep(pause)
    start = time.perf_counter()
    done = run(amount)
    return done, time.perf_counter() - start


def print_header(*columns):
    """Begin a Markdown table."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def chosen(names, wanted):
    """The names that contain one of the ``wanted`` words, as given on the command line; all if there are none."""
    return [name for name in names if not wanted or any(word.lower() in name.lower() for word in wanted)]
