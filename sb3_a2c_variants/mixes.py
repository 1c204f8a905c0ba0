"""Mixes of arguments, environments and buffers that cannot work, each refused with its reason."""

from typing import TYPE_CHECKING

from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_a2c_variants import schedules
from sb3_a2c_variants.buffer import overrides
from sb3_a2c_variants.entropy import highest_entropy

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant


def refuse_impossible_mix(model: "A2CVariant") -> None:
    if reason := _horizon(model) or _entropy(model) or _masking(model) or _buffer(model):
        raise ValueError(reason)


def _horizon(model: "A2CVariant") -> str | None:
    if model.bootstrap_steps and model.bootstrap_steps > model.n_steps and not model.full_episodes:
        return (
            f"bootstrap_steps={model.bootstrap_steps} is more than a rollout holds (n_steps={model.n_steps}). "
            "Raise n_steps well above it, or set full_episodes=True."
        )
    return None


def _entropy(model: "A2CVariant") -> str | None:
    target = model.target_entropy
    if model._tuner is None:
        return None
    if model.policy.squash_output:
        return (
            "ent_coef='auto' cannot steer a policy with squash_output=True, whose entropy has no formula to "
            "differentiate. Use a number for ent_coef, or squash_output=False."
        )
    if target == "auto" or isinstance(model.action_space, spaces.Box):
        return None
    schedule, highest = schedules.as_schedule(target), highest_entropy(model.action_space)
    if isinstance(schedule, schedules.Schedule) and not all(0 <= each <= highest for each in schedule.extremes()):
        return f"target_entropy={target!r} is out of reach: {model.action_space} allows 0 to {highest:.4f} nats."
    return None


def _masking(model: "A2CVariant") -> str | None:
    if not model.use_masking:
        return None
    if isinstance(model.action_space, spaces.Box):
        return "use_masking=True needs Discrete, MultiDiscrete or MultiBinary actions, not a Box."
    if model.env is not None and not is_masking_supported(model.env):
        return "use_masking=True needs an action_masks() method. Add one, or wrap in sb3_contrib's ActionMasker."
    return None


def _buffer(model: "A2CVariant") -> str | None:
    kind = type(model.rollout_buffer)
    in_use = {
        "bootstrap_steps": model.bootstrap_steps is not None,
        "stop_gradient": not model.stop_gradient,
        "vtrace": getattr(model, "vtrace", False),
        "full_episodes": model.full_episodes,
        "use_masking": model.use_masking,
        "a recurrent policy": isinstance(model.policy, RecurrentActorCriticPolicy),
    }
    # What each of a buffer's own methods would silently undo.
    broken_by = {
        "compute_returns_and_advantage": {"bootstrap_steps", "stop_gradient", "vtrace"} - kind.honours,
        "add": {"stop_gradient", "vtrace", "full_episodes"} - kind.honours,
        "get": set(in_use) - {"bootstrap_steps"},
        "_get_samples": set(in_use) - {"bootstrap_steps"},
    }
    for method, settings in broken_by.items():
        for setting in sorted(settings):
            if in_use[setting] and overrides(kind, method):
                shown = f"{setting}={getattr(model, setting)}" if setting.isidentifier() else setting
                remedy = "" if "get" in method else f", or, if it is right under it, give it honours = {{{setting!r}}}"
                return f"{kind.__name__} has its own {method}(), which cannot honour {shown}. Drop one of them{remedy}."
    return None
