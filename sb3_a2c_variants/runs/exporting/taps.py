"""See what passes between the layers of an environment, without changing how they are nested."""

from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class Tap:
    """:ivar observation: A copy of the last one that the layer returned."""

    def __init__(self, layer: gym.Env | VecEnv, on_call: Callable[[Any], None] = lambda call: None) -> None:
        self.observation: Any = None
        self._on_call = on_call
        for name in ("reset", "step", "step_wait") if isinstance(layer, VecEnv) else ("reset", "step"):
            setattr(layer, name, self._tapped(name, getattr(layer, name)))

    def _tapped(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)  # Gymnasium's checker reads the signature.
        def tapped(*arguments: Any, **keywords: Any) -> Any:
            action = deepcopy([*arguments, *keywords.values()]) if name == "step" else None
            result = method(*arguments, **keywords)
            self.observation = deepcopy(result[0] if isinstance(result, tuple) else result)
            self._on_call((name, action, self.observation))
            return result

        return tapped


class Watcher:
    """Finds out whether a wrapper hands on each action and each observation, once and as it is."""

    def __init__(self, wrapper: gym.Wrapper) -> None:
        self.wrapper = wrapper
        self._above: list[Any] = []
        self._below: list[Any] = []
        Tap(wrapper, self._above.append)
        Tap(wrapper.env, self._below.append)

    def saw_a_change(self) -> bool:
        """Since it was last asked."""
        try:
            np.testing.assert_equal(self._above, self._below)
        except AssertionError:
            return True
        self._above.clear()
        self._below.clear()
        return False
