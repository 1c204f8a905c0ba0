import inspect
import math
import re

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.checkpoint import AutoCheckpoint
from tests.long_runs import SMALL, At, cartpoles, learned, pendulums, small_model

NEVER_A_NUMBER = [math.nan, True, "often", [0.1]]
NEVER_A_FLAG = ["False", None, 2, 0.5]
REFUSED = {
    "learning_rate": [-1e-3, math.inf, None, "linear(0.1, -0.1)", "auto", 10**400 * -1, *NEVER_A_NUMBER],
    "critic_learning_rate": [-1, "piecewise((0, 1), (0.5, -1), (1, 1))", *NEVER_A_NUMBER],
    "ent_coef": [math.inf, 10**400, None, "auto_0", "auto_x", "automatic", "cosine(0.1)", *NEVER_A_NUMBER],
    "target_entropy": [-math.inf, None, "Auto", *NEVER_A_NUMBER],
    "probability_floor": [-0.1, 1.5, None, *NEVER_A_NUMBER],
    "target_kl": [-1e-3, math.inf, None, "linear(0.1, -0.1)", *NEVER_A_NUMBER],
    "n_steps": [0, -5, 2.5, 5.0, None, *NEVER_A_NUMBER],
    "bootstrap_steps": [0, 1.5, *NEVER_A_NUMBER],
    "gamma": [1.5, -0.1, "0.99", None, *NEVER_A_NUMBER],
    "gae_lambda": [2, -1, None, *NEVER_A_NUMBER],
    "vf_coef": [-0.5, math.inf, None, *NEVER_A_NUMBER],
    "max_grad_norm": [0, -1, None, *NEVER_A_NUMBER],
    "rms_prop_eps": [0, math.inf, *NEVER_A_NUMBER],
    "sde_sample_freq": [-2, 0.5, *NEVER_A_NUMBER],
    "stats_window_size": [0, *NEVER_A_NUMBER],
    "seed": [-1, 2**32, 1.5, *NEVER_A_NUMBER],
    "verbose": [-1, "yes", None],
    "device": ["gpu", None, 0.5],
    "engine": ["nunba", None, ["torch"]],
    "tensorboard_log": [True, 5],
    "policy_kwargs": ["dict(net_arch=[8])", [8]],
    "rollout_buffer_class": ["RolloutBuffer"],
    "rollout_buffer_kwargs": [5],
    **dict.fromkeys(["use_rms_prop", "use_sde", "normalize_advantage", "use_masking"], NEVER_A_FLAG),
    **dict.fromkeys(["full_episodes", "baseline", "stop_gradient", "natural_gradient"], NEVER_A_FLAG),
    **dict.fromkeys(
        ["normalize_observations", "normalize_values", "rescale_actions", "fan_in_init", "adaptive_kl"], NEVER_A_FLAG
    ),
}
SCHEDULED = {"learning_rate": {}, "critic_learning_rate": {}, "ent_coef": {}, "target_entropy": {"ent_coef": "auto"}}
SCHEDULED |= {"target_kl": {"natural_gradient": True}, "probability_floor": {}}


def naming(name, value):
    return pytest.raises(ValueError, match=re.escape(f"{name}={value!r:.200} is not allowed: it must be "))


@pytest.fixture
def saved(tmp_path):
    small_model().learn(15).save_checkpoint(tmp_path / "model")
    return tmp_path / "model"


def test_no_argument_is_left_unchecked():
    assert A2CVariant.argument_names() - {"policy", "env", "_init_setup_model"} == set(REFUSED)


def test_help_covers_every_argument():
    assert set(re.findall(r":param (\w+):", A2CVariant.__doc__)) == A2CVariant.argument_names()
    assert inspect.signature(A2CVariant).parameters["baseline"].default is True


def test_what_the_networks_were_built_on_cannot_be_set():
    with pytest.raises(ValueError, match="use_sde cannot be changed"):
        small_model().use_sde = True


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_value_is_refused_wherever_it_comes_in(saved, name):
    model = small_model()
    for value in REFUSED[name]:
        with naming(name, value):  # Before the environment is made.
            A2CVariant("MlpPolicy", "NoSuchEnvironment-v0", **{name: value})
        with naming(name, value):
            A2CVariant.load(saved, **{name: value})
        if name != "seed":
            with naming(name, value):
                A2CVariant.load_checkpoint(saved, model.env, **{name: value})
        if name != "device":
            with naming(name, value):
                A2CVariant.load(saved, custom_objects={name: value})
        if hasattr(model, name):
            earlier = getattr(model, name)
            with naming(name, value):
                setattr(model, name, value)
            assert getattr(model, name) == earlier


def test_the_edges_of_each_range_and_numpys_numbers_train_and_save(tmp_path, engine):
    edges = {"gamma": 0, "gae_lambda": 0, "vf_coef": 0, "max_grad_norm": math.inf, "n_steps": 1, "seed": 2**32 - 1}
    from_numpy = {
        "learning_rate": np.float32(0.01),
        "critic_learning_rate": np.float64(0.01),
        "ent_coef": np.float32(-0.1),
        "gamma": np.float32(1),
        "n_steps": np.int64(4),
        "bootstrap_steps": np.int32(4),
        "seed": np.uint32(3),
        "stats_window_size": np.int64(3),
        "baseline": np.False_,
    }
    for settings in (edges, from_numpy, {"learning_rate": "3e-4", "ent_coef": 1, "device": th.device("cpu")}):
        small_model(engine=engine, **settings).learn(24).save_checkpoint(tmp_path / "run")
        model = A2CVariant.load_checkpoint(tmp_path / "run", cartpoles()).learn(24.0, reset_num_timesteps=False)
        assert np.isfinite(learned(model)).all()


