"""Small environments whose every transition, or whose right answer, is known."""

from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

OBSERVATION_SPACES = {
    "vector": spaces.Box(-2, 2, (3,)),
    "float64": spaces.Box(-2, 2, (3,), np.float64),
    "matrix": spaces.Box(-2, 2, (2, 3)),
    "integers": spaces.Box(-2, 2, (3,), np.int32),
    "discrete": spaces.Discrete(5),
    "multi_discrete": spaces.MultiDiscrete([3, 2]),
    "multi_binary": spaces.MultiBinary(4),
    "dict": spaces.Dict(z=spaces.Box(-2, 2, (2,)), a=spaces.Discrete(3), m=spaces.MultiBinary(2)),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(4),
    "multi_discrete": spaces.MultiDiscrete([3, 2, 4]),
    "multi_binary": spaces.MultiBinary(3),
    # So wide that nothing is clipped, and the environment sees the action that was sampled.
    "box": spaces.Box(-100, 100, (2,)),
}
UNIT_BOX = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)


def choice_counts(space):
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.n
    return [int(count) for count in np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)]


class Transition(NamedTuple):
    is_first: bool
    observation: Any
    mask: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool


class Diary(gym.Env):
    """Random observations, rewards and masks. Episodes terminate, time out, or both at once. It notes every step."""

    def __init__(self, observations="vector", actions="discrete", time_limit=3, end_chance=0.25):
        self.observation_space = deepcopy(OBSERVATION_SPACES.get(str(observations), observations))
        self.action_space = deepcopy(ACTION_SPACES.get(str(actions), actions))
        self.time_limit, self.end_chance = time_limit, end_chance
        self.transitions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        is_first, observation, mask = self.age == 0, self.observation, self.mask
        self.age += 1
        reward = float(self.np_random.normal() + np.cos(np.sum(action)))
        ends = bool(self.np_random.random() < self.end_chance), self.age == self.time_limit
        self.transitions.append(
            Transition(is_first, observation, mask, np.copy(action), reward, self._observe(), *ends)
        )
        return deepcopy(self.observation), reward, *ends, {"age": self.age}

    def action_masks(self):
        return self.mask

    def _observe(self):
        self.observation, self.mask = self.observation_space.sample(), None
        if not isinstance(self.action_space, spaces.Box):
            draws = [self.np_random.random(count) for count in choice_counts(self.action_space)]
            self.mask = np.concatenate([(each > 0.4) | (each == each.max()) for each in draws])
        return deepcopy(self.observation)


def diaries(n_envs=3, **settings):
    return DummyVecEnv([lambda: Monitor(Diary(**settings))] * n_envs)


def copies(make_env, n_envs):
    return DummyVecEnv([lambda: Monitor(make_env())] * n_envs)


class Tabular(gym.Env):
    """It starts in state ``first``. ``move(action)`` gives the next state, or ``None`` at the end, and the reward."""

    n_states, n_actions, first = 1, 2, 0

    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(self.n_states), spaces.Discrete(self.n_actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.first
        return self.state, {}

    def step(self, action):
        state, reward = self.move(action)
        self.state = self.state if state is None else state
        return self.state, float(reward), state is None, False, {}


class ASplit(Tabular):
    """Sutton and Barto's example 11.2. A leads to B or C; B ends with reward 1, and C with 0."""

    n_states = 3

    def move(self, action):
        return (1 + int(self.np_random.integers(2)), 0) if self.state == 0 else (None, self.state == 1)


class RandomWalk(Tabular):
    """Sutton and Barto's example 7.1. The left end gives -1 and the right end 1."""

    n_states, first = 19, 9
    VALUES = np.arange(-9, 10) / 10

    def move(self, action):
        state = self.state + (1 if self.np_random.random() < 0.5 else -1)
        return (state, 0) if 0 <= state < self.n_states else (None, np.sign(state))


class Fork(Tabular):
    """Action 0 ends the episode at once with ``SHORT``. Action 1 gives ``LONG``, but only after five steps."""

    n_states = 5
    SHORT, LONG = 2.0, 3.0

    def move(self, action):
        if self.state == 0 and action == 0:
            return None, self.SHORT
        return (self.state + 1, 0) if self.state < 4 else (None, self.LONG)


class Treadmill(Tabular):
    """A reward of 1 at every step, for ever."""

    def move(self, action):
        return 0, 1


class Bandit(Tabular):
    """One step, in which action 1 of 4 pays most."""

    n_actions = 4

    def move(self, action):
        return None, (action == 1) + 0.3 * self.np_random.normal()


class Cue(gym.Env):
    """Only the first observation shows which action the fourth step rewards. Action 2 is forbidden."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.age += 1
        return (
            np.array([0, self.age / 4], np.float32),
            float(self.age == 4 and action == self.cue),
            self.age == 4,
            False,
            {},
        )

    def action_masks(self):
        return np.array([True, True, False])
