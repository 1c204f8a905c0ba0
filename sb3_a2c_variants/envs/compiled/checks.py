"""What a compiled environment must keep to. Its plain and its compiled form run the same checks."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.common.errors import EnvironmentFault
from sb3_a2c_variants.common.kernels import lean_kernel

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# A policy works in float32.
LARGEST = float(np.finfo(np.float32).max)
NO_LIMITS = np.empty((2, 0))


def refuse_spaces(observation_space: Any, action_space: Any) -> None:
    for name, space in {"observation_space": observation_space, "action_space": action_space}.items():
        if not isinstance(space, ARRAY_SPACES):
            raise ValueError(
                f"The {name} of a CompiledEnv must be a Box, Discrete, MultiDiscrete or MultiBinary, "
                f"not {space!r:.120}. Put its parts side by side in one of those."
            )


def observation_limits(space: Any) -> tuple[int, np.ndarray]:
    """How many numbers an observation has and, if they are whole numbers, the lowest and highest for each."""
    size = math.prod(space.shape)
    if space.dtype.kind == "f":
        return size, NO_LIMITS
    limits = np.empty((2, size))
    if isinstance(space, spaces.Box):
        limits[:] = space.low.ravel(), space.high.ravel()
    elif isinstance(space, spaces.MultiBinary):
        limits[0], limits[1] = 0, 1
    else:
        limits[0] = np.ravel(space.start)
        limits[1] = limits[0] + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    return size, limits


@lean_kernel
def check_observation(numbers: np.ndarray, count: int, size: int, limits: np.ndarray) -> None:
    """:param count: How many numbers ``observe`` returned. The rest is from :func:`observation_limits`."""
    if count != size:
        raise ValueError("observe() returned more or fewer numbers than the observation_space has.")
    for j in range(size):
        if not abs(numbers[j]) <= LARGEST:
            raise EnvironmentFault("observe() returned a number that is NaN or infinite.")
    for j in range(limits.shape[1]):
        if not limits[0, j] <= numbers[j] <= limits[1, j] or numbers[j] != np.floor(numbers[j]):
            raise ValueError("observe() returned a number that is outside the observation_space, or is not whole.")


@lean_kernel
def check_step(state: np.ndarray, reward: float) -> None:
    if not abs(reward) <= LARGEST:
        raise EnvironmentFault("step_state() returned a reward that is NaN or infinite.")
    for j in range(len(state)):
        if math.isnan(state[j]):
            raise EnvironmentFault("The state holds a NaN after step_state().")
