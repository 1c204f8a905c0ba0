"""
Ours against stock away from the usual settings, to find a corner where ours is the slower. No row is tuned for.

    python -m benchmarks.corners [part of a row's name ...]
"""

import io
import sys
import tempfile
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv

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


class OwnForward(ActorCriticPolicy):
    def forward(self, *arguments):
        return super().forward(*arguments)


def corner(observations=None, actions=None, n_envs=8, policy="MlpPolicy", vec_env=None, ours=(), **settings):
    """:param ours: Settings that stock lacks."""
    env = partial(Cheap, observations or box(11), actions or spaces.Discrete(5))

    def model(algorithm, **more):
        own = deepcopy(settings) | more | ({} if algorithm is A2C else dict(ours))
        return algorithm(policy, make_vec_env(env, n_envs, vec_env_cls=vec_env), seed=0, device="cpu", **own)

    return model


USUAL = corner()
on_torch = partial(corner, ours={"engine": "torch"})
LARGE, HUGE = {"net_arch": [1024] * 3}, {"net_arch": [2048] * 3, "ortho_init": False}

TRAINING = {
    "1 environment, rollouts of 1": corner(n_envs=1, n_steps=1),
    "1 environment, rollouts of 2,048": corner(n_envs=1, n_steps=2048),
    "16 environments, rollouts of 2,048": corner(n_envs=16, n_steps=2048),
    "1 environment, rollouts of 20,480": corner(n_envs=1, n_steps=20480),
    "1,024 environments": corner(n_envs=1024),
    "10,240 environments": corner(n_envs=10240),
    "SubprocVecEnv, 2 environments": corner(n_envs=2, vec_env=SubprocVecEnv),
    "no hidden layer": corner(policy_kwargs={"net_arch": []}),
    "400-300 ReLU": corner(policy_kwargs={"net_arch": [400, 300], "activation_fn": th.nn.ReLU}),
    "256-256 GELU, 256 environments": corner(
        n_envs=256, policy_kwargs={"net_arch": [256] * 2, "activation_fn": th.nn.GELU}
    ),
    "1024 x 3, 1 environment": corner(n_envs=1, policy_kwargs=LARGE),
    "1024 x 3, 64 environments": corner(n_envs=64, policy_kwargs=LARGE),
    "2048 x 3, 4 environments": corner(n_envs=4, policy_kwargs=HUGE),
    "Adam": corner(use_rms_prop=False),
    "SGD": corner(policy_kwargs={"optimizer_class": th.optim.SGD}),
    "2,000 numbers observed": corner(box(2000)),
    "20,000 numbers observed": corner(box(20000)),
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
    "full_episodes, 64 environments": corner(n_envs=64, n_steps=200, ours={"full_episodes": True}),
    "no stop-gradient, n = 512, rollouts of 2,048": corner(
        n_steps=2048, ours={"stop_gradient": False, "bootstrap_steps": 512}
    ),
    "a policy with its own forward": corner(policy=OwnForward),
    "torch engine, rollouts of 1": on_torch(n_envs=1, n_steps=1),
    "torch engine, 1,024 environments": on_torch(n_envs=1024),
    "torch engine, 2048 x 3, 4 environments": on_torch(n_envs=4, policy_kwargs=HUGE),
}


def repeated(action):
    def run(times):
        for _ in range(times):
            action()
        return times

    return run


def training(make_model, algorithm):
    return harness.at_each_thread_count(algorithm.__name__, partial(make_model, algorithm))


def a3c_or_stock(algorithm, make_model, callback=None, **settings):
    """On our side, ``A3C`` shares out the environments that stock steps together."""
    if algorithm is A2C:
        return training(make_model, A2C)
    return {algorithm.__name__: harness.learner(make_model(A3C, n_workers=2, **settings), callback=callback)}


def with_tensorboard(algorithm):
    folder = tempfile.TemporaryDirectory()
    run = harness.learner(USUAL(algorithm, tensorboard_log=folder.name), log_interval=10)
    return {algorithm.__name__: lambda steps, kept=folder: run(steps)}


def with_evaluation(algorithm):
    callback = EvalCallback(corner(n_envs=1)(A2C).env, eval_freq=250, n_eval_episodes=2, verbose=0)
    return {algorithm.__name__: harness.learner(USUAL(algorithm), callback=callback)}


def predicting(algorithm, make_model=USUAL, **arguments):
    model = make_model(algorithm)
    return {algorithm.__name__: repeated(partial(model.predict, model.observation_space.sample(), **arguments))}


def saving(algorithm, make_model=USUAL):
    model = make_model(algorithm).learn(100)
    return {algorithm.__name__: repeated(lambda: model.save(io.BytesIO()))}


def loading(algorithm, make_model=USUAL):
    file = io.BytesIO()
    make_model(algorithm).learn(100).save(file)
    return {algorithm.__name__: repeated(lambda: algorithm.load(io.BytesIO(file.getvalue())))}


greedy = partial(predicting, deterministic=True)

ROWS = {name: partial(training, make_model) for name, make_model in TRAINING.items()} | {
    "A3C, 2 threads, a callback": partial(a3c_or_stock, make_model=USUAL, callback=lambda *_: True),
    "A3C, 2 threads, 1024 x 3": partial(a3c_or_stock, make_model=corner(policy_kwargs=LARGE)),
    "A3C, 2 threads, V-trace, 1024 x 3": partial(a3c_or_stock, make_model=corner(policy_kwargs=LARGE), vtrace=True),
    "A3C, 2 threads, image observed": partial(a3c_or_stock, make_model=TRAINING["image observed"]),
    "TensorBoard every 10 updates": with_tensorboard,
    "EvalCallback, evaluating": with_evaluation,
    "predict, greedy (calls)": greedy,
    "predict, sampled (calls)": predicting,
    "predict, Box actions (calls)": partial(greedy, make_model=corner(actions=box(6))),
    "predict, gSDE sampled (calls)": partial(predicting, make_model=corner(actions=box(6), use_sde=True)),
    "predict, Discrete(500) observed (calls)": partial(greedy, make_model=TRAINING["Discrete(500) observed"]),
    "predict, Dict observed (calls)": partial(greedy, make_model=TRAINING["Dict observed"]),
    "predict, image observed (calls)": partial(greedy, make_model=TRAINING["image observed"]),
    "save (calls)": saving,
    "save, 1024 x 3 (calls)": partial(saving, make_model=corner(policy_kwargs=LARGE)),
    "load (calls)": loading,
    "load, 1024 x 3 (calls)": partial(loading, make_model=corner(policy_kwargs=LARGE)),
}


def main(wanted):
    print(harness.hardware())
    harness.print_header("corner (steps a second)", "stock", "ours", "ours / stock")
    for name in harness.chosen(ROWS, wanted):
        # Each learn() of A3C begins by copying the policy for its workers, which would fill a short round.
        seconds, first = (3, 3000) if name.startswith("A3C") else (0.2, 1)
        rates = harness.best_rates(ROWS[name](A2C) | ROWS[name](A2CVariant), seconds, rounds=2, first=first)
        stock, ours = rates["A2C"], rates["A2CVariant"]
        harness.print_row(name, stock, ours, f"{ours / stock:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
