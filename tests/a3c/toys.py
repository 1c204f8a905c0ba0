"""Environments and parts for A3C's tests. Worker processes import this module."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants.buffer import VariantBuffer


class Scripted(gym.Env):
    """Episodes of 10 steps. At its step number ``at`` it raises, hangs, dies or returns NaN; so can ``reset``."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, at=20, delay=0.0, offset=0.0, notes=None):
        self.fault, self.at, self.delay, self.offset, self.notes = fault, at, delay, offset, notes
        self.steps, self.level, self.pid = 0, 0, os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last_step = self.steps + 10
        if self.fault == "hang in reset" and self.steps >= self.at:
            time.sleep(60)
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        if self.delay:
            time.sleep(self.delay)
        if self.steps == self.at and self.fault:
            self._note(self.fault)
            if self.fault == "raise":
                raise KeyError("the simulator broke")
            if self.fault == "hang":
                time.sleep(60)
            if self.fault == "die":
                os.kill(os.getpid(), 9)
        reward = np.nan if self.fault == "nan" and self.steps == self.at else float(action)
        return self._observation(), reward, self.steps == self.last_step, False, {"level": self.level}

    def set_level(self, level):
        self.level = level

    def close(self):
        self._note("closed")

    def _observation(self):
        return np.array([self.offset, self.np_random.normal()], np.float32)

    def _note(self, event):
        if self.notes:
            with Path(self.notes).open("a") as file:
                file.write(f"{event},{time.time()}\n")


def noted(path, event):
    """The times at which environments noted ``event``."""
    rows = [line.split(",") for line in Path(path).read_text().splitlines()] if Path(path).exists() else []
    return [float(when) for name, when in rows if name == event]


def fails_once(fault, notes):
    return Scripted(None if noted(notes, fault) else fault, notes=notes, delay=0.001)


class ConstantTarget(VariantBuffer):
    """With a linear critic and plain SGD, each gradient then moves the critic's bias by a known amount."""

    def compute_returns_and_advantage(self, last_values, dones):
        self.advantages, self.returns = np.zeros_like(self.values), self.values + 1


class CountingSGD(th.optim.SGD):
    """Keeps a plain Python number in its state."""

    def step(self):
        state = self.state[self.param_groups[0]["params"][0]]
        state["count"] = state.get("count", 0) + 1
        super().step()


class DyingSGD(CountingSGD):
    """Kills the process that takes the 20th step, once."""

    def __init__(self, parameters, lr, flag):
        super().__init__(parameters, lr)
        self.flag = Path(flag)

    def step(self):
        super().step()
        if next(iter(self.state.values()))["count"] == 20 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), 9)


class Calls(BaseCallback):
    def __init__(self, on_step=None, on_rollout_end=None):
        super().__init__()
        self.events, self._step, self._end = [], on_step, on_rollout_end

    def _on_rollout_start(self):
        self.events.append(("start", self.model.num_timesteps))

    def _on_step(self):
        self.events.append(("step", self.model.num_timesteps))
        return self._step is None or self._step(self) is not False

    def _on_rollout_end(self):
        self.events.append(("end", self.model.num_timesteps))
        if self._end:
            self._end(self)


def weights(model):
    return model.policy.parameters_to_vector()
