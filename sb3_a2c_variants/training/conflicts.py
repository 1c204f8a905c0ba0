"""Settings that cannot work together, or with this policy, environment or buffer. Each is refused with its reason."""

import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants import schedules
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.compat.sb3 import BUFFER_SAMPLING
from sb3_a2c_variants.engines.selector import why_custom
from sb3_a2c_variants.envs.statistics import normalizers
from sb3_a2c_variants.normalization import Normalizing, PopArt, rescales_actions
from sb3_a2c_variants.training.entropy import highest_entropy, initial_coefficient
from sb3_a2c_variants.training.natural_gradient import why_not_natural
from sb3_a2c_variants.training.settings import Settings


def refuse_conflicts(settings: Settings, policy: ActorCriticPolicy, env: VecEnv | None, buffer: Any) -> None:
    for reason in (
        _horizon(settings),
        _entropy(settings, policy),
        _masking(settings, policy, env),
        _lstm(policy),
        _floor(settings, policy),
        _natural_gradient(settings, policy),
        _normalizers(settings, policy),
        _buffer(settings, policy, buffer),
    ):
        if reason:
            raise ValueError(reason)
    refuse_normalizing_twice(settings, env)


def refuse_normalizing_twice(settings: Settings, env: VecEnv | None) -> None:
    if settings.normalize_observations and env is not None and any(each.norm_obs for each in normalizers(env)):
        raise ValueError(
            "normalize_observations=True takes raw observations, and this VecNormalize has normalised them already. "
            "Take the wrapper off, or give it norm_obs=False."
        )


def refuse_own_rollout(settings: Settings, policy: ActorCriticPolicy) -> None:
    """For a rollout that a subclass has collected with a loop of its own."""
    if lost := _in_use(settings, _in_the_rollout(settings)) + _memory(policy):
        raise ValueError(
            f"{lost[0]} cannot be honoured by this collect_rollouts(), which fills the buffer by itself. "
            "Have it call super().collect_rollouts()."
        )


def unhonoured_by_own_update(settings: Settings, honours: Iterable[str]) -> str | None:
    """The error for a subclass whose ``train()`` changes the weights with a loss of its own, if that loses anything."""
    names = [*settings.declared("acts_in")]
    # Stock knows these two, but only as a flag and as a number.
    names += [
        name for name in ("normalize_advantage", "ent_coef") if not isinstance(getattr(settings, name), Real | np.bool_)
    ]
    if lost := _in_use(settings, [name for name in names if name not in honours]):
        return (
            f"{lost[0]} is not honoured by this class's train(), which makes the update by itself. Have it call "
            f"super().train() or, if it does honour that, give the class honours = {{{lost[0].split('=')[0]!r}}}."
        )
    return None


def _in_the_rollout(settings: Settings) -> list[str]:
    """The variants that need more of a rollout than stock's loop and buffer keep."""
    return [name for name, place in settings.declared("acts_in").items() if place == "rollout"]


def _in_use(settings: Settings, names: Iterable[str]) -> list[str]:
    return [f"{name}={getattr(settings, name)}" for name in settings.switched_on(names)]


def _memory(policy: ActorCriticPolicy) -> list[str]:
    return ["A recurrent policy"] if isinstance(policy, RecurrentActorCriticPolicy) else []


def _horizon(settings: Settings) -> str | None:
    if settings.bootstrap_steps and settings.bootstrap_steps > settings.n_steps and not settings.full_episodes:
        return (
            f"bootstrap_steps={settings.bootstrap_steps} is more than a rollout holds (n_steps={settings.n_steps}). "
            "Raise n_steps well above it, or set full_episodes=True."
        )
    return None


def _entropy(settings: Settings, policy: ActorCriticPolicy) -> str | None:
    target, space = settings.target_entropy, policy.action_space
    if initial_coefficient(settings.ent_coef) is None:
        if target != "auto":  # Not an error, so that a grid over ent_coef can keep one target for all its runs.
            warnings.warn(f"target_entropy={target!r} has no effect unless ent_coef is 'auto'.", stacklevel=1)
        return None
    if getattr(policy.action_dist, "bijector", None):
        return (
            "ent_coef='auto' cannot steer a policy with squash_output=True, whose entropy has no formula to "
            "differentiate. Use a number for ent_coef, or squash_output=False."
        )
    if target == "auto" or isinstance(space, spaces.Box):
        return None
    schedule, highest = schedules.as_schedule(target), highest_entropy(space)
    if isinstance(schedule, schedules.Schedule) and not all(0 <= each <= highest for each in schedule.extremes()):
        return f"target_entropy={target!r} is out of reach: {space} allows 0 to {highest:.4f} nats."
    return None


