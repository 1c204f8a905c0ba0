"""A batch of compiled environments as an SB3 ``VecEnv``."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_a2c_variants.common.kernels import COMPILES
from sb3_a2c_variants.envs.compiled.batch import Batch
from sb3_a2c_variants.envs.compiled.env import CompiledEnv
from sb3_a2c_variants.envs.compiled.ports import as_compiled, is_compilable
from sb3_a2c_variants.envs.compiled.stepping import ENDING, REWARD, TRUNCATED, fill_masks, step_copies


class CompiledVecEnv(DummyVecEnv):
    """
    Steps all its copies in one compiled call: ``make_vec_env(MyEnv, 8, vec_env_cls=CompiledVecEnv)``.

    It reports episodes as a ``Monitor`` does. ``envs`` holds the copies, whose attributes may be set at any time.

    :param env_fns: Each makes a :class:`CompiledEnv`, or one of Gymnasium's environments that has a built-in port.
    """

    envs: list[CompiledEnv]  # type: ignore[assignment]

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        super().__init__([partial(_made, each) for each in env_fns])
        self.t_start = time.time()
        self._batch = Batch(self.envs) if COMPILES else None

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing to a copy."""
        return vars(self) | {"_batch": None}

    @property
    def batch(self) -> Batch:
        """The copies as they are now, for compiled code."""
        batch = self._batch
        if batch is None or not batch.is_current() or batch.envs != self.envs:
            batch = self._batch = Batch(self.envs)
        return batch

    def refresh(self) -> None:
        """Read the copies and their code again before the next step, as ``learn()`` does when it starts."""
        self._batch = None

    def reset(self) -> VecEnvObs:
        observations, batch = super().reset(), self._batch
        if batch is not None and not (batch.is_current() and batch.has_same_code()):
            self.refresh()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        return self.step_located(self.actions, "environment {}".format)

    def step_located(self, actions: np.ndarray, locate: Callable[[int], str]) -> VecEnvStepReturn:
        """``step``, with a function that names a copy for an error. No later step writes to the results."""
        if not COMPILES:
            return self._step_uncompiled(actions)
        batch = self.batch
        copies, space = batch.copies, self.observation_space
        copies.actions[:] = np.asarray(actions).reshape(copies.actions.shape)
        try:
            step_copies(copies)
        except Exception as error:
            raise batch.explained(error, locate) from None
        observations, dones = self.as_observations(copies.observations), copies.outcomes[:, ENDING] != 0
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in self.envs]
        for index in dones.nonzero()[0].tolist():
            _, ending, total, length = copies.outcomes[index].tolist()
            infos[index] = {
                "TimeLimit.truncated": ending == TRUNCATED,
                "terminal_observation": copies.last_observations[index].astype(space.dtype).reshape(space.shape)[()],
                "episode": self.episode_info(total, length),
            }
        # Callbacks read these of a DummyVecEnv.
        self.buf_obs[None][:], self.buf_rews[:] = observations, copies.outcomes[:, REWARD]  # type: ignore[index]
        self.buf_dones[:], self.buf_infos, self.actions = dones, infos, actions
        return observations, self.buf_rews.copy(), dones, infos

    def as_observations(self, rows: np.ndarray) -> np.ndarray:
        """Flat rows of numbers as a batch from the observation space."""
        return rows.astype(self.observation_space.dtype).reshape(len(rows), *self.observation_space.shape)  # type: ignore[misc]

    def episode_info(self, total: float, length: float) -> dict[str, float]:
        """As ``Monitor`` reports an episode that has just ended."""
        return {"r": total, "l": int(length), "t": time.time() - self.t_start}

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if not (COMPILES and method_name == "action_masks" and indices is None and self._has_plain_masks()):
            return super().env_method(method_name, *args, indices=indices, **kwargs)
        batch = self.batch
        try:
            fill_masks(batch.copies)
        except Exception as error:
            raise batch.explained(error) from None
        return list(batch.copies.masks.copy())

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _has_plain_masks(self) -> bool:
        return type(self.envs[0]).allowed_actions is not CompiledEnv.allowed_actions

    def _step_uncompiled(self, actions: np.ndarray) -> VecEnvStepReturn:
        """Under ``NUMBA_DISABLE_JIT=1``."""
        self.actions, before = actions, [env.episode_totals.tolist() for env in self.envs]
        observations, rewards, dones, infos = super().step_wait()
        for index in dones.nonzero()[0].tolist():
            infos[index]["episode"] = self.episode_info(before[index][0] + float(rewards[index]), before[index][1] + 1)
        return observations, rewards, dones, infos


def compiled_if_possible(env_fns: list[Callable[[], gym.Env]]) -> DummyVecEnv:
    """A ``CompiledVecEnv`` of a user's ``CompiledEnv``, if that would skip nothing. Otherwise a ``DummyVecEnv``."""
    envs = [make() for make in env_fns]
    kind = CompiledVecEnv if all(map(is_compilable, envs)) else DummyVecEnv
    return kind([partial(envs.__getitem__, index) for index in range(len(envs))])


def _made(make: Callable[[], gym.Env]) -> CompiledEnv:
    return as_compiled(make())
