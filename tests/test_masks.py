"""Action masks, with sb3-contrib's conventions."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.envs import (
    InvalidActionEnvDiscrete,
    InvalidActionEnvMultiBinary,
    InvalidActionEnvMultiDiscrete,
)
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy as stock_evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_a2c_variants import A2CVariant
from tests.reference import assert_trains_as_the_reference
from tests.stock import Hooks, weights_of
from tests.toy_envs import Bandit, Cue, Diary, copies, diaries


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
@pytest.mark.parametrize("variant", [{}, {"full_episodes": True}, {"stop_gradient": False}], ids=str)
def test_training_is_the_references_and_takes_only_allowed_actions(engine, actions, variant):
    assert_trains_as_the_reference(diaries(actions=actions), use_masking=True, ent_coef=0.3, engine=engine, **variant)


class Needle(Bandit):
    n_actions = 2000
    ALLOWED = (1, 700, 1999)

    def move(self, action):
        assert action in self.ALLOWED
        return super().move(action)

    def action_masks(self):
        return np.isin(np.arange(2000), self.ALLOWED)


@pytest.mark.parametrize("forbidden_logit", [0, 1e30])
def test_3_of_2000_actions(engine, forbidden_logit):
    settings = {"use_masking": True, "ent_coef": 0.01, "policy_kwargs": {"net_arch": []}, "seed": 0, "engine": engine}
    model, allowed = A2CVariant("MlpPolicy", copies(Needle, 2), 0.02, **settings), Needle().action_masks()
    bias = model.policy.action_net.bias
    bias.data[~allowed] = forbidden_logit
    assert model.learn(1).logger.name_to_value["train/entropy"] == pytest.approx(math.log(3), abs=1e-3)
    assert model.learn(1000).logger.name_to_value["train/entropy"] < 0.3
    assert model.predict(0, deterministic=True, action_masks=allowed)[0] == 1
    assert weights_of(model).isfinite().all() and (bias[~allowed] == forbidden_logit).all()


def test_an_environment_may_reuse_its_mask():
    class Reusing(Diary):
        def action_masks(self):
            shared = vars(self).setdefault("shared", np.zeros(4, np.int8))
            shared[:] = self.mask
            return shared

    assert_trains_as_the_reference(copies(Reusing, 1), use_masking=True, ent_coef=0.3)


@pytest.mark.parametrize("kind", [InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete, InvalidActionEnvMultiBinary])
def test_sb3_contribs_environments(kind):
    size = [3, 4] if kind is InvalidActionEnvMultiDiscrete else 6
    model = A2CVariant("MlpPolicy", copies(lambda: kind(size, n_invalid_actions=2), 2), use_masking=True, seed=0)
    forbidden = []

    def check(self):
        actions, masks = self.locals["clipped_actions"].reshape(2, -1).astype(int), self.locals["action_masks"]
        offsets = {InvalidActionEnvMultiDiscrete: [0, 3], InvalidActionEnvMultiBinary: 2 * np.arange(6)}.get(kind, 0)
        assert np.take_along_axis(masks, actions + offsets, 1).all()
        forbidden.append((~masks).sum())

    model.learn(100, Hooks(step=check))
    assert sum(forbidden) > 100


def test_action_masker_in_processes_under_a_wrapper():
    def make():
        return ActionMasker(Diary(), lambda env: [False, True, False, True])

    env = VecNormalize(SubprocVecEnv([make] * 2, start_method="fork"))
    A2CVariant("MlpPolicy", env, use_masking=True).learn(100)
    assert {int(each.action) for diary in env.get_attr("transitions") for each in diary} == {1, 3}
    env.close()


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_predict(policy):
    model = A2CVariant(policy, ActionMasker(Bandit(), lambda env: [True] * 4), use_masking=True, seed=0)
    model.policy.action_net.bias.data[:] = th.tensor([9, 0, math.log(3), 0])
    masks = np.array([[0, 1, 1, 0], [1, 1, 0, 0]])
    assert model.predict(np.zeros(2, int), deterministic=True, action_masks=masks)[0].tolist() == [2, 0]
    assert model.predict(0, deterministic=True, action_masks=masks[0])[0].shape == ()
    sampled = model.predict(np.zeros(4000, int), action_masks=np.tile(masks[0], (4000, 1)))[0]
    assert np.bincount(sampled, minlength=4) / 4000 == pytest.approx([0, 0.25, 0.75, 0], abs=0.03)
    assert set(sampled) == {1, 2}


def test_maskable_evaluation_keeps_a_recurrent_policys_memory():
    settings = {"n_steps": 8, "use_masking": True, "policy_kwargs": {"lstm_hidden_size": 16}, "seed": 0}
    model = A2CVariant("MlpLstmPolicy", copies(Cue, 16), 0.002, ent_coef=0.02, **settings)
    model.policy.action_net.bias.data[2] = 10
    evaluation = MaskableEvalCallback(copies(Cue, 4), n_eval_episodes=40, eval_freq=500, verbose=0)
    model.learn(24_000, evaluation)
    assert evaluation.last_mean_reward == 1
    assert evaluate_policy(model, copies(Cue, 3), 30)[0] == 1


def test_an_evaluation_without_the_masks_is_refused():
    model = A2CVariant("MlpPolicy", diaries(), use_masking=True)
    with pytest.raises(ValueError, match="Use MaskableEvalCallback"):
        model.learn(30, [callbacks.EveryNTimesteps(9, callbacks.EvalCallback(diaries()))])
    assert model.num_timesteps == 0
    with pytest.raises(ValueError, match="evaluated without them"):
        stock_evaluate_policy(model, diaries())
    model.use_masking = False
    assert np.isfinite(stock_evaluate_policy(model, diaries())[0])


def test_maskable_evaluation(engine):
    env = diaries(2)
    evaluation = MaskableEvalCallback(env, n_eval_episodes=20, eval_freq=5, deterministic=False, verbose=0)
    A2CVariant("MlpPolicy", diaries(), use_masking=True, engine=engine).learn(30, evaluation)
    transitions = [each for diary in env.get_attr("transitions") for each in diary]
    assert len(transitions) >= 40 and all(each.mask[each.action] for each in transitions)


@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        ("discrete", [0, 0, 0, 0], "environment 2 allows nothing"),
        ("multi_discrete", [1, 0, 0, 0, 0, 1, 1, 1, 1], "environment 2 allows nothing in action dimension 1"),
        ("multi_binary", [1, 1, 1, 0, 0, 0], "environment 2 allows nothing in action dimension 2"),
    ],
)
def test_a_mask_that_allows_nothing_names_its_environment(actions, mask, message):
    env = diaries(actions=actions)
    env.envs[2].unwrapped.action_masks = lambda: mask
    with pytest.raises(ValueError, match=message):
        A2CVariant("MlpPolicy", env, use_masking=True).learn(15)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Bandit(), r"needs an action_masks\(\) method"),
        (Diary(actions=spaces.Box(-1, 1, (1,))), "not a Box"),
        (ActionMasker(Bandit(), lambda env: [True] * 3), "needs 4 entries"),
    ],
    ids=["none", "box", "length"],
)
def test_what_cannot_be_masked_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        A2CVariant("MlpPolicy", env, use_masking=True).learn(5)


def test_masking_can_be_switched_on_after_a_stop_in_mid_rollout():
    model = A2CVariant("MlpPolicy", ActionMasker(gym.make("CartPole-v1"), lambda env: [False, True]), seed=0)
    model.learn(100, lambda *_: model.num_timesteps < 3)
    model.use_masking = True
    assert model.learn(5, reset_num_timesteps=False).rollout_buffer.actions.ravel().tolist() == [1] * 5
