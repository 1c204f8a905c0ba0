"""
Steps a second on ``make_vec_env`` environments with RL Zoo's A2C settings: stock, ours and the bare environment.

    python -m benchmarks.speed [part of a workload's name ...]
"""

import sys
from functools import partial
from typing import NamedTuple

from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import harness
from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.schedules import Linear


class Workload(NamedTuple):
    env_id: str
    n_envs: int
    target_share: float
    normalize: bool = False
    settings: tuple = ()

    def env(self):
        env = make_vec_env(self.env_id, self.n_envs, seed=0)
        return VecNormalize(env, gamma=dict(self.settings).get("gamma", 0.99)) if self.normalize else env

    def model(self, algorithm, **settings):
        # Stock writes into the dictionaries that it is given.
        own = {name: dict(value) if isinstance(value, dict) else value for name, value in self.settings}
        return algorithm("MlpPolicy", self.env(), seed=0, device="cpu", **own | settings)


PENDULUM = {
    "n_steps": 8,
    "gae_lambda": 0.9,
    "vf_coef": 0.4,
    "gamma": 0.9,
    "learning_rate": Linear(7e-4, 0),
    "use_sde": True,
    "policy_kwargs": {"log_std_init": -2, "ortho_init": False},
}
LUNAR_LANDER = {"gamma": 0.995, "learning_rate": Linear(0.00083, 0), "ent_coef": 1e-5}

WORKLOADS = {
    "CartPole x1": Workload("CartPole-v1", 1, 0.60),
    "CartPole x8": Workload("CartPole-v1", 8, 0.75),
    "CartPole x64": Workload("CartPole-v1", 64, 0.80),
    "Acrobot x16, VecNormalize": Workload("Acrobot-v1", 16, 0.85, True),
    "Pendulum x8, VecNormalize, gSDE": Workload("Pendulum-v1", 8, 0.75, True, tuple(PENDULUM.items())),
    "LunarLander x8": Workload("LunarLander-v3", 8, 0.80, False, tuple(LUNAR_LANDER.items())),
    "HalfCheetah x1, VecNormalize": Workload("HalfCheetah-v5", 1, 0.80, True),
}


def main(wanted):
    print(harness.hardware())
    harness.print_header("workload", "stock", "ours", "bare", "ours / stock", "share of bare", "target")
    for name in harness.chosen(WORKLOADS, wanted):
        workload = WORKLOADS[name]
        runners = harness.at_each_thread_count("stock", partial(workload.model, A2C))
        runners["ours"] = harness.learner(workload.model(A2CVariant, engine="numba"), usable_cores())
        runners["bare"] = harness.bare(workload.env())
        rates = harness.best_rates(runners)
        stock, ours, bare = rates["stock"], rates["ours"], rates["bare"]
        harness.print_row(
            name, stock, ours, bare, f"{ours / stock:.1f}x", f"{ours / bare:.0%}", f"{workload.target_share:.0%}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
