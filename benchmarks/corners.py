"""
Ours against stock away from the usual settings, to find a corner where ours is the slower. No row is tuned for.

    python -m benchmarks.corners [part of a row's name ...]
"""

import io
import sys
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import harness
from sb3_a2c_variants import A3C, A2CVariant


class Cheap(gym.Env):
    """Any spaces, at almost no cost, so that the learner's time shows."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = [observation_space.sample() for _ in range(7)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observations[0], {}

    def step(self, action):
        self.steps += 1
        return self.observations[self.steps % 7], self.steps % 3 - 1.0, False, self.steps == 200, {}


def box(*shape):
    return spaces.Box(-1, 1, shape)


IMAGE = spaces.Box(0, 255, (3, 48, 48), np.uint8)


def corner(observations=None, actions=None, n_envs=8, policy="MlpPolicy", **settings):
    env = partial(Cheap, observations or box(11), actions or spaces.Discrete(5))

    def model(algorithm, **more):
        own = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
        return algorithm(policy, make_vec_env(env, n_envs), seed=0, device="cpu", **own | more)

    return model


TRAINING = {
    "1 environment, rollouts of 1": corner(n_envs=1, n_steps=1),
    "1 environment, rollouts of 2,048": corner(n_envs=1, n_steps=2048),
    "16 environments, rollouts of 2,048": corner(n_envs=16, n_steps=2048),
    "1,024 environments": corner(n_envs=1024),
    "10,240 environments": corner(n_envs=10240),
    "no hidden layer": corner(policy_kwargs={"net_arch": []}),
    "400-300 ReLU": corner(policy_kwargs={"net_arch": [400, 300], "activation_fn": th.nn.ReLU}),
    "256-256 GELU, 256 environments": corner(
        n_envs=256, policy_kwargs={"net_arch": [256] * 2, "activation_fn": th.nn.GELU}
    ),
    "1024 x 3, 1 environment": corner(n_envs=1, policy_kwargs={"net_arch": [1024] * 3}),
    "1024 x 3, 64 environments": corner(n_envs=64, policy_kwargs={"net_arch": [1024] * 3}),
    "Adam": corner(use_rms_prop=False),
    "SGD": corner(policy_kwargs={"optimizer_class": th.optim.SGD}),
    "2,000 numbers observed": corner(box(2000)),
    "Discrete(500) observed": corner(spaces.Discrete(500)),
    "MultiDiscrete observed": corner(spaces.MultiDiscrete([9] * 12)),
    "Dict observed": corner(
        spaces.Dict(a=box(5), b=spaces.Discrete(4), c=spaces.MultiBinary(6)), policy="MultiInputPolicy"
    ),
    "image observed": corner(IMAGE, policy="CnnPolicy"),
    "Dict with an image observed": corner(spaces.Dict(a=box(5), b=IMAGE), policy="MultiInputPolicy"),
    "2,000 actions, 256 environments": corner(actions=spaces.Discrete(2000), n_envs=256),
    "MultiDiscrete actions": corner(actions=spaces.MultiDiscrete([5] * 20)),
    "MultiBinary(100) actions, 256 environments": corner(actions=spaces.MultiBinary(100), n_envs=256),
    "Box(100) actions, 256 environments": corner(actions=box(100), n_envs=256),
    "gSDE, Box(30) actions, 256 environments": corner(actions=box(30), n_envs=256, use_sde=True, sde_sample_freq=1),
}


def repeated(action):
    def run(times):
        for _ in range(times):
            action()
        return times

    return run


def training(make_model, algorithm):
    return harness.at_each_thread_count(algorithm.__name__, partial(make_model, algorithm))


def a3c_or_stock(algorithm):
    if algorithm is A2C:
        return training(corner(), A2C)
    return {algorithm.__name__: harness.learner(corner()(A3C, n_workers=2), callback=lambda *_: True)}


def with_tensorboard(algorithm):
    folder = tempfile.TemporaryDirectory()
    run = harness.learner(corner()(algorithm, tensorboard_log=folder.name), log_interval=10)
    return {algorithm.__name__: lambda steps, kept=folder: run(steps)}


def with_evaluation(algorithm):
    callback = EvalCallback(corner(n_envs=1)(A2C).env, eval_freq=250, n_eval_episodes=2, verbose=0)
    return {algorithm.__name__: harness.learner(corner()(algorithm), callback=callback)}


def predicting(algorithm, observations=None, actions=None, **arguments):
    model = corner(observations, actions)(algorithm)
    return {algorithm.__name__: repeated(partial(model.predict, model.observation_space.sample(), **arguments))}


def saving(algorithm):
    model = corner()(algorithm).learn(100)
    return {algorithm.__name__: repeated(lambda: model.save(io.BytesIO()))}


def loading(algorithm):
    file = io.BytesIO()
    corner()(algorithm).learn(100).save(file)
    return {algorithm.__name__: repeated(lambda: algorithm.load(io.BytesIO(file.getvalue())))}


ROWS = {name: partial(training, make_model) for name, make_model in TRAINING.items()} | {
    "A3C, 2 threads, a callback": a3c_or_stock,
    "TensorBoard every 10 updates": with_tensorboard,
    "EvalCallback, evaluating": with_evaluation,
    "predict, greedy (calls)": partial(predicting, deterministic=True),
    "predict, sampled (calls)": predicting,
    "predict, Box actions (calls)": partial(predicting, actions=box(6), deterministic=True),
    "save (calls)": saving,
    "load (calls)": loading,
}


def main(wanted):
    print(harness.hardware())
    harness.print_header("corner (steps a second)", "stock", "ours", "ours / stock")
    for name in harness.chosen(ROWS, wanted):
        rates = harness.best_rates(ROWS[name](A2C) | ROWS[name](A2CVariant), seconds=0.2, rounds=2, first=1)
        stock, ours = rates["A2C"], rates["A2CVariant"]
        harness.print_row(name, stock, ours, f"{ours / stock:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
