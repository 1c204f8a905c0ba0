"""``predict(deterministic=True)`` in torch alone, so that it can be traced."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_a2c_variants.common.spaces import COUNTING, choice_bounds
from sb3_a2c_variants.compat.sb3 import likeliest_actions
from sb3_a2c_variants.engines.selector import why_custom
from sb3_a2c_variants.engines.torch import lstm
from sb3_a2c_variants.runs.exporting.tensors import State, Tensors, array_spaces, constant
from sb3_a2c_variants.runs.exporting.twins import clipped


def greedy_actions(policy: Any, observations: Tensors, masks: th.Tensor | None, state: State) -> th.Tensor:
    """A batch of actions in the policy's action space."""
    inputs, space = _policy_input(observations, policy.observation_space), policy.action_space
    if why_custom(policy):
        actions = likeliest_actions(policy, inputs)
    else:
        actions = _mode(policy, _network_outputs(policy, inputs, state), masks)
    actions = actions.reshape(-1, *space.shape)
    if isinstance(space, spaces.Box):
        actions = actions.double()
        if policy.squash_output:
            low, high = constant(space.low, np.float64), constant(space.high, np.float64)
            actions = (low / 2 + high / 2) + (high / 2 - low / 2) * actions
        return clipped(actions, space)
    return actions + constant(space.start, np.int64) if isinstance(space, COUNTING) else actions


def _policy_input(observations: Tensors, space: spaces.Space) -> Any:
    def prepared(batch: th.Tensor, part: Any) -> th.Tensor:
        if isinstance(part, COUNTING):
            return batch.long() - constant(part.start, np.int64)
        if batch.shape[1:] != part.shape:  # SB3 puts an image's channels first.
            return batch.permute(0, 3, 1, 2)
        return batch if part.shape else batch.reshape(-1, 1)

    inputs = {keys: prepared(observations[keys], part) for keys, part in array_spaces(space).items()}
    return inputs[()] if () in inputs else {keys[0]: batch for keys, batch in inputs.items()}


def _network_outputs(policy: Any, inputs: Any, state: State) -> th.Tensor:
    """Logits or means."""
    features = policy.extract_features(inputs)
    features = features if policy.share_features_extractor else features[0]
    if isinstance(policy, RecurrentActorCriticPolicy):
        layers, _, units = policy.lstm_hidden_state_shape
        h, c = (state.read(features.shape[0], layers, units).float().unbind(1) for _ in "hc")
        features, (next_h, next_c) = lstm.step(policy.lstm_actor, features, (h, c))
        state.write(th.stack([*next_h, *next_c], 1))
    return policy.action_net(policy.mlp_extractor.forward_actor(features))


def _mode(policy: Any, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    space = policy.action_space
    if isinstance(space, spaces.Box):
        return outputs.tanh() if getattr(policy.action_dist, "bijector", None) else outputs
    if isinstance(space, spaces.MultiBinary):
        return outputs > 0 if masks is None else ~masks[:, 0::2] | (masks[:, 1::2] & (outputs > 0))
    logits = outputs if masks is None else outputs.masked_fill(~masks, -th.inf)
    return th.stack([logits[:, start:stop].argmax(1) for start, stop in pairwise(choice_bounds(space).tolist())], 1)
