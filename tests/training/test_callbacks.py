"""SB3's contract with callbacks, held against stock."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A2CVariant
from tests.stock import Hooks, assert_trains_as_stock, weights_of
from tests.toy_envs import UNIT_BOX, diaries

EVENTS = ("training_start", "rollout_start", "step", "rollout_end", "training_end")
STEP_DATA = ("n_steps", "obs_tensor", "values", "log_probs", "clipped_actions", "new_obs", "rewards", "dones")
BUFFER_DATA = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns")


def seen_by_both(event, look, make_env=diaries, policy="MlpPolicy", **settings):
    """What ``look(callback)`` gives at each ``event``, in ours and in stock."""
    seen = {A2CVariant: [], A2C: []}
    hooks = {event: lambda self: seen[type(self.model)].append(deepcopy(look(self)))}
    assert_trains_as_stock(make_env, policy, (45,), hooks, **settings)
    assert seen[A2C]
    return seen.values()


def assert_same(ours, stock):
    """In type, shape and value."""
    if isinstance(stock, list | dict):
        assert len(ours) == len(stock)
        for key in stock if isinstance(stock, dict) else range(len(stock)):
            assert_same(ours[key], stock[key])
    else:
        assert type(ours) is type(stock) and np.shape(ours) == np.shape(stock)
        np.testing.assert_allclose(ours, stock, rtol=1e-3, atol=1e-4)


def test_events_come_in_stocks_order_with_stocks_counters(engine):
    seen = {A2CVariant: [], A2C: []}

    def note(event, self):
        model = self.model
        counters = self.n_calls, self.num_timesteps, model._n_updates, model._current_progress_remaining
        seen[type(model)].append((event, *counters, len(model.ep_info_buffer)))

    hooks = {event: partial(note, event) for event in EVENTS}
    assert_trains_as_stock(calls=(30, 15), hooks=hooks, only_ours={"engine": engine})
    assert seen[A2CVariant] == seen[A2C]


@pytest.mark.parametrize("event", EVENTS)
def test_locals_has_stocks_names(event):
    leftovers_of_a_loop = {"idx", "done", "terminal_obs", "terminal_value", "__class__"}
    for ours, stock in zip(*seen_by_both(event, lambda self: set(self.locals)), strict=True):
        assert stock - leftovers_of_a_loop <= ours


@pytest.mark.parametrize("event", ["step", "rollout_end"])
@pytest.mark.parametrize(
    ("observations", "actions"), [("vector", "discrete"), ("dict", UNIT_BOX)], ids=["flat", "dict"]
)
def test_locals_has_stocks_values(engine, event, observations, actions):
    names = STEP_DATA + (("actions",) if event == "step" else ())
    ours, stock = seen_by_both(
        event,
        lambda self: {name: self.locals[name] for name in names},
        partial(diaries, observations=observations, actions=actions),
        "MultiInputPolicy" if observations == "dict" else "MlpPolicy",
        only_ours={"engine": engine},
    )
    assert_same(ours, stock)


@pytest.mark.parametrize("observations", ["vector", "discrete", "dict"])
def test_the_buffer_is_stocks_at_the_rollouts_end(observations):
    ours, stock = seen_by_both(
        "rollout_end",
        lambda self: {name: getattr(self.model.rollout_buffer, name) for name in (*BUFFER_DATA, "pos", "full")},
        partial(diaries, observations=observations),
        "MultiInputPolicy" if observations == "dict" else "MlpPolicy",
    )
    assert_same(ours, stock)


def add_a_bonus(self):
    buffer = self.model.rollout_buffer
    buffer.advantages += buffer.observations[..., 0]
    buffer.returns = buffer.returns.astype(float) + 1


def shape_and_recompute(self):
    buffer = self.model.rollout_buffer
    buffer.rewards += buffer.observations[..., 1]
    buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])


def shape_too_late(self):
    self.model.rollout_buffer.rewards += 10


def relabel(self):
    buffer = self.model.rollout_buffer
    buffer.observations *= -1
    buffer.actions[:] = (buffer.actions + 1) % 4


def sample_and_edit(self):
    buffer = self.model.rollout_buffer
    assert sum(len(batch.returns) for batch in buffer.get(4)) == 15
    buffer.advantages[:4] = 3


def shrink_the_weights(self):
    with th.no_grad():
        self.model.policy.mlp_extractor.policy_net[0].weight *= 0.9


@pytest.mark.parametrize(
    "edit", [add_a_bonus, shape_and_recompute, shape_too_late, relabel, sample_and_edit, shrink_the_weights]
)
def test_edits_at_the_rollouts_end_count_as_in_stock(engine, edit):
    assert_trains_as_stock(hooks={"rollout_end": edit}, only_ours={"engine": engine})


def test_edits_in_a_step_count_as_in_stock(engine):
    def edit(self):
        self.locals["rewards"][0] += 5
        self.locals["new_obs"][1] *= 0.5
        self.locals["infos"][2]["TimeLimit.truncated"] = False

    assert_trains_as_stock(hooks={"step": edit}, only_ours={"engine": engine})


def test_a_callback_may_keep_what_it_is_shown():
    kept = []

    def keep(self):
        shown = [self.locals[name] for name in STEP_DATA if name != "rewards"] + [self.locals["actions"]]
        kept.append((shown, deepcopy(shown)))

    def keep_the_buffer(self):
        shown = [getattr(self.model.rollout_buffer, name) for name in BUFFER_DATA]
        kept.append((shown, deepcopy(shown)))

    A2CVariant("MlpPolicy", diaries()).learn(45, Hooks(step=keep, rollout_end=keep_the_buffer))
    assert_same(*map(list, zip(*kept, strict=True)))


@pytest.mark.parametrize("event", ["rollout_start", "step", "rollout_end", "between calls"])
@pytest.mark.parametrize(
    "setting",
    {
        "ent_coef": 0.5,
        "learning_rate": "constant(0.01)",
        "critic_learning_rate": 0.01,
        "vf_coef": 3.0,
        "gamma": 0.5,
        "gae_lambda": 0.5,
        "bootstrap_steps": 1,
        "max_grad_norm": 0.01,
        "baseline": False,
        "stop_gradient": False,
    }.items(),
    ids=lambda setting: setting[0],
)
def test_a_setting_holds_from_the_next_update(event, setting):
    def trained(callback=None, **settings):
        return weights_of(A2CVariant("MlpPolicy", diaries(), seed=0, **settings).learn(30, callback))

    def change(self):
        if event != "step" or self.n_calls == 5:  # By then, time limits have been bootstrapped.
            setattr(self.model, *setting)

    if event == "between calls":
        model = A2CVariant("MlpPolicy", diaries(), seed=0)
        setattr(model, *setting)
        changed = weights_of(model.learn(30))
    else:
        changed = trained(Hooks(**{event: change}))
    th.testing.assert_close(changed, trained(**dict([setting])), rtol=0, atol=2e-6)
    assert (changed - trained()).abs().max() > 1e-4


def test_evaluating_does_not_change_a_run(engine, tmp_path):
    def trained(callback=None):
        model = A2CVariant("MlpPolicy", VecNormalize(diaries()), seed=0, engine=engine)
        return weights_of(model.learn(90, callback))

    evaluation = callbacks.EvalCallback(
        VecNormalize(diaries(), training=False),
        eval_freq=7,
        deterministic=False,
        best_model_save_path=tmp_path,
        log_path=tmp_path,
        verbose=0,
    )
    assert th.equal(trained(evaluation), trained())
    assert evaluation.evaluations_timesteps == [21, 42, 63, 84]
    assert (tmp_path / "best_model.zip").exists()


@pytest.mark.parametrize(
    "make_callback",
    [
        lambda: callbacks.StopTrainingOnMaxEpisodes(4),
        lambda: callbacks.EveryNTimesteps(20, Hooks(step=lambda self: self.locals["n_steps"] != 3)),
        lambda: callbacks.EvalCallback(diaries(), callbacks.StopTrainingOnRewardThreshold(-99), eval_freq=7, verbose=0),
        lambda: lambda names, _: names["self"].num_timesteps < 24,
    ],
)
def test_sb3s_callbacks_stop_where_they_stop_stock(make_callback):
    ours, stock = (kind("MlpPolicy", diaries(), seed=0).learn(300, make_callback()) for kind in (A2CVariant, A2C))
    assert (ours.num_timesteps, ours._n_updates) == (stock.num_timesteps, stock._n_updates)
    assert ours.num_timesteps < 300


def test_sb3s_checkpoints_and_log_dumps(tmp_path, capsys):
    both = [callbacks.CheckpointCallback(7, tmp_path), callbacks.LogEveryNTimesteps(21)]
    A2CVariant("MlpPolicy", diaries(), verbose=1).learn(45, both, log_interval=None)
    assert capsys.readouterr().out.count("total_timesteps") == 2
    assert A2CVariant.load(tmp_path / "rl_model_42_steps.zip").num_timesteps == 42
