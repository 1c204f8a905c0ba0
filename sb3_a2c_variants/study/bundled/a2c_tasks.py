"""Small tasks whose right answer is known."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class _Tabular(gym.Env):
    """States are observed one-hot, and every episode starts in state 0."""

    def __init__(self, n_states: int) -> None:
        self.observation_space = spaces.Box(0, 1, (n_states,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.observations = np.eye(n_states, dtype=np.float32)
        self.state = 0

    def move(self, action: int) -> float | None:
        """Change ``state``, or return the reward that ends the episode."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return self.observations[0].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = self.move(action)
        return self.observations[self.state].copy(), reward or 0.0, reward is not None, False, {}


class ASplit(_Tabular):
    """Sutton and Barto's example 11.2: A leads to B or C by chance; B ends with 1, C with 0. Actions do nothing."""

    def __init__(self) -> None:
        super().__init__(3)

    def move(self, action: int) -> float | None:
        if self.state > 0:
            return float(self.state == 1)
        self.state = 1 + int(self.np_random.random() < 0.5)
        return None


class Decoy(_Tabular):
    """A corridor: action 1 walks on, 0 leaves. Leaving at once pays ``decoy``, later 0; the far end pays 1."""

    def __init__(self, rooms: int = 6, decoy: float = 0.2) -> None:
        super().__init__(rooms)
        self.decoy = decoy

    def move(self, action: int) -> float | None:
        if action == 0:
            return self.decoy if self.state == 0 else 0.0
        if self.state == len(self.observations) - 1:
            return 1.0
        self.state += 1
        return None
