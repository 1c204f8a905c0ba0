"""
The algorithm as its equations have it, slowly: one sample at a time, with autograd and torch's own optimizers.

It shares no code with the package. It learns from what the environments noted, never from a rollout buffer.
"""

from collections import defaultdict

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from sb3_contrib.common.recurrent.type_aliases import RNNStates

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.spaces import with_python_sizes
from tests.toy_envs import choice_counts

DEFAULTS = {
    "learning_rate": 7e-4,
    "n_steps": 5,
    "gamma": 0.99,
    "gae_lambda": 1.0,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "normalize_advantage": False,
    "bootstrap_steps": None,
    "full_episodes": False,
    "baseline": True,
    "stop_gradient": True,
    "probability_floor": 0.0,
    "critic_learning_rate": None,
    "use_masking": False,
}
ROUNDING = defaultdict(lambda: 1e-10, exp_avg=1e-7)  # Most of the state is squares of gradients.
CRITIC_ONLY = ("value_net.", "mlp_extractor.value_net.", "vf_features_extractor.", "lstm_critic.", "critic.")


def advantage_sums(deltas, ends, decay, n=None, rhos=None):
    """A_t = sum over k < n of decay^k * rho_t ... rho_{t+k} * delta_{t+k}, up to the episode's or the rollout's end."""
    sums = []
    for t in range(len(deltas)):
        total = 0.0
        for k in range(min(n or len(deltas), len(deltas) - t)):
            total = total + decay**k * (1 if rhos is None else np.prod(rhos[t : t + k + 1])) * deltas[t + k]
            if ends[t + k]:
                break
        sums.append(total)
    return sums


class Reference:
    """A policy of the same kind and with the same weights as ``model``'s, and the equations that train it."""

    def __init__(self, model, **settings):
        vars(self).update({name: settings.get(name, default) for name, default in DEFAULTS.items()})
        with with_python_sizes(model.observation_space) as space:
            self.policy = policy = model.policy_class(
                space, model.action_space, lambda _: 0.0, use_sde=model.use_sde, **model.policy_kwargs
            )
        policy.load_state_dict(model.policy.state_dict())
        self.first_weights = {name: weight.detach().clone() for name, weight in policy.named_parameters()}
        groups = [
            {"params": [each for name, each in policy.named_parameters() if name.startswith(CRITIC_ONLY) == is_critic]}
            for is_critic in (False, True)
        ]
        self.optimizer = policy.optimizer_class(groups, lr=1.0, **policy.optimizer_kwargs)
        self.states = None
        if hasattr(policy, "lstm_actor"):
            zeros = th.zeros(policy.lstm_actor.num_layers, model.n_envs, policy.lstm_actor.hidden_size)
            self.states = RNNStates((zeros, zeros), (zeros, zeros))
        self.usual_size, self.updates, self.variance = None, 0, 0.0

    def learn(self, diaries, total_timesteps):
        """``diaries`` has each environment's transitions."""
        start = 0
        while start < len(diaries[0]):
            counted = [self.n_steps] * len(diaries)
            if self.full_episodes:
                assert all(diary[start].is_first for diary in diaries)
                counted = [[ended(each) for each in diary[start:]].index(True) + 1 for diary in diaries]
            stop = start + max(counted)
            remaining = max(1 - stop * len(diaries) / total_timesteps, 0)
            self.update([diary[start:stop] for diary in diaries], counted, remaining)
            start = stop

    def update(self, rollout, counted, remaining):
        def now(setting):
            return setting(remaining) if callable(setting) else setting

        by_step = [self.evaluate(transitions) for transitions in zip(*rollout, strict=True)]
        samples = []
        for env, transitions in enumerate(rollout):
            transitions = transitions[: counted[env]]
            log_probs, entropies, floor_losses, values, next_values = (
                [step[quantity][env] for step in by_step[: counted[env]]] for quantity in range(5)
            )
            deltas = [
                each.reward + self.gamma * (0 if each.terminated else next_value) - value
                for each, value, next_value in zip(transitions, values, next_values, strict=True)
            ]
            ends = [ended(each) for each in transitions]
            sums = advantage_sums(deltas, ends, self.gamma * self.gae_lambda, self.bootstrap_steps)
            samples += zip(log_probs, entropies, floor_losses, values, sums, strict=True)
        log_probs, entropies, floor_losses, values, advantages = map(th.stack, zip(*samples, strict=True))

        targets = values + advantages
        weights = (advantages if self.baseline else targets).detach()
        if self.normalize_advantage and len(weights) > 1:
            is_running = self.normalize_advantage == "running"
            share = is_running * min(1 - 1 / (self.updates + 1), np.exp(-len(weights) / 12_800))
            self.variance = share * self.variance + (1 - share) * weights.var()
            weights = (weights - weights.mean()) / (self.variance.sqrt() + 1e-8)
        policy_losses = -log_probs * weights
        value_losses = ((targets.detach() if self.stop_gradient else targets) - values) ** 2
        losses = policy_losses - now(self.ent_coef) * entropies + self.vf_coef * value_losses
        losses = losses + floor_losses

        self.optimizer.zero_grad()
        (losses.sum() / self.divisor(len(samples), len(rollout))).backward()
        norm = th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        actor, critic = self.optimizer.param_groups
        actor["lr"] = now(self.learning_rate)
        critic["lr"] = actor["lr"] if self.critic_learning_rate is None else now(self.critic_learning_rate)
        self.optimizer.step()

        self.updates += 1
        if self.states:
            self.states = RNNStates(*[tuple(each.detach() for each in tower) for tower in self.states])
        means = {"policy_loss": policy_losses, "value_loss": value_losses, "entropy": entropies, "grad_norm": norm}
        self.logs = {f"train/{key}": each.mean().item() for key, each in means.items()}
        self.logs |= {"train/ent_coef": now(self.ent_coef), "train/n_updates": self.updates}

    def divisor(self, size, n_envs):
        """With whole episodes, a running mean of the earlier batches' sizes."""
        if not self.full_episodes:
            return size
        earlier = self.usual_size
        self.usual_size = size if earlier is None else 0.9 * earlier + 0.1 * size
        return earlier or self.n_steps * n_envs

    def evaluate(self, transitions):
        """log pi, H, the floor's loss, V(s) and V(true next observation), for one step of each environment."""
        policy = self.policy
        observations = tensors([each.observation for each in transitions])
        following = tensors([each.next_observation for each in transitions])
        if self.states is None:
            distribution = policy.get_distribution(observations)
            values, next_values = policy.predict_values(observations), policy.predict_values(following)
        else:
            starts, before = tensors([each.is_first for each in transitions]).float(), self.states
            _, values, _, self.states = policy.forward(observations, before, starts, deterministic=True)
            next_values = policy.predict_values(following, self.states.vf, th.zeros_like(starts))
            distribution = policy.get_distribution(observations, before.pi, starts)[0]
        actions = tensors([each.action for each in transitions])
        if self.use_masking or self.probability_floor:
            masks = tensors([each.mask for each in transitions]) | (not self.use_masking)
            terms = masked(distribution, policy.action_space, masks, actions, self.probability_floor)
        else:
            log_probs, entropies = distribution.log_prob(actions), distribution.entropy()
            terms = log_probs, -log_probs if entropies is None else entropies, 0 * log_probs
        return [each.flatten().unbind() for each in (*terms, values, next_values)]


