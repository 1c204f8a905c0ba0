"""These fail when SB3 renames an attribute or a method that this package stands in for."""

import pytest
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants import A2CVariant, buffer
from sb3_a2c_variants.a3c.patches import NOT_CALLED
from sb3_a2c_variants.compat.sb3 import BUFFER_SAMPLING, BYPASSED, BYPASSED_IF_RECURRENT, Forwarded, likeliest_actions
from sb3_a2c_variants.engines import selector
from tests.stock import assert_trains_as_stock


def test_stock_has_the_attributes_that_we_forward():
    forwarded = Forwarded.values_of(A2CVariant("MlpPolicy", "CartPole-v1"))
    assert len(forwarded) == 3 and forwarded.keys() <= vars(A2C("MlpPolicy", "CartPole-v1")).keys()


def test_stock_has_the_hooks_that_we_override():
    hooks = "_setup_model _setup_learn _setup_lr_schedule _wrap_env _excluded_save_params _update_learning_rate"
    assert all(hasattr(A2C, name) and name in vars(A2CVariant) for name in hooks.split())


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (A2C, NOT_CALLED),
        (ActorCriticPolicy, BYPASSED),
        (RecurrentActorCriticPolicy, BYPASSED_IF_RECURRENT),
        (RolloutBuffer, BUFFER_SAMPLING),
    ],
)
def test_stock_has_the_methods_that_a_fast_path_skips(kind, names):
    assert [name for name in names if not hasattr(kind, name)] == []


def test_steps_are_counted_as_in_stock():
    def counters(algorithm):
        model = algorithm("MlpPolicy", "CartPole-v1", stats_window_size=7).learn(10)
        state = vars(model.learn(5, reset_num_timesteps=False))
        return state["_num_timesteps_at_start"], state["_total_timesteps"], state["ep_info_buffer"].maxlen

    assert counters(A2CVariant) == counters(A2C) == (10, 15, 7)


def test_the_likeliest_actions_are_those_of_predict():
    model, observations = A2C("MlpPolicy", "CartPole-v1", seed=0), th.randn(50, 4)
    actions = model.predict(observations.numpy(), deterministic=True)[0]
    assert likeliest_actions(model.policy, observations).tolist() == actions.tolist()


def test_where_a_policys_method_has_gone_it_runs_its_own_code(monkeypatch):
    monkeypatch.setattr(selector, "BYPASSED", (*BYPASSED, "_renamed"))
    assert assert_trains_as_stock(calls=(30,))[0].engine_name == "torch"


def test_where_a_buffers_method_has_gone_the_batch_comes_from_get(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SAMPLING", ("get", "_renamed"))
    monkeypatch.setattr(buffer, "REPLACED", (*buffer.REPLACED, "_renamed"))
    batches, to_torch = [], RolloutBuffer.to_torch
    monkeypatch.setattr(buffer.VariantBuffer, "to_torch", lambda *args: batches.append(1) or to_torch(*args))
    assert_trains_as_stock(calls=(30,))
    assert batches
