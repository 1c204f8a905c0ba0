"""For one seed, whole rollouts and compiled updates give what the step-by-step path gives."""

import os
import signal
import warnings
from collections import Counter

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.buffer import TABLES, VariantBuffer
from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint, list_checkpoints
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.training.callbacks import OccasionalCallback
from sb3_a2c_variants.training.compiled import rollout
from sb3_a2c_variants.training.learner import Learner
from tests.envs.compiled.simulators import Dials, Shop, compiled, plain

pytestmark = pytest.mark.filterwarnings("ignore:This environment's")
UPDATES, ROLLOUTS, STEPS = "updates", "rollouts", "steps"


class Lines(KVWriter):
    def __init__(self):
        self.lines = []

    def write(self, key_values, key_excluded, step=0):
        self.lines.append(
            {key: value for key, value in key_values.items() if key not in ("time/fps", "time/time_elapsed")}
        )


@pytest.fixture
def path_of(monkeypatch):
    """Trains a model, and tells how much of that was compiled."""
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.update([name]), original(*args, **kwargs))[1])

    count(Learner, "update")
    count(VariantBuffer, "add_step")

    def path_of(model, *args, **kwargs):
        calls.clear()
        model.learn(*args, **kwargs)
        return STEPS if calls["add_step"] else ROLLOUTS if calls["update"] else UPDATES

    return path_of


def model_on(env=Shop, n_envs=3, make=compiled, kind=A2CVariant, **settings):
    model = kind("MlpPolicy", make(env, n_envs), seed=0, **settings)
    model.set_logger(Logger(None, [Lines()]))
    return model


def weights(model):
    return model.policy.parameters_to_vector()


def each_step(*_):
    return True


def assert_same_run(ours, theirs, tolerance=2e-5):
    close = {"rtol": 50 * tolerance, "atol": 10 * tolerance}
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=tolerance)
    assert (ours.num_timesteps, ours.learner.n_updates) == (theirs.num_timesteps, theirs.learner.n_updates)
    np.testing.assert_allclose(*([(x["r"], x["l"]) for x in it.ep_info_buffer] for it in (ours, theirs)), **close)
    for name in ("observations", "actions", *TABLES):
        np.testing.assert_allclose(*(getattr(it.rollout_buffer, name) for it in (ours, theirs)), **close, strict=True)
    logs = [[*it.logger.output_formats[0].lines, dict(it.logger.name_to_value)] for it in (ours, theirs)]
    assert len(logs[0]) == len(logs[1])
    for one, other in zip(*logs, strict=True):
        assert one == pytest.approx(other, rel=close["rtol"], abs=close["atol"], nan_ok=True)


SMALL = {"net_arch": {"pi": [20, 7], "vf": []}, "activation_fn": th.nn.ELU}
NORMALIZED = {"normalize_observations": True, "normalize_values": True}


@pytest.mark.parametrize(
    ("env", "settings", "path"),
    [
        (Shop, {}, UPDATES),
        (Shop, {"n_envs": 1, "stats_window_size": 3}, UPDATES),
        (Shop, {"n_envs": 9, "policy_kwargs": {"net_arch": [48, 16]}}, UPDATES),
        (Shop, {"use_masking": True, "ent_coef": "cosine(0.3, 0)", "policy_kwargs": SMALL}, UPDATES),
        (Shop, {"n_steps": 16, "bootstrap_steps": 3, "gae_lambda": 0.7, "gamma": 0.9, "vf_coef": 0.2}, UPDATES),
        (Shop, {"baseline": False, "normalize_advantage": True, "max_grad_norm": 0.05, "n_steps": 1}, UPDATES),
        (Shop, {"normalize_advantage": "running", "use_rms_prop": False, "critic_learning_rate": 3e-3}, UPDATES),
        (Shop, {"learning_rate": "linear(2e-3, 0)", "critic_learning_rate": "linear(0, 1e-3, steps=200)"}, UPDATES),
        (Dials, {"ent_coef": 0.1}, UPDATES),
        ("FrozenLake-v1", {}, UPDATES),
        ("Pendulum-v1", {"ent_coef": 0.1, "policy_kwargs": {"log_std_init": 1.0}}, UPDATES),
        ("Pendulum-v1", {"rescale_actions": True}, UPDATES),
        (Shop, {"stop_gradient": False, "n_steps": 7}, ROLLOUTS),
        (Shop, {"ent_coef": "auto", "use_masking": True}, ROLLOUTS),
        (Shop, {"probability_floor": 0.9}, ROLLOUTS),
        (Shop, {"learning_rate": lambda remaining: 1e-3 * remaining}, ROLLOUTS),
        (Shop, NORMALIZED, ROLLOUTS),
        (Dials, NORMALIZED, ROLLOUTS),
        ("Pendulum-v1", NORMALIZED | {"natural_gradient": True, "rescale_actions": True, "n_steps": 40}, ROLLOUTS),
        (Shop, {"full_episodes": True, "use_masking": True, "stop_gradient": False}, ROLLOUTS),
        (Shop, {"full_episodes": True, "n_envs": 1, "baseline": False}, ROLLOUTS),
        ("Pendulum-v1", {"full_episodes": True}, ROLLOUTS),
        ("CartPole-v1", {"full_episodes": True, "n_envs": 40}, ROLLOUTS),
        ("Pendulum-v1", {"use_sde": True}, STEPS),
        (Shop, {"engine": "torch"}, STEPS),
        (Shop, {"make": lambda *args: VecNormalize(compiled(*args))}, STEPS),
    ],
)
def test_each_variant_trains_as_it_does_step_by_step(env, settings, path, path_of):
    ours, theirs = model_on(env, **settings), model_on(env, **settings)
    steps = {"Pendulum-v1": 640, "CartPole-v1": 5000}.get(env, 400)
    assert path_of(ours, steps, log_interval=7) == path
    assert path_of(theirs, steps, each_step, log_interval=7) == STEPS
    assert_same_run(ours, theirs, 5e-4 if "natural_gradient" in settings else 2e-5)
    assert ours.ep_info_buffer and not np.allclose(weights(ours), weights(model_on(env, **settings)), atol=1e-3)


