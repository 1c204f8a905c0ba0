"""One warning, early in a run, for a problem whose numbers are too far from 1 for a network without normalisers."""

import warnings

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.training.settings import Settings

# How many samples are looked at. With fewer, numbers may be small by chance.
SAMPLES = 250
# The largest size that is seen should lie between these.
USUAL = {"observations": (0.01, 100.0), "rewards": (0.001, 500.0), "actions": (0.05, 10.0)}
# A rare reward may be as large as above, but not the typical one.
TYPICAL_REWARD = 50.0


class ScaleHint:
    def __init__(self) -> None:
        self.samples_left = SAMPLES
        self._largest = dict.fromkeys(USUAL, 0.0)
        self._large_rewards = 0

    def observe(self, buffer: VariantBuffer, settings: Settings) -> None:
        rewards = np.abs(buffer.rewards)
        for cut in buffer.bootstraps:  # These hold a value too.
            rewards[cut.step, cut.envs] = 0
        self._large_rewards += int(np.count_nonzero(rewards > TYPICAL_REWARD))
        self.samples_left -= rewards.size
        seen = {"rewards": [rewards], "observations": [], "actions": []}
        for key, part in parts(buffer.observation_space).items():
            if isinstance(part, spaces.Box) and not is_image_space(part):
                seen["observations"].append(buffer.observations if key is None else buffer.observations[key])
        is_squashed = (settings.policy_kwargs or {}).get("squash_output")
        if isinstance(box := buffer.action_space, spaces.Box) and not is_squashed:
            seen["actions"] = [box.low, box.high]
        for name, arrays in seen.items():
            self._largest[name] = max([self._largest[name], *(float(np.abs(each).max(initial=0)) for each in arrays)])
        self._warn_if_odd(settings)

    def _warn_if_odd(self, settings: Settings) -> None:
        handled = {
            "observations": settings.normalize_observations,
            "rewards": settings.normalize_values,
            "actions": settings.rescale_actions,
        }
        odd = [
            f"{name} reach {size:.3g}"
            for name, size in self._largest.items()
            if not handled[name] and self._is_odd(name, size)
        ]
        if odd:
            self.samples_left = 0
            warnings.warn(
                f"This environment's {' and its '.join(odd)}. A network learns badly from numbers so far from 1. "
                'A2CVariant.from_preset("auto", env) works in any units.',
                stacklevel=1,
            )

    def _is_odd(self, name: str, size: float) -> bool:
        low, high = USUAL[name]
        is_typically_large = name == "rewards" and self._large_rewards > SAMPLES // 4
        return size > high or is_typically_large or (0 < size < low and self.samples_left <= 0)
