"""``num_timesteps`` is what the weights have learnt from: in callbacks, in files and over resumes."""

from pathlib import Path

import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A3C
from sb3_a2c_variants.checkpoint import AutoCheckpoint, list_checkpoints
from tests.a3c.toys import Calls, ConstantTarget, Scripted, weights

pytestmark = pytest.mark.filterwarnings("ignore:New episodes begin", "ignore:The model was trained under VecNormalize")


def updates_in_weights(model):
    """Under `counting`, each update adds 2**-8 to the critic's bias."""
    return round(model.policy.value_net.bias.item() * 2**8)


def counting(env, **settings):
    policy_kwargs = {"net_arch": [], "optimizer_class": th.optim.SGD}
    exact = {"rollout_buffer_class": ConstantTarget, "max_grad_norm": float("inf"), "learning_rate": 2**-8}
    return A3C("MlpPolicy", env, policy_kwargs=policy_kwargs, **exact, **settings)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_each_rollout_starts_on_the_weights_and_statistics_of_its_step(backend):
    env, seen, callback = VecNormalize(make_vec_env(Scripted, 4)), [], Calls()
    with counting(env, n_workers=2, backend=backend) as model:
        callback._on_rollout_start = lambda: seen.append(
            (model.num_timesteps, 10 * updates_in_weights(model), round(env.ret_rms.count))
        )
        model.learn(2000, callback)
    assert seen[:100] == [(step, step, step) for step in range(0, 2000, 20)]


def test_resumes_add_no_steps(tmp_path):
    model = counting(make_vec_env(Scripted, 8), n_workers=4)
    for _ in range(4):
        start = model.num_timesteps
        with model:
            model.learn(1600 - start, AutoCheckpoint(tmp_path, every_steps=200, keep=99), reset_num_timesteps=False)
        assert 1600 <= 10 * updates_in_weights(model) == model.num_timesteps < 1640
        first, *later = (path for step, path in list_checkpoints(tmp_path).items() if step > start)
        for path in later:  # As if the run had been killed after its first checkpoint.
            path.unlink()
        model = A3C.load_checkpoint(first, make_vec_env(Scripted, 8))


@pytest.mark.parametrize("settings", [{}, {"full_episodes": True}], ids=["uneven shares", "full episodes"])
def test_a_file_saved_at_any_step_counts_what_it_has_learnt_from(settings, tmp_path):
    with A3C("MlpPolicy", VecNormalize(make_vec_env(Scripted, 3)), n_workers=2, **settings) as model:
        model.learn(400, CheckpointCallback(23, tmp_path))
    saved = {int(path.stem.split("_")[2]): A3C.load(path) for path in tmp_path.iterdir()}
    assert len(saved) >= 5
    for step, loaded in saved.items():
        assert loaded.num_timesteps == round(loaded.get_vec_normalize_env().ret_rms.count)
        assert loaded.num_timesteps == pytest.approx(step, abs=40)


def test_after_a_stop_only_the_stopped_rollout_is_not_learnt_from():
    with counting(make_vec_env(Scripted, 4), n_workers=2) as model:
        model.learn(10**6, Calls(lambda callback: callback.num_timesteps < 212))
    assert (model.num_timesteps, 10 * updates_in_weights(model)) == (212, 200)


def test_a_checkpoint_of_format_1_opens_and_trains_on():
    path = Path(__file__).parent / "format-1" / "checkpoint.zip"
    with A3C.load_checkpoint(path, VecNormalize(make_vec_env("CartPole-v1", 4))) as model:
        assert (model.n_workers, model.backend, model.vtrace, model.silence_warning) == (2, "thread", True, 30)
        assert (model.num_timesteps, model.learner.n_updates) == (210, 21)
        assert weights(model).astype(float).sum() == pytest.approx(-0.483378825)
        model.learn(100, reset_num_timesteps=False)
    assert 310 <= model.num_timesteps == 10 * model.learner.n_updates == round(model.env.ret_rms.count)
