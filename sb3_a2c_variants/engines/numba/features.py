"""SB3's preprocessing and flattening extractors, and our standardiser, on arrays."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space

from sb3_a2c_variants.common.kernels import FLOAT32, INT64, lean_kernel
from sb3_a2c_variants.common.spaces import COUNTING, Observations, choice_bounds, zero_based
from sb3_a2c_variants.normalization import CLIP, Standardizer, standardizers_of

Encoder = Callable[[Observations], np.ndarray]


def feature_encoder(policy: ActorCriticPolicy) -> Encoder:
    """A function from a batch of observations to a contiguous float32 row of features for each."""
    space, standardizers = policy.observation_space, standardizers_of(policy)
    if not isinstance(space, spaces.Dict):
        return _encoder(space, policy.normalize_images, standardizers.get(None))
    keys = policy.features_extractor.extractors.keys()  # type: ignore[union-attr, operator]
    encoders = [(key, _encoder(space[key], policy.normalize_images, standardizers.get(key))) for key in keys]
    return lambda observations: np.concatenate([encode(observations[key]) for key, encode in encoders], axis=1)


def _encoder(space: spaces.Space, normalize_images: bool, standardizer: Standardizer | None) -> Encoder:
    if standardizer is not None:
        return partial(_standardized, standardizer, _encoder(space, normalize_images, None))
    if isinstance(space, COUNTING):
        bounds, starts = choice_bounds(space), np.array(space.start, INT64).ravel()

        def one_hot(observations: np.ndarray) -> np.ndarray:
            features = np.zeros((len(observations), bounds[-1]), FLOAT32)
            if not set_ones(np.ascontiguousarray(observations, INT64).ravel(), starts, bounds, features):
                zero_based(observations, space)  # It names the observation in its error.
            return features

        return one_hot
    if normalize_images and is_image_space(space):
        return lambda observations: _flat(observations) / np.float32(255)
    return _flat


@lean_kernel
def set_ones(indices: np.ndarray, starts: np.ndarray, bounds: np.ndarray, features: np.ndarray) -> bool:
    """Return whether every index lies in the space."""
    assert len(indices) == len(features) * len(starts)
    for row in range(len(features)):
        for d in range(len(starts)):
            column = bounds[d] + int(indices[row * len(starts) + d]) - starts[d]
            if not bounds[d] <= column < bounds[d + 1]:
                return False
            features[row, column] = 1
    return True


def _standardized(standardizer: Standardizer, encode: Encoder, observations: np.ndarray) -> np.ndarray:
    raw = encode(observations)
    features = np.empty_like(raw)
    standardize(raw, standardizer.moments.numpy().reshape(3, -1), CLIP, features)
    return features


@lean_kernel
def standardize(raw: np.ndarray, moments: np.ndarray, clip: float, features: np.ndarray) -> None:
    assert raw.shape[1] == moments.shape[1]
    for row in range(len(raw)):
        for j in range(raw.shape[1]):
            features[row, j] = min(max((raw[row, j] - moments[0, j]) * moments[2, j], -clip), clip)


def _flat(observations: np.ndarray) -> np.ndarray:
    features = np.ascontiguousarray(observations, FLOAT32)
    return features if features.ndim == 2 else features.reshape(len(features), -1)
