"""Carry what observation wrappers have learnt, such as a running mean, from one environment to another.

A policy that was trained behind such a wrapper can be scored only behind the same numbers.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.secrets import looks_secret

#: The numbers of each observation wrapper of one environment, outermost first.
Statistics = list[dict[str, Any]]
# A plain wrapper holds all kinds of numbers, so it counts only if it has an attribute with such a name.
_STATISTIC = re.compile(r"(^|_)(mean|mu|var|std|rms|moments|stats|statistics)($|_)")


class WrapperStatistics(gym.Wrapper):
    """Lets ``VecEnv.env_method`` reach the wrappers under it, also in another process."""

    def get_wrapper_statistics(self) -> Statistics:
        return [_numbers(vars(wrapper)) for wrapper in _observation_wrappers(self.env)]

    def set_wrapper_statistics(self, statistics: Statistics) -> None:
        for wrapper, numbers in zip(_observation_wrappers(self.env), statistics, strict=True):
            _restore(vars(wrapper), numbers)
            if hasattr(wrapper, "update_running_mean"):
                wrapper.update_running_mean = False


def expose_statistics(env: gym.Env) -> gym.Env:
    """The environment, under :class:`WrapperStatistics` if it has a wrapper that may learn."""
    return WrapperStatistics(env) if list(_observation_wrappers(env)) else env


def read_statistics(envs: VecEnv, count: int) -> list[Statistics]:
    """The statistics of the first ``count`` environments. They must be wrapped by :func:`expose_statistics`."""
    return envs.env_method("get_wrapper_statistics", indices=range(min(count, envs.num_envs)))


def write_statistics(envs: VecEnv, statistics: list[Statistics]) -> None:
    """Give each environment the statistics of one that was trained on, and stop their updates."""
    for index in range(envs.num_envs):
        envs.env_method("set_wrapper_statistics", statistics[index % len(statistics)], indices=index)


def _observation_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        # Of Gymnasium's own wrappers, only those with `obs_rms` learn.
        is_users = not type(env).__module__.startswith(("gymnasium.", "stable_baselines3.", "sb3_"))
        may_learn = isinstance(env, gym.ObservationWrapper) or any(map(_STATISTIC.search, vars(env)))
        if (is_users and may_learn) or "obs_rms" in vars(env):
            yield env
        env = env.env


def _numbers(attributes: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    """Copies of the numbers and arrays among the attributes, and in the small objects and mappings among them."""
    found: dict[str, Any] = {}
    for name, value in attributes.items():
        if looks_secret(str(name)):  # The numbers go into the model's file.
            continue
        if isinstance(value, Number | np.ndarray) or (
            isinstance(value, list) and all(isinstance(item, Number | np.ndarray) for item in value)
        ):
            found[name] = deepcopy(value)
        elif depth and (inner := _attributes(value)) and (numbers := _numbers(inner, depth - 1)):
            found[name] = numbers
    return found


def _restore(attributes: dict[str, Any], numbers: dict[str, Any]) -> None:
    for name, value in numbers.items():
        if not isinstance(value, dict):
            attributes[name] = deepcopy(value)
        elif (inner := _attributes(attributes.get(name))) is not None:
            _restore(inner, value)


def _attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, gym.Env | gym.Space | gym.envs.registration.EnvSpec) or callable(value):
        return None
    return value if isinstance(value, dict) else getattr(value, "__dict__", None)
