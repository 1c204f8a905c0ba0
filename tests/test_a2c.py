"""The model's own interface: seeds, logs, predictions, parameters, and what it leaves alone."""

import os
import signal
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.logger import KVWriter, Logger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_a2c_variants import A2CVariant
from tests.stock import weights_of
from tests.toy_envs import ACTION_SPACES, OBSERVATION_SPACES, UNIT_BOX, diaries

OUR_KEYS = {"train/ent_coef", "train/entropy", "train/grad_norm"}


@pytest.mark.parametrize("actions", [*ACTION_SPACES, "gsde"])
def test_a_seed_decides_the_run_on_either_engine(actions):
    def trained(seed, engine):
        env = diaries(actions="box" if actions == "gsde" else actions)
        model = A2CVariant("MlpPolicy", env, use_sde=actions == "gsde", seed=seed, engine=engine)
        return weights_of(model.learn(60))

    for engine in "numba", "torch":
        assert trained(1, engine).equal(trained(1, engine))
    th.testing.assert_close(trained(1, "numba"), trained(1, "torch"), rtol=0, atol=1e-4)
    assert not trained(1, "numba").equal(trained(2, "numba"))


def test_models_without_a_seed_act_differently():
    envs = diaries(), diaries()
    for env in envs:
        A2CVariant("MlpPolicy", env).learn(60)
    first, second = ([int(each.action) for each in env.envs[0].unwrapped.transitions] for env in envs)
    assert first != second


def test_several_calls_are_one_run(engine):
    whole, parts = (A2CVariant("MlpPolicy", diaries(), ent_coef="auto", seed=0, engine=engine) for _ in range(2))
    for _ in range(3):
        parts.learn(30, reset_num_timesteps=False)
    assert weights_of(parts).equal(weights_of(whole.learn(90)))
    assert parts.learn(15).num_timesteps == 15


class Notebook(KVWriter):
    def __init__(self):
        self.pages = []

    def write(self, key_values, key_excluded, step=0):
        self.pages.append((step, dict(key_values), dict(key_excluded)))


class OwnLogger(Logger):
    def record(self, key, value, exclude=None):
        super().record(f"own/{key}", value, exclude)


@pytest.mark.parametrize(("logger", "prefix"), [(Logger, ""), (OwnLogger, "own/")])
@pytest.mark.parametrize("actions", ["discrete", "box"])
def test_stocks_keys_are_dumped_when_stock_dumps_them(actions, logger, prefix):
    ours, stock = Notebook(), Notebook()
    for kind, notebook in (A2CVariant, ours), (A2C, stock):
        model = kind("MlpPolicy", diaries(actions=actions), seed=0)
        model.set_logger(logger(None, [notebook]))
        model.learn(90, log_interval=2)
    assert [page[0] for page in ours.pages] == [page[0] for page in stock.pages] == [30, 60, 90]
    for (_, values, excluded), (_, stock_values, stock_excluded) in zip(ours.pages, stock.pages, strict=True):
        assert excluded == stock_excluded | {prefix + key: ("",) for key in OUR_KEYS}
        for key in "time/iterations", "train/n_updates", "rollout/ep_len_mean":
            assert values[prefix + key] == stock_values[prefix + key]


def test_tensorboard_and_the_progress_bar(tmp_path, capsys):
    model = A2CVariant("MlpPolicy", diaries(), ent_coef=0.25, tensorboard_log=str(tmp_path))
    model.learn(60, log_interval=2, progress_bar=True)
    events = EventAccumulator(str(tmp_path / "A2C_1")).Reload()
    assert OUR_KEYS | {"rollout/ep_rew_mean", "train/value_loss"} <= set(events.Tags()["scalars"])
    assert [(each.step, each.value) for each in events.Scalars("train/ent_coef")] == [(30, 0.25), (60, 0.25)]
    assert "60/60" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        *[(observations, "discrete", {}) for observations in OBSERVATION_SPACES],
        *[("vector", actions, {}) for actions in [*ACTION_SPACES, UNIT_BOX]],
        ("vector", "box", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ],
    ids=str,
)
def test_predict_is_the_policys_own(engine, observations, actions, settings):
    env = diaries(6, observations=observations, actions=actions)
    policy = "MultiInputPolicy" if observations == "dict" else "MlpPolicy"
    model = A2CVariant(policy, env, 0.03, seed=0, engine=engine, **settings).learn(60)
    for observation in env.reset(), env.observation_space.sample():
        ours, stock = (each.predict(observation, deterministic=True) for each in (model, model.policy))
        np.testing.assert_allclose(ours[0], stock[0], rtol=1e-4, atol=1e-3, strict=True)
        sampled = model.predict(observation)[0]
        assert (type(sampled), sampled.shape, sampled.dtype, ours[1]) == (
            np.ndarray,
            stock[0].shape,
            stock[0].dtype,
            None,
        )


