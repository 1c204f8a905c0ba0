"""On a GPU: the updates against the reference and the CPU, and files that go from one device to the other."""

import gc
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_a2c_variants import A3C, A2CVariant
from tests.a3c.test_updates import SAME_UPDATES, trained_twice
from tests.engines.torch import test_recurrent as recurrent
from tests.long_runs import (
    NORMALIZERS,
    ON_EITHER_ENGINE,
    ON_TORCH,
    At,
    OwnForward,
    cartpoles,
    finish,
    learned,
    outcome,
    pendulums,
    run_script,
    small_model,
)
from tests.reference import assert_same_training, assert_trains_as_the_reference
from tests.stock import Hooks
from tests.study.conftest import USER_CODE, tiny_study
from tests.test_reference import EVERYTHING, VARIANTS
from tests.toy_envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, UNIT_BOX, Diary, diaries

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:New episodes begin", "error:RNN module weights"),
]

STEPS, MIDDLE = 240, 97
RUNS = {
    name: run
    for name, run in (ON_EITHER_ENGINE | ON_TORCH).items()
    if not any(word in name for word in ("natural gradient", "no seed", "processes", "vector"))
} | {
    "normalizers": (pendulums, NORMALIZERS),
    "normalizers, Dict": (partial(diaries, observations="dict"), NORMALIZERS | {"policy": "MultiInputPolicy"}),
}
# The others' actions come from the model's own stream, which is the same on every device.
DRAW_ON_THE_DEVICE = {"dropout, SGD", "own policy, gSDE"}


@pytest.fixture(autouse=True)
def exact_arithmetic():
    """By default cuDNN rounds to 10 bits, and may add in any order."""
    with th.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def assert_right(env, policy=None, **settings):
    model = assert_trains_as_the_reference(env, policy, device="cuda", **settings)
    assert all(each.is_cuda for each in model.policy.parameters())


def assert_same_on_both(build, steps):
    on_cpu, on_gpu = build(device="cpu"), build(device="cuda")
    first = {name: weight.detach().clone() for name, weight in on_cpu.policy.named_parameters()}
    gpu, cpu = on_gpu.learn(steps).policy, on_cpu.learn(steps).policy
    assert gpu.device.type == "cuda"
    assert_same_training(gpu, gpu.optimizer, cpu, cpu.optimizer, first)
    th.testing.assert_close(*(dict(each.named_buffers()) for each in (gpu, cpu)), check_device=False, rtol=1e-3, atol=0)


# Updates


@pytest.mark.parametrize("actions", [*ACTION_SPACES, "gsde"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_and_action_space(variant, actions):
    env = diaries(4, actions="box" if actions == "gsde" else actions)
    assert_right(env, use_sde=actions == "gsde", **VARIANTS[variant])


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_each_observation_space(observations):
    assert_right(diaries(observations=observations), **EVERYTHING)


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
def test_masks_and_the_probability_floor(actions):
    assert_right(diaries(actions=actions), use_masking=True, ent_coef=0.3, probability_floor=0.9)


@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, RMSpropTFLike, th.optim.Adam, th.optim.SGD])
def test_each_optimizer(optimizer):
    policy_kwargs = {"optimizer_class": optimizer, "optimizer_kwargs": {"weight_decay": 0.01}}
    assert_right(diaries(), policy_kwargs=policy_kwargs, learning_rate=0.003, critic_learning_rate=0.01)


@pytest.mark.parametrize("actions", ["discrete", "box"])
def test_a_custom_policy(actions):
    assert_right(diaries(actions=actions), OwnForward, use_sde=actions == "box", **EVERYTHING)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("policy", ["CnnPolicy", "CnnLstmPolicy", "MultiInputPolicy", "MultiInputLstmPolicy"])
