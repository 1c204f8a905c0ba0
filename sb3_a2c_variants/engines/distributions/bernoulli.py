"""MultiBinary actions, with or without masks."""

import math

import numpy as np

from sb3_a2c_variants.engines.distributions.base import Backward, Distribution, Head
from sb3_a2c_variants.engines.noise import Noise

# At this logit the other value's probability is zero, exactly.
CERTAIN = np.float32(1e4)


class Bernoulli(Distribution):
    """
    Independent bits. A mask has two entries for each, as in sb3-contrib: whether 0 is allowed, and whether 1 is.

    All is written in ``odds = exp(-|logit|)``, those of the less likely value, which cannot overflow.
    """

    def sample(self, head: Head, masks: np.ndarray | None, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        logits = _masked(head.outputs, masks)
        sizes = np.abs(logits)
        odds = np.exp(-sizes)
        is_unlikely = noise.uniform(logits.size).reshape(logits.shape) < odds / (1 + odds)
        return ((logits > 0) != is_unlikely).astype(np.float32), -(np.log1p(odds) + sizes * is_unlikely).sum(axis=1)

    def mode(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        return (_masked(head.outputs, masks) > 0).astype(np.float32)

    def evaluate(
        self, head: Head, masks: np.ndarray | None, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Backward]:
        logits = _masked(head.outputs, masks)
        sizes = np.abs(logits)
        odds = np.exp(-sizes)
        unlikely, log_totals, is_unlikely = odds / (1 + odds), np.log1p(odds), (logits > 0) != (actions != 0)

        def backward(d_log_probs: np.ndarray, d_entropies: np.ndarray) -> tuple[np.ndarray, None]:
            log_prob_slopes = (unlikely - is_unlikely) * (2 * (logits > 0).astype(np.float32) - 1)
            entropy_slopes = -logits * unlikely * (1 - unlikely)
            return d_log_probs[:, None] * log_prob_slopes + d_entropies[:, None] * entropy_slopes, None

        return -(log_totals + sizes * is_unlikely).sum(axis=1), (log_totals + sizes * unlikely).sum(axis=1), backward

    def kl(self, old: Head, new: Head, masks: np.ndarray | None) -> float:
        before, after = (_masked(head.outputs, masks).astype(np.float64) for head in (old, new))
        ones = 0.5 + 0.5 * np.tanh(before / 2)
        return float((ones * (before - after) + np.logaddexp(0, after) - np.logaddexp(0, before)).sum()) / len(before)

    def floor_slopes(self, head: Head, masks: np.ndarray | None, floor: float) -> np.ndarray:
        """Only the less likely value can be under the floor."""
        sizes = np.abs(head.outputs)
        surprises = np.logaddexp(0, sizes)
        slopes = np.sign(head.outputs) * np.maximum(math.log(floor / 2) + surprises, 0) * np.exp(sizes - surprises) / 2
        return slopes if masks is None else slopes * (masks[:, 0::2] & masks[:, 1::2])


def _masked(logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return logits if masks is None else np.where(masks[:, 0::2], np.where(masks[:, 1::2], logits, -CERTAIN), CERTAIN)
