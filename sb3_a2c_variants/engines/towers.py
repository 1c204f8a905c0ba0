"""
The actor and the critic as towers: linear layers with an activation between each two.

The compiled engine runs nothing else, and the natural gradient needs to see inside them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_a2c_variants.engines.activations import activation_code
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
            is_activation = activation_code(module) is not None and index < len(tower) - 1
            if not (is_activation if index % 2 else _is_linear_with_bias(module)):
                return f"it has the layer {module} where a Linear with a bias or a supported activation belongs"
            weights += module.parameters()
    if frozen := [name for name, each in policy.named_parameters() if not each.requires_grad and each in set(weights)]:
        return f"{frozen[0]} is frozen"
    if sorted(map(id, weights)) != sorted(id(each) for each in policy.parameters() if each.requires_grad):
        return "it has parameters that are shared between layers, or that belong to none"
    return None


def _is_linear_with_bias(module: Any) -> bool:
    return type(module) in (nn.Linear, PopArt) and getattr(module.bias, "shape", None) == (len(module.weight),)


class Pass(NamedTuple):
    """A forward pass, a row for each sample: each hidden layer's units, their slopes, and the last layer's outputs."""

    units: list[np.ndarray]
    slopes: list[np.ndarray]
    outputs: np.ndarray


class Tower:
    """
    One tower on the CPU, opened up at one batch. It works on the memory of torch's own parameters.

    :param features: The first layer's input.
    :param forward: The engine's way to run the tower on features. PopArt's outputs are in standard units.
    :param done: That pass, if the engine has it already.
    :ivar inputs: Of each layer, with a last column of ones.
    """

    def __init__(
        self, modules: list[Any], features: np.ndarray, forward: Callable[[np.ndarray], Pass], done: Pass | None = None
    ) -> None:
        self.layers, self._forward = modules[::2], forward
        self._weights = [layer.weight.detach().numpy() for layer in self.layers]
        units, self._slopes, self.outputs = done or forward(features)
        self.inputs = [_with_ones(each) for each in (features, *units)]

    def keep_rows(self, rows: np.ndarray) -> None:
        if not rows.all():
            self.inputs, self._slopes = [each[rows] for each in self.inputs], [each[rows] for each in self._slopes]
            self.outputs = self.outputs[rows]

    def backward(self, d_outputs: np.ndarray) -> list[np.ndarray]:
        """From a derivative by the tower's outputs to those by each layer's outputs."""
        derivatives = [d_outputs]
        for weight, slope in zip(self._weights[:0:-1], self._slopes[::-1], strict=True):
            derivatives.append(np.dot(derivatives[-1], weight))
            derivatives[-1] *= slope
        return derivatives[::-1]

    def effect_of(self, step: Matrices) -> np.ndarray:
        """How a step would change the outputs, to first order: a Jacobian-vector product."""
        change = self.inputs[0] @ step[0].T
        for index, slope in enumerate(self._slopes, 1):
            change *= slope
            change = change @ self._weights[index].T + self.inputs[index] @ step[index].T
        return change

    def loss_gradient(self) -> Matrices:
        """What the engine's backward pass has left in the layers."""
        return [np.column_stack([layer.weight.grad.numpy(), layer.bias.grad.numpy()]) for layer in self.layers]

    def move(self, step: Matrices) -> None:
        for layer, weight, change in zip(self.layers, self._weights, step, strict=True):
            weight += change[:, :-1]
            layer.bias.detach().numpy()[:] += change[:, -1]

    def present_outputs(self) -> np.ndarray:
        return self._forward(self.inputs[0][:, :-1].copy()).outputs


def _with_ones(rows: np.ndarray) -> np.ndarray:
    wider = np.empty((len(rows), rows.shape[1] + 1), np.float32)
    wider[:, :-1], wider[:, -1] = rows, 1
    return wider
