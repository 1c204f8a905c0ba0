"""
Steps a second on batched environments, against stock on ``make_vec_env`` with as many copies and the bare batch.

    python -m benchmarks.batched [part of a workload's name ...]
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import envpool
import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import ClipReward
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import harness
from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.system import usable_cores


def mlp_model(algorithm, make_env):
    return algorithm("MlpPolicy", make_env(), seed=0, device="cpu")


def atari_model(algorithm, make_env):
    """With RL Zoo's A2C settings for Atari."""
    optimizer = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
    return algorithm(
        "CnnPolicy", make_env(), ent_coef=0.01, vf_coef=0.25, policy_kwargs=optimizer, seed=0, device="cpu"
    )


class Workload(NamedTuple):
    make_batch: Callable
    make_copies: Callable
    target: str
    model: Callable = mlp_model
    seconds: float = 0.5


def pooled(env_id, n_envs):
    batch = partial(envpool.make_gymnasium, env_id, num_envs=n_envs)
    return Workload(batch, partial(make_vec_env, env_id, n_envs), "60% of bare")


def pong(make_batch):
    return Workload(
        make_batch, lambda: VecFrameStack(make_atari_env("PongNoFrameskip-v4", 16), 4), "1.8x", atari_model, 1
    )


WORKLOADS = {
    "Gymnasium CartPole x64": Workload(
        partial(gym.make_vec, "CartPole-v1", 64), partial(make_vec_env, "CartPole-v1", 64), "10x"
    ),
    "envpool Acrobot x16": pooled("Acrobot-v1", 16),
    "envpool LunarLander x8": pooled("LunarLander-v3", 8),
    "envpool HalfCheetah x8": pooled("HalfCheetah-v5", 8),
    "envpool Pong x16": pong(
        partial(envpool.make_gymnasium, "Pong-v5", num_envs=16, episodic_life=True, reward_clip=True)
    ),
    "ale-py Pong x16": pong(lambda: ClipReward(AtariVectorEnv("pong", 16, reward_clipping=False), -1, 1)),
}


def bare(batch):
    """The batch itself, so that the adapter's cost counts against us."""
    return harness.bare(
        SimpleNamespace(
            action_space=batch.single_action_space, num_envs=batch.num_envs, reset=batch.reset, step=batch.step
        )
    )


def main(wanted):
    print(harness.hardware())
    harness.print_header("workload", "stock", "ours", "bare", "ours / stock", "share of bare", "target")
    for name in harness.chosen(WORKLOADS, wanted):
        workload = WORKLOADS[name]
        runners = harness.at_each_thread_count("stock", partial(workload.model, A2C, workload.make_copies))
        runners["ours"] = harness.learner(workload.model(A2CVariant, workload.make_batch), usable_cores())
        runners["bare"] = bare(workload.make_batch())
        rates = harness.best_rates(runners, workload.seconds)
        stock, ours, limit = rates["stock"], rates["ours"], rates["bare"]
        harness.print_row(name, stock, ours, limit, f"{ours / stock:.1f}x", f"{ours / limit:.0%}", workload.target)


if __name__ == "__main__":
    main(sys.argv[1:])
