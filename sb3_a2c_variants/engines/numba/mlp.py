"""A stack of linear layers whose weights and gradients live in flat arrays: its forward and backward pass."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from sb3_a2c_variants.common.kernels import FLOAT32, inlined, lean_kernel, lean_subkernel, sized_for
from sb3_a2c_variants.engines.activations import activate
from sb3_a2c_variants.engines.fused_optimizer import FusedOptimizer
from sb3_a2c_variants.engines.numba.products import LANES, SMALL_LAYER, multiply, multiply_small

# The columns of ``Mlp.layers``. UNITS counts the hidden units before this layer's own.
WEIGHT, BIAS, FAN_IN, FAN_OUT, ACTIVATION, UNITS = range(6)


class Mlp:
    """
    :param layers: Each linear layer with the code of the activation after it. The last one's is ignored.
    :param optimizer: The owner of the flat arrays.
    """

    def __init__(self, layers: list[tuple[nn.Linear, int]], optimizer: FusedOptimizer) -> None:
        rows, units = [], 0
        for linear, activation in layers:
            fan_out, fan_in = linear.weight.shape
            rows.append(
                (optimizer.offset(linear.weight), optimizer.offset(linear.bias), fan_in, fan_out, activation, units)
            )
            units += fan_out
        self.layers = np.array(rows, dtype=np.int64)
        _, _, self._latent_dim, self.output_dim, _, self.hidden_units = rows[-1]
        self.weights, self._gradients = optimizer.weights, optimizer.gradients

    def forward(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and for ``backward`` the hidden units, their slopes, and room for their derivatives."""
        outputs = np.empty((len(inputs), self.output_dim), FLOAT32)
        hidden = np.empty((3, len(inputs) * self.hidden_units), FLOAT32)
        sized_for(len(self.weights), _forward, len(inputs))(self.weights, self.layers, inputs, hidden, outputs)
        return outputs, hidden

    def latent(self, inputs: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """The input of the last layer."""
        if not self.hidden_units:
            return inputs
        rows = len(inputs)
        return hidden[0, rows * (self.hidden_units - self._latent_dim) : rows * self.hidden_units].reshape(rows, -1)

    def by_layer(self, hidden_row: np.ndarray) -> list[np.ndarray]:
        """The units or the slopes from ``forward``, as a ``(rows, units)`` array for each hidden layer."""
        rows = len(hidden_row) // (self.hidden_units or 1)
        edges = (rows * self.layers[:, UNITS]).tolist()
        return [hidden_row[start:stop].reshape(rows, -1) for start, stop in pairwise(edges)]

    def backward(self, inputs: np.ndarray, hidden: np.ndarray, d_outputs: np.ndarray) -> None:
        """Write the gradient of every layer."""
        kernel = sized_for(len(self.weights), backward, len(inputs))
        kernel(self.weights, None, self._gradients, self.layers, inputs, hidden, d_outputs)


class ActingPass:
    """
    The actor and the critic in one call, for a fixed number of rows. In acting, each call and each array counts.

    :ivar run: Takes the inputs and an array to fill with the values.
    :ivar outputs: The actor's, as is ``hidden``. Each run overwrites both.
    """

    def __init__(self, actor: Mlp, critic: Mlp, rows: int) -> None:
        self.rows, self.outputs = rows, np.empty((rows, actor.output_dim), np.float32)
        self.hidden = np.empty((2, rows * max(actor.hidden_units, critic.hidden_units)), np.float32)
        both = sized_for(len(actor.weights), _forward_both)
        self.run = partial(both, actor.weights, actor.layers, critic.layers, self.hidden, self.outputs)


@lean_kernel
def _forward_both(
    weights: np.ndarray,
    actor: np.ndarray,
    critic: np.ndarray,
    hidden: np.ndarray,
    outputs: np.ndarray,
    inputs: np.ndarray,
    values: np.ndarray,
) -> None:
    assert len(inputs) == len(values)
    _forward(weights, critic, inputs, hidden, values.reshape((len(values), 1)))
    _forward(weights, actor, inputs, hidden, outputs)


@lean_kernel
def _forward(
    weights: np.ndarray, layers: np.ndarray, inputs: np.ndarray, hidden: np.ndarray, outputs: np.ndarray
) -> None:
    forward_rows(weights, None, layers, inputs, hidden, outputs, np.int64(0), len(inputs))


@lean_subkernel
def forward_rows(
    weights: np.ndarray,
    transposed: Any,
    layers: np.ndarray,
    inputs: np.ndarray,
    hidden: np.ndarray,
    outputs: np.ndarray,
    first: int | np.int64,
    last: int,
) -> None:
    """
    The forward pass of some rows. ``hidden`` is laid out for all of them.

    :param transposed: From :func:`transpose_small_layers`, with which those layers do without BLAS. Or ``None``.
    """
    rows, x = last - first, inputs[first:last]
    for index in range(len(layers)):
        layer, is_last = layers[index], index == len(layers) - 1
        fan_out = layer[FAN_OUT]
        start = len(inputs) * layer[UNITS] + first * fan_out
        stop = start + rows * fan_out
        y = outputs[first:last] if is_last else hidden[0, start:stop].reshape((rows, fan_out))
        _affine(x, layer, weights, transposed, y)
        if not is_last:
            activate(layer[ACTIVATION], hidden[0, start:stop], hidden[1, start:stop])
        x = y


@lean_subkernel
def _affine(x: np.ndarray, layer: np.ndarray, weights: np.ndarray, transposed: Any, y: np.ndarray) -> None:
    """y = x @ weight.T + bias"""
    weight, bias = _matrix(weights, layer), weights[layer[BIAS] : layer[BIAS] + layer[FAN_OUT]]
    fan_out, fan_in = weight.shape
    assert x.shape[1] == fan_in and len(bias) == fan_out and y.shape == (len(x), fan_out)
    is_small = transposed is not None and weight.size <= SMALL_LAYER
    if len(x) == 1 or (is_small and fan_out < LANES):  # A call to BLAS takes longer than these do.
        for row in range(len(x)):
            for j in range(fan_out):
                total = bias[j]
                for k in range(fan_in):
                    total += x[row, k] * weight[j, k]
                y[row, j] = total
        return
    if transposed is not None and is_small:
        multiply_small(x, _matrix(transposed, layer).reshape((fan_in, fan_out)), y)
    else:
        multiply(x, weight.T, y)
    for row in range(len(x)):
        for j in range(fan_out):
            y[row, j] += bias[j]


@lean_subkernel
def transpose_small_layers(weights: np.ndarray, layers: np.ndarray, transposed: np.ndarray) -> None:
    for layer in layers:
        weight = _matrix(weights, layer)
        if weight.size <= SMALL_LAYER:
            target = _matrix(transposed, layer).reshape((layer[FAN_IN], layer[FAN_OUT]))
            for k in range(layer[FAN_IN]):
                for j in range(layer[FAN_OUT]):
                    target[k, j] = weight[j, k]


@inlined
def _matrix(flat: np.ndarray, layer: np.ndarray) -> np.ndarray:
    fan_in, fan_out = layer[FAN_IN], layer[FAN_OUT]
    return flat[layer[WEIGHT] : layer[WEIGHT] + fan_out * fan_in].reshape((fan_out, fan_in))


@lean_kernel
def backward(
    weights: np.ndarray,
    transposed: Any,
    gradients: np.ndarray,
    layers: np.ndarray,
    inputs: np.ndarray,
    hidden: np.ndarray,
    d_outputs: np.ndarray,
) -> None:
    """:param transposed: As in :func:`forward_rows`."""
    rows, d_y = len(inputs), d_outputs
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        fan_in, fan_out = layer[FAN_IN], layer[FAN_OUT]
        start, stop = rows * (layer[UNITS] - fan_in), rows * layer[UNITS]
        is_small = fan_in * fan_out <= SMALL_LAYER
        x = hidden[0, start:stop].reshape((rows, fan_in)) if index > 0 else inputs
        if transposed is not None and is_small and fan_in >= LANES:
            multiply_small(d_y.T, x, _matrix(gradients, layer))
        elif transposed is not None and is_small and fan_out >= LANES:
            multiply_small(x.T, d_y, _matrix(gradients, layer).T)
        else:
            multiply(d_y.T, x, _matrix(gradients, layer))
        d_bias = gradients[layer[BIAS] : layer[BIAS] + fan_out]
        for j in range(fan_out):
            d_bias[j] = 0
        for row in range(rows):
            for j in range(fan_out):
                d_bias[j] += d_y[row, j]
        if index > 0:
            slopes, d_units = hidden[1, start:stop], hidden[2, start:stop]
            d_x = d_units.reshape((rows, fan_in))
            if transposed is not None and is_small and fan_in >= LANES:
                multiply_small(d_y, _matrix(weights, layer), d_x)
            else:
                multiply(d_y, _matrix(weights, layer), d_x)
            for j in range(len(d_units)):
                d_units[j] *= slopes[j]
            d_y = d_x
