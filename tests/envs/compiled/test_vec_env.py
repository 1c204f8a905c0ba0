"""A compiled batch does what the same class does in plain Python."""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import A2C, PPO
from stable_baselines3.common import env_checker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.envs import CompiledEnv, CompiledVecEnv, CompileError
from sb3_a2c_variants.study import Study
from tests.envs.compiled import simulators
from tests.envs.compiled.simulators import Dials, Shop, assert_same_steps, compiled, plain


def weights(model):
    return model.policy.parameters_to_vector()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Shop, Dials])
def test_it_is_an_ordinary_gymnasium_environment(kind):
    check_env(kind(), skip_render_check=True)
    env_checker.check_env(kind())


@pytest.mark.parametrize("algorithm", [A2C, PPO])
def test_stock_trains_alike_on_the_plain_and_the_compiled_form(algorithm):
    models = [
        algorithm("MlpPolicy", make("CartPole-v1", 2), n_steps=32, seed=0).learn(64) for make in (plain, compiled)
    ]
    np.testing.assert_allclose(*map(weights, models), atol=1e-6)
    assert algorithm("MlpPolicy", shop_for_stock(), n_steps=64).learn(64).ep_info_buffer


def shop_for_stock():
    env = Shop()
    env.action_space = spaces.Discrete(4)  # Stock cannot start at 1.
    return env


@pytest.mark.parametrize(("kind", "endings"), [(Shop, 2), (Dials, 1)])
def test_compiled_steps_are_the_plain_ones(kind, endings):
    assert np.count_nonzero(assert_same_steps(compiled(kind), plain(kind), 200)) == endings


def test_each_copy_has_its_own_stream_whatever_the_size_of_the_batch():
    many, one = compiled(Shop, 3, seed=5), compiled(Shop, 1, seed=7)
    many.reset(), one.reset()
    rewards = np.array([[*many.step(np.full(3, 3))[1], *one.step(np.full(1, 3))[1]] for _ in range(40)]).T
    assert (rewards[2] == rewards[3]).all() and (rewards[0] != rewards[1]).any()


def test_parameters_and_data_change_at_any_time_without_compiling():
    ours, theirs = compiled(Shop), plain(Shop)
    assert_same_steps(ours, theirs, 5)
    code = ours.batch.copies.code
    changes = [("demand", 0.5), ("prices", np.arange(40.0)), ("max_episode_steps", 30), ("_room", 9), ("last_day", 3)]
    for name, value in changes:
        ours.set_attr(name, deepcopy(value), indices=[0, 2])
        for index in (0, 2):
            setattr(theirs.envs[index].unwrapped, name, deepcopy(value))
        gc.collect()
        assert_same_steps(ours, theirs, 40, reset=False)
    for envs in (ours, theirs):
        envs.envs[1].unwrapped.prices[:] *= -1
        envs.envs[1].unwrapped.state = np.array([5.0, 0])
    assert_same_steps(ours, theirs, 20, reset=False)
    assert ours.batch.copies.code == code


def test_an_assignment_to_the_class_or_to_a_global_holds_from_the_next_step(monkeypatch):
    class Local(Shop):
        demand = 2.0

        def __init__(self):
            super().__init__()
            del self.demand

    ours, theirs = compiled(Local), plain(Local)
    assert_same_steps(ours, theirs, 5)
    for owner, name, value in [(Local, "demand", 0.5), (Shop, "max_episode_steps", 4), (simulators, "FEE", 0.5)]:
        monkeypatch.setattr(owner, name, value)
        assert_same_steps(ours, theirs, 20, reset=False)
    assert ours.batch is ours.batch


def test_text_is_part_of_the_code_and_must_be_alike_in_all_copies():
    envs = compiled(Shop)
    envs.reset()
    envs.set_attr("season", "winter", 1)
    with pytest.raises(CompileError, match="must run the same code"):
        envs.step(np.ones(3))
    envs.set_attr("season", "winter")
    assert all((envs.step(np.ones(3))[1] == -0.25).all() for _ in range(10))


def test_masks_and_pictures_are_of_the_present_state():
    ours, theirs = (make(Shop, demand=0.3, render_mode="rgb_array") for make in (compiled, plain))
    assert_same_steps(ours, theirs, 6)
    np.testing.assert_equal(*((each.buf_obs, each.buf_rews, each.buf_dones) for each in (ours, theirs)))
    np.testing.assert_array_equal(get_action_masks(ours), get_action_masks(theirs), strict=True)
    assert not get_action_masks(ours).all() and not compiled(Dials).has_attr("action_masks")
    np.testing.assert_array_equal(ours.render(), theirs.render())
    assert ours.render().any()


