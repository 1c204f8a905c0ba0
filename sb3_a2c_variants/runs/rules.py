"""A user's own rule, such as a base-stock policy, playing in a model's place."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.references import resolve
from sb3_a2c_variants.study.run.episodes import Step
from sb3_a2c_variants.study.run.training import with_its_line
from sb3_a2c_variants.study.run.user_code import activate
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.sources import local_files

_OPTIONAL = ("episode_start", "action_masks")


def names_rule(run: Any) -> bool:
    if not isinstance(run, str) or Path(run).is_dir():
        return callable(run)
    home, _, name = run.rpartition(":")
    return run.endswith(".py") or (bool(home) and name.isidentifier() and not Path(run).exists())


class Rule:
    """It plays one episode at a time, so that the function may keep state.

    :param rule: A function or its name. It also gets ``episode_start`` and ``action_masks`` if it takes them.
    """

    def __init__(self, rule: str | Callable[..., Any]) -> None:
        self.name = rule if isinstance(rule, str) else getattr(rule, "__name__", type(rule).__name__)
        self._code: Setup | None = None
        self._function = self._imported(rule) if isinstance(rule, str) else rule
        signature = inspect.signature(self._function)
        self._takes = signature.parameters.keys() & _OPTIONAL
        try:
            signature.bind(None, **dict.fromkeys(self._takes))
        except TypeError as error:
            raise SettingsError(f"{self.name} must be a function of one observation: {error}.") from None

    def act(self, env: VecEnv, observations: Any, episode_starts: np.ndarray) -> Step:
        masks = get_action_masks(env) if "action_masks" in self._takes else None
        optional = {"episode_start": bool(episode_starts[0]), "action_masks": None if masks is None else masks[0]}
        try:
            action = self._function(_first(observations), **{name: optional[name] for name in self._takes})
        except Exception as error:
            if self._code is None:
                raise
            raise with_its_line(error, self._code) from error
        return Step(observations, episode_starts, masks, self._as_batch(action, env.action_space))

    def _imported(self, reference: str) -> Callable[..., Any]:
        if reference.endswith(".py"):
            raise SettingsError(f"name the function too, as in {reference}:my_rule.")
        self._code = code = Setup({}, Path.cwd(), local_files([reference], Path.cwd()))
        activate(code)
        try:
            found = resolve(reference, code.root)
        except Exception as error:
            raise with_its_line(error, code) from error
        if not callable(found) or isinstance(found, type):
            raise SettingsError(f"{reference} must be a function of one observation, or a callable object.")
        return found

    def _as_batch(self, action: Any, space: gym.Space) -> np.ndarray:
        """A continuous action is clipped, as a model's is."""
        if space.shape is None and space.contains(action):  # A dictionary or a tuple.
            return np.fromiter([action], object)
        with suppress(TypeError, ValueError):
            values = np.reshape(np.asarray(action, float), space.shape or ())
            if isinstance(space, gym.spaces.Box):
                values = np.clip(values, space.low, space.high)
            if np.isfinite(values).all():
                typed = values.astype(space.dtype)
                if (typed.dtype.kind == "f" or (typed == values).all()) and space.contains(typed):
                    return typed[np.newaxis]
        raise SettingsError(f"{self.name} returned {action!r:.80}, which is not an action of {space!r:.200}.")


def _first(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: _first(part) for key, part in observations.items()}
    return tuple(map(_first, observations)) if isinstance(observations, tuple) else observations[0]
