"""Whatever ends a run, it ends soon, the model is whole and nothing is left behind."""

import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_a2c_variants import A3C
from tests.a3c.toys import Calls, DyingSGD, Scripted, fails_once, noted, weights
from tests.long_runs import wait_for

BACKENDS = ["thread", "process"]


def assert_whole_and_clean(model, tmp_path):
    assert not [child for child in multiprocessing.active_children() if "A3C" in child.name]
    before = weights(model)
    time.sleep(0.1)
    model.save(tmp_path / "model")
    assert np.isfinite(before).all() and np.array_equal(weights(A3C.load(tmp_path / "model")), before)
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {model._n_updates} != {0}


def stuck_and(fault, notes, hang="hang"):
    """One worker gets stuck, and the other meets its fault well after that."""
    return [partial(Scripted, hang, at=10, notes=notes), partial(Scripted, fault, at=300, delay=0.004, notes=notes)]


@pytest.mark.parametrize(
    ("backend", "fault", "hang", "kind", "message"),
    [
        ("thread", "raise", "hang", KeyError, "the simulator broke"),
        ("thread", "nan", "hang in reset", FloatingPointError, "reward of environment 1 at step"),
        ("process", "raise", "hang in reset", KeyError, "the simulator broke"),
        ("process", "die", "hang", RuntimeError, "worker 1 was killed by signal 9"),
    ],
)
def test_a_workers_fault_ends_learn_while_another_is_stuck(backend, fault, hang, kind, message, tmp_path):
    notes = tmp_path / "notes"
    model = A3C("MlpPolicy", stuck_and(fault, notes, hang), n_workers=2, backend=backend)
    with pytest.raises(kind, match=message) as caught:
        model.learn(10**9)
    assert time.time() - noted(notes, fault)[0] < 2
    if fault == "raise":
        assert 'raise KeyError("the simulator broke")' in "".join(traceback.format_exception(caught.value))
    assert_whole_and_clean(model, tmp_path)
    if backend == "thread":
        model.set_env([Scripted] * 2)
        steps = model.num_timesteps
        assert model.learn(100, reset_num_timesteps=False).num_timesteps >= steps + 100 > 300


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cause", ["stop", "ctrl-c"])
def test_a_stop_or_ctrl_c_ends_learn_while_a_worker_is_stuck(backend, cause, tmp_path):
    notes, asked = tmp_path / "notes", []
    model = A3C("MlpPolicy", stuck_and(None, notes), n_workers=2, backend=backend)

    def stop_once_stuck(callback):
        if callback.n_calls > 20 and noted(notes, "hang"):
            asked.append(time.time())
            return False

    def interrupt_once_stuck():
        while not noted(notes, "hang"):
            time.sleep(0.05)
        asked.append(time.time())
        os.kill(os.getpid(), signal.SIGINT)

    if cause == "stop":
        model.learn(10**9, Calls(stop_once_stuck))
    else:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt_once_stuck, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            model.learn(10**9)
        signal.signal(signal.SIGINT, handler)
    assert time.time() - asked[0] < 2
    assert_whole_and_clean(model, tmp_path)


def test_a_thread_that_comes_unstuck_changes_nothing_and_until_then_its_envs_are_refused():
    release = threading.Event()

    class Waiting(Scripted):
        def step(self, action):
            release.wait(60)
            return super().step(action)

    env = DummyVecEnv([Waiting, Scripted])
    with A3C("MlpPolicy", env, n_steps=1) as model:
        before = weights(model.learn(10**9, lambda *_: model.num_timesteps < 50))
        with pytest.raises(RuntimeError, match=r"worker 0 is still stuck.*set_env"):
            model.learn(10)
        release.set()
        wait_for(lambda: not any(worker.is_alive() for worker in model._pool._stuck))
        assert np.array_equal(weights(model), before) and env.envs[0].steps == 1
        assert model.learn(10).num_timesteps >= 10


@pytest.mark.parametrize(("backend", "fault"), [("thread", "raise"), ("process", "die")])
def test_a_failed_environment_is_replaced(backend, fault, tmp_path):
    functions = [partial(Scripted, delay=0.05), partial(fails_once, fault, tmp_path / "notes")]
    with A3C("MlpPolicy", functions, n_workers=2, backend=backend, max_worker_restarts=1) as model:
        with pytest.warns(RuntimeWarning, match=r"worker 1 gets a new environment \(restart 1 of 1\)"):
            model.learn(1000)
        # The failed environment's three whole rollouts count, and the one that it broke does not.
        assert sum(model.env.get_attr("steps")) + 15 == model.num_timesteps >= 1000


