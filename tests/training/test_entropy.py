"""``ent_coef="auto"`` holds its target."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.study.bundled.a2c_tasks import Decoy
from sb3_a2c_variants.training.entropy import auto_target
from tests.reference import assert_trains_as_the_reference
from tests.stock import Hooks
from tests.toy_envs import UNIT_BOX, Bandit, copies, diaries


def logged(model, updates, key="train/entropy"):
    """The value after each of this many further updates."""
    values = []

    def note(callback):
        values.append(model.logger.name_to_value.get(key))

    steps = updates * model.n_steps * model.n_envs
    model.learn(steps, Hooks(rollout_start=note, training_end=note), log_interval=None, reset_num_timesteps=False)
    return np.array(values[1:])


def tuned(env, **settings):
    return A2CVariant("MlpPolicy", env, **{"ent_coef": "auto", "seed": 0} | settings)


@pytest.mark.parametrize("reward_scale", [0.01, 1, 1000])
def test_a_policy_that_would_collapse_is_held_at_any_scale_of_reward(reward_scale):
    def env():
        return copies(lambda: TransformReward(Bandit(), lambda reward: reward_scale * reward), 2)

    held = logged(tuned(env(), target_entropy=0.9), 1200)[600:]
    assert held.mean() == pytest.approx(0.9, abs=0.02) and held.std() < 0.1
    assert logged(tuned(env(), ent_coef=0.0), 1200)[-100:].mean() < 0.1


def test_the_coefficient_is_the_one_that_theory_gives():
    # With an entropy bonus the best policy is softmax(reward / coefficient), so 0.5 gives this entropy.
    best = np.exp([0, 2, 0, 0]) / np.exp([0, 2, 0, 0]).sum()
    coefficients = logged(tuned(copies(Bandit, 4), target_entropy=-best @ np.log(best)), 1500, "train/ent_coef")
    assert coefficients[700:].mean() == pytest.approx(0.5, rel=0.05)


def test_a_schedule_is_followed_on_cartpole_from_above_and_below():
    # Without help, A2C's entropy here stays near 0.55.
    entropies, coefficients = (
        logged(tuned(make_vec_env("CartPole-v1", 4), target_entropy="linear(0.69, 0.2)"), 3000, f"train/{key}")
        for key in ("entropy", "ent_coef")
    )
    errors = entropies - np.linspace(0.69, 0.2, 3000)
    assert np.abs(errors.reshape(10, -1).mean(1)).max() < 0.05
    by_tenth = coefficients.reshape(10, -1).mean(1)
    assert by_tenth[0] > 0 > by_tenth[5:].mean()


@pytest.mark.parametrize(
    ("actions", "settings", "target"),
    [
        ("multi_discrete", {}, math.log(24) / 2),
        ("multi_binary", {"target_entropy": 1.8}, 1.8),
        (UNIT_BOX, {"target_entropy": 2.0}, 2.0),
        (UNIT_BOX, {"target_entropy": 4.0}, 4.0),
        (UNIT_BOX, {"target_entropy": 3.0, "use_sde": True}, 3.0),
        ("discrete", {"target_entropy": 1.0, "full_episodes": True, "baseline": False}, 1.0),
        ("discrete", {"target_entropy": 1.0, "normalize_advantage": True, "engine": "torch"}, 1.0),
    ],
    ids=str,
)
def test_each_action_space_and_variant(actions, settings, target):
    model = tuned(diaries(1, actions=actions), learning_rate=0.003, policy_kwargs={"net_arch": [8]}, **settings)
    assert logged(model, 1600)[-500:].mean() == pytest.approx(target, abs=0.06)


def test_the_default_target_counts_only_allowed_actions():
    env = copies(lambda: ActionMasker(Bandit(), lambda env: [True, True, False, False]), 2)
    assert logged(tuned(env, use_masking=True), 2400)[1800:].mean() == pytest.approx(math.log(2) / 2, abs=0.02)


def test_a_target_out_of_reach_is_not_paid_for_later():
    model = tuned(copies(Bandit, 2), target_entropy=lambda remaining: 50.0)
    assert np.isfinite(logged(model, 600, "train/ent_coef")).all()
    model.target_entropy = 0.9
    assert logged(model, 1500)[-300:].mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(("ent_coef", "start"), [("auto", 0.01), ("auto_0.3", 0.3)])
def test_it_starts_where_it_is_told_and_can_be_switched(ent_coef, start):
    model = tuned(diaries(), ent_coef=0.7)
    assert logged(model, 2, "train/ent_coef").tolist() == [0.7, 0.7]
    model.ent_coef = ent_coef
    first, second = logged(model, 2, "train/ent_coef")
    assert first == start != second
    model.ent_coef = 0.2
    assert logged(model, 2, "train/ent_coef").tolist() == [0.2, 0.2]


def test_no_advantage_at_all_is_harmless():
    model = tuned(copies(lambda: TransformReward(Bandit(), lambda reward: 0.0), 2), learning_rate=0)
    model.policy.value_net.weight.data.zero_()
    assert np.abs(logged(model, 50, "train/ent_coef")[1:]).max() < 1e-6


@pytest.mark.parametrize(
    ("space", "target"),
    [
        (spaces.Discrete(4), math.log(2)),
        (spaces.MultiDiscrete([2, 8]), math.log(4)),
        (spaces.MultiBinary(6), math.log(8)),
        (spaces.Box(-1, 1, (6,)), 0),
        (spaces.Box(np.float32([-2, 0, 3]), np.float32([2, 8, 3])), math.log(8)),
        (spaces.Box(-1e30, 1e30, (2,)), math.log(2 * math.pi * math.e)),
    ],
    ids=str,
)
def test_the_default_target(space, target):
    assert auto_target(space) == pytest.approx(target)


@pytest.mark.parametrize("target", [-1, 1.4, "linear(2, 0.1)"])
def test_a_discrete_target_that_cannot_be_reached_is_refused(target):
    with pytest.raises(ValueError, match=r"out of reach.*0 to 1\.3863 nats"):
        tuned(Bandit(), target_entropy=target)


def test_squashed_actions_are_refused():
    with pytest.raises(ValueError, match="squash_output"):
        tuned(diaries(actions=UNIT_BOX), use_sde=True, policy_kwargs={"squash_output": True})


def test_a_target_that_nothing_holds_is_pointed_out():
    with pytest.warns(UserWarning, match="target_entropy=0.5 has no effect"):
        tuned(Bandit(), ent_coef=0.01, target_entropy=0.5)


def test_a_penalty_is_phased_in():
    # At full strength from the start, it makes LunarLander's policy sure of noise, and some runs never recover.
    entropies = logged(tuned(make_vec_env("CartPole-v1", 4), target_entropy=0.1), 1500)
    assert entropies[50:150].mean() > 0.45 and entropies[-300:].mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_it_holds_where_a_certain_policy_would_have_no_advantages_left(seed):
    model = A2CVariant("MlpPolicy", make_vec_env(Decoy, 8), ent_coef="auto", seed=seed).learn(40_000)
    entropies = [model.learn(200, reset_num_timesteps=False).logger.name_to_value["train/entropy"] for _ in range(25)]
    assert np.mean(entropies) == pytest.approx(math.log(2) / 2, abs=0.05)


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
@pytest.mark.parametrize("variant", [{}, {"use_masking": True}, {"full_episodes": True}], ids=str)
def test_the_probability_floor_is_the_references(engine, actions, variant):
    def sharpen(policy):
        policy.action_net.bias.data.copy_(th.linspace(-3, 3, len(policy.action_net.bias)))

    settings = {"probability_floor": 0.5, "engine": engine} | variant
    assert_trains_as_the_reference(diaries(actions=actions), prepare=sharpen, **settings)


def test_the_probability_floor_needs_discrete_actions():
    with pytest.raises(ValueError, match="probability_floor needs discrete actions"):
        A2CVariant("MlpPolicy", "Pendulum-v1", probability_floor=0.1)
