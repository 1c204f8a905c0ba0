"""Running our own code on each environment, also inside a ``SubprocVecEnv``'s processes."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
    earlier = call_on_each(env, _swap_handlers, [dict.fromkeys(signals, _do_nothing)] * env.num_envs)
    try:
        yield
    finally:
        with suppress(ProcessesEnded):
            call_on_each(env, _swap_handlers, earlier)


def _swap_handlers(env: gym.Env, handlers: dict[int, Any]) -> dict[int, Any]:
    return {number: signal.signal(number, handler) or signal.SIG_DFL for number, handler in handlers.items()}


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
