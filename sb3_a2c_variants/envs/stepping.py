"""
Stepping a user's ``VecEnv`` with checks, and without the deep copies that SB3 makes at every step.

The user's objects stay in place and hold all the state. Only the way through them is ours.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import Observations, parts
from sb3_a2c_variants.envs import normalizing, stacking
from sb3_a2c_variants.envs.checks import Checks, Locate, Step, all_finite, fitted
from sb3_a2c_variants.envs.remote import call_on_each, keep_last_observations

IMMUTABLE = (float, int, str, np.generic, type(None))


class Stepper:
    """Gives what ``env.reset()`` and ``env.step()`` give, checked. Rewards are float32 and dones boolean."""

    def __init__(self, env: VecEnv, locate: Locate) -> None:
        self.env, self._locate = env, locate
        self._step_wait, self.reset = self._ways_through(env, checked=True)
        self._step_async = env.step_async
        self._checks_after_own_step = Checks(env, locate) if overridden(env, VecEnv, "step") else None

    def step(self, actions: np.ndarray) -> Step:
        if self._checks_after_own_step:
            result = _diverted(partial(self.env.step, actions), self.env, "step_wait", self._step_wait)
            return self._checks_after_own_step.step(result)
        self._step_async(actions)
        return self._step_wait()

    def _ways_through(self, env: VecEnv, checked: bool) -> tuple[Callable[[], Step], Callable[[], Observations]]:
        """Our ``step_wait`` and ``reset`` for this layer and those under it."""
        step_wait, reset = env.step_wait, env.reset
        if isinstance(env, VecEnvWrapper):
            # One NaN would spread through the statistics to every environment, so the check must come before them.
            inner_step_wait, inner_reset = self._ways_through(env.venv, checked=isinstance(env, VecNormalize))
            reset = partial(_diverted, reset, env.venv, "reset", inner_reset)
            if isinstance(env, VecNormalize):
                step_wait, reset = (partial(normalizing.in_float64, env, each) for each in (step_wait, reset))
                if normalizing.is_plain(env):
                    return partial(_applied, normalizing.normalize, env, inner_step_wait), reset
            if isinstance(env, VecFrameStack) and stacking.is_plain(env):
                step_wait = partial(_applied, stacking.stack, env, inner_step_wait)
            else:
                step_wait = partial(_diverted, step_wait, env.venv, "step_wait", inner_step_wait)
        elif isinstance(env, DummyVecEnv) and not overridden(
            env, DummyVecEnv, "step_wait", "_save_obs", "_obs_from_buf"
        ):
            loop = _DummyLoop(env, self._locate, checked)
            return loop.step_wait, loop.reset
        elif isinstance(env, DummyVecEnv | SubprocVecEnv):
            call_on_each(env, keep_last_observations)
        if not checked:
            return step_wait, reset
        checks = Checks(env, self._locate)
        return lambda: checks.step(step_wait()), lambda: checks.observations(reset())


class _DummyLoop:
    """``DummyVecEnv.step_wait``, but it refuses a wrong shape, and copies a last observation before the reset."""

    def __init__(self, env: DummyVecEnv, locate: Locate, checked: bool) -> None:
        self._env, self._locate, self._stock_reset = env, locate, env.reset
        self._checks = Checks(env, locate) if checked else None
        self._parts = parts(env.observation_space)
        self._shapes = {key: part.shape for key, part in self._parts.items()}
        self._shape: Any = self._shapes.get(None)
        self._is_dict, self._is_float32 = self._shape is None, env.observation_space.dtype == np.float32
        is_integer = not self._is_dict and self._parts[None].dtype.kind in "iub"
        self._has_quick_check = self._is_float32 or is_integer
        self._scalars = (int, np.integer) if self._shape == () else ()
        # Copying is the quickest way to a small new array.
        self._no_rewards, self._no_dones = np.zeros(env.num_envs, np.float32), np.zeros(env.num_envs, bool)
        if self._is_dict:
            self._empty_batch: Callable[[], Observations] = self._empty_dict
        else:
            self._empty_batch = partial(np.empty, (env.num_envs, *self._shapes[None]), env.observation_space.dtype)

    def step_wait(self) -> Step:
        vec_env, shape, observations, infos = self._env, self._shape, self._empty_batch(), []
        actions, scalars, needs_full_check = vec_env.actions, self._scalars, not self._has_quick_check
        rewards, dones = self._no_rewards.copy(), self._no_dones.copy()
        for index, env in enumerate(vec_env.envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            info = _copied(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index] = needs_full_check = True
                info["terminal_observation"] = _copied(observation)
                observation, vec_env.reset_infos[index] = env.reset()
            infos.append(info)
            if (type(observation) is np.ndarray and observation.shape == shape) or isinstance(observation, scalars):
                observations[index] = observation
            else:
                self._save(observations if self._is_dict else {None: observations}, index, observation)
        floats = observations.ravel() if self._is_float32 else rewards  # Integers need no check.
        if self._checks and (needs_full_check or not _both_finite(floats, rewards)):
            return self._checks.step((observations, rewards, dones, infos))
        return observations, rewards, dones, infos

    def reset(self) -> Observations:
        observations = _diverted(self._stock_reset, self._env, "_save_obs", partial(self._save, self._env.buf_obs))
        return self._checks.observations(observations) if self._checks else observations

    def _empty_dict(self) -> Observations:
        return {key: np.empty((self._env.num_envs, *part.shape), part.dtype) for key, part in self._parts.items()}

    def _save(self, batches: Any, index: int, observation: Any) -> None:
        for key, shape in self._shapes.items():
            array = np.asarray(observation if key is None else observation[key])
            batches[key][index] = array if array.shape == shape else fitted(array, shape, lambda: self._locate(index))


def _copied(value: Any) -> Any:
    """``deepcopy``, several times as fast for what environments usually return."""
    if type(value) is dict:
        return {key: part if isinstance(part, IMMUTABLE) else _copied(part) for key, part in value.items()}
    return value.copy() if type(value) is np.ndarray and value.dtype != object else deepcopy(value)


@lean_kernel
def _both_finite(observations: np.ndarray, rewards: np.ndarray) -> bool:
    return all_finite(observations) and all_finite(rewards)


def _applied(work: Callable[[Any, Step], Step], wrapper: VecEnvWrapper, inner_step_wait: Callable[[], Step]) -> Step:
    return work(wrapper, inner_step_wait())


def _diverted(call: Callable[[], Any], env: VecEnv, method: str, replacement: Callable[..., Any]) -> Any:
    """Make ``call`` with a method of ``env`` replaced, for no longer than it lasts."""
    namespace = vars(env)
    earlier = namespace.get(method)
    namespace[method] = replacement
    try:
        return call()
    finally:
        if earlier is None:
            del namespace[method]
        else:
            namespace[method] = earlier
