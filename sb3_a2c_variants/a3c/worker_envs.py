"""The environments that live inside the workers, as one ``VecEnv`` for the caller."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_a2c_variants.a3c.team import Team
from sb3_a2c_variants.common.spaces import concatenate

# What a callback can ask of the training environment.
ENV_ACCESS = ("get_attr", "set_attr", "env_method", "env_is_wrapped", "get_images")


class WorkerEnvs(VecEnv):
    """Attributes and methods can be reached at any time; it can be stepped between calls of ``learn()``."""

    def __init__(self, team: Team) -> None:
        team.start()
        self.team = team
        super().__init__(team.env_ranges[-1].stop, team.first.observation_space, team.first.action_space)

    def reset(self) -> Any:
        if self._seeds[0] is not None:
            self._call_each("seed", [self._seeds[envs.start] for envs in self.team.env_ranges])
        self._call_each("set_options", [self._options[envs.start : envs.stop] for envs in self.team.env_ranges])
        self._reset_seeds()
        self._reset_options()
        return concatenate(self._call_all("reset"))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        steps = self._call_each("step", [self._actions[envs.start : envs.stop] for envs in self.team.env_ranges])
        observations, rewards, dones, infos = zip(*steps, strict=True)
        return concatenate(list(observations)), np.concatenate(rewards), np.concatenate(dones), _joined(infos)

    def close(self) -> None:
        self.team.shut_down()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return _joined(self._call_all("get_images"))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_all("has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call_envs("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call_envs("set_attr", indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._call_envs("env_method", indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_envs("env_is_wrapped", indices, wrapper_class)

    def _call_all(self, method: str, *args: Any) -> list[Any]:
        return self.team.call(method, dict.fromkeys(range(len(self.team.env_ranges)), (args, {})))

    def _call_each(self, method: str, arguments: list[Any]) -> list[Any]:
        return self.team.call(method, {worker: ((each,), {}) for worker, each in enumerate(arguments)})

    def _call_envs(self, method: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        wanted = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        ranges = self.team.env_ranges
        shares = {worker: own for worker, envs in enumerate(ranges) if (own := [i for i in wanted if i in envs])}
        calls = {w: (args, kwargs | {"indices": [i - ranges[w].start for i in own]}) for w, own in shares.items()}
        answers = self.team.call(method, calls)
        by_index = dict(zip(_joined(shares.values()), _joined(filter(None, answers)), strict=False))
        return [by_index.get(index) for index in wanted]


@contextmanager
def reached_through(team: Team, env: VecEnv) -> Iterator[None]:
    """While they run, only the workers touch the user's environments, and a process has the only true copy."""
    workers = WorkerEnvs(team)

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(workers, name) if team.handles else partial(getattr(type(env), name), env)
        return method(*args, **kwargs)

    with _replaced(env, {name: partial(call, name) for name in ENV_ACCESS}):
        yield


@contextmanager
def steps_refused(env: VecEnv) -> Iterator[None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("The workers are training on these environments. Make another one to evaluate on.")

    with _replaced(env, {"reset": refuse, "step_async": refuse}):
        yield


@contextmanager
def _replaced(env: VecEnv, methods: dict[str, Any]) -> Iterator[None]:
    vars(env).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(env, name)


def _joined(lists: Any) -> list[Any]:
    return [item for each in lists for item in each]