def _masking(settings: Settings, policy: ActorCriticPolicy, env: VecEnv | None) -> str | None:
    if not settings.use_masking:
        return None
    if isinstance(policy.action_space, spaces.Box):
        return "use_masking=True needs Discrete, MultiDiscrete or MultiBinary actions, not a Box."
    if env is not None and not is_masking_supported(env):
        return "use_masking=True needs an action_masks() method. Add one, or wrap in sb3_contrib's ActionMasker."
    return None


def _floor(settings: Settings, policy: ActorCriticPolicy) -> str | None:
    if not settings.switched_on(["probability_floor"]):
        return None
    if isinstance(policy.action_space, spaces.Box):
        return "probability_floor needs discrete actions. For a Box, use ent_coef."
    if reason := why_custom(policy):
        return f"probability_floor cannot be applied to this policy: {reason}. Set probability_floor=0."
    return None


def _natural_gradient(settings: Settings, policy: ActorCriticPolicy) -> str | None:
    if not settings.natural_gradient:
        if settings.switched_on(["target_kl"]):
            warnings.warn("target_kl has no effect unless natural_gradient=True.", stacklevel=1)
        return None
    if settings.critic_learning_rate is not None:
        return "natural_gradient=True finds the size of the critic's step by itself. Leave out critic_learning_rate."
    if reason := why_not_natural(policy) or why_custom(policy):
        return f"natural_gradient=True cannot train this policy: {reason}. Set natural_gradient=False."
    return None


def _normalizers(settings: Settings, policy: ActorCriticPolicy) -> str | None:
    """For a policy, or a critic's last layer, that has been replaced."""
    has = {
        "normalize_observations": isinstance(policy, Normalizing) and policy.normalizes_observations,
        "normalize_values": isinstance(getattr(policy, "value_net", None), PopArt),
    }
    if isinstance(policy.action_space, spaces.Box):
        has["rescale_actions"] = rescales_actions(policy)
    for name, value in has.items():
        if value != getattr(settings, name):
            return (
                f"model.policy is now one for {name}={value}, but the model has {name}={not value}. "
                "Take the policy from a model with the same normalisers, or copy weights into the model's own."
            )
    return None


def _lstm(policy: ActorCriticPolicy) -> str | None:
    for option in ("bidirectional", "batch_first", "proj_size") if _memory(policy) else ():
        if getattr(policy.lstm_actor, option, False):
            return f"sb3-contrib's recurrent policies cannot run an LSTM with {option}. Take it out of lstm_kwargs."
    return None


def _buffer(settings: Settings, policy: ActorCriticPolicy, buffer: Any) -> str | None:
    kind = type(buffer).__name__
    if not isinstance(buffer, RolloutBuffer):  # While A3C learns, callbacks are shown a stand-in.
        return None
    if not isinstance(buffer, VariantBuffer):
        return (
            f"model.rollout_buffer has been replaced by a {kind}. To change a rollout's length, set "
            "model.n_steps alone. For a buffer of your own, pass rollout_buffer_class."
        )
    buffer.find_own_methods()
    own = buffer.own_methods
    for method in sorted(own.intersection(BUFFER_SAMPLING)):
        if lost := _in_use(settings, _in_the_rollout(settings)) + _memory(policy):
            return f"{lost[0]} cannot be honoured by {kind}'s own {method}(). Drop one of them."
    at_risk = {
        "compute_returns_and_advantage": ("bootstrap_steps", "stop_gradient", "vtrace"),
        "add": ("full_episodes", "stop_gradient", "vtrace"),
    }
    for method in sorted(own & at_risk.keys()):
        if lost := _in_use(settings, [name for name in at_risk[method] if name not in buffer.honours]):
            return (
                f"{lost[0]} cannot be honoured by {kind}'s own {method}(). Drop one of them or, if the buffer is "
                f"right under it, give it honours = {{{lost[0].split('=')[0]!r}}}."
            )
    return None
