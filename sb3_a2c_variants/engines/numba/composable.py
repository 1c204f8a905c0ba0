"""
The Numba engine's work as functions that other kernels can call.

These only put together the kernels that the engine calls from Python: the encoders, the layers and the distributions.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_a2c_variants.common.kernels import INT64, lean_subkernel
from sb3_a2c_variants.engines.distributions import categorical, normal
from sb3_a2c_variants.engines.fused_optimizer import aligned_zeros
from sb3_a2c_variants.engines.numba.features import set_ones, standardize
from sb3_a2c_variants.engines.numba.mlp import FAN_IN, FAN_OUT, UNITS, backward, forward_rows, transpose_small_layers
from sb3_a2c_variants.normalization import CLIP


class Networks(NamedTuple):
    """
    A policy as arrays, which are views of its own memory. Those that it has no use for are empty.

    :param actor: Its ``Mlp.layers``, as is ``critic``.
    :param starts: Of a discrete observation space, whose ``columns`` are its ``choice_bounds``.
    :param moments: The standardiser's.
    :param value_scale: PopArt's mean and deviation.
    :param bounds: A discrete action space's ``choice_bounds``.
    """

    weights: np.ndarray
    gradients: np.ndarray
    actor: np.ndarray
    critic: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    moments: np.ndarray
    value_scale: tuple[float, float]
    bounds: np.ndarray
    log_std: np.ndarray
    d_log_std: np.ndarray


class Passes(NamedTuple):
    """
    Room for a rollout's forward and backward passes, with a row for each sample. Acting fills the actor's part step by
    step, so the update needs no second forward pass.

    :param transposed: The weights, laid out for the forward pass.
    :param choices: The actions if they are discrete. Otherwise they are in ``amounts``.
    :param terms: Log-probabilities and entropies. ``slopes`` has their derivatives by the logits.
    :param spare_features: For the values of observations that are not samples, as is ``spare_hidden``.
    """

    transposed: np.ndarray
    features: np.ndarray
    actor_hidden: np.ndarray
    critic_hidden: np.ndarray
    outputs: np.ndarray
    d_outputs: np.ndarray
    choices: np.ndarray
    amounts: np.ndarray
    odds: np.ndarray
    stds: np.ndarray
    terms: np.ndarray
    slopes: np.ndarray
    spare_features: np.ndarray
    spare_hidden: np.ndarray

    @classmethod
    def of(cls, networks: Networks, samples: int, n_envs: int, action_size: int) -> "Passes":
        actor, critic = networks.actor, networks.critic
        inputs, outputs = actor[0, FAN_IN], actor[-1, FAN_OUT]
        shapes = {
            "transposed": networks.weights.shape,
            "features": (samples, inputs),
            "actor_hidden": (3, samples * actor[-1, UNITS]),
            "critic_hidden": (3, samples * critic[-1, UNITS]),
            "outputs": (samples, outputs),
            "d_outputs": (samples, outputs),
            "amounts": (samples, action_size),
            "odds": (outputs,),
            "stds": (1, outputs),
            "terms": (2, samples),
            "slopes": (2, samples, outputs),
            "spare_features": (n_envs, inputs),
            "spare_hidden": (2, n_envs * critic[-1, UNITS]),
        }
        floats = {name: aligned_zeros(math.prod(shape)).reshape(shape) for name, shape in shapes.items()}
        return cls(choices=np.zeros((samples, action_size), INT64), **floats)


@lean_subkernel
def act(
    networks: Networks,
    passes: Passes,
    first: int,
    observations: np.ndarray,
    masks: np.ndarray,
    draws: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Sample the actions of the samples from ``first`` on. The weights may have changed only if that is 0."""
    rows, last = len(observations), first + len(observations)
    weights, transposed, features = networks.weights, passes.transposed, passes.features
    if first == 0:
        transpose_small_layers(weights, networks.actor, transposed)
        transpose_small_layers(weights, networks.critic, transposed)
    _encode(networks, observations, features[first:last])
    forward_rows(weights, transposed, networks.actor, features, passes.actor_hidden, passes.outputs, first, last)
    outputs = passes.outputs[first:last]
    if len(networks.bounds):
        choices = passes.choices[first:last]
        categorical.choose(
            outputs, masks, networks.bounds, draws, passes.odds, choices.reshape(choices.size), log_probs
        )
        return
    for j in range(len(networks.log_std)):
        passes.stds[0, j] = math.exp(networks.log_std[j])
    terms = passes.terms.reshape(passes.terms.size)[: 2 * rows].reshape((2, rows))
    normal.shift_and_scale(outputs, passes.stds, draws, passes.amounts[first:last])
    normal.fill_terms(outputs, passes.stds, passes.amounts[first:last], terms)
    for row in range(rows):
        log_probs[row] = terms[0, row]


