"""Checkpoints, faults and legal input under A3C. The process backend is tried once for each, as it starts slowly."""

import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_a2c_variants import A3C
from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint, list_checkpoints
from tests.long_runs import At, cartpoles, in_processes, learned, small_model, wait_for
from tests.test_faults import Faulty, assert_finite_statistics, second_is
from tests.test_legal_input import PLAIN, Shifted, Thrifty
from tests.toy_envs import Diary

BACKENDS = pytest.mark.parametrize("backend", ["thread", "process"])
OWN = {"n_workers": 2, "vtrace": True, "max_worker_restarts": 0, "silence_warning": 5.0}


def a3c(env=None, **settings):
    return small_model(env, A3C, **settings)


def new_episodes_begin():
    return pytest.warns(UserWarning, match="New episodes begin.*A3C")


@pytest.mark.parametrize(
    "make_env", [cartpoles, lambda: in_processes(Diary), lambda: "CartPole-v1", lambda: lambda: cartpoles(2)]
)
def test_a_checkpoint_keeps_all_but_the_episodes(tmp_path, engine, make_env):
    def build():
        env = make_env()
        return env if isinstance(env, str) else (lambda: VecNormalize(env())) if callable(env) else VecNormalize(env)

    with a3c(build(), engine=engine, ent_coef="auto", learning_rate="lin_0.01", **OWN) as model:
        model.learn(600, [AutoCheckpoint(tmp_path, every_steps=100, keep=9), At(300)])
    with new_episodes_begin():
        resumed = A3C.load_checkpoint(latest_checkpoint(tmp_path), build())
    with resumed:
        np.testing.assert_array_equal(learned(resumed), learned(model))
        for name in [*OWN, "num_timesteps", "ep_info_buffer", "learning_rate"]:
            assert getattr(resumed, name) == getattr(model, name), name
        assert resumed.learner.state_dict() == model.learner.state_dict()
        if normalizer := model.get_vec_normalize_env():
            np.testing.assert_array_equal(resumed.get_vec_normalize_env().obs_rms.var, normalizer.obs_rms.var)
        resumed.learn(600 - resumed.num_timesteps, AutoCheckpoint(tmp_path), reset_num_timesteps=False)
    assert 600 <= resumed.num_timesteps < 640 and resumed._n_updates > model._n_updates
    np.testing.assert_array_equal(learned(A2C.load(latest_checkpoint(tmp_path))), learned(resumed))
    model.env.close(), resumed.env.close()


JOB = """
import sys
from sb3_a2c_variants import A3C
from sb3_a2c_variants.checkpoint import AutoCheckpoint

if __name__ == "__main__":
    model = A3C("MlpPolicy", "CartPole-v1", n_workers=2, backend=sys.argv[2])
    model.learn(float("inf"), AutoCheckpoint(sys.argv[1], every_steps=2000, keep=1000))
"""


@BACKENDS
def test_signals_to_every_process_of_the_job(tmp_path, backend):
    def steps():
        return list(list_checkpoints(tmp_path))

    (tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, tmp_path / "job.py", tmp_path, backend]
    job = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(steps)
        os.killpg(job.pid, signal.SIGUSR1)
        before = steps()[-1]
        wait_for(lambda: steps()[-1] >= before + 6000 or job.poll() is not None)
        assert job.poll() is None
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(60) == -signal.SIGTERM and job.communicate(timeout=60)[1] == ""
    finally:
        job.kill()
    with new_episodes_begin():
        resumed = A3C.load_checkpoint(latest_checkpoint(tmp_path), "CartPole-v1", backend="thread")
    with resumed:
        assert resumed.learn(100, reset_num_timesteps=False).num_timesteps >= before + 6100


@pytest.mark.parametrize(
    ("backend", "quantity", "when", "named"),
    [
        ("thread", "observation", 7, "observation"),
        ("thread", "observation", 8, "terminal observation"),
        ("thread", "reset", 0, "observation"),
        ("thread", "reward", 10, "reward"),
        ("process", "observation", 8, "terminal observation"),
    ],
)
def test_a_number_that_is_not_finite_is_located_and_touches_nothing(backend, quantity, when, named):
    env = VecNormalize(second_is(DummyVecEnv, quantity, when, lambda value: value * np.nan))
    with a3c(env, n_workers=3 if backend == "thread" else 2, backend=backend) as model:
        with pytest.raises(FloatingPointError, match=rf"The {named} of environment 1 at step \d+"):
            model.learn(math.inf)
        assert np.isfinite(learned(model)).all()
        assert_finite_statistics(model)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_that_is_not_finite_touches_nothing_and_training_goes_on(engine):
    with a3c(lambda: Faulty("reward", 6, lambda _: 3e38), n_workers=1, vf_coef=100, engine=engine) as model:
        with pytest.raises(FloatingPointError, match="The gradient of environment 0 at step 6 "):
            model.learn(100)
        expected = small_model(DummyVecEnv([Faulty]), vf_coef=100, engine=engine).learn(5)
        np.testing.assert_array_equal(learned(model), learned(expected))
        assert np.isfinite(learned(model.learn(5, reset_num_timesteps=False))).all()


@pytest.mark.parametrize(
    ("odd", "plain"),
    [(Thrifty, Diary), (lambda: Shifted("discrete"), lambda: Diary(PLAIN["discrete"], PLAIN["discrete"]))],
    ids=["reused arrays", "a start"],
)
def test_legal_input_trains_as_its_plain_twin(odd, plain):
    with a3c(odd, n_workers=1) as model, a3c(plain, n_workers=1) as twin:
        np.testing.assert_array_equal(learned(model.learn(60)), learned(twin.learn(60)))


@pytest.mark.parametrize(
    "given",
    [{"n_workers": 0}, {"backend": "threads"}, {"vtrace": "yes"}, {"max_worker_restarts": -1}, {"silence_warning": 0}],
    ids=str,
)
def test_its_own_arguments_are_checked_at_construction_and_in_load(tmp_path, given):
    small_model().save(tmp_path / "model")
    for attempt in (a3c, lambda **given: A3C.load(tmp_path / "model", **given)):
        with pytest.raises(ValueError, match=f"{next(iter(given))}=.* is not allowed"):
            attempt(**given)
        with pytest.raises(TypeError, match="Did you mean 'n_workers'"):
            attempt(num_workers=2)
