"""SB3's standard MLP policies, compiled."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_a2c_variants.buffer import Batch, Memory
from sb3_a2c_variants.common.kernels import COMPILES, FLOAT32, INT64
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import COUNTING, Observations, choice_bounds
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.compat.torch import has_global_hook, has_gradient_hook, has_hook
from sb3_a2c_variants.engines.activations import IDENTITY, activation_code, has_settings
from sb3_a2c_variants.engines.base import NetworkEngine, NetworkOutputs
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.distributions.categorical import Categorical
from sb3_a2c_variants.engines.distributions.normal import Gaussian
from sb3_a2c_variants.engines.fused_optimizer import FusedOptimizer, why_not_fused
from sb3_a2c_variants.engines.numba.composable import Networks
from sb3_a2c_variants.engines.numba.features import feature_encoder
from sb3_a2c_variants.engines.numba.mlp import ActingPass, Mlp
from sb3_a2c_variants.engines.towers import Pass, Tower, towers_of, why_not_towers
from sb3_a2c_variants.normalization import Normalizing, PopArt, normalizing, standardizers_of

POLICIES = (ActorCriticPolicy, MultiInputActorCriticPolicy)
EXTRACTOR_PARTS = (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten)

# Multiply-adds in a batch's forward pass. Below this, BLAS threads cost more than they save, and spin between calls
# on cores that the environments could use.
THREADS_PAY_FROM = 10_000_000


class NumbaEngine(NetworkEngine):
    """Works on the memory of torch's own parameters, so ``model.policy`` is never behind."""

    name = "numba"
    optimizer: FusedOptimizer

    def __init__(self, policy: ActorCriticPolicy, distribution: Distribution) -> None:
        super().__init__(policy, distribution)
        self._features = feature_encoder(policy)
        actor, critic = self._modules = towers_of(policy)
        self._actor_net, self._critic_net = Mlp(_layers(actor), self.optimizer), Mlp(_layers(critic), self.optimizer)
        self.optimizer.set_critic_parameters({parameter for module in critic for parameter in module.parameters()})
        self._adjustable_activations = [module for module in actor + critic if has_settings(module)]
        self._acting = ActingPass(self._actor_net, self._critic_net, 1)
        self._pop_art = policy.value_net if isinstance(policy.value_net, PopArt) else None
        self._standardizer = standardizers_of(policy).get(None)
        self._log_std = self._d_log_std = None
        if hasattr(policy, "log_std"):
            self._log_std = policy.log_std.detach().numpy()
            self._d_log_std = self.optimizer.gradient_of(policy.log_std)
        self._acting_head, self._uses_latent = Head(self._acting.outputs, None, self._log_std), distribution.uses_latent

    def is_current(self) -> bool:
        return super().is_current() and None not in map(activation_code, self._adjustable_activations)

    def tuned_for(self, batch_size: int) -> AbstractContextManager[Any]:
        is_small = batch_size * len(self.optimizer.weights) < THREADS_PAY_FROM
        return limited_threads(1, torch_too=False) if is_small else super().tuned_for(batch_size)

    def log_std(self) -> np.ndarray | None:
        return self._log_std

    @cached_property
    def is_composable(self) -> bool:
        """Whether :meth:`networks` describes all of the policy."""
        policy = self.policy
        return (
            type(self.distribution) in (Categorical, Gaussian)
            and not (isinstance(policy.observation_space, spaces.Dict) or is_image_space(policy.observation_space))
            and not (policy.squash_output and overridden(policy, Normalizing, "unscale_action"))
        )

    def networks(self) -> Networks:
        """The policy for the kernels of ``composable.py``. It holds until a normaliser is updated."""
        networks = self._plain_networks
        if self._standardizer is not None:
            networks = networks._replace(moments=self._standardizer.moments.numpy().reshape(3, -1))
        if self._pop_art is not None:
            networks = networks._replace(value_scale=tuple(self._pop_art.moments.tolist()[:2]))
        return networks

    @cached_property
    def _plain_networks(self) -> Networks:
        space: Any = self.policy.observation_space
        is_counting, no_integers, no_floats = isinstance(space, COUNTING), np.empty(0, INT64), np.empty(0, FLOAT32)
        return Networks(
            weights=self.optimizer.weights,
            gradients=self.optimizer.gradients,
            actor=self._actor_net.layers,
            critic=self._critic_net.layers,
            starts=np.array(space.start, INT64).ravel() if is_counting else no_integers,
            columns=choice_bounds(space) if is_counting else no_integers,
            moments=np.empty((3, 0)),
            value_scale=(0.0, 1.0),
            bounds=choice_bounds(self.policy.action_space) if self._log_std is None else no_integers,
            log_std=no_floats if self._log_std is None else self._log_std,
            d_log_std=no_floats if self._d_log_std is None else self._d_log_std,
        )

    def values(self, observations: Observations, memory: Memory) -> np.ndarray:
        return self._true_values(self._critic_net.forward(self._features(observations))[0].ravel())

    def _true_values(self, outputs: np.ndarray) -> np.ndarray:
        if self._pop_art is None:
            return outputs
        mean, deviation, _ = self._pop_art.moments.tolist()
        return mean + deviation * outputs

    def _head(self, features: np.ndarray) -> tuple[Head, np.ndarray]:
        outputs, hidden = self._actor_net.forward(features)
        latent = self._actor_net.latent(features, hidden) if self._uses_latent else None
        return Head(outputs, latent, self._log_std), hidden

    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        features, acting, head = self._features(observations), self._acting, self._acting_head
        if acting.rows != len(features):
            acting = self._acting = ActingPass(self._actor_net, self._critic_net, len(features))
            head.outputs = acting.outputs
        values = np.empty(acting.rows, FLOAT32)
        acting.run(features, values)
        if self._uses_latent:
            head.latent = self._actor_net.latent(features, acting.hidden)
        return head, self._true_values(values), None

    def _actor(self, observations: Observations, state: Any, episode_start: Any) -> tuple[Head, Any]:
        return self._head(self._features(observations))[0], state

    def _forward_for_training(self, batch: Batch) -> NetworkOutputs:
        features = critic_features = self._features(batch.observations)
        if batch.bootstraps:
            critic_features = np.concatenate([features, self._features(batch.bootstraps.observations)])
        head, actor_hidden = self._head(features)
        values, critic_hidden = self._critic_net.forward(critic_features)

        def backward(d_outputs: np.ndarray, d_log_std: Any, d_values: np.ndarray) -> None:
            self._actor_net.backward(features, actor_hidden, d_outputs)
            d_values = d_values if self._pop_art is None else d_values * self._pop_art.moments.tolist()[1]
            self._critic_net.backward(critic_features, critic_hidden, d_values[:, None])
            if self._d_log_std is not None:
                self._d_log_std[:] = d_log_std
            self.optimizer.show_gradients()

        def towers() -> tuple[Tower, Tower]:
            actor, critic = self._modules
            return (
                _tower(actor, self._actor_net, features, head.outputs, actor_hidden),
                _tower(critic, self._critic_net, critic_features, values, critic_hidden),
            )

        return NetworkOutputs(head, self._true_values(values.ravel()), backward, towers)


