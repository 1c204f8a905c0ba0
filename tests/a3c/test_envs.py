"""Every form of A3C's ``env``."""

import threading
from copy import deepcopy
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.a3c.pool_env import PoolEnv
from sb3_a2c_variants.common.system import usable_cores
from tests.a3c.toys import Calls, Scripted, noted, weights

gym.register_envs(ale_py)

FORMS = {
    "id": (lambda: "CartPole-v1", {}, 4, 4),
    "environment": (Scripted, {"n_workers": 3}, 3, 3),
    "function": (lambda: Scripted, {}, 4, 4),
    "list": (lambda: [Scripted] * 3, {}, 3, 3),
    "list for fewer workers": (lambda: [Scripted] * 3, {"n_workers": 2}, 2, 3),
    "function of a VecEnv": (lambda: partial(make_vec_env, Scripted, 3), {"n_workers": 2}, 2, 6),
    "function of a VectorEnv": (lambda: partial(gym.make_vec, "CartPole-v1", 3), {"n_workers": 2}, 2, 6),
    "VectorEnv for one worker": (partial(gym.make_vec, "CartPole-v1", 3), {"n_workers": 1}, 1, 3),
    "VecEnv": (partial(make_vec_env, Scripted, 5), {}, 5, 5),
    "VecEnv in uneven shares": (partial(make_vec_env, Scripted, 5), {"n_workers": 2}, 2, 5),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_can_be_evaluated_on(form):
    make_env, settings, n_workers, n_envs = FORMS[form]
    with A3C("MlpPolicy", make_env(), seed=0, **settings) as model:
        before = weights(model)
        model.learn(600, callback=Calls())
        assert (model.n_workers, model.n_envs) == (n_workers, n_envs)
        assert len(model.ep_info_buffer) > 3 and not np.array_equal(weights(model), before)
        assert min(evaluate_policy(model, model.get_env(), 3, return_episode_rewards=True)[1]) >= 8
        assert model.learn(100, reset_num_timesteps=False).num_timesteps >= 700


def test_a_subprocvecenv_is_shared_out_among_threads_and_stays_open():
    env = make_vec_env(Scripted, 2, vec_env_cls=SubprocVecEnv)
    with A3C("MlpPolicy", env) as model:
        model.learn(400)
    assert sum(env.get_attr("steps")) == model.num_timesteps
    with pytest.raises(ValueError, match=r"SubprocVecEnv cannot be shared out among processes.*lambda"):
        A3C("MlpPolicy", env, backend="process")
    env.close()


def test_atari_under_a_frame_stack():
    with A3C("CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4", 2), 4)) as model:
        shapes = set()
        model.learn(20, callback=Calls(lambda callback: shapes.add(callback.locals["new_obs"].shape)))
    assert shapes == {(2, 4, 84, 84)}


def test_a_function_runs_in_its_worker_and_close_closes_only_what_the_model_made(tmp_path):
    threads = []

    def make_env():
        threads.append(threading.current_thread())
        return Scripted(notes=tmp_path / "made")

    with A3C("MlpPolicy", make_env, n_workers=3) as model:
        model.learn(50).learn(50)
        assert len(set(threads) - {threading.current_thread()}) == len(threads) == 3
        assert not noted(tmp_path / "made", "closed")
    assert len(noted(tmp_path / "made", "closed")) == 3 and not any(thread.is_alive() for thread in threads)
    with A3C("MlpPolicy", make_vec_env(partial(Scripted, notes=tmp_path / "lent"), 2)) as model:
        model.learn(50)
    assert not noted(tmp_path / "lent", "closed")


