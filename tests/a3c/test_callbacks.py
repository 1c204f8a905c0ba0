"""Callbacks and logs under A3C."""

import threading
import time

import numpy as np
import pytest
import torch as th
from pandas import read_csv
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    EvalCallback,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import threadpool_info

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.a3c.supervisor import MAX_STEPS_AHEAD
from sb3_a2c_variants.common.system import usable_cores
from tests.a3c.toys import Calls, Scripted, weights
from tests.toy_envs import diaries


@pytest.mark.parametrize("n_workers", [2, 5])
def test_callbacks_run_in_the_callers_thread_as_often_as_in_a2c(n_workers):
    threads, expected = set(), Calls()
    calls = Calls(lambda callback: threads.add(threading.current_thread()))
    A2CVariant("MlpPolicy", make_vec_env(Scripted, 5)).learn(1000, expected)
    with A3C("MlpPolicy", make_vec_env(Scripted, 5), n_workers=n_workers) as model:
        model.learn(1000, calls, progress_bar=True)
    assert calls.events[: len(expected.events)] == expected.events
    assert calls.n_calls == model.num_timesteps // 5 < 205 and threads == {threading.current_thread()}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_one_workers_locals_and_buffer_are_those_of_a2c(env_id):
    def seen_by(algorithm, **settings):
        seen = []
        names = ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones")
        tables = ("observations", "actions", "rewards", "advantages", "returns", "episode_starts")
        callback = Calls(
            lambda c: seen.append([th.tensor(np.asarray(c.locals[name])) for name in names]),
            lambda c: seen.append([th.tensor(getattr(c.model.rollout_buffer, name)) for name in tables]),
        )
        env = make_vec_env(env_id, 2, env_kwargs={"max_episode_steps": 7})
        algorithm("MlpPolicy", env, seed=0, **settings).learn(60, callback)
        return seen

    th.testing.assert_close(seen_by(A3C, n_workers=1), seen_by(A2CVariant))


def test_the_policy_stands_still_under_a_callback_and_workers_stay_near():
    envs, leads, snapshots = [Scripted(), Scripted()], [], set()

    def look_twice(callback):
        before = weights(callback.model)
        if callback.n_calls % 300 == 1:
            time.sleep(0.1)
        assert np.array_equal(weights(callback.model), before)
        snapshots.add(before.tobytes())
        leads.append(sum(env.steps for env in envs) - callback.num_timesteps)

    with A3C("MlpPolicy", [lambda env=env: env for env in envs]) as model:
        model.learn(3000, Calls(look_twice))
    assert 0 < max(leads) <= 2 * MAX_STEPS_AHEAD and len(snapshots) > 3


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_the_best_model_is_the_one_that_was_evaluated_and_that_the_stop_leaves(backend, tmp_path):
    stop = StopTrainingOnRewardThreshold(100)
    evaluation = EvalCallback(
        make_vec_env("CartPole-v1"), stop, eval_freq=500, best_model_save_path=tmp_path, verbose=0
    )
    with A3C("MlpPolicy", "CartPole-v1", n_workers=2, backend=backend, seed=0) as model:
        evaluated, predict = set(), model.predict
        evaluation._log_success_callback = lambda *_: evaluated.add((model.num_timesteps, weights(model).tobytes()))
        model.learn(500_000, [evaluation, CheckpointCallback(500, tmp_path)])
    best = A3C.load(tmp_path / "best_model")
    assert np.array_equal(weights(best), weights(model)) and max(evaluated)[1] == weights(best).tobytes()
    assert len(evaluated) == len(list(tmp_path.glob("rl_model_*"))) == model.num_timesteps // 1000 < 500
    assert predict(np.zeros(4))[0] in (0, 1)


def test_stop_on_max_episodes():
    stop = StopTrainingOnMaxEpisodes(3)
    with A3C("MlpPolicy", Scripted, n_workers=2) as model:
        assert 60 <= model.learn(10_000, stop).num_timesteps <= 70 and stop.n_episodes == 6


def test_hyperparameters_reach_the_workers():
    frozen = []

    def freeze_then_look(callback):
        if callback.n_calls == 1:
            callback.model.learning_rate, callback.model.ent_coef = 0, "linear(0.25, 0.25)"
        if callback.num_timesteps == 2000:
            frozen.append(weights(callback.model))

    with A3C("MlpPolicy", lambda: Scripted(delay=1e-4), n_workers=2) as model:
        model.learn(4000, Calls(freeze_then_look))
    assert np.array_equal(frozen[0], weights(model)) and model.logger.name_to_value["train/ent_coef"] == 0.25


def test_a_callback_restarts_the_entropy_tuner():
    def restart(callback):
        if callback.n_calls == 20:
            callback.model.ent_coef = "auto_100"

    with A3C("MlpPolicy", lambda: Scripted(delay=1e-4), n_workers=3, ent_coef="auto_0.0001") as model:
        model.learn(1500, Calls(restart))
    assert model.learner.tuner.integral > 0.5  # It falls from 3 after the restart, and from 0 without one.


