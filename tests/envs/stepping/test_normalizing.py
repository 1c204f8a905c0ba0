"""The compiled ``VecNormalize`` step against SB3's own."""

import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_a2c_variants.envs.stepping import Stepper
from tests.envs.stepping.test_stepper import assert_close, assert_steps_as_sb3
from tests.toy_envs import diaries


def statistics(env):
    observed = vars(env).get("obs_rms", {})
    return [vars(each) for each in (env.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed]))]


def assert_same_state(ours, stock):
    assert_close(statistics(ours), statistics(stock))
    assert_close(ours.returns, stock.returns)
    assert_close(ours.get_original_obs(), stock.get_original_obs())
    assert_close(ours.get_original_reward(), stock.get_original_reward())


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("observations", ["vector", "float64", "matrix", "integers"])
def test_each_kind_of_box(observations, n_envs):
    assert_steps_as_sb3(lambda: VecNormalize(diaries(n_envs, observations=observations)), assert_same_state)


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        ("vector", {"norm_obs": False}),
        ("vector", {"norm_reward": False}),
        ("vector", {"training": False}),
        ("vector", {"clip_obs": 0.5, "clip_reward": 0.3}),
        ("vector", {"gamma": 0.5, "epsilon": 0.1}),
        ("discrete", {"norm_obs": False}),
        ("dict", {"norm_obs": False}),
        ("dict", {"norm_obs_keys": ["z"]}),
    ],
    ids=str,
)
def test_each_option(observations, options):
    assert_steps_as_sb3(lambda: VecNormalize(diaries(observations=observations), **options), assert_same_state)


def test_options_and_statistics_may_be_changed_on_the_way():
    rng = np.random.default_rng(0)

    def change(ours, stock):
        assert_same_state(ours, stock)
        name = rng.choice(["training", "norm_obs", "norm_reward"])
        for env in ours, stock:
            setattr(env, name, not getattr(env, name))
            env.obs_rms = env.obs_rms.copy()

    assert_steps_as_sb3(lambda: VecNormalize(diaries()), change)


def test_observations_that_are_not_scaled_are_still_copied():
    class Halving(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            observations *= 0.5
            return observations, *rest

    assert_steps_as_sb3(lambda: Halving(VecNormalize(VecFrameStack(diaries(), 3), norm_obs=False)))


def triple(rewards):
    return 3 * rewards


def test_a_subclass_and_a_replaced_method_are_honoured():
    class Tripling(VecNormalize):
        normalize_reward = staticmethod(triple)

    def patched():
        env = VecNormalize(diaries())
        env.normalize_reward = triple
        return env

    assert_steps_as_sb3(lambda: Tripling(diaries()), assert_same_state)
    assert_steps_as_sb3(patched, assert_same_state)


def test_statistics_that_somebody_has_kept_do_not_change():
    env = VecNormalize(diaries())
    stepper = Stepper(env, str)
    stepper.reset()
    kept, before = env.obs_rms.mean, env.obs_rms.mean.copy()
    stepper.step(np.zeros(3, int))
    assert (kept == before).all() and (env.obs_rms.mean != before).all()
