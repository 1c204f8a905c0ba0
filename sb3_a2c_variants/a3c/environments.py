"""
Every form of A3C's ``env``, divided among the workers.

A ``VecEnv`` is taken apart into a base and the wrappers on it. Each worker gets a part of the base and its own
copies of the wrappers.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple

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
)

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c.copies import portable_envs, share_episode_files
from sb3_a2c_variants.envs import CompiledVecEnv, is_vector_env
from sb3_a2c_variants.envs.compiled.ports import is_compilable
from sb3_a2c_variants.envs.statistics import normalizers

Wrapper = Callable[[VecEnv], VecEnv]

FUNCTION_FORM = (
    "Pass a function that makes each worker's environments instead: "
    'A3C("MlpPolicy", lambda: gymnasium.make("CartPole-v1"), n_workers=4). It may return a VecEnv or a VectorEnv.'
)


class Shares(NamedTuple):
    """
    :param makers: One for each worker, which calls it to get its environments.
    :param are_borrowed: Whether those are the user's own objects, which stay open.
    :param fingerprint: Changes when the user changes what the workers have borrowed or copied.
    :param is_whole: Whether one worker steps the user's very ``VecEnv``, which could not be divided.
    :param originals: For each of the workers' environments, the user's own that it is a copy of.
    """

    makers: list[Callable[[], VecEnv]]
    are_borrowed: bool = False
    fingerprint: Any = None
    is_whole: bool = False
    originals: Sequence[gym.Env] = ()


def share_out(env: Any, n_workers: int, in_processes: bool) -> Shares:
    """:param env: An id, one environment, a function, a list of functions, or the base of a ``VecEnv``."""
    if isinstance(env, VecEnv):
        return _parts(env, n_workers, in_processes)
    fingerprint, originals = None, []
    if isinstance(env, gym.Env):
        original, originals = portable_envs([env]), [env] * n_workers
        try:
            env = partial(_copy_of_one, deepcopy(original))
        except Exception as error:
            raise ValueError(f"{env} cannot be copied for each worker ({error}). {FUNCTION_FORM}") from error
        with suppress(Exception):  # Threads need no pickle.
            fingerprint = cloudpickle.dumps(original)
    elif isinstance(env, str):
        env = partial(_from_id, env, gym.registry.get(env))
    if not (callable(env) or isinstance(env, list | tuple)):
        raise TypeError(f"env={env!r} is not an id, an environment, a VecEnv or a function. {FUNCTION_FORM}")
    functions = [env] * n_workers if callable(env) else env
    if not functions or not all(map(callable, functions)):
        raise TypeError(f"A list for env must hold functions that make environments. {FUNCTION_FORM}")
    makers: list[Any] = [partial(_from_functions, functions[share]) for share in _slices(len(functions), n_workers)]
    if in_processes:
        _pickled(makers)
    return Shares(makers, fingerprint=fingerprint, originals=originals)


def take_apart(env: VecEnv) -> tuple[VecEnv, list[Wrapper]]:
    """What lies under the wrappers that can be copied, and a maker for each of those, the innermost first."""
    wrappers: list[Wrapper] = []
    while wrapper := _copier(env):
        wrappers.insert(0, wrapper)
        env = env.venv  # type: ignore[attr-defined]
    if hidden := normalizers(env):
        raise ValueError(
            f"A3C's workers cannot share the statistics of {type(hidden[0]).__name__} as part of {_named(env)}. "
            "Use SB3's own VecNormalize, and put it outside your wrappers."
        )
    return env, wrappers


def put_together(base: VecEnv, wrappers: list[Wrapper]) -> VecEnv:
    for wrap in wrappers:
        base = wrap(base)
    return base


def patched_methods(instance: Any) -> list[str]:
    """Those that have been replaced on this one object. Most such patches call the object itself, not a copy."""
    return [name for name in vars(instance) if callable(getattr(type(instance), name, None))]


def _is_plain(env: Any, kind: type) -> bool:
    return type(env) is kind and not patched_methods(env)


def _named(env: VecEnv) -> str:
    return " with a patched ".join([type(env).__name__, *patched_methods(env)[:1]])


def _copier(env: Any) -> Wrapper | None:
    if _is_plain(env, VecNormalize):
        return partial(_normalized, cloudpickle.dumps(env))
    if _is_plain(env, VecMonitor):
        share_episode_files(env)
        return partial(_monitored, env.info_keywords, env.results_writer, env.t_start)
    if _is_plain(env, VecTransposeImage):
        return partial(VecTransposeImage, skip=env.skip)
    if _is_plain(env, VecFrameStack):
        return partial(VecFrameStack, n_stack=env.stacked_obs.n_stack, channels_order=_channels_order(env.stacked_obs))
    return None


def _normalized(pattern: bytes, env: VecEnv) -> VecEnv:
    wrapper = cloudpickle.loads(pattern)
    wrapper.set_venv(env)
    return wrapper


def _monitored(info_keywords: tuple[str, ...], writer: Any, start: float, env: VecEnv) -> VecEnv:
    wrapper = VecMonitor(env, info_keywords=info_keywords)
    wrapper.results_writer, wrapper.t_start = writer, start
    return wrapper


def _channels_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _channels_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


def _copy_of_one(pattern: Callable[[], list[gym.Env]]) -> gym.Env:
    return deepcopy(pattern)()[0]


def _from_id(env_id: str, spec: EnvSpec | None) -> Any:
    if spec is not None:  # A worker's process may not have registered the id.
        gym.registry[env_id] = spec
    return maybe_make_env(env_id, 0)


def _from_functions(functions: Sequence[Callable[[], Any]]) -> VecEnv:
    made = [function() for function in functions]
    for env in made:
        if not (isinstance(env, gym.Env | VecEnv) or is_vector_env(env)):
            raise TypeError(f"The function given as env returned {env!r}, which is not an environment.")
        share_episode_files(env)
    if len(made) == 1:
        return A2CVariant.wrap_env(made[0])
    if not all(isinstance(env, gym.Env) for env in made):
        raise ValueError(
            "A function that returns a VecEnv needs a worker to itself. Set n_workers to the list's length."
        )
    if all(is_compilable(env) and not is_wrapped(env, Monitor) for env in made):
        return A2CVariant.wrap_env(_joined(made.copy, CompiledVecEnv))
    return A2CVariant.wrap_env(_joined([env if is_wrapped(env, Monitor) else Monitor(env) for env in made].copy))


def _parts(base: Any, n_workers: int, in_processes: bool) -> Shares:
    """Threads step the user's own environments; processes get copies."""
    slices = _slices(base.num_envs, n_workers)
    kind = CompiledVecEnv if isinstance(base, CompiledVecEnv) else DummyVecEnv
    if _is_plain(base, kind) and in_processes:
        makers: list[Any] = [partial(_joined, portable_envs(base.envs[share]), kind) for share in slices]
        return Shares(makers, fingerprint=_pickled(makers), originals=list(base.envs))
    if _is_plain(base, kind):
        makers = [partial(_joined, base.envs[share].copy, kind) for share in slices]
        return Shares(makers, True, [*map(id, base.envs)])
    if _is_plain(base, SubprocVecEnv) and not in_processes:
        return Shares([partial(_some_processes, base, share) for share in slices], True)
    if n_workers == 1 and not in_processes:
        return Shares([lambda: base], True, is_whole=True)
    takers = "processes" if in_processes else "workers"
    raise ValueError(f"{_named(base)} cannot be shared out among {takers}. {FUNCTION_FORM}")


def _pickled(makers: list[Any]) -> bytes:
    try:
        return cloudpickle.dumps(makers)
    except Exception as error:
        raise ValueError(f"env cannot be sent to the workers' processes ({error}). {FUNCTION_FORM}") from error


def _slices(total: int, n_workers: int) -> list[slice]:
    if n_workers > total:
        raise ValueError(f"n_workers={n_workers} is more than the {total} environments given. Each worker needs one.")
    return [slice(indices[0], indices[-1] + 1) for indices in np.array_split(range(total), n_workers)]


def _joined(get_envs: Callable[[], list[gym.Env]], kind: type[DummyVecEnv] = DummyVecEnv) -> VecEnv:
    envs = get_envs()
    return kind([partial(envs.__getitem__, index) for index in range(len(envs))])


def _some_processes(base: SubprocVecEnv, share: slice) -> VecEnv:
    part = copy(base)
    part.remotes, part.processes = base.remotes[share], base.processes[share]
    VecEnv.__init__(part, len(part.remotes), base.observation_space, base.action_space)
    return part
