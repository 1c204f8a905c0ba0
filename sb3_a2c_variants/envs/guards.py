"""
Guards on single environments, for where a library's own loop steps them.

Those loops keep an episode's last observation uncopied while they reset, so an environment that reuses its array
overwrites it. Some also broadcast an observation of the wrong shape.
"""

import signal
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.envs.checks import storable_part
from sb3_a2c_variants.envs.compiled import CompiledVecEnv
from sb3_a2c_variants.envs.remote import ProcessesEnded, call_on_each, lower_shield, raise_shield


class Guards:
    """The guards on the environments of one ``DummyVecEnv`` or ``SubprocVecEnv``. Any other ``VecEnv`` gets none."""

    def __init__(self) -> None:
        self._base: VecEnv | None = None
        self._undo: list[Callable[[], Any]] = []

    def are_on(self) -> bool:
        return self._base is not None

    def put_on(self, base: VecEnv) -> None:
        if base is self._base:
            return
        self.remove()
        if isinstance(base, DummyVecEnv) and not isinstance(base, CompiledVecEnv):
            for index, env in enumerate(base.envs):
                _guard(env, index)
                self._undo.append(partial(_unguard, env))
        elif isinstance(base, SubprocVecEnv):
            # It stacks observations without broadcasting, and an error in one of its processes would be lost.
            call_on_each(base, _guard_process, [None] * base.num_envs)
            self._undo.append(partial(call_on_each, base, _unguard_process))
        self._base = base

    def note_interruption(self) -> None:
        """A process may be stuck in its step, so nothing more is sent to it before the next :meth:`put_on`."""
        if isinstance(self._base, SubprocVecEnv):
            self._base, self._undo = None, []

    def remove(self) -> None:
        self._base = None
        while self._undo:
            with suppress(ProcessesEnded):
                self._undo.pop()()


def guard_for_good(env: AsyncVectorEnv) -> None:
    """For a vector environment that an adapter has taken over."""
    call_on_each(env, _guard_process, range(env.num_envs))


class _Guard:
    """
    Stands in for ``step`` or ``reset`` among an environment's attributes.

    :param index: The environment's place in its batch, for errors. ``None``: do not check its observations.
    """

    def __init__(self, env: gym.Env, method: str, index: int | None) -> None:
        self.earlier = vars(env).get(method)
        self._env, self._method, self._index = env, method, index
        arrays = {} if index is None else parts(env.observation_space)
        self._parts = [(key, part.shape, part.dtype) for key, part in arrays.items() if part.shape is not None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        env, earlier = self._env, self.earlier
        result = earlier(*args, **kwargs) if earlier else getattr(type(env), self._method)(env, *args, **kwargs)
        if self._method == "reset":
            observation, _ = result
            self._check(observation)
            return result
        observation, reward, terminated, truncated, info = result
        if not terminated:
            self._check(observation)
        if terminated or truncated:
            observation = deepcopy(observation)
        return observation, reward, terminated, truncated, dict(info or {})

    def _check(self, observation: Any) -> None:
        for key, shape, dtype in self._parts:
            if not (type(observation) is np.ndarray and observation.shape == shape and observation.dtype is dtype):
                storable_part(observation, key, shape, dtype, lambda: f"environment {self._index}")


def _guard(env: gym.Env, index: int | None) -> None:
    for method in ("step", "reset"):
        if not isinstance(vars(env).get(method), _Guard):
            setattr(env, method, _Guard(env, method, index))


def _unguard(env: gym.Env) -> None:
    for method in ("step", "reset"):
        if isinstance(guard := vars(env).get(method), _Guard):
            delattr(env, method)
            if guard.earlier is not None:
                setattr(env, method, guard.earlier)


def _guard_process(env: gym.Env, index: int | None) -> None:
    _guard(env, index)
    # A terminal sends Ctrl-C to every process. Only the learner is to stop, so that it can train on.
    raise_shield(env, [signal.SIGINT])


def _unguard_process(env: gym.Env) -> None:
    _unguard(env)
    lower_shield(env, [signal.SIGINT])
