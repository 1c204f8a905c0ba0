"""
A3C's steps a second, against one worker and against synchronous A2C.

    python -m benchmarks.a3c [part of a workload's name ...]
"""

import hashlib
import sys
import time
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks import harness
from sb3_a2c_variants import A3C, A2CVariant

cartpole = partial(gym.make, "CartPole-v1")
MEBIBYTE = bytes(2**20)


class OutsideTheGil(gym.Wrapper):
    """Each step keeps a core busy for about half a millisecond in C, as a simulator would."""

    def step(self, action):
        hashlib.sha256(MEBIBYTE).digest()
        return self.env.step(action)


class Uneven(gym.Wrapper):
    """A step waits 1 ms, and 1 step in 50 waits 50 ms."""

    def step(self, action):
        time.sleep(0.05 if self.np_random.random() < 1 / 50 else 0.001)
        return self.env.step(action)


def simulator():
    return OutsideTheGil(cartpole())


def uneven():
    return Uneven(cartpole())


def cheetah():
    return VecNormalize(make_vec_env("HalfCheetah-v5"))


def a3c(make_env, n_workers, backend="thread"):
    return partial(A3C, "MlpPolicy", make_env, n_workers=n_workers, backend=backend, seed=0, device="cpu")


def synchronous(algorithm, make_env, n_envs=1, vec_env_cls=None):
    return lambda: algorithm("MlpPolicy", make_vec_env(make_env, n_envs, vec_env_cls=vec_env_cls), seed=0, device="cpu")


# What is measured, and for each thing that it is held against, the target ratio.
WORKLOADS = {
    "1 worker, CartPole": (a3c(cartpole, 1), {"A2CVariant": (synchronous(A2CVariant, cartpole), 0.8)}),
    "4 threads, CartPole": (
        a3c(cartpole, 4),
        {"1 worker": (a3c(cartpole, 1), 0.8), "stock x1": (synchronous(A2C, cartpole), 10)},
    ),
    "2 threads, work outside the GIL": (a3c(simulator, 2), {"1 worker": (a3c(simulator, 1), 1.7)}),
    "2 processes, CartPole": (a3c(cartpole, 2, "process"), {"1 worker": (a3c(cartpole, 1), 1.7)}),
    "2 processes, HalfCheetah": (a3c(cheetah, 2, "process"), {"1 worker": (a3c(cheetah, 1), 1.7)}),
    "16 threads, uneven waits": (
        a3c(uneven, 16),
        {"stock, SubprocVecEnv x16": (synchronous(A2C, uneven, 16, SubprocVecEnv), 5)},
    ),
}


def main(wanted):
    print(harness.hardware())
    harness.print_header("workload", "A3C", "against", "which does", "ratio", "target")
    for name in harness.chosen(WORKLOADS, wanted):
        measured, others = WORKLOADS[name]
        with ExitStack() as closing:

            def opened(make_model):
                model = make_model()
                closing.callback(model.env.close)
                return model

            runners = {"A3C": harness.learner(opened(measured))}
            for other, (make_model, _) in others.items():
                if other.startswith("stock x"):
                    runners |= harness.at_each_thread_count(other, make_model)
                else:
                    runners[other] = harness.learner(opened(make_model))
            rates = harness.best_rates(runners, seconds=2.0, rounds=3, first=2000)  # enough to warm every worker
        for other, (_, target) in others.items():
            harness.print_row(
                name, rates["A3C"], other, rates[other], f"{rates['A3C'] / rates[other]:.2f}x", f"{target}x"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
