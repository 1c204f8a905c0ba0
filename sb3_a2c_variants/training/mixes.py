"""Mixes of arguments, environments and buffers that cannot work, each refused with its reason."""

import warnings
from typing import TYPE_CHECKING

from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_a2c_variants import schedules
from sb3_a2c_variants.buffer import VariantBuffer, extended, overrides
from sb3_a2c_variants.training.entropy import highest_entropy

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant


def refuse_impossible_mix(model: "A2CVariant") -> None:
    if reason := _horizon(model) or _entropy(model) or _masking(model) or _lstm(model) or _buffer(model):
        raise ValueError(reason)


def refuse_foreign_rollout(model: "A2CVariant") -> None:
    """For a rollout that a subclass has collected by its own loop, which knows nothing of these settings."""
    if settings := [shown for name, shown in _variants_in_use(model).items() if name != "bootstrap_steps"]:
        raise ValueError(
            f"{settings[0]} cannot be honoured by this collect_rollouts(), which fills the buffer by itself. "
            "Have it call super().collect_rollouts()."
        )


def _variants_in_use(model: "A2CVariant") -> dict[str, str]:
    """The settings that stock's buffer and loop lack, each with the words for it in an error."""
    off = {
        "bootstrap_steps": None,
        "stop_gradient": True,
        "vtrace": False,
        "full_episodes": False,
        "use_masking": False,
    }
    in_use = {name: f"{name}={value}" for name in off if (value := getattr(model, name, False)) != off[name]}
    return in_use | ({"recurrence": "A recurrent policy"} if _is_recurrent(model) else {})


def _is_recurrent(model: "A2CVariant") -> bool:
    return isinstance(model.policy, RecurrentActorCriticPolicy)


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
        if target != "auto":  # Not an error, so that a grid over ent_coef can keep one target for all its runs.
            warnings.warn(f"target_entropy={target!r} has no effect unless ent_coef is 'auto'.", stacklevel=1)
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


def _lstm(model: "A2CVariant") -> str | None:
    for option in ("bidirectional", "batch_first", "proj_size") if _is_recurrent(model) else ():
        if getattr(model.policy.lstm_actor, option, False):
            return f"sb3-contrib's recurrent policies cannot run an LSTM with {option}. Take it out of lstm_kwargs."
    return None


def _buffer(model: "A2CVariant") -> str | None:
    present = type(model.rollout_buffer)  # While A3C learns, a stand-in that is no buffer at all.
    if issubclass(present, RolloutBuffer) and not issubclass(present, VariantBuffer):
        return (
            f"model.rollout_buffer has been replaced by a {present.__name__}. To change a rollout's length, set "
            "model.n_steps alone. For a buffer of your own, pass rollout_buffer_class."
        )
    kind = extended(model.rollout_buffer_class, isinstance(model.observation_space, spaces.Dict))
    in_use = _variants_in_use(model)
    # What each of a buffer's own methods would silently undo.
    broken_by = {
        "compute_returns_and_advantage": {"bootstrap_steps", "stop_gradient", "vtrace"} - kind.honours,
        "add": {"stop_gradient", "vtrace", "full_episodes"} - kind.honours,
        "get": set(in_use) - {"bootstrap_steps"},
        "_get_samples": set(in_use) - {"bootstrap_steps"},
    }
    for method, settings in broken_by.items():
        for setting in sorted(settings & set(in_use)) if overrides(kind, method) else ():
            remedy = (
                "" if "get" in method else f", or, if the buffer is right under it, give it honours = {{{setting!r}}}"
            )
            return (
                f"{in_use[setting]} cannot be honoured by {kind.__name__}'s own {method}(). Drop one of them{remedy}."
            )
    return None
