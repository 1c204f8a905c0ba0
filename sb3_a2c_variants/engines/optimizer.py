"""The interface of an optimizer, and the one that leaves the step to torch."""

import math
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.engines.watch import Watch


class Optimizer(ABC):
    """Clips a policy's gradient and applies it with the settings and state of ``policy.optimizer``."""

    def __init__(self, policy: BasePolicy) -> None:
        self.stock = policy.optimizer
        self.parameters = list(policy.parameters())

    @abstractmethod
    def step(self, critic_learning_rate: float | None, max_grad_norm: float) -> float:
        """Return the gradient's norm before clipping. If that is not finite, nothing has changed."""

    @abstractmethod
    def set_critic_parameters(self, parameters: set[th.Tensor]) -> None:
        """Name the weights that take ``critic_learning_rate``."""

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradient_norm(self) -> float:
        return float(th.nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None]))

    def gather_gradients(self) -> None:  # noqa: B027
        """Take note of the gradients that autograd has left in the parameters."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether ``policy.optimizer`` and the parameters are still what this object was built on."""

    @abstractmethod
    def state_dict(self, with_gradients: bool = False) -> dict[str, Any]:
        """The weights and the optimizer's state, for A3C. The arrays are the live ones, not copies."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], with_gradients: bool = False) -> None:
        """Copy in another's :meth:`state_dict`."""


class TorchOptimizer(Optimizer):
    """Any optimizer, on any device."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__(policy)
        self._critic_only: set[th.Tensor] = set()
        self._watch = Watch([], self.parameters)

    def is_current(self) -> bool:
        return self._watch.unchanged()

    def set_critic_parameters(self, parameters: set[th.Tensor]) -> None:
        self._critic_only = parameters

    def clear_gradients(self) -> None:
        if overridden(self.stock, type(self.stock), "zero_grad"):
            self.stock.zero_grad()
        else:
            super().clear_gradients()

    def step(self, critic_learning_rate: float | None, max_grad_norm: float) -> float:
        norm = float(th.nn.utils.clip_grad_norm_(self.parameters, max_grad_norm))
        if math.isfinite(norm):
            with interrupts_deferred(), self._critic_apart(critic_learning_rate):
                self.stock.step()
        return norm

    @contextmanager
    def _critic_apart(self, learning_rate: float | None) -> Iterator[None]:
        """Give the critic groups of its own for one step only: stock A2C could not load a file with them."""
        if learning_rate is None:
            yield
            return
        members = [(group, group["params"]) for group in self.stock.param_groups]
        for group, parameters in members:
            group["params"] = [parameter for parameter in parameters if parameter not in self._critic_only]
            critic = [parameter for parameter in parameters if parameter in self._critic_only]
            self.stock.param_groups.append({**group, "params": critic, "lr": learning_rate})
        try:
            yield
        finally:
            del self.stock.param_groups[len(members) :]
            for group, parameters in members:
                group["params"] = parameters

    def state_dict(self, with_gradients: bool = False) -> dict[str, Any]:
        state: dict[str, Any] = {"weights": self.parameters, "stock": self.stock.state_dict()}
        if with_gradients:
            state["gradients"] = [None if each.grad is None else each.grad.to_dense() for each in self.parameters]
        return _convert(state, th.Tensor, _as_array)

    @th.no_grad()
    def load_state_dict(self, state: dict[str, Any], with_gradients: bool = False) -> None:
        state = _convert(state, np.ndarray | DeviceArray, _as_tensor)
        for parameter, weight in zip(self.parameters, state["weights"], strict=True):
            parameter.copy_(weight)
        self.stock.load_state_dict(_convert(state["stock"], th.Tensor, th.clone))
        for parameter, gradient in zip(self.parameters, state["gradients"] if with_gradients else (), strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


class DeviceArray:
    """A tensor on a GPU, in a state. Threads copy it there; only a pickle brings it to the host, as an array."""

    def __init__(self, tensor: th.Tensor) -> None:
        self.tensor = tensor.detach()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.tensor.numpy(force=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.clone())


def _as_array(tensor: th.Tensor) -> np.ndarray | DeviceArray:
    """Arrays pickle many times faster than tensors."""
    return tensor.numpy(force=True) if tensor.is_cpu else DeviceArray(tensor)


def _as_tensor(array: np.ndarray | DeviceArray) -> th.Tensor:
    return array.tensor if isinstance(array, DeviceArray) else th.from_numpy(array)


def _convert(tree: Any, kind: Any, convert: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _convert(value, kind, convert) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_convert(value, kind, convert) for value in tree]
    return convert(tree) if isinstance(tree, kind) else tree


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends, so that it cannot leave the weights half changed."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    received = []
    handler: Any = signal.signal(signal.SIGINT, lambda *interrupt: received.append(interrupt))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