def test_images(policy, shared):
    env = diaries(2, observations=IMAGE if "Cnn" in policy else spaces.Dict(image=IMAGE, vector=UNIT_BOX))
    policy_kwargs = {"share_features_extractor": shared, "optimizer_class": th.optim.SGD}
    policy_kwargs |= recurrent.SMALL if "Lstm" in policy else {}
    assert_right(env, policy, steps=20, policy_kwargs=policy_kwargs, learning_rate=0.01, stop_gradient=False)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("layout", recurrent.LAYOUTS)
@pytest.mark.parametrize("variant", recurrent.VARIANTS)
def test_each_lstm_layout_and_variant(variant, layout, layers):
    policy_kwargs = recurrent.SMALL | recurrent.LAYOUTS[layout] | {"n_lstm_layers": layers}
    env = diaries(time_limit=4, end_chance=0.15)
    assert_right(env, "MlpLstmPolicy", steps=20, policy_kwargs=policy_kwargs, **recurrent.VARIANTS[variant])


@pytest.mark.parametrize("name", sorted(RUNS.keys() - DRAW_ON_THE_DEVICE))
def test_one_seed_gives_the_same_run_on_both_devices(name):
    make_env, settings = RUNS[name]
    assert_same_on_both(lambda device: small_model(make_env(), device=device, **settings), 90)


# Using a model


@pytest.mark.parametrize("name", RUNS)
def test_predict_before_and_after_training(name):
    make_env, settings = RUNS[name]
    model = small_model(make_env(), device="cuda", **settings)
    for _ in range(2):
        observation = model.observation_space.sample()
        assert model.action_space.contains(model.predict(observation)[0])
        ours, stocks = (each.predict(observation, deterministic=True)[0] for each in (model, model.policy))
        np.testing.assert_allclose(ours, stocks, atol=1e-6)
        model.learn(30)


def test_callbacks_see_tensors_on_the_gpu_as_in_stock():
    devices, evaluation = set(), EvalCallback(cartpoles(1), eval_freq=5, n_eval_episodes=1, verbose=0)
    note = Hooks(step=lambda self: devices.update(self.locals[key].device.type for key in ("obs_tensor", "values")))
    model = small_model(device="cuda").learn(30, [note, evaluation])
    assert devices == {"cuda"} and evaluation.last_mean_reward > 0
    assert next(model.rollout_buffer.get()).observations.is_cuda


def transfers_in(train, folder):
    """The size of each copy to the GPU and of each copy back, in any thread, as the driver saw them."""
    with th.profiler.profile(activities=[th.profiler.ProfilerActivity.CUDA]) as profile:
        train()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [[each["args"]["bytes"] for each in events if f"Memcpy {way}" in each["name"]] for way in ("HtoD", "DtoH")]


def test_what_a_rollout_and_its_update_transfer(tmp_path):
    model = A2CVariant("CnnPolicy", diaries(2, observations=IMAGE, time_limit=99), device="cuda").learn(40)
    sent, fetched = transfers_in(lambda: model.learn(10, reset_num_timesteps=False), tmp_path)
    images, outputs = 2 * 36 * 36, 2 * (4 + 1) * 4
    assert sent[:6] == 6 * [images] and max(sent[6:]) < images  # The sixth is for the last values.
    assert fetched[:5] == 5 * [outputs]


def test_dropped_models_leave_no_memory_behind():
    def held_after_a_model():
        A2CVariant("CnnPolicy", diaries(observations=IMAGE), device="cuda").learn(90)
        gc.collect()
        th.cuda.empty_cache()
        return th.cuda.memory_reserved()

    held = [held_after_a_model() for _ in range(4)]
    assert held[-1] <= held[1]


# The choice of device

WIDE = {"policy_kwargs": {"net_arch": [1024, 1024], "ortho_init": False}}


