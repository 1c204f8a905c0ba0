"""Whole copies of environments and policies. A plain ``deepcopy`` or pickle leaves parts of both out."""

import csv
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import torch as th
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor


def portable_envs(envs: list[gym.Env]) -> Callable[[], list[gym.Env]]:
    """A function to copy or pickle in place of ``envs``. Its copy returns whole copies of them."""
    for env in envs:
        share_episode_files(env)
    # Box2D, MuJoCo and Atari environments pickle only their constructor's arguments.
    rebuilt = [env.unwrapped for env in envs if isinstance(env.unwrapped, EzPickle)]
    return partial(_mended_envs, envs, [(env, _picklable_attributes(env), _gravity(env)) for env in rebuilt])


def portable_policy(policy: ActorCriticPolicy) -> Callable[[], ActorCriticPolicy]:
    """A function that returns a copy of ``policy`` as it is now, also after being pickled."""
    distribution = copy(policy.action_dist)  # It keeps tensors from its last use that cannot be copied.
    for name, value in vars(distribution).items():
        if isinstance(value, th.Tensor) and not value.is_leaf:
            setattr(distribution, name, value.detach())
        elif name in ("distribution", "weights_dist"):
            setattr(distribution, name, None)
    memo: dict[int, Any] = {}
    memo[id(policy.action_dist)] = deepcopy(distribution, memo)
    # An optimizer pickles neither its hooks nor a subclass's own attributes.
    return deepcopy(partial(_mended_policy, policy, vars(policy.optimizer)), memo)


def share_episode_files(env: Any) -> None:
    """Let each monitor in ``env`` write to its file alongside others: its copies, or those made in the same way."""
    if isinstance(env, Monitor | VecMonitor) and type(writer := env.results_writer) is ResultsWriter:
        env.results_writer = EpisodeFile(Path(writer.file_handler.name), list(writer.logger.fieldnames))
        writer.close()
    if isinstance(env, gym.Wrapper | VecEnvWrapper):
        share_episode_files(env.env if isinstance(env, gym.Wrapper) else env.venv)
    for inner in env.envs if isinstance(env, DummyVecEnv) else ():
        share_episode_files(inner)


class EpisodeFile(ResultsWriter):
    """Opens the file for each row, so any number of threads and processes can append to it."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        self.path, self.columns = path, columns

    def write_row(self, epinfo: dict[str, float]) -> None:
        with self.path.open("a", newline="\n") as file:
            csv.DictWriter(file, self.columns).writerow(epinfo)

    def close(self) -> None:
        pass


def _picklable_attributes(env: gym.Env) -> dict[str, Any]:
    """The others are the simulator's own objects, which the copy's constructor and first reset make anew."""
    attributes = {}
    for name, value in vars(env).items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            continue
        attributes[name] = value
    return attributes


def _gravity(env: Any) -> tuple[float, ...] | None:
    """The one setting of a Box2D world that outlasts a reset."""
    world = vars(env).get("world")
    return tuple(world.gravity) if type(world).__name__ == "b2World" else None  # type: ignore[union-attr]


def _mended_envs(envs: list[gym.Env], left_out: list[tuple[Any, dict[str, Any], Any]]) -> list[gym.Env]:
    for env, attributes, gravity in left_out:
        vars(env).update(attributes)
        if gravity is not None:
            env.world.gravity = gravity
        if renderer := vars(env).get("mujoco_renderer"):
            renderer.model, renderer.data = env.model, env.data
    return envs


def _mended_policy(policy: ActorCriticPolicy, optimizer_attributes: dict[str, Any]) -> ActorCriticPolicy:
    vars(policy.optimizer).update(optimizer_attributes)
    for module in policy.modules():
        if isinstance(module, th.nn.RNNBase):  # cuDNN wants the weights in one block, and a copy has them apart.
            module.flatten_parameters()
    return policy
