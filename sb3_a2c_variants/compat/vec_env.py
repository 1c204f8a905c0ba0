"""The insides of SB3's ``VecEnv``s and of Gymnasium's ``AsyncVectorEnv``."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, async_vector_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

_STEP_AND_RESET = ("step", "step_async", "step_wait", "reset")

# The methods that a shortcut does the work of. If one is changed or gone, the class runs its own code.
SKIPPED_METHODS: dict[type, tuple[str, ...]] = {
    DummyVecEnv: (*_STEP_AND_RESET, "_save_obs", "_obs_from_buf", "_reset_seeds", "_reset_options"),
    VecNormalize: (*_STEP_AND_RESET, "normalize_obs", "_normalize_obs", "normalize_reward", "_update_reward"),
    RunningMeanStd: ("update", "update_from_moments"),
    VecFrameStack: _STEP_AND_RESET,
    StackedObservations: ("update",),
    VecMonitor: _STEP_AND_RESET,
    VecTransposeImage: _STEP_AND_RESET,
}

# The attribute in which an AsyncVectorEnv notes the reply that it waits for.
ASYNC_STATE = "_state"


def take_reset_arguments(env: VecEnv) -> list[dict[str, Any]]:
    """For each environment, what ``seed()`` and ``set_options()`` have left for the next reset alone."""
    pending = zip(env._seeds, env._options, strict=True)
    arguments = [{"seed": seed} | ({"options": options} if options else {}) for seed, options in pending]
    env._reset_seeds()
    env._reset_options()
    return arguments


def awaits_a_seed(env: VecEnv) -> bool:
    """Whether it keeps seeds as SB3's own do, and has been given none for its next reset."""
    return vars(env).get("_seeds", [0])[0] is None


def drain_pipes(env: SubprocVecEnv | AsyncVectorEnv) -> None:
    """Ask each process for a space, and read up to that answer. Raises ``EOFError`` if a process has ended."""
    command: tuple[str, Any]
    if isinstance(env, SubprocVecEnv):
        pipes, command = vars(env).get("remotes", ()), ("get_spaces", None)
        env.waiting = False
    elif hasattr(env, ASYNC_STATE) and hasattr(async_vector_env, "AsyncState"):
        pipes, command = vars(env).get("parent_pipes", ()), ("_call", ("action_space", (), {}))
        setattr(env, ASYNC_STATE, async_vector_env.AsyncState.DEFAULT)
    else:
        return
    if None in pipes:
        raise EOFError
    for pipe in pipes:
        pipe.send(command)
        while not (isinstance(reply := pipe.recv(), tuple) and isinstance(reply[0], gym.Space)):
            pass
