"""Whatever an environment returns, the model trains on it rightly or the error names the cause."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint
from sb3_a2c_variants.common.errors import EnvironmentFault
from tests.envs.stepping.test_stepper import Doubled
from tests.long_runs import learned, small_model
from tests.test_faults import assert_finite_statistics, second_is
from tests.test_legal_input import STACKS, Thrifty, assert_same_training
from tests.toy_envs import Diary, diaries


class Edited(gym.Wrapper):
    """Passes the five results of each step through ``edit``."""

    def __init__(self, edit, **settings):
        super().__init__(Diary(**settings))
        self.edit = edit

    def step(self, action):
        return self.edit(*super().step(action))


class EditedBatch(VecEnvWrapper):
    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def reset(self):
        return self.edit(self.venv.reset())

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return self.edit(observations), rewards.tolist(), dones.astype(int)[:, None], tuple(infos)


@pytest.mark.parametrize("stack", ["dummy", "subclass", "wrapped", "processes", "same-step vector"])
@pytest.mark.parametrize("last", [np.full(3, np.nan, np.float32), np.zeros(2, np.float32), None], ids=str)
def test_the_observation_of_a_termination_may_be_anything(stack, last):
    def runs_out():
        return Edited(lambda observation, reward, ended, *rest: (last if ended else observation, reward, ended, *rest))

    assert_same_training(STACKS[stack](runs_out), STACKS[stack](Diary))


def backwards(array):
    return array[..., ::-1].copy()[..., ::-1]


def read_only(array):
    return np.broadcast_to(array, array.shape)


FORMS = [backwards, read_only, np.asfortranarray, np.ndarray.tolist, th.from_numpy, lambda array: array.astype(object)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_an_observation_may_come_in_any_form_of_array(engine, form):
    def one():
        return gym.wrappers.TransformObservation(Diary(), form, None)

    assert_same_training(DummyVecEnv([one] * 3), DummyVecEnv([Diary] * 3), engine=engine)
    model, _ = assert_same_training(EditedBatch(diaries(), form), diaries(), engine=engine)
    batch = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    np.testing.assert_array_equal(*(model.predict(each, deterministic=True)[0] for each in (form(batch), batch)))


@pytest.mark.parametrize("wrap", [lambda env: env, VecCheckNan], ids=["shortcut", "SB3's loop"])
@pytest.mark.parametrize(
    ("observations", "edit", "message"),
    [
        ("vector", lambda seen, paid, ended, cut, info: (seen, paid, ended, info), "terminated, truncated, info"),
        ("vector", lambda seen, paid, *rest: (seen, [paid, paid], *rest), "one number as reward"),
        ("vector", lambda seen, paid, ended, *rest: (seen, paid, np.ones(2, bool), *rest), "two booleans"),
        ("vector", lambda *result: (*result[:4], ["note"]), "and a dictionary"),
        ("vector", lambda seen, *rest: (None, *rest), "environment 0.* is None"),
        ("vector", lambda seen, *rest: ("left", *rest), "'left', which is not an array of numbers"),
        ("vector", lambda seen, *rest: ([1, [2, 3]], *rest), "not an array of numbers"),
        ("vector", lambda seen, *rest: ({"x": seen}, *rest), "not an array of numbers"),
        ("dict", lambda seen, *rest: ({"a": seen["a"], "m": seen["m"]}, *rest), "has no key 'z'"),
        ("dict", lambda seen, *rest: (seen["z"], *rest), "must be a dictionary"),
        ("integers", lambda seen, *rest: (seen * np.nan, *rest), "environment 0.* is NaN"),
        ("discrete", lambda seen, *rest: (np.nan, *rest), "environment 0.* is NaN"),
    ],
)
def test_a_wrong_result_is_named(wrap, observations, edit, message):
    env = wrap(DummyVecEnv([lambda: Edited(edit, observations=observations, end_chance=0)]))
    model = small_model(env, policy="MultiInputPolicy" if observations == "dict" else "MlpPolicy")
    with pytest.raises((TypeError, ValueError), match=message):
        model.learn(5)


def test_the_old_form_of_reset_is_named_and_an_environments_own_error_is_not_touched():
    class Old(Diary):
        def reset(self):
            return super().reset()[0]

    class Failing(Diary):
        def step(self, action):
            int("seven")

    with pytest.raises(TypeError, match=r"reset\(seed=None, options=None\) must return"):
        small_model(Old()).learn(5)
    with pytest.raises(ValueError, match=r"^invalid literal"):
        small_model(Failing()).learn(5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("quantity", "when", "bad", "message"),
    [
        ("observation", 7, np.nan, "observation of environment 1 at step 21"),
        ("reset", 0, np.inf, "observation of environment 1 at step 0"),
        ("reward", 6, np.inf, "reward of environment 1 at step 18"),
        ("observation", 7, np.float32(1e30), "statistics would overflow"),
    ],
)
def test_statistics_under_a_users_wrapper_survive_a_fault(quantity, when, bad, message):
    model = small_model(Doubled(VecNormalize(second_is(DummyVecEnv, quantity, when, lambda value: value + bad))))
    with pytest.raises(EnvironmentFault, match=message):
        model.learn(30)
    assert_finite_statistics(model)
    assert np.isfinite(learned(model.learn(30, reset_num_timesteps=False))).all()


def test_a_reused_array_under_a_users_wrapper_does_not_spoil_the_bootstrap():
    assert_same_training(*(Doubled(VecFrameStack(DummyVecEnv([kind] * 2), 2)) for kind in (Thrifty, Diary)))


class Game:
    """Another library's batch. It has none of SB3's attributes, and its own ideas of ``reset`` and ``step``."""

    num_envs, observation_space, action_space = 2, spaces.Box(-1, 1, (3,)), spaces.Discrete(2)

    def reset(self):
        return np.zeros((2, 3), np.float32), "a second value"

    def __getstate__(self):
        raise TypeError("a live game")


class Bridge(VecEnvWrapper):
    def __init__(self):
        self.venv, self.render_mode = Game(), None
        self.num_envs, self.observation_space, self.action_space = 2, Game.observation_space, Game.action_space

    def __getattr__(self, name):
        raise AttributeError(name)

    def seed(self, seed=None):
        pass

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * 2

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        return self.reset(), self.actions, np.ones(2, bool), [{}, {}]


class PoolAdapter(VecEnvWrapper):
    """A pool as the ``venv`` of a wrapper, which is how envpool's users bring it to SB3."""

    def __init__(self):
        super().__init__(pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=2))

    def seed(self, seed=None):
        pass

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.venv.step(self.actions)
        dones, infos = terminated | truncated, [{}, {}]
        for index in dones.nonzero()[0]:
            infos[index]["terminal_observation"] = observations[index].copy()
            observations[index] = self.venv.reset(np.array([index]))[0]
        return observations, rewards, dones, infos


@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:The `render_mode`")
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
@pytest.mark.parametrize("kind", [Bridge, PoolAdapter])
def test_a_wrapper_around_another_librarys_batch_trains_and_resumes(tmp_path, kind, wrap):
    model = small_model(wrap(kind())).learn(100, AutoCheckpoint(tmp_path))
    with pytest.warns(UserWarning, match="New episodes begin"):
        resumed = A2CVariant.load_checkpoint(latest_checkpoint(tmp_path), wrap(kind()))
    np.testing.assert_array_equal(learned(resumed), learned(model))
    assert resumed.learn(20, reset_num_timesteps=False).num_timesteps == 120
