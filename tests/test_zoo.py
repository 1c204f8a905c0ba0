"""The real RL Zoo, end to end. It patches Gymnasium when imported, so it runs in a process of its own."""

import contextlib
import io
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import yaml
from stable_baselines3.common.monitor import load_results

import sb3_a2c_variants

pytestmark = [
    pytest.mark.skipif(find_spec("rl_zoo3") is None, reason="needs the zoo extra"),
    pytest.mark.filterwarnings("ignore:The model was trained under VecNormalize"),
]
ALGORITHMS = {"a2c_variant": "A2CVariant", "a3c": "A3C"}
both_algorithms = pytest.mark.parametrize("algo", ALGORITHMS)

SETTINGS = """
default:
  policy: MlpPolicy
  n_envs: 2
  n_timesteps: 1200
  normalize: true
  n_steps: 50
  bootstrap_steps: 40
  learning_rate: cosine(0.002, 0.001)
  critic_learning_rate: lin_0.003
  ent_coef: auto
  target_entropy: linear(0.6, 0.1)
"""


class OneDoor(gym.Env):
    """One action of five is allowed, and the observation does not say which."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = self.np_random.integers(5)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action == self.door
        return self.reset()[0], 1.0, False, False, {}

    def action_masks(self):
        return np.arange(5) == self.door


class DivergesOnce(OneDoor):
    """The first step taken in a folder pays NaN."""

    def step(self, action):
        first = not (mark := Path("diverged")).exists()
        mark.touch()
        return self.reset()[0], np.nan if first else 1.0, False, False, {}


class Drifts(OneDoor):
    """Observations grow for ever, and so do their statistics."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, False, False, {}


def first_observation_replayed(folder, command):
    with patch.object(sb3_a2c_variants.A2CVariant, "predict", autospec=True, return_value=([0], None)) as predict:
        run_in(folder, command)
    return predict.call_args_list[0].args[1]