def masked(distribution, space, masks, actions, floor):
    if isinstance(space, spaces.MultiBinary):
        logits = [th.stack([th.zeros_like(bit), bit], 1) for bit in distribution.distribution.logits.unbind(1)]
    elif isinstance(space, spaces.MultiDiscrete):
        logits = [each.logits for each in distribution.distribution]
    else:
        logits = [distribution.distribution.logits]
    masks, actions = masks.split(choice_counts(space), 1), actions.long().reshape(len(actions), -1).unbind(1)
    assert all(mask.gather(1, action[:, None]).all() for mask, action in zip(masks, actions, strict=True))
    choices = [MaskableCategorical(logits=each, masks=mask) for each, mask in zip(logits, masks, strict=True)]
    log_probs = sum(choice.log_prob(action) for choice, action in zip(choices, actions, strict=True))
    floor_losses = 0
    for choice, mask in zip(choices, masks, strict=True):
        shortfalls = ((floor / mask.sum(1, keepdim=True)).log() - choice.logits).clamp(min=0) * mask
        floor_losses = floor_losses + shortfalls.square().sum(1) / mask.sum(1) / 2
    return log_probs, sum(choice.entropy() for choice in choices), floor_losses


def ended(transition):
    return transition.terminated or transition.truncated


def tensors(rows):
    if isinstance(rows[0], dict):
        return {key: tensors([row[key] for row in rows]) for key in rows[0]}
    return th.as_tensor(np.array(rows))


def assert_same_training(policy, optimizer, expected_policy, expected_optimizer, first_weights):
    """
    Each tensor has come the same way, to a small share of that way.

    RMSprop and Adam hide a gradient's scale from the weights, so their state is compared too.
    """
    expected_weights = dict(expected_policy.named_parameters())
    assert any(not th.equal(expected_weights[name], first) for name, first in first_weights.items())
    for name, weight in policy.named_parameters():
        expected = expected_weights[name]
        assert (weight.cpu() - expected).norm() <= 2e-3 * (expected - first_weights[name]).norm() + 1e-6, name
        for key, state in expected_optimizer.state.get(expected, {}).items():
            state, found = th.as_tensor(state).float(), th.as_tensor(optimizer.state[weight][key]).cpu()
            assert (found - state).norm() <= 2e-3 * state.norm() + ROUNDING[key], (name, key)


def assert_trains_as_the_reference(env, policy=None, steps=30, prepare=None, **settings):
    """
    Train for ``steps`` steps of each of ``env``'s diaries, and return the model.

    :param prepare: Changes a policy before training. It is applied to both.
    """
    policy = policy or ("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy")
    settings["policy_kwargs"] = {"net_arch": [8, 6]} | settings.get("policy_kwargs", {})
    model = A2CVariant(policy, env, **{"seed": 0, "device": "cpu"} | settings)
    reference = Reference(model, **settings)
    if prepare:
        prepare(model.policy)
        prepare(reference.policy)
    model.learn(steps * env.num_envs)
    reference.learn(env.get_attr("transitions"), steps * env.num_envs)
    assert_same_training(
        model.policy, model.policy.optimizer, reference.policy, reference.optimizer, reference.first_weights
    )
    logged = {key: model.logger.name_to_value[key] for key in reference.logs}
    assert logged == pytest.approx(reference.logs, rel=2e-3, abs=1e-4)
    return model
