"""
Twins in torch of the wrappers that can go into a file. Each function takes a wrapper, and returns what it does to
a batch. To add one, write its function and list it at the end.
"""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces, wrappers
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_a2c_variants.common.spaces import COUNTING
from sb3_a2c_variants.runs.exporting.tensors import Keys, State, Tensors, Transform, array_spaces, constant, torch_dtype

LUMINANCE = (0.2125, 0.7154, 0.0721)


def cast(space: spaces.Space) -> Transform:
    dtypes = {keys: torch_dtype(part.dtype) for keys, part in array_spaces(space).items()}
    return lambda observations, _: {keys: observations[keys].to(dtype) for keys, dtype in dtypes.items()}


def clipped(actions: th.Tensor, box: Any) -> th.Tensor:
    low, high = (constant(bound).to(actions.dtype) for bound in (box.low, box.high))
    return th.minimum(th.maximum(actions, low), high)


def _of_one_array(function: Callable[[th.Tensor], th.Tensor]) -> Transform:
    return lambda observations, _: {(): function(observations[()])}


def _standardized(batch: th.Tensor, statistics: Any, epsilon: float) -> th.Tensor:
    """In float64, as in NumPy: float32 would lose a small change in a large number."""
    deviation = np.sqrt(statistics.var + epsilon)
    return (batch.double() - constant(statistics.mean, np.float64)) / constant(deviation, np.float64)


def _slope_and_intercept(function: Callable[[np.ndarray], np.ndarray], shape: Any) -> tuple[np.ndarray, np.ndarray]:
    """Gymnasium keeps them in a closure. Over a long way, a large intercept does not blur the slope."""
    far, intercept = 2.0**60, function(np.zeros(shape))
    return (function(np.full(shape, far)) - intercept) / far, intercept


def _normalize(wrapper: wrappers.NormalizeObservation) -> Transform:
    return _of_one_array(lambda batch: _standardized(batch, wrapper.obs_rms, wrapper.epsilon))


def _rescale(wrapper: wrappers.RescaleObservation) -> Transform:
    box = wrapper.observation_space
    slope, intercept = (constant(each, box.dtype) for each in _slope_and_intercept(wrapper.func, box.shape))
    return _of_one_array(lambda batch: slope * batch + intercept)


def _reshape(wrapper: Any) -> Transform:
    return _of_one_array(lambda batch: batch.reshape(-1, *wrapper.observation_space.shape))


def _grayscale(wrapper: Any) -> Transform:
    def gray(batch: th.Tensor) -> th.Tensor:
        red, green, blue = (batch.double() * constant(LUMINANCE)).unbind(-1)
        return (red + green + blue).reshape(-1, *wrapper.observation_space.shape)

    return _of_one_array(gray)


def _filter(wrapper: Any) -> Transform:
    space = wrapper.observation_space
    if isinstance(space, spaces.Dict):
        return cast(space)
    places = np.arange(len(wrapper.env.observation_space))[list(wrapper.filter_keys)].tolist()
    return lambda observations, _: {keys: observations[places[keys[0]], *keys[1:]] for keys in array_spaces(space)}


def _flatten(wrapper: Any) -> Transform:
    dtype = torch_dtype(wrapper.observation_space.dtype)

    def flat(batch: th.Tensor, space: Any) -> th.Tensor:
        batch = batch.reshape(batch.shape[0], -1)
        if not isinstance(space, COUNTING):
            return batch.to(dtype)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        indices = (batch.long() - constant(np.ravel(space.start), np.int64)).unbind(1)
        return th.cat([*map(th.nn.functional.one_hot, indices, sizes)], 1).to(dtype)

    parts = array_spaces(wrapper.env.observation_space)
    return lambda observations, _: {(): th.cat([flat(observations[keys], parts[keys]) for keys in parts], 1)}


def _stack_frames(wrapper: Any) -> Transform:
    """On a new axis. Before an episode's first frame stand copies of it, or the wrapper's padding."""

    def stack(keys: Keys, frame: th.Tensor, state: State) -> th.Tensor:
        rows, frame = frame.shape[0], frame[:, None]
        has_begun = state.read(rows, *[1] * (frame.ndim - 1))
        earlier = state.read(rows, wrapper.stack_size - 1, *frame.shape[2:])
        padding = frame if wrapper.padding_type == "reset" else constant(reduce(getitem, keys, wrapper.padding_value))
        earlier = th.where(has_begun > 0, earlier, padding.to(earlier.dtype))
        frames = th.cat([earlier.to(frame.dtype), frame], 1)
        state.write(th.ones_like(has_begun, dtype=th.float32))
        state.write(frames[:, 1:])
        return frames

    if wrapper.stack_size == 1:
        return lambda observations, _: {keys: frame[:, None] for keys, frame in observations.items()}
    return lambda observations, state: {keys: stack(keys, frame, state) for keys, frame in observations.items()}


def _vec_stack_frames(wrapper: VecFrameStack) -> Transform:
    """Along the channels. Before an episode's first frame stand zeros."""

    def stack(keys: Keys, frame: th.Tensor, state: State) -> th.Tensor:
        stacker: Any = wrapper.stacked_obs.sub_stacked_observations[str(keys[0])] if keys else wrapper.stacked_obs
        if stacker.n_stack == 1:
            return frame
        axis, shape = stacker.stack_dimension, list(frame.shape)
        shape[axis] *= stacker.n_stack - 1
        frames = th.cat([state.read(*shape).to(frame.dtype), frame], axis)
        state.write(frames.narrow(axis, frame.shape[axis], shape[axis]))
        return frames

    return lambda observations, state: {keys: stack(keys, frame, state) for keys, frame in observations.items()}


def _vec_normalize(wrapper: VecNormalize) -> Transform:
    found = wrapper.obs_rms if wrapper.norm_obs else {}
    statistics: Any = {(key,): found[key] for key in found} if isinstance(found, dict) else {(): found}
    limit = float(wrapper.clip_obs)

    def normalize(observations: Tensors, _: State) -> Tensors:
        scaled = {keys: _standardized(observations[keys], statistics[keys], wrapper.epsilon) for keys in statistics}
        return observations | {keys: each.float().clamp(-limit, limit) for keys, each in scaled.items()}

    return normalize


def _rescale_action(wrapper: Any) -> Callable[[th.Tensor], th.Tensor]:
    box = wrapper.env.action_space
    slope, intercept = map(constant, _slope_and_intercept(wrapper.func, box.shape))
    return lambda actions: clipped(slope * actions.double() + intercept, box)


# By exact class: a subclass may do anything.
OBSERVATION_TWINS: dict[type, Callable[[Any], Transform]] = {
    wrappers.DtypeObservation: lambda wrapper: cast(wrapper.observation_space),
    wrappers.FilterObservation: _filter,
    wrappers.FlattenObservation: _flatten,
    wrappers.FrameStackObservation: _stack_frames,
    wrappers.GrayscaleObservation: _grayscale,
    wrappers.NormalizeObservation: _normalize,
    wrappers.RescaleObservation: _rescale,
    wrappers.ReshapeObservation: _reshape,
    VecFrameStack: _vec_stack_frames,
    VecNormalize: _vec_normalize,
}
ACTION_TWINS: dict[type, Callable[[Any], Callable[[th.Tensor], th.Tensor]]] = {wrappers.RescaleAction: _rescale_action}
