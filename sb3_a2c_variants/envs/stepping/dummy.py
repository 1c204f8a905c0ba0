"""``DummyVecEnv``'s step and reset, without its deep copies."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_a2c_variants.common.kernels import all_finite, lean_kernel
from sb3_a2c_variants.common.spaces import Observations, is_finite
from sb3_a2c_variants.compat.vec_env import take_reset_arguments
from sb3_a2c_variants.envs.checks import Checks, Step, storable_part

IMMUTABLE = (float, int, str, np.generic, type(None))


class DummyShortcut:
    """
    Unlike SB3's code, it refuses a wrong shape and copies an episode's last observation before the reset.

    It fills ``buf_obs``, ``buf_rews``, ``buf_dones`` and ``buf_infos`` as SB3 does, since callbacks read them.
    """

    def __init__(self, env: DummyVecEnv, checks: Checks) -> None:
        self._env, self._checks = env, checks
        batch: Any = env.buf_obs.get(None)  # type: ignore[call-overload]
        self._shape = None if batch is None else batch.shape[1:]
        self._scalars = (int, np.integer) if self._shape == () else ()
        self._is_float32 = batch is not None and batch.dtype == np.float32
        self._is_integer = batch is not None and batch.dtype.kind != "f"

    def step(self, actions: np.ndarray) -> Step:
        vec_env, shape, scalars, is_integer = self._env, self._shape, self._scalars, self._is_integer
        batch: Any = vec_env.buf_obs.get(None)  # type: ignore[call-overload]
        rewards, dones, kept_infos, infos = vec_env.buf_rews, vec_env.buf_dones, vec_env.buf_infos, []
        some_ended = False
        vec_env.actions = actions
        dones.fill(False)
        for index, env in enumerate(vec_env.envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            kept_infos[index] = info = _copied(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index] = some_ended = True
                last = _copied(observation)
                # Wrappers will change the last observation in the info that is passed on.
                kept_infos[index] = {**info, "terminal_observation": last}
                info["terminal_observation"] = _copied(last)
                observation, vec_env.reset_infos[index] = env.reset()
            infos.append(info)
            if (
                type(observation) is np.ndarray
                and observation.shape == shape
                and (not is_integer or observation.dtype.kind != "f")
            ) or isinstance(observation, scalars):
                batch[index] = observation
            else:
                self._save(index, observation)
        step = self._observations() if batch is None else batch.copy(), rewards.copy(), dones.copy(), infos
        if self._is_float32:
            is_sound = _both_finite(batch.ravel(), rewards)
        else:
            is_sound = all_finite(rewards) and (is_integer or all(map(is_finite, vec_env.buf_obs.values())))
        return self._checks.step(step) if some_ended or not is_sound else step

    def reset(self) -> Observations:
        for index, arguments in enumerate(take_reset_arguments(self._env)):
            observation, self._env.reset_infos[index] = self._env.envs[index].reset(**arguments)
            self._save(index, observation)
        return self._checks.observations(self._observations())

    def _observations(self) -> Observations:
        batches: dict[Any, np.ndarray] = {key: batch.copy() for key, batch in self._env.buf_obs.items()}
        return batches.get(None, batches)

    def _save(self, index: int, observation: Any) -> None:
        for key, batch in self._env.buf_obs.items():
            part = observation.get(key) if type(observation) is dict else None
            if not (type(part) is np.ndarray and part.dtype is batch.dtype and part.shape == batch.shape[1:]):
                where = partial(self._checks.locate, index)
                part = storable_part(observation, key, batch.shape[1:], batch.dtype, where)
            batch[index] = part


def _copied(value: Any) -> Any:
    """``deepcopy``, several times as fast for what environments usually return."""
    if type(value) is dict:
        return {key: part if isinstance(part, IMMUTABLE) else _copied(part) for key, part in value.items()}
    return value.copy() if type(value) is np.ndarray and value.dtype != object else deepcopy(value)


@lean_kernel
def _both_finite(observations: np.ndarray, rewards: np.ndarray) -> bool:
    return all_finite(observations) and all_finite(rewards)
