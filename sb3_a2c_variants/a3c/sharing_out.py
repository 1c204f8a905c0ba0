"""
Every form of A3C's ``env``, as one maker of environments for each worker.

A ``VecEnv`` is taken apart into a base and the wrappers on it. Each worker gets a part of the base and its own
copies of the wrappers.
"""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.envs import is_vector_env

Wrapper = Callable[[VecEnv], VecEnv]
Maker = Callable[[], tuple[VecEnv, bool]]
"""Called inside a worker. Returns its environments, and whether they are the worker's to close."""

FUNCTION_FORM = (
    "Pass a function that makes each worker's environments instead: "
    'A3C("MlpPolicy", lambda: gymnasium.make("CartPole-v1"), n_workers=4). It may return a VecEnv or a VectorEnv.'
)


def take_apart(env: VecEnv) -> tuple[VecEnv, list[Wrapper]]:
    """What lies under the wrappers that can be copied, and a maker for each of those, the innermost first."""
    wrappers: list[Wrapper] = []
    while wrapper := _copier(env):
        wrappers.insert(0, wrapper)
        env = env.venv  # type: ignore[attr-defined]
    if (hidden := unwrap_vec_normalize(env)) is not None:
        raise ValueError(
            f"A3C's workers cannot share the statistics of {type(hidden).__name__} as part of {type(env).__name__}. "
            "Use SB3's own VecNormalize, and put it outside your wrappers."
        )
    return env, wrappers


def put_together(base: VecEnv, wrappers: list[Wrapper]) -> VecEnv:
    for wrap in wrappers:
        base = wrap(base)
    return base


def _copier(env: Any) -> Wrapper | None:
    if type(env) is VecNormalize:
        return partial(_normalized, cloudpickle.dumps(env))
    if type(env) is VecMonitor:
        return partial(VecMonitor, info_keywords=env.info_keywords)
    if type(env) is VecTransposeImage:
        return partial(VecTransposeImage, skip=env.skip)
    if type(env) is VecFrameStack:
        return partial(VecFrameStack, n_stack=env.stacked_obs.n_stack, channels_order=_channels_order(env.stacked_obs))
    return None


def _normalized(pattern: bytes, env: VecEnv) -> VecEnv:
    wrapper = cloudpickle.loads(pattern)
    wrapper.set_venv(env)
    return wrapper


def _channels_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _channels_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


def as_functions(env: Any, n_workers: int) -> list[Callable[[], Any]]:
    """An id, one environment or a function, as a function for each worker."""
    if isinstance(env, str):
        return [partial(_from_id, env, gym.registry.get(env))] * n_workers
    if isinstance(env, gym.Env):
        try:
            return [partial(deepcopy, deepcopy(env))] * n_workers
        except Exception as error:
            raise ValueError(f"{env} cannot be copied for each worker ({error}). {FUNCTION_FORM}") from error
    if not callable(env):
        raise TypeError(f"env={env!r} is not an id, an environment, a VecEnv or a function. {FUNCTION_FORM}")
    return [env] * n_workers


def _from_id(env_id: str, spec: EnvSpec | None) -> Any:
    if spec is not None:  # A worker's process may not have registered the id.
        gym.registry[env_id] = spec
    return maybe_make_env(env_id, 0)


def function_makers(functions: Sequence[Callable[[], Any]], n_workers: int) -> list[Maker]:
    if not functions or not all(map(callable, functions)):
        raise TypeError(f"A list for env must hold functions that make environments. {FUNCTION_FORM}")
    return [partial(_call_functions, functions[share]) for share in _shares(len(functions), n_workers)]


def _call_functions(functions: Sequence[Callable[[], Any]]) -> tuple[VecEnv, bool]:
    made = [function() for function in functions]
    for env in made:
        if not (isinstance(env, gym.Env | VecEnv) or is_vector_env(env)):
            raise TypeError(f"The function given as env returned {env!r}, which is not an environment.")
    if len(made) == 1:
        return A2CVariant._wrap_env(made[0]), True
    if not all(isinstance(env, gym.Env) for env in made):
        raise ValueError(
            "A function that returns a VecEnv needs a worker to itself. Set n_workers to the list's length."
        )
    return A2CVariant._wrap_env(_joined([env if is_wrapped(env, Monitor) else Monitor(env) for env in made])), True


def part_makers(base: VecEnv, n_workers: int, in_processes: bool) -> list[Maker]:
    """Threads step the user's own environments; processes get copies."""
    shares = _shares(base.num_envs, n_workers)
    if type(base) is DummyVecEnv:
        return [partial(_own_envs, base.envs[share], in_processes) for share in shares]
    if type(base) is SubprocVecEnv and not in_processes:
        return [partial(_own_pipes, base, share) for share in shares]
    if n_workers == 1 and not in_processes:
        return [partial(_whole, base)]
    takers = "processes" if in_processes else "workers"
    raise ValueError(f"{type(base).__name__} cannot be shared out among {takers}. {FUNCTION_FORM}")


def pickled(makers: list[Maker]) -> bytes:
    try:
        return cloudpickle.dumps(makers)
    except Exception as error:
        raise ValueError(f"env cannot be sent to the workers' processes ({error}). {FUNCTION_FORM}") from error


def _shares(total: int, n_workers: int) -> list[slice]:
    if n_workers > total:
        raise ValueError(f"n_workers={n_workers} is more than the {total} environments given. Each worker needs one.")
    return [slice(indices[0], indices[-1] + 1) for indices in np.array_split(range(total), n_workers)]


def _joined(envs: list[gym.Env]) -> VecEnv:
    return DummyVecEnv([partial(envs.__getitem__, index) for index in range(len(envs))])


def _whole(base: VecEnv) -> tuple[VecEnv, bool]:
    return base, False


def _own_envs(envs: list[gym.Env], are_copies: bool) -> tuple[VecEnv, bool]:
    return _joined(envs), are_copies


def _own_pipes(base: SubprocVecEnv, share: slice) -> tuple[VecEnv, bool]:
    part = copy(base)
    for name in ("remotes", "processes", "reset_infos", "_seeds", "_options"):
        setattr(part, name, getattr(base, name)[share])
    part.num_envs = len(part.remotes)
    return part, False
