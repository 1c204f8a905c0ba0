"""These fail when SB3 or Gymnasium changes what ``compat/vec_env.py`` relies on."""

import sys

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_a2c_variants.compat.vec_env import SKIPPED_METHODS, awaits_a_seed, drain_pipes, take_reset_arguments
from sb3_a2c_variants.envs.stepping.stepper import SKIPPED
from tests.envs.stepping.test_patches import every_shortcut
from tests.envs.stepping.test_stepper import assert_steps_as_sb3
from tests.toy_envs import Diary, diaries

# The shortcuts call these, so a change to one is honoured.
STILL_CALLED = {"transpose_observations", "transpose_image"}


def test_sb3_steps_through_no_method_but_the_listed_ones():
    env, called = every_shortcut(), {kind: set() for kind in SKIPPED_METHODS}

    def note(frame, event, _):
        name, kind = frame.f_code.co_name, type(frame.f_locals.get("self"))
        if event == "call" and kind in called and hasattr(kind, name) and not name.startswith("__"):
            called[kind].add(name)

    sys.setprofile(note)
    try:
        env.reset()
        for _ in range(4):
            env.step(np.zeros(3, int))
    finally:
        sys.setprofile(None)
    for kind, names in SKIPPED_METHODS.items():
        assert called[kind] - STILL_CALLED - {"step", "reset"} == set(names) - {"step", "reset"}


def test_sb3s_own_code_runs_when_a_listed_method_is_gone(monkeypatch):
    monkeypatch.setitem(SKIPPED, DummyVecEnv, (*SKIPPED_METHODS[DummyVecEnv], "_renamed"))
    monkeypatch.delattr("sb3_a2c_variants.envs.stepping.dummy.DummyShortcut.step")
    assert_steps_as_sb3(diaries)


def test_seeds_and_options_are_taken_once():
    env = diaries(2)
    env.seed(3), env.set_options([{"level": 1}, {}])
    assert take_reset_arguments(env) == [{"seed": 3, "options": {"level": 1}}, {"seed": 4}]
    assert take_reset_arguments(env) == [{"seed": None}] * 2


def test_a_pending_seed_is_seen():
    env = diaries(2)
    assert awaits_a_seed(env)
    env.seed(3)
    assert not awaits_a_seed(env)


@pytest.mark.parametrize("make", [lambda makers: SubprocVecEnv(makers, start_method="fork"), AsyncVectorEnv])
def test_the_reply_to_an_abandoned_step_is_dropped(make):
    env = make([Diary] * 2)
    env.reset()
    env.step_async(np.zeros(2, int))
    drain_pipes(env)
    assert list(env.get_attr("time_limit")) == [3, 3]
    env.close()
