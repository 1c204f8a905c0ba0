"""Clipping and RMSprop, ``RMSpropTFLike`` or Adam in one compiled call, on flat arrays that torch's tensors view."""

import math
from operator import attrgetter, is_
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_a2c_variants.common.kernels import copy_memory, lean_kernel, lean_subkernel, sized_for
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.compat.torch import has_step_hook
from sb3_a2c_variants.engines.optimizer import Optimizer
from sb3_a2c_variants.engines.watch import Watch

RMSPROP, RMSPROP_TF, ADAM = range(3)
IDLE, ACTOR, CRITIC = range(3)
f32 = np.float32
# A dead unit's averages would decay into subnormal numbers, on which many processors are very slow.
TINY = f32(1e-36)
# Each parameter starts on a cache line, so that no SIMD load straddles two.
LINE = 16
_grad = attrgetter("grad")


class Rule(NamedTuple):
    code: int
    averages: tuple[str, ...]
    """torch's names for the running average of the squared gradient and, for Adam, of the gradient."""
    first_average: float


RULES: dict[type, Rule] = {
    th.optim.RMSprop: Rule(RMSPROP, ("square_avg",), 0.0),
    RMSpropTFLike: Rule(RMSPROP_TF, ("square_avg",), 1.0),
    th.optim.Adam: Rule(ADAM, ("exp_avg_sq", "exp_avg"), 0.0),
}
# Every other option must be off.
HONOURED = {"params", "param_names", "lr", "initial_lr", "alpha", "betas", "eps", "weight_decay", "foreach", "fused"}


def why_not_fused(policy: BasePolicy) -> str | None:
    """What :class:`FusedOptimizer` could not honour, if anything."""
    optimizer, parameters = policy.optimizer, list(policy.parameters())
    if type(optimizer) not in RULES:
        return f"its optimizer is {type(optimizer).__name__}, not RMSprop, RMSpropTFLike or Adam"
    if has_step_hook(optimizer) or overridden(optimizer, type(optimizer), "step", "zero_grad"):
        return "its optimizer's step is hooked or replaced"
    if overridden(th.nn.utils, th.nn.utils, "clip_grad_norm_"):  # type: ignore[arg-type]
        return "torch's clip_grad_norm_ has been replaced"
    group = optimizer.param_groups[0]
    if len(optimizer.param_groups) > 1 or set(group["params"]) != set(parameters):
        return "its optimizer does not hold all of its parameters in one group"
    if options := [name for name, value in group.items() if name not in HONOURED and value]:
        return f"its optimizer uses {', '.join(options)}"
    if not all(each.is_cpu and each.dtype == th.float32 and each.is_contiguous() for each in parameters):
        return "its parameters are not all contiguous float32 tensors on the CPU"
    return None


