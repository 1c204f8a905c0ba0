"""The worked examples of the loss, and its derivatives against autograd."""

import itertools
import math

import numpy as np
import pytest
import torch as th

from sb3_a2c_variants.advantages import estimate
from sb3_a2c_variants.objective import loss
from tests.reference import advantage_sums

GOOD_STEP = {"rewards": [2], "values": [5], "last_value": 6, "gamma": 0.9}


def test_entropy():
    entropy = -(0.8 * math.log(0.8) + 0.2 * math.log(0.2))
    terms = loss(estimate(**GOOD_STEP), [math.log(0.8)], [entropy], ent_coef=0.1)
    assert (terms.policy, terms.entropy, terms.actor) == pytest.approx((0.53554, 0.50040, 0.48550), abs=1e-5)


@pytest.mark.parametrize(("stop_gradient", "d_last_value"), [(True, 0), (False, 2.16)])
def test_stop_gradient(stop_gradient, d_last_value):
    terms = loss(estimate(**GOOD_STEP), [-1], stop_gradient=stop_gradient)
    assert (terms.critic, *terms.d_values, terms.d_last_value) == pytest.approx((2.88, -2.4, d_last_value))


def test_one_sample_is_not_normalised_away():
    assert loss(estimate(**GOOD_STEP), [-1], normalize_advantage=True).d_log_probs == pytest.approx([-2.4])


@pytest.mark.parametrize("flags", [*itertools.product([False, True], repeat=5)], ids=str)
def test_the_derivatives_are_autograds(flags):
    baseline, stop_gradient, normalize, terminated, vtrace = flags
    rng = np.random.default_rng(flags)
    steps, n = 8, int(rng.integers(1, 10))
    rewards, rhos = rng.normal(size=steps), rng.random(steps) if vtrace else np.ones(steps)
    log_probs, entropies, values, last = (th.tensor(rng.normal(size=k), requires_grad=True) for k in [steps] * 3 + [1])

    deltas = th.tensor(rewards) + 0.9 * th.cat([values[1:], last * (not terminated)]) - values
    advantages = th.stack(advantage_sums(deltas, [False] * steps, 0.9 * 0.7, n, rhos))
    weights = (advantages if baseline else advantages + th.tensor(rhos) * values).detach()
    weights = (weights - weights.mean()) / weights.std() if normalize else weights
    targets = (values + advantages).detach() if stop_gradient else values + advantages
    total = (-log_probs * weights - 0.2 * entropies + 0.3 * (targets - values) ** 2).mean()
    expected = th.autograd.grad(total, [log_probs, entropies, values, last], materialize_grads=True)

    sums = {"gamma": 0.9, "gae_lambda": 0.7, "bootstrap_steps": n, "ratios": rhos, "terminated": terminated}
    switches = {"baseline": baseline, "stop_gradient": stop_gradient, "normalize_advantage": normalize}
    estimates = estimate(rewards, values.tolist(), last.item(), **sums)
    terms = loss(estimates, log_probs.tolist(), entropies.tolist(), ent_coef=0.2, vf_coef=0.3, **switches)
    assert terms.total == pytest.approx(total.item())
    derivatives = [*terms.d_log_probs, *terms.d_entropies, *terms.d_values, terms.d_last_value]
    assert derivatives == pytest.approx(th.cat(expected).tolist())


@pytest.mark.parametrize("ent_coef", ["auto", "linear(0.1, 0)", math.nan])
def test_the_entropy_coefficient_must_be_a_number(ent_coef):
    with pytest.raises(ValueError, match="ent_coef"):
        loss(estimate(**GOOD_STEP), [-1], ent_coef=ent_coef)
