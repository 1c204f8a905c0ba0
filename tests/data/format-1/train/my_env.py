import gymnasium as gym
import numpy as np


class Target(gym.Env):
    observation_space = gym.spaces.Box(0, 100, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0, 100, 1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        return self.place, -abs(float(action[0]) - self.place[0] / 100), True, False, {}
