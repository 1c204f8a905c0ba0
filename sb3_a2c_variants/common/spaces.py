"""Between Gymnasium's spaces and the zero-based, batched arrays that policies work on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose
from torch import nn

from sb3_a2c_variants.common.errors import EnvironmentFault
from sb3_a2c_variants.common.kernels import FLOAT32, all_finite

Observations: TypeAlias = Any
"""An array with a row for each sample, or a dictionary of such arrays."""

SMALLEST_IMAGE = 36
COUNTING = (spaces.Discrete, spaces.MultiDiscrete)
NOT_GYMNASIUMS = "Use a space from gymnasium.spaces; the package shimmy converts environments of the old gym."


def parts(space: spaces.Space) -> dict[str | None, Any]:
    """The subspaces of a ``Dict`` by key; any other space under the key ``None``."""
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def refuse_unsupported(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Raise a ``ValueError`` that names the space and a remedy, unless SB3's policies can work with both."""
    for key, part in (parts(observation_space) or {None: observation_space}).items():
        if remedy := _observation_remedy(part):
            place = "The observation_space" if key is None else f"The observation_space's key {key!r}"
            drop = "" if key is None else " To drop the key, use gymnasium.wrappers.FilterObservation."
            raise ValueError(f"{place} is {part!r:.200}, which a policy cannot take. {remedy}{drop}")
    if remedy := _action_remedy(action_space):
        raise ValueError(f"The action_space is {action_space!r:.200}, which a policy cannot produce. {remedy}")


def _observation_remedy(space: Any) -> str | None:
    if not isinstance(space, spaces.Space):
        return NOT_GYMNASIUMS
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Discrete):
        return None
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return None
    if isinstance(space, spaces.MultiDiscrete | spaces.Tuple | spaces.Dict) and space.is_np_flattenable and len(space):
        return "Wrap the environment in gymnasium.wrappers.FlattenObservation."
    return "Encode it as a Box, with gymnasium.wrappers.TransformObservation."


def _action_remedy(space: Any) -> str | None:
    convert = "and convert the actions back with gymnasium.wrappers.TransformAction."
    if not isinstance(space, spaces.Space):
        return NOT_GYMNASIUMS
    if isinstance(space, spaces.Box):
        return None if space.is_bounded() else "Give it finite bounds, best -1 and 1."
    if isinstance(space, spaces.MultiDiscrete):
        if space.nvec.sum() > np.iinfo(space.nvec.dtype).max:
            return f"Leave out its dtype: SB3 adds up the sizes, which overflows in {space.dtype}."
        return None if space.nvec.ndim == 1 else f"Use MultiDiscrete(nvec.ravel()), {convert}"
    if isinstance(space, spaces.MultiBinary):
        return None if isinstance(space.n, int) else f"Use MultiBinary({np.prod(space.shape)}), {convert}"
    return (
        None
        if isinstance(space, spaces.Discrete)
        else f"Use one Box, Discrete, MultiDiscrete or MultiBinary, {convert}"
    )


def refuse_mixed_images(observation_space: spaces.Space) -> None:
    """SB3 transposes all of a ``Dict``'s images, or none."""
    images = {key: part for key, part in parts(observation_space).items() if is_image_space(part)}
    first = [key for key, image in images.items() if is_image_space_channels_first(image)]
    if first and (last := [key for key in images if key not in first]):
        raise ValueError(
            f"The observation_space's image {first[0]!r}, of shape {images[first[0]].shape}, has its channels first, "
            f"and {last[0]!r}, of shape {images[last[0]].shape}, has them last. Give all images one order, "
            "with np.moveaxis in the environment or in gymnasium.wrappers.TransformObservation."
        )


def refuse_unusable_keys(observation_space: spaces.Space) -> None:
    """SB3's ``CombinedExtractor`` names a torch module after each key of a ``Dict``."""
    for key in parts(observation_space):
        if key is not None and (not isinstance(key, str) or not key or "." in key or hasattr(nn.ModuleDict(), key)):
            raise ValueError(
                f"The observation_space's key {key!r} cannot name a torch module, which MultiInputPolicy needs. "
                "Rename it: use text without a dot, and none of torch's own names, such as 'type' or 'values'."
            )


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
        part.nvec = nvec.astype(np.int64)  # In a narrow type, their sum could overflow.


