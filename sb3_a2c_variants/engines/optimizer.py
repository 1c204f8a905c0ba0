"""The interface of an optimizer, and the one that leaves the step to torch."""

import math
import pickle
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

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

    def gather_gradients(self) -> None:  # noqa: B027
        """Take note of the gradients that autograd has left in the parameters."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether ``policy.optimizer`` and the parameters are still what this object was built on."""

    # A3C moves the weights and the optimizer's state between its workers as bytes.

    @abstractmethod
    def state_size(self) -> int:
        """How many bytes are enough for :meth:`write_state`, now and later."""

    @abstractmethod
    def write_state(self, target: memoryview) -> None: ...

    @abstractmethod
    def read_state(self, source: memoryview) -> None: ...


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

    def state_size(self) -> int:
        # An optimizer makes its state at its first step, so a copy takes one.
        trial = deepcopy(self.stock)
        for group in trial.param_groups:
            for parameter in group["params"]:
                parameter.grad = th.ones_like(parameter)
        trial.step()
        return 2 * len(self._pickled(trial))

    def write_state(self, target: memoryview) -> None:
        state = self._pickled(self.stock)
        target[: len(state)] = state

    def read_state(self, source: memoryview) -> None:
        weights, state = _convert(pickle.loads(source), np.ndarray, th.from_numpy)
        with th.no_grad():
            for parameter, weight in zip(self.parameters, weights, strict=True):
                parameter.copy_(weight)
        self.stock.load_state_dict(state)

    def _pickled(self, optimizer: th.optim.Optimizer) -> bytes:
        # Arrays pickle many times faster than tensors.
        state = [self.parameters, optimizer.state_dict()]
        return pickle.dumps(_convert(state, th.Tensor, lambda tensor: tensor.numpy(force=True)))


def _convert(tree: Any, kind: type, convert: Any) -> Any:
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
