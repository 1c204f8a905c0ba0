"""
The natural-gradient step (ACKTR, Wu et al. 2017), which takes the optimizer's place.

A plain gradient step is short in weight space, and may change the policy much or not at all. The natural gradient is
the best step for a given change of the policy, so its size can be set in those terms: as a KL divergence.
"""

import math
from operator import itemgetter
from typing import Any

import numpy as np
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.buffer import Batch
from sb3_a2c_variants.common.spaces import concatenate, map_parts
from sb3_a2c_variants.engines.base import NetworkEngine
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.towers import Matrices, Tower, add_to, why_not_towers
from sb3_a2c_variants.normalization import PopArt
from sb3_a2c_variants.training.kfac import Curvature

# It must be absolute. The last layer starts near zero, so with a relative damping the hidden weights look free to
# move, and are scrambled.
ACTOR_DAMPING, CRITIC_DAMPING = 0.01, 0.003
MOMENTUM = 0.85
# The Fisher information of log_std is 2. It learns better at this many times its natural step.
LOG_STD_SPEED = 10 / 2
# A rare action's logit hardly counts in the KL, and must not leap.
LARGEST_LOGIT_CHANGE = 1.0
# Each of the critic's passes goes this share of the way to the least squared error along its direction, and moves the
# values by no more than this many deviations of the targets.
CRITIC_PASSES, CRITIC_SHARE, LARGEST_VALUE_CHANGE = 3, 0.5, 0.3


def why_not_natural(policy: ActorCriticPolicy) -> str | None:
    if isinstance(policy, RecurrentActorCriticPolicy):
        return "an LSTM uses its weights at many steps, which the Kronecker factors do not describe"
    if policy.use_sde:
        return "gSDE's noise depends on the hidden units, which the Kronecker factors do not describe"
    extractors = [*policy.pi_features_extractor.parameters(), *policy.vf_features_extractor.parameters()]
    if any(each.requires_grad for each in extractors):
        return "its features extractor has weights to train, such as convolutions, and only linear towers have factors"
    return why_not_towers(policy)


class NaturalGradient:
    """The state of the step: each tower's curvature, and the actor's momentum."""

    def __init__(self) -> None:
        self._actor, self._critic = Curvature(), Curvature()
        self._momentum: Matrices = []
        self._log_std_momentum: Any = 0.0

    def state_dict(self) -> dict[str, Any]:
        curvatures = {"actor": self._actor.state_dict(), "critic": self._critic.state_dict()}
        return curvatures | {"momentum": self._momentum, "log_std_momentum": self._log_std_momentum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actor, self._critic = map(Curvature.from_state_dict, (state["actor"], state["critic"]))
        self._momentum, self._log_std_momentum = state["momentum"], state["log_std_momentum"]

    def step(
        self, engine: NetworkEngine, batch: Batch, counted: np.ndarray, value_errors: np.ndarray, target_kl: float
    ) -> float:
        """
        Follow the gradient that waits in the policy. Return the KL divergence from the policy before to that after.

        :param counted: Which samples are in the loss.
        :param value_errors: Target minus value for each sample, and then for each of ``batch.bootstraps``.
        """
        observations = critic_observations = batch.observations
        actions, masks = batch.actions, batch.masks
        if batch.bootstraps or not counted.all():
            in_loss = np.append(counted, value_errors[len(counted) :] != 0) | (value_errors != 0)
            more = [batch.bootstraps.observations] if batch.bootstraps else []
            everything = concatenate([map_parts(_like, observations, *more) if more else observations, *more])
            critic_observations, value_errors = map_parts(itemgetter(in_loss), everything), value_errors[in_loss]
            observations, actions = map_parts(itemgetter(counted), observations), actions[counted]
            masks = None if masks is None else masks[counted]
        actor, critic = engine.towers(observations, critic_observations)
        self._step_critic(critic, value_errors, in_standard_units=isinstance(critic.layers[-1], PopArt))
        return self._step_actor(engine, actor, actions, masks, target_kl)

    def _step_actor(
        self, engine: NetworkEngine, tower: Tower, actions: np.ndarray, masks: np.ndarray | None, target_kl: float
    ) -> float:
        """Along the natural gradient, with momentum, so far that the batch's KL is ``target_kl``."""
        actor, distribution, log_std = tower.linearize(), engine.distribution, engine.log_std()
        before = Head(actor.outputs, log_std=None if log_std is None else log_std.copy())
        self._actor.observe(actor, _scores(distribution, before, masks, actions))

        direction = self._actor.natural(tower.loss_gradient(), ACTOR_DAMPING)
        earlier: Any = self._momentum or [0.0] * len(direction)
        self._momentum = [MOMENTUM * old - new for old, new in zip(earlier, direction, strict=True)]
        if log_std is not None:
            gradient = engine.policy.log_std.grad.numpy(force=True)  # type: ignore[union-attr]
            self._log_std_momentum = MOMENTUM * self._log_std_momentum - LOG_STD_SPEED * gradient

        change = Head(actor.effect_of(self._momentum), log_std=self._log_std_momentum)
        size = _size_for(target_kl, distribution, before, change, masks)
        tower.move(self._momentum, size)
        if log_std is not None:
            add_to(engine.policy.log_std, size * self._log_std_momentum)
        return distribution.kl(before, Head(tower.forward()[2], log_std=engine.log_std()), masks)

    def _step_critic(self, tower: Tower, errors: np.ndarray, in_standard_units: bool) -> None:
        """Gauss-Newton steps on the squared error, each with a line search."""
        for index in range(CRITIC_PASSES):
            critic = tower.linearize()
            if index == 0:
                targets = critic.outputs + errors[:, None]
                deviation = 1.0 if in_standard_units else math.sqrt(np.square(targets, dtype=np.float64).mean())
                self._critic.observe(critic, np.ones_like(targets))
            residuals = targets - critic.outputs
            direction = self._critic.natural(critic.gradient(residuals), CRITIC_DAMPING)
            change = critic.effect_of(direction).ravel().astype(np.float64)
            if not 0 < (square := change @ change) < math.inf:
                return
            best, longest = change @ residuals.ravel() / square, deviation * math.sqrt(len(change) / square)
            tower.move(direction, float(min(CRITIC_SHARE * best, LARGEST_VALUE_CHANGE * longest)))


def _like(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The buffer gives a ``Discrete`` observation an axis that the environment does not."""
    return rows.reshape(-1, *others.shape[1:])


def _scores(distribution: Distribution, head: Head, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
    """The derivative of each action's log-probability by the actor's outputs."""
    backward, ones = distribution.evaluate(head, masks, actions)[2], np.ones(len(actions), np.float32)
    return backward(ones, 0 * ones)[0]


def _size_for(
    target_kl: float, distribution: Distribution, head: Head, change: Head, masks: np.ndarray | None
) -> float:
    """The multiple of ``change`` whose KL, to second order, is ``target_kl``."""
    largest = float(max(np.abs(change.outputs).max(), np.abs(change.log_std).max()))
    if not 0 < largest < math.inf:
        return 0.0
    trial = 1e-3 / largest  # So short that the KL is its second-order term.
    log_std = None if head.log_std is None else head.log_std + np.float64(trial) * change.log_std
    kl = distribution.kl(head, Head(head.outputs + np.float64(trial) * change.outputs, log_std=log_std), masks)
    size = trial * math.sqrt(target_kl / kl) if kl > 0 else math.inf if target_kl else 0.0
    return min(size, LARGEST_LOGIT_CHANGE / largest) if log_std is None or size == math.inf else size