def _tower(modules: list[Any], network: Mlp, features: np.ndarray, *done: np.ndarray) -> Tower:
    def as_pass(outputs: np.ndarray, hidden: np.ndarray) -> Pass:
        return Pass(network.by_layer(hidden[0]), network.by_layer(hidden[1]), outputs)

    return Tower(modules, features, lambda inputs: as_pass(*network.forward(inputs)), as_pass(*done))


def why_not_numba(policy: ActorCriticPolicy) -> str | None:
    """What the Numba engine could not honour in ``policy``, if anything. Only what is known is let through."""
    if not COMPILES:
        return "NUMBA_DISABLE_JIT is set"
    if type(policy) not in (*POLICIES, *map(normalizing, POLICIES)):
        return f"its class is {type(policy).__name__}, not MlpPolicy or MultiInputPolicy"
    if policy.device.type != "cpu":
        return f"it is on {policy.device}; pass device='cpu'"
    for extractor in (policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor):
        if others := [type(part).__name__ for part in extractor.modules() if type(part) not in EXTRACTOR_PARTS]:
            return f"its features extractor uses {others[0]}"
    return why_not_towers(policy) or _why_not_untouched(policy) or why_not_fused(policy)


def _why_not_untouched(policy: ActorCriticPolicy) -> str | None:
    if has_global_hook():
        return "a hook is registered for all torch modules"
    for name, module in policy.named_modules():
        if has_hook(module):
            return f"{name or 'the policy'} has a hook"
        if overridden(module, type(module)):
            return f"a method of {name or 'the policy'} has been replaced"
    for name, parameter in policy.named_parameters():
        if not parameter.requires_grad:
            return f"{name} is frozen"
        if has_gradient_hook(parameter):
            return f"{name} has a hook"
    return None


def _layers(tower: list[Any]) -> list[tuple[nn.Linear, Any]]:
    return list(zip(tower[::2], [*map(activation_code, tower[1::2]), IDENTITY], strict=True))
