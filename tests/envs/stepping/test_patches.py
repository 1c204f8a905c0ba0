"""However a user changes a stack of ``VecEnv``s, and whenever, the steps are those that SB3 would take."""

import signal
from copy import deepcopy

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_a2c_variants.compat.vec_env import SKIPPED_METHODS
from sb3_a2c_variants.envs.layers import layers
from sb3_a2c_variants.envs.stepping import Stepper
from tests.envs.stepping.test_normalizing import assert_same_state
from tests.envs.stepping.test_stepper import Doubled, assert_close, assert_steps_as_sb3
from tests.long_runs import At, small_model
from tests.stock import assert_trains_as_stock
from tests.toy_envs import OBSERVATION_SPACES, Diary, diaries


def every_shortcut():
    images = diaries(observations=spaces.Box(0, 255, (5, 5, 1), np.uint8))
    return VecNormalize(VecTransposeImage(VecFrameStack(VecMonitor(images), 2)))


def instance_of(kind, env):
    return next(each for each in (*layers(env), env.obs_rms, env.venv.venv.stacked_obs) if isinstance(each, kind))


def count_calls(stepping, kind, name, level, is_late):
    """How often a patch of the method runs in some steps and a reset, when ``stepping(env)`` takes them."""
    env, calls = every_shortcut(), []
    env.seed(0)
    target, original = instance_of(kind, env), getattr(kind, name)

    def counting(self, *args):
        calls.append(self is target)
        return original(self, *args)

    with pytest.MonkeyPatch.context() as patches:
        stepper = stepping(env) if is_late else None
        if level == "class":
            patches.setattr(kind, name, counting)
        elif level == "subclass":
            target.__class__ = type("Subclass", (kind,), {name: counting})
        else:
            setattr(target, name, counting.__get__(target))
        stepper = stepper or stepping(env)
        stepper.reset()
        for _ in range(4):
            stepper.step(np.zeros(3, int))
    return sum(calls)


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "on the way"])
@pytest.mark.parametrize("level", ["instance", "subclass", "class"])
@pytest.mark.parametrize("kind", SKIPPED_METHODS, ids=lambda kind: kind.__name__)
def test_a_patched_method_runs_as_often_as_in_sb3(kind, level, is_late):
    ours, stock = (
        {name: count_calls(stepping, kind, name, level, is_late) for name in SKIPPED_METHODS[kind]}
        for stepping in (lambda env: Stepper(env, str), lambda env: env)
    )
    assert ours == stock and any(stock.values())


def seeded(env):
    env.seed(5), env.reset()
    return env


class Frozen(RunningMeanStd):
    def update(self, batch):
        pass


REWIRINGS = {
    "other environments": lambda env: setattr(env, "venv", seeded(diaries(time_limit=2))),
    "a wrapper more": lambda env: setattr(env, "venv", Doubled(env.venv)),
    "one environment": lambda env: env.venv.envs.__setitem__(1, seeded(diaries(1, time_limit=2)).envs[0]),
    "frozen statistics": lambda env: setattr(env, "obs_rms", Frozen(shape=(3,))),
    "one mean for all": lambda env: setattr(env, "obs_rms", RunningMeanStd()),
    "an array of limits": lambda env: setattr(env, "clip_obs", np.array([0.1, 0.5, 9])),
}


@pytest.mark.parametrize("on_top", [lambda env: env, Doubled], ids=["outermost", "under a wrapper"])
@pytest.mark.parametrize("name", REWIRINGS)
def test_a_stack_may_be_rewired_on_the_way(name, on_top):
    normalizers = []

    def make_env():
        normalizers.append(VecNormalize(diaries()))
        return on_top(normalizers[-1])

    def rewire(ours, stock):
        assert_same_state(*normalizers)
        if round(normalizers[0].ret_rms.count) == 15:
            list(map(REWIRINGS[name], normalizers))

    assert_steps_as_sb3(make_env, rewire)


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_the_buffers_of_dummy_vec_env_hold_what_sb3s_do(observations):
    def compare(ours, stock):
        for name in ("buf_obs", "buf_rews", "buf_dones", "buf_infos", "actions"):
            assert_close(getattr(ours.venv, name), getattr(stock.venv, name))

    is_box = isinstance(OBSERVATION_SPACES[observations], spaces.Box)
    assert_steps_as_sb3(lambda: VecNormalize(diaries(observations=observations), norm_obs=is_box), compare)


def test_editing_a_step_leaves_those_buffers_alone():
    env = diaries()
    stepper = Stepper(env, str)
    stepper.reset()
    observations, rewards, dones, _ = stepper.step(np.zeros(3, int))
    before = deepcopy([env.buf_obs[None], env.buf_rews, env.buf_dones])
    observations += 1
    rewards += 1
    dones ^= True
    np.testing.assert_equal([env.buf_obs[None], env.buf_rews, env.buf_dones], before)


class Inspected(Diary):
    def traces(self):
        return sorted(vars(self)), repr(signal.getsignal(signal.SIGINT))


@pytest.mark.parametrize("base", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, start_method="fork")])
def test_closing_leaves_the_environments_as_they_were(base):
    env = seeded(VecCheckNan(base([Inspected] * 2)))
    before, stepper = env.env_method("traces"), Stepper(env, str)
    for _ in range(2):
        stepper.refresh()
        stepper.step(np.zeros(2, int))
        assert env.env_method("traces") != before
        stepper.close()
        assert env.env_method("traces") == before
    env.close()


def test_a_users_own_step_on_an_environment_runs_and_is_kept():
    env = VecCheckNan(DummyVecEnv([Diary]))
    single = env.venv.envs[0]
    single.step = own = lambda action: (single.observation, 7.0, False, False, {})
    stepper = Stepper(env, str)
    stepper.reset()
    assert stepper.step(np.zeros(1, int))[1] == [7]
    stepper.close()
    assert single.step is own


def test_a_callback_may_replace_the_environments_under_vec_normalize():
    def replace(callback):
        if callback.n_calls == 7:
            callback.training_env.venv = seeded(diaries(time_limit=2))

    model, _ = assert_trains_as_stock(lambda: VecNormalize(diaries()), hooks={"step": replace})
    assert len(model.env.venv.envs[0].unwrapped.transitions) == 23


def test_learning_leaves_no_guard_behind_even_after_an_error():
    model = small_model(VecCheckNan(DummyVecEnv([Diary] * 2)))
    with pytest.raises(ZeroDivisionError):
        model.learn(20, At(6, lambda _: 1 / 0))
    assert not {"step", "reset"} & set(vars(model.env.venv.envs[0]))