def test_settings_and_parameters_that_change_between_calls_hold():
    ours, theirs = model_on(), model_on(make=plain)
    for model in (ours, theirs):
        model.learn(100)
        model.gamma, model.n_steps, model.use_masking, model.learning_rate = 0.5, 4, True, 2e-3
        model.env.envs[1].unwrapped.demand = 0.1
        model.policy.action_net.bias.data = th.ones(4)
        model.learn(200, reset_num_timesteps=False)
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("settings", [{}, NORMALIZED])
def test_how_a_run_is_cut_into_calls_changes_no_bit(settings, monkeypatch, tmp_path):
    whole = model_on(**settings).learn(3000, log_interval=None)
    monkeypatch.setattr(rollout, "CALL_SECONDS", 0)
    cut = model_on(**settings).learn(3000, AutoCheckpoint(tmp_path, every_steps=700, keep=9), log_interval=3)
    assert list(list_checkpoints(tmp_path)) == [705, 1410, 2100, 2805, 3000]
    monkeypatch.undo()
    resumed = A2CVariant.load_checkpoint(tmp_path / "checkpoint_1410.zip", compiled(Shop))
    resumed.learn(3000 - 1410, reset_num_timesteps=False)
    assert weights(whole).tobytes() == weights(cut).tobytes() == weights(resumed).tobytes()