def run_in(folder, command):
    from sb3_a2c_variants.zoo import main

    for env in (OneDoor, DivergesOnce, Drifts):
        if f"{env.__name__}-v0" not in gym.registry:
            gym.register(f"{env.__name__}-v0", env, max_episode_steps=10)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        main([*command.split(), "--num-threads", "1"])
    return output.getvalue()


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.fixture
def zoo(process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours.yml").write_text(SETTINGS)
    return lambda command: process.submit(run_in, tmp_path, command).result(timeout=120)


def load(algo, env, run=1):
    return getattr(sb3_a2c_variants, ALGORITHMS[algo]).load(f"logs/{algo}/{env}_{run}/{env}.zip")


def mean_reward(output):
    return float(re.search(r"Mean reward: (\S+)", output)[1])


@both_algorithms
def test_learns_evaluates_and_replays_on_the_zoos_a2c_settings(zoo, algo):
    zoo(f"train --algo {algo} --env CartPole-v1 -n 40000 --eval-freq 10000 --seed 0 --verbose 0")
    assert load(algo, "CartPole-v1").n_envs == 8
    evaluations = np.load(f"logs/{algo}/CartPole-v1_1/evaluations.npz")
    np.testing.assert_allclose(evaluations["timesteps"], [10_000, 20_000, 30_000, 40_000], atol=500)
    # Random play scores 22.
    assert mean_reward(zoo(f"enjoy --algo {algo} --env CartPole-v1 -f logs --load-best --no-render -n 1500")) > 60


@both_algorithms
def test_auto_learns_replays_and_trains_on(zoo, algo):
    train = f"train --algo {algo} --env CartPole-v1 --preset auto --eval-freq -1 --seed 0 --verbose 0"
    zoo(f"{train} -n 12000")
    assert mean_reward(zoo(f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render -n 1500")) > 100
    zoo(f"{train} -n 500 -i logs/{algo}/CartPole-v1_1/CartPole-v1.zip")
    assert load(algo, "CartPole-v1", 2).natural_gradient


@both_algorithms
def test_trains_on_with_the_zoos_normalisation_noise_and_schedule(zoo, algo):
    train = f"train --algo {algo} --env Pendulum-v1 -n 1920 --eval-freq -1 --seed 0"
    zoo(train)
    zoo(f"{train} -i logs/{algo}/Pendulum-v1_1/Pendulum-v1.zip -params learning_rate:0.0")
    first, second = load(algo, "Pendulum-v1"), load(algo, "Pendulum-v1", 2)
    assert first.use_sde and first.n_steps == 8 and first.lr_schedule(0.5) == pytest.approx(3.5e-4)
    np.testing.assert_array_equal(second.policy.parameters_to_vector(), first.policy.parameters_to_vector())
    assert -2000 < mean_reward(zoo(f"enjoy --algo {algo} --env Pendulum-v1 -f logs --no-render -n 200")) < 0


@both_algorithms
def test_a_users_file_sets_our_arguments(zoo, algo):
    zoo(f"train --algo {algo} --env CartPole-v1 --conf-file ours.yml --eval-freq 600 --save-freq 600")
    model = load(algo, "CartPole-v1")
    assert model.bootstrap_steps == 40
    assert model.lr_schedule(0.75) == pytest.approx(0.001 + 0.001 * (1 + np.cos(np.pi / 4)) / 2)
    assert mean_reward(zoo(f"enjoy --algo {algo} --env CartPole-v1 -f logs --load-last-checkpoint --no-render")) > 8


@both_algorithms
def test_tunes_and_trains_with_a_stored_trial(zoo, algo):
    optuna = pytest.importorskip("optuna")
    train = f"train --algo {algo} --env CartPole-v1 --conf-file ours.yml --storage sqlite:///study.db --study-name s"
    zoo(f"{train} -optimize --n-trials 2 --n-evaluations 2 --no-optim-plots --seed 0")
    trials = optuna.load_study(study_name="s", storage="sqlite:///study.db").trials
    assert [trial.value > 8 for trial in trials] == [True, True]
    assert trials[1].params["ent_coef"] == "auto"
    assert min(trials[1].distributions["n_steps"].choices) == 64
    zoo(f"{train} --trial-id 1 --eval-freq -1")
    model = load(algo, "CartPole-v1", 2)
    assert (model.gamma, model.bootstrap_steps) == (1 - trials[1].params["one_minus_gamma"], 40)


@both_algorithms
def test_a_trial_that_diverges_does_not_end_the_search(zoo, algo):
    output = zoo(f"train --algo {algo} --env DivergesOnce-v0 -n 100 -optimize --n-trials 2 --no-optim-plots --seed 0")
    [report] = Path("logs", algo).glob("*.csv")
    assert pd.read_csv(report)["state"].tolist() == ["PRUNED", "COMPLETE"], output


@both_algorithms
def test_evaluation_and_replay_keep_to_action_masks(zoo, algo):
    zoo(f"train --algo {algo} --env OneDoor-v0 -n 200 --eval-freq 100 -params use_masking:True")
    assert (np.load(f"logs/{algo}/OneDoor-v0_1/evaluations.npz")["results"] == 10).all()
    assert mean_reward(zoo(f"enjoy --algo {algo} --env OneDoor-v0 -f logs --no-render -n 50")) == 10


def test_an_earlier_model_is_replayed_with_the_statistics_of_its_own_time(zoo, process, tmp_path):
    zoo("train --algo a2c_variant --env Drifts-v0 --conf-file ours.yml --eval-freq -1 --save-freq 200")
    command = "enjoy --algo a2c_variant --env Drifts-v0 -f logs --load-checkpoint 200 --no-render -n 1"
    seen = process.submit(first_observation_replayed, tmp_path, command).result(timeout=120)
    then = sb3_a2c_variants.A2CVariant.load("logs/a2c_variant/Drifts-v0_1/rl_model_200_steps.zip")
    expected, at_the_end = (
        model.get_vec_normalize_env().normalize_obs(np.zeros((1, 1)))
        for model in (then, load("a2c_variant", "Drifts-v0"))
    )
    assert seen == expected != at_the_end


def test_a3c_processes_write_the_zoos_episode_files(zoo):
    zoo("train --algo a3c --env CartPole-v1 --conf-file ours.yml --eval-freq 600 -params backend:'process' n_workers:1")
    episodes = load_results("logs/a3c/CartPole-v1_1")
    assert episodes["r"].tolist() == episodes["l"].tolist()
    assert sorted(episodes["r"]) == sorted(episode["r"] for episode in load("a3c", "CartPole-v1").ep_info_buffer)
    assert episodes["l"].sum() > 600


def test_a_mistyped_setting_is_named(zoo):
    with pytest.raises((TypeError, ValueError), match="bootstrap_step"):
        zoo("train --algo a2c_variant --env CartPole-v1 -params bootstrap_step:3")


def test_the_command_leaves_the_zoos_own_algorithms_alone(tmp_path):
    command = "-m sb3_a2c_variants.zoo train --algo ppo --env CartPole-v1 -n 1 --eval-freq -1"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True, capture_output=True, timeout=120)
    config = (tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1/config.yml").read_text()
    assert yaml.unsafe_load(config)["clip_range"].startswith("lin_")
