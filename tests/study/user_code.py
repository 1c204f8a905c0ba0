"""Environments as a user would write them. Tests copy this file beside their study files."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PAY = 1.0


class Constant(gym.Env):
    """Five steps, each worth PAY whatever the action."""

    observation_space = spaces.Box(-10, 10, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def pay(self, action):
        return PAY

    def step(self, action):
        self.t += 1
        self.steps += 1
        return self.observe(), self.pay(action), self.t == self.length, False, {}


class Noisy(Constant):
    """Its score depends on the seed and the policy, and it draws from the global generators."""

    def pay(self, action):
        return float(np.sum(action)) + self.np_random.random() + np.random.random() + random.random()


class NoisyBox(Noisy):
    action_space = spaces.Box(-1, 1, (1,), np.float32)


class Cockpit(Constant):
    """It observes one of these parts, or a dictionary of several."""

    def __init__(self, parts):
        super().__init__()
        known = {
            "view": spaces.Box(0, 255, (1, 36, 36), np.uint8),
            "gear": spaces.Discrete(3),
            "speed": spaces.Box(0, 1),
        }
        self.observation_space = known[parts] if isinstance(parts, str) else spaces.Dict({p: known[p] for p in parts})

    def observe(self):
        return self.observation_space.sample()


class Masked(Constant):
    """Pays only for the one allowed action, which the observation does not reveal."""

    action_space = spaces.Discrete(50)

    def action_masks(self):
        return np.arange(50) == self.t

    def pay(self, action):
        return float(action == self.t - 1)


class Faulty(Noisy):
    """Goes wrong at its 30th step, which no check or evaluation reaches."""

    def __init__(self, fault=None, flag=None):
        super().__init__()
        self.fault = fault
        self.flag = flag

    def pay(self, action):
        if self.steps == 30 and (self.flag is None or Path(self.flag).exists()):
            if self.fault == "raise":
                raise RuntimeError("the <simulator> broke")
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "interrupt":
                signal.raise_signal(signal.SIGINT)
            if self.fault == "wait":
                Path(f"{self.flag}-{os.getpid()}").write_text(str(os.getppid()))
                while Path(self.flag).exists():
                    time.sleep(0.02)
            if self.fault == "nan":
                return np.nan
        return super().pay(action)


class Counted(Noisy):
    """Notes in a file each seed that it is given, and takes its time."""

    def __init__(self, log, pause=0.0):
        super().__init__()
        self.log = log
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with open(self.log, "a") as file:
                print(seed, os.getpid(), file=file)
            time.sleep(self.pause)
        return super().reset(seed=seed)


def weight_sum(model, env):
    return sum(float(weights.detach().double().sum()) for weights in model.policy.parameters())


gym.registry.pop("UserConstant-v0", None)  # an earlier test's copy of this file
gym.register("UserConstant-v0", f"{__name__}:Constant", reward_threshold=4.0)
