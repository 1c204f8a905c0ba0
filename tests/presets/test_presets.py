from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_a2c_variants import presets
from sb3_a2c_variants.common.documents import read_file
from sb3_a2c_variants.presets import load_preset, preset_names
from sb3_a2c_variants.schedules import as_schedule
from sb3_a2c_variants.study import StudyError, make_model
from sb3_a2c_variants.study.run.models import argument_defaults


def envs_of(name):
    return read_file(resources.files(presets) / f"{name}.yaml").get("envs", [])


@pytest.mark.parametrize(("name", "env"), [(name, env) for name in preset_names() for env in envs_of(name)])
@pytest.mark.filterwarnings("ignore")
def test_each_preset_builds_its_model(name, env):
    for prefix, simulator in (("Lunar", "Box2D"), ("HalfCheetah", "mujoco")):
        if env.startswith(prefix):
            pytest.importorskip(simulator)
    settings, model = load_preset(name, env), make_model(env, preset=name)
    assert model.n_envs == settings["n_envs"]
    assert (model.get_vec_normalize_env() is not None) == bool(settings.get("normalize"))


@pytest.mark.parametrize(
    ("name", "env"), [("continuous", "Pendulum-v1"), ("discrete", "CartPole-v1"), ("discrete", "FrozenLake-v1")]
)
def test_a_general_preset_trains_on_the_fast_engine(name, env):
    settings, model = load_preset(name, env), make_model(env, preset=name).learn(1)
    assert (model.engine_name, model.num_timesteps) == ("numba", settings["n_envs"] * settings["n_steps"])


def test_the_discrete_preset_learns_a_task_with_discrete_observations():
    lake = {"is_slippery": False}
    model = make_model("FrozenLake-v1", preset="discrete", env_kwargs=lake).learn(20_000)
    assert evaluate_policy(model, make_vec_env("FrozenLake-v1", env_kwargs=lake), 1)[0] == 1


def test_the_fast_preset_learns_acrobot():
    model = make_model("Acrobot-v1", preset="fast")
    model.learn(load_preset("fast", "Acrobot-v1")["steps"])
    score, _ = evaluate_policy(model, make_vec_env("Acrobot-v1", 10, seed=0), 10)
    assert score > -150  # an untrained policy scores -500; one long episode costs 40


@pytest.mark.skipif(find_spec("rl_zoo3") is None, reason="needs the zoo extra")
@pytest.mark.parametrize("algorithm", ["A2C", "PPO"])
def test_the_zoo_presets_are_the_zoos(algorithm):
    name = algorithm.lower()
    zoo = yaml.safe_load((Path(find_spec("rl_zoo3").origin).parent / "hyperparams" / f"{name}.yml").read_text())
    defaults = argument_defaults(algorithm) | {"n_envs": 1, "policy": "MlpPolicy", "algorithm": algorithm}

    def in_force(settings):
        return {
            key: as_schedule(value) if "lin_" in str(value) else value for key, value in (defaults | settings).items()
        }

    for env in envs_of(f"zoo-{name}"):
        theirs = dict(zoo[env.replace("Cheetah-v5", "Cheetah-v4")])
        theirs["steps"] = theirs.pop("n_timesteps")
        if "policy_kwargs" in theirs:  # the Zoo's are Python source
            theirs["policy_kwargs"] = eval(theirs["policy_kwargs"].replace("nn.ReLU", "'ReLU'"))
        assert in_force(load_preset(f"zoo-{name}", env)) == in_force(theirs)


def test_own_settings_win_over_the_presets():
    model = make_model("Pendulum-v1", preset="zoo-a2c", gamma=0.5, policy_kwargs={"activation_fn": "nn.ELU"})
    assert (model.gamma, model.env.gamma, model.n_steps) == (0.5, 0.5, 8)
    assert (model.policy.activation_fn, model.policy.log_std_init) == (torch.nn.ELU, -2)


def test_a_preset_without_envs_suits_any(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: {n_steps: 3}")
    assert load_preset("mine.yaml", "Any-v0", tmp_path) == {"n_steps": 3}


def test_a_preset_is_not_guessed_for_another_environment():
    with pytest.raises(StudyError, match="no settings for Taxi-v4, only for CartPole-v1"):
        load_preset("zoo-a2c", "Taxi-v4")