@pytest.mark.parametrize("policy_kwargs", [{}, {"squash_output": True}, {"full_std": False}], ids=str)
def test_predict_samples_gsde_with_the_policys_own_noise(engine, policy_kwargs):
    env = diaries(4, actions="box")
    model = A2CVariant("MlpPolicy", env, use_sde=True, policy_kwargs=policy_kwargs, engine=engine).learn(20)
    batch, seen = env.reset(), set()
    for noise_rows in 1, 4, 4:
        for observations in batch, batch[:3], batch[:1], batch[0]:
            ours, stock = model.predict(observations)[0], model.policy.predict(observations)[0]
            np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-3, strict=True)
        seen.add(ours.tobytes())
        model.policy.reset_noise(noise_rows)
    assert len(seen) == 3


def test_set_env_with_other_environments(engine):
    model = A2CVariant("MlpPolicy", diaries(), engine=engine).learn(15)
    old, new = model.env, diaries()
    model.set_env(new)
    model.learn(30, reset_num_timesteps=False)
    assert [len(env.envs[0].unwrapped.transitions) for env in (old, new)] == [5, 10]
    assert new.envs[0].unwrapped.transitions[0].is_first


@pytest.mark.parametrize("source", [A2C, A2CVariant])
def test_parameters_pass_between_models(engine, source):
    donor = source("MlpPolicy", diaries(), seed=1).learn(45)
    model = A2CVariant("MlpPolicy", diaries(), engine=engine).learn(15)
    model.set_parameters(deepcopy(donor.get_parameters()))
    ours, theirs = model.get_parameters(), donor.get_parameters()
    th.testing.assert_close(ours["policy"], theirs["policy"], rtol=0, atol=0)
    th.testing.assert_close(ours["policy.optimizer"]["state"], theirs["policy.optimizer"]["state"], rtol=0, atol=0)


def test_a_model_given_anothers_parameters_does_not_train_the_other(engine):
    donor, model = (A2CVariant("MlpPolicy", diaries(), engine=engine).learn(15) for _ in range(2))
    before = deepcopy(donor.get_parameters())
    model.set_parameters(donor.get_parameters())
    model.learn(30)
    th.testing.assert_close(donor.get_parameters()["policy"], before["policy"], rtol=0, atol=0)
    th.testing.assert_close(donor.policy.optimizer.state_dict()["state"], before["policy.optimizer"]["state"])


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_no_global_setting_and_no_given_dictionary_is_changed(policy):
    def global_settings():
        return (
            (th.get_num_threads(), th.is_grad_enabled(), th.get_default_dtype(), th.backends.mkldnn.enabled),
            (dict(os.environ), np.geterr(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        )

    given = {
        "policy_kwargs": {"net_arch": {"pi": [4], "vf": [4]}, "optimizer_kwargs": {"alpha": 0.9}},
        "rollout_buffer_kwargs": {},
    }
    before = global_settings(), deepcopy(given)
    A2CVariant(policy, diaries(), **given).learn(30)
    assert (global_settings(), given) == before


def test_a_horizon_longer_than_the_rollout_needs_whole_episodes():
    with pytest.raises(ValueError, match=r"bootstrap_steps=6 .*n_steps=5"):
        A2CVariant("MlpPolicy", diaries(), bootstrap_steps=6)
    model = A2CVariant("MlpPolicy", diaries(), bootstrap_steps=6, full_episodes=True)
    model.full_episodes = False
    with pytest.raises(ValueError, match="bootstrap_steps=6"):
        model.learn(15)
    model.n_steps = 8
    assert model.learn(15).num_timesteps == 24


@pytest.mark.parametrize("steps_before", [0, 30])
def test_a_deep_copy_goes_its_own_way(engine, steps_before):
    model = A2CVariant("MlpPolicy", diaries(), seed=0, engine=engine).learn(steps_before)
    twin, before = deepcopy(model), weights_of(model)
    twin.learn(30, reset_num_timesteps=False)
    assert weights_of(model).equal(before)
    assert weights_of(model.learn(30, reset_num_timesteps=False)).equal(weights_of(twin))
