"""
The natural-gradient step (ACKTR, Wu et al. 2017), which takes the optimizer's place.

A plain gradient step is short in weight space, and may change the policy much or not at all. The natural gradient is
the best step for a given change of the policy, so its size can be set in those terms: as a KL divergence.
"""

import math
from copy import deepcopy
from typing import Any

import numpy as np
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.engines.base import NetworkEngine
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.towers import Matrices, Tower, why_not_towers
from sb3_a2c_variants.normalization import PopArt
from sb3_a2c_variants.training.kfac import Curvature

# It must be absolute. The last layer starts near zero, so with a relative damping the hidden weights look free to
# move, and are scrambled.
ACTOR_DAMPING, CRITIC_DAMPING = 0.01, 0.003
MOMENTUM = 0.9
# With adaptive_kl, the weight of the newest update in the running mean of a unit step's KL.
UNIT_KL_SMOOTHING = 0.02
# Momentum that has faded to this KL is not followed. Scaling it up would overflow float32.
NEGLIGIBLE_KL = 1e-30
# log_std learns better at several times its natural step, which is its gradient over its Fisher information.
LOG_STD_SPEED, LOG_STD_FISHER = 10, 2
# A rare action's logit hardly counts in the KL, and must not leap.
LARGEST_LOGIT_CHANGE = 1.0
# Each of the critic's passes goes this share of the way to the least squared error along its direction, and moves the
# values by no more than this many deviations of the targets.
CRITIC_PASSES, CRITIC_SHARE, LARGEST_VALUE_CHANGE = 3, 0.5, 0.3
# The batch that these steps suit. The critic learns less from a smaller one, which it could otherwise fit exactly.
USUAL_BATCH = 256
# target_kl="auto" starts at the first of these for the usual batch, and grows with the batch up to the second.
USUAL_KL, LARGEST_KL = 0.001, 0.01


def auto_kl(samples: int, progress_remaining: float) -> float:
    return min(USUAL_KL * samples / USUAL_BATCH, LARGEST_KL) * progress_remaining


def why_not_natural(policy: ActorCriticPolicy) -> str | None:
    if isinstance(policy, RecurrentActorCriticPolicy):
        return "an LSTM uses its weights at many steps, which the Kronecker factors do not describe"
    if policy.device.type != "cpu":
        return f"it is on {policy.device}, and the factors are worked out on the CPU (pass device='cpu')"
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
        self._mean_unit_kl = 0.0

    def state_dict(self) -> dict[str, Any]:
        curvatures = {"actor": self._actor.state_dict(), "critic": self._critic.state_dict()}
        return curvatures | {"momentum": [self._momentum, self._log_std_momentum], "mean_unit_kl": self._mean_unit_kl}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
        self._actor, self._critic = map(Curvature.from_state_dict, (state["actor"], state["critic"]))
        self._momentum, self._log_std_momentum = state["momentum"]
        self._mean_unit_kl = state["mean_unit_kl"]

    def fits(self, actor: Tower, critic: Tower) -> bool:
        """``False`` if the networks have been replaced by ones of other widths."""
        return self._actor.fits(actor.inputs) and self._critic.fits(critic.inputs)

    def step_actor(
        self,
        engine: NetworkEngine,
        actor: Tower,
        actions: np.ndarray,
        masks: np.ndarray | None,
        target_kl: float,
        adaptive: bool,
    ) -> float:
        """Follow the gradient that waits in the policy, so far that the batch's KL is ``target_kl``. Return the KL."""
        distribution, log_std = engine.distribution, engine.log_std()
        before = Head(actor.outputs, log_std=None if log_std is None else log_std.copy())
        self._actor.observe(actor.inputs, lambda: actor.backward(_scores(distribution, before, masks, actions)))

        direction = self._actor.natural(actor.loss_gradient(), ACTOR_DAMPING)
        earlier: Any = self._momentum or [0.0] * len(direction)
        self._momentum = [MOMENTUM * old - new for old, new in zip(earlier, direction, strict=True)]
        if log_std is not None:
            gradient = engine.policy.log_std.grad.numpy()  # type: ignore[union-attr]
            self._log_std_momentum = MOMENTUM * self._log_std_momentum - LOG_STD_SPEED / LOG_STD_FISHER * gradient

        change = Head(actor.effect_of(self._momentum), log_std=self._log_std_momentum)
        unit_kl = float(_second_order_kl(distribution, before, change, masks))
        self._mean_unit_kl += max(1 / self._actor.updates, UNIT_KL_SMOOTHING) * (unit_kl - self._mean_unit_kl)
        if adaptive:  # A batch that misses the states where the step matters must not stretch it.
            unit_kl = max(unit_kl, self._mean_unit_kl)
        size = math.sqrt(target_kl / unit_kl) if unit_kl > NEGLIGIBLE_KL else 0.0
        if log_std is None and size:
            size = min(size, LARGEST_LOGIT_CHANGE / max(float(np.abs(change.outputs).max()), 1e-30))
        actor.move([size * each for each in self._momentum])
        if log_std is not None:
            log_std += size * self._log_std_momentum
        return distribution.kl(before, Head(actor.present_outputs(), log_std=log_std), masks)

    def step_critic(self, critic: Tower, errors: np.ndarray) -> None:
        """
        Gauss-Newton: a few line searches on the squared error of the linearised critic.

        :param errors: Target minus value, in the units of the tower's outputs.
        """
        scores = critic.backward(np.ones_like(critic.outputs))
        self._critic.observe(critic.inputs, lambda: scores)
        is_standard = isinstance(critic.layers[-1], PopArt)
        longest = LARGEST_VALUE_CHANGE * (1.0 if is_standard else _root_mean_square(critic.outputs[:, 0] + errors))
        share = CRITIC_SHARE * math.sqrt(min(len(errors) / USUAL_BATCH, 1))
        layers = list(zip(critic.inputs, scores, strict=True))
        step: list[np.ndarray] = [np.zeros((g.shape[1], a.shape[1]), np.float32) for a, g in layers]
        for _ in range(CRITIC_PASSES):
            direction = self._critic.natural([(g * errors[:, None]).T @ a for a, g in layers], CRITIC_DAMPING)
            change = sum(np.einsum("ij,ij->i", g, a @ d.T) for (a, g), d in zip(layers, direction, strict=True))
            if not 0 < (length := _root_mean_square(change)) < math.inf:
                break
            size = min(share * float(errors @ (change / length)) / len(errors), longest) / length
            step = [old + size * new for old, new in zip(step, direction, strict=True)]
            errors = errors - size * change
        critic.move(step)


def _root_mean_square(numbers: Any) -> float:
    return math.sqrt(np.square(numbers, dtype=np.float64).sum() / len(numbers))


def _scores(distribution: Distribution, head: Head, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
    """The derivative of each action's log-probability by the actor's outputs."""
    backward, ones = distribution.evaluate(head, masks, actions)[2], np.ones(len(actions), np.float32)
    return backward(ones, 0 * ones)[0]


def _second_order_kl(distribution: Distribution, head: Head, change: Head, masks: np.ndarray | None) -> float:
    """The KL divergence that ``change`` would make, if it grew as the square of the step."""
    largest = float(max(np.abs(change.outputs).max(), np.abs(change.log_std).max()))
    if not 0 < largest < math.inf:
        return 0.0
    short = np.float64(1e-3 / largest)
    log_std = None if head.log_std is None else head.log_std + short * change.log_std
    return max(distribution.kl(head, Head(head.outputs + short * change.outputs, log_std=log_std), masks), 0) / short**2
