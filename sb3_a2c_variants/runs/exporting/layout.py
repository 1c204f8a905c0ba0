"""Which of a run's wrappers go into the file, and which stay around the user's environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.envs.layers import layers
from sb3_a2c_variants.runs.exporting.tensors import Transform
from sb3_a2c_variants.runs.exporting.twins import ACTION_TWINS, OBSERVATION_TWINS, cast

# They have a step() of their own, which hands observations and actions on as they are.
PASSIVE = (
    Monitor,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)


class Layout:
    """
    :param keep: The name of the outermost wrapper that stays around the user's environment.
    :ivar outside: The environment, or the wrapper, whose observations and actions are the file's.
    :ivar inside: The wrappers that go into the file, innermost first.
    :ivar watched: Those above ``outside`` that show no sign of changing observations or actions, but whose code may.
    """

    def __init__(self, envs: VecEnv, normalizer: VecNormalize | None, keep: str | None) -> None:
        *vec_wrappers, base = layers(envs)
        # Its subclass CompiledVecEnv does not call its copies' step().
        chain: list[Any] = _chain(base.envs[0]) if type(base) is DummyVecEnv else [base]
        place = len(chain) - 1 if keep is None else _place_of(keep, chain)
        above = [wrapper for wrapper in chain[:place] if not _is_passive(wrapper)]
        for wrapper in above:
            if not _has_twin(wrapper) and _surely_changes(wrapper):
                raise cannot_go_in(wrapper)
            if type(wrapper) is wrappers.NormalizeObservation and wrapper.update_running_mean:
                raise SettingsError(
                    "the model's file lacks the statistics of NormalizeObservation, so it cannot be exported. "
                    "Train it with `a2c-variants train`, or with normalize_observations=True in place of the wrapper."
                )
        self.outside = chain[place]
        self.watched = [wrapper for wrapper in above if not _has_twin(wrapper)]
        self.inside: list[Any] = [*filter(_has_twin, reversed(above)), *reversed(vec_wrappers)]
        if normalizer is not None and normalizer.norm_obs:
            self.inside.append(normalizer)

    def observation_twins(self) -> list[Transform]:
        twins = []
        for wrapper in self.inside:
            if type(wrapper) not in ACTION_TWINS:
                twins.append(OBSERVATION_TWINS[type(wrapper)](wrapper))
                if isinstance(wrapper, gym.Wrapper):
                    twins.append(cast(wrapper.observation_space))
        return twins

    def action_wrappers(self) -> list[gym.ActionWrapper]:
        """In the order in which an action passes them."""
        return [wrapper for wrapper in reversed(self.inside) if type(wrapper) in ACTION_TWINS]

    def action_twins(self) -> list[Callable[[th.Tensor], th.Tensor]]:
        return [ACTION_TWINS[type(wrapper)](wrapper) for wrapper in self.action_wrappers()]


def name_of(wrapper: Any) -> str:
    return type(wrapper).__name__


def cannot_go_in(wrapper: gym.Wrapper) -> SettingsError:
    name = name_of(wrapper)
    return SettingsError(
        f"the wrapper {name} changes observations or actions, and its code cannot go into an ONNX file. "
        f"Add --keep-wrapper {name}, and use the file on an environment that is still wrapped in it."
    )


def _chain(env: gym.Env) -> list[Any]:
    """Outermost first, down to the environment itself."""
    return [env, *_chain(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _place_of(name: str, chain: list[Any]) -> int:
    names = [name_of(wrapper) for wrapper in chain[:-1]]
    if name not in names:
        choices = [name_of(each) for each in chain[:-1] if not _is_passive(each)]
        remedy = f"Name one of {', '.join(choices)}." if choices else "Leave out --keep-wrapper."
        raise SettingsError(f"the run has no wrapper {name!r} to keep. {remedy}")
    return names.index(name)


def _has_twin(wrapper: gym.Wrapper) -> bool:
    return type(wrapper) in OBSERVATION_TWINS or type(wrapper) in ACTION_TWINS


def _is_passive(wrapper: gym.Wrapper) -> bool:
    stock = gym.RewardWrapper if isinstance(wrapper, gym.RewardWrapper) else gym.Wrapper
    hands_on = type(wrapper) in PASSIVE or not overridden(wrapper, stock, "step", "reset")
    return hands_on and not _surely_changes(wrapper)


def _surely_changes(wrapper: gym.Wrapper) -> bool:
    # AtariWrapper only gathers others, but its name is the one that the user knows.
    return isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper | AtariWrapper) or (
        wrapper.observation_space.shape != wrapper.env.observation_space.shape
        or wrapper.action_space != wrapper.env.action_space
    )
