"""Running our own code on each environment, also inside the processes of a ``SubprocVecEnv`` or ``AsyncVectorEnv``."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector.async_vector_env import AsyncState, AsyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

ENTRY = "_sb3_a2c_variants_call"

Processes = SubprocVecEnv | AsyncVectorEnv


class ProcessesEnded(RuntimeError):
    """A ``SubprocVecEnv`` or ``AsyncVectorEnv`` has lost a process."""


def processes_under(env: VecEnv) -> Processes | None:
    """The layer that keeps the environments in other processes, if there is one."""
    base: Any = env.unwrapped
    base = base.vector_env.unwrapped if hasattr(type(base), "vector_env") else base
    return base if isinstance(base, Processes) else None


def call_on_each(env: DummyVecEnv | Processes, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """Like ``map(function, environments, *arguments)``, but wherever each environment lives."""
    if isinstance(env, DummyVecEnv):
        return list(map(function, env.envs, *arguments))
    try:
        drop_stale_replies(env)
        env.set_attr(ENTRY, _call_in_worker)
        return [
            _call_one(env, index, function, *own) for index, *own in zip(range(env.num_envs), *arguments, strict=True)
        ]
    except (EOFError, OSError) as error:
        raise _ended(env) from error


def drop_stale_replies(env: Processes) -> None:
    """After an interrupted step, each reply would answer the command before. Read up to one that is no step's."""
    pipes: Sequence[Any]
    command: tuple[str, Any]
    if isinstance(env, SubprocVecEnv):
        pipes, command, env.waiting = env.remotes, ("get_spaces", None), False
    else:
        pipes, command, env._state = env.parent_pipes, ("_call", ("action_space", (), {})), AsyncState.DEFAULT
    if None in pipes:
        raise _ended(env)
    try:
        for pipe in pipes:
            pipe.send(command)
            while not (isinstance(reply := pipe.recv(), tuple) and isinstance(reply[0], gym.Space)):
                pass
    except (EOFError, OSError) as error:
        raise _ended(env) from error


def keep_last_observations(env: gym.Env) -> None:
    """An environment that reuses its array would overwrite an episode's last observation in the reset."""
    if "step" not in vars(env):
        vars(env)["step"] = partial(_step_and_keep_last, env)


def _step_and_keep_last(env: gym.Env, action: Any) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = type(env).step(env, action)
    return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, dict(info)


def _call_one(env: Processes, index: int, *arguments: Any) -> Any:
    if isinstance(env, SubprocVecEnv):
        return env.env_method(ENTRY, *arguments, indices=index)[0]
    # Gymnasium's `call` gives every environment the same arguments.
    env.parent_pipes[index].send(("_call", (ENTRY, arguments, {})))
    result, succeeded = env.parent_pipes[index].recv()
    if not succeeded:
        raise _ended(env)
    return result


def _ended(env: Processes) -> ProcessesEnded:
    return ProcessesEnded(
        f"The {type(env).__name__} has been closed, or has lost a process to an error or a signal. The model is "
        "whole: give it new environments with set_env()."
    )


@contextmanager
def shielded_from(signals: Sequence[int], env: Processes) -> Iterator[None]:
    """Let the environments' processes outlive these signals, which are often sent to every process of a job."""
    # The shield lasts as long as this file: lifting it by a command would wait for ever on a stuck environment.
    with tempfile.NamedTemporaryFile(prefix="sb3-a2c-variants-") as flag:
        call_on_each(env, partial(_raise_shield, signals, flag.name))
        yield


@dataclass
class _Shield:
    flag: str
    earlier_handler: Any

    def __call__(self, number: int, frame: Any) -> None:
        if not os.path.exists(self.flag):
            signal.signal(number, self.earlier_handler)
            signal.raise_signal(number)


def _raise_shield(signals: Sequence[int], flag: str, env: gym.Env) -> None:
    for number in signals:
        handler = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, _Shield(flag, handler.earlier_handler if isinstance(handler, _Shield) else handler))


def _do_nothing(number: int, frame: Any) -> None:
    """Unlike ``SIG_IGN``, this is not inherited by programs that an environment starts."""


def _call_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    # A terminal sends Ctrl-C to every process. Only the learner is to stop, so that it can train on.
    signal.signal(signal.SIGINT, _do_nothing)
    # None of the worker's commands hands over the environment itself, so it is taken from the worker's loop.
    return function(sys._getframe(1).f_locals["env"], *arguments)
