"""Running our own code on each environment, also inside a ``SubprocVecEnv``'s processes."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

ENTRY = "_sb3_a2c_variants_call"


class ProcessesEnded(RuntimeError):
    """A ``SubprocVecEnv`` has lost a process."""


def call_on_each(
    env: DummyVecEnv | SubprocVecEnv, function: Callable[..., Any], *arguments: Sequence[Any]
) -> list[Any]:
    """Like ``map(function, environments, *arguments)``, but wherever each environment lives."""
    if isinstance(env, DummyVecEnv):
        return list(map(function, env.envs, *arguments))
    try:
        _drop_stale_replies(env)
        env.set_attr(ENTRY, _call_in_worker)
        return [
            env.env_method(ENTRY, function, *own, indices=index)[0]
            for index, *own in zip(range(env.num_envs), *arguments, strict=True)
        ]
    except (EOFError, OSError) as error:
        raise ProcessesEnded(
            "The SubprocVecEnv has been closed, or has lost a process to an error or a signal. The model is whole: "
            "give it new environments with set_env()."
        ) from error


@contextmanager
def shielded_from(signals: Sequence[int], env: SubprocVecEnv) -> Iterator[None]:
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


def _drop_stale_replies(env: SubprocVecEnv) -> None:
    """After an interrupted step, each reply would answer the command before. Read up to one that is no step's."""
    for remote in env.remotes:
        remote.send(("get_spaces", None))
        while not (isinstance(reply := remote.recv(), tuple) and isinstance(reply[-1], gym.Space)):
            pass
    env.waiting = False
