"""
What a checkpoint holds besides the model: the random streams, a paused rollout and the environments.

It names no class of this package, so that a later release can read it whatever has been renamed.
"""

import pickle
import warnings
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import cloudpickle
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_a2c_variants.common import random_streams
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import state as env_state
from sb3_a2c_variants.envs.state import NotRestorable
from sb3_a2c_variants.persistence.archive import Archive, Unreadable

MEMBER = "run.pkl"


def capture(model: Any, episodes: Callable[[], dict[str, Any]]) -> bytes:
    """:param episodes: Gives :func:`episodes_state`, or raises ``NotRestorable`` with the reason."""
    _refuse_divergence(model.policy, model.num_timesteps)
    run: dict[str, Any] = {"streams": random_streams.capture(model.device), "noise": model.collector.noise.state()}
    try:
        # A pickle of its own: the rest is still of use if this cannot be opened.
        run["episodes"] = cloudpickle.dumps(episodes())
    except NotRestorable as error:
        run["why_no_episodes"] = str(error)
    return pickle.dumps(run)


def episodes_state(model: Any) -> dict[str, Any]:
    env, collector = model.env, model.collector
    if env is None or (collector.observations is None and model.num_timesteps > 0):
        raise NotRestorable("no episode was under way, as after a fault")
    return {"envs": env_state.capture(env), "n_envs": env.num_envs} | collector.state_dict(model.rollout_buffer)


def append(file: BinaryIO, run: bytes) -> None:
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(MEMBER, run)


def refuse_unless_resumable(archive: Archive, overrides: dict[str, Any]) -> None:
    if MEMBER not in archive.members:
        raise ValueError(f"{archive.name} is a saved model, not a checkpoint. Open it with load().")
    if "seed" in overrides and overrides["seed"] != archive.unpack(archive.data["seed"]):
        raise ValueError("A checkpoint goes on with its own random streams. For another seed, use load().")


def restore(archive: Archive, model: Any) -> None:
    run, env, collector = pickle.loads(archive.members[MEMBER]), model.env, model.collector
    collector.noise = Noise.from_state(run["noise"])
    try:
        if "episodes" not in run:
            raise NotRestorable(run["why_no_episodes"])
        episodes = archive.unpickle(run["episodes"])
        if episodes["n_envs"] != env.num_envs:
            raise NotRestorable(f"the run had {episodes['n_envs']} environments, not {env.num_envs}")
        env_state.restore(env, episodes["envs"])
        collector.load_state_dict(episodes, model.rollout_buffer)
    except (NotRestorable, Unreadable) as error:
        warnings.warn(
            "New episodes begin, so the run will not be exactly the one that was stopped. "
            f"The environment's state was not restored: {error}.",
            stacklevel=3,
        )
        env.seed(collector.noise.new_seed())  # The model's seed would replay the run's first episodes.
    random_streams.restore(run["streams"], model.device)


def _refuse_divergence(policy: BasePolicy, steps: int) -> None:
    """A finite gradient can still overflow the weights, and such a checkpoint would push out a good one."""
    for name, parameter in policy.named_parameters():
        tensors = [parameter, *policy.optimizer.state.get(parameter, {}).values()]
        if not all(each.isfinite().all() for each in tensors if isinstance(each, th.Tensor)):
            raise Divergence(
                f"At step {steps}, {name} or its optimizer state is NaN or infinite, so no checkpoint "
                "was written. Go on from an earlier one, with a lower learning_rate or max_grad_norm."
            )
