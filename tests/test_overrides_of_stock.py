"""Ways in which users change stock A2C. Each has the same effect here, or raises an error that names it."""

from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_a2c_variants import A2CVariant
from tests.stock import Hooks, assert_trains_as_stock, weights_of
from tests.test_drop_in import Normed, StockTrain
from tests.toy_envs import diaries


def with_both(**methods):
    return {"ours": type("Ours", (A2CVariant,), methods), "theirs": type("Theirs", (A2C,), methods)}


def test_an_own_learning_rate_rule(engine):
    def _update_learning_rate(self, optimizer):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + self._n_updates)

    assert_trains_as_stock(**with_both(_update_learning_rate=_update_learning_rate), only_ours={"engine": engine})


def test_a_rate_for_each_group_of_weights():
    def _update_learning_rate(self, optimizer):
        for group, rate in zip(optimizer.param_groups, (0.05, 0.001), strict=True):
            group["lr"] = rate

    def split(self):
        weights = list(self.model.policy.parameters())
        self.model.policy.optimizer = th.optim.SGD([{"params": weights[:4]}, {"params": weights[4:]}], 1.0)

    assert_trains_as_stock(**with_both(_update_learning_rate=_update_learning_rate), hooks={"training_start": split})


def test_an_own_episode_log_sees_every_step():
    def _update_info_buffer(self, infos, dones):
        vars(self).setdefault("seen", []).append(dones.tolist())

    ours, stock = assert_trains_as_stock(**with_both(_update_info_buffer=_update_info_buffer))
    assert ours.seen == stock.seen


def shifted_values(stock):
    return lambda *args: ((outputs := stock(*args))[0], outputs[1] + 1, outputs[2])


def with_bonus(stock):
    return lambda self, obs, action, reward, *rest: stock(self, obs, action, reward + 1, *rest)


def with_doubled_advantages(stock):
    return lambda *args: (samples := stock(*args))._replace(advantages=2 * samples.advantages)


PATCHES = {
    "policy.forward": (ActorCriticPolicy, "forward", shifted_values),
    "extractor": (MlpExtractor, "forward_critic", lambda stock: lambda *args: 2 * stock(*args)),
    "layer": (th.nn.Tanh, "forward", lambda stock: lambda *args: 2 * stock(*args)),
    "distribution": (CategoricalDistribution, "entropy", lambda stock: lambda self: -stock(self)),
    "optimizer.step": (th.optim.RMSprop, "step", lambda stock: lambda self: [stock(self), stock(self)]),
    "optimizer.zero_grad": (th.optim.RMSprop, "zero_grad", lambda _: lambda self: None),
    "clipping": (th.nn.utils, "clip_grad_norm_", lambda stock: lambda weights, _: stock(weights, 0.01)),
    "buffer.add": (RolloutBuffer, "add", with_bonus),
    "buffer._get_samples": (RolloutBuffer, "_get_samples", with_doubled_advantages),
}


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("when", ["before the model is built", "in a run"])
def test_a_patch_of_a_librarys_class(name, when):
    owner, method, change = PATCHES[name]
    th.optim.RMSprop([th.zeros(1)])  # torch wraps a class's step() when it makes the first instance.
    patcher = patch.object(owner, method, change(getattr(owner, method)))
    if when == "in a run":
        hooks = {"rollout_start": lambda self: self.num_timesteps == 30 and patcher.start()}
        hooks["training_end"] = lambda _: patcher.stop()
        assert_trains_as_stock(hooks=hooks, ent_coef=0.1)
    else:
        with patcher:
            assert_trains_as_stock(ent_coef=0.1)


def test_a_patch_between_two_predictions():
    model = A2CVariant("MlpPolicy", diaries())
    model.predict(np.zeros(3))
    with patch.object(ActorCriticPolicy, "_predict", lambda *_, **__: th.tensor([3])):
        assert model.predict(np.zeros(3), deterministic=True)[0] == 3


@pytest.mark.parametrize("method", ["compute_returns_and_advantage", "reset"])
def test_a_patch_that_our_buffer_would_hide_is_refused(method):
    model = A2CVariant("MlpPolicy", diaries())
    with patch.object(RolloutBuffer, method, lambda *_: None), pytest.raises(ValueError, match=f"{method} has been"):
        model.learn(15)


