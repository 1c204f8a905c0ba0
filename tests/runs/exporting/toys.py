"""A user's environments, wrappers and networks."""

from copy import deepcopy
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

LENGTH = 12
OBSERVATIONS = {
    "box": spaces.Box(-2, 2, (3,)),
    "grid": spaces.Box(5000, 5004, (2, 3), np.float64),
    # As float32, all of these are one number.
    "far": spaces.Box(1e9, 1e9 + 4, (3,), np.float64),
    "discrete": spaces.Discrete(9, start=-4),
    "image": spaces.Box(0, 255, (36, 40, 3), np.uint8),
    "dict": spaces.Dict(
        bits=spaces.MultiBinary((2, 2)),
        dials=spaces.MultiDiscrete([2, 3], start=[5, -1]),
        far=spaces.Box(1e9, 1e9 + 4, (2,), np.float64),
        image=spaces.Box(0, 255, (36, 40, 1), np.uint8),
        lone=spaces.Box(-1, 1, ()),
    ),
    "nested": spaces.Dict(
        name=spaces.Text(4),
        pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 9, (1,))]),
        table=spaces.MultiDiscrete([[2], [2]], start=[[1], [-1]]),
    ),
    "tuple": spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(2), spaces.Box(-2, 2, (2,))]),
    "two": spaces.Dict(near=spaces.Box(-2, 2, (2,)), far=spaces.Box(1e9, 1e9 + 4, (1,), np.float64)),
}
ACTIONS = {
    "box": spaces.Box(np.float32([-0.2, -9]), np.float32([0.1, 9])),
    "wide": spaces.Box(np.float64([[0, -3], [1e4, 0]]), np.float64([[2000, 1], [2e4, 1e-3]]), dtype=np.float64),
    "discrete": spaces.Discrete(4, start=7),
    "dials": spaces.MultiDiscrete([3, 2], start=[-1, 10]),
    "bits": spaces.MultiBinary(3),
}
CHOICES = {"discrete": [4], "dials": [3, 2], "bits": [2, 2, 2]}


class Toy(gym.Env):
    """Its observations and masks depend on the seed alone."""

    #: The actions that any copy has been given.
    received: ClassVar[list] = []

    def __init__(self, observations="box", actions="box"):
        self.observation_space, self.action_space = deepcopy((OBSERVATIONS[observations], ACTIONS[actions]))
        self.choices = CHOICES.get(actions, [])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.received.append(np.array(action))
        self.age += 1
        return self._observe(), self.np_random.normal(), False, self.age == LENGTH, {}

    def action_masks(self):
        return self.masks

    def _observe(self):
        draws = [self.np_random.random(size) for size in self.choices]
        self.masks = np.array([allowed for each in draws for allowed in each >= min(0.25, each.max())])
        observation = self.observation_space.sample()
        if self.observation_space.dtype == np.uint8:  # To a CNN, all noise looks alike.
            observation //= self.np_random.integers(1, 6, 3, np.uint8)
        return observation


class Shifted(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = np.float32([0.5, 0.25, 0])

    def observation(self, observation):
        return observation - self.mean


class Mirrored(gym.ActionWrapper):
    def action(self, action):
        return -action


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 1, *rest


class Meddling(gym.Wrapper):
    """Neither its class nor its spaces give it away, and it acts only late in an episode."""

    def __init__(self, env, how):
        super().__init__(env)
        self.how = how

    def step(self, action):
        how = self.how if self.unwrapped.age == 8 else None
        if how == "action":
            action *= 0.5
        if how == "repeat":
            self.env.step(action)
        observation, *rest = self.env.step(action)
        if how == "observation":
            observation *= 0.5
        return observation, *rest


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = th.nn.Sequential(
            th.nn.Flatten(), th.nn.Linear(spaces.flatdim(space), 8), th.nn.BatchNorm1d(8), th.nn.Dropout(), th.nn.GELU()
        )

    def forward(self, observations):
        return self.layers(observations)


class Branching(Extractor):
    def forward(self, observations):
        return self.layers(observations if observations.sum() > 0 else -observations)


class FixedBatch(Extractor):
    def forward(self, observations):
        return self.layers(observations.reshape(len(observations), -1))


class OwnPolicy(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent):
        return self.action_dist.proba_distribution(50 * self.action_net(latent).sin(), self.log_std)
