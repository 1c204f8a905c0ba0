"""The worked examples and the identities of the advantage sum."""

import numpy as np
import pytest

from sb3_a2c_variants.advantages import estimate
from tests.reference import advantage_sums


@pytest.mark.parametrize(
    ("value", "reward", "next_value", "options", "advantage"),
    [
        (5, 2, 6, {}, 2.4),
        (5, -1, 4, {}, -2.4),
        (7.4, 2, 6, {}, 0),
        (5, 2, 6, {"terminated": True}, -3),
        (5, 2, np.nan, {"terminated": True}, -3),
        (5, 2, 6, {"gamma": 0}, -3),
        (5, 2, 6, {"gamma": 1}, 3),
        (40, -5, 55, {}, 4.5),
        (40, -5, 45, {}, -4.5),
    ],
)
def test_one_step(value, reward, next_value, options, advantage):
    step = estimate([reward], [value], next_value, **{"gamma": 0.9} | options)
    assert [*step.td_errors, *step.advantages, *step.targets] == pytest.approx(
        [advantage, advantage, value + advantage]
    )


@pytest.mark.parametrize("value_between", [0, 100])
def test_two_steps_skip_the_value_between_them(value_between):
    assert estimate([1, 2], [5, value_between], 8, gamma=0.9, bootstrap_steps=2).advantages[0] == pytest.approx(4.28)


@pytest.mark.parametrize(("gae_lambda", "advantage"), [(0.95, 1.281295), (0, 1)])
def test_gae(gae_lambda, advantage):
    estimates = estimate([1, 0.5, -0.2], [0, 0, 0], gamma=0.9, gae_lambda=gae_lambda)
    assert estimates.td_errors == pytest.approx([1, 0.5, -0.2])
    assert estimates.advantages[0] == pytest.approx(advantage)


@pytest.fixture(params=range(5))
def trajectory(request):
    rng = np.random.default_rng(request.param)
    return *rng.normal(size=(2, 1 + 4 * request.param)), rng.normal()


def test_lambda_zero_and_one_step_are_td(trajectory):
    for estimates in estimate(*trajectory, gae_lambda=0), estimate(*trajectory, bootstrap_steps=1, gae_lambda=0.5):
        assert estimates.advantages == pytest.approx(estimates.td_errors)


@pytest.mark.parametrize("n", [1, 2, 3, 7, 100])
def test_lambda_one_is_the_n_step_return(trajectory, n):
    rewards, values, last_value = trajectory
    returns = []
    for t in range(len(rewards)):
        real = rewards[t : t + n]
        returns.append(np.polyval([[*values, last_value][t + len(real)], *real[::-1]], 0.9))
    assert estimate(*trajectory, gamma=0.9, bootstrap_steps=n).targets == pytest.approx(returns)


def test_a_whole_episode_is_monte_carlo(trajectory):
    targets = estimate(*trajectory, terminated=True, gamma=1).targets
    assert targets == pytest.approx(np.cumsum(trajectory[0][::-1])[::-1])


@pytest.mark.parametrize("n", [None, 1, 2, 3, 5, 16])
def test_the_sum_with_every_factor(trajectory, n):
    steps = len(trajectory[0])
    ratios = np.random.default_rng(steps).choice([0, 0.3, 0.9, 1, 4], steps)
    estimates = estimate(*trajectory, gamma=0.9, gae_lambda=0.8, bootstrap_steps=n, ratios=ratios)
    expected = advantage_sums(estimates.td_errors, [False] * steps, 0.72, n, np.minimum(ratios, 1))
    assert estimates.advantages == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([], []), {}, "rewards must be a flat list"),
        (([[1, 2]], [[1, 2]]), {}, "rewards must be a flat list"),
        (([1, 2], [1, 2, 3]), {}, "values must be a flat list with a number for each of the 2 steps"),
        (([1], [1]), {"ratios": [-0.5]}, "ratios"),
        (([1], [1]), {"gamma": 1.5}, "gamma=1.5"),
        (([1], [1]), {"bootstrap_steps": 0}, "bootstrap_steps=0"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        estimate(*arguments, **options)
