"""What an environment returns is checked before it can reach the weights or ``VecNormalize``'s statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import Divergence, EnvironmentFault, NotFiniteError
from sb3_a2c_variants.common.kernels import FLOAT32, lean_kernel
from sb3_a2c_variants.common.spaces import Observations, parts

Step = tuple[Observations, np.ndarray, np.ndarray, Any]
Locate = Callable[[int], str]
"""From an environment's index to words such as "environment 3 at step 120"."""


@lean_kernel
def all_finite(numbers: np.ndarray) -> bool:
    """For a flat float32 array."""
    faults = 0
    for j in range(len(numbers)):
        faults += not math.isfinite(numbers[j])
    return faults == 0


def not_finite(quantity: str, where: str, remedy: str, kind: type[NotFiniteError] = Divergence) -> NotFiniteError:
    return kind(
        f"The {quantity} of {where} is NaN or infinite. Training stopped before it could change the weights. {remedy}"
    )


def fitted(observation: Any, shape: tuple[int, ...], where: Callable[[], str]) -> np.ndarray:
    """``observation`` with exactly this shape. Only axes of length 1 may differ; nothing is broadcast."""
    array = np.asarray(observation)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"The observation of {where()} has shape {array.shape}, where the observation_space calls for {shape}. "
            "Correct the environment or its observation_space."
        )
    return array.reshape(shape)


class Checks:
    """Checks the results of one layer of a ``VecEnv``."""

    def __init__(self, env: VecEnv, locate: Locate) -> None:
        self._n_envs, self._locate = env.num_envs, locate
        self._parts = [(key, (env.num_envs, *part.shape)) for key, part in parts(env.observation_space).items()]

    def observations(self, observations: Observations) -> Observations:
        for key, shape in self._parts:
            array = observations if key is None else observations[key]
            if array.shape != shape:
                array = fitted(array, shape, lambda: "the VecEnv")
                observations = array if key is None else {**observations, key: array}
            if array.dtype.kind == "f" and not all_finite(array.astype(FLOAT32, copy=False).ravel()):
                raise self._fault("observation", key, _first_faulty_row(array))
        return observations

    def step(self, result: Step) -> Step:
        observations, rewards, dones, infos = result
        # The time-limit bootstrap is added to the rewards, so they must be floats, in an array of our own.
        rewards, dones = np.array(rewards, FLOAT32), np.asarray(dones, bool)
        if rewards.shape != (self._n_envs,) or dones.shape != rewards.shape:
            rewards, dones = rewards.reshape(self._n_envs), dones.reshape(self._n_envs)
        if not all_finite(rewards):
            raise self._fault("reward", None, _first_faulty_row(rewards))
        for index in dones.nonzero()[0].tolist():
            self._last_observation(infos[index].get("terminal_observation"), index)
        return self.observations(observations), rewards, dones, infos

    def _last_observation(self, observation: Observations, index: int) -> None:
        if observation is None:
            return
        for key, shape in self._parts:
            array = np.asarray(observation if key is None else observation[key])
            if array.shape != shape[1:]:
                fitted(array, shape[1:], lambda: self._locate(index))
            if array.dtype.kind == "f" and not all_finite(array.astype(FLOAT32, copy=False).ravel()):
                raise self._fault("terminal observation", key, index)

    def _fault(self, quantity: str, key: str | None, index: int) -> FloatingPointError:
        named = quantity if key is None else f"{quantity} {key!r}"
        return not_finite(
            named, self._locate(index), "Correct the environment, or bound what it returns.", EnvironmentFault
        )


def _first_faulty_row(array: np.ndarray) -> int:
    return int((~np.isfinite(array.astype(np.float32))).nonzero()[0][0])
