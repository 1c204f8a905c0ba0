"""
TD errors, advantages and targets. One sum covers TD, n-step, GAE, Monte Carlo and V-trace::

    delta_t  = r_t + gamma * V(next) - V(s_t)
    A_t      = sum over k < n of (gamma * lambda)^k * rho_t ... rho_{t+k} * delta_{t+k}
    target_t = V(s_t) + A_t

The sum stops at the episode's end and at the rollout's. Without V-trace every rho is 1.
:func:`estimate` takes one trajectory as plain lists; the kernels under it take ``(steps, envs)`` arrays.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_a2c_variants.common.kernels import kernel, lean_subkernel, subkernel
from sb3_a2c_variants.common.rules import FRACTION, NONE, whole


class Trace(NamedTuple):
    """What decides how far a TD error reaches back. The arrays are ``(steps, envs)``, ``last_dones`` ``(envs,)``."""

    episode_starts: np.ndarray
    last_dones: np.ndarray
    ratios: np.ndarray
    gamma: float
    gae_lambda: float
    horizon: int


@kernel
def fill_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    last_values: np.ndarray,
    episode_starts: np.ndarray,
    last_dones: np.ndarray,
    ratios: np.ndarray,
    gamma: float,
    gae_lambda: float,
    horizon: int,
    out: np.ndarray,
) -> None:
    """Fill ``out`` with the TD errors, advantages and targets. A time limit's bootstrap is part of ``rewards``."""
    steps, envs = episode_starts.shape
    assert rewards.shape == values.shape == ratios.shape == out.shape[1:] == (steps, envs)
    assert len(last_values) == len(last_dones) == envs
    td_errors = np.empty((steps, envs))
    for t in range(steps):
        for i in range(envs):
            next_value = values[t + 1, i] if t + 1 < steps else last_values[i]
            ended = _ended(episode_starts, last_dones, t, i)
            td_errors[t, i] = rewards[t, i] + (0.0 if ended else gamma * next_value) - values[t, i]
    sums = _window_sums(td_errors, _links(episode_starts, ratios, gamma * gae_lambda), horizon)
    for t in range(steps):
        for i in range(envs):
            advantage = ratios[t, i] * sums[t, i]
            out[0, t, i], out[1, t, i], out[2, t, i] = td_errors[t, i], advantage, values[t, i] + advantage


@kernel
def fill_derivatives(
    d_advantages: np.ndarray,
    episode_starts: np.ndarray,
    last_dones: np.ndarray,
    ratios: np.ndarray,
    gamma: float,
    gae_lambda: float,
    horizon: int,
    d_rewards: np.ndarray,
    d_values: np.ndarray,
) -> None:
    """
    Run the sum backwards: from a loss's derivative by each advantage, get those by each reward and value.

    ``d_values`` starts at zero and has one more row than the others, for the values after the last step.
    """
    steps, envs = episode_starts.shape
    assert d_advantages.shape == ratios.shape == d_rewards.shape == (steps, envs)
    assert d_values.shape == (steps + 1, envs) and len(last_dones) == envs
    d_sums = np.empty((steps, envs))
    for t in range(steps):
        for i in range(envs):
            d_sums[t, i] = ratios[t, i] * d_advantages[t, i]
    links = _links(episode_starts, ratios, gamma * gae_lambda)
    d_td_errors = _window_sums(d_sums[::-1], links[::-1], horizon)[::-1]
    for t in range(steps):
        for i in range(envs):
            d_rewards[t, i] = d_td_errors[t, i]
            d_values[t, i] -= d_td_errors[t, i]
            if not _ended(episode_starts, last_dones, t, i):
                d_values[t + 1, i] += gamma * d_td_errors[t, i]


@lean_subkernel
def _ended(episode_starts: np.ndarray, last_dones: np.ndarray, t: int, i: int) -> bool:
    return episode_starts[t + 1, i] != 0 if t + 1 < len(episode_starts) else last_dones[i] != 0


@subkernel
def _links(episode_starts: np.ndarray, ratios: np.ndarray, decay: float) -> np.ndarray:
    """``links[t]`` is the factor between the terms of steps t and t + 1: zero across an episode's end."""
    steps, envs = episode_starts.shape
    links = np.empty((steps - 1, envs))
    for t in range(steps - 1):
        for i in range(envs):
            links[t, i] = 0.0 if episode_starts[t + 1, i] else decay * ratios[t + 1, i]
    return links


