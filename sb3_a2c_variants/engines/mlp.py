"""A stack of linear layers whose weights and gradients live in flat arrays: its forward and backward pass."""

import numpy as np
from torch import nn

from sb3_a2c_variants.compiled import kernel
from sb3_a2c_variants.engines.activations import activate
from sb3_a2c_variants.engines.fused_optimizer import FusedOptimizer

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
        _, _, self._latent_dim, self._output_dim, _, self._hidden_units = rows[-1]
        self._weights, self._gradients = optimizer.weights, optimizer.gradients

    def forward(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the hidden units with their slopes, which ``backward`` needs."""
        outputs = np.empty((len(inputs), self._output_dim), np.float32)
        hidden = np.empty((2, len(inputs) * self._hidden_units), np.float32)
        _forward(self._weights, self.layers, inputs, hidden, outputs)
        return outputs, hidden

    def latent(self, inputs: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """The input of the last layer."""
        if not self._hidden_units:
            return inputs
        return hidden[0, -len(inputs) * self._latent_dim :].reshape(len(inputs), -1)

    def backward(self, inputs: np.ndarray, hidden: np.ndarray, d_outputs: np.ndarray) -> None:
        """Write the gradient of every layer."""
        _backward(self._weights, self._gradients, self.layers, inputs, hidden, d_outputs)


@kernel
def _forward(
    weights: np.ndarray, layers: np.ndarray, inputs: np.ndarray, hidden: np.ndarray, outputs: np.ndarray
) -> None:
    rows, x = len(inputs), inputs
    for index in range(len(layers)):
        layer, is_last = layers[index], index == len(layers) - 1
        fan_in, fan_out = layer[FAN_IN], layer[FAN_OUT]
        start, stop = rows * layer[UNITS], rows * (layer[UNITS] + fan_out)
        weight = weights[layer[WEIGHT] : layer[WEIGHT] + fan_out * fan_in].reshape((fan_out, fan_in))
        bias = weights[layer[BIAS] : layer[BIAS] + fan_out]
        y = outputs if is_last else hidden[0, start:stop].reshape((rows, fan_out))
        np.dot(x, weight.T, y)  # It checks the shapes.
        for row in range(rows):
            for j in range(fan_out):
                y[row, j] += bias[j]
        if not is_last:
            activate(layer[ACTIVATION], hidden[0, start:stop], hidden[1, start:stop])
        x = y


@kernel
def _backward(
    weights: np.ndarray,
    gradients: np.ndarray,
    layers: np.ndarray,
    inputs: np.ndarray,
    hidden: np.ndarray,
    d_outputs: np.ndarray,
) -> None:
    rows, d_y = len(inputs), d_outputs
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        fan_in, fan_out = layer[FAN_IN], layer[FAN_OUT]
        start, stop = rows * (layer[UNITS] - fan_in), rows * layer[UNITS]
        first, last = layer[WEIGHT], layer[WEIGHT] + fan_out * fan_in
        x = hidden[0, start:stop].reshape((rows, fan_in)) if index > 0 else inputs
        np.dot(d_y.T, x, gradients[first:last].reshape((fan_out, fan_in)))
        d_bias = gradients[layer[BIAS] : layer[BIAS] + fan_out]
        for j in range(fan_out):
            d_bias[j] = 0
        for row in range(rows):
            for j in range(fan_out):
                d_bias[j] += d_y[row, j]
        if index > 0:
            d_units, slopes = np.empty(rows * fan_in, np.float32), hidden[1, start:stop]
            d_x = d_units.reshape((rows, fan_in))
            np.dot(d_y, weights[first:last].reshape((fan_out, fan_in)), d_x)
            for j in range(len(d_units)):
                d_units[j] *= slopes[j]
            d_y = d_x
