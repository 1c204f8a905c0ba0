"""Each compiled activation against torch's."""

from functools import partial

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.engines.activations import activate, activation_code
from tests.reference import assert_trains_as_the_reference
from tests.toy_envs import diaries

ACTIVATIONS = [nn.Identity, nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.SiLU, nn.GELU]


@pytest.fixture(scope="module")
def compiled():
    from numba import njit

    return njit(lambda code, units, slopes: activate(code, units, slopes))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_values_and_slopes_from_tiny_to_huge(compiled, kind):
    sizes = np.concatenate([np.linspace(0, 25, 5001), np.logspace(-30, 30, 61)])
    units = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    inputs = th.tensor(units[:-1], dtype=th.float64, requires_grad=True)
    outputs, slopes = kind()(inputs), np.empty_like(units)
    compiled(activation_code(kind()), units, slopes)
    np.testing.assert_allclose(units[:-1], outputs.detach(), rtol=2e-6, atol=3e-6)
    np.testing.assert_allclose(slopes[:-1], th.autograd.grad(outputs.sum(), inputs)[0], atol=1e-5)
    assert np.isnan(units[-1])


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_training(kind):
    assert_trains_as_the_reference(diaries(), engine="numba", policy_kwargs={"activation_fn": kind})


@pytest.mark.parametrize(
    "kind", [partial(nn.LeakyReLU, 0.2), partial(nn.ELU, 2.0), partial(nn.GELU, "tanh"), nn.Mish, nn.PReLU]
)
def test_others_are_left_to_torch(kind):
    assert A2CVariant("MlpPolicy", diaries(), policy_kwargs={"activation_fn": kind}).engine_name == "torch"


def test_a_slope_changed_in_place_is_noticed():
    def steepen(policy):
        policy.mlp_extractor.policy_net[1].negative_slope = 0.5

    assert_trains_as_the_reference(diaries(), prepare=steepen, policy_kwargs={"activation_fn": nn.LeakyReLU})
