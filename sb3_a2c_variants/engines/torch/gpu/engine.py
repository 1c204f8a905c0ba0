"""The torch engines on a GPU. A step is one transfer each way."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.buffer import Batch, Memory
from sb3_a2c_variants.common.spaces import Observations, policy_input
from sb3_a2c_variants.engines.base import NetworkOutputs
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.torch.engine import TorchEngine
from sb3_a2c_variants.engines.torch.gpu.transfers import Mirror, fetch, packed, send
from sb3_a2c_variants.engines.torch.recurrent import RecurrentEngine


class GpuEngine(TorchEngine):
    def __init__(self, policy: ActorCriticPolicy, distribution: Distribution) -> None:
        super().__init__(policy, distribution)
        self._mirrors: dict[str | None, Mirror] = defaultdict(partial(Mirror, self._device))

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return send(array, self._device)

    @th.no_grad()
    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        inputs = self._mirrored(Mirror.add, observations)
        outputs, latent, values, memory = self._step(inputs, None if memory is None else self._tensor(memory))
        log_std = self.policy.log_std if self._has_log_std else None
        results = [outputs, latent if self.distribution.uses_latent else None, log_std, values, memory]
        *head, flat_values, memory = fetch(*packed(results))
        return Head(*head), flat_values.ravel(), memory

    @th.enable_grad()
    def _forward_for_training(self, batch: Batch) -> NetworkOutputs:
        self._set_mode(training=True)
        return self._differentiable(self._mirrored(Mirror.rollout, batch.observations), batch)

    def _mirrored(self, method: Callable[[Mirror, np.ndarray], th.Tensor], observations: Observations) -> Any:
        inputs = policy_input(observations, self.policy.observation_space)
        if isinstance(inputs, dict):
            return {key: method(self._mirrors[key], part) for key, part in inputs.items()}
        return method(self._mirrors[None], inputs)


class RecurrentGpuEngine(GpuEngine, RecurrentEngine):
    """Its updates run on cuDNN's LSTM."""
