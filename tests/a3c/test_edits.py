"""What is set on the policy or on an environment reaches the workers' copies, and stays set."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_a2c_variants import A3C
from tests.a3c.toys import Calls, Scripted

LONG = 50_000


class Scaled(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
        self.scale = 1.0

    def forward(self, observations):
        return observations * self.scale


def until_level(level, edit):
    def on_step(callback):
        if callback.n_calls == 7:
            edit(callback)
        return callback.locals["infos"][0]["level"] != level

    return Calls(on_step)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_attribute_that_a_callback_sets_on_a_module_reaches_the_workers(backend):
    def blind(callback):
        callback.model.policy.features_extractor.scale = 0.0
        return callback.locals["values"].item() != 0

    settings = {"learning_rate": 0.0, "policy_kwargs": {"features_extractor_class": Scaled}}
    with A3C("MlpPolicy", Scripted, n_workers=1, backend=backend, **settings) as model:
        assert 1 < model.learn(LONG, Calls(blind)).num_timesteps < LONG


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_attribute_that_a_callback_sets_on_the_original_reaches_its_copies(backend):
    env = Scripted() if backend == "thread" else make_vec_env(Scripted, 2)
    original = env if backend == "thread" else env.envs[0].unwrapped
    with A3C("MlpPolicy", env, n_workers=1, backend=backend) as model:
        assert model.learn(LONG, until_level(3, lambda _: original.set_level(3))).num_timesteps < LONG
        original.level = 0
        assert set(model.learn(10).env.get_attr("level")) == {0}
    assert "step" not in vars(env if backend == "thread" else env.envs[0])


def test_edits_at_the_start_and_in_nested_settings_count():
    class Starting(Calls):
        def _on_training_start(self):
            env.level, env.task.goals["x"] = 5, [1, 2]

    env = Scripted()
    env.task = SimpleNamespace(goals={"x": 0})
    with A3C("MlpPolicy", env, n_workers=2) as model:
        model.learn(10, Starting())
        assert model.env.get_attr("level") == [5, 5]
        assert model.env.get_attr("task") == [SimpleNamespace(goals={"x": [1, 2]})] * 2


def test_evaluating_on_the_original_does_not_disturb_the_workers_episodes():
    def evaluate_and_promote(callback):
        env.unwrapped.offset = 2.0
        evaluate_policy(callback.model, env, 1)
        env.unwrapped.level = 3

    env = Monitor(Scripted())
    with A3C("MlpPolicy", env, n_workers=1) as model:
        model.learn(LONG, until_level(3, evaluate_and_promote))
        assert model.env.get_attr("offset") == [2] and model.env.get_attr("steps")[0] >= model.num_timesteps
        assert model.num_timesteps < LONG and set(model.env.env_method("get_episode_lengths")[0]) == {10}


def test_what_env_method_has_set_outlasts_an_evaluation_but_not_a_later_edit():
    env = Monitor(Scripted())
    with A3C("MlpPolicy", env, n_workers=2) as model:
        model.learn(10).env.env_method("set_level", 3, indices=1)
        evaluate_policy(model, env, 1)
        assert model.learn(10).env.get_attr("level") == [0, 3]
        env.unwrapped.level = 4
        assert model.learn(10).env.get_attr("level") == [4, 4]


@pytest.mark.parametrize("name", ["gamma", "gae_lambda"])
def test_a_callback_may_change_how_returns_are_computed(name):
    def returns_are_one_step(callback):
        setattr(callback.model, name, 0.0)
        buffer = callback.model.rollout_buffer
        expected = buffer.rewards[:-1] + callback.model.gamma * buffer.values[1:]
        found.append(np.allclose(buffer.returns[:-1], expected, atol=1e-5))

    found = []
    with A3C("MlpPolicy", Scripted, n_workers=1) as model:
        model.learn(600, Calls(on_rollout_end=returns_are_one_step))
        assert not all(found[:5]) and all(found[-5:])
        assert getattr(model.learn(10).rollout_buffer, name) == 0


@pytest.mark.parametrize("kind", [CartPoleEnv, Scripted])
def test_a_patched_environment_class_is_named_for_processes(monkeypatch, kind):
    step = kind.step
    monkeypatch.setattr(kind, "step", lambda self, action: step(self, 0))
    refusal = pytest.raises(TypeError, match=rf"{kind.__name__}\.step")
    with A3C("MlpPolicy", kind(), n_workers=1, backend="process") as model, refusal:
        model.learn(10)