def test_a_method_replaced_on_the_buffer_itself():
    def replace(self):
        buffer = self.model.rollout_buffer
        stock = buffer.compute_returns_and_advantage
        buffer.compute_returns_and_advantage = lambda last_values, dones: stock(last_values + 5, dones)

    assert_trains_as_stock(hooks={"training_start": replace})


@pytest.mark.parametrize("name", ["actions", "clipped_actions", "obs_tensor", "values"])
def test_an_edit_in_place_in_a_step(engine, name):
    def trained(algorithm, **settings):
        def edit(self):
            self.locals[name][:] = 1

        model = algorithm("MlpPolicy", diaries(), seed=0, **settings)
        stored = {"clipped_actions": "actions", "obs_tensor": "observations"}.get(name, name)
        return getattr(model.learn(15, Hooks(step=edit)).rollout_buffer, stored)

    assert (trained(A2C) == 1).all() and (trained(A2CVariant, engine=engine) == 1).all()


def test_a_callback_that_runs_the_policy_leaves_batch_norm_as_in_stock():
    hooks = {"rollout_start": lambda self: self.model.policy.predict_values(th.arange(12.0).view(4, 3)) is None}
    ours, stock = assert_trains_as_stock(hooks=hooks, policy_kwargs={"features_extractor_class": Normed})
    th.testing.assert_close(dict(ours.policy.named_buffers()), dict(stock.policy.named_buffers()))


def test_a_callback_may_have_the_policy_act_in_training_mode():
    hooks = {"rollout_start": lambda self: self.model.policy.set_training_mode(True)}
    settings = {"n_steps": 2, "policy_kwargs": {"features_extractor_class": Normed}}
    ours, stock = assert_trains_as_stock(lambda: diaries(time_limit=None), calls=(12,), hooks=hooks, **settings)
    th.testing.assert_close(dict(ours.policy.named_buffers()), dict(stock.policy.named_buffers()))


def test_grad_is_the_last_updates_after_a_backward_pass_of_the_users(engine):
    def pretrain(self):
        self.model.policy.zero_grad()
        self.model.policy.predict_values(th.ones(2, 3)).sum().backward()

    ours, stock = assert_trains_as_stock(hooks={"rollout_start": pretrain}, only_ours={"engine": engine})
    gradients = [[each.grad for each in model.policy.parameters()] for model in (ours, stock)]
    th.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_predict_leaves_the_users_gradient_alone():
    model = A2CVariant("MlpPolicy", diaries())
    model.policy.predict_values(th.ones(2, 3)).sum().backward()
    model.policy.load_from_vector(model.policy.parameters_to_vector())  # The next call builds a new engine.
    model.predict(np.zeros(3))
    assert model.policy.value_net.bias.grad.item() == 2


@pytest.mark.parametrize(
    "setting",
    [{"baseline": False}, {"stop_gradient": False}, {"critic_learning_rate": 0.1}, {"full_episodes": True}],
    ids=str,
)
def test_an_own_train_may_not_drop_a_variant(setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError, match=rf"{name}={value} is not honoured by this class's train\(\)"):
        StockTrain("MlpPolicy", diaries(), **setting).learn(30)
    careful = type("Careful", (StockTrain,), {"honours": {name}})
    assert careful("MlpPolicy", diaries(), **setting).learn(30).num_timesteps >= 30


def test_an_own_train_that_calls_ours_or_waits_keeps_the_variants():
    class WarmUp(A2CVariant):
        def train(self):
            if self.num_timesteps > 15:
                super().train()

    model = WarmUp("MlpPolicy", diaries(), baseline=False)
    before = weights_of(model)
    assert not weights_of(model.learn(45)).equal(before) and model.learner.n_updates == 2


def test_a_replaced_policy_is_the_one_that_is_trained(engine):
    model = A2CVariant("MlpPolicy", diaries(), engine=engine)
    old, before = model.policy, weights_of(model)
    model.policy = A2CVariant("MlpPolicy", diaries()).policy
    first = weights_of(model)
    assert not weights_of(model.learn(15)).equal(first)
    assert np.array_equal(old.parameters_to_vector(), before)


def test_stocks_train_names_an_entropy_schedule_that_it_cannot_use():
    with pytest.raises(TypeError, match="ent_coef=auto is not honoured"):
        StockTrain("MlpPolicy", diaries(), ent_coef="auto").learn(15)
