"""What a resumed run does with the best model, the scores and the TensorBoard folder of its earlier part."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

from sb3_a2c_variants import A2CVariant
from tests.long_runs import cartpoles, small_model


def scoring(score, folder, episodes=1):
    """An evaluation at every 15 steps, which always finds ``score``."""
    env = Monitor(TransformReward(gym.make("CartPole-v1", max_episode_steps=1), lambda _: score))
    paths = {"best_model_save_path": folder, "log_path": folder}
    return EvalCallback(env, eval_freq=5, n_eval_episodes=episodes, verbose=0, **paths)


def step_of_the_best(folder):
    return A2CVariant.load(folder / "best_model.zip").num_timesteps


@pytest.mark.parametrize("way", ["load", "load_checkpoint"])
@pytest.mark.parametrize(("later_score", "best_step"), [(4, 45), (6, 60)])
def test_only_a_better_model_replaces_the_best_even_if_that_is_newer_than_the_checkpoint(
    tmp_path, way, later_score, best_step
):
    model = small_model().learn(30, scoring(1, tmp_path))
    model.save_checkpoint(tmp_path / "run")
    model.learn(15, scoring(5, tmp_path), reset_num_timesteps=False)

    resumed = getattr(A2CVariant, way)(tmp_path / "run", cartpoles())
    resumed.learn(15, reset_num_timesteps=False).learn(15, scoring(later_score, tmp_path), reset_num_timesteps=False)
    assert step_of_the_best(tmp_path) == best_step
    assert np.load(tmp_path / "evaluations.npz")["results"].ravel().tolist() == [1, 1, 5, later_score]


def test_scores_from_after_the_checkpoint_are_not_there_twice(tmp_path):
    model = small_model().learn(15, evaluation := scoring(1, tmp_path))
    model.save_checkpoint(tmp_path / "run")
    model.learn(30, evaluation, reset_num_timesteps=False)
    A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()).learn(30, scoring(1, tmp_path), reset_num_timesteps=False)
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [15, 30, 45]


def test_what_cannot_be_taken_up_is_kept_beside(tmp_path):
    small_model(algorithm=A2C).learn(15, scoring(9, tmp_path, episodes=2)).save(tmp_path / "stock")
    A2CVariant.load(tmp_path / "stock", cartpoles()).learn(15, scoring(1, tmp_path), reset_num_timesteps=False)
    assert A2C.load(tmp_path / "best_model_before_15.zip").num_timesteps == 15
    assert np.load(tmp_path / "evaluations_before_15.npz")["results"].tolist() == [[9, 9]]


def test_a_new_run_starts_its_own_best(tmp_path):
    small_model().learn(15).learn(30, scoring(5, tmp_path), reset_num_timesteps=False)
    small_model().learn(15, scoring(1, tmp_path), reset_num_timesteps=False)
    assert step_of_the_best(tmp_path) == 15


def test_each_run_goes_on_in_its_own_tensorboard_folder(tmp_path):
    first, second = (small_model(tensorboard_log=tmp_path).learn(15, reset_num_timesteps=False) for _ in range(2))
    first.save_checkpoint(tmp_path / "run")
    resumed = A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()).learn(15, reset_num_timesteps=False)
    folders = [model.logger.dir for model in (first, second, resumed)]
    assert folders == [str(tmp_path / name) for name in ("A2C_1", "A2C_2", "A2C_1")]
    assert resumed.learn(15).logger.dir == str(tmp_path / "A2C_3")


def test_a_later_stage_finds_its_own_best_and_keeps_the_earlier_one(tmp_path):
    small_model().learn(15, scoring(5, tmp_path)).learn(15, scoring(1, tmp_path), reset_num_timesteps=False)
    assert step_of_the_best(tmp_path) == 30
    assert A2CVariant.load(tmp_path / "best_model_before_15.zip").num_timesteps == 15


@pytest.mark.parametrize("size", [0, 100])
def test_files_that_a_kill_has_cut_short_do_not_stop_the_resume(tmp_path, size):
    small_model().learn(15, scoring(5, tmp_path)).save_checkpoint(tmp_path / "run")
    for name in ("evaluations.npz", "best_model.zip"):
        os.truncate(tmp_path / name, size)
    A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()).learn(15, scoring(1, tmp_path), reset_num_timesteps=False)
    assert step_of_the_best(tmp_path) == 30 and np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [30]
