"""Running our own code on the environments inside a ``SubprocVecEnv``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

ENTRY = "_sb3_a2c_variants_call"


def _call(env: gym.Env, function: Callable[..., Any], *args: Any) -> Any:
    return function(env, *args)


class _Visit(type):
    def __instancecheck__(cls, env: Any) -> bool:
        setattr(env, ENTRY, partial(_call, env))
        return True


class _Visitor(metaclass=_Visit):
    """Of a ``VecEnv``'s commands, only ``env_is_wrapped`` hands the environment itself to an object that we send."""


def call_on_each(env: VecEnv, function: Callable[..., Any], arguments: list[Any] | None = None) -> list[Any] | None:
    """
    Call ``function(environment)``, or ``function(environment, its argument)``, wherever each environment lives.

    :return: The results, or ``None`` if the environments have no wrapper, not even a ``Monitor``, to come in by.
    """
    if not all(env.env_is_wrapped(_Visitor)):  # type: ignore[arg-type]
        return None
    if arguments is None:
        return env.env_method(ENTRY, function)
    return [env.env_method(ENTRY, function, each, indices=index)[0] for index, each in enumerate(arguments)]