def test_a_process_that_dies_with_the_lock_and_unreported_updates_is_replaced(tmp_path):
    policy_kwargs = {"optimizer_class": DyingSGD, "optimizer_kwargs": {"flag": str(tmp_path / "died")}}
    model = A3C(
        "MlpPolicy", Scripted, n_workers=2, backend="process", max_worker_restarts=1, policy_kwargs=policy_kwargs
    )
    with model, pytest.warns(RuntimeWarning, match="killed by signal 9"):
        model.learn(1500, Calls())
    assert 1500 <= model.num_timesteps == 5 * next(iter(model.policy.optimizer.state.values()))["count"]


def test_restarts_run_out(tmp_path):
    model = A3C("MlpPolicy", partial(Scripted, "raise", notes=tmp_path / "notes"), n_workers=1, max_worker_restarts=2)
    with pytest.warns(RuntimeWarning), pytest.raises(KeyError):
        model.learn(1000)
    assert len(noted(tmp_path / "notes", "raise")) == len(noted(tmp_path / "notes", "closed")) == 3


def test_a_call_that_meets_a_failure_is_answered_by_the_new_environment():
    is_called, answers = threading.Event(), []

    class Failing(Scripted):
        def step(self, action):
            is_called.wait(60)
            raise KeyError

    def ask(callback):
        if callback.n_calls == 1:
            is_called.set()
            answers.extend(callback.training_env.get_attr("offset"))

    in_turn = iter([Failing(), Scripted(offset=3)])
    functions = [partial(Scripted, offset=1), partial(Scripted, offset=2), lambda: next(in_turn)]
    with A3C("MlpPolicy", functions, max_worker_restarts=1) as model, pytest.warns(RuntimeWarning, match="worker 2"):
        assert model.learn(1000, Calls(ask)).num_timesteps >= 1000 and answers == [1, 2, 3]


@pytest.mark.parametrize("wait", [lambda callback: callback.training_env.get_attr("steps"), lambda _: time.sleep(0.03)])
def test_a_fault_ends_learn_while_a_callback_waits_for_a_stuck_worker_or_is_slow(wait, tmp_path):
    notes = tmp_path / "notes"
    functions = [partial(Scripted, "hang", at=1), partial(Scripted, delay=0.001), partial(Scripted, delay=0.001)]
    functions.append(partial(Scripted, "raise", at=1, delay=0.5, notes=notes))
    with A3C("MlpPolicy", functions, n_steps=2) as model, pytest.raises(KeyError):
        model.learn(10**9, Calls(wait))
    assert time.time() - noted(notes, "raise")[0] < 2


def raise_empty(callback):
    queue.SimpleQueue().get_nowait()


@pytest.mark.parametrize(
    ("action", "kind"), [(raise_empty, queue.Empty), (lambda callback: callback.model.close(), RuntimeError)]
)
def test_a_callback_that_raises_or_closes_the_model_ends_learn_and_training_goes_on(action, kind, tmp_path):
    with A3C("MlpPolicy", Scripted, n_workers=2) as model:
        with pytest.raises(kind):
            model.learn(10**9, Calls(action))
        assert_whole_and_clean(model, tmp_path)
        steps = model.num_timesteps
        assert model.learn(100, reset_num_timesteps=False).num_timesteps >= steps + 100


def test_only_the_silent_worker_is_named_and_the_end_does_not_wait_for_it():
    functions = [partial(Scripted, delay=0.001), partial(Scripted, "hang", at=1)]
    A3C("MlpPolicy", Scripted).learn(5).close()  # Compiling is silence too.
    with A3C("MlpPolicy", functions, silence_warning=1) as model, pytest.warns(RuntimeWarning) as caught:
        assert model.learn(300).num_timesteps == 300 == 5 * model._n_updates
    assert [str(each.message)[:48] for each in caught] == ["A3C worker 1 has finished no rollout for 1 s. It"]


SCRIPT = """
import sys
from functools import partial
from sb3_a2c_variants import A3C
from tests.a3c.toys import Scripted

if __name__ == "__main__":
    functions = [partial(Scripted, "hang", at=1), partial(Scripted, delay=0.001)]
    model = A3C("MlpPolicy", functions, n_workers=2, backend=sys.argv[1])
    model.learn(10**9, lambda *_: model.num_timesteps != 200 or print("training", flush=True) or sys.argv[2] == "go on")
"""


def run_script(tmp_path, *arguments):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, tmp_path / "script.py", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def test_a_stuck_thread_does_not_keep_the_interpreter(tmp_path):
    with run_script(tmp_path, "thread", "stop") as script:
        assert script.stdout.readline() == "training\n" and script.wait(30) == 0


def test_workers_end_when_the_caller_is_killed(tmp_path):
    with run_script(tmp_path, "process", "go on") as script:
        assert script.stdout.readline() == "training\n"
        children = psutil.Process(script.pid).children()
        script.kill()
    alive = psutil.wait_procs(children, timeout=8)[1]
    assert len(children) >= 2 and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
