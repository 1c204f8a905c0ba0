"""What ``VecFrameStack`` and ``VecTransposeImage`` do to a step of the environments under them."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_a2c_variants.common.spaces import Observations
from sb3_a2c_variants.envs.checks import Step


class FrameStackShortcut:
    """SB3 rolls channels-last frames a few bytes at a time, which is slow."""

    def __init__(self, env: VecFrameStack) -> None:
        self._frames: Any = env.stacked_obs

    def step(self, step: Step) -> Step:
        observations, rewards, dones, infos = step
        frames = self._frames
        if isinstance(observations, dict) or frames.channels_first or dones.any():
            stacked, infos = frames.update(observations, dones, infos)
            return stacked, rewards, dones, infos
        # Shifting all of the memory moves each pixel's channels down; what spills from the next pixel is overwritten.
        channels = observations.shape[-1]
        stacked = np.empty(frames.stacked_obs.shape, frames.stacked_obs.dtype)
        stacked.reshape(-1)[:-channels] = frames.stacked_obs.reshape(-1)[channels:]
        stacked[..., -channels:] = observations
        frames.stacked_obs = stacked
        return stacked, rewards, dones, infos

    def reset(self, observations: Observations) -> Observations:
        return self._frames.reset(observations)


class TransposeShortcut:
    """No faster than SB3's. SB3 puts this wrapper on top of every stack with images, where it would bar the others."""

    def __init__(self, env: VecTransposeImage) -> None:
        self._env = env

    def step(self, step: Step) -> Step:
        observations, rewards, dones, infos = step
        for index in dones.nonzero()[0].tolist():
            if "terminal_observation" in (info := infos[index]):
                info["terminal_observation"] = self._env.transpose_observations(info["terminal_observation"])
        return self._env.transpose_observations(observations), rewards, dones, infos

    def reset(self, observations: Observations) -> Observations:
        return self._env.transpose_observations(observations)
