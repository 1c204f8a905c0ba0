"""``from_preset``, and what ``auto`` makes of each kind of environment."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.study import make_model
from tests.stock import weights_of
from tests.toy_envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, Diary, diaries

SMALL_IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8)


def test_settings_lie_over_the_preset():
    given = {"gamma": 0.5, "ent_coef": abs, "policy_kwargs": {"activation_fn": th.nn.ELU}}
    model = A2CVariant.from_preset("continuous", "Pendulum-v1", **given)
    assert (model.n_envs, model.n_steps, model.gamma, model.ent_coef, model.env.gamma) == (8, 8, 0.5, abs, 0.5)
    assert (model.policy.activation_fn, type(model.policy.optimizer)) == (th.nn.ELU, th.optim.Adam)
    assert set(map(type, model.policy_kwargs)) == {str}


@pytest.mark.parametrize(
    "preset", [{"n_steps": 3}, {"base": {"n_steps": 3}}, {"envs": {"CartPole-v1": {"n_steps": 3}}}]
)
@pytest.mark.parametrize("make", [str, gym.make, make_vec_env])
def test_a_mapping_is_a_preset_and_the_id_is_found(preset, make):
    assert A2CVariant.from_preset(preset, make("CartPole-v1")).n_steps == 3


@pytest.mark.parametrize(("preset", "batch"), [("auto", 256), ("discrete", None)])
@pytest.mark.parametrize(
    ("env", "given", "n_envs"),
    [
        (lambda: Diary, {}, 8),
        (lambda: Diary, {"n_envs": 4}, 4),
        (Diary, {}, 1),
        (lambda: diaries(2), {}, 2),
        (lambda: gym.make_vec("CartPole-v1", 16), {}, 16),
    ],
)
def test_the_batch_keeps_its_size(preset, batch, env, given, n_envs):
    usual = A2CVariant.from_preset(preset, Diary)
    model = A2CVariant.from_preset(preset, env(), **given)
    assert model.n_steps * model.n_envs == (batch or usual.n_steps * usual.n_envs)
    assert model.n_envs == (usual.n_envs if n_envs == 8 else n_envs)
    assert A2CVariant.from_preset(preset, env(), n_steps=7, **given).n_steps == 7


@pytest.mark.parametrize(
    ("env", "n_workers"), [(Diary(), 3), (Diary, 12)], ids=["one to copy", "more than the preset's"]
)
def test_a3c_gets_an_environment_for_each_worker(env, n_workers):
    with A3C.from_preset("auto", env, n_workers=n_workers) as model:
        assert (model.n_envs, model.n_workers, model.n_steps) == (n_workers, n_workers, 256)


def test_each_of_a3cs_workers_gets_a_whole_batch():
    with A3C.from_preset("auto", "CartPole-v1", n_workers=2, seed=0) as model:
        assert (model.n_steps, model.learn(1000).learner.n_updates) == (64, model.num_timesteps // 256)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        *((each, "discrete") for each in OBSERVATION_SPACES),
        *(("vector", each) for each in ACTION_SPACES),
        (SMALL_IMAGE, "discrete"),
        (spaces.Dict(view=SMALL_IMAGE, turn=spaces.Discrete(4)), "box"),
        (IMAGE, "box"),
        (spaces.Dict(view=IMAGE, turn=spaces.Discrete(4)), "discrete"),
    ],
    ids=str,
)
def test_auto_trains_saves_and_predicts_on_every_space(tmp_path, observations, actions):
    env = Diary(observations, actions)
    model = A2CVariant.from_preset("auto", lambda: Diary(observations, actions), seed=0)
    before = weights_of(model)
    model.learn(600).save(tmp_path / "policy")
    assert not weights_of(model).equal(before)
    assert model.natural_gradient == (model.engine_name == "numba") == ("36" not in str(observations))
    raw = env.reset()[0]
    action = A2CVariant.load(tmp_path / "policy").predict(raw, deterministic=True)[0]
    assert action in env.action_space and np.array_equal(action, model.predict(raw, deterministic=True)[0])


def test_auto_explores_less_in_each_of_many_dimensions():
    def first_deviations(dimensions, **given):
        env = Diary(actions=spaces.Box(0, 9, (dimensions,)))
        return A2CVariant.from_preset("auto", env, **given).policy.log_std.exp().tolist()

    assert (first_deviations(1), first_deviations(16)) == ([1], pytest.approx([0.5] * 16))
    assert first_deviations(16, policy_kwargs={"log_std_init": 0.0}) == [1] * 16


def test_auto_leaves_the_observations_to_a_vec_normalize():
    assert not A2CVariant.from_preset("auto", VecNormalize(diaries())).normalize_observations
    assert not make_model("CartPole-v1", preset="auto", normalize=True).normalize_observations
    assert A2CVariant.from_preset("auto", VecNormalize(diaries(), norm_obs=False)).normalize_observations


def test_a_study_builds_the_same_model():
    ours, studys = A2CVariant.from_preset("auto", "Pendulum-v1", seed=0), make_model("Pendulum-v1", preset="auto")
    assert weights_of(ours.learn(600)).equal(weights_of(studys.learn(600)))


@pytest.mark.parametrize(("n_envs", "steps"), [(1, 20_000), (1024, 800_000)])
def test_auto_solves_cartpole_on_one_environment_or_many(n_envs, steps):
    model = A2CVariant.from_preset("auto", gym.make_vec("CartPole-v1", n_envs), seed=0).learn(steps)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=0))[0] > 400


@pytest.mark.parametrize("reset", [True, False])
def test_a_second_learn_goes_on_learning(reset):
    model = A2CVariant.from_preset("auto", "CartPole-v1", seed=0).learn(1000)
    model.learn(20_000, reset_num_timesteps=reset)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=0))[0] > 400


@pytest.mark.parametrize(
    ("preset", "env", "given", "message"),
    [
        ("atuo", Diary, {}, "Did you mean 'auto'"),
        ("auto", Diary, {"steps": 5}, "no argument 'steps'"),
        ("auto", Diary, {"gama": 1}, "Did you mean 'gamma'"),
        ("auto", Diary(), {"n_envs": 4}, "n_envs cannot be applied"),
        ("auto", Diary(), {"frame_stack": 4}, "frame_stack cannot be applied"),
        ("auto", [Diary, Diary], {}, "For a list of functions"),
        ("fast", Diary, {}, "without an id"),
        ("zoo-ppo", "CartPole-v1", {}, "stock PPO"),
        ({"when": {"image": {}}}, Diary, {}, "Did you mean 'images'"),
        ({"when": {"images": {"n_envs": 2}}}, Diary, {}, "n_envs cannot depend on a case"),
    ],
)
def test_what_cannot_be_built_is_refused(preset, env, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A2CVariant.from_preset(preset, env, **given)
