"""Small tasks whose right answer is known."""

import numpy as np
from gymnasium import spaces
from numpy.random import Generator

from sb3_a2c_variants.envs import CompiledEnv


class _Tabular(CompiledEnv):
    """States are observed one-hot, and every episode starts in state 0."""

    state_size = 1

    def __init__(self, n_states: int) -> None:
        self.observation_space = spaces.Box(0, 1, (n_states,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.observations = np.eye(n_states)

    def observe(self, state: np.ndarray) -> np.ndarray:
        return self.observations[int(state[0])]


class ASplit(_Tabular):
    """Sutton and Barto's example 11.2: A leads to B or C by chance; B ends with 1, C with 0. Actions do nothing."""

    def __init__(self) -> None:
        super().__init__(3)

    def step_state(self, state: np.ndarray, action: int, rng: Generator) -> tuple[float, bool]:
        if state[0] > 0:
            return 1.0 if state[0] == 1 else 0.0, True
        state[0] = 2 if rng.random() < 0.5 else 1
        return 0.0, False


class Decoy(_Tabular):
    """A corridor: action 1 walks on, 0 leaves. Leaving at once pays ``decoy``, later 0; the far end pays 1."""

    def __init__(self, rooms: int = 6, decoy: float = 0.2) -> None:
        super().__init__(rooms)
        self.decoy = float(decoy)

    def step_state(self, state: np.ndarray, action: int, rng: Generator) -> tuple[float, bool]:
        if action == 0:
            return self.decoy if state[0] == 0 else 0.0, True
        if state[0] == len(self.observations) - 1:
            return 1.0, True
        state[0] += 1
        return 0.0, False
