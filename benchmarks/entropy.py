"""
How closely ``ent_coef="auto"`` holds its target, and what that does to the return.

    python -m benchmarks.entropy [part of a workload's name ...]
"""

import sys

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import harness
from benchmarks.speed import PENDULUM
from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.schedules import value_at
from sb3_a2c_variants.training.entropy import auto_target

SEEDS = 3
GSDE = PENDULUM | {"learning_rate": 7e-4}
GAUSSIAN = GSDE | {"use_sde": False, "policy_kwargs": {}}
WORKLOADS = {
    "CartPole x1": ("CartPole-v1", 1, 40_000, "auto", {}),
    "CartPole x8": ("CartPole-v1", 8, 150_000, "linear(0.68, 0.2)", {}),
    "Acrobot x1": ("Acrobot-v1", 1, 30_000, "cosine(1, 0.3)", {}),
    "Acrobot x8": ("Acrobot-v1", 8, 80_000, "auto", {}),
    "LunarLander x1": ("LunarLander-v3", 1, 30_000, "linear(1.3, 0.5)", {"gamma": 0.995}),
    "LunarLander x8": ("LunarLander-v3", 8, 80_000, "auto", {"gamma": 0.995}),
    "Pendulum x1, Gaussian": ("Pendulum-v1", 1, 40_000, "linear(1.4, 0.7)", GAUSSIAN),
    "Pendulum x8, Gaussian": ("Pendulum-v1", 8, 300_000, "auto", GAUSSIAN),
    "Pendulum x1, gSDE": ("Pendulum-v1", 1, 40_000, "linear(1, 0.4)", GSDE),
    "Pendulum x8, gSDE": ("Pendulum-v1", 8, 300_000, "auto", GSDE),
}


class Recording(A2CVariant):
    def train(self):
        super().train()
        self.history.append((self._current_progress_remaining, self.logger.name_to_value["train/entropy"]))


def run(env_id, n_envs, steps, target, settings, seed, tuned):
    """The mean gap to the target in each of the run's last five tenths, averaged, and the last episodes' return."""
    env = make_vec_env(env_id, n_envs, seed=seed)
    env = VecNormalize(env, gamma=settings["gamma"]) if env_id.startswith("Pendulum") else env
    control = {"ent_coef": "auto", "target_entropy": target} if tuned else {}
    model = Recording("MlpPolicy", env, seed=seed, device="cpu", stats_window_size=40, **settings, **control)
    model.history = []
    model.learn(steps)
    target = auto_target(env.action_space) if target == "auto" else target
    gaps = [entropy - value_at(target, remaining, 0) for remaining, entropy in model.history]
    gap = np.mean([abs(tenth.mean()) for tenth in np.array_split(gaps, 10)[5:]])
    return gap, np.mean([episode["r"] for episode in model.ep_info_buffer])


def main(wanted):
    harness.print_header("workload", "steps", "target", "gap", "gap, untuned", "returns", "returns, untuned")
    for name in harness.chosen(WORKLOADS, wanted):
        workload = WORKLOADS[name]
        results = np.array([[run(*workload, seed, tuned) for seed in range(SEEDS)] for tuned in (True, False)])
        gaps = [f"{each.mean():.3f}" for each in results[:, :, 0]]
        returns = [", ".join(f"{value:.0f}" for value in sorted(each)) for each in results[:, :, 1]]
        harness.print_row(name, f"{workload[2]:,}", f"`{workload[3]}`", *gaps, *returns)


if __name__ == "__main__":
    main(sys.argv[1:])
