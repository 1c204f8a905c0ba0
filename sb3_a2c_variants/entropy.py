"""``ent_coef="auto"``: a controller that moves the entropy coefficient to hold a target entropy."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.spaces import choice_bounds

# Gains on the logarithm of the coefficient, for an error of 1 nat in each action dimension. Entropy answers
# slowly, so the integral term alone (SAC's rule) swings round the target; the proportional term damps it.
INTEGRAL_GAIN = 0.02
PROPORTIONAL_GAIN = 8.0
# The bounds keep the integral from winding up while the target is out of reach.
LOWEST, HIGHEST = math.log(1e-5), math.log(100.0)


@dataclass
class EntropyTuner:
    """
    :param integral: The logarithm of the coefficient that is applied when entropy is on target.
    :param error: The last shortfall of entropy, in nats for each action dimension.
    """

    integral: float
    error: float = 0.0

    @property
    def coefficient(self) -> float:
        return math.exp(min(self.integral + PROPORTIONAL_GAIN * self.error, HIGHEST))

    def observe(self, shortfall: float) -> None:
        self.error = min(max(shortfall, -1.0), 1.0)
        self.integral = min(max(self.integral + INTEGRAL_GAIN * self.error, LOWEST), HIGHEST)


def highest_entropy(action_space: spaces.Space, masks: np.ndarray | None = None) -> float:
    """The entropy of a uniform choice: among the allowed actions, on average, if there are ``masks``."""
    if isinstance(action_space, spaces.Box):
        return math.inf
    bounds = choice_bounds(action_space)
    choices = np.diff(bounds)[None] if masks is None else np.add.reduceat(masks, bounds[:-1], axis=1, dtype=int)
    return float(np.log(choices).sum()) / len(choices)


def auto_target(action_space: spaces.Space, masks: np.ndarray | None = None) -> float:
    """``target_entropy="auto"``: half the highest entropy, or 0 nats (a deviation of 0.24) for continuous actions."""
    return 0.0 if isinstance(action_space, spaces.Box) else highest_entropy(action_space, masks) / 2
