"""What an environment returns is checked before it can reach the weights or ``VecNormalize``'s statistics."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import EnvironmentFault, NotFiniteError
from sb3_a2c_variants.common.kernels import FLOAT32, all_finite
from sb3_a2c_variants.common.spaces import Observations, is_finite, numbers_in, parts

Step = tuple[Observations, np.ndarray, np.ndarray, Any]
Locate = Callable[[int], str]
"""From an environment's index to words such as "environment 3 at step 120"."""


# The modules that first take apart what an environment's step() and reset() return.
_UNPACKERS = (
    "gymnasium.core",
    "gymnasium.utils.passive_env_checker",
    "gymnasium.wrappers.common",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env.dummy_vec_env",
    "sb3_a2c_variants.envs.guards",
    "sb3_a2c_variants.envs.stepping.dummy",
)


def name_broken_interface(error: Exception) -> None:
    """Raise a clearer error than "not enough values to unpack", if an environment's result was the cause."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__") in _UNPACKERS:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"The environment does not keep to Gymnasium's interface ({error}). reset(seed=None, options=None) must "
            "return (observation, info), and step(action) must return (observation, reward, terminated, truncated, "
            "info), with one number as reward, two booleans and a dictionary."
        ) from error


def fitted_part(observation: Any, key: str | None, shape: tuple[int, ...], where: Callable[[], str]) -> np.ndarray:
    """An observation, or one key of it, with exactly this shape. Only axes of length 1 may differ."""
    array = numbers_in(observation, key, lambda: f"The observation of {where()}")
    if array.shape == shape:
        return array
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"The {_named('observation', key)} of {where()} has shape {array.shape}, where the observation_space calls "
            f"for {shape}. Correct the environment or its observation_space."
        )
    return array.reshape(shape)


def storable_part(observation: Any, key: str | None, shape: Any, dtype: Any, where: Callable[[], str]) -> np.ndarray:
    """:func:`fitted_part`, for a batch of this ``dtype``. Stored as an integer, a NaN would pass for a number."""
    array = fitted_part(observation, key, shape, where)
    if dtype.kind != "f" and not is_finite(array):
        raise EnvironmentFault.of(_named("observation", key), where())
    return array


class Checks:
    """
    Checks the results of one layer of a ``VecEnv``.

    :param under_wrappers: Whether wrappers will go on to transform the results.
    """

    def __init__(self, env: VecEnv, locate: Locate, under_wrappers: bool = False) -> None:
        self.locate, self._n_envs, self._under_wrappers = locate, env.num_envs, under_wrappers
        self._shapes = {key: (env.num_envs, *part.shape) for key, part in parts(env.observation_space).items()}

    def step(self, result: Step) -> Step:
        if len(result) != 4 or isinstance(result[3], dict):
            raise ValueError(
                "A VecEnv's step must return (observations, rewards, dones, infos), with a dictionary for each "
                "environment in infos. For a batch with Gymnasium's interface, use VectorEnvAdapter."
            )
        observations, rewards, dones, infos = result
        rewards, dones = self.rewards(rewards), self._one_each("dones", np.asarray(dones, bool))
        for index in dones.nonzero()[0].tolist():
            self._last_observation(infos[index], index)
        return self.observations(observations), rewards, dones, infos

    def observations(self, observations: Observations) -> Observations:
        checked: dict[str | None, np.ndarray] = {}
        for key, shape in self._shapes.items():
            checked[key] = array = fitted_part(observations, key, shape, lambda: "the VecEnv")
            if not is_finite(array):
                raise self._fault("observation", key, _first_faulty_row(array))
        return checked.get(None, checked)

    def rewards(self, rewards: Any) -> np.ndarray:
        # The time-limit bootstrap is added to the rewards, so they must be floats, in an array of our own.
        rewards = self._one_each("rewards", np.array(rewards, FLOAT32))
        if not all_finite(rewards):
            raise self._fault("reward", None, _first_faulty_row(rewards))
        return rewards

    def _fault(self, quantity: str, key: str | None, index: int) -> NotFiniteError:
        return EnvironmentFault.of(_named(quantity, key), self.locate(index))

    def _one_each(self, name: str, array: np.ndarray) -> np.ndarray:
        if array.size != self._n_envs:
            raise ValueError(
                f"The {name} have shape {array.shape}. Return one for each of {self._n_envs} environments."
            )
        return array if array.ndim == 1 else array.reshape(-1)

    def _last_observation(self, info: dict[str, Any], index: int) -> None:
        """Only a time limit bootstraps from it. After a termination it may be anything."""
        observation = info.get("terminal_observation")
        is_used = info.get("TimeLimit.truncated") and (observation is not None or self._under_wrappers)
        if "terminal_observation" not in info or not (is_used or self._under_wrappers):
            return
        fitted: dict[str | None, Any] = {}
        for key, shape in self._shapes.items():
            try:
                array = fitted_part(observation, key, shape[1:], partial(self.locate, index))
            except ValueError:
                if is_used:
                    raise
                array = np.full(shape[1:], np.nan, FLOAT32)  # Something that the wrappers can transform.
            if is_used and not is_finite(array):
                raise self._fault("terminal observation", key, index)
            fitted[key] = array[()]
        info["terminal_observation"] = fitted.get(None, fitted)


def _named(quantity: str, key: str | None) -> str:
    return quantity if key is None else f"{quantity} {key!r}"


def _first_faulty_row(array: np.ndarray) -> int:
    return int((~np.isfinite(array.astype(np.float32))).nonzero()[0][0])
