"""
Normalisers that live in the policy, so that it takes raw observations and gives true values and actions anywhere.

Their statistics are torch buffers: they are saved with the weights, and change only in the learner's update.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space, preprocess_obs
from torch import nn

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.common.spaces import COUNTING, Observations, parts, policy_input

# In deviations. A number that is rarely anything but zero would otherwise swamp the others.
CLIP = 10.0
# The targets change as the policy learns, so their statistics forget over about this many samples.
VALUE_MEMORY = 25_600
# float32 values far from zero are no finer than this, as a share of their mean.
FINEST_VALUE_SCALE = 1e-4
# Once the rewards stop, the deviation fades. Dividing by less than this would overflow float32.
SMALLEST_DEVIATION = 1e-25


@lean_kernel
def _fill_moments(rows: np.ndarray, out: np.ndarray) -> None:
    """Add each column's mean and variance to ``out``. One that never changes gets a variance of exactly zero."""
    for row in range(len(rows)):
        for j in range(rows.shape[1]):
            offset = np.float64(rows[row, j]) - rows[0, j]
            out[0, j] += offset
            out[1, j] += offset * offset
    for j in range(rows.shape[1]):
        offset = out[0, j] / len(rows)
        out[0, j], out[1, j] = rows[0, j] + offset, max(out[1, j] / len(rows) - offset * offset, 0.0)


def _merged(mean: Any, variance: Any, batch: np.ndarray, weight: float) -> tuple[Any, Any]:
    """The moments of a mixture in which ``batch`` has this weight."""
    moments = np.zeros((2, np.size(mean)))
    _fill_moments(np.ascontiguousarray(batch, np.float32).reshape(-1, np.size(mean)), moments)
    batch_mean, batch_variance = moments.reshape(2, *np.shape(mean))
    shift = batch_mean - mean
    return mean + weight * shift, (1 - weight) * (variance + weight * shift**2) + weight * batch_variance


class Standardizer(nn.Module):
    """
    ``(x - mean) / deviation``, clipped, over all the observations that were learnt from. A discrete one is
    one-hot encoded first, so that a rare state stands out.

    There is no epsilon, so the units do not matter. A number that has never changed becomes zero.
    """

    count: th.Tensor
    moments: th.Tensor
    """The mean, the variance and one over the deviation."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", th.zeros((), dtype=th.float64))
        self.register_buffer("moments", th.zeros((3, *shape), dtype=th.float64))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return ((observations - self.moments[0]) * self.moments[2]).clamp(-CLIP, CLIP).to(observations.dtype)

    def update(self, observations: np.ndarray) -> None:
        mean, variance, _ = self.moments.numpy(force=True)
        count = self.count.item() + len(observations)
        mean, variance = _merged(mean, variance, observations, len(observations) / count)
        scale = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=variance > 0)
        self.moments.copy_(th.from_numpy(np.array([mean, variance, scale])))
        self.count.fill_(count)


class PopArt(nn.Linear):
    """
    A critic's last layer, whose weights work in standard units while its output is the true value (van Hasselt et
    al. 2016)::

        value = mean + deviation * (weight @ x + bias)

    When the statistics move, the weights are moved against them, and every value stays as it was. The deviation starts
    at zero, and so do the values, whatever the unit of reward.
    """

    moments: th.Tensor
    """The mean, the deviation and the count of the targets."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.register_buffer("moments", th.zeros(3, dtype=th.float64))

    def forward(self, latent: th.Tensor) -> th.Tensor:
        mean, deviation, _ = self.moments.to(latent.dtype)
        return mean + deviation * super().forward(latent)

    def update(self, targets: np.ndarray) -> float:
        """Return the new deviation: 1 while the targets have been nothing but zero."""
        old_mean, old_deviation, count = self.moments.tolist()
        count += len(targets)
        weight = max(len(targets) / count, -math.expm1(-len(targets) / VALUE_MEMORY))
        mean, variance = map(float, _merged(old_mean, old_deviation**2, targets, weight))
        deviation = max(math.sqrt(variance), FINEST_VALUE_SCALE * abs(mean))
        # Zeros tell nothing of the unit. A target that is not finite is reported with the gradient.
        if not (targets.any() and SMALLEST_DEVIATION < deviation < math.inf):
            return old_deviation or 1.0
        self.weight.data.mul_(old_deviation / deviation)
        self.bias.data.fill_((old_deviation * self.bias.item() + old_mean - mean) / deviation)
        self.moments.copy_(th.from_numpy(np.array([mean, deviation, count])))
        return deviation


