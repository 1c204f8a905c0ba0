"""Small compiled environments. Each costs a compile, so the tests share them and vary their parameters."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_a2c_variants.envs import CompiledEnv, CompiledVecEnv

FEE = 0.25


def fee(units):
    return FEE * units


class Shop(CompiledEnv):
    """Random demand, a price history, masks, and each of the three ways to end."""

    observation_space = spaces.Box(-100, 100, (3,))
    action_space = spaces.Discrete(4, start=1)
    state_size = 2
    max_episode_steps = 12

    def __init__(self, prices=(1.0, 2.0, 3.0) * 5, demand=2.0, room=6, render_mode=None):
        self.prices, self.demand, self._room, self.render_mode = np.array(prices), demand, room, render_mode
        self.season, self.spoils, self.last_day = "summer", 0.0, 100

    def reset_state(self, state, rng):
        state[0] = rng.integers(0, 3)

    def step_state(self, state, action, rng):
        stock = min(state[0] + action, self._room)
        sold = min(stock, rng.poisson(self.busy * self.demand))
        reward = sold * self.price(state) - fee(action)
        state[0], state[1] = stock - sold + self.spoils, state[1] + 1
        return reward, rng.random() < 0.05, state[1] >= self.last_day

    @property
    def busy(self):
        return 1.0 if self.season == "summer" else 0.0

    def price(self, state):
        return self.prices[int(state[1])]

    def observe(self, state):
        return state[0] / self._room, int(state[1]), state[0] > 0

    def allowed_actions(self, state):
        return [units == 1 or state[0] + units <= self._room for units in range(1, 5)]

    def render(self):
        return np.full((4, 4, 3), self.state[1], np.uint8)


class Dials(CompiledEnv):
    """Several discrete observations and actions. With ``jump`` it leaves its space, or the table, now and then."""

    observation_space = spaces.MultiDiscrete([3, 4], start=[-1, 0])
    action_space = spaces.MultiDiscrete([2, 3])
    state_size = 2
    max_episode_steps = 7

    def __init__(self, jump=0, rare_index=0, pay=1.0):
        self.jump, self.rare_index, self.pay, self.table = jump, rare_index, pay, np.ones(2)

    def step_state(self, state, action, rng):
        state[0], state[1] = (state[0] + 1 + action[0]) % 3 - 1 + self.jump, (state[1] + action[1]) % 4
        bonus = self.table[self.rare_index if rng.random() < 0.002 else 0]
        if self.pay < 0:
            raise RuntimeError("nobody works for that")
        return self.pay * bonus * (state[0] == action[1]), False


def compiled(env, n_envs=3, seed=0, **arguments):
    return make_vec_env(env, n_envs, seed, env_kwargs=arguments, vec_env_cls=CompiledVecEnv)


def plain(env, n_envs=3, seed=0, **arguments):
    return make_vec_env(env, n_envs, seed, env_kwargs=arguments)


def assert_same_steps(first, second, steps, reset=True, tolerance=0.0, choose=None):
    """Return how many episodes ended by termination, and how many by truncation."""
    endings, close = [0, 0], {"rtol": tolerance, "atol": tolerance}
    if reset:
        np.testing.assert_array_equal(first.reset(), second.reset(), strict=True)
    first.action_space.seed(0)
    for _ in range(steps):
        actions = choose() if choose else np.array([first.action_space.sample() for _ in range(first.num_envs)])
        ours, theirs = first.step(actions), second.step(actions)
        for one, other in zip(ours[:3], theirs[:3], strict=True):
            np.testing.assert_allclose(one, other, **close, strict=True)
        for index in ours[2].nonzero()[0]:
            one, other = ours[3][index], theirs[3][index]
            assert one["TimeLimit.truncated"] == other["TimeLimit.truncated"]
            assert one["episode"]["l"] == other["episode"]["l"]
            np.testing.assert_allclose(one["episode"]["r"], other["episode"]["r"], rtol=1e-6 + tolerance, atol=1e-6)
            np.testing.assert_allclose(one["terminal_observation"], other["terminal_observation"], **close)
            endings[bool(one["TimeLimit.truncated"])] += 1
    return endings
