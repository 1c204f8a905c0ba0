"""A Gymnasium vector environment as an SB3 ``VecEnv``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_a2c_variants.envs.vector.attributes import AttributeAccess
from sb3_a2c_variants.envs.vector.infos import Info, StepInfos, info_of
from sb3_a2c_variants.envs.vector.layers import split_layers
from sb3_a2c_variants.envs.vector.pools import EnvpoolSource
from sb3_a2c_variants.envs.vector.source import SAME_STEP_FORM

_FINAL_KEYS = {"final_obs", "_final_obs", "final_info", "_final_info"}


def is_vector_env(env: object) -> bool:
    """Whether ``env`` is for :class:`VectorEnvAdapter`: a Gymnasium ``VectorEnv`` or an envpool pool."""
    return isinstance(env, VectorEnv) or EnvpoolSource.fits(env)


def _copy(space: Any, observations: Any, rows: Any = ...) -> Any:
    """Some rows of a batch of observations, in new arrays of the space's types."""
    if isinstance(observations, dict):
        return {key: _copy(part, observations[key], rows) for key, part in space.items()}
    if isinstance(observations, tuple):
        return tuple(_copy(part, values, rows) for part, values in zip(space, observations, strict=True))
    return np.array(np.asarray(observations)[rows], dtype=space.dtype, order="C")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return _equal(tuple(first.values()), tuple(second.values()))
    if isinstance(first, tuple):
        return all(map(_equal, first, second))
    # By bytes, so that a NaN is left for the learner to report.
    return first.tobytes() == second.tobytes()


class VectorEnvAdapter(AttributeAccess):
    """
    A Gymnasium ``VectorEnv``, in any autoreset mode, that behaves as SB3 expects.

    The step that ends an episode returns the first observation of the next. The last one is in
    ``infos[i]["terminal_observation"]``, beside ``"TimeLimit.truncated"`` and ``Monitor``'s ``"episode"``.

    :param vector_env: from ``gymnasium.make_vec``, ale-py or ``envpool.make_gymnasium``, with or without wrappers
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        if not is_vector_env(vector_env):
            raise TypeError(f"Expected a Gymnasium VectorEnv or an envpool pool, not {type(vector_env).__name__}.")
        self._wrappers, self._source = split_layers(vector_env)
        self._top = self._wrappers[0] if self._wrappers else self._source
        super().__init__(self._top.num_envs, self._top.single_observation_space, self._top.single_action_space)
        self._action_dtype = self.action_space.dtype
        resets_itself = any(type(wrapper).reset.__module__ != VectorWrapper.__module__ for wrapper in self._wrappers)
        self._check_restarts = not self._source.same_step and (resets_itself or not self._source.trusted)
        if self._check_restarts:
            self._try_restart()

    @property
    def vector_env(self) -> VectorEnv:
        """The environment that is being stepped."""
        return self._wrappers[0] if self._wrappers else self._source.env

    @property
    def outermost(self) -> VectorWrapper:
        """The first of the layers that a step goes through. They end with the adapter's own, then the environment."""
        return self._top

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if not all(data_equivalence(options, other) for other in self._options):
            raise ValueError("A vector environment takes one set of reset options: give set_options one dictionary.")
        # Gymnasium gives environment i the seed + i, as SB3 does.
        seed = self._seeds[0]
        observations, infos = self._top.reset(seed=None if seed is None else int(seed), options=options or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info_of(infos, index) for index in range(self.num_envs)]
        return _copy(self.observation_space, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions, self._action_dtype)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, batch = self._top.step(self._actions)
        observations = _copy(self.observation_space, observations)
        rewards = np.array(rewards, np.float32)
        dones = np.logical_or(terminated, truncated)
        finished = dones.nonzero()[0].tolist()
        if not finished:
            return observations, rewards, dones, StepInfos(batch, self.num_envs)  # type: ignore[return-value]

        if self._source.same_step:
            infos = self._read_finals(batch, finished)
        else:
            infos = StepInfos(batch, self.num_envs)
            for index in finished:
                infos[index]["terminal_observation"] = _copy(self.observation_space, observations, index)
        for index in finished:
            info = infos[index]
            info["TimeLimit.truncated"] = not terminated[index]
            episode = self._source.end_episode(index, info)
            info.pop("episode", None)
            if episode is not None:
                info["episode"] = episode
        if not self._source.same_step:
            observations = self._restart(observations, dones, finished)
        return observations, rewards, dones, infos  # type: ignore[return-value]

    def _read_finals(self, batch: Info, finished: list[int]) -> StepInfos:
        """The infos of an environment that has reset itself and set the ended episodes' last values aside."""
        if "final_obs" not in batch:
            raise ValueError(
                f'{self.vector_env} declares same-step autoreset but ended an episode with no infos["final_obs"]. '
                "Return the last observations there, or declare the mode that it really has."
            )
        infos = StepInfos({key: value for key, value in batch.items() if key not in _FINAL_KEYS}, self.num_envs)
        finals = batch["final_obs"]
        for index in finished:
            self.reset_infos[index] = infos[index].copy()
            del self.reset_infos[index]["TimeLimit.truncated"]
            if "final_info" in batch:
                infos[index] = info_of(batch["final_info"], index)
            if isinstance(finals, dict | tuple):
                infos[index]["terminal_observation"] = _copy(self.observation_space, finals, index)
            else:
                infos[index]["terminal_observation"] = _copy(self.observation_space, finals[index])
        return infos

    def _restart(self, observations: Any, mask: np.ndarray, finished: list[int]) -> VecEnvObs:
        """Reset the finished environments now, so that their next step is a real one."""
        restarted, infos = self._top.reset(options={"reset_mask": mask.copy()})
        space = self.observation_space
        if self._check_restarts and not _equal(_copy(space, observations, ~mask), _copy(space, restarted, ~mask)):
            raise ValueError(
                f'{self.vector_env} changed environments that options["reset_mask"] did not select, so finished ones '
                f"cannot be reset alone. Make it and its wrappers honour the mask, or use {SAME_STEP_FORM}."
            )
        for index in finished:
            self.reset_infos[index] = info_of(infos, index)
        return _copy(space, restarted)

    def _try_restart(self) -> None:
        """Meet an environment that ignores ``reset_mask`` now, rather than at the first episode's end."""
        observations = self.reset()
        # A step shows it even if every episode starts alike, but a random action may be a forbidden one.
        if not self.has_attr("action_masks"):
            observations, *_ = self.step(np.array([self.action_space.sample() for _ in range(self.num_envs)]))
        self._restart(observations, np.arange(self.num_envs) == 0, [0])

    def close(self) -> None:
        self._top.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._top.render())  # type: ignore[arg-type]
