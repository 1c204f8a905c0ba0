"""Discrete and MultiDiscrete actions, with or without masks."""

import math

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.common.kernels import FLOAT32, INT64, lean_kernel, lean_subkernel
from sb3_a2c_variants.common.spaces import choice_bounds
from sb3_a2c_variants.engines.distributions.base import Backward, Distribution, Head
from sb3_a2c_variants.engines.noise import Noise

NO_MASKS = np.empty((0, 0), dtype=bool)
GREEDY = np.empty(0)
TINY = np.finfo(np.float32).tiny


class Categorical(Distribution):
    """A softmax over each dimension's logits. A forbidden action has probability zero, exactly."""

    def __init__(self, space: spaces.Space) -> None:
        self._bounds = choice_bounds(space)
        self._dimensions, self._is_scalar = len(self._bounds) - 1, not space.shape
        self._odds = np.empty(self._bounds[-1], np.float32)  # The kernels' scratch space.

    def sample(self, head: Head, masks: np.ndarray | None, noise: Noise | None) -> tuple[np.ndarray, np.ndarray]:
        logits, rows = head.outputs, len(head.outputs)
        count = rows * self._dimensions
        actions, log_probs = np.empty(count, INT64), np.empty(rows, FLOAT32)
        draws = GREEDY if noise is None else noise.uniform(count)
        choose(logits, NO_MASKS if masks is None else masks, self._bounds, draws, self._odds, actions, log_probs)
        return (actions if self._is_scalar else actions.reshape(rows, -1)), log_probs

    def mode(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        return self.sample(head, masks, None)[0]

    def evaluate(
        self, head: Head, masks: np.ndarray | None, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Backward]:
        logits = head.outputs
        terms, slopes = np.empty((2, len(logits)), FLOAT32), np.empty((2, *logits.shape), FLOAT32)
        actions = np.ascontiguousarray(actions, INT64)
        fill_terms_and_slopes(
            logits, NO_MASKS if masks is None else masks, self._bounds, actions, self._odds, terms, slopes
        )

        def backward(d_log_probs: np.ndarray, d_entropies: np.ndarray) -> tuple[np.ndarray, None]:
            d_logits = np.empty(logits.shape, FLOAT32)
            chain(slopes, d_log_probs, d_entropies, d_logits)
            return d_logits, None

        return terms[0], terms[1], backward

    def kl(self, old: Head, new: Head, masks: np.ndarray | None) -> float:
        """With d the change of the logits, it is log E[exp(d)] - E[d] under the old policy."""
        logits = old.outputs.astype(np.float64)
        chances, changes = self._chances(logits, masks), (new.outputs - logits) * (True if masks is None else masks)
        tilted = np.add.reduceat(chances * np.exp(changes), self._bounds[:-1], axis=1)
        return float(np.log(tilted).sum() - (chances * changes).sum()) / len(logits)

    def floor_slopes(self, head: Head, masks: np.ndarray | None, floor: float) -> np.ndarray:
        chances, uniform = (self._chances(each, masks) for each in (head.outputs, np.zeros_like(head.outputs)))
        shortfalls = uniform * np.log(np.maximum(floor * uniform / np.maximum(chances, TINY), 1))
        totals = np.add.reduceat(shortfalls, self._bounds[:-1], axis=1).repeat(np.diff(self._bounds), axis=1)
        return chances * totals - shortfalls

    def _chances(self, logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        chances = np.empty_like(logits)
        _fill_chances(logits, NO_MASKS if masks is None else masks, self._bounds, chances)
        return chances


@lean_subkernel
def _softmax(
    logits: np.ndarray, masks: np.ndarray, row: int, start: int, stop: int, odds: np.ndarray
) -> tuple[int, float]:
    """Fill ``odds`` with exp(logit - the highest allowed logit). Return that logit's column and the odds' sum."""
    masked = len(masks) > 0
    best = start
    for j in range(start, stop):
        is_allowed, best_is_allowed = not masked or masks[row, j], not masked or masks[row, best]
        if is_allowed and (not best_is_allowed or logits[row, j] > logits[row, best]):
            best = j
    total = 0.0
    for j in range(start, stop):
        odds[j] = math.exp(logits[row, j] - logits[row, best]) if not masked or masks[row, j] else 0.0
        total += odds[j]
    return best, total


@lean_kernel
def _fill_chances(logits: np.ndarray, masks: np.ndarray, bounds: np.ndarray, chances: np.ndarray) -> None:
    assert logits.shape[1] == bounds[-1] and (len(masks) == 0 or masks.shape == logits.shape)
    for row in range(len(logits)):
        for d in range(len(bounds) - 1):
            total = _softmax(logits, masks, row, bounds[d], bounds[d + 1], chances[row])[1]
            for j in range(bounds[d], bounds[d + 1]):
                chances[row, j] /= total


@lean_subkernel
def _times(log_part: float, plain_part: float, factor: float) -> tuple[float, float]:
    """Extend the product exp(log_part) * plain_part. A logarithm for each of many dimensions would be slow."""
    plain_part *= factor
    return (log_part + math.log(plain_part), 1.0) if plain_part > 1e200 else (log_part, plain_part)


@lean_kernel
def choose(
    logits: np.ndarray,
    masks: np.ndarray,
    bounds: np.ndarray,
    draws: np.ndarray,
    odds: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Sample by one uniform draw for each action, or take the likeliest if there are no draws."""
    assert logits.shape[1] == bounds[-1] and (len(masks) == 0 or masks.shape == logits.shape)
    dimensions = len(bounds) - 1
    for row in range(len(logits)):
        gaps, log_totals, totals = 0.0, 0.0, 1.0
        for d in range(dimensions):
            best, total = _softmax(logits, masks, row, bounds[d], bounds[d + 1], odds)
            choice = best
            if len(draws):
                remaining = draws[row * dimensions + d] * total
                for j in range(bounds[d], bounds[d + 1]):
                    remaining -= odds[j]
                    if remaining < 0:
                        choice = j
                        break
            actions[row * dimensions + d] = choice - bounds[d]
            gaps += logits[row, choice] - logits[row, best]
            log_totals, totals = _times(log_totals, totals, total)
        log_probs[row] = gaps - log_totals - math.log(totals)


@lean_kernel
def fill_terms_and_slopes(
    logits: np.ndarray,
    masks: np.ndarray,
    bounds: np.ndarray,
    actions: np.ndarray,
    odds: np.ndarray,
    terms: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """
    Fill ``terms`` with log pi(a) and H, and ``slopes`` with their derivatives by each logit::

        d log pi(a) / d logit_j = [j = a] - p_j
        d H / d logit_j         = -p_j * (log p_j + H)
    """
    assert logits.shape[1] == bounds[-1] and (len(masks) == 0 or masks.shape == logits.shape)
    assert actions.shape == (len(logits), len(bounds) - 1)
    for row in range(len(logits)):
        gaps, mean_gaps, log_totals, totals = 0.0, 0.0, 0.0, 1.0
        for d in range(len(bounds) - 1):
            start, stop = bounds[d], bounds[d + 1]
            action = start + actions[row, d]
            if not start <= action < stop:
                raise ValueError("The rollout buffer holds an action that is outside the action space.")
            best, total = _softmax(logits, masks, row, start, stop, odds)
            # Logits are taken relative to the highest, which keeps huge ones exact.
            mean_gap, share = 0.0, 1 / total
            for j in range(start, stop):
                if odds[j] != 0:
                    mean_gap += odds[j] * share * (logits[row, j] - logits[row, best])
            for j in range(start, stop):
                p = odds[j] * share
                slopes[0, row, j] = (j == action) - p
                slopes[1, row, j] = p * (mean_gap - (logits[row, j] - logits[row, best])) if p != 0 else 0.0
            gaps, mean_gaps = gaps + (logits[row, action] - logits[row, best]), mean_gaps + mean_gap
            log_totals, totals = _times(log_totals, totals, total)
        log_totals += math.log(totals)
        terms[0, row], terms[1, row] = gaps - log_totals, log_totals - mean_gaps


@lean_kernel
def chain(slopes: np.ndarray, d_log_probs: np.ndarray, d_entropies: np.ndarray, d_logits: np.ndarray) -> None:
    assert len(d_log_probs) == len(d_entropies) == len(d_logits)
    for row in range(d_logits.shape[0]):
        for j in range(d_logits.shape[1]):
            d_logits[row, j] = d_log_probs[row] * slopes[0, row, j] + d_entropies[row] * slopes[1, row, j]
