"""
What a checkpoint holds besides the model: the random streams, an open rollout and the environments.

It names no class of this package, so that a later release can read it whatever has been renamed.
"""

import pickle
import warnings
from typing import Any

import cloudpickle
import torch as th

from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.common import random_streams
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs.state import NotRestorable
from sb3_a2c_variants.persistence.archive import Archive, Unreadable

MEMBER = "run.pkl"


def capture(model: VariantBase) -> bytes:
    _refuse_divergence(model)
    run: dict[str, Any] = {"streams": random_streams.capture(model.device), "noise": model._noise.state()}
    try:
        # A pickle of its own: the rest is still of use if this cannot be opened.
        run["episodes"] = cloudpickle.dumps(_episodes(model))
    except NotRestorable as error:
        run["why_no_episodes"] = str(error)
    return pickle.dumps(run)


def restore(model: VariantBase, archive: Archive) -> None:
    run = pickle.loads(archive.members[MEMBER])
    model._noise = Noise.from_state(run["noise"])
    try:
        if "episodes" not in run:
            raise NotRestorable(run["why_no_episodes"])
        _go_on_with(model, archive.unpickle(run["episodes"]))
    except (NotRestorable, Unreadable) as error:
        warnings.warn(
            "New episodes begin, so the run will not be exactly the one that was stopped. "
            f"The environment's state was not restored: {error}.",
            stacklevel=3,
        )
        assert model.env is not None
        model.env.seed(model._noise.new_seed())  # The model's seed would replay the run's first episodes.
    random_streams.restore(run["streams"], model.device)


def _episodes(model: VariantBase) -> dict[str, Any]:
    is_open = model._rollout_is_open and model._last_obs is not None
    return {
        "envs": model._env_state(),
        "n_envs": model.n_envs,
        "position": (model._last_obs, model._last_episode_starts, model._memory),
        "open_rollout": model.rollout_buffer.open_state() if is_open else None,
    }


def _go_on_with(model: VariantBase, episodes: dict[str, Any]) -> None:
    if episodes["n_envs"] != model.n_envs:
        raise NotRestorable(f"the run had {episodes['n_envs']} environments, not {model.n_envs}")
    model._restore_env_state(episodes["envs"])
    model._last_obs, model._last_episode_starts, model._memory = episodes["position"]
    if episodes["open_rollout"] and _can_be_finished(episodes["open_rollout"], model):
        model.rollout_buffer.reopen(episodes["open_rollout"])
        model._rollout_is_open = True


def _can_be_finished(rollout: dict[str, Any], model: VariantBase) -> bool:
    """Not if ``load_checkpoint`` has changed what a rollout holds."""
    has_masks = bool(rollout["masks"]) if rollout["pos"] else model.use_masking
    return has_masks == model.use_masking and (rollout["episode_lengths"] is not None) == model.full_episodes


def _refuse_divergence(model: VariantBase) -> None:
    """A finite gradient can still overflow the weights, and such a checkpoint would push out a good one."""
    for name, parameter in model.policy.named_parameters():
        tensors = [parameter, *model.policy.optimizer.state.get(parameter, {}).values()]
        if not all(each.isfinite().all() for each in tensors if isinstance(each, th.Tensor)):
            raise FloatingPointError(
                f"At step {model.num_timesteps}, {name} or its optimizer state is NaN or infinite, so no checkpoint "
                "was written. Go on from an earlier one, with a lower learning_rate or max_grad_norm."
            )
