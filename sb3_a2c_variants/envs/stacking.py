"""``VecFrameStack``'s step for channels-last frames. Its own rolls a few bytes at a time, which is slow."""

import numpy as np
from stable_baselines3.common.vec_env import StackedObservations, VecFrameStack

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.envs.checks import Step


def is_plain(env: VecFrameStack) -> bool:
    """Whether :func:`stack` does all that this wrapper's own step would."""
    frames = env.stacked_obs
    is_stock = type(env) is VecFrameStack and type(frames) is StackedObservations and not overridden(env, type(env))
    return is_stock and not getattr(frames, "channels_first", True)


def stack(env: VecFrameStack, step: Step) -> Step:
    observations, rewards, dones, infos = step
    frames, channels = env.stacked_obs, observations.shape[-1]
    if np.any(dones):
        stacked, infos = frames.update(observations, dones, infos)
        return stacked, rewards, dones, infos
    # Shifting all of the memory moves each pixel's channels down; what spills from the next pixel is overwritten.
    stacked = np.empty(frames.stacked_obs.shape, frames.stacked_obs.dtype)
    stacked.reshape(-1)[:-channels] = frames.stacked_obs.reshape(-1)[channels:]
    stacked[..., -channels:] = observations
    frames.stacked_obs = stacked
    return stacked, rewards, dones, infos