@pytest.mark.parametrize(("count", "normal"), [(3, False), (1000, True), (5000, False)])
def test_noise_for_many_steps_is_that_of_each_step(count, normal):
    ours, theirs = Noise(0), Noise(0)
    for steps in (1, 9, 1500 // count + 2):
        expected = [(theirs.normal if normal else theirs.uniform)(count) for _ in range(steps)]
        np.testing.assert_array_equal(ours.for_steps(steps, count, normal), expected)


class Every(OccasionalCallback):
    def __init__(self, period, act=lambda model: None):
        super().__init__()
        self.period, self.act, self.seen, self.unseen = period, act, [], []

    def steps_until_needed(self):
        return self.period - self.model.num_timesteps % self.period

    def on_unseen_updates(self, figures):
        self.unseen += figures["train/n_updates"].tolist()

    def _on_rollout_start(self):
        assert self.num_timesteps == self.model.num_timesteps
        self.seen.append(self.model.learner.n_updates)
        if self.model.num_timesteps % self.period == 0 < self.model.num_timesteps:
            self.act(self.model)

    def _on_step(self):
        return self.model.num_timesteps < 10 * self.period


def test_an_occasional_callback_is_called_when_it_asks_and_misses_no_update(path_of):
    model, callback = model_on(), Every(300)
    assert path_of(model, 10**6, CallbackList([callback])) == UPDATES
    assert model.num_timesteps == 3000 and set(range(0, 201, 20)) <= set(callback.seen)
    assert sorted(callback.seen + callback.unseen) == list(range(201)) and len(callback.unseen) > 100


@pytest.mark.parametrize(
    "act",
    [
        lambda model: setattr(model, "stop_gradient", False),
        lambda model: setattr(model, "vf_coef", 0.1),
        lambda model: setattr(model.env.envs[0].unwrapped, "demand", 5.0),
        lambda model: model.policy.value_net.requires_grad_(False),
    ],
)
def test_what_such_a_callback_changes_holds_at_once(act):
    assert_same_run(*(model_on(make=make).learn(400, Every(150, act)) for make in (compiled, plain)))


def test_such_a_callback_can_swap_the_environment():
    class Swap(Every):
        steps_until_needed = Every.steps_until_needed

        def _on_rollout_end(self):
            if self.num_timesteps == 150:
                self.model.set_env(other, force_reset=False)

    other = compiled(Shop, prices=np.zeros(15))
    other.reset()
    model = model_on().learn(450, Swap(150))
    assert model.env is other and model.ep_info_buffer[-1]["r"] < 0


class OwnTrain(A2CVariant):
    def train(self):
        super().train()


class OwnEpisodes(A2CVariant):
    def _update_info_buffer(self, infos, dones=None):
        super()._update_info_buffer(infos, dones)


class OwnTargets(VariantBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values, dones)


class OwnAdd(VariantBuffer):
    def add(self, *args):
        super().add(*args)


class Chatty(AutoCheckpoint):
    def _on_step(self):
        return super()._on_step()


class Silent(BaseCallback):
    def _on_step(self):
        return True


def test_it_steps_aside_for_code_that_it_would_skip(path_of, tmp_path):
    assert path_of(model_on(kind=OwnTrain), 30) == path_of(model_on(rollout_buffer_class=OwnTargets), 30) == ROLLOUTS
    assert path_of(model_on(kind=OwnEpisodes), 30) == path_of(model_on(rollout_buffer_class=OwnAdd), 30) == STEPS
    assert path_of(model_on(), 30, Chatty(tmp_path)) == path_of(model_on(), 30, [Every(90), Silent()]) == STEPS
    patched, hooked, calls = model_on(), model_on(), []
    step = patched.env.step
    patched.env.step = lambda actions: (calls.append(1), step(actions))[1]
    hooked.policy.action_net.register_forward_hook(lambda *_: None)
    assert path_of(patched, 30) == path_of(hooked, 30) == STEPS and len(calls) == 10
    patched.env.envs[0].step = lambda action: None
    with pytest.raises(ValueError, match="would skip"):
        patched.learn(30)


def test_a_rollout_that_a_callback_paused_goes_on():
    ours, theirs = model_on(), model_on(make=plain)
    for model in (ours, theirs):
        model.learn(100, lambda *_, model=model: model.num_timesteps < 21).learn(200, reset_num_timesteps=False)
    assert_same_run(ours, theirs)


def spoil_actor(model):
    model.policy.action_net.bias.data[0] = np.nan


def spoil_critic(model):
    model.policy.value_net.bias.data[0] = np.inf


def allow_nothing(model):
    model.env.envs[2].unwrapped.fewest = 9


def shorten_prices(model):
    model.env.envs[1].unwrapped.prices = np.ones(11)


class Picky(Shop):
    fewest = 0

    def allowed_actions(self, state):
        return np.arange(4) >= self.fewest


@pytest.mark.parametrize(
    ("spoil", "error"),
    [(spoil_actor, Divergence), (spoil_critic, Divergence), (allow_nothing, ValueError), (shorten_prices, IndexError)],
)
def test_a_fault_is_reported_as_it_is_step_by_step(spoil, error):
    outcomes = []
    for callback in (None, each_step):
        model = model_on(Picky, use_masking=True).learn(600, callback)
        spoil(model)
        with pytest.raises(error) as caught:
            model.learn(3000, callback, reset_num_timesteps=False)
        notes = getattr(caught.value, "__notes__", [])
        outcomes.append((str(caught.value), notes, model.num_timesteps, model.learner.n_updates, weights(model)))
    assert outcomes[0][:-1] == outcomes[1][:-1]
    np.testing.assert_allclose(outcomes[0][-1], outcomes[1][-1], atol=2e-5)


def test_ctrl_c_stops_between_updates_and_a_checkpoint_goes_on_exactly(tmp_path):
    model, interrupt = model_on(), Every(450, lambda model: os.kill(os.getpid(), signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    with pytest.raises(KeyboardInterrupt):
        model.learn(900, [AutoCheckpoint(tmp_path), interrupt])
    signal.signal(signal.SIGINT, earlier)
    resumed = A2CVariant.load_checkpoint(latest_checkpoint(tmp_path), compiled(Shop))
    assert resumed.num_timesteps == 450
    assert (weights(resumed.learn(450, reset_num_timesteps=False)) == weights(model_on().learn(900))).all()


def test_a_signal_reaches_an_endless_run_and_the_counts_stay_true():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, earlier = model_on().learn(15), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            model.learn(10**12, log_interval=None, reset_num_timesteps=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    optimizer_steps = int(model.policy.optimizer.state[model.policy.value_net.bias]["step"])
    assert model.num_timesteps // 15 == model.learner.n_updates == optimizer_steps > 1
    model.learn(30)


def test_odd_units_are_still_pointed_out():
    model = model_on()
    model.env.set_attr("prices", np.full(15, 1e4))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="rewards reach"):
        model.learn(300)


def test_an_a3c_worker_plays_whole_rollouts_to_the_same_weights(path_of):
    with model_on(kind=A3C, n_workers=1) as ours, model_on(make=plain, kind=A3C, n_workers=1) as theirs:
        assert path_of(ours, 300) != STEPS and path_of(theirs, 300) == STEPS
        np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
        assert [each["l"] for each in ours.ep_info_buffer] == [each["l"] for each in theirs.ep_info_buffer] != []


@pytest.mark.parametrize("settings", [{}, {"stop_gradient": False}])
def test_a_tensor_that_an_occasional_callback_replaces_in_its_step_is_the_one_that_acts(settings):
    class Steer(Every):
        steps_until_needed = Every.steps_until_needed

        def _on_step(self):
            self.model.policy.action_net.bias.data = th.tensor([0.0, 0, 50, 0])
            return True

    assert (model_on(**settings).learn(15, Steer(15)).rollout_buffer.actions == 2).all()
