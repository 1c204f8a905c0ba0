"""The loop over a batch's copies. It is compiled anew around each environment's methods."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.compat.numba_objects import call_at
from sb3_a2c_variants.envs.compiled.checks import check_observation, check_step

# The columns of ``Copies.outcomes``. The last two hold for a copy whose episode has just ended.
REWARD, ENDING, RETURN, LENGTH = range(4)
# The values of ENDING.
GOES_ON, TERMINATED, TRUNCATED = range(3)


class Copies(NamedTuple):
    """
    A batch as compiled code sees it. Its type is the same for every environment. Most arrays have a row for each copy.

    :param code: The address of the environment's own :func:`run`.
    :param attributes: What ``self`` stands for in the environment's methods.
    :param last_observations: Those before the reset, where an episode has just ended.
    :param limits: For the check of the observations.
    :param current: The index of the copy that is being worked on, or -1; then its state before the step. For errors.
    """

    code: int
    attributes: np.ndarray
    actions: np.ndarray
    observations: np.ndarray
    last_observations: np.ndarray
    outcomes: np.ndarray
    masks: np.ndarray
    limits: np.ndarray
    current: np.ndarray


@lean_kernel
def step_copies(copies: Copies) -> None:
    """Take the ``actions``, fill ``outcomes`` and ``observations``, and begin new episodes where they end."""
    call_at(copies.code, (copies, True))


@lean_kernel
def fill_masks(copies: Copies) -> None:
    call_at(copies.code, (copies, False))


env_at: Any = None
"""The compiler supplies it: from the address of a row of ``attributes`` to an object with the environment's methods."""


def run(copies: Copies, steps: bool) -> None:
    """The compiled twin of ``CompiledEnv.step`` and ``reset``, or else of ``action_masks``, for each copy."""
    _, attributes, actions, observations, last_observations, outcomes, masks, limits, current = copies
    size = observations.shape[1]
    for index in range(len(attributes)):
        env = env_at(attributes.ctypes.data + index * attributes.strides[0])
        state, rng, totals = env.state, env.np_random, env.episode_totals
        current[0] = index
        _put(state, current, 1)
        if not steps:
            if _put(env.allowed_actions(state), masks[index], 0) != masks.shape[1]:
                raise ValueError("allowed_actions() must return one boolean for each action.")
            continue

        action, observation = env.compiled_action, observations[index]
        _put(actions[index], action.reshape(action.size), 0)
        reward, terminated, truncated = _outcome(env.step_state(state, action[()], rng))
        check_step(state, reward)
        check_observation(observation, _put(env.observe(state), observation, 0), size, limits)
        totals[0] += reward
        totals[1] += 1
        ending = TERMINATED if terminated else TRUNCATED if truncated or totals[1] >= env.compiled_limit else GOES_ON
        outcomes[index, REWARD], outcomes[index, ENDING] = reward, ending
        if ending != GOES_ON:
            outcomes[index, RETURN], outcomes[index, LENGTH] = totals[0], totals[1]
            _put(observation, last_observations[index], 0)
            totals[0] = totals[1] = 0
            for j in range(len(state)):
                state[j] = 0
            env.reset_state(state, rng)
            check_observation(observation, _put(env.observe(state), observation, 0), size, limits)
    current[0] = -1


def _put(value: Any, row: np.ndarray, start: int) -> int:
    """Write a number, or all those in a tuple, list or array, as far as ``row`` reaches. Return where they end."""
    raise NotImplementedError


@overload(_put, strict=False)
def _put_for(value: Any, row: Any, start: Any) -> Any:
    def put_number(value: Any, row: np.ndarray, start: int) -> int:
        if start < len(row):
            row[start] = value
        return start + 1

    def put_array(value: Any, row: np.ndarray, start: int) -> int:
        if start + value.size <= len(row):
            for j, number in enumerate(value.flat):
                row[start + j] = number
        return start + value.size

    def put_each(value: Any, row: np.ndarray, start: int) -> int:
        for member in value:
            start = _put(member, row, start)
        return start

    def put_mixed(value: Any, row: np.ndarray, start: int) -> int:
        return _put(value[1:], row, _put(value[0], row, start))

    if isinstance(value, types.Number | types.Boolean):
        return put_number
    if isinstance(value, types.Array):
        return put_array
    if isinstance(value, types.BaseTuple) and len(value) == 0:
        return lambda value, row, start: start
    if isinstance(value, types.List | types.UniTuple):
        return put_each
    if isinstance(value, types.Tuple):
        return put_mixed
    raise TypingError(f"observe() and allowed_actions() must return a number, tuple, list or array, not {value}.")


def _outcome(returned: Any) -> tuple[float, bool, bool]:
    """The reward, ``terminated`` and ``truncated``, from what ``step_state`` returned."""
    raise NotImplementedError


@overload(_outcome, strict=False)
def _outcome_for(returned: Any) -> Any:
    is_tuple = isinstance(returned, types.BaseTuple)
    if not (
        is_tuple and len(returned) in (2, 3) and all(isinstance(x, types.Number | types.Boolean) for x in returned)
    ):
        raise TypingError(f"step_state() must return `reward, terminated` on every path, not {returned}.")
    if len(returned) == 2:
        return lambda returned: (np.float64(returned[0]), bool(returned[1]), False)
    return lambda returned: (np.float64(returned[0]), bool(returned[1]), bool(returned[2]))
