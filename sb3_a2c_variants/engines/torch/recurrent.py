"""sb3-contrib's LSTM policies. Their memory is an array of shape (actor and critic, h and c, layers, envs, units)."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_a2c_variants.buffer import Batch, Memory
from sb3_a2c_variants.common.spaces import Observations, count_rows
from sb3_a2c_variants.engines.distributions import Head
from sb3_a2c_variants.engines.torch import lstm
from sb3_a2c_variants.engines.torch.engine import TorchEngine, to_array
from sb3_a2c_variants.engines.torch.episodes import Pieces, cut_into_pieces
from sb3_a2c_variants.engines.torch.lstm import State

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

    def _has_own_values(self) -> bool:
        return False  # Such a policy is refused.

    def _values(self, inputs: Any, memory: Any) -> th.Tensor:
        latent = self._critic_step(self._features(inputs)[1], self._state(memory[CRITIC]))[0]
        return self.policy.value_net(self.policy.mlp_extractor.forward_critic(latent))

    def _step(self, inputs: Any, memory: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor, Any]:
        actor_features, critic_features = self._features(inputs)
        actor_latent, actor_state = lstm.step(self.policy.lstm_actor, actor_features, self._state(memory[ACTOR]))
        if self.policy.shared_lstm:
            critic_latent, critic_state = actor_latent, actor_state
        else:
            critic_latent, critic_state = self._critic_step(critic_features, self._state(memory[CRITIC]))
        return *self._networks(actor_latent, critic_latent), _memory(actor_state, critic_state)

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
            features = self._features(self._inputs(observations, False))[0]
            latent, next_state = lstm.step(self.policy.lstm_actor, features, self._state(memory))
            return self._actor_head(latent), tuple(to_array(_memory(next_state))[0])

    def _unroll(self, inputs: Any, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        policy, samples, memory = self.policy, len(batch.actions), batch.first_memory
        actor_features, critic_features = self._features(inputs)
        if batch.bootstraps:
            bootstrap_features = self._features(self._inputs(batch.bootstraps.observations, False))[1]
            critic_features = th.cat([critic_features, bootstrap_features])
            policy.set_training_mode(True)
        pieces = cut_into_pieces(batch.episode_starts, batch.bootstraps)
        if policy.shared_lstm:
            latent = self._sequences(policy.lstm_actor, critic_features, memory[ACTOR], pieces)
            return self._networks(latent[:samples], latent.detach())
        if policy.lstm_critic is not None:
            critic_latent = self._sequences(policy.lstm_critic, critic_features, memory[CRITIC], pieces)
        else:
            critic_latent = policy.critic(critic_features)  # type: ignore[misc]
        pieces = cut_into_pieces(batch.episode_starts, None) if batch.bootstraps else pieces
        return self._networks(self._sequences(policy.lstm_actor, actor_features, memory[ACTOR], pieces), critic_latent)

    def _sequences(self, module: th.nn.LSTM, features: th.Tensor, memory: np.ndarray, pieces: Pieces) -> th.Tensor:
        """The LSTM's output for each row of ``features``."""
        widths = [width for _, width in pieces.blocks]
        states = np.zeros((*memory.shape[:2], sum(widths), memory.shape[3]), np.float32)
        states[:, :, pieces.first] = memory
        padded = features.index_select(0, self._tensor(pieces.rows)).split([math.prod(each) for each in pieces.blocks])
        outputs = [
            lstm.unroll(module, inputs.unflatten(0, shape), self._state(states[:, :, stop - shape[1] : stop]))
            for inputs, shape, stop in zip(padded, pieces.blocks, accumulate(widths), strict=True)
        ]
        return th.cat([each.flatten(0, 1) for each in outputs]).index_select(0, self._tensor(pieces.cells))

    def _critic_step(self, features: th.Tensor, state: State) -> tuple[th.Tensor, State]:
        """What the critic's MLP is given, and the next state."""
        if self.policy.critic is not None:
            return self.policy.critic(features), state
        if self.policy.lstm_critic is not None:
            return lstm.step(self.policy.lstm_critic, features, state)
        with th.no_grad():
            return lstm.step(self.policy.lstm_actor, features, state)

    def _state(self, memory: Any) -> State:
        return [*map(self._tensor, memory[0])], [*map(self._tensor, memory[1])]


def _memory(*states: State) -> th.Tensor:
    tensors = th.stack([layer for state in states for part in state for layer in part])
    return tensors.reshape(len(states), 2, -1, *tensors.shape[1:])
