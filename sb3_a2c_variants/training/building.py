"""A model's policy and buffer, from its settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from sb3_a2c_variants.buffer import VariantBuffer, extended
from sb3_a2c_variants.common.rules import refuse_unknown_arguments
from sb3_a2c_variants.common.spaces import fits_a_cnn, parts, refuse_unusable_keys, with_python_sizes
from sb3_a2c_variants.normalization import normalizing
from sb3_a2c_variants.training.settings import Settings

# Multiply-adds in one step. With fewer, the CPU is done before a GPU has been sent the observations.
GPU_PAYS_FROM = 20_000_000
FIRST_BIAS_DEVIATION = 0.5


def policy_class_for(policy: Any, aliases: Mapping[str, type]) -> Any:
    if isinstance(policy, str):
        if policy not in aliases:
            raise ValueError(f"policy={policy!r} is unknown. Use one of {', '.join(aliases)}, or a class.")
    elif not (isinstance(policy, type) and issubclass(policy, ActorCriticPolicy)):
        raise ValueError(
            f"policy={policy!r} must be a name such as 'MlpPolicy' or a subclass of SB3's ActorCriticPolicy. "
            "For action masks, use 'MlpPolicy' with use_masking=True."
        )
    return policy


def with_own_kwargs(settings: Settings) -> Settings:
    """With copies of the user's dictionaries, and stock's default optimizer, which keeps any ``optimizer_kwargs``."""
    given = settings.policy_kwargs or {}
    kwargs = {name: dict(value) if isinstance(value, dict) else value for name, value in given.items()}
    if settings.use_rms_prop and "optimizer_class" not in kwargs:
        kwargs["optimizer_class"] = th.optim.RMSprop
        defaults = {"alpha": 0.99, "eps": settings.rms_prop_eps, "weight_decay": 0}
        kwargs["optimizer_kwargs"] = defaults | (kwargs.get("optimizer_kwargs") or {})
    return replace(settings, policy_kwargs=kwargs, rollout_buffer_kwargs=dict(settings.rollout_buffer_kwargs or {}))


def make_policy(
    kind: Any,
    settings: Settings,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Callable[[float], float],
    will_be_loaded: bool,
) -> ActorCriticPolicy:
    taken, kwargs = inspect.signature(kind).parameters, settings.policy_kwargs or {}
    if all(each.kind is not each.VAR_KEYWORD for each in taken.values()):
        refuse_unknown_arguments(kwargs, taken, f"policy_kwargs: {kind.__name__}")
    default_extractor = getattr(taken.get("features_extractor_class"), "default", CombinedExtractor)
    extractor = kwargs.get("features_extractor_class", default_extractor)
    if isinstance(observation_space, spaces.Dict) and extractor.__name__ in ("FlattenExtractor", "NatureCNN"):
        raise ValueError("Dict observations need 'MultiInputPolicy' or 'MultiInputLstmPolicy'.")
    if extractor is CombinedExtractor:
        refuse_unusable_keys(observation_space)
    # Orthogonal weights take a large network far longer to draw than saved ones take to read.
    skips_init = will_be_loaded and kind.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    changes = {"ortho_init": False} if skips_init else {}
    seen = _with_small_images_flat(observation_space) if extractor is CombinedExtractor else observation_space
    with with_python_sizes(seen) as space:
        built = normalizing(kind) if settings.normalizes else kind
        policy = built(space, action_space, lr_schedule, use_sde=settings.use_sde, **kwargs | changes)
    if seen is not observation_space:
        policy.observation_space = observation_space
    if settings.fan_in_init:
        _spread_first_layers(policy)
    if settings.normalizes:
        policy.add_normalizers(settings.normalize_observations, settings.normalize_values, settings.rescale_actions)
    if skips_init:
        policy.ortho_init = kwargs.get("ortho_init", True)
    return policy


@th.no_grad()
def _spread_first_layers(policy: ActorCriticPolicy) -> None:
    """
    Give each unit of the first hidden layers an input of variance 2, if the features have variance 1 (He et al. 2015).

    Orthogonal weights give 64 units that read 3 numbers a variance of 0.09, where tanh is a straight line.
    """
    for name in ("policy_net", "value_net"):
        stack = getattr(policy.mlp_extractor, name, None)
        if not isinstance(stack, nn.Sequential):
            raise ValueError("fan_in_init=True needs SB3's mlp_extractor. Set it to False, and initialise your own.")
        for layer in stack[:1]:  # type: ignore[attr-defined]
            layer.weight *= (2 / layer.weight.square().sum(1).mean()).sqrt()
            layer.bias.normal_(0, FIRST_BIAS_DEVIATION)


def _with_small_images_flat(space: Any) -> spaces.Space:
    """SB3's ``CombinedExtractor`` gives every image a CNN, and fails on one that is too small. It flattens floats."""
    small = [key for key, part in parts(space).items() if is_image_space(part) and not fits_a_cnn(part)]
    if not small or not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(key, spaces.Box(0, 1, part.shape) if key in small else part) for key, part in space.items()])


def is_faster_on_cpu(policy: ActorCriticPolicy, settings: Settings, n_envs: int) -> bool:
    """For ``device="auto"``. An extractor with weights, such as a CNN, may use each of them many times."""
    is_small = n_envs * sum(each.numel() for each in policy.parameters()) < GPU_PAYS_FROM
    return (
        settings.engine == "numba"
        or settings.natural_gradient
        or (is_small and not [*policy.features_extractor.parameters()])
    )


def make_buffer(
    settings: Settings, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int, device: th.device
) -> VariantBuffer:
    buffer = extended(settings.rollout_buffer_class, isinstance(observation_space, spaces.Dict))(
        settings.n_steps,
        observation_space,
        action_space,
        device=device,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        n_envs=n_envs,
        **settings.rollout_buffer_kwargs or {},
    )
    buffer.bootstrap_steps = settings.bootstrap_steps
    return buffer
