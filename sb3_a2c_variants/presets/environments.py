"""Build the environments that settings describe."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_a2c_variants.common.errors import Key, SettingsError
from sb3_a2c_variants.common.extras import require_extra
from sb3_a2c_variants.common.references import import_home, resolve_class
from sb3_a2c_variants.common.rules import key_in, refuse_unknown_keys
from sb3_a2c_variants.common.secrets import with_variables
from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.envs import CompiledEnv, CompiledVecEnv, VectorEnvAdapter
from sb3_a2c_variants.envs.compiled.vec_env import compiled_if_possible
from sb3_a2c_variants.presets.settings import Settings
from sb3_a2c_variants.presets.signatures import check_arguments
from sb3_a2c_variants.presets.wrapper_statistics import expose_statistics

_ARGUMENTS_OF_MAKE = ("max_episode_steps", "disable_env_checker", "render_mode")
VEC_ENVS: dict[Any, Any] = {"dummy": DummyVecEnv, "subprocess": SubprocVecEnv, "compiled": CompiledVecEnv}


def make_envs(
    env: str | Callable[..., gym.Env], settings: Settings, seed: int | None = None, root: Path = Path()
) -> VecEnv:
    """``n_envs`` copies of an environment, which record their episodes' raw returns.

    The settings ``vectorize``, ``env_kwargs``, ``max_episode_steps``, ``wrappers`` and ``frame_stack`` apply too.
    For ``normalize``, pass the result to :func:`normalized`.

    :param env: An id, ``module:Id``, ``module:Class``, ``./file.py:Class``, or a function that makes one.
    :param seed: That of the first copy. The next has ``seed + 1``, and so on.
    :param root: The folder that a file's path is relative to.
    """
    count, vectorize = settings.get("n_envs", 1), settings.get("vectorize")
    limit = {key: value for key, value in settings.items() if key == "max_episode_steps"}
    arguments = _as_data(settings.get("env_kwargs", {}) | limit)
    if vectorize in ("gymnasium", "envpool", "compiled") and settings.get("wrappers"):
        message = f"wrappers act on single environments, which `vectorize: {vectorize}` has not. Use `dummy`."
        raise SettingsError(message, key_in(settings, "wrappers"))

    envs: VecEnv
    if vectorize == "envpool":
        require_extra("envpool", "`vectorize: envpool`", "envpool")
        import envpool

        # One thread: a study's other runs have the other cores.
        pool: Any = envpool.make_gymnasium(str(env), num_envs=count, **{"num_threads": 1} | arguments)
        envs = VectorEnvAdapter(pool)
    elif vectorize == "gymnasium":
        spec = _checked_spec(env, settings, root, "vectorization_mode", "vector_kwargs")
        envs = VectorEnvAdapter(gym.make_vec(spec, count, **arguments))
    else:
        make = partial(gym.make, _checked_spec(env, settings, root), **arguments)
        wrap = partial(_wrapped, list(_wrappers(settings, root)), settings.get("max_episode_steps"))
        kind = VEC_ENVS.get(vectorize, compiled_if_possible)
        envs = make_vec_env(make, count, seed, wrapper_class=wrap, vec_env_cls=kind)
    if isinstance(envs, VectorEnvAdapter) and seed is not None:
        envs.seed(seed)
    return VecFrameStack(envs, settings["frame_stack"]) if "frame_stack" in settings else envs


def normalized(envs: VecEnv, normalize: bool | Settings, gamma: float | None = None) -> VecEnv:
    """The environments under a ``VecNormalize``, if the setting ``normalize`` asks for one.

    :param gamma: The algorithm's discount. Rewards are scaled by the spread of the discounted return.
    """
    if normalize is False:
        return envs
    given = {} if normalize is True else normalize
    refuse_unknown_keys(given, inspect.signature(VecNormalize).parameters.keys() - {"venv"}, "normalize setting")
    check_arguments(VecNormalize, given)
    discount: Settings = {} if gamma is None else {"gamma": gamma}
    scaled = {} if given.keys() & {"norm_obs", "norm_obs_keys"} else _scalable(envs.observation_space)
    return VecNormalize(envs, **discount | scaled | _as_data(given))


def env_spec(env: str | Callable[..., gym.Env], root: Path) -> EnvSpec:
    """What ``gymnasium.make`` needs to make the environment."""
    if not isinstance(env, str):
        return EnvSpec("Custom", entry_point=env)
    home, _, name = env.rpartition(":")
    if home and hasattr(import_home(home, root), name) and name not in gym.registry:
        return EnvSpec(name, entry_point=resolve_class(env, gym.Env, root))
    return gym.spec(name)


def takes_argument(env: str, root: Path, name: str) -> bool:
    """Whether the environment's constructor accepts that keyword."""
    creator: Any = env_spec(env, root).entry_point
    parameters = inspect.signature(load_env_creator(creator) if isinstance(creator, str) else creator).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _checked_spec(env: str | Callable[..., gym.Env], settings: Settings, root: Path, *also: str) -> EnvSpec:
    spec = env_spec(env, root)
    creator = spec.vector_entry_point if also and spec.vector_entry_point else spec.entry_point
    if creator and (given := settings.get("env_kwargs")):
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        check_arguments(creator, given, also=(*_ARGUMENTS_OF_MAKE, *also))
    return spec


def _wrappers(settings: Settings, root: Path) -> Iterator[Callable[[gym.Env], gym.Env]]:
    for wrapper in settings.get("wrappers", ()):
        named: dict[Any, Settings] = wrapper if isinstance(wrapper, dict) else {wrapper: {}}
        ((name, arguments),) = named.items()
        kind = resolve_class(name, gym.Wrapper, root, "gymnasium.wrappers", key_in(settings, "wrappers"))
        check_arguments(kind, arguments, reserved=1)
        yield partial(kind, **_as_data(arguments))


def _wrapped(wrappers: list[Callable[[gym.Env], gym.Env]], time_limit: int | None, env: gym.Env) -> gym.Env:
    if time_limit and isinstance(env.unwrapped, CompiledEnv):
        env.unwrapped.max_episode_steps = time_limit  # The setting replaces its own, as it does a registered one.
    for wrapper in wrappers:
        env = wrapper(env)
    return expose_statistics(env)


def _as_data(arguments: Settings) -> Settings:
    """Arguments as the user's code expects them: ``${NAME}`` filled in, and a key such as ``0`` a number."""

    def data(value: Any, key: str) -> Any:
        if type(value) is dict:
            return {_plain_key(name): data(item, name) for name, item in value.items()}
        if type(value) is list:
            return [data(item, key) for item in value]
        return with_variables(value, key) if isinstance(value, str) else value

    return {str(key): data(value, key) for key, value in arguments.items()}


def _plain_key(key: Any) -> Any:
    if not isinstance(key, Key):
        return key
    return str(key) if key.number is None else key.number


def _scalable(space: gym.Space) -> Settings:
    """``VecNormalize``'s arguments for a space with discrete parts, which it would refuse to scale."""
    boxes = {key: part for key, part in parts(space).items() if isinstance(part, gym.spaces.Box)}
    if len(boxes) == len(parts(space)):
        return {}
    keys = [key for key, box in boxes.items() if not is_image_space(box)]  # A scaled image would get no CNN.
    return {"norm_obs_keys": keys} if keys else {"norm_obs": False}