@subkernel
def _window_sums(terms: np.ndarray, links: np.ndarray, n: int) -> np.ndarray:
    """
    ``sums[t] = terms[t] + links[t] * terms[t + 1] + links[t] * links[t + 1] * terms[t + 2] + ...``, to n terms.

    Time is cut into blocks of n steps. A window is then the rest of its own block plus the start of the next,
    and each part is a running sum, so the cost does not depend on n.
    """
    steps, envs = terms.shape
    sums, reach = np.empty((steps, envs)), np.empty((steps, envs))
    for i in range(envs):
        for start in range(0, steps, n):
            stop = min(start + n, steps)
            total, product = 0.0, 1.0
            for t in range(stop - 1, start - 1, -1):
                link = links[t, i] if t + 1 < steps else 0.0
                total, product = terms[t, i] + link * total, link * product
                sums[t, i], reach[t, i] = total, product
            total, product = 0.0, 1.0
            for t in range(start + 1, stop):
                newest = t + n - 1
                if newest < steps:
                    total += product * terms[newest, i]
                    product *= links[newest, i] if newest + 1 < steps else 0.0
                sums[t, i] += reach[t, i] * total
    return sums


@dataclass(frozen=True)
class Estimates:
    """
    What :func:`estimate` returns. Each array has one number for each step of the trajectory.

    :param td_errors: r + gamma * V(next) - V(s)
    :param advantages: The weight of each action in the actor's loss.
    :param targets: V(s) + advantage, which the critic learns to predict.
    """

    td_errors: np.ndarray
    advantages: np.ndarray
    targets: np.ndarray
    values: np.ndarray = field(repr=False)
    trace: Trace = field(repr=False)


def estimate(
    rewards: ArrayLike,
    values: ArrayLike,
    last_value: float = 0.0,
    *,
    terminated: bool = False,
    gamma: float = 0.99,
    gae_lambda: float = 1.0,
    bootstrap_steps: int | None = None,
    ratios: ArrayLike | None = None,
) -> Estimates:
    """
    The TD errors, advantages and targets of one trajectory, by the code that training runs.

    :param rewards: The reward of each step.
    :param values: The critic's value of the state in which each step began.
    :param last_value: Its value of the state after the last step.
    :param terminated: Whether the last step ended the episode, so that ``last_value`` is ignored.
        A time limit is not a termination.
    :param gamma: The discount.
    :param gae_lambda: GAE's lambda.
    :param bootstrap_steps: The n of n-step; ``None`` runs to the trajectory's end.
    :param ratios: For V-trace, pi / mu of each action. They are cut at 1.
    """
    FRACTION.check(gamma=gamma, gae_lambda=gae_lambda)
    (NONE | whole(1)).check(bootstrap_steps=bootstrap_steps)
    steps = np.size(rewards)
    reward_column, value_column = column("rewards", rewards, steps), column("values", values, steps)
    ratio_column = np.ones((steps, 1)) if ratios is None else np.minimum(1.0, column("ratios", ratios, steps))
    if not (ratio_column >= 0).all():
        raise ValueError("ratios must be pi / mu, which is at least 0, and not its logarithm.")
    trace = Trace(
        episode_starts=np.zeros((steps, 1)),
        last_dones=np.array([terminated], dtype=bool),
        ratios=ratio_column,
        gamma=float(gamma),
        gae_lambda=float(gae_lambda),
        horizon=bootstrap_steps or steps,
    )
    out = np.empty((3, steps, 1))
    fill_advantages(reward_column, value_column, np.array([last_value], dtype=float), *trace, out)
    td_errors, advantages, targets = out[:, :, 0]
    return Estimates(td_errors, advantages, targets, value_column[:, 0], trace)


def column(name: str, numbers: ArrayLike, steps: int) -> np.ndarray:
    """A list with a number for each step, as the ``(steps, 1)`` array that the kernels take."""
    array = np.array(numbers, dtype=float)
    if steps == 0 or array.shape != (steps,):
        raise ValueError(f"{name} must be a flat list with a number for each of the {steps or 'one or more'} steps.")
    return array[:, None]
