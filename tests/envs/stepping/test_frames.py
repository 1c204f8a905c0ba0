import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_a2c_variants.envs.stepping import Stepper


class Noisy(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return frame, 0.0, False, self.np_random.random() < 0.08, {}


@pytest.mark.parametrize("shape", [(3,), (5, 6, 1), (5, 6, 3), (2, 5, 6)])
@pytest.mark.parametrize("n_stack", [2, 4])
def test_frames_are_stacked_as_sb3_stacks_them(shape, n_stack):
    stock, ours = (VecFrameStack(make_vec_env(lambda: Noisy(shape), 3, seed=0), n_stack) for _ in range(2))
    runs = []
    for env in (stock, Stepper(ours, str)):
        env.reset()
        steps = [env.step(np.zeros(3, int)) for _ in range(40)]
        last = [info["terminal_observation"] for step in steps for info in step[3] if "terminal_observation" in info]
        runs.append(([step[0] for step in steps], last))
    assert len(runs[0][1]) > 3
    np.testing.assert_equal(*runs)