@pytest.mark.parametrize("seed", [None, 0])
def test_copies_of_one_seeded_environment_play_different_episodes(seed):
    env, firsts = Scripted(delay=0.001), {}
    env.reset(seed=0)

    def note_firsts(callback):
        for index, observation in zip(callback.locals["env_indices"], callback.locals["new_obs"], strict=True):
            firsts.setdefault(index, observation[1])

    with A3C("MlpPolicy", env, n_workers=3, seed=seed) as model:
        model.learn(300, callback=Calls(note_firsts))
    assert len(set(firsts.values())) == 3 and env.steps == 0


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_the_users_vecnormalize_holds_the_statistics_of_all_workers(backend):
    functions = [partial(Scripted, offset=offset, delay=2e-4) for offset in (1, 1, 101, 101)]
    env = VecNormalize(DummyVecEnv(functions))
    with A3C("MlpPolicy", env, n_workers=2, backend=backend) as model:
        model.learn(500)
        steps = []
        model.learn(3000, Calls(lambda c: steps.extend(c.locals["env_indices"])), reset_num_timesteps=False)
        counts = np.array(PoolEnv(model._pool).get_attr("steps"))
    expected = RunningMeanStd()
    expected.update(np.repeat([1.0, 1.0, 101.0, 101.0], counts + 1))
    assert set(steps) == {0, 1, 2, 3} and env.ret_rms.count == pytest.approx(model.num_timesteps, abs=1e-3)
    actual = env.obs_rms.count, env.obs_rms.mean[0], env.obs_rms.var[0]
    assert actual == pytest.approx((expected.count, expected.mean, expected.var), rel=1e-9)


def test_a_functions_vecnormalize_is_shared_saved_and_evaluated_with(tmp_path):
    def make_env():
        return VecNormalize(make_vec_env(partial(Scripted, offset=7), 2))

    evaluation = EvalCallback(make_env(), eval_freq=50, n_eval_episodes=2, verbose=0)
    with A3C("MlpPolicy", make_env, n_workers=2) as model:
        model.learn(400, callback=evaluation).save(tmp_path / "model")
    assert model.get_vec_normalize_env().ret_rms.count == pytest.approx(model.num_timesteps, abs=1e-3)
    assert evaluation.eval_env.obs_rms.count > 200
    with A3C.load(tmp_path / "model", env=make_env) as loaded:
        count = loaded.learn(100).get_vec_normalize_env().ret_rms.count
    assert count == pytest.approx(model.num_timesteps + loaded.num_timesteps, abs=1e-3)


def test_frozen_statistics_stay_frozen():
    env = VecNormalize(make_vec_env(partial(Scripted, delay=1e-4), 2))
    with A3C("MlpPolicy", env) as model:
        model.learn(100)
        env.training, before = False, deepcopy(vars(env.obs_rms))
        model.learn(1000, reset_num_timesteps=False)
    np.testing.assert_equal(vars(env.obs_rms), before)


def test_vecmonitor_writes_its_file(tmp_path):
    with A3C("MlpPolicy", VecMonitor(DummyVecEnv([Scripted] * 2), str(tmp_path))) as model:
        model.learn(200)
    assert list(load_results(str(tmp_path))["l"]) == [10] * len(model.ep_info_buffer) != []


def test_masks_are_asked_in_the_workers():
    with A3C("MlpPolicy", lambda: ActionMasker(Scripted(), lambda env: [False, True]), use_masking=True) as model:
        assert {episode["r"] for episode in model.learn(300).ep_info_buffer} == {10}


def test_processes_default_to_the_cores_and_follow_changes_to_the_users_envs():
    env, levels = make_vec_env(Scripted, usable_cores() + 1), set()

    def note_levels(callback):
        levels.update(info["level"] for info in callback.locals["infos"])
        if callback.n_calls == 1:
            callback.training_env.env_method("set_level", 2)

    with A3C("MlpPolicy", env, backend="process") as model:
        model.learn(50)
        env.env_method("set_level", 1)
        model.learn(3000, callback=Calls(note_levels))
    assert model.n_workers == usable_cores() and levels == {1, 2} and "env_method" not in vars(env)


@pytest.mark.parametrize(
    "wrong", ["CartPole-v1", [Scripted] * 3, make_vec_env(Scripted, 3), 7], ids=["spaces", "list", "size", "type"]
)
def test_a_refused_set_env_or_load_leaves_the_model_as_it_was_and_no_thread(wrong, tmp_path):
    before = set(threading.enumerate())
    with A3C("MlpPolicy", Scripted, n_workers=2) as model:
        with pytest.raises((ValueError, AssertionError, TypeError)):
            model.set_env(wrong)
        assert model.learn(100).num_timesteps == sum(model.env.get_attr("steps")) and model.n_workers == 2
        model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="spaces do not match"):
        A3C.load(tmp_path / "model", "CartPole-v1")
    assert set(threading.enumerate()) <= before


def test_set_env_defaults_to_the_models_size(tmp_path):
    A2CVariant("MlpPolicy", make_vec_env(Scripted, 3)).save(tmp_path / "model")
    with A3C.load(tmp_path / "model") as model:
        model.set_env(Scripted)
        assert model.learn(100).n_workers == 3


