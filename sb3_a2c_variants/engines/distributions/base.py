"""The interface of an action distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_a2c_variants.engines.noise import Noise, TorchNoise


@dataclass(slots=True)
class Head:
    """
    What the actor network gives, as contiguous float32 arrays.

    :param outputs: Logits or means, a row for each sample.
    :param latent: The input of the last layer, if the distribution ``uses_latent``.
    :param log_std: The policy's parameter of that name, if it has one.
    """

    outputs: np.ndarray
    latent: Any = None
    log_std: Any = None


Backward = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]
"""From the loss's derivatives by log-probability and entropy to those by ``outputs`` and ``log_std``."""


class Distribution(ABC):
    """One of SB3's action distributions, on arrays and with its derivatives written out. Both engines use it."""

    uses_latent = False

    @abstractmethod
    def sample(self, head: Head, masks: np.ndarray | None, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Actions, shaped as a batch of the action space, and their log-probabilities."""

    @abstractmethod
    def mode(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        """The likeliest actions."""

    @abstractmethod
    def evaluate(
        self, head: Head, masks: np.ndarray | None, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Backward]:
        """The log-probabilities of ``actions`` (a flat row for each sample), the entropies and the backward pass."""

    @abstractmethod
    def kl(self, old: Head, new: Head, masks: np.ndarray | None) -> float:
        """The mean over the samples of KL(old || new), in float64."""

    def floor_slopes(self, head: Head, masks: np.ndarray | None, floor: float) -> np.ndarray:
        """
        For discrete actions, the derivative by ``outputs`` of this loss, summed over the action's dimensions::

            mean over the K allowed actions of max(0, log(floor / K) - log pi(action))^2 / 2
        """
        raise NotImplementedError

    def sample_for_predict(self, head: Head, masks: np.ndarray | None) -> np.ndarray:
        """Actions from the source of randomness that stock's ``predict`` has."""
        return self.sample(head, masks, TorchNoise())[0]

    def reset_noise(self, log_std: np.ndarray, n_envs: int, noise: Noise) -> None:
        """Draw the noise that lasts for several steps."""
        raise NotImplementedError
