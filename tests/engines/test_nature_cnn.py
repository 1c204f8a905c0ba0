import copy
from functools import partial
from operator import itemgetter

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import FakeImageEnv

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.spaces import map_parts
from sb3_a2c_variants.engines.torch import nature_cnn
from sb3_a2c_variants.engines.torch.nature_cnn import Convolutions, NatureFeatures
from tests.stock import Hooks, weights_of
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


@pytest.fixture(autouse=True)
def small_images_are_kept(monkeypatch):
    monkeypatch.setattr(nature_cnn, "FEWEST_PIXELS_TO_KEEP", N_ENVS * np.prod(IMAGE.shape))


@pytest.fixture
def convolved(monkeypatch):
    """The number of images in each pass through the convolutions."""
    rows, convolve = [], Convolutions._convolve
    monkeypatch.setattr(Convolutions, "_convolve", lambda cnn, x: (rows.append(len(x)), convolve(cnn, x))[1])
    return rows


@pytest.mark.parametrize("space", [IMAGE, MIXED], ids=["image", "dict"])
@pytest.mark.parametrize(("rows", "n_envs"), [(5, 5), (70, 35), (70, 2), (3 * N_ENVS, N_ENVS)])
def test_features_and_gradients_are_sb3s(space, rows, n_envs):
    policy = camera_model(space).policy
    features, parameters = NatureFeatures(policy), list(policy.features_extractor.parameters())
    inputs = policy.obs_to_tensor(gym.vector.utils.batch_space(space, rows).sample())[0]
    with th.no_grad():
        for start in range(0, rows, n_envs):
            features(map_parts(itemgetter(slice(start, start + n_envs)), inputs), Convolutions.for_acting)
    actual = features(inputs, partial(Convolutions.for_update, n_envs=n_envs))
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


@pytest.mark.parametrize("lstm", ["", "Lstm"])
def test_an_update_repeats_no_convolution(lstm, convolved):
    camera_model(lstm=lstm).learn(2 * N_ENVS * N_STEPS)
    assert convolved == [N_ENVS] * 2 * (N_STEPS + 1)  # One more for the values after the rollout.


def first_filters(model):
    return model.policy.features_extractor.cnn[0].weight


def nothing(model):
    pass


def blank_a_frame(model):
    model.rollout_buffer.observations[0, 1] = 0


def double_the_filters(model):
    first_filters(model).data.numpy()[:] *= 2


def rewrite_the_weights(model):
    model.policy.load_state_dict(copy.deepcopy(model.policy.state_dict()))


def flip_the_filters_for_one_step(model):
    if model.rollout_buffer.pos < 2:
        first_filters(model).data.neg_()


def freeze_until_the_last_step(model):
    model.policy.features_extractor.requires_grad_(model.rollout_buffer.pos == N_STEPS - 1)


@pytest.mark.parametrize("settings", [{}, {"stop_gradient": False}, {"stop_gradient": False, "lstm": "Lstm"}], ids=str)
@pytest.mark.parametrize(
    ("hook", "edit"),
    [
        ("step", nothing),
        ("rollout_end", blank_a_frame),
        ("rollout_end", double_the_filters),
        ("step", rewrite_the_weights),
        ("step", flip_the_filters_for_one_step),
        ("step", freeze_until_the_last_step),
    ],
)
def test_keeping_the_convolutions_changes_no_bit_whatever_a_callback_does(hook, edit, settings, monkeypatch):
    def trained():
        callback = Hooks(**{hook: lambda each: edit(each.model)})
        return weights_of(camera_model(**settings).learn(2 * N_ENVS * N_STEPS, callback))

    with_keeping = trained()
    monkeypatch.setattr(nature_cnn, "MAX_KEPT_PIXELS", 0)
    np.testing.assert_array_equal(with_keeping, trained())


def test_a_rollout_past_the_limit_is_convolved_again(convolved, monkeypatch):
    monkeypatch.setattr(nature_cnn, "MAX_KEPT_PIXELS", (N_STEPS - 1) * N_ENVS * np.prod(IMAGE.shape))
    held, model = [], camera_model()
    kept = Hooks(step=lambda _: held.append(len(model._engine._nature._cnns[None][0]._kept)))
    model.learn(2 * N_ENVS * N_STEPS, kept)
    assert convolved == [N_ENVS] * 2 * (2 * N_STEPS + 1)
    assert held == [1, 2, 0, 0, 0, 0]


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


def test_dropout_among_the_convolutions_is_drawn_for_the_update(convolved):
    model = camera_model()
    model.policy.features_extractor.cnn[1] = th.nn.Dropout(1.0)
    before = first_filters(model).detach().clone()
    assert th.equal(first_filters(model.learn(1)), before) and not convolved
