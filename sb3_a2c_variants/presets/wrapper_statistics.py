"""Carry what observation wrappers have learnt, such as a running mean, from one environment to another.

A policy that was trained behind such a wrapper can be scored only behind the same numbers.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from numbers import Number
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.secrets import looks_secret

#: The numbers of each observation wrapper of one environment, outermost first.
Statistics = list[dict[str, Any]]
# A plain wrapper holds all kinds of numbers, so it counts only if it has an attribute with such a name.
_STATISTIC = re.compile(r"(^|_)(mean|mu|var|std|rms|moments|stats|statistics)($|_)")


class WrapperStatistics(gym.Wrapper):
    """Lets ``VecEnv.env_method`` reach the wrappers under it, also in another process."""

    def get_wrapper_names(self) -> list[str]:
        """A second wrapper of one class has a prime after its name."""
        names = [type(wrapper).__name__ for wrapper in _observation_wrappers(self.env)]
        return [name + "'" * names[:place].count(name) for place, name in enumerate(names)]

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


def for_saving(trained: list[Statistics], untrained: VecEnv) -> SimpleNamespace:
    """Statistics as a model holds them. SB3 would write a plain mapping as JSON, in which a key 0 becomes "0"."""
    return SimpleNamespace(names=_names(untrained), untrained=read_statistics(untrained, 1)[0], trained=trained)


def write_what_was_learnt(envs: VecEnv, saved: SimpleNamespace) -> None:
    """Any other number stays as these environments have it: it is an argument, which the user may have changed."""
    learnt = [dict(zip(saved.names, map(_changed, saved.untrained, each), strict=True)) for each in saved.trained]
    names = _names(envs)
    if missing := [name for name, numbers in learnt[0].items() if numbers and name not in names]:
        raise SettingsError(f"the model needs what {missing[0]} learnt in its training. Name that in --wrappers.")
    if names:
        write_statistics(envs, [[each.get(name, {}) for name in names] for each in learnt])


def _names(envs: VecEnv) -> list[str]:
    return envs.env_method("get_wrapper_names", indices=0)[0] if envs.has_attr("get_wrapper_names") else []


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(name), dict):
            if inner := _changed(before[name], value):
                found[name] = inner
        elif not _is_same(before.get(name), value):
            found[name] = value
    return found


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):  # Of arrays, which may differ in shape.
        return len(first) == len(second) and all(map(np.array_equal, first, second))
    return np.array_equal(first, second)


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
