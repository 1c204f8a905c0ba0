"""Stepping a ``VecEnv`` by its own methods, with checks on what comes out."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import EnvironmentFault
from sb3_a2c_variants.common.spaces import Observations, map_parts
from sb3_a2c_variants.envs.checks import Checks, Step
from sb3_a2c_variants.envs.guards import Guards
from sb3_a2c_variants.envs.statistics import normalizers, running_statistics


class OwnCode:
    """
    A ``VecNormalize`` in here sees a NaN before any check can, so its statistics are put back afterwards.

    :param is_outermost: SB3 calls ``step`` on the outermost layer alone, and its two halves on those below.
    """

    def __init__(self, env: VecEnv, checks: Checks, guards: Guards, is_outermost: bool) -> None:
        self._env, self._checks, self._guards, self._is_outermost = env, checks, guards, is_outermost
        self._normalizers = normalizers(env)
        self._statistics = [
            each
            for wrapper in self._normalizers
            for each in running_statistics(wrapper).values()
            if isinstance(each, RunningMeanStd)
        ]

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, dones, infos = self._checks.step(self._call(self._step, actions))
        return map_parts(np.ndarray.copy, observations), rewards, dones.copy(), infos

    def reset(self) -> Observations:
        return map_parts(np.ndarray.copy, self._checks.observations(self._call(self._env.reset)))

    def _step(self, actions: np.ndarray) -> Step:
        if self._is_outermost:
            return self._env.step(actions)
        self._env.step_async(actions)
        return self._env.step_wait()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        before = [(np.copy(each.mean), np.copy(each.var), each.count) for each in self._statistics]
        try:
            result = method(*arguments)
        except BaseException:
            self._guards.note_interruption()
            raise
        if not all(np.isfinite(each.var).all() for each in self._statistics):
            for each, (mean, var, count) in zip(self._statistics, before, strict=True):
                each.mean, each.var, each.count = mean[()], var[()], count
            self._raise_fault()
        return result

    def _raise_fault(self) -> None:
        for wrapper in self._normalizers:
            wrapper.returns[:] = 0
        for wrapper in reversed(self._normalizers):
            checks = Checks(wrapper.venv, self._checks.locate)
            checks.observations(wrapper.get_original_obs())
            if len(rewards := wrapper.get_original_reward()):
                checks.rewards(rewards)
        raise EnvironmentFault(
            "An observation or a reward is so large that VecNormalize's statistics would overflow. Training stopped "
            "before it could change the weights. Bound what the environment returns."
        )