@pytest.mark.parametrize("copier", [deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_of_a_batch_goes_on_by_itself(copier):
    envs = compiled(Shop)
    assert_same_steps(envs, plain(Shop), 5)
    assert_same_steps(envs, copier(envs), 50, reset=False)


@pytest.mark.parametrize("make", [compiled, plain])
@pytest.mark.parametrize(
    ("kind", "changes", "error", "message", "line"),
    [
        (Shop, {"prices": np.ones(3)}, IndexError, "index 3 is out of bounds", "self.prices[int(state[1])]"),
        (Dials, {"rare_index": 2}, IndexError, "index 2 is out of bounds", "bonus = self.table["),
        (Dials, {"pay": -1.0}, RuntimeError, "nobody works for that", "raise RuntimeError"),
        (Dials, {"pay": np.inf}, FloatingPointError, "reward that is NaN or infinite", ""),
        (Shop, {"spoils": np.nan}, FloatingPointError, "state holds a NaN", ""),
        (Shop, {"spoils": -1e300}, FloatingPointError, r"observe\(\) returned a number that is NaN or infinite", ""),
        (Dials, {"jump": 1}, ValueError, "outside the observation_space", ""),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_fault_is_an_error_with_the_users_line(make, kind, changes, error, message, line):
    envs = make(kind)
    vars(envs.envs[1].unwrapped).update(changes)
    with pytest.raises(error, match=message) as caught:
        A2CVariant("MlpPolicy", envs, seed=0).learn(30_000)
    shown = "".join(traceback.format_exception(caught.value))
    assert line in shown and (make is plain or f"In {kind.__name__}, environment 1 at step " in shown)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"state_size": 0}, "state_size"),
        ({"max_episode_steps": 2.5}, "max_episode_steps"),
        ({"step_state": CompiledEnv.step_state}, "needs a method step_state"),
        ({"observation_space": spaces.Dict(a=spaces.Discrete(2))}, "must be a Box, Discrete"),
        ({"step": lambda self, action: None}, r"has a step\(\) of its own"),
        ({"action_masks": lambda self: None}, "Define allowed_actions"),
    ],
)
def test_an_incomplete_class_is_refused(members, message):
    with pytest.raises(ValueError, match=message):
        compiled(type("Odd", (Dials,), members))


def test_a_model_compiles_the_class_unless_that_would_skip_something():
    def base(env, **settings):
        return A2CVariant.from_preset("auto", env, **settings).env.unwrapped

    assert type(base(Shop)) is type(base(Shop())) is CompiledVecEnv and base(Shop).num_envs == 8
    assert type(base("CartPole-v1", vectorize="compiled")) is CompiledVecEnv
    uncompiled = [
        base("CartPole-v1"),
        base(Shop, vectorize="dummy"),
        base(Shop, wrappers=["NormalizeReward"]),
        base(gym.wrappers.NormalizeReward(Shop())),
        base(Monitor(Shop())),
    ]
    assert {type(each) for each in uncompiled} == {DummyVecEnv}


@pytest.mark.parametrize("vectorize", ["dummy", "compiled"])
def test_the_setting_replaces_the_classs_time_limit(vectorize):
    model = A2CVariant.from_preset({}, Dials, max_episode_steps=20, vectorize=vectorize).learn(45)
    assert [episode["l"] for episode in model.ep_info_buffer] == [20, 20]
    assert model.env.envs[0].unwrapped.max_episode_steps == 20  # The methods may read it.


class Doubled(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, 2 * rewards, dones, infos


@pytest.mark.parametrize("wrap", [lambda envs: envs, VecNormalize, lambda envs: VecFrameStack(envs, 2), Doubled])
def test_training_is_that_on_the_plain_form(wrap, engine):
    settings = {"seed": 0, "use_masking": True, "engine": engine}
    ours, theirs = (A2CVariant("MlpPolicy", wrap(make(Shop)), **settings).learn(300) for make in (compiled, plain))
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)
    assert [each["l"] for each in ours.ep_info_buffer] == [each["l"] for each in theirs.ep_info_buffer] != []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [Shop, "Pendulum-v1"])
def test_a_checkpoint_resumes_exactly(env, tmp_path):
    model = A2CVariant("MlpPolicy", compiled(env), seed=0, normalize_values=True).learn(450)
    model.save_checkpoint(tmp_path / "run.zip")
    resumed = A2CVariant.load_checkpoint(tmp_path / "run.zip", compiled(env, seed=9))
    for each in (model, resumed):
        each.learn(600, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), weights(resumed))
    assert [each["r"] for each in model.ep_info_buffer] == [each["r"] for each in resumed.ep_info_buffer]


@pytest.mark.parametrize(("form", "backend"), [(compiled, "thread"), (compiled, "process"), (None, "thread")])
def test_a3cs_workers_share_out_the_copies(form, backend):
    with A3C("MlpPolicy", form(Dials, 4) if form else Dials, n_workers=2, backend=backend, seed=0) as model:
        model.learn(600)
        assert {episode["l"] for episode in model.ep_info_buffer} == {7}
        model.env.set_attr("pay", 0.0)
        assert not model.learn(3000).ep_info_buffer[-1]["r"]


def test_a_study_gives_the_same_scores_and_its_report_says_what_ran(tmp_path):
    variants = {"plain": {}, "port": {"vectorize": "compiled"}}
    base = {"steps": 400, "n_envs": 2, "eval": {"every": 200, "episodes": 3}}
    results = Study(["CartPole-v1"], seeds=1, base=base, variants=variants).run(tmp_path, jobs=0, progress=False)
    plain_scores, port_scores = (list(curve["score"]) for _, curve in results.curves.groupby("variant"))
    assert plain_scores == port_scores and len(port_scores) == 3
    for column in ("steps", "updates", "entropy", "value_loss", "grad_norm"):
        np.testing.assert_allclose(*(curve[column] for _, curve in results.curves.groupby("variant")), rtol=1e-4)
    assert "“port” trained and was evaluated on compiled" in results.report().read_text()


def test_without_the_jit_a_debugger_reaches_the_users_code():
    script = """
import sys
from tests.envs.compiled.simulators import *
seen = set()
sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
assert sum(assert_same_steps(compiled(Shop), compiled(Shop), 30)) and "step_state" in seen
assert_same_steps(compiled(Shop), plain(Shop), 30)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


def test_a_later_time_limit_around_the_same_object_replaces_the_earlier():
    env = Dials()
    for limit, length in [(3, 3), (5, 5), (50, 7)]:
        model = A2CVariant("MlpPolicy", gym.wrappers.TimeLimit(env, limit)).learn(10)
        assert {episode["l"] for episode in model.ep_info_buffer} == {length}
