import numpy as np
import pytest
import torch as th
from stable_baselines3.common.envs import FakeImageEnv

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.engines.nature_cnn import NatureFeatures


def test_features_and_gradients_are_sb3s_also_for_two_batches_in_one_graph():
    policy = A2CVariant("CnnPolicy", FakeImageEnv(screen_height=44, screen_width=52), seed=0).policy
    features, parameters = NatureFeatures(policy.features_extractor), list(policy.features_extractor.parameters())
    for _ in range(2):
        batches = th.randint(256, (2, 5, *policy.observation_space.shape), dtype=th.uint8)
        actual, expected = (
            th.cat([extract(batch) for batch in batches]) for extract in (features, policy.extract_features)
        )
        th.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        direction = th.randn_like(actual)
        gradients = [th.autograd.grad(outputs, parameters, direction) for outputs in (actual, expected)]
        th.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
        features.release()


@pytest.mark.parametrize("part", ["", "linear", "linear.0"])
def test_a_hook_on_the_extractor_is_still_called(part):
    model, calls = A2CVariant("CnnPolicy", FakeImageEnv(screen_height=44, screen_width=44)), []
    model.policy.features_extractor.get_submodule(part).register_forward_hook(lambda *_: calls.append(1))
    model.predict(np.zeros((44, 44, 1), np.uint8))
    assert calls == [1]