@pytest.mark.parametrize(
    ("policy", "env", "settings", "device"),
    [
        ("MlpPolicy", {}, {}, "cpu"),
        ("MlpLstmPolicy", {}, {}, "cpu"),
        ("MlpPolicy", {"n_envs": 64}, WIDE, "cuda"),
        ("CnnPolicy", {"observations": IMAGE}, {}, "cuda"),
    ],
)
def test_auto_takes_the_gpu_only_for_a_large_network(tmp_path, policy, env, settings, device):
    model = A2CVariant(policy, diaries(**env), **settings).learn(1)
    model.save(tmp_path / "model")
    loaded = A2CVariant.load(tmp_path / "model", diaries(**env)).learn(1)
    assert {each.device.type for each in (model, model.policy, loaded, loaded.policy)} == {device}


def test_the_natural_gradient_refuses_the_gpu():
    with pytest.raises(ValueError, match=r"natural_gradient=True.*device='cpu'"):
        small_model(natural_gradient=True, device="cuda")


def test_the_auto_preset_keeps_vectors_on_the_cpu():
    assert A2CVariant.from_preset("auto", Diary).learn(256).policy.device.type == "cpu"
    with pytest.raises(ValueError, match="device='cpu'"):
        A2CVariant.from_preset("auto", Diary, device="cuda")
    assert_same_on_both(partial(A2CVariant.from_preset, "auto", Diary, natural_gradient=False, seed=0), 512)


def test_the_auto_preset_takes_the_gpu_for_images():
    build = partial(A2CVariant.from_preset, "auto", partial(Diary, IMAGE), seed=0)
    assert build().learn(256).policy.device.type == "cuda"
    # Adam would blow up the rounding errors of gradients that are almost zero.
    assert_same_on_both(partial(build, policy_kwargs={"optimizer_class": th.optim.SGD}, learning_rate=0.05), 512)


# A3C


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "thread") for name in SAME_UPDATES if name != "natural gradient"), ("lstm", "process")],
)
def test_one_worker_makes_the_updates_of_a2c(name, backend, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # For a new process.
    expected = trained_twice(A2CVariant, *SAME_UPDATES[name], device="cuda")
    with trained_twice(A3C, *SAME_UPDATES[name], n_workers=1, backend=backend, device="cuda") as model:
        th.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict())
        th.testing.assert_close(*(each.policy.optimizer.state_dict()["state"] for each in (model, expected)))


@pytest.mark.parametrize(("backend", "vtrace"), [("thread", False), ("thread", True), ("process", False)])
def test_several_workers_apply_every_update(tmp_path, backend, vtrace):
    settings = {"n_workers": 2, "backend": backend, "vtrace": vtrace, "device": "cuda"}
    with A3C("CnnPolicy", partial(Diary, IMAGE), **settings) as model:
        model.learn(200, At(100, lambda model: model.save_checkpoint(tmp_path / "run")))
        assert {int(each["step"]) for each in model.policy.optimizer.state.values()} == {model.num_timesteps // 5}
        assert model.policy.device.type == "cuda" and np.isfinite(learned(model)).all()
    with A3C.load(tmp_path / "run", device="cpu") as loaded:
        assert 0 < loaded.num_timesteps < 200


@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, th.optim.Adagrad])
@pytest.mark.parametrize("has_callback", [False, True])
def test_threads_keep_the_weights_on_the_gpu(tmp_path, has_callback, optimizer):
    settings = {"policy_kwargs": {"optimizer_class": optimizer}, "n_workers": 2, "device": "cuda"}
    with A3C("CnnPolicy", partial(Diary, IMAGE), **settings) as model:
        callback = CheckpointCallback(10**6, tmp_path) if has_callback else None
        sent, fetched = transfers_in(lambda: model.learn(200, callback), tmp_path)
        weights = sum(each.nbytes for each in model.policy.parameters())
    assert sent and sum(sent + fetched) < 5 * weights  # For 40 updates. The state's size is measured once.


# Files

