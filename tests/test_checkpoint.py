import json
import math
import os
import signal
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint, list_checkpoints
from tests.long_runs import (
    RUNS,
    At,
    async_vector,
    cartpoles,
    counting_schedule,
    exit_code,
    finish,
    forked,
    in_processes,
    learned,
    outcome,
    run_script,
    small_model,
    wait_for,
)
from tests.toy_envs import Diary, diaries

pytestmark = pytest.mark.filterwarnings("error:New episodes begin")

STEPS, MIDDLE = 240, 97
MOMENTS = ["between updates", "in a rollout"]

RESUME_ALL = """
    import json, warnings
    from pathlib import Path
    import torch as th
    from sb3_a2c_variants import A2CVariant
    from tests.long_runs import RUNS, finish, outcome

    th.set_num_threads(1)
    warnings.filterwarnings("error", "New episodes begin")
    outcomes = {}
    for path in Path(sys.argv[1]).glob("*/*.zip"):
        try:
            model = A2CVariant.load_checkpoint(path, RUNS[path.stem][0]())
            outcomes[f"{path.parent.name}: {path.stem}"] = outcome(finish(model, int(sys.argv[2])))
            model.env.close()
        except Exception as error:
            outcomes[f"{path.parent.name}: {path.stem}"] = {"error": repr(error)}
    print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Of each run when it never stopped, and when one new process took it up from each of two checkpoints."""
    folder, unbroken = tmp_path_factory.mktemp("runs"), {}
    for name, (make_env, settings) in RUNS.items():
        between, within = (folder / moment / f"{name}.zip" for moment in MOMENTS)
        model = small_model(make_env(), **settings)
        model.learn(STEPS, [At(MIDDLE // 3, lambda model, path=between: model.save_checkpoint(path)), At(MIDDLE)])
        model.save_checkpoint(within)
        if settings.get("seed", 0) is None:
            finish(model, STEPS)
        else:
            model.env.close()
            model = small_model(make_env(), **settings).learn(STEPS)
        unbroken[name] = outcome(model)
        model.env.close()
    return unbroken, json.loads(run_script(RESUME_ALL, folder, str(STEPS), folder=folder))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumed_in_a_new_process_ends_exactly_as_one_that_never_stopped(outcomes, name):
    unbroken, resumed = outcomes
    for moment in MOMENTS:
        assert resumed[f"{moment}: {name}"] == unbroken[name], moment


@pytest.mark.parametrize("stop", [3, 15, 16, STEPS - 3, STEPS])
def test_a_stop_at_the_edge_of_a_rollout_or_of_the_run_loses_nothing(tmp_path, stop):
    small_model(learning_rate="lin_0.01").learn(STEPS, At(stop)).save_checkpoint(tmp_path / "run")
    resumed = finish(A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()), STEPS)
    assert outcome(resumed) == outcome(small_model(learning_rate="lin_0.01").learn(STEPS))


@pytest.mark.parametrize("event", ["rollout_start", "step", "rollout_end"])
def test_a_checkpoint_asked_for_in_a_rollout_waits_for_its_update(tmp_path, event):
    model = small_model().learn(STEPS, At(20, lambda model: model.save_checkpoint(tmp_path / "run"), event))
    resumed = A2CVariant.load_checkpoint(tmp_path / "run", cartpoles())
    assert (resumed.num_timesteps, resumed._n_updates) == (30, 2)
    assert outcome(finish(resumed, STEPS)) == outcome(model)


def test_a_checkpoint_before_the_first_step_is_the_whole_run(tmp_path):
    small_model().save_checkpoint(tmp_path / "run")
    resumed = finish(A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()), STEPS)
    assert outcome(resumed) == outcome(small_model().learn(STEPS))


def test_a_schedule_that_keeps_state_is_neither_advanced_nor_restarted(tmp_path):
    expected = outcome(small_model(ent_coef=counting_schedule()).learn(STEPS))
    model = small_model(ent_coef=counting_schedule()).learn(STEPS, AutoCheckpoint(tmp_path, every_steps=120))
    resumed = finish(A2CVariant.load_checkpoint(tmp_path / "checkpoint_120.zip", cartpoles()), STEPS)
    assert outcome(model) == outcome(resumed) == expected


def test_a_rate_set_through_lr_schedule_is_kept(tmp_path):
    model = small_model()
    model.lr_schedule = lambda _: 0.05
    model.learn(30).save_checkpoint(tmp_path / "run")
    assert outcome(finish(A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()), 60)) == outcome(finish(model, 60))


def test_settings_can_be_changed_on_the_way(tmp_path):
    model = small_model().learn(STEPS, At(MIDDLE))
    model.save_checkpoint(tmp_path / "run")
    resumed = A2CVariant.load_checkpoint(tmp_path / "run", cartpoles(), gamma=0.5, learning_rate=0.01, seed=0)
    model.gamma, model.learning_rate = 0.5, 0.01
    assert outcome(finish(resumed, STEPS)) == outcome(finish(model, STEPS))
    with pytest.raises(ValueError, match="own random streams"):
        A2CVariant.load_checkpoint(tmp_path / "run", cartpoles(), seed=1)


