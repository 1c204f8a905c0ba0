"""Clipping and RMSprop, ``RMSpropTFLike`` or Adam in a few large kernels, where torch launches some for each tensor."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_a2c_variants.engines.fused_optimizer import ADAM, RMSPROP, RMSPROP_TF, RULES, why_not_a_rule
from sb3_a2c_variants.engines.optimizer import TorchOptimizer, interrupts_deferred
from sb3_a2c_variants.engines.torch.gpu.transfers import unpacked
from sb3_a2c_variants.engines.watch import Watch


def can_be_flat(policy: BasePolicy) -> bool:
    return (
        not why_not_a_rule(policy)
        and RULES[type(policy.optimizer)].code in (RMSPROP, RMSPROP_TF, ADAM)
        and not policy.optimizer.param_groups[0].get("fused")  # Then torch's own step is one kernel.
        and all(each.dtype == th.float32 and each.is_contiguous() for each in policy.parameters())
    )


class FlatOptimizer(TorchOptimizer):
    """
    Moves the optimizer's state into one tensor, and leaves views of it in its place.

    The weights stay where they are, since cuDNN lays out an LSTM's itself.
    """

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__(policy)
        self._rule, shapes = RULES[type(self.stock)], [each.shape for each in self.parameters]
        size = sum(each.numel() for each in shapes)
        self._averages = self.parameters[0].new_zeros(len(self._rule.averages), size)
        self._averages[0] = self._rule.first_average
        self._steps = np.zeros(len(shapes), np.float32)
        self._gradient, self._direction = self._averages.new_zeros(2, size)
        self._gradients, self._directions = unpacked(self._gradient, shapes), unpacked(self._direction, shapes)

        views = {name: unpacked(row, shapes) for name, row in zip(self._rule.averages, self._averages, strict=True)}
        views["step"] = list(th.from_numpy(self._steps))
        states = [self.stock.state[each] for each in self.parameters]
        for name, parts in views.items():
            for state, view in zip(states, parts, strict=True):
                if name in state:
                    view.copy_(th.as_tensor(state[name]))
                # A plain view would take all the others into its pickle.
                state[name] = th.from_dlpack(th.to_dlpack(view))
        self._group = self.stock.param_groups[0]
        self._options = dict(self._group)
        replaced = [(type(self.stock), "step"), (type(self.stock), "zero_grad"), (th.nn.utils, "clip_grad_norm_")]
        self._watch = Watch([vars(self.stock), self.stock.state, *states], self.parameters, methods=replaced)

    def is_current(self) -> bool:
        self._options["lr"] = self._group["lr"]
        return super().is_current() and len(self.stock.param_groups) == 1 and self._options == self._group

    @th.no_grad()
    def step(self, critic_learning_rate: float | None, max_grad_norm: float) -> float:
        gradients: list[Any] = [each.grad for each in self.parameters]
        if any(each is None for each in gradients) or np.ptp(self._steps):  # Some weights are frozen, or once were.
            return super().step(critic_learning_rate, max_grad_norm)
        th.cat([each.to_dense().reshape(-1) for each in gradients], out=self._gradient)
        norm = float(th.linalg.vector_norm(self._gradient))
        if not math.isfinite(norm):
            return norm
        rate = float(self._group["lr"])
        critic_rate = rate if critic_learning_rate is None else critic_learning_rate
        with interrupts_deferred():
            self._gradient *= min(1.0, max_grad_norm / (norm + 1e-6))
            self._steps += 1
            scale = self._find_direction()
            for parameter, gradient, direction in zip(self.parameters, self._gradients, self._directions, strict=True):
                parameter.sub_(direction, alpha=scale * (critic_rate if parameter in self._critic_only else rate))
                parameter.grad = gradient
        return norm

    def _find_direction(self) -> float:
        """Move the averages and fill in the direction. Return what that is still to be multiplied by."""
        group, gradient, squares, root = self._group, self._gradient, self._averages[0], self._direction
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * th.nn.utils.parameters_to_vector(self.parameters)
        momentum, decay = group.get("betas") or (0.0, group["alpha"])
        squares.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        if self._rule.code == ADAM:
            step, means = float(self._steps[0]), self._averages[1].lerp_(gradient, 1 - momentum)
            th.div(means, th.div(squares, 1 - decay**step, out=root).sqrt_().add_(group["eps"]), out=self._direction)
            return 1 / (1 - momentum**step)
        if self._rule.code == RMSPROP_TF:
            th.add(squares, group["eps"], out=root).sqrt_()
        else:
            th.sqrt(squares, out=root).add_(group["eps"])
        th.div(gradient, root, out=self._direction)
        return 1.0

    def _own_state(self) -> dict[str, Any]:
        return {"averages": self._averages, "steps": self._steps}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._averages.copy_(state["averages"])
        self._steps[:] = state["steps"]
