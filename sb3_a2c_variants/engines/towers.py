"""
The actor and the critic as towers: linear layers with an activation between each two.

The compiled engine runs nothing else, and the natural gradient needs to see inside them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_a2c_variants.engines.numba.activations import activation_code
from sb3_a2c_variants.normalization import PopArt

Matrices = list[np.ndarray]
"""One for each layer, ``(outputs, inputs + 1)``. The last column goes with the bias."""


def towers_of(policy: ActorCriticPolicy) -> tuple[list[Any], list[Any]]:
    """The actor's modules and the critic's."""
    extractor = policy.mlp_extractor
    return [*extractor.policy_net, policy.action_net], [*extractor.value_net, policy.value_net]


def why_not_towers(policy: ActorCriticPolicy) -> str | None:
    """What else there is to train in ``policy``, besides two towers and ``log_std``."""
    extractor = policy.mlp_extractor
    stacks = [getattr(extractor, name, None) for name in ("policy_net", "value_net")]
    if type(extractor) is not MlpExtractor or set(map(type, stacks)) != {nn.Sequential}:
        return "its mlp_extractor is not SB3's"
    weights = [policy.log_std] if hasattr(policy, "log_std") else []
    for tower in towers_of(policy):
        for index, module in enumerate(tower):
            is_linear = type(module) in (nn.Linear, PopArt) and getattr(module.bias, "shape", 0) == (
                len(module.weight),
            )
            if (activation_code(module) is None or index == len(tower) - 1) if index % 2 else not is_linear:
                return f"it has the layer {module} where a Linear with a bias or a supported activation belongs"
            weights += module.parameters()
    if frozen := [name for name, each in policy.named_parameters() if not each.requires_grad and each in set(weights)]:
        return f"{frozen[0]} is frozen"
    if sorted(map(id, weights)) != sorted(id(each) for each in policy.parameters() if each.requires_grad):
        return "it has parameters that are shared between layers, or that belong to none"
    return None


class Linearization(NamedTuple):
    """
    A tower's forward pass on one batch, with all that its derivatives need.

    :param weights: Of each layer, without the bias.
    :param inputs: Of each layer, a row for each sample, with a last column of ones.
    :param slopes: The derivative of each activation.
    :param outputs: Of the last layer. PopArt's are in standard units.
    """

    weights: list[np.ndarray]
    inputs: list[np.ndarray]
    slopes: list[np.ndarray]
    outputs: np.ndarray

    def backward(self, d_outputs: np.ndarray) -> list[np.ndarray]:
        """From a derivative by the tower's outputs to those by each layer's."""
        derivatives = [d_outputs]
        for weight, slope in zip(self.weights[:0:-1], self.slopes[::-1], strict=True):
            derivatives.append(np.dot(derivatives[-1], weight) * slope)
        return derivatives[::-1]

    def gradient(self, d_outputs: np.ndarray) -> Matrices:
        return [np.dot(d.T, inputs) for d, inputs in zip(self.backward(d_outputs), self.inputs, strict=True)]

    def effect_of(self, step: Matrices) -> np.ndarray:
        """How a step changes the outputs, to first order: a Jacobian-vector product."""
        change = self.inputs[0] @ step[0].T
        for index, slope in enumerate(self.slopes, 1):
            change *= slope
            change = change @ self.weights[index].T + self.inputs[index] @ step[index].T
        return change


class Tower(ABC):
    """One tower on one batch of features, as an engine runs it."""

    def __init__(self, modules: Sequence[Any], features: np.ndarray) -> None:
        self.layers: Sequence[nn.Linear] = modules[::2]
        self.features = features

    @abstractmethod
    def forward(self) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """With the present weights: each hidden layer's units, their slopes, and the outputs."""

    def linearize(self) -> Linearization:
        units, slopes, outputs = self.forward()
        weights = [layer.weight.numpy(force=True) for layer in self.layers]
        return Linearization(weights, [*map(_with_ones, (self.features, *units))], slopes, outputs)

    def loss_gradient(self) -> Matrices:
        """What the engine's last backward pass has left in the layers."""
        pairs: Any = [(layer.weight.grad, layer.bias.grad) for layer in self.layers]
        return [np.column_stack([weight.numpy(force=True), bias.numpy(force=True)]) for weight, bias in pairs]

    def move(self, step: Matrices, size: float) -> None:
        for layer, change in zip(self.layers, step, strict=True):
            add_to(layer.weight, size * change[:, :-1])
            add_to(layer.bias, size * change[:, -1])


def add_to(parameter: Any, change: np.ndarray) -> None:
    parameter.data.add_(parameter.new_tensor(change))


def _with_ones(rows: np.ndarray) -> np.ndarray:
    wider = np.empty((len(rows), rows.shape[1] + 1), np.float32)
    wider[:, :-1], wider[:, -1] = rows, 1
    return wider
