"""Between Gymnasium's spaces and the zero-based, batched arrays that policies work on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation

Observations: TypeAlias = Any
"""An array with a row for each sample, or a dictionary of such arrays."""

COUNTING = (spaces.Discrete, spaces.MultiDiscrete)


def parts(space: spaces.Space) -> dict[str | None, Any]:
    """The subspaces of a ``Dict`` by key; any other space under the key ``None``."""
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


@contextmanager
def with_python_sizes(space: spaces.Space) -> Iterator[spaces.Space]:
    """SB3 adds up a ``MultiDiscrete``'s sizes to a NumPy integer, which ``nn.LSTM`` refuses as its input size."""
    has_sizes = any(isinstance(part, spaces.MultiDiscrete) for part in parts(space).values())
    space = deepcopy(space) if has_sizes else space
    sizes = [(part, part.nvec) for part in parts(space).values() if isinstance(part, spaces.MultiDiscrete)]
    for part, nvec in sizes:
        part.nvec = nvec.astype(object)
    yield space
    for part, nvec in sizes:
        part.nvec = nvec


def map_parts(function: Callable[..., Any], first: Observations, *others: Observations) -> Observations:
    """Apply ``function`` to the arrays, key by key if they come in dictionaries."""
    if isinstance(first, dict):
        return {key: function(part, *(each[key] for each in others)) for key, part in first.items()}
    return function(first, *others) if others else function(first)


def stack(observations: list[Observations]) -> Observations:
    return map_parts(lambda *rows: np.array(rows), *observations)


def concatenate(batches: list[Observations]) -> Observations:
    return map_parts(lambda *arrays: np.concatenate(arrays), *batches)


def count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def choice_bounds(space: spaces.Space) -> np.ndarray:
    """Where the choices of each discrete dimension begin and end, when all are laid out in one row."""
    if isinstance(space, spaces.MultiBinary):
        sizes: Any = [2] * int(np.prod(space.shape))
    else:
        sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n  # type: ignore[attr-defined]
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def zero_based(indices: np.ndarray, space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """A batch of discrete observations with the space's ``start`` taken off. One outside the space is an error."""
    shifted = indices.astype(np.int64) - space.start
    outside = (shifted < 0) | (shifted >= (space.n if isinstance(space, spaces.Discrete) else space.nvec))
    if outside.any():
        row = outside.nonzero()[0][0]
        raise ValueError(
            f"The observation {indices[row]}, in row {row} of its batch, is outside {space}. "
            "Correct the environment or its observation_space."
        )
    return shifted


def policy_input(observations: Observations, space: spaces.Space) -> Observations:
    """The observations as SB3's policies expect them: they take every discrete space to start at zero."""
    if isinstance(space, spaces.Dict):
        return {key: policy_input(observations[key], part) for key, part in space.spaces.items()}
    return zero_based(observations, space) if isinstance(space, COUNTING) else observations


def as_batch(observation: Any, space: spaces.Space) -> tuple[Observations, bool]:
    """What ``predict`` was given, as a batch, and whether it was one already."""
    if isinstance(space, spaces.Dict):
        batches = {key: as_batch(observation[key], part) for key, part in space.spaces.items()}
        if len({len(batch) for batch, _ in batches.values()}) > 1:
            raise ValueError("The keys of the observation hold batches of different sizes. Give each the same size.")
        return {key: batch for key, (batch, _) in batches.items()}, any(was for _, was in batches.values())
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict() was given Gymnasium's (observation, info) pair. Pass the observation alone.")
    array = np.asarray(observation)
    if array.shape == space.shape:
        return array[None], False
    if array.shape[1:] == space.shape:
        return array, True
    array = maybe_transpose(array, space)
    return (array, True) if is_vectorized_observation(array, space) else (array[None], False)


def action_decoder(space: spaces.Space, squashed: bool) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a batch of the policy's actions to those that the environment takes, and may change."""
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
        if squashed:
            return lambda actions: low + 0.5 * (actions + 1.0) * (high - low)
        return lambda actions: np.minimum(np.maximum(actions, low), high)
    if isinstance(space, COUNTING) and np.any(space.start):
        return lambda actions: actions + space.start
    return np.ndarray.copy


def checked_masks(masks: Any, bounds: np.ndarray, rows: int, first_index: int = 0) -> np.ndarray:
    """Action masks as a boolean row for each environment, laid out by :func:`choice_bounds`."""
    array = np.array(masks, dtype=bool, order="C")
    if array.size != rows * bounds[-1]:
        raise ValueError(f"An action mask needs {bounds[-1]} entries, but {rows} masks came as shape {array.shape}.")
    array = array.reshape(rows, -1)
    allows_some = np.logical_or.reduceat(array, bounds[:-1], axis=1)
    if np.count_nonzero(allows_some) < allows_some.size:  # Several times faster than all().
        row, dimension = np.argwhere(~allows_some)[0]
        raise ValueError(
            f"The action mask of environment {first_index + row} allows nothing in action dimension {dimension}. "
            "Allow at least one action, such as a no-op, or end the episode."
        )
    return array
