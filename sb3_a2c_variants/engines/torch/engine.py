"""Every other policy, on any device: torch runs the networks, and nothing else where that can be avoided."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.buffer import Batch, Memory
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import Observations, map_parts, policy_input
from sb3_a2c_variants.engines.base import Engine, Evaluation, NetworkEngine, NetworkOutputs
from sb3_a2c_variants.engines.distributions import Distribution, Head
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.engines.torch.nature_cnn import NatureFeatures, has_plain_nature_cnn
from sb3_a2c_variants.engines.towers import Pass, Tower, towers_of


def to_array(tensor: th.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True), np.float32)


class AutogradEngine(Engine):
    """What the engines that run on torch have in common."""

    name = "torch"

    def __init__(self, policy: ActorCriticPolicy, *args: Any) -> None:
        super().__init__(policy, *args)
        self._device = policy.device
        self._has_log_std = hasattr(policy, "log_std")
        self._knows_critic = False

    def log_std(self) -> np.ndarray | None:
        return to_array(self.policy.log_std) if self._has_log_std else None

    def values(self, observations: Observations, memory: Memory) -> np.ndarray:
        with th.no_grad():
            return to_array(self.policy.predict_values(self._inputs(observations))).ravel()

    def _inputs(self, observations: Observations, training: bool | None = None) -> Any:
        """:param training: The mode to put the policy in. In a rollout it stays as it is, as in stock."""
        if training is not None:
            self._set_mode(training)
        return map_parts(self._tensor, policy_input(observations, self.policy.observation_space))

    def _set_mode(self, training: bool) -> None:
        if self.policy.training != training:
            self.policy.set_training_mode(training)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self._device)

    def _backward(self, outputs: Sequence[th.Tensor], derivatives: Sequence[np.ndarray]) -> None:
        """Differentiate through ``outputs``: the actor's, and last the values."""
        if not self._knows_critic:
            self.optimizer.set_critic_parameters(_leaves(outputs[-1:]) - _leaves(outputs[:-1]))
            self._knows_critic = True
        self.optimizer.clear_gradients()
        live = [pair for pair in zip(outputs, derivatives, strict=True) if pair[0].requires_grad]
        th.autograd.backward([output for output, _ in live], [self._tensor(d).view_as(output) for output, d in live])
        self.optimizer.gather_gradients()


def _leaves(outputs: Sequence[th.Tensor]) -> set[th.Tensor]:
    """The parameters on which ``outputs`` depend."""
    pending: list[Any] = [th.autograd.graph.get_gradient_edge(each).node for each in outputs if each.requires_grad]
    seen = set(pending)
    while pending:
        sources = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= sources
        pending += sources
    return {node.variable for node in seen if hasattr(node, "variable")}


