"""``ent_coef="auto"``: a controller that moves the entropy coefficient to hold a target entropy."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.common.spaces import choice_bounds

# Entropy answers slowly, so the integral term alone (SAC's rule) swings round the target.
# The proportional term damps that.
PROPORTIONAL_GAIN, INTEGRAL_GAIN = 3.0, 0.02
# The weight of the newest update in the running means.
SHORTFALL_SMOOTHING, SCALE_SMOOTHING = 0.2, 0.02
# The shortfall's mean spans at least this many samples. With fewer, each state's own entropy is pushed to the target.
FEWEST_SAMPLES = 200
# From this shortfall on, the scale does not fall.
COLLAPSE_SHORTFALL = 0.15
# The bounds on the push. A penalty makes the policy surer of whatever it prefers, which at first is noise, so the
# lower bound starts at zero and opens with each update.
HIGHEST, LOWEST, OPENING = 3.0, -0.5, -2e-4

UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@dataclass
class EntropyTuner:
    """
    A PI controller. Its push is in units of the advantages' size, so that it works alike at any scale of reward::

        coefficient = scale * (integral + PROPORTIONAL_GAIN * shortfall)

    :param coefficient: For the next update. It is negative where entropy would otherwise stay above the target.
    :param scale: The root mean square of the actor's weights, as a running mean; 0 before the first update.
    :param shortfall: Target minus entropy, in nats for each action dimension, as a running mean.
    :param lowest: The present lower bound on the push.
    """

    coefficient: float
    scale: float = 0.0
    shortfall: float = 0.0
    integral: float = 0.0
    lowest: float = 0.0

    def observe(self, shortfall: float, d_log_probs: np.ndarray, samples: int) -> None:
        """Take in an update. Each of ``d_log_probs`` is minus the actor's weight, over about ``samples``."""
        scale = max(math.sqrt(float(d_log_probs.dot(d_log_probs)) * samples), 1e-8)
        if not self.scale:
            self.scale, self.integral = scale, min(self.coefficient / scale, HIGHEST)
        # A policy that grows certain has smaller advantages, which must not weaken the push that would stop it.
        if scale > self.scale or self.shortfall < COLLAPSE_SHORTFALL:
            self.scale += SCALE_SMOOTHING * (scale - self.scale)
        self.shortfall += min(SHORTFALL_SMOOTHING, samples / FEWEST_SAMPLES) * (shortfall - self.shortfall)
        self.lowest = max(self.lowest + OPENING, LOWEST)
        push = self.integral + PROPORTIONAL_GAIN * self.shortfall
        if self.lowest < push < HIGHEST:  # Otherwise the integral would wind up while the target is out of reach.
            self.integral += INTEGRAL_GAIN * self.shortfall
        self.coefficient = self.scale * min(max(push, self.lowest), HIGHEST)


def initial_coefficient(ent_coef: Any) -> float | None:
    """Where ``"auto"`` or ``"auto_0.01"`` starts; ``None`` for any other value."""
    if not isinstance(ent_coef, str) or not ent_coef.startswith("auto"):
        return None
    try:
        start = 0.01 if ent_coef == "auto" else float(ent_coef.removeprefix("auto_"))
    except ValueError:
        return None
    return start if 0 < start < math.inf else None


def highest_entropy(action_space: spaces.Space, masks: np.ndarray | None = None) -> float:
    """The entropy of a uniform discrete choice: among the allowed actions, on average, if there are ``masks``."""
    if masks is None and isinstance(action_space, spaces.Discrete):
        return math.log(action_space.n)
    bounds = choice_bounds(action_space)
    choices = np.diff(bounds)[None] if masks is None else np.add.reduceat(masks, bounds[:-1], axis=1, dtype=int)
    return float(np.log(choices).sum()) / len(choices)


def auto_target(action_space: spaces.Space, masks: np.ndarray | None = None) -> float:
    """
    ``target_entropy="auto"``: half the highest entropy of discrete actions.

    A continuous dimension gets that of a uniform draw from half its range, and at most that of a deviation of 1.
    """
    if not isinstance(action_space, spaces.Box):
        return highest_entropy(action_space, masks) / 2
    ranges = zip(action_space.low.ravel().tolist(), action_space.high.ravel().tolist(), strict=True)
    return sum(min(math.log((high - low) / 2), UNIT_NORMAL_ENTROPY) for low, high in ranges if high > low)
