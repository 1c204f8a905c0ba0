"""Actions are drawn from the distribution that the policy states. The reference tests cannot see that."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_a2c_variants import A2CVariant
from tests.toy_envs import choice_counts, diaries

CONSTANT = spaces.Box(1, 1, (2,))


def played(engine, actions, **settings):
    """2,000 actions in one state, SB3's distribution there, and the buffer."""
    env = diaries(10, observations=CONSTANT, actions=actions, time_limit=None, end_chance=0)
    model = A2CVariant("MlpPolicy", env, learning_rate=0, n_steps=200, seed=0, engine=engine, **settings)
    model.policy.action_net.bias.data.normal_(std=0.7)
    if actions == "box":
        model.policy.log_std.data += th.tensor([-1, 0.5][: model.policy.log_std.shape[-1]])
    buffer = model.learn(1).rollout_buffer
    taken, distribution = buffer.actions.reshape(2000, -1), model.policy.get_distribution(th.ones(2000, 2))
    log_probs = distribution.log_prob(th.tensor(taken).float().squeeze(1))
    np.testing.assert_allclose(buffer.log_probs.ravel(), log_probs.detach(), rtol=1e-4, atol=1e-4)
    return taken, distribution, model.action_space


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
def test_discrete_actions(engine, actions):
    taken, distribution, space = played(engine, actions)
    # All combinations at once, so that the dimensions must also be independent.
    counts = choice_counts(space)
    combinations = np.array(list(np.ndindex(*counts)))
    rows = th.tensor(np.resize(combinations, taken.shape)).float().squeeze(1)
    expected = distribution.log_prob(rows).exp().detach().double().numpy()[: len(combinations)]
    observed = np.bincount(np.ravel_multi_index(taken.T.astype(int), counts), minlength=len(combinations))
    assert stats.chisquare(observed, 2000 * expected / expected.sum()).pvalue > 0.001


@pytest.mark.parametrize("gsde", [None, {}, {"full_std": False}, {"use_expln": True, "log_std_init": 0.5}], ids=str)
def test_continuous_actions(engine, gsde):
    settings = {} if gsde is None else {"use_sde": True, "sde_sample_freq": 1, "policy_kwargs": gsde}
    taken, distribution, _ = played(engine, "box", **settings)
    normal = distribution.distribution
    scores = ((th.tensor(taken) - normal.mean) / normal.stddev).detach().numpy()
    assert all(stats.kstest(column, "norm").pvalue > 0.001 for column in scores.T)
    for other in scores[:, 1], np.roll(scores[:, 0], 1), np.roll(scores[:, 0], 10):
        assert stats.pearsonr(scores[:, 0], other).pvalue > 0.001