@pytest.mark.parametrize("name", ["use_masking", "full_episodes"])
@pytest.mark.parametrize("before", [False, True])
def test_an_open_rollout_of_another_kind_is_dropped(tmp_path, name, before):
    small_model(diaries(), **{name: before}).learn(STEPS, At(3)).save_checkpoint(tmp_path / "run")
    resumed = A2CVariant.load_checkpoint(tmp_path / "run", diaries(), **{name: not before})
    buffer = resumed.learn(1, reset_num_timesteps=False).rollout_buffer
    assert resumed.num_timesteps == 3 + 3 * buffer.pos
    assert len(buffer.masks) == buffer.pos * resumed.use_masking
    assert (buffer.episode_lengths is not None) == resumed.full_episodes


def test_a_plain_save_is_not_taken_for_a_checkpoint_but_a_checkpoint_opens_as_a_model(tmp_path):
    model = small_model().learn(30)
    model.save(tmp_path / "model"), model.save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match=r"not a checkpoint.*load\(\)"):
        A2CVariant.load_checkpoint(tmp_path / "model", cartpoles())
    for algorithm in (A2CVariant, A2C):
        np.testing.assert_array_equal(learned(algorithm.load(tmp_path / "run")), learned(model))


@pytest.mark.parametrize("env_id", ["LunarLander-v3", "InvertedPendulum-v5"])
def test_where_the_world_cannot_be_restored_new_episodes_begin_and_all_else_is_kept(tmp_path, env_id):
    def make_env():
        return VecNormalize(make_vec_env(env_id, 2))

    first = []
    note_first = At(0, lambda model: first.append(model.env.get_original_obs()), "rollout_start")
    model = small_model(make_env(), ent_coef="auto").learn(STEPS, [note_first, At(MIDDLE)])
    model.save_checkpoint(tmp_path / "run")
    with pytest.warns(UserWarning, match=r"New episodes begin.*leaves part of its state out"):
        resumed = A2CVariant.load_checkpoint(tmp_path / "run", make_env())
    np.testing.assert_array_equal(learned(resumed), learned(model))
    np.testing.assert_array_equal(resumed.env.obs_rms.var, model.env.obs_rms.var)
    assert (resumed.num_timesteps, resumed.learner.tuner) == (model.num_timesteps, model.learner.tuner)

    note_first.event = "rollout_start"
    resumed.learn(10, note_first, reset_num_timesteps=False)
    assert resumed.rollout_buffer.episode_starts[0].all()
    assert not np.array_equal(*first), "the run's first episodes were played again"


def test_another_number_of_environments_begins_new_episodes(tmp_path):
    small_model().learn(STEPS, At(MIDDLE)).save_checkpoint(tmp_path / "run")
    with pytest.warns(UserWarning, match="had 3 environments, not 2"):
        resumed = A2CVariant.load_checkpoint(tmp_path / "run", cartpoles(2))
    assert resumed.learn(10, reset_num_timesteps=False).num_timesteps == 109


def test_weights_that_have_overflowed_do_not_push_out_a_good_checkpoint(tmp_path, engine):
    model = small_model(engine=engine, learning_rate=lambda left: 1e-3 if left > 0.5 else 3e38)
    with pytest.raises(FloatingPointError, match="no checkpoint was written"):
        model.learn(STEPS, AutoCheckpoint(tmp_path, every_steps=1, keep=1))
    assert list(list_checkpoints(tmp_path)) == [105]
    assert np.isfinite(learned(A2CVariant.load(latest_checkpoint(tmp_path)))).all()


def test_the_callback_keeps_the_newest_few_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "best_model.zip").touch(), (tmp_path / ".checkpoint_5.zip.0badcafe.partial").touch()
    assert latest_checkpoint(tmp_path) is None and latest_checkpoint(tmp_path / "missing") is None
    model = small_model().learn(STEPS, AutoCheckpoint(tmp_path, every_steps=40, keep=4))
    names = {"best_model.zip", *(f"checkpoint_{step}.zip" for step in (120, 165, 210, 240))}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert latest_checkpoint(tmp_path).name == "checkpoint_240.zip"
    assert outcome(model) == outcome(small_model().learn(STEPS))


def test_the_callback_writes_by_the_clock(tmp_path, monkeypatch):
    model = small_model()
    monkeypatch.setattr("sb3_a2c_variants.checkpoint.monotonic", lambda: model.num_timesteps)
    model.learn(STEPS, AutoCheckpoint(tmp_path, every_minutes=1.5, keep=9))
    assert list(list_checkpoints(tmp_path)) == [90, 180, 240]


