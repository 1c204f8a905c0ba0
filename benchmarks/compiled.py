"""
Steps a second on compiled environments: stock on Gymnasium's, ours and, if it is installed, rejax.

    python -m venv .rejax && .rejax/bin/pip install rejax==0.1.3 gymnax==0.0.9
    python -m benchmarks.compiled [--rejax .rejax/bin/python] [part of a workload's name ...]
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import harness
from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.envs import CompiledEnv, CompiledVecEnv
from sb3_a2c_variants.study import Study


class Shop(CompiledEnv):
    """The how-to page's."""

    observation_space, action_space = spaces.Box(0, 5, (2,)), spaces.Discrete(6)
    state_size, max_episode_steps = 2, 30
    prices = 3 + np.sin(np.arange(31) / 3)

    def reset_state(self, state, rng):
        state[0] = rng.integers(0, 5)

    def step_state(self, state, order, rng):
        stock = min(state[0] + order, 10)
        sold = min(stock, rng.poisson(2.0))
        profit = sold * self.prices[int(state[1])] - order - 0.1 * (stock - sold)
        state[0], state[1] = stock - sold, state[1] + 1
        return profit, False

    def observe(self, state):
        return state[0] / 10, self.prices[int(state[1])]


class Workload(NamedTuple):
    env: str
    n_envs: int
    layers: tuple = (64, 64)

    def model(self, algorithm, vec_env_cls=None, **settings):
        env = make_vec_env(Shop if self.env == "Shop" else self.env, self.n_envs, seed=0, vec_env_cls=vec_env_cls)
        return algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [*self.layers]}, seed=0, device="cpu", **settings)


WORKLOADS = {
    "CartPole x1": Workload("CartPole-v1", 1),
    "CartPole x8": Workload("CartPole-v1", 8),
    "CartPole x64": Workload("CartPole-v1", 64),
    "Acrobot x16": Workload("Acrobot-v1", 16),
    "Pendulum x16": Workload("Pendulum-v1", 16),
    "Shop x16": Workload("Shop", 16),
    "CartPole x16, one layer of 32": Workload("CartPole-v1", 16, (32,)),
    "CartPole x16, 256-256": Workload("CartPole-v1", 16, (256, 256)),
}


def ask(worker, workload, seeds, steps):
    """The steps that rejax has trained."""
    print(json.dumps([*workload, seeds, steps]), file=worker.stdin, flush=True)
    return int(worker.stdout.readline())


def compare(name, worker, options):
    workload = WORKLOADS[name]
    runners = harness.at_each_thread_count("stock", partial(workload.model, A2C))
    runners["ours"] = harness.learner(workload.model(A2CVariant, CompiledVecEnv))
    if worker:
        runners["rejax"] = partial(ask, worker, workload, 1)
    rates = harness.best_rates(runners, options.seconds, options.rounds)
    stock, ours, rejax = rates["stock"], rates["ours"], rates.get("rejax")
    harness.print_row(name, stock, ours, rejax or "", f"{ours / stock:.0f}x", f"{ours / rejax:.1f}x" if rejax else "")


def study(worker, options):
    """All of ``Study.run``, with its start-up and evaluations, against the training alone of a ``vmap`` over seeds."""
    seeds, steps = options.seeds, 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        Study("CartPole-v1", steps, seeds, {"n_envs": 8, "vectorize": "compiled"}).run(folder, progress=False)
        seconds = time.perf_counter() - start
    print(f"\nA study of {seeds} seeds of CartPole x8: {seconds:.0f} s, {seeds * steps / seconds:,.0f} steps a second")
    if worker:
        rejax = {"rejax": partial(ask, worker, WORKLOADS["CartPole x8"], seeds)}
        rate = harness.best_rates(rejax, 4 * options.seconds, options.rounds)["rejax"]
        print(f"rejax: {rate:,.0f}. Ours / rejax: {seeds * steps / seconds / rate:.1f}x")


def threads(options):
    """Each worker has 64 CartPoles, so an update has 64 times ``n_steps`` samples."""
    harness.print_header("A3C's batch", "1 thread", "2 threads", "ratio")
    for n_steps in (16, 128):
        with ExitStack() as models:
            runners = {}
            for count in (1, 2):
                model = Workload("CartPole-v1", 64 * count).model(A3C, CompiledVecEnv, n_steps=n_steps, n_workers=count)
                runners[str(count)] = harness.learner(models.enter_context(model))
            # Long rounds, because each learn() first copies the policy for every worker.
            rates = harness.best_rates(runners, 8 * options.seconds, options.rounds, first=64 * n_steps)
        harness.print_row(64 * n_steps, rates["1"], rates["2"], f"{rates['2'] / rates['1']:.2f}x")


def main(options):
    print(harness.hardware())
    with ExitStack() as stack:
        worker = None
        if options.rejax:
            command = [options.rejax, Path(__file__).with_name("rejax_worker.py")]
            worker = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))
        names = harness.chosen([*WORKLOADS, "study", "A3C"], options.wanted)
        harness.print_header("workload", "stock", "ours", "rejax", "ours / stock", "ours / rejax")
        for name in filter(WORKLOADS.__contains__, names):
            compare(name, worker, options)
        if "A3C" in names:
            threads(options)
        if "study" in names:
            study(worker, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*")
    parser.add_argument("--rejax", help="a Python that has rejax")
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=64, help="of the study")
    main(parser.parse_args())
