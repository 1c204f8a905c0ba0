import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import FakeImageEnv

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.engines.torch import nature_cnn
from sb3_a2c_variants.engines.torch.nature_cnn import NatureFeatures
from tests.stock import weights_of
from tests.toy_envs import copies

IMAGE = spaces.Box(0, 255, (1, 44, 52), np.uint8)
COLOUR = spaces.Box(0, 255, (3, 40, 36), np.uint8)
MIXED = spaces.Dict({"front": IMAGE, "gear": spaces.Discrete(3), "rear": COLOUR, "speed": spaces.Box(-1, 1, (2,))})
N_ENVS, N_STEPS = 8, 3


class Camera(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=IMAGE):
        self.observation_space = copy.deepcopy(space)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


def camera_model(space=IMAGE, lstm="", **settings):
    policy = f"{'Cnn' if space is IMAGE else 'MultiInput'}{lstm}Policy"
    env = copies(lambda: Camera(space), N_ENVS)
    return A2CVariant(policy, env, n_steps=N_STEPS, seed=0, policy_kwargs={"ortho_init": False}, **settings)


@pytest.mark.parametrize("space", [IMAGE, MIXED], ids=["image", "dict"])
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_features_and_gradients_are_sb3s(space, rows):
    policy = camera_model(space).policy
    features, parameters = NatureFeatures(policy), list(policy.features_extractor.parameters())
    inputs = policy.obs_to_tensor(gym.vector.utils.batch_space(space, rows).sample())[0]
    actual = features(inputs)
    expected = policy.extract_features(inputs)
    th.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    direction = th.randn_like(actual)
    gradients = [th.autograd.grad(outputs, parameters, direction) for outputs in (actual, expected)]
    th.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("channels", [1, 4, nature_cnn.MOST_CHANNELS_TO_UNROLL + 1])
@pytest.mark.parametrize("layout", [th.contiguous_format, th.channels_last], ids=["planes", "interleaved"])
@pytest.mark.parametrize("dtype", [th.uint8, th.float32], ids=str)
def test_any_layout_of_pixels_becomes_a_copy_with_the_same_numbers(channels, layout, dtype):
    pixels = th.randint(256, (2, channels, 5, 7)).to(dtype).contiguous(memory_format=layout)
    images = nature_cnn._channels_last(pixels)
    assert th.equal(images, pixels.float()) and images.data_ptr() != pixels.data_ptr()
    assert images.is_contiguous(memory_format=th.channels_last)


def first_filters(model):
    return model.policy.features_extractor.cnn[0].weight


def test_acting_in_inference_mode_trains_the_same_filters():
    model = camera_model()
    model.collect_rollouts = th.inference_mode()(model.collect_rollouts)
    assert th.equal(weights_of(model.learn(1)), weights_of(camera_model().learn(1)))


def test_a_model_that_first_predicts_in_inference_mode_can_train(tmp_path):
    model = camera_model()
    model.save(tmp_path / "model")
    loaded = A2CVariant.load(tmp_path / "model")
    with th.inference_mode():
        loaded.predict(IMAGE.sample())
    loaded.set_env(model.env)
    assert not th.equal(first_filters(loaded.learn(1)), first_filters(model))


def test_a_hook_on_all_modules_sees_the_extractor():
    model, seen = camera_model(MIXED), set()
    with th.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(type(module).__name__)):
        model.predict(MIXED.sample())
    assert {"CombinedExtractor", "NatureCNN", "ReLU"} <= seen


@pytest.mark.parametrize("part", ["", "cnn.1", "linear", "linear.0"])
def test_a_hook_on_the_extractor_is_still_called(part):
    model, calls = A2CVariant("CnnPolicy", FakeImageEnv(screen_height=44, screen_width=44)), []
    model.policy.features_extractor.get_submodule(part).register_forward_hook(lambda *_: calls.append(1))
    model.predict(np.zeros((44, 44, 1), np.uint8))
    assert calls == [1]


def test_dropout_among_the_convolutions_is_drawn_for_the_update():
    model = camera_model()
    model.policy.features_extractor.cnn[1] = th.nn.Dropout(1.0)
    before = first_filters(model).detach().clone()
    assert th.equal(first_filters(model.learn(1)), before)