WITHOUT_A_GPU = """
    import os
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import json, warnings
    from pathlib import Path
    import torch as th
    from tests.test_cuda import RUNS, taken_up, write_files

    assert not th.cuda.is_available()
    warnings.filterwarnings("error", "New episodes begin")
    folder, found = Path(sys.argv[1]), {}
    for name in RUNS:
        found[name] = {"written": write_files(folder / "cpu", name, "cpu")}
        try:
            found[name]["read"] = taken_up(folder / "cuda", name, "auto")
        except Exception as error:
            found[name]["read"] = repr(error)
    print(json.dumps(found))
"""


def write_files(folder, name, device):
    """Stop in the middle of a rollout, and return what :func:`taken_up` should."""
    make_env, settings = RUNS[name]
    model = small_model(make_env(), device=device, **settings).learn(STEPS, At(MIDDLE))
    model.save(folder / f"{name} model.zip")
    model.save_checkpoint(folder / f"{name}.zip")
    return [learned(model).tolist()] * 2


def taken_up(folder, name, device):
    """The weights and the optimizer's state in the model's file and in the checkpoint. Both must train on."""
    make_env = RUNS[name][0]
    models = [
        A2CVariant.load(folder / f"{name} model.zip", make_env(), device),
        A2CVariant.load_checkpoint(folder / f"{name}.zip", make_env(), device),
    ]
    found = [learned(model).tolist() for model in models]
    for model, before in zip(models, found, strict=True):
        assert model.action_space.contains(model.predict(model.observation_space.sample())[0])
        assert learned(finish(model, STEPS)).tolist() != before
        assert device in ("auto", model.policy.device.type)
    return found


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Their folder, what the GPU wrote, and what a process without a GPU wrote and read."""
    folder = tmp_path_factory.mktemp("files")
    written = {name: write_files(folder / "cuda", name, "cuda") for name in RUNS}
    return folder, written, json.loads(run_script(WITHOUT_A_GPU, folder, folder=folder))


def test_files_from_a_gpu_open_without_one(files):
    _, written, on_cpu = files
    assert {name: str(each["read"])[:200] for name, each in on_cpu.items() if each["read"] != written[name]} == {}


def test_files_from_a_cpu_open_on_a_gpu(files):
    folder, _, on_cpu = files
    for name in RUNS:
        assert taken_up(folder / "cpu", name, "cuda") == on_cpu[name]["written"], name


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_exactly_as_one_that_never_stopped(tmp_path, name):
    make_env, settings = RUNS[name]
    write_files(tmp_path, name, "cuda")
    unbroken = outcome(small_model(make_env(), device="cuda", **settings).learn(STEPS))
    assert outcome(finish(A2CVariant.load_checkpoint(tmp_path / f"{name}.zip", make_env(), "cuda"), STEPS)) == unbroken


@pytest.mark.parametrize(("writer", "reader"), [(A2C, A2CVariant), (A2CVariant, A2C)])
def test_files_go_to_and_from_stock(tmp_path, writer, reader):
    model = writer("CnnPolicy", diaries(observations=IMAGE), device="cuda").learn(30)
    model.save(tmp_path / "model")
    for device in ("cpu", "cuda"):
        loaded = reader.load(tmp_path / "model", diaries(observations=IMAGE), device)
        np.testing.assert_array_equal(learned(loaded), learned(model))
        assert loaded.learn(30).policy.device.type == device


# Studies


def test_a_study_shares_the_gpu_among_its_runs(tmp_path):
    shutil.copy(USER_CODE, tmp_path / "my_env.py")
    variants = {"gpu": {"device": "cuda"}, "cpu": {"device": "cpu"}}
    study = tiny_study(tmp_path, base={"algorithm": "A2CVariant"}, variants=variants, seeds=3)
    runs = study.run(tmp_path / "out", jobs=2, progress=False).runs
    scores = runs.pivot(index="seed", columns="variant", values="final")
    assert scores.shape == (3, 2) and scores["gpu"].tolist() == pytest.approx(scores["cpu"].tolist())
    setups = [path.read_text() for path in tmp_path.glob("out/runs/*/setup.json")]
    assert sorted('"device": "cuda"' in each for each in setups) == [False, True]
