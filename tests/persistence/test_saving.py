import io
import json
import os
import pickle
import resource
import signal
import threading
import time
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.persistence.archive import FORMAT_VERSION, OUR_KEY, PYTHON
from sb3_a2c_variants.schedules import Cosine, Linear
from tests.long_runs import (
    SMALL,
    cartpoles,
    exit_code,
    forked,
    learned,
    pendulums,
    run_script,
    small_model,
    wait_for,
)
from tests.toy_envs import IMAGE, diaries

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*has been wrapped")

VARIANT = {
    "learning_rate": "linear(0.01, 0.002)",
    "critic_learning_rate": "cosine(0.02, 0.01, steps=500)",
    "ent_coef": "auto",
    "target_entropy": "lin_0.5",
    "bootstrap_steps": 3,
    "baseline": False,
    "stop_gradient": False,
    "full_episodes": True,
    "normalize_advantage": True,
    "gamma": 0.9,
}
STATES = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
BOTH_WAYS = pytest.mark.parametrize("way", ["save", "save_checkpoint"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change(members[member].decode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def as_if_from_another_python(path):
    rewrite(path, "system_info.txt", lambda text: text.replace(f"Python: {PYTHON}", "Python: 3.2"))


def test_every_setting_and_what_was_learned_come_back(path, engine):
    model = small_model(engine=engine, **VARIANT).learn(200)
    model.notes = {"run": 7}
    model.save(path)
    loaded = A2CVariant.load(path)
    for name in [*VARIANT, "engine_name", "notes", "num_timesteps", "_n_updates"]:
        assert getattr(loaded, name) == getattr(model, name), name
    assert loaded.learner.state_dict() == model.learner.state_dict()
    np.testing.assert_array_equal(learned(loaded), learned(model))


def test_our_schedules_are_saved_as_text_and_a_subclass_as_itself(path):
    class Squared(Linear):
        def at(self, elapsed):
            return super().at(elapsed**2)

    small_model(learning_rate=Cosine(0.01, 0), ent_coef=Squared(1, 0)).save(path)
    loaded = A2CVariant.load(path)
    assert (loaded.learning_rate, loaded.ent_coef(0.5)) == ("cosine(0.01, 0.0)", 0.75)


def test_paths_and_open_files_work_as_in_stock(tmp_path):
    model, stream = small_model(), io.BytesIO()
    model.save(stream)
    model.save(str(tmp_path / "new folder" / "model"))
    model.save(tmp_path / "lr_0.5")
    assert {each.name for each in tmp_path.rglob("*")} == {"new folder", "model.zip", "lr_0.5"}
    for source in (stream, tmp_path / "new folder" / "model", str(tmp_path / "lr_0.5")):
        np.testing.assert_array_equal(learned(A2CVariant.load(source)), learned(model))
    with pytest.raises(FileNotFoundError, match="missing"):
        A2CVariant.load(tmp_path / "missing")


def test_saving_again_keeps_a_link_and_the_permissions(tmp_path, path):
    model = small_model()
    model.save(path), path.chmod(0o640)
    (link := tmp_path / "link.zip").symlink_to(path)
    model.learn(15).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert A2CVariant.load(path).num_timesteps == 15


def test_exclude_and_include(path):
    lock = threading.Lock()
    model = small_model(ent_coef=lambda _: float(lock.locked()), bootstrap_steps=2)
    model.lock = lock
    model.save(path, exclude=["lock", "ent_coef", "bootstrap_steps"], include=["env"])
    loaded = A2CVariant.load(path)
    assert (hasattr(loaded, "lock"), loaded.ent_coef, loaded.bootstrap_steps) == (False, 0.0, None)
    assert loaded.learn(15).num_timesteps == 15


# Stock's files, and ours in stock


@pytest.mark.parametrize("settings", [{}, {"use_rms_prop": False, "use_sde": True, "learning_rate": lambda p: p / 99}])
def test_we_open_and_train_on_stocks_files(path, engine, settings):
    stock = small_model(pendulums(), A2C, gamma=0.8, normalize_advantage=True, **settings).learn(50)
    stock.save(path)
    loaded = A2CVariant.load(path, pendulums(3), engine=engine, bootstrap_steps=2)
    np.testing.assert_array_equal(learned(loaded), learned(stock))
    assert (loaded.gamma, loaded.normalize_advantage, loaded.rollout_buffer.bootstrap_steps) == (0.8, True, 2)
    assert loaded.lr_schedule(0.5) == stock.lr_schedule(0.5)
    assert loaded.learn(15, reset_num_timesteps=False)._n_updates == 6


def test_a_file_that_went_through_stock_has_stocks_changes_and_the_rest_of_our_settings(path):
    small_model(**VARIANT).learn(30).save(path)
    A2C.load(path, learning_rate=0.25, gamma=0.5).save(path)
    loaded = A2CVariant.load(path)
    assert {name: getattr(loaded, name) for name in VARIANT} == VARIANT | {"learning_rate": 0.25, "gamma": 0.5}


STOCK_ALONE = """
    import json
    sys.modules["sb3_a2c_variants"] = None
    import gymnasium as gym, numpy as np
    from stable_baselines3 import A2C

    model = A2C.load(sys.argv[1], gym.make("CartPole-v1"))
    actions = model.predict(np.array(json.loads(sys.argv[2])), deterministic=True)[0]
    print(json.dumps([actions.tolist(), model.learning_rate, model.ent_coef, model.learn(10)._n_updates]))
"""


def test_stock_opens_and_trains_on_our_files_where_this_package_is_absent(tmp_path, path):
    settings = VARIANT | {"learning_rate": Linear(0.01, 0.002), "rollout_buffer_class": VariantBuffer}
    model = small_model(VecNormalize(cartpoles()), **settings).learn(200)
    model.save_checkpoint(path)
    printed = run_script(STOCK_ALONE, path, json.dumps(STATES.tolist()), folder=tmp_path)
    actions = model.predict(STATES, deterministic=True)[0].tolist()
    assert json.loads(printed) == [actions, 0.002, model.learner.tuner.coefficient, model._n_updates + 2]


# An earlier file stays whole


@BOTH_WAYS
def test_a_kill_while_saving_leaves_a_whole_file(tmp_path, path, way):
    model = small_model(policy_kwargs={"net_arch": [256, 256]}).learn(15)

    def save_for_ever():
        while True:
            getattr(model, way)(path)

    getattr(model, way)(path)
    for kill in range(10):
        left_before = set(tmp_path.iterdir())
        with forked(save_for_ever):
            wait_for(lambda left_before=left_before: set(tmp_path.iterdir()) - left_before)
            time.sleep(kill * 0.002)
        np.testing.assert_array_equal(learned(A2CVariant.load(path)), learned(model))
    assert list(tmp_path.glob(".*.partial")), "no kill fell within a save"


@BOTH_WAYS
def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(tmp_path, path, way):
    model = small_model()
    getattr(model, way)(path)
    earlier = path.read_bytes()

    def save_with_too_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for room in (100, len(earlier) // 3, len(earlier) // 2, len(earlier) - 100):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            with pytest.raises(OSError, match="too large"):
                getattr(model, way)(path)

    with forked(save_with_too_little_room) as process:
        assert exit_code(process) == 0
    assert path.read_bytes() == earlier and os.listdir(tmp_path) == [path.name]


@BOTH_WAYS
def test_an_attribute_that_cannot_be_pickled_is_named_and_leaves_the_earlier_file(tmp_path, path, way):
    model = small_model()
    getattr(model, way)(path)
    earlier, model.guard = path.read_bytes(), threading.Lock()
    with pytest.raises(TypeError, match=r"model\.guard cannot be saved.*exclude"):
        getattr(model, way)(path)
    assert path.read_bytes() == earlier and os.listdir(tmp_path) == [path.name]


# Files that cannot be used


def test_a_damaged_file_says_so_or_is_unharmed(path):
    model = small_model().learn(15)
    model.save_checkpoint(path)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for size in [0, 1, len(whole) - 1, *random.integers(len(whole), size=40)]:
        with pytest.raises(ValueError, match="is damaged"):
            A2CVariant.load(io.BytesIO(whole[:size]))
    refused = 0
    for place in [*random.integers(len(whole), size=40), *range(len(whole) - 500, len(whole), 11)]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << random.integers(8)
        try:
            np.testing.assert_array_equal(learned(A2CVariant.load(io.BytesIO(flipped))), learned(model))
        except ValueError as error:
            refused += 1
            assert "is damaged" in str(error)
    assert refused > 40
    too_long = bytearray(whole)
    too_long[whole.rindex(b"policy.pth") - 20] ^= 1  # The third byte of its size, in the zip file's directory.
    with pytest.raises(ValueError, match="is damaged"):
        A2CVariant.load(io.BytesIO(too_long))


def test_a_newer_format_is_refused_by_name_before_anything_is_unpickled(path, monkeypatch):
    small_model().save(path)
    newer = {OUR_KEY: {"format_version": FORMAT_VERSION + 1, "package_version": "9.1"}}
    rewrite(path, "data", lambda text: json.dumps(json.loads(text) | newer))
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(ValueError, match=rf"model.zip has format version {FORMAT_VERSION + 1}, from .* 9.1.*Upgrade"):
        A2CVariant.load(path)


@pytest.mark.parametrize("algorithm", [A2CVariant, A2C])
def test_another_pythons_schedule_is_never_run(path, algorithm):
    small_model(algorithm=algorithm, learning_rate=lambda left: 0.25 + left).learn(30).save(path)
    as_if_from_another_python(path)
    with pytest.warns(UserWarning, match=r"learning_rate.*code of Python 3.2.*stays at its last value, 0.25"):
        assert A2CVariant.load(path).learning_rate == 0.25
    assert A2CVariant.load(path, learning_rate=0.5).learning_rate == 0.5


def test_a_checkpoint_does_not_go_on_without_its_schedule(path):
    small_model(ent_coef=lambda left: left).save_checkpoint(path)
    as_if_from_another_python(path)
    with pytest.raises(ValueError, match=r"ent_coef.*Pass it again"):
        A2CVariant.load_checkpoint(path, cartpoles())
    assert A2CVariant.load_checkpoint(path, cartpoles(), ent_coef="lin_1").ent_coef == "lin_1"


def test_another_pythons_class_is_asked_for_and_can_be_given_as_at_first(path):
    class Doubled(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    kwargs = SMALL | {"features_extractor_class": Doubled}
    model = small_model(policy_kwargs=kwargs, rms_prop_eps=0.1).learn(30)
    model.save(path)
    as_if_from_another_python(path)
    with pytest.raises(ValueError, match=r"custom_objects=\{'policy_kwargs'"):
        A2CVariant.load(path)
    loaded = A2CVariant.load(path, cartpoles(), custom_objects={"policy_kwargs": kwargs})
    np.testing.assert_array_equal(learned(loaded), learned(model))
    optimizer = loaded.learn(15).policy.optimizer
    assert (type(optimizer), optimizer.param_groups[0]["eps"]) == (th.optim.RMSprop, 0.1)


def test_what_cannot_be_unpickled_is_not_replaced_by_a_default(path, monkeypatch):
    small_model(policy_kwargs={"activation_fn": th.nn.ReLU}).save(path)
    monkeypatch.delattr(th.nn.modules.activation, "ReLU")
    with pytest.raises(ValueError, match=r"policy_kwargs.*cannot be unpickled.*ReLU"):
        A2CVariant.load(path)


# VecNormalize


@pytest.fixture
def normalized(path):
    model = small_model(VecNormalize(cartpoles(), clip_obs=2)).learn(150)
    model.save(path)
    return model.env.normalize_obs(STATES)


def test_a_new_vec_normalize_gets_the_saved_statistics(path, normalized):
    env = VecNormalize(cartpoles(1), training=False)
    assert A2CVariant.load(path, env).env is env and not env.training
    np.testing.assert_array_equal(env.normalize_obs(STATES), normalized)


def test_a_second_vec_normalize_gets_its_own_statistics(path):
    def two_layers():
        return VecNormalize(VecFrameStack(VecNormalize(cartpoles(), norm_reward=False), 2), norm_obs=False)

    model = small_model(two_layers()).learn(60)
    model.save(path)
    A2CVariant.load(path).save(path)
    env = A2CVariant.load(path, two_layers()).env
    np.testing.assert_array_equal(env.venv.venv.obs_rms.var, model.env.venv.venv.obs_rms.var)
    assert env.ret_rms.var == model.env.ret_rms.var
    with pytest.raises(ValueError, match="has fewer"):
        A2CVariant.load(path, VecNormalize(VecFrameStack(cartpoles(), 2), norm_obs=False))


def test_an_environment_without_one_is_wrapped(path, normalized):
    with pytest.warns(UserWarning, match="has been wrapped"):
        model = A2CVariant.load(path, gym.make("CartPole-v1"))
    np.testing.assert_array_equal(model.env.normalize_obs(STATES), normalized)
    assert model.learn(10).env.obs_rms.count > 160
    assert A2CVariant.load(path, cartpoles(), custom_objects={"vec_normalize": None}).get_vec_normalize_env() is None


def test_without_an_environment_the_statistics_wait_in_the_model(path, normalized):
    with pytest.warns(UserWarning, match="needs normalised observations"):
        A2CVariant.load(path).save(path)
        model = A2CVariant.load(path)
    np.testing.assert_array_equal(model.get_vec_normalize_env().normalize_obs(STATES), normalized)
    model.set_env(VecNormalize(cartpoles()))
    np.testing.assert_array_equal(model.env.normalize_obs(STATES), normalized)


def test_set_env_does_not_drop_the_statistics():
    model = small_model(VecNormalize(cartpoles())).learn(30)
    before = model.env.normalize_obs(STATES)
    with pytest.warns(UserWarning, match="has been wrapped"):
        model.set_env(cartpoles())
    np.testing.assert_array_equal(model.env.normalize_obs(STATES), before)


def test_an_environments_own_statistics_are_kept_with_a_warning(path, normalized):
    env = small_model(VecNormalize(cartpoles()), seed=1).learn(30).env
    own = env.normalize_obs(STATES)
    with pytest.warns(UserWarning, match="statistics of its own"):
        A2CVariant.load(path, env)
    np.testing.assert_array_equal(env.normalize_obs(STATES), own)


def test_statistics_that_do_not_fit_are_refused(path, normalized):
    with pytest.raises(ValueError, match="same norm_obs"):
        A2CVariant.load(path, VecNormalize(cartpoles(), norm_obs=False))
    small_model(VecFrameStack(VecNormalize(cartpoles()), 2)).save(path)
    with pytest.raises(ValueError, match="where it was among the wrappers"):
        A2CVariant.load(path, VecFrameStack(cartpoles(), 2))


def test_wrapping_does_not_hide_an_environment_with_other_spaces(path):
    small_model(VecNormalize(diaries())).save(path)
    with pytest.raises(ValueError, match="Action spaces do not match"):
        A2CVariant.load(path, diaries(actions="box"))


@pytest.mark.parametrize("norm_obs", [False, True])
def test_images_get_their_statistics_on_the_right_side_of_the_transposition(path, norm_obs):
    def images():
        return diaries(1, observations=gym.spaces.Box(0, 255, IMAGE.shape[::-1], np.uint8))

    model = small_model(VecNormalize(images(), norm_obs=norm_obs)).learn(10)
    model.save(path)
    loaded = A2CVariant.load(path, images())
    assert loaded.get_vec_normalize_env().ret_rms.var == model.get_vec_normalize_env().ret_rms.var
    assert loaded.learn(5).env.observation_space == model.env.observation_space


def test_a_file_of_stocks_says_that_its_statistics_are_missing(path):
    stock = small_model(VecNormalize(make_vec_env("CartPole-v1")), A2C).learn(10)
    stock.save(path)
    with pytest.warns(UserWarning, match=r"VecNormalize.load"):
        A2CVariant.load(path, cartpoles())
    A2CVariant.load(path, stock.env)


@pytest.mark.parametrize("policy_kwargs", [{}, {"ortho_init": False}], ids=str)
def test_loading_draws_no_orthogonal_weights_and_keeps_the_setting(policy_kwargs, path, monkeypatch):
    model = A2CVariant("MlpPolicy", diaries(), policy_kwargs=policy_kwargs)
    model.save(path)
    monkeypatch.delattr(th.nn.init, "orthogonal_")
    loaded = A2CVariant.load(path)
    assert (loaded.policy.ortho_init, loaded.policy_kwargs) == (model.policy.ortho_init, model.policy_kwargs)
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


def test_load_refuses_an_engine_that_cannot_run_the_policy(path):
    A2CVariant("CnnPolicy", diaries(observations=IMAGE)).save(path)
    with pytest.raises(ValueError, match="engine='numba' cannot run this policy"):
        A2CVariant.load(path, engine="numba")
