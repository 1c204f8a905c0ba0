"""Gymnasium's toy-text environments, from their transition tables."""

from typing import Any

import numpy as np
from numpy.random import Generator

from sb3_a2c_variants.envs.compiled.port import Port

THRESHOLD, NEXT_STATE, REWARD, TERMINATED = range(4)


class Tabular(Port):
    """For an environment with ``initial_state_distrib`` and ``P[state][action]``, a list of possible outcomes."""

    state_size = 1

    def __init__(self, original: Any) -> None:
        if getattr(original, "fickle_passenger", False):
            raise ValueError("Taxi's fickle passenger is not in its transition table. Use `vectorize: dummy`.")
        super().__init__(original)
        most = max(len(outcomes) for by_action in original.P.values() for outcomes in by_action.values())
        self.table = np.zeros((original.observation_space.n, original.action_space.n, most, 4))
        for state, by_action in original.P.items():
            for action, outcomes in by_action.items():
                self.table[state, action, : len(outcomes)] = outcomes
        self.table[..., THRESHOLD] = self.table[..., THRESHOLD].cumsum(axis=-1)
        self.first_thresholds = np.cumsum(original.initial_state_distrib)

    def reset_state(self, state: np.ndarray, rng: Generator) -> None:
        state[0] = _drawn(self.first_thresholds, rng)

    def step_state(self, state: np.ndarray, action: int, rng: Generator) -> tuple[float, bool]:
        outcomes = self.table[int(state[0]), action]
        outcome = outcomes[_drawn(outcomes[:, THRESHOLD], rng)]
        state[0] = outcome[NEXT_STATE]
        return outcome[REWARD], outcome[TERMINATED] != 0

    def _shown(self) -> dict[str, Any]:
        return {"s": int(self.state[0]), "lastaction": None, "taxi_orientation": 0}


def _drawn(thresholds: np.ndarray, rng: Generator) -> int:
    """An index, from cumulative probabilities."""
    draw = rng.random()
    for index in range(len(thresholds)):
        if thresholds[index] > draw:
            return index
    return 0
