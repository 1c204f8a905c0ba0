"""An ``A2CVariant``'s parts: built from its attributes, and kept in step when one of those is set."""

from dataclasses import replace
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import get_device

from sb3_a2c_variants.buffer import TARGET_SETTINGS, VariantBuffer
from sb3_a2c_variants.schedules import as_schedule
from sb3_a2c_variants.training import building
from sb3_a2c_variants.training.conflicts import refuse_conflicts
from sb3_a2c_variants.training.settings import Settings


def settings_in(model: Any, loading_onto: th.device | str | None) -> Settings:
    """SB3's ``load`` puts the saved settings straight into the attributes."""
    attributes = {name: value for name, value in vars(model).items() if name in model.settings.rules()}
    return replace(model.settings, **attributes | {"device": loading_onto or model.settings.device})


def policy_and_device(model: Any, loading_onto: th.device | str | None) -> tuple[ActorCriticPolicy, th.device]:
    """:param loading_onto: The device that was given to ``load``, which is about to fill in the weights."""
    settings, spaces = model.settings, (model.observation_space, model.action_space)
    policy = building.make_policy(model.policy_class, settings, *spaces, model.lr_schedule, bool(loading_onto))
    stays_on_cpu = settings.device == "auto" and building.is_faster_on_cpu(policy, settings, model.n_envs)
    device = get_device("cpu" if stays_on_cpu else loading_onto or model.device)
    policy = policy.to(device)
    if settings.use_sde and device.type != "cpu":  # The matrices that the policy drew when it was built stay behind.
        policy.reset_noise()
    return policy, device


def checked_buffer(model: Any) -> VariantBuffer:
    """A new buffer, unless the settings conflict with it, the policy or the environment."""
    spaces = model.observation_space, model.action_space
    buffer = building.make_buffer(model.settings, *spaces, model.n_envs, model.device)
    refuse_conflicts(model.settings, model.policy, model.env, buffer)
    return buffer


def hand_to_parts(model: Any, name: str, value: Any) -> None:
    """Check an attribute's new value, and tell the parts that use it."""
    if name == "policy":
        model.engines.policy = value
        return
    # Setting lr_schedule is SB3's way of changing the rate.
    settings = model.settings.changed("learning_rate" if name == "lr_schedule" else name, value)
    if model.until_learn_ends:  # Between calls, settings may conflict on their way to a sound state.
        refuse_conflicts(settings, model.policy, model.env, model.rollout_buffer)
    model.engines.configure(settings.engine, settings.use_masking)
    model.learner.configure(settings)
    model.settings = settings
    if name == "learning_rate":
        vars(model)["lr_schedule"] = as_schedule(value)
    elif name in TARGET_SETTINGS:
        setattr(model.rollout_buffer, name, value)
