import shutil

import pytest

from sb3_a2c_variants.runs import train
from tests.study.conftest import USER_CODE

SHOP = '''
import gymnasium as gym
import numpy as np


class Shop(gym.Env):
    """Episodes differ in length, and draw at each step, so that only a seed for each gives the same ones."""

    observation_space = gym.spaces.Box(0, 1000, (2,))
    action_space = gym.spaces.Box(0, 4, (1,))

    def __init__(self, demand=2.0, prices=None, bonus=None):
        self.demand, self.bonus = demand, bonus or {}
        self.price = float(np.loadtxt(prices)) if prices else 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.days = 0.0, int(self.np_random.integers(3, 9))
        return np.float32([self.stock, self.days]), {}

    def step(self, action):
        sold = min(self.stock + float(action[0]), self.np_random.uniform(0, 2 * self.demand))
        self.stock, self.days = self.stock + float(action[0]) - sold, self.days - 1
        reward = self.price * sold - 0.2 * self.stock + min(self.bonus.get(self.days, 0), 100)
        return np.float32([self.stock, self.days]), reward, self.days == 0, False, {}


class Drawn(Shop):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, fps=10, dtype="uint8"):
        super().__init__()
        self.render_mode, self.metadata, self.dtype = render_mode, self.metadata | {"render_fps": fps}, dtype

    def render(self):
        return np.full((15, 21, 3), 25 * self.days, self.dtype) if self.render_mode else None
'''


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, with a user's shop.py and my_env.py."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "shop.py").write_text(SHOP)
    shutil.copy(USER_CODE, folder / "my_env.py")
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(autouse=True)
def _no_pictures(request, monkeypatch):
    """Drawing the curve takes longer than these runs."""
    if "curve" not in request.node.name:
        monkeypatch.setattr("sb3_a2c_variants.runs.summary.Summary.write", lambda self: None)


def quick(env="./shop.py:Shop", out="run", **settings):
    defaults = {"steps": 40, "eval": {"episodes": 3, "every": 20}, "progress": False}
    return train(env, out=out, **defaults | settings)


def shop(name="Shop", **arguments):
    classes = {}
    exec(SHOP, classes)
    return classes[name](**arguments)


def plain_returns(env, act, seeds):
    """:param act: Gets the episode's observations so far."""
    returns = []
    for seed in seeds:
        seen, total, done = [env.reset(seed=seed)[0]], 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(seen))
            seen, total, done = [*seen, observation], total + reward, terminated or truncated
        returns.append(total)
    return returns