class FusedOptimizer(Optimizer):
    """Moves the parameters and the optimizer's state into one array, and leaves views of it in their place."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__(policy)
        self._rule = RULES[type(self.stock)]
        padded_sizes = [-(-parameter.numel() // LINE) * LINE for parameter in self.parameters]
        self._bounds = np.cumsum([0, *padded_sizes], dtype=np.int64)
        size, tables = int(self._bounds[-1]), 1 + len(self._rule.averages)
        self._state = aligned_zeros(tables * size + len(self.parameters))
        self._tables, self._steps = self._state[: tables * size].reshape(tables, size), self._state[tables * size :]
        self._tables[1] = self._rule.first_average
        self.weights, self.gradients = self._tables[0], aligned_zeros(size)
        self._step = sized_for(size, clip_and_step)
        self._own_roles = np.full(len(self.parameters), ACTOR, np.int64)
        self._roles = self._own_roles.copy()
        self._gradient_views = [self._view(self.gradients, index) for index in range(len(self.parameters))]
        for index in range(len(self.parameters)):
            self._bind(index)

        self._group = self.stock.param_groups[0]
        self._options = dict(self._group)
        momentum, decay = self._group.get("betas") or (0.0, self._group["alpha"])
        self._constants = np.array([decay, momentum, self._group["eps"], self._group["weight_decay"]], float)
        arrays = self._tables, self._steps, self.gradients, self._bounds, self._roles, self._constants
        self.arrays = (self._rule.code, *arrays)
        """The first arguments of :func:`clip_and_step`."""
        states = [self.stock.state[parameter] for parameter in self.parameters]
        replaced = [(type(self.stock), "step"), (type(self.stock), "zero_grad"), (th.nn.utils, "clip_grad_norm_")]
        self._watch = Watch([vars(self.stock), self.stock.state, *states], self.parameters, methods=replaced)

    def offset(self, parameter: th.Tensor) -> int:
        """Where ``parameter`` starts in ``weights`` and ``gradients``."""
        return (parameter.data_ptr() - self.weights.ctypes.data) // self.weights.itemsize

    def gradient_of(self, parameter: th.Tensor) -> np.ndarray:
        start = self.offset(parameter)
        return self.gradients[start : start + parameter.numel()].reshape(parameter.shape)

    def set_critic_parameters(self, parameters: set[th.Tensor]) -> None:
        self._roles[:] = self._own_roles[:] = [CRITIC if each in parameters else ACTOR for each in self.parameters]

    def gather_gradients(self) -> None:
        for index, (parameter, view) in enumerate(zip(self.parameters, self._gradient_views, strict=True)):
            self._roles[index] = IDLE if parameter.grad is None else self._own_roles[index]
            if parameter.grad is not None:
                parameter.grad = view.copy_(parameter.grad.to_dense())

    def gradient_norm(self) -> float:
        return math.sqrt(self.gradients @ self.gradients)

    def show_gradients(self) -> None:
        """Make ``gradients`` each parameter's ``.grad``, which a user's own backward pass may have replaced."""
        if not all(map(is_, map(_grad, self.parameters), self._gradient_views)):
            for parameter, view in zip(self.parameters, self._gradient_views, strict=True):
                parameter.grad = view

    def step(self, critic_learning_rate: float | None, max_grad_norm: float) -> float:
        learning_rate = float(self._group["lr"])
        critic_rate = learning_rate if critic_learning_rate is None else critic_learning_rate
        return self._step(*self.arrays, learning_rate, critic_rate, max_grad_norm)

    def is_current(self) -> bool:
        self._options["lr"] = self._group["lr"]
        return self._watch.unchanged() and len(self.stock.param_groups) == 1 and self._options == self._group

    def state_dict(self, with_gradients: bool = False) -> dict[str, Any]:
        # As bare memory, which pickles several times faster than an array.
        gradients = with_gradients and PickleBuffer(self.gradients)  # type: ignore[arg-type]
        return {"flat": PickleBuffer(self._state), "gradients": gradients}  # type: ignore[arg-type]

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool = False) -> None:
        copy_memory(state["flat"], self._state)
        if with_gradients:
            copy_memory(state["gradients"], self.gradients)
            self.show_gradients()

    def _view(self, flat: np.ndarray, index: int) -> th.Tensor:
        parameter, start = self.parameters[index], self._bounds[index]
        return th.from_numpy(flat[start : start + parameter.numel()].reshape(parameter.shape))

    def _bind(self, index: int) -> None:
        parameter = self.parameters[index]
        parameter.data = self._view(self.weights, index).copy_(parameter.data)
        views = {"step": th.from_numpy(self._steps[index : index + 1].reshape(()))}
        views |= {name: self._view(self._tables[row], index) for row, name in enumerate(self._rule.averages, 1)}
        state: dict[str, Any] = self.stock.state[parameter]
        for name, view in views.items():
            state[name] = view.copy_(th.as_tensor(state[name])) if name in state else view


def aligned_zeros(size: int) -> np.ndarray:
    zeros = np.zeros(size + LINE, np.float32)
    start = -zeros.ctypes.data // zeros.itemsize % LINE
    return zeros[start : start + size]


@lean_kernel
def clip_and_step(
    rule: int,
    tables: np.ndarray,
    steps: np.ndarray,
    gradients: np.ndarray,
    bounds: np.ndarray,
    roles: np.ndarray,
    constants: np.ndarray,
    actor_rate: float,
    critic_rate: float,
    max_norm: float,
) -> float:
    squares = 0.0
    for index in range(len(roles)):
        if roles[index] != IDLE:
            gradient = gradients[bounds[index] : bounds[index + 1]]
            for j in range(len(gradient)):
                squares += np.float64(gradient[j]) * gradient[j]
    norm = math.sqrt(squares)
    if not math.isfinite(norm):
        return norm
    clip = f32(min(1.0, max_norm / (norm + 1e-6)))
    for index in range(len(roles)):
        if roles[index] != IDLE:
            steps[index] += 1
            rate = critic_rate if roles[index] == CRITIC else actor_rate
            _update(rule, tables, gradients, bounds[index], bounds[index + 1], steps[index], clip, rate, constants)
    return norm


@lean_subkernel
def _update(
    rule: int,
    tables: np.ndarray,
    gradients: np.ndarray,
    start: int,
    stop: int,
    step: float,
    clip: np.float32,
    rate: float,
    constants: np.ndarray,
) -> None:
    """Update the parameter that lies from ``start`` to ``stop``."""
    decay, momentum, eps, weight_decay = constants[0], constants[1], f32(constants[2]), f32(constants[3])
    weights, squares, gradient = tables[0, start:stop], tables[1, start:stop], gradients[start:stop]
    kept, added = f32(decay), f32(1 - decay)
    if rule == ADAM:
        means, mean_kept, mean_added = tables[2, start:stop], f32(momentum), f32(1 - momentum)
        size, unbias = f32(rate / (1 - momentum**step)), f32(1 / (1 - decay**step))
        for j in range(len(weights)):
            gradient[j] *= clip
            g = gradient[j] + weight_decay * weights[j]
            mean, square = _flushed(mean_kept * means[j] + mean_added * g), _flushed(kept * squares[j] + added * g * g)
            means[j], squares[j] = mean, square
            weights[j] -= size * mean / (np.sqrt(square * unbias) + eps)
    else:
        # TensorFlow's RMSprop has its epsilon inside the root.
        inside, outside = (eps, f32(0)) if rule == RMSPROP_TF else (f32(0), eps)
        for j in range(len(weights)):
            gradient[j] *= clip
            g = gradient[j] + weight_decay * weights[j]
            square = _flushed(kept * squares[j] + added * g * g)
            squares[j] = square
            weights[j] -= f32(rate) * g / (np.sqrt(square + inside) + outside)


@lean_subkernel
def _flushed(x: np.float32) -> np.float32:
    return x if abs(x) > TINY else f32(0)
