"""Recurrent policies against a reference that steps sb3-contrib's own policy methods."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.engines.torch.episodes import cut_into_pieces
from tests.reference import assert_trains_as_the_reference
from tests.stock import Hooks, weights_of
from tests.toy_envs import IMAGE, UNIT_BOX, Cue, copies, diaries

LAYOUTS = {
    "own_lstm": {},
    "shared_lstm": {"shared_lstm": True, "enable_critic_lstm": False},
    "no_memory": {"enable_critic_lstm": False},
}
VARIANTS = {
    "stock": {},
    "no_stop_gradient": {"stop_gradient": False, "bootstrap_steps": 2, "gae_lambda": 0.8, "ent_coef": 0.1},
    "full_episodes": {"full_episodes": True, "stop_gradient": False, "baseline": False},
    "masks_and_critic_rate": {"use_masking": True, "ent_coef": 0.1, "critic_learning_rate": 0.004},
}
SMALL = {"lstm_hidden_size": 6}


def assert_right(env, policy="MlpLstmPolicy", policy_kwargs=(), **settings):
    return assert_trains_as_the_reference(env, policy, steps=20, policy_kwargs=SMALL | dict(policy_kwargs), **settings)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_critic_layout_and_variant(variant, layout, layers):
    env = diaries(time_limit=4, end_chance=0.15)
    assert_right(env, policy_kwargs=LAYOUTS[layout] | {"n_lstm_layers": layers}, **VARIANTS[variant])


@pytest.mark.parametrize("options", [{}, {"n_lstm_layers": 2}, {"lstm_kwargs": {"bias": False}}], ids=str)
def test_a_large_lstm_on_short_rollouts(options):
    assert_right(diaries(time_limit=4), policy_kwargs={"lstm_hidden_size": 100} | options, stop_gradient=False)


@pytest.mark.parametrize("layout", ["own_lstm", "shared_lstm"])
def test_long_rollouts_with_episodes_of_very_different_lengths(layout):
    env = diaries(4)
    for each, limit in zip(env.envs, [None, 11, 3, 1], strict=True):
        each.unwrapped.time_limit, each.unwrapped.end_chance = limit, 0.01
    settings = {"policy_kwargs": SMALL | LAYOUTS[layout], "n_steps": 40, "stop_gradient": False}
    model = assert_trains_as_the_reference(env, "MlpLstmPolicy", steps=80, **settings)
    assert len(cut_into_pieces(model.rollout_buffer.episode_starts, None).blocks) > 2


def test_memory_is_carried_across_many_rollouts():
    assert_right(diaries(2, time_limit=17, end_chance=0), n_steps=3, stop_gradient=False)


@pytest.mark.parametrize("actions", ["multi_discrete", "multi_binary", "box", "gsde"])
def test_each_action_space(actions):
    env = diaries(actions="box" if actions == "gsde" else actions)
    assert_right(env, use_sde=actions == "gsde", use_masking="multi" in actions, ent_coef=0.1)


@pytest.mark.parametrize(
    ("policy", "observations"),
    [
        ("MlpLstmPolicy", "discrete"),
        ("MlpLstmPolicy", spaces.MultiDiscrete([3, 2])),
        ("MultiInputLstmPolicy", "dict"),
        ("MultiInputLstmPolicy", spaces.Dict(cell=spaces.MultiDiscrete([3, 2]), vector=UNIT_BOX)),
        ("CnnLstmPolicy", IMAGE),
        ("MultiInputLstmPolicy", spaces.Dict(image=IMAGE, vector=UNIT_BOX)),
    ],
)
def test_each_policy(policy, observations):
    policy_kwargs = {"share_features_extractor": False, "optimizer_class": th.optim.SGD}
    env = diaries(2, observations=observations)
    assert_right(env, policy, policy_kwargs, stop_gradient=False, learning_rate=0.01, critic_learning_rate=0.03)


def test_a_hook_on_the_lstm_is_honoured():
    def triple_the_inputs(policy):
        for module in (policy.lstm_actor, policy.lstm_critic):
            module.register_forward_pre_hook(lambda _, inputs: (3 * inputs[0], inputs[1]))

    assert_right(diaries(), policy_kwargs={"n_lstm_layers": 2}, prepare=triple_the_inputs, stop_gradient=False)


def test_a_hook_on_the_lstms_output_is_honoured():
    def triple_the_output(policy):
        for module in (policy.lstm_actor, policy.lstm_critic):
            module.register_forward_hook(lambda _, inputs, outputs: (3 * outputs[0], outputs[1]))

    assert_right(diaries(), policy_kwargs={"lstm_hidden_size": 100}, prepare=triple_the_output, stop_gradient=False)


def test_a_stop_in_mid_rollout_loses_no_memory():
    whole, stopped = (A2CVariant("MlpLstmPolicy", diaries(), policy_kwargs=SMALL, seed=0) for _ in range(2))
    whole.learn(60)
    stopped.learn(60, Hooks(step=lambda self: self.num_timesteps < 21))
    stopped.learn(39, reset_num_timesteps=False)
    assert th.equal(weights_of(whole), weights_of(stopped))


@pytest.mark.parametrize("actions", ["discrete", UNIT_BOX], ids=str)
def test_predict_is_that_of_sb3_contrib(actions):
    env = diaries(actions=actions)
    model = A2CVariant("MlpLstmPolicy", env, policy_kwargs=SMALL | {"n_lstm_layers": 2}, seed=0).learn(60)
    observations, starts, ours, theirs = env.reset(), None, None, None
    for _ in range(10):
        our_actions, ours = model.predict(observations, ours, starts, deterministic=True)
        their_actions, theirs = model.policy.predict(observations, theirs, starts, deterministic=True)
        np.testing.assert_allclose(our_actions, their_actions, atol=1e-6)
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
        observations, _, starts, _ = env.step(our_actions)
    assert isinstance(ours, tuple)
    assert model.predict(observations[0])[0].shape == env.action_space.shape


def test_a_state_of_other_environments_is_refused():
    model = A2CVariant("MlpLstmPolicy", diaries(), policy_kwargs=SMALL)
    observations = model.env.reset()
    with pytest.raises(ValueError, match="state has shape"):
        model.predict(observations, model.predict(observations[0])[1])


def test_a_task_that_needs_memory_is_solved_only_with_it():
    def score(policy, **policy_kwargs):
        model = A2CVariant(
            policy, copies(Cue, 16), 0.002, ent_coef=0.02, n_steps=8, policy_kwargs=policy_kwargs, seed=0
        )
        env = copies(Cue, 20)
        env.seed(0)
        return evaluate_policy(model.learn(24_000), env, 200)[0]

    assert score("MlpLstmPolicy", lstm_hidden_size=16) == 1
    assert score("MlpPolicy") < 0.6


def test_what_cannot_run_a_recurrent_policy_is_refused():
    class OwnForward(RecurrentActorCriticPolicy):
        def forward(self, *arguments):
            return super().forward(*arguments)

    with pytest.raises(ValueError, match=r"engine='numba'.*RecurrentActorCriticPolicy"):
        A2CVariant("MlpLstmPolicy", diaries(), engine="numba")
    with pytest.raises(ValueError, match=r"its own forward\(\)"):
        A2CVariant(OwnForward, diaries())


@pytest.mark.parametrize("option", [{"bidirectional": True}, {"batch_first": True}, {"proj_size": 3}], ids=str)
def test_lstm_options_that_sb3_contrib_cannot_run_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        A2CVariant("MlpLstmPolicy", diaries(), policy_kwargs=SMALL | {"lstm_kwargs": option})
