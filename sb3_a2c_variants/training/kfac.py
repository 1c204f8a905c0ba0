"""
A Kronecker-factored approximation of a tower's Fisher matrix (K-FAC; Martens and Grosse 2015).

For one layer, let a be its input with a 1 appended, and g the derivative of log pi(action) by its output. The layer's
block of the Fisher matrix is taken to be the Kronecker product of two small matrices, which are easy to invert::

    A = mean of a a' = Qa diag(da) Qa'        G = mean of g g' = Qg diag(dg) Qg'
    natural gradient = Qg [(Qg' gradient Qa) / (dg da' + damping)] Qa'
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_a2c_variants.engines.towers import Matrices

# The running means forget over about this many of the samples that they take in.
MEMORY = 1250
# Once a run has settled, the means take in one batch in so many, and their eigenvectors are renewed after so many.
MEASURE_EVERY, DECOMPOSE_EVERY = 4, 20
# A wider factor is taken to be diagonal, so that time and memory grow no faster than the layer does.
WIDEST_FULL_FACTOR = 300


@dataclass
class Factor:
    """
    A running mean of x x'.

    :param mean: The matrix or, if it would be too wide, its diagonal.
    :param vectors: Its eigenvectors when it was last decomposed; ``None`` for a diagonal.
    """

    mean: Any = 0.0
    values: Any = None
    vectors: Any = None

    def measure(self, rows: np.ndarray, weight: float) -> None:
        is_full = rows.shape[1] <= WIDEST_FULL_FACTOR
        products = rows.T @ rows if is_full else np.einsum("ij,ij->j", rows, rows)
        self.mean = (1 - weight) * self.mean + weight / len(rows) * products

    def decompose(self) -> None:
        values, self.vectors = np.linalg.eigh(self.mean) if self.mean.ndim == 2 else (self.mean, None)
        self.values = np.maximum(values, 0)


@dataclass
class Curvature:
    """
    The factors of each layer of one tower.

    :param updates: How many have used them.
    :param batches: How many of those were measured.
    """

    inputs: list[Factor] = field(default_factory=list)
    outputs: list[Factor] = field(default_factory=list)
    updates: int = 0
    batches: int = 0

    def fits(self, inputs: list[np.ndarray]) -> bool:
        return not self.inputs or [len(each.mean) for each in self.inputs] == [each.shape[1] for each in inputs]

    def observe(self, inputs: list[np.ndarray], scores: Callable[[], list[np.ndarray]]) -> None:
        """Take in a batch: each layer's a and, if they are asked for, each layer's g."""
        if not self.inputs:
            self.inputs, self.outputs = ([Factor() for _ in inputs] for _ in range(2))
        is_early = self.updates < DECOMPOSE_EVERY
        if is_early or self.updates % MEASURE_EVERY == 0:
            self.batches += 1
            weight = max(1 / self.batches, -math.expm1(-len(inputs[0]) / MEMORY))
            for factor, rows in zip(self.inputs + self.outputs, inputs + scores(), strict=True):
                factor.measure(rows, weight)
        if self.updates.bit_count() <= 1 if is_early else self.updates % DECOMPOSE_EVERY == 0:
            for factor in self.inputs + self.outputs:
                factor.decompose()
        self.updates += 1

    def natural(self, gradient: Matrices, damping: float) -> Matrices:
        """The inverse of the damped Fisher matrix times ``gradient``."""
        return [_solve(*layer, damping) for layer in zip(gradient, self.inputs, self.outputs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {side: [dict(vars(each)) for each in getattr(self, side)] for side in ("inputs", "outputs")}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Curvature":
        return cls(**state | {side: [Factor(**each) for each in state[side]] for side in ("inputs", "outputs")})  # type: ignore[arg-type]


def _solve(gradient: np.ndarray, a: Factor, g: Factor, damping: float) -> np.ndarray:
    x = gradient if a.vectors is None else gradient @ a.vectors
    x = x if g.vectors is None else g.vectors.T @ x
    x = x / (g.values[:, None] * a.values + damping)
    x = x if g.vectors is None else g.vectors @ x
    return x if a.vectors is None else x @ a.vectors.T
