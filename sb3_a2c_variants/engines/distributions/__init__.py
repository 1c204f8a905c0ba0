"""Action distributions. To add one, subclass :class:`Distribution` and name it in :func:`distribution_of`."""

from typing import Any

from stable_baselines3.common import distributions as stock
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.engines.distributions.base import Distribution, Head
from sb3_a2c_variants.engines.distributions.bernoulli import Bernoulli
from sb3_a2c_variants.engines.distributions.categorical import Categorical
from sb3_a2c_variants.engines.distributions.normal import Gaussian, StateDependent

__all__ = ["Distribution", "Head", "distribution_of"]


def distribution_of(policy: ActorCriticPolicy) -> Distribution | None:
    """Our twin of the policy's distribution, or ``None`` if it has one of its own."""
    theirs: Any = policy.action_dist
    space: Any = policy.action_space
    if overridden(theirs, type(theirs)):
        return None
    if type(theirs) in (stock.CategoricalDistribution, stock.MultiCategoricalDistribution):
        return Categorical(space)
    if type(theirs) is stock.BernoulliDistribution:
        return Bernoulli()
    if type(theirs) is stock.DiagGaussianDistribution:
        return Gaussian(space)
    if type(theirs) is stock.StateDependentNoiseDistribution and not theirs.learn_features:
        return StateDependent(space, theirs)
    return None
