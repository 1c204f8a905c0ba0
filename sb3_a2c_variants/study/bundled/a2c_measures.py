"""What the bundled studies measure at each evaluation. They suit discrete actions without ``normalize``."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.advantages import estimate


class Episode(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


def state_values(model: Any, env: VecEnv) -> dict[str, float]:
    """The critic's value of each of A-split's states, beside its true value."""
    found: dict[str, float] = {}
    for state, value, truth in zip("ABC", _values(model, np.eye(3)), (0.5, 1.0, 0.0), strict=True):
        found |= {f"value_of_{state}": value, f"true_{state}": truth}
    return found


def gradient_variance(model: Any, env: VecEnv) -> dict[str, float]:
    """The total variance of one episode's policy gradient, and its ratio to REINFORCE's on the same episodes."""
    own, reinforce = [], []
    for episode in itertools.chain.from_iterable(_play(model, env, steps=1)):
        log_probs = model.policy.get_distribution(episode.observations).log_prob(episode.actions)
        own.append(_gradient(model, log_probs @ (episode.advantages if model.baseline else episode.returns)))
        reinforce.append(_gradient(model, log_probs @ episode.returns))
    variance, reference = (float(torch.stack(gradients).var(dim=0).sum()) for gradients in (own, reinforce))
    return {
        "gradient_variance": variance,
        "variance_relative_to_REINFORCE": variance / reference if reference else math.nan,
    }


def batch_correlation(model: Any, env: VecEnv) -> dict[str, float]:
    """The variance of a batch's mean, as a multiple of what independent samples would give.

    Environments are independent of each other, so only the ``n_steps`` consecutive steps of each one count.
    The gradients are those of the last layer of the actor and of the critic.
    """
    policy, streams = model.policy, []
    steps = model.n_steps * max(2, 512 // model.n_steps)
    for episodes in _play(model, env, steps):
        observations, actions, advantages, _ = (torch.cat(column) for column in zip(*episodes, strict=True))
        with torch.no_grad():
            observations = policy.extract_features(observations)  # One-hot, if they are discrete.
            actor_features, critic_features = policy.mlp_extractor(observations)
            chosen = torch.nn.functional.one_hot(actions, int(model.action_space.n))
            d_logits = (chosen - policy.action_net(actor_features).softmax(-1)) * advantages[:, None]
        actor = (d_logits[:, :, None] * actor_features[:, None]).flatten(1)
        parts = (observations, actor, critic_features * advantages[:, None])
        streams.append([part[:steps] for part in parts])
    names = ("variance_of_observations", "variance_of_actor_gradient", "variance_of_critic_gradient")
    samples = (torch.cat(part) for part in zip(*streams, strict=True))
    return {name: variance_inflation(rows, model.n_steps) for name, rows in zip(names, samples, strict=True)}


def variance_inflation(rows: torch.Tensor, run: int) -> float:
    """1 if each ``run`` of consecutive rows is independent, and ``run`` if they are all the same."""
    means = rows.reshape(-1, run, rows.shape[-1]).mean(dim=1)
    return float(run * means.var(dim=0).sum() / rows.var(dim=0).sum())


def _play(model: Any, env: VecEnv, steps: int) -> list[list[Episode]]:
    """For each environment, whole episodes of sampled actions, until they come to at least ``steps``."""
    played: list[list[Episode]] = [[] for _ in range(env.num_envs)]
    starts = np.zeros(env.num_envs, int)
    history, observations = [], env.reset()
    wanted = np.ones(env.num_envs, bool)
    while wanted.any():
        actions, _ = model.predict(observations)
        following, rewards, dones, infos = env.step(actions)
        history.append((observations, actions, rewards))
        for i in np.flatnonzero(dones & wanted):
            columns = (np.array([row[i] for row in column]) for column in zip(*history[starts[i] :], strict=True))
            played[i].append(_episode(model, infos[i], *columns))
            starts[i] = len(history)
            wanted[i] = len(history) < steps
        observations = following
    return played


def _episode(model: Any, info: dict[str, Any], *columns: np.ndarray) -> Episode:
    observations, actions, rewards = columns
    *values, last_value = _values(model, np.concatenate([observations, [info["terminal_observation"]]]))
    ending = {"terminated": not info["TimeLimit.truncated"], "gamma": model.gamma}
    own = estimate(
        rewards, values, last_value, gae_lambda=model.gae_lambda, bootstrap_steps=model.bootstrap_steps, **ending
    )
    weights = (
        torch.tensor(row).float() for row in (own.advantages, estimate(rewards, values, last_value, **ending).targets)
    )
    return Episode(torch.tensor(observations), torch.tensor(actions), *weights)


def _values(model: Any, observations: np.ndarray) -> list[float]:
    with torch.no_grad():
        return model.policy.predict_values(torch.tensor(observations).float()).flatten().tolist()


def _gradient(model: Any, objective: torch.Tensor) -> torch.Tensor:
    parts = torch.autograd.grad(objective, list(model.policy.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])