def test_a_callback_sets_lr_schedule_and_switches_normalization_off():
    frozen = []

    def freeze_then_look(callback):
        if callback.n_calls == 1:
            callback.model.lr_schedule, env.norm_obs, env.training = lambda _: 0.0, False, False
        if callback.num_timesteps == 2000:
            frozen.extend([weights(callback.model), env.obs_rms.count])
        offsets.append(callback.locals["new_obs"][0, 0])

    env, offsets = VecNormalize(make_vec_env(lambda: Scripted(delay=1e-4, offset=7), 2)), []
    with A3C("MlpPolicy", env) as model:
        model.learn(3000, Calls(freeze_then_look))
    assert np.array_equal(frozen[0], weights(model)) and frozen[1] == env.obs_rms.count
    assert offsets[0] < 1 and offsets[-1] == 7


def test_weights_that_a_callback_loads_at_the_start_are_trained_on():
    callback = Calls()
    with A3C("MlpPolicy", Scripted, learning_rate=0) as model:
        callback._on_training_start = lambda: model.policy.load_from_vector(np.full_like(weights(model), 0.25))
        model.learn(100, callback)
    assert set(weights(model)) == {0.25} and model.policy.optimizer.state_dict()["state"][0]["step"] == model._n_updates


def test_dict_observations_and_full_episodes_are_shown_whole():
    steps, rows = [], []
    callback = Calls(
        lambda c: steps.append({key: len(part) for key, part in c.locals["obs_tensor"].items()}),
        lambda c: rows.append(c.model.rollout_buffer.observations["z"].shape[:2]),
    )
    with A3C("MultiInputPolicy", diaries(3, observations="dict"), n_workers=2, full_episodes=True) as model:
        model.learn(600, callback)
    assert steps == [dict.fromkeys(model.observation_space, 3)] * (model.num_timesteps // 3)
    ends = [step for event, step in callback.events if event == "end"]
    assert len(rows) > 3 and rows == [(size // 3, 3) for size in np.diff([0, *ends])]


@pytest.mark.parametrize("env", [Scripted, make_vec_env(Scripted, 2)])
def test_evaluating_on_the_training_environments_is_refused_only_while_they_train(env):
    callback, lengths = Calls(), []
    with A3C("MlpPolicy", env) as model:
        with pytest.raises(RuntimeError, match="Make another one to evaluate on"):
            model.learn(100, EvalCallback(model.get_env(), eval_freq=1))
        callback._on_training_end = lambda: lengths.append(len(model.get_env().reset()))
        assert model.learn(100, callback).n_envs == lengths[0]


@pytest.mark.parametrize(
    "callback",
    [
        Calls(on_step=lambda c: c.locals["rewards"].__iadd__(1)),
        Calls(on_rollout_end=lambda c: c.model.rollout_buffer.advantages.__setitem__(0, 1)),
        Calls(on_rollout_end=lambda c: setattr(c.locals["rollout_buffer"], "returns", 0)),
        Calls(on_rollout_end=lambda c: c.model.rollout_buffer.compute_returns_and_advantage(None, None)),
    ],
)
def test_editing_a_rollout_points_to_the_buffer_class(callback):
    with (
        A3C("MlpPolicy", Scripted) as model,
        pytest.raises((RuntimeError, AttributeError), match="rollout_buffer_class"),
    ):
        model.learn(200, callback)


def test_a_subclass_whose_train_would_be_skipped_is_refused():
    class Own(A3C):
        def train(self):
            pass

    with pytest.raises(TypeError, match=r"would not call this class's train\(\)"):
        Own("MlpPolicy", Scripted)


@pytest.mark.parametrize("make_callback", [lambda: None, Calls])
def test_logs_come_as_often_as_in_a2c_with_its_keys(make_callback, tmp_path):
    logs = []
    for algorithm in (A2CVariant, A3C):
        model = algorithm("MlpPolicy", make_vec_env(Scripted, 2), learning_rate="lin_0.001")
        model.set_logger(configure(str(tmp_path / algorithm.__name__), ["csv"]))
        model.learn(2000, make_callback(), log_interval=20)
        logs.append(read_csv(tmp_path / algorithm.__name__ / "progress.csv"))
    expected, actual = logs
    own = {"a3c/staleness_mean", "a3c/staleness_max", "a3c/share_worker_0", "a3c/share_worker_1"}
    assert set(actual) == set(expected) | own
    assert list(actual["time/total_timesteps"]) == list(expected["time/total_timesteps"])
    assert actual["train/learning_rate"].iloc[-1] < 3e-4 < actual["train/learning_rate"].iloc[0]


def test_a_callbacks_own_dumps_have_all_the_keys(tmp_path):
    with A3C("MlpPolicy", Scripted, n_workers=2) as model:
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(1000, LogEveryNTimesteps(20), log_interval=None)
    logs = read_csv(tmp_path / "progress.csv")
    assert len(logs) == 50 and logs[["train/value_loss", "a3c/staleness_mean"]].notna().all(axis=None)


def test_threads_are_limited_during_learn_and_restored():
    def limits():
        return th.get_num_threads(), [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    seen = []

    class Reporting(Scripted):
        def reset(self, **kwargs):
            seen.append(limits())
            return super().reset(**kwargs)

    with A3C("MlpPolicy", Reporting, n_workers=usable_cores()) as model:
        model.learn(20)
        earlier = th.get_num_threads()
        th.set_num_threads(3)
        before = limits()
        model.learn(20)
        assert limits() == before
        th.set_num_threads(earlier)
    assert {threads for torch, blas in seen for threads in (torch, *blas)} == {1}
