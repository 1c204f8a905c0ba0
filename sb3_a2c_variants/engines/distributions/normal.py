"""Continuous actions: a diagonal Gaussian, and gSDE (Raffin et al. 2021)."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.engines.distributions.base import Backward, Distribution, Head
from sb3_a2c_variants.engines.noise import Noise

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
ALMOST_ONE = 1 - np.finfo(np.float32).eps


class Gaussian(Distribution):
    """A deviation for each action dimension, the same in every state."""

    def __init__(self, space: spaces.Box) -> None:
        self._batch_shape = (-1, *space.shape)

    def sample(self, head: Head, masks: np.ndarray | None, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        means, stds = head.outputs, np.exp(head.log_std)[None]
        actions = np.empty(means.shape, np.float32)
        shift_and_scale(means, stds, noise.normal(means.size), actions)
        return actions.reshape(self._batch_shape), _terms(means, stds, actions)[0]

    def mode(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        return head.outputs.reshape(self._batch_shape)

    def evaluate(
        self, head: Head, masks: np.ndarray | None, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Backward]:
        means, stds = head.outputs, np.exp(head.log_std)[None]
        actions = np.ascontiguousarray(actions, np.float32)
        terms = _terms(means, stds, actions)
        return terms[0], terms[1], lambda *d_terms: _backward(means, stds, actions, *d_terms)

    def kl(self, old: Head, new: Head, masks: np.ndarray | None) -> float:
        widening = new.log_std.astype(np.float64) - old.log_std
        shifts = np.square(new.outputs.astype(np.float64) - old.outputs).mean(axis=0) * np.exp(-2.0 * new.log_std)
        return float((widening + (np.expm1(-2 * widening) + shifts) / 2).sum())


class StateDependent(Gaussian):
    """
    gSDE: the noise is the actor's last features times a random matrix that lasts for several steps.

    As in SB3, the features get no gradient through the noise, and squashed actions use -log pi for their entropy.
    """

    uses_latent = True

    def __init__(self, space: spaces.Box, stock: StateDependentNoiseDistribution) -> None:
        super().__init__(space)
        self._action_dim, self._use_expln, self._epsilon = stock.action_dim, stock.use_expln, stock.epsilon
        self._stock, self._squashed = stock, stock.bijector is not None

    def reset_noise(self, log_std: np.ndarray, n_envs: int, noise: Noise) -> None:
        scales = self._scales(log_std)
        # torch draws many normal numbers several times as fast as NumPy does.
        generator = th.Generator().manual_seed(noise.new_seed())
        noise.exploration = th.randn((n_envs, *scales.shape), generator=generator, dtype=th.float32).numpy()
        noise.exploration *= scales

    def sample(self, head: Head, masks: np.ndarray | None, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        actions = self._explored(head, noise.exploration)
        return actions.reshape(self._batch_shape), self.evaluate(head, None, actions)[0]

    def sample_for_predict(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        """With the policy's own matrices, which users steer with ``policy.reset_noise()``."""
        matrices = self._stock.exploration_matrices
        has_one_for_each = 1 < len(head.outputs) == len(matrices)
        matrices = matrices if has_one_for_each else self._stock.exploration_mat
        return self._explored(head, matrices.numpy(force=True)).reshape(self._batch_shape)

    def _explored(self, head: Head, matrices: np.ndarray) -> np.ndarray:
        actions = head.outputs + (head.latent[:, None] @ matrices)[:, 0]
        return np.tanh(actions) if self._squashed else actions

    def mode(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        means = super().mode(head, masks)
        return np.tanh(means) if self._squashed else means

    def evaluate(
        self, head: Head, masks: np.ndarray | None, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Backward]:
        scales, squares = self._scales(head.log_std), head.latent * head.latent
        variances = _product(squares, scales * scales) + self._epsilon
        stds = np.sqrt(variances)
        actions = np.ascontiguousarray(actions, np.float32)
        if self._squashed:
            actions = np.arctanh(actions.clip(-ALMOST_ONE, ALMOST_ONE))
        terms = _terms(head.outputs, stds, actions)
        if self._squashed:
            terms[0] -= np.log(1 - np.tanh(actions) ** 2 + self._epsilon).sum(axis=1)
            terms[1] = -terms[0]

        def backward(d_log_probs: np.ndarray, d_entropies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if self._squashed:
                d_log_probs, d_entropies = d_log_probs - d_entropies, np.zeros_like(d_entropies)
            d_means, d_log_stds = _backward(head.outputs, stds, actions, d_log_probs, d_entropies)
            d_scales = _product(squares.T.copy(), d_log_stds / variances) * scales
            d_log_std = d_scales * self._slopes(head.log_std, scales)
            return d_means, d_log_std if d_log_std.shape == head.log_std.shape else d_log_std.sum(1, keepdims=True)

        return terms[0], terms[1], backward

    def _scales(self, log_std: np.ndarray) -> np.ndarray:
        """The deviation of each entry of the random matrix."""
        if self._use_expln:
            above = np.log1p(np.maximum(log_std, 0) + self._epsilon) + 1
            scales = np.where(log_std > 0, above, np.exp(np.minimum(log_std, 0)))
        else:
            scales = np.exp(log_std)
        return scales if scales.shape[1] == self._action_dim else scales.repeat(self._action_dim, axis=1)

    def _slopes(self, log_std: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The derivative of ``scales`` by ``log_std``."""
        if self._use_expln:
            return np.where(log_std > 0, 1 / (1 + np.maximum(log_std, 0) + self._epsilon), scales)
        return scales


def _terms(means: np.ndarray, stds: np.ndarray, actions: np.ndarray) -> np.ndarray:
    terms = np.empty((2, len(means)), np.float32)
    fill_terms(means, stds, actions, terms)
    return terms


def _backward(
    means: np.ndarray, stds: np.ndarray, actions: np.ndarray, d_log_probs: np.ndarray, d_entropies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    d_means, d_log_stds = np.empty(means.shape, np.float32), np.zeros(stds.shape, np.float32)
    fill_derivatives(means, stds, actions, d_log_probs, d_entropies, d_means, d_log_stds)
    return d_means, d_log_stds


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left @ right``, without waking NumPy's BLAS threads, which would fight the engine's for the cores."""
    out = np.zeros((len(left), right.shape[1]), np.float32)
    _add_product(left, right, out)
    return out


@lean_kernel
def _add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    assert left.shape[1] == len(right)
    for i in range(len(left)):
        for k in range(len(right)):
            factor = left[i, k]
            for j in range(right.shape[1]):
                out[i, j] += factor * right[k, j]


# In the kernels below ``stds`` has a row for each sample, or one row for all.


@lean_kernel
def shift_and_scale(means: np.ndarray, stds: np.ndarray, draws: np.ndarray, actions: np.ndarray) -> None:
    rows, width = means.shape
    assert stds.shape == (1, width)
    for row in range(rows):
        for j in range(width):
            actions[row, j] = means[row, j] + stds[0, j] * draws[row * width + j]


@lean_kernel
def fill_terms(means: np.ndarray, stds: np.ndarray, actions: np.ndarray, terms: np.ndarray) -> None:
    """With z = (a - mean) / std: log pi(a) = -z^2 / 2 - log(std * sqrt(2 pi)), H = 1 / 2 + log(std * sqrt(2 pi))."""
    assert actions.shape == means.shape and stds.shape[1] == means.shape[1]
    for row in range(means.shape[0]):
        log_prob = entropy = 0.0
        for j in range(means.shape[1]):
            std = stds[row % len(stds), j]
            z, log_width = (actions[row, j] - means[row, j]) / std, math.log(std) + HALF_LOG_TWO_PI
            log_prob -= 0.5 * z * z + log_width
            entropy += 0.5 + log_width
        terms[0, row], terms[1, row] = log_prob, entropy


@lean_kernel
def fill_derivatives(
    means: np.ndarray,
    stds: np.ndarray,
    actions: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropies: np.ndarray,
    d_means: np.ndarray,
    d_log_stds: np.ndarray,
) -> None:
    assert len(d_log_probs) == len(d_entropies) == len(means)
    for row in range(means.shape[0]):
        for j in range(means.shape[1]):
            std = stds[row % len(stds), j]
            z = (actions[row, j] - means[row, j]) / std
            d_means[row, j] = d_log_probs[row] * z / std
            d_log_stds[row % len(stds), j] += d_log_probs[row] * (z * z - 1) + d_entropies[row]