def fits_a_cnn(space: spaces.Space) -> bool:
    """Whether it is an image that is large enough for SB3's ``NatureCNN``. The channels are its shortest axis."""
    return is_image_space(space) and sorted(space.shape or ())[1] >= SMALLEST_IMAGE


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
    """The observations as SB3's policies expect them: discrete ones start at zero, and a lone number has an axis."""
    if isinstance(space, spaces.Dict):
        return {key: policy_input(observations[key], part) for key, part in space.spaces.items()}
    if isinstance(space, COUNTING):
        return zero_based(observations, space)
    return observations if space.shape else observations.reshape(-1, 1)


def numbers_in(observation: Any, key: str | None, subject: Callable[[], str]) -> np.ndarray:
    """
    An observation, or one key of it, as an array of numbers that torch and Numba can read.

    :param subject: Begins the error's sentence, as in "The observation of environment 3".
    """
    if key is not None:
        try:
            observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"{subject()} has no key {key!r}. It must be a dictionary with every key of the observation_space."
            ) from None
    try:
        array = observation if type(observation) is np.ndarray else np.asarray(observation)
        if array.dtype.kind not in "fiub":  # A row of a pandas table, for one, holds its numbers as objects.
            array = np.reshape([float(each) for each in array.flat], array.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{subject()} {'is' if key is None else f'has as its key {key!r}'} {observation!r:.80}, which is not "
            f"an array of numbers ({error}). Make it a NumPy array that fits the observation_space."
        ) from None
    # torch refuses negative strides, as in frame[..., ::-1], and warns of an array that is read-only.
    is_usable = array.flags.carray or (array.flags.writeable and min(array.strides, default=0) > 0)
    return array if is_usable else array.copy()


def is_finite(array: np.ndarray) -> bool:
    """As float32, which is what a policy will make of it."""
    return array.dtype.kind != "f" or all_finite((array if array.dtype is FLOAT32 else array.astype(FLOAT32)).ravel())


def as_batch(observation: Any, space: spaces.Space) -> tuple[Observations, bool]:
    """What ``predict`` was given, checked and as a batch, and whether it was one already."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict() was given Gymnasium's (observation, info) pair. Pass the observation alone.")
    if not isinstance(space, spaces.Dict):
        return _part_as_batch(observation, None, space)
    batches = {key: _part_as_batch(observation, key, part) for key, part in space.spaces.items()}
    if len({len(batch) for batch, _ in batches.values()}) > 1:
        raise ValueError("The keys of the observation hold batches of different sizes. Give each the same size.")
    return {key: batch for key, (batch, _) in batches.items()}, any(was for _, was in batches.values())


def _part_as_batch(observation: Any, key: str | None, space: Any) -> tuple[np.ndarray, bool]:
    array, shape = numbers_in(observation, key, _given_to_predict), space.shape
    if not is_finite(array):
        raise EnvironmentFault(
            f"{_given_to_predict(key)} holds a NaN or an infinity, so no action would mean anything. "
            "Correct the data or the environment."
        )
    if len(shape) == 3 and array.ndim in (3, 4) and array.shape[-3:] != shape:
        array = maybe_transpose(array, space)
    if array.shape == shape:
        return array[None], False
    if array.shape[1:] == shape:
        return array, True
    raise ValueError(
        f"{_given_to_predict(key)} has shape {array.shape}. Pass one of shape {shape}, or a batch with one more axis "
        "in front."
    )


def _given_to_predict(key: str | None = None) -> str:
    return f"The observation{'' if key is None else f' {key!r}'} given to predict()"


def action_decoder(space: spaces.Space) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a batch of the policy's actions to those that the environment takes, and may change."""
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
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
