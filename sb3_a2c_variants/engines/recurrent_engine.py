"""sb3-contrib's LSTM policies. Their memory is an array of shape (actor and critic, h and c, layers, envs, units)."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_a2c_variants.engines import lstm
from sb3_a2c_variants.engines.base import Batch, Memory
from sb3_a2c_variants.engines.distributions import Head
from sb3_a2c_variants.engines.lstm import State
from sb3_a2c_variants.engines.torch_engine import TorchEngine, to_array
from sb3_a2c_variants.spaces import Observations, count_rows

ACTOR, CRITIC = range(2)


class RecurrentEngine(TorchEngine):
    """
    Backpropagates through a whole rollout, from the memory with which it began.

    The critic has an LSTM of its own, a linear layer in its place, or reads the actor's without training it.
    """

    policy: RecurrentActorCriticPolicy

    def first_memory(self, n_envs: int) -> Memory:
        layers, _, units = self.policy.lstm_hidden_state_shape
        return np.zeros((2, 2, layers, n_envs, units), np.float32)

    def values(self, observations: Observations, memory: Memory) -> np.ndarray:
        with th.no_grad():
            latent = self._critic_step(self._features(self._inputs(observations))[1], self._state(memory[CRITIC]))[0]
            return to_array(self.policy.value_net(self.policy.mlp_extractor.forward_critic(latent))).ravel()

    def _forward(self, observations: Observations, memory: Memory) -> tuple[Head, np.ndarray, Memory]:
        with th.no_grad():
            actor_features, critic_features = self._features(self._inputs(observations))
            actor_latent, actor_state = lstm.step(self.policy.lstm_actor, actor_features, self._state(memory[ACTOR]))
            if self.policy.shared_lstm:
                critic_latent, critic_state = actor_latent, actor_state
            else:
                critic_latent, critic_state = self._critic_step(critic_features, self._state(memory[CRITIC]))
            outputs, latent, values = self._networks(actor_latent, critic_latent)
        return self._head(outputs, latent), to_array(values).ravel(), _memory(actor_state, critic_state)

    def _actor(self, observations: Observations, state: Any, episode_start: Any) -> tuple[Head, Any]:
        memory = self.first_memory(count_rows(observations))[ACTOR]
        if state is not None:
            if np.shape(state) != memory.shape:
                raise ValueError(
                    f"state has shape {np.shape(state)}, where these observations call for {memory.shape}. "
                    "Pass the state that predict() last returned for the same environments, or None."
                )
            memory[:] = state
        if episode_start is not None:
            memory[:, :, np.flatnonzero(episode_start)] = 0
        with th.no_grad():
            features = self._features(self._inputs(observations))[0]
            latent, next_state = lstm.step(self.policy.lstm_actor, features, self._state(memory))
            return self._actor_head(latent), tuple(_memory(next_state)[0])

    def _unroll(self, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        policy, kept = self.policy, self._tensor(batch.episode_starts[:, :, None] == 0).float()

        def unroll(module: th.nn.LSTM, features: th.Tensor, tower: int) -> tuple[th.Tensor, State]:
            inputs = features.unflatten(0, kept.shape[:2])
            outputs, states = lstm.unroll(module, inputs, self._state(batch.first_memory[tower]), kept)
            return outputs.flatten(0, 1), states

        actor_features, critic_features = self._features(self._inputs(batch.observations, training=True))
        actor_latent, states = unroll(policy.lstm_actor, actor_features, ACTOR)
        if policy.lstm_critic is not None:
            critic_latent, states = unroll(policy.lstm_critic, critic_features, CRITIC)
        else:
            critic_latent = actor_latent.detach() if policy.critic is None else policy.critic(critic_features)
        if tails := batch.tails:
            # A tail is seen in the state after the step that it follows, before any reset.
            hs, cs = ([layer[tails.steps, tails.envs] for layer in part] for part in states)
            tail_features = self._features(self._inputs(tails.observations))[1]
            critic_latent = th.cat([critic_latent, self._critic_step(tail_features, (hs, cs))[0]])
        return self._networks(actor_latent, critic_latent)

    def _critic_step(self, features: th.Tensor, state: State) -> tuple[th.Tensor, State]:
        """What the critic's MLP is given, and the next state."""
        if self.policy.critic is not None:
            return self.policy.critic(features), state
        if self.policy.lstm_critic is not None:
            return lstm.step(self.policy.lstm_critic, features, state)
        with th.no_grad():
            return lstm.step(self.policy.lstm_actor, features, state)

    def _state(self, memory: np.ndarray) -> State:
        return [*map(self._tensor, memory[0])], [*map(self._tensor, memory[1])]


def _memory(*states: State) -> np.ndarray:
    tensors = th.stack([layer for state in states for part in state for layer in part])
    return to_array(tensors).reshape(len(states), 2, -1, *tensors.shape[1:])