def test_the_callback_refuses_before_the_first_step_what_would_fail_later(tmp_path):
    small_model().learn(30, AutoCheckpoint(tmp_path))
    with pytest.raises(FileExistsError, match=r"step 30.*reset_num_timesteps=False"):
        small_model().learn(30, AutoCheckpoint(tmp_path))
    with pytest.raises(TypeError, match="use CheckpointCallback"):
        small_model(algorithm=A2C).learn(30, AutoCheckpoint(tmp_path / "stock"))
    model = small_model()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot pickle"):
        model.learn(30, AutoCheckpoint(tmp_path / "lock"))
    assert model.num_timesteps == 0


def test_the_callback_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=small_model().learn, args=(30, AutoCheckpoint(tmp_path)))
    thread.start(), thread.join()
    assert list(list_checkpoints(tmp_path)) == [30]


def test_sigusr1_writes_one_checkpoint_and_training_goes_on(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    send = At(20, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    small_model().learn(STEPS, [AutoCheckpoint(tmp_path), send])
    assert list(list_checkpoints(tmp_path)) == [30, STEPS]
    with pytest.raises(ZeroDivisionError):
        small_model().learn(STEPS, [AutoCheckpoint(tmp_path / "other"), At(20, lambda _: 1 / 0)])
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)] == handlers


@pytest.mark.parametrize("dies", [False, True], ids=["alone", "with a simulator"])
def test_sigterm_reaches_the_earlier_handler_after_the_checkpoint(tmp_path, dies):
    def send(model):
        os.kill(os.getpid(), signal.SIGTERM)
        if dies:
            raise ConnectionError

    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.extend(list_checkpoints(tmp_path)))
    try:
        with pytest.raises(ConnectionError) if dies else nullcontext():
            small_model().learn(STEPS, [At(20, send), AutoCheckpoint(tmp_path)])
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [21]


@pytest.mark.parametrize(
    "make_env",
    [cartpoles, lambda: in_processes(Diary), lambda: async_vector([Diary] * 2)],
    ids=["one process", "several", "an async vector"],
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_job_that_is_signalled_at_any_moment_goes_on_exactly(tmp_path, engine, make_env, number):
    def job():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        small_model(make_env(), engine=engine).learn(math.inf, AutoCheckpoint(tmp_path, every_steps=60, keep=2))

    unbroken = small_model(make_env(), engine=engine).learn(30)
    with forked(job) as process:
        wait_for(lambda: len(list_checkpoints(tmp_path)) > 1)
        os.killpg(process.pid, signal.SIGUSR1)
        before = max(list_checkpoints(tmp_path))
        wait_for(lambda: max(list_checkpoints(tmp_path), default=0) > before + 60)
        os.killpg(process.pid, number)
        assert exit_code(process) == -number
    resumed = A2CVariant.load_checkpoint(latest_checkpoint(tmp_path), make_env())
    steps = resumed.num_timesteps + 60
    assert outcome(finish(resumed, steps)) == outcome(finish(unbroken, steps))
    resumed.env.close(), unbroken.env.close()


@pytest.fixture
def ctrl_c():
    """Also where the tests were started in the background, which makes Python ignore it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda _: os.kill(os.getpid(), signal.SIGINT)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_ctrl_c_leaves_a_checkpoint_that_goes_on_exactly(tmp_path, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        small_model().learn(STEPS, [At(20, ctrl_c), AutoCheckpoint(tmp_path)])
    assert list(list_checkpoints(tmp_path)) == [21]
    resumed = A2CVariant.load_checkpoint(latest_checkpoint(tmp_path), cartpoles())
    assert outcome(finish(resumed, STEPS)) == outcome(small_model().learn(STEPS))


def test_a_second_ctrl_c_does_not_wait_and_still_keeps_the_weights(tmp_path, ctrl_c):
    def stuck(model):
        ctrl_c(model), ctrl_c(model)
        pytest.fail("The second Ctrl-C was held back.")

    model = small_model()
    with pytest.raises(KeyboardInterrupt):
        model.learn(STEPS, [At(20, stuck), AutoCheckpoint(tmp_path)])
    np.testing.assert_array_equal(learned(A2CVariant.load(latest_checkpoint(tmp_path))), learned(model))


def test_damaged_checkpoints_neither_block_nor_push_out_whole_ones(tmp_path):
    small_model().learn(90, AutoCheckpoint(tmp_path, every_steps=30))
    for step in (60, 90):
        os.truncate(tmp_path / f"checkpoint_{step}.zip", 5000)
    with pytest.warns(UserWarning, match="is damaged"):
        resumed = A2CVariant.load_checkpoint(latest_checkpoint(tmp_path), cartpoles())
    resumed.learn(15, AutoCheckpoint(tmp_path, keep=2), reset_num_timesteps=False)
    assert list(list_checkpoints(tmp_path)) == [30, 45]
