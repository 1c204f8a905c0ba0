"""
Steps a second with recurrent policies and with action masks, against sb3-contrib's PPO set up as A2C.

    python -m benchmarks.contrib [part of a workload's name ...]
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import torch as th
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import harness
from sb3_a2c_variants import A2CVariant


def fenced_cartpole():
    """The cart may not be pushed further out than 1."""

    def allowed(env):
        position = env.unwrapped.state[0]
        return [position > -1, position < 1]

    return ActionMasker(gym.make("CartPole-v1"), allowed)


def ten_of_twenty():
    """sb3-contrib's example. It takes more time than our whole learner."""
    return InvalidActionEnvDiscrete(dim=20, n_invalid_actions=10)


class Workload(NamedTuple):
    peer: type
    env: str | Callable
    n_envs: int
    n_steps: int = 5
    lstm_units: int = 256
    device: str = "cpu"

    def model(self, algorithm, policy_kwargs=(), **settings):
        recurrent = self.peer is RecurrentPPO
        policy, shape = ("MlpLstmPolicy", {"lstm_hidden_size": self.lstm_units}) if recurrent else ("MlpPolicy", {})
        settings |= {"n_steps": self.n_steps, "policy_kwargs": shape | dict(policy_kwargs)}
        return algorithm(policy, make_vec_env(self.env, self.n_envs, seed=0), seed=0, device=self.device, **settings)

    def ours(self):
        return self.model(A2CVariant, use_masking=self.peer is MaskablePPO)

    def theirs(self):
        """With one epoch on one batch, PPO's ratio is 1 and its gradient is A2C's."""
        return self.model(
            self.peer,
            {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": 1e-5}},
            n_epochs=1,
            batch_size=self.n_steps * self.n_envs,
            learning_rate=7e-4,
            gae_lambda=1.0,
            normalize_advantage=False,
        )


TARGETS = {RecurrentPPO: 2, MaskablePPO: 5}
WORKLOADS = {
    "LSTM 256, CartPole x1": Workload(RecurrentPPO, "CartPole-v1", 1),
    "LSTM 256, CartPole x8": Workload(RecurrentPPO, "CartPole-v1", 8),
    "LSTM 256, CartPole x1, n_steps=128": Workload(RecurrentPPO, "CartPole-v1", 1, 128),
    "LSTM 256, CartPole x8, n_steps=128": Workload(RecurrentPPO, "CartPole-v1", 8, 128),
    "LSTM 64, CartPole x8, n_steps=32": Workload(RecurrentPPO, "CartPole-v1", 8, 32, 64),
    "masks, CartPole x1": Workload(MaskablePPO, fenced_cartpole, 1),
    "masks, CartPole x8": Workload(MaskablePPO, fenced_cartpole, 8),
    "masks, InvalidActionEnvDiscrete x1": Workload(MaskablePPO, ten_of_twenty, 1),
    "masks, InvalidActionEnvDiscrete x8": Workload(MaskablePPO, ten_of_twenty, 8),
}


def main(wanted):
    warnings.filterwarnings("ignore", module="sb3_contrib")
    print(harness.hardware())
    harness.print_header("workload", "sb3-contrib", "ours", "ratio", "target")
    for name in harness.chosen(WORKLOADS, wanted):
        workload = WORKLOADS[name]
        runners = harness.at_each_thread_count("theirs", workload.theirs)
        rates = harness.best_rates(runners | harness.at_each_thread_count("ours", workload.ours), 0.3, rounds=3)
        theirs, ours = rates["theirs"], rates["ours"]
        harness.print_row(name, theirs, ours, f"{ours / theirs:.1f}x", f"{TARGETS[workload.peer]}x")


if __name__ == "__main__":
    main(sys.argv[1:])