def test_a_mistyped_name_suggests_the_right_one(saved):
    with pytest.raises(TypeError, match=r"A2CVariant has no argument 'gama'. Did you mean 'gamma'\?"):
        small_model(gama=0.9)
    with pytest.raises(TypeError, match=r"load has no argument 'entropy_coef'. Did you mean 'ent_coef'\?"):
        A2CVariant.load(saved, entropy_coef=0.1)
    with pytest.raises(TypeError, match=r"no argument 'nsteps'. Did you mean 'n_steps'\?"):
        A2CVariant.load_checkpoint(saved, cartpoles(), nsteps=3)
    with pytest.raises(TypeError, match=r"policy_kwargs.* no argument 'netarch'. Did you mean 'net_arch'\?"):
        small_model(policy_kwargs={"netarch": [8]})
    with pytest.raises(TypeError, match=r"no argument 'xyz'. Choose from: .*gamma"):
        small_model(xyz=1)
    with pytest.raises(ValueError, match=r"policy='MLPPolicy' is unknown.*MlpPolicy"):
        small_model(policy="MLPPolicy")


def test_what_load_overrides_takes_effect(saved):
    changes = {"n_steps": 7, "gamma": 0.5, "ent_coef": "auto", "learning_rate": "0.25", "engine": "torch"}
    model = A2CVariant.load(saved, cartpoles(), stats_window_size=2, rollout_buffer_kwargs=None, **changes)
    model.learn(63, reset_num_timesteps=False)
    buffer, rate = model.rollout_buffer, model.policy.optimizer.param_groups[0]["lr"]
    assert (buffer.buffer_size, buffer.gamma, rate, model.engine_name) == (7, 0.5, 0.25, "torch")
    assert model.learner.tuner is not None and len(model.ep_info_buffer) == 2


@pytest.mark.parametrize(
    "change", [{"use_sde": True}, {"use_rms_prop": False}, {"rms_prop_eps": 0.1}, {"policy_kwargs": {"net_arch": [9]}}]
)
def test_what_the_weights_have_settled_may_be_repeated_but_not_changed(tmp_path, change):
    small_model(pendulums()).save(tmp_path / "model")
    A2CVariant.load(tmp_path / "model", use_sde=False, use_rms_prop=True, rms_prop_eps=1e-5, policy_kwargs=SMALL)
    with pytest.raises(ValueError, match=f"{next(iter(change))}=.* is not allowed: the weights"):
        A2CVariant.load(tmp_path / "model", **change)


def test_an_impossible_mix_is_refused_by_load(saved):
    with pytest.raises(ValueError, match="bootstrap_steps=9 is more than"):
        A2CVariant.load(saved, bootstrap_steps=9)


def test_a_bad_value_in_a_file_of_stocks_is_refused_until_it_is_replaced(tmp_path):
    small_model(algorithm=A2C, gamma=1.5).save(tmp_path / "stock")
    with pytest.raises(ValueError, match=r"stock.zip, gamma=1.5 is not allowed.*load\(\)"):
        A2CVariant.load(tmp_path / "stock")
    assert A2CVariant.load(tmp_path / "stock", gamma=1).gamma == 1


def test_a_setting_that_does_not_go_with_the_others_is_not_kept():
    model = small_model(policy_kwargs={"optimizer_class": th.optim.SGD})
    with pytest.raises(ValueError, match="engine='numba' cannot run"):
        model.engine = "numba"
    with pytest.raises(ValueError, match="bootstrap_steps=9 is more than"):
        model.learn(30, At(0, lambda model: setattr(model, "bootstrap_steps", 9)))
    assert (model.engine, model.bootstrap_steps, model.rollout_buffer.bootstrap_steps) == ("auto", None, None)


@pytest.mark.parametrize("name", SCHEDULED)
@pytest.mark.parametrize("result", [math.nan, math.inf, None, "0.1", np.ones(2)], ids=repr)
def test_what_a_schedule_returns_is_checked_before_it_is_applied(name, result):
    def model_with(late):
        return small_model(**SCHEDULED[name], **{name: lambda left: th.tensor(0.125) if left > 0.6 else late})

    model = model_with(result)
    with pytest.raises(ValueError, match=f"schedule for {name} returned {re.escape(repr(result))} with 0.5 of"):
        model.learn(60)
    np.testing.assert_array_equal(learned(model), learned(model_with(0.125).learn(15)))


def test_a_negative_rate_from_a_schedule_is_refused():
    with pytest.raises(ValueError, match=r"returned -0.25.*at least 0"):
        small_model(learning_rate=lambda left: left - 0.75).learn(30)


def test_schedule_text_is_never_evaluated(tmp_path, saved):
    text = f"linear(open({str(tmp_path / 'touched')!r}, 'w').fileno(), 0)"
    for attempt in (small_model, lambda **given: A2CVariant.load(saved, **given)):
        with pytest.raises(ValueError, match="is not a number"):
            attempt(learning_rate=text)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("name", "value"), [("total_timesteps", "1e5"), ("total_timesteps", math.nan), ("log_interval", 0)]
)
def test_the_arguments_of_learn_are_checked(name, value):
    with naming(name, value):
        small_model().learn(**{"total_timesteps": 15, name: value})


@pytest.mark.parametrize(("name", "value"), [("every_steps", 0), ("every_minutes", -1), ("keep", 0)])
def test_the_arguments_of_the_callback_are_checked(tmp_path, name, value):
    with naming(name, value):
        AutoCheckpoint(tmp_path, **{name: value})
