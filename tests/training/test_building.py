"""Where ``device="auto"`` puts a model. The GPU is simulated: moving a policy to it is only noted."""

import pytest
import torch as th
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