class TorchEngine(AutogradEngine, NetworkEngine):
    """A policy with any extractors and layers, which leaves the way from them to an action as SB3 has it."""

    def __init__(self, policy: ActorCriticPolicy, distribution: Distribution) -> None:
        super().__init__(policy, distribution)
        self._nature = NatureFeatures(policy) if has_plain_nature_cnn(policy) else None

    def values(self, observations: Observations, memory: Memory) -> np.ndarray:
        if self._has_own_values():
            return super().values(observations, memory)
        with th.no_grad():
            return to_array(self._values(self._inputs(observations), memory)).ravel()

    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        with th.no_grad():
            outputs, latent, values, memory = self._step(self._inputs(observations), memory)
        return self._head(outputs, latent), to_array(values).ravel(), None if memory is None else to_array(memory)

    def _has_own_values(self) -> bool:
        return bool(overridden(self.policy, ActorCriticPolicy, "predict_values"))

    def _values(self, inputs: Any, memory: Any) -> th.Tensor:
        return self._networks(*self._features(inputs))[2] if self._nature else self.policy.predict_values(inputs)

    def _step(self, inputs: Any, memory: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor, Any]:
        """What :meth:`_networks` gives, and the next memory."""
        return *self._networks(*self._features(inputs)), None

    def _actor(self, observations: Observations, state: Any, episode_start: Any) -> tuple[Head, Any]:
        with th.no_grad():
            return self._actor_head(self._features(self._inputs(observations, False))[0]), state

    @th.enable_grad()
    def _forward_for_training(self, batch: Batch) -> NetworkOutputs:
        return self._differentiable(self._inputs(batch.observations, True), batch)

    def _differentiable(self, inputs: Any, batch: Batch) -> NetworkOutputs:
        outputs, latent, values = self._unroll(inputs, batch)

        def backward(d_outputs: np.ndarray, d_log_std: Any, d_values: np.ndarray) -> None:
            if d_log_std is None:
                self._backward([outputs, values], [d_outputs, d_values])
            else:
                self._backward([outputs, self.policy.log_std, values], [d_outputs, d_log_std, d_values])

        return NetworkOutputs(
            self._head(outputs, latent), to_array(values).ravel(), backward, partial(self._towers, batch)
        )

    @th.no_grad()
    def _towers(self, batch: Batch) -> tuple[Tower, Tower]:
        features = [*map(to_array, self._features(self._inputs(batch.observations, False)))]
        if batch.bootstraps:
            more = self._features(self._inputs(batch.bootstraps.observations))[1]
            features[1] = np.concatenate([features[1], to_array(more)])
        actor, critic = towers_of(self.policy)
        return Tower(actor, features[0], partial(_open_pass, actor)), Tower(
            critic, features[1], partial(_open_pass, critic)
        )

    def _unroll(self, inputs: Any, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        outputs, latent, values = self._networks(*self._features(inputs))
        if batch.bootstraps:
            values = th.cat([values, self.policy.predict_values(self._inputs(batch.bootstraps.observations, False))])
        return outputs, latent, values

    def _features(self, inputs: Any) -> tuple[Any, Any]:
        """The actor's features and the critic's."""
        if self._nature:
            shared = self._nature(inputs)
            return shared, shared
        features: Any = self.policy.extract_features(inputs)
        return (features, features) if self.policy.share_features_extractor else features

    def _networks(self, actor_features: Any, critic_features: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        extractor = self.policy.mlp_extractor
        if actor_features is critic_features:
            latent, critic_latent = extractor(actor_features)
        else:
            latent, critic_latent = extractor.forward_actor(actor_features), extractor.forward_critic(critic_features)
        return self.policy.action_net(latent), latent, self.policy.value_net(critic_latent)

    def _actor_head(self, features: th.Tensor) -> Head:
        latent = self.policy.mlp_extractor.forward_actor(features)
        return self._head(self.policy.action_net(latent), latent)

    def _head(self, outputs: th.Tensor, latent: th.Tensor) -> Head:
        return Head(to_array(outputs), to_array(latent) if self.distribution.uses_latent else None, self.log_std())


@th.enable_grad()
def _open_pass(modules: list[Any], features: np.ndarray) -> Pass:
    x, units, slopes = th.from_numpy(features), [], []
    for layer, activation in zip(modules[:-1:2], modules[1::2], strict=True):
        sums = layer(x)
        x = activation(sums.clone())  # An activation may work in place.
        units.append(to_array(x))
        slopes.append(to_array(th.autograd.grad(x.sum(), sums)[0]))
    return Pass(units, slopes, to_array(th.nn.functional.linear(x, modules[-1].weight, modules[-1].bias)))


class CustomPolicyEngine(AutogradEngine):
    """A policy with its own distribution or ``forward``, called through the methods that stock A2C calls."""

    def reset_noise(self, n_envs: int, noise: Noise) -> None:
        with th.no_grad():
            self.policy.reset_noise(n_envs)
        drawn, names = vars(self.policy.action_dist), ("exploration_mat", "exploration_matrices")
        # On the CPU, as they go into checkpoints, which must open on any device.
        noise.exploration = {name: drawn[name].cpu() for name in names if name in drawn}

    def act(
        self, observations: Observations, memory: Memory, masks: np.ndarray | None, noise: Noise
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Memory]:
        if noise.exploration:
            matrices = {name: each.to(self._device) for name, each in noise.exploration.items()}
            vars(self.policy.action_dist).update(matrices)
        with th.no_grad():
            actions, values, log_probs = self.policy(self._inputs(observations))
        return actions.numpy(force=True), to_array(values).ravel(), to_array(log_probs).ravel(), None

    @th.enable_grad()
    def evaluate(self, batch: Batch) -> Evaluation:
        actions = self._tensor(batch.actions)
        actions = actions.float() if self.policy.action_space.shape else actions.long().flatten()
        values, log_probs, entropies = self.policy.evaluate_actions(self._inputs(batch.observations, True), actions)
        if batch.bootstraps:
            bootstrap_values = self.policy.predict_values(self._inputs(batch.bootstraps.observations, False))
            values = th.cat([values.flatten(), bootstrap_values.flatten()])
        outputs = [log_probs, -log_probs if entropies is None else entropies, values]
        flat = [to_array(output).ravel() for output in outputs]
        return Evaluation(flat[0], flat[1], flat[2], lambda *derivatives: self._backward(outputs, derivatives))
