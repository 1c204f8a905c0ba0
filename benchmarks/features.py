"""
What each feature costs: callbacks and variants against our own plain run, and the torch engine against stock.

    python -m benchmarks.features [part of a row's name ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import ale_py
import gymnasium as gym
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import harness
from benchmarks.speed import WORKLOADS
from sb3_a2c_variants import A2CVariant


class DoNothing(BaseCallback):
    def _on_step(self):
        return True


CALLBACKS = {
    "do-nothing callback": DoNothing,
    "EvalCallback between evaluations": lambda: EvalCallback(make_vec_env("CartPole-v1"), eval_freq=10**9),
}
VARIANTS = {
    "bootstrap_steps=2, gae_lambda=0.9": {"bootstrap_steps": 2, "gae_lambda": 0.9},
    "full_episodes, no baseline": {"full_episodes": True, "baseline": False},
    "stop_gradient=False": {"stop_gradient": False},
    "ent_coef='auto'": {"ent_coef": "auto"},
    "three schedules": dict.fromkeys(["learning_rate", "ent_coef", "critic_learning_rate"], "cosine(7e-4, 1e-4)"),
}


def costs(wanted):
    """As a share of the plain run's time."""
    rows = harness.chosen([*CALLBACKS, *VARIANTS], wanted)
    if not rows:
        return
    columns = []
    for name in ("CartPole x1", "CartPole x8"):
        model = partial(WORKLOADS[name].model, A2CVariant)
        runners = {"plain": harness.learner(model())}
        for row in rows:
            callback = CALLBACKS[row]() if row in CALLBACKS else None
            runners[row] = harness.learner(model(**VARIANTS.get(row, {})), callback=callback)
        rates = harness.best_rates(runners, seconds=0.25)
        columns.append([f"{rates['plain'] / rates[row] - 1:+.0%}" for row in rows])
    harness.print_header("feature (target: at most +15%)", "CartPole x1", "CartPole x8")
    for cells in zip(rows, *columns, strict=True):
        harness.print_row(*cells)


def pong(algorithm, **settings):
    gym.register_envs(ale_py)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 16, seed=0), 4)
    policy_kwargs = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
    return algorithm(
        "CnnPolicy", env, ent_coef=0.01, vf_coef=0.25, policy_kwargs=policy_kwargs, device="cpu", **settings
    )


TORCH = {
    "torch engine, CartPole x1": (WORKLOADS["CartPole x1"].model, 2, 0.5),
    "torch engine, CartPole x8": (WORKLOADS["CartPole x8"].model, 2, 0.5),
    "torch engine, Pong x16": (pong, 1.3, 1.5),
}


def torch_engine(wanted):
    if rows := harness.chosen(TORCH, wanted):
        harness.print_header("workload", "stock", "ours", "ours / stock", "target")
    for row in rows:
        model, target, seconds = TORCH[row]
        runners = harness.at_each_thread_count("stock", partial(model, A2C))
        runners |= harness.at_each_thread_count("ours", partial(model, A2CVariant, engine="torch"))
        rates = harness.best_rates(runners, seconds, rounds=3)
        harness.print_row(row, rates["stock"], rates["ours"], f"{rates['ours'] / rates['stock']:.2f}x", f"{target}x")


def seconds_to_first_update(module, algorithm, **environment):
    script = f"from {module} import {algorithm}; {algorithm}('MlpPolicy', 'CartPole-v1').learn(5)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)
    return time.perf_counter() - start


def start_up(wanted):
    if not harness.chosen(["start-up"], wanted):
        return
    ours, stock = partial(seconds_to_first_update, "sb3_a2c_variants", "A2CVariant"), []
    with tempfile.TemporaryDirectory() as cache:
        compiling, cached = ours(NUMBA_CACHE_DIR=cache), []
        for _ in range(3):
            cached.append(ours(NUMBA_CACHE_DIR=cache))
            stock.append(seconds_to_first_update("stable_baselines3", "A2C"))
    harness.print_header("a new process's first update", "stock", "ours", "ours, compiling")
    harness.print_row("CartPole", *(f"{seconds:.1f} s" for seconds in (min(stock), min(cached), compiling)))


if __name__ == "__main__":
    print(harness.hardware())
    for table in (costs, torch_engine, start_up):
        table(sys.argv[1:])
