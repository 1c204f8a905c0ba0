"""Running our own code on each environment inside the processes of a ``SubprocVecEnv`` or an ``AsyncVectorEnv``."""

import gc
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_a2c_variants.compat.vec_env import drain_pipes
from sb3_a2c_variants.envs.layers import layers

ENTRY = "sb3_a2c_variants_call"

Processes = SubprocVecEnv | AsyncVectorEnv


class ProcessesEnded(RuntimeError):
    """A ``SubprocVecEnv`` or ``AsyncVectorEnv`` has lost a process."""


def processes_under(env: VecEnv) -> Processes | None:
    """The layer that keeps the environments in other processes, if there is one."""
    base: Any = layers(env)[-1]
    base = base.vector_env.unwrapped if hasattr(type(base), "vector_env") else base
    return base if isinstance(base, Processes) else None


def call_on_each(env: Processes, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """Like ``map(function, environments, *arguments)``, but in the process of each environment."""
    calls = [partial(_call_here, function, *own) for _, *own in zip(range(env.num_envs), *arguments, strict=True)]
    drop_stale_replies(env)
    with _reporting_lost_processes(env):
        if isinstance(env, AsyncVectorEnv):
            env.set_attr(ENTRY, calls)
            return list(env.call(ENTRY))
        for index, call in enumerate(calls):
            env.set_attr(ENTRY, call, indices=index)
        return env.env_method(ENTRY)


def drop_stale_replies(env: Processes) -> None:
    """After an interrupted step, each reply would answer the command before."""
    with _reporting_lost_processes(env):
        drain_pipes(env)


@contextmanager
def _reporting_lost_processes(env: Processes) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise ProcessesEnded(
            f"The {type(env).__name__} has been closed, or has lost a process to an error or a signal. The model is "
            "whole: give it new environments with set_env()."
        ) from error


def _call_here(function: Callable[..., Any], *arguments: Any) -> Any:
    env = _env_of_this_process()
    delattr(env, ENTRY)
    return function(env, *arguments)


@cache
def _env_of_this_process() -> gym.Env:
    """The one that has just been given ``ENTRY``. No command of either library hands over the environment itself."""
    gc.unfreeze()
    return next(each for each in gc.get_objects() if issubclass(type(each), gym.Env) and ENTRY in vars(each))


@contextmanager
def shielded_from(signals: Sequence[int], env: Processes) -> Iterator[None]:
    """Let the environments' processes outlive these signals, which are often sent to every process of a job."""
    signals = [number for number in signals if number != signal.SIGINT]  # The guards already see to Ctrl-C.
    # After an error an environment may be stuck and take no command, so the shield also falls when this file goes.
    with tempfile.NamedTemporaryFile(prefix="sb3-a2c-variants-") as flag:
        call_on_each(env, partial(raise_shield, signals=signals, flag=flag.name))
        yield
        with suppress(ProcessesEnded):
            call_on_each(env, partial(lower_shield, signals=signals))


@dataclass
class _Shield:
    """A signal handler. Unlike ``SIG_IGN``, it is not inherited by programs that an environment starts."""

    flag: str | None
    earlier_handler: Any

    def __call__(self, number: int, frame: Any) -> None:
        if self.flag is not None and not os.path.exists(self.flag):
            signal.signal(number, self.earlier_handler)
            signal.raise_signal(number)


def raise_shield(env: gym.Env, signals: Sequence[int], flag: str | None = None) -> None:
    """Make this process ignore the signals, for as long as the file ``flag`` exists if one is named."""
    lower_shield(env, signals)
    for number in signals:
        signal.signal(number, _Shield(flag, signal.getsignal(number) or signal.SIG_DFL))


def lower_shield(env: gym.Env, signals: Sequence[int]) -> None:
    for number in signals:
        if isinstance(handler := signal.getsignal(number), _Shield):
            signal.signal(number, handler.earlier_handler)