class Normalizing(BasePolicy):
    """It sits under one of SB3's policies, whose every way to the features and to the environment passes through it."""

    action_bounds: th.Tensor | None
    standardizers: nn.ModuleList
    standardized_keys: list[str | None]
    normalizes_observations: bool

    def add_normalizers(self, observations: bool, values: bool, actions: bool) -> None:
        has_layers = bool([*self.features_extractor.parameters()])
        shapes = {
            key: (int(get_flattened_obs_dim(part)),) if isinstance(part, COUNTING) else part.shape
            for key, part in parts(self.observation_space).items()
            if observations and not (has_layers and is_image_space(part))  # A CNN takes pixels between 0 and 1.
        }
        self.normalizes_observations, self.standardized_keys = bool(observations), list(shapes)
        self.standardizers = nn.ModuleList(map(Standardizer, shapes.values()))
        if values:
            self.value_net: nn.Linear = PopArt(self.value_net)
        # A buffer, so that these weights cannot be loaded into a policy that would read their actions otherwise.
        box = self.action_space if actions and isinstance(self.action_space, spaces.Box) else None
        self.register_buffer("action_bounds", None if box is None else th.tensor(np.array([box.low, box.high])))

    def extract_features(self, obs: Any, features_extractor: nn.Module) -> th.Tensor:  # type: ignore[override]
        inputs: Any = preprocess_obs(obs, self.observation_space, self.normalize_images)
        for key, standardizer in standardizers_of(self).items():
            inputs = standardizer(inputs) if key is None else {**inputs, key: standardizer(inputs[key])}
        return features_extractor(inputs)

    @property
    def squash_output(self) -> bool:
        """SB3's name for actions that ``unscale_action`` must take from -1 to 1 to the space's own range."""
        return super().squash_output or rescales_actions(self)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        low, high = self.action_space.low, self.action_space.high  # type: ignore[attr-defined]
        actions = (low / 2 + high / 2) + (high / 2 - low / 2) * np.minimum(np.maximum(scaled_action, -1), 1)
        return np.minimum(np.maximum(actions, low), high)  # Rounding may have passed a bound.

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle cannot find the class by its name."""
        return _empty_policy, (type(self).__bases__[0],), self.__getstate__()


@cache
def normalizing(policy_class: type) -> Any:
    """``policy_class`` with :class:`Normalizing` slipped in under it."""
    return type(policy_class.__name__, (policy_class, Normalizing), {"__module__": __name__})


def _empty_policy(policy_class: type) -> Any:
    return object.__new__(normalizing(policy_class))


def standardizers_of(policy: BasePolicy) -> dict[str | None, Any]:
    """By the key of the part of the observation that each reads."""
    if not isinstance(policy, Normalizing):
        return {}
    return dict(zip(policy.standardized_keys, policy.standardizers, strict=True))


def rescales_actions(policy: BasePolicy) -> bool:
    return getattr(policy, "action_bounds", None) is not None


def update_standardizers(policy: BasePolicy, observations: Observations) -> None:
    for key, standardizer in standardizers_of(policy).items():
        space, rows = parts(policy.observation_space)[key], observations if key is None else observations[key]
        if isinstance(space, COUNTING) or is_image_space(space):
            inputs: Any = preprocess_obs(th.as_tensor(policy_input(rows, space)), space, policy.normalize_images)
            rows = inputs.numpy()
        standardizer.update(rows)
