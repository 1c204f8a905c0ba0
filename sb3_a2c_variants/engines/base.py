"""The interface of an engine. An engine evaluates a policy and differentiates it; it knows nothing of the loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.buffer import Batch, Memory
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.kernels import all_finite
from sb3_a2c_variants.common.spaces import Observations, action_decoder, policy_input
from sb3_a2c_variants.compat.sb3 import BYPASSED
from sb3_a2c_variants.compat.torch import hooks_ever_made, members_and_hooks
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.fused_optimizer import FusedOptimizer, why_not_fused
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.engines.optimizer import Optimizer, TorchOptimizer
from sb3_a2c_variants.engines.towers import Tower
from sb3_a2c_variants.engines.watch import Watch


class Evaluation(NamedTuple):
    """
    A forward pass with the present weights, as flat float32 arrays.

    :param values: Those of the samples, then those of the bootstrap observations.
    :param backward: Takes the loss's derivatives by the three arrays, and leaves its gradient with the optimizer.
        With one of SB3's discrete distributions it also takes a probability floor, and each sample's share in the loss.
    :param towers: Gives the actor and the critic as they were in this pass, if the policy is made of towers.
    """

    log_probs: np.ndarray
    entropies: np.ndarray
    values: np.ndarray
    backward: Callable[..., None]
    towers: Any = None


class Engine(ABC):
    """It keeps nothing that a run needs, so a new one can take over whenever the policy has been changed under it."""

    name: ClassVar[str]

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy = policy
        self.optimizer: Optimizer = TorchOptimizer(policy) if why_not_fused(policy) else FusedOptimizer(policy)
        self.to_env = policy.unscale_action if policy.squash_output else action_decoder(policy.action_space)
        self.decodes = isinstance(policy.action_space, spaces.Box) or np.any(getattr(policy.action_space, "start", 0))
        """Whether ``to_env`` changes actions, and does not merely copy them."""

        modules, distribution = list(policy.modules()), policy.action_dist
        methods: list[tuple[Any, str]]
        methods = [(type(policy), name) for name in (*BYPASSED, "predict_values", "extract_features", "unscale_action")]
        methods += [(kind, "forward") for kind in {type(module) for module in modules}]
        methods += [(type(policy.mlp_extractor), name) for name in ("forward_actor", "forward_critic")]
        methods += [(distribution, name) for name in ("proba_distribution", "sample", "mode", "log_prob", "entropy")]
        self._watch = Watch(members_and_hooks(modules), namespaces=[vars(each) for each in modules], methods=methods)
        self._action_dist = distribution
        self._first_parameter = self.optimizer.parameters[0]
        self._marks = self._first_parameter.data_ptr(), hooks_ever_made()

    def seems_current(self) -> bool:
        """The part of :meth:`is_current` that is cheap enough for every step."""
        return (self._first_parameter.data_ptr(), hooks_ever_made()) == self._marks

    def is_current(self) -> bool:
        """Whether the policy and its optimizer still have the parts, methods, hooks and memory that they had."""
        return (
            self.seems_current()
            and self.policy.optimizer is self.optimizer.stock
            and self.policy.action_dist is self._action_dist
            and self._watch.unchanged()
            and self.optimizer.is_current()
        )

    def tuned_for(self, batch_size: int) -> AbstractContextManager[Any]:
        """Settings of the process that are best while this engine trains."""
        return nullcontext()

    def first_memory(self, n_envs: int) -> Memory:
        return None

    @abstractmethod
    def log_std(self) -> np.ndarray | None:
        """The policy's parameter of that name, if it has one."""

    @abstractmethod
    def reset_noise(self, n_envs: int, noise: Noise) -> None:
        """Draw gSDE's matrices into ``noise.exploration``."""

    @abstractmethod
    def act(
        self, observations: Observations, memory: Memory, masks: np.ndarray | None, noise: Noise
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Memory]:
        """Sampled actions, the values, the actions' log-probabilities and the next memory."""

    @abstractmethod
    def values(self, observations: Observations, memory: Memory) -> np.ndarray: ...

    @abstractmethod
    def evaluate(self, batch: Batch) -> Evaluation: ...

    def predict(
        self, observations: Observations, state: Any, episode_start: Any, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """SB3's ``predict``, for a batch."""
        inputs = policy_input(observations, self.policy.observation_space)
        actions, state = self.policy.predict(inputs, state, episode_start, deterministic)
        # The policy has already brought continuous actions into range.
        return (actions if actions.dtype.kind == "f" else self.to_env(actions)), state


class NetworkOutputs(NamedTuple):
    """:param backward: Takes the derivatives by ``head.outputs``, ``head.log_std`` and ``values``."""

    head: Head
    values: np.ndarray
    backward: Callable[[np.ndarray, Any, np.ndarray], None]
    towers: Callable[[], tuple[Tower, Tower]]


class NetworkEngine(Engine):
    """For a policy with one of SB3's distributions. A subclass runs the networks; the distribution is ours."""

    def __init__(self, policy: ActorCriticPolicy, distribution: Distribution) -> None:
        super().__init__(policy)
        self.distribution = distribution

    @abstractmethod
    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        """Run the actor and the critic for one step."""

    @abstractmethod
    def _actor(self, observations: Observations, state: Any, episode_start: Any) -> tuple[Head, Any]:
        """Run the actor alone, with the state that ``predict`` takes and returns."""

    @abstractmethod
    def _forward_for_training(self, batch: Batch) -> NetworkOutputs: ...

    def reset_noise(self, n_envs: int, noise: Noise) -> None:
        self.distribution.reset_noise(self.log_std(), n_envs, noise)  # type: ignore[arg-type]

    def act(
        self, observations: Observations, memory: Memory, masks: np.ndarray | None, noise: Noise
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Memory]:
        head, values, memory = self._forward(observations, memory)
        actions, log_probs = self.distribution.sample(head, masks, noise)
        return actions, values, log_probs, memory

    def evaluate(self, batch: Batch) -> Evaluation:
        head, values, network_backward, towers = self._forward_for_training(batch)
        log_probs, entropies, head_backward = self.distribution.evaluate(head, batch.masks, batch.actions)

        def backward(
            d_log_probs: np.ndarray,
            d_entropies: np.ndarray,
            d_values: np.ndarray,
            floor: float = 0.0,
            shares: Any = None,
        ) -> None:
            d_outputs, d_log_std = head_backward(d_log_probs, d_entropies)
            if floor:
                d_outputs += shares[:, None] * self.distribution.floor_slopes(head, batch.masks, floor)
            network_backward(d_outputs, d_log_std, d_values)

        return Evaluation(log_probs, entropies, values, backward, towers)

    def predict(
        self, observations: Observations, state: Any, episode_start: Any, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        head, state = self._actor(observations, state, episode_start)
        if not all_finite(head.outputs.ravel()):
            raise Divergence("The policy's output is NaN or infinite. Load a model from before its training diverged.")
        choose = self.distribution.mode if deterministic else self.distribution.sample_for_predict
        return self.to_env(choose(head, masks)), state
