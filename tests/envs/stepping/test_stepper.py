"""Our way through a ``VecEnv`` gives what the ``VecEnv``'s own ``step`` gives."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_a2c_variants.envs.stepping import Stepper
from tests.toy_envs import OBSERVATION_SPACES, Diary, diaries


def assert_close(ours, stock):
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys()
        for key in stock.keys() - {"t"}:  # Monitor's wall-clock time.
            assert_close(ours[key], stock[key])
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_close(*pair)
    else:
        np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-5, strict=True)


def assert_steps_as_sb3(make_env, after_each_step=lambda ours, stock: None):
    """Results are compared only at the end, so that none may be overwritten by a later step."""
    ours, stock = make_env(), make_env()
    for env in ours, stock:
        env.seed(0)
    stepper, rng = Stepper(ours, str), np.random.default_rng(0)
    results = [(stepper.reset(), deepcopy(stock.reset()))]
    for _ in range(30):
        actions = rng.integers(4, size=ours.num_envs)
        results.append((stepper.step(actions), deepcopy(stock.step(actions))))
        assert_close(ours.unwrapped.reset_infos, stock.unwrapped.reset_infos)
        after_each_step(ours, stock)
        stepper.refresh()
    for pair in results:
        assert_close(*pair)
    return ours


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_dummy_vec_env(observations, n_envs):
    assert_steps_as_sb3(lambda: diaries(n_envs, observations=observations))


def test_an_info_that_the_environment_keeps_and_changes():
    class Hoarder(Diary):
        def reset(self, **arguments):
            self.info = {"ages": [], "nested": {"last": np.zeros(1)}}
            return super().reset(**arguments)[0], {"draw": self.np_random.random()}

        def step(self, action):
            result = super().step(action)
            self.info["ages"].append(self.age)
            self.info["nested"]["last"] += 1
            return *result[:4], self.info

    assert_steps_as_sb3(lambda: DummyVecEnv([Hoarder] * 2))


class Doubled(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() + 1

    def step_async(self, actions):
        self.venv.step_async(3 - actions)

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations + 1, 2 * rewards, dones, infos


class OwnStep(Doubled):
    def step(self, actions):
        observations, rewards, dones, infos = super().step(actions)
        return observations, rewards - 1, dones, infos


class OwnStepWait(DummyVecEnv):
    def step_wait(self):
        observations, rewards, dones, infos = super().step_wait()
        return -observations, rewards, dones, infos


class OwnSave(DummyVecEnv):
    def _save_obs(self, env_idx, obs):
        super()._save_obs(env_idx, obs / 2)


class Repeating(Doubled):
    def step_wait(self):
        self.venv.step_wait()
        return self.venv.step(np.zeros(self.num_envs, int))


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Doubled(diaries()),
        lambda: OwnStep(diaries()),
        lambda: Doubled(OwnStep(diaries())),
        lambda: Repeating(diaries()),
        lambda: OwnStepWait([Diary] * 2),
        lambda: OwnSave([Diary] * 2),
        lambda: VecMonitor(DummyVecEnv([Diary] * 2)),
        lambda: VecNormalize(VecFrameStack(Doubled(diaries()), 2)),
        lambda: Doubled(VecNormalize(VecNormalize(diaries()))),
    ],
)
def test_wrappers_and_subclasses(make_env):
    assert_steps_as_sb3(make_env)


def test_the_users_objects_are_left_as_they_were():
    env = assert_steps_as_sb3(lambda: Doubled(VecNormalize(diaries())))
    for layer in env, env.venv, env.unwrapped:
        assert not {"step", "step_wait", "reset", "_save_obs"} & set(vars(layer))
    assert pickle.loads(pickle.dumps(env.unwrapped)).step(np.zeros(3, int))[0].shape == (3, 3)
