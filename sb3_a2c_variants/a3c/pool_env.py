"""The environments that live inside the workers, as the caller sees them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_a2c_variants.a3c.environments import take_apart
from sb3_a2c_variants.a3c.messages import Call
from sb3_a2c_variants.a3c.pool import WorkerPool
from sb3_a2c_variants.a3c.recording import Unavailable
from sb3_a2c_variants.common.spaces import concatenate
from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.envs.layers import layers


class PoolEnv(VecEnv):
    """Attributes and methods can be reached at any time; it can be stepped between calls of ``learn()``."""

    def __init__(self, pool: WorkerPool) -> None:
        pool.start()
        self.pool = pool
        super().__init__(pool.env_ranges[-1].stop, pool.first.observation_space, pool.first.action_space)

    def reset(self) -> Any:
        if self._seeds[0] is not None:
            self._call_each("seed", [self._seeds[envs.start] for envs in self.pool.env_ranges])
        if any(self._options):
            self._call_each("set_options", [self._options[envs.start : envs.stop] for envs in self.pool.env_ranges])
        self._reset_seeds()
        self._reset_options()
        return concatenate(self._call_all("reset"))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        steps = self._call_each("step", [self._actions[envs.start : envs.stop] for envs in self.pool.env_ranges])
        observations, rewards, dones, infos = zip(*steps, strict=True)
        return concatenate(list(observations)), np.concatenate(rewards), np.concatenate(dones), [*chain(*infos)]

    def close(self) -> None:
        self.pool.shut_down()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [*chain(*self._call_all("get_images"))]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_all("has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call_envs("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        pool, wanted = self.pool, self._wanted(indices)
        self._call_envs("set_attr", wanted, attr_name, value)
        if not isinstance(pool.env, VecEnv):
            pool.assigned.update({(attr_name, index): value for index in wanted})
        elif pool.in_processes:  # The next copies are made from these.
            DummyVecEnv.set_attr(pool.env, attr_name, value, wanted)  # type: ignore[arg-type]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._call_envs("env_method", indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_envs("env_is_wrapped", indices, wrapper_class)

    def _wanted(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _call_all(self, method: str, *args: Any) -> list[Any]:
        return self.pool.call(dict.fromkeys(range(self.pool.size), Call(method, args)))

    def _call_each(self, method: str, arguments: list[Any]) -> list[Any]:
        return self.pool.call({worker: Call(method, (each,)) for worker, each in enumerate(arguments)})

    def _call_envs(self, method: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        wanted, asked, calls = self._wanted(indices), [], {}
        notes = method == "env_method" and bool(self.pool.shares.originals)
        for worker, envs in enumerate(self.pool.env_ranges):
            if own := [index for index in wanted if index in envs]:
                asked += own
                calls[worker] = Call(method, args, kwargs | {"indices": [index - envs.start for index in own]}, notes)
        answers = dict(zip(asked, chain(*filter(None, self.pool.call(calls))), strict=False))
        return [answers.get(index) for index in wanted]


# The workers step parts or copies of these, and never the caller's object. So these attributes of it would be stale.
STEPPED_ELSEWHERE: dict[type, tuple[str, ...]] = {
    DummyVecEnv: ("buf_obs", "buf_rews", "buf_dones", "buf_infos", "actions", "reset_infos"),
    SubprocVecEnv: ("reset_infos",),
    PoolEnv: ("reset_infos",),
    VecNormalize: ("returns",),
    VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
    VecFrameStack: ("stacked_obs",),
}
STEPPED_ELSEWHERE[CompiledVecEnv] = STEPPED_ELSEWHERE[DummyVecEnv]


@contextmanager
def reached_through(pool: WorkerPool) -> Iterator[None]:
    """While they run, only the workers touch the user's environments, and a process has the only true copy."""
    workers, env = PoolEnv(pool), pool.env

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return (getattr(workers, name) if pool.workers else partial(getattr(type(env), name), env))(*args, **kwargs)

    methods = ("get_attr", "set_attr", "has_attr", "env_method", "env_is_wrapped", "get_images")
    with _replaced(env, {name: partial(call, name) for name in methods}):
        yield


@contextmanager
def in_training(pool: WorkerPool, env: VecEnv) -> Iterator[None]:
    """Have whatever would disturb the workers, or read a stale value from ``env``, raise an error."""

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("The workers are training on these environments. Make another one to evaluate on.")

    base, wrappers = take_apart(env)
    with ExitStack() as undo:
        for layer in layers(env)[: len(wrappers)]:
            undo.enter_context(_replaced(layer, _unavailable(STEPPED_ELSEWHERE.get(type(layer), ()))))
        if not pool.shares.is_whole:
            names = STEPPED_ELSEWHERE[type(base)] + (("envs",) if pool.in_processes and base is pool.env else ())
            undo.enter_context(_replaced(base, _unavailable(names) | {"reset": refuse, "step_async": refuse}))
        yield


def _unavailable(names: Iterable[str]) -> dict[str, Any]:
    remedy = "Use the callback's locals, or the environment's get_attr() and set_attr()."
    return {name: Unavailable(f"training_env.{name}", remedy) for name in names}


@contextmanager
def _replaced(env: VecEnv, attributes: dict[str, Any]) -> Iterator[None]:
    earlier = {name: vars(env)[name] for name in attributes if name in vars(env)}
    vars(env).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(env, name)
        vars(env).update(earlier)
