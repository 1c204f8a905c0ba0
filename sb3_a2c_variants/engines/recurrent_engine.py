"""sb3-contrib's LSTM policies. Their memory is an array of shape (actor and critic, h and c, layers, envs, units)."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

from sb3_a2c_variants.engines.base import Batch, Memory, Tails
from sb3_a2c_variants.engines.distributions import Head
from sb3_a2c_variants.engines.torch_engine import TorchEngine, to_array
from sb3_a2c_variants.spaces import Observations, count_rows

State = list[tuple[th.Tensor, th.Tensor]]
"""One LSTM's h and c for each layer."""


class RecurrentEngine(TorchEngine):
    """Backpropagates through a whole rollout, from the memory with which it began."""

    policy: RecurrentActorCriticPolicy

    def first_memory(self, n_envs: int) -> Memory:
        layers, _, units = self.policy.lstm_hidden_state_shape
        return np.zeros((2, 2, layers, n_envs, units), np.float32)

    def values(self, observations: Observations, memory: Memory) -> np.ndarray:
        with th.no_grad():
            features = self._features(self._inputs(observations))[1]
            latent = self._critic_step(features, self._state(memory[0 if self.policy.shared_lstm else 1]))[0]
            return to_array(self.policy.value_net(self.policy.mlp_extractor.forward_critic(latent))).ravel()

    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        with th.no_grad():
            actor_features, critic_features = self._features(self._inputs(observations))
            actor_latent, actor_state = _step(self.policy.lstm_actor, actor_features, self._state(memory[0]))
            if self.policy.shared_lstm:
                critic_latent, critic_state = actor_latent, actor_state
            else:
                critic_latent, critic_state = self._critic_step(critic_features, self._state(memory[1]))
            outputs, latent, values = self._networks(actor_latent, critic_latent)
        memory = np.array([_to_memory(actor_state), _to_memory(critic_state)])
        return self._head(outputs, latent), to_array(values).ravel(), memory

    def _actor(self, observations: Observations, state: Any, episode_start: Any) -> tuple[Head, Any]:
        memory = self.first_memory(count_rows(observations))[0]
        if state is not None:
            memory[:] = state
        if episode_start is not None:
            memory[:, :, np.flatnonzero(episode_start)] = 0
        with th.no_grad():
            features = self._features(self._inputs(observations))[0]
            latent, next_state = _step(self.policy.lstm_actor, features, self._state(memory))
            return self._actor_head(latent), tuple(_to_memory(next_state))

    def _unroll(self, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        policy = self.policy
        actor_features, critic_features = self._features(self._inputs(batch.observations, training=True))
        actor_latent, states = self._sequence(policy.lstm_actor, actor_features, batch, 0)
        if policy.lstm_critic is not None:
            critic_latent, states = self._sequence(policy.lstm_critic, critic_features, batch, 1)
        else:
            critic_latent = actor_latent.detach() if policy.critic is None else policy.critic(critic_features)
        if batch.tails:
            tail_features = self._features(self._inputs(batch.tails.observations))[1]
            critic_latent = th.cat([critic_latent, self._critic_step(tail_features, _before(batch.tails, states))[0]])
        return self._networks(actor_latent, critic_latent)

    def _critic_step(self, features: th.Tensor, state: State) -> tuple[th.Tensor, State]:
        if self.policy.critic is not None:
            return self.policy.critic(features), state
        if self.policy.lstm_critic is not None:
            return _step(self.policy.lstm_critic, features, state)
        with th.no_grad():  # As in sb3-contrib, only the actor trains a shared LSTM.
            return _step(self.policy.lstm_actor, features, state)

    def _sequence(self, lstm: nn.LSTM, features: th.Tensor, batch: Batch, tower: int) -> tuple[th.Tensor, list[State]]:
        """The outputs for all samples, and the state after each step."""
        state, outputs, states = self._state(batch.first_memory[tower]), [], []
        steps = features.reshape(*batch.episode_starts.shape, -1).unbind()
        for inputs, starts in zip(steps, batch.episode_starts, strict=True):
            if starts.any():
                kept = self._tensor(1 - starts[:, None])
                state = [(h * kept, c * kept) for h, c in state]
            output, state = _step(lstm, inputs, state)
            outputs.append(output)
            states.append(state)
        return th.cat(outputs), states

    def _state(self, memory: np.ndarray) -> State:
        return [(self._tensor(h), self._tensor(c)) for h, c in zip(*memory, strict=True)]


def _step(lstm: nn.LSTM, inputs: th.Tensor, state: State) -> tuple[th.Tensor, State]:
    if type(lstm) is not nn.LSTM or lstm.dropout or lstm._forward_hooks or lstm._forward_pre_hooks:
        output, (hs, cs) = lstm(inputs[None], tuple(map(th.stack, zip(*state, strict=True))))
        return output[0], list(zip(hs, cs, strict=True))
    # The module repacks its weights on each call, which for one step costs more than the step.
    next_state = []
    for weights, layer_state in zip(lstm.all_weights, state, strict=True):
        inputs, c = th.lstm_cell(inputs, layer_state, *weights)
        next_state.append((inputs, c))
    return inputs, next_state


def _to_memory(state: State) -> np.ndarray:
    return np.array([[to_array(tensor) for tensor in tensors] for tensors in zip(*state, strict=True)])


def _before(tails: Tails, states: list[State]) -> State:
    """The state in which each tail is seen: that after the step which it follows."""
    return [
        (
            th.stack([h for h, _ in layer])[tails.steps, tails.envs],
            th.stack([c for _, c in layer])[tails.steps, tails.envs],
        )
        for layer in zip(*states, strict=True)
    ]
