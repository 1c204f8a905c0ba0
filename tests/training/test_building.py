"""A policy's first weights, and where ``device="auto"`` puts it. The GPU is simulated: nothing is moved to it."""

import pytest
import torch as th
from gymnasium.spaces import Box
from torch import Tensor

from sb3_a2c_variants import A2CVariant
from tests.toy_envs import IMAGE, diaries


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Tensor, "to", lambda tensor, *_, **__: tensor)


WIDE = {"policy_kwargs": {"net_arch": [1024, 1024], "ortho_init": False}}


@pytest.mark.parametrize(
    ("policy", "env", "settings", "device"),
    [
        ("MlpPolicy", {}, {}, "cpu"),
        ("MlpPolicy", {}, {"engine": "torch"}, "cpu"),
        ("MlpLstmPolicy", {}, {}, "cpu"),
        ("MlpPolicy", {}, {"device": "cuda"}, "cuda"),
        ("MlpPolicy", {"n_envs": 64}, WIDE, "cuda"),
        ("MlpPolicy", {"n_envs": 64}, WIDE | {"engine": "numba"}, "cpu"),
        ("CnnPolicy", {"observations": IMAGE}, {}, "cuda"),
    ],
)
def test_auto_takes_the_gpu_only_for_a_large_network(policy, env, settings, device):
    assert A2CVariant(policy, diaries(**env), **settings).device.type == device


@pytest.mark.parametrize(("policy", "observations", "device"), [("Mlp", "vector", "cpu"), ("Cnn", IMAGE, "cuda")])
def test_load_chooses_alike(tmp_path, policy, observations, device):
    A2CVariant(f"{policy}Policy", diaries(observations=observations), device="cpu").save(tmp_path / "model")
    assert A2CVariant.load(tmp_path / "model").device.type == device
    assert A2CVariant.load(tmp_path / "model", device="cpu").device.type == "cpu"


@pytest.mark.parametrize("inputs", [2, 64, 500])
def test_fan_in_init_gives_the_first_units_inputs_of_variance_2(inputs):
    policy = A2CVariant("MlpPolicy", diaries(observations=Box(-1, 1, (inputs,))), fan_in_init=True, seed=0).policy
    for layer in (policy.mlp_extractor.policy_net[0], policy.mlp_extractor.value_net[0]):
        assert layer(th.randn(4000, inputs)).var(0).mean().item() == pytest.approx(2, rel=0.1)
        assert layer.bias.std().item() == pytest.approx(0.5, rel=0.3)
