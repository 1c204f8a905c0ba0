"""Build a run's environments from its settings."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.envs import VectorEnvAdapter
from sb3_a2c_variants.study.errors import StudyError, refuse_unknown
from sb3_a2c_variants.study.run_setup import Setup, wrappers
from sb3_a2c_variants.study.sources import activate, import_home, resolve_class


def env_spec(setup: Setup) -> EnvSpec:
    """What ``gymnasium.make`` needs, for an id, ``module:Id``, ``module:Class`` or ``./file.py:Class``."""
    activate(setup.files, setup.root)
    reference = setup.settings["env"]
    home, _, name = reference.rpartition(":")
    if home and hasattr(import_home(home, setup.root), name) and name not in gym.registry:
        return EnvSpec(name, entry_point=resolve_class(reference, gym.Env, setup.root))
    return gym.spec(name)


def training_env(setup: Setup, seed: int) -> VecEnv:
    settings = setup.settings
    normalize = settings.get("normalize", False)
    if isinstance(normalize, dict):
        refuse_unknown(normalize, inspect.signature(VecNormalize).parameters.keys() - {"venv"}, "normalize setting")
    env = make_envs(setup, settings["n_envs"], seed, settings.get("vectorize", "dummy"))
    if normalize is False:
        return env
    # Rewards are scaled by the spread of the discounted return, so the discount is the algorithm's.
    discount = {"gamma": settings["gamma"]} if "gamma" in settings else {}
    given = {} if normalize is True else normalize
    scaled = {} if given.keys() & {"norm_obs", "norm_obs_keys"} else _scalable(env.observation_space)
    return VecNormalize(env, **discount | scaled | given)


def _scalable(space: gym.Space) -> dict[str, Any]:
    """``VecNormalize``'s arguments for a space with discrete parts, which it would refuse to scale."""
    boxes = {key: part for key, part in parts(space).items() if isinstance(part, gym.spaces.Box)}
    if len(boxes) == len(parts(space)):
        return {}
    keys = [key for key, box in boxes.items() if not is_image_space(box)]  # scaled, an image would get no CNN
    return {"norm_obs_keys": keys} if keys else {"norm_obs": False}


def make_envs(setup: Setup, count: int, seed: int, vectorize: str) -> VecEnv:
    """Environments seeded ``seed``, ``seed + 1``, ... that record their episodes' raw returns."""
    settings = setup.settings
    set_random_seed(seed)  # for an environment that draws from a global generator
    if vectorize in ("gymnasium", "envpool"):
        env = _batched(setup, count, seed, vectorize)
    else:
        env = make_vec_env(
            partial(gym.make, env_spec(setup), **_arguments(setup)),
            count,
            seed,
            wrapper_class=_wrap(setup),
            vec_env_cls=SubprocVecEnv if vectorize == "subprocess" else DummyVecEnv,
        )
    return VecFrameStack(env, settings["frame_stack"]) if "frame_stack" in settings else env


def _arguments(setup: Setup) -> dict[str, Any]:
    limit = {key: value for key, value in setup.settings.items() if key == "max_episode_steps"}
    return setup.settings.get("env_kwargs", {}) | limit


def _wrap(setup: Setup) -> Callable[[gym.Env], gym.Env]:
    layers = [
        partial(resolve_class(name, gym.Wrapper, setup.root, "gymnasium.wrappers"), **arguments)
        for name, arguments in wrappers(setup.settings)
    ]

    def wrap(env: gym.Env) -> gym.Env:
        for layer in layers:
            env = layer(env)
        return env

    return wrap


def _batched(setup: Setup, count: int, seed: int, vectorize: str) -> VecEnv:
    settings = setup.settings
    if settings.get("wrappers"):
        raise StudyError(f"wrappers act on single environments, which `vectorize: {vectorize}` has not. Use `dummy`.")
    arguments = _arguments(setup)
    batch: Any
    if vectorize == "envpool":
        import envpool

        # One thread: the study's other runs have the other cores.
        batch = envpool.make_gymnasium(settings["env"], num_envs=count, **{"num_threads": 1} | arguments)
    else:
        batch = gym.make_vec(env_spec(setup), count, **arguments)
    env = VectorEnvAdapter(batch)
    env.seed(seed)
    return env
