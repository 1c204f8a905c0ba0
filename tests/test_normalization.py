"""The normalisers in the policy, and the hint for a run that lacks them."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces, wrappers
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A3C, A2CVariant, normalization
from sb3_a2c_variants.normalization import CLIP
from tests.long_runs import NATURAL, NORMALIZERS, pendulums, small_model
from tests.stock import Hooks, weights_of
from tests.test_drop_in import Normed, OwnEvaluation
from tests.toy_envs import IMAGE, OBSERVATION_SPACES, Diary, Treadmill, copies, diaries

WATTS = spaces.Box(np.float32([0, -5e4]), np.float32([1e3, 5e4]))


def in_units(scale=1.0, shift=0.0, reward=1.0, action=1.0):
    def make():
        env = gym.make("Pendulum-v1", max_episode_steps=30)
        env = wrappers.TransformObservation(env, lambda each: scale * each + shift, spaces.Box(-np.inf, np.inf, (3,)))
        env = wrappers.TransformAction(env, lambda each: each / action, spaces.Box(-2 * action, 2 * action, (1,)))
        return wrappers.TransformReward(env, lambda each: reward * each)

    return make_vec_env(make, 4)


@pytest.mark.parametrize("observations", [name for name in OBSERVATION_SPACES if name != "dict"])
def test_the_features_are_standardised_by_all_that_was_learnt_from(engine, observations):
    env = diaries(observations=observations)
    model = A2CVariant("MlpPolicy", env, normalize_observations=True, engine=engine).learn(60)
    seen = th.tensor(np.array([each.observation for diary in env.get_attr("transitions") for each in diary]))
    raw = preprocess_obs(seen, env.observation_space).flatten(1).double()
    expected = (raw - raw.mean(0)) / raw.std(0, correction=0)
    th.testing.assert_close(model.policy.extract_features(seen), expected.float())
    assert model.engine_name == engine


def test_a_number_that_never_changed_is_zero_and_an_outlier_is_clipped():
    space = spaces.Box(np.float32([300.1, -1]), np.float32([300.1, 1]))
    model = A2CVariant("MlpPolicy", diaries(observations=space), normalize_observations=True).learn(300)
    assert model.policy.extract_features(th.tensor([[301.0, 1e9]])).tolist() == [[0, CLIP]]


@pytest.mark.parametrize(
    ("policy", "observations", "policy_kwargs"),
    [
        ("MlpPolicy", "vector", {}),
        ("MultiInputPolicy", "dict", {}),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, z=spaces.Box(100, 200, (2,))), {}),
        ("MlpPolicy", "vector", {"features_extractor_class": Normed, "share_features_extractor": False}),
        ("MlpLstmPolicy", "vector", {"lstm_hidden_size": 4}),
        (OwnEvaluation, "vector", {}),
    ],
)
def test_the_model_its_policy_and_its_copies_agree_on_raw_input(tmp_path, policy, observations, policy_kwargs):
    env = diaries(observations=observations, actions=WATTS)
    model = A2CVariant(policy, env, 1e-4, policy_kwargs=policy_kwargs, seed=0, **NORMALIZERS).learn(45)
    model.save(tmp_path / "model")
    raw = gym.vector.utils.batch_space(env.observation_space, 7).sample()
    expected = model.predict(raw, deterministic=True)[0]
    assert np.ptp(expected[:, 1]) > 1
    for each in (model.policy, pickle.loads(pickle.dumps(model.policy)), A2CVariant.load(tmp_path / "model")):
        np.testing.assert_allclose(each.predict(raw, deterministic=True)[0], expected, atol=0.5)


def test_values_are_preserved_while_their_scale_moves(engine):
    model = small_model(in_units(), normalize_values=True, engine=engine).learn(100)
    states, scales = th.randn(9, 3), []
    before = model.policy.predict_values(states)
    model.learning_rate = 0.0
    for reward in (1e3, 1e-3):
        model.set_env(in_units(reward=reward))
        scales.append(model.learn(100).policy.value_net.moments[1].item())
        th.testing.assert_close(model.policy.predict_values(states), before, rtol=0, atol=1e-6 * scales[-1])
    assert before.std() > 0.01 and scales[0] > 1000


def test_the_value_statistics_are_those_of_the_targets():
    targets, model = [], small_model(in_units(), normalize_values=True)
    model.learn(200, Hooks(rollout_end=lambda _: targets.append(model.rollout_buffer.returns)))
    assert model.policy.value_net.moments.tolist() == pytest.approx([np.mean(targets), np.std(targets), 200], rel=1e-5)


@pytest.mark.parametrize("fading", [0, 0.5])
def test_the_value_scale_stays_usable_long_after_the_last_reward(monkeypatch, fading):
    monkeypatch.setattr(normalization, "VALUE_MEMORY", 4)
    layer = normalization.PopArt(th.nn.Linear(2, 1))
    units = [layer.update(np.float32([0, -1, 0, 0]) * fading**step) for step in range(400)]
    assert min(units) > (1e-30 if fading else 0.1) and layer(th.ones(2)).isfinite()


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("is_on", [True, False])
def test_a_policy_with_other_normalisers_is_refused(name, is_on):
    model = small_model(pendulums(), **{name: is_on})
    model.policy = small_model(pendulums(), **{name: not is_on}).policy
    with pytest.raises(ValueError, match=f"but the model has {name}={is_on}"):
        model.learn(1)


def test_the_critic_learns_a_value_of_any_size(engine):
    env = copies(lambda: wrappers.TransformReward(Treadmill(), lambda _: 1e6), 4)
    model = A2CVariant("MlpPolicy", env, gamma=0.5, normalize_values=True, engine=engine, seed=0).learn(2000)
    assert model.policy.predict_values(th.zeros(1)).item() == pytest.approx(2e6, rel=0.01)


@pytest.mark.parametrize("settings", [NORMALIZERS | {"ent_coef": "auto"}, NATURAL], ids=["RMSprop", "natural"])
@pytest.mark.parametrize(
    "units",
    [{"scale": 1e3, "shift": 5e3}, {"scale": 1e-9}, {"reward": 1e4}, {"reward": 1e-9}, {"action": 1e3}],
    ids=str,
)
def test_the_units_do_not_matter(engine, settings, units):
    def trained(**units):
        return weights_of(small_model(in_units(**units), n_steps=16, engine=engine, **settings).learn(400))

    th.testing.assert_close(trained(**units), trained(), atol=5e-3, rtol=0)


def test_rescaling_is_the_wrappers(engine):
    def wrapped():
        return wrappers.RescaleAction(Diary(actions=spaces.Box(0, 3, (2,))), np.float32(-1), np.float32(1))

    settings = {"ent_coef": "auto", "engine": engine}
    ours = small_model(diaries(actions=spaces.Box(0, 3, (2,))), rescale_actions=True, **settings).learn(90)
    th.testing.assert_close(weights_of(ours), weights_of(small_model(copies(wrapped, 3), **settings).learn(90)))


def test_minus_one_to_one_is_the_whole_box_and_no_more():
    model = small_model(diaries(actions=WATTS), rescale_actions=True)
    model.policy.action_net.weight.data.zero_()
    for outputs, action in [([-1, 1], [0, 5e4]), ([0, 0.5], [500, 2.5e4]), ([7, -7], [1e3, -5e4])]:
        model.policy.action_net.bias.data[:] = th.tensor(outputs)
        assert model.predict(np.zeros(3), deterministic=True)[0].tolist() == action


def test_an_evaluation_on_raw_environments_changes_nothing():
    def trained(callback=None):
        return small_model(pendulums(), **NATURAL).learn(60, callback).policy.state_dict()

    th.testing.assert_close(trained(EvalCallback(pendulums(), eval_freq=7, verbose=0)), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("name", NORMALIZERS)
def test_stock_fails_on_the_file_and_on_the_weights(tmp_path, name):
    model = small_model(pendulums(), **{name: True}).learn(10)
    model.save(tmp_path / "model"), model.policy.save(tmp_path / "policy")
    with pytest.raises(ValueError, match=r"open this file with sb3_a2c_variants\.A2CVariant\.load"):
        A2C.load(tmp_path / "model")
    with pytest.raises(RuntimeError, match="Unexpected key"):
        ActorCriticPolicy.load(tmp_path / "policy")
    with pytest.raises(ValueError, match=f"{name}=False is not allowed: the weights"):
        A2CVariant.load(tmp_path / "model", **{name: False})


def test_stock_opens_a_file_that_has_only_the_natural_gradient(tmp_path):
    model = small_model(pendulums(), natural_gradient=True).learn(30)
    model.save(tmp_path / "model")
    actions = [each.predict(np.eye(3), deterministic=True)[0] for each in (model, A2C.load(tmp_path / "model"))]
    np.testing.assert_allclose(*actions, atol=1e-6)


def test_observations_are_not_normalised_twice(tmp_path):
    small_model(VecNormalize(pendulums(), norm_obs=False), **NORMALIZERS).learn(10)
    small_model(pendulums(), **NORMALIZERS).save(tmp_path / "model")
    for attempt in (
        lambda env: small_model(env, **NORMALIZERS),
        lambda env: A2CVariant.load(tmp_path / "model", env),
        lambda env: A2CVariant.load(tmp_path / "model", pendulums()).set_env(env),
    ):
        with pytest.raises(ValueError, match="has normalised them already"):
            attempt(VecNormalize(pendulums()))


@pytest.mark.parametrize(
    ("units", "named"),
    [
        ({"scale": 1e3}, "observations"),
        ({"scale": 1e-4}, "observations"),
        ({"reward": 30}, "rewards"),
        ({"reward": 1e-5}, "rewards"),
        ({"action": 1e3}, "actions"),
    ],
)
def test_odd_units_get_one_hint_unless_they_are_handled(units, named):
    with pytest.warns(UserWarning, match=f'{named} reach .*from_preset\\("auto"') as hints:
        small_model(in_units(**units)).learn(400).learn(400)
    assert len(hints) == 1
    with warnings.catch_warnings(action="error"):
        small_model(in_units(**units), **NORMALIZERS).learn(400)


def test_a3c_gives_the_hint_once_and_not_for_each_worker():
    with pytest.warns(UserWarning, match="actions reach") as hints, small_model(in_units(action=1e3), A3C) as model:
        model.learn(1000)
    assert len(hints) == 1


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0", "Taxi-v4"])
def test_usual_units_get_no_hint(env):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert small_model(env).learn(400).num_timesteps == 400
