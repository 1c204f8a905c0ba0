"""
The loss, and its derivative by each sample's log-probability, entropy and value::

    loss = mean(-log pi(a_t|s_t) * A_t) - ent_coef * mean(H_t) + vf_coef * mean((target_t - V(s_t))^2)

Every engine, worker and policy is trained on these derivatives. :func:`loss` takes one trajectory as plain lists.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_a2c_variants.advantages import Estimates, Trace, column, fill_derivatives
from sb3_a2c_variants.common.kernels import kernel, lean_subkernel
from sb3_a2c_variants.common.rules import FINITE, FLAG, NOT_NEGATIVE


@kernel
def fill_loss_derivatives(
    log_probs: np.ndarray,
    entropies: np.ndarray,
    values: np.ndarray,
    advantages: np.ndarray,
    targets: np.ndarray,
    old_values: np.ndarray,
    ratios: np.ndarray,
    counted: np.ndarray,
    divisor: float,
    ent_coef: float,
    vf_coef: float,
    baseline: bool,
    normalize: bool,
    earlier_variance: float,
    earlier_share: float,
    unit: float,
    out: np.ndarray,
) -> tuple[float, float, float, float, float]:
    """
    Fill ``out`` with the derivatives by log-probability, entropy and value, the targets held constant.

    The loss is the sum over the ``counted`` samples, over ``divisor``. Values and advantages are measured in ``unit``.
    To ``normalize`` the advantages, their variance is mixed with an ``earlier_variance``, which has this share.

    :return: Their mean policy loss, entropy and squared value error, the explained variance, and that mixture.
    """
    n = len(counted)
    assert len(log_probs) == len(entropies) == len(advantages) == len(targets) == len(ratios) == len(old_values) == n
    assert len(values) >= n and out.shape == (3, n)
    weights, old_errors = np.empty(n, targets.dtype), np.empty(n, targets.dtype)
    for j in range(n):
        # Without a baseline the weight is A + rho * V: the target, unless V-trace has cut rho.
        weights[j] = (advantages[j] if baseline else targets[j] - (1 - ratios[j]) * old_values[j]) / unit
        old_errors[j] = targets[j] - old_values[j]

    count, mean, squares = _moments(weights, counted)
    variance = earlier_share * earlier_variance / unit**2 + (1 - earlier_share) * squares / max(count - 1, 1)
    shift, scale = (mean, math.sqrt(variance) + 1e-8) if normalize and count > 1 else (0.0, 1.0)

    policy_loss = entropy = value_loss = 0.0
    for j in range(n):
        out[0, j] = out[1, j] = out[2, j] = 0.0
        if counted[j]:
            weight, error = (weights[j] - shift) / scale, (float(targets[j]) - values[j]) / unit
            policy_loss -= log_probs[j] * weight
            entropy += entropies[j]
            value_loss += error * error
            out[0, j], out[1, j] = -weight / divisor, -ent_coef / divisor
            out[2, j] = -2 * vf_coef * error / (unit * divisor)

    spread = _moments(targets, counted)[2]
    explained = 1 - _moments(old_errors, counted)[2] / spread if spread > 0 else math.nan
    return policy_loss / count, entropy / count, value_loss / count, explained, variance * unit**2


@lean_subkernel
def _moments(numbers: np.ndarray, counted: np.ndarray) -> tuple[int, float, float]:
    """The count, the mean and the sum of squared deviations."""
    count, total, squares = 0, 0.0, 0.0
    for j in range(len(numbers)):
        if counted[j]:
            count, total = count + 1, total + numbers[j]
    mean = total / count
    for j in range(len(numbers)):
        if counted[j]:
            squares += (numbers[j] - mean) * (numbers[j] - mean)
    return count, mean, squares


def through_targets(d_values: np.ndarray, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """
    The critic's derivatives without the stop-gradient, from those with it.

    The critic's error, target_t - V(s_t), is A_t itself, so the derivative by A_t is ``-d_values``.

    :return: The derivatives by the values, with a last row for those after the final step, and by the rewards.
    """
    steps, envs = trace.episode_starts.shape
    d_all_values, d_rewards = np.zeros((steps + 1, envs), d_values.dtype), np.empty((steps, envs), d_values.dtype)
    fill_derivatives(-d_values.reshape(steps, envs), *trace, d_rewards, d_all_values)
    return d_all_values, d_rewards


@dataclass(frozen=True)
class Loss:
    """
    The loss of one trajectory.

    :param policy: mean(-log pi * A)
    :param entropy: mean(H)
    :param actor: ``policy - ent_coef * entropy``
    :param critic: vf_coef * mean((target - V)^2)
    :param total: ``actor + critic``. The fields that start with ``d_`` are its derivatives.
    """

    policy: float
    entropy: float
    actor: float
    critic: float
    total: float
    d_log_probs: np.ndarray
    d_entropies: np.ndarray
    d_values: np.ndarray
    d_last_value: float


def loss(
    estimates: Estimates,
    log_probs: ArrayLike,
    entropies: ArrayLike | None = None,
    *,
    ent_coef: float = 0.0,
    vf_coef: float = 0.5,
    baseline: bool = True,
    stop_gradient: bool = True,
    normalize_advantage: bool = False,
) -> Loss:
    """
    The loss terms of one trajectory and their derivatives, by the code that training runs.

    The keywords are those of :class:`~sb3_a2c_variants.A2CVariant`.

    :param estimates: From :func:`sb3_a2c_variants.advantages.estimate`.
    :param log_probs: log pi of each action that was taken.
    :param entropies: The policy's entropy at each step; zeros if left out.
    """
    FINITE.check(ent_coef=ent_coef)
    NOT_NEGATIVE.check(vf_coef=vf_coef)
    FLAG.check(baseline=baseline, stop_gradient=stop_gradient, normalize_advantage=normalize_advantage)
    steps = len(estimates.values)
    out = np.empty((3, steps))
    policy, entropy, value_error, *_ = fill_loss_derivatives(
        column("log_probs", log_probs, steps).ravel(),
        np.zeros(steps) if entropies is None else column("entropies", entropies, steps).ravel(),
        estimates.values,
        estimates.advantages,
        estimates.targets,
        estimates.values,
        estimates.trace.ratios.ravel(),
        np.ones(steps, dtype=bool),
        float(steps),
        float(ent_coef),
        float(vf_coef),
        bool(baseline),
        bool(normalize_advantage),
        0.0,
        0.0,
        1.0,
        out,
    )
    d_values = np.append(out[2], 0.0) if stop_gradient else through_targets(out[2], estimates.trace)[0].ravel()
    actor, critic = policy - ent_coef * entropy, vf_coef * value_error
    return Loss(policy, entropy, actor, critic, actor + critic, out[0], out[1], d_values[:-1], float(d_values[-1]))