def test_a_changed_n_workers_is_followed_or_refused():
    with A3C("MlpPolicy", make_vec_env(Scripted, 4)) as model:
        model.learn(20).n_workers = 2
        assert model.learn(100)._n_updates < 20 and len(model._pool.workers) == 2
    with A3C("MlpPolicy", Scripted) as model, pytest.raises(ValueError, match="set_env"):
        model.n_workers = 5
        model.learn(20)


@pytest.mark.parametrize("env", [Scripted, make_vec_env(Scripted, 2)])
def test_a_deep_copy_trains_apart(env):
    with A3C("MlpPolicy", env) as model, deepcopy(model.learn(100)) as twin:
        before, steps = weights(model), model.env.get_attr("steps")
        assert np.array_equal(weights(twin), before) and not np.array_equal(weights(twin.learn(100)), before)
        assert np.array_equal(weights(model), before) and model.env.get_attr("steps") == steps
        assert sum(twin.env.get_attr("steps")) >= 100


def test_an_id_that_only_the_caller_has_registered_reaches_a_process(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Own-v0", Scripted, max_episode_steps=4)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with A3C("MlpPolicy", spec.id, n_workers=1, backend="process") as model:
        assert {episode["l"] for episode in model.learn(20).ep_info_buffer} == {4}


def test_an_id_renders_as_in_a2c():
    with A3C("MlpPolicy", "CartPole-v1") as model:
        assert model.get_env().render_mode == "rgb_array"


def holding_a_lock():
    env = Scripted()
    env.lock = threading.Lock()
    return env


@pytest.mark.parametrize(
    ("make_env", "settings", "message"),
    [
        (holding_a_lock, {}, "cannot be copied.*lambda"),
        (lambda: make_vec_env(holding_a_lock, 2), {"backend": "process"}, "cannot be sent.*lambda"),
        (lambda: gym.make_vec("CartPole-v1", 4), {}, "cannot be shared out.*lambda"),
        (lambda: VecCheckNan(make_vec_env(Scripted, 2)), {}, "VecCheckNan cannot be shared out.*lambda"),
        (lambda: VecCheckNan(VecNormalize(make_vec_env(Scripted, 2))), {"n_workers": 1}, "cannot share the statistics"),
        (lambda: make_vec_env(Scripted, 2), {"n_workers": 3}, "more than the 2 environments"),
        (lambda: make_vec_env(Scripted, 2), {"max_worker_restarts": 1}, "make new environments.*lambda"),
        (lambda: [Scripted, partial(gym.make, "CartPole-v1")], {}, "workers 0 and 1 differ"),
        (lambda: [Scripted(), Scripted()], {}, "must hold functions"),
        (lambda: partial(gym.Wrapper, Scripted()), {}, "same environment object"),
        (lambda: dict, {}, "not an environment"),
        (lambda: Scripted, {"backend": "fork"}, "backend='fork' is not allowed"),
        (lambda: Scripted, {"n_worker": 2}, "Did you mean 'n_workers'"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_thread(make_env, settings, message):
    before = set(threading.enumerate())
    with pytest.raises((ValueError, TypeError), match=message):
        A3C("MlpPolicy", make_env(), **settings)
    assert set(threading.enumerate()) <= before


def test_each_class_loads_the_others_files(tmp_path):
    with A3C("MlpPolicy", "CartPole-v1", n_workers=3, vtrace=True, bootstrap_steps=2) as model:
        model.learn(200).save(tmp_path / "a3c")
    a2c = A2CVariant.load(tmp_path / "a3c", env="CartPole-v1")
    assert np.array_equal(weights(a2c), weights(model)) and a2c.bootstrap_steps == 2
    a2c.learn(50, reset_num_timesteps=False).save(tmp_path / "a2c")
    with A3C.load(tmp_path / "a2c", env="CartPole-v1", n_workers=2) as back:
        assert np.array_equal(weights(back), weights(a2c))
        assert back.learn(50, reset_num_timesteps=False)._n_updates >= a2c._n_updates + 10
    with A3C.load(tmp_path / "a3c", env=make_vec_env("CartPole-v1", 2)) as same:
        assert (same.n_workers, same.vtrace) == (2, True)