@lean_subkernel
def value_samples(networks: Networks, passes: Passes, values: np.ndarray) -> None:
    """Run the critic once, on as many of the samples that :func:`act` has seen as there are ``values``."""
    _values(networks, passes.transposed, passes.features, passes.critic_hidden, values)


@lean_subkernel
def value_others(networks: Networks, passes: Passes, observations: np.ndarray, values: np.ndarray) -> None:
    """For at most one observation of each environment."""
    features = passes.spare_features[: len(observations)]
    _encode(networks, observations, features)
    _values(networks, passes.transposed, features, passes.spare_hidden, values)


@lean_subkernel
def evaluate(networks: Networks, passes: Passes, masks: np.ndarray) -> None:
    """Fill ``passes.terms`` for the actions that were taken."""
    if len(networks.bounds):
        categorical.fill_terms_and_slopes(
            passes.outputs, masks, networks.bounds, passes.choices, passes.odds, passes.terms, passes.slopes
        )
    else:
        normal.fill_terms(passes.outputs, passes.stds, passes.amounts, passes.terms)


@lean_subkernel
def differentiate(networks: Networks, passes: Passes, derivatives: np.ndarray) -> None:
    """From the loss's derivatives by log-probability, entropy and value to its gradient. Not for PopArt."""
    d_log_probs, d_entropies, d_values = derivatives[0], derivatives[1], derivatives[2].reshape((-1, 1))
    if len(networks.bounds):
        categorical.chain(passes.slopes, d_log_probs, d_entropies, passes.d_outputs)
    else:
        d_log_std = networks.d_log_std.reshape((1, -1))
        for j in range(d_log_std.size):
            d_log_std[0, j] = 0
        normal.fill_derivatives(
            passes.outputs, passes.stds, passes.amounts, d_log_probs, d_entropies, passes.d_outputs, d_log_std
        )
    weights, transposed, gradients = networks.weights, passes.transposed, networks.gradients
    backward(weights, transposed, gradients, networks.actor, passes.features, passes.actor_hidden, passes.d_outputs)
    backward(weights, transposed, gradients, networks.critic, passes.features, passes.critic_hidden, d_values)


@lean_subkernel
def _encode(networks: Networks, observations: np.ndarray, features: np.ndarray) -> None:
    """A discrete observation must lie in its space."""
    is_discrete = len(networks.starts) > 0
    for row in range(len(features)):
        for j in range(features.shape[1]):
            features[row, j] = 0 if is_discrete else observations[row, j]
    if is_discrete:
        set_ones(observations.reshape(observations.size), networks.starts, networks.columns, features)
    if networks.moments.size:
        standardize(features, networks.moments, CLIP, features)


@lean_subkernel
def _values(
    networks: Networks, transposed: np.ndarray, features: np.ndarray, hidden: np.ndarray, values: np.ndarray
) -> None:
    outputs = values.reshape((-1, 1))
    forward_rows(networks.weights, transposed, networks.critic, features, hidden, outputs, np.int64(0), len(values))
    mean, deviation = np.float32(networks.value_scale[0]), np.float32(networks.value_scale[1])
    for row in range(len(values)):
        values[row] = mean + deviation * values[row]
