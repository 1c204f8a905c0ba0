"""What goes into a rollout: whole episodes, their limit, and gSDE's noise."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.training import collector
from tests.reference import assert_trains_as_the_reference, ended
from tests.stock import Hooks, weights_of
from tests.toy_envs import Diary, Treadmill, copies, diaries


def test_each_update_takes_one_new_episode_from_each_environment():
    env, rollouts = diaries(4, time_limit=40, end_chance=0.1), []
    model = A2CVariant("MlpPolicy", env, full_episodes=True, stats_window_size=1000, seed=0)
    model.learn(600, Hooks(rollout_end=lambda self: rollouts.append(self.locals["n_steps"])))

    start, lengths = 0, []
    for steps in rollouts:
        played = [diary[start : start + steps] for diary in env.get_attr("transitions")]
        assert all(diary[0].is_first for diary in played)
        lengths += [[ended(each) for each in diary].index(True) + 1 for diary in played]
        assert steps == max(lengths[-4:])
        start += steps
    assert model.num_timesteps == 4 * start
    assert model._n_updates == len(rollouts)
    # The later episodes of an early finisher are mostly short ones: the log leaves them out, as the loss does.
    assert sorted(each["l"] for each in model.ep_info_buffer) == sorted(lengths)


def test_episodes_much_longer_than_the_buffer(engine):
    env = diaries(2, observations="dict", time_limit=90, end_chance=0.004)
    assert_trains_as_the_reference(
        env, steps=100, full_episodes=True, bootstrap_steps=7, use_masking=True, engine=engine
    )


def test_whole_episodes_can_be_switched_on_and_off_between_calls():
    env = copies(lambda: TimeLimit(Treadmill(), 7), 1)
    model, sizes = A2CVariant("MlpPolicy", env), []
    for model.full_episodes in (False, True, False):
        model.learn(1, reset_num_timesteps=False)
        sizes.append(len(model.rollout_buffer.rewards))
    assert sizes == [5, 7, 5]


def test_an_endless_episode_meets_the_stated_limit():
    model = A2CVariant("MlpPolicy", Treadmill(), full_episodes=True, policy_kwargs={"net_arch": []})
    before = weights_of(model)
    with pytest.raises(RuntimeError, match=r"environment 0 .* not ended after 200000 steps.*time limit"):
        model.learn(1)
    assert weights_of(model).equal(before)


def test_large_observations_meet_the_limit_sooner(monkeypatch):
    monkeypatch.setattr(collector, "MAX_ROLLOUT_BYTES", 100 * 2 * 400)
    env = diaries(2, observations=spaces.Box(0, 1, (100,)), time_limit=None, end_chance=0)
    with pytest.raises(RuntimeError, match="not ended after 100 steps"):
        A2CVariant("MlpPolicy", env, full_episodes=True).learn(1)
    env.env_method("set_wrapper_attr", "time_limit", 100)
    assert A2CVariant("MlpPolicy", env, full_episodes=True).learn(1).num_timesteps == 200


@pytest.mark.parametrize(("sde_sample_freq", "draws"), [(-1, [0, 5]), (2, [0, 2, 4, 5, 7, 9])])
def test_gsde_draws_its_noise_when_stock_does(engine, sde_sample_freq, draws):
    env = diaries(2, observations=spaces.Box(1, 1, (1,)), actions="box")
    settings = {"use_sde": True, "sde_sample_freq": sde_sample_freq, "learning_rate": 0, "engine": engine}
    A2CVariant("MlpPolicy", env, **settings).learn(20)
    first, second = ([each.action[0] for each in diary] for diary in env.get_attr("transitions"))
    assert np.flatnonzero(np.diff(first, prepend=np.inf)).tolist() == draws
    assert not np.isin(first, second).any()


def test_an_environment_may_change_its_action_in_place():
    class Scribbler(Diary):
        def step(self, action):
            result = super().step(action)
            action[:] = 0
            return result

    for actions in "multi_discrete", "multi_binary", "box":
        assert_trains_as_the_reference(copies(lambda actions=actions: Scribbler(actions=actions), 2), steps=10)


def test_a_bootstrap_is_not_added_to_the_environments_own_rewards():
    class Constant(DummyVecEnv):
        rewards = np.ones(2, np.float32)

        def step_wait(self):
            observations, _, dones, infos = super().step_wait()
            return observations, self.rewards, dones, infos

    A2CVariant("MlpPolicy", Constant([Diary] * 2), seed=0).learn(40)
    assert Constant.rewards.tolist() == [1, 1]
