"""
Steps a second on a GPU: against stock on the same GPU and environments, and (``auto``) against ours on the CPU.

    python -m benchmarks.gpu [part of a workload's name ...]
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import torch as th
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import ClipReward
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import contrib, harness
from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.envs import VectorEnvAdapter

# Updates before the timing.
WARM_UP = 12


class Workload(NamedTuple):
    """``stock`` and ``ours`` take a device and give a model."""

    stock: Callable
    ours: Callable


def pong(make_env):
    """With RL Zoo's A2C settings for Atari."""

    def model(algorithm, device):
        optimizer = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
        settings = {"ent_coef": 0.01, "vf_coef": 0.25, "policy_kwargs": optimizer}
        return algorithm("CnnPolicy", make_env(), seed=0, device=device, **settings)

    return Workload(partial(model, A2C), partial(model, A2CVariant))


def batched_pong(n_envs):
    return pong(lambda: VectorEnvAdapter(ClipReward(AtariVectorEnv("pong", n_envs, reward_clipping=False), -1, 1)))


def wide_mlp(make_env):
    def model(algorithm, device):
        return algorithm("MlpPolicy", make_env(), policy_kwargs={"net_arch": [1024] * 3}, seed=0, device=device)

    return Workload(partial(model, A2C), partial(model, A2CVariant))


def lstm(n_envs, n_steps):
    """Stock A2C has no LSTM, so sb3-contrib's PPO is set up as A2C."""
    on = partial(contrib.Workload, RecurrentPPO, "CartPole-v1", n_envs, n_steps)
    return Workload(lambda device: on(device=device).theirs(), lambda device: on(device=device).ours())


WORKLOADS = {
    "Pong x16, make_atari_env": pong(lambda: VecFrameStack(make_atari_env("PongNoFrameskip-v4", 16), 4)),
    "Pong x16, batched": batched_pong(16),
    "Pong x128, batched": batched_pong(128),
    "MLP 1024 x 3, CartPole x1,024, make_vec_env": wide_mlp(partial(make_vec_env, "CartPole-v1", 1024)),
    "MLP 1024 x 3, CartPole x1,024, batched": wide_mlp(lambda: VectorEnvAdapter(gym.make_vec("CartPole-v1", 1024))),
    "LSTM 256, CartPole x8": lstm(8, 5),
    "LSTM 256, CartPole x64, n_steps=32": lstm(64, 32),
}


# For device="auto": the policy, its layers and the number of batched CartPoles.
SIZES = [
    *(("MlpPolicy", [64, 64], n_envs) for n_envs in (64, 256, 1024)),
    *(("MlpPolicy", [256, 256], n_envs) for n_envs in (4, 16, 64)),
    *(("MlpPolicy", [512, 512], n_envs) for n_envs in (1, 16)),
    ("MlpPolicy", [1024, 1024], 1),
    *(("MlpLstmPolicy", [64, 64], n_envs) for n_envs in (1, 8, 32)),
]


def runners_of(name, model):
    """With one torch thread and with all. A GPU works on after the call that gave it the work, so they wait for it."""

    def run(runner, steps):
        done = runner(steps)
        th.cuda.synchronize()
        return done

    return {key: partial(run, runner) for key, runner in harness.at_each_thread_count(name, lambda: model).items()}


def against_stock(names):
    harness.print_header("workload", "stock", "ours", "bare", "ours / stock", "target")
    for name in names:
        stock, ours = WORKLOADS[name]
        model = ours("cuda")
        runners = runners_of("stock", stock("cuda")) | runners_of("ours", model)
        model.learn(WARM_UP * model.n_steps * model.n_envs)
        rates = harness.best_rates(runners | {"bare": harness.bare(ours("cpu").env)}, rounds=3)
        harness.print_row(name, *rates.values(), f"{rates['ours'] / rates['stock']:.1f}x", "2x")


def against_the_cpu():
    harness.print_header("policy", "environments", "CPU", "GPU", "GPU / CPU", 'device="auto" takes')
    for policy, layers, n_envs in SIZES:

        def model(device, policy=policy, layers=layers, n_envs=n_envs):
            env = gym.make_vec("CartPole-v1", n_envs)
            return A2CVariant(policy, env, policy_kwargs={"net_arch": layers}, seed=0, device=device)

        on_gpu = model("cuda").learn(WARM_UP * 5 * n_envs)
        rates = harness.best_rates(runners_of("cpu", model("cpu")) | runners_of("gpu", on_gpu), 0.15, rounds=2)
        ratio = f"{rates['gpu'] / rates['cpu']:.1f}x"
        harness.print_row(f"{policy} {layers}", n_envs, *rates.values(), ratio, model("auto").device.type)


def main(wanted):
    if not th.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU and a build of torch with CUDA.")
    warnings.filterwarnings("ignore", module="sb3_contrib|stable_baselines3")
    warnings.filterwarnings("ignore", "Unless it was given reward_clipping=False")
    print(f"{th.cuda.get_device_name()}, CUDA {th.version.cuda}; {harness.hardware()}")
    if names := harness.chosen(WORKLOADS, wanted):
        against_stock(names)
    if harness.chosen(["auto"], wanted):
        against_the_cpu()


if __name__ == "__main__":
    main(sys.argv[1:])
